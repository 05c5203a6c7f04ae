"""Error measures of predictions, and diagnostics of a filter that need no true state."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, ndtr

from latentdrift.filters.estimate import Estimate
from latentdrift.filters.forecast import BAND_Z_SCORE
from latentdrift.series import Series

type Metrics = dict[str, float]
type RowSelection = np.ndarray | slice
ALL_ROWS = slice(None)

_WHITENESS_LAG_COUNT = 10
_COLLAPSED_ESS_FRACTION = 0.02
_DIVERGENCE_WINDOW_LENGTH = 20  # observations of one sensor
_DIVERGENCE_THRESHOLD = 6.0  # on the mean squared standardised innovation in the window
_MAX_STANDARDISED_INNOVATION = 5.0  # clipping at this value keeps a single outlier below the threshold


class PooledStatistic(NamedTuple):
    overall: float
    by_column: np.ndarray


class Autocorrelation(NamedTuple):
    coefficients: np.ndarray  # [lags, M]
    pair_counts: np.ndarray  # [lags, M]


class FilterDiagnostics(NamedTuple):
    metrics: Metrics
    is_lost: np.ndarray  # [rows]: the filter has probably diverged


def compute_mean(values: np.ndarray) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    values = values[~np.isnan(values)]
    return float(values.mean()) if values.size else np.nan


def compute_rmse(errors: np.ndarray) -> float:
    """Return the root mean square of the errors that are not NaN."""
    with np.errstate(over="ignore"):
        return compute_mean(errors**2) ** 0.5


def _compute_pooled_mean(
    function: Callable[..., np.ndarray], *arrays: np.ndarray, rows: RowSelection = ALL_ROWS
) -> PooledStatistic:
    """Average the elementwise `function` of `arrays`, ignoring NaN. One column at a time bounds the memory use."""
    column_sums, column_counts = [], []
    for columns in zip(*(array.reshape(len(array), -1).T for array in arrays), strict=True):
        with np.errstate(over="ignore"):
            values = function(*(column[rows] for column in columns))
        column_sums.append(np.nansum(values))
        column_counts.append(np.count_nonzero(~np.isnan(values)))
    sums, counts = np.array(column_sums, float), np.array(column_counts)
    with np.errstate(invalid="ignore"):
        return PooledStatistic(float(sums.sum() / counts.sum()), sums / counts)


def compute_interval_coverage(
    values: np.ndarray, low: np.ndarray, high: np.ndarray, rows: RowSelection = ALL_ROWS
) -> PooledStatistic:
    """Return the fraction of the observed `values` between `low` and `high`."""

    def is_covered(value: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(value), np.nan, (low <= value) & (value <= high))

    return _compute_pooled_mean(is_covered, values, low, high, rows=rows)


def compute_band_coverage(
    values: np.ndarray, centre: np.ndarray, std: np.ndarray, rows: RowSelection = ALL_ROWS
) -> float:
    """Return the fraction of the observed `values` inside the Gaussian 90% band."""

    def is_covered(value: np.ndarray, centre: np.ndarray, std: np.ndarray) -> np.ndarray:
        return np.heaviside(BAND_Z_SCORE * std - abs(value - centre), 1)  # propagates NaN

    return _compute_pooled_mean(is_covered, values, centre, std, rows=rows).overall


def compute_prediction_rmse(
    predicted: np.ndarray, observations: np.ndarray, rows: RowSelection = ALL_ROWS
) -> PooledStatistic:
    mse = _compute_pooled_mean(
        lambda prediction, observation: (prediction - observation) ** 2, predicted, observations, rows=rows
    )
    return PooledStatistic(mse.overall**0.5, mse.by_column**0.5)


def compute_column_std(values: np.ndarray, rows: RowSelection = ALL_ROWS) -> np.ndarray:
    """Return the standard deviation of each column's observed values."""
    means = _compute_pooled_mean(np.positive, values, rows=rows).by_column
    return compute_prediction_rmse(np.broadcast_to(means, values.shape), values, rows).by_column


def compute_gaussian_crps(errors: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Return the continuous ranked probability score of each Gaussian prediction."""
    z_scores = errors / np.maximum(std, 1e-300).clip(np.abs(errors) / 40)  # finite for std = 0
    twice_density = np.sqrt(2 / np.pi) * np.exp(-(z_scores**2) / 2)
    return errors * (2 * ndtr(z_scores) - 1) + std * (twice_density - 1 / np.sqrt(np.pi))


def standardise_innovations(estimate: Estimate, series: Series) -> np.ndarray:
    """Return the innovations in predicted standard deviations, which are white N(0, 1) for a correct model."""
    innovations = series.outputs - estimate.predicted
    innovations /= estimate.predicted_std
    return innovations


def count_skipped_observations(estimate: Estimate, series: Series) -> np.ndarray:
    """Return the number of observations in each row that the filter rejected as outliers."""
    return (~estimate.used & ~np.isnan(series.outputs)).sum(1)


def compute_autocorrelation(innovations: np.ndarray, series: Series, lag_count: int) -> Autocorrelation:
    """Return each column's autocorrelation about zero, within trajectories, at lags 1 to `lag_count`."""
    ordered_rows = np.concatenate(series.trajectories)
    position = series.position[ordered_rows]
    coefficients, pair_counts = np.zeros((2, lag_count, innovations.shape[1]))
    for column_index, column in enumerate(innovations.T):
        values = column[ordered_rows]
        for lag in range(1, lag_count + 1):
            products = (values[lag:] * values[:-lag])[position[lag:] >= lag]
            coefficients[lag - 1, column_index] = compute_mean(products)
            pair_counts[lag - 1, column_index] = np.count_nonzero(~np.isnan(products))
        coefficients[:, column_index] /= compute_mean(values**2) or 1
    return Autocorrelation(np.nan_to_num(coefficients), pair_counts)


def _compute_box_pierce_p_value(autocorrelation: Autocorrelation) -> float:
    degrees_of_freedom = np.count_nonzero(autocorrelation.pair_counts)
    statistic = (autocorrelation.pair_counts * autocorrelation.coefficients**2).sum()
    return float(chdtrc(degrees_of_freedom, statistic)) if degrees_of_freedom else np.nan


def detect_divergence(innovations: np.ndarray, series: Series) -> np.ndarray:
    """Flag the rows at which some sensor's latest standardised `innovations` are persistently large."""
    is_lost = np.zeros(len(series), bool)
    for rows in series.trajectories:
        for column in innovations[rows].T:
            is_observed = ~np.isnan(column)
            clipped = np.clip(column[is_observed], -_MAX_STANDARDISED_INNOVATION, _MAX_STANDARDISED_INNOVATION)
            cumulative_squares = np.append(0, np.cumsum(clipped**2))
            window_ends = np.cumsum(is_observed)  # windows count observations, so a sparse sensor's are longer
            window_starts = np.maximum(window_ends - _DIVERGENCE_WINDOW_LENGTH, 0)
            window_sums = cumulative_squares[window_ends] - cumulative_squares[window_starts]
            is_lost[rows] |= window_sums > _DIVERGENCE_THRESHOLD * _DIVERGENCE_WINDOW_LENGTH
    return is_lost


def compute_diagnostics(estimate: Estimate, series: Series, particle_count: int) -> FilterDiagnostics:
    """Return the innovation and ESS statistics of a filter's run, and the rows at which it probably diverged."""
    innovations = standardise_innovations(estimate, series)
    is_lost = detect_divergence(innovations, series)
    innovations[~estimate.used] = np.nan
    autocorrelation = compute_autocorrelation(innovations, series, _WHITENESS_LAG_COUNT)
    lag_one_coefficients = autocorrelation.coefficients[0]
    metrics = {
        "innovation_variance": _compute_pooled_mean(np.square, innovations).overall,
        "innovation_autocorrelation": float(lag_one_coefficients[np.abs(lag_one_coefficients).argmax()]),
        "whiteness_p": _compute_box_pierce_p_value(autocorrelation),
        "lost_fraction": float(is_lost.mean()),
        "skipped_readings": int(count_skipped_observations(estimate, series).sum()),
    }
    if estimate.ess is not None:
        is_collapsed = estimate.ess < max(_COLLAPSED_ESS_FRACTION * particle_count, 1.5)
        metrics |= {
            "ess_fraction": compute_mean(estimate.ess / particle_count),
            "ess_min": float(estimate.ess.min()),
            "ess_collapsed_fraction": float(is_collapsed.mean()),
        }
    return FilterDiagnostics(metrics, is_lost)


def find_flagged_intervals(flags: np.ndarray, series: Series) -> list[np.ndarray]:
    """Return the row indices of each run of consecutive flagged rows within a trajectory."""
    intervals = []
    for rows in series.trajectories:
        edges = np.flatnonzero(np.diff(flags[rows], prepend=False, append=False)).reshape(-1, 2)
        intervals += [rows[start:stop] for start, stop in edges]
    return intervals
