"""The verdict, the headline, the score table and the plots of a model's predictions."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from latentdrift.evaluation.assessment import FREE_RUN, GIVEN_ROWS, Assessment
from latentdrift.evaluation.metrics import compute_rmse
from latentdrift.evaluation.predictions import get_output_metric_names
from latentdrift.evaluation.verdict import check_accuracy
from latentdrift.reporting.charts import (
    COLOURS,
    MAX_CHANNEL_COUNT,
    Panel,
    Trace,
    build_input_panels,
    describe_selection,
    format_rows,
    get_clock_name,
    plot_record,
)
from latentdrift.reporting.result import Result, Section

_MAX_CARD_COUNT = 8
_MIN_FORECAST_PLOT_LENGTH = 100
_MAX_TABLE_OUTPUT_COUNT = 60
_OBSERVATION_COLOUR = "#444444"
_SCORE_TEXT = (
    "An RMSE is in its output's unit. The fit is 100 × (1 − RMSE / the output's standard deviation): 100 is exact, "
    "and 0 is as good as a constant."
)


def add_assessments(result: Result, assessments: Sequence[Assessment]) -> None:
    """Add the metrics, the verdict on accuracy, the headline and the sections. Pass the most important one first."""
    result.has_verdict = True
    card_count = max(1, _MAX_CARD_COUNT // len(assessments))
    for assessment in assessments:
        result.metrics |= {assessment.source.metric_prefix + name: value for name, value in assessment.metrics.items()}
        result.warnings += check_accuracy(assessment)
        leading_indices = assessment.series.target_indices or assessments[0].output_order[:card_count]
        result.headline |= _build_headline(assessment, leading_indices)
    result.sections.append(_build_score_section(assessments))
    for assessment in assessments:
        result.sections += build_record_sections(assessment)


def add_future_forecast(result: Result, assessment: Assessment) -> None:
    """Add the headline and the plots of a free run that has no observations to be scored against."""
    series, is_future = assessment.series, assessment.is_scored
    result.metrics["forecast_rows"] = int(is_future.sum())
    result.headline["forecast_rows"] = "Rows forecast, which have no observations to score"
    panels = _build_prediction_panels(assessment, assessment.output_order[:MAX_CHANNEL_COUNT])
    rows = max(series.trajectories, key=lambda rows: is_future[rows].sum())
    recent_rows = rows[-max(2 * is_future[rows].sum(), _MIN_FORECAST_PLOT_LENGTH) :]
    last_row = rows[-1]
    last_values = [
        f"{series.columns.outputs[index]} is {assessment.predicted[last_row, index]:.5g} "
        f"(90% band {assessment.low[last_row, index]:.5g} to {assessment.high[last_row, index]:.5g})"
        for index in assessment.output_order[:MAX_CHANNEL_COUNT]
    ]
    result.notes.append(f"At {get_clock_name(series)} {format_rows(series, rows[-1:])[0]}, {', '.join(last_values)}.")
    text = "The forecast rows are shaded. No observation is used in them."
    result.sections += [
        Section("Free run", text, plot_record(series, panels, shaded=is_future, rows=recent_rows), shows_rows=True),
        Section("The whole record", "", plot_record(series, panels, shaded=is_future), shows_rows=True),
    ]


def build_record_sections(assessment: Assessment) -> list[Section]:
    """Plot the whole record, and then the worst stretch of the leading output if any row is scored."""
    series, leading_index = assessment.series, assessment.output_order[0]
    stretch_rows = assessment.find_worst_stretch(leading_index)
    is_in_stretch = np.zeros(len(series), bool)
    is_in_stretch[stretch_rows] = True
    if assessment.horizon == FREE_RUN:
        title, text = "Free run", "After the warm-up, no observation is used."
    else:
        title, text = "One-step predictions", "Each row is predicted before it is observed."
    if assessment.source != GIVEN_ROWS:
        title += f" on {assessment.source.name.removeprefix('the ')}"
    text += f" Drag to zoom, and double-click to return. {_describe_outputs(assessment)}"
    panels = _build_prediction_panels(assessment, assessment.output_order[:MAX_CHANNEL_COUNT])
    sections = [Section(title, text, plot_record(series, panels, shaded=is_in_stretch), shows_rows=True)]
    if len(stretch_rows):
        start_label, end_label = format_rows(series, stretch_rows[[0, -1]])
        stretch_rmse = compute_rmse(assessment.compute_residuals(leading_index)[stretch_rows])
        text = (
            f"Shaded above: {get_clock_name(series)} {start_label} to {end_label}. The {assessment.horizon.label} RMSE "
            f"of {series.columns.outputs[leading_index]} is {stretch_rmse:.3g} here, and "
            f"{assessment.rmse[leading_index]:.3g} overall."
        )
        chart = plot_record(series, _build_prediction_panels(assessment, [leading_index]), rows=stretch_rows)
        sections.append(Section(f"{title}: the worst stretch", text, chart, shows_rows=True))
    return sections


def _build_prediction_panels(assessment: Assessment, output_indices: Sequence[int] | np.ndarray) -> list[Panel]:
    """Return a panel for each output, one for its residuals if it has any, and one for each input."""
    series, panels = assessment.series, []
    for index in output_indices:
        name = series.columns.outputs[index]
        predicted, low, high = (
            np.where(assessment.is_scored, values[:, index], np.nan)
            for values in (assessment.predicted, assessment.low, assessment.high)
        )
        observation_trace = Trace("observation", series.outputs[:, index], colour=_OBSERVATION_COLOUR)
        panels.append(Panel(name, [observation_trace, Trace("prediction", predicted, (low, high))]))
        if not np.isnan(assessment.rmse[index]):
            residual_trace = Trace("observation − prediction", assessment.compute_residuals(index), colour=COLOURS[1])
            panels.append(Panel(f"Residual of {name}", [residual_trace], 70))
    return [*panels, *build_input_panels(series)]


def _describe_outputs(assessment: Assessment) -> str:
    columns = assessment.series.columns
    text = describe_selection(len(columns.inputs), "inputs")
    if len(columns.outputs) <= MAX_CHANNEL_COUNT:
        return text
    selection = "the targets and the worst fits" if assessment.series.target_indices else "the worst fits"
    return f"Shown: {MAX_CHANNEL_COUNT} of {len(columns.outputs)} outputs, which are {selection}. {text}"


def _build_headline(assessment: Assessment, output_indices: Sequence[int] | np.ndarray) -> dict[str, str]:
    source, horizon, baseline = assessment.source, assessment.horizon, assessment.baseline
    metric_names = get_output_metric_names(f"{source.metric_prefix}{horizon.metric_prefix}_rmse", assessment.series)
    headline = {}
    for index in output_indices:
        details = [f"{assessment.series.columns.outputs[index]} on {source.name}"]
        if not np.isnan(assessment.fit[index]):
            details.append(f"fit {assessment.fit[index]:.4g}%")
        if baseline is not None:
            details.append(f"{baseline.label.removeprefix('the ')} {baseline.rmse[index]:.4g}")
        headline[metric_names[index]] = f"{horizon.label.capitalize()} RMSE ({'; '.join(details)})"
    return headline


def _build_score_section(assessments: Sequence[Assessment]) -> Section:
    table_rows = []
    for index in assessments[0].output_order[:_MAX_TABLE_OUTPUT_COUNT]:
        for assessment in assessments:
            table_row = {
                "output": assessment.series.columns.outputs[index],
                "rows": assessment.source.name.removeprefix("the ").removesuffix(" rows"),
                "prediction": assessment.horizon.label,
                "RMSE": assessment.rmse[index],
                "fit, %": assessment.fit[index],
            }
            if (baseline := assessment.baseline) is not None:
                table_row |= {"baseline RMSE": baseline.rmse[index], "baseline fit, %": baseline.fit[index]}
            table_rows.append(table_row | {"in the 90% band, %": 100 * assessment.coverage[index]})
    table = pd.DataFrame(table_rows)
    if assessments[0].source == GIVEN_ROWS:
        table = table.drop(columns="rows")
    return Section("Scores", _SCORE_TEXT, table=table)
