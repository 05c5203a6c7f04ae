"""Backward simulation with Metropolis moves, at a cost linear in the particle count.

Each of N paths steps back to its particle's parent, which is a sample of the backward kernel, and then takes
Metropolis moves that leave this kernel invariant. The moves keep the paths from merging into one ancestor.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentdrift.backend import (
    RandomSource,
    RandomStream,
    compute_weighted_sum,
    convert_to_indices,
    convert_to_numpy,
    gather_particles,
    get_particle_indices,
    resample_systematic,
)
from latentdrift.filters.collectors import Collector
from latentdrift.filters.context import StepContext
from latentdrift.filters.estimate import Posterior
from latentdrift.filters.particle import ParticleSet
from latentdrift.filters.step import FilterCarry
from latentdrift.models.bound import BoundModel
from latentdrift.ops.linalg import compute_cholesky, compute_log_determinant, compute_squared_norm, solve_triangular
from latentdrift.ops.weights import Weights
from latentdrift.smoothers.base import Marginal, Smoother, StepRecord, decode_samples
from latentdrift.smoothers.gaussian import compute_process_covariance

_MOVE_COUNT = 2


class WeightedParticles(NamedTuple):
    particles: Tensor  # [B, N, D], after any resampling
    log_weights: Tensor  # [B, N, 1]
    mean: Tensor  # [B, 1, D], before it
    variance: Tensor


class Transition(NamedTuple):
    means: Tensor  # [B, N, D], of each particle's next state
    cholesky_factor: Tensor  # [B, 1 or N, D] or [B, 1 or N, D, D]
    ancestor_indices: Tensor  # [B, N, 1], of the next step's particles; floating-point, which is faster to store


class Paths(NamedTuple):
    states: Tensor  # [B, N, D]
    indices: Tensor  # [B, N, 1], among the filter's particles


class SimulationSmoother(Smoother):
    @property
    def values_per_step(self) -> int:
        return self.filter.settings.particles * (2 * self.filter.shape.states + 3)

    def record_belief(self, belief: ParticleSet, posterior: Posterior) -> WeightedParticles:
        return WeightedParticles(belief.particles, belief.weights.log_values, posterior.mean, posterior.variance)

    def record_transition(self, context: StepContext, posterior: Posterior) -> Transition:
        assert posterior.ancestor_indices is not None
        prediction = posterior.prediction
        return Transition(
            prediction.mean, prediction.cholesky_factor, posterior.ancestor_indices.to(prediction.mean.dtype)
        )

    def start_backward(self, record: StepRecord, model: BoundModel, rng: RandomSource) -> tuple[Paths, Marginal]:
        belief: WeightedParticles = record.belief
        weights = Weights(belief.log_weights, belief.log_weights.exp())
        indices, _ = resample_systematic(weights.values, rng)
        output_moments = decode_samples(model, belief.particles, weights, record.inputs)
        paths = Paths(gather_particles(belief.particles, indices), indices)
        return paths, Marginal(belief.mean, belief.variance, *output_moments)

    def step_backward(
        self, later: Paths, record: StepRecord, model: BoundModel, rng: RandomSource
    ) -> tuple[Paths, Marginal]:
        indices = convert_to_indices(gather_particles(record.transition.ancestor_indices, later.indices))
        log_density = _compute_backward_log_density(record, indices, later.states)
        for proposed_indices, log_threshold in _draw_moves(log_density, rng):
            proposed_log_density = _compute_backward_log_density(record, proposed_indices, later.states)
            is_accepted = log_threshold < proposed_log_density - log_density
            indices = torch.where(is_accepted, proposed_indices, indices)
            log_density = torch.where(is_accepted, proposed_log_density, log_density)
        states = gather_particles(record.belief.particles, indices)
        weights = Weights.create_uniform(states)
        output_moments = decode_samples(model, states, weights, record.inputs)
        return Paths(states, indices), Marginal(*weights.compute_moments(states), *output_moments)


def _draw_moves(like: Tensor, rng: RandomSource) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each move's proposed particle indices and the logarithms of uniform samples, both shaped `like`.

    A random rotation of the indices gives each path a uniform proposal, and proposes each particle exactly once.
    """
    particle_count, path_indices = like.shape[1], get_particle_indices(like).to(like.dtype)
    shared_like = compute_weighted_sum(torch.ones_like(like), 1.0)
    shift_normals = rng.draw_normal(torch.cat([shared_like] * _MOVE_COUNT, -1), RandomStream.JITTER)
    shifts = ((0.5 + 0.5 * (shift_normals / math.sqrt(2)).erf()) * particle_count).floor()
    normals = rng.draw_normal(torch.cat([like] * 2 * _MOVE_COUNT, -1), RandomStream.BACKWARD)
    for move in range(_MOVE_COUNT):
        indices = path_indices + shifts[..., move : move + 1]
        indices = torch.where(indices < particle_count, indices, indices - particle_count)
        yield convert_to_indices(indices), -0.5 * compute_squared_norm(normals[..., 2 * move : 2 * move + 2])


def _compute_backward_log_density(record: StepRecord, indices: Tensor, next_states: Tensor) -> Tensor:
    """Return the logarithm of `weight × transition density` for the particles at `indices`, up to a constant."""
    factor = record.transition.cholesky_factor
    log_density = gather_particles(record.belief.log_weights, indices)
    if factor.shape[1] > 1:
        factor = gather_particles(factor.flatten(2), indices).unflatten(2, factor.shape[2:])
        log_density = log_density - compute_log_determinant(factor)
    residuals = next_states - gather_particles(record.transition.means, indices)
    whitened = residuals / factor if factor.ndim == 3 else solve_triangular(factor, residuals)
    return log_density - 0.5 * compute_squared_norm(whitened)


class OverlapCollector(Collector):
    """Each row's overlap: the volume of one particle's transition over that of the whole prediction.

    It approximates the fraction of the particles that are plausible parents of a state, and so the acceptance rate
    of the moves. It is 0 if the process noise is singular.
    """

    def __init__(self) -> None:
        self.overlaps: list[float] = []

    @staticmethod
    def collect_values(context: StepContext, carry: FilterCarry, posterior: Posterior) -> Tensor | None:
        if context.is_first:
            return None
        prediction = posterior.prediction
        noise = compute_process_covariance(prediction)
        total = noise + prediction.previous.weights.compute_covariance(prediction.mean)
        log_noise_volume, log_total_volume = (compute_log_determinant(compute_cholesky(c)) for c in (noise, total))
        return (log_noise_volume - log_total_volume).exp()

    def store_values(self, row_indices: np.ndarray, values: Tensor | None) -> None:
        if values is not None:
            self.overlaps += np.nan_to_num(convert_to_numpy(values)).ravel().tolist()
