"""`task=forecast`: predict the outputs from the inputs alone, after a warm-up or after the whole log."""

from dataclasses import replace

import numpy as np

from latentdrift.checkpoint import Checkpoint
from latentdrift.errors import require
from latentdrift.evaluation.assessment import Assessment
from latentdrift.evaluation.predictions import compute_free_run_metrics
from latentdrift.filters.forecast import Forecast, compute_min_warmup, forecast
from latentdrift.filters.offsets import find_biased_rows
from latentdrift.reporting.prediction_sections import add_assessments, add_future_forecast
from latentdrift.reporting.result import Result
from latentdrift.reporting.tables import build_channel_columns, build_row_table
from latentdrift.series import Series
from latentdrift.settings.tasks import DEFAULT_WARMUP, ForecastSettings
from latentdrift.tasks.filtering import flag_unreliable_rows
from latentdrift.tasks.future_rows import append_future_rows, append_planned_rows, count_logged_rows
from latentdrift.tasks.job import Job


def run(job: Job) -> Result:
    settings = job.section("task", ForecastSettings)
    job.reject_unused_overrides("estimator")
    checkpoint, series = job.model_and_data(blank_tail=True)
    data_row_count = len(series)
    series = _append_requested_rows(job, settings, checkpoint, series)
    is_appended = np.arange(len(series)) >= data_row_count
    min_warmup = compute_min_warmup(checkpoint.model)
    warmups = _select_warmups(settings, series, is_appended, max(DEFAULT_WARMUP, min_warmup))
    require(
        is_appended.any() or (series.position >= warmups).any(),
        f"task.warmup is {warmups[0]}, which leaves no row to forecast; lower it, or add rows with task.extend",
    )
    is_warmup = series.position < warmups
    masked_series = replace(series, outputs=np.where(is_warmup[:, None], series.outputs, np.nan))
    is_outside_training = checkpoint.find_rows_outside_training(masked_series)
    prediction = _run_forecasts(job, checkpoint, masked_series, warmups)
    prediction = prediction._replace(free=prediction.free | is_appended)
    free_outputs = np.where(prediction.free[:, None], prediction.predicted, np.nan)
    is_outside_training |= checkpoint.find_rows_outside_training(replace(series, outputs=free_outputs))

    has_scored_rows = not np.isnan(series.outputs[prediction.free]).all()
    baseline = checkpoint.baseline if has_scored_rows else None
    metrics = compute_free_run_metrics(series, prediction, baseline, int(warmups.min()))
    metrics["coverage"] = metrics["free_run_coverage"]
    assessment = Assessment.from_free_run(series, prediction, metrics)
    result = Result("Forecast", assessment.select_objective(has_common_unit=job.is_simulated))
    if has_scored_rows:
        add_assessments(result, [assessment])
    else:
        add_future_forecast(result, assessment)
    if short_count := sum(not prediction.free[rows].any() for rows in series.trajectories):
        result.warnings.append(f"{short_count} trajectories end within the warm-up, and so have no forecast.")
    if warmups.min() < min_warmup:
        result.warnings.append(
            f"The warm-up has {warmups.min()} rows, but the model's dead time needs {min_warmup}. The initial state "
            "depends on unknown inputs from before the log, so the band may be too narrow."
        )
    if len(find_biased_rows(series, prediction.compute_z_scores(masked_series.outputs), warmups)):
        result.warnings.append(
            "The one-step errors at the end of the warm-up are biased, so the plant differs from the model. "
            "The forecast's band may be too narrow."
        )
    output_names = series.columns.outputs
    columns = [
        *build_channel_columns(output_names, _pred=prediction.predicted, _lo=prediction.low, _hi=prediction.high),
        ("free_run", prediction.free),
        *flag_unreliable_rows(result, series, is_outside_training, checkpoint.ranges),
    ]
    result.tables["forecast.csv"] = build_row_table(series, columns)
    return result


def _append_requested_rows(job: Job, settings: ForecastSettings, checkpoint: Checkpoint, series: Series) -> Series:
    file_settings = None if job.is_simulated else job.get_file_settings(checkpoint)
    if settings.inputs_path is not None:
        require(file_settings, "task.inputs_path needs data=file")
        assert file_settings is not None
        series = append_planned_rows(series, settings.inputs_path, file_settings)
    return append_future_rows(series, settings.extend, file_settings)


def _select_warmups(settings: ForecastSettings, series: Series, is_appended: np.ndarray, default: int) -> np.ndarray:
    """Return the warm-up of each row's trajectory. By default, future rows are forecast from the whole log."""
    if settings.warmup is not None:
        return np.full(len(series), settings.warmup)
    logged_row_counts = count_logged_rows(series, is_appended)
    has_future_rows = (series.position >= logged_row_counts).any()
    return logged_row_counts if has_future_rows else np.full(len(series), default)


def _run_forecasts(job: Job, checkpoint: Checkpoint, series: Series, warmups: np.ndarray) -> Forecast:
    """Forecast the trajectories that share a warm-up together."""
    filter, generator = job.filter(checkpoint.model, series), job.generator("filter")
    predicted, low, high = np.empty((3, *series.outputs.shape))
    combined = Forecast(predicted, low, high, free=np.empty(len(series), bool))
    with job.create_progress_bar("forecasting", len(series)) as progress_bar:
        for warmup in np.unique(warmups):
            rows = warmups == warmup
            part = forecast(filter, series.take(rows), int(warmup), generator, on_progress=progress_bar.update)
            for combined_values, values in zip(combined, part, strict=True):
                combined_values[rows] = values
    return combined
