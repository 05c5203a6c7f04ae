"""Parse columns of dates, with their field orders and time zones."""

import re
import warnings
import zoneinfo
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pandas as pd

from latentdrift.data.cells import reject_cells
from latentdrift.errors import LatentDriftError, require
from latentdrift.series import RowPairs

_DATE_FIELDS = {
    "day_first": ["day", "month", "year"],
    "month_first": ["month", "day", "year"],
    "year_first": ["year", "month", "day"],
}
_COMPACT_FORMATS = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_AMBIGUOUS_DATE = r"^(\d\d?)[./-](\d\d?)[./-](\d{4}|\d\d)\b,?"
_END_OF_TIME = r":\d\d(?:\.\d+)?(?: ?[AP]M)?"
_ZONE_NAME = rf"({_END_OF_TIME}) ?([A-Z]{{3,5}} ?(?:[+-]\d\d?(?::?\d\d)?)?)(?: \(.*\))?$"
_UTC_OFFSET = rf"(\dZ|{_END_OF_TIME} ?(Z|[+-]\d\d(:?\d\d)?))$"
_REWRITE_RULES = (
    (r"(:\d\d),(\d)", r"\1.\2"),  # a decimal comma in the seconds
    (r"^[A-Za-z]{2,9}\.?,? (\d+[./-]\d+[./-]\d)", r"\1"),  # a weekday before a numeric date
    (r"^(\d\d?:[\d:.]+) (\d+[./-]\d+[./-]\d+)$", r"\2 \1"),  # the time of day before the date
    (r"^(\d\d?)[./-](\d\d?)\.? +(\d\d?:)", r"\1/\2/2001 \3"),  # no year; 29 February is then an error
    (r"年(\d\d?)月(\d\d?)日", r"-\1-\2"),
    (r"(\d)_(\d)", r"\1 \2"),
    (r"( \d\d?)[.-](\d\d)[.-](\d\d)\b", r"\1:\2:\3"),  # 23.00.00
    (r"( \d\d?:\d\d:\d\d):(\d{3})", r"\1.\2"),  # a colon before the milliseconds
)
_PLACEHOLDER_DATE = "2000-01-01"
_FORMAT_EXAMPLE = datetime(2000, 1, 1)
_SAMPLE_SIZE = 200
_MAX_INVALID_FRACTION = 0.1


class Timestamps(NamedTuple):
    values: pd.Series  # without a time zone
    is_utc: bool  # False for wall-clock times


def parse_compact_dates(values: np.ndarray) -> pd.Series | None:
    """Return the dates of numbers such as 20240313 or 20240313235000, with NaT for a few invalid ones; else None."""
    if not (np.isfinite(values).all() and 1e5 <= values.min() <= values.max() < 1e14):
        return None
    digit_count = len(str(int(values[0])))
    if digit_count == 6:  # many ordinary numbers have six digits, so the dates must also be more evenly spaced
        for date_format in ("%Y%m", "%y%m%d"):
            dates = _parse_digits(values, date_format)
            if dates is not None and not dates.hasnans and is_more_even(dates.to_numpy("datetime64[D]"), values):
                return dates
        return None
    return _parse_digits(values, _COMPACT_FORMATS[digit_count]) if digit_count in _COMPACT_FORMATS else None


def _parse_digits(values: np.ndarray, date_format: str) -> pd.Series | None:
    has_seconds = date_format.endswith("%S")
    if not has_seconds and (values % 1).any():
        return None

    def convert_to_dates(numbers: np.ndarray) -> pd.Series:
        text = pd.Series(numbers.astype(np.int64)).astype("str")
        dates = pd.to_datetime(text, format=date_format, errors="coerce")
        # The parser accepts fields of one digit, and leap seconds.
        is_valid = dates.dt.year.between(1900, 2099) & (text.str.len() == len(_FORMAT_EXAMPLE.strftime(date_format)))
        return dates.where(is_valid & ~(has_seconds & (numbers % 100 >= 60)))

    for numbers in (values[:_SAMPLE_SIZE], values):
        dates = convert_to_dates(numbers)
        if dates.isna().mean() > _MAX_INVALID_FRACTION:
            return None
    return dates + pd.to_timedelta(np.round(values % 1, 2), unit="s") if has_seconds else dates


def is_more_even(times: np.ndarray, other_times: np.ndarray) -> bool:
    """Return whether the largest step of `times`, relative to the median step, is well below that of `other_times`."""

    def compute_step_ratio(values: np.ndarray) -> float:
        steps = np.diff(np.unique(values.astype(float)))
        return steps.max() / np.median(steps) if len(steps) else 1.0

    return 1.5 * compute_step_ratio(times) < compute_step_ratio(other_times)


def parse_dates(column: pd.Series, date_order: str | None, row_pairs: RowPairs) -> Timestamps:
    """Parse a column of text. `row_pairs` are the consecutive samples, whose intervals decide the field order."""
    text = column
    sample = column.iloc[:: len(column) // _SAMPLE_SIZE + 1]
    for pattern, replacement in _REWRITE_RULES:
        if sample.str.count(pattern).any():
            text = text.str.replace(pattern, replacement, regex=True)
            sample = sample.str.replace(pattern, replacement, regex=True)
    with warnings.catch_warnings(action="ignore"):  # pandas warns of match groups, and of parsing cell by cell
        if text.str.contains(_ZONE_NAME).any():
            text = _replace_zone_names(text)
        has_offset = text.str.contains(_UTC_OFFSET)
        reject_cells(column, has_offset != has_offset.iloc[0], "differs from the first row in having a UTC offset")
        is_ambiguous = text.str.match(_AMBIGUOUS_DATE).to_numpy()
        if not is_ambiguous.any():
            return Timestamps(_parse_unambiguous_dates(column, text), has_offset.iloc[0])
        times = _parse_unambiguous_dates(column, text.str.replace(_AMBIGUOUS_DATE, _PLACEHOLDER_DATE, regex=True))
    date_fields = text.str.replace(_AMBIGUOUS_DATE + ".*", r"\1 \2 \3", regex=True).where(is_ambiguous)
    return Timestamps(_resolve_date_order(column, date_fields, times, date_order, row_pairs), has_offset.iloc[0])


def _parse_unambiguous_dates(column: pd.Series, text: pd.Series) -> pd.Series:
    dates = pd.to_datetime(text, utc=True, errors="coerce")
    has_other_format = dates.isna()  # unlike the first row, as a whole second is among fractional ones
    if has_other_format.any():
        other_dates = pd.to_datetime(text[has_other_format], utc=True, errors="coerce", format="mixed")
        dates = dates.dt.as_unit("us").fillna(other_dates.dt.as_unit("us"))
    reject_cells(column, dates.isna(), "is not a date or a time")
    return dates.dt.tz_localize(None)


def _resolve_date_order(
    column: pd.Series, date_fields: pd.Series, times: pd.Series, date_order: str | None, row_pairs: RowPairs
) -> pd.Series:
    """Move `times` from the placeholder date to the dates of `date_fields`, in the one order that is plausible."""
    date_indices, unique_dates = pd.factorize(date_fields)
    unique_fields = np.array([date.split() for date in unique_dates], int)
    candidates = {}
    for order in [date_order] if date_order else _DATE_FIELDS:
        fields = pd.DataFrame(unique_fields, columns=_DATE_FIELDS[order])
        century = np.select([fields["year"] < 69, fields["year"] < 100], [2000, 1900])
        is_in_range = (fields["month"] <= 12) & (fields["day"] <= 31)
        dates = pd.to_datetime(fields.assign(year=fields["year"] + century), errors="coerce").where(is_in_range)
        shifts = np.append((dates - pd.Timestamp(_PLACEHOLDER_DATE)).to_numpy(), np.timedelta64(0, "s"))
        candidates[order] = times + shifts[date_indices]  # index -1, of an unambiguous date, has no shift

    best_order = min(candidates, key=lambda order: candidates[order].isna().sum())
    reject_cells(column, candidates[best_order].isna(), f"is not a date in the {best_order} order of the column")
    steps = {
        order: row_pairs.compute_steps(dates.to_numpy()) for order, dates in candidates.items() if not dates.hasnans
    }
    penalties = {order: _compute_penalties(steps[order]) for order in steps}
    orders = [order for order in steps if penalties[order] == min(penalties.values())]
    require(
        all(np.array_equal(steps[order], steps[orders[0]]) for order in orders),
        f"column {column.name!r}: {column.iloc[0]!r} has an ambiguous order of day, month and year; "
        f"set data.date_order to {' or '.join(orders)}",
    )
    return candidates[orders[0]]


def _compute_penalties(steps: np.ndarray) -> tuple[int, bool]:
    """Return the count of steps against the main direction, and whether a year passes among steps below a day."""
    days = steps / np.timedelta64(1, "D")
    if not len(days):
        return 0, False
    reversal_count = min(np.count_nonzero(days > 0), np.count_nonzero(days < 0))
    return int(reversal_count), bool(np.abs(days).min() < 1 and np.abs(days).max() > 364)


def _replace_zone_names(text: pd.Series) -> pd.Series:
    """Rewrite suffixes such as `GMT+1` and `CEST` as ISO offsets. dateutil would invert or ignore them."""
    zone_names = text.str.extract(_ZONE_NAME)[1].str.replace(" ", "").fillna("")
    offsets = {"": ""}
    abbreviations = set()
    for name in filter(None, zone_names.unique()):
        if match := re.fullmatch(r"(?:GMT|UTC)([+-])(\d\d?):?(\d\d)?", name):
            offsets[name] = f"{match[1]}{match[2]:0>2}:{match[3] or '00'}"
        else:
            abbreviations.add(name)
    if abbreviations <= {"GMT", "UTC"}:
        offsets |= dict.fromkeys(abbreviations, "+00:00")
    elif len(abbreviations) == 1:  # a constant offset does not change the intervals
        offsets |= dict.fromkeys(abbreviations, "")
    else:
        offsets |= _look_up_abbreviations(abbreviations, str(text.name))
    return text.str.replace(_ZONE_NAME, r"\1", regex=True) + zone_names.map(offsets)


def _look_up_abbreviations(abbreviations: set[str], column_name: str) -> dict[str, str]:
    """Return the offsets of a zone that has these winter and summer abbreviations. Only their difference matters."""
    for zone in map(zoneinfo.ZoneInfo, sorted(zoneinfo.available_timezones())):
        seasons = [datetime(2020, month, 1, tzinfo=zone) for month in (1, 7)]
        if {season.tzname() for season in seasons} == abbreviations:
            return {str(season.tzname()): season.strftime("%:z") for season in seasons}
    raise LatentDriftError(
        f"column {column_name!r} mixes the time zones {sorted(abbreviations)}; write UTC offsets such as +01:00"
    )


def convert_to_utc(column: pd.Series, local_times: pd.Series, timezone: str, sequence_ids: np.ndarray) -> pd.Series:
    """Interpret `local_times` in `timezone`. The order of each sequence's rows resolves a repeated hour."""
    zone = zoneinfo.ZoneInfo(timezone)
    wall_clock = pd.DatetimeIndex(local_times)
    does_not_exist = wall_clock.tz_localize(zone, ambiguous=np.ones(len(column), bool), nonexistent="NaT").isna()
    reject_cells(column, does_not_exist, f"does not exist in data.timezone={timezone}; is the clock in another zone?")
    utc_times = wall_clock.tz_localize(zone, ambiguous="NaT").tz_convert(None).to_numpy(copy=True)
    for sequence_id in np.unique(sequence_ids[np.isnat(utc_times)]):
        row_indices = np.flatnonzero(sequence_ids == sequence_id)
        if np.sign(np.diff(wall_clock.asi8[row_indices])).sum() < 0:  # newest first
            row_indices = row_indices[::-1]
        try:
            utc_times[row_indices] = wall_clock[row_indices].tz_localize(zone, ambiguous="infer").tz_convert(None)
        except ValueError:
            reject_cells(
                column,
                np.isnat(utc_times) & (sequence_ids == sequence_id),
                f"occurs twice in data.timezone={timezone}, and the rows do not show which is meant; "
                "write UTC offsets such as +01:00",
            )
    return pd.Series(utc_times)
