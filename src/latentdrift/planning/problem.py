"""The costs and the limits of a control problem, and the conditions of one control step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from latentdrift.errors import LatentDriftError, require

type CostFunction = Callable[..., Tensor]

_RESERVE_RAMP_LENGTH = 5  # rows


class Bounds(NamedTuple):
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def parse(cls, name: str, pair: Any, size: int) -> Bounds:
        """`pair` is (low, high), each [size] or one number. None leaves a side, or an entry, unbounded."""
        pair = (None, None) if pair is None else pair
        require(hasattr(pair, "__len__") and len(pair) == 2, f"{name} must be a pair (low, high)")
        low, high = (
            parse_vector(f"{name}[0]", pair[0], size, -np.inf),
            parse_vector(f"{name}[1]", pair[1], size, np.inf),
        )
        require(
            (low <= high).all() and (low < np.inf).all() and (high > -np.inf).all(),
            f"{name} is empty: low is {low.tolist()} and high is {high.tolist()}",
        )
        return cls(low, high)

    @property
    def is_bounded(self) -> bool:
        return bool(np.isfinite(self).any())

    def compute_centres(self) -> np.ndarray:
        """Return the middle of each interval, or NaN where it is unbounded."""
        is_finite = np.isfinite(self.low) & np.isfinite(self.high)
        return np.where(is_finite, self.low, np.nan) / 2 + self.high / 2

    def tighten_over_horizon(self, horizon: int, reserve: float) -> np.ndarray:
        """Return [2, horizon, size]. The range shrinks by the fraction `reserve`, from the whole range in row 0."""
        half_ranges = np.nan_to_num((self.high - self.low) / 2, posinf=0)
        margins = reserve * half_ranges * np.minimum(np.arange(horizon) / _RESERVE_RAMP_LENGTH, 1)[:, None]
        return np.stack([self.low + margins, self.high - margins])


@dataclass(frozen=True)
class Problem:
    compute_cost: CostFunction
    compute_terminal_cost: CostFunction | None
    input_bounds: Bounds  # [U] each; infinite for a measured input
    rate_limits: np.ndarray  # [U]: the largest change between two rows
    change_weights: np.ndarray  # [U]: of the squared change between two rows, in the running cost
    output_bounds: Bounds  # [M] each
    measured_indices: list[int]  # of the inputs that the controller does not move


class Conditions(NamedTuple):
    previous_input: np.ndarray  # [U]
    measured: np.ndarray  # [horizon, len(measured_indices)]
    setpoint: np.ndarray | None  # [horizon, S]


def convert_to_array(name: str, values: Any) -> np.ndarray:
    """Return a float64 copy of `values`, with NaN for None."""
    try:
        return np.array(_convert_to_lists(values), float)
    except TypeError, ValueError:
        raise LatentDriftError(f"{name} must be numbers, in rows of equal length") from None


def parse_vector(name: str, values: Any, size: int, default: float | np.ndarray) -> np.ndarray:
    """Return [size], from as many numbers or from one. `default` replaces None."""
    array = convert_to_array(name, values)
    require(array.shape in ((), (size,)), f"{name} has shape {list(array.shape)}; expected [{size}] or one number")
    is_default = np.array([value is None for value in np.array(_convert_to_lists(values), object).flat]).reshape(
        array.shape
    )
    require(not (np.isnan(array) & ~is_default).any(), f"{name} contains NaN")
    return np.where(is_default, default, array) * np.ones(size)


def parse_preview(name: str, values: Any, horizon: int) -> np.ndarray:
    """Return [horizon, size], from one row [size] or from this row and later ones. The last row is held."""
    rows = np.atleast_2d(convert_to_array(name, values))
    require(rows.ndim == 2 and len(rows), f"{name} has shape {list(rows.shape)}; expected [size] or [rows, size]")
    return rows.take(np.arange(horizon), 0, mode="clip")


def _convert_to_lists(values: Any) -> Any:
    return values.tolist() if isinstance(values, Tensor) else values
