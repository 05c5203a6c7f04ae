"""Autoregressions on standardised rows with missing values, for the monitors."""

from typing import NamedTuple

import numpy as np

from latentdrift.data.time_grid import fill_forward

_MIN_SAMPLES_PER_COEFFICIENT = 3


class Regression(NamedTuple):
    """C is the number of channels, outputs first."""

    regressors: np.ndarray  # [n, (lag_count + 1) C + 1]: the row without its outputs, its predecessors, and 1
    targets: np.ndarray  # [n, M], NaN where missing and in the first `lag_count` rows of a segment
    lag_count: int


class OwnModel(NamedTuple):
    """A sensor's regression on its own past and on the inputs."""

    coefficients: np.ndarray  # one for each regressor, 0 for those of the other sensors
    reversion_statistic: float  # 1 less the sum of the sensor's own coefficients, in standard errors


def build_regression(segments: list[np.ndarray], output_count: int, lag_count: int) -> Regression:
    """`segments` are contiguous rows [n, C]. A missing regressor is held at its last value, as in monitoring."""
    regressors, targets = [], []
    for rows in segments:
        padded_rows = np.pad(fill_forward(rows, 0).values, ((lag_count, 0), (0, 0)), "edge")
        lagged_rows = [padded_rows[lag_count - lag : len(padded_rows) - lag] for lag in range(lag_count + 1)]
        regressors.append(np.hstack([*lagged_rows, np.ones((len(rows), 1))]))
        regressors[-1][:, :output_count] = 0
        targets.append(np.where(np.arange(len(rows))[:, None] < lag_count, np.nan, rows[:, :output_count]))
    return Regression(np.concatenate(regressors), np.concatenate(targets), lag_count)


def fit_own_model(regression: Regression, sensor: int, own_lag_count: int | None = None) -> OwnModel:
    """`own_lag_count` limits the sensor's own lags. A sensor with too few observations gets no coefficients."""
    output_count, regressor_count = regression.targets.shape[1], regression.regressors.shape[1]
    lags, channels = np.divmod(np.arange(regressor_count), (regressor_count - 1) // (regression.lag_count + 1))
    is_own = (channels == sensor) & (lags >= 1) & (lags <= (own_lag_count or regression.lag_count))
    is_selected = is_own | (channels >= output_count) | (lags > regression.lag_count)
    is_observed = ~np.isnan(regression.targets[:, sensor])
    regressors, targets = regression.regressors[:, is_selected][is_observed], regression.targets[is_observed, sensor]
    coefficients = np.zeros(regressor_count)
    if len(targets) < _MIN_SAMPLES_PER_COEFFICIENT * regressors.shape[1]:
        return OwnModel(coefficients, np.inf)

    inverse_gram = np.linalg.inv(regressors.T @ regressors + 1e-7 * len(targets) * np.eye(regressors.shape[1]))
    coefficients[is_selected] = inverse_gram @ (regressors.T @ targets)
    residual_variance = np.mean((targets - regressors @ coefficients[is_selected]) ** 2)
    sum_variance = residual_variance * (is_own[is_selected] @ inverse_gram @ is_own[is_selected])
    return OwnModel(coefficients, float((1 - coefficients[is_own].sum()) / np.sqrt(sum_variance + 1e-24)))
