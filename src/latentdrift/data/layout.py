"""Locate the header and the first data row among the leading rows of a sheet or a text file."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import pandas as pd

from latentdrift.data.cells import classify_time_cell, is_blank, is_clock_name, is_value, normalise_name
from latentdrift.errors import require
from latentdrift.settings.data import FileSettings

logger = logging.getLogger(__name__)

SAMPLE_ROW_COUNT = 300
_MAX_INTEGER_ROW_FRACTION = 0.05


class Layout(NamedTuple):
    header_cells: Sequence[Any]  # empty if the columns have no names
    data_start: int  # the index of the first data row

    def get_column_names(self, column_count: int) -> list[str]:
        """Return the header's names, with the column index for each one that is absent."""
        names = ["" if pd.isna(cell) else str(cell).strip() for cell in self.header_cells]
        names += [""] * (column_count - len(names))
        return [name or str(index) for index, name in enumerate(names)]


class _Row(NamedTuple):
    cells: Sequence[Any]
    filled_cells: list[str]
    words: list[str]  # the filled cells that are neither values nor missing-value codes

    @property
    def value_count(self) -> int:
        return len(self.filled_cells) - len(self.words)


def find_layout(
    cell_rows: Sequence[Sequence[Any]],
    requested_names: Collection[str],
    settings: FileSettings,
    commented_headers: Sequence[Sequence[str]] = (),
) -> Layout:
    """Analyse the leading rows. A row that contains `requested_names` is the most likely header.

    `commented_headers` are the comments above the data that have one cell for each column.
    """
    missing_codes = set(map(str, settings.missing or ()))
    rows = [_classify_cells(cells, missing_codes) for cells in cell_rows]
    require(any(row.value_count for row in rows), "there are no rows of numbers")
    first_typical_index = _find_first_typical_row(rows)
    header_index = None if settings.header is False else _find_header(rows, first_typical_index, requested_names)
    headers = [] if settings.header is False else list(commented_headers)
    if header_index is not None:
        header_cells = _select_header([*headers, rows[header_index].cells], requested_names)
        return Layout(header_cells, _skip_metadata(rows, header_index, first_typical_index))
    if headers:
        first_row_index = next(index for index, row in enumerate(rows) if row.cells)
        return Layout(_select_header(headers, requested_names), first_row_index)
    if settings.header:
        return Layout(rows[first_typical_index].cells, first_typical_index + 1)
    if settings.header is None:
        _reject_ambiguous_first_row(rows[first_typical_index:])
    is_sample = [
        len(row.cells) == len(rows[first_typical_index].cells) and _has_time_cell_like(row, rows[first_typical_index])
        for row in rows[:first_typical_index]
    ]
    return Layout([], [*is_sample, True].index(True))


def _select_header(headers: Sequence[Sequence[Any]], requested_names: Collection[str]) -> Sequence[Any]:
    """Prefer a header with the requested names, then one with a clock, and then the one nearest to the data."""
    expected_names = set(map(normalise_name, requested_names))
    return max(
        reversed(headers),
        key=lambda cells: (len(expected_names & set(map(normalise_name, cells))), any(map(is_clock_name, cells))),
    )


def _classify_cells(cells: Sequence[Any], missing_codes: set[str]) -> _Row:
    filled_cells = [str(cell).strip() for cell in cells if not is_blank(cell)]
    return _Row(cells, filled_cells, [cell for cell in filled_cells if not (cell in missing_codes or is_value(cell))])


def _find_first_typical_row(rows: list[_Row]) -> int:
    """A title may contain numbers too, so data is recognised by the most frequent cell count and word count."""
    shape_counts = Counter((len(row.cells), len(row.words)) for row in rows if row.value_count)
    cell_count, word_count = max(shape_counts, key=lambda shape: (shape_counts[shape], shape[0], -shape[1]))
    return next(
        index
        for index, row in enumerate(rows)
        if row.value_count and len(row.cells) >= cell_count and len(row.words) <= word_count
    )


def _find_header(rows: list[_Row], first_typical_index: int, requested_names: Collection[str]) -> int | None:
    data_rows = rows[first_typical_index:]
    filled_count = max(len(row.filled_cells) for row in data_rows)
    cell_count = max(len(row.cells) for row in data_rows)
    expected_names = {normalise_name(name) for name in requested_names if not is_value(name)}
    priorities = {}
    for index, row in enumerate(rows[:first_typical_index]):
        if not row.words:
            continue
        if _has_time_cell_like(row, data_rows[0]):  # a sample with a status word, or a dated title
            continue
        match_count = len(expected_names & set(map(normalise_name, row.filled_cells)))
        # A header may leave one column unnamed. With two columns, that resembles a title unless it is the first.
        has_unnamed_index = is_blank(row.cells[0]) and len(row.filled_cells) == filled_count - 1
        names_most_columns = len(row.filled_cells) >= max(filled_count - 1, min(filled_count, 2))
        has_numbered_channels = row.value_count > 1 and all(map(str.isdigit, row.filled_cells[1:]))
        if match_count or has_unnamed_index or names_most_columns:
            priorities[index] = (
                match_count,
                min(len(row.filled_cells) + has_unnamed_index, filled_count),
                len(row.filled_cells) <= cell_count,
                not row.value_count or has_numbered_channels,
                all(later_row.filled_cells for later_row in rows[index:first_typical_index]),  # a title is set apart
                -index,  # names precede units
            )
    return max(priorities, key=priorities.__getitem__, default=None)


def _has_time_cell_like(row: _Row, typical_row: _Row) -> bool:
    cell_pairs = zip(row.cells, typical_row.cells, strict=False)
    return any(classify_time_cell(cell) and classify_time_cell(typical_cell) for cell, typical_cell in cell_pairs)


def _skip_metadata(rows: list[_Row], header_index: int, first_typical_index: int) -> int:
    """Return the index after the rows of units, descriptions and ranges that follow the header."""
    typical_row = rows[first_typical_index]
    data_start = header_index + 1
    for index in range(header_index + 1, first_typical_index):
        row = rows[index]
        if not row.filled_cells:
            continue
        is_repeated = row.filled_cells == rows[index + 1].filled_cells  # as a status is, while all sensors are down
        if is_repeated or not _is_metadata(row, typical_row):
            break
        logger.warning("Skipping the row %s below the header as metadata", row.filled_cells[:5])
        data_start = index + 1
    return data_start


def _is_metadata(row: _Row, typical_row: _Row) -> bool:
    if len(typical_row.cells) == 1 or not row.words:
        return False
    for cell, typical_cell in zip(row.cells, typical_row.cells, strict=False):
        if classify_time_cell(typical_cell):
            return not row.value_count or is_blank(cell) or not any(map(str.isdigit, str(cell)))
    return not is_value(row.cells[0]) and len(set(row.words)) > row.value_count


def _reject_ambiguous_first_row(rows: list[_Row]) -> None:
    """Raise if the first row may be channel numbers: it has increasing integers, and the later rows differ in form."""
    cells = rows[0].filled_cells
    later_rows = [row.filled_cells for row in rows[1:] if row.filled_cells]
    if len(cells) < max([2, *map(len, later_rows)]) or not all(map(str.isdecimal, cells)) or not later_rows:
        return
    steps = {later - earlier for earlier, later in pairwise(map(int, cells))}
    integer_row_count = sum(all(cell.lstrip("-").isdecimal() for cell in row) for row in later_rows)
    if steps == {1}:
        has_longer_cells = all(min(map(len, row)) > len(cells[-1]) for row in later_rows)
        is_ambiguous = integer_row_count < len(later_rows) or has_longer_cells
    else:  # a sample at time 0 often has round initial values
        is_increasing = min(steps) > 0 and int(cells[0]) > 0
        is_ambiguous = is_increasing and integer_row_count <= _MAX_INTEGER_ROW_FRACTION * len(later_rows)
    require(
        not is_ambiguous,
        f"the first row, {', '.join(cells[:5])}, may be names or data; set data.header=true if it names the columns, "
        "or data.header=false if it is a sample",
    )
