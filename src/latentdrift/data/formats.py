"""Read a table from a file of any supported format."""

from pathlib import Path
from typing import Any

import pandas as pd
lazy from pyarrow.parquet import read_metadata

from latentdrift import limits
from latentdrift.data.array_files import read_array_file
from latentdrift.data.cells import BLANK_TOKENS
from latentdrift.data.extra_rows import reject_repeated_header
from latentdrift.data.layout import SAMPLE_ROW_COUNT, find_layout
from latentdrift.data.table import ColumnRequest, Table, require_table_size
from latentdrift.data.text_files import read_text_file
from latentdrift.errors import LatentDriftError, require
from latentdrift.settings.data import FileSettings


def read_table(path: Path, settings: FileSettings, request: ColumnRequest) -> Table:
    byte_count = path.stat().st_size
    require(byte_count, "the file is empty")
    require(byte_count <= limits.FILE_BYTES, f"the file has {byte_count:,} bytes; the limit is {limits.FILE_BYTES:,}")
    try:
        match path.suffix.lower():
            case ".xlsx" | ".xlsm" | ".xlsb" | ".xls" | ".ods":
                table = Table(_read_workbook(path, settings, request))
            case ".parquet" | ".pq":
                table = Table(_read_parquet(path))
            case ".mat" | ".npy" | ".npz":
                table = Table(read_array_file(path, request.names, settings.transpose))
            case _:
                table = read_text_file(path, settings, request)
    except LatentDriftError:
        raise
    except Exception as error:  # each library has its own exception types for a corrupt file
        raise LatentDriftError(f"cannot be read as a table: {' '.join(str(error).split())}") from error
    require_table_size(*table.frame.shape)
    table.frame.columns = pd.Index([str(name).strip() for name in table.frame.columns])
    reject_repeated_header(table.frame)
    return table


def _read_workbook(path: Path, settings: FileSettings, request: ColumnRequest) -> pd.DataFrame:
    sheet = _read_sheet(path, settings.sheet)
    layout = find_layout(sheet.head(SAMPLE_ROW_COUNT).to_numpy().tolist(), request.names, settings)
    names = layout.get_column_names(sheet.shape[1])
    identifier_indices = request.find_identifier_columns(names)
    frame = sheet.iloc[layout.data_start :].reset_index(drop=True)
    for index in set(range(len(names))) - identifier_indices:
        frame[index] = frame[index].mask(frame[index].isin(BLANK_TOKENS))
    return frame.infer_objects().set_axis(names, axis=1)


def _read_sheet(path: Path, sheet_key: Any) -> pd.DataFrame:
    """Return the cells with their own types. `sheet_key` is a name, or else an index; None selects the only sheet."""
    with pd.ExcelFile(path, engine="calamine") as workbook:
        sheet_names = workbook.sheet_names
        if sheet_key is None:
            selected_names = sheet_names
        elif str(sheet_key) in sheet_names:
            selected_names = [str(sheet_key)]
        else:
            require(
                sheet_key in range(len(sheet_names)), f"data.sheet is {sheet_key!r}, but the sheets are {sheet_names}"
            )
            selected_names = [sheet_names[sheet_key]]
        sheets = pd.read_excel(
            workbook, selected_names, header=None, dtype=object, keep_default_na=False, na_values=[""]
        )
    filled_names = [name for name, sheet in sheets.items() if sheet.size]
    require(filled_names, "the sheet is empty")
    require(len(filled_names) == 1, f"the workbook has the sheets {filled_names}; select one with data.sheet")
    return sheets[filled_names[0]]


def _read_parquet(path: Path) -> pd.DataFrame:
    metadata = read_metadata(path)
    require_table_size(metadata.num_rows, metadata.num_columns)
    frame = pd.read_parquet(path)
    if isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex) and frame.index.name is None:
        frame = frame.rename_axis("time")
    return frame.reset_index(drop=not any(frame.index.names))
