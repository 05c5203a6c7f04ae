"""`task=report`: collect a sweep's jobs in one table and one page."""

import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from latentdrift.errors import require
from latentdrift.reporting.result import Result, Section
from latentdrift.reporting.sweep_figures import format_mean_interval, plot_metrics_by_setting
from latentdrift.settings.report import PLANNED_JOBS_FILE, ReportSettings
from latentdrift.storage.job_record import JobRecord, read_json
from latentdrift.storage.run_directory import find_job_directories
from latentdrift.tasks.job import Job

_MAIN_METRICS = (
    "rmse",
    "free_run_rmse",
    "one_step_rmse",
    "coverage",
    "log_likelihood",
    "ess_fraction",
    "mean_return",
    "filter_seconds",
    "train_seconds",
)
_SPLIT_PREFIXES = ("", "val/", "test/")
_MAXIMIZED_METRIC = re.compile(
    r"(.*/)?(\w*(log_likelihood|coverage|_fit|_return)(/.*)?|ess|ess_fraction|ess_min|whiteness_p)"
)
_MAX_METRIC_COUNT = 9
_MAX_COLOUR_COUNT = 6


@dataclass
class SweepJob:
    name: str  # its directory, relative to the sweep's
    record: JobRecord
    metrics: dict[str, float]


def run(job: Job) -> Result:
    settings = job.section("task", ReportSettings)
    job.reject_unused_overrides("data", "model", "filter", "trainer", "estimator", "callbacks", "ckpt_path")
    require(settings.sweep, "task.sweep is not set")
    sweep_directory = Path(str(settings.sweep)).expanduser()
    require(sweep_directory.is_dir(), f"{sweep_directory}: no such directory")
    jobs = _load_jobs(sweep_directory)
    jobs += _list_unstarted_jobs(sweep_directory, jobs)
    require(jobs, f"{sweep_directory} contains no jobs")
    _mark_outdated_jobs(jobs)

    records = [sweep_job.record for sweep_job in jobs]
    names = pd.DataFrame({"job": [sweep_job.name for sweep_job in jobs]})
    outcomes = pd.DataFrame([{"status": record.status, "error": record.error} for record in records])
    overrides = pd.DataFrame([_parse_overrides(record.overrides) for record in records])
    metrics = pd.DataFrame([sweep_job.metrics for sweep_job in jobs])
    varied_settings = [name for name in overrides if overrides[name].nunique(dropna=False) > 1]
    is_finished, is_outdated = outcomes["status"] == "finished", outcomes["status"] == "outdated"
    is_unfinished = ~is_finished & ~is_outdated

    result = Result("Sweep", objective=None)
    result.metrics = {"jobs": len(jobs), "finished": int(is_finished.sum()), "unfinished": int(is_unfinished.sum())}
    result.headline = {"jobs": "Jobs", "finished": "Finished", "unfinished": "Failed, interrupted or not started"}
    result.tables["summary.csv"] = pd.concat([names, overrides, outcomes, metrics], axis=1)
    status_table = pd.concat([names, outcomes, overrides[varied_settings]], axis=1)
    if is_unfinished.any():
        text = "Run the sweep again in its directory to run only these jobs."
        result.sections.append(Section("Unfinished jobs", text, table=status_table[is_unfinished]))
    if is_outdated.any():
        result.metrics["outdated"], result.headline["outdated"] = int(is_outdated.sum()), "Outdated"
        text = "These jobs ran on an earlier version of an input file or of the code, and are not compared."
        result.sections.append(Section("Outdated jobs", text, table=status_table[is_outdated]))
    if not is_finished.any():
        return result

    metrics = metrics[is_finished].dropna(axis="columns", how="all")
    table = pd.concat([names, overrides.fillna("default"), metrics], axis=1)[is_finished]
    finished_records = [sweep_job.record for sweep_job in _list_finished_jobs(jobs)]
    latest_record = next((record for record in finished_records if record.objective in metrics), None)
    require(
        settings.rank_by in (None, *metrics), f"task.rank_by is {settings.rank_by!r}, which no finished job reports"
    )
    objective = settings.rank_by or (latest_record.objective if latest_record else None)
    baseline_by_metric = {
        name: _find_baseline_metric(name, list(metrics)) for name in _select_metrics(settings, list(metrics), objective)
    }
    if objective is not None:
        sweeper_direction = latest_record.direction if latest_record and latest_record.objective == objective else None
        direction = _select_direction(settings, objective, sweeper_direction)
        _add_best_job(result, table, ["job", *varied_settings], objective, direction)
    _add_comparisons(result, table, varied_settings, baseline_by_metric)
    return result


def _load_jobs(sweep_directory: Path) -> list[SweepJob]:
    jobs = []
    for directory in find_job_directories(sweep_directory):
        directory.recover_publication()
        attempt = directory.load_attempt()  # it is newer than any results in the directory
        record = attempt or directory.load_record()
        if record is None or record.task == "report":
            continue
        if record.status == "running":  # or killed
            record.status = "unfinished"
        name = str(directory.path.relative_to(sweep_directory))
        jobs.append(SweepJob(name, record, metrics={} if attempt else directory.load_metrics()))
    return jobs


def _list_unstarted_jobs(sweep_directory: Path, started_jobs: list[SweepJob]) -> list[SweepJob]:
    """Return the jobs of the sweep's latest launch that have no record. Optuna's trials have no overrides yet."""
    path = sweep_directory / PLANNED_JOBS_FILE
    planned_jobs = read_json(path) if path.is_file() else []
    started_overrides = [_parse_overrides(job.record.overrides) for job in started_jobs]
    unstarted_jobs = []
    for number, overrides in enumerate(planned_jobs):
        has_started = _parse_overrides(overrides) in started_overrides if overrides else number < len(started_jobs)
        if not has_started:
            record = JobRecord(task="", overrides=overrides, start_time=0.0, status="not started")
            unstarted_jobs.append(SweepJob(str(number), record, metrics={}))
    return unstarted_jobs


def _list_finished_jobs(jobs: list[SweepJob]) -> list[SweepJob]:
    """Return the finished jobs, the latest first."""
    finished_jobs = [job for job in jobs if job.record.status == "finished"]
    return sorted(finished_jobs, key=lambda job: job.record.start_time, reverse=True)


def _mark_outdated_jobs(jobs: list[SweepJob]) -> None:
    """A finished job is outdated if a later one used another version of one of its dependencies."""
    latest_digests: dict[str, str] = {}
    for job in _list_finished_jobs(jobs):
        digests = job.record.dependency_digests
        changed_names = [name for name, digest in digests.items() if latest_digests.setdefault(name, digest) != digest]
        if changed_names:
            job.record.status = "outdated"
            job.record.error = f"a later job used another version of the {changed_names[0]}"


def _parse_overrides(overrides: list[str]) -> dict[str, str]:
    values = {}
    for override in overrides:
        key, _, value = override.partition("=")
        values[key.lstrip("+")] = re.sub(r"^'([^']*)'$", r"\1", value)
    return values


def _select_direction(settings: ReportSettings, objective: str, sweeper_direction: str | None) -> str:
    if settings.direction != "auto":
        return settings.direction
    if sweeper_direction is not None:
        return sweeper_direction
    return "maximize" if _MAXIMIZED_METRIC.fullmatch(objective) else "minimize"


def _select_metrics(settings: ReportSettings, available_metrics: list[str], objective: str | None) -> list[str]:
    if settings.metrics:
        for name in settings.metrics:
            require(name in available_metrics, f"task.metrics names {name!r}, which no finished job reports")
        return settings.metrics
    main_names: tuple[str, ...] = _MAIN_METRICS
    if objective is not None and objective.endswith("nrmse"):  # the outputs' units may differ
        main_names = tuple(name.replace("_rmse", "_nrmse") for name in main_names)
    main_metrics = [prefix + name for name in main_names for prefix in _SPLIT_PREFIXES]
    main_metrics = [name for name in main_metrics if name in available_metrics]
    other_metrics = [name for name in main_metrics or available_metrics if name != objective]
    return (other_metrics if objective is None else [objective, *other_metrics])[:_MAX_METRIC_COUNT]


def _find_baseline_metric(metric: str, available_metrics: list[str]) -> str | None:
    name = re.sub(r"(^|/)(?=(one_step|free_run)_)", r"\1linear_", metric, count=1)
    return name if name != metric and name in available_metrics else None


def _add_best_job(result: Result, table: pd.DataFrame, job_columns: list[str], objective: str, direction: str) -> None:
    """Show the best job's `objective` beside the same metric on the test rows, and the baseline's of both."""
    is_maximized = direction == "maximize"
    best_row = table.nlargest(1, objective) if is_maximized else table.nsmallest(1, objective)
    metrics = dict.fromkeys([objective, re.sub(r"^val/", "test/", objective)])
    names = [name for metric in metrics for name in (metric, _find_baseline_metric(metric, list(table)))]
    shown_metrics = [name for name in names if name is not None and name in table]
    text = f"By the {'largest' if is_maximized else 'smallest'} {objective}."
    if objective.startswith("test/"):
        text += " Selecting by a test metric makes the best job's value of it optimistic."
    result.sections.append(Section("Best job", text, table=best_row[job_columns + shown_metrics]))
    for name in shown_metrics:
        result.metrics[f"best/{name}"] = best_row[name].iloc[0]
        result.headline[f"best/{name}"] = f"{name} of the best job"


def _add_comparisons(
    result: Result, table: pd.DataFrame, varied_settings: list[str], baseline_by_metric: dict[str, str | None]
) -> None:
    if not baseline_by_metric:
        return
    swept_settings = [name for name in varied_settings if name != "seed"]
    groups = table.groupby(swept_settings or (lambda _: "all"), sort=False)
    metrics = [name for pair in baseline_by_metric.items() for name in pair if name is not None]
    for title, is_test in (("Means over seeds", False), ("Means over seeds on the test rows", True)):
        if names := [name for name in metrics if name.startswith("test/") == is_test]:
            means = pd.DataFrame({name: groups[name].agg(format_mean_interval, name) for name in names})
            means = means.assign(jobs=groups.size()).reset_index(drop=not swept_settings)
            result.sections.append(Section(title, "Each with its 95% t-interval.", table=means))
    colour_settings = [name for name in swept_settings if table[name].nunique() <= _MAX_COLOUR_COUNT]
    for setting in swept_settings or varied_settings:
        colour_setting = next((name for name in colour_settings if name != setting), None)
        figure = plot_metrics_by_setting(table, setting, colour_setting, baseline_by_metric)
        text = "Dots are jobs. Bars are means with 95% intervals, which may run off the axis."
        result.sections.append(Section(f"Against {setting}", text, figure))
