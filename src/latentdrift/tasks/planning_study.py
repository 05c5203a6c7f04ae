"""`task=planning_study`: control under drift and under an output bound, with a verdict on each of the two claims."""

from itertools import product

import numpy as np
import pandas as pd

from latentdrift.reporting.result import Result, Section
from latentdrift.reporting.sweep_figures import format_mean_interval, plot_metrics_by_setting
from latentdrift.settings.planning import PlanningStudySettings
from latentdrift.studies.planning import Plant, evaluate_drift_claim, evaluate_risk_claim, run_episode
from latentdrift.systems.simulate import simulate
from latentdrift.systems.tanks import SETPOINT, CascadedTanks
from latentdrift.tasks import control
from latentdrift.tasks.filtering import prepare_evaluation
from latentdrift.tasks.inputs import wrap_untrained_model
from latentdrift.tasks.job import Job

_INTERVAL_TEXT = "Means over the seeds, each with its 95% t-interval."


def run(job: Job) -> Result:
    settings = job.section("task", PlanningStudySettings)
    result = Result("The planning study", "adaptive/drifted_cost")
    _add_drift_claim(job, settings, result)
    _add_risk_claim(job, settings, result)
    return result


def _add_drift_claim(job: Job, settings: PlanningStudySettings, result: Result) -> None:
    system = control.get_controlled_system(job)
    evaluation = prepare_evaluation(job)
    compute_cost, seeds = (
        control.select_model_cost(system, evaluation.checkpoint),
        control.list_episode_seeds(job, settings),
    )
    filters = {
        name: control.build_control_filter(job, evaluation.checkpoint, evaluation.series, name)
        for name in settings.filters
    }
    plants = {
        drift: Plant(system, job.builder.build_system(drift=system.settings.drift + drift)) for drift in settings.drifts
    }
    records = []
    with job.create_progress_bar("drift", len(filters) * len(plants) * len(seeds), "episodes") as progress_bar:
        for name, filter in filters.items():
            controller = control.build_controller(filter, system, compute_cost, settings)
            for drift, seed in product(plants, seeds):
                episode = run_episode(controller, plants[drift], system.compute_cost, settings.steps, seed)
                records.append({"filter": name, "drift": drift, "seed": seed, "return": episode.rewards.sum()})
                progress_bar.update()

    table = result.tables["drift.csv"] = pd.DataFrame(records)
    returns = table.pivot(index="seed", columns=["filter", "drift"], values="return")
    baseline, largest_drift = settings.filters[0], max(settings.drifts, key=abs)
    for name in filters:
        result.metrics[f"{name}/nominal_return"] = returns[name, 0].mean()
        result.metrics[f"{name}/drifted_return"] = returns[name, largest_drift].mean()
        result.headline[f"{name}/drifted_return"] = f"Return at drift {largest_drift:g}, {name}"
    result.metrics["adaptive/drifted_cost"] = -result.metrics["adaptive/drifted_return"]
    result.claims["drift_compensated"] = evaluate_drift_claim(
        returns[baseline, 0].to_numpy(),
        returns[baseline, largest_drift].to_numpy(),
        returns["adaptive", largest_drift].to_numpy(),
        settings.recovered_fraction,
        settings.confidence,
    )
    summary = table.groupby(["filter", "drift"], sort=False)["return"].agg(format_mean_interval, "return").reset_index()
    figure = plot_metrics_by_setting(table.astype({"drift": str}), "drift", "filter", {"return": None})
    result.sections.append(Section("Return against drift", _INTERVAL_TEXT, figure, summary))
    evaluation.add_training_result(result)


def _add_risk_claim(job: Job, settings: PlanningStudySettings, result: Result) -> None:
    """The lower tank's set point is also its lower bound, so that a controller without the bound often crosses it."""
    tanks, bounds = CascadedTanks(), ([SETPOINT], None)
    series = simulate(tanks, 1, settings.steps, job.generator("tanks"), backend=job.simulation_backend)
    filter = control.build_control_filter(
        job, wrap_untrained_model(CascadedTanks(), series, is_timed=True), series, "adaptive"
    )
    scored_start, seeds = settings.steps // 4, control.list_episode_seeds(job, settings)  # the tanks start too low
    cases = {
        "no_bound": (None, Plant(tanks, tanks)),
        "bound": (bounds, Plant(tanks, tanks)),
        "bound_and_leak": (bounds, Plant(tanks, CascadedTanks(drift=settings.leak), settings.steps // 2)),
    }
    records = []
    with job.create_progress_bar("risk", len(cases) * len(seeds), "episodes") as progress_bar:
        for case, (output_bounds, plant) in cases.items():
            controller = control.build_controller(
                filter, tanks, tanks.compute_cost, settings, output_bounds=output_bounds
            )
            for seed in seeds:
                levels = run_episode(controller, plant, tanks.compute_cost, settings.steps, seed).readings[
                    scored_start:
                ]
                scores = {"crossing_fraction": np.mean(levels < SETPOINT), "mean_level": levels.mean()}
                records.append({"case": case, "seed": seed, **scores})
                progress_bar.update()

    table = result.tables["risk.csv"] = pd.DataFrame(records)
    fractions = table.pivot(index="seed", columns="case", values="crossing_fraction")
    result.metrics |= {f"{case}/crossing_fraction": fractions[case].mean() for case in cases}
    result.headline["bound/crossing_fraction"] = "Rows beyond the bound"
    result.claims["risk_respected"] = evaluate_risk_claim(
        fractions["bound"].to_numpy(),
        fractions["no_bound"].to_numpy(),
        settings.risk,
        settings.risk_tolerance,
        settings.confidence,
    )
    metrics, groups = dict.fromkeys(["crossing_fraction", "mean_level"]), table.groupby("case", sort=False)
    summary = pd.DataFrame({name: groups[name].agg(format_mean_interval, name) for name in metrics}).reset_index()
    figure = plot_metrics_by_setting(table, "case", None, metrics)
    result.sections.append(Section("Crossings of a bound", _INTERVAL_TEXT, figure, summary))
