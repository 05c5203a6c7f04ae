"""A time-varying Kalman filter that also propagates its state's derivatives along K directions of the parameters.

The covariance [S, S] and those derivatives [S, K] obey the same row operations, so they are one array, `moments`.
"""

from typing import NamedTuple

import numpy as np

from latentdrift.jit import compile_kernel, inner_in_place
from latentdrift.ops.vectors import add_scaled, compute_dot


class LinearisedSteps(NamedTuple):
    """The model steps after each row."""

    transitions: np.ndarray  # [rows, S, S]
    forcings: np.ndarray  # [rows, S, K], the derivatives of one step
    ratios: np.ndarray  # of one step's interval to the model's
    counts: np.ndarray  # 0 at the end of a trajectory


@inner_in_place
def _multiply_matrices(left: np.ndarray, right: np.ndarray, product: np.ndarray) -> None:
    product.fill(0)
    for row in range(len(left)):
        for index in range(len(right)):
            add_scaled(product[row], 0, left[row, index], right[index], 0, right.shape[1])


@compile_kernel
def filter_sensitivities(
    moments: np.ndarray,
    prior: np.ndarray,
    steps: LinearisedSteps,
    Q: np.ndarray,
    C: np.ndarray,
    R: np.ndarray,
    is_observed: np.ndarray,
    variances: np.ndarray,
    jacobians: np.ndarray,
    whitened_jacobians: np.ndarray,
) -> None:
    """Advance `moments` in place, and restart it at `prior` after each trajectory. `Q` is a diagonal.

    `jacobians` holds the decoder's own derivatives on entry. It and the other two results are as in `SensitivityBlock`.
    """
    (output_count, state_count), direction_count, width = C.shape[1:], jacobians.shape[2], moments.shape[1]
    # Each output's covariance with the state, its derivatives, and its covariance with the outputs.
    outputs, advanced = np.empty((output_count, width + output_count)), np.empty_like(moments)
    for row in range(len(C)):
        _multiply_matrices(C[row], moments, outputs)
        for index in range(output_count):
            output = outputs[index]
            for column in range(direction_count):
                output[state_count + column] += jacobians[row, index, column]
                jacobians[row, index, column] = output[state_count + column]
            for other in range(output_count):
                output[width + other] = compute_dot(output, 0, C[row, other], state_count) + R[index, other]
            variances[row, index] = output[width + index]
        for index in range(output_count):  # Cholesky elimination, which conditions on one output at a time
            if is_observed[row, index]:
                output = outputs[index]
                precision = 1 / output[width + index]
                add_scaled(whitened_jacobians[row, index], 0, np.sqrt(precision), output, state_count, direction_count)
                for state in range(state_count):
                    add_scaled(moments[state], 0, -precision * output[state], output, 0, width)
                for other in range(index + 1, output_count):
                    add_scaled(outputs[other], 0, -precision * output[width + other], output, 0, len(output))
        for _ in range(steps.counts[row]):
            _multiply_matrices(steps.transitions[row], moments, advanced)
            for state in range(state_count):
                for other in range(state + 1):  # one triangle, so that rounding errors keep the covariance symmetric
                    covariance = compute_dot(advanced[state], 0, steps.transitions[row, other], state_count)
                    moments[state, other] = moments[other, state] = covariance
                moments[state, state] += steps.ratios[row] * Q[state]
                for column in range(state_count, width):
                    moments[state, column] = advanced[state, column] + steps.forcings[row, state, column - state_count]
        if not steps.counts[row]:
            for cell in np.ndindex(prior.shape):  # an array assignment is slow to compile
                moments[cell] = prior[cell]
