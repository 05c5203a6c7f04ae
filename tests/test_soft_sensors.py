"""Soft sensors: the regression of a rarely observed target, and its state-space form."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import latentdrift as ld
from latentdrift.filters.batch import run_filter
from latentdrift.filters.kalman import ExtendedKalmanFilter
from latentdrift.filters.sensitivity import linearise_model
from latentdrift.models.neural import NeuralModel
from latentdrift.ops.lag_regression import fit_lag_regression
from latentdrift.training.neural.soft_sensor import add_soft_sensors

POLE, SENSOR_STD, TARGET_STD = 0.9, 0.5, 0.05


def apply_lag(values, time_constant):
    decay = np.exp(-1 / time_constant)
    return lfilter([0, 1 - decay], [1, -decay], values, axis=0)


def test_weights_equal_those_of_a_dense_gaussian_process():
    random, decay = np.random.default_rng(0), np.exp(-1 / 8)
    regressors = random.normal(size=(2, 900, 2))
    regressors[:, 0] = 0  # both trajectories start in equilibrium
    disturbance = lfilter([0.1 * np.sqrt(1 - decay**2)], [1, -decay], random.normal(size=(2, 900)))
    target = regressors @ [1, 0] + apply_lag((regressors @ [0, 3]).T, 8).T + disturbance + 0.3
    rows = np.sort(random.permutation(1800)[:400])
    sparse_target = np.full(1800, np.nan)
    sparse_target[rows] = target.ravel()[rows] + random.normal(0, 0.1, len(rows))
    intervals = np.where(np.arange(1800) % 900, 1, np.inf)
    fit = fit_lag_regression(regressors.reshape(-1, 2), sparse_target, intervals, [np.eye(2)])
    assert_allclose([fit.time_constant, fit.lag_variance, fit.white_variance], [8, 0.01, 0.01], rtol=0.5)

    lagged = np.stack([apply_lag(part, fit.time_constant) for part in regressors])
    design = np.concatenate([regressors, lagged, np.ones((2, 900, 1))], -1).reshape(1800, -1)[rows]
    correlations = np.exp(-abs(rows[:, None] - rows) / fit.time_constant) * (rows[:, None] // 900 == rows // 900)
    whitened = np.linalg.solve(fit.lag_variance * correlations + fit.white_variance * np.eye(len(rows)), design)
    expected = np.linalg.solve(whitened.T @ design, whitened.T @ sparse_target[rows])
    assert_allclose([*fit.weights[0], fit.weights[1, 1], fit.bias], expected[[0, 1, 3, 4]], atol=0.01)


@torch.no_grad()
def build_sensor_model():
    """One state drives three sensors. The fourth output is the target, whose decoder row is 0."""
    model = NeuralModel(1, 4, dt=2.0).double()
    model.drift.matrix.fill_((POLE - 1) / model.dt)
    model.decoder.matrix[:3] = 1
    model.process_variance.fill_((1 - POLE**2) / model.dt)
    model.sensor_variance.fill_(SENSOR_STD**2)
    return model.requires_grad_(False)


@pytest.mark.parametrize(("reads_sensor_noise", "max_rmse"), [(False, 0.1), (True, 0.05)])
def test_filter_estimates_a_hidden_target_and_keeps_the_model_of_the_sensors(reads_sensor_noise, max_rmse):
    random = np.random.default_rng(1)
    state = lfilter([np.sqrt(1 - POLE**2)], [1, -POLE], random.normal(size=1300))
    sensors = state[:, None] + random.normal(0, SENSOR_STD, (1300, 3))
    target = sensors @ [1, -1, 0.5] if reads_sensor_noise else apply_lag(state, 12)
    observations = np.where(np.arange(1300) % 10, np.nan, target + random.normal(0, TARGET_STD, 1300))
    series = replace(ld.Series.from_arrays(np.column_stack([sensors, observations])), target_indices=(3,))
    series, original = replace(series, dt=np.full(1300, 2.0)), build_sensor_model()
    model = add_soft_sensors(original, series.take(slice(1000)), np.zeros(4))
    assert (model.sensor_correlation is not None) == reads_sensor_noise

    restored = NeuralModel(**model.arguments).double().requires_grad_(False)
    restored.load_state_dict(model.state_dict())
    test_series = series.take(slice(1000, None))
    filter = ExtendedKalmanFilter(restored)
    estimate = run_filter(filter, test_series, torch.Generator(), filtered_outputs=True)
    assert np.sqrt(np.mean((estimate.filtered[30:, 3] - target[1030:]) ** 2)) < max_rmse

    test_series = replace(test_series, outputs=test_series.outputs * [1, 1, 1, np.nan])
    actual, expected = (
        run_filter(other, test_series, torch.Generator()) for other in (filter, ExtendedKalmanFilter(original))
    )
    assert_allclose(actual.predicted[:, :3], expected.predicted[:, :3], atol=1e-6)
    assert_allclose(actual.log_likelihood, expected.log_likelihood, atol=1e-6)

    u, dt = torch.zeros(1, 1, 0).double(), torch.full((1, 1, 1), model.dt).double()
    jacobian = torch.func.jacrev(lambda x: model.transition(x[None, None], u, dt).mean[0, 0])(model.prior_mean)
    assert_allclose(linearise_model(model, model.prior_mean[None], u[0]).A[0], jacobian.detach(), atol=1e-12)
