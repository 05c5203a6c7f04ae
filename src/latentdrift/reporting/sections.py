"""Report sections of the tasks that simulate, train, filter, forecast and compare."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from latentdrift.evaluation import metrics
from latentdrift.evaluation.assessment import Assessment
from latentdrift.evaluation.predictions import compute_band, compute_one_step_metrics
from latentdrift.filters.estimate import Estimate
from latentdrift.reporting.charts import (
    FOREGROUND_COLOUR,
    MAX_CHANNEL_COUNT,
    Axis,
    Chart,
    Panel,
    Trace,
    build_channel_panels,
    build_input_panels,
    describe_selection,
    plot_record,
)
from latentdrift.reporting.prediction_sections import build_record_sections
from latentdrift.reporting.result import Section
from latentdrift.reporting.tables import build_interval_table
from latentdrift.series import Series

_MAX_LISTED_INTERVAL_COUNT = 20
_ESS_WINDOW_LENGTH = 10
_COMPARISON_LABELS = {
    "rmse": "state RMSE",
    "one_step_fit": "one-step fit, %",
    "coverage": "90% coverage",
    "ess_fraction": "ESS / N",
    "lost_fraction": "fraction of rows lost",
    "log_likelihood": "log-likelihood",
    "filter_seconds": "seconds",
}


def build_signal_sections(series: Series) -> list[Section]:
    """Plot the outputs, the inputs and the states of `series`."""
    return [
        Section(
            role.capitalize(),
            describe_selection(len(names), role),
            plot_record(series, build_channel_panels(names, getattr(series, role))),
            shows_rows=True,
        )
        for role, names in series.columns._asdict().items()
        if names
    ]


def build_log_section(series: Series, is_validation: np.ndarray, output_order: np.ndarray) -> Section:
    """Plot the whole training log. `output_order` has the indices of the most important outputs first."""
    indices = output_order[:MAX_CHANNEL_COUNT]
    panels = build_channel_panels([series.columns.outputs[index] for index in indices], series.outputs[:, indices])
    chart = plot_record(series, [*panels, *build_input_panels(series)], shaded=is_validation)
    text = "The validation rows are shaded." if is_validation.any() else ""
    return Section("Training log", text, chart, shows_rows=True)


def build_training_sections(
    summary: str, output_names: list[str], noise_std: np.ndarray | None, history: Sequence[Mapping[str, Any]]
) -> list[Section]:
    table = None if noise_std is None else pd.DataFrame({"output": output_names, "noise std": noise_std})
    sections = [Section("Model", summary, table=table)]
    if history:
        text = "Lower is better within a stage. Every second stage is shaded."
        sections.append(Section("Training curve", text, _plot_training_curve(pd.DataFrame(history))))
    return sections


def _plot_training_curve(history: pd.DataFrame) -> Chart:
    """Plot each stage as separate lines, because the stages have different loss functions."""
    is_first_epoch = (history["stage"] != history["stage"].shift()).to_numpy()
    labels = {"train/loss": "training", "val/loss": "validation"}
    traces = [Trace(label, history[key].to_numpy(float)) for key, label in labels.items() if key in history]

    def format_epochs(indices: np.ndarray) -> list[str]:
        return [f"{history['epoch'][index]} {history['stage'][index]}" for index in indices]

    axis = Axis("epoch and stage", np.arange(len(history)), format_epochs)
    is_even_stage = is_first_epoch.cumsum() % 2 == 0
    return Chart(axis, [Panel("loss", traces, 220)], is_even_stage, breaks=np.flatnonzero(is_first_epoch)[1:])


def build_prediction_section(series: Series, predicted: np.ndarray, predicted_std: np.ndarray) -> Section:
    """Plot one-step predictions, for a task that has no `Assessment` of them."""
    is_scored = series.position > 0
    metrics = compute_one_step_metrics(series, predicted, predicted_std, None, is_scored)
    assessment = Assessment.from_one_step(series, predicted, predicted_std, is_scored, metrics)
    return build_record_sections(assessment)[0]


def build_state_sections(estimate: Estimate, series: Series, state_names: list[str]) -> list[Section]:
    """Plot the state estimates and any estimated drift error. Known states are ranked by their error."""
    indices, selection = np.arange(len(state_names)), describe_selection(len(state_names), "states")
    if series.has_states and len(indices) > MAX_CHANNEL_COUNT:
        indices = np.argsort(-metrics.compute_prediction_rmse(estimate.mean, series.states).by_column)
        selection = f"Shown: the {MAX_CHANNEL_COUNT} of {len(indices)} states with the largest errors."
    state_panels, drift_panels = [], []
    for index in indices[:MAX_CHANNEL_COUNT]:
        mean, std = estimate.mean[:, index], np.sqrt(estimate.variance[:, index])
        traces = [Trace("true state", series.states[:, index], colour=FOREGROUND_COLOUR)] if series.has_states else []
        state_panels.append(Panel(state_names[index], [*traces, Trace("estimate", mean, compute_band(mean, std))], 110))
        if estimate.drift is not None:
            drift_panels.append(Panel(state_names[index], [Trace("drift", estimate.drift[:, index])], 80))
    text = f"The estimate after each row is observed. {selection}"
    sections = [Section("States", text, plot_record(series, state_panels), shows_rows=True)]
    if drift_panels:
        text = "The difference between the plant's rate of change and the model's, per unit of time."
        sections.append(Section("Drift error", text, plot_record(series, drift_panels), shows_rows=True))
    return sections


def build_diagnostic_sections(
    estimate: Estimate, series: Series, is_lost: np.ndarray, particle_count: int
) -> list[Section]:
    """Describe the innovations, the effective sample size and the intervals of probable divergence."""
    sections = [_build_innovation_section(estimate, series)]
    if estimate.ess is not None:
        chart = plot_record(series, [Panel("ESS / N", [Trace("ESS / N", estimate.ess / particle_count)], 110)])
        text = "Before resampling. Near zero, few particles explain the observations."
        sections.append(Section("Effective sample size", text, chart, shows_rows=True))
    if is_lost.any():
        intervals = metrics.find_flagged_intervals(is_lost, series)[:_MAX_LISTED_INTERVAL_COUNT]
        text = "The first intervals in which a sensor's innovations were persistently large."
        sections.append(Section("Probably lost", text, table=build_interval_table(series, intervals)))
    return sections


def _build_innovation_section(estimate: Estimate, series: Series) -> Section:
    innovations = metrics.standardise_innovations(estimate, series)
    innovations[~estimate.used] = np.nan
    zeros, ones = np.zeros(len(series)), np.ones(len(series))
    table = {
        "output": series.columns.outputs,
        "mean": [metrics.compute_mean(column) for column in innovations.T],
        "variance": [metrics.compute_mean(column**2) for column in innovations.T],
        "90% coverage": [metrics.compute_band_coverage(column, zeros, ones) for column in innovations.T],
        "lag-1 autocorrelation": metrics.compute_autocorrelation(innovations, series, 1).coefficients[0],
    }
    text = (
        "Prediction errors in predicted standard deviations. A correct model gives mean 0, variance 1 and "
        "no autocorrelation."
    )
    return Section("Innovations", text, table=pd.DataFrame(table))


def build_comparison_section(
    metrics_by_filter: Mapping[str, metrics.Metrics], series: Series, particle_count: int
) -> Section:
    table_rows = [
        {"filter": name} | {label: values[key] for key, label in _COMPARISON_LABELS.items() if key in values}
        for name, values in metrics_by_filter.items()
    ]
    text = f"{len(series.trajectories)} trajectories, with {particle_count} particles for each."
    return Section("Scores", text, table=pd.DataFrame(table_rows))


def build_ess_comparison_section(ess_fraction_by_filter: Mapping[str, np.ndarray], series: Series) -> Section:
    traces = []
    for name, ess_fraction in ess_fraction_by_filter.items():
        windows = pd.Series(ess_fraction).groupby(series.trajectory).rolling(_ESS_WINDOW_LENGTH, min_periods=1)
        traces.append(Trace(name, windows.mean().droplevel(0).sort_index().to_numpy()))
    text = f"A moving average over {_ESS_WINDOW_LENGTH} rows."
    return Section("Effective sample size", text, plot_record(series, [Panel("ESS / N", traces)]), shows_rows=True)
