"""Report sections on what a model has learned: gains, step responses and poles around an operating point."""

import numpy as np
import pandas as pd

from latentdrift.checkpoint import Checkpoint
from latentdrift.export.linearisation import Linearisation, OperatingPoint
from latentdrift.export.responses import (
    StepResponses,
    compute_integrator_slopes,
    compute_poles,
    compute_step_responses,
    fit_first_order,
)
from latentdrift.filters.forecast import BAND_Z_SCORE
from latentdrift.reporting.charts import MAX_CHANNEL_COUNT, Axis, Chart, Panel, Trace
from latentdrift.reporting.result import Section

_MAX_TABLE_ROW_COUNT = 200
_MAX_POLE_COUNT = 20
# An output integrates if a step of one standard deviation would move it by more than this many training ranges.
_MAX_RANGE_COUNT = 10
_MIN_POLE_MAGNITUDE = 1e-6  # a smaller pole is a pure delay


def build_model_sections(
    checkpoint: Checkpoint, point: OperatingPoint, output_order: np.ndarray | None = None
) -> list[Section]:
    """Describe the linearisation at `point`. `output_order` has the indices of the most important outputs first."""
    system, columns = point.linearisation, checkpoint.columns
    output_order = np.arange(len(columns.outputs)) if output_order is None else output_order
    if not checkpoint.timed:
        system = system._replace(dt=1.0)
    time_unit = "the unit of the data's clock (seconds for dates)" if checkpoint.timed else "rows"
    values = [*zip(columns.inputs, system.inputs, strict=True)][:MAX_CHANNEL_COUNT]
    values += [(columns.outputs[index], system.outputs[index]) for index in output_order[:MAX_CHANNEL_COUNT]]
    assignments = ", ".join(f"{name} = {value:.6g}" for name, value in values)
    point_text = f"Linearised around {point.description}: {assignments}. Times are in {time_unit}."
    if not columns.inputs:
        return [_build_pole_section(system, point_text)]

    responses = compute_step_responses(system)
    input_std = np.sqrt(checkpoint.model.input_moments[1].numpy(force=True))
    sections = [_build_gain_section(checkpoint, system, responses, input_std, output_order, point_text)]
    for input_index in np.flatnonzero(input_std > 0)[:MAX_CHANNEL_COUNT]:
        step_size = float(f"{input_std[input_index]:.1g}")
        panels = []
        for output_index in output_order[:MAX_CHANNEL_COUNT]:
            change = step_size * responses.values[:, output_index, input_index]
            half_width = BAND_Z_SCORE * responses.noise_std[:, output_index]
            trace = Trace("change", change, band=(change - half_width, change + half_width))
            panels.append(Panel(columns.outputs[output_index], [trace], height=110))
        name = columns.inputs[input_index]
        text = (
            f"After {name} rises by {step_size:g}. The band is the process noise that accumulates after the step; "
            "it does not include errors in the model's parameters."
        )
        axis = Axis("time after the step" if checkpoint.timed else "rows after the step", responses.times)
        sections.append(Section(f"Step response to {name}", text, Chart(axis, panels)))
    return [*sections, _build_pole_section(system, "Of the linearisation that gives the gains.")]


def _build_gain_section(
    checkpoint: Checkpoint,
    system: Linearisation,
    responses: StepResponses,
    input_std: np.ndarray,
    output_order: np.ndarray,
    point_text: str,
) -> Section:
    columns, table_rows = checkpoint.columns, []
    slopes = compute_integrator_slopes(system, _compute_max_gains(checkpoint, input_std))
    pairs = [(output_index, input_index) for output_index in output_order for input_index in range(len(input_std))]
    for output_index, input_index in pairs[:_MAX_TABLE_ROW_COUNT]:
        gain = responses.gains[output_index, input_index]
        fit = fit_first_order(responses.times, responses.values[:, output_index, input_index], gain)
        table_row: dict[str, object] = {"input": columns.inputs[input_index], "output": columns.outputs[output_index]}
        if not input_std[input_index] > 0:
            table_row["effect"] = "unknown: the input was constant"
        elif np.isfinite(slope := slopes[output_index, input_index]):
            table_row |= {"effect": f"{_describe_gain(slope)}; the output integrates", "slope": slope}
        else:
            table_row |= {"effect": _describe_gain(gain), "static gain": gain}
            table_row |= {"time constant": fit.time_constant, "dead time": fit.dead_time}
        table_rows.append(table_row)
    text = (
        f"{point_text} Check each sign and size against what you know of the plant. The time constant and the dead "
        "time are those of a first-order lag that reaches 28% and 63% of the gain at the same times."
    )
    if np.isfinite(slopes).any():
        text += " A slope is the output's change per unit of time, for a unit change of the input."
    return Section("Gains and time constants", text, table=pd.DataFrame(table_rows))


def _compute_max_gains(checkpoint: Checkpoint, input_std: np.ndarray) -> np.ndarray:
    """Return the largest static gains [M, U] that the training ranges support."""
    output_count = len(checkpoint.columns.outputs)
    widths = np.zeros(output_count) if checkpoint.ranges is None else np.ptp(checkpoint.ranges[:, :output_count], 0)
    with np.errstate(divide="ignore"):
        return _MAX_RANGE_COUNT * np.where(widths > 0, widths, np.inf)[:, None] / input_std


def _describe_gain(gain: float) -> str:
    if np.isnan(gain):
        return "does not settle"
    return "raises it" if gain > 0 else "lowers it" if gain < 0 else "none"


def _build_pole_section(system: Linearisation, point_text: str) -> Section:
    all_poles = compute_poles(system)
    indices = np.flatnonzero(np.abs(all_poles.values) > _MIN_POLE_MAGNITUDE)[:_MAX_POLE_COUNT]
    poles = all_poles.values[indices]
    rates = np.log(poles) / system.dt
    with np.errstate(divide="ignore", invalid="ignore"):
        table = {
            "pole": [f"{pole.real:.5g}" + (f" ± {pole.imag:.3g}i" if pole.imag else "") for pole in poles],
            "magnitude": np.abs(poles),
            "time constant": np.where(rates.real < 0, -1 / rates.real, np.nan),
            "period": np.where(rates.imag > 0, 2 * np.pi / rates.imag, np.nan),
            "damping ratio": -rates.real / np.abs(rates),
        }
    if system.B.size:
        table["driven by"] = np.where(all_poles.is_driven[indices], "the inputs", "noise only")
    text = f"{point_text} The slowest poles, for steps of {system.dt:g}. A magnitude above 1 is unstable."
    return Section("Poles", text, table=pd.DataFrame(table))
