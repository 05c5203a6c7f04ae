"""Reject rows that are not samples: a repeated header, a summary at the end, and a truncated last row."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from latentdrift.data.cells import is_value
from latentdrift.data.table import Table
from latentdrift.errors import LatentDriftError, require

REPEATED_HEADER_PROBLEM = (
    "repeats the header, so the file joins several logs; save each log as its own file and list them in data.path, "
    "or delete the repeated header if one log continues there with the same column order"
)
MAX_SUMMARY_ROW_COUNT = 5

_MIN_SAMPLE_COUNT = 10  # above a summary
_SUM_TOLERANCE = 1e-3  # relative, for a total that was rounded


def reject_repeated_header(frame: pd.DataFrame) -> None:
    """Raise for a row that holds at least half of the column names, in any order."""
    columns = [column for name, column in frame.items() if not is_value(name)]
    if not columns or not all(pd.api.types.is_string_dtype(column.dtype) for column in columns):
        return
    names = [column.name for column in columns]
    match_counts = np.sum([column.isin(names).to_numpy() for column in columns], axis=0)
    is_header = 2 * match_counts >= len(columns)
    require(not is_header.any(), f"row {is_header.argmax()} {REPEATED_HEADER_PROBLEM}")


def reject_truncated_row(table: Table, row_count: int, row_range: list[int] | None) -> None:
    """Raise if `row_range` selects a truncated last row. `row_count` is the count that `data.rows` refers to."""
    start, stop = row_range or (0, row_count)
    require(
        not table.is_truncated or stop < row_count,
        f"row {row_count - 1} has no line ending and is shorter than the rows above it, so the file seems truncated; "
        f"set data.rows=[{start},{row_count - 1}] to omit the row, or add a line ending if it is complete",
    )


def reject_summary_rows(table: Table, frame: pd.DataFrame, signals: Iterable[np.ndarray], *, has_clock: bool) -> None:
    """Raise if the last rows seem to be statistics. `signals` are the values of the selected columns of `frame`."""
    if not has_clock and (summary_row_count := _count_separated_rows(table)):
        evidence = "follow a blank line"
    elif _ends_with_totals(signals):
        summary_row_count, evidence = 1, "hold the column sums"
    else:
        return
    filled_indices = np.flatnonzero(frame.notna().any(axis=1))
    raise LatentDriftError(
        f"the rows from {filled_indices[-summary_row_count]} to the end {evidence}, so they may be a summary; delete "
        f"them or set data.rows=[0,{filled_indices[-summary_row_count - 1] + 1}] if so, "
        f"or data.rows=[0,{len(frame)}] if they are samples"
    )


def _count_separated_rows(table: Table) -> int:
    """Return the count of the few last rows that a blank line or the only empty rows separate from the others."""
    filled_indices = np.flatnonzero(table.frame.notna().any(axis=1))
    gap_indices = np.flatnonzero(np.diff(filled_indices) > 1)
    row_count = len(filled_indices) - gap_indices[0] - 1 if len(gap_indices) else table.last_block_row_count
    is_summary = row_count <= MAX_SUMMARY_ROW_COUNT and len(filled_indices) - row_count >= _MIN_SAMPLE_COUNT
    return int(row_count) if is_summary else 0


def _ends_with_totals(signals: Iterable[np.ndarray]) -> bool:
    """Return whether each last value is the sum of its column, and one is also outside the range of its column."""
    has_outlier = False
    for values in signals:
        if len(values) <= _MIN_SAMPLE_COUNT or np.isnan(values[-1]):
            continue
        samples, total = np.nan_to_num(values[:-1]), values[-1]
        if not np.isclose(total, samples.sum(), rtol=_SUM_TOLERANCE):
            return False
        has_outlier |= not samples.min() <= total <= samples.max()
    return has_outlier
