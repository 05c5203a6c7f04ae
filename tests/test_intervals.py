"""Learned models at other sampling intervals, against the exact flows of the same plants."""

import numpy as np
import pytest
import torch
from conftest import create_generator
from numpy.testing import assert_allclose
from scipy.linalg import expm

import latentdrift as ld
from latentdrift.models.delay import DelayLine
from latentdrift.models.fractional_step import evaluate_step_polynomial, fit_step_coefficients
from latentdrift.models.neural import NeuralModel
from latentdrift.training.neural.assemble import HELD_STEP_COUNT, enable_exponential_step
from latentdrift.training.neural.examples import Examples


def build_nonlinear_model():
    """One step is `x + 0.1 (u − x) − 0.1 tanh(1.5 x)`."""
    model = NeuralModel(1, 1, 1, hidden=[1], activation="tanh", held_step_count=HELD_STEP_COUNT)
    model = model.double().requires_grad_(False)
    model.drift.matrix[:], model.decoder.matrix[0, 0] = torch.tensor([-0.1, 0.1]), 1
    model.drift.weights[0][0, 0], model.drift.weights[1][0, 0] = 1.5, -0.1
    model.process_variance[:], model.prior_covariance[:] = 1e-10, 1e-10
    states = torch.linspace(-1.5, 1.5, 20).double()[None, :, None]
    enable_exponential_step(model, Examples(states, *[torch.zeros_like(states)] * 4))
    return model


def simulate_model(model, inputs, step_ratio, filter_class=ld.ConsistentFilter):
    series = ld.Series.from_arrays(np.full(len(inputs), np.nan), inputs, dt=step_ratio)
    return ld.run_filter(filter_class(model), series, create_generator())


@pytest.mark.parametrize("step_ratio", [0.3, 1, 1.1, 1.5])
def test_step_polynomial_equals_the_matrix_exponential(step_ratio):
    generator_matrix = np.array([[-0.1, 1.2, 0], [-1.2, -0.3, 0], [1, 0, 0]])  # an oscillator and an integrator
    jacobian = expm(generator_matrix) - np.eye(3)
    polynomial = evaluate_step_polynomial(fit_step_coefficients(jacobian), torch.tensor([step_ratio])).numpy()
    transition = np.eye(3) + step_ratio * (np.eye(3) + polynomial) @ jacobian
    assert_allclose(transition, expm(step_ratio * generator_matrix), atol=1e-4)


@pytest.mark.parametrize("filter_class", [ld.ConsistentFilter, ld.ExtendedKalmanFilter])
def test_fractional_steps_compose_to_the_nonlinear_model_step(filter_class):
    model, inputs = build_nonlinear_model(), np.repeat([2.0, -1.0], 6)
    expected = simulate_model(model, inputs, 1.0, filter_class).predicted
    corrected = simulate_model(model, inputs.repeat(4), 0.25, filter_class).predicted[::4]
    model.nonlinear_correction = None
    uncorrected = simulate_model(model, inputs.repeat(4), 0.25, filter_class).predicted[::4]
    assert np.abs(corrected - expected).max() < np.abs(uncorrected - expected).max() / 3


def test_input_is_uncertain_only_between_rows_that_differ_or_are_far_apart():
    model = build_nonlinear_model()
    estimate = simulate_model(model, [1.0, 1.0, 1.0, 2.0], 3.0)
    assert_allclose(estimate.predicted[:3], simulate_model(model, np.ones(7), 1.0).predicted[::3], atol=1e-4)
    assert estimate.std[2] < 1e-3 < 0.1 < estimate.std[3]
    assert simulate_model(model, [1.0, 1.0], 20.0).std[1] > 0.1


def test_forecast_holds_each_input_until_the_next_row():
    model, inputs = build_nonlinear_model(), np.array([2.0, -1.0, 1.5, 0.0, 1.0])
    model.input_moments[1:] = 4
    series = ld.Series.from_arrays(np.full(5, np.nan), inputs, dt=3.0)
    prediction = ld.forecast(ld.ConsistentFilter(model), series, 0, create_generator())
    assert_allclose(prediction.predicted, simulate_model(model, inputs.repeat(3), 1.0).predicted[::3], atol=1e-4)


@pytest.mark.parametrize("step_ratio", [0.3, 1.4])
def test_parameter_error_of_an_oscillator_does_not_depend_on_the_interval(step_ratio):
    """An error of 1 in the bias moves the equilibrium of `x' = A x + b` by `(I − A)⁻¹ 1`."""
    A, model = expm([[-0.03, 0.8], [-0.8, -0.03]]), NeuralModel(2, 1, parameter_draw_count=1).double()
    model.requires_grad_(False).drift.matrix[:], model.decoder.matrix[0, 0] = torch.tensor(A - np.eye(2)), 1
    model.process_variance[:], model.prior_covariance[:], model.sensor_variance[:] = 1e-10, 1e-10 * torch.eye(2), 1e-10
    model.model_error.parameter_deviations[0, 4:6] = 1
    enable_exponential_step(model, Examples(torch.zeros(1, 1, 2).double(), *torch.zeros(4, 1, 1, 0)))
    series = ld.Series.from_arrays(np.full(round(300 / step_ratio), np.nan), dt=step_ratio)
    prediction = ld.forecast(ld.ExtendedKalmanFilter(model), series, 0, create_generator())
    assert_allclose(prediction.high[-1], 1.645 * np.linalg.solve(np.eye(2) - A, np.ones(2))[0], rtol=0.01)


@pytest.mark.parametrize("step_ratio", [0.3, 0.75, 1.0, 1.4])
def test_long_delay_line_shifts_a_sine_without_attenuation(step_ratio):
    """Linear interpolation would leave 57% of the amplitude at a ratio of 0.3."""
    delay_line, states = DelayLine.build_from_taps([(0, 0), (0, 17), (0, 40)], 1), torch.zeros(1, 1, 40)
    times, taps = step_ratio * torch.arange(round(75 / step_ratio)), []
    for u in torch.sin(0.2 * times):
        states, values = delay_line.shift_states(states, u.view(1, 1, 1), torch.full((1, 1, 1), step_ratio))
        taps.append(values[0, 0])
    expected = torch.sin(0.2 * (times[:, None] - torch.tensor([0, 17, 40])))
    assert_allclose(torch.stack(taps)[times > 50], expected[times > 50], atol=0.03)
