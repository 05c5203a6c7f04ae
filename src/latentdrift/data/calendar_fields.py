"""Recognise and parse a clock that has one column for each of year, month, day, hour, minute and second."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from latentdrift.data.cells import normalise_name_without_unit, reject_cells
from latentdrift.data.numbers import NumberFormat, parse_numbers
from latentdrift.errors import require

_FIELD_NAME_PATTERNS = {
    "year": "year|yr|yy|yyyy|jahr",
    "month": "month|mon?|mm|monat",
    "day": "day|dy|dd|tag",
    "hour": "hour|hr|hh|stunde",
    "minute": "minute|min|mn|mm",
    "second": "second|sec|ss|sekunde",
}
_FIELD_RANGES = {"year": (0, 9999), "month": (1, 12), "day": (1, 31), "hour": (0, 24), "minute": (0, 59)}


def find_calendar_columns(names: Sequence[str], used_indices: Collection[int] = ()) -> list[int]:
    """Return the indices of the year, the month and each consecutive finer field, or none without the first two."""
    unused_names = {
        index: normalise_name_without_unit(name) for index, name in enumerate(names) if index not in used_indices
    }
    indices = []
    for pattern in _FIELD_NAME_PATTERNS.values():
        index = next((index for index, name in unused_names.items() if re.fullmatch(pattern, name)), None)
        if index is None:
            break
        indices.append(index)
        del unused_names[index]  # the first `mm` is the month, and the second is the minute
    return indices if len(indices) >= 2 else []


def has_calendar_fields(columns: list[pd.Series]) -> bool:
    return len(columns) > 2 or bool(find_calendar_columns([str(column.name) for column in columns]))


def parse_calendar_fields(columns: list[pd.Series], number_format: NumberFormat) -> pd.Series:
    """Return the wall-clock times. Unless their names identify all `columns`, the order is year, month, day, …."""
    require(len(columns) <= len(_FIELD_NAME_PATTERNS), "data.time takes at most six columns, from year to second")
    named_indices = find_calendar_columns([str(column.name) for column in columns])
    if len(named_indices) == len(columns):
        columns = [columns[index] for index in named_indices]
    fields = {"day": np.ones(len(columns[0]))}
    for field, column in zip(_FIELD_NAME_PATTERNS, columns, strict=False):
        values = fields[field] = parse_numbers(column, number_format)
        minimum, maximum = _FIELD_RANGES.get(field, (0, 60))
        is_valid = (minimum <= values) & (values <= maximum)
        if field in ("year", "month", "day"):
            is_valid &= values % 1 == 0
        reject_cells(column, ~is_valid, f"is not a valid {field}; data.time takes year, month, day, hour, … in order")
    fields["year"] += np.select([fields["year"] < 69, fields["year"] < 100], [2000, 1900])
    times = pd.to_datetime(pd.DataFrame(fields, index=columns[0].index), errors="coerce")
    reject_cells(columns[:3][-1], times.isna(), "is not a valid date with the year and the month of its row")
    return times.rename(columns[-1].name)
