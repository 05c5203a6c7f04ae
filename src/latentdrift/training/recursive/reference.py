"""Fit the anomaly monitor's reference to normal rows, and score held-out rows with it."""

from typing import NamedTuple

import numpy as np
from scipy.fft import dct
from scipy.signal import lfilter

from latentdrift.data.time_grid import fill_forward
from latentdrift.recursive.calibration import ScoreSample
from latentdrift.recursive.monitors import anomaly
from latentdrift.recursive.monitors.reference import AnomalyState, Reference
from latentdrift.training.recursive.regression import Regression, build_regression, fit_own_model

_FOLD_COUNT = 5
_LAG_COUNTS = (3, 8)
_MAX_REGRESSOR_COUNT = 200  # for more than the fewest lags
_RIDGES = (10, 1, 0.1, 1e-2, 1e-3, 1e-4, 1e-5)  # on the other sensors' coefficients, relative to their variance
_MIN_IMPROVEMENT = 0.05  # in the mean log of the held-out residual variance, for a more complex model to be selected
_MIN_STATIONARITY_STATISTIC = 2.57  # the Dickey–Fuller test's 10% critical value; below it a sensor has a trend
_WINDOWS_PER_SAMPLE = 3  # between two scores that count as independent
_TREND_RATE_ROWS = 20  # over which the rate of a trend is measured
_TREND_RATE_FACTOR = 10.0  # on the root mean square of that rate, which a short log underestimates
_LEVEL_VARIANCE_FACTOR = 2.0  # a log contains few independent levels of a slow sensor
_DRIFT_RATES = np.geomspace(anomaly.MIN_DRIFT_RATE, anomaly.MAX_DRIFT_RATE, 13)  # the prior is uniform on these

type Segments = list[np.ndarray]  # contiguous standardised rows [n, C], outputs first


class _CrossValidation(NamedTuple):
    regression: Regression
    coefficients: np.ndarray  # [folds + 1, M, regressors]: without each fold, and then with all rows
    residuals: np.ndarray  # [n, M], held out
    loss: float


def fit_reference(segments: Segments, min_variance: np.ndarray) -> tuple[Reference, ScoreSample]:
    """Return the reference and the statistics of held-out rows. `min_variance` [M] is each sensor's noise floor."""
    output_count = len(min_variance)
    trend_rate = _estimate_trend_rates(segments, output_count)
    detrended = [_remove_trends(rows, trend_rate) for rows in segments]
    selected = _select_model(detrended, min_variance)
    rows = np.concatenate(detrended)
    folds = _assign_folds(len(rows))
    held_rows = [fill_forward(segment, 0) for segment in detrended]
    changes = np.concatenate([np.diff(held.values, axis=0) for held in held_rows])
    ages = np.concatenate([held.ages for held in held_rows])
    drift_models = [_fit_drift_model(*arguments) for arguments in zip(selected.residuals.T, min_variance, strict=True)]
    residual_variance, drift_rate, shift_variance = np.array(drift_models).T.copy()
    level_variance = _LEVEL_VARIANCE_FACTOR * np.array(
        list(map(_compute_shift_variance, rows.T[:output_count], drift_rate, strict=True))
    )

    def build_reference(fold: int) -> Reference:
        """Leave out the rows of `fold`, or none if it is `_FOLD_COUNT`."""
        return Reference(
            coefficients=selected.coefficients[fold, :, :-1].copy(),
            intercept=selected.coefficients[fold, :, -1].copy(),
            precision=_compute_precision(selected.residuals[folds != fold], min_variance),
            residual_variance=residual_variance,
            shift_variance=shift_variance,
            level_variance=np.where(trend_rate > 0, np.inf, level_variance),
            drift_rate=drift_rate,
            trend_rate=trend_rate,
            usual_age=np.quantile(ages, 0.9, axis=0, method="lower").astype(float),
            mean_squared_change=np.square(changes).mean(0) + 1e-12,
            max_input_energy=max(float(np.nansum(rows[:, output_count:] ** 2, 1).max()), 1.0),
        )

    statistics = np.empty((len(rows), anomaly.STATISTIC_COUNT))
    for fold in range(_FOLD_COUNT):
        statistics[folds == fold] = _score_segments(build_reference(fold), segments)[folds == fold]
    sample = ScoreSample.build_from_scores(statistics, len(rows) / (_WINDOWS_PER_SAMPLE * anomaly.WINDOW_ROWS))
    return build_reference(_FOLD_COUNT), sample


def estimate_drift_rate(residuals: np.ndarray) -> float:
    """Return the posterior mean of the ratio of a random walk's step to the white noise that it underlies.

    The cosine transform diagonalises the covariance of such `residuals` [n], which gives their exact likelihood.
    """
    powers = np.square(dct(residuals, norm="ortho")[1:])
    half_frequencies = np.pi / 2 * np.arange(1, len(residuals)) / len(residuals)
    spectra = 1 + (_DRIFT_RATES[:, None] / (2 * np.sin(half_frequencies))) ** 2
    log_likelihoods = -0.5 * (np.log(spectra).sum(1) + len(powers) * np.log((powers / spectra).sum(1) + 1e-300))
    return np.average(_DRIFT_RATES, weights=np.exp(log_likelihoods - log_likelihoods.max()))


def _fit_drift_model(residuals: np.ndarray, min_variance: float) -> tuple[float, float, float]:
    """Return one sensor's `residual_variance`, `drift_rate` and `shift_variance`, from its held-out `residuals` [n]."""
    residuals = residuals[~np.isnan(residuals)]
    if len(residuals) < 2:
        return 1.0, anomaly.MAX_DRIFT_RATE, 1.0
    variance, drift_rate = max(np.mean(residuals**2), min_variance), estimate_drift_rate(residuals)
    return variance, drift_rate, _compute_shift_variance(residuals / np.sqrt(variance), drift_rate)


def _compute_shift_variance(values: np.ndarray, drift_rate: float) -> float:
    """Return the variance of smoothed standardised `values` [n] about their drifting mean, at least white noise's."""
    values = values[~np.isnan(values)]
    shifts = _smooth_values(values - _smooth_values(values, 1 / drift_rate, 0)[:-1], anomaly.WINDOW_ROWS, 0)
    return max(np.mean(shifts**2), 1 / (2 * anomaly.WINDOW_ROWS))


def _assign_folds(row_count: int) -> np.ndarray:
    return np.arange(row_count) * _FOLD_COUNT // row_count


def _smooth_values(values: np.ndarray, window_rows: float, initial_value: float) -> np.ndarray:
    """Return the exponentially weighted mean [n + 1], before the first of `values` [n] and after each."""
    return initial_value + lfilter([1 / window_rows], [1, 1 / window_rows - 1], np.append(0, values - initial_value))


def _estimate_trend_rates(segments: Segments, output_count: int) -> np.ndarray:
    """Return 0 for a sensor that reverts to its mean, given the inputs, and otherwise its limit of change per row."""
    regression, rates = build_regression(segments, output_count, lag_count=4), np.zeros(output_count)
    for sensor in range(output_count):
        own_model = fit_own_model(regression, sensor)
        if own_model.reversion_statistic < _MIN_STATIONARITY_STATISTIC:
            values = regression.targets[:, sensor]
            values = fill_forward(values[:, None], 0).values[:, 0]
            span = min(_TREND_RATE_ROWS, len(values) - 1)
            rates[sensor] = _TREND_RATE_FACTOR * np.sqrt(np.mean((values[span:] - values[:-span]) ** 2)) / span
    return rates


def _remove_trends(rows: np.ndarray, trend_rate: np.ndarray) -> np.ndarray:
    rows = rows.copy()
    for sensor in np.flatnonzero(trend_rate):
        is_observed = ~np.isnan(rows[:, sensor])
        if len(values := rows[is_observed, sensor]):
            rows[is_observed, sensor] = values - _smooth_values(values, anomaly.TREND_WINDOW_ROWS, values[0])[:-1]
    return rows


def _select_model(segments: Segments, min_variance: np.ndarray) -> _CrossValidation:
    channel_count, longest_length = segments[0].shape[1], max(map(len, segments))
    max_lag_count = max(_LAG_COUNTS[0], min(_MAX_REGRESSOR_COUNT // channel_count, longest_length // 10))
    candidates = [
        _cross_validate(build_regression(segments, len(min_variance), lag_count), min_variance)
        for lag_count in _LAG_COUNTS
        if lag_count <= max_lag_count
    ]
    return candidates[_find_simplest([candidate.loss for candidate in candidates])]


def _find_simplest(losses: list[float]) -> int:
    """Return the index of the first loss within `_MIN_IMPROVEMENT` of the minimum."""
    return next(index for index, loss in enumerate(losses) if loss <= min(losses) + _MIN_IMPROVEMENT)


def _cross_validate(regression: Regression, min_variance: np.ndarray) -> _CrossValidation:
    """Fit each sensor's own model, and shrink a regression on all channels towards it.

    Each principal direction of the residuals gets the best of `_RIDGES`: a controller's law needs almost no
    shrinkage, and a noisy sensor needs much.
    """
    regressors, targets = regression.regressors, regression.targets
    folds, output_count = _assign_folds(len(targets)), targets.shape[1]
    coefficients = np.zeros((len(_RIDGES), _FOLD_COUNT + 1, output_count, regressors.shape[1]))
    residuals = np.empty((len(_RIDGES), *targets.shape))
    for fold in range(_FOLD_COUNT + 1):
        kept = regression._replace(regressors=regressors[folds != fold], targets=targets[folds != fold])
        own_coefficients = np.array([fit_own_model(kept, sensor).coefficients for sensor in range(output_count)])
        own_residuals = kept.targets - kept.regressors @ own_coefficients.T
        observed_counts = np.maximum(np.isfinite(own_residuals).sum(0), 1)
        cross_moment = kept.regressors.T @ np.nan_to_num(own_residuals) / observed_counts
        moment = kept.regressors.T @ kept.regressors / len(kept.regressors)
        for index, ridge in enumerate(_RIDGES):
            correction = np.linalg.solve(moment + np.diag(ridge * moment.diagonal() + 1e-9), cross_moment)
            coefficients[index, fold] = own_coefficients + correction.T
            predicted = regressors[folds == fold] @ coefficients[index, fold].T
            residuals[index, folds == fold] = targets[folds == fold] - predicted
    filled_residuals = np.nan_to_num(residuals)
    scale = np.sqrt(np.square(filled_residuals[-1]).mean(0) + min_variance)
    directions = np.linalg.svd(filled_residuals[-1] / scale, full_matrices=len(targets) < output_count).Vh
    best_indices = np.square(filled_residuals / scale @ directions.T).sum(1).argmin(0)
    projectors = np.array([directions.T * (best_indices == index) @ directions for index in range(len(_RIDGES))])
    selected_coefficients = ((scale[:, None] * projectors / scale)[:, None] @ coefficients).sum(0)
    selected_residuals = targets.copy()
    for fold in range(_FOLD_COUNT):
        selected_residuals[folds == fold] -= regressors[folds == fold] @ selected_coefficients[fold].T
    # Whitening uses every direction, so the loss is the log determinant of the residuals' covariance.
    loss = -np.linalg.slogdet(_compute_precision(selected_residuals, min_variance))[1] / output_count
    return _CrossValidation(regression, selected_coefficients, selected_residuals, loss)


def _compute_precision(residuals: np.ndarray, min_variance: np.ndarray) -> np.ndarray:
    """Invert the covariance of `residuals` [n, M], in which NaN is missing. Few rows shrink it to its diagonal."""
    observed_counts = np.isfinite(residuals).sum(0)
    weighted = np.nan_to_num(residuals) / np.sqrt(np.maximum(observed_counts, 1))
    covariance = weighted.T @ weighted
    shrinkage = 1e-6 + max(residuals.shape[1] / max(observed_counts.max(), 1) - 0.25, 0)
    variances = covariance.diagonal()
    added_variances = np.maximum(shrinkage * variances, min_variance - variances) + (observed_counts < 2)
    return np.ascontiguousarray(np.linalg.inv(covariance + np.diag(added_variances + 1e-12)))


def _score_segments(reference: Reference, segments: Segments) -> np.ndarray:
    """Return the statistics [n, 3], with thresholds that no row exceeds."""
    thresholds = np.full(anomaly.STATISTIC_COUNT, 1e100)
    return thresholds * np.concatenate(
        [
            anomaly.score_rows(reference, AnomalyState.create_initial(reference), rows, thresholds)[0]
            for rows in segments
        ]
    )
