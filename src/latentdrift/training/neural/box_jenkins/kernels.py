"""The compiled loops of the Box–Jenkins likelihood. `position` is each row's index within its segment."""

import numpy as np

from latentdrift.jit import compile_kernel


@compile_kernel
def simulate_states(
    A: np.ndarray,
    b: np.ndarray,
    inputs: np.ndarray,
    delay: float,
    step_ratios: np.ndarray,
    position: np.ndarray,
    responses: np.ndarray,
) -> None:
    """Fill `responses` [3, order, rows] with the states after three causes.

    They are an initial state, a constant input before each segment, and the inputs of the segment.
    """
    order, lag = len(b), int(delay)
    fraction, values = delay - lag, np.zeros(3)
    for row in range(len(inputs)):
        if position[row] == 0:
            for state in range(order):
                responses[0, state, row], responses[1, state, row], responses[2, state, row] = state == 0, 0.0, 0.0
            continue
        last, max_lag = row - 1, position[row] - 1
        values[1] = min(max(delay - max_lag, 0.0), 1.0)
        values[2] = (1 - fraction) * inputs[last - min(lag, max_lag)] + fraction * inputs[last - min(lag + 1, max_lag)]
        for cause in range(3):
            for state in range(order):
                change = b[state] * values[cause] - responses[cause, state, last]
                for other in range(order):
                    change += A[state, other] * responses[cause, other, last]
                result = responses[cause, state, last] + step_ratios[last] * change
                responses[cause, state, row] = result if abs(result) > 1e-30 else 0.0  # subnormal numbers are slow


@compile_kernel
def whiten_columns(
    A: np.ndarray,
    weights: np.ndarray,
    columns: np.ndarray,
    is_observed: np.ndarray,
    step_ratios: np.ndarray,
    position: np.ndarray,
    whitened: np.ndarray,
) -> float:
    """Fill `whitened` with each column's innovations under the disturbance's Kalman filter, scaled to the sensor's.

    Return the sum of their log variances. The filter tracks `I − P`, for which a step is `A (I − P) Aᵀ`.
    """
    order, column_count, count, log_determinant = len(weights), len(columns), 0, 0.0
    means, next_means = np.zeros((order, column_count)), np.zeros((order, column_count))
    explained, product, step = np.zeros((order, order)), np.zeros((order, order)), np.zeros((order, order))
    gain, errors = np.zeros(order), np.zeros(column_count)
    for row in range(len(position)):
        if position[row] == 0:
            means.fill(0.0)
            explained.fill(0.0)
        if is_observed[row]:
            variance = 1.0
            for i in range(order):
                gain[i] = weights[i]
                for j in range(order):
                    gain[i] -= explained[i, j] * weights[j]
                variance += weights[i] * gain[i]
            inverse_std = 1 / np.sqrt(variance)
            for column in range(column_count):
                error = columns[column, row]
                for i in range(order):
                    error -= weights[i] * means[i, column]
                whitened[column, count] = errors[column] = error * inverse_std
            for i in range(order):
                for column in range(column_count):
                    means[i, column] += gain[i] * inverse_std * errors[column]
                for j in range(order):
                    explained[i, j] += gain[i] * gain[j] * inverse_std**2
            count, log_determinant = count + 1, log_determinant + np.log(variance)
        for i in range(order):
            for j in range(order):
                step[i, j] = (i == j) + step_ratios[row] * (A[i, j] - (i == j))
        for i in range(order):
            for column in range(column_count):
                total = 1e-30  # subnormal numbers are slow
                for k in range(order):
                    total += step[i, k] * means[k, column]
                next_means[i, column] = total
            for j in range(order):
                total = 0.0
                for k in range(order):
                    total += step[i, k] * explained[k, j]
                product[i, j] = total
        for i in range(order):
            for column in range(column_count):
                means[i, column] = next_means[i, column]
            for j in range(order):
                total = 0.0
                for k in range(order):
                    total += product[i, k] * step[j, k]
                explained[i, j] = total
    return log_determinant
