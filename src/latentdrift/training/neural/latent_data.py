"""The training rows of a latent model, and the window sizes derived from them."""

from functools import cached_property
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import correlate

from latentdrift.data.scaling import Scaling
from latentdrift.errors import require
from latentdrift.models.delay import Tap
from latentdrift.ops.regression import project_on_principal_components
from latentdrift.series import Series
from latentdrift.settings.training import NeuralSettings
from latentdrift.training.dataset import SHORT_LOG_ROW_COUNT, compute_noise_floor, detect_saturation_levels
from latentdrift.training.neural.objective import Objective
from latentdrift.training.neural.observer import Observer
from latentdrift.training.neural.structure import InputStructure
from latentdrift.training.neural.subspace import Subspace, SubspaceWindows
from latentdrift.training.windows import Grid

_MIN_SUBSPACE_WINDOW_COUNT, _MAX_SUBSPACE_WINDOW_COUNT = 8, 20_000
_MAX_CORRELATION_ROW_COUNT, _MAX_CORRELATION_LAG = 20_000, 200
_MAX_COMPONENT_COUNT = 60  # more outputs enter the subspace regression as principal components
_ONE_STEP_HORIZON = 64
_SHORT_LOG_MIN_MSE = 1e-9  # a model would overfit the smaller one-step errors of a short log without noise


class Units(NamedTuple):
    dt: float
    output_scaling: Scaling
    input_scaling: Scaling

    @classmethod
    def build_from_series(cls, series: Series) -> Units:
        output_scaling = Scaling.build_from_columns(series.outputs, series.columns.outputs)
        input_scaling = Scaling.build_from_columns(series.inputs, series.columns.inputs)
        return cls(series.typical_dt or 1.0, output_scaling, input_scaling)


class LatentTrainingData:
    def __init__(self, series: Series, units: Units, structure: InputStructure, skipped_row_count: int) -> None:
        """`skipped_row_count` rows of each segment are dropped, at least as many as the longest delay."""
        self.dt, self.output_scaling, self.input_scaling = self.units = units
        self.series, self.structure, self.skipped_row_count = series, structure, skipped_row_count
        self.grid = self.build_grid(series)
        output_scaling = self.output_scaling
        self.saturation_levels = detect_saturation_levels(series.outputs)  # in the user's units
        self.sensor_variance_floor = compute_noise_floor(series.outputs, output_scaling.scale) / output_scaling.scale**2
        self.subspaces = _compute_subspaces(self.grid, structure, _compute_target_weights(series))
        self.validated_observers: dict[int, Observer] = {}  # by order: the linear ones of the fit before a refit
        self.max_order = max(subspace.max_order for subspace in self.subspaces)
        require(self.max_order, "the outputs never change, so there is nothing to learn")

    @property
    def is_short(self) -> bool:
        return len(self.grid) < SHORT_LOG_ROW_COUNT

    @cached_property
    def has_varying_inputs(self) -> bool:
        return bool(self.grid.inputs.any())

    def replace_series(self, series: Series) -> LatentTrainingData:
        if series is self.series and self.skipped_row_count == self.structure.max_delay:
            return self
        return LatentTrainingData(series, self.units, self.structure, self.structure.max_delay)

    def append_inputs(self, values: np.ndarray) -> LatentTrainingData:
        """`values` [rows, columns] are standardised, and have feedthrough and no dead time."""
        count, structure = values.shape[1], self.structure
        taps = [*structure.taps, *(Tap(len(self.input_scaling.mean) + index, 0) for index in range(count))]
        structure = structure._replace(taps=taps, has_feedthrough=np.append(structure.has_feedthrough, [True] * count))
        scaling = self.input_scaling.concatenate_columns(Scaling(np.zeros(count), np.ones(count)))
        units = self.units._replace(input_scaling=scaling)
        return LatentTrainingData(self.series.append_inputs(values), units, structure, self.skipped_row_count)

    def build_grid(self, series: Series) -> Grid:
        grid = Grid.build_from_series(series, self.dt, self.output_scaling, self.input_scaling)
        return grid.delay_inputs(self.structure.taps, self.skipped_row_count)

    def build_objective(self, settings: NeuralSettings, validation: Grid) -> Objective:
        """The default horizon is a few correlation times. Without inputs, only a short one is predictable."""
        segment_length = min(self.grid.typical_length, validation.typical_length)
        # The encoder needs about one correlation time to separate a slow state from the fast ones.
        max_lag_count = 32 if self.structure.has_feedback else max(32, self.select_horizon() // 5)
        lag_count = settings.lags or max(1, min(max_lag_count, segment_length // 3))
        require(
            lag_count + 2 <= segment_length,
            f"the training or validation segments have {segment_length} rows, too few for model.lags={lag_count}",
        )
        horizon = max(1, min(settings.horizon or self.select_horizon(), self.grid.typical_length - lag_count))
        one_step_weight, validation_horizon = (0.2, 4 * horizon) if self.has_varying_inputs else (0.5, horizon)
        if self.structure.has_feedback and not settings.horizon:
            # The inputs of a free run correlate with its errors, which biases the fit. One-step errors do not.
            one_step_weight, validation_horizon = 1.0, _ONE_STEP_HORIZON
            horizon = min(_ONE_STEP_HORIZON, self.grid.typical_length - lag_count)
        if lag_count + min(horizon, 8) > segment_length:
            horizon = segment_length - lag_count
        # Each observation counts equally, as in a likelihood. Otherwise a rarely observed output would be overfitted.
        weights = _compute_target_weights(self.series) * np.isfinite(self.grid.outputs).sum(0)
        objective = Objective(lag_count, horizon, one_step_weight, validation_horizon, tuple(weights / weights.mean()))
        return objective._replace(min_mse=_SHORT_LOG_MIN_MSE) if self.is_short else objective

    def select_horizon(self) -> int:
        outputs = self.grid.interpolated_outputs[:_MAX_CORRELATION_ROW_COUNT]
        autocorrelation = np.sum(
            [correlate(column, column)[len(column) - 1 :][:_MAX_CORRELATION_LAG] for column in outputs.T], 0
        )
        half_life = int(np.argmax(np.append(autocorrelation, -np.inf) < 0.5 * autocorrelation[0]))
        horizon = np.clip(4 * half_life, 64, 400) if self.has_varying_inputs else np.clip(2 * half_life, 8, 32)
        return min(int(horizon), max(len(self.grid) // 6, 2))


def find_frequent_outputs(outputs: np.ndarray) -> np.ndarray:
    """Return a mask [M] of the outputs with at least half as many observations as the most frequent one."""
    observation_counts = np.isfinite(outputs).sum(0)
    return observation_counts >= observation_counts.max() / 2


def _compute_target_weights(series: Series) -> np.ndarray:
    """Return weights [M] with a mean of 1. The targets share half of the total, besides their part of the rest."""
    weights = np.ones(series.outputs.shape[1])
    if series.target_indices:
        weights[list(series.target_indices)] += len(weights) / len(series.target_indices)
    return weights / weights.mean()


def _compute_subspaces(grid: Grid, structure: InputStructure, output_weights: np.ndarray) -> list[Subspace]:
    """Return the subspaces for the most lags that `grid` supports, and for a half and a quarter of them."""
    # The interpolation of a rarely observed output reads its next observation, so the state may not depend on it.
    is_frequent = find_frequent_outputs(grid.outputs)
    components, predicted_components = (
        project_on_principal_components(values, _MAX_COMPONENT_COUNT)
        for values in (grid.interpolated_outputs[:, is_frequent], grid.interpolated_outputs * output_weights**0.5)
    )
    channel_count = components.shape[1] + grid.inputs.shape[1]
    max_lag_count = max(1, min(16, len(grid) // (25 * channel_count), 120 // channel_count, grid.typical_length // 4))
    subspaces = []
    for lag_count in {max_lag_count, ceil(max_lag_count / 2), ceil(max_lag_count / 4)}:
        start_rows = grid.find_window_starts(2 * lag_count, 1, _MAX_SUBSPACE_WINDOW_COUNT)
        require(len(start_rows) >= _MIN_SUBSPACE_WINDOW_COUNT, "the trajectories are too short to learn from")
        windows = (
            sliding_window_view(values, 2 * lag_count, 0)[start_rows].swapaxes(1, 2).astype(float)
            for values in (grid.interpolated_outputs, components, predicted_components, grid.inputs)
        )
        subspaces.append(Subspace(SubspaceWindows(*windows), structure))
    return subspaces
