"""Split a series for validation, remove spikes, and detect quantisation and saturation."""

import numpy as np

from latentdrift.errors import require
from latentdrift.series import Series

VALIDATION_FRACTION = 0.2
SHORT_LOG_ROW_COUNT = 5_000  # a log with fewer rows is short
_MIN_ROW_COUNT = 30
_MIN_TRAJECTORY_COUNT = 5  # for validation on whole trajectories
_SPIKE_THRESHOLD = 5  # times the range between the 1% and 99% quantiles
_MIN_RELATIVE_NOISE_STD = 1e-4  # times the output's standard deviation


def split(series: Series) -> tuple[Series, Series]:
    """Return the training and the validation rows.

    The validation rows are the last fifth of the trajectories or, if there are few, the last fifth of each.
    """
    require(len(series) >= _MIN_ROW_COUNT, f"training needs at least {_MIN_ROW_COUNT} rows; there are {len(series)}")
    trajectories = series.trajectories
    last_trajectories = trajectories[-max(1, round(VALIDATION_FRACTION * len(trajectories))) :]
    row_fraction = sum(map(len, last_trajectories)) / len(series)
    is_balanced = VALIDATION_FRACTION / 2 <= row_fraction <= VALIDATION_FRACTION * 2
    if len(trajectories) >= _MIN_TRAJECTORY_COUNT and is_balanced:
        validation_rows = last_trajectories
    else:
        validation_rows = [rows[round((1 - VALIDATION_FRACTION) * len(rows)) :] for rows in trajectories]
    is_validation = np.zeros(len(series), bool)
    is_validation[np.concatenate(validation_rows)] = True
    return series.take(~is_validation), series.take(is_validation)


def remove_spikes(series: Series) -> int:
    """Set each isolated observation far outside its output's range to NaN, in place, and return their count."""
    row_order, spike_count = np.concatenate(series.trajectories), 0
    for column in series.outputs.T:
        rows = row_order[~np.isnan(column[row_order])]
        low, high = np.quantile(column[rows], [0.01, 0.99], method="nearest") if len(rows) else (0, 0)
        if high == low:
            continue
        is_outlier = np.pad(np.abs(column[rows] - (low + high) / 2) > _SPIKE_THRESHOLD * (high - low), 1)
        spike_rows = rows[is_outlier[1:-1] & ~is_outlier[:-2] & ~is_outlier[2:]]
        column[spike_rows] = np.nan
        spike_count += len(spike_rows)
    return spike_count


def compute_noise_floor(outputs: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return the lower bound [M] of each noise variance: `step² / 12`, for the quantisation step in `outputs`."""
    steps = []
    for column in outputs.T:
        level_spacings = np.diff(np.unique(column[~np.isnan(column)]))
        if not len(level_spacings):
            steps.append(0.0)
        elif len(level_spacings) < len(column) / 2:  # levels repeat, so the output is quantised
            steps.append(np.quantile(level_spacings, 0.25))
        else:
            steps.append(level_spacings.min())
    return np.maximum(np.square(steps) / 12, (_MIN_RELATIVE_NOISE_STD * scale) ** 2)


def detect_saturation_levels(outputs: np.ndarray) -> np.ndarray:
    """Return the low and the high level [2, M] at which each output saturates, or ∓inf where it does not."""
    return np.array([[-_detect_upper_level(-column), _detect_upper_level(column)] for column in outputs.T]).T.copy()


def _detect_upper_level(column: np.ndarray) -> float:
    """An output saturates at its maximum if that is far more frequent than the next levels, and is reached abruptly.

    A plant in steady state also repeats its maximum, but approaches it asymptotically.
    """
    levels, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    if len(levels) <= 20 or counts[-1] < max(0.005 * counts.sum(), 5 * counts[-11:-1].max(), 8):
        return np.inf
    maximum, output_range = levels[-1], levels[-1] - levels[0]
    entry_steps = np.abs(np.diff(column))[(column[1:] == maximum) & (column[:-1] != maximum)]
    is_abrupt = (entry_steps > 0.002 * output_range) & (entry_steps < 0.5 * output_range)
    return maximum if is_abrupt.any() else np.inf
