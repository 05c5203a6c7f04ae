"""Perturb a plan."""

import math

import numpy as np
import torch
from torch import Tensor

from latentdrift.backend import Array, RandomSource, convert_to_numpy
from latentdrift.planning.kernels import fill_local_perturbations

UPDATE_COUNT = 12  # of the recent updates of the plan that the local perturbations combine

_MAX_LOCAL_COUNT = 512
_MAX_REDRAWN_COUNT = 1024  # in each iteration; further candidates keep their global perturbations
_SPARE_COUNT = 2048  # perturbations in the table, beyond those of one iteration
_GLOBAL_SIZES = 1e-5, 1.0  # in half ranges of an input
_RESTART_SIZES = 0.5, 4.0  # of those that last, and so can leave a local minimum
_RESTART_FRACTION = 0.5
_LOCAL_SIZES = 0.1, 3.0  # in recent updates
_LOCAL_NOISE_SIZES = 0.01, 1.0
_PREDICTED_FRACTION = 0.75  # of the local perturbations, which surround the predicted update
_CONTRACTIONS = 0.02, 1.0  # of the plan towards its mean over time, in half of the local perturbations
_MIN_CORRELATION_TIME = _MIN_DURATION = 0.5  # rows


class PerturbationSampler:
    """Global perturbations explore the input range. Local ones combine the plan's recent updates.

    A plant tends to need the same corrections again, so those updates span the directions and the sizes that lower
    the cost, however ill-conditioned it is. An iteration takes a random window of tables that are drawn once.
    """

    def __init__(self, input_scales: np.ndarray, horizon: int, candidate_count: int, like: Tensor) -> None:
        """`input_scales` [U] is half of each input's range, and 0 for an input that does not move."""
        self._local_count = min(candidate_count // 2, _MAX_LOCAL_COUNT)
        self._redrawn_count = min(candidate_count, _MAX_REDRAWN_COUNT)
        self._is_movable, dtype = input_scales > 0, convert_to_numpy(like).dtype
        generator = np.random.default_rng(0)

        def draw_global_noise(count: int) -> np.ndarray:
            shape = horizon, len(input_scales), count
            noise = np.where(
                generator.random(count) < _RESTART_FRACTION,
                _draw_correlated_noise(generator, shape, _RESTART_SIZES, horizon),
                _draw_correlated_noise(generator, shape, _GLOBAL_SIZES, _MIN_DURATION),
            )
            return (noise * input_scales[:, None]).astype(dtype)

        self._global_noise = draw_global_noise(self._redrawn_count - self._local_count + _SPARE_COUNT)
        table_size = self._local_count + _SPARE_COUNT
        local_shape = horizon, len(input_scales), table_size
        local_noise = _draw_correlated_noise(generator, local_shape, _LOCAL_NOISE_SIZES, _MIN_DURATION)
        self._local_noise = local_noise.astype(dtype)
        update_coefficients = generator.standard_normal((UPDATE_COUNT, table_size)) / math.sqrt(UPDATE_COUNT)
        coefficients = [
            update_coefficients * _draw_log_uniform(generator, _LOCAL_SIZES, table_size),
            _draw_log_uniform(generator, _CONTRACTIONS, table_size) * (generator.random(table_size) < 0.5),
            generator.random(table_size) < _PREDICTED_FRACTION,
        ]
        self._coefficients = np.vstack(coefficients).astype(dtype)

        self.perturbations = np.zeros((horizon, len(input_scales), candidate_count), dtype)  # the latest ones
        self.perturbations[..., self._redrawn_count :] = draw_global_noise(candidate_count - self._redrawn_count)
        self._device_copy = None if like.is_cpu else like.new_tensor(self.perturbations)

    def draw_perturbations(
        self, inputs: np.ndarray, recent_updates: np.ndarray, predicted_update: np.ndarray, rng: RandomSource
    ) -> Array:
        """Overwrite `perturbations`, and return them on the model's device.

        The first is zero, and the second is `predicted_update`.
        """
        start, local_count = int(rng.draw_resampling_offsets()[0] * _SPARE_COUNT), self._local_count
        fill_local_perturbations(
            self.perturbations,
            *(inputs, recent_updates, predicted_update, self._is_movable),
            *(self._local_noise, self._coefficients, start, local_count),
        )
        stop = start + self._redrawn_count - local_count
        self.perturbations[..., local_count : self._redrawn_count] = self._global_noise[..., start:stop]
        if self._device_copy is None:
            return self.perturbations
        redrawn = torch.from_numpy(self.perturbations[..., : self._redrawn_count])
        self._device_copy[..., : self._redrawn_count].copy_(redrawn, non_blocking=True)
        return self._device_copy


def _draw_log_uniform(generator: np.random.Generator, interval: tuple[float, float], count: int) -> np.ndarray:
    low, high = interval
    return low * (high / low) ** generator.random(count)


def _draw_correlated_noise(
    generator: np.random.Generator, shape: tuple[int, int, int], sizes: tuple[float, float], min_duration: float
) -> np.ndarray:
    """Return [horizon, U, count]: AR(1) sequences that differ in size, correlation time, position and duration."""
    horizon, _, count = shape
    correlations = np.exp(-1 / _draw_log_uniform(generator, (_MIN_CORRELATION_TIME, 8 * horizon), count))
    noise = generator.standard_normal(shape)
    for row in range(1, horizon):
        noise[row] = correlations * noise[row - 1] + np.sqrt(1 - correlations**2) * noise[row]
    durations = _draw_log_uniform(generator, (min_duration, 8 * horizon), count)
    # The first row is applied now and the last row is new, so a third of the sequences peak at each.
    peak_rows = generator.uniform(-horizon, 2 * horizon, count).clip(0, horizon - 1).round()
    distances = np.abs(np.arange(horizon)[:, None, None] - peak_rows)
    envelopes = np.exp(-distances / durations).round(4)  # subnormal numbers are slow
    return noise * envelopes * _draw_log_uniform(generator, sizes, count)
