"""Put irregularly spaced rows on a grid of model steps, and fill missing values."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from latentdrift.series import FilledValues as FilledValues
from latentdrift.series import fill_forward as fill_forward


def count_steps(step_ratios: np.ndarray) -> np.ndarray:
    """Return the number of model steps that cross each interval, given as a multiple of the model's step."""
    return np.maximum(np.rint(step_ratios), 1)


class GapExpansion(NamedTuple):
    """A grid with one entry for each model step."""

    step_indices: np.ndarray  # [rows]: the step at which each row is observed
    row_indices: np.ndarray  # [steps]: the row that each step leads to

    def scatter_rows(self, values: np.ndarray, fill_value: ArrayLike = np.nan) -> np.ndarray:
        """Return `values` [rows, …] as [steps, …], with `fill_value` at the steps inside gaps."""
        expanded = np.full((len(self.row_indices), *values.shape[1:]), fill_value, values.dtype)
        expanded[self.step_indices] = values
        return expanded


def expand_gaps(step_counts: np.ndarray) -> GapExpansion:
    """`step_counts` [rows] is the number of model steps from each row's predecessor, at least 1."""
    return GapExpansion(np.cumsum(step_counts) - 1, np.arange(len(step_counts)).repeat(step_counts))
