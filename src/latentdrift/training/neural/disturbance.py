"""Append disturbance states to a latent model: autocorrelated noise, and offsets at new operating points.

An offset is a slowly varying mean of the innovations, so it enters the output directly and the state through the Kalman
gain. The filter then has integral action, whether the offset is in a sensor or in the drift.
"""

import numpy as np
import torch
from scipy.linalg import solve_discrete_are
from torch.nn.functional import pad

from latentdrift.evaluation.metrics import compute_prediction_rmse
from latentdrift.filters.forecast import select_validation_warmup
from latentdrift.filters.sensitivity import get_sensor_covariance, linearise_model
from latentdrift.models.model_error import ModelError
from latentdrift.models.neural import NeuralModel
from latentdrift.series import Series
from latentdrift.training.neural.noise import Disturbances
from latentdrift.training.neural.validation import predict_outputs

# A bandwidth is the fraction of a bias that one row removes. The noise model amplifies an offset in the drift only.
_MAX_DRIFT_BANDWIDTH, _MAX_OUTPUT_BANDWIDTH = 0.03, 0.25
# The fractions that the error in the estimated offsets may add to a free run's MSE.
_MAX_DRIFT_COST, _MAX_OUTPUT_COST = 0.25, 0.04
# A forecast uses the offsets only if they are significant, so those in the drift may also cost this fraction of the
# outputs' variance, if that buys a bandwidth which removes a bias within a typical log.
_MAX_VARIANCE_COST, _MIN_USEFUL_BANDWIDTH = 0.03, 0.005
_DECAY_FRACTION = 0.005  # of the output bandwidth; about this fraction of a bias remains
_MAX_OFFSET_COUNT, _MAX_ROW_COUNT = 8, 4_096


@torch.no_grad()
def add_coloured_noise(model: NeuralModel, disturbances: Disturbances) -> NeuralModel:
    """`disturbances` is in standardised units. Its states are transformed so that their noise is independent."""
    variances, axes = torch.linalg.eigh(disturbances.covariance)
    output_matrix = model.decoder.output_scale[:, None] * disturbances.matrix @ axes
    drift = pad(-axes.T * disturbances.rates @ axes, (0, 0, model.learned_state_count + model.disturbance_count, 0))
    prior_covariance = axes.T @ disturbances.stationary_covariance @ axes
    return model.append_disturbances(drift, output_matrix, variances.clamp(min=1e-14), prior_covariance)


@torch.no_grad()
def add_offsets(model: NeuralModel, series: Series) -> NeuralModel:
    """Return `model` with offsets that adapt as fast as its free run on the training `series` permits.

    The error in an estimated offset persists in a free run, where the noise model amplifies it. For that reason too,
    the offsets start at 0. With many outputs, they span the innovations' principal components.
    """
    series = series.take_first_rows(_MAX_ROW_COUNT)
    warmup = select_validation_warmup(series)
    horizon = int(series.position.max()) + 1 - warmup
    free_run_rmse = compute_prediction_rmse(
        predict_outputs(model, series, warmup), series.outputs, series.position >= warmup
    ).by_column
    system, output_scale = (
        linearise_model(model, model.prior_mean[None], model.input_moments[:1]),
        model.decoder.output_scale.numpy(),
    )
    A, C = system.A[0], system.C[0] / output_scale[:, None]
    Q = np.diag(model.process_variance[model.undelayed_state_indices].numpy() * model.dt)
    R = get_sensor_covariance(model) / np.outer(output_scale, output_scale)
    P = solve_discrete_are(A.T, C.T, Q, R)
    innovation_covariance = C @ P @ C.T + R
    variances, axes = np.linalg.eigh(_weight_by_observation_rate(innovation_covariance, series))
    factor = (axes * variances.clip(0) ** 0.5)[:, -_MAX_OFFSET_COUNT:]
    gain = A @ P @ C.T @ np.linalg.solve(innovation_covariance, factor)

    states, squared_responses = np.zeros_like(gain), np.zeros(len(C))
    for _ in range(horizon):
        squared_responses += np.square(C @ states + factor).sum(1) / horizon
        states = (A @ states + gain).clip(-1e50, 1e50)
    reference_mse = np.fmax(np.square(free_run_rmse / output_scale), innovation_covariance.diagonal())
    # Without a true offset, the estimate has a variance of `bandwidth / 2`.
    bandwidth = 2 * _MAX_DRIFT_COST / max(np.mean(squared_responses / reference_mse), 1e-9)
    fast_bandwidth = 2 * _MAX_VARIANCE_COST / max(np.mean(squared_responses), 1e-12)
    bandwidth = min(_MAX_DRIFT_BANDWIDTH, max(bandwidth, fast_bandwidth * (fast_bandwidth > _MIN_USEFUL_BANDWIDTH)))
    innovation_fraction = max(np.mean(innovation_covariance.diagonal() / reference_mse), 1e-9)
    output_bandwidth = min(_MAX_OUTPUT_BANDWIDTH, 2 * _MAX_OUTPUT_COST / innovation_fraction)
    identity = torch.eye(factor.shape[1]).double()
    drift = torch.cat([torch.from_numpy(bandwidth * gain), -_DECAY_FRACTION * output_bandwidth * identity])
    output_matrix = torch.from_numpy(output_bandwidth * output_scale[:, None] * factor)
    model = model.append_disturbances(drift, output_matrix, identity.diagonal(), identity)
    model.model_error = ModelError(0, 0, len(C)).double()
    model.model_error.offset_count.fill_(len(identity))
    return model


def _weight_by_observation_rate(covariance: np.ndarray, series: Series) -> np.ndarray:
    """Scale the part of each output's variance that more frequent outputs do not explain by its observation rate.

    The bandwidth of a rarely observed output's offset is then per observation.
    """
    counts = np.isfinite(series.outputs).sum(0)
    order = np.argsort(-counts)
    factor = np.linalg.cholesky(covariance[np.ix_(order, order)])[np.argsort(order)]
    return factor * (counts[order] / max(counts.max(), 1)) @ factor.T
