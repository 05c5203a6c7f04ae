"""Steps that the tasks share: obtain a model, run a filter on it, and flag unreliable rows."""

import time
from typing import NamedTuple

import numpy as np

from latentdrift.checkpoint import Checkpoint
from latentdrift.distributions import Gaussian
from latentdrift.errors import require
from latentdrift.evaluation.metrics import Metrics, count_skipped_observations
from latentdrift.evaluation.predictions import compute_one_step_metrics, compute_state_metrics
from latentdrift.evaluation.verdict import check_training_ranges
from latentdrift.filters.base import Filter
from latentdrift.filters.batch import run_filter
from latentdrift.filters.collectors import Collector
from latentdrift.filters.delayed_inputs import estimate_states
from latentdrift.filters.estimate import Estimate
from latentdrift.reporting.progress import ProgressBar
from latentdrift.reporting.result import Result
from latentdrift.reporting.tables import Column, build_channel_columns
from latentdrift.series import Series
from latentdrift.tasks import inputs
from latentdrift.tasks.job import Job
lazy from latentdrift.tasks.train import train_model  # Lightning takes seconds to import

_STARTUP_ROW_COUNT = 4  # of each trajectory
_MAX_UNREPORTED_OUTSIDE_FRACTION = 0.01


class EvaluationInputs(NamedTuple):
    checkpoint: Checkpoint
    series: Series  # contains no training rows
    training_result: Result | None  # None if this job did not train the model

    def add_training_result(self, result: Result) -> None:
        """Add the training's metrics, checkpoint and summary sections to `result`."""
        if self.training_result is not None:
            self.training_result.sections = [
                section for section in self.training_result.sections if not section.shows_rows
            ]
            result.include(self.training_result)


def needs_training(job: Job) -> bool:
    return not job.settings.ckpt_path and job.builder.is_learner_selected()


def prepare_evaluation(job: Job) -> EvaluationInputs:
    """Return a model and test data. If `model` selects a learner and `ckpt_path` is not set, train it first."""
    if not needs_training(job):
        job.reject_unused_overrides("estimator")
        return EvaluationInputs(*job.model_and_data(), training_result=None)
    require(job.is_simulated, "this task needs ckpt_path with data=file, so that it does not score its training rows")
    checkpoint, training_result = train_model(job)
    return EvaluationInputs(checkpoint, inputs.adapt_series(job.simulate("test"), checkpoint), training_result)


def build_prior(job: Job, series: Series) -> Gaussian | None:
    """Return the prior that `data.prior_std` sets for simulated data, or None to use the model's prior."""
    if not job.is_simulated:
        return None
    return inputs.build_initial_prior(job.system, job.simulation_settings.prior_std, series)


def run_and_score_filter(
    job: Job,
    filter: Filter,
    checkpoint: Checkpoint,
    series: Series,
    warmup: int,
    progress_bar: ProgressBar,
    collector: Collector | None = None,
    *,
    filtered_outputs: bool = False,
) -> tuple[Estimate, Metrics]:
    """Run `filter`, and score the rows after the first `warmup` of each trajectory."""
    is_scored = series.position >= warmup
    require(is_scored.any(), f"task.warmup is {warmup}, but no trajectory is longer than that")
    prior = build_prior(job, series)

    # A short first run loads the compiled kernels, so that `filter_seconds` excludes that time.
    startup_time = time.perf_counter()
    startup_series = series.take(series.position < _STARTUP_ROW_COUNT)
    if len(series) > 10 * len(startup_series):
        estimate_states(
            run_filter, filter, startup_series, job.generator("filter"), prior=prior, filtered_outputs=filtered_outputs
        )
    start_time = time.perf_counter()
    estimate = estimate_states(
        run_filter,
        filter,
        series,
        job.generator("filter"),
        prior=prior,
        collector=collector,
        on_progress=progress_bar.update,
        filtered_outputs=filtered_outputs,
    )
    metrics = {"filter_seconds": time.perf_counter() - start_time, "startup_seconds": start_time - startup_time}

    if estimate.log_likelihood is not None:
        metrics["log_likelihood"] = estimate.log_likelihood.sum()
    if series.has_states:
        metrics |= compute_state_metrics(series, estimate, is_scored)
    is_scored &= series.position > 0  # the first row's prediction depends on the prior only
    metrics |= compute_one_step_metrics(
        series, estimate.predicted, estimate.predicted_std, checkpoint.baseline, is_scored
    )
    return estimate, metrics


def build_estimate_columns(
    estimate: Estimate, series: Series, state_names: list[str], is_lost: np.ndarray
) -> list[Column]:
    """Return the columns of `estimates.csv` that come from the filter."""
    output_names = series.columns.outputs
    filtered_std = None if estimate.filtered_variance is None else np.sqrt(estimate.filtered_variance)
    return [
        *build_channel_columns(state_names, _=estimate.mean, _std=estimate.std, _drift=estimate.drift),
        *build_channel_columns(output_names, _pred=estimate.predicted, _pred_std=estimate.predicted_std),
        *build_channel_columns(output_names, _filtered=estimate.filtered, _filtered_std=filtered_std),
        ("ess", estimate.ess),
        ("lost", is_lost),
        ("skipped", count_skipped_observations(estimate, series)),
    ]


def flag_unreliable_rows(
    result: Result, series: Series, is_outside_training: np.ndarray, ranges: np.ndarray | None = None
) -> list[Column]:
    """Add metrics and warnings about extrapolation and missing data to `result`, and return the flag columns.

    With the checkpoint's `ranges`, the warning names the channels, and ignores values that are barely outside.
    """
    has_held_input = np.isnan(series.inputs).any(1)
    held_row_count = int(has_held_input.sum())
    result.metrics["rows_outside_training_range"] = int(is_outside_training.sum())
    result.metrics["rows_with_held_input"] = held_row_count
    if ranges is not None:
        result.warnings += check_training_ranges(series, ranges)
    elif (outside_fraction := is_outside_training.mean()) > _MAX_UNREPORTED_OUTSIDE_FRACTION:
        result.warnings.append(f"{outside_fraction:.1%} of the rows lie outside the ranges of the training data.")
    for name in np.compress(np.isnan(series.outputs).all(0), series.columns.outputs):
        result.warnings.append(f"The sensor {str(name)!r} has no observations.")
    if held_row_count:
        result.warnings.append(
            f"{held_row_count} rows lack an input, which was held at its last value, or else at its mean."
        )
    return [
        ("outside_training_range", is_outside_training),
        ("input_held", has_held_input if series.inputs.size else None),
    ]
