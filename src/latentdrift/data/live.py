"""Read CSV rows as they arrive, in bounded memory. An invalid line is logged and skipped."""

import codecs
import csv
import logging
import math
import os
import select
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import compress, groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from latentdrift.data import roles
from latentdrift.data.cells import BLANK_TOKENS, find_column, is_value
from latentdrift.data.clock import compute_elapsed_times
from latentdrift.data.numbers import NumberFormat, parse_numbers
from latentdrift.data.roles import TrainingColumns, convert_to_list
from latentdrift.errors import LatentDriftError, require
from latentdrift.series import Columns, Series
from latentdrift.settings.data import FileSettings

logger = logging.getLogger(__name__)

_READ_SIZE = 65_536  # bytes
_MAX_LINE_LENGTH = 1_000_000  # characters that are kept of one line
_POLL_INTERVAL_SECONDS = 0.2
_DELIMITERS = ";\t,|"
_CLOCK_CONTEXT_ROW_COUNT = 24  # earlier times that are parsed with new ones, since they determine the format
_MIN_CLOCK_ERROR_RATIO = 10  # of a step back to the regular interval, for the previous time to count as corrupt


def read_lines(file_descriptor: int, encoding: str | None, should_stop: Callable[[], bool]) -> Iterator[list[str]]:
    """Yield the complete lines that have arrived, or an empty list after a timeout, until the input ends."""
    decoder, partial_line = codecs.getincrementaldecoder(encoding or "utf-8-sig")("replace"), ""
    while not should_stop():
        if not select.select([file_descriptor], [], [], _POLL_INTERVAL_SECONDS)[0]:
            yield []
        elif data := os.read(file_descriptor, _READ_SIZE):
            *lines, partial_line = (partial_line[:_MAX_LINE_LENGTH] + decoder.decode(data)).split("\n")
            yield lines
        else:
            yield [partial_line]
            return


class Batch(NamedTuple):
    series: Series  # the `dt` of its first row is from the previous batch; `row_numbers` are line numbers
    starts_trajectory: bool  # whether the group column has changed


class _Row(NamedTuple):
    line_number: int
    group: list[str]
    time: list[str]
    values: list[float]  # the outputs, the inputs, and the columns of `data.output_std`


class RowParser:
    """`notes` holds the header and the latest times. It is updated in place, so that a restart can continue from it."""

    def __init__(
        self,
        settings: FileSettings,
        training: TrainingColumns,
        notes: dict[str, Any],
        validate_series: Callable[[Series], object],
    ) -> None:
        """`validate_series` raises a `LatentDriftError` for rows that the model cannot process."""
        self.settings, self.training, self.notes, self.validate_series = settings, training, notes, validate_series
        self.missing_codes = set(map(str, convert_to_list(settings.missing)))
        self.missing_values = set(pd.to_numeric(pd.Series(list(self.missing_codes), dtype=object), errors="coerce"))
        self.names: list[str] = []
        self.line_count = self.skipped_line_count = 0

    def parse_lines(self, lines: list[str]) -> Iterator[Batch]:
        """Yield the valid rows of `lines`. Each batch must be processed before the next is requested."""
        rows = []
        for line in (line.rstrip("\r") for line in lines):
            self.line_count += 1
            if not line.strip() or (not self.names and self._read_header(line)):
                continue
            try:
                rows.append(self._parse_line(line))
            except (LatentDriftError, csv.Error) as error:
                self._skip_line(self.line_count, str(error))
        for _, group_rows in groupby(rows, key=lambda row: row.group):
            yield from self._build_batches(list(group_rows))

    def _skip_line(self, line_number: int, reason: str) -> None:
        self.skipped_line_count += 1
        logger.warning("Skipped line %d: %s", line_number, reason)

    def _split_line(self, line: str) -> list[str]:
        if self.delimiter is None:
            return line.split() if len(self.names) != 1 else [line.strip('"')]
        return next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True, strict=True))

    def _read_header(self, line: str) -> bool:
        """Select the columns, and return whether `line` is a header. A continued stream need not repeat its header."""
        delimiter = max(_DELIMITERS, key=lambda mark: (mark in line, mark in ";\t", line.count(mark)))
        self.delimiter = delimiter if delimiter in line else None
        is_one_name = self.delimiter is None and line.strip('" ') in self.training.columns.outputs
        cells = [line.strip('" ')] if is_one_name else [cell.strip() for cell in self._split_line(line)]
        is_header = self.settings.header
        if is_header is None:
            is_header = not all(is_value(cell) or cell in {*BLANK_TOKENS, *self.missing_codes} for cell in cells)
        self.names = cells if is_header else self.notes.get("header", list(map(str, range(len(cells)))))
        try:
            self._select_columns()
        except LatentDriftError as error:
            raise LatentDriftError(f"standard input, whose first line names the columns: {error}") from error
        self.notes["header"] = self.names
        return is_header

    def _select_columns(self) -> None:
        names, settings, training = self.names, self.settings, self.training
        signals = roles.select_named_signals(names, settings, training)
        self.columns = Columns([names[i] for i in signals.outputs], [names[i] for i in signals.inputs], [])
        self.std_outputs = roles.find_outputs(self.columns.outputs, "output_std", list(settings.output_std or ()))
        std_indices = roles.find_required_columns(names, "output_std", list((settings.output_std or {}).values()))
        self.value_indices = [*signals.outputs, *signals.inputs, *std_indices]
        periodic_outputs = roles.find_outputs(self.columns.outputs, "periods", list(settings.periods or ()))
        periods = dict(zip(periodic_outputs, (settings.periods or {}).values(), strict=True))
        self.periods = tuple(map(periods.get, range(len(signals.outputs)))) if periods else None

        time_keys = training.time if settings.time is None else settings.time
        self.time_indices = [] if settings.dt else roles.find_required_columns(names, "time", time_keys)
        group_keys = settings.group
        if group_keys is None:
            default_keys = training.group or [roles.DEFAULT_GROUP_NAME]
            group_keys = [key for key in default_keys if find_column(names, key) is not None]
        self.group_indices = roles.find_required_columns(names, "group", group_keys)

    def _parse_line(self, line: str) -> _Row:
        cells = [cell.strip() for cell in self._split_line(line)]
        require(len(cells) == len(self.names), f"it has {len(cells)} cells, but the header has {len(self.names)}")
        return _Row(
            self.line_count,
            group=[cells[index] for index in self.group_indices],
            time=[cells[index] for index in self.time_indices],
            values=[self._parse_cell(cells[index], index) for index in self.value_indices],
        )

    def _parse_cell(self, cell: str, column_index: int) -> float:
        if cell in BLANK_TOKENS or cell in self.missing_codes:
            return math.nan
        decimal = self.settings.decimal or ("comma" if "," in cell and self.delimiter != "," else "point")
        if "_" not in cell and not (decimal == "comma" and "." in cell):
            with suppress(ValueError):
                if math.isfinite(value := float(cell.replace(",", ".") if decimal == "comma" else cell)):
                    return math.nan if value in self.missing_values else value
        column = pd.Series([cell], [self.line_count], name=self.names[column_index])
        return parse_numbers(column, NumberFormat(decimal, None, convert_to_list(self.settings.missing)))[0]

    def _build_batches(self, rows: list[_Row]) -> Iterator[Batch]:
        """An invalid row fails its whole batch, so bisect until it is alone."""
        starts_trajectory = rows[0].group != self.notes.get("group", rows[0].group)
        earlier_times = [] if starts_trajectory else self._get_earlier_times()
        try:
            intervals, is_later = self._compute_intervals(earlier_times, rows)
            later_rows = list(compress(rows, is_later))
            if later_rows:
                series = self._create_series(later_rows, intervals[is_later])
                self.validate_series(series)
        except LatentDriftError as error:
            if len(rows) == 1:
                self._skip_line(rows[0].line_number, str(error))
            else:
                yield from self._build_batches(rows[: len(rows) // 2])
                yield from self._build_batches(rows[len(rows) // 2 :])
            return
        for row in compress(rows, ~is_later):
            self._skip_line(row.line_number, f"its time {' '.join(row.time)} is not later than the previous row's")
        if later_rows:
            times = (earlier_times + [row.time for row in later_rows])[-_CLOCK_CONTEXT_ROW_COUNT:]
            self.notes |= {"group": rows[0].group, "time": times[-1], "earlier_times": times[:-1]}
            yield Batch(series, starts_trajectory)

    def _get_earlier_times(self) -> list[list[str]]:
        times = [*self.notes.get("earlier_times", []), self.notes.get("time", [])]
        return [time for time in times if len(time) == len(self.time_indices)]

    def _build_time_columns(self, times: list[list[str]], line_numbers: list[int]) -> list[pd.Series]:
        columns = []
        for position, index in enumerate(self.time_indices):
            column = pd.Series([time[position] or None for time in times], line_numbers, name=self.names[index])
            with suppress(ValueError):  # dates stay text
                column = pd.to_numeric(column)
            columns.append(column)
        return columns

    def _compute_intervals(self, earlier_times: list[list[str]], rows: list[_Row]) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's interval from the last valid row, and whether the row is later than that one."""
        intervals, is_later = np.full(len(rows), self.settings.dt or np.nan), np.ones(len(rows), bool)
        if not self.time_indices:
            return intervals, is_later
        line_numbers = [0] * len(earlier_times) + [row.line_number for row in rows]
        columns = self._build_time_columns(earlier_times + [row.time for row in rows], line_numbers)
        times = compute_elapsed_times(columns, self.settings.date_order, self.settings.decimal, self.settings.timezone)
        require(np.isfinite(times).all(), "its time is missing")
        second_last, last = [math.nan, math.nan, *times[: len(earlier_times)]][-2:]
        for index, time in enumerate(times[len(earlier_times) :].tolist()):
            # One corrupt time in the future must not invalidate all later rows.
            if time > second_last and last - time > _MIN_CLOCK_ERROR_RATIO * (time - second_last):
                last = second_last
            is_later[index] = not time <= last
            if is_later[index]:
                decimal_count = max(12 - int(math.log10(max(abs(time), 1))), 6)  # removes the rounding error
                intervals[index], second_last, last = round(time - last, decimal_count), last, time
        return intervals, is_later

    def _create_series(self, rows: list[_Row], intervals: np.ndarray) -> Series:
        output_count, input_count = len(self.columns.outputs), len(self.columns.inputs)
        values = np.array([row.values for row in rows])
        outputs, inputs, stds = np.split(values, [output_count, output_count + input_count], axis=1)
        output_std = np.full(outputs.shape, np.nan)
        output_std[:, self.std_outputs] = stds
        require(not (output_std <= 0)[~np.isnan(outputs)].any(), "a column of data.output_std is not positive")

        line_numbers = [row.line_number for row in rows]
        group_names = [self.names[index] for index in self.group_indices]
        labels = {name: np.full(len(rows), cell, object) for name, cell in zip(group_names, rows[0].group, strict=True)}
        time_columns = self._build_time_columns([row.time for row in rows], line_numbers)
        return Series(
            outputs,
            inputs,
            states=np.empty((len(rows), 0)),
            dt=intervals,
            trajectory=np.zeros(len(rows), int),
            columns=self.columns,
            row_numbers=np.array(line_numbers),
            labels=labels | {str(column.name): column.to_numpy() for column in time_columns},
            time_columns=[str(column.name) for column in time_columns],
            group_columns=group_names,
            output_std=output_std if self.std_outputs else None,
            output_periods=self.periods,
        )
