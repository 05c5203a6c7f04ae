"""What every backend implements."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from latentdrift.backend.symbolic import Parameters
from latentdrift.backend.trees import Array, map_leaves


class Carry(NamedTuple):
    """The tree of tensors [B, 1 or N, …] that one step passes to the next, possibly in a backend's own layout."""

    data: Any
    layout: Callable[[Any], Any] | None = None  # converts `data` to the tree

    @property
    def value(self) -> Any:
        return self.data if self.layout is None else self.layout(self.data)

    def select(self, trajectory_indices: np.ndarray | slice) -> Carry:
        return Carry(map_leaves(lambda values: values[trajectory_indices], self.data), self.layout)


class Schedule(NamedTuple):
    """T steps of B trajectories."""

    keys: np.ndarray  # [B], uint64, of the random numbers
    step_numbers: Array  # [T, B], int64, the counters of the random numbers
    lengths: np.ndarray  # [B]: a trajectory takes only the first `length` steps, and its other outputs are undefined


class Executor(Protocol):
    def run_steps(
        self, parameters: Parameters, carry: Carry, inputs: Any, schedule: Schedule, reverse: bool
    ) -> tuple[Carry, Any]:
        """`inputs` and the outputs are trees of arrays [T, B, 1 or N, …]. `carry` is not modified."""
