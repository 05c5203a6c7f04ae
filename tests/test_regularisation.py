"""Linear models on logs that excite the plant poorly, and forecasts with and without offsets."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import create_generator
from numpy.testing import assert_allclose
from plants import compute_step_response, simulate_loop, simulate_open_loop
from scipy.optimize import approx_fprime
from scipy.signal import lfilter
from test_training_identification import train_linear_model

import latentdrift as ld
from latentdrift.ops.network import Network
from latentdrift.settings.training import TrainerSettings
from latentdrift.training.neural.objective import Objective
from latentdrift.training.neural.observer import Observer
from latentdrift.training.neural.regularisation import Roughness, regularise_observer
from latentdrift.training.stages import StageRunner
from latentdrift.training.windows import Grid


def apply_lags(inputs, *time_constants):
    for pole in np.exp(-1 / np.array(time_constants)):
        inputs = lfilter([0, 1 - pole], [1, -pole], inputs)
    return inputs


def build_grid(outputs, inputs):
    return Grid(
        outputs.astype(np.float32), inputs.astype(np.float32), np.ones(len(outputs), np.float32), np.zeros(1, int)
    )


def build_observer(state_count, output_count, has_feedthrough):
    point_size = state_count + len(has_feedthrough)
    networks = Network(point_size, [], state_count), Network(point_size, [], output_count)
    unbounded = torch.tensor([[-torch.inf], [torch.inf]]).repeat(1, output_count)
    return Observer(*networks, unbounded, 8, has_feedthrough).requires_grad_(False)


@pytest.mark.parametrize("seed", range(2))
def test_model_of_a_single_sine_has_no_spurious_fast_response(seed):
    inputs = np.round(50 + 50 * np.sin(np.arange(900) / 25))
    outputs = apply_lags(inputs, 80, 20, 5) + np.random.default_rng(seed).normal(0, 0.2, len(inputs))
    model, _ = train_linear_model(ld.Series.from_arrays(outputs, inputs), latent_size=2, input_delay=0)
    assert_allclose(compute_step_response(model, 10)[:, 0], apply_lags(np.ones(10), 80, 20, 5), atol=0.012)


def test_roughness_gradient_equals_finite_differences():
    random, observer = np.random.default_rng(0), build_observer(3, 2, [True, False])
    observer.load_parameter_vector(torch.from_numpy(random.normal(0, 0.3, len(observer.flatten_parameters()))))
    roughness = Roughness(observer, build_grid(np.zeros((300, 2)), np.sin(np.arange(300)[:, None] / [10, 30])))
    vector = observer.flatten_parameters().double().numpy()
    assert_allclose(2 * roughness.linearise(vector)[0], approx_fprime(vector, roughness.compute_value), 1e-4, 1e-4)


def test_growing_mode_that_the_windows_do_not_reveal_is_removed():
    series, observer = simulate_open_loop(600), build_observer(2, 1, [False])
    observer.drift.matrix[:] = torch.tensor([[-0.2, 0, 0.2], [0, 0.01, 1e-5]])
    observer.decoder.matrix[0, :2], observer.initial_state_matrix[0, 0] = 1, 1
    grid, runner = build_grid(series.outputs, series.inputs), StageRunner(TrainerSettings(enable_progress_bar=False))
    observer = regularise_observer(observer, Objective(8, 16, 0.2, 64), grid, runner)
    poles = 1 + np.linalg.eigvals(observer.drift.matrix[:, :2].numpy())
    assert np.abs(poles - 0.8).min() < 0.01
    assert np.abs(poles).max() <= 1


def simulate_slow_plant(row_count, load, seed):
    random = np.random.default_rng(seed)
    inputs = random.uniform(-1, 1, row_count).repeat(50)[:row_count]
    outputs = apply_lags(inputs + load + random.normal(0, 0.1, row_count), 60)
    return ld.Series.from_arrays(outputs + random.normal(0, 0.005, row_count), inputs)


def test_offsets_remove_a_load_but_leave_a_nominal_forecast_unchanged():
    model, _ = train_linear_model(simulate_slow_plant(800, 0, seed=0))
    nominal, loaded = simulate_slow_plant(700, 0, seed=1), simulate_slow_plant(700, 0.3, seed=1)
    kalman_filter = ld.ExtendedKalmanFilter(model)
    errors = (ld.run_filter(kalman_filter, loaded, create_generator()).predicted - loaded.outputs)[100:]
    assert abs(errors.mean()) < 0.15 * errors.std()

    both = ld.Series.from_arrays(np.stack([nominal.outputs, loaded.outputs]), np.stack([nominal.inputs] * 2))
    predicted = ld.forecast(kalman_filter, both, 300, create_generator()).predicted.reshape(2, -1)
    assert abs((predicted[1] - loaded.outputs[:, 0])[300:].mean()) < 0.08
    model.disturbance_drift[:, -1], model.disturbance_matrix[:, -1] = 0, 0
    unobserved = replace(nominal, outputs=np.where(nominal.position[:, None] < 300, nominal.outputs, np.nan))
    assert_allclose(
        predicted[0], ld.run_filter(kalman_filter, unobserved, create_generator()).predicted[:, 0], atol=1e-6
    )


def test_band_stays_wide_after_a_step_of_an_input_that_only_a_pi_controller_moved():
    model, learner = train_linear_model(simulate_loop(np.zeros(800), 0.9, 2, 0.2), latent_size=2)
    assert "cannot be identified" in learner.warnings[0]
    step = ld.Series.from_arrays(np.zeros(150), np.repeat([0, 1], [50, 100]))
    prediction = ld.forecast(ld.ExtendedKalmanFilter(model), step, 50, create_generator())
    expected = 1 - 0.9 ** np.arange(100)
    assert ((prediction.low[50:, 0] < expected) & (expected < prediction.high[50:, 0])).all()
