"""Split lines of delimited text, and find the comments, row names and incomplete lines among them."""

import csv
import io
import re
from collections.abc import Sequence
from typing import IO

from latentdrift.data.cells import is_blank, is_value
from latentdrift.data.layout import SAMPLE_ROW_COUNT

SEPARATORS = ("\t", ";", "|", ",", " ")  # a comma or a space may also occur inside a value, so they come last

_HASH_LINE = re.compile(r"^[ \t]*#.*\n?", re.MULTILINE)
_SPREADSHEET_ERROR = re.compile(r"#N/A|#[A-Z/0]+[!?]")
_TAIL_CHARACTER_COUNT = 2**16
_MIN_COMPARED_ROW_COUNT = 10


def split_line(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = re.sub(r"[ \t]+", " ", line).strip()
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def has_comment_marker(line: str) -> bool:
    return bool(re.match(r"\s*#+ ", line))


def is_comment(line: str, separator: str, column_count: int) -> bool:
    """Return whether `line` starts with a `#` that is not part of a cell, as it is in `#N/A,1`, `#7,1` and `#,y`."""
    if not line.lstrip().startswith("#") or _SPREADSHEET_ERROR.match(line.lstrip()):
        return False
    cells = split_line(line, separator)
    if has_comment_marker(line) or len(cells) != column_count:
        return True
    return column_count == 1 or not (cells[0] == "#" or any(map(is_value, cells[1:])))


def split_commented_header(line: str, separator: str, column_count: int) -> list[str]:
    """Return the names in a comment such as `# time u y`, or none unless it has one for each column."""
    names_text = line.strip().lstrip("#").lstrip(" ")
    splits = [split_line(names_text, candidate) for candidate in (separator, *SEPARATORS)]
    splits.append(split_line(line, separator))  # `#` may be the name of a counter
    for cells in splits:
        if len(cells) == column_count and not all(is_value(cell) or is_blank(cell) for cell in cells):
            return cells
    return []


def has_row_names(lines: Sequence[str], rows: Sequence[list[str]], separator: str) -> bool:
    """Return whether each row after the first starts with a name that has no header cell, as R writes them."""
    header, *data_rows = [row for row in rows if row] or [[]]
    if not data_rows or any(len(row) != len(header) + 1 for row in data_rows) or not any(row[-1] for row in data_rows):
        return False
    if all(map(is_value, header)) or not any(map(is_value, data_rows[0])):
        return False
    row_names = [row[0] for row in data_rows]
    if separator != "," and row_names == [str(number + 1) for number in range(len(row_names))]:
        return True  # between commas, the additional cell may come from a decimal comma
    is_quoted = all(line.startswith('"') for line in list(filter(None, lines))[1:])
    return is_quoted and len(set(row_names)) == len(row_names)


class DataStream(io.TextIOBase):
    """Reads the rest of a text file without its comments, and retains its last lines."""

    def __init__(self, file: IO[str], separator: str, column_count: int) -> None:
        self.file, self.separator, self.column_count = file, separator, column_count
        self.comments: list[str] = []
        self._tail = ""

    def read(self, size: int | None = -1) -> str:
        while block := self.file.read(-1 if size is None else size) + self.file.readline():
            if "#" in block:
                block = _HASH_LINE.sub(self._remove_comment, block)
            if block:
                self._tail = self._tail[-_TAIL_CHARACTER_COUNT:] + block[-_TAIL_CHARACTER_COUNT:]
                break
        return block

    def count_last_block_rows(self) -> int:
        """Return the count of rows after the first blank line of the retained lines, or 0 if there is none."""
        blocks = re.split(r"\n\s*\n", self._tail.strip(), maxsplit=1)
        return sum(bool(line.strip()) for block in blocks[1:] for line in block.split("\n"))

    def has_unterminated_line(self) -> bool:
        return bool(self._tail.rpartition("\n")[2].strip())

    def is_truncated(self) -> bool:
        """Return whether the last line has no line ending, and has fewer cells or digits than each line above it."""
        if not self.has_unterminated_line():
            return False
        lines = self._tail.rsplit("\n", SAMPLE_ROW_COUNT)
        *rows, last_row = (split_line(line, self.separator) for line in lines[len(lines) > 1 :] if line.strip())
        if rows and len(last_row) < min(map(len, rows)):
            return True
        cells = [row[-1] for row in rows if not is_blank(row[-1])]
        if len(cells) < _MIN_COMPARED_ROW_COUNT or (is_blank(last_row[-1]) and len(cells) < len(rows)):
            return False
        if not all(map(is_value, cells)):
            return False
        return any(
            count(last_row[-1]) < min(map(count, cells)) for count in (_count_digits, _count_fraction_characters)
        )

    def _remove_comment(self, match: re.Match[str]) -> str:
        line = match[0].rstrip("\n")
        if not is_comment(line, self.separator, self.column_count):
            return match[0]
        self.comments.append(line)
        return ""


def _count_digits(cell: str) -> int:
    return sum(map(str.isdigit, cell))


def _count_fraction_characters(cell: str) -> int:
    match = re.search(r"[.,][^.,]*$", cell.strip())
    return len(match[0]) if match else 0
