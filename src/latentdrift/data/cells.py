"""Classify single cells, match column names, and report invalid cells."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from latentdrift.errors import LatentDriftError, require

BLANK_TOKENS = ("", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None")
TIME_OF_DAY_PATTERN = r"(\d+):(\d\d)(?::(\d\d))?([.,]\d+)?(?: ?([AaPp])[Mm])?"

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR = r"(\d{4}|\d\d)"
_DATE_FORMS = (
    r"\d{4}[./-]\d\d?[./-]\d\d?",
    r"(19|20)\d\d-\d\d",
    rf"\d\d?[./-]\d\d?[./-]{_YEAR}",
    rf"\d\d?\.?[ /-][^\W\d]{{3,9}}\.?,?[ /-]{_YEAR}",
    rf"{_MONTH} \d\d?,?[ -]{_YEAR}",
    rf"{_MONTH}[ -]\d{{4}}",
    r"\d{4}年\d\d?月\d\d?日",
)
_DATE = re.compile(rf"([a-z]{{2,9}}\.?,? )?({'|'.join(_DATE_FORMS)})(?P<time>[ T,_]+\d.*)?", re.IGNORECASE)
_OTHER_TIMESTAMP_FORMS = (
    r"\d{8}[T _]\d{4}",  # 20240313T2000
    rf"(\w{{3}} )?{_MONTH} +\d\d? \d\d?:\d\d",  # Wed Mar 13 20:00
    r"\d\d?[./-]\d\d?\.? +\d\d?:\d\d",  # 03/13 20:00
    r"\d\d?:[\d:.]+ \d+[./-]\d",  # 20:00 13/03/2024
    r"\d+ days? \d+:\d\d",  # 0 days 20:00
)
_OTHER_TIMESTAMP = re.compile("|".join(_OTHER_TIMESTAMP_FORMS), re.IGNORECASE)
_TIME_OF_DAY = re.compile(TIME_OF_DAY_PATTERN)
_NUMERIC = re.compile(r"[-+−]?([.,]?\d[\d.,:/\s'’+-]*(e[-+]?\d+)?\s?%?|inf(inity)?)", re.IGNORECASE)
_TIME_UNIT = r"(s|ms|us|μs|ns|min|h|secs?|(milli|micro|nano)?seconds?|millis|micros|minutes|hours|days|sekunden)"
_CLOCK_NAME = re.compile(
    r"(.*\.)?(abs(olute)?|rel(ative)?|sim(ulation)?|sys(tem)?|sample|log|test|gps|utc|local|unix|epoch|elapsed)?"
    rf"(t|ts|time|(time)?stamp|elapsed|epoch|unix|clock|zeit|temps|tiempo|tijd|tid)(/?(in)?{_TIME_UNIT})?"
    rf"|(?!(s|h|us|min)$){_TIME_UNIT}"
)
_MAX_QUOTED_LENGTH = 40


def is_blank(cell: Any) -> bool:
    return pd.isna(cell) or str(cell).strip() in BLANK_TOKENS


def is_value(cell: Any) -> bool:
    """Return whether `cell` is a number, a date or a time, as opposed to a name."""
    return bool(_NUMERIC.fullmatch(str(cell).strip()) or classify_time_cell(cell))


def classify_time_cell(cell: Any) -> str | None:
    """Return `timestamp`, `date` or `time_of_day`, or None if `cell` has none of these forms."""
    text = str(cell).strip()
    if match := _DATE.fullmatch(text):
        return "timestamp" if match["time"] else "date"
    if _TIME_OF_DAY.fullmatch(text):
        return "time_of_day"
    return "timestamp" if _OTHER_TIMESTAMP.match(text) else None


def normalise_name(name: Any) -> str:
    """Remove letter case, accents, spacing and underscores from a column name."""
    characters = unicodedata.normalize("NFKD", str(name)).casefold()
    return "".join(char for char in characters if not (unicodedata.combining(char) or char.isspace() or char == "_"))


def normalise_name_without_unit(name: Any) -> str:
    return re.sub(r"[\[(].*[\])]$", "", normalise_name(name))


def is_clock_name(name: Any) -> bool:
    """Return whether `name` denotes the time of a sample, as `t_s` does and `residence_time` or `T` does not."""
    if re.fullmatch(r"T[A-Za-z]?(\W.*)?", str(name)):  # also a temperature
        return bool(re.fullmatch(rf"t\W{_TIME_UNIT}\W?", normalise_name(name)))
    return bool(_CLOCK_NAME.fullmatch(normalise_name_without_unit(name)))


def find_column(names: Sequence[str], key: Any) -> int | None:
    """Return the index of the column that `key` gives as an index, an exact name or a normalised name."""
    if isinstance(key, int) and 0 <= key < len(names):
        return key
    comparisons = (
        (str, str(key)),
        (normalise_name, normalise_name(key)),
        (normalise_name_without_unit, normalise_name(key)),
    )
    for normalise, expected_name in comparisons:
        indices = [index for index, name in enumerate(names) if normalise(name) == expected_name]
        require(len(indices) < 2, f"several columns match {key!r}, at the indices {indices}; select one by its index")
        if indices:
            return indices[0]
    return None


def reject_cells(column: pd.Series, is_invalid: ArrayLike, problem: str) -> None:
    """Raise an error for the first invalid cell, if any. The index of `column` holds the row numbers."""
    is_invalid = np.asarray(is_invalid)
    if not is_invalid.any():
        return
    index = int(is_invalid.argmax())
    cell = column.iloc[index]
    description = "a blank" if is_blank(cell) else repr(str(cell)[:_MAX_QUOTED_LENGTH])
    raise LatentDriftError(f"row {column.index[index]}, column {column.name!r}: {description} {problem}")
