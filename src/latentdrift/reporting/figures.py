"""The style and the layout of static Matplotlib figures. `charts` has the zoomable ones."""

from typing import Any

lazy import matplotlib as mpl
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from latentdrift.reporting.charts import COLOURS as COLOURS
from latentdrift.reporting.charts import FOREGROUND_COLOUR as FOREGROUND_COLOUR
from latentdrift.reporting.charts import MAX_CHANNEL_COUNT as MAX_CHANNEL_COUNT

_MAX_LABEL_LENGTH = 40
_LEGEND_WIDTH = 150  # in characters

STYLE: Any = {
    "axes.prop_cycle": f"cycler(color={COLOURS})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.min_exponent": 4,
    "axes.grid": True,
    "axes.titlesize": 10,
    "grid.color": "#ececec",
    "axes.axisbelow": True,
    "font.size": 9,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
}


def escape_label(name: object) -> str:
    """Truncate a user's text, and escape it so that Matplotlib does not parse it as mathtext."""
    return str(name)[:_MAX_LABEL_LENGTH].replace("$", r"\$")


def create_panels(
    row_count: int, column_count: int = 1, height: float = 1.8, **subplot_options: Any
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its panels in row-major order. `height` is that of one row, in inches."""
    mpl.rcParams.update(STYLE)  # ticks and legends read it later, when they are drawn
    figure = Figure(figsize=(10, 0.7 + row_count * height), layout="constrained")
    return figure, list(figure.subplots(row_count, column_count, squeeze=False, **subplot_options).flat)


def add_legend(figure: Figure) -> Figure:
    """Add one legend above all panels, with each label once, and return `figure`."""
    handle_by_label = {
        label: handle for panel in figure.axes for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    entry_width = 8 + max(map(len, handle_by_label), default=0)
    column_count = max(1, min(len(handle_by_label), _LEGEND_WIDTH // entry_width))
    figure.legend(
        handle_by_label.values(),
        handle_by_label.keys(),
        loc="outside upper center",
        ncols=column_count,
        markerscale=1.5,
    )
    return figure
