"""`task=plan`: the inputs that take the plant from the end of a log to a set point."""

from dataclasses import replace

import numpy as np
import torch

from latentdrift.backend import convert_to_numpy
from latentdrift.checkpoint import compute_channel_ranges
from latentdrift.data.cells import find_column
from latentdrift.distributions import Periods, wrap_differences
from latentdrift.errors import require
from latentdrift.filters.base import Filter, FilterState
from latentdrift.filters.steps import compute_step_intervals
from latentdrift.planning.controller import MPPIController, PlanForecast
from latentdrift.planning.dead_time import compute_dead_times, describe_short_horizon
from latentdrift.planning.problem import Bounds, Problem
from latentdrift.reporting.charts import MAX_CHANNEL_COUNT, Panel, Trace, plot_record
from latentdrift.reporting.result import Result, Section
from latentdrift.reporting.tables import build_channel_columns, build_row_table
from latentdrift.series import Series
from latentdrift.settings.planning import MAX_HORIZON, PlanSettings
from latentdrift.tasks.future_rows import append_future_rows
from latentdrift.tasks.inputs import compute_std
from latentdrift.tasks.job import Job
from latentdrift.tasks.objectives import build_setpoint_cost, order_by_name, parse_named_bounds

_MAX_FILTERED_ROW_COUNT = 10_000  # at the end of the log
_REACH_TOLERANCE = 0.02  # of an output's range
_RISK_TOLERANCE = 2.0  # a factor on `risk`, for the sampling error of the crossing probability
_INTERVAL_TOLERANCE = 0.005  # relative, for the jitter of a clock
_MIN_PLOTTED_ROW_COUNT = 100  # of the log


def run(job: Job) -> Result:
    settings = job.section("task", PlanSettings)
    job.reject_unused_overrides("estimator")
    checkpoint, series = job.model_and_data()
    require(series.columns.inputs, "the model has no inputs to plan; train it with data.inputs")
    result = Result("Plan", "setpoint_error")
    result.headline = {"setpoint_reached": "Set point reached", "setpoint_error": "Largest final error"}
    if len(series.trajectories) > 1:
        result.warnings.append(f"The data has {len(series.trajectories)} trajectories; the plan follows the last.")
    log = series.take(series.trajectories[-1][-_MAX_FILTERED_ROW_COUNT:])
    require(np.isfinite(log.outputs).any(), "the log has no readings to start the plan from")

    ranges = compute_channel_ranges(series) if checkpoint.ranges is None else checkpoint.ranges
    output_ranges, input_ranges = np.split(ranges, [len(log.columns.outputs)], 1)
    sensor_stds = compute_std(checkpoint.model.sensor_noise().detach())
    output_scales = np.fmax(output_ranges[1] - output_ranges[0], sensor_stds)
    checkpoint.model.output_periods = log.output_periods or checkpoint.model.output_periods
    filter = job.filter(checkpoint.model, log)
    controller, dead_times = _build_controller(settings, filter, log, input_ranges, output_scales)
    forecast, last_input = _plan_after_log(controller, log, job.generator("filter"))
    periods = filter.get_periods()
    forecast = PlanForecast(*(values[: settings.horizon] for values in forecast))
    forecast = _continue_periodic_outputs(forecast, log, periods)

    file_settings = None if job.is_simulated else job.get_file_settings(checkpoint)
    extended = append_future_rows(log, settings.horizon, file_settings, _select_interval(log, checkpoint.model.dt))
    future = extended.take(np.arange(len(log), len(extended)))
    future = replace(future, outputs=forecast.predicted, inputs=forecast.inputs)
    is_outside_training = checkpoint.find_rows_outside_training(future)
    columns = [
        *build_channel_columns(log.columns.inputs, _=forecast.inputs),
        *build_channel_columns(log.columns.outputs, _pred=forecast.predicted, _lo=forecast.low, _hi=forecast.high),
        ("outside_training_range", is_outside_training),
    ]
    result.tables["plan.csv"] = build_row_table(future, columns)
    tolerances = np.maximum(_REACH_TOLERANCE * output_scales, sensor_stds)
    targets = np.array(order_by_name("task.setpoint", settings.setpoint, log.columns.outputs), float)
    errors = wrap_differences(torch.from_numpy(forecast.predicted[-1] - targets), periods).numpy()
    _assess_setpoint(result, log.columns.outputs, forecast, targets, np.abs(errors), tolerances, dead_times)
    _assess_first_input(result, log.columns.inputs, controller.problem, last_input)
    _assess_limits(result, settings, log.columns.outputs, forecast, is_outside_training)
    levels = {"set point": forecast.predicted[-1] - errors}  # of a periodic output, in the period where the plan ends
    levels["lower bound"], levels["upper bound"] = controller.problem.output_bounds
    result.sections.append(_build_plan_section(extended, forecast, levels))
    return result


def _build_controller(
    settings: PlanSettings, filter: Filter, log: Series, input_ranges: np.ndarray, output_scales: np.ndarray
) -> tuple[MPPIController, np.ndarray]:
    """Also return each output's dead time [M]."""
    input_names, output_names = log.columns.inputs, log.columns.outputs
    if settings.input_bounds is None:
        input_bounds, is_movable = Bounds(*np.nan_to_num(input_ranges)), input_ranges[0] < input_ranges[1]
        require(is_movable.any(), "no input varies in the data; set task.input_bounds, as in {u:[0,5]}")
    else:
        input_bounds = parse_named_bounds("task.input_bounds", settings.input_bounds, input_names)
        named_indices = {find_column(input_names, str(key)) for key in settings.input_bounds}
        is_movable = np.array([index in named_indices for index in range(len(input_names))])
    widths = input_bounds.high - input_bounds.low
    widths = np.where(np.isfinite(widths), widths, input_ranges[1] - input_ranges[0])
    measured_indices = np.flatnonzero(~is_movable).tolist()
    dead_times = compute_dead_times(filter.calls, input_bounds, measured_indices)
    # The cost does not determine the last inputs, whose responses have barely begun. The task discards these rows.
    extra_row_count = 2 * int(np.nan_to_num(dead_times).max())
    controller = MPPIController(
        filter,
        build_setpoint_cost(settings.setpoint or {}, output_names, output_scales, filter.get_periods()),
        input_bounds,
        rate_limits=order_by_name("task.rate_limits", settings.rate_limits, input_names),
        change_weights=settings.change_weight / np.where(widths > 0, widths, np.inf) ** 2,
        output_bounds=parse_named_bounds("task.output_bounds", settings.output_bounds, output_names),
        measured_inputs=measured_indices,
        horizon=min(settings.horizon + extra_row_count, MAX_HORIZON),
        samples=settings.samples,
        initial_iterations=settings.iterations,
        risk=settings.risk,
        input_reserve=0.0,  # the plan runs without feedback
    )
    return controller, np.fmin.reduce(dead_times)


def _filter_log(filter: Filter, log: Series, generator: torch.Generator) -> FilterState:
    intervals, step_counts = compute_step_intervals(filter.model, log)
    first_row = np.flatnonzero(step_counts == 0)[-1]  # a filter restarts after a very long gap
    state = filter.start(generator)
    for row in range(first_row, len(log)):
        output_std = None if log.output_std is None else log.output_std[row]
        state, _ = filter.step(state, log.outputs[row], log.inputs[row], intervals[row], output_std)
    return state


def _plan_after_log(
    controller: MPPIController, log: Series, generator: torch.Generator
) -> tuple[PlanForecast, np.ndarray]:
    """Return the plan, whose first row is one model step after the log, and the log's last input [U]."""
    filter_state = _filter_log(controller.filter, log, generator)
    last_input = convert_to_numpy(filter_state.carry.value.held_input.value)[0, 0]
    last_input = np.where(np.isnan(log.inputs[-1]), last_input, log.inputs[-1])
    state = controller.start(generator, initial_input=last_input)._replace(filter_state=filter_state)
    missing_readings = np.full(log.outputs.shape[1], np.nan)
    state, _ = controller.step(state, missing_readings, measured=last_input[controller.problem.measured_indices])
    return controller.predict_plan(state), last_input


def _select_interval(log: Series, model_dt: float) -> float:
    """The plan's rows are one model step apart. The log's own interval is kept if it differs only by jitter."""
    log_dt = log.typical_dt or model_dt
    return log_dt if abs(log_dt / model_dt - 1) < _INTERVAL_TOLERANCE else model_dt


def _continue_periodic_outputs(forecast: PlanForecast, log: Series, periods: Periods) -> PlanForecast:
    """Shift each periodic output by whole periods, so that it continues from the log's last reading."""
    shifts = np.zeros_like(forecast.predicted)
    for index, period in enumerate(periods or ()):
        if period:
            readings, predicted = log.outputs[:, index], forecast.predicted[:, index]
            unwrapped = np.unwrap(np.append(readings[np.isfinite(readings)][-1:], predicted), period=period)
            shifts[:, index] = unwrapped[-len(predicted) :] - predicted
    return forecast._replace(
        predicted=forecast.predicted + shifts, low=forecast.low + shifts, high=forecast.high + shifts
    )


def _assess_setpoint(
    result: Result,
    names: list[str],
    forecast: PlanForecast,
    targets: np.ndarray,
    errors: np.ndarray,
    tolerances: np.ndarray,
    dead_times: np.ndarray,
) -> None:
    final_outputs, horizon = forecast.predicted[-1], len(forecast.predicted)
    is_missed = errors > tolerances
    result.metrics |= {"setpoint_reached": int(not is_missed.any()), "setpoint_error": float(np.nanmax(errors))}
    for index in np.flatnonzero(is_missed):
        result.warnings.append(
            f"The set point {names[index]}={targets[index]:g} is out of reach within {horizon} rows and "
            f"these bounds: the plan ends at {final_outputs[index]:.4g}."
        )
        if cause := describe_short_horizon("task.horizon", horizon, dead_times[index]):
            result.warnings[-1] += f" {cause}"


def _assess_first_input(result: Result, names: list[str], problem: Problem, last_input: np.ndarray) -> None:
    bounded_input = last_input.clip(*problem.input_bounds)
    for index in np.flatnonzero(np.abs(bounded_input - last_input) > problem.rate_limits):
        result.warnings.append(
            f"The first row exceeds task.rate_limits={problem.rate_limits[index]:g} for {names[index]}: it moves from "
            f"{last_input[index]:g} to {bounded_input[index]:g}, since task.input_bounds takes priority."
        )


def _assess_limits(
    result: Result, settings: PlanSettings, names: list[str], forecast: PlanForecast, is_outside_training: np.ndarray
) -> None:
    result.metrics["rows_outside_training_range"] = int(is_outside_training.sum())
    if is_outside_training.any():
        result.warnings.append(
            f"The plan leaves the training range in {is_outside_training.sum()} of {settings.horizon} rows, "
            "where the model extrapolates."
        )
    result.metrics["max_crossing_probability"] = float(forecast.crossing_probability.max())
    for name, probabilities in zip(names, forecast.crossing_probability.T, strict=True):
        if probabilities.max() > _RISK_TOLERANCE * settings.risk:
            result.warnings.append(
                f"The bound on {name} cannot be kept: row {probabilities.argmax() + 1} of the plan crosses it with "
                f"probability {probabilities.max():.2f}, and task.risk is {settings.risk:g}."
            )


def _build_plan_section(extended: Series, forecast: PlanForecast, levels: dict[str, np.ndarray]) -> Section:
    """`levels` has, for each label, a value [M] that is drawn along the plan where it is finite."""
    horizon = len(forecast.inputs)
    is_planned = np.arange(len(extended)) >= len(extended) - horizon

    def pad_rows(values: np.ndarray) -> np.ndarray:
        return np.append(np.full(len(extended) - horizon, np.nan), values)

    panels = []
    for index, name in enumerate(extended.columns.outputs[:MAX_CHANNEL_COUNT]):
        band = pad_rows(forecast.low[:, index]), pad_rows(forecast.high[:, index])
        traces = [Trace("log", extended.outputs[:, index]), Trace("plan", pad_rows(forecast.predicted[:, index]), band)]
        for label, values in levels.items():
            if np.isfinite(values[index]):
                traces.append(Trace(label, pad_rows(np.full(horizon, values[index]))))
        panels.append(Panel(name, traces))
    for index, name in enumerate(extended.columns.inputs[:MAX_CHANNEL_COUNT]):
        logged_trace = Trace("log", np.where(is_planned, np.nan, extended.inputs[:, index]), is_stepped=True)
        panels.append(Panel(name, [logged_trace, Trace("plan", pad_rows(forecast.inputs[:, index]), is_stepped=True)]))
    rows = np.arange(len(extended))[-horizon - max(horizon, _MIN_PLOTTED_ROW_COUNT) :]
    chart = plot_record(extended, panels, shaded=is_planned, rows=rows)
    return Section("The plan", "The band is that of the readings, without feedback.", chart, shows_rows=True)
