"""Convert time columns to numbers, and put rows in time order."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from latentdrift.data.calendar_fields import has_calendar_fields, parse_calendar_fields
from latentdrift.data.cells import TIME_OF_DAY_PATTERN, reject_cells
from latentdrift.data.dates import Timestamps, convert_to_utc, is_more_even, parse_compact_dates, parse_dates
from latentdrift.data.numbers import NUMBER_START_PATTERN, NumberFormat, is_number, parse_numbers
from latentdrift.series import pair_consecutive_rows

_HOUR_SECONDS = 3_600
_DAY_SECONDS = 86_400
_MIN_HHMMSS_ROW_COUNT = 20


class ClockFormat(NamedTuple):
    date_order: str | None = None
    timezone: str | None = None
    number_format: NumberFormat = NumberFormat()


class Clock(NamedTuple):
    times: np.ndarray  # [rows]: in the column's own unit for numbers, and in seconds otherwise
    may_be_local: bool = False  # dates with neither a UTC offset nor data.timezone


def compute_elapsed_times(
    columns: list[pd.Series], date_order: str | None, decimal: str | None, timezone: str | None = None
) -> np.ndarray:
    """Return the times of a single trajectory, from an arbitrary origin."""
    clock_format = ClockFormat(date_order, timezone, NumberFormat(decimal))
    return parse_clock(columns, clock_format, np.zeros(len(columns[0]), int)).times


def parse_clock(columns: list[pd.Series], clock_format: ClockFormat, sequence_ids: np.ndarray) -> Clock:
    """Parse one time column, a date column and a time-of-day column, or one column for each calendar field.

    Rows with equal `sequence_ids` are consecutive samples, which resolves midnight and the end of summer time.
    """
    for column in columns:
        reject_cells(column, column.isna(), "is not a time")
    if has_calendar_fields(columns):
        column = parse_calendar_fields(columns, clock_format.number_format)
    else:
        column = columns[0] if len(columns) == 1 else _join_date_and_time(*columns)

    if pd.api.types.is_timedelta64_dtype(column):
        return Clock(_compute_seconds(column))
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        timestamps = Timestamps(column.dt.tz_convert(None), is_utc=True)
    elif pd.api.types.is_datetime64_dtype(column):
        timestamps = Timestamps(column, is_utc=False)
    elif pd.api.types.is_numeric_dtype(column) or is_number(column.iloc[0]):
        if not pd.api.types.is_numeric_dtype(column):
            reject_cells(column, ~column.astype("str").str.strip().str.match(NUMBER_START_PATTERN), "is not a time")
        values = parse_numbers(column, clock_format.number_format)
        compact_dates = parse_compact_dates(values)
        if compact_dates is None:
            return Clock(_parse_numeric_times(column, values, sequence_ids))
        reject_cells(column, compact_dates.isna(), "is not a date, unlike the other cells")
        timestamps = Timestamps(compact_dates, is_utc=False)
    else:
        column = column.astype("str").str.strip()
        if column.head(1).str.fullmatch(TIME_OF_DAY_PATTERN).all():
            return Clock(_parse_times_of_day(column, sequence_ids))
        if column.head(1).str.match(r"\d+ days? ").all():
            durations = pd.to_timedelta(column, errors="coerce")
            reject_cells(column, durations.isna(), "is not a duration")
            return Clock(_compute_seconds(durations))
        timestamps = parse_dates(column, clock_format.date_order, pair_consecutive_rows(sequence_ids))

    if timestamps.is_utc or clock_format.timezone is None:
        return Clock(_compute_seconds(timestamps.values), may_be_local=not timestamps.is_utc)
    return Clock(_compute_seconds(convert_to_utc(column, timestamps.values, clock_format.timezone, sequence_ids)))


def _parse_numeric_times(column: pd.Series, values: np.ndarray, sequence_ids: np.ndarray) -> np.ndarray:
    """Return seconds if `values` are times of day such as 235950, and otherwise the numbers in their own unit."""
    is_in_range = len(values) >= _MIN_HHMMSS_ROW_COUNT and values.min() >= 0 and 10_000 <= values.max() < 240_000
    if is_in_range and (values % 100 < 60).all() and (values % 10_000 < 6_000).all():
        seconds = values // 10_000 * _HOUR_SECONDS + values // 100 % 100 * 60 + values % 100
        seconds = _unwrap_times(seconds, _DAY_SECONDS, sequence_ids)
        if is_more_even(seconds, values):
            return seconds
    # Integers are subtracted before they are rounded, for counts of nanoseconds.
    return (column - column.min()).to_numpy(float) if pd.api.types.is_integer_dtype(column) else values


def _compute_seconds(times: pd.Series) -> np.ndarray:
    return (times - times.min()).dt.total_seconds().to_numpy()


def _join_date_and_time(dates: pd.Series, times: pd.Series) -> pd.Series:
    date_text, time_text = (part.astype("str").str.strip() for part in (dates, times))
    if pd.api.types.is_numeric_dtype(dates):
        date_text = date_text.str.removesuffix(".0")
    if pd.api.types.is_numeric_dtype(times):  # hh, hhmm or hhmmss, without leading zeros
        reject_cells(times, times % 1 != 0, "is not a time of day")
        digit_count = 2 if times.max() < 24 else 4 if times.max() < 2400 else 6
        time_text = time_text.str.removesuffix(".0").str.zfill(digit_count).str.ljust(6, "0")
        time_text = time_text.str.replace(r"(\d\d)(\d\d)(\d\d)", r"\1:\2:\3", regex=True)
    return (date_text.str.removesuffix(" 00:00:00") + " " + time_text).rename(dates.name)


def _parse_times_of_day(text: pd.Series, sequence_ids: np.ndarray) -> np.ndarray:
    """Return the seconds of `h:mm`, `h:mm:ss` or `mm:ss.f`, continued across each wraparound."""
    reject_cells(text, ~text.str.fullmatch(TIME_OF_DAY_PATTERN), "is not a time of day")
    is_am, is_pm = (text.str.endswith((suffix, suffix.lower())).to_numpy() for suffix in ("AM", "PM"))
    digits = text.str.rstrip(" AaPpMm").str.replace(",", ".")
    has_two_fields = digits.str.fullmatch(r"\d+:[^:]*")
    has_minutes_first = (has_two_fields & digits.str.contains(".", regex=False)).any() or (
        has_two_fields.all() and digits.str.startswith("59:").any() and not digits.str.match(r"[6-9]\d|\d{3}").any()
    )
    digits = digits.mask(has_two_fields, "0:" + digits if has_minutes_first else digits + ":00")
    seconds = pd.to_timedelta(digits, errors="coerce").dt.total_seconds().to_numpy()
    reject_cells(text, np.isnan(seconds), "is not a time of day")
    half_day = _DAY_SECONDS / 2
    seconds = np.where(is_am | is_pm, seconds % half_day + is_pm * half_day, seconds)
    period = _HOUR_SECONDS if has_minutes_first and has_two_fields.all() else _DAY_SECONDS
    return _unwrap_times(seconds, period, sequence_ids) if seconds.max() < period else seconds


def _unwrap_times(times: np.ndarray, period: float, sequence_ids: np.ndarray) -> np.ndarray:
    """Count a step of more than half a `period` against the direction of the rows as a wraparound."""
    row_pairs = pair_consecutive_rows(sequence_ids)
    steps = row_pairs.compute_steps(times)
    if (steps >= 0).all():
        return times
    shortest_steps = (steps + period / 2) % period - period / 2
    direction = 1 if np.sign(shortest_steps).sum() >= 0 else -1
    is_wraparound = np.zeros(len(times), int)
    is_wraparound[row_pairs.later] = direction * steps < -period / 2
    wraparound_counts = pd.Series(is_wraparound).groupby(sequence_ids).cumsum().to_numpy()
    # The tags of a long file may start on either side of midnight.
    _, first_rows, sequence_indices = np.unique(sequence_ids, return_index=True, return_inverse=True)
    start_offsets = np.unwrap(times[first_rows], period=period) - times[first_rows]
    return times + period * (direction * wraparound_counts + np.rint(start_offsets / period)[sequence_indices])


def find_time_order(times: np.ndarray, trajectory_ids: np.ndarray) -> np.ndarray | None:
    """Return the row indices that reverse each newest-first trajectory, or None if there is none.

    Single rows that are out of order stay so, for `compute_intervals` to reject.
    """
    row_pairs = pair_consecutive_rows(trajectory_ids)
    step_signs = np.sign(row_pairs.compute_steps(times))
    is_newest_first = np.bincount(trajectory_ids[row_pairs.later], step_signs, trajectory_ids.max() + 1) < 0
    if not is_newest_first.any():
        return None
    row_indices = np.arange(len(times))
    if (np.diff(times) <= 0).all():
        return row_indices[::-1]
    sort_keys = np.where(is_newest_first[trajectory_ids], -row_indices, row_indices)
    order = np.empty_like(row_indices)
    order[np.argsort(trajectory_ids, kind="stable")] = np.lexsort((sort_keys, trajectory_ids))
    return order


def compute_intervals(column: pd.Series, clock: Clock, trajectory_ids: np.ndarray) -> np.ndarray:
    """Return each row's time since the previous row of its trajectory, or NaN for a first row.

    `column` holds the cells that an error quotes.
    """
    row_pairs = pair_consecutive_rows(trajectory_ids)
    # Subtracting large times leaves rounding error, which would make equal intervals differ.
    integer_digit_count = int(np.log10(max(np.abs(clock.times).max(), 1e-300)) + 1)
    intervals = np.full(len(column), np.nan)
    intervals[row_pairs.later] = np.round(row_pairs.compute_steps(clock.times), max(13 - integer_digit_count, 6))
    if (intervals <= 0).any():
        advice = _suggest_time_fix(intervals, clock.may_be_local)
        reject_cells(column, intervals <= 0, f"is not later than the previous sample; {advice}")
    return intervals


def _suggest_time_fix(intervals: np.ndarray, may_be_local: bool) -> str:
    """Advise only what fits the fault: `data.dt` or sorting would hide most causes and corrupt the series."""
    repeat_count, reversal_count = np.count_nonzero(intervals == 0), np.count_nonzero(intervals < 0)
    layout_advice = (
        "set data.group if the file has several trajectories, or data.tag_column and data.value_column if it is in "
        "long format"
    )
    if not reversal_count and 4 * repeat_count > len(intervals):
        return f"{layout_advice}; if only the clock's resolution is too coarse, set data.dt"
    first_fault = int(np.argmax(intervals <= 0))
    positive_intervals = intervals[intervals > 0]
    if may_be_local and len(positive_intervals):
        typical_interval = np.median(positive_intervals)
        if abs(intervals[first_fault] + _HOUR_SECONDS - typical_interval) < min(typical_interval, _HOUR_SECONDS / 2):
            return "if an hour of local time repeats, set data.timezone to its zone, such as Europe/Berlin"
    return f"{layout_advice}; otherwise correct the row, or select another clock with data.time"
