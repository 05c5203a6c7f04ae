"""Rows that follow a log, for a forecast under held or planned inputs."""

from dataclasses import replace

import numpy as np
import pandas as pd

from latentdrift.data.clock import compute_elapsed_times
from latentdrift.data.files import read_files
from latentdrift.data.roles import TrainingColumns
from latentdrift.errors import LatentDriftError, require
from latentdrift.series import Columns, Series
from latentdrift.settings.data import FileSettings
from latentdrift.tasks.future_times import CLOCK_HISTORY_LENGTH, continue_clock


def append_future_rows(
    series: Series, row_count: int, settings: FileSettings | None = None, dt: float | None = None
) -> Series:
    """Append `row_count` rows to each trajectory, with its last inputs and group, and with its clock continued.

    `settings` gives the date order and the time zone of the file. `dt` replaces the typical interval.
    """
    if not row_count:
        return series
    extended = _repeat_last_rows(series, row_count)
    if dt is not None:
        extended.dt[len(series) :] = dt
    settings = settings or FileSettings()
    future_cells = [continue_clock(series, rows, row_count, settings, dt) for rows in series.trajectories]
    for index, name in enumerate(series.time_columns):
        extended.labels[name] = _join_cells(series.labels[name], *(cells[index] for cells in future_cells))
    return extended


def append_planned_rows(series: Series, path: str, settings: FileSettings) -> Series:
    """Append the rows of the file at `path`, which has each input and may have the log's clock, to a log."""
    require(series.columns.inputs, "task.inputs_path is set, but the model has no inputs")
    require(
        len(series.trajectories) == 1,
        "task.inputs_path needs a log with one trajectory; otherwise add planned rows with blank outputs to the log",
    )
    plan = _read_plan(path, series, settings)
    require(len(plan.trajectories) == 1, f"{path}: the planned inputs must be one trajectory")
    if series.time_columns and plan.time_columns:
        require(
            len(plan.time_columns) == len(series.time_columns),
            f"{path}: its time columns are {plan.time_columns}, but those of the log are {series.time_columns}",
        )
        extended = _repeat_last_rows(series, len(plan))
        for name, plan_name in zip(series.time_columns, plan.time_columns, strict=True):
            extended.labels[name] = _join_cells(series.labels[name], plan.labels[plan_name])
        extended.dt[len(series) :] = _compute_planned_intervals(extended, len(plan), path, settings)
    else:
        extended = append_future_rows(series, len(plan), settings)
    extended.inputs[len(series) :] = plan.outputs
    return extended


def count_logged_rows(series: Series, is_appended: np.ndarray) -> np.ndarray:
    """Return, for each row, how many rows of its trajectory precede the future ones.

    A file's last rows are in the future if they have no observations, for longer than any gap between observations.
    """
    counts = np.empty(len(series), int)
    has_observation = ~np.isnan(series.outputs).all(1)
    for rows in series.trajectories:
        file_row_count = np.count_nonzero(~is_appended[rows])
        observed_positions = np.flatnonzero(has_observation[rows])
        observed_row_count = observed_positions.max(initial=-1) + 1
        has_blank_tail = file_row_count - observed_row_count >= np.diff(observed_positions).max(initial=1)
        counts[rows] = observed_row_count if has_blank_tail else file_row_count
    return counts


def _repeat_last_rows(series: Series, row_count: int) -> Series:
    """Append copies of each trajectory's last row, without its outputs and at the typical interval."""
    last_rows = np.repeat([rows[-1] for rows in series.trajectories], row_count)
    extended = series.take(np.append(np.arange(len(series)), last_rows))
    new_rows = slice(len(series), None)
    steps_ahead = np.tile(np.arange(1, row_count + 1), len(series.trajectories))
    extended.outputs[new_rows] = np.nan
    extended.dt[new_rows] = series.typical_dt or np.nan
    extended.row_numbers[new_rows] += steps_ahead
    extended.labels.setdefault("steps_ahead", np.zeros(len(extended), int))[new_rows] += steps_ahead
    return extended


def _join_cells(*parts: np.ndarray) -> np.ndarray:
    return pd.concat([pd.Series(part) for part in parts]).to_numpy()


def _read_plan(path: str, series: Series, settings: FileSettings) -> Series:
    """Read the planned inputs as the `outputs` of a series."""
    plan_settings = FileSettings(
        missing=settings.missing,
        decimal=settings.decimal,
        encoding=settings.encoding,
        timezone=settings.timezone,
        date_order=settings.date_order,
        dt=settings.dt,
    )
    columns = TrainingColumns(Columns(series.columns.inputs, [], []), [], [])
    try:
        return read_files(path, replace(plan_settings, outputs=series.columns.inputs), columns)
    except LatentDriftError as error:
        raise LatentDriftError(str(error).replace("data.outputs", "the inputs in task.inputs_path")) from error


def _compute_planned_intervals(series: Series, row_count: int, path: str, settings: FileSettings) -> np.ndarray:
    """Return the `dt` of the last `row_count` rows from their time cells, in the unit of the earlier rows' `dt`."""
    rows = series.trajectories[0][-row_count - CLOCK_HISTORY_LENGTH :]
    columns = [pd.Series(series.labels[name][rows], name=name) for name in series.time_columns]
    intervals = np.diff(compute_elapsed_times(columns, settings.date_order, settings.decimal, settings.timezone))
    logged_intervals, planned_intervals = intervals[:-row_count], intervals[-row_count:]
    first_time, last_logged_time = columns[-1].iloc[-row_count], columns[-1].iloc[-row_count - 1]
    require(planned_intervals[0] > 0, f"{path} starts at {first_time}, but the log ends at {last_logged_time}")
    if not len(logged_intervals):
        return planned_intervals
    return planned_intervals * series.dt[rows[1:-row_count]].sum() / logged_intervals.sum()
