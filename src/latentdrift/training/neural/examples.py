"""The rows of a series with known states, as examples for a regression."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentdrift.errors import require
from latentdrift.series import Series, apply_forward_fill

_MAX_EVALUATION_ROW_COUNT = 20_000


class Examples(NamedTuple):
    """Rows as [1, rows, channels]. `next_states` and `outputs` are the targets, and may be NaN."""

    states: Tensor
    inputs: Tensor
    dt: Tensor
    next_states: Tensor
    outputs: Tensor

    @classmethod
    def build_from_series(cls, series: Series, dt: float, default_inputs: np.ndarray) -> Examples:
        earlier_rows, later_rows = series.pairs
        intervals = np.nan_to_num(series.dt[later_rows], nan=dt)
        is_single_step = intervals < 1.5 * dt
        step_sizes = np.full(len(series), dt)
        step_sizes[earlier_rows[is_single_step]] = intervals[is_single_step]
        next_states = np.full_like(series.states, np.nan)
        next_states[earlier_rows[is_single_step]] = series.states[later_rows[is_single_step]]
        next_states[np.isnan(series.inputs).any(1)] = np.nan
        has_all_states = ~np.isnan(series.states).any(1)
        require(
            (~np.isnan(next_states[has_all_states])).sum(0).min() >= 3,
            "too few rows have all their states and a next row; omit data.states to learn a latent state",
        )
        inputs = apply_forward_fill(series.inputs, series, default_inputs)
        arrays = series.states, inputs, step_sizes[:, None], next_states, series.outputs
        return cls(*(torch.from_numpy(values[has_all_states][None]) for values in arrays))

    @property
    def row_count(self) -> int:
        return self.states.shape[1]

    def select_rows(self, rows: np.ndarray | slice) -> Examples:
        return Examples(*(values[:, rows] for values in self))

    def subsample_rows(self) -> Examples:
        return self.select_rows(slice(None, None, self.row_count // _MAX_EVALUATION_ROW_COUNT + 1))
