"""Training and tracking with the recursive model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import create_generator, run_command, simulate_plant_log
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import latentdrift as ld
from latentdrift.evaluation.metrics import compute_rmse
from latentdrift.recursive.alarms import DYNAMICS, NONE, SENSOR
from latentdrift.settings.gating import GateSettings
from latentdrift.settings.recursive import AlarmSettings
from latentdrift.settings.training import TrainerSettings
from latentdrift.systems.switched import SwitchedLinear
from latentdrift.training.recursive.callbacks import EstimatorUpdateCallback
from latentdrift.training.stages import StageRunner

PLANT = SwitchedLinear(size=3, sensors=12, plant_seed=11)


def train_model(series, max_steps=1, callbacks=(), **settings):
    runner = StageRunner(TrainerSettings(max_steps=max_steps, enable_progress_bar=False), callbacks=callbacks)
    return ld.RecursiveLearner(runner, **settings).fit(*ld.split(series))


def simulate_plant_series(row_count, seed):
    log = simulate_plant_log(row_count, seed)
    return ld.Series.from_arrays(log["y"], log["u"])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    overrides = "data=switched_linear", "data.sensors=12", "data.plant_seed=11", "trainer.max_epochs=2"
    return run_command(tmp_path_factory.mktemp("recursive"), "model=recursive_ssm", *overrides)


@pytest.fixture(scope="module")
def model(trained):
    return ld.Checkpoint.load(trained.path).model


def test_rank_noise_error_and_alarms_through_both_changes(model):
    truth = PLANT.simulate_with_truth(9000, create_generator(5))
    result = ld.Stream(model).track(truth.series.outputs, truth.series.inputs)
    is_settled = np.arange(9000) % 3000 >= 1500
    assert (result.rank[is_settled] == 3).mean() >= 0.9
    assert (np.abs(result.noise**0.5 / truth.noise_std - 1)[is_settled] < 0.15).mean() > 0.99
    assert compute_rmse((result.predicted - truth.noise_free_outputs)[is_settled]) < 1.08 * compute_rmse(
        (truth.kalman_predictions - truth.noise_free_outputs)[is_settled]
    )
    assert set(result.alarm[3000:3500]) == {NONE, SENSOR}
    assert set(result.alarm[6000:6500]) == {NONE, DYNAMICS}
    assert (result.alarm[is_settled] != NONE).mean() < 0.01


@pytest.mark.parametrize("fault", ["offset", "drift", "gain", "stuck"])
def test_fault_is_attributed_to_its_sensor(model, fault):
    series = PLANT.simulate_with_truth(3000, create_generator(6)).series
    outputs, late_rows = series.outputs.copy(), slice(2000, None)
    correct_values = series.outputs[500:, 4]
    outputs[500:, 4] = {
        "offset": correct_values + 1,
        "drift": correct_values + np.linspace(0, 1, 2500),
        "gain": correct_values * 1.5,
        "stuck": correct_values[0],
    }[fault]
    result = ld.Stream(model).track(outputs, series.inputs)
    assert not result.alarm[:500].any()
    assert (result.alarm[late_rows] == SENSOR).all()
    assert_array_equal(np.flatnonzero(result.suspect[late_rows].any(0)), [4])
    assert np.abs(np.delete(result.bias[late_rows], 4, 1)).max() == 0
    true_bias = (outputs - series.outputs)[late_rows, 4]
    assert result.bias[late_rows, 4] @ true_bias / (true_bias @ true_bias) == pytest.approx(1, abs=0.3)


def test_input_outside_training_range_raises_no_alarm(model):
    series = PLANT.simulate_with_truth(3000, create_generator(7)).series
    input_offset, state_offset = np.where(np.arange(3000) >= 1000, 8.0, 0)[:, None], np.zeros((3000, 3))
    for row in range(1, 3000):
        state_offset[row] = PLANT.transitions[0] @ state_offset[row - 1] + PLANT.B @ input_offset[row - 1]
    result = ld.Stream(model).track(series.outputs + state_offset @ PLANT.C.T, series.inputs + input_offset)
    assert not result.alarm.any()


def test_coloured_noise_raises_no_alarm_until_it_changes():
    rng = np.random.default_rng(0)
    noise = np.column_stack([lfilter([1], [1, -pole], rng.normal(size=5000)) for pole in np.linspace(0, 0.9, 24)])
    outputs = lfilter([1], [1, -0.9], rng.normal(size=(5000, 3)), axis=0) @ rng.normal(size=(3, 24)) + 0.2 * noise
    outputs[4500:, 5] += rng.normal(size=500)
    result = ld.Stream(train_model(ld.Series.from_arrays(outputs[:600]), lags=1, features=6)).track(outputs[600:])
    assert (result.alarm[:3900] != NONE).mean() < 0.01
    assert result.suspect[3900:4000, 5].any()
    assert result.rho_raw.max() < 1.1


@pytest.mark.parametrize("disturbance", ["outlier", "gap", "missing", "no_excitation"])
def test_accuracy_recovers_after_disturbance(model, disturbance):
    truth = PLANT.simulate_with_truth(12_000, create_generator(8), changes=False)
    outputs, inputs, rng = truth.series.outputs.copy(), truth.series.inputs.copy(), np.random.default_rng(0)
    match disturbance:
        case "outlier":
            outputs[11_400, 2] = 1e12
        case "gap":
            outputs[500:11_400], inputs[500:11_400] = np.nan, np.nan
        case "missing":
            outputs[rng.random(outputs.shape) < 0.25] = np.nan
        case "no_excitation":
            outputs[500:9000], inputs[500:9000] = 0.1 * rng.normal(size=(8500, 12)), 0
    result = ld.Stream(model).track(outputs, inputs)
    assert all(np.isfinite(column).all() for column in result)
    assert compute_rmse((result.predicted - truth.noise_free_outputs)[11_450:]) < 1.1 * compute_rmse(
        (truth.kalman_predictions - truth.noise_free_outputs)[11_450:]
    )


@pytest.mark.parametrize("case", ["noise", "duplicate", "constant", "single", "spike"])
def test_degenerate_sensors_train_and_track(run, tmp_path, case):
    log, rng = simulate_plant_log(600, 0), np.random.default_rng(0)
    log = {
        "noise": log.assign(y=rng.normal(size=600), z=rng.normal(size=600)),
        "duplicate": log.assign(z=log["y"]),
        "constant": log.assign(z=3.0, u=1.0),
        "single": log,
        "spike": log.assign(z=log["y"].mask(log.index == 99, 1e9) + 0.1 * rng.normal(size=600)),
    }[case]
    log.to_csv(tmp_path / "log.csv", index=False)
    data_overrides = "data=file", f"data.path={tmp_path}/log.csv"
    training_run = run("model=recursive_ssm", *data_overrides, "data.inputs=[u]", "trainer.max_epochs=1")
    table = run("task=track", f"ckpt_path={training_run}", *data_overrides).table("track.csv")
    assert table.drop(columns=["alarm", "alarm_sensors", "anomaly_sensors"]).notna().all(axis=None)
    if case == "spike":
        assert table["z_pred_std"][200:].max() < 1
    assert compute_rmse((table["y_pred"] - log["y"]).to_numpy()) < (1.05 if case == "noise" else 0.3) * log["y"].std()


@pytest.fixture(scope="module")
def window_run(tmp_path_factory):
    """A training run whose model predicts from a window of rows, with changed alarm and gate settings."""
    directory = tmp_path_factory.mktemp("window")
    simulate_plant_log(600, 0).to_csv(directory / "log.csv", index=False)
    overrides = f"data=file data.path={directory}/log.csv data.inputs=[u] model.lags=6 trainer.max_epochs=2"
    overrides += " model.alarm.stuck_margin_rows=12 model.gate.threshold=9"
    return run_command(directory / "run", "model=recursive_ssm", *overrides.split())


@pytest.fixture
def tracking_overrides(request, trained, window_run, tmp_path):
    """The overrides that select a checkpoint, and a log with missing values and a gap."""
    if request.param == "filter":
        series, training_run = PLANT.simulate_with_truth(400, create_generator(9)).series, trained
        values = np.column_stack([np.arange(400), series.inputs, series.outputs])
        log = pd.DataFrame(values, columns=["time", "u0", *series.columns.outputs])
    else:
        log, training_run = simulate_plant_log(400, 1), window_run
    log.iloc[100:110, -1], log.iloc[130, 1] = np.nan, np.nan
    log.drop(range(137, 141)).to_csv(tmp_path / "log.csv", index=False)
    return f"ckpt_path={training_run}", "data=file", f"data.path={tmp_path}/log.csv"


@pytest.mark.parametrize(
    ("tracking_overrides", "encoder_rate"), [("filter", 0), ("window", 0.01)], indirect=["tracking_overrides"]
)
def test_continued_stream_equals_uninterrupted_stream(run, tracking_overrides, encoder_rate):
    overrides = "task=track", *tracking_overrides, f"task.encoder_rate={encoder_rate}"
    first_run = run(*overrides, "data.rows=[0,137]")
    second_run = run(*overrides, "data.rows=[137,396]", f"task.state_path={first_run}")
    actual = pd.concat([first_run.table("track.csv"), second_run.table("track.csv")], ignore_index=True)
    pd.testing.assert_frame_equal(actual, run(*overrides).table("track.csv"), check_exact=True, check_dtype=False)


@pytest.mark.parametrize("tracking_overrides", ["filter", "window"], indirect=True)
def test_particle_filter_runs_on_snapshot(run, tracking_overrides):
    filter_run, track_run = (run(f"task={task}", *tracking_overrides, "task.warmup=20") for task in ("filter", "track"))
    assert filter_run.metrics["one_step_rmse"] < 1.2 * track_run.metrics["one_step_rmse"]


def test_alarm_and_gate_overrides_are_stored_and_take_effect(window_run):
    model, series = ld.Checkpoint.load(window_run.path).model, simulate_plant_series(100, 1)
    assert model.design.alarm == AlarmSettings(stuck_margin_rows=12)
    assert model.design.gate == GateSettings(threshold=9, extreme_factor=100, max_rejection_count=100)

    outputs = series.outputs.copy()
    outputs[5:] = outputs[5]
    # No value repeats in training, so the 13th repeat, in row 18, exceeds the margin.
    assert np.flatnonzero(ld.Stream(model).track(outputs, series.inputs).alarm)[0] == 19

    def measure_outlier_effect(outlier_rows, size):
        """Return the largest change of a prediction, against a stream in which those rows are missing."""
        with_outliers, with_gap = series.outputs.copy(), series.outputs.copy()
        with_outliers[outlier_rows] += size
        with_gap[outlier_rows] = np.nan
        actual, expected = (ld.Stream(model).track(rows, series.inputs).predicted for rows in (with_outliers, with_gap))
        return np.abs(actual - expected).max()

    assert measure_outlier_effect([55], 5) < 1e-9
    assert measure_outlier_effect([55, 56, 57], 1e9) < 1e-9
    assert measure_outlier_effect([55, 56], 5) > 1
    model.design = replace(model.design, gate=GateSettings(threshold=1000))
    assert measure_outlier_effect([55], 5) > 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alarm": {"noise_ratio": 1}}, "model.alarm.noise_ratio is 1"),
        ({"alarm": {"stuck_factor": np.nan}}, "model.alarm.stuck_factor is nan"),
        ({"alarm": {"bias_window_rows": 10}}, "model.alarm.bias_min_rows is 20"),
        ({"gate": {"threshold": 0}}, "gate.threshold is 0"),
    ],
)
def test_invalid_alarm_or_gate_setting_is_rejected(settings, message):
    with pytest.raises(ld.LatentDriftError, match=message):
        ld.RecursiveLearner(**settings)


def test_missing_input_variance_follows_training_inputs():
    rng = np.random.default_rng(0)
    inputs = 3 * lfilter([1], [1, -0.9], rng.normal(size=440))
    outputs = lfilter([0, 2], [1, -0.5], inputs) + 0.01 * rng.normal(size=440)
    series = ld.Series.from_arrays(outputs[:400], inputs[:400])
    model = train_model(series, lags=2, features=2)
    training_inputs = ld.split(series)[0].inputs[:, 0]
    test_inputs = np.where(np.arange(40) < 5, inputs[400:], np.nan)
    variance = ld.Stream(model).track(outputs[400:, None], test_inputs[:, None]).variance[:, 0]
    stream = ld.Stream(model)
    stream.track(outputs[400:405, None], inputs[400:405, None])
    held_inputs = stream.tracker.input_hold.fill_block(np.full((30, 1), np.nan))
    expected = np.minimum(np.arange(30) * np.mean(np.diff(training_inputs) ** 2), 2 * training_inputs.var())
    assert_allclose(held_inputs.driving_variance[:, 0] * training_inputs.var(), expected)
    # Row 6 is the first that a missing input drives, with a gain of 2.
    assert variance[6] - variance[5] == pytest.approx(2**2 * expected[1], rel=0.05)


def test_fixed_model_has_gain_of_plant_with_dead_time():
    rng = np.random.default_rng(0)
    inputs = rng.uniform(-1, 1, 60).repeat(20)
    outputs = lfilter([0] * 16 + [0.4], [1, -0.8], inputs) + 0.05 * rng.normal(size=len(inputs))
    model = train_model(ld.Series.from_arrays(outputs, inputs), lags=24)
    A, B, C = model.A.numpy(), model.B.numpy(), model.sensor_matrix().numpy()
    assert (C @ np.linalg.solve(np.eye(len(A)) - A, B)).item() == pytest.approx(0.4 / (1 - 0.8), rel=0.03)


def test_learner_supplies_estimator_callback_only_if_none_is_listed():
    class InactiveCallback(EstimatorUpdateCallback):
        def on_train_batch_end(self, *arguments):
            pass

    series = simulate_plant_series(200, 0)
    supplied, listed, inactive = (
        train_model(series, 3, callbacks, lags=2, hidden=4, transition="gradient").A
        for callbacks in ([], [EstimatorUpdateCallback()], [InactiveCallback()])
    )
    assert_array_equal(listed, supplied)
    assert not np.array_equal(inactive, supplied)
