"""Continue a log's clock beyond its last row, in the format of its time columns."""

import itertools
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from latentdrift.data.clock import compute_elapsed_times
from latentdrift.data.dates import parse_dates
from latentdrift.errors import LatentDriftError
from latentdrift.series import Series, pair_consecutive_rows
from latentdrift.settings.data import FileSettings

CLOCK_HISTORY_LENGTH = 2_000  # rows, from which the format and the interval are inferred

_TIME_FORMATS = ("%H:%M:%S", "%H:%M:%S.%f", "%H:%M", "%I:%M:%S %p", "%I:%M %p", "%H.%M.%S", "%M:%S.%f", "%H%M%S")
_COMPACT_DATE_FORMATS = ("%y%m%d", "%Y%m")
_COLUMN_SEPARATOR = "|"
_MIN_CALENDAR_INTERVAL = pd.Timedelta(days=1)  # from this interval on, rows follow the calendar and not a stopwatch


def continue_clock(
    series: Series, rows: np.ndarray, row_count: int, settings: FileSettings, dt: float | None = None
) -> list[np.ndarray]:
    """Return `row_count` cells that follow the trajectory `rows` for each time column; None for an unknown format."""
    columns = [pd.Series(series.labels[name][rows[-CLOCK_HISTORY_LENGTH:]], name=name) for name in series.time_columns]
    if not columns:
        return []
    blank_cells = [np.full(row_count, None)] * len(columns)
    try:
        elapsed_times = compute_elapsed_times(columns, settings.date_order, settings.decimal, settings.timezone)
    except LatentDriftError:  # these rows alone are ambiguous
        return blank_cells
    intervals = np.diff(elapsed_times)
    if not len(intervals):
        return blank_cells
    # `series.dt` may have been rescaled to the model's step.
    interval = (dt or series.typical_dt or np.nan) * intervals.sum() / series.dt[rows[-len(intervals) :]].sum()
    offsets = interval * np.arange(1, row_count + 1)
    first_column = columns[0]

    if len(columns) == 1 and first_column.dtype.kind in "iuf" and np.allclose(intervals, np.diff(first_column)):
        is_whole = first_column.dtype.kind in "iu" and np.isclose(interval, round(interval))
        return [first_column.iloc[-1] + (offsets.round().astype(int) if is_whole else offsets.round(12))]
    if len(columns) == 1 and first_column.dtype.kind == "m":
        return [(first_column.iloc[-1] + pd.to_timedelta(offsets, "s")).to_numpy()]
    if len(columns) == 1 and first_column.dtype.kind == "M":
        return [_continue_dates(pd.DatetimeIndex(first_column), offsets, settings.timezone).to_numpy()]

    texts = [column.astype("str").str.strip() for column in columns]
    for formats in itertools.product(*(_list_formats(text.iloc[-1], settings.date_order) for text in texts)):
        if (dates := _parse_with_formats(texts, formats, intervals)) is not None:
            future_dates = _continue_dates(dates, offsets, settings.timezone)
            return [_format_dates(future_dates, *pair) for pair in zip(formats, texts, strict=True)]
    if len(columns) == 1:  # ISO 8601 stands in for a format that only the reader understands
        with suppress(LatentDriftError):
            parsed = parse_dates(texts[0], settings.date_order, pair_consecutive_rows(np.zeros(len(elapsed_times))))
            dates = pd.DatetimeIndex(parsed.values, tz="UTC" if parsed.is_utc else None)
            return [_continue_dates(dates, offsets, settings.timezone).astype("str").to_numpy()]
    return blank_cells


def _list_formats(cell: str, date_order: str | None) -> Iterator[str]:
    is_day_first = date_order != "month_first" and not cell[:4].isdigit()
    with warnings.catch_warnings(action="ignore"):  # pandas warns if the cell contradicts `dayfirst`
        guesses = [guess_datetime_format(cell, dayfirst=value) for value in (is_day_first, not is_day_first)]
    yield from filter(None, guesses)
    yield from _TIME_FORMATS + _COMPACT_DATE_FORMATS
    date_cell, _, time_cell = cell.partition(" ")
    if time_cell:  # pandas does not guess every time format, such as that of 11:00 PM
        yield from map(" ".join, itertools.product(_list_formats(date_cell, date_order), _TIME_FORMATS))


def _parse_with_formats(
    texts: list[pd.Series], formats: tuple[str, ...], intervals: np.ndarray
) -> pd.DatetimeIndex | None:
    """Return the dates if `formats` reproduce the reader's `intervals`, apart from clock changes and midnights."""
    cells = texts[0].str.cat(texts[1:], _COLUMN_SEPARATOR) if len(texts) > 1 else texts[0]
    date_format = _COLUMN_SEPARATOR.join(formats)
    with suppress(ValueError, re.PatternError):
        dates = pd.DatetimeIndex(pd.to_datetime(cells, format=date_format, utc="%z" in date_format))
        if "%z" in date_format:
            dates = dates.tz_convert(pd.to_datetime(cells.iloc[-1], format=date_format).tz)
        errors = np.abs((dates[1:] - dates[:-1]).total_seconds() - intervals)
        if (errors.to_numpy() <= _MIN_CALENDAR_INTERVAL.total_seconds()).all() and np.median(errors) < 1e-3:
            return dates
    return None


def _continue_dates(dates: pd.DatetimeIndex, offsets: np.ndarray, timezone: str | None) -> pd.DatetimeIndex:
    """Follow the calendar for days, working days or months, and otherwise add `offsets` in seconds."""
    steps = pd.to_timedelta(offsets.round(6), "s")
    is_logged_interval = 0.8 * steps[0] < pd.Series(dates).diff().median() < 1.25 * steps[0]
    if len(dates) > 2 and steps[0] >= _MIN_CALENDAR_INTERVAL and is_logged_interval:
        with pd.option_context("future.infer_freq_returns_offset", True):
            if (frequency := pd.infer_freq(dates)) is not None:
                return pd.date_range(dates[-1], periods=len(offsets) + 1, freq=frequency)[1:]
    if timezone is None or dates.tz is not None:
        return dates[-1] + steps
    # In a repeated hour, the clock has gone back if it has shown this time or a later one before.
    is_summer_time = bool(dates[-1] > dates[:-1].max())
    last_date = dates[-1].tz_localize(timezone, ambiguous=is_summer_time)
    return (last_date + steps).tz_localize(None)


def _format_dates(dates: pd.DatetimeIndex, date_format: str, examples: pd.Series) -> np.ndarray:
    if "%z" in date_format:
        example = examples.iloc[-1]
        date_format = date_format.replace("%z", "Z" if example.endswith("Z") else "%:z" if example[-3] == ":" else "%z")
    return np.array([date.strftime(date_format) for date in dates.to_pydatetime()], object)
