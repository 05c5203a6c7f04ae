"""Encode charts as JSON for `assets/charts.js`. A long trace is reduced to the extremes of each bucket of points."""

import base64
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from latentdrift.reporting.charts import COLOURS, Chart, Panel

_MAX_PAGE_VALUE_COUNT = 500_000  # float32 values, which are 2.7 MB in base64
_MAX_PAGE_LABEL_COUNT = 12_000
_MAX_POINT_COUNT = 50_000  # of one trace
_MAX_MAGNITUDE = 1e30  # within the range of float32


def encode_charts(charts: Sequence[Chart]) -> list[dict[str, Any]]:
    """Encode the charts of one page, within its size limit. What a short chart leaves unused goes to longer ones."""
    encoded_charts = {}
    array_counts = [_count_arrays(chart) for chart in charts]
    remaining_value_count, remaining_array_count = _MAX_PAGE_VALUE_COUNT, sum(array_counts)
    for index in np.argsort([len(chart.axis.positions) for chart in charts]):
        max_point_count = min(remaining_value_count // remaining_array_count, _MAX_POINT_COUNT)
        buckets = _Buckets(charts[index], max_point_count)
        encoded_charts[index] = _encode_chart(charts[index], buckets, _MAX_PAGE_LABEL_COUNT // len(charts))
        remaining_value_count -= min(len(buckets.points), max_point_count) * array_counts[index]
        remaining_array_count -= array_counts[index]
    return [encoded_charts[index] for index in range(len(charts))]


def _count_arrays(chart: Chart) -> int:
    """The positions are float64, so they count twice."""
    trace_array_count = sum(1 if trace.band is None else 3 for panel in chart.panels for trace in panel.traces)
    return 2 + (chart.shaded is not None) + trace_array_count


class _Buckets:
    """Runs of `size` consecutive points. Each is drawn as two points, unless `size` is 1."""

    def __init__(self, chart: Chart, max_point_count: int) -> None:
        point_count = len(chart.axis.positions)
        self.order = slice(None) if chart.order is None else chart.order
        self.size = 1 if point_count <= max_point_count else math.ceil(point_count / max(max_point_count // 2, 1))
        self.starts = np.arange(0, point_count, self.size)
        self.points = self.starts
        if self.size > 1:
            self.points = np.column_stack([self.starts, np.minimum(self.starts + self.size, point_count) - 1]).ravel()

    def reduce_line(self, values: np.ndarray) -> np.ndarray:
        """Return each bucket's minimum and maximum, the maximum first if the values fall across the bucket."""
        values = np.asarray(values, float)[self.order]
        if self.size == 1:
            return values
        extremes = np.column_stack([np.fmin.reduceat(values, self.starts), np.fmax.reduceat(values, self.starts)])
        is_falling = values[self.points[::2]] > values[self.points[1::2]]
        return np.where(is_falling[:, None], extremes[:, ::-1], extremes).ravel()

    def reduce_bound(self, values: np.ndarray, function: np.ufunc) -> np.ndarray:
        values = np.asarray(values, float)[self.order]
        return values if self.size == 1 else function.reduceat(values, self.starts).repeat(2)


def _encode_chart(chart: Chart, buckets: _Buckets, max_label_count: int) -> dict[str, Any]:
    axis, points = chart.axis, buckets.points
    label_stride = math.ceil(len(points) / max_label_count)
    is_broken = chart.breaks is not None and len(chart.breaks) <= max_label_count
    return {
        "title": axis.title,
        "positions": _encode_array(axis.positions[points], "<f8"),
        "labels": None if axis.format_points is None else axis.format_points(points[::label_stride]),
        "labelStride": label_stride,
        "bucketSize": buckets.size,
        "breaks": np.searchsorted(points, chart.breaks).tolist() if is_broken else [],  # type: ignore[arg-type]
        "shaded": None if chart.shaded is None else _encode_array(buckets.reduce_bound(chart.shaded, np.fmax)),
        "panels": [_encode_panel(panel, buckets) for panel in chart.panels],
    }


def _encode_panel(panel: Panel, buckets: _Buckets) -> dict[str, Any]:
    traces = []
    default_colours = iter(COLOURS * len(panel.traces))
    for trace in panel.traces:
        arrays = [buckets.reduce_line(trace.values)]
        if trace.band is not None:
            arrays += [buckets.reduce_bound(trace.band[0], np.fmin), buckets.reduce_bound(trace.band[1], np.fmax)]
        finite_values = arrays[0][np.isfinite(arrays[0])]
        offset = float(finite_values[0]) if len(finite_values) else 0.0  # float32 resolves the deviations from it
        traces.append(
            {
                "label": str(trace.label),
                "colour": trace.colour or next(default_colours),
                "isStepped": trace.is_stepped,
                "offset": offset,
                "arrays": [_encode_array((array - offset).clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)) for array in arrays],
            }
        )
    return {"title": str(panel.title), "height": panel.height, "traces": traces}


def _encode_array(values: np.ndarray, dtype: str = "<f4") -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()
