"""Maximise a particle filter's likelihood, which is noisy and not differentiable, by quadratic response surfaces.

Each iteration evaluates a random design around the current point and fits a quadratic to it by least squares. The
point takes a Newton step within a trust region, and the design adapts to the curvature: it ends about one standard
error wide, or as much wider as the noise requires.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from latentdrift.fitting.likelihood import Likelihood, Optimum

_MAX_ITERATION_COUNT = 80
_INITIAL_WIDTH, _MAX_WIDTH = 0.2, 1.0  # of the design, in the coordinates
_TRUST_RADIUS = 2.5  # in widths of the design
_STEP_LENGTHS = np.array([1.0, 0.5, 0.25])
_MIN_CURVATURE = 0.5  # along the axes of the design; 1 makes it one standard error wide
_REPLICATE_COUNT, _REPLICATE_WIDTH = 8, 0.02  # points so near the centre that they differ by noise only
_MAX_NOISE = 0.4  # the standard deviation of the log-likelihood above which the particle count grows
_MAX_PARTICLE_FACTOR = 16
_FINAL_ITERATION_COUNT = 3  # whose results are averaged


class _Surface(NamedTuple):
    """`constant + gradient · w − w · curvature w / 2`, in the design's own coordinates w."""

    gradient: np.ndarray
    curvature: np.ndarray
    noise: float  # the standard deviation of one evaluation
    best_point: np.ndarray  # of the design
    best_value: float

    @property
    def tolerance(self) -> float:
        """The largest difference between two evaluations that is not significant."""
        return 0.5 + 4 * self.noise


def maximise_by_surfaces(
    create_likelihood: Callable[[int], Likelihood], point: np.ndarray, rng: np.random.Generator
) -> Optimum:
    """`create_likelihood` takes a factor on the number of particles."""
    particle_factor, likelihood = 1, create_likelihood(1)
    axes = _INITIAL_WIDTH * np.eye(len(point))  # a design point is `point + axes @ w`
    information = np.eye(len(point))
    final_points: list[np.ndarray] = []
    final_informations: list[np.ndarray] = []
    for _ in range(_MAX_ITERATION_COUNT):
        likelihood.seed = int(rng.integers(2**62))
        surface = _fit_surface(likelihood, point, axes, rng)
        if surface is None:
            axes = axes / 2
            continue
        inverse_axes = np.linalg.inv(axes)
        information = inverse_axes.T @ surface.curvature @ inverse_axes
        point, axes, is_near_optimum = _take_step(likelihood, surface, point, axes)
        if is_near_optimum and not final_points:
            value = likelihood.evaluate_points(point[None])[0]
            point, next_value = likelihood.jump_coordinates(point, value, surface.tolerance)
            is_near_optimum = next_value == value
        if not is_near_optimum:
            final_points, final_informations = [], []
        elif surface.noise > _MAX_NOISE and particle_factor < _MAX_PARTICLE_FACTOR and not final_points:
            particle_factor *= 4
            likelihood = create_likelihood(particle_factor)
        else:
            final_points.append(point)
            final_informations.append(information)
        if len(final_points) == _FINAL_ITERATION_COUNT:
            point = np.mean(final_points, 0)
            return Optimum(point, _estimate_value(likelihood, point, rng), np.mean(final_informations, 0), True)
    return Optimum(point, _estimate_value(likelihood, point, rng), information, False)


def _take_step(
    likelihood: Likelihood, surface: _Surface, point: np.ndarray, axes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the next point, the next axes of the design, and whether the point had little left to gain."""
    curvatures, directions = np.linalg.eigh(surface.curvature)
    slopes, principal_axes = directions.T @ surface.gradient, axes @ directions
    steps = slopes / np.maximum(np.abs(curvatures), np.abs(slopes) / _TRUST_RADIUS + 1e-300)
    target_curvature = max(_MIN_CURVATURE, 2 * surface.noise)
    width_factors = np.sqrt(target_curvature / np.abs(curvatures).clip(1e-300)).clip(1 / 3, 2)

    candidates = point + _STEP_LENGTHS[:, None] * (principal_axes @ steps)
    is_acceptable = likelihood.evaluate_points(candidates) > surface.best_value - surface.tolerance
    if not is_acceptable[0]:  # the quadratic is a poor model at this width
        next_point = candidates[is_acceptable.argmax()] if is_acceptable.any() else surface.best_point
        return next_point, principal_axes * np.minimum(width_factors, 0.7), False
    width_factors = np.where(np.abs(steps) < 0.9 * _TRUST_RADIUS, width_factors, np.maximum(width_factors, 1))
    gain = slopes @ steps - 0.5 * curvatures @ steps**2
    is_near_optimum = gain < 0.5 * target_curvature and curvatures.max() < 4 * target_curvature
    return candidates[0], _limit_width(principal_axes * width_factors), is_near_optimum


def _fit_surface(
    likelihood: Likelihood, point: np.ndarray, axes: np.ndarray, rng: np.random.Generator
) -> _Surface | None:
    """Return None if too few points of the design have a likelihood."""
    size = len(point)
    rows, columns = np.triu_indices(size)
    coefficient_count = 1 + size + len(rows)
    design = rng.normal(size=(2 * coefficient_count + 8, size))
    design *= np.minimum(1, np.sqrt(size + 2) / np.linalg.norm(design, axis=1, keepdims=True))
    design = np.vstack([_REPLICATE_WIDTH * rng.normal(size=(_REPLICATE_COUNT, size)), design, -design])
    points = point + design @ axes.T
    values = likelihood.evaluate_points(points)
    is_finite = np.isfinite(values)
    if is_finite.sum() < _REPLICATE_COUNT + 2 * coefficient_count or is_finite[:_REPLICATE_COUNT].sum() < 2:
        return None
    features = np.column_stack([np.ones(len(design)), design, -design[:, rows] * design[:, columns]])
    # A likelihood falls much faster than a quadratic on one side of a poor point, so low values get little weight.
    deficits = values.max() - values[is_finite]
    weights = 1 / (1 + deficits / (3 * np.median(deficits) + 1))
    coefficients = np.linalg.lstsq(features[is_finite] * weights[:, None], values[is_finite] * weights)[0]
    curvature = np.zeros((size, size))
    curvature[rows, columns] = coefficients[1 + size :]
    noise = (values - features @ coefficients)[:_REPLICATE_COUNT][is_finite[:_REPLICATE_COUNT]].std(ddof=1)
    return _Surface(coefficients[1 : 1 + size], curvature + curvature.T, noise, points[values.argmax()], values.max())


def _limit_width(axes: np.ndarray) -> np.ndarray:
    directions, widths, _ = np.linalg.svd(axes)
    return directions * np.minimum(widths, _MAX_WIDTH)


def _estimate_value(likelihood: Likelihood, point: np.ndarray, rng: np.random.Generator) -> float:
    """Return the logarithm of the mean of independent estimates of the likelihood, each of which is unbiased."""
    values = []
    for likelihood.seed in rng.integers(2**62, size=_REPLICATE_COUNT).tolist():
        values.append(likelihood.evaluate_points(point[None])[0])
    return float(np.logaddexp.reduce(values) - np.log(len(values)))
