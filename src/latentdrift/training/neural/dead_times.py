"""Find the lag at which each input first acts on each output."""

from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from latentdrift.ops.causality import Signals, stack_lags

_MAX_LAG_COUNT = 8  # of each channel in the ARX models
_MAX_SWEEP_COUNT = 4
_MAX_PAIR_COUNT = 30  # of the most correlated inputs; up to six inputs, that is all ordered pairs
_DELAY_PENALTY = 7.0  # on the BIC, times the logarithm of the lag, since a dead time is the best of many candidates
_FEEDTHROUGH_THRESHOLD = 15.0  # of a χ² statistic with one degree of freedom, which exceeds it once in 10,000
_RIDGE = 1e-10


def find_first_lags(signals: Signals, min_lags: np.ndarray, max_delay: int) -> list[set[int]]:
    """Return, for each input, the lags at which it first acts on each output that it affects.

    Each output has an ARX model with one range of lags for each input. The ranges minimise the Bayesian information
    criterion (BIC), one input at a time. An ARX model is a one-step predictor, so this holds under feedback.
    """
    outputs, inputs, position, _ = signals
    output_count, input_count = outputs.shape[1], inputs.shape[1]
    lag_count = max(1, min(_MAX_LAG_COUNT, len(position) // (20 * (output_count + input_count))))
    lag_count = min(lag_count, max(1, signals.typical_length // 4))
    column_count = max_delay + 1 + lag_count  # of each input
    rows = np.flatnonzero(position >= column_count - 1)
    first_lags: list[set[int]] = [set() for _ in range(input_count)]
    if len(rows) < 3 * lag_count * (output_count + input_count):
        return first_lags
    lagged_inputs = [stack_lags(inputs[:, [index]], rows, range(column_count)) for index in range(input_count)]
    columns = np.hstack([*lagged_inputs, outputs[rows], stack_lags(outputs, rows, range(1, lag_count + 1))])
    gram = np.cov(columns.T) + _RIDGE * np.eye(columns.shape[1])
    input_columns = np.arange(input_count * column_count).reshape(input_count, -1)
    target_columns, output_lag_columns = np.split(np.arange(input_columns.size, len(gram)), [output_count])

    for target_column in target_columns.tolist():
        search = _RangeSearch(gram, input_columns, output_lag_columns, target_column, min_lags, lag_count, len(rows))
        for lag_set, lags in zip(first_lags, search.find_ranges(), strict=True):
            lag_set.update(map(int, lags[:1]))
    return first_lags


class _RangeSearch(NamedTuple):
    """For one output. The columns are those of `gram`."""

    gram: np.ndarray
    input_columns: np.ndarray  # [U, lags]
    output_lag_columns: np.ndarray
    target_column: int
    min_lags: np.ndarray  # [U]
    lag_count: int  # at most, in a range
    row_count: int

    def find_ranges(self) -> list[range]:
        """Correlated inputs, as under feedforward, can take each other's dead times, which no single change corrects.

        So each input also tries the range of each other one, which then selects its own again.
        """
        indices, columns = range(len(self.min_lags)), self.input_columns[:, 0]
        ranges = self._descend([range(min_lag, min_lag + self.lag_count) for min_lag in self.min_lags], indices)
        covariances = np.abs(self.gram[np.ix_(columns, columns)])
        pairs = sorted(permutations(indices, 2), key=covariances.__getitem__)[-_MAX_PAIR_COUNT:]
        for _ in range(_MAX_SWEEP_COUNT):
            previous_ranges = ranges
            for target, source in pairs:
                if ranges[source].start > 1 and ranges[source] != ranges[target]:
                    start = [*ranges[:target], ranges[source], *ranges[target + 1 :]]
                    ranges = min(ranges, self._descend(start, [source, target]), key=self._compute_criterion)
            if ranges == previous_ranges:
                break
            ranges = self._descend(ranges, indices)
        return ranges

    def _descend(self, ranges: list[range], indices: Sequence[int]) -> list[range]:
        """Optimise the ranges of the inputs at `indices` in turn."""
        for _ in range(_MAX_SWEEP_COUNT):
            previous_ranges = ranges.copy()
            for index in indices:
                ranges[index] = self._select_range(index, ranges)
            if ranges == previous_ranges:
                break
        return ranges

    def _select_range(self, index: int, ranges: list[range]) -> range:
        """Return the best range of input `index`, given the others' `ranges`."""
        given_columns = self._get_regressor_columns([*ranges[:index], range(0), *ranges[index + 1 :]])
        covariance = _condition_gram(self.gram, np.append(self.input_columns[index], self.target_column), given_columns)
        may_feed_through = self.min_lags[index] == 0 and _has_feedthrough(covariance, self.lag_count, self.row_count)
        return _select_lag_range(covariance, 0 if may_feed_through else 1, self.lag_count, self.row_count)

    def _compute_criterion(self, ranges: list[range]) -> float:
        variance = _condition_gram(self.gram, np.array([self.target_column]), self._get_regressor_columns(ranges))
        penalty = sum(_compute_penalty(lags.start, len(lags), self.row_count) for lags in ranges)
        return float(self.row_count * np.log(max(variance.item(), _RIDGE)) + penalty)

    def _get_regressor_columns(self, ranges: list[range]) -> np.ndarray:
        input_columns = [columns[lags] for columns, lags in zip(self.input_columns, ranges, strict=True)]
        return np.concatenate([self.output_lag_columns, *input_columns])


def _compute_penalty(first_lag: ArrayLike, length: ArrayLike, row_count: int) -> np.ndarray:
    return np.log(row_count) * np.asarray(length) + _DELAY_PENALTY * np.log(np.maximum(first_lag, 1))


def _condition_gram(gram: np.ndarray, columns: np.ndarray, given_columns: np.ndarray) -> np.ndarray:
    """Return the covariance of the residuals of `columns` after their regression on `given_columns`."""
    cross_covariance = gram[np.ix_(given_columns, columns)]
    explained = cross_covariance.T @ np.linalg.solve(gram[np.ix_(given_columns, given_columns)], cross_covariance)
    return gram[np.ix_(columns, columns)] - explained + _RIDGE * np.eye(len(columns))


def _has_feedthrough(covariance: np.ndarray, lag_count: int, row_count: int) -> bool:
    """Return whether lag 0 explains the target beyond the next `lag_count` lags. The target is last in `covariance`."""
    residual_covariance = _condition_gram(covariance, np.array([0, -1]), np.arange(1, lag_count + 1))
    squared_correlation = residual_covariance[0, 1] ** 2 / residual_covariance.diagonal().prod()
    return bool(row_count * squared_correlation > _FEEDTHROUGH_THRESHOLD)


def _select_lag_range(covariance: np.ndarray, min_lag: int, max_length: int, row_count: int) -> range:
    """Return the consecutive lags of lowest BIC, which may be none. The target is the last in `covariance`."""
    windows = sliding_window_view(np.arange(len(covariance) - 1), max_length)
    factors = np.linalg.cholesky(covariance[windows[:, :, None], windows[:, None, :]])
    explained = np.linalg.solve(factors, covariance[windows, -1][..., None])[..., 0] ** 2
    residual_fractions = np.maximum(1 - explained.cumsum(1) / covariance[-1, -1], _RIDGE)
    penalties = _compute_penalty(windows[:, :1], np.arange(1, max_length + 1), row_count)
    criteria = row_count * np.log(residual_fractions) + penalties
    criteria[:min_lag] = np.inf
    start, last_offset = np.unravel_index(criteria.argmin(), criteria.shape)
    return range(start, start + last_offset + 1) if criteria.min() < 0 else range(0)
