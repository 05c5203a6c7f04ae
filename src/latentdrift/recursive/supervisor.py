"""Complete the tracker's output one row at a time: flag anomalies, attribute alarms, and follow jumps."""

import copy
from typing import NamedTuple

import numpy as np

from latentdrift.jit import compile_kernel
from latentdrift.recursive.alarms import SENSOR
from latentdrift.recursive.calibration import ScoreSample
from latentdrift.recursive.design import TrackerConfig
from latentdrift.recursive.monitors.anomaly import compute_thresholds, score_rows
from latentdrift.recursive.monitors.cause import CauseModel, CauseState, attribute_alarms
from latentdrift.recursive.monitors.reference import AnomalyState, Reference
from latentdrift.recursive.monitors.runs import BlankMonitor, StuckMonitor
from latentdrift.recursive.output import TrackingOutput
from latentdrift.recursive.predictors.mixture import MixtureState, mix_predictions
from latentdrift.storage.formats import Payload


class Calibration(NamedTuple):
    """What training provides for a `Supervisor`."""

    reference: Reference
    anomaly_sample: ScoreSample  # of the anomaly statistics on held-out rows
    alarm_sample: ScoreSample  # of the highest noise, bias and dynamics scores, over their thresholds
    cause_model: CauseModel
    mixture: MixtureState  # after the training rows
    max_repeat_count: np.ndarray  # [M]
    max_blank_count: np.ndarray  # [M]


def encode_calibration(calibration: Calibration) -> Payload:
    return {
        "reference": calibration.reference._asdict(),
        "anomaly_sample": calibration.anomaly_sample._asdict(),
        "alarm_sample": calibration.alarm_sample._asdict(),
        "cause_model": calibration.cause_model._asdict(),
        "mixture": calibration.mixture._asdict(),
        "max_repeat_count": calibration.max_repeat_count,
        "max_blank_count": calibration.max_blank_count,
    }


def decode_calibration(payload: Payload) -> Calibration:
    return Calibration(
        Reference(**payload["reference"]),
        ScoreSample(**payload["anomaly_sample"]),
        ScoreSample(**payload["alarm_sample"]),
        CauseModel(**payload["cause_model"]),
        MixtureState(**payload["mixture"]),
        payload["max_repeat_count"],
        payload["max_blank_count"],
    )


def apply_mixture(
    state: MixtureState, design: TrackerConfig, outputs: np.ndarray, predicted: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """With spare sensors the tracker's filter is nearly optimal, so a further regression would only add noise."""
    uses_regression = design.is_adaptive and not design.spare_sensor_count
    gate = float(design.gate.threshold), float(design.gate.extreme_factor), float(design.gate.max_rejection_count)
    return mix_predictions(state, np.ascontiguousarray(outputs), predicted, variance, uses_regression, gate)


class Supervisor:
    def __init__(self, calibration: Calibration, design: TrackerConfig) -> None:
        output_count = len(calibration.max_blank_count)
        self.calibration, self.design = calibration, design
        self.thresholds = np.empty(0)
        self.anomaly_state = AnomalyState.create_initial(calibration.reference)
        self.cause_state = CauseState.create_initial(calibration.cause_model)
        self.mixture_state = copy.deepcopy(calibration.mixture)
        self.mixture_state.start_trajectory()
        self.blank_monitor = BlankMonitor(calibration.max_blank_count, design.alarm)
        self.stuck_monitor = StuckMonitor(output_count, design.alarm)
        self.stuck_monitor.max_training_repeat_count = calibration.max_repeat_count

    def set_false_alarm_rate(self, false_alarm_rate: float) -> None:
        output_count = len(self.calibration.max_blank_count)
        self.thresholds = compute_thresholds(self.calibration.anomaly_sample, output_count, false_alarm_rate)

    def complete_output(self, rows: np.ndarray, row_indices: np.ndarray | slice, output: TrackingOutput) -> None:
        """Revise the tracker's `output` in place, for standardised `rows` [steps, M + U]. `row_indices` omits gaps."""
        calibration, output_count = self.calibration, output.predicted.shape[1]
        outputs, working_rows = rows[:, :output_count].copy(), rows.copy()
        stuck_values, working_rows[:, :output_count] = self.stuck_monitor.detect_stuck_values(outputs)

        alarm, suspect = output.alarm, output.suspect
        has_spare_sensors = self.design.spare_sensor_count > 0
        attribute_alarms(calibration.cause_model, self.cause_state, working_rows, alarm, suspect, has_spare_sensors)
        scores, is_named = score_rows(calibration.reference, self.anomaly_state, rows, self.thresholds)
        output.predicted[:] = apply_mixture(self.mixture_state, self.design, outputs, output.predicted, output.variance)

        is_blank = np.zeros(outputs.shape, bool)
        is_blank[row_indices] = self.blank_monitor.detect_blank_sensors(outputs[row_indices])
        _merge_flags(stuck_values, is_blank, scores, alarm, suspect, output.anomaly_score, output.anomaly)
        output.anomaly_sensors[:] = is_named

    def encode_state(self) -> Payload:
        return {
            "anomaly": self.anomaly_state._asdict(),
            "cause": self.cause_state._asdict(),
            "mixture": self.mixture_state._asdict(),
            "blank_count": self.blank_monitor.blank_count,
            "stuck_monitor": self.stuck_monitor.encode_state(),
        }

    def restore_state(self, state: Payload) -> None:
        self.anomaly_state = AnomalyState(**state["anomaly"])
        self.cause_state = CauseState(**state["cause"])
        self.mixture_state = MixtureState(**state["mixture"])
        self.blank_monitor.blank_count = state["blank_count"]
        self.stuck_monitor.restore_state(state["stuck_monitor"])


@compile_kernel
def _merge_flags(
    stuck_values: np.ndarray,
    is_blank: np.ndarray,
    scores: np.ndarray,
    alarm: np.ndarray,
    suspect: np.ndarray,
    anomaly_score: np.ndarray,
    anomaly: np.ndarray,
) -> None:
    """Write the last four arguments. A stuck or blank sensor overrides any other cause of an alarm."""
    for row in range(len(alarm)):
        is_sensor_alarm = alarm[row] == SENSOR
        for sensor in range(suspect.shape[1]):
            has_failed = is_blank[row, sensor] or not np.isnan(stuck_values[row, sensor])
            suspect[row, sensor] = has_failed or (is_sensor_alarm and suspect[row, sensor])
            if has_failed:
                alarm[row] = SENSOR
        anomaly_score[row] = max(scores[row, 0], scores[row, 1], scores[row, 2])
        anomaly[row] = anomaly_score[row] > 1
