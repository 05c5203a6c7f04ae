"""Infer from its contents whether a column is a clock, a row counter, a tag or a measurement."""

import re
from collections import Counter
from functools import cached_property

import numpy as np
import pandas as pd

from latentdrift.data.cells import classify_time_cell, is_clock_name, normalise_name_without_unit
from latentdrift.data.dates import parse_compact_dates
from latentdrift.data.numbers import NumberFormat, contains_numbers, is_number, parse_numbers
from latentdrift.errors import LatentDriftError
from latentdrift.series import pair_consecutive_rows

_DURATION_NAME = re.compile(r"(?!.*(remain|left|until|timeto)).*(time|stamp|elapsed|epoch|unix|clock|zeit|tiempo).*")
_MIN_UNIX_TIME, _MAX_UNIX_TIME = 1e9, 2.2e9  # 2001 to 2039, in seconds
_TAG_NAME = re.compile(r"(tag|sensor|channel|signal|variable|parameter|metric|point|item)(name|id)?|name|id")
_SAMPLE_SIZE = 20
_HEAD_SIZE = 1_000
_MIN_PATTERN_LENGTH = 21  # fewer values may be evenly spaced by chance
_MIN_CONFORMING_FRACTION = 0.9  # of a clock's steps
_MAX_RELATIVE_JITTER = 0.05


class ColumnProfile:
    """Lazily computed properties of a column. Rows with equal `sequence_ids` are consecutive samples."""

    def __init__(self, column: pd.Series, sequence_ids: np.ndarray, number_format: NumberFormat) -> None:
        self.column, self.sequence_ids, self.number_format = column, sequence_ids, number_format
        self.name = str(column.name)

    @cached_property
    def value_count(self) -> int:
        return int(self.column.count())

    @cached_property
    def time_type(self) -> str | None:
        """`timestamp`, `date` or `time_of_day` if most cells have that form, or else None."""
        if not len(self._sample) or self._is_sparse:
            return None
        if pd.api.types.is_timedelta64_dtype(self.column):
            return "time_of_day"
        if self._is_numeric:
            return self._classify_compact_dates()
        type_counts = Counter(map(classify_time_cell, self._sample.astype("str")))
        if 2 * type_counts.pop(None, 0) >= len(self._sample):
            return None
        return "timestamp" if "timestamp" in type_counts else type_counts.most_common(1)[0][0]

    @cached_property
    def is_constant(self) -> bool:
        return self._sample.nunique() < 2 and self.column.nunique() < 2

    @cached_property
    def is_measurement(self) -> bool:
        """Whether the column has numbers. One suffices, so that status words cause an error and not an omission."""
        if not self.value_count or self.time_type:
            return False
        return self._is_numeric or contains_numbers(self.column)

    @property
    def is_single_value(self) -> bool:
        """Whether the column holds one parameter, such as a sample rate, and is otherwise blank."""
        return self.value_count == 1 and len(self.column) >= _MIN_PATTERN_LENGTH

    @cached_property
    def is_row_counter(self) -> bool:
        if not self._is_numeric or self.value_count < _MIN_PATTERN_LENGTH or (self._sample % 1).any():
            return False
        values = self.column.dropna().to_numpy(float)
        return any(
            len(steps) and ((steps == 1).all() or (steps == -1).all()) for steps in (np.diff(values), self._steps)
        )

    @property
    def is_decreasing(self) -> bool:
        return len(self._steps) > 0 and bool((self._steps < 0).all())

    @cached_property
    def is_numeric_clock(self) -> bool:
        """Whether the column has monotonic numbers, and its name or magnitude shows that they are times."""
        if self._is_sparse:
            return False
        if is_clock_name(self.name):
            return self._is_monotonic
        if self._has_duration_name and self.is_evenly_spaced and not self.is_decreasing:  # not a countdown
            return True
        return self._has_unix_magnitude and self.is_evenly_spaced

    @property
    def is_possible_clock(self) -> bool:
        """Whether the name fits a signal as well as a clock, as `T` and `run_time` do, and so do the values."""
        if self._has_duration_name:
            return not self._is_sparse and self._is_monotonic and bool(self._steps.all())
        return is_clock_name(self.name.lower()) and self.is_evenly_spaced

    @cached_property
    def is_evenly_spaced(self) -> bool:
        """Whether the column is strictly monotonic with equal steps, apart from jitter and a few gaps."""
        if self.value_count < _MIN_PATTERN_LENGTH or self._is_sparse or not len(self._steps):
            return False
        if not ((self._steps > 0).all() or self.is_decreasing):
            return False
        return self._is_typical_step.mean() >= _MIN_CONFORMING_FRACTION

    @property
    def is_uniformly_increasing(self) -> bool:
        """Whether the column, as a clock, would make each row one step after the previous row."""
        return self.is_evenly_spaced and not self.is_decreasing and bool(self._is_typical_step.all())

    @property
    def has_tag_name(self) -> bool:
        return bool(_TAG_NAME.fullmatch(normalise_name_without_unit(self.name)))

    @cached_property
    def is_tag(self) -> bool:
        """Whether the column has a few recurring identifiers, as the channel names of a long file are."""
        if self._is_sparse or self.time_type or (self.is_measurement and not self.has_tag_name):
            return False
        if self._is_numeric and (self._sample % 1).any():
            return False
        identifiers = pd.factorize(self.column.head(_HEAD_SIZE))[0]
        alternates = 3 * np.count_nonzero(np.diff(identifiers)) > len(identifiers)
        has_tag_order = alternates or (self.has_tag_name and not self._is_numeric)
        return has_tag_order and 2 <= self.column.nunique() <= self.value_count / 3

    @property
    def _is_numeric(self) -> bool:
        return pd.api.types.is_numeric_dtype(self.column) and not pd.api.types.is_bool_dtype(self.column)

    @property
    def _has_duration_name(self) -> bool:
        return bool(_DURATION_NAME.fullmatch(normalise_name_without_unit(self.name)))

    @property
    def _has_unix_magnitude(self) -> bool:
        """Whether the values are Unix times in seconds, milliseconds, microseconds or nanoseconds."""
        if not self._is_numeric:
            return False
        seconds = self._sample.to_numpy(float) / np.array([[1], [1e3], [1e6], [1e9]])
        return bool(((seconds >= _MIN_UNIX_TIME) & (seconds <= _MAX_UNIX_TIME)).all(axis=1).any())

    @property
    def _is_typical_step(self) -> np.ndarray:
        return np.abs(self._steps / np.median(self._steps) - 1) <= _MAX_RELATIVE_JITTER

    @property
    def _is_sparse(self) -> bool:
        return 2 * self.value_count <= len(self.column)

    @property
    def _is_monotonic(self) -> bool:
        """Whether nearly all changes have one sign. Values may repeat, as in a long file, and restart."""
        increase_count, decrease_count = np.count_nonzero(self._steps > 0), np.count_nonzero(self._steps < 0)
        change_count = increase_count + decrease_count
        return bool(change_count and max(increase_count, decrease_count) >= _MIN_CONFORMING_FRACTION * change_count)

    @cached_property
    def _sample(self) -> pd.Series:
        """Cells from the whole length of the column."""
        return self.column.iloc[:: len(self.column) // _SAMPLE_SIZE + 1].dropna()

    @cached_property
    def _steps(self) -> np.ndarray:
        """The changes between consecutive samples; empty unless the column is numeric."""
        if not (self._is_numeric or all(map(is_number, self._sample))):
            return np.empty(0)
        try:
            values = parse_numbers(self.column, self.number_format)
        except LatentDriftError:  # reported if the column is selected
            return np.empty(0)
        is_present = ~np.isnan(values)
        row_pairs = pair_consecutive_rows(self.sequence_ids[is_present])
        return row_pairs.compute_steps(values[is_present])

    def _classify_compact_dates(self) -> str | None:
        if self._sample.min() < 1e5:
            return None
        head = ColumnProfile(self.column.head(_HEAD_SIZE), self.sequence_ids[:_HEAD_SIZE], self.number_format)
        if not (head.is_constant or head._is_monotonic):  # a pressure in pascals may also fit a date format
            return None
        if parse_compact_dates(self.column.dropna().to_numpy(float)) is None:
            return None
        return "date" if self._sample.iloc[0] < 1e8 else "timestamp"
