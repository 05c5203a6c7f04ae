"""Settings of `data=file`."""

import zoneinfo
from dataclasses import dataclass
from typing import Any

from latentdrift.errors import LatentDriftError, require, require_choice, require_positive

DATE_ORDERS = ("day_first", "month_first", "year_first")


@dataclass
class FileSettings:
    """Each path is a file, a glob or a list of them. A column is given by its name or its 0-based index."""

    path: Any = None
    val_path: Any = None
    test_path: Any = None
    outputs: Any = None  # None selects the checkpoint's, or else every numeric column with no other role
    inputs: Any = None
    states: Any = None
    time: Any = None  # one column, or a date column and a time-of-day column; [] declares that there is no clock
    dt: float | None = None  # a fixed interval, which overrides the intervals of the clock
    group: Any = None  # the column that identifies each row's trajectory
    rows: list[int] | None = None  # [start, stop] of each file in `path`, 0-based and half-open
    missing: list[Any] | None = None  # codes for a missing value; [] declares that there are none
    date_order: str | None = None  # day_first, month_first or year_first, for ambiguous dates
    decimal: str | None = None  # point or comma, for ambiguous numbers
    header: bool | None = None  # whether the columns have names, for an ambiguous first row
    transpose: bool | None = None  # whether a matrix has one column for each sample, for one that is wider than tall
    sheet: Any = None  # the name or 0-based index of a workbook's sheet
    tag_column: Any = None  # long format: the column of channel names; [] declares that the file is not long
    value_column: Any = None  # long format: the column of values
    timezone: str | None = None  # the IANA zone of dates that have no UTC offset, such as Europe/Berlin
    encoding: str | None = None  # of a text file that is not Unicode, such as cp1252
    targets: Any = None  # the outputs that lead training and reports; None is all
    output_std: Any = None  # by output: the column of each observation's noise standard deviation
    periods: Any = None  # by output: the period at which it wraps, such as {heading:360}

    def __post_init__(self) -> None:
        require_positive("data.dt", self.dt)
        require(self.time in (None, []) or self.dt is None, "set data.time or data.dt, not both")
        require(
            self.rows is None or (len(self.rows) == 2 and 0 <= self.rows[0] < self.rows[1]),
            f"data.rows is {self.rows}; it must be [start,stop] with 0 ≤ start < stop",
        )
        require(
            self.tag_column == [] or (self.tag_column is None) == (self.value_column is None),
            "a file in long format needs both data.tag_column and data.value_column",
        )
        for name, example in (("output_std", "{y:y_sigma}"), ("periods", "{heading:360}")):
            value = getattr(self, name)
            require(
                value is None or isinstance(value, dict), f"data.{name} is {value!r}; expected a mapping: {example}"
            )
        for output, period in (self.periods or {}).items():
            require(isinstance(period, int | float), f"data.periods.{output} is {period!r}; expected a number")
            require_positive(f"data.periods.{output}", period)
        if self.date_order is not None:
            require_choice("data.date_order", self.date_order, DATE_ORDERS)
        if self.decimal is not None:
            require_choice("data.decimal", self.decimal, ("point", "comma"))
        if self.timezone is not None:
            _validate_timezone(self.timezone)
        if self.encoding is not None:
            _validate_encoding(self.encoding)


def _validate_timezone(timezone: str) -> None:
    try:
        zoneinfo.ZoneInfo(timezone)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise LatentDriftError(f"data.timezone is {timezone!r}; expected an IANA name such as Europe/Berlin") from error


def _validate_encoding(encoding: str) -> None:
    try:
        "0".encode(encoding)
    except LookupError as error:
        raise LatentDriftError(f"data.encoding is {encoding!r}; expected a codec name such as cp1252") from error
