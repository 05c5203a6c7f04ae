"""Means over seeds with their confidence intervals, as table cells and as figures."""

import math
import re
import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.transforms import ScaledTranslation

from latentdrift.reporting import figures, page

_MAX_PANEL_COLUMN_COUNT = 3
_CATEGORY_WIDTH = 0.6  # of the interval over which the series of one category are spread
_JOB_OFFSET = 7 / 72  # in inches: the jobs' dots lie beside their interval
_AXIS_MARGIN = 0.5  # of the jobs' range: a wider interval is cut off, so that the dots stay apart
_MIN_RELATIVE_WIDTH = 1e-3  # of an interval, when it sets the number of digits
_MAX_LABEL_LINE_LENGTH = 36
_METRIC_RANGES = (
    (r"\w*(coverage|_fraction)|lost|whiteness_p", (0.0, 1.0)),
    (r"\w*_fit", (-math.inf, 100.0)),
    (r"innovation_autocorrelation", (-1.0, 1.0)),
    (r"\w*(rmse|_seconds|_variance|_error)|crps|ess(_min)?|epochs|states|rows\w*|skipped_readings", (0.0, math.inf)),
)


class MeanInterval(NamedTuple):
    """The 95% t-interval, whose bounds are NaN for a single value."""

    mean: float
    low: float
    high: float


def compute_mean_interval(values: pd.Series, metric: str) -> MeanInterval:
    """Limit the interval to the values that `metric` can take."""
    half_width = values.sem() * stdtrit(values.count() - 1, 0.975)
    bounds = np.clip([values.mean() - half_width, values.mean() + half_width], *_get_metric_range(metric, values))
    return MeanInterval(values.mean(), *bounds)


def format_mean_interval(values: pd.Series, metric: str) -> str:
    """Return the mean and the interval on two lines, rounded to the second significant digit of its width."""
    interval = compute_mean_interval(values, metric)
    if not 0 < interval.high - interval.low < math.inf:
        return page.format_number(interval.mean)
    width = max(interval.high - interval.low, _MIN_RELATIVE_WIDTH * abs(interval.mean))
    decimal_count = 1 - math.floor(math.log10(width))
    mean, low, high = (f"{round(value, decimal_count):,.{max(decimal_count, 0)}f}" for value in interval)
    return f"{mean}\n({low}\N{NO-BREAK SPACE}to\N{NO-BREAK SPACE}{high})"


def plot_metrics_by_setting(
    table: pd.DataFrame, setting: str, colour_setting: str | None, metrics: Mapping[str, str | None]
) -> Figure:
    """Plot each metric against `setting`, with one series for each value of `colour_setting`.

    `metrics` maps each metric to that of its baseline, if it has one.
    """
    column_count = min(_MAX_PANEL_COLUMN_COUNT, len(metrics))
    figure, panels = figures.create_panels(math.ceil(len(metrics) / column_count), column_count, height=2.4)
    x = pd.to_numeric(table[setting], errors="coerce")
    is_numeric = bool(x.notna().all())
    category_indices, categories = pd.factorize(table[setting])
    if not is_numeric:
        x = pd.Series(category_indices, table.index)
    groups = table.groupby(colour_setting or (lambda _: ""), sort=False)

    for panel, (metric, baseline_metric) in zip(panels, metrics.items(), strict=False):
        if is_numeric and x.min() > 0 and x.max() >= 10 * x.min():
            panel.set_xscale("log")
        for group_index, (group_name, group) in enumerate(groups):
            offset = 0 if is_numeric else _CATEGORY_WIDTH * ((group_index + 0.5) / len(groups) - 0.5)
            label = figures.escape_label(f"{colour_setting}={group_name}") if colour_setting else "mean"
            style = {"fmt": "o-" if is_numeric else "o", "color": figures.COLOURS[group_index], "label": label}
            _plot_group(panel, x[group.index] + offset, group[metric], style)
        if baseline_metric is not None:
            panel.plot(x, table[baseline_metric], "_", color=figures.FOREGROUND_COLOUR, ms=14, label="linear baseline")
        _limit_y_axis(panel, table[[metric, baseline_metric or metric]].to_numpy(float))
        panel.set(xlabel=_wrap_label(setting), title=_wrap_label(metric))
        panel.set_xmargin(0.12)
        if not is_numeric:
            labels = [figures.escape_label(category) for category in categories]
            is_crowded = len(labels) * max(map(len, labels)) > _MAX_LABEL_LINE_LENGTH
            rotation, alignment = (35, "right") if is_crowded else (0, "center")
            panel.set_xticks(range(len(labels)), labels, rotation=rotation, ha=alignment)
            panel.set_xlim(-0.5, len(labels) - 0.5)
    for panel in panels[len(metrics) :]:
        panel.set_visible(False)
    return figures.add_legend(figure)


def _get_metric_range(metric: str, values: pd.Series) -> tuple[float, float]:
    """A user's metric may share a built-in one's name, so a range applies only if it holds `values`."""
    for pattern, (minimum, maximum) in _METRIC_RANGES:
        if re.search(rf"(^|/)({pattern})($|/)", metric) and values.dropna().between(minimum, maximum).all():
            return minimum, maximum
    return -math.inf, math.inf


def _plot_group(panel: Axes, positions: pd.Series, values: pd.Series, style: dict[str, Any]) -> None:
    intervals = {
        position: compute_mean_interval(position_values, str(values.name))
        for position, position_values in values.groupby(positions)
    }
    means, lows, highs = np.transpose(list(intervals.values()))
    panel.errorbar(list(intervals), means, np.abs([means - lows, highs - means]), capsize=3, ms=4, **style)
    (dots,) = panel.plot(positions, values, ".", color=style["color"], alpha=0.6, zorder=3)
    dots.set_transform(panel.transData + ScaledTranslation(_JOB_OFFSET, 0, panel.figure.dpi_scale_trans))


def _limit_y_axis(panel: Axes, values: np.ndarray) -> None:
    minimum, maximum = np.nanmin(values), np.nanmax(values)
    if maximum > minimum:
        low, high = panel.get_ylim()
        margin = _AXIS_MARGIN * (maximum - minimum)
        panel.set_ylim(max(low, minimum - margin), min(high, maximum + margin))


def _wrap_label(name: str) -> str:
    return "\n".join(map(figures.escape_label, textwrap.wrap(name, _MAX_LABEL_LINE_LENGTH)))
