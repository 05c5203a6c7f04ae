"""Zoomable charts, which the browser draws with uPlot. Use one as the `figure` of a `Section`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from latentdrift.series import Series

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#666666"]
FOREGROUND_COLOUR = "#222222"
MAX_CHANNEL_COUNT = 6  # of one kind in one figure


class Trace(NamedTuple):
    label: str
    values: np.ndarray  # [points]; NaN interrupts the line
    band: tuple[np.ndarray, np.ndarray] | None = None  # the lower and the upper bound of the 90% band
    colour: str | None = None  # None takes the next of `COLOURS`
    is_stepped: bool = False  # each value holds until the next point


class Panel(NamedTuple):
    title: str
    traces: Sequence[Trace]
    height: int = 170  # in CSS pixels


class Axis(NamedTuple):
    title: str
    positions: np.ndarray  # [points], increasing
    format_points: Callable[[np.ndarray], list[str]] | None = None  # point indices -> tick labels; None shows positions


class Chart(NamedTuple):
    """Panels that share a horizontal axis."""

    axis: Axis
    panels: Sequence[Panel]
    shaded: np.ndarray | None = None  # [points]: a mask of the points with a grey background
    order: np.ndarray | None = None  # [points]: each point's index in `shaded` and in the traces; None is the identity
    breaks: np.ndarray | None = None  # the indices of the points that are not joined to the previous point


def plot_record(
    series: Series, panels: Sequence[Panel], *, shaded: np.ndarray | None = None, rows: np.ndarray | None = None
) -> Chart:
    """Plot traces that have one value for each row of `series`, on its clock, one trajectory after another.

    `rows` selects the rows to plot, in time order; the default is all.
    """
    rows = np.concatenate(series.trajectories) if rows is None else rows
    breaks = np.flatnonzero(np.diff(series.trajectory[rows])) + 1
    return Chart(_build_axis(series, rows, breaks), panels, shaded, rows, breaks)


def build_channel_panels(names: Sequence[str], values: np.ndarray) -> list[Panel]:
    """Return a panel for each of the first columns of `values`."""
    columns = zip(names[:MAX_CHANNEL_COUNT], values.T, strict=False)
    return [Panel(name, [Trace("value", column)], 110) for name, column in columns]


def build_input_panels(series: Series) -> list[Panel]:
    columns = zip(series.columns.inputs[:MAX_CHANNEL_COUNT], series.inputs.T, strict=False)
    return [Panel(name, [Trace("input", values, colour=COLOURS[2], is_stepped=True)], 70) for name, values in columns]


def describe_selection(channel_count: int, role: str) -> str:
    return (
        f"Shown: the first {MAX_CHANNEL_COUNT} of {channel_count} {role}." if channel_count > MAX_CHANNEL_COUNT else ""
    )


def format_rows(series: Series, rows: np.ndarray) -> list[str]:
    """Return each row's time as the file gives it, or else its row number, after the name of its trajectory."""
    clock_columns = [series.labels[name][rows] for name in series.time_columns] or [series.row_numbers[rows]]
    texts = [pd.Series(column).astype("str").fillna("") for column in clock_columns]
    labels = [" ".join(cells) for cells in zip(*texts, strict=True)]
    if len(series.trajectories) == 1:
        return labels
    group_columns = [series.labels[name][rows] for name in series.group_columns] or [series.trajectory[rows]]
    group_names = ["/".join(map(str, cells)) for cells in zip(*group_columns, strict=True)]
    return [f"[{group_name}] {label}" for group_name, label in zip(group_names, labels, strict=True)]


def get_clock_name(series: Series) -> str:
    return " ".join(series.time_columns) or "row"


def _build_axis(series: Series, rows: np.ndarray, breaks: np.ndarray) -> Axis:
    """Use a numeric clock as it is. Otherwise space the rows by their intervals, and label them with their times."""
    title = get_clock_name(series)
    intervals = np.nan_to_num(series.dt[rows], nan=series.typical_dt or 1.0)
    if not len(breaks) and len(series.time_columns) <= 1:
        times = series.labels[title][rows] if series.time_columns else series.row_numbers[rows]
        if _is_proportional_clock(times, intervals):
            return Axis(title, times.astype(float))
    if len(series.trajectories) > 1:
        title = f"[{'/'.join(series.group_columns) or 'trajectory'}] {title}"
    return Axis(title, np.cumsum(intervals), lambda points: format_rows(series, rows[points]))


def _is_proportional_clock(times: np.ndarray, intervals: np.ndarray) -> bool:
    """Return whether `times` are numbers whose steps are proportional to `intervals`, unlike those of 20240131."""
    if times.dtype.kind not in "iuf" or len(times) < 2:
        return False
    ratios = np.diff(times.astype(float)) / intervals[1:]
    return bool(ratios[0] > 0 and np.allclose(ratios, ratios[0], rtol=1e-2))
