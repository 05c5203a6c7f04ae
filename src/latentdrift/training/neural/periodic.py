"""Find the known states that may be angles, so that what is learned in one turn holds in every turn."""

import math

import numpy as np

from latentdrift.data.scaling import compute_scaling
from latentdrift.ops.regression import fit_ridge_regression

_CANDIDATE_PERIODS = 2 * math.pi, 360.0
_MIN_EXPLAINED_FRACTION = 0.25  # of a target's residual variance, by the harmonics of one state
_MIN_ROWS_PER_REGRESSOR = 20
_VARIANCE_FLOOR = 1e-9  # of a standardised target, so that rounding errors explain nothing


def propose_periods(states: np.ndarray, inputs: np.ndarray, targets: np.ndarray) -> list[float]:
    """Return a period or 0 for each column of `states` [rows, D], or [] if all are 0. `targets` may contain NaN.

    A state is proposed if it spans more than the period, and its harmonics explain much of what a linear model of a
    target does not. A polynomial can pass this test too, so the caller must validate the result.
    """
    points = np.hstack([states, inputs])
    regressors = np.column_stack([compute_scaling(points)(points), np.ones(len(points))])
    targets = compute_scaling(targets)(targets)
    linear_variances = _compute_residual_variances(regressors, targets)

    def explains_targets(state: np.ndarray, period: float) -> bool:
        if np.ptp(state) <= period:
            return False
        phases = 2 * math.pi / period * state[:, None] * [1, 2]
        harmonics = np.hstack([np.sin(phases), np.cos(phases)])
        variances = _compute_residual_variances(np.hstack([regressors, harmonics]), targets)
        return bool((variances < (1 - _MIN_EXPLAINED_FRACTION) * linear_variances).any())

    periods = [next((p for p in _CANDIDATE_PERIODS if explains_targets(state, p)), 0.0) for state in states.T]
    return periods if any(periods) else []


def _compute_residual_variances(regressors: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return NaN for a target that has too few values."""
    variances = np.full(targets.shape[1], np.nan)
    for index, target in enumerate(targets.T):
        is_observed = ~np.isnan(target)
        if is_observed.sum() >= _MIN_ROWS_PER_REGRESSOR * regressors.shape[1]:
            rows, values = regressors[is_observed], target[is_observed]
            variances[index] = np.var(values - rows @ fit_ridge_regression(rows, values)) + _VARIANCE_FLOOR
    return variances
