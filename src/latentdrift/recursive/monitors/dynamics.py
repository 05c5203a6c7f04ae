"""Detect a change of the plant's dynamics."""

import numpy as np

from latentdrift.jit import compile_kernel, inner_sum
from latentdrift.recursive.estimator import Fit
from latentdrift.recursive.matrices import (
    add_block,
    add_to_diagonal,
    compute_trace,
    copy_block,
    solve_positive_definite,
    transform_covariance,
    transpose_matrix,
)
from latentdrift.recursive.moments import Moments, compute_second_moment
from latentdrift.settings.recursive import AlarmSettings
from latentdrift.storage.formats import Payload

type _Summary = tuple[np.ndarray, np.ndarray, float]  # a mean, a covariance and an effective sample count


class DynamicsMonitor:
    """Under a correct transition, prediction errors have constant variance and are uncorrelated with the state."""

    def __init__(self, error_size: int, regressor_count: int, gamma: float, settings: AlarmSettings) -> None:
        self.settings = settings
        self.recent_moments = Moments(error_size + regressor_count, 1 - 1 / settings.dynamics_window_rows)
        self.baseline_moments = Moments(error_size + regressor_count, gamma)

    def score_block(self, errors: np.ndarray, regressors: np.ndarray, error_basis: np.ndarray, fit: Fit) -> float:
        """Add `errors` and `regressors`, and return the score within `error_basis` and the states of `fit`."""
        settings, recent, baseline = self.settings, self.recent_moments, self.baseline_moments
        samples, score = np.concatenate([errors, regressors], 1), 0.0
        recent.add_samples(samples)
        if min(recent.effective_count, baseline.effective_count) >= settings.dynamics_min_rows and error_basis.size:
            score = _compute_score(
                (recent.mean, recent.covariance, recent.effective_count),
                (baseline.mean, baseline.covariance, baseline.effective_count),
                np.ascontiguousarray(error_basis),
                fit.basis,
                fit.variances,
                float(settings.dynamics_significance),
                float(settings.dynamics_error_ratio),
            )
        baseline.add_samples(samples)
        return score

    def reset_moments(self) -> None:
        self.recent_moments.limit_weight(0)
        self.baseline_moments.limit_weight(0)

    def encode_state(self) -> Payload:
        return {
            "recent_moments": self.recent_moments.encode_state(),
            "baseline_moments": self.baseline_moments.encode_state(),
        }

    def restore_state(self, state: Payload) -> None:
        self.recent_moments.restore_state(state["recent_moments"])
        self.baseline_moments.restore_state(state["baseline_moments"])


@inner_sum
def _project_moments(
    summary: _Summary, centre: np.ndarray, projection: np.ndarray, error_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the second moments about `centre` of the errors, of the regressors, and of one with the other.

    The last row of `projection` is zero, and stands for a constant regressor.
    """
    mean, covariance, _ = summary
    projected_mean, regressor_count = np.zeros(len(projection)), len(projection) - error_count
    for i in range(len(projection)):
        for j in range(len(mean)):
            projected_mean[i] += projection[i, j] * (mean[j] - centre[j])
    projected_mean[-1] = 1
    moment = compute_second_moment(projected_mean, transform_covariance(projection, covariance))
    error_moment = copy_block(moment, 0, 0, error_count, error_count)
    regressor_moment = copy_block(moment, error_count, error_count, regressor_count, regressor_count)
    add_to_diagonal(error_moment, 1e-12)
    add_to_diagonal(regressor_moment, 1e-6)
    return error_moment, regressor_moment, copy_block(moment, 0, error_count, error_count, regressor_count)


@compile_kernel
def _compute_score(
    recent: _Summary,
    baseline: _Summary,
    error_basis: np.ndarray,
    state_basis: np.ndarray,
    state_variances: np.ndarray,
    significance: float,
    max_error_ratio: float,
) -> float:
    (error_size, error_count), (feature_count, state_count) = error_basis.shape, state_basis.shape
    centre, recent_count, baseline_count = baseline[0].copy(), recent[2], baseline[2]
    for index in range(error_size):
        centre[index] = 0
    input_count = len(centre) - error_size - feature_count
    projection = np.zeros((error_count + state_count + input_count + 1, len(centre)))
    add_block(projection, 0, 0, transpose_matrix(error_basis), 1.0)
    for state in range(state_count):
        for feature in range(feature_count):
            standardised_entry = state_basis[feature, state] / np.sqrt(state_variances[state])
            projection[error_count + state, error_size + feature] = standardised_entry
    for index in range(input_count):
        projection[error_count + state_count + index, error_size + feature_count + index] = 1
    error_moment, regressor_moment, cross_moment = _project_moments(recent, centre, projection, error_count)
    baseline_error_moment, baseline_regressor_moment, _ = _project_moments(baseline, centre, projection, error_count)

    # The fitted transition has its own error, which grows with the leverage of the recent regressors.
    leverage = solve_positive_definite(baseline_regressor_moment, regressor_moment)
    cross_variance = np.zeros(leverage.shape)
    add_block(cross_variance, 0, 0, regressor_moment, 1 / recent_count)
    add_block(cross_variance, 0, 0, regressor_moment @ leverage, 2 / baseline_count)
    weighted_cross_moment = solve_positive_definite(cross_variance, transpose_matrix(cross_moment))
    statistic = compute_trace(solve_positive_definite(error_moment, cross_moment) @ weighted_cross_moment)
    critical_value = cross_moment.size + significance * (np.sqrt(2 * cross_moment.size) + 1)

    error_ratio = compute_trace(solve_positive_definite(baseline_error_moment, error_moment)) / error_count
    error_ratio /= 1 + 4 * compute_trace(leverage) / baseline_count
    return max(statistic / critical_value, (error_ratio - 1) / (max_error_ratio - 1))
