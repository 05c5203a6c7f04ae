"""Fit autocorrelated noise in the outputs, which a latent model's few states cannot represent.

The states are selected for the response to the inputs. Without this noise, the filter would leave the remaining
errors correlated in time and between outputs, and lose one step ahead to a plain autoregression.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentdrift.training.neural.likelihood import minimise_loss, transform_covariance
from latentdrift.training.neural.noise import Disturbances, LinearisedTrajectory, compute_negative_log_likelihood

_MAX_DISTURBANCE_COUNT = 8  # a filter's cost grows with the square of the number of states
_INITIAL_RATE, _MIN_RATE = 0.1, 1e-3  # in one step
_INITIAL_VARIANCE_FRACTION = 0.1  # of the observer's mean squared errors
_PARAMETER_BOUNDS = (-8.0, 8.0)
_MIN_ROW_COUNT, _MAX_ROW_COUNT, _MAX_FLOP_COUNT = 256, 4_096, 2e7  # of one evaluation of the likelihood


class StationaryNoise(NamedTuple):
    Q: Tensor
    R: Tensor  # the diagonal
    disturbances: Disturbances | None = None

    def scale_covariances(self, factor: float) -> StationaryNoise:
        disturbances = self.disturbances
        if disturbances is not None:
            disturbances = disturbances._replace(covariance=factor * disturbances.covariance)
        return StationaryNoise(factor * self.Q, factor * self.R, disturbances)


def fit_coloured_noise(
    trajectory: LinearisedTrajectory, initial: StationaryNoise, sensor_variance_floor: Tensor, targets: Sequence[int]
) -> StationaryNoise:
    """Maximise the likelihood with and without disturbances, and select by the Bayesian information criterion.

    Return `initial` for a model that is too large for that.
    """
    output_indices = _select_disturbed_outputs(trajectory, targets)
    length, window_count, output_count, state_count = trajectory.C.shape
    disturbance_count = len(output_indices)
    row_count = min(_MAX_ROW_COUNT, _MAX_FLOP_COUNT / (output_count * (state_count + disturbance_count) ** 2))
    if row_count < _MIN_ROW_COUNT:
        return initial
    window_indices = np.linspace(0, window_count - 1, min(window_count, int(row_count / length))).astype(int)
    trajectory = trajectory.select_windows(window_indices, torch.device("cpu"))

    observation_counts = trajectory.observation_mask.sum((0, 1))
    error_variances = trajectory.errors.square().sum((0, 1)) / observation_counts.clamp(min=1) + sensor_variance_floor
    disturbances = Disturbances(
        matrix=torch.eye(output_count).double()[:, output_indices],
        rates=torch.full((disturbance_count,), _INITIAL_RATE).double(),
        covariance=torch.diag(_INITIAL_VARIANCE_FRACTION * error_variances[output_indices]),
    )
    white, white_loss = _maximise_likelihood(trajectory, initial, sensor_variance_floor)
    coloured_start = initial._replace(disturbances=disturbances)
    coloured, coloured_loss = _maximise_likelihood(trajectory, coloured_start, sensor_variance_floor)
    observation_count = max(observation_counts.sum().item(), 2)
    parameter_count = disturbance_count * (disturbance_count + 3) / 2
    penalty = parameter_count * np.log(observation_count) / (2 * observation_count)
    return coloured if coloured_loss + penalty < white_loss else white


def _select_disturbed_outputs(trajectory: LinearisedTrajectory, targets: Sequence[int]) -> list[int]:
    """Return the `targets` first, and then the outputs whose consecutive errors are most correlated."""
    errors = trajectory.errors
    correlations = ((errors[1:] * errors[:-1]).sum((0, 1)) / errors.square().sum((0, 1))).nan_to_num(0)
    return list(dict.fromkeys([*targets, *correlations.argsort(descending=True).tolist()]))[:_MAX_DISTURBANCE_COUNT]


def _maximise_likelihood(
    trajectory: LinearisedTrajectory, initial: StationaryNoise, sensor_variance_floor: Tensor
) -> tuple[StationaryNoise, float]:
    """The parameters are relative to `initial`, so that all have a similar curvature."""
    disturbance_count = 0 if initial.disturbances is None else len(initial.disturbances.rates)
    sizes = [initial.Q.numel(), len(initial.R), disturbance_count, disturbance_count**2]

    def build_noise(parameters: Tensor) -> StationaryNoise:
        process_part, log_sensor_factors, logit_changes, disturbance_part = parameters.split(sizes)
        disturbances = initial.disturbances
        if disturbances is not None:
            rates = _MIN_RATE + (1 - _MIN_RATE) * (disturbances.rates.logit() + 2 * logit_changes).sigmoid()
            covariance = transform_covariance(disturbances.covariance, disturbance_part)
            disturbances = Disturbances(disturbances.matrix, rates, covariance)
        R = sensor_variance_floor + (initial.R - sensor_variance_floor).clamp(min=0) * (2 * log_sensor_factors).exp()
        return StationaryNoise(transform_covariance(initial.Q, process_part), R, disturbances)

    compute_loss = partial(compute_negative_log_likelihood, trajectory)
    parameters, loss = minimise_loss(lambda values: compute_loss(*build_noise(values)), sum(sizes), _PARAMETER_BOUNDS)
    return (build_noise(parameters), loss) if np.isfinite(loss) else (initial, np.inf)
