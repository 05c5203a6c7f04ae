"""Draw the scenarios that a plan is rolled out in, from the belief of any filter."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from latentdrift.backend import RandomSource, RandomStream, convert_to_numpy
from latentdrift.distributions import Periods
from latentdrift.filters.adaptive import AdaptiveFilter
from latentdrift.filters.base import Filter
from latentdrift.filters.estimate import Estimate
from latentdrift.filters.kalman import SquareRootGaussian
from latentdrift.filters.particle import ParticleSet


class Scenarios(NamedTuple):
    """The first scenario is the nominal one: the mean state and the mean drift offset, without noise."""

    states: np.ndarray  # [count, D]
    disturbances: np.ndarray  # [horizon, count, D]: drift offset plus process noise, in units of that noise


class Belief:
    """The distribution of the state and the drift offset after a row of one trajectory."""

    def __init__(self, filter: Filter, representation: Any, estimate: Estimate, innovation: np.ndarray) -> None:
        """`representation` is the filter's own, as in `FilterCarry.belief`. `innovation` [M] is standardised."""
        self.innovation = np.where(estimate.used[0], innovation, 0.0)
        self._representation, self._estimate = representation, estimate
        self._has_offset = isinstance(filter, AdaptiveFilter)

    def draw_scenarios(self, count: int, horizon: int, rng: RandomSource) -> Scenarios:
        """The noise comes in antithetic pairs, so that it does not bias a plan."""
        mean = self._estimate.mean
        nominal = Scenarios(mean, np.zeros((horizon, *mean.shape)))
        if self._has_offset:
            nominal.disturbances[:] = convert_to_numpy(
                self._representation.weights.compute_mean(self._representation.auxiliary)
            )
        if count == 1:
            return nominal

        shape = 1, count // 2, (horizon + 2) * mean.size
        half_noise = rng.draw_normal(torch.empty(()).expand(shape), RandomStream.PLANNING)[0].numpy()
        noise = np.concatenate([half_noise, -half_noise])[: count - 1].reshape(count - 1, horizon + 2, -1)
        states, offsets = self._draw_states(noise[:, 0], noise[:, 1], rng)
        disturbances = offsets + noise[:, 2:].swapaxes(0, 1)
        return Scenarios(np.concatenate([mean, states]), np.concatenate([nominal.disturbances, disturbances], 1))

    def _draw_states(
        self, state_noise: np.ndarray, offset_noise: np.ndarray, rng: RandomSource
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a state and a drift offset for each row of the standard normal noise [count, D]."""
        mean, offsets = self._estimate.mean, np.zeros_like(offset_noise)
        match self._representation:
            case ParticleSet() as particle_set:
                # Systematic resampling, to a number of samples that differs from the number of particles.
                cumulative_weights = convert_to_numpy(particle_set.weights.values).cumsum(dtype=float)
                ranks = (np.arange(len(state_noise)) + rng.draw_resampling_offsets()) / len(state_noise)
                indices = cumulative_weights[:-1].searchsorted(ranks * cumulative_weights[-1], "right")
                if self._has_offset:
                    offset_std = np.sqrt(convert_to_numpy(particle_set.shared_auxiliary)[0])
                    offsets = convert_to_numpy(particle_set.auxiliary)[0, indices] + offset_std * offset_noise
                return convert_to_numpy(particle_set.particles)[0, indices], offsets
            case SquareRootGaussian() as gaussian:
                return mean + state_noise @ convert_to_numpy(gaussian.cholesky_factor)[0, 0].T, offsets
            case _:  # a user's filter, of which only the marginal moments are known
                return mean + state_noise * self._estimate.std, offsets


def standardize_innovation(readings: np.ndarray, estimate: Estimate, periods: Periods) -> np.ndarray:
    """Return the distance [M] of a row's readings from their predictions, in predicted standard deviations."""
    innovation = readings - estimate.predicted[0]
    for index, period in enumerate(periods or ()):
        if period and math.isfinite(innovation[index]):
            innovation[index] = math.remainder(innovation[index], period)
    return innovation / estimate.predicted_std[0]
