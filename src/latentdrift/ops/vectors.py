"""Loops over parts of vectors, for compiled code. An offset avoids the cost of a slice."""

import numpy as np
from numba import float32, uint64

from latentdrift.jit import inline_in_place


@inline_in_place
def compute_dot(first: np.ndarray, first_offset: int, second: np.ndarray, length: int) -> float:
    total = float32(0)  # float64 operands promote it
    for index in range(length):
        total += first[uint64(first_offset + index)] * second[index]  # an unsigned index needs no check for wrapping
    return total


@inline_in_place
def add_scaled(
    target: np.ndarray, target_offset: int, scale: float, source: np.ndarray, source_offset: int, length: int
) -> None:
    for index in range(length):
        target[uint64(target_offset + index)] += scale * source[uint64(source_offset + index)]
