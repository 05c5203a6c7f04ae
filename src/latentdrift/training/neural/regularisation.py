"""Among the linear observers that fit a log equally well, prefer a stable one with a smooth impulse response.

A log determines the response only at the frequencies that its inputs excite. Elsewhere, least squares leaves an
arbitrary gain, or a slowly growing mode that no training window is long enough to reveal.
"""

import copy
from functools import partial
from typing import override

import numpy as np
import torch
from scipy.signal import welch
from torch import Tensor

from latentdrift.recursive.matrices import compute_spectral_radius
from latentdrift.recursive.stability import project_spectrum
from latentdrift.training.neural.objective import Objective
from latentdrift.training.neural.observer import Observer
from latentdrift.training.neural.prediction_error import LevenbergMarquardtStage
from latentdrift.training.neural.subspace import MAX_SPECTRAL_RADIUS
from latentdrift.training.stages import StageRunner
from latentdrift.training.windows import Grid

_MIN_WEIGHT, _MAX_WEIGHT = 0.01, 0.3  # of the log roughness
_MIN_PENALISED_FRACTION = 0.2  # of the roughness; below it, the inputs excite the plant well enough
_LOSS_TOLERANCE = 0.25  # by which the training loss may increase
_EPOCH_COUNT = 5
_WELCH_SEGMENT_LENGTH = 256
_FREQUENCIES = np.geomspace(2e-3, np.pi, 40)  # in radians per step
_DIFFERENCES = np.exp(1j * _FREQUENCIES) - 1  # the frequency response of a first difference
_ROUGHNESS_WEIGHTS = _FREQUENCIES * np.abs(_DIFFERENCES) ** 2  # the spacing is proportional to the frequency


def regularise_observer(observer: Observer, objective: Objective, grid: Grid, runner: StageRunner) -> Observer:
    """Return a regularised copy of the linear `observer`, or itself if every such copy fits `grid` worse."""
    roughness = Roughness(observer, grid)
    # A free run's errors are correlated over about one horizon, so that is the unit in which rows count.
    max_weight = min(_MAX_WEIGHT, objective.horizon / len(grid))
    is_poorly_excited = roughness.penalised_fraction > _MIN_PENALISED_FRACTION
    weights = [weight for weight in (max_weight, max_weight / 4) if is_poorly_excited and weight >= _MIN_WEIGHT]
    state_matrix = observer.drift.matrix[:, : observer.state_count].double().numpy(force=True)
    if not _is_stable(state_matrix):
        identity = np.eye(len(state_matrix))
        state_matrix, weights = project_spectrum(identity + state_matrix, MAX_SPECTRAL_RADIUS) - identity, [*weights, 0]
    evaluate = partial(objective.evaluate_observer, windows=objective.extract_validation_windows(grid))
    for weight in weights:
        candidate = copy.deepcopy(observer)
        candidate.drift.matrix.data[:, : observer.state_count] = torch.from_numpy(state_matrix)
        runner.fit("regularisation", _RegularisationStage(candidate, objective, grid, roughness, weight))
        if evaluate(candidate) < evaluate(observer) + _LOSS_TOLERANCE:
            return candidate
    return observer


class Roughness:
    """The energy of the impulse response's first differences, as a function of the flattened parameters.

    At the frequencies that the inputs excite it keeps its initial value, so that it biases nothing there.
    """

    def __init__(self, observer: Observer, grid: Grid) -> None:
        vector, indices = observer.flatten_parameters().double().numpy(force=True), copy.deepcopy(observer)
        indices.load_parameter_vector(torch.arange(len(vector)))
        self.drift_indices = indices.drift.matrix.long().numpy(force=True)
        self._decoder_indices = indices.decoder.matrix.long().numpy(force=True)
        self._decoder_mask = observer.decoder_mask.numpy(force=True)
        weights = _ROUGHNESS_WEIGHTS[:, None, None] * grid.inputs.any(0)
        self._root_weights, self._constant = np.sqrt(weights), 1e-30
        total = self.compute_value(vector)
        self._root_weights = np.sqrt(weights / (1 + _compute_excitation(grid)[:, None] ** 2))
        self.penalised_fraction = (self.compute_value(vector) - self._constant) / total
        self._constant += (1 - self.penalised_fraction) * total

    def compute_value(self, vector: np.ndarray) -> float:
        return self._constant + float(np.square(np.abs(self._compute_responses(vector)[0])).sum())

    def linearise(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return half of the gradient and half of the Gauss–Newton Hessian."""
        residuals, output_responses, point_responses = self._compute_responses(vector)
        jacobian = np.zeros((*residuals.shape, len(vector)), complex)
        jacobian[..., self.drift_indices] = np.einsum("fmi,fju->fmuij", output_responses, point_responses)
        jacobian[..., self._decoder_indices] = np.einsum(
            "mi,fju,j->fmuij", np.eye(len(self._decoder_indices)), point_responses, self._decoder_mask
        )
        jacobian = jacobian.reshape(residuals.size, len(vector))
        return (residuals.conj().ravel() @ jacobian).real, (jacobian.conj().T @ jacobian).real

    def _compute_responses(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the frequency responses from inputs to outputs, drift to outputs, and inputs to points.

        The inputs are weighted, so that the first response's energy is the penalised roughness.
        """
        drift, decoder = vector[self.drift_indices], vector[self._decoder_indices] * self._decoder_mask
        state_count, input_count = len(drift), drift.shape[1] - len(drift)
        resolvents = np.linalg.inv(_DIFFERENCES[:, None, None] * np.eye(state_count) - drift[:, :state_count])
        identities = np.tile(np.eye(input_count), (len(_FREQUENCIES), 1, 1))
        point_responses = np.hstack([resolvents @ drift[:, state_count:], identities]) * self._root_weights
        return decoder @ point_responses, decoder[:, :state_count] @ resolvents, point_responses


class _RegularisationStage(LevenbergMarquardtStage):
    """Rejects unstable steps. The penalty is the log roughness, as for a Gaussian prior whose scale is estimated."""

    def __init__(
        self, observer: Observer, objective: Objective, grid: Grid, roughness: Roughness, weight: float
    ) -> None:
        super().__init__(observer, objective, grid, None, [0.0] * _EPOCH_COUNT)
        self._roughness, self._weight = roughness, weight

    @override
    def verify_weights(self, weights: dict[str, Tensor], stored_loss: float) -> bool:
        return False  # format version 1 has no such stage

    @override
    def compute_penalty(self, vector: Tensor) -> float:
        values = vector.numpy(force=True)
        if not _is_stable(values[self._roughness.drift_indices[:, : self.observer.state_count]]):
            return np.inf
        return self._weight * np.log(self._roughness.compute_value(values))

    @override
    def linearise_penalty(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        values = vector.numpy(force=True)
        gradient, hessian = self._roughness.linearise(values)
        scale = self._weight / self._roughness.compute_value(values)
        return torch.from_numpy(scale * gradient).to(vector), torch.from_numpy(scale * hessian).to(vector)


def _is_stable(state_matrix: np.ndarray) -> bool:
    """`state_matrix` is `A − I`."""
    transition = np.eye(len(state_matrix)) + state_matrix
    return bool(np.isfinite(transition).all() and compute_spectral_radius(transition) <= 1)


def _compute_excitation(grid: Grid) -> np.ndarray:
    """Return each input's spectral density [frequencies, U], relative to that of one row with a unit impulse."""
    excitation = np.empty((len(_FREQUENCIES), grid.inputs.shape[1]))
    changes = np.delete(np.diff(grid.inputs, axis=0), grid.segment_starts[1:] - 1, axis=0)
    for index, column in enumerate(changes.T):
        frequencies, density = welch(column, nperseg=min(_WELCH_SEGMENT_LENGTH, len(column)), detrend=False)
        excitation[:, index] = np.interp(_FREQUENCIES, 2 * np.pi * frequencies[:-1], len(column) * density[:-1] / 2)
    return excitation / np.abs(_DIFFERENCES[:, None]) ** 2
