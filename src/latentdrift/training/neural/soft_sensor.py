"""Refit each rarely observed target as a Bayesian regression on what the filter knows from the other signals.

Its few observations overfit a decoder row that has no prior. The regressors are the decoder's standardised inputs and
the disturbances, and the regression's lag becomes a disturbance state. The filter's estimate of the target is then
that regression, and the model of the other outputs is unchanged.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy.linalg import block_diag
from torch.nn.functional import pad

from latentdrift.filters.batch import run_filter
from latentdrift.filters.estimate import FilterDivergedError
from latentdrift.filters.steps import compute_step_intervals
from latentdrift.models.neural import NeuralModel
from latentdrift.ops.lag_regression import LagRegression, fit_lag_regression
from latentdrift.series import Series, apply_forward_fill
from latentdrift.training.neural.latent_data import find_frequent_outputs
from latentdrift.training.neural.validation import get_filter

_MAX_ROW_COUNT = 20_000
_MAX_CORRELATED_OUTPUT_COUNT = 64  # a filter's cost with a full R grows with the square of the number of outputs
_MIN_LOG_BAYES_FACTOR = 5.0  # for the sensors' residuals as regressors
_WEIGHT_ERROR_FACTOR = 2.0  # on its variance at the training rows, as other rows extrapolate
_WEIGHT_ERROR_OBSERVATION_COUNT = 5  # of the target, in the time constant of that error
_MOVED_NOISE_FRACTION = 0.999  # the remainder keeps R positive definite


@torch.no_grad()
def add_soft_sensors(model: NeuralModel, series: Series, sensor_variance_floor: np.ndarray) -> NeuralModel:
    """Return `model` with more disturbances for the rare targets. `sensor_variance_floor` [M] is standardised."""
    is_sensor = find_frequent_outputs(series.outputs)
    series = series.take(np.concatenate(series.trajectories)[:_MAX_ROW_COUNT])
    is_rare = ~is_sensor & np.isfinite(series.outputs).any(0)
    targets = [index for index in series.target_indices or () if is_rare[index]]
    if not targets or model.decoder.hidden:
        return model
    try:
        regressors, residuals = _estimate_regressors(model, series, is_sensor)
    except FilterDivergedError:
        return model
    intervals, step_counts = compute_step_intervals(model, series)
    intervals = np.where(step_counts > 0, intervals / model.dt, np.inf)
    outputs = (series.outputs - model.decoder.output_mean.numpy()) / model.decoder.output_scale.numpy()

    def fit_targets(regressors: np.ndarray, signal_groups: list[np.ndarray]) -> list[LagRegression]:
        return [fit_lag_regression(regressors, outputs[:, index], intervals, signal_groups) for index in targets]

    signal_groups = _build_signal_groups(model, is_sensor)
    regressions = fit_targets(regressors, signal_groups)
    if len(is_sensor) <= _MAX_CORRELATED_OUTPUT_COUNT:
        # A variation that is white and unique to a sensor is noise to the model, but may affect a target.
        residual_signals = np.eye(len(is_sensor))[is_sensor]
        all_signals = block_diag(np.vstack(signal_groups), residual_signals)
        signal_groups = np.split(all_signals, np.cumsum([len(group) for group in signal_groups]))
        alternatives = fit_targets(np.hstack([regressors, residuals]), signal_groups)
        if sum(fit.loss for fit in regressions) - sum(fit.loss for fit in alternatives) > _MIN_LOG_BAYES_FACTOR:
            model, regressions = _add_noise_states(model, alternatives, is_sensor)
    for index, regression in zip(targets, regressions, strict=True):
        white_variance = max(regression.white_variance, sensor_variance_floor[index])
        model = _replace_output(model, index, regression._replace(white_variance=white_variance))
        # The error in the weights varies as slowly as the regressors, so later observations can correct it.
        variance = _WEIGHT_ERROR_FACTOR * regression.weight_error_variance
        time_constant = _WEIGHT_ERROR_OBSERVATION_COUNT * len(series) / np.isfinite(outputs[:, index]).sum()
        model = _append_lag(model, index, time_constant, variance, variance)
    return model


def _estimate_regressors(model: NeuralModel, series: Series, is_sensor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Filter the sensors alone. Return the regressors, and the standardised residuals [rows, M] or 0 without one."""
    series = replace(series, outputs=np.where(is_sensor, series.outputs, np.nan))
    estimate = run_filter(get_filter(model), series, torch.Generator().manual_seed(0))
    states, decoder = torch.from_numpy(estimate.mean), model.decoder
    inputs = torch.tensor(apply_forward_fill(series.inputs, series, model.input_moments[0].numpy()))
    points = (torch.cat(model.read_network_inputs(states, inputs), -1) - decoder.input_mean) / decoder.input_scale
    regressors = np.hstack([points.numpy(), estimate.mean[:, states.shape[1] - model.disturbance_count :]])
    residuals = series.outputs - model.decode(states[None], inputs[None])[0].clamp(*model.saturation).numpy()
    return regressors, np.where(estimate.used, residuals / decoder.output_scale.numpy(), 0)


def _build_signal_groups(model: NeuralModel, is_sensor: np.ndarray) -> list[np.ndarray]:
    """Return two matrices on the regressors: for the sensors and the inputs, and for the learned states."""
    state_count, point_size = model.learned_state_count, model.decoder.matrix.shape[1]
    sensor_matrix, identity = model.decoder.matrix.detach(), np.eye(point_size + model.disturbance_count)
    if model.disturbance_count:
        sensor_matrix = torch.cat([sensor_matrix, model.disturbance_matrix / model.decoder.output_scale[:, None]], 1)
    signals = np.vstack([sensor_matrix.numpy()[is_sensor], identity[state_count:point_size]])
    state_variance = model.prior_covariance.diagonal()[:state_count].mean().item()
    return [signals, identity[:state_count] / state_variance**0.5]


def _add_noise_states(
    model: NeuralModel, regressions: list[LagRegression], is_sensor: np.ndarray
) -> tuple[NeuralModel, list[LagRegression]]:
    """Move the components of the sensor noise that `regressions` read from R to white states.

    Return the regressions with weights on those states, in place of their last M weights on the residuals.
    """
    weights, output_count = np.vstack([regression.weights for regression in regressions]), len(is_sensor)
    noise_stds = model.sensor_variance.sqrt().numpy()
    noise_weights = weights[:, -output_count:] * noise_stds / model.decoder.output_scale.numpy()
    axes, state_weights = np.linalg.qr(noise_weights[:, is_sensor].T)
    loadings = torch.from_numpy(np.eye(output_count)[:, is_sensor] @ axes * _MOVED_NOISE_FRACTION**0.5)
    identity = torch.eye(axes.shape[1]).double()
    drift = pad(-identity, (0, 0, model.learned_state_count + model.disturbance_count, 0))
    model = model.append_disturbances(
        drift, torch.from_numpy(noise_stds[:, None]) * loadings, identity.diagonal(), identity
    )
    remainder = torch.eye(output_count) - loadings @ loadings.T
    model.sensor_variance *= remainder.diagonal()
    model.sensor_correlation = remainder / torch.outer(remainder.diagonal(), remainder.diagonal()).sqrt()
    weights = np.hstack([weights[:, :-output_count], state_weights.T / _MOVED_NOISE_FRACTION**0.5])
    parts = zip(regressions, np.split(weights, len(regressions)), strict=True)
    return model, [regression._replace(weights=part) for regression, part in parts]


def _replace_output(model: NeuralModel, index: int, regression: LagRegression) -> NeuralModel:
    """Append the lag to the states, and make `regression` the model of the output `index`."""
    state_count, point_size = model.learned_state_count, model.decoder.matrix.shape[1]
    missing_count = point_size + model.disturbance_count - regression.weights.shape[1]  # the lags of earlier targets
    direct_weights, lag_weights = pad(torch.from_numpy(regression.weights), (0, missing_count))

    # A trajectory starts with the lag near its equilibrium.
    state_weights = torch.zeros_like(model.prior_mean)
    state_weights[model.undelayed_state_indices] = torch.cat([lag_weights[:state_count], lag_weights[point_size:]])
    cross_covariance = model.prior_covariance @ state_weights
    variance = state_weights @ cross_covariance + lag_weights[state_count:point_size].square().sum()
    variance = variance.item() + regression.start_variance
    extended = _append_lag(model, index, regression.time_constant, regression.lag_variance, variance)
    extended.prior_mean[-1] = state_weights @ model.prior_mean
    extended.prior_covariance[-1, :-1] = extended.prior_covariance[:-1, -1] = cross_covariance

    if extended.disturbance_forcing is None:
        extended.disturbance_forcing = torch.zeros(extended.disturbance_count, point_size).double()
    rate, scale = -extended.disturbance_drift[-1, -1], model.decoder.output_scale[index]
    extended.disturbance_forcing[-1] = rate * lag_weights[:point_size] / model.decoder.input_scale
    extended.disturbance_drift[-1, :-1] = rate * lag_weights[point_size:]
    extended.decoder.matrix[index], extended.decoder.bias[index] = direct_weights[:point_size], regression.bias
    extended.disturbance_matrix[index, :-1] = scale * direct_weights[point_size:]
    extended.sensor_variance[index] = scale**2 * regression.white_variance
    return extended


def _append_lag(
    model: NeuralModel, index: int, time_constant: float, variance: float, prior_variance: float
) -> NeuralModel:
    """Add a first-order autoregression with the stationary `variance` to the standardised output `index`."""
    rate = -np.expm1(-1 / time_constant)
    return model.append_disturbances(
        drift=pad(torch.tensor([[-rate]]), (0, 0, model.learned_state_count + model.disturbance_count, 0)),
        output_matrix=torch.diag(model.decoder.output_scale)[:, [index]],
        variances=torch.tensor([variance * rate * (2 - rate)]),
        prior_covariance=torch.tensor([[prior_variance]]),
    )
