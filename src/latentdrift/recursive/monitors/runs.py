"""Detect a sensor that repeats a value, or is blank, for much longer than it did in training."""

from typing import NamedTuple

import numpy as np

from latentdrift.jit import compile_kernel
from latentdrift.settings.recursive import AlarmSettings
from latentdrift.storage.formats import Payload


@compile_kernel
def _detect_stuck_values(
    observations: np.ndarray,
    last_value: np.ndarray,
    repeat_count: np.ndarray,
    max_training_count: np.ndarray,
    stuck_factor: float,
    margin_rows: float,
) -> tuple[np.ndarray, ...]:
    """Return the fields of `StuckValues`, and the new `last_value` and `repeat_count`. A missing value is ignored."""
    row_count, output_count = observations.shape
    stuck_values, working_values = np.empty((row_count, output_count)), np.empty((row_count, output_count))
    last_value, repeat_count = last_value.copy(), repeat_count.copy()
    for row in range(row_count):
        for sensor in range(output_count):
            value, max_count = observations[row, sensor], stuck_factor * max_training_count[sensor] + margin_rows
            stuck_values[row, sensor] = last_value[sensor] if repeat_count[sensor] > max_count else np.nan
            if not np.isnan(value):
                repeat_count[sensor] = repeat_count[sensor] + 1 if value == last_value[sensor] else 0.0
                last_value[sensor] = value
            working_values[row, sensor] = np.nan if repeat_count[sensor] > max_count else value
    return stuck_values, working_values, last_value, repeat_count


def count_max_repeats(values: np.ndarray) -> int:
    """Return the most consecutive repeats of any of `values` [n], ignoring missing ones."""
    change_indices = np.flatnonzero(np.diff(values[~np.isnan(values)], prepend=np.nan, append=np.nan))
    return np.diff(change_indices).max(initial=1) - 1


class StuckValues(NamedTuple):
    stuck_values: np.ndarray  # [L, M], the value at which a sensor is stuck before each row, or NaN
    working_values: np.ndarray  # [L, M], the observations, with NaN for the stuck ones


class StuckMonitor:
    """Detects a value that repeats many more times than any did in training."""

    def __init__(self, output_count: int, settings: AlarmSettings) -> None:
        self.settings = settings
        self.last_value = np.full(output_count, np.nan)
        self.repeat_count = np.zeros(output_count)
        self.max_training_repeat_count = np.full(output_count, np.inf)

    def start_trajectory(self) -> None:
        self.last_value, self.repeat_count = np.full(len(self.last_value), np.nan), np.zeros(len(self.last_value))

    def detect_stuck_values(self, observations: np.ndarray) -> StuckValues:
        stuck_values, working_values, self.last_value, self.repeat_count = _detect_stuck_values(
            observations,
            self.last_value,
            self.repeat_count,
            self.max_training_repeat_count,
            float(self.settings.stuck_factor),
            float(self.settings.stuck_margin_rows),
        )
        return StuckValues(stuck_values, working_values)

    def encode_state(self) -> Payload:
        return {
            "last_value": self.last_value,
            "repeat_count": self.repeat_count,
            "max_training_repeat_count": self.max_training_repeat_count,
        }

    def restore_state(self, state: Payload) -> None:
        self.last_value = state["last_value"]
        self.repeat_count = state["repeat_count"]
        self.max_training_repeat_count = state["max_training_repeat_count"]


@compile_kernel
def count_blanks(observations: np.ndarray, initial_counts: np.ndarray) -> np.ndarray:
    """Return the number of consecutive missing values [L + 1, M], before the first row and after each row."""
    row_count, output_count = observations.shape
    counts = np.empty((row_count + 1, output_count))
    for sensor in range(output_count):
        counts[0, sensor] = initial_counts[sensor]
    for row in range(row_count):
        for sensor in range(output_count):
            counts[row + 1, sensor] = counts[row, sensor] + 1 if np.isnan(observations[row, sensor]) else 0.0
    return counts


class BlankMonitor:
    """Detects a sensor that is missing from many more consecutive rows than it was in training."""

    def __init__(self, max_training_blank_count: np.ndarray, settings: AlarmSettings) -> None:
        self.max_count = settings.stuck_factor * max_training_blank_count + settings.stuck_margin_rows
        self.blank_count = np.zeros(len(max_training_blank_count))

    def detect_blank_sensors(self, observations: np.ndarray) -> np.ndarray:
        """Return the mask [L, M] of the sensors that are blank before each row."""
        counts = count_blanks(observations, self.blank_count)
        self.blank_count = counts[-1]
        return counts[:-1] > self.max_count
