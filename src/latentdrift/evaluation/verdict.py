"""Checks of a model, each of which returns its failures as sentences. docs/reports.md gives the thresholds.

A failure must be both large enough to matter and beyond chance, so that neither a long nor a short log raises one
for a good model.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from latentdrift.evaluation.assessment import FREE_RUN, Assessment
from latentdrift.evaluation.metrics import compute_mean
from latentdrift.filters.forecast import BAND_PROBABILITY, BAND_Z_SCORE
from latentdrift.series import Series

_FALSE_FAILURE_PROBABILITY = 1e-3  # of one check, over all of its outputs, inputs and lags
_MAX_BASELINE_RATIO = 1.1
_MIN_COVERAGE = 0.8
_MAX_CORRELATION = 0.2
_MIN_INDEPENDENT_COUNT = 10  # a constant bias is perfectly autocorrelated, and must still fail
_MIN_PAIR_COUNT = 20
_MAX_SAMPLE_SIZE = 5_000  # of the observations of one output, for a correlation
_MAX_STANDARDISED_RESIDUAL = 5.0  # so that a few large residuals do not decide a correlation
_AUTOCORRELATION_LAGS = np.arange(1, 11)
_INPUT_LAGS = np.array([*range(1, 11), 15, 20, 30, 50])  # not 0: a controller reacts to the row's observation
_RANGE_MARGIN = 0.1  # of a channel's training range
_MAX_OUTSIDE_FRACTION = 0.01
_MAX_NAMED_CHANNEL_COUNT = 3
_MIN_GAP_RATIO = 1.5  # of an interval to the typical one
_MIN_GAP_FRACTION = 0.01


class _Correlation(NamedTuple):
    value: float
    lag: int
    signal_index: int


def check_accuracy(assessment: Assessment) -> list[str]:
    """Compare each output's error with the baseline's, with its own variation, and with the band."""
    baseline_failures, mean_failures, band_failures = [], [], []
    series, baseline = assessment.series, assessment.baseline
    critical_value = _compute_critical_value(len(assessment.rmse))
    for index in assessment.output_order:
        name, rmse, coverage = series.columns.outputs[index], assessment.rmse[index], assessment.coverage[index]
        residuals = assessment.compute_residuals(index)[np.concatenate(series.trajectories)]
        residuals = residuals[~np.isnan(residuals)]
        if not len(residuals):
            continue
        max_ratio = _compute_max_rmse_ratio(len(residuals), len(assessment.rmse))
        if baseline is not None and rmse > max_ratio * baseline.rmse[index]:
            baseline_failures.append(f"{name} ({rmse:.3g} against {baseline.rmse[index]:.3g})")
        if assessment.horizon == FREE_RUN and series.inputs.size and 1 - assessment.fit[index] / 100 > max_ratio:
            mean_failures.append(f"{name} (fit {assessment.fit[index]:.3g}%)")
        coverage_std = np.sqrt(BAND_PROBABILITY * (1 - BAND_PROBABILITY) / _count_independent_values(residuals))
        if coverage < min(_MIN_COVERAGE, BAND_PROBABILITY - critical_value * coverage_std):
            band_failures.append(f"{coverage:.0%} of {name}")

    horizon, rows = assessment.horizon.label, assessment.source.name
    baseline_label = baseline.label if baseline else ""
    return [
        *_describe_failures(
            f"The model lost to {baseline_label} on {rows}, in the {horizon} RMSE of", baseline_failures
        ),
        *_describe_failures(f"The free run on {rows} is worse than a constant for", mean_failures),
        *_describe_failures(f"The {horizon} 90% band is too narrow on {rows}: it holds", band_failures),
    ]


def check_clock(assessment: Assessment) -> list[str]:
    """Suggest ignoring a clock with frequent gaps if the model lost to the baseline, which takes one step a row."""
    series, baseline = assessment.series, assessment.baseline
    if baseline is None or not series.typical_dt:
        return []
    gap_fraction = np.mean(series.dt > _MIN_GAP_RATIO * series.typical_dt)
    observation_counts = np.count_nonzero(~np.isnan(series.outputs[assessment.is_scored]), axis=0)
    max_ratios = [_compute_max_rmse_ratio(max(count, 1), len(assessment.rmse)) for count in observation_counts]
    if gap_fraction < _MIN_GAP_FRACTION or not (assessment.rmse > max_ratios * baseline.rmse).any():
        return []
    return [
        f"{gap_fraction:.0%} of {assessment.source.name} follow a gap in the clock, which the model simulates and the "
        'baseline ignores. If the plant pauses during gaps, such as weekends, train with "data.time=[]".'
    ]


def check_residuals(assessment: Assessment, is_used: np.ndarray) -> list[str]:
    """Test one-step residuals for structure that the model missed. `is_used` [rows, M] is false for an outlier."""
    series, rows_name = assessment.series, assessment.source.name
    output_count = len(series.columns.outputs)
    row_order = np.concatenate(series.trajectories)
    inputs, trajectory = series.inputs[row_order], series.trajectory[row_order]
    inputs = inputs - [compute_mean(column) for column in inputs.T]
    whiteness_failures, input_failures = [], []
    for index in assessment.output_order:
        name = series.columns.outputs[index]
        std = (assessment.high[:, index] - assessment.low[:, index]) / (2 * BAND_Z_SCORE)
        residuals = np.where(is_used[:, index], assessment.compute_residuals(index) / std, np.nan)[row_order]
        observed_rows = np.flatnonzero(~np.isnan(residuals))
        if len(observed_rows) < _MIN_PAIR_COUNT:
            continue
        limit = _MAX_STANDARDISED_RESIDUAL * max(np.median(np.abs(residuals[observed_rows])), 1)
        values = residuals[observed_rows].clip(-limit, limit)

        # An autocorrelation's lags count observations, so that a sparse sensor has pairs. It is taken about zero.
        positions, own_trajectory = np.arange(len(values)), trajectory[observed_rows]
        found = _find_correlation(
            values, positions, values[:, None], own_trajectory, _AUTOCORRELATION_LAGS, output_count
        )
        if found is not None:
            whiteness_failures.append(f"{name} (autocorrelation {found.value:.2f} at lag {found.lag})")
        found = _find_correlation(values - values.mean(), observed_rows, inputs, trajectory, _INPUT_LAGS, output_count)
        if found is not None:
            input_name = series.columns.inputs[found.signal_index]
            input_failures.append(f"{name} with {input_name} (correlation {found.value:.2f} at lag {found.lag})")

    warnings = [
        *_describe_failures(f"The one-step residuals on {rows_name} are not white:", whiteness_failures),
        *_describe_failures(f"The one-step residuals on {rows_name} are correlated with an input:", input_failures),
    ]
    if outlier_count := np.count_nonzero(~is_used & ~np.isnan(series.outputs)):
        warnings.append(f"{outlier_count} outliers in {rows_name} were rejected; filter.gate=null keeps them.")
    return warnings


def check_training_ranges(series: Series, ranges: np.ndarray | None, rows_name: str = "the rows") -> list[str]:
    """Name the channels that are often well outside the training `ranges` [2, M + U]."""
    if ranges is None:
        return []
    failures, is_any_outside = [], np.zeros(len(series), bool)
    names, channels = series.columns.outputs + series.columns.inputs, [*series.outputs.T, *series.inputs.T]
    for name, values, (minimum, maximum) in zip(names, channels, ranges.T, strict=True):
        margin = _RANGE_MARGIN * (maximum - minimum) + 1e-9 * abs(maximum)
        is_outside = (values < minimum - margin) | (values > maximum + margin)
        if is_outside.sum() > _MAX_OUTSIDE_FRACTION * np.count_nonzero(~np.isnan(values)):
            failures.append(name)
            is_any_outside |= is_outside
    return _describe_failures(f"{is_any_outside.mean():.1%} of {rows_name} lie outside the training range of", failures)


def _describe_failures(opening: str, failures: Sequence[str]) -> list[str]:
    if not failures:
        return []
    omitted_count = len(failures) - _MAX_NAMED_CHANNEL_COUNT
    ending = f" and {omitted_count} more." if omitted_count > 0 else "."
    return [f"{opening} {', '.join(failures[:_MAX_NAMED_CHANNEL_COUNT])}{ending}"]


def _compute_critical_value(test_count: int) -> float:
    """Return the two-sided threshold of a standard normal statistic, with Bonferroni's correction."""
    return float(-ndtri(_FALSE_FAILURE_PROBABILITY / 2 / test_count))


def _compute_max_rmse_ratio(observation_count: int, output_count: int) -> float:
    """Return the largest ratio of two RMSEs that is either negligible or within chance."""
    return max(_MAX_BASELINE_RATIO, 1 + _compute_critical_value(output_count) / np.sqrt(2 * observation_count))


def _count_independent_values(residuals: np.ndarray) -> float:
    """Return the effective sample size of the squares of first-order autoregressive `residuals`."""
    values = residuals.clip(-1e100, 1e100)
    squared_correlation = (values[1:] @ values[:-1] / (values @ values or 1)) ** 2
    count = len(values) * (1 - squared_correlation) / (1 + squared_correlation)
    return max(count, min(len(values), _MIN_INDEPENDENT_COUNT))


def _find_correlation(
    values: np.ndarray,
    rows: np.ndarray,
    signals: np.ndarray,
    trajectory: np.ndarray,
    lags: np.ndarray,
    output_count: int,
) -> _Correlation | None:
    """Correlate `values`, which lie at `rows` of `signals` [rows, K], with earlier rows of the same trajectory.

    Return the largest correlation about zero that fails the check, if one does.
    """
    if not signals.size:
        return None
    stride = len(rows) // _MAX_SAMPLE_SIZE + 1
    values, rows = values[::stride], rows[::stride]
    earlier_rows = rows - lags[:, None]
    earlier_values = signals[earlier_rows.clip(0)]  # [lags, samples, K]
    is_same_trajectory = (earlier_rows >= 0) & (trajectory[earlier_rows.clip(0)] == trajectory[rows])
    is_pair = is_same_trajectory[..., None] & ~np.isnan(earlier_values)
    earlier_values = np.where(is_pair, earlier_values, 0)
    norms = np.sqrt((values**2 @ is_pair) * (earlier_values**2).sum(1))
    correlations = values @ earlier_values / np.where(norms > 0, norms, 1)

    chance_levels = _compute_critical_value(correlations.size * output_count) / np.sqrt(is_pair.sum(1).clip(1))
    magnitudes = np.where(np.abs(correlations) > chance_levels.clip(_MAX_CORRELATION), np.abs(correlations), 0)
    if not magnitudes.any():
        return None
    lag_index, signal_index = np.unravel_index(magnitudes.argmax(), magnitudes.shape)
    return _Correlation(correlations[lag_index, signal_index], lags[lag_index], int(signal_index))
