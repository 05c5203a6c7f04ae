"""The counter-based random numbers of `backend.random`, in Numba."""

import math
from typing import Any

import numpy as np
from numba import float32 as f32

from latentdrift.backend.cpu import elementary
from latentdrift.backend.splitmix import INCREMENT, MULTIPLIERS, RESAMPLING_STREAM, SHIFTS, STREAM_COUNT
from latentdrift.jit import compile_kernel, inner

_INCREMENT, _MULTIPLIERS, _SHIFTS = np.uint64(INCREMENT), (*map(np.uint64, MULTIPLIERS),), (*map(np.uint64, SHIFTS),)


@inner
def _generate_bits(key: Any, counter: int) -> Any:
    """Return output number `counter` of the SplitMix64 generator seeded with `key`."""
    bits = np.uint64(key) + _INCREMENT * np.uint64(counter + 1)
    bits = (bits ^ (bits >> _SHIFTS[0])) * _MULTIPLIERS[0]
    bits = (bits ^ (bits >> _SHIFTS[1])) * _MULTIPLIERS[1]
    return bits ^ (bits >> _SHIFTS[2])


@inner
def generate_uniform(key: Any, step_number: int) -> float:
    return (_generate_bits(key, step_number * STREAM_COUNT + RESAMPLING_STREAM) >> np.uint64(11)) * 2.0**-53


@inner
def fill_normal_pair(
    key: Any, step_number: int, stream: int, pair_index: int, first_lane: int, lane_count: int, first: Any, second: Any
) -> None:
    """Fill two components of `lane_count` particles, by the Box–Muller transform."""
    key = _generate_bits(_generate_bits(key, step_number * STREAM_COUNT + stream), pair_index)
    for lane in range(lane_count):
        bits = _generate_bits(key, first_lane + lane)
        first[lane], second[lane] = f32(np.int32(bits >> np.uint64(33))), f32(np.int32(bits))
    # Separate loops have short dependency chains, and vectors that the 64-bit integers do not halve.
    for lane in range(lane_count):
        uniform = (f32(first[lane]) + f32(0.5)) * f32(2.0**-31)
        first[lane] = np.sqrt(abs(f32(2) * elementary.log_normal_f32(uniform)))
    for lane in range(lane_count):
        radius = f32(first[lane])
        sine, cosine = elementary.sincos_f32(f32(second[lane]) * f32(math.pi * 2.0**-32))  # of half the angle
        first[lane], second[lane] = radius * f32(2) * sine * cosine, radius * (cosine * cosine - sine * sine)


@compile_kernel
def generate_uniforms(keys: np.ndarray, step_numbers: np.ndarray) -> np.ndarray:
    samples = np.empty(len(keys))
    for b in range(len(keys)):
        samples[b] = generate_uniform(keys[b], step_numbers[b])
    return samples


@compile_kernel
def generate_normals(
    keys: np.ndarray, step_numbers: np.ndarray, stream: int, particle_count: int, pair_count: int
) -> np.ndarray:
    """Return [B, 2 × pair_count, particle_count]."""
    samples = np.empty((len(keys), 2 * pair_count, particle_count), np.float32)
    for b in range(len(keys)):
        for pair in range(pair_count):
            first, second = samples[b, 2 * pair], samples[b, 2 * pair + 1]
            fill_normal_pair(keys[b], step_numbers[b], stream, pair, 0, particle_count, first, second)
    return samples
