"""Lay the rows of a series out as model steps, on the device that filters them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentdrift.backend import map_leaves
from latentdrift.errors import require
from latentdrift.filters.base import number_steps
from latentdrift.filters.context import StepInput
from latentdrift.models.base import StateSpaceModel
from latentdrift.series import Series

_RATE_TOLERANCE = 0.02


class StepBlock(NamedTuple):
    """T consecutive steps of B segments."""

    step_input: StepInput
    step_numbers: Tensor  # [T, B]
    row_indices: Tensor  # [T, B]: the row of the series that each step leads to
    is_output: Tensor  # [T, B]: the step reaches that row, and is not padding after the segment's end
    step_indices: Tensor  # [T, B], among the steps of all segments
    is_active: Tensor  # [T, B]: the step is not padding


class StepTable:
    """The steps of all segments, end to end. A segment is a trajectory, or its part after a gap that restarts it."""

    def __init__(self, model: StateSpaceModel, series: Series, device: torch.device) -> None:
        def upload(values: np.ndarray) -> Tensor:
            return torch.from_numpy(np.require(values, requirements=["C", "W"])).to(device)

        trajectories = series.trajectories
        row_order = np.concatenate(trajectories)
        self._observations, self._inputs, self._row_order = map(upload, (series.outputs, series.inputs, row_order))
        self._observation_std = None if series.output_std is None else upload(series.output_std)
        self._step_dt = torch.full((), model.dt, dtype=torch.float64, device=device).expand(len(series))
        self._step_ends: Tensor | None = None  # by ordered row; None if each row is one step
        first_rows = first_steps = np.cumsum([0, *map(len, trajectories[:-1])])
        step_count = len(series)
        if np.fmin.reduce(series.dt) < model.dt or np.fmax.reduce(series.dt) > model.dt:
            intervals, step_counts = (values[row_order] for values in compute_step_intervals(model, series))
            first_rows, step_counts = np.flatnonzero(step_counts == 0), np.maximum(step_counts, 1)
            step_ends = np.cumsum(step_counts)
            first_steps, step_count = step_ends[first_rows] - 1, step_ends[-1]
            self._step_dt = self._step_dt if model.discrete else upload(intervals / step_counts)
            self._step_ends = upload(step_ends) if step_count > len(series) else None
        self.segment_lengths = np.diff(first_steps, append=step_count)
        self._segments = upload(np.stack([first_rows, first_steps, self.segment_lengths]))

    def get_block(self, segment_indices: np.ndarray, start: int, stop: int) -> StepBlock:
        first_rows, first_steps, lengths = self._segments[:, torch.from_numpy(segment_indices)]
        step_offsets = torch.arange(start, stop, device=lengths.device)[:, None]
        steps = first_steps + torch.minimum(step_offsets, lengths - 1)
        ordered_rows, steps_to_row = steps, torch.zeros_like(steps)
        if self._step_ends is not None:
            ordered_rows = torch.searchsorted(self._step_ends, steps, right=True)
            steps_to_row = self._step_ends[ordered_rows] - 1 - steps
        row_indices, is_row = self._row_order.take(ordered_rows), steps_to_row == 0

        def gather_rows(values: Tensor) -> Tensor:
            return values.index_select(0, row_indices.flatten()).reshape(*steps.shape, 1, values.shape[1])

        dt = self._step_dt[ordered_rows][..., None, None]
        row_values = map_leaves(gather_rows, (self._observations, self._inputs, self._observation_std))
        step_input = StepInput(dt, is_row[..., None, None], *row_values)
        step_numbers = number_steps(ordered_rows - first_rows, steps_to_row)
        is_active = step_offsets < lengths
        return StepBlock(step_input, step_numbers, row_indices, is_row & is_active, steps, is_active)


def compute_step_intervals(model: StateSpaceModel, series: Series) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's interval, and the number of model steps that cross it: 0 where the filter restarts."""
    intervals = np.where(np.isnan(series.dt) | (series.position == 0), model.dt, series.dt)
    if model.discrete:
        require_integer_steps(series, model.dt)
    return intervals, model.count_steps(intervals, series.row_numbers) * (series.position > 0)


def require_integer_steps(series: Series, model_dt: float) -> None:
    ratio = (series.typical_dt or model_dt) / model_dt
    require(
        abs(ratio - max(1, round(ratio))) <= _RATE_TOLERANCE * ratio,
        f"the rows are {ratio * model_dt:g} apart, but this discrete-time model takes whole steps of {model_dt:g}",
    )
