"""Fit a latent model's process and sensor noise, by the likelihood of a Kalman filter along the observer's states."""

from dataclasses import replace
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from latentdrift.models.neural import compute_variance_factor
from latentdrift.ops.network import Network
from latentdrift.training.neural.likelihood import KalmanLikelihood
from latentdrift.training.neural.observer import Observer
from latentdrift.training.stages import AdamStage
from latentdrift.training.windows import Grid

_MIN_WINDOW_LENGTH, _MAX_WINDOW_LENGTH = 32, 128
_BURN_IN_ROW_COUNT = 8
_MAX_ROW_COUNT, _BATCH_ROW_COUNT = 8_192, 1_536
# The observer has diverged in a window that exceeds either of these.
_MAX_ERROR_RATIO = 100  # of its mean squared error to the upper quartile over all windows
_MAX_STATE_MAGNITUDE = 100


class LinearisedTrajectory(NamedTuple):
    """The model linearised about the observer's states, as [length, windows, ...].

    The true state's deviation δ from them obeys `δ' = A δ − corrections + w` and `errors = C δ + v`.
    """

    points: Tensor  # the states, followed by the inputs
    A: Tensor
    C: Tensor
    corrections: Tensor
    errors: Tensor
    observation_mask: Tensor
    step_ratios: Tensor
    input_noise_factors: Tensor  # [length, windows, D, U or 0], of the covariance that missing inputs add to w

    @classmethod
    @torch.no_grad()
    def build_from_observer(cls, observer: Observer, grid: Grid) -> LinearisedTrajectory:
        window_length = int(np.clip(grid.typical_length - observer.lag_count, _MIN_WINDOW_LENGTH, _MAX_WINDOW_LENGTH))
        length, state_count = observer.lag_count + window_length, observer.state_count
        start_rows = grid.find_window_starts(
            observer.lag_count + 1, window_length - _BURN_IN_ROW_COUNT, _MAX_ROW_COUNT // window_length
        )
        windows = grid.extract_windows(start_rows, length)
        first_row = max(0, min(observer.lag_count, len(windows.outputs) - window_length))
        points, errors = (values[first_row:] for values in observer(windows, length))
        step_ratios = windows.step_ratios[first_row:]
        outputs, (low, high) = windows.outputs[first_row:], observer.saturation_levels
        is_censored = ((outputs <= low) | (outputs >= high)) & (errors == 0)
        mask = windows.observation_mask[first_row:] * ~is_censored
        drift_jacobian = observer.drift.compute_jacobian(points).input_jacobian
        decoder_jacobian = observer.decoder.compute_jacobian(points * observer.decoder_mask).input_jacobian
        input_noise_factors = drift_jacobian[..., :0]
        if grid.input_variances is not None:
            variances = (
                replace(grid, inputs=grid.input_variances).extract_windows(start_rows, length).inputs[first_row:]
            )
            input_noise_factors = drift_jacobian[..., state_count:] * (variances.sqrt() * step_ratios)[..., None, :]
        trajectory = cls(
            points=points,
            A=torch.eye(state_count) + step_ratios[..., None] * drift_jacobian[..., :state_count],
            C=decoder_jacobian[..., :state_count] * mask[..., None],
            corrections=errors @ observer.gain.T,
            errors=errors * mask,
            observation_mask=mask,
            step_ratios=step_ratios,
            input_noise_factors=input_noise_factors,
        )
        window_mse = (errors.square().sum((0, 2)) / mask.sum((0, 2)).clamp(min=1)).nan_to_num(torch.inf)
        has_small_errors = window_mse <= _MAX_ERROR_RATIO * window_mse.quantile(0.75, interpolation="lower")
        is_bounded = points.abs().amax((0, 2)) < _MAX_STATE_MAGNITUDE
        return cls(*(values[:, has_small_errors & is_bounded].double().contiguous() for values in trajectory))

    @property
    def states(self) -> Tensor:
        return self.points[..., : self.A.shape[-1]]

    @property
    def unpadded_points(self) -> Tensor:
        """[rows, D + taps], without the rows after the end of a segment."""
        return self.points[self.step_ratios[..., 0] > 0]

    def select_windows(self, indices: np.ndarray | slice, device: torch.device) -> LinearisedTrajectory:
        return LinearisedTrajectory(*(values[:, indices].to(device) for values in self))


class Disturbances(NamedTuple):
    """Autocorrelated noise `matrix d` in the outputs, where `d' = d − rates d + N(0, covariance)` in one step."""

    matrix: Tensor  # [M, K]
    rates: Tensor  # [K], in (0, 1)
    covariance: Tensor  # [K, K]

    @property
    def stationary_covariance(self) -> Tensor:
        return self.covariance / (1 - torch.outer(1 - self.rates, 1 - self.rates))


def compute_negative_log_likelihood(
    trajectory: LinearisedTrajectory, Q: Tensor, R: Tensor, disturbances: Disturbances | None = None
) -> Tensor:
    """Return the mean over the observations after the burn-in, without the constant `log(2π) / 2`.

    `Q` is [D, D] or [length, windows, D, D], and `R` is the diagonal [M].
    """
    mask, step_ratios = trajectory.observation_mask, trajectory.step_ratios[..., None]
    A, C, corrections = trajectory.A, trajectory.C, trajectory.corrections
    process_covariances = Q * step_ratios
    input_covariances = trajectory.input_noise_factors @ trajectory.input_noise_factors.mT
    covariances = torch.cat([10 * process_covariances[:1], (process_covariances + input_covariances)[:-1]])
    if disturbances is not None:
        matrix, rates, covariance = disturbances = Disturbances(*(values.to(A) for values in disturbances))
        initial_covariances = disturbances.stationary_covariance.expand(1, A.shape[1], -1, -1)
        covariances = _join_diagonal_blocks(
            covariances, torch.cat([initial_covariances, covariance * step_ratios[:-1]])
        )
        A = _join_diagonal_blocks(A, torch.diag_embed(1 - rates * trajectory.step_ratios))
        C, corrections = torch.cat([C, matrix * mask[..., None]], -1), pad(corrections, (0, len(rates)))
    system = A, corrections, C, trajectory.errors, mask
    burn_in = slice(min(_BURN_IN_ROW_COUNT, len(mask) // 2))
    burn_in_total = KalmanLikelihood.apply(covariances[burn_in], R, *(values[burn_in] for values in system))
    total = KalmanLikelihood.apply(covariances, R, *system) - burn_in_total
    return total / mask[burn_in.stop :].sum().clamp(min=1)


def _join_diagonal_blocks(upper: Tensor, lower: Tensor) -> Tensor:
    return torch.cat([pad(upper, (0, lower.shape[-1])), pad(lower, (upper.shape[-1], 0))], -2)


class _NoiseStage(AdamStage):
    steps_per_epoch = 10
    max_epoch_count = 8
    patience = 3
    disturbances: Disturbances | None = None

    def __init__(self, train: LinearisedTrajectory, validation: LinearisedTrajectory | None) -> None:
        super().__init__()
        self.training_trajectory = train
        self.has_validation_data = validation is not None
        if validation is not None:
            self.validation_trajectory = validation

    def compute_covariances(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return Q and the diagonal of R."""
        raise NotImplementedError

    @override
    def compute_loss(self, random: np.random.Generator) -> Tensor:
        length, window_count, _ = self.training_trajectory.states.shape
        indices = np.sort(random.permutation(window_count)[: _BATCH_ROW_COUNT // length])
        return self._evaluate_trajectory(self.training_trajectory.select_windows(indices, self.device))

    @override
    def compute_validation_loss(self) -> float:
        return self._evaluate_trajectory(self.validation_trajectory.select_windows(slice(None), self.device)).item()

    def _evaluate_trajectory(self, trajectory: LinearisedTrajectory) -> Tensor:
        return compute_negative_log_likelihood(
            trajectory, *self.compute_covariances(trajectory.states), self.disturbances
        )


class ConstantNoiseStage(_NoiseStage):
    """Fits a full Q and a diagonal R, starting from the covariance of the observer's corrections."""

    learning_rate_factor = 10.0
    initial_cholesky_factor: Tensor
    sensor_variance_floor: Tensor

    def __init__(self, train: LinearisedTrajectory, sensor_variance_floor: Tensor) -> None:
        super().__init__(train, None)
        corrections, states = train.corrections.flatten(0, 1), train.states.flatten(0, 1)
        identity = torch.eye(states.shape[1], dtype=torch.float64)
        correction_covariance = corrections.T @ corrections / len(corrections)
        state_covariance = states.T @ states / len(states) + 1e-6 * identity
        regularisation = (0.05 * correction_covariance.trace() + 1e-12) / state_covariance.trace() * state_covariance
        self.register_buffer("initial_cholesky_factor", torch.linalg.cholesky(correction_covariance + regularisation))
        self.register_buffer("sensor_variance_floor", sensor_variance_floor)
        self.mixing = nn.Parameter(torch.zeros_like(identity))
        self.log_scale = nn.Parameter(torch.zeros_like(identity[0]))
        error_variance = train.errors.square().sum((0, 1)) / train.observation_mask.sum((0, 1)).clamp(min=1)
        self.log_sensor_std = nn.Parameter(0.5 * (error_variance / 2 + sensor_variance_floor).log())

    @override
    def compute_covariances(self, states: Tensor | None = None) -> tuple[Tensor, Tensor]:
        state_count = len(self.log_scale)
        factor = self.initial_cholesky_factor @ (self.mixing / state_count**0.5 + torch.diag(self.log_scale.exp()))
        return factor @ factor.T, self.sensor_variance_floor + (2 * self.log_sensor_std).exp()


class StateDependentNoiseStage(_NoiseStage):
    """Fits a `network` that scales the process variance along each eigenvector of a constant Q."""

    learning_rate_factor = 3.0
    axes: Tensor
    variances: Tensor
    R: Tensor

    def __init__(
        self,
        train: LinearisedTrajectory,
        validation: LinearisedTrajectory | None,
        network: Network,
        axes: Tensor,
        variances: Tensor,
        R: Tensor,
        disturbances: Disturbances | None,
    ) -> None:
        super().__init__(train, validation)
        self.network, self.disturbances = network, disturbances
        for name, value in (("axes", axes), ("variances", variances), ("R", R)):
            self.register_buffer(name, value)

    @override
    def compute_covariances(self, states: Tensor) -> tuple[Tensor, Tensor]:
        variances = self.variances * compute_variance_factor(self.network.forward_standardised(states))
        return (self.axes * variances[..., None, :]) @ self.axes.T, self.R
