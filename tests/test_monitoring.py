"""Anomaly flags, the causes of alarms, and predictions after a jump, on a simulated plant with two sensors."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import stats
from scipy.signal import lfilter

import latentdrift as ld
from latentdrift.evaluation.detection import compute_detection_metrics
from latentdrift.recursive.alarms import DYNAMICS, NONE, SENSOR, UNKNOWN
from latentdrift.recursive.calibration import ScoreSample
from latentdrift.settings.training import TrainerSettings
from latentdrift.training.recursive.reference import estimate_drift_rate
from latentdrift.training.stages import StageRunner

NOISE_STD = 0.02


def simulate_plant(row_count, seed, disturbance=0.0):
    """Return outputs and inputs. `disturbance` enters the plant with the input. The plant does not start at rest."""
    rng = np.random.default_rng(seed)
    inputs = rng.uniform(-1, 1, row_count // 12 + 20).repeat(12)[: row_count + 200]
    fast = lfilter([0, 0.3], [1, -0.7], inputs + np.pad(np.broadcast_to(disturbance, row_count), (200, 0)))
    states = np.column_stack([fast, lfilter([0, 0.2], [1, -0.8], fast)])
    return (states + rng.normal(0, NOISE_STD, states.shape))[200:], inputs[200:, None]


def train_model(outputs, inputs, **settings):
    runner = StageRunner(TrainerSettings(max_steps=1, enable_progress_bar=False))
    return ld.RecursiveLearner(runner, **settings).fit(*ld.split(ld.Series.from_arrays(outputs, inputs)))


@pytest.fixture(scope="module")
def model():
    return train_model(*simulate_plant(1200, 0), lags=6)


def test_thresholds_match_exact_quantile_and_widen_for_small_sample():
    scores = np.random.default_rng(0).chisquare(20, (100_000, 1))
    large_sample, small_sample = (ScoreSample.build_from_scores(scores, count) for count in (1e5, 5))
    assert large_sample.compute_thresholds(0.01) == pytest.approx(stats.chi2.isf(0.01, 20), rel=0.03)
    assert small_sample.compute_thresholds(0.01) > 1.3 * large_sample.compute_thresholds(0.01)


@pytest.mark.parametrize("drift_rate", [2e-3, 6e-3])
def test_drift_rate_of_random_walk_in_white_noise_is_recovered(drift_rate):
    steps, noise = np.random.default_rng(0).normal(size=(2, 100_000))
    assert estimate_drift_rate(3 * (drift_rate * steps.cumsum() + noise)) == pytest.approx(drift_rate, rel=0.2)


@pytest.mark.parametrize("sensor", [0, 1])
def test_blank_sensor_is_no_anomaly(model, sensor):
    outputs, inputs = simulate_plant(700, 1)
    outputs[200:500, sensor] = np.nan
    assert ld.Stream(model).track(outputs, inputs).anomaly.mean() < 0.02


def test_offset_is_named_although_another_sensor_shows_it_more():
    """The second sensor follows the first, whose own residual absorbs most of an offset."""
    noise = np.random.default_rng(0).normal(size=(2, 2500))
    leader = lfilter([1], [1, -0.9], noise[0])
    outputs = np.column_stack([leader, np.roll(leader, 1) + 0.1 * noise[1]])
    model = train_model(outputs[:2000], None, lags=2)
    outputs[2200:, 0] += 1
    assert ld.Stream(model).track(outputs[2000:]).anomaly_sensors[250:, 0].mean() > 0.5


def test_false_alarm_rate_bounds_flags(model):
    log = simulate_plant(3000, 1)
    strict, lenient = (ld.Stream(model, false_alarm_rate=rate).track(*log) for rate in (0.005, 0.2))
    assert max(strict.anomaly.mean(), (strict.alarm != NONE).mean()) <= 0.01
    assert strict.anomaly.mean() < lenient.anomaly.mean() <= 0.4
    assert_array_equal(lenient.anomaly, lenient.anomaly_score > 1)


def test_stream_that_starts_away_from_rest_has_no_flag(model):
    for seed in range(2, 12):
        output = ld.Stream(model).track(*simulate_plant(200, seed))
        assert not output.alarm.any()
        assert not output.anomaly[:30].any()


def test_anomaly_lasts_as_long_as_its_fault(model):
    outputs, inputs = simulate_plant(3300, 12)
    outputs[200:3000, 1] += 15 * NOISE_STD
    output = ld.Stream(model).track(outputs, inputs)
    assert output.anomaly[205:3000].all()
    assert not output.anomaly[3040:].any()
    assert output.anomaly_sensors[205:3000].mean(0) == pytest.approx([0, 1], abs=0.1)
    assert DYNAMICS not in output.alarm


def test_anomaly_ends_although_large_fault_leaves_small_offset(model):
    outputs, inputs = simulate_plant(900, 20)
    outputs[200:500, 1] += 150 * NOISE_STD
    outputs[500:, 1] += 5 * NOISE_STD
    anomaly = ld.Stream(model).track(outputs, inputs).anomaly
    assert anomaly[200:500].all()
    assert not anomaly[600:].any()


def test_slow_drift_is_followed(model):
    outputs, inputs = simulate_plant(5000, 13)
    outputs[:, 1] += np.linspace(0, 15 * NOISE_STD, 5000)
    assert ld.Stream(model).track(outputs, inputs).anomaly.mean() < 0.02


@pytest.mark.parametrize("fault", ["noise", "blank", "process"])
def test_alarm_names_right_cause_or_none(model, fault):
    is_faulty, noise = np.arange(900) >= 500, np.random.default_rng(0).normal(size=900)
    outputs, inputs = simulate_plant(900, 14, disturbance=(fault == "process") * is_faulty * 0.7)
    outputs[is_faulty, 1] += {"noise": 0.2 * noise[is_faulty], "blank": np.nan, "process": 0}[fault]
    output = ld.Stream(model).track(outputs, inputs)
    assert set(output.alarm) - {NONE, UNKNOWN} == {DYNAMICS if fault == "process" else SENSOR}
    assert output.suspect.any(0).tolist() == [False, fault != "process"]


def test_all_sensors_blank_raises_sensor_alarm_while_it_lasts(model):
    outputs, inputs = simulate_plant(800, 15)
    outputs[100:500] = np.nan
    output = ld.Stream(model).track(outputs, inputs)
    assert_array_equal(np.flatnonzero(output.alarm), np.arange(109, 501))
    assert output.suspect[109:501].all()


def test_slowly_sampled_sensor_trains_and_is_not_blank():
    outputs, inputs = simulate_plant(1000, 16)
    outputs[np.arange(1000) % 20 > 0, 1] = np.nan
    output = ld.Stream(train_model(outputs[:700], inputs[:700], lags=12)).track(outputs[700:], inputs[700:])
    assert np.isfinite(output.predicted).all()
    assert not output.alarm.any()


def test_prediction_follows_sensor_that_jumps_and_holds(model):
    outputs, inputs = simulate_plant(340, 17)
    outputs[300:, 0] = 4.0
    errors = ld.Stream(model).track(outputs, inputs).predicted[:, 0] - 4.0
    assert np.abs(errors[304:]).max() < 5 * NOISE_STD


def test_output_is_causal_and_independent_of_calls_and_restarts(model, tmp_path):
    rng = np.random.default_rng(18)
    outputs, inputs = simulate_plant(240, 18, disturbance=np.arange(240) > 100)
    outputs += 5 * (rng.random(outputs.shape) < 0.03)
    outputs[rng.random(outputs.shape) < 0.05], outputs[50:70, 0] = np.nan, np.nan
    steps = rng.choice([1, 3], 240, p=[0.9, 0.1])
    expected, stream = ld.Stream(model, false_alarm_rate=0.05).track(outputs, inputs, steps), None
    assert expected.anomaly.any()
    for rows in np.array_split(np.arange(240), 18):  # a call has no access to the later rows
        stream = ld.Stream.load(tmp_path, model) if stream else ld.Stream(model, false_alarm_rate=0.05)
        actual = stream.track(outputs[rows], inputs[rows], steps[rows])
        stream.save(tmp_path / "stream.state")
        for name, column in actual._asdict().items():
            assert_array_equal(column, getattr(expected, name)[rows], err_msg=name)


def test_detection_metrics_count_rows_and_faults():
    labels = np.array([0, 0, 1, 1, 1, 0, np.nan, 2, 0])
    flags = np.array([1, 0, 0, 1, 1, 0, 1, 0, 0], bool)
    assert compute_detection_metrics(flags, labels, ld.Series.from_arrays(labels)) == {
        "f1": 4 / 7,
        "precision": 2 / 3,
        "detection_rate": 2 / 4,
        "false_alarm_rate": 1 / 4,
        "missed_fault_count": 1,
        "detection_delay": 1,
    }


def test_command_scores_labels_and_lists_each_episode(run, model, tmp_path):
    outputs, inputs = simulate_plant(700, 19)
    labels = np.isin(np.arange(700) // 100, [1, 4])
    outputs[labels, 0] += 0.5
    ld.Checkpoint.trained_on(model, ld.Series.from_arrays(outputs, inputs), latent=True).save(tmp_path / "model.ckpt")
    log = pd.DataFrame({"y0": outputs[:, 0], "y1": outputs[:, 1], "u0": inputs[:, 0], "fault": labels.astype(int)})
    log.to_csv(tmp_path / "log.csv", index=False)
    overrides = f"ckpt_path={tmp_path}/model.ckpt", "data=file", f"data.path={tmp_path}/log.csv"
    result = run("task=track", *overrides, "task.label_column=fault")
    table = result.table("track.csv")
    assert result.metrics["anomaly_detection_rate"] == table["anomaly"][labels].mean() > 0.95
    assert result.metrics["anomaly_false_alarm_rate"] == table["anomaly"][~labels].mean() < 0.15
    assert (result.path / "report.html").read_text().count(">anomaly</td>") == 2
