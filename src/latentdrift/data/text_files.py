"""Read delimited text, plain or compressed."""

import bz2
import gzip
import json
import logging
import lzma
import re
import warnings
from collections import Counter
from collections.abc import Callable
from itertools import islice, pairwise, takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd

from latentdrift import limits
from latentdrift.data.cells import BLANK_TOKENS, is_blank, is_value
from latentdrift.data.extra_rows import REPEATED_HEADER_PROBLEM
from latentdrift.data.layout import SAMPLE_ROW_COUNT, find_layout
from latentdrift.data.numbers import infer_decimal
from latentdrift.data.table import ColumnRequest, Table, reject_wide_matrix, require_table_size
from latentdrift.data.text_lines import (
    SEPARATORS,
    DataStream,
    has_comment_marker,
    has_row_names,
    is_comment,
    split_commented_header,
    split_line,
)
from latentdrift.errors import LatentDriftError, require
from latentdrift.settings.data import FileSettings

logger = logging.getLogger(__name__)

_OPENERS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BLOCK_BYTES = 2**18
_SIGNATURE_BYTES = 512
_UNSUPPORTED_SIGNATURES = {
    r"PK\x03\x04": "a ZIP archive; extract it, or restore its suffix if it is a workbook or an .npz file",
    r"""\s*(\[\s*)*\{\s*"|\s*\[\s*(\[|-?\d[\d.eE+-]*\s*,)""": "JSON; convert it to CSV",
    r"(?i)\s*<(\?xml|!doctype|html|table)": "XML or HTML; convert it to CSV",
    r"[^\x00]*[\x01\x04-\x08]|[^\x00]*\x00+[^\x00]": "binary; convert it to CSV, or restore the suffix of its format",
}
_MAX_TRANSPOSED_SIGNAL_COUNT = 20  # a taller matrix that is wider than tall may be a short log of many sensors


class _Head(NamedTuple):
    """The leading lines of a file, in which each comment is blank."""

    lines: list[str]
    rows: list[list[str]]
    separator: str
    commented_headers: list[list[str]]
    has_row_names: bool


class _SplitLines(NamedTuple):
    rows: list[list[str]]
    separator: str


def read_text_file(path: Path, settings: FileSettings, request: ColumnRequest) -> Table:
    open_file = _OPENERS.get(path.suffix.lower(), open)
    with open_file(path, "rb") as file:
        signature = file.read(_SIGNATURE_BYTES)
        encoding = settings.encoding or json.detect_encoding(signature[:4])  # UTF-8, -16 or -32, by RFC 4627
        _reject_unsupported_format(signature.decode(encoding, "replace"))
        line_count = signature.count(b"\n") + _count_lines(file)
    require_table_size(line_count - SAMPLE_ROW_COUNT, 1)
    try:
        with open_file(path, "rt", encoding=encoding) as file:
            return _parse_text(file, line_count, settings, request)
    except UnicodeError as error:
        raise LatentDriftError(
            f"the file is not {encoding} text; save it as UTF-8, or set data.encoding to its code page, such as "
            "cp1252 (Western European) or cp1251 (Cyrillic)"
        ) from error


def _reject_unsupported_format(signature: str) -> None:
    for pattern, description in _UNSUPPORTED_SIGNATURES.items():
        require(not re.match(pattern, signature), f"the file is not a supported table, but {description}")


def _read_head(file: IO[str], decimal: str | None) -> _Head:
    raw_lines = [line.strip("\ufeff\n") for line in islice(file, SAMPLE_ROW_COUNT)]
    sample_rows, separator = _split_lines([line for line in raw_lines if not has_comment_marker(line)], decimal)
    cell_counts = Counter(len(row) for row in sample_rows if any(map(is_value, row)))
    column_count = max(cell_counts, key=cell_counts.__getitem__, default=0)
    lines = ["" if is_comment(line, separator, column_count) else line for line in raw_lines]
    rows = [split_line(line, separator) for line in lines]
    leading_indices = takewhile(lambda index: not any(map(is_value, rows[index])), range(len(rows)))
    comments = [raw_lines[index] for index in leading_indices if raw_lines[index] != lines[index]]
    headers = [cells for comment in comments if (cells := split_commented_header(comment, separator, column_count))]
    if is_named := has_row_names(lines, rows, separator):
        next(filter(None, rows)).insert(0, "")
    return _Head(lines, rows, separator, headers, is_named)


def _count_lines(file: IO[bytes]) -> int:
    line_count = 0
    while block := file.read(_BLOCK_BYTES):
        line_count += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))  # faster than bytes.count
        require(file.tell() <= limits.FILE_BYTES, f"the decompressed file exceeds {limits.FILE_BYTES:,} bytes")
    return line_count


def _parse_text(file: IO[str], line_count: int, settings: FileSettings, request: ColumnRequest) -> Table:
    head = _read_head(file, settings.decimal)
    rows, separator = head.rows, head.separator
    layout = find_layout(rows, request.names, settings, head.commented_headers)
    data_rows = rows[layout.data_start :]
    column_count = max(map(len, [layout.header_cells, *data_rows]))
    require_table_size(line_count - SAMPLE_ROW_COUNT, column_count)
    names = layout.get_column_names(column_count)
    identifier_indices = request.find_identifier_columns(names)
    missing_codes = set(map(str, settings.missing or ()))
    decimal = settings.decimal or infer_decimal(
        cell
        for row in data_rows
        for index, cell in enumerate(row)
        if index not in identifier_indices and cell not in missing_codes
    )

    # With a single column, an empty line is a blank cell, unless every line is followed by one.
    has_blank_cells = column_count == 1 and any(map(all, pairwise(head.lines[layout.data_start :])))
    # Between spaces, an empty cell shows a short row and stays distinct from a blank.
    blank_tokens = [token for token in BLANK_TOKENS if token or separator != " "]
    file.seek(0)
    for _ in range(layout.data_start):
        file.readline()
    stream: Any = DataStream(file, separator, column_count)
    # pandas infers types chunk by chunk, which saves memory; `parse_numbers` accepts the mixed columns.
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        frame = pd.read_csv(
            stream,
            sep=r"\s+" if separator == " " else separator,
            names=range(column_count),
            decimal="," if decimal == "comma" and separator != "," else ".",
            dtype=dict.fromkeys(identifier_indices, object),
            na_values={index: [""] if index in identifier_indices else blank_tokens for index in range(column_count)},
            keep_default_na=False,
            skipinitialspace=True,
            skip_blank_lines=not has_blank_cells,
        )

    for comment in stream.comments:
        comment_names = split_commented_header(comment, separator, column_count)
        require(sorted(comment_names) != sorted(names), f"the comment {comment!r} {REPEATED_HEADER_PROBLEM}")
    if stream.comments:
        logger.warning("Skipping %d comment lines among the rows: %r, …", len(stream.comments), stream.comments[0])
    is_truncated = stream.is_truncated()
    if stream.has_unterminated_line() and not is_truncated:
        logger.warning("The last line has no line ending; if the file is truncated, omit that row with data.rows")
    if separator == " ":
        last_column = frame[column_count - 1]
        is_short = (last_column.isna() if column_count - 1 in identifier_indices else last_column == "").to_numpy()
        is_short = is_short[:-1] if is_truncated else is_short
        require(not is_short.any(), f"row {is_short.argmax()} has too few values, and spaces do not show which")
    for index in identifier_indices:
        frame[index] = _convert_identifiers(frame[index])
    if has_blank_cells:
        frame = frame.loc[frame.first_valid_index() : frame.last_valid_index()].reset_index(drop=True)
    if layout.header_cells:
        is_long = frame.iloc[:, len(layout.header_cells) :].notna().any(axis=1).to_numpy()
        require(not is_long.any(), f"row {is_long.argmax()} has more values than the header has names")
    frame = frame.set_axis(names, axis=1)
    if head.has_row_names and pd.api.types.is_integer_dtype(frame.iloc[:, 0]):
        logger.info("Skipping the row numbers in the first column, which has no name")
        frame = frame.iloc[:, 1:]
    if not layout.header_cells:
        if settings.transpose:
            return Table(frame.dropna(axis=1, how="all").T.reset_index(drop=True), decimal)
        if settings.transpose is None and len(frame) <= _MAX_TRANSPOSED_SIGNAL_COUNT < column_count:
            reject_wide_matrix("the file", *frame.shape)
    return Table(frame, decimal, stream.count_last_block_rows(), is_truncated)


def _convert_identifiers(column: pd.Series) -> pd.Series:
    """Return a text column as integers if that preserves every spelling, and otherwise as stripped text."""
    codes, spellings = pd.factorize(column)
    identifiers = pd.Series(spellings, dtype="str").str.strip()
    if identifiers.str.fullmatch(r"0|-?[1-9]\d{0,14}").all():
        identifiers = identifiers.astype(int)
    return pd.Series(pd.api.extensions.take(identifiers.to_numpy(), codes, allow_fill=True))  # -1 is a blank


def _split_lines(lines: list[str], decimal: str | None) -> _SplitLines:
    """Split each line at the first separator that most lines of data contain."""
    for separator in SEPARATORS:
        rows = [split_line(line, separator) for line in lines]
        if not any(len(row) > 1 for row in rows):
            continue
        data_rows = [row for row in rows if any(map(is_value, row))]
        split_rows = [row for row in data_rows if len(row) > 1]
        if separator == "\t" and _has_space_separated_numbers(split_rows):
            continue
        if separator == "," and _has_decimal_commas(lines, split_rows, decimal):
            continue
        if 2 * len(split_rows) > len(data_rows):
            return _SplitLines(rows, separator)
    return _SplitLines([split_line(line, ";") for line in lines], ";")


def _has_space_separated_numbers(rows: list[list[str]]) -> bool:
    """Return whether a cell holds several numbers, as in a file that mixes tabs and spaces."""
    return any(
        len(tokens := cell.split()) > 1 and ":" not in cell and infer_decimal(tokens[-1:])
        for row in rows
        for cell in row
    )


def _has_decimal_commas(lines: list[str], split_rows: list[list[str]], decimal: str | None) -> bool:
    """Return whether the commas in lines such as `1,5` or `1,5 2,25` are decimal marks, and not separators."""
    numeric_lines = [line for line in lines if is_value(line)]
    if not split_rows or not numeric_lines or any("." in line or '"' in line for line in numeric_lines):
        return False
    tokens = [token for line in numeric_lines for token in line.split()]
    if any(token.count(",") > 1 or token.startswith(",") or token.endswith(",") for token in tokens):
        return False
    if decimal is not None:
        return decimal == "comma"
    header_lines = [line for line in lines if not is_value(line) and not is_blank(line)]
    require(
        header_lines or len(split_rows[0]) > 2,
        f"{numeric_lines[0]!r} may be two values or one with a decimal comma; set data.decimal to point or comma",
    )
    return not any("," in line for line in header_lines)
