"""Standardise columns to zero mean and unit variance."""

from typing import NamedTuple

import numpy as np

from latentdrift.errors import require

_MIN_RELATIVE_STD = 1e-12  # a column whose standard deviation is a smaller fraction of its mean is constant


class Scaling(NamedTuple):
    mean: np.ndarray  # [columns]
    scale: np.ndarray  # [columns], positive

    @classmethod
    def build_from_columns(cls, values: np.ndarray, column_names: list[str]) -> Scaling:
        """Return `compute_scaling(values)`, and reject a column that has no value."""
        for name, is_empty in zip(column_names, np.isnan(values).all(0), strict=True):
            require(not is_empty, f"column {name!r} has no value in the training rows")
        return compute_scaling(values)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Standardise `values` [..., columns]."""
        return (values - self.mean) / self.scale

    def concatenate_columns(self, other: Scaling) -> Scaling:
        """Return the scaling of these columns followed by those of `other`."""
        return Scaling(np.append(self.mean, other.mean), np.append(self.scale, other.scale))


def compute_scaling(values: np.ndarray) -> Scaling:
    """Return the mean and standard deviation of each column of `values` [rows, columns], ignoring NaN.

    The scale of a constant column is its magnitude, or 1 if that is 0. An empty column counts as constant 0.
    """
    values = np.where(np.isnan(values).all(0), 0, values)
    mean, std = np.nanmean(values, 0), np.nanstd(values, 0)
    is_constant = std <= _MIN_RELATIVE_STD * np.abs(mean)
    magnitude = np.where(mean == 0, 1, np.abs(mean))
    return Scaling(mean, np.where(is_constant, magnitude, std))
