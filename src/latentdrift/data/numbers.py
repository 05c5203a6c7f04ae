"""Parse columns of numbers, with their decimal marks, digit grouping, units and missing-value codes."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from latentdrift.data.cells import BLANK_TOKENS, reject_cells

logger = logging.getLogger(__name__)

NUMBER_START_PATTERN = r"[-+−]?[.,]?\d"

_DECIMAL_MARKS = {"point": ".", "comma": ","}
_NUMBER_PATTERNS = {
    decimal: rf"[-+]?(\d*|[1-9]\d{{0,2}}([{grouping} '’]\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?"
    for decimal, mark, grouping in (("point", ".", ","), ("comma", ",", "."))
}
_NUMBER_REGEXES = {decimal: re.compile(pattern) for decimal, pattern in _NUMBER_PATTERNS.items()}
_AMBIGUOUS_PATTERN = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # 1,125 has either a decimal comma or a thousands separator
_NUMBER_WITH_UNIT = re.compile(
    r"(?P<number>[-+]?[\d.,'’ ]*\d([eE][-+]?\d+)?)(?P<unit> ?([%‰°]|[^\W\d_])[^\s\d]*| [^\W\d_]\S*)?"
)
_BOOLEAN_VALUES = {"true": 1, "false": 0, "on": 1, "off": 0, "yes": 1, "no": 0, "open": 1, "closed": 0}
_MISSING_ADVICE = "if it marks a missing value, list it in data.missing"
_CONVENTIONAL_CODE = re.compile(r"-?9{2,}(\.9*|\.0)|-?3276[78]\.0|65535\.0|-[12]0{2,}\.0")
_DECIMAL_SAMPLE_SIZE = 2_000
_MAX_AMBIGUOUS_CELLS_PER_VOTE = 10


class NumberFormat(NamedTuple):
    decimal: str | None = None  # data.decimal
    file_decimal: str | None = None  # inferred from all columns, for a column that is ambiguous on its own
    missing_codes: Sequence[Any] = ()


def infer_decimal(cells: Iterable[str]) -> str | None:
    """Return `point` or `comma` by a vote of the cells that are valid with one mark only; None if undecided."""
    votes: Counter[str] = Counter()
    ambiguous_comma_count = 0
    for cell in cells:
        number = cell.strip(" %").replace("−", "-")
        valid_marks = [decimal for decimal, regex in _NUMBER_REGEXES.items() if regex.fullmatch(number)]
        if len(valid_marks) == 1 and number.strip(".,"):
            votes[valid_marks[0]] += 1
        elif valid_marks and "," in number:
            ambiguous_comma_count += 1
    if votes["comma"] > votes["point"]:
        return "comma"
    # A stray point must not turn a column of three decimals into thousands.
    return "point" if votes["point"] * _MAX_AMBIGUOUS_CELLS_PER_VOTE > ambiguous_comma_count else None


def is_number(cell: Any) -> bool:
    """Return whether `cell` is a number with either decimal mark, and optionally a unit."""
    match = _NUMBER_WITH_UNIT.fullmatch(" ".join(str(cell).replace("−", "-").split()))
    return match is not None and any(regex.fullmatch(match["number"]) for regex in _NUMBER_REGEXES.values())


def contains_numbers(column: pd.Series) -> bool:
    """Return whether any cell of a text column is a number, with at most a symbol before it and a unit after it."""
    number = "|".join(_NUMBER_PATTERNS.values())
    unit = r" ?[^\d\s./:-][^\d\s]*| [^\d\s]\S*|-"
    text = column.dropna().astype("str").str.replace("[\xa0\u202f]", " ", regex=True)
    text = text.str.strip().str.lstrip("<>~$€£('− ")
    return bool((text.str.match(NUMBER_START_PATTERN) & text.str.fullmatch(f"({number})({unit})?")).any())


def parse_numbers(column: pd.Series, number_format: NumberFormat) -> np.ndarray:
    """Return `column` as floats, with NaN for blanks and missing-value codes."""
    if pd.api.types.is_numeric_dtype(column):
        values = column.to_numpy(float, na_value=np.nan, copy=True)
    else:
        values = _parse_mixed_cells(column, number_format)
    if number_format.missing_codes:
        numeric_codes = pd.to_numeric(pd.Series(number_format.missing_codes, dtype=object), errors="coerce")
        values[np.isin(values, numeric_codes)] = np.nan
    reject_cells(column, np.isinf(values), "is not finite")
    return values


def _parse_mixed_cells(column: pd.Series, number_format: NumberFormat) -> np.ndarray:
    values = np.full(len(column), np.nan)
    is_text = np.ones(len(column), bool)
    if column.dtype == object:  # cells that are already numbers must not pass through text, which implies a point
        is_text = np.array([not pd.api.types.is_number(cell) for cell in column.to_numpy()], bool)
        values[~is_text] = column[~is_text].to_numpy(float)
    cells, row_indices = column[is_text], np.flatnonzero(is_text)
    text = cells.astype("str").fillna("").str.strip()
    is_code = text.isin(list(map(str, number_format.missing_codes))).to_numpy()
    is_present = ~(is_code | text.isin(BLANK_TOKENS).to_numpy())
    starts_with_number = text.str.match(NUMBER_START_PATTERN).to_numpy()

    is_numeric = is_present & starts_with_number
    values[row_indices[is_numeric]] = _parse_text(cells[is_numeric], text[is_numeric], number_format)
    is_word = is_present & ~starts_with_number
    if is_word.any():
        has_status_code = (is_code & ~starts_with_number).any()
        values[row_indices[is_word]] = _parse_words(cells[is_word], values[~np.isnan(values)], has_status_code)
    return values


def _parse_words(cells: pd.Series, other_values: np.ndarray, has_status_code: bool) -> np.ndarray:
    """Return 0 or 1 for the words of a two-state column, and NaN for the status words of a historian.

    `has_status_code` says that the column contains a word of `data.missing`, and so reports faults in words.
    """
    words = cells.astype("str").str.strip()
    if np.isin(other_values, (0, 1)).all():  # among measurements, OPEN is a fault and not 1
        values = words.str.lower().map(_BOOLEAN_VALUES).to_numpy(float)
        is_invalid = np.isnan(values)
    else:
        values = np.full(len(words), np.nan)
        is_invalid = words.str.contains(r"\d").to_numpy() | (not has_status_code)
    reject_cells(cells, is_invalid, f"is not a number; {_MISSING_ADVICE}")
    if np.isnan(values).any():
        logger.warning("Column %r: reading the status words %s as missing too", cells.name, words.unique().tolist()[:5])
    return values


def _parse_text(cells: pd.Series, text: pd.Series, number_format: NumberFormat) -> np.ndarray:
    text = _remove_unit(cells, text.str.replace("−", "-").str.replace("[\xa0\u202f]", " ", regex=True))
    decimal = number_format.decimal or _resolve_decimal(cells, text, number_format.file_decimal)
    is_valid = text.str.fullmatch(_NUMBER_PATTERNS[decimal])
    reject_cells(cells, ~is_valid, f"is not a number with a decimal {decimal}; {_MISSING_ADVICE}")
    digits = text.str.replace(rf"[^-+\deE{_DECIMAL_MARKS[decimal]}]", "", regex=True).str.replace(",", ".")
    return digits.to_numpy(object).astype(float)


def _remove_unit(column: pd.Series, text: pd.Series) -> pd.Series:
    """Remove a suffix such as `%` or ` bar` that most cells have. All cells must then have it."""
    matches = [_NUMBER_WITH_UNIT.fullmatch(cell) for cell in text.head(20)]
    units = Counter(match["unit"].strip() if match and match["unit"] else "" for match in matches)
    unit = max(units, key=units.__getitem__, default="")
    if not unit:
        return text
    has_unit = text.str.fullmatch(rf".*\d ?{re.escape(unit)}")
    reject_cells(column, ~has_unit, f"is not a number in the unit {unit!r} of the other cells")
    return text.str.removesuffix(unit).str.rstrip()


def _resolve_decimal(column: pd.Series, text: pd.Series, file_decimal: str | None) -> str:
    """Return the decimal mark that the column's own cells imply, or else that of the file."""
    marked_cells = text[text.str.contains("[.,]")]
    column_decimal = infer_decimal(marked_cells.iloc[:: len(marked_cells) // _DECIMAL_SAMPLE_SIZE + 1])
    evidence = {column_decimal, file_decimal} - {None}
    if len(evidence) != 1:
        is_ambiguous = text.str.fullmatch(_AMBIGUOUS_PATTERN)
        if not evidence:
            is_ambiguous &= text.str.contains(",", regex=False)
        problem = "may have a decimal mark or a thousands separator; set data.decimal to comma or point"
        reject_cells(column, is_ambiguous, problem)
    return column_decimal or file_decimal or "point"


def detect_missing_code(values: np.ndarray) -> float | None:
    """Return a repeated minimum or maximum that is isolated from the other values, as a missing-value code is."""
    values = values[~np.isnan(values)]
    if not len(values):
        return None
    return next((float(extreme) for extreme in (values.min(), values.max()) if _is_isolated(extreme, values)), None)


def _is_isolated(extreme: float, values: np.ndarray) -> bool:
    other_values = values[values != extreme]
    repeat_count = len(values) - len(other_values)
    if extreme == 0 or repeat_count < 3:  # zero means "off"
        return False
    level_count = len(np.unique(other_values[:: len(other_values) // 2000 + 1]))
    if level_count < 8:  # the levels of a discrete signal are all isolated
        return False
    min_distance, decile_distance, max_distance = np.quantile(np.abs(other_values - extreme), [0, 0.1, 1])
    is_only_negative_integer = extreme < -1 and extreme == round(extreme) and other_values.min() >= 0
    if _CONVENTIONAL_CODE.fullmatch(str(extreme)) or is_only_negative_integer:
        return min_distance > max(0.5 * other_values.std(), 3 * (decile_distance - min_distance))
    return min_distance > 20 * (max_distance - min_distance)
