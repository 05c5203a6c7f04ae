"""The container for all data, measured or simulated."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from latentdrift.errors import require

_ROW_ARRAY_FIELDS = ("outputs", "inputs", "states", "dt", "trajectory", "row_numbers")


class Columns(NamedTuple):
    """The names of the channels."""

    outputs: list[str]
    inputs: list[str]
    states: list[str]

    @classmethod
    def create_default_names(cls, output_count: int, input_count: int, state_count: int) -> Columns:
        """Return the default names `y0…`, `u0…` and `x0…`."""
        return cls(
            outputs=[f"y{index}" for index in range(output_count)],
            inputs=[f"u{index}" for index in range(input_count)],
            states=[f"x{index}" for index in range(state_count)],
        )


@dataclass(frozen=True)
class Series:
    """Samples in the user's units, with NaN for a missing value.

    Trajectories may interleave, and the rows of each are in time order. Where the source file has another order,
    `source_order` restores it.
    """

    outputs: np.ndarray  # [rows, M]
    inputs: np.ndarray  # [rows, U]; a row's input acts on the step to the next row
    states: np.ndarray  # [rows, D], or [rows, 0] if the states are unknown
    dt: np.ndarray  # [rows]: the time since the trajectory's previous row; NaN means one model step
    trajectory: np.ndarray  # [rows]: integer trajectory identifiers
    columns: Columns
    row_numbers: np.ndarray  # [rows]: each row's index in its file, for messages
    labels: dict[str, np.ndarray] = field(default_factory=dict)  # time and group columns, for result tables
    time_columns: list[str] = field(default_factory=list)
    group_columns: list[str] = field(default_factory=list)
    source_ranks: np.ndarray | None = None  # [rows]: sort keys of the source's order; None if it is the row order
    output_std: np.ndarray | None = None  # [rows, M]: each observation's noise; NaN selects the model's
    output_periods: tuple[float | None, ...] | None = None  # of the outputs that wrap; it overrides the model's
    target_indices: tuple[int, ...] | None = None  # of the outputs that lead training and reports; None is all

    @classmethod
    def from_arrays(
        cls,
        outputs: ArrayLike,
        inputs: ArrayLike | None = None,
        states: ArrayLike | None = None,
        *,
        dt: ArrayLike = np.nan,
        trajectory: ArrayLike | None = None,
        columns: Columns | None = None,
        output_std: ArrayLike | None = None,
    ) -> Series:
        """Build a series from arrays of shape [rows], [rows, channels] or [trajectories, steps, channels]."""
        outputs = np.asarray(outputs, float)
        output_shape = outputs.shape
        leading_shape = output_shape[:2] if outputs.ndim == 3 else output_shape[:1]
        row_count = int(np.prod(leading_shape))
        require(row_count > 0, "the series has no rows")

        def convert_to_matrix(name: str, values: ArrayLike | None) -> np.ndarray:
            if values is None:
                return np.empty((row_count, 0))
            array = np.asarray(values, float)
            require(
                array.shape[: len(leading_shape)] == leading_shape,
                f"{name} has shape {array.shape}, but outputs has shape {output_shape}",
            )
            require(not np.isinf(array).any(), f"{name} contains an infinite value")
            return array.reshape(row_count, array.size // row_count)

        outputs = convert_to_matrix("outputs", outputs)
        inputs = convert_to_matrix("inputs", inputs)
        states = convert_to_matrix("states", states)
        std = None
        if output_std is not None:
            require(
                np.shape(output_std) in ((), output_shape, output_shape[len(leading_shape) :]),
                f"output_std has shape {np.shape(output_std)}, but outputs has shape {output_shape}",
            )
            std = convert_to_matrix("output_std", np.broadcast_to(output_std, output_shape).copy())
            require(not ((std <= 0) & ~np.isnan(outputs)).any(), "output_std contains a value that is not positive")
        if trajectory is None:
            trajectory = np.arange(row_count) // leading_shape[-1]
        _, trajectory_ids = np.unique(np.asarray(trajectory), return_inverse=True)
        return cls(
            outputs,
            inputs,
            states,
            dt=np.broadcast_to(np.asarray(dt, float), leading_shape).flatten(),
            trajectory=trajectory_ids.reshape(row_count),
            columns=columns or Columns.create_default_names(outputs.shape[1], inputs.shape[1], states.shape[1]),
            row_numbers=np.arange(row_count),
            output_std=std,
        )

    def __len__(self) -> int:
        return len(self.outputs)

    @property
    def has_states(self) -> bool:
        return self.states.shape[1] > 0

    @cached_property
    def trajectories(self) -> list[np.ndarray]:
        """The row indices of each trajectory, in time order."""
        order = np.argsort(self.trajectory, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.trajectory[order])) + 1)

    @cached_property
    def position(self) -> np.ndarray:
        """Each row's index within its trajectory."""
        position = np.empty(len(self), int)
        for row_indices in self.trajectories:
            position[row_indices] = np.arange(len(row_indices))
        return position

    @cached_property
    def pairs(self) -> RowPairs:
        """The earlier and the later row index of every step."""
        return pair_consecutive_rows(self.trajectory)

    @property
    def source_order(self) -> np.ndarray | slice:
        """The indexer that puts per-row results in the order of the source files: `table.iloc[series.source_order]`.

        Copies of a row that `take` appended, such as the extension of a forecast, come last.
        """
        if self.source_ranks is None:
            return slice(None)
        _, original_indices = np.unique(self.source_ranks, return_index=True)
        copy_indices = np.delete(np.arange(len(self)), original_indices)
        return np.concatenate([original_indices, copy_indices])

    @property
    def typical_dt(self) -> float | None:
        """The mean of the intervals near the median, which excludes gaps and cancels jitter; None without a clock."""
        intervals = self.dt[(self.position > 0) & ~np.isnan(self.dt)]
        if not len(intervals):
            return None
        median_interval = np.quantile(intervals, 0.5, method="lower")
        is_near_median = np.abs(intervals / median_interval - 1) < 0.5
        return float(f"{intervals[is_near_median].mean():.12g}")

    def rescale_time(self, step: float) -> Series:
        """Return the same rows with `dt` scaled so that `typical_dt` equals `step`."""
        return replace(self, dt=self.dt / (self.typical_dt or 1) * step)

    def unwrap_outputs(self) -> Series:
        """Return the same rows with each periodic output made continuous along its trajectory."""
        if self.output_periods is None:
            return self
        outputs = self.outputs.copy()
        for column, period in zip(outputs.T, self.output_periods, strict=True):
            if period is None:
                continue
            for row_indices in self.trajectories:
                observed_indices = row_indices[~np.isnan(column[row_indices])]
                column[observed_indices] = np.unwrap(column[observed_indices], period=period)
        return replace(self, outputs=outputs)

    def append_inputs(self, values: np.ndarray) -> Series:
        """Return the same rows with the further inputs `values` [rows, columns], which have no names."""
        columns = self.columns._replace(inputs=self.columns.inputs + [""] * values.shape[1])
        return replace(self, inputs=np.hstack([self.inputs, values]), columns=columns)

    def take_first_rows(self, count: int) -> Series:
        """Return at most `count` rows, exhausting each trajectory before the next."""
        return self.take(np.sort(np.concatenate(self.trajectories)[:count]))

    def take(self, rows: np.ndarray | slice) -> Series:
        """Return the rows that an index array, a mask or a slice selects."""
        return replace(
            self,
            labels={name: values[rows] for name, values in self.labels.items()},
            source_ranks=None if self.source_ranks is None else self.source_ranks[rows],
            output_std=None if self.output_std is None else self.output_std[rows],
            **{name: getattr(self, name)[rows] for name in _ROW_ARRAY_FIELDS},
        )


class RowPairs(NamedTuple):
    earlier: np.ndarray
    later: np.ndarray

    def compute_steps(self, values: np.ndarray) -> np.ndarray:
        """Return the change in `values` [rows] across each pair."""
        return values[self.later] - values[self.earlier]


def pair_consecutive_rows(sequence_ids: np.ndarray) -> RowPairs:
    """Pair each row with the next row that has the same identifier, one sequence after another."""
    order = np.argsort(sequence_ids, kind="stable")
    is_same_sequence = np.diff(sequence_ids[order]) == 0
    return RowPairs(order[:-1][is_same_sequence], order[1:][is_same_sequence])


def concatenate(parts: Sequence[Series]) -> Series:
    """Join series that have the same columns, keeping their trajectories distinct."""
    if len(parts) == 1:
        return parts[0]
    fields: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts]) for name in _ROW_ARRAY_FIELDS
    }
    fields["trajectory"] = _concatenate_disjoint([part.trajectory for part in parts])
    if any(part.source_ranks is not None for part in parts):
        ranks = [np.arange(len(part)) if part.source_ranks is None else part.source_ranks for part in parts]
        fields["source_ranks"] = _concatenate_disjoint(ranks)
    if any(part.output_std is not None for part in parts):
        stds = [np.full_like(part.outputs, np.nan) if part.output_std is None else part.output_std for part in parts]
        fields["output_std"] = np.concatenate(stds)
    common_labels = [name for name in parts[0].labels if all(name in part.labels for part in parts)]
    fields["labels"] = {name: np.concatenate([part.labels[name] for part in parts]) for name in common_labels}
    return replace(parts[0], **fields)


def _concatenate_disjoint(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Join arrays of non-negative integers, offsetting each past the values of the previous ones."""
    offsets = np.cumsum([0, *(array.max() + 1 for array in arrays[:-1])])
    return np.concatenate([array + offset for array, offset in zip(arrays, offsets, strict=True)])


class FilledValues(NamedTuple):
    values: np.ndarray
    ages: np.ndarray  # rows since each value was observed; 0 where it is observed


def fill_forward(values: np.ndarray, initial_values: ArrayLike = np.nan, initial_ages: ArrayLike = 0) -> FilledValues:
    """Replace each NaN in `values` [rows, columns] by the latest earlier value in its column.

    `initial_values` and `initial_ages` describe the row before the first.
    """
    padded = np.vstack([np.broadcast_to(initial_values, values.shape[1]), values])
    row_indices = np.arange(1, len(padded))[:, None]
    source_indices = np.maximum.accumulate(np.where(np.isnan(values), 0, row_indices))
    ages = row_indices - source_indices + np.where(source_indices == 0, initial_ages, 0)
    return FilledValues(np.take_along_axis(padded, source_indices, 0), ages)


def apply_forward_fill(values: np.ndarray, series: Series, fallback: ArrayLike = np.nan) -> np.ndarray:
    """Replace each NaN in `values` [rows, columns] by its trajectory's latest earlier value, or else by `fallback`."""
    if not np.isnan(values).any():
        return values
    order = np.concatenate(series.trajectories)
    filled = fill_forward(values[order])
    is_from_same_trajectory = filled.ages <= series.position[order, None]
    result = np.empty_like(values)
    result[order] = np.where(is_from_same_trajectory, filled.values, fallback)
    return result
