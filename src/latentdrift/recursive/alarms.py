"""Convert the monitors' scores to alarms."""

import numpy as np

from latentdrift.jit import inner_in_place
from latentdrift.settings.recursive import AlarmSettings
from latentdrift.storage.formats import Payload

NONE, SENSOR, DYNAMICS, UNKNOWN = range(4)
NAMES = np.array(["", "sensor", "dynamics", "unknown"], object)


@inner_in_place
def select_alarm_code(remaining_rows: np.ndarray, is_faulty: np.ndarray) -> int:
    """A change of noise also raises the dynamics score, so it has priority. A persistent bias has the lowest."""
    has_noise_alarm, has_bias = False, False
    for sensor in range(len(is_faulty)):
        has_noise_alarm |= remaining_rows[sensor] > 0
        has_bias |= is_faulty[sensor]
    if remaining_rows[-1] > 0 and not has_noise_alarm:
        return DYNAMICS
    return SENSOR if has_noise_alarm or has_bias else NONE


class Alarms:
    """A score vector [2 M + 1] holds each sensor's noise score, each sensor's bias score, and the dynamics score."""

    def __init__(self, output_count: int, settings: AlarmSettings) -> None:
        self.output_count = output_count
        self.settings = settings
        self.thresholds = np.ones(2 * output_count + 1)  # from training
        self.rate_factors = np.ones(2 * output_count + 1)  # on `thresholds`, for a stream's false-alarm rate
        self.remaining_rows = np.zeros(output_count + 1)  # of each sensor's noise alarm, and of the dynamics alarm

    @property
    def bias_thresholds(self) -> np.ndarray:
        return (self.rate_factors * self.thresholds)[self.output_count : -1]

    @property
    def has_dynamics_alarm(self) -> bool:
        return self.remaining_rows.item(-1) > 0

    def set_rate_factors(self, factors: np.ndarray) -> None:
        """Raise the noise, bias and dynamics thresholds by `factors` [3]. They never fall below those from training."""
        self.rate_factors = np.maximum(factors, 1).repeat([self.output_count, self.output_count, 1])

    def add_scores(self, scores: np.ndarray, row_count: int) -> bool:
        """Start or renew the alarms that a block's `scores` raise, and advance the others by `row_count`.

        Return whether a noise score raised an alarm.
        """
        is_exceeded = scores > self.rate_factors * self.thresholds
        if np.count_nonzero(self.remaining_rows):
            self.remaining_rows = np.maximum(self.remaining_rows - row_count, 0)
        if not np.count_nonzero(is_exceeded):
            return False
        self.remaining_rows[np.append(is_exceeded[: self.output_count], is_exceeded[-1])] = self.settings.hold_rows
        return bool(is_exceeded[: self.output_count].any())

    def clear_dynamics_alarm(self) -> None:
        self.remaining_rows[-1] = 0

    def calibrate_on_residuals(self, residuals: np.ndarray, innovation_cap: float) -> None:
        """Raise each sensor's thresholds for the heavy tails and autocorrelation of fault-free `residuals` [n, M]."""
        values = np.ma.masked_invalid(residuals)
        power = (values**2).mean(0)
        squares = np.ma.minimum(values**2, innovation_cap * power)
        tail_factor = (squares.var(0) / (2 * squares.mean(0) ** 2)).filled(1)  # 1 for a Gaussian
        autocorrelation = ((values[1:] * values[:-1]).mean(0) / power).filled(0).clip(0, 0.99)
        noise_thresholds = np.sqrt(tail_factor * (1 + autocorrelation**2) / (1 - autocorrelation**2))
        bias_thresholds = (1 + autocorrelation) / (1 - autocorrelation)
        self.thresholds = np.maximum(self.thresholds, np.concatenate([noise_thresholds, bias_thresholds, [1]]))

    def calibrate_on_scores(self, scores: np.ndarray) -> None:
        """Raise each threshold above the `scores` [blocks, 2 M + 1] of fault-free rows, and clear the alarms."""
        quantiles = np.quantile(scores, self.settings.calibration_quantile, axis=0)
        self.thresholds = np.maximum(self.thresholds, self.settings.calibration_margin * quantiles)
        self.remaining_rows[:] = 0

    def encode_state(self) -> Payload:
        return {"thresholds": self.thresholds, "remaining_rows": self.remaining_rows}

    def restore_state(self, state: Payload) -> None:
        self.thresholds = state["thresholds"]
        self.remaining_rows = state["remaining_rows"]
