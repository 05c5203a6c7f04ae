"""`task=control`: a closed loop on a simulator that may differ from the controller's model."""

import math
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from latentdrift.checkpoint import Checkpoint
from latentdrift.errors import require
from latentdrift.filters.adaptive import AdaptiveFilter
from latentdrift.filters.base import Filter
from latentdrift.filters.geometric import ConsistentFilter
from latentdrift.planning.controller import MPPIController
from latentdrift.planning.problem import Bounds, CostFunction
from latentdrift.reporting.charts import Panel, Trace, plot_record
from latentdrift.reporting.result import Result, Section
from latentdrift.reporting.tables import build_channel_columns, build_row_table
from latentdrift.series import Columns, Series
from latentdrift.settings.planning import ClosedLoopSettings, ControlSettings, MPPISettings
from latentdrift.studies.planning import Episode, Plant, run_episode
from latentdrift.systems.controlled import ControlledSystem
from latentdrift.systems.simulate import add_time_labels
from latentdrift.tasks.filtering import prepare_evaluation
from latentdrift.tasks.job import Job
from latentdrift.tasks.objectives import build_setpoint_cost, order_by_name, parse_named_bounds

# A plant that differs from the first row, or changes suddenly, needs a faster offset than a slow drift does,
# and enough particles to cover its wider prior.
_ADAPTIVE_DEFAULTS: dict[str, Any] = {"offset_variance": 20.0, "forgetting": 0.97, "particles": 2048}
_PLOTTED_EPISODE_COUNT = 3


def run(job: Job) -> Result:
    settings = job.section("task", ControlSettings)
    system = get_controlled_system(job)
    plant_overrides: dict[str, Any] = {"drift": system.settings.drift + settings.drift} | (settings.plant or {})
    require("dt" not in plant_overrides, "task.plant cannot change dt; set data.dt")
    plant = Plant(system, job.builder.build_system(**plant_overrides), settings.change_at)
    names = Columns.create_default_names(len(system.observed), system.inputs, len(system.initial_mean))
    output_bounds = parse_named_bounds("task.output_bounds", settings.output_bounds, names.outputs)
    rate_limits = order_by_name("task.rate_limits", settings.rate_limits, names.inputs)
    setpoint_cost = None
    if settings.setpoint:
        periods = tuple(system.output_periods) if system.output_periods else None
        setpoint_cost = build_setpoint_cost(settings.setpoint, names.outputs, np.ones(len(names.outputs)), periods)

    evaluation = prepare_evaluation(job)
    is_default_filter = "filter" not in job.overridden_keys and job.builder.resolve_target("filter") is ConsistentFilter
    filter = build_control_filter(
        job, evaluation.checkpoint, evaluation.series, "adaptive" if is_default_filter else None
    )
    job.config["filter"] = {"_target_": f"{type(filter).__module__}.{type(filter).__name__}", **asdict(filter.settings)}
    compute_cost = setpoint_cost or select_model_cost(system, evaluation.checkpoint)
    controller = build_controller(
        filter, system, compute_cost, settings, output_bounds=output_bounds, rate_limits=rate_limits
    )
    episodes = []
    with job.create_progress_bar("controlling", settings.episodes, "episodes") as progress_bar:
        for seed in list_episode_seeds(job, settings):
            episodes.append(run_episode(controller, plant, setpoint_cost or system.compute_cost, settings.steps, seed))
            progress_bar.update()
    result = _build_result(episodes, system.dt, output_bounds)
    evaluation.add_training_result(result)
    return result


def get_controlled_system(job: Job) -> ControlledSystem:
    require(
        job.is_simulated and isinstance(job.system, ControlledSystem),
        "this task needs a simulator with inputs: data=pendulum, cartpole or tanks",
    )
    require(job.simulation_settings.observe_every == 1, "this task needs data.observe_every=1")
    return job.system


def list_episode_seeds(job: Job, settings: ClosedLoopSettings) -> range:
    return range(job.settings.seed * settings.episodes, (job.settings.seed + 1) * settings.episodes)


def build_control_filter(job: Job, checkpoint: Checkpoint, series: Series, name: str | None) -> Filter:
    model_dt, row_dt = checkpoint.model.dt, series.typical_dt or checkpoint.model.dt
    require(
        math.isclose(model_dt, row_dt, rel_tol=0.01), f"the model's step is {model_dt:g}, but data.dt is {row_dt:g}"
    )
    defaults = _ADAPTIVE_DEFAULTS if job.builder.resolve_target("filter", name) is AdaptiveFilter else {}
    overrides = {key: value for key, value in defaults.items() if f"filter.{key}" not in job.overridden_keys}
    return job.filter(checkpoint.model, series, name, **overrides)


def select_model_cost(system: ControlledSystem, checkpoint: Checkpoint) -> CostFunction:
    """Learned states are not the system's, so their cost is that of the outputs."""
    return (lambda x, y, u: system.compute_output_cost(y, u)) if checkpoint.latent else system.compute_cost


def build_controller(
    filter: Filter, system: ControlledSystem, compute_cost: CostFunction, settings: MPPISettings, **options: Any
) -> MPPIController:
    options |= {field.name: getattr(settings, field.name) for field in fields(MPPISettings)}
    return MPPIController(
        filter,
        compute_cost,
        system.input_bounds,
        change_weights=system.change_weight,
        fallback_input=np.zeros(system.inputs).clip(*system.input_bounds),
        **options,
    )


def _build_result(episodes: Sequence[Episode], dt: float, output_bounds: Bounds) -> Result:
    stacked = Episode(*map(np.stack, zip(*episodes, strict=True)))
    series = add_time_labels(Series.from_arrays(stacked.readings, stacked.inputs, stacked.states, dt=dt))
    returns, fallback_row_count = stacked.rewards.sum(1), int(stacked.is_fallback.sum())
    result = Result("Control", "mean_cost", headline={"mean_return": "Mean return", "min_return": "Lowest return"})
    result.metrics = {
        "mean_return": returns.mean(),
        "min_return": returns.min(),
        "mean_cost": -returns.mean(),
        "fallback_rows": fallback_row_count,
    }
    if output_bounds.is_bounded:
        is_crossing = (series.outputs < output_bounds.low) | (series.outputs > output_bounds.high)
        result.metrics["crossing_fraction"] = is_crossing.any(1).mean()
        result.headline["crossing_fraction"] = "Rows beyond an output bound"
    if fallback_row_count:
        result.warnings.append(
            f"In {fallback_row_count} rows the filter had lost track or no cost was finite, so the input was 0."
        )

    columns, panels = [], []
    for role, names in series.columns._asdict().items():
        role_columns = build_channel_columns(names, _=getattr(series, role))
        columns += role_columns
        if role != "states":
            traces = [
                Trace(name, getattr(series, role)[:, index], is_stepped=role == "inputs")
                for index, name in enumerate(names)
            ]
            panels += [Panel(trace.label, [trace]) for trace in traces]
    columns += [("reward", stacked.rewards.ravel()), ("fallback", stacked.is_fallback.ravel())]
    result.tables["control.csv"] = build_row_table(series, columns)
    plotted_rows = np.concatenate(series.trajectories[:_PLOTTED_EPISODE_COUNT])
    result.sections.append(Section("The first episodes", figure=plot_record(series, panels, rows=plotted_rows)))
    return result
