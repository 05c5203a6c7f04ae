"""Score each row's distance from normal behaviour, against a reference that learns only from unflagged rows.

The reference is a vector autoregression with inputs. Its coefficients stay as trained, and each sensor's intercept is
a random walk. Three statistics of its residuals are scored: their whitened energy about their recent mean, the largest
such energy of one sensor, and the largest shift of one sensor's mean residual or level.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from latentdrift.jit import compile_kernel, inner_in_place
from latentdrift.recursive.calibration import ScoreSample
from latentdrift.recursive.monitors.isolation import compute_offset_signatures, name_offset_sensor
from latentdrift.recursive.monitors.reference import AnomalyState, Reference

STATISTIC_COUNT = 3
# These constants were selected on scripts/monitored_plants.py.
WINDOW_ROWS = 30
_DRIVEN_WINDOW_ROWS = 75  # of the total energy with inputs, since changed dynamics show only after an input moves
MIN_DRIFT_RATE, MAX_DRIFT_RATE = 1e-3, 1e-2  # of an intercept's step to the residual's standard deviation
TREND_WINDOW_ROWS = 4
_FROZEN_DRIFT_FACTOR = 2.0  # on the drift rate during a flag, since real drift is more persistent than a random walk
_RECOVERY_ERROR = 0.02  # the standard deviation of the offset that a fault leaves behind, over the fault's size
_MAX_RETAINED_EXCESS = 1.5  # a statistic is limited to this multiple of its threshold's excess, so that a flag ends
_MAX_SHIFT_SAMPLE = 4.0  # of a normalised squared shift, in the update of its variance

_MAX_RESIDUAL_SAMPLE = 9.0  # likewise, of a residual
_MAX_FAULT_SIZE = 300.0  # standard deviations; a corrupt value must not mask later faults
_EXTRAPOLATION_DECAY = 0.99  # per row, since the outputs respond to an input for some time
_HYSTERESIS = 0.85  # the factor on a threshold's excess during a flag, so that one fault is one episode
_LARGE_SAMPLE_COUNT = 20  # independent scores, from which Student's limit is close to the normal one
_MIN_THRESHOLD = 1.05  # each statistic has a mean of about 1, even if it never varied in training
_NAMED_SCORE_FRACTION = 0.5  # of the highest sensor score, from which a sensor is named


def compute_thresholds(sample: ScoreSample, output_count: int, false_alarm_rate: float) -> np.ndarray:
    """Return the threshold at which each statistic starts a flag, from a `sample` of their held-out values."""
    limits = _compute_limits(sample, output_count, false_alarm_rate)
    # A flag ends at a lower threshold. Unless a short log has widened the limits, that one must bound the rate, with
    # a margin for the sample's own error.
    large_sample = sample._replace(independent_count=max(sample.independent_count, _LARGE_SAMPLE_COUNT))
    release_limits = _compute_limits(large_sample, output_count, false_alarm_rate / 2)
    return np.maximum(limits, 1 + (release_limits - 1) / _HYSTERESIS)


def _compute_limits(sample: ScoreSample, output_count: int, false_alarm_rate: float) -> np.ndarray:
    """Each shift is normalised by its estimated variance, so Student's limit with Bonferroni's correction applies.

    For few sensors, it is tighter than the limit from a short sample.
    """
    limits = sample.compute_thresholds(false_alarm_rate)
    tail_probability = false_alarm_rate / (2 * STATISTIC_COUNT * output_count)
    limits[2] = min(limits[2], stdtrit(2 * sample.independent_count, tail_probability) ** 2)
    return np.maximum(limits, _MIN_THRESHOLD)


class _Workspace(NamedTuple):
    """Work arrays that describe the current row."""

    precision: np.ndarray  # [M, M]
    is_modified: np.ndarray  # [1], whether `precision` may differ from the reference's
    held_variance: np.ndarray  # [M], that held regressors add to each residual, times the rows that it persists
    residuals: np.ndarray  # [M], over their standard deviation
    scaled_residuals: np.ndarray  # [M], less their recent mean, and scaled to the variance of training
    squares: np.ndarray  # [M], of each residual given the others, over its variance
    direction: np.ndarray  # [M]
    product: np.ndarray  # [M], of a matrix and a vector


@inner_in_place
def _push_row(reference: Reference, state: AnomalyState, row: np.ndarray) -> None:
    """Shift `row` [C] into the window."""
    output_count, input_energy = len(state.trend), 0.0
    for lag in range(len(state.window) - 1, 0, -1):
        for channel in range(len(row)):
            state.window[lag, channel] = state.window[lag - 1, channel]
            state.hold_variance[lag, channel] = state.hold_variance[lag - 1, channel]
    for channel in range(len(row)):
        if np.isnan(row[channel]):
            state.ages[channel] += 1
        elif channel >= output_count:
            state.window[0, channel], state.ages[channel] = row[channel], 0
            input_energy += row[channel] ** 2
        else:
            if np.isnan(state.trend[channel]):
                state.trend[channel] = row[channel]
            max_change = reference.trend_rate[channel] * max(state.ages[channel] - reference.usual_age[channel], 0)
            state.trend[channel] += min(max(row[channel] - state.trend[channel], -max_change), max_change)
            state.window[0, channel], state.ages[channel] = row[channel] - state.trend[channel], 0
        excess_age = max(state.ages[channel] - reference.usual_age[channel], 0)
        state.hold_variance[0, channel] = min(excess_age * reference.mean_squared_change[channel], 2)
    decayed_factor = _EXTRAPOLATION_DECAY * min(state.extrapolation_factor[0], 1e3)
    state.extrapolation_factor[0] = max(decayed_factor, input_energy / reference.max_input_energy, 1)
    state.row_count[0] += 1


@inner_in_place
def _add_variance(work: _Workspace, inverse_variance: float) -> None:
    """Update `work.precision` for an additional error along `work.direction`, by the Sherman–Morrison formula."""
    precision, direction, weighted = work.precision, work.direction, work.product
    denominator = inverse_variance
    for i in range(len(direction)):
        total = 0.0
        for j in range(len(direction)):
            total += precision[i, j] * direction[j]
        weighted[i] = total
        denominator += total * direction[i]
    if denominator > 0:
        for i in range(len(direction)):
            factor = weighted[i] / denominator
            for j in range(len(direction)):
                precision[i, j] -= factor * weighted[j]


@inner_in_place
def _compute_precision(reference: Reference, state: AnomalyState, work: _Workspace) -> None:
    """Write the precision of the current residuals, with the errors of held values and without missing sensors."""
    output_count, channel_count, uncertainty = len(state.trend), len(state.ages), 0.0
    for lag in range(len(state.window)):
        for channel in range(channel_count):
            uncertainty += state.hold_variance[lag, channel] + state.ages[channel]
    was_modified, work.is_modified[0] = work.is_modified[0], uncertainty > 0
    if not was_modified and not uncertainty:
        return
    for i in range(output_count):
        work.held_variance[i] = 0
        for j in range(output_count):
            work.precision[i, j] = reference.precision[i, j]
    for lag in range(len(state.window)):
        for channel in range(channel_count):
            if state.hold_variance[lag, channel] > 0:
                for sensor in range(output_count):
                    work.direction[sensor] = reference.coefficients[sensor, lag * channel_count + channel]
                    work.held_variance[sensor] += work.direction[sensor] ** 2 * state.hold_variance[lag, channel]
                _add_variance(work, 1 / state.hold_variance[lag, channel])
    for channel in range(channel_count):
        # A value that is held for long has the same error at every lag, which a window does not average out.
        persistent_rows = min(state.ages[channel] - reference.usual_age[channel] - 1, 2 * WINDOW_ROWS)
        variance = persistent_rows * state.hold_variance[0, channel]
        if variance > 0:
            for sensor in range(output_count):
                work.direction[sensor] = 0
                for lag in range(len(state.window)):
                    work.direction[sensor] += reference.coefficients[sensor, lag * channel_count + channel]
                work.held_variance[sensor] += work.direction[sensor] ** 2 * variance
            _add_variance(work, 1 / variance)
    for missing_sensor in range(output_count):
        if state.ages[missing_sensor]:
            for sensor in range(output_count):
                work.direction[sensor] = sensor == missing_sensor
            _add_variance(work, 0.0)


@inner_in_place
def _compute_residuals(reference: Reference, state: AnomalyState, work: _Workspace) -> None:
    """`work.product` is the regression's prediction, without its intercept."""
    output_count, extrapolation_factor = len(state.trend), state.extrapolation_factor[0]
    for sensor in range(output_count):
        predicted = work.product[sensor] + reference.intercept[sensor] + state.intercept_drift[sensor]
        residual = 0.0 if state.ages[sensor] else state.window[0, sensor] - predicted
        variance = reference.residual_variance[sensor] * extrapolation_factor + work.held_variance[sensor]
        variance_factor = state.variance_factor[sensor] * extrapolation_factor * (1 + state.drift_variance[sensor])
        work.residuals[sensor] = residual / np.sqrt(variance)
        recent_mean = 0.0 if state.ages[sensor] else state.shift[sensor] * np.sqrt(reference.residual_variance[sensor])
        work.scaled_residuals[sensor] = (residual - recent_mean) / np.sqrt(variance_factor)


@inner_in_place
def _update_statistics(reference: Reference, state: AnomalyState, work: _Workspace) -> None:
    """Smooth the current row into the statistics. `work.product` is the precision times the scaled residuals."""
    output_count, observed_count = len(state.trend), 0
    for sensor in range(output_count):
        observed_count += state.ages[sensor] == 0
    if not observed_count:
        return
    energy, level_factor = 0.0, 1 / np.sqrt(state.extrapolation_factor[0])
    for sensor in range(output_count):
        if not state.ages[sensor]:
            gradient = work.product[sensor]
            energy += gradient * work.scaled_residuals[sensor]
            work.squares[sensor] = gradient**2 / max(work.precision[sensor, sensor], 1e-12)
            state.sensor_energy[sensor] += (work.squares[sensor] - state.sensor_energy[sensor]) * (1 / WINDOW_ROWS)
            state.shift[sensor] += (work.residuals[sensor] - state.shift[sensor]) * (1 / WINDOW_ROWS)
            deviation = (state.window[0, sensor] - state.level[sensor]) * level_factor
            state.level_shift[sensor] += (deviation - state.level_shift[sensor]) * (1 / WINDOW_ROWS)
        elif state.ages[sensor] > reference.usual_age[sensor]:  # a blank sensor must not hold a flag indefinitely
            state.sensor_energy[sensor] += (1 - state.sensor_energy[sensor]) / WINDOW_ROWS
            state.shift[sensor] *= 1 - 1 / WINDOW_ROWS
            state.level_shift[sensor] *= 1 - 1 / WINDOW_ROWS
    window_rows = _DRIVEN_WINDOW_ROWS if len(state.ages) > output_count else WINDOW_ROWS
    state.total_energy[0] += (max(energy / observed_count, 0) - state.total_energy[0]) / window_rows


@inner_in_place
def _update_factor(factor: float, normalised_square: float) -> float:
    """Return the next factor on a variance from training. It changes as slowly as the slowest intercept."""
    return max(factor * (1 + MIN_DRIFT_RATE * (normalised_square - 1)), 1)


@inner_in_place
def _update_reference(
    reference: Reference, state: AnomalyState, work: _Workspace, is_named: np.ndarray, is_flagged: bool
) -> None:
    """Follow the drift. During a flag it is not observed, so its uncertainty grows, and widens the thresholds."""
    for sensor in range(len(state.trend)):
        if state.ages[sensor]:
            continue
        if reference.trend_rate[sensor]:
            max_change = reference.trend_rate[sensor] if is_named[sensor] else np.inf
            state.trend[sensor] += min(max(state.window[0, sensor] / TREND_WINDOW_ROWS, -max_change), max_change)
        drift_rate = reference.drift_rate[sensor] * np.sqrt(state.drift_factor[sensor])
        residual = min(max(work.residuals[sensor], -_MAX_FAULT_SIZE), _MAX_FAULT_SIZE)
        state.fault_size[sensor] += (residual - state.fault_size[sensor]) * (1 / WINDOW_ROWS)
        if is_flagged:
            grown_variance = state.drift_variance[sensor] + (_FROZEN_DRIFT_FACTOR * drift_rate) ** 2
            state.drift_variance[sensor] = max(grown_variance, (_RECOVERY_ERROR * state.fault_size[sensor]) ** 2)
            continue
        prior_variance = drift_rate + state.drift_variance[sensor]
        gain = prior_variance / (1 + prior_variance)
        state.intercept_drift[sensor] += gain * residual * np.sqrt(reference.residual_variance[sensor])
        state.level[sensor] += gain * (state.window[0, sensor] - state.level[sensor])
        state.drift_variance[sensor] *= (1 - gain) * (1 - min(drift_rate, 1))
        squared_shift = state.shift[sensor] ** 2 / (reference.shift_variance[sensor] * state.drift_factor[sensor])
        state.drift_factor[sensor] = _update_factor(state.drift_factor[sensor], min(squared_shift, _MAX_SHIFT_SAMPLE))
        square = min(work.squares[sensor], _MAX_RESIDUAL_SAMPLE)
        state.variance_factor[sensor] = _update_factor(state.variance_factor[sensor], square)


@compile_kernel
def score_rows(
    reference: Reference, state: AnomalyState, rows: np.ndarray, thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each statistic over its threshold [n, 3] after each of `rows` [n, C], and the named sensors [n, M]."""
    output_count, regressors = len(state.trend), state.window.reshape(-1)
    scores, is_named = np.zeros((len(rows), STATISTIC_COUNT)), np.zeros((len(rows), output_count), np.bool_)
    vectors, sensor_scores = np.zeros((6, output_count)), np.zeros(output_count)
    precision, is_modified = np.empty((output_count, output_count)), np.ones(1, np.bool_)
    work = _Workspace(precision, is_modified, vectors[0], vectors[1], vectors[2], vectors[3], vectors[4], vectors[5])
    signatures = np.empty((0, output_count))  # computed at the first flag
    for row in range(len(rows)):
        _push_row(reference, state, rows[row])
        if state.row_count[0] >= len(state.window):
            _compute_precision(reference, state, work)
            np.dot(reference.coefficients, regressors, work.product)
            _compute_residuals(reference, state, work)
            np.dot(precision, work.scaled_residuals, work.product)
            _update_statistics(reference, state, work)

        factor = _HYSTERESIS if state.is_flagged[0] else 1.0
        total_threshold, energy_threshold = 1 + factor * (thresholds[0] - 1), 1 + factor * (thresholds[1] - 1)
        shift_threshold = factor * thresholds[2]
        max_energy, shift_score, max_sensor_score = 0.0, 0.0, 0.0
        for sensor in range(output_count):
            inflation = state.drift_factor[sensor] + state.drift_variance[sensor] / reference.shift_variance[sensor]
            sensor_shift_score = max(
                state.shift[sensor] ** 2 / reference.shift_variance[sensor],
                state.level_shift[sensor] ** 2 / reference.level_variance[sensor],
            ) / (inflation * shift_threshold)
            sensor_scores[sensor] = max((state.sensor_energy[sensor] - 1) / (energy_threshold - 1), sensor_shift_score)
            max_energy, shift_score = max(max_energy, state.sensor_energy[sensor]), max(shift_score, sensor_shift_score)
            max_sensor_score = max(max_sensor_score, sensor_scores[sensor])
        total_score, energy_score = state.total_energy[0] / total_threshold, max_energy / energy_threshold
        scores[row, 0], scores[row, 1], scores[row, 2] = total_score, energy_score, shift_score
        state.is_flagged[0] = is_flagged = max(total_score, energy_score, shift_score) > 1

        if shift_score > 1 and output_count > 1:
            if not len(signatures):
                signatures = compute_offset_signatures(reference, len(state.ages))
            name_offset_sensor(reference, state, signatures, is_named[row])
        if is_flagged:  # one factor limits all sensors, which keeps their order
            state.total_energy[0] = min(state.total_energy[0], 1 + _MAX_RETAINED_EXCESS * (total_threshold - 1))
            energy_divisor = max((max_energy - 1) / (_MAX_RETAINED_EXCESS * (energy_threshold - 1)), 1)
            shift_divisor = np.sqrt(max(shift_score / _MAX_RETAINED_EXCESS, 1))
            for sensor in range(output_count):
                is_named[row, sensor] |= sensor_scores[sensor] >= _NAMED_SCORE_FRACTION * max_sensor_score
                state.sensor_energy[sensor] = 1 + (state.sensor_energy[sensor] - 1) / energy_divisor
                state.shift[sensor] /= shift_divisor
                state.level_shift[sensor] /= shift_divisor
        _update_reference(reference, state, work, is_named[row], is_flagged)
    return scores, is_named
