"""Result tables, with one row for each row of the data."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from latentdrift.errors import require
from latentdrift.series import Series

type Column = tuple[str, np.ndarray | None]  # a name and its values; None omits the column

_CHUNK_ROW_COUNT = 50_000
_FORMULA_START_PATTERN = r"^(?![-+]?[\d.,]+$)(?=[-+=@\t\r])"


def build_channel_columns(channel_names: Sequence[str], **values_by_suffix: np.ndarray | None) -> list[Column]:
    """Return a column for each channel and suffix: `(["a"], _pred=x)` gives `a_pred`, and `_=x` gives `a`."""
    return [
        (f"{name}{suffix.rstrip('_')}", values[:, index])
        for index, name in enumerate(channel_names)
        for suffix, values in values_by_suffix.items()
        if values is not None
    ]


def build_row_table(series: Series, columns: Iterable[Column]) -> pd.DataFrame:
    """Return the time and group columns of `series`, followed by `columns`, in the row order of its files."""
    all_columns = _list_columns(series, columns)
    row_order = series.source_order
    arrays = {name: values.astype(np.int8) if values.dtype == bool else values for name, values in all_columns}
    return pd.DataFrame({name: values[row_order] for name, values in arrays.items()}, copy=False)


def _list_columns(series: Series, columns: Iterable[Column]) -> list[tuple[str, np.ndarray]]:
    all_columns = [*series.labels.items(), *((name, values) for name, values in columns if values is not None)]
    name, count = Counter(name for name, _ in all_columns).most_common(1)[0]
    require(count == 1, f"two result columns would be named {name!r}; rename that column in the data")
    return all_columns


def build_interval_table(series: Series, intervals: Sequence[np.ndarray]) -> pd.DataFrame:
    """Return the first and the last row of each interval of `series`, as indices into its `build_row_table`."""
    table_indices = np.argsort(np.arange(len(series))[series.source_order])
    return pd.DataFrame([table_indices[rows[[0, -1]]] for rows in intervals], columns=["from row", "to row"])


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` as UTF-8. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    with path.open("wb") as file:
        _write_frame(frame, file)


def format_csv_rows(series: Series, columns: Iterable[Column], *, include_header: bool) -> bytes:
    """Return the rows of `build_row_table` as `write_csv` writes them, without its fixed cost for each column."""
    names, arrays = zip(*_list_columns(series, columns), strict=True)
    indices_by_dtype = defaultdict(list)
    for index, values in enumerate(arrays):
        indices_by_dtype[values.dtype].append(index)
    cells = np.empty((len(arrays), len(series)), object)
    for dtype, indices in indices_by_dtype.items():
        values = np.concatenate([arrays[index] for index in indices])
        if dtype.kind in "biuf":
            numbers = pa.array(values.astype(np.int8) if dtype.kind == "b" else values, from_pandas=True)
            texts = numbers.cast(pa.string()).to_pylist()
        else:
            texts = [re.sub(_FORMULA_START_PATTERN, "'", str(value)) for value in values]
        cells[indices] = np.array(texts, object).reshape(len(indices), -1)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(cells.T.tolist())
    return (_format_header(names) if include_header else b"") + text.getvalue().encode()


def _format_header(names: Iterable[str]) -> bytes:
    header = io.StringIO()
    csv.writer(header, lineterminator="\n").writerow(_escape_formulas(pd.Index(names)))
    return header.getvalue().encode()


def _write_frame(frame: pd.DataFrame, file: BinaryIO) -> None:
    file.write(_format_header(frame.columns))
    for start in range(0, len(frame), _CHUNK_ROW_COUNT):
        arrays, needs_quoting = [], False
        for _, column in frame.iloc[start : start + _CHUNK_ROW_COUNT].items():
            if not pd.api.types.is_numeric_dtype(column):
                column = _escape_formulas(column)
                needs_quoting |= bool(column.str.contains('[,"\r\n]').any())
            arrays.append(pa.array(column, from_pandas=True))
        table = pa.table(arrays, names=[str(index) for index in range(len(arrays))])
        quoting_style = "needed" if needs_quoting else "none"
        pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False, quoting_style=quoting_style))


def _escape_formulas[T: (pd.Series, pd.Index)](values: T) -> T:
    return values.astype("str").str.replace(_FORMULA_START_PATTERN, "'", regex=True)
