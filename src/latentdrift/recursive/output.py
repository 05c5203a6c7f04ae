"""The result of tracking, and its assembly from a block's prediction and the monitors' state."""

from typing import NamedTuple

import numpy as np

from latentdrift.jit import compile_kernel
from latentdrift.recursive.alarms import NONE, SENSOR, Alarms, select_alarm_code
from latentdrift.recursive.estimator import Fit
from latentdrift.recursive.monitors.sensors import BiasMonitor
from latentdrift.recursive.predictors.base import BlockPrediction


class TrackingOutput(NamedTuple):
    """The `anomaly` fields depend on a row and the earlier rows. The others depend on the earlier rows only."""

    predicted: np.ndarray  # [rows, M]
    variance: np.ndarray  # [rows, M], of the prediction error
    noise: np.ndarray  # [rows, M], the sensor variances
    bias: np.ndarray  # [rows, M]
    suspect: np.ndarray  # [rows, M], the sensors that a `sensor` alarm refers to
    alarm: np.ndarray  # [rows], a code from `alarms`
    rank: np.ndarray  # [rows]
    rho_raw: np.ndarray  # [rows]
    rho: np.ndarray  # [rows]
    anomaly: np.ndarray  # [rows], whether the plant is away from its normal behaviour
    anomaly_score: np.ndarray  # [rows], above 1 where `anomaly` is set; NaN if the model has no calibration
    anomaly_sensors: np.ndarray  # [rows, M], the sensors that show the anomaly

    def select_rows(self, rows: np.ndarray | slice) -> TrackingOutput:
        return TrackingOutput(*[column[rows] for column in self])


def build_block_output(
    prediction: BlockPrediction,
    fit: Fit,
    noise: np.ndarray,
    min_noise: np.ndarray,
    stuck_values: np.ndarray,
    bias_monitor: BiasMonitor,
    alarms: Alarms,
    rows: slice,
) -> TrackingOutput:
    """Return the block's `rows`, before the monitors see them. `stuck_values` [L, M] is NaN for a working sensor."""
    columns = _build_columns(
        (prediction.signal[rows], prediction.signal_variance[rows], prediction.noise_variance[rows]),
        tuple(bias_monitor.fit),
        noise,
        min_noise,
        stuck_values[rows],
        bias_monitor.is_faulty,
        alarms.remaining_rows,
        (fit.rank, fit.rho_raw, fit.rho),
    )
    return TrackingOutput(*columns)


@compile_kernel
def _build_columns(
    prediction: tuple[np.ndarray, ...],
    bias_fit: tuple[np.ndarray, ...],
    working_noise: np.ndarray,
    min_noise: np.ndarray,
    stuck_values: np.ndarray,
    is_faulty: np.ndarray,
    remaining_alarm_rows: np.ndarray,
    fit_summary: tuple[int, float, float],
) -> tuple[np.ndarray, ...]:
    """Return the fields of `TrackingOutput`, with no anomalies."""
    (signal, signal_variance, noise_variance), (offset, gain, faulty_noise, _) = prediction, bias_fit
    alarm_code = select_alarm_code(remaining_alarm_rows, is_faulty)
    row_count, output_count = shape = signal.shape
    predicted, variance, noise, bias = np.empty(shape), np.empty(shape), np.empty(shape), np.zeros(shape)
    suspect, alarm, rank = np.empty(shape, np.bool_), np.empty(row_count, np.int64), np.empty(row_count, np.int64)
    rho_raw, rho, anomaly_score = np.empty(row_count), np.empty(row_count), np.empty(row_count)
    for row in range(row_count):
        rank[row], rho_raw[row], rho[row] = fit_summary
        alarm[row], anomaly_score[row] = alarm_code, np.nan
        for sensor in range(output_count):
            if is_faulty[sensor]:
                noise[row, sensor] = max(faulty_noise[sensor], min_noise[sensor])
                bias[row, sensor] = offset[sensor] + gain[sensor] * signal[row, sensor]
                variance[row, sensor] = (1 + gain[sensor]) ** 2 * signal_variance[row, sensor] + noise[row, sensor]
            else:
                noise[row, sensor] = max(working_noise[sensor], min_noise[sensor])
                variance[row, sensor] = signal_variance[row, sensor] + noise_variance[row, sensor]
            is_stuck = not np.isnan(stuck_values[row, sensor])
            if is_stuck:
                bias[row, sensor] = stuck_values[row, sensor] - signal[row, sensor]
                alarm[row] = SENSOR if alarm_code == NONE else alarm_code
            predicted[row, sensor] = signal[row, sensor] + bias[row, sensor]
            suspect[row, sensor] = is_stuck | is_faulty[sensor] | (remaining_alarm_rows[sensor] > 0)
    anomaly, anomaly_sensors = np.zeros(row_count, np.bool_), np.zeros(shape, np.bool_)
    return predicted, variance, noise, bias, suspect, alarm, rank, rho_raw, rho, anomaly, anomaly_score, anomaly_sensors
