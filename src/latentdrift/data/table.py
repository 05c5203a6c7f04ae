"""The result of reading a file, before its columns have roles."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import pandas as pd

from latentdrift import limits
from latentdrift.data.cells import find_column
from latentdrift.errors import require


class Table(NamedTuple):
    frame: pd.DataFrame  # columns that are not plain numbers stay text
    decimal: str | None = None  # the decimal mark that the leading rows imply
    last_block_row_count: int = 0  # the rows after a blank line near the end of a text file, which `frame` omits
    is_truncated: bool = False  # whether a text file ends inside its last row


class ColumnRequest(NamedTuple):
    """What a reader needs to know of the columns that will be selected."""

    names: Collection[str]  # they identify the header row, or the arrays of an archive
    identifier_keys: Collection[Any]  # group and tag columns, in which `1.10` is not `1.1` and `NA` is not blank

    def find_identifier_columns(self, names: Sequence[str]) -> set[int]:
        return {index for key in self.identifier_keys if (index := find_column(names, key)) is not None}


def reject_wide_matrix(description: str, row_count: int, column_count: int) -> None:
    require(
        column_count <= row_count,
        f"{description} has {row_count} rows and {column_count} columns; set data.transpose=true if each column is a "
        "sample, or data.transpose=false if each row is",
    )


def require_table_size(row_count: int, column_count: int) -> None:
    for unit, count, limit in (
        ("rows", row_count, limits.ROWS),
        ("columns", column_count, limits.COLUMNS),
        ("cells", row_count * column_count, limits.CELLS),
    ):
        require(count <= limit, f"the file has {count:,} {unit}; the limit is {limit:,}")
