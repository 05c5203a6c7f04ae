"""Run one job, from its configuration to its published run directory."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import BinaryIO

import joblib
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig
from threadpoolctl import threadpool_limits

from latentdrift.cli import config, fingerprint, outputs
from latentdrift.cli.builders import build_job, run_task
from latentdrift.cli.console import format_error, reserve_standard_output, terminate_open_line
from latentdrift.cli.resume_migration import migrate_resume_directory
from latentdrift.cli.sweep import JobOutcome, claim_output_directory, save_outcome
from latentdrift.errors import LatentDriftError, require
from latentdrift.reporting.dashboard import Dashboard, RunIdentity
from latentdrift.reporting.result import Result
from latentdrift.settings.logger import WandbSettings
from latentdrift.storage.job_record import JobRecord
from latentdrift.storage.run_directory import LOG_FILE, RunDirectory
from latentdrift.tasks.job import STANDARD_INPUT, Job
lazy from latentdrift.tasks.live import run_live_task

log = logging.getLogger("latentdrift")

_DEFAULT_THREAD_COUNT = torch.get_num_threads()
_EXPECTED_ERRORS = (LatentDriftError, OSError)  # reported in one line, with no traceback


def run_job(cfg: DictConfig, launch_id: str) -> float:
    """Return the job's objective. In a sweep, a failed job is recorded and returns the worst possible value."""
    hydra_config = HydraConfig.get()
    directory = RunDirectory(Path(hydra_config.runtime.output_dir))
    record = JobRecord(hydra_config.runtime.choices["task"], list(hydra_config.overrides.task), time.time())
    if cfg.data.get("path") == STANDARD_INPUT:
        require(hydra_config.mode != RunMode.MULTIRUN, "data.path=- reads standard input once, so it cannot be swept")
        with reserve_standard_output() as table_file:
            _run_in_directory(cfg, directory, record, sweep_directory=None, table_file=table_file)
        return _load_objective(directory)
    if hydra_config.mode != RunMode.MULTIRUN:
        _run_in_directory(cfg, directory, record, sweep_directory=None)
        return _load_objective(directory)

    sweep_directory = Path(hydra_config.runtime.cwd, hydra_config.sweep.dir).resolve()
    record.direction = _get_sweep_direction()
    worst_objective = -math.inf if record.direction == "maximize" else math.inf
    try:
        claim_output_directory(sweep_directory, launch_id, directory.path, record.overrides)
        status, error_message = _run_in_directory(cfg, directory, record, sweep_directory), ""
        objective = _load_objective(directory)
    except Exception as error:
        status, error_message, objective = "failed", _describe_failure(error), math.nan
        terminate_open_line()
        log.error("Job %s failed: %s", hydra_config.job.num, error_message, exc_info=not _is_expected(error))
    outcome = JobOutcome(hydra_config.job.num, str(directory.path), status, error_message)
    save_outcome(sweep_directory, launch_id, outcome)
    return worst_objective if math.isnan(objective) else objective


def _run_in_directory(
    cfg: DictConfig,
    directory: RunDirectory,
    record: JobRecord,
    sweep_directory: Path | None,
    table_file: BinaryIO | None = None,
) -> str:
    """Return `skipped` if a sweep finds the job's results in `directory`, and otherwise `finished`.

    With a `table_file`, the job reads live input. It writes no table to `directory`, and updates its state in place.
    """
    task_function: Callable[[Job], Result] = run_task
    if table_file is not None:
        task_function = partial(run_live_task, task=record.task, run_directory=directory.path, table_file=table_file)
    with directory.hold_lock():
        directory.reject_collisions(outputs.list_output_names(record.task if table_file is None else None))
        try:
            job = build_job(cfg, record.overrides)
            _recover_input_directories(job)
            input_files = job.list_input_files()
            input_digests = fingerprint.compute_input_digests(job.config, input_files)
            code_digests = fingerprint.compute_code_digests(job.config)
            record.dependency_digests = input_digests | code_digests
            record.fingerprint = fingerprint.compute_fingerprint(job.config, input_digests.values(), code_digests)
            if sweep_directory is not None and directory.has_results(record.fingerprint):
                log.info("Already finished: %s", directory.path)
                directory.clear_attempt()
                return "skipped"

            directory.save_attempt(record)
            job.resume_directory = directory.get_resume_directory(record.task, record.fingerprint)
            migrate_resume_directory(directory, job.resume_directory, input_files, code_digests)
            thread_count = job.settings.threads or _compute_thread_count(is_sweep=sweep_directory is not None)
            job.dashboard = _create_dashboard(job, directory, record.task, sweep_directory)
            with job.dashboard, directory.stage_results() as staging_directory:
                result = _compute_result(task_function, job, staging_directory, thread_count)
                record.objective = job.settings.objective or result.objective
                directory.publish_results(record, input_files)
                job.dashboard.log_result(result, directory.path)
        except BaseException as error:
            status = "failed" if isinstance(error, Exception) else "interrupted"
            with suppress(OSError):
                directory.save_attempt(replace(record, status=status, error=_describe_failure(error)))
            raise
    print(f"Report: {directory.path / outputs.REPORT_FILE}")
    return "finished"


def _compute_result(
    task_function: Callable[[Job], Result], job: Job, staging_directory: Path, thread_count: int
) -> Result:
    """Run the task, and write its files to `staging_directory`."""
    torch.set_num_threads(thread_count)
    with _copy_log_to_file(staging_directory / LOG_FILE), threadpool_limits(thread_count, "blas"):
        result = task_function(job)
        result.metrics = outputs.drop_undefined_metrics(result.metrics)
        outputs.log_summary(result)
        require(
            job.settings.objective in (None, *result.metrics),
            f"objective is {job.settings.objective!r}; the metrics are {', '.join(result.metrics)}",
        )
        outputs.write_result(result, job, staging_directory)
    return result


def _recover_input_directories(job: Job) -> None:
    """Complete any interrupted publication in a run directory that a path setting names, or names a file of."""
    for _, value in fingerprint.iterate_path_settings(job.config):
        path = Path(str(value)).expanduser()
        RunDirectory(path if path.is_dir() else path.parent).recover_publication()


def _create_dashboard(job: Job, directory: RunDirectory, task: str, sweep_directory: Path | None) -> Dashboard:
    logger_config = job.config["logger"]
    settings = config.parse_settings(WandbSettings, logger_config, "logger.") if logger_config else None
    identity = RunIdentity(
        name=f"{task} {directory.path.name}",
        group=None if sweep_directory is None else "/".join(sweep_directory.parts[-2:]),
        job_type=task,
        id_path=job.resume_directory / "wandb-run-id",
    )
    return Dashboard(settings, sweep_directory or directory.path, job.config, identity)


def _load_objective(directory: RunDirectory) -> float:
    """Return 0 for a task that has no objective, and NaN for an objective that has no value."""
    record = directory.load_record()
    if record is None or record.objective is None:
        return 0.0
    return directory.load_metrics().get(record.objective, math.nan)


def _get_sweep_direction() -> str | None:
    direction = HydraConfig.get().sweeper.get("direction")
    name = getattr(direction, "name", direction)  # the Optuna sweeper's default is an enum member
    return name if name in ("minimize", "maximize") else None


def _compute_thread_count(*, is_sweep: bool) -> int:
    """Divide the cores among parallel jobs, since threads that compete for a core are slower than one thread."""
    core_count = joblib.cpu_count()  # respects the affinity mask and a container's CPU quota
    launcher = HydraConfig.get().launcher
    if is_sweep and "n_jobs" in launcher:
        parallel_job_count = launcher.n_jobs if launcher.n_jobs > 0 else core_count
        return max(1, core_count // parallel_job_count)
    if is_sweep and "cpus_per_task" in launcher:
        return min(core_count, launcher.cpus_per_task or 1)
    return min(core_count, _DEFAULT_THREAD_COUNT)


def _is_expected(error: BaseException) -> bool:
    return isinstance(error, _EXPECTED_ERRORS)


def _describe_failure(error: BaseException) -> str:
    return format_error(error) if _is_expected(error) else repr(error)


@contextmanager
def _copy_log_to_file(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)
    try:
        log.info("latentdrift %s", version("latentdrift"))
        yield
    except Exception as error:
        handler.emit(logging.makeLogRecord({"levelname": "ERROR", "msg": str(error)}))
        raise
    finally:
        log.removeHandler(handler)
        handler.close()
