"""The metrics and the report of a live stream, in bounded memory."""

from collections import Counter, deque

import numpy as np

from latentdrift.reporting.charts import FOREGROUND_COLOUR, MAX_CHANNEL_COUNT, Axis, Chart, Panel, Trace
from latentdrift.reporting.result import Result, Section
from latentdrift.series import Series
from latentdrift.tasks.live.processor import Answer

_PLOTTED_ROW_COUNT = 5_000
_HEADLINE = {
    "rows": "Rows",
    "skipped_lines": "Skipped lines",
    "one_step_rmse": "One-step RMSE",
    "anomaly_fraction": "Fraction of rows with an anomaly",
}


class RunningSummary:
    def __init__(self, warmup: int) -> None:
        self.first_scored_row = max(warmup, 1)
        self.row_count, self.error_count, self.squared_error_sum = 0, 0, 0.0
        self.flag_counts: Counter[str] = Counter()
        self.output_names: list[str] = []
        # Each has the anomaly score, the plotted outputs, and their predictions.
        self.recent_rows: deque[list[float]] = deque(maxlen=_PLOTTED_ROW_COUNT)

    def add_rows(self, series: Series, answer: Answer) -> None:
        errors = (answer.predicted - series.outputs)[max(self.first_scored_row - self.row_count, 0) :]
        errors = errors[np.isfinite(errors)]
        self.error_count += len(errors)
        self.squared_error_sum += errors @ errors
        for name, mask in answer.flag_masks.items():
            self.flag_counts[name] += int(np.count_nonzero(mask))
        self.row_count += len(series)

        self.output_names = series.columns.outputs[:MAX_CHANNEL_COUNT]
        scores = np.full(len(series), np.nan) if answer.anomaly_score is None else answer.anomaly_score
        rows = np.column_stack([scores, series.outputs[:, :MAX_CHANNEL_COUNT], answer.predicted[:, :MAX_CHANNEL_COUNT]])
        self.recent_rows.extend(rows[-_PLOTTED_ROW_COUNT:].tolist())

    def build_result(self, skipped_line_count: int) -> Result:
        metrics: dict[str, float] = {"rows": self.row_count, "skipped_lines": skipped_line_count}
        metrics |= {name: count / self.row_count for name, count in self.flag_counts.items()}
        if self.error_count:
            metrics["one_step_rmse"] = (self.squared_error_sum / self.error_count) ** 0.5
        result = Result("Live stream", "one_step_rmse", metrics, dict(_HEADLINE))
        if self.row_count:
            text = f"The last {len(self.recent_rows):,} rows. Standard output received the table of all rows."
            result.sections.append(Section("Latest rows", text, self._plot_recent_rows(), shows_rows=True))
        return result

    def _plot_recent_rows(self) -> Chart:
        scores, outputs, predicted = np.split(np.array(self.recent_rows).T, [1, 1 + len(self.output_names)])
        panels = [
            Panel(name, [Trace("observation", observed_values), Trace("prediction", predicted_values)])
            for name, observed_values, predicted_values in zip(self.output_names, outputs, predicted, strict=True)
        ]
        if not np.isnan(scores).all():
            threshold = Trace("threshold", np.ones(scores.size), colour=FOREGROUND_COLOUR)
            panels.insert(0, Panel("Anomaly score", [Trace("score", scores[0]), threshold]))
        axis = Axis("row", np.arange(self.row_count - scores.size, self.row_count, dtype=float))
        return Chart(axis, panels, shaded=scores[0] > 1)
