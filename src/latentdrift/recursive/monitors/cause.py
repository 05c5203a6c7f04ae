"""Attribute the tracker's alarms to a sensor or to the plant, or leave their cause unknown.

Each sensor is predicted from its own previous value and the inputs, so that its fault reaches no other sensor's
residual. Recent products of these residuals are compared with their baseline. A correlated change of several sensors
comes from the plant. Added white noise gives a residual a known negative autocorrelation, and comes from the sensor.
"""

from typing import NamedTuple

import numpy as np

from latentdrift.jit import compile_kernel, inner_in_place, inner_sum
from latentdrift.recursive.alarms import DYNAMICS, NONE, SENSOR, UNKNOWN

INPUT_LAG_COUNT = 4
MAX_RESIDUAL = 30.0  # standard deviations

_RECENT_ROWS = 60
_BASELINE_ROWS = 600
_VERDICT_ROWS = 300  # for which a verdict outlasts its evidence
_CONFIRMATION_ROWS = 200  # after which a sensor's fault is no longer attributed to a change of the plant
_MIN_RELATIVE_CHANGE = 0.45
_MAX_RETAINED_POWER = 0.3  # for a fall to be a clear change, since a quiet period also lowers the power
_MIN_SHARED_FRACTION = 0.3  # of two sensors' changes, by which their product must change
_CHANGE_SIGNIFICANCE = 2.5  # standard errors
_MIN_NOISE_AUTOCORRELATION = 0.2  # negated; otherwise sensor noise resembles process noise or an offset


class CauseModel(NamedTuple):
    """In standardised units. The field names are the keys of the stored form."""

    pole: np.ndarray  # [M]
    input_coefficients: np.ndarray  # [M, (INPUT_LAG_COUNT + 1) U], newest row first
    intercept: np.ndarray  # [M]
    residual_std: np.ndarray  # [M]
    products: np.ndarray  # [M, M + 1], of the normalised residuals; the last column has each one's lag-1 product


class CauseState(NamedTuple):
    """Updated in place. The field names are the keys of the stored form."""

    inputs: np.ndarray  # [(INPUT_LAG_COUNT + 1) U]
    previous_outputs: np.ndarray  # [M]
    previous_residuals: np.ndarray  # [M]
    baseline: np.ndarray  # [M, M + 1], as `products`, of which the upper triangle is used
    recent: np.ndarray  # [M, M + 1]
    recent_variance: np.ndarray  # [M, M + 1], the sampling variance of `recent`
    is_noisy: np.ndarray  # [M], the sensors of a `SENSOR` verdict
    fault_ages: np.ndarray  # [M], rows for which each sensor has been named
    verdict: np.ndarray  # [2]: an alarm code, and the rows for which it remains current

    @classmethod
    def create_initial(cls, model: CauseModel) -> CauseState:
        output_count = len(model.pole)
        return cls(
            inputs=np.full(model.input_coefficients.shape[1], np.nan),
            previous_outputs=np.full(output_count, np.nan),
            previous_residuals=np.full(output_count, np.nan),
            baseline=model.products.copy(),
            recent=model.products.copy(),
            recent_variance=np.full(model.products.shape, 1 / _RECENT_ROWS),
            is_noisy=np.zeros(output_count, bool),
            fault_ages=np.zeros(output_count, np.int64),
            verdict=np.array([NONE, 0], np.int64),
        )


@inner_in_place
def _add_row(model: CauseModel, state: CauseState, row: np.ndarray, residuals: np.ndarray) -> None:
    """`residuals` [M + 1] is a work array."""
    output_count = len(model.pole)
    input_count = len(row) - output_count
    for index in range(len(state.inputs) - 1, -1, -1):
        if index >= input_count:
            state.inputs[index] = state.inputs[index - input_count]
        elif not np.isnan(row[output_count + index]):
            state.inputs[index] = row[output_count + index]
    for sensor in range(output_count):
        predicted = model.intercept[sensor] + model.pole[sensor] * state.previous_outputs[sensor]
        for index in range(len(state.inputs)):
            predicted += model.input_coefficients[sensor, index] * state.inputs[index]
        residual = (row[sensor] - predicted) / model.residual_std[sensor]
        residuals[sensor] = np.sign(residual) * MAX_RESIDUAL if abs(residual) > MAX_RESIDUAL else residual
        state.previous_outputs[sensor] = row[sensor]
    for i in range(output_count):
        residuals[-1], state.previous_residuals[i] = state.previous_residuals[i], residuals[i]
        residual, partners = residuals[i], residuals[i:]
        baseline, recent, recent_variance = state.baseline[i, i:], state.recent[i, i:], state.recent_variance[i, i:]
        for j in range(len(partners)):  # without a branch, so that it vectorises
            product = residual * partners[j]
            rate = 0.0 if np.isnan(product) else 1 / _RECENT_ROWS
            product = product if rate else 0.0
            deviation = product - baseline[j]
            recent[j] += rate * (product - recent[j])
            recent_variance[j] = (1 - rate) ** 2 * recent_variance[j] + (rate * deviation) ** 2
            baseline[j] += rate * (_RECENT_ROWS / _BASELINE_ROWS) * deviation


@inner_in_place
def _has_changed(state: CauseState, i: int, j: int, min_change: float, significance: float) -> bool:
    change = abs(state.recent[i, j] - state.baseline[i, j])
    return change > min_change and change**2 > significance**2 * state.recent_variance[i, j]


@inner_sum
def _update_verdict(model: CauseModel, state: CauseState) -> None:
    output_count = len(model.pole)
    changes, changed_count = np.zeros(output_count), 0  # of each residual's power; 0 if insignificant
    is_clear_change = np.zeros(output_count, np.bool_)
    for i in range(output_count):
        min_change = _MIN_RELATIVE_CHANGE * max(state.recent[i, i], state.baseline[i, i])
        if _has_changed(state, i, i, min_change, _CHANGE_SIGNIFICANCE):
            # A gain fault changes a sensor's products with all others, so a chance change of one must not count.
            is_clear_change[i] = _has_changed(state, i, i, min_change, _CHANGE_SIGNIFICANCE + 1) and (
                state.recent[i, i] > max(state.baseline[i, i], model.products[i, i])
                or state.recent[i, i] < _MAX_RETAINED_POWER * state.baseline[i, i]
            )
            changes[i] = state.recent[i, i] - state.baseline[i, i]
            changed_count += 1
    if not changed_count:
        return

    pair_significance = _CHANGE_SIGNIFICANCE + np.sqrt(2 * np.log(changed_count))  # grows with the number of pairs
    evidence, expected_evidence, evidence_variance = 0.0, 0.0, 0.0
    largest_change, is_largest_noise = 0.0, False
    for i in range(output_count):
        if not changes[i]:
            continue
        for j in range(i + 1, output_count):
            scale = _MIN_SHARED_FRACTION * np.sqrt(abs(changes[i] * changes[j]))
            if is_clear_change[i] and is_clear_change[j] and _has_changed(state, i, j, scale, pair_significance):
                state.verdict[0], state.verdict[1] = DYNAMICS, _VERDICT_ROWS
                return
        noise_autocorrelation = -model.pole[i] / (1 + model.pole[i] ** 2)
        sensor_evidence = noise_autocorrelation * (state.recent[i, -1] - state.baseline[i, -1]) / changes[i]
        if abs(changes[i]) > largest_change:  # chance changes of other sensors must not decide the verdict
            largest_change = abs(changes[i])
            is_largest_noise = (
                noise_autocorrelation < -_MIN_NOISE_AUTOCORRELATION and sensor_evidence > 0.5 * noise_autocorrelation**2
            )
        evidence += sensor_evidence
        expected_evidence += noise_autocorrelation**2
        evidence_variance += (noise_autocorrelation / changes[i]) ** 2 * state.recent_variance[i, -1]
    is_noise = (
        is_largest_noise
        and evidence > 0.5 * expected_evidence
        and evidence**2 > _CHANGE_SIGNIFICANCE**2 * evidence_variance
    )
    if is_noise and not (state.verdict[0] == DYNAMICS and state.verdict[1]):
        state.verdict[0], state.verdict[1] = SENSOR, _VERDICT_ROWS
        for i in range(output_count):
            state.is_noisy[i] = changes[i] != 0


@compile_kernel
def attribute_alarms(
    model: CauseModel,
    state: CauseState,
    rows: np.ndarray,
    alarm: np.ndarray,
    suspect: np.ndarray,
    has_spare_sensors: bool,
) -> None:
    """Revise the tracker's `alarm` [n] and `suspect` [n, M] in place, each row from the earlier `rows` [n, C].

    With spare sensors the tracker has compared the sensors, so its cause stands unless several sensors agree.
    """
    output_count = len(model.pole)
    residuals = np.empty(output_count + 1)
    for row in range(len(rows)):
        state.verdict[1] = max(state.verdict[1] - 1, 0)
        if alarm[row] != NONE:
            _update_verdict(model, state)
        elif not state.verdict[1]:
            state.verdict[0] = NONE
        verdict, is_current = state.verdict[0], state.verdict[1] > 0

        if has_spare_sensors:
            has_named_sensor = False
            for sensor in range(output_count):
                suspect[row, sensor] &= verdict != DYNAMICS or state.fault_ages[sensor] > _CONFIRMATION_ROWS
                state.fault_ages[sensor] = state.fault_ages[sensor] + 1 if suspect[row, sensor] else 0
                has_named_sensor |= suspect[row, sensor]
            if alarm[row] == SENSOR and not has_named_sensor:
                alarm[row] = DYNAMICS if is_current else UNKNOWN
            elif alarm[row] == DYNAMICS and has_named_sensor and verdict != DYNAMICS:
                alarm[row] = SENSOR  # a faulty sensor also disturbs the tracker's prediction errors
        elif alarm[row] != NONE:
            alarm[row] = UNKNOWN if verdict == NONE else verdict  # an episode keeps its cause
            for sensor in range(output_count):
                suspect[row, sensor] = alarm[row] == SENSOR and state.is_noisy[sensor]
        _add_row(model, state, rows[row], residuals)
