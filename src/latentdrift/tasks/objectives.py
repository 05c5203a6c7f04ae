"""Convert settings that are keyed by column name to the controller's arguments."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from latentdrift.data.cells import find_column
from latentdrift.distributions import Periods, wrap_differences
from latentdrift.errors import LatentDriftError, require
from latentdrift.planning.problem import Bounds, CostFunction


def order_by_name(setting: str, values: Mapping[str, Any] | None, names: Sequence[str]) -> list[Any]:
    """Return the value for each of `names`, or None. The keys match as the column names of `data` do."""
    require(
        isinstance(values, Mapping | None), f"{setting} is {values!r}; expected a mapping, as in {{{names[0]}:...}}"
    )
    values_by_index: dict[int, Any] = {}
    for key, value in (values or {}).items():
        if (index := find_column(names, str(key))) is None:
            raise LatentDriftError(f"{setting} names {key!r}; choose from {', '.join(names)}")
        require(index not in values_by_index, f"{setting} names {names[index]!r} twice")
        values_by_index[index] = value
    return [values_by_index.get(index) for index in range(len(names))]


def parse_named_bounds(setting: str, values: Mapping[str, Any] | None, names: Sequence[str]) -> Bounds:
    pairs = order_by_name(setting, values, names)
    bounds = [Bounds.parse(f"{setting}.{name}", pair, 1) for name, pair in zip(names, pairs, strict=True)]
    return Bounds(*(np.concatenate(side) for side in zip(*bounds, strict=True)))


def build_setpoint_cost(
    setpoint: Mapping[str, float], names: Sequence[str], scales: np.ndarray, periods: Periods
) -> CostFunction:
    """Return the sum of the squared errors of the named outputs, each in units of its entry of `scales`."""
    targets = order_by_name("task.setpoint", setpoint, names)
    require(
        all(isinstance(target, int | float) and math.isfinite(target) for target in setpoint.values()),
        f"task.setpoint is {setpoint}; expected one finite number for each name",
    )
    target_row = [target or 0.0 for target in targets]
    terms = [(index, float(scales[index])) for index, target in enumerate(targets) if target is not None]

    def compute_cost(x: Tensor, y: Tensor, u: Tensor) -> Any:
        errors = wrap_differences(y - y.new_tensor(target_row), periods)
        return sum((errors[..., index] / scale) ** 2 for index, scale in terms)

    return compute_cost
