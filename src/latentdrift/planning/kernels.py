"""Loops over the small arrays of a control step, for which the overhead of NumPy calls would exceed the arithmetic."""

import math

import numpy as np

from latentdrift.jit import compile_kernel

_GAIN_LEARNING_RATE = 0.5


@compile_kernel
def limit_inputs(inputs: np.ndarray, previous_input: np.ndarray, rate_limits: np.ndarray, limits: np.ndarray) -> None:
    """Apply the rate limits to `inputs` [rows, U] in place, and then `limits` [2, rows, U], which take priority."""
    for index, previous in enumerate(previous_input):
        for row in range(len(inputs)):
            rate_limited = min(max(inputs[row, index], previous - rate_limits[index]), previous + rate_limits[index])
            inputs[row, index] = previous = min(max(rate_limited, limits[0, row, index]), limits[1, row, index])


@compile_kernel
def fill_local_perturbations(
    perturbations: np.ndarray,
    inputs: np.ndarray,
    recent_updates: np.ndarray,
    predicted_update: np.ndarray,
    is_movable: np.ndarray,
    noise: np.ndarray,
    coefficients: np.ndarray,
    start: int,
    count: int,
) -> None:
    """Fill the first `count` perturbations, from the columns of the tables that begin at `start`."""
    horizon, _, update_count = recent_updates.shape
    directions = np.empty(len(coefficients) + 1, noise.dtype)  # the last entry is the size of the noise
    for index in range(len(is_movable)):
        input_sum = square_sum = 0.0
        for row in range(horizon):
            input_sum += inputs[row, index]
            for update in recent_updates[row, index]:
                square_sum += update**2
        for row in range(horizon):
            for k in range(update_count):
                directions[k] = recent_updates[row, index, k]
            directions[update_count] = (input_sum / horizon - inputs[row, index]) * is_movable[index]
            directions[update_count + 1] = predicted_update[row, index]
            directions[-1] = math.sqrt(square_sum / (horizon * update_count))
            target, source, factor = perturbations[row, index], noise[row, index, start:], directions[-1]
            for n in range(count):
                target[n] = factor * source[n]
            for k in range(len(coefficients)):
                source, factor = coefficients[k, start:], directions[k]
                for n in range(count):
                    target[n] += factor * source[n]
            target[0], target[1] = 0, predicted_update[row, index]


@compile_kernel
def apply_update(
    inputs: np.ndarray,
    gain: np.ndarray,
    recent_updates: np.ndarray,
    predicted_update: np.ndarray,
    update: np.ndarray,
    innovation: np.ndarray,
) -> None:
    """Add `update` to the `inputs` of a plan, and learn from its difference from `predicted_update`, in place.

    `predicted_update` becomes zero, since the prediction is for the sum of a row's updates.
    """
    # Normalised least mean squares. The innovation's expected squared norm regularises the step.
    normaliser = float(len(innovation))
    for value in innovation:
        normaliser += value**2
    for row, index in np.ndindex(inputs.shape):
        residual = update[row, index] - predicted_update[row, index]
        inputs[row, index] += update[row, index]
        predicted_update[row, index] = 0
        for k in range(recent_updates.shape[2] - 1, 0, -1):
            recent_updates[row, index, k] = recent_updates[row, index, k - 1]
        recent_updates[row, index, 0] = residual
        for k in range(len(innovation)):
            gain[row, index, k] += _GAIN_LEARNING_RATE / normaliser * innovation[k] * residual


@compile_kernel
def count_mismatches(expected: np.ndarray, actual: np.ndarray, tolerance: float) -> int:
    """Entries of `expected` that are not finite are ignored: where torch gives NaN for 0 × ∞, a trace gives 0."""
    mean_magnitude, mismatch_count = 0.0, 0
    for value in expected:
        mean_magnitude += abs(value) / len(expected) if math.isfinite(value) else 0.0
    for index, value in enumerate(expected):
        is_close = abs(actual[index] - value) <= tolerance * (abs(value) + mean_magnitude)
        mismatch_count += math.isfinite(value) and not is_close
    return mismatch_count
