"""The entries of `metrics.json` for state estimates, one-step predictions and free runs."""

import numpy as np
import torch

from latentdrift.distributions import align_periodic
from latentdrift.evaluation.metrics import (
    Metrics,
    PooledStatistic,
    compute_band_coverage,
    compute_column_std,
    compute_interval_coverage,
    compute_mean,
    compute_prediction_rmse,
    compute_rmse,
)
from latentdrift.filters.estimate import Estimate
from latentdrift.filters.forecast import BAND_Z_SCORE, Forecast
from latentdrift.models.arx import Arx
from latentdrift.series import Series, apply_forward_fill


def compute_state_metrics(series: Series, estimate: Estimate, is_scored: np.ndarray) -> Metrics:
    """Compare `estimate` with the true states of `series`."""
    errors = (estimate.mean - series.states)[is_scored]
    return {
        "rmse": compute_rmse(errors),
        "time_averaged_rmse": compute_mean(np.sqrt((errors**2).mean(1))),
        "state_coverage": compute_band_coverage(series.states, estimate.mean, estimate.std, is_scored),
    }


def compute_one_step_metrics(
    series: Series, predicted: np.ndarray, predicted_std: np.ndarray, baseline: Arx | None, is_scored: np.ndarray
) -> Metrics:
    """Score one-step predictions, together with those of the linear `baseline` and of persistence."""
    scorer = _Scorer(series, is_scored)
    metrics = scorer.score_predictions("one_step", predicted)
    metrics |= scorer.score_band("coverage", *compute_band(predicted, predicted_std))
    if baseline is not None:
        metrics |= scorer.score_predictions("linear_one_step", baseline.predict(series))
    earlier_rows, later_rows = series.pairs
    last_observations = np.full_like(series.outputs, np.nan)
    last_observations[later_rows] = apply_forward_fill(series.outputs, series)[earlier_rows]
    return metrics | scorer.score_predictions("persistence", last_observations)


def compute_free_run_metrics(series: Series, forecast: Forecast, baseline: Arx | None, warmup: int) -> Metrics:
    """Score the rows of `forecast` after the warm-up, together with the free run of the linear `baseline`."""
    scorer = _Scorer(series, forecast.free)
    metrics = scorer.score_predictions("free_run", forecast.predicted)
    metrics |= scorer.score_band("free_run_coverage", forecast.low, forecast.high)
    if baseline is not None:
        metrics |= scorer.score_predictions("linear_free_run", baseline.predict(series, warmup))
    return metrics


def compute_band(mean: np.ndarray, std: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds of the Gaussian 90% band."""
    return mean - BAND_Z_SCORE * std, mean + BAND_Z_SCORE * std


def get_output_metric_names(name: str, series: Series) -> list[str]:
    """Return the name under which each output has the metric `name`."""
    output_names = series.columns.outputs
    return [name] if len(output_names) == 1 else [f"{name}/{output_name}" for output_name in output_names]


class _Scorer:
    def __init__(self, series: Series, is_scored: np.ndarray) -> None:
        self.series, self.is_scored = series, is_scored
        output_std = compute_column_std(series.outputs, is_scored)
        self.output_std = np.where(output_std > 0, output_std, np.nan)

    def score_predictions(self, prefix: str, predicted: np.ndarray) -> Metrics:
        """Return the RMSE, and two measures without a unit whose overall values are means over the targets."""
        if self.series.output_periods is not None:
            observations = torch.tensor(self.series.outputs)
            predicted = align_periodic(torch.tensor(predicted), observations, self.series.output_periods).numpy()
        rmse = compute_prediction_rmse(predicted, self.series.outputs, self.is_scored)
        relative_errors = rmse.by_column / self.output_std
        nrmse = compute_mean(relative_errors[list(self.series.target_indices or range(len(relative_errors)))])
        fit = PooledStatistic(100 * (1 - nrmse), 100 * (1 - relative_errors))
        return (
            self._build_metrics(f"{prefix}_rmse", rmse)
            | {f"{prefix}_nrmse": nrmse}
            | self._build_metrics(f"{prefix}_fit", fit)
        )

    def score_band(self, name: str, low: np.ndarray, high: np.ndarray) -> Metrics:
        return self._build_metrics(name, compute_interval_coverage(self.series.outputs, low, high, self.is_scored))

    def _build_metrics(self, name: str, statistic: PooledStatistic) -> Metrics:
        output_values = zip(get_output_metric_names(name, self.series), statistic.by_column, strict=True)
        return {name: statistic.overall} | dict(output_values)
