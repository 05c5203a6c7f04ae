"""Tasks on files whose row order, clock or format settings are not the default."""

import numpy as np
import pandas as pd
import pytest
from conftest import run_command, simulate_plant_log
from numpy.testing import assert_array_equal

LINEAR_MODEL = (
    "model=linear model.A=[[1]] model.C=[[1]] model.Q=[[1]] model.R=[[1]] model.x0_mean=[0] model.x0_cov=[[9]]"
)
FIRST_SUMMER_TIME_ROW = 60


def write_long_log(path, frame, **csv_options):
    frame.melt("time", var_name="tag").sort_values("time", kind="stable").to_csv(path, index=False, **csv_options)
    return f"data.path={path}"


@pytest.fixture(scope="module")
def local_time_log():
    """A log with 10-minute steps whose Berlin clock skips an hour before `FIRST_SUMMER_TIME_ROW`."""
    times = pd.date_range("2024-03-30 16:00", periods=200, freq="10min", tz="Europe/Berlin")
    return simulate_plant_log(200, 0).assign(time=times.tz_localize(None))


@pytest.fixture(scope="module")
def track_overrides(tmp_path_factory, local_time_log):
    """The overrides that select a model trained on `local_time_log`, saved in long format as cp1252."""
    directory = tmp_path_factory.mktemp("long")
    path_override = write_long_log(directory / "log.csv", local_time_log, encoding="cp1252")
    training = run_command(
        directory / "run",
        *f"model=recursive_ssm model.lags=2 trainer.max_steps=1 data=file {path_override} data.inputs=[u]".split(),
        "data.tag_column=tag",
        "data.value_column=value",
        "data.timezone=Europe/Berlin",
        "data.missing=['Störung']",
        "data.encoding=cp1252",
    )
    return "task=track", f"ckpt_path={training}", "data=file"


def test_format_settings_except_the_encoding_come_from_the_checkpoint(run, track_overrides, local_time_log, tmp_path):
    frame = local_time_log.astype({"y": object})
    frame.loc[5, "y"] = "Störung"
    inherited = run(*track_overrides, write_long_log(tmp_path / "long.csv", frame, encoding="utf-8"))
    evenly_spaced_frame = frame.assign(time=pd.date_range("2024-01-01", periods=200, freq="10min"))
    evenly_spaced_frame.to_csv(tmp_path / "wide.csv", index=False)
    reference = run(*track_overrides, f"data.path={tmp_path}/wide.csv", "data.tag_column=null")
    assert_array_equal(inherited.table("track.csv")["y_pred"], reference.table("track.csv")["y_pred"])


def test_error_names_the_inherited_settings(run_failing_cli, track_overrides, local_time_log, tmp_path):
    local_time_log.to_csv(tmp_path / "wide.csv", index=False)
    message = run_failing_cli(*track_overrides, f"data.path={tmp_path}/wide.csv")
    assert "inherited from ckpt_path" in message
    assert "data.tag_column=tag" in message


def test_stream_continues_across_a_clock_change(run, track_overrides, local_time_log, tmp_path):
    whole = run(*track_overrides, write_long_log(tmp_path / "whole.csv", local_time_log))
    winter = run(*track_overrides, write_long_log(tmp_path / "winter.csv", local_time_log[:FIRST_SUMMER_TIME_ROW]))
    summer_path_override = write_long_log(tmp_path / "summer.csv", local_time_log[FIRST_SUMMER_TIME_ROW:])
    summer = run(*track_overrides, summer_path_override, f"task.state_path={winter}")
    assert summer.table("track.csv")["time"][0] == "2024-03-31 03:00:00"
    assert_array_equal(summer.table("track.csv")["y_pred"], whole.table("track.csv")["y_pred"][FIRST_SUMMER_TIME_ROW:])


def test_results_keep_the_order_of_a_newest_first_file(run, tmp_path):
    frame = simulate_plant_log(30, 0)[["time", "y"]]
    runs = []
    for name, rows in (("oldest_first", frame), ("newest_first", frame[::-1])):
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
        data_overrides = "data=file", f"data.path={tmp_path}/{name}.csv"
        runs.append(run("task=filter", *LINEAR_MODEL.split(), *data_overrides, "task.keep_particles=true"))
    oldest_first, newest_first = runs
    assert_array_equal(newest_first.table("estimates.csv"), oldest_first.table("estimates.csv")[::-1])
    expected_particles = np.load(oldest_first.path / "particles.npz")["particles"][::-1]
    assert_array_equal(np.load(newest_first.path / "particles.npz")["particles"], expected_particles)


def test_forecast_does_not_extrapolate_compact_dates_as_numbers(run, tmp_path):
    pd.DataFrame({"date": np.arange(20240101, 20240132), "y": np.sin(np.arange(31))}).to_csv(
        tmp_path / "log.csv", index=False
    )
    overrides = "data=file", f"data.path={tmp_path}/log.csv", "filter=ekf", "task.warmup=31", "task.extend=2"
    table = run("task=forecast", *LINEAR_MODEL.split(), *overrides).table("forecast.csv")
    assert table["steps_ahead"][31:].tolist() == [1, 2]
    assert table["date"][31:].tolist() == [20240201, 20240202]
