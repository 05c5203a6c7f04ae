"""The Box–Jenkins estimator, against closed forms and the simulated plants' equations."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import create_generator
from numpy.testing import assert_allclose
from plants import (
    TWO_LOOP_DELAYS,
    TWO_LOOP_GAINS,
    TWO_LOOP_POLES,
    compute_step_response,
    simulate_loop,
    simulate_two_loops,
)
from scipy.linalg import toeplitz
from scipy.signal import lfilter
from test_training_identification import train_linear_model

import latentdrift as ld
from latentdrift.settings.training import NeuralSettings
from latentdrift.training.neural.box_jenkins.fit import fit_box_jenkins
from latentdrift.training.neural.box_jenkins.kernels import whiten_columns
from latentdrift.training.neural.box_jenkins.parameters import add_pole, discretise_rates
from latentdrift.training.neural.latent_data import LatentTrainingData, Units
from latentdrift.training.neural.structure import propose_input_structures

POLE, ROW_COUNT = 0.96, 900


def apply_lag(values):
    return lfilter([0, 1 - POLE], [1, -POLE], values)


def simulate_log(load=0.0, transform=lambda u: u, seed=0):
    random = np.random.default_rng(seed)
    u = random.uniform(-1, 1, ROW_COUNT // 60).repeat(60)
    return ld.Series.from_arrays(apply_lag(2 * transform(u) + load) + random.normal(0, 0.02, ROW_COUNT), u)


def fit_series(series, **settings):
    structure = propose_input_structures(*ld.split(series), NeuralSettings(**settings))[0]
    data = LatentTrainingData(series, Units.build_from_series(series), structure, structure.max_delay)
    return fit_box_jenkins(data, NeuralSettings())


def test_added_poles_are_the_eigenvalues():
    rates, log_rates = [0.5, 0.01, 2.0, 0.1], ()
    for rate in rates:
        log_rates = add_pole(log_rates, rate)
    assert_allclose(np.sort(np.linalg.eigvals(discretise_rates(log_rates)[0])), np.sort(np.exp(np.negative(rates))))


def test_whitening_equals_the_cholesky_factor_with_missing_rows():
    random, weights = np.random.default_rng(0), np.array([2.0, -3.0])
    A, columns, is_observed = discretise_rates((-1.0, -2.0))[0], random.normal(size=(2, 30)), random.random(30) < 0.7
    covariance = np.eye(30) + toeplitz([weights @ np.linalg.matrix_power(A, lag) @ weights for lag in range(30)])
    factor, whitened = np.linalg.cholesky(covariance[is_observed][:, is_observed]), np.empty((2, is_observed.sum()))
    log_determinant = whiten_columns(A, weights, columns, is_observed, np.ones(30, np.float32), np.arange(30), whitened)
    assert_allclose(whitened.T, np.linalg.solve(factor, columns.T[is_observed]))
    assert_allclose(log_determinant, 2 * np.log(factor.diagonal()).sum())


@pytest.mark.parametrize(
    "load", [0.8 * (np.arange(ROW_COUNT) > 500), np.linspace(0, 1, ROW_COUNT)], ids=["step", "ramp"]
)
def test_unmeasured_load_is_not_learned_as_a_response(load):
    series = simulate_log(load)
    _, learner = train_linear_model(series)
    model = learner.refit(series)
    assert_allclose(compute_step_response(model, 300)[:, 0], 2 * (1 - POLE ** np.arange(300)), atol=0.04)
    assert "A load step or a trend" in learner.summary
    other = simulate_log(load=-0.5, seed=1)
    prediction = ld.forecast(ld.ConsistentFilter(model), other, 150, create_generator())
    assert np.abs(prediction.predicted - other.outputs)[150:].mean() < 0.06


def test_each_path_of_coupled_loops_has_its_own_dead_time():
    model, _ = fit_series(simulate_two_loops(2000)).assemble_model()
    for index in range(2):
        lags = np.maximum(np.arange(200)[:, None] - TWO_LOOP_DELAYS[:, index], 0)
        response = compute_step_response(model, 200, index) / TWO_LOOP_GAINS[:, index]
        assert_allclose(response, 1 - TWO_LOOP_POLES[:, index] ** lags, atol=0.1)


def test_fractional_dead_time_is_estimated_unless_it_is_set():
    series = simulate_log(transform=lambda u: lfilter([0, 0, 0, 0, 0.5, 0.5], 1, 20 * u))
    assert_allclose(fit_series(series).models[0].paths[0].delay, 4.5, atol=0.05)
    assert fit_series(series, input_delay=2).models[0].paths[0].delay == 2


def test_only_a_true_nonlinearity_improves_the_criterion():
    linear, nonlinear = simulate_log(), simulate_log(transform=lambda u: u + 0.1 * u**2)
    regressor = apply_lag(linear.inputs[:, 0] ** 2)[:, None]
    assert fit_series(linear).compute_regressor_gain(regressor) < 0
    assert fit_series(nonlinear).compute_regressor_gain(regressor) > 10


def test_disturbance_that_two_sensors_share_is_correlated():
    series, random = simulate_log(), np.random.default_rng(1)
    disturbance = lfilter([0.1], [1, -0.9], random.normal(size=(ROW_COUNT, 1)), axis=0)
    outputs = series.outputs * [1, -1] + disturbance + random.normal(0, 0.02, (ROW_COUNT, 2))
    series = ld.Series.from_arrays(outputs, series.inputs)
    model, _ = fit_series(series).assemble_model()
    masked = replace(series, outputs=np.where(np.arange(ROW_COUNT)[:, None] > [ROW_COUNT, 100], np.nan, outputs))
    errors = ld.run_filter(ld.ExtendedKalmanFilter(model), masked, create_generator()).predicted - outputs
    assert errors[150:, 1].std() < 0.6 * disturbance.std()


def test_load_of_an_integrating_plant_changes_its_slope():
    series = simulate_log()
    flows = 0.01 * (series.inputs[:, 0] - 0.4 * (np.arange(ROW_COUNT) > 400))
    noise = np.random.default_rng(1).normal(0, 0.01, ROW_COUNT)
    series = ld.Series.from_arrays(lfilter([0, 1], [1, -1], flows) + noise, series.inputs)
    model, _ = fit_series(series).assemble_model()
    prediction = ld.forecast(ld.ExtendedKalmanFilter(model), series, 650, create_generator())
    assert abs(prediction.predicted - series.outputs)[-1] < 0.1  # the load alone moves the output by 1


def test_unstable_plant_keeps_its_pole():
    set_points = np.random.default_rng(0).uniform(-1, 1, 12).repeat(50)
    model = train_linear_model(simulate_loop(set_points, 1.02, 3, 0.1, noise_std=0.03))[0]
    response = compute_step_response(model, 200)[:, 0]
    assert response[-1] > 2 * 0.1 * 200  # twice that of an integrator


def test_thermostat_log_keeps_the_gain_that_a_biased_free_run_hides():
    random = np.random.default_rng(0)
    loads, flow, state = lfilter([0.1], [1, -0.993], random.normal(size=2500)), 0.0, 0.0
    inputs, outputs = np.zeros((2, 2500))
    for row in range(1, 2500):
        flow += (10 * inputs[row - 1] - 5 - flow) / 8
        state += (flow + loads[row] - state) / 60
        outputs[row] = state + random.normal(0, 0.03)
        inputs[row] = inputs[row - 1] if abs(outputs[row]) < 0.5 else outputs[row] < 0
    model = train_linear_model(ld.Series.from_arrays(outputs, inputs))[0]
    assert_allclose(compute_step_response(model, 200)[-1, 0], 10 * (1 - np.exp(-200 / 60)), rtol=0.25)
