"""Tests of how a log's inputs and outputs depend on each other, by regression on earlier rows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from latentdrift.data.scaling import compute_scaling
from latentdrift.ops.regression import fit_ridge_regression, project_on_principal_components
from latentdrift.series import Series, apply_forward_fill

_MAX_ROW_COUNT = 10_000
_MAX_OUTPUT_COUNT = 8  # more outputs are replaced by their principal components
_MAX_OWN_LAG_COUNT, _MAX_OTHER_LAG_COUNT = 24, 4
_MIN_ROWS_PER_REGRESSOR = 10
_SIGNIFICANCE_LEVEL = 1e-4
_REWEIGHTING_COUNT = 4
_MAX_SPARSITY_RATIO = 0.25  # of the median's reduction to the variance's; it is 1 for Gaussian signals
# Fractions of the variance that earlier inputs leave unexplained in an input.
_MIN_EXPLAINED_FRACTION = 0.01  # explained by earlier outputs, under feedback
_MAX_UNEXCITED_FRACTION = 0.01  # left by a controller that has no other excitation
_MAX_EXACT_FRACTION = 1e-4  # left by rounding, where feedthrough would leave the sensor noise
_MAX_COLLINEAR_FRACTION = 1e-5  # of its whole variance, left by the other inputs
_MAX_NOISE_MOVE = 0.3  # of the input's standard deviation, for a controller's reaction to sensor noise
_SET_POINT_MOVE_RATIO = 6  # to the median move
_MAX_NOISE_PERSISTENCE = 0.6  # the fraction of an innovation that remains in the next row
_MIN_EFFECT_Z_SCORE = 2.0
_MIN_SWITCH_COUNT, _MIN_DWELL_SPREAD = 8, 2  # of an on/off input; the spread is the interquartile range, in rows
_MAX_LATE_FRACTION = 0.2  # of that spread, for the mean time from a threshold's crossing to the switch
_RIDGE = 1e-10
_VARIANCE_FLOOR = 100 * _RIDGE  # a smooth input is predicted exactly, except for the ridge's bias


class Signals(NamedTuple):
    """Standardised channels without missing values, one trajectory after another."""

    outputs: np.ndarray  # [rows, at most _MAX_OUTPUT_COUNT]
    inputs: np.ndarray  # [rows, U]
    position: np.ndarray  # [rows], each row's index within its trajectory
    is_logged: np.ndarray  # [rows], false where a missing value was filled in

    @classmethod
    def build_from_series(cls, series: Series) -> Signals:
        series = series.take_first_rows(_MAX_ROW_COUNT)
        row_order = np.concatenate(series.trajectories)

        def standardise_columns(values: np.ndarray) -> np.ndarray:
            scaling = compute_scaling(values)
            return scaling(apply_forward_fill(values, series, scaling.mean))[row_order]

        outputs = project_on_principal_components(standardise_columns(series.outputs), _MAX_OUTPUT_COUNT)
        is_logged = np.isfinite(np.hstack([series.outputs, series.inputs])).all(1)[row_order]
        return cls(outputs, standardise_columns(series.inputs), series.position[row_order], is_logged)

    @property
    def typical_length(self) -> int:
        return 2 * int(np.median(self.position)) + 1


class Feedback(NamedTuple):
    """Masks [U] over the inputs."""

    is_controlled: np.ndarray  # the input depends on the outputs
    is_unexcited: np.ndarray  # it depends on nothing else, so its effect on them cannot be identified


def stack_lags(values: np.ndarray, rows: np.ndarray, lags: Iterable[int]) -> np.ndarray:
    """Return `values[rows - lag]` for each lag, side by side."""
    return np.hstack([np.empty((len(rows), 0)), *(values[rows - lag] for lag in lags)])


def detect_feedback(signals: Signals) -> Feedback:
    """Regress each input on the earlier inputs, and test whether the outputs improve that regression."""
    outputs, inputs, position, is_logged = signals
    feedback = Feedback(np.zeros(inputs.shape[1], bool), np.zeros(inputs.shape[1], bool))
    max_regressor_count = len(position) // _MIN_ROWS_PER_REGRESSOR
    own_lag_count = max(1, min(_MAX_OWN_LAG_COUNT, max_regressor_count // 2, signals.typical_length // 4))
    channel_count = outputs.shape[1] + inputs.shape[1]
    other_lag_count = min(_MAX_OTHER_LAG_COUNT, own_lag_count, max(1, max_regressor_count // (2 * channel_count)))
    rows = np.flatnonzero(position >= own_lag_count)
    if len(rows) < 2 * (own_lag_count + (other_lag_count + 1) * channel_count):
        return feedback
    earlier_outputs = stack_lags(outputs, rows, range(1, max(other_lag_count, own_lag_count // channel_count) + 1))
    recent_outputs = earlier_outputs[:, : other_lag_count * outputs.shape[1]]
    # The controller read the values that the log lacks, so its law does not hold for the filled ones.
    is_complete = stack_lags(is_logged[:, None], rows, range(other_lag_count + 1)).all(1)
    tested = is_complete if is_complete.mean() > 0.5 else slice(None)
    for index in np.flatnonzero(np.ptp(inputs[rows], axis=0) > 0):
        own_lags = stack_lags(inputs[:, [index]], rows, range(1, own_lag_count + 1))
        other_lags = stack_lags(np.delete(inputs, index, 1), rows, range(1, other_lag_count + 1))
        # With differences in place of the older lags, the first coefficient is the sum over all lags.
        earlier_inputs = np.column_stack([own_lags[:, 0], np.diff(own_lags), other_lags, np.ones(len(rows))])
        earlier_rows, target = np.hstack([earlier_inputs, earlier_outputs]), inputs[rows, index]
        is_predicted, follows_law, is_determined = _test_input(
            *(values[tested] for values in (target, earlier_inputs, recent_outputs, outputs[rows]))
        )
        feedback.is_controlled[index] = (
            follows_law
            or _switches_at_threshold(target, outputs[rows])
            or (is_predicted and _follows_innovations(target, earlier_inputs, earlier_rows, outputs[rows]))
            or _counteracts_noise(target, earlier_rows, outputs[rows])
        )
        feedback.is_unexcited[index] = feedback.is_controlled[index] and is_determined
    return feedback


def _test_input(
    target: np.ndarray, earlier_inputs: np.ndarray, earlier_outputs: np.ndarray, current_outputs: np.ndarray
) -> tuple[bool, bool, bool]:
    """Return whether earlier outputs predict `target`, a law gives it on most rows, and nothing else moves it.

    Feedthrough also correlates an input with the current outputs, so that alone is no evidence. Earlier outputs that
    predict the input are (Granger causality), and so is a control law that is exact except at set-point changes.
    """
    earlier_rows = np.hstack([earlier_inputs, earlier_outputs])
    all_regressors = np.hstack([earlier_rows, current_outputs])
    open_loop_variance, delayed_variance, closed_loop_variance = (
        _compute_variance(target, regressors) for regressors in (earlier_inputs, earlier_rows, all_regressors)
    )
    critical_value = _compute_critical_value(earlier_outputs.shape[1], earlier_rows)
    is_predicted = np.log(open_loop_variance / delayed_variance) > critical_value + _MIN_EXPLAINED_FRACTION
    if np.mean(np.diff(target) == 0) > 0.5:  # the input is held, which a law that reads a noisy output would not do
        return is_predicted, False, False

    open_loop_median, closed_loop_median = (
        _compute_median_squared_residual(target, regressors) for regressors in (earlier_inputs, all_regressors)
    )
    variance_ratio, median_ratio = closed_loop_variance / open_loop_variance, closed_loop_median / open_loop_median
    follows_law = median_ratio < _MAX_SPARSITY_RATIO * variance_ratio or variance_ratio < _MAX_EXACT_FRACTION
    return is_predicted, follows_law, variance_ratio < _MAX_UNEXCITED_FRACTION


def _switches_at_threshold(target: np.ndarray, outputs: np.ndarray) -> bool:
    """Return whether the on/off input `target` switches on as soon as an output crosses a threshold, as a thermostat.

    A periodic input also switches at a constant output, so the times between the switches must vary.
    """
    is_on = target == target.max()
    switch_rows = np.flatnonzero(is_on[1:] & ~is_on[:-1]) + 1
    if len(np.unique(target)) != 2 or len(switch_rows) < _MIN_SWITCH_COUNT:
        return False
    spread = np.ptp(np.quantile(np.diff(np.cumsum(~is_on)[switch_rows]), [0.25, 0.75]))
    signed_outputs = np.hstack([outputs, -outputs])
    thresholds = np.quantile(signed_outputs[switch_rows], 0.2, axis=0)
    late_row_count = (signed_outputs[~is_on] >= thresholds).sum(0).min() / len(switch_rows)
    return bool(spread >= _MIN_DWELL_SPREAD and late_row_count < _MAX_LATE_FRACTION * spread)


def _follows_innovations(
    target: np.ndarray, earlier_inputs: np.ndarray, earlier_rows: np.ndarray, outputs: np.ndarray
) -> bool:
    """Return whether the outputs' earlier innovations predict the input `target`.

    The outputs themselves also predict a periodic input in open loop, as they reveal its phase. Their noise does not.
    """
    lag_count = max(1, min(_MAX_OWN_LAG_COUNT, len(target) // _MIN_ROWS_PER_REGRESSOR) // outputs.shape[1])
    innovations = np.pad(_compute_residuals(outputs, earlier_rows), ((lag_count, 0), (0, 0)))
    earlier_innovations = stack_lags(innovations, np.arange(lag_count, len(innovations)), range(1, lag_count + 1))
    regressors = np.hstack([earlier_inputs, earlier_innovations])
    gain = np.log(_compute_variance(target, earlier_inputs) / _compute_variance(target, regressors))
    return gain > _compute_critical_value(earlier_innovations.shape[1], regressors)


def _counteracts_noise(target: np.ndarray, earlier_rows: np.ndarray, outputs: np.ndarray) -> bool:
    """Return whether the input `target` makes small moves against the sensor noise of its own row.

    Under a smooth set point the earlier inputs reveal the earlier outputs, so this is the only trace of a controller.
    Feedthrough differs in that it lasts beyond the row, or has the sign of the input's lasting effect.
    """
    moves, innovations = _compute_residuals(target, earlier_rows), _compute_residuals(outputs, earlier_rows)
    has_changed = target != earlier_rows[:, 0]
    typical_move = np.median(np.abs(moves[has_changed])) if has_changed.any() else 0.0
    if not _VARIANCE_FLOOR < typical_move**2 < _MAX_NOISE_MOVE**2:
        return False
    is_small = np.abs(moves) < _SET_POINT_MOVE_RATIO * typical_move
    law = fit_ridge_regression(innovations[is_small], moves[is_small], _RIDGE)
    gain = np.log(np.mean(moves[is_small] ** 2) / _compute_variance(moves[is_small], innovations[is_small]))
    if not gain > _compute_critical_value(len(law), earlier_rows[is_small]) + _MIN_EXPLAINED_FRACTION:
        return False
    response = outputs @ law
    persistence = _compute_residuals(response[1:], earlier_rows[:-1]) @ moves[:-1] / (innovations @ law @ moves)
    level_and_response = _compute_residuals(np.column_stack([earlier_rows[:, 0], response]), earlier_rows[:, 1:])
    effect_z_score = np.corrcoef(level_and_response.T)[0, 1] * np.sqrt(len(target))
    return persistence < _MAX_NOISE_PERSISTENCE and effect_z_score < -_MIN_EFFECT_Z_SCORE


def find_collinear_inputs(inputs: np.ndarray) -> np.ndarray:
    """Return a mask of the varying columns of standardised `inputs` that are linear functions of the others."""
    covariance = inputs.T @ inputs / len(inputs)
    unexplained_variance = 1 / np.linalg.inv(covariance + _RIDGE * np.eye(len(covariance))).diagonal()
    return (inputs.std(0) > 0) & (unexplained_variance < _MAX_COLLINEAR_FRACTION)


def _compute_residuals(target: np.ndarray, regressors: np.ndarray, weights: np.ndarray | float = 1.0) -> np.ndarray:
    weighted_regressors = regressors * np.reshape(weights, (-1, 1))
    return target - regressors @ fit_ridge_regression(weighted_regressors, target * weights, _RIDGE).T


def _compute_variance(target: np.ndarray, regressors: np.ndarray) -> float:
    return float(_compute_residuals(target, regressors).var()) + _VARIANCE_FLOOR


def _compute_critical_value(tested_count: int, regressors: np.ndarray) -> float:
    """Return the decrease of the log residual variance that `tested_count` of `regressors` rarely reach by chance."""
    return chdtri(tested_count, _SIGNIFICANCE_LEVEL) / max(len(regressors) - regressors.shape[1], 1)


def _compute_median_squared_residual(target: np.ndarray, regressors: np.ndarray) -> float:
    """The regression is iteratively reweighted for Cauchy errors, so that it ignores a minority of the rows."""
    weights, median = np.ones(len(target)), 0.0
    for _ in range(_REWEIGHTING_COUNT):
        squared_residuals = _compute_residuals(target, regressors, weights) ** 2
        median = float(np.median(squared_residuals)) + _VARIANCE_FLOOR
        weights = (1 + squared_residuals / (10 * median)) ** -0.5
    return median
