"""Convert a table to a series. A wide table has one row for each sample, and a long one has one for each value."""

import logging
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from latentdrift.data import roles
from latentdrift.data.cells import normalise_name, reject_cells
from latentdrift.data.clock import Clock, ClockFormat, compute_intervals, find_time_order, parse_clock
from latentdrift.data.detection import ColumnProfile
from latentdrift.data.extra_rows import MAX_SUMMARY_ROW_COUNT, reject_summary_rows, reject_truncated_row
from latentdrift.data.numbers import NumberFormat, detect_missing_code, parse_numbers
from latentdrift.data.roles import SignalIndices, TrainingColumns, convert_to_list
from latentdrift.data.table import Table, require_table_size
from latentdrift.errors import LatentDriftError, require
from latentdrift.series import Columns, Series
from latentdrift.settings.data import DATE_ORDERS, FileSettings

logger = logging.getLogger(__name__)

_ORDER_SAMPLE_SIZE = 2_000


class SeriesBuilder:
    """Builds the series of one table."""

    def __init__(self, table: Table, settings: FileSettings, training: TrainingColumns | None) -> None:
        self.table, self.frame, self.settings, self.training = table, table.frame, settings, training
        self.names: list[str] = table.frame.columns.tolist()
        self.number_format = NumberFormat(settings.decimal, table.decimal, convert_to_list(settings.missing))
        self.clock_format = ClockFormat(
            settings.date_order, settings.timezone, NumberFormat(settings.decimal, table.decimal)
        )
        self.is_empty_row = table.frame.isna().to_numpy().all(axis=1)
        self.group_indices: list[int] = []
        self.time_indices: list[int] = []

    def build_from_wide_table(self, keeps_blank_tail: bool) -> Series:
        signals = roles.select_named_signals(self.names, self.settings, self.training)
        profiles = self._select_label_columns(signals.list_indices())
        label_indices = self.group_indices + self.time_indices
        used_indices = signals.list_indices() + label_indices
        if self.settings.tag_column is None:
            roles.reject_long_format(profiles, used_indices, label_indices)
        default_indices = [] if signals.outputs else roles.select_default_outputs(profiles, used_indices)
        signals = signals._replace(outputs=signals.outputs or default_indices)
        roles.validate_signals(self.names, signals)

        frame = self._select_rows(keeps_empty_rows=self._are_empty_rows_samples(signals.outputs, keeps_blank_tail))
        values = {
            index: self._parse_signal(frame.iloc[:, index], is_default=index in default_indices)
            for index in signals.list_indices()
        }
        if self.settings.rows is None:
            reject_summary_rows(self.table, frame, values.values(), has_clock=bool(self.time_indices))
        series = self._create_series(frame, self.names, signals, values)
        if not self.time_indices:
            return series
        if self.settings.dt is not None:
            is_newest_first = self._is_newest_first(frame, series.trajectory)
            return _reorder_rows(series, np.arange(len(series))[::-1]) if is_newest_first else series
        clock = parse_clock(self._get_time_columns(frame), self.clock_format, series.trajectory)
        return self._apply_clock(series, frame, clock, find_time_order(clock.times, series.trajectory))

    def build_from_long_table(self) -> Series:
        """Each distinct time of a trajectory becomes a sample, in which the tags without a row are missing."""
        tag_index, value_index = (self._find_single_column(role) for role in ("tag_column", "value_column"))
        require(tag_index != value_index, "data.tag_column and data.value_column name the same column")
        self._select_label_columns([tag_index, value_index], tag_index)
        require(self.time_indices, "a file in long format needs a clock to align its tags; set data.time")
        used_indices = {tag_index, value_index, *self.group_indices, *self.time_indices}
        if ignored_names := [name for index, name in enumerate(self.names) if index not in used_indices]:
            logger.warning("Ignoring the columns %s of a file in long format", ignored_names)

        frame = self._select_rows(keeps_empty_rows=False)
        tag_column = frame.iloc[:, tag_index]
        reject_cells(tag_column, tag_column.isna(), "names no tag")
        tag_ids, unique_tags = pd.factorize(tag_column.astype("str").str.strip(), sort=True)
        tags = unique_tags.tolist()
        require_table_size(1, len(tags))
        channels = [cells.rename(tags[tag_id]) for tag_id, cells in frame.iloc[:, value_index].groupby(tag_ids)]
        signals = self._select_tags(channels)
        is_selected = np.isin(tag_ids, signals.list_indices())
        frame, tag_ids = frame[is_selected], tag_ids[is_selected]

        trajectory_ids = _compute_group_ids(frame, self.group_indices)
        time_columns = self._get_time_columns(frame)
        sequence_ids = trajectory_ids * len(tags) + tag_ids
        clock = parse_clock(time_columns, self.clock_format, sequence_ids)
        is_repeated = pd.DataFrame({"sequence": sequence_ids, "time": clock.times}).duplicated()
        advice = "set data.group if the file has several trajectories"
        if clock.may_be_local:
            advice += ", or data.timezone if an hour of local time repeats"
        reject_cells(time_columns[-1], is_repeated, f"occurs twice for one tag; {advice}; otherwise remove the row")

        keys = pd.DataFrame({"trajectory": trajectory_ids, "time": clock.times})
        sample_ids = keys.groupby(["trajectory", "time"], sort=False).ngroup().to_numpy()
        _, first_rows = np.unique(sample_ids, return_index=True)
        require_table_size(len(first_rows), len(signals.list_indices()))
        values = {tag_id: np.full(len(first_rows), np.nan) for tag_id in signals.list_indices()}
        for tag_id, tag_values in values.items():
            tag_values[sample_ids[tag_ids == tag_id]] = self._parse_signal(channels[tag_id])

        frame, clock = frame.iloc[first_rows], clock._replace(times=clock.times[first_rows])
        series = self._create_series(frame, tags, signals, values)
        order = np.lexsort((clock.times, series.trajectory))
        if self.settings.dt is not None:
            return _reorder_rows(series, order)
        return self._apply_clock(series, frame, clock, order)

    def _find_single_column(self, role: str) -> int:
        indices = roles.find_required_columns(self.names, role, getattr(self.settings, role))
        require(len(indices) == 1, f"data.{role} takes one column")
        return indices[0]

    def _select_label_columns(self, used_indices: list[int], tag_index: int | None = None) -> list[ColumnProfile]:
        """Set `group_indices` and `time_indices`, and return the profile of every column."""
        time_indices = roles.find_required_columns(self.names, "time", self.settings.time)
        self.group_indices = roles.select_group(self.names, self.settings, self.training, used_indices + time_indices)
        frame = self.frame[~self.is_empty_row] if self.is_empty_row.any() else self.frame
        require(len(frame), "there are no rows of data")
        if self.settings.rows is not None:  # a summary that data.rows omits must not hide a clock or a counter
            frame = frame.iloc[: max(self.settings.rows[1], len(frame) - MAX_SUMMARY_ROW_COUNT)]
        sequence_ids = _compute_group_ids(frame, self.group_indices + convert_to_list(tag_index))
        profiles = [ColumnProfile(column, sequence_ids, self.number_format) for _, column in frame.items()]
        self.time_indices = roles.select_clock(
            profiles, self.settings, self.training, used_indices + self.group_indices
        )
        return profiles

    def _select_tags(self, channels: list[pd.Series]) -> SignalIndices:
        tags = [str(channel.name) for channel in channels]
        tag_keys: dict[str, Any] = {  # a tag has no index, so the key 7 is the tag "7"
            role: None if (keys := getattr(self.settings, role)) is None else list(map(str, convert_to_list(keys)))
            for role in Columns._fields
        }
        signals = roles.select_named_signals(tags, replace(self.settings, **tag_keys), self.training)
        if not signals.outputs:
            profiles = [ColumnProfile(cells, np.zeros(len(cells), int), self.number_format) for cells in channels]
            signals = signals._replace(outputs=roles.select_default_outputs(profiles, signals.list_indices()))
        roles.validate_signals(tags, signals)
        normalised_tags = np.array(list(map(normalise_name, tags)))
        for index in signals.list_indices():
            spellings = list(compress(tags, normalised_tags == normalised_tags[index]))
            require(len(spellings) == 1, f"the tags {spellings} differ only in form; use one spelling, or rename one")
        return signals

    def _are_empty_rows_samples(self, output_indices: list[int], keeps_blank_tail: bool) -> bool:
        """An empty row is a spacer if a sample would have a time, a group or a counter, or if it ends the file."""
        if not self.is_empty_row.any() or self.group_indices or self.time_indices:
            return False
        for index, (_, column) in enumerate(self.frame[~self.is_empty_row].items()):
            if index not in output_indices and column.is_monotonic_increasing and column.is_unique:
                return False
        filled_rows = np.flatnonzero(~self.is_empty_row)
        if self.frame.iloc[filled_rows[0] : filled_rows[-1] + 1, output_indices].isna().any(axis=None):
            logger.warning("Rows with no values count as missing samples, since there is no time column")
            return True
        return keeps_blank_tail

    def _select_rows(self, keeps_empty_rows: bool) -> pd.DataFrame:
        frame, row_range = self.frame, self.settings.rows
        if self.is_empty_row.any() and not keeps_empty_rows:
            frame = frame[~self.is_empty_row].reset_index(drop=True)
        reject_truncated_row(self.table, len(frame), row_range)
        if row_range is not None:
            require(row_range[1] <= len(frame), f"data.rows is {row_range}, but there are {len(frame):,} rows")
            frame = frame.iloc[slice(*row_range)]
        for index in self.group_indices:
            reject_cells(frame.iloc[:, index], frame.iloc[:, index].isna(), "names no trajectory")
        return frame

    def _get_time_columns(self, frame: pd.DataFrame) -> list[pd.Series]:
        return [frame.iloc[:, index] for index in self.time_indices]

    def _parse_signal(self, column: pd.Series, is_default: bool = False) -> np.ndarray:
        try:
            values = parse_numbers(column, self.number_format)
        except LatentDriftError as error:
            if not is_default:
                raise
            raise LatentDriftError(f"{error}; if the column is not a sensor, set data.outputs without it") from error
        if self.settings.missing != [] and (code := detect_missing_code(values)) is not None:
            codes = ",".join([*map(str, self.number_format.missing_codes), repr(code).removesuffix(".0")])
            reject_cells(
                column,
                values == code,
                f"repeats far from the other values; set data.missing=[{codes}] if it marks a missing value, "
                "or data.missing=[] if it is a measurement",
            )
        return values

    def _create_series(
        self, frame: pd.DataFrame, signal_names: list[str], signals: SignalIndices, values: dict[int, np.ndarray]
    ) -> Series:
        """Return the series in the file's order. `frame` has one row for each sample, and `values` the signals."""

        def stack_values(indices: list[int]) -> np.ndarray:
            return np.stack([values[index] for index in indices], axis=1) if indices else np.empty((len(frame), 0))

        settings, time_indices = self.settings, self.time_indices if self.settings.dt is None else []
        columns = Columns(*([signal_names[index] for index in getattr(signals, role)] for role in Columns._fields))
        output_std = np.full((len(frame), len(signals.outputs) if settings.output_std else 0), np.nan)
        std_outputs = roles.find_outputs(columns.outputs, "output_std", list(settings.output_std or ()))
        for output_index, std_index in zip(std_outputs, signals.output_stds, strict=True):
            std = pd.Series(values[std_index], frame.index, name=signal_names[std_index])
            is_observed = ~np.isnan(values[signals.outputs[output_index]])
            reject_cells(std, (std <= 0) & is_observed, "is not a positive standard deviation")
            output_std[:, output_index] = std
        periodic_outputs = roles.find_outputs(columns.outputs, "periods", list(settings.periods or ()))
        periods = dict(zip(periodic_outputs, (settings.periods or {}).values(), strict=True))
        return Series(
            outputs=stack_values(signals.outputs),
            inputs=stack_values(signals.inputs),
            states=stack_values(signals.states),
            dt=np.full(len(frame), self.settings.dt or np.nan, float),
            trajectory=_compute_group_ids(frame, self.group_indices),
            columns=columns,
            row_numbers=frame.index.to_numpy(),
            labels={self.names[index]: frame.iloc[:, index].to_numpy() for index in self.group_indices + time_indices},
            time_columns=[self.names[index] for index in time_indices],
            group_columns=[self.names[index] for index in self.group_indices],
            output_std=output_std if settings.output_std else None,
            output_periods=tuple(map(periods.get, range(len(signals.outputs)))) if periods else None,
            target_indices=tuple(roles.find_outputs(columns.outputs, "targets", settings.targets)) or None,
        )

    def _apply_clock(self, series: Series, frame: pd.DataFrame, clock: Clock, order: np.ndarray | None) -> Series:
        time_column = frame.iloc[:, self.time_indices[-1]]
        if order is not None:
            series, time_column = _reorder_rows(series, order), time_column.iloc[order]
            clock = clock._replace(times=clock.times[order])
        return replace(series, dt=compute_intervals(time_column, clock, series.trajectory))

    def _is_newest_first(self, frame: pd.DataFrame, trajectory_ids: np.ndarray) -> bool:
        """Return the direction of a clock that `data.dt` overrides, and that may therefore be invalid."""
        sample = frame[trajectory_ids == 0].iloc[:, self.time_indices].dropna()
        sample = sample.iloc[:: len(sample) // _ORDER_SAMPLE_SIZE + 1]
        sequence_ids = np.zeros(len(sample), int)
        for date_order in (self.settings.date_order, *DATE_ORDERS) if len(sample) else ():
            with suppress(LatentDriftError):
                clock_format = self.clock_format._replace(date_order=date_order, timezone=None)
                clock = parse_clock([column for _, column in sample.items()], clock_format, sequence_ids)
                return find_time_order(clock.times, sequence_ids) is not None
        return False


def _compute_group_ids(frame: pd.DataFrame, column_indices: list[int]) -> np.ndarray:
    """Number the distinct combinations of the columns' values, in order of appearance."""
    group_ids = np.zeros(len(frame), int)
    for index in column_indices:
        value_ids, _ = pd.factorize(frame.iloc[:, index], use_na_sentinel=False)
        group_ids = pd.factorize(group_ids * len(frame) + value_ids)[0] if group_ids.any() else value_ids
    return group_ids


def _reorder_rows(series: Series, order: np.ndarray) -> Series:
    """Return the series that a file in this `order` would give, with a record of the file's own order."""
    if (order == np.arange(len(order))).all():
        return series
    logger.info("Putting the rows in time order")
    trajectory_ids, _ = pd.factorize(series.trajectory[order])
    return replace(series.take(order), trajectory=trajectory_ids, source_ranks=order)
