"""Weight the candidates by their costs, and average the best of them."""

import math

import numpy as np

from latentdrift.jit import compile_kernel, inner
from latentdrift.planning.kernels import limit_inputs

_ELITE_COUNT = 16  # the other candidates have negligible weights
_EFFECTIVE_SAMPLE_SIZE = 3.0
_RELATIVE_TEMPERATURES = np.geomspace(1e-4, 2, 24)  # in ranges of the elite's costs


@compile_kernel
def compute_weights(sorted_costs: np.ndarray) -> np.ndarray:
    """Return `softmax(−cost / temperature)`, at the temperature that gives a fixed effective sample size.

    The costs are finite and ascend. The result does not depend on their unit or origin.
    """
    cost_range = sorted_costs[-1] - sorted_costs[0] or 1.0
    weights, best_weights, best_error = np.empty(len(sorted_costs)), np.empty(len(sorted_costs)), math.inf
    for temperature in _RELATIVE_TEMPERATURES:
        total, square_total = 0.0, 0.0
        for rank in range(len(weights)):
            weights[rank] = math.exp((sorted_costs[0] - sorted_costs[rank]) / cost_range / temperature)
            total, square_total = total + weights[rank], square_total + weights[rank] ** 2
        error = abs(total**2 / square_total - _EFFECTIVE_SAMPLE_SIZE)
        if error < best_error:
            best_error = error
            for rank in range(len(weights)):
                best_weights[rank] = weights[rank] / total
    return best_weights


@compile_kernel
def average_elite(
    costs: np.ndarray,
    inputs: np.ndarray,
    perturbations: np.ndarray,
    previous_input: np.ndarray,
    rate_limits: np.ndarray,
    input_limits: np.ndarray,
    update: np.ndarray,
) -> bool:
    """Add to `update` the weighted mean of the `perturbations` [horizon, U, N], as the input limits leave them.

    Return whether any of the `costs` [N] is finite.
    """
    elite_indices, elite_costs = _select_elite(costs)
    if not len(elite_indices):
        return False
    candidate = np.empty(inputs.shape)
    for rank, weight in enumerate(compute_weights(elite_costs)):
        for entry in np.ndindex(inputs.shape):
            candidate[entry] = inputs[entry] + perturbations[entry[0], entry[1], elite_indices[rank]]
        limit_inputs(candidate, previous_input, rate_limits, input_limits)
        for entry in np.ndindex(inputs.shape):
            update[entry] += weight * (candidate[entry] - inputs[entry])
    return True


@inner
def _select_elite(costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and the values of the lowest finite costs, in ascending order, by insertion."""
    indices, values, count = np.empty(_ELITE_COUNT, np.int64), np.empty(_ELITE_COUNT), 0
    threshold = math.inf
    for index in range(len(costs)):
        if threshold > costs[index] > -math.inf:
            count = min(count + 1, _ELITE_COUNT)
            rank = count - 1
            while rank and values[rank - 1] > costs[index]:
                indices[rank], values[rank] = indices[rank - 1], values[rank - 1]
                rank -= 1
            indices[rank], values[rank] = index, costs[index]
            threshold = values[-1] if count == _ELITE_COUNT else math.inf
    return indices[:count], values[:count]


def penalize_violations(costs: np.ndarray, violations: np.ndarray) -> np.ndarray:
    """One unit of avoidable violation costs as much as the range of all costs, so the bounds take priority."""
    is_valid = np.isfinite(costs) & np.isfinite(violations)
    costs, violations = (np.where(is_valid, values.astype(float), math.nan) for values in (costs, violations))
    with np.errstate(over="ignore"):  # a candidate that diverges can have any finite cost
        cost_range = np.fmax.reduce(costs) - np.fmin.reduce(costs)
        return costs + (cost_range or 1.0) * (violations - np.fmin.reduce(violations))
