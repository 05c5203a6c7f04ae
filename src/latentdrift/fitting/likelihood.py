"""The log-likelihood at many points from one batched run of a filter, and its finite differences."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentdrift.distributions import Gaussian
from latentdrift.filters.base import Filter
from latentdrift.filters.batch import run_parameter_sets
from latentdrift.filters.estimate import Estimate
from latentdrift.fitting.coordinates import Coordinates
from latentdrift.models.bound import BoundModel
from latentdrift.ops.linalg import convert_to_dense
from latentdrift.series import Series

_MAX_RESULT_VALUES = 20_000_000  # of the estimates of one call
_EIGENVALUE_TOLERANCE = 1e-5  # of a correlation matrix, as in `require_covariance`
_MAX_ASYMMETRY = 0.1  # between two one-sided differences
_CURVATURE_STEP = 0.1  # a fraction of the direction
_JUMPS = np.array([-9.2, -4.6, -2.3, -1.0, 1.0, 2.3, 4.6, 9.2])  # up to a factor of 10⁴ on a logarithmic scale


class Optimum(NamedTuple):
    point: np.ndarray
    log_likelihood: float
    information: np.ndarray  # [P, P], the negative Hessian
    has_converged: bool


class Sensitivities(NamedTuple):
    gradient: np.ndarray  # [P]
    fisher: np.ndarray  # [P, P], the information in each output's predicted mean and variance
    score_products: np.ndarray  # [P, P], the sum of the outer products of the rows' gradients
    jacobian: np.ndarray  # [P, 2 × observations], of the standardised predictions
    estimate: Estimate  # at the point itself


class Likelihood:
    """The points of one call share their random numbers, which depend on `seed` only."""

    def __init__(
        self,
        filter: Filter,
        series: Series,
        coordinates: Coordinates,
        prior: Gaussian | None,
        on_progress: Callable[[int], Any] | None,
        seed: int,
    ) -> None:
        self.filter, self.series, self.coordinates, self.prior = filter, series, coordinates, prior
        self.on_progress, self.seed = on_progress, seed

    def evaluate_points(self, points: np.ndarray) -> np.ndarray:
        """Return the log-likelihoods [K] of `points` [K, P], with −∞ where the model is invalid or diverges."""
        totals = np.full(len(points), np.nan)
        valid_indices = np.flatnonzero(self._check_covariances(points))
        values_per_point = 4 * len(self.series) * (self.filter.shape.states + self.filter.shape.outputs)
        batch_size = max(1, _MAX_RESULT_VALUES // values_per_point)
        for start in range(0, len(valid_indices), batch_size):
            indices = valid_indices[start : start + batch_size]
            with np.errstate(over="ignore", invalid="ignore"):
                totals[indices] = [np.sum(_get_log_likelihoods(e)) for e in self.run_filter(points[indices])]
        return np.where(np.isfinite(totals), totals, -np.inf)

    def compute_sensitivities(self, point: np.ndarray, steps: np.ndarray) -> Sensitivities:
        """Take central differences of half-widths `steps` [P], or one-sided ones beside a discontinuity."""
        centre, *estimates = self.run_filter(point + np.vstack([0 * steps, np.diag(steps), -np.diag(steps)]))
        changes = [self._compute_changes(centre, estimate) for estimate in estimates]
        derivatives = [
            _combine_differences(upper, -lower) / step
            for step, upper, lower in zip(steps, changes[: len(steps)], changes[len(steps) :], strict=True)
        ]
        scores, jacobian = np.split(np.array(derivatives), [len(self.series)], 1)
        return Sensitivities(scores.sum(1), jacobian @ jacobian.T, scores @ scores.T, jacobian, centre)

    def project_second_derivatives(
        self, point: np.ndarray, sensitivities: Sensitivities, directions: np.ndarray
    ) -> np.ndarray:
        """Return the predictions' second derivatives along `directions` [K, P], multiplied by their Jacobian."""
        estimates = self.run_filter(point + _CURVATURE_STEP * np.vstack([directions, -directions]))
        changes = np.array([self._compute_changes(sensitivities.estimate, e)[len(self.series) :] for e in estimates])
        second_differences = np.nan_to_num(changes, posinf=0, neginf=0).reshape(2, len(directions), -1).sum(0)
        return second_differences @ sensitivities.jacobian.T / _CURVATURE_STEP**2

    def jump_coordinates(self, point: np.ndarray, value: float, min_gain: float) -> tuple[np.ndarray, float]:
        """Try long steps along each coordinate, and along all variances at once. Return the best point and its value.

        They cross the plateaus on which a gradient vanishes, such as that of a negligible noise level.
        """
        is_positive = [entry.lower == 0 and entry.upper == np.inf for entry in self.coordinates.entries]
        directions = np.vstack([np.eye(len(point)), is_positive])
        candidates = point + (directions[:, None] * _JUMPS[:, None]).reshape(-1, len(point))
        values = self.evaluate_points(candidates)
        if not values.max() > value + min_gain:
            return point, value
        return candidates[values.argmax()], values.max()

    def run_filter(self, points: np.ndarray) -> list[Estimate]:
        generator, tensors = torch.Generator().manual_seed(self.seed), self.coordinates.build_tensors(points)
        estimates = run_parameter_sets(
            self.filter, self.series, generator, tensors, prior=self.prior, allow_divergence=True
        )
        if self.on_progress is not None:
            self.on_progress(len(points))
        return estimates

    @np.errstate(all="ignore")
    def _compute_changes(self, centre: Estimate, estimate: Estimate) -> np.ndarray:
        """Return the changes in the rows' log-likelihoods, and then those in the standardised predictions."""
        is_observed = ~np.isnan(self.series.outputs)
        log_likelihood_change = _get_log_likelihoods(estimate) - _get_log_likelihoods(centre)
        mean_change = (estimate.predicted - centre.predicted) / centre.predicted_std
        variance_change = np.log(estimate.predicted_variance / centre.predicted_variance) / np.sqrt(2)
        return np.concatenate([log_likelihood_change, mean_change[is_observed], variance_change[is_observed]])

    def _check_covariances(self, points: np.ndarray) -> np.ndarray:
        """Return which points give valid noise. With a slightly negative variance, a filter can run on unnoticed."""
        calls = self.filter.calls
        parameters, initial_conditions = calls.declare_parameters(self.coordinates.build_tensors(points))
        x = initial_conditions.prior_mean.expand(len(points), 1, -1)
        model = BoundModel.bind_parameters(calls, parameters, x)
        u, dt = calls.input_moments[0].expand(len(points), 1, -1), x.new_full((len(points), 1, 1), calls.model.dt)
        covariances = initial_conditions.prior_covariance, model.sensor_noise, model.compute_transition(x, u, dt)[1]
        return np.all([np.broadcast_to(_is_semidefinite(c), len(points)) for c in covariances], 0)


def _combine_differences(forward: np.ndarray, backward: np.ndarray) -> np.ndarray:
    """Return the mean of two one-sided differences that agree, and otherwise the smaller one."""
    norms = np.nan_to_num([np.abs(forward).sum(), np.abs(backward).sum()], nan=np.inf, posinf=np.inf)
    if np.isinf(norms).all():
        return np.zeros_like(forward)
    if np.abs(forward - backward).sum() <= _MAX_ASYMMETRY * norms.min():
        return (forward + backward) / 2
    return (forward, backward)[norms.argmin()]


def _is_semidefinite(covariance: Tensor) -> np.ndarray:
    matrix = convert_to_dense(covariance)[:, 0].double().cpu()
    stds = matrix.diagonal(dim1=1, dim2=2).abs().sqrt().clamp(min=1e-100)
    correlation = (matrix / stds[:, None] / stds[..., None]).nan_to_num(-1, -1, -1)
    return (torch.linalg.eigvalsh(correlation)[:, 0] > -_EIGENVALUE_TOLERANCE).numpy()


def _get_log_likelihoods(estimate: Estimate) -> np.ndarray:
    assert estimate.log_likelihood is not None
    return estimate.log_likelihood
