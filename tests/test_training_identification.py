"""Identification from logs with feedback, dead time and feedthrough, against the simulated plants' equations."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import create_generator
from numpy.testing import assert_allclose
from plants import compute_step_response, simulate_loop, simulate_open_loop, simulate_two_loops
from scipy.signal import lfilter

import latentdrift as ld
from latentdrift.models.arx import Arx
from latentdrift.models.neural import NeuralModel
from latentdrift.settings.training import NeuralSettings, TrainerSettings
from latentdrift.training.neural.baseline import convert_baseline
from latentdrift.training.neural.latent_data import LatentTrainingData, Units
from latentdrift.training.neural.likelihood import KalmanLikelihood
from latentdrift.training.neural.parameter_error import estimate_model_error
from latentdrift.training.neural.structure import propose_input_structures
from latentdrift.training.stages import StageRunner


def train_linear_model(series, **settings):
    learner = ld.NeuralLearner(StageRunner(TrainerSettings(enable_progress_bar=False)), hidden=[], **settings)
    return learner.fit(*ld.split(series)), learner


def detect_structure(series, **settings):
    return propose_input_structures(*ld.split(series), NeuralSettings(**settings))[-1]


@pytest.mark.parametrize(
    ("pole", "set_points", "gains"),
    [(0.9, np.repeat([0, 0.8, -0.5], 400), (2, 0.2)), (1.05, np.tile([0.5, -1, 1, 0], 15).repeat(20), (3,))],
    ids=["PI control", "unstable plant"],
)
def test_step_response_is_identified_under_feedback(pole, set_points, gains):
    model, learner = train_linear_model(simulate_loop(set_points, pole, *gains, noise_std=0.01), latent_size=1)
    expected = 0.1 * (1 - pole ** np.arange(20)) / (1 - pole)
    assert_allclose(compute_step_response(model, 20)[:, 0], expected, rtol=0.1)
    assert not learner.warnings


def test_feedback_without_excitation_is_reported_and_does_not_leak_into_the_baseline():
    series = simulate_loop(np.zeros(600), 0.9, 3)
    (warning,) = detect_structure(series).warnings
    assert "'u0' cannot be identified: feedback" in warning
    assert np.nanstd(Arx.fit(series, 2).predict(series) - series.outputs) > 0.04


def test_missing_outputs_do_not_pass_for_excitation():
    series = simulate_loop(np.zeros(600), 0.9, 3, 0.2)
    series.outputs[20::25] = np.nan
    assert detect_structure(series).unexcited_inputs == (0,)


def test_collinear_inputs_are_reported():
    series = simulate_open_loop(500)
    (warning,) = detect_structure(ld.Series.from_arrays(series.outputs, series.inputs * [1, -2])).warnings
    assert "['u0', 'u1']" in warning


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("hold", [1, 15])
@pytest.mark.parametrize(("delay", "feedthrough"), [(0, 0), (0, 1), (7, 0), (40, 0)])
def test_dead_time_and_feedthrough_are_detected(delay, feedthrough, hold, seed):
    structure = detect_structure(simulate_open_loop(1500, delay=delay, feedthrough=feedthrough, hold=hold, seed=seed))
    assert structure.taps == [(0, delay)]
    assert structure.has_feedthrough.tolist() == [feedthrough]
    assert not structure.has_feedback


def test_dead_times_of_coupled_loops_are_detected():
    structure = detect_structure(simulate_two_loops(4000))
    assert_allclose(structure.taps, [(0, 3), (0, 6), (1, 8), (1, 12)], atol=1)
    assert structure.has_feedback
    assert not structure.has_feedthrough.any()


def test_settings_replace_the_detected_structure():
    series = simulate_open_loop(500, delay=7)
    structure = detect_structure(series, input_delay={"u0": 3}, feedthrough=True)
    assert (structure.taps, structure.has_feedthrough.tolist()) == ([(0, 3)], [True])
    for settings in ({"input_delay": {"v": 3}}, {"input_delay": -1}, {"input_delay": "long"}, {"feedthrough": "no"}):
        with pytest.raises(ld.LatentDriftError, match=f"model.{next(iter(settings))}"):
            detect_structure(series, **settings)


def test_delayed_model_is_accurate_at_other_intervals_and_after_saving(tmp_path):
    series = simulate_open_loop(800, delay=6)
    model, _ = train_linear_model(series, latent_size=1)
    ld.Checkpoint.trained_on(model, series, latent=True).save(tmp_path / "model.ckpt")
    model = ld.Checkpoint.load(tmp_path / "model.ckpt").model
    for step_ratio, tolerance in ((1, 0.01), (0.5, 0.15), (1.4, 0.15)):
        expected = 1 - 0.8 ** np.maximum(step_ratio * np.arange(40) - 6, 0)
        assert_allclose(compute_step_response(model, 40, step_ratio=step_ratio)[:, 0], expected, atol=tolerance)
    assert ld.ConsistentFilter(model).calls.recorded


def test_converted_baseline_predicts_like_the_baseline():
    series = simulate_open_loop(400, delay=1, feedthrough=0.5, hold=3)
    series = replace(series, outputs=3 * series.outputs + 20, inputs=5 * series.inputs - 7)
    baseline = Arx.fit(series.take(slice(300)), 4)
    structure = detect_structure(series, input_delay=0, feedthrough=True)
    model = convert_baseline(
        baseline, series, LatentTrainingData(series, Units.build_from_series(series), structure, 0)
    )
    prediction = ld.forecast(ld.ExtendedKalmanFilter(model), series, 100, create_generator())
    assert_allclose(prediction.predicted[20:], baseline.predict(series, 100)[20:], atol=1e-3)


def test_prior_of_a_converted_baseline_can_be_factorised_in_float32():
    series = simulate_open_loop(400, pole=0.98, hold=100, noise_std=1e-4)
    data = LatentTrainingData(series, Units.build_from_series(series), detect_structure(series, input_delay=0), 0)
    covariance = convert_baseline(Arx.fit(series, 16), series, data).prior_covariance
    assert torch.linalg.eigvalsh(covariance / covariance.diagonal().outer(covariance.diagonal()).sqrt())[0] > 1e-5


def test_noisy_measured_states_give_the_true_dynamics_and_noise():
    random, states = np.random.default_rng(0), np.zeros(3000)
    for row in range(2999):
        states[row + 1] = 0.9 * states[row] + random.normal(0, 0.05)
    outputs, measured_states = 2 * states + random.normal(0, 0.1, 3000), states + random.normal(0, 0.1, 3000)
    learner = ld.NeuralLearner(StageRunner(TrainerSettings(enable_progress_bar=False, max_steps=20)), hidden=[])
    model = learner.fit(*ld.split(ld.Series.from_arrays(outputs, states=measured_states)))
    assert_allclose(1 + model.drift.compute_linear_map(), 0.9, atol=0.03)  # a plain regression gives 0.5
    assert_allclose(model.sensor_matrix(), 2, rtol=0.05)
    assert_allclose(model.process_variance.sqrt(), 0.05, rtol=0.1)
    assert_allclose(model.sensor_variance.sqrt(), 0.1, rtol=0.15)


def test_known_state_model_is_accurate_at_other_intervals():
    series = simulate_open_loop(300, pole=0.5, hold=3, noise_std=1e-4)
    learner = ld.NeuralLearner(StageRunner(TrainerSettings(enable_progress_bar=False, max_steps=1)), hidden=[])
    model = learner.fit(*ld.split(ld.Series.from_arrays(series.outputs, series.inputs, series.outputs)))
    expected = 1 - 0.5 ** (0.3 * np.arange(20))  # Euler steps are wrong by up to 0.1
    assert_allclose(compute_step_response(model, 20, step_ratio=0.3)[:, 0], expected, atol=0.02)


def test_likelihood_gradient_by_the_dynamics_equals_finite_differences():
    generator = create_generator()
    A, corrections, C, errors = (
        torch.randn(4, 1, *shape, generator=generator).double() / 2 for shape in [(2, 2), (2,), (1, 2), (1,)]
    )
    covariances, R, mask = torch.eye(2).double().expand_as(A), torch.ones(1).double(), torch.ones_like(errors)
    assert torch.autograd.gradcheck(
        lambda A, corrections: KalmanLikelihood.apply(covariances, R, A, corrections, C, errors, mask),
        (A.requires_grad_(), corrections.requires_grad_()),
    )


def test_autocorrelated_sensor_noise_is_predicted_down_to_its_innovations():
    series = simulate_open_loop(1000, pole=0.3, hold=3, noise_std=0)
    innovations = np.random.default_rng(1).normal(0, 0.01, (1000, 3))
    noise = np.column_stack(
        [lfilter([1], [1, -pole], column) for pole, column in zip((0.9, 0.8, 0.7), innovations.T, strict=True)]
    )
    series = ld.Series.from_arrays(series.outputs * [1, 2, -1] + noise, series.inputs)
    model, learner = train_linear_model(series.take(slice(600)), horizon=8, lags=8)
    errors = ld.run_filter(ld.ExtendedKalmanFilter(model), series, create_generator()).predicted - series.outputs
    assert_allclose(errors[600:].std(0), innovations[600:].std(0), rtol=0.06)
    assert not learner.warnings


def test_band_widens_for_an_input_change_that_the_log_cannot_predict():
    model, _ = train_linear_model(simulate_loop(np.zeros(600), 0.9, 3), latent_size=1)
    step = ld.Series.from_arrays(np.zeros(80), np.repeat([0, 1], [50, 30]))
    prediction = ld.forecast(ld.ConsistentFilter(model), step, 50, create_generator())
    expected = 1 - 0.9 ** np.arange(4)
    assert (prediction.low[50:54, 0] < expected).all()
    assert (expected < prediction.high[50:54, 0]).all()
    assert prediction.high[79] - prediction.low[79] > 3 * (prediction.high[49] - prediction.low[49])


def test_redundant_states_do_not_inflate_the_parameter_error():
    model, _ = train_linear_model(simulate_open_loop(500, delay=3), latent_size=6, input_delay=0)
    model.model_error.band_scales.fill_(1)
    prediction = ld.forecast(
        ld.ConsistentFilter(model), simulate_open_loop(80, delay=3, seed=1), 50, create_generator()
    )
    widths = (prediction.high - prediction.low)[:, 0]
    assert widths[50] < 1.25 * widths[49]  # both are one step ahead; only row 50 includes the parameter error


def test_forecast_band_is_calibrated():
    model, _ = train_linear_model(simulate_open_loop(1500), latent_size=1)
    series = simulate_open_loop(2000, seed=1)
    prediction = ld.forecast(ld.ConsistentFilter(model), series, 50, create_generator())
    assert 0.85 < np.mean((prediction.low < series.outputs) & (series.outputs < prediction.high)) < 0.95


def test_offsets_do_not_widen_a_long_forecast():
    model, _ = train_linear_model(simulate_open_loop(600), horizon=8, lags=8)
    model.model_error.band_scales.fill_(1)
    prediction = ld.forecast(ld.ConsistentFilter(model), simulate_open_loop(3000, seed=1), 50, create_generator())
    assert model.model_error.offset_count == 1
    model_std = (prediction.high - prediction.low)[-500:].mean() / (2 * 1.645)
    assert_allclose(model_std, 0.02, rtol=0.15)


def test_parameter_error_equals_that_of_least_squares():
    """The plant is `y = b u + c + noise`, so a prediction at u has the variance `σ² (1 + u²) / n`."""
    model = NeuralModel(1, 1, 1).double().requires_grad_(False)
    model.decoder.matrix[0, 1], model.decoder.bias[0], model.sensor_variance[0] = 2, 1, 0.01
    model.prior_covariance[:], model.process_variance[:] = 1e-12, 1e-12  # the state is not used
    inputs = np.tile([-1.0, 1.0], 50)
    series = ld.Series.from_arrays(2 * inputs + 1, inputs)
    deviations = estimate_model_error(model, series, 0, is_identifiable=True).parameter_deviations
    assert_allclose((3 * deviations[:, -2] + deviations[:, -1]).square().mean(), 0.01 * (1 + 3**2) / 100, rtol=1e-3)


def test_disturbance_state_removes_the_bias_at_a_new_operating_point():
    model, _ = train_linear_model(simulate_open_loop(300), horizon=8, lags=8)
    series = simulate_open_loop(1000, seed=1)
    series = replace(series, outputs=series.outputs + 0.05)
    errors = ld.run_filter(ld.ConsistentFilter(model), series, create_generator()).predicted - series.outputs
    assert abs(errors[500:].mean()) < 0.005
