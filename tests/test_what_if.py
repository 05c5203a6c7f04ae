"""Forecasts of rows that follow a log."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import latentdrift as ld
from latentdrift.tasks.future_rows import append_future_rows, count_logged_rows

INTEGRATOR = (
    "task=forecast filter=ekf data=file data.inputs=[u] data.outputs=[y] model=linear model.A=[[1]] model.B=[[1]] "
    "model.C=[[1]] model.Q=[[1]] model.R=[[1e-10]] model.x0_mean=[0] model.x0_cov=[[9]]"
)


@pytest.fixture
def log():
    """It ends with y = 79 and u = 0, which a free run from an earlier row would not reach."""
    return pd.DataFrame({"time": pd.date_range("2025-01-31 22:40", periods=80, freq="min"), "u": 0, "y": range(80)})


@pytest.mark.parametrize("source", ["blank outputs", "file", "file with a clock"])
def test_planned_inputs_follow_the_whole_log(run, tmp_path, log, source):
    plan = pd.DataFrame({"time": pd.date_range("2025-02-01", periods=3, freq="min"), "u": [1, 10, 100]})
    (pd.concat([log, plan]) if source == "blank outputs" else log).to_csv(tmp_path / "log.csv", index=False)
    (plan[["u"]] if source == "file" else plan).to_csv(tmp_path / "plan.csv", index=False)
    plan_overrides = [] if source == "blank outputs" else [f"task.inputs_path={tmp_path}/plan.csv"]
    table = run(*INTEGRATOR.split(), f"data.path={tmp_path}/log.csv", *plan_overrides).table("forecast.csv")
    assert table["free_run"].tolist() == [0] * 80 + [1] * 3
    assert_allclose(table["y_pred"][80:], [79, 80, 90], atol=1e-6)
    assert table["time"][80:].tolist() == ["2025-02-01 00:00:00", "2025-02-01 00:01:00", "2025-02-01 00:02:00"]


def test_a_plan_must_start_after_the_log(run_failing_cli, tmp_path, log):
    log.to_csv(tmp_path / "log.csv", index=False)
    paths = f"data.path={tmp_path}/log.csv", f"task.inputs_path={tmp_path}/log.csv"
    assert "but the log ends at 2025-01-31 23:59:00" in run_failing_cli(*INTEGRATOR.split(), *paths)


def test_a_plan_without_an_input_names_it(run_failing_cli, tmp_path, log):
    log.to_csv(tmp_path / "log.csv", index=False)
    pd.DataFrame({"v": [1, 5, 2]}).to_csv(tmp_path / "plan.csv", index=False)
    paths = f"data.path={tmp_path}/log.csv", f"task.inputs_path={tmp_path}/plan.csv"
    assert "no column 'u' for the inputs in task.inputs_path" in run_failing_cli(*INTEGRATOR.split(), *paths)


def test_each_trajectory_is_forecast_from_its_own_end(run, tmp_path, log):
    pd.concat([log.assign(batch="a"), log[:60].assign(batch="b")]).to_csv(tmp_path / "log.csv", index=False)
    overrides = f"data.path={tmp_path}/log.csv", "data.group=batch", "task.extend=1"
    table = run(*INTEGRATOR.split(), *overrides).table("forecast.csv").query("free_run == 1")
    assert table["batch"].tolist() == ["a", "b"] and table["y_pred"].tolist() == pytest.approx([79, 59])


@pytest.mark.parametrize(("row_count", "expected"), [(100, 100), (101, 91)])
def test_a_sparse_sensor_does_not_end_the_log(row_count, expected):
    series = ld.Series.from_arrays(np.where(np.isin(np.arange(row_count), range(0, 100, 10)), 1.0, np.nan))
    assert (count_logged_rows(series, np.zeros(row_count, bool)) == expected).all()


@pytest.mark.parametrize(
    ("start", "frequency", "date_format", "timezone"),
    [
        ("2024-02-28 20:00", "h", "%d.%m.%Y %H:%M", None),
        ("2024-12-30 20:00", "h", "%m/%d/%Y %I:%M:%S %p", None),
        ("2024-01-01", "D", "%Y%m%d", None),
        ("2021-01-01", "MS", "%Y-%m-%d", None),
        ("2024-01-01", "B", "%d %b %Y", None),
        ("2024-01-01 23:59:30", "s", "%H:%M:%S", None),
        ("2024-01-30 20:00", "h", "%d/%m/%Y,%H.%M.%S", None),
        ("2024-01-01", "250ms", "%Y-%m-%dT%H:%M:%S.%fZ", None),
        ("2024-01-01 00:00+05:30", "h", "%Y-%m-%d %H:%M:%S%:z", None),
        ("2024-03-29 20:00", "h", "%Y-%m-%d %H:%M", "Europe/Berlin"),
        ("2024-10-25 20:00", "h", "%Y-%m-%d %H:%M", "Europe/Berlin"),
    ],
)
def test_future_dates_continue_the_format_of_the_file(tmp_path, start, frequency, date_format, timezone):
    cells = [date.strftime(date_format) for date in pd.date_range(start, periods=40, freq=frequency, tz=timezone)]
    time_columns = ["date", "time"][: date_format.count(",") + 1]
    lines = [",".join([*time_columns, "y"]), *(f"{cell},{np.sin(index)}" for index, cell in enumerate(cells[:28]))]
    (tmp_path / "log.csv").write_text("\n".join(lines))
    settings = ld.FileSettings(time=time_columns, timezone=timezone)
    labels = append_future_rows(ld.read_files(tmp_path / "log.csv", settings), 12, settings).labels
    assert [",".join(str(labels[name][row]) for name in time_columns) for row in range(28, 40)] == cells[28:]
