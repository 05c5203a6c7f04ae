"""Collectors keep more of a filter's particles than its estimates do."""

import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentdrift import limits
from latentdrift.backend import convert_to_numpy, get_particle_indices, map_leaves
from latentdrift.errors import require
from latentdrift.filters.base import Filter
from latentdrift.filters.context import StepContext
from latentdrift.filters.estimate import Posterior
from latentdrift.filters.step import FilterCarry
from latentdrift.filters.steps import StepBlock
from latentdrift.series import Series


class Collector(ABC):
    max_batch_size = sys.maxsize  # the trajectories whose values it can hold at once

    @staticmethod
    @abstractmethod
    def collect_values(context: StepContext, carry: FilterCarry, posterior: Posterior) -> Any:
        """Return a tree of tensors [B, 1 or N, …]. It is traced as part of the filter's step."""

    def store_block(self, block: StepBlock, values: Any) -> None:
        """Receive the same tree with tensors [T, B, 1 or N, …]. By default, pass its rows to `store_values`."""
        is_dense = bool(block.is_output.all())

        def select_rows(tensor: Tensor) -> Tensor:
            return tensor.flatten(0, 1) if is_dense else tensor[block.is_output]

        self.store_values(select_rows(block.row_indices).numpy(force=True), map_leaves(select_rows, values))

    def store_values(self, row_indices: np.ndarray, values: Any) -> None:
        """Receive the tree with tensors [rows, 1 or N, …], for these rows of the series."""
        raise NotImplementedError


class ParticleHistory(Collector):
    """Each row's `particles` [rows, N, D] and `weights` [rows, N], after any resampling.

    `ancestor_indices` [rows, N] gives each particle's parent among those of the trajectory's previous row.
    """

    def __init__(self, filter: Filter, series: Series) -> None:
        shape = len(series), filter.settings.particles, filter.shape.states
        require(filter.has_particles, "this filter has no particles to keep")
        require(
            np.prod(shape) <= limits.PARTICLE_VALUES,
            f"keeping the particles would take {np.prod(shape):,} numbers; the limit is {limits.PARTICLE_VALUES:,}",
        )
        self.particles = torch.empty(shape, dtype=filter.backend.dtype).numpy()
        self.weights = np.empty(shape[:2], self.particles.dtype)
        self.ancestor_indices = np.empty(shape[:2], np.int32)

    @staticmethod
    def collect_values(context: StepContext, carry: FilterCarry, posterior: Posterior) -> tuple[Tensor, ...]:
        particles, ancestor_indices = carry.belief.particles, posterior.ancestor_indices
        return (
            particles,
            carry.belief.weights.values,
            get_particle_indices(particles) if ancestor_indices is None else ancestor_indices,
        )

    def store_values(self, row_indices: np.ndarray, values: tuple[Tensor, ...]) -> None:
        particles, weights, ancestor_indices = map(convert_to_numpy, values)
        self.particles[row_indices], self.weights[row_indices] = particles, weights[..., 0]
        self.ancestor_indices[row_indices] = ancestor_indices[..., 0]
