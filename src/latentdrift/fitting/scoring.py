"""Maximise a likelihood that is smooth in the parameters, by Fisher scoring and BFGS with a batched line search."""

import itertools
from typing import NamedTuple

import numpy as np

from latentdrift.fitting.likelihood import Likelihood, Optimum, Sensitivities

_MAX_ITERATION_COUNT = 300
_TOLERANCE = 1e-5  # of the log-likelihood
_MIN_GAIN_FRACTION = 1e-3  # of the gain that the gradient predicts
_MIN_JUMP_GAIN = 1e-2
_MIN_RESTART_SLOPE = 0.1  # the gain that the gradient predicts for a scoring step
_MAX_RESTART_COUNT, _MAX_FAILED_RESTART_COUNT = 20, 3
_MAX_STEP = 3.0  # in any coordinate
_DAMPINGS = (1e-8, 1e-3, 1e-1)  # Levenberg–Marquardt, relative to the diagonal
_STEP_LENGTHS = np.array([3.0, 1.0, 0.4, 0.1])
_SHORT_STEP_LENGTHS = 0.2 ** np.arange(2, 8)
_DIFFERENCE_WIDTH = 0.02  # in conditional standard errors
_INITIAL_DIFFERENCE_STEP, _MAX_DIFFERENCE_STEP = 1e-5, 1e-3
_HESSIAN_WIDTH = 0.3  # in standard errors
_MAX_HESSIAN_STEP = 0.05


class _Ascent(NamedTuple):
    point: np.ndarray
    value: float
    gradient: np.ndarray  # before the last step, as is `fisher`
    fisher: np.ndarray
    has_converged: bool


def maximise_by_scoring(likelihood: Likelihood, point: np.ndarray, value: float) -> Optimum:
    """`value` is the log-likelihood at `point`.

    A clamp or a sign in a model makes the EKF's likelihood jump, and an ascent then stops at such a discontinuity.
    So it is repeated from one scoring step further on, until that no longer finds a higher maximum.
    """
    best = latest = _ascend_likelihood(likelihood, point, value)
    failure_count = 0
    for _ in range(_MAX_RESTART_COUNT):
        step = _solve_damped(latest.fisher, latest.gradient, _DAMPINGS[1])
        if latest.gradient @ step < _MIN_RESTART_SLOPE or failure_count == _MAX_FAILED_RESTART_COUNT:
            break
        point = latest.point + step
        value = likelihood.evaluate_points(point[None])[0]
        if not np.isfinite(value):
            break
        latest = _ascend_likelihood(likelihood, point, value)
        failure_count = 0 if latest.value > best.value + _MIN_RESTART_SLOPE else failure_count + 1
        best = latest if latest.value > best.value else best
    return Optimum(best.point, best.value, _compute_information(likelihood, best), best.has_converged)


def _ascend_likelihood(likelihood: Likelihood, point: np.ndarray, value: float) -> _Ascent:
    steps, has_converged = np.full(len(point), _INITIAL_DIFFERENCE_STEP), False
    secant_matrix, previous_point, previous_gradient = None, point, 0 * point
    for _ in range(_MAX_ITERATION_COUNT):
        sensitivities = likelihood.compute_sensitivities(point, steps)
        gradient, fisher = sensitivities.gradient, sensitivities.fisher
        steps = np.minimum(_DIFFERENCE_WIDTH / np.sqrt(fisher.diagonal() + 1e-300), _MAX_DIFFERENCE_STEP)
        secant_matrix = _update_bfgs(secant_matrix, point - previous_point, previous_gradient - gradient, fisher)
        directions = np.array([_solve_damped(fisher, gradient, damping) for damping in _DAMPINGS])
        accelerations = _compute_accelerations(likelihood, point, sensitivities, directions[:2])
        directions = np.vstack([directions, _solve_damped(secant_matrix, gradient, _DAMPINGS[0])])
        previous_point, previous_gradient, previous_value = point, gradient, value
        point, value = _search_paths(likelihood, point, value, directions, accelerations)
        remaining_slope = gradient @ directions[1]
        if value < previous_value + max(_TOLERANCE, _MIN_GAIN_FRACTION * min(remaining_slope, 10)):
            local_value = value
            point, value = likelihood.jump_coordinates(point, value, _MIN_JUMP_GAIN)
            if has_converged := value == local_value:
                break
        if value > previous_value + len(point):  # the curvature of such a distant point says nothing about this one
            secant_matrix = None
    return _Ascent(point, value, gradient, fisher, has_converged)


def _compute_accelerations(
    likelihood: Likelihood, point: np.ndarray, sensitivities: Sensitivities, directions: np.ndarray
) -> np.ndarray:
    """Return the geodesic acceleration of each direction, with which a step follows a curved ridge."""
    projections = likelihood.project_second_derivatives(point, sensitivities, directions)
    pairs = zip(projections, _DAMPINGS, strict=False)
    return np.array([_solve_damped(sensitivities.fisher, -projection, damping) for projection, damping in pairs])


def _search_paths(
    likelihood: Likelihood, point: np.ndarray, value: float, directions: np.ndarray, accelerations: np.ndarray
) -> tuple[np.ndarray, float]:
    """Search along each direction, and along a parabola for each of the first ones, which have accelerations."""
    for lengths in (_STEP_LENGTHS[:, None], _SHORT_STEP_LENGTHS[:, None]):
        lines = point + directions[:, None] * lengths
        parabolas = lines[: len(accelerations)] + accelerations[:, None] * lengths**2 / 2
        candidates = np.vstack([*lines, *parabolas])
        values = likelihood.evaluate_points(candidates)
        if values.max() > value:
            return candidates[values.argmax()], values.max()
    return point, value


def _solve_damped(matrix: np.ndarray, gradient: np.ndarray, damping: float) -> np.ndarray:
    """Return a Newton step. Each coordinate has the extra damping that keeps its own step near `_MAX_STEP` at most."""
    diagonal = damping * matrix.diagonal() + 1e-300
    for _ in range(30):
        scales = np.sqrt(matrix.diagonal() + diagonal)
        scaled_matrix = (matrix + np.diag(diagonal)) / scales / scales[:, None]
        step = np.linalg.lstsq(scaled_matrix, gradient / scales)[0] / scales
        excess = np.abs(step) / _MAX_STEP
        if excess.max() <= 1:
            break
        index = excess.argmax()
        diagonal[index] = min(4 * excess[index], 1e300) * diagonal[index] + 0.01 * abs(gradient[index])
    return np.clip(step, -_MAX_STEP, _MAX_STEP)


def _update_bfgs(
    matrix: np.ndarray | None, step: np.ndarray, gradient_decrease: np.ndarray, initial_matrix: np.ndarray
) -> np.ndarray:
    if matrix is None:
        return initial_matrix
    product, curvature = matrix @ step, step @ gradient_decrease
    if not (curvature > 0 and step @ product > 0):
        return initial_matrix
    matrix = matrix + np.outer(gradient_decrease, gradient_decrease) / curvature
    matrix = matrix - np.outer(product, product) / (step @ product)
    return matrix if (matrix.diagonal() >= 0).all() else initial_matrix


def _compute_information(likelihood: Likelihood, ascent: _Ascent) -> np.ndarray:
    """Return the negative Hessian, or the Fisher information where the likelihood is not locally quadratic.

    The differences follow the principal axes of the latter, so that they resolve strongly correlated parameters.
    """
    point, fisher, size = ascent.point, ascent.fisher, len(ascent.point)
    scales = np.sqrt(fisher.diagonal() + (_HESSIAN_WIDTH / _MAX_HESSIAN_STEP) ** 2)
    eigenvalues, eigenvectors = np.linalg.eigh(fisher / scales / scales[:, None])
    axes = eigenvectors.T / scales
    lengths = np.minimum(_HESSIAN_WIDTH / np.sqrt(eigenvalues.clip(1e-12)), _MAX_HESSIAN_STEP / np.abs(axes).max(1))
    axes *= lengths[:, None]
    rows, columns = np.array([*itertools.combinations(range(size), 2)], int).reshape(-1, 2).T
    offsets = np.vstack([axes, 2 * axes, axes[rows] + axes[columns]])
    values = likelihood.evaluate_points(np.vstack([point + offsets, point - offsets]))
    if not np.isfinite(values).all():
        return fisher
    second_differences = 2 * ascent.value - values.reshape(2, -1).sum(0)
    axis_curvatures, wide_curvatures, pair_curvatures = np.split(second_differences, [size, 2 * size])
    if not np.allclose(axis_curvatures, wide_curvatures / 4, rtol=0.2, atol=0.05 * _HESSIAN_WIDTH**2):
        return fisher
    curvature = np.diag(axis_curvatures)
    curvature[rows, columns] = (pair_curvatures - axis_curvatures[rows] - axis_curvatures[columns]) / 2
    curvature[columns, rows] = curvature[rows, columns]
    inverse_axes = np.linalg.inv(axes)
    return inverse_axes @ curvature @ inverse_axes.T
