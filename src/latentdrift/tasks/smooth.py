"""`task=smooth`: estimate the state at each row of a log, from later rows too."""

import time

import numpy as np

from latentdrift.errors import require
from latentdrift.evaluation.metrics import compute_diagnostics, count_skipped_observations
from latentdrift.evaluation.predictions import compute_one_step_metrics, compute_state_metrics
from latentdrift.filters.delayed_inputs import estimate_states
from latentdrift.filters.forecast import BAND_Z_SCORE
from latentdrift.reporting.charts import FOREGROUND_COLOUR, MAX_CHANNEL_COUNT, Chart, Panel, Trace, plot_record
from latentdrift.reporting.result import Result, Section
from latentdrift.reporting.tables import build_channel_columns, build_row_table
from latentdrift.series import Series
from latentdrift.settings.inference import SmoothSettings
from latentdrift.smoothers.batch import run_smoother
from latentdrift.tasks.filtering import build_prior, flag_unreliable_rows
from latentdrift.tasks.job import Job

_HEADLINE = {"rmse": "State RMSE", "state_coverage": "Coverage of the 90% band", "log_likelihood": "Log-likelihood"}


def run(job: Job) -> Result:
    settings = job.section("task", SmoothSettings)
    job.reject_unused_overrides("estimator")
    checkpoint, series = job.model_and_data()
    is_outside_training, is_scored = checkpoint.find_rows_outside_training(series), series.position >= settings.warmup
    require(is_scored.any(), f"task.warmup is {settings.warmup}, but no trajectory is longer than that")
    filter, prior = job.filter(checkpoint.model, series), build_prior(job, series)
    start_time = time.perf_counter()
    with job.create_progress_bar("smoothing", len(series)) as progress_bar:
        estimate = estimate_states(
            run_smoother,
            filter,
            series,
            job.generator("filter"),
            lag=settings.lag,
            prior=prior,
            on_progress=progress_bar.update,
        )
    metrics = {"smooth_seconds": time.perf_counter() - start_time}
    if estimate.log_likelihood is not None:
        metrics["log_likelihood"] = estimate.log_likelihood.sum()
    if series.has_states:
        metrics |= compute_state_metrics(series, estimate, is_scored)
    metrics |= compute_one_step_metrics(
        series, estimate.predicted, estimate.predicted_std, checkpoint.baseline, is_scored & (series.position > 0)
    )
    diagnostic_metrics, is_lost = compute_diagnostics(estimate, series, filter.settings.particles)

    objective = "rmse" if series.has_states else "one_step_rmse"
    result = Result("Smoothed states", objective, metrics | diagnostic_metrics, dict(_HEADLINE))
    assert estimate.filtered is not None and estimate.filtered_variance is not None
    outputs, output_std = estimate.filtered, np.sqrt(estimate.filtered_variance)
    state_names, output_names = checkpoint.columns.states, series.columns.outputs
    columns = [
        *build_channel_columns(state_names, _=estimate.mean, _std=estimate.std),
        *build_channel_columns(output_names, _smoothed=outputs, _smoothed_std=output_std),
        ("lost", is_lost),
        ("skipped", count_skipped_observations(estimate, series)),
        *flag_unreliable_rows(result, series, is_outside_training),
    ]
    result.tables["smoothed.csv"] = build_row_table(series, columns)
    if skipped_count := diagnostic_metrics["skipped_readings"]:
        result.warnings.append(f"{skipped_count} outliers were skipped; filter.gate=null keeps them.")
    if is_lost.any():
        result.warnings.append(
            f"The filter probably diverged on {is_lost.mean():.1%} of the rows; see the `lost` column."
        )

    scope = "all rows of its trajectory" if settings.lag is None else f"the rows up to {settings.lag} later"
    output_chart = plot_estimates(series, output_names, outputs, output_std, Trace("observation", series.outputs))
    true_states = Trace("true state", series.states) if series.has_states else None
    state_chart = plot_estimates(series, state_names, estimate.mean, estimate.std, true_states)
    result.sections += [
        Section("Outputs", f"Each noise-free output, given {scope}.", output_chart, shows_rows=True),
        Section("States", f"Each state, given {scope}.", state_chart, shows_rows=True),
    ]
    return result


def plot_estimates(
    series: Series, names: list[str], mean: np.ndarray, std: np.ndarray, reference: Trace | None
) -> Chart:
    """`mean`, `std` and the values of `reference` have one column for each of the `names`."""
    low, high, panels = mean - BAND_Z_SCORE * std, mean + BAND_Z_SCORE * std, []
    for index, name in enumerate(names[:MAX_CHANNEL_COUNT]):
        traces = [Trace("estimate", mean[:, index], (low[:, index], high[:, index]))]
        if reference is not None:
            traces.insert(0, Trace(reference.label, reference.values[:, index], colour=FOREGROUND_COLOUR))
        panels.append(Panel(name, traces))
    return plot_record(series, panels)
