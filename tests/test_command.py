"""The filter, forecast and simulate tasks, through the command."""

import json
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import create_generator, run_command
from kalman import kalman, random_system, sample
from numpy.testing import assert_allclose, assert_array_equal

import latentdrift as ld

LOCAL_LEVEL_MODEL = [
    "task=filter",
    "model=linear",
    "model.A=[[1]]",
    "model.C=[[1]]",
    "model.Q=[[1469.1]]",
    "model.R=[[15099]]",
    "model.x0_mean=[0]",
    "model.x0_cov=[[1e7]]",
    "data=file",
]


@pytest.fixture
def new_log(plant):
    return pd.read_csv(plant.path.parent / "new.csv")


@pytest.fixture
def apply_model(run, plant, tmp_path):
    """A function that runs a task with the plant's model on a data frame."""

    def run_task(task, frame, *overrides, runner=run):
        frame.to_csv(tmp_path / "input.csv", index=False)
        return runner(f"task={task}", f"ckpt_path={plant}", "data=file", f"data.path={tmp_path}/input.csv", *overrides)

    return run_task


def test_nile_log_likelihood(run, data_directory):
    data_overrides = f"data.path={data_directory}/nile/nile.csv", "data.outputs=[volume]"
    filtered = run(*LOCAL_LEVEL_MODEL, *data_overrides, "filter.particles=10000")
    assert filtered.metrics["log_likelihood"] == pytest.approx(-641.586, abs=0.3)


def test_linear_model_from_settings_equals_the_kalman_filter(run, tmp_path):
    system = random_system(0)
    outputs, inputs = sample(system, 30, 0)
    pd.DataFrame(np.hstack([outputs, inputs]), columns=["a", "b", "u"]).to_csv(tmp_path / "log.csv", index=False)
    model_overrides = [f"model.{name}={values.tolist()}" for name, values in system.items()]
    data_overrides = "data=file", f"data.path={tmp_path}/log.csv", "data.inputs=[u]"
    filtered = run("task=filter", "filter=ekf", "model=linear", *model_overrides, *data_overrides)
    mean, variance, predicted, _, log_likelihood = kalman(system, outputs, inputs)
    expected_columns = [mean[:, 0], variance[:, 2] ** 0.5, predicted[:, 1]]
    assert_allclose(filtered.table("estimates.csv")[["x0", "x2_std", "b_pred"]].T, expected_columns)
    assert filtered.metrics["log_likelihood"] == pytest.approx(log_likelihood)


def test_simulated_file_is_filtered_without_its_state_columns(run, tmp_path):
    simulated = run("task=simulate", "data=lorenz63", "data.trajectories=3", "data.steps=100")
    interleaved_table = simulated.table("data.csv").assign(x1=0.0).sort_values("time", kind="stable")
    interleaved_table.to_csv(tmp_path / "interleaved.csv", index=False)
    original, interleaved = (
        run("task=filter", f"ckpt_path={simulated}", "data=file", f"data.path={path}", "task.warmup=20")
        for path in (simulated.path / "data.csv", tmp_path / "interleaved.csv")
    )
    assert original.metrics["rmse"] < 0.5 < interleaved.metrics["rmse"]
    reordered_estimates = interleaved.table("estimates.csv").sort_values("trajectory", kind="stable")
    assert_allclose(original.table("estimates.csv"), reordered_estimates, atol=1e-3)


def test_command_equals_the_library(apply_model, plant, new_log):
    filtered = apply_model("filter", new_log, "precision=64", "seed=3", "task.keep_particles=true")
    file_names = {path.name for path in filtered.path.iterdir()}
    assert {"config.yaml", "run.log", "metrics.json", "report.html", "estimates.csv"} < file_names
    assert np.load(filtered.path / "particles.npz")["particles"].shape[:2] == (300, 256)
    series = ld.Series.from_arrays(new_log["y"], new_log["u"], dt=0.5)
    estimate = ld.run_filter(ld.ConsistentFilter(ld.Checkpoint.load(plant.path).model), series, create_generator(3))
    assert_allclose(filtered.table("estimates.csv")["y_pred"], estimate.predicted[:, 0])
    assert filtered.metrics["one_step_rmse"] < filtered.metrics["persistence_rmse"] / 2


def test_predictions_are_causal(apply_model, new_log):
    def predict_outputs(frame):
        return apply_model("filter", frame).table("estimates.csv")[["y_pred", "y_pred_std"]]

    original = predict_outputs(new_log)
    for first_changed_row in (0, 120):
        changed = predict_outputs(new_log.assign(y=new_log["y"].where(new_log.index < first_changed_row, 21.0)))
        assert_array_equal(original[: first_changed_row + 1], changed[: first_changed_row + 1])
        assert (original["y_pred"] != changed["y_pred"])[first_changed_row + 2 :].all()


def test_forecast_ignores_later_outputs_and_extends_past_the_end(apply_model, new_log):
    complete = apply_model("forecast", new_log)
    masked_log = new_log.assign(y=new_log["y"].where(new_log.index < 50))
    extended_table = apply_model("forecast", masked_log, "task.extend=5").table("forecast.csv")
    pd.testing.assert_frame_equal(complete.table("forecast.csv"), extended_table[:300].drop(columns="steps_ahead"))
    assert extended_table["time"].iloc[-1] == new_log["time"].iloc[-1] + 2.5
    assert (extended_table["y_lo"] < extended_table["y_hi"]).all()
    assert complete.metrics["free_run_rmse"] < complete.metrics["linear_free_run_rmse"] / 2


def test_rows_outside_training_and_held_inputs_are_flagged(apply_model, new_log):
    new_log.loc[[10, 20], "u"] = 2.5, np.nan
    table = apply_model("filter", new_log[:30]).table("estimates.csv")
    assert table["outside_training_range"][[9, 10]].tolist() == [0, 1]
    assert np.flatnonzero(table["input_held"]).tolist() == [20]


def test_dropped_rows_equal_blank_rows(apply_model, new_log):
    dropped_log, blank_log = new_log.drop(range(95, 115)), new_log.copy()
    blank_log.loc[95:114, ["u", "y"]] = np.nan
    dropped, blank = (
        apply_model("filter", frame, "filter=ekf").table("estimates.csv")[["y_pred", "y_pred_std"]]
        for frame in (dropped_log, blank_log)
    )
    assert_allclose(dropped.iloc[95], blank.iloc[115])


@pytest.mark.parametrize(
    ("override", "message"), [("model=recursive_ssm", "another kind of model"), ("data.dt=500", "another unit")]
)
def test_setting_that_contradicts_the_checkpoint_is_rejected(apply_model, run_failing_cli, new_log, override, message):
    assert message in apply_model("filter", new_log, override, runner=run_failing_cli)


def test_version_1_checkpoint_matches_its_model_option(run):
    directory = Path(__file__).parent / "stored" / "version-1"
    data_overrides = "data=file", f"data.path={directory}/rows.csv"
    filtered = run("task=filter", "filter=ekf", "model=mlp", f"ckpt_path={directory}/latent.ckpt", *data_overrides)
    assert filtered.metrics["one_step_rmse"] < filtered.metrics["persistence_rmse"]


def test_users_text_is_escaped(run, tmp_path):
    column_name = "=<script>$x^$"
    pd.DataFrame({"run": ["=1+1"] * 3, column_name: [1.0, 2, 3]}).to_csv(tmp_path / "log.csv", index=False)
    filtered = run(*LOCAL_LEVEL_MODEL, f"data.path={tmp_path}/log.csv", "data.group=run")
    table = filtered.table("estimates.csv")
    assert f"'{column_name}_pred" in table
    assert table["run"][0] == "'=1+1"
    page = (filtered.path / "report.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.R=[[-1]]", "model.R is not positive definite"),
        ("model.Q=[[-1]]", "model.Q is not positive semi-definite"),
        ("model.C=[[1,2]]", "model.C has shape [1, 2]"),
        ("model.Q=[[0]]", "Q = 0"),
        ("model.dt=0.8", "whole steps"),
        ("filter.gate=null", "row 2: all weights vanished"),
    ],
)
def test_invalid_model_is_rejected(run_failing_cli, tmp_path, override, message):
    (tmp_path / "log.csv").write_text("time,y\n0,1\n1,2\n2,1e200\n")
    assert message in run_failing_cli(*LOCAL_LEVEL_MODEL, f"data.path={tmp_path}/log.csv", override)


class FileCreatingPickle:
    """Creates the file `path` if it is unpickled without restriction."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("defect", ["truncated", "foreign", "code", "future"])
def test_invalid_checkpoint_is_rejected(run_failing_cli, plant, tmp_path, defect):
    path, valid_path = tmp_path / "model.ckpt", plant.path / "model.ckpt"
    match defect:
        case "truncated":
            path.write_bytes(valid_path.read_bytes()[:900])
        case "foreign":
            torch.save({"weights": torch.ones(2)}, path)
        case "code":
            path.write_bytes(pickle.dumps(FileCreatingPickle(tmp_path / "marker"), 2))
        case "future":
            torch.save(torch.load(valid_path, weights_only=True) | {"format_version": 99}, path)
    expected_message = "version 99" if defect == "future" else "not a latentdrift checkpoint"
    assert expected_message in run_failing_cli("task=filter", f"ckpt_path={path}")
    assert not (tmp_path / "marker").exists()


def test_failed_run_keeps_earlier_results(apply_model, new_log, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    output_directory = tmp_path / "output"
    run_filter_task = partial(apply_model, "filter", runner=partial(run_command, output_directory))
    run_filter_task(new_log)
    original_contents = {path: path.read_bytes() for path in output_directory.iterdir()}
    with pytest.raises(SystemExit, match="1"):
        run_filter_task(new_log.drop(columns="u"))
    monkeypatch.setattr("latentdrift.reporting.page.render_report", raise_disk_full)
    with pytest.raises(SystemExit, match="1"):
        run_filter_task(new_log[:50])
    assert {path: path.read_bytes() for path in original_contents} == original_contents
    assert "No space" in json.loads((output_directory / "attempt.json").read_text())["error"]


def test_another_task_in_the_same_directory_keeps_the_earlier_report(run):
    simulated = run("task=simulate", "data.trajectories=1", "data.steps=30")
    report = (simulated.path / "report.html").read_bytes()
    filtered = run_command(
        simulated.path, "task=filter", f"ckpt_path={simulated}", "data=file", f"data.path={simulated}/data.csv"
    )
    assert (filtered.path / "earlier-simulate/report.html").read_bytes() == report
    assert "rmse" in filtered.metrics


def test_backend_setting_selects_the_filters_backend(run, monkeypatch):
    backend_names = []

    def record_backend(filter, *arguments, **options):
        backend_names.append(filter.backend.name)
        return ld.run_filter(filter, *arguments, **options)

    monkeypatch.setattr("latentdrift.tasks.filtering.run_filter", record_backend)
    overrides = "task=filter", "model=known", "filter=ekf", "data.trajectories=1", "data.steps=10"
    compiled, eager = (run(*overrides, f"backend={name}") for name in ("numba", "eager"))
    assert backend_names == ["numba", "eager"]
    assert eager.metrics["rmse"] == pytest.approx(compiled.metrics["rmse"], rel=1e-3)
