"""Predictions of a series together with their metrics, from which a report and a verdict are made."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from latentdrift.evaluation.metrics import Metrics
from latentdrift.evaluation.predictions import compute_band, get_output_metric_names
from latentdrift.filters.forecast import Forecast
from latentdrift.series import Series

_STRETCH_FRACTION = 0.1  # of the scored rows
_MIN_STRETCH_LENGTH, _MAX_STRETCH_LENGTH = 20, 400


class RowSource(NamedTuple):
    name: str  # completes "on …"
    metric_prefix: str


class Horizon(NamedTuple):
    label: str
    metric_prefix: str
    coverage_metric: str


ONE_STEP = Horizon("one-step", "one_step", "coverage")
FREE_RUN = Horizon("free-run", "free_run", "free_run_coverage")
GIVEN_ROWS = RowSource("these rows", "")


class Baseline(NamedTuple):
    label: str
    rmse: np.ndarray  # [M]
    fit: np.ndarray  # [M], in percent


@dataclass
class Assessment:
    series: Series
    horizon: Horizon
    predicted: np.ndarray  # [rows, M]
    low: np.ndarray  # the bounds of the 90% band
    high: np.ndarray
    is_scored: np.ndarray  # [rows]
    metrics: Metrics  # without `source.metric_prefix`
    source: RowSource

    @classmethod
    def from_one_step(
        cls,
        series: Series,
        predicted: np.ndarray,
        predicted_std: np.ndarray,
        is_scored: np.ndarray,
        metrics: Metrics,
        source: RowSource = GIVEN_ROWS,
    ) -> Assessment:
        """`metrics` includes the result of `compute_one_step_metrics`."""
        return cls(series, ONE_STEP, predicted, *compute_band(predicted, predicted_std), is_scored, metrics, source)

    @classmethod
    def from_free_run(
        cls, series: Series, forecast: Forecast, metrics: Metrics, source: RowSource = GIVEN_ROWS
    ) -> Assessment:
        """`metrics` includes the result of `compute_free_run_metrics`."""
        return cls(series, FREE_RUN, forecast.predicted, forecast.low, forecast.high, forecast.free, metrics, source)

    @cached_property
    def rmse(self) -> np.ndarray:
        return self._get_output_values(f"{self.horizon.metric_prefix}_rmse")

    @cached_property
    def fit(self) -> np.ndarray:
        return self._get_output_values(f"{self.horizon.metric_prefix}_fit")

    @cached_property
    def coverage(self) -> np.ndarray:
        return self._get_output_values(self.horizon.coverage_metric)

    @cached_property
    def baseline(self) -> Baseline | None:
        """The linear baseline or, for a model without one, persistence."""
        labels = {
            f"linear_{self.horizon.metric_prefix}": "the linear baseline",
            "persistence": "the last-value baseline",
        }
        for prefix, label in labels.items():
            if f"{prefix}_rmse" in self.metrics:
                return Baseline(label, *(self._get_output_values(f"{prefix}_{name}") for name in ("rmse", "fit")))
        return None

    @cached_property
    def output_order(self) -> np.ndarray:
        """The indices of the targets, and then those of the other outputs from the worst fit to the best."""
        target_indices = self.series.target_indices or ()
        return np.array([*target_indices, *(index for index in np.argsort(self.fit) if index not in target_indices)])

    def select_objective(self, *, has_common_unit: bool) -> str:
        """Return the name of the error to minimise. An RMSE may pool the outputs only if they have one unit."""
        can_pool = len(self.rmse) == 1 or (has_common_unit and not self.series.target_indices)
        return f"{self.source.metric_prefix}{self.horizon.metric_prefix}_{'rmse' if can_pool else 'nrmse'}"

    def compute_residuals(self, output_index: int) -> np.ndarray:
        """Return the observations minus the predictions [rows], with NaN in the rows that are not scored."""
        return np.where(self.is_scored, self.series.outputs[:, output_index] - self.predicted[:, output_index], np.nan)

    def find_worst_stretch(self, output_index: int) -> np.ndarray:
        """Return the consecutive scored rows of one trajectory over which the output's squared error is largest."""
        squared_errors = np.nan_to_num(self.compute_residuals(output_index)).clip(-1e100, 1e100) ** 2
        length = int(np.clip(_STRETCH_FRACTION * self.is_scored.sum(), _MIN_STRETCH_LENGTH, _MAX_STRETCH_LENGTH))
        worst_rows, worst_sum = np.empty(0, int), 0.0
        for rows in self.series.trajectories:
            rows = rows[self.is_scored[rows]]
            if len(rows):
                window_sums = np.convolve(squared_errors[rows], np.ones(min(length, len(rows))), "valid")
                if window_sums.max() > worst_sum:
                    worst_rows, worst_sum = rows[window_sums.argmax() :][:length], window_sums.max()
        return worst_rows

    def _get_output_values(self, name: str) -> np.ndarray:
        return np.array([self.metrics[key] for key in get_output_metric_names(name, self.series)])
