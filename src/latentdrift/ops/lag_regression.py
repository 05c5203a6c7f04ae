"""Bayesian regression of a sparsely observed target on regressors ξ and on a first-order lag of them.

The target is `c·ξ + z + bias + white noise`, where `b·ξ` and process noise drive the lag z. Both c and b are sums of
independent Gaussian weights on given signals, which are linear in ξ. A weight's prior variance is the product of a
factor for its signal and one for the signal's group, which is automatic relevance determination. Those factors, the
noise and the time constant maximise the marginal likelihood, under a log-normal prior.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, cho_solve_banded, cholesky_banded, solve_banded
from scipy.optimize import minimize

_INITIAL_TIME_CONSTANTS, _TIME_CONSTANT_BOUNDS = (3.0, 15.0, 75.0), (1.0, 1e3)  # in steps
_MEDIAN_VARIANCE = 0.1  # under the prior: of each noise, and of the sum over a group's weights
_LOG_VARIANCE_STD, _LOG_VARIANCE_BOUNDS = 2.0, (-20.0, 7.0)
_DIFFERENCE_STEP = 1e-4  # for the gradient by the logs of the time constant and of the noise variances


class LagRegression(NamedTuple):
    """In standardised units."""

    loss: float  # the negative log posterior of the hyperparameters
    weights: np.ndarray  # [2, regressors]: c and b
    bias: float
    time_constant: float  # in steps
    lag_variance: float  # stationary, of the part of z that its process noise causes
    white_variance: float
    start_variance: float  # of z about its equilibrium `b·ξ`
    weight_error_variance: float  # of a prediction, from the posterior variance of the weights


def fit_lag_regression(
    regressors: np.ndarray, target: np.ndarray, intervals: np.ndarray, signal_groups: list[np.ndarray]
) -> LagRegression:
    """`target` [rows] is NaN where it is missing, and `intervals` [rows] holds the steps since the previous row.

    An infinite interval starts a trajectory, with the lag in equilibrium. Each of `signal_groups` is a matrix
    [signals, regressors].
    """
    rows = np.flatnonzero(np.isfinite(target))
    observation_intervals = np.add.reduceat(intervals[: rows[-1] + 1], np.append(0, rows[:-1] + 1))
    previous_regressors = np.where(np.isinf(intervals)[:, None], regressors, np.roll(regressors, 1, 0))
    signals, group_sizes = np.vstack(signal_groups), np.array([len(group) for group in signal_groups])
    membership = np.eye(len(group_sizes)).repeat(group_sizes, 1)  # [groups, signals]
    # It maps the log factors of the groups and of the signals to the log variances of the weights, for c and then b.
    factor_matrix = np.vstack([block_diag(membership, membership), np.tile(np.eye(len(signals)), 2)]).T
    weight_matrix = block_diag(*[signals / np.sqrt(group_sizes @ membership)[:, None]] * 2)
    log_medians = np.pad(np.full(2 + 2 * len(group_sizes), np.log(_MEDIAN_VARIANCE)), (0, len(signals)))

    def compute_posterior(parameters: np.ndarray) -> tuple[LagRegression, np.ndarray]:
        """Also return the gradient of the loss by the log factors, which follow the first three `parameters`."""
        time_constant, lag_variance, white_variance = np.exp(parameters[:3])
        decays = np.exp(-intervals / time_constant)
        bands = np.stack([np.ones_like(decays), -np.roll(decays, -1)])
        lagged = solve_banded((1, 0), bands, (1 - decays)[:, None] * previous_regressors)[rows]
        design = np.column_stack([regressors[rows], lagged, np.ones(len(rows))])
        observation_decays = np.exp(-observation_intervals / time_constant)
        gram, noise_log_determinant = _compute_whitened_gram(
            np.column_stack([design, target[rows]]), observation_decays, lag_variance, white_variance
        )
        information, moments = gram[:-1, :-1], gram[-1, :-1]
        variances = np.exp(factor_matrix @ parameters[3:])
        prior = block_diag(weight_matrix.T * variances @ weight_matrix, 1.0)
        system = np.eye(len(prior)) + prior @ information
        covariance = np.linalg.solve(system, prior)
        weights, z_scores = covariance @ moments, (parameters[1:] - log_medians) / _LOG_VARIANCE_STD
        loss = gram[-1, -1] - moments @ weights + noise_log_determinant + np.linalg.slogdet(system)[1]

        scores = moments - information @ weights
        prior_gradient = (np.linalg.solve(system.T, information) - np.outer(scores, scores))[:-1, :-1] / 2
        gradient = variances * (weight_matrix @ prior_gradient * weight_matrix).sum(1) @ factor_matrix
        lag_deviations = (lagged - regressors[rows]) @ weights[regressors.shape[1] : -1]
        regression = LagRegression(
            loss=(loss + z_scores @ z_scores) / 2,
            weights=weights[:-1].reshape(2, -1),
            bias=weights[-1],
            time_constant=time_constant,
            lag_variance=lag_variance,
            white_variance=white_variance,
            start_variance=lag_variance + np.mean(lag_deviations**2),
            weight_error_variance=np.sum(design @ covariance * design) / len(rows),
        )
        return regression, gradient + z_scores[2:] / _LOG_VARIANCE_STD

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        regression, factor_gradient = compute_posterior(parameters)
        steps = _DIFFERENCE_STEP * np.eye(3, len(parameters))
        losses = np.array([compute_posterior(parameters + step)[0].loss for step in steps])
        return regression.loss, np.append((losses - regression.loss) / _DIFFERENCE_STEP, factor_gradient)

    starts = [np.append(np.log(time_constant), log_medians) for time_constant in _INITIAL_TIME_CONSTANTS]
    start = min(starts, key=lambda parameters: compute_posterior(parameters)[0].loss)
    bounds = [np.log(_TIME_CONSTANT_BOUNDS), *[_LOG_VARIANCE_BOUNDS] * len(log_medians)]
    return compute_posterior(minimize(compute_loss_and_gradient, start, jac=True, bounds=bounds, tol=1e-4).x)[0]


def _compute_whitened_gram(
    columns: np.ndarray, decays: np.ndarray, lag_variance: float, white_variance: float
) -> tuple[np.ndarray, float]:
    """Return `columnsᵀ Σ⁻¹ columns` and `log det Σ`, for the covariance Σ of an autoregression plus white noise.

    Subtracting `decays` times the previous row makes Σ tridiagonal, and keeps its determinant.
    """
    differences = columns - decays[:, None] * np.roll(columns, 1, 0)
    diagonal = lag_variance * (1 - decays**2) + white_variance * (1 + decays**2)
    factor = cholesky_banded(np.stack([-white_variance * decays, diagonal]))
    return differences.T @ cho_solve_banded((factor, False), differences), 2 * np.log(factor[1]).sum()
