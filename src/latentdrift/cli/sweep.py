"""Check the output paths of a launch, and monitor a sweep from the process that launches it.

Jobs may run on other machines, so each one writes its outcome to a directory that belongs to this launch.
"""

import hashlib
import math
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf
lazy from tqdm import tqdm

from latentdrift.cli.console import exit_with_error
from latentdrift.errors import LatentDriftError, require
from latentdrift.settings.report import PLANNED_JOBS_FILE
from latentdrift.storage.job_record import read_json, write_json

_POLL_INTERVAL_SECONDS = 0.5
_HYDRA_SUMMARY_FILE, _OPTUNA_SUMMARY_FILE = "multirun.yaml", "optimization_results.yaml"
_SUBDIRECTORY_ADVICE = "set hydra.sweep.subdir to a value that differs between jobs, such as '${hydra.job.num}'"


class JobOutcome(NamedTuple):
    job_number: int
    output_directory: str
    status: str  # `finished`, `skipped` or `failed`
    error: str = ""


class SweepMonitor:
    """Prints the progress of a sweep, and collects the outcomes of its jobs."""

    def __init__(self) -> None:
        self.launch_id = uuid.uuid4().hex
        self.outcomes: dict[str, JobOutcome] = {}
        self._stop_event = threading.Event()
        self._thread: threading.Thread | None = None

    def start_polling(self, sweep_directory: Path, job_count: int | None) -> None:
        outcome_directory = _get_outcome_directory(sweep_directory, self.launch_id)
        self._thread = threading.Thread(target=self._poll_outcomes, args=(outcome_directory, job_count), daemon=True)
        self._thread.start()

    def stop_polling(self) -> None:
        self._stop_event.set()
        if self._thread is not None:
            self._thread.join()

    def _poll_outcomes(self, outcome_directory: Path, job_count: int | None) -> None:
        start_time, is_stopped = time.monotonic(), False
        while not is_stopped:
            is_stopped = self._stop_event.wait(_POLL_INTERVAL_SECONDS)
            new_paths = [path for path in outcome_directory.glob("*.json") if path.name not in self.outcomes]
            self.outcomes |= {path.name: JobOutcome(*read_json(path)) for path in new_paths}
            if new_paths:
                self._print_progress(job_count, time.monotonic() - start_time)
        shutil.rmtree(outcome_directory, ignore_errors=True)

    def _print_progress(self, job_count: int | None, elapsed_seconds: float) -> None:
        skipped_count = sum(outcome.status == "skipped" for outcome in self.outcomes.values())
        template = "Sweep: {n_fmt}/{total_fmt} jobs, {elapsed} elapsed, {remaining} left"
        tqdm.write(
            tqdm.format_meter(
                len(self.outcomes), job_count, elapsed_seconds, bar_format=template, initial=skipped_count
            )
        )


_active_monitors: list[SweepMonitor] = []  # Hydra instantiates the callback, so the monitor cannot be an argument


@contextmanager
def monitor_sweep() -> Iterator[str]:
    """Yield a launch ID for `save_outcome`. If the block runs a sweep in which a job fails, raise at its end."""
    monitor = SweepMonitor()
    _active_monitors.append(monitor)
    try:
        yield monitor.launch_id
    finally:
        _active_monitors.remove(monitor)
        monitor.stop_polling()
    failures = sorted(outcome for outcome in monitor.outcomes.values() if outcome.status == "failed")
    if failures:
        raise LatentDriftError(
            f"{len(failures)} of the sweep's jobs did not finish; "
            f"the first, in {failures[0].output_directory}: {failures[0].error}"
        )


def save_outcome(sweep_directory: Path, launch_id: str, outcome: JobOutcome) -> None:
    outcome_directory = _get_outcome_directory(sweep_directory, launch_id)
    outcome_directory.mkdir(exist_ok=True)
    write_json(outcome_directory / f"{outcome.job_number}.json", outcome)


def claim_output_directory(sweep_directory: Path, launch_id: str, output_directory: Path, overrides: list[str]) -> None:
    """Raise if a job of this launch with other `overrides` has `output_directory`, whose results would be replaced."""
    outcome_directory = _get_outcome_directory(sweep_directory, launch_id)
    outcome_directory.mkdir(exist_ok=True)
    claim_path = outcome_directory / f"{hashlib.sha256(bytes(output_directory.resolve())).hexdigest()}.claim"
    claim = repr(overrides)
    try:
        with claim_path.open("x", encoding="utf-8") as file:
            file.write(claim)
    except FileExistsError:
        require(
            claim_path.read_text("utf-8") == claim,  # a requeued job, or a repeated trial
            f"another job of this sweep has the output directory {output_directory}; {_SUBDIRECTORY_ADVICE}",
        )


class SweepCallback(Callback):
    """The Hydra callback that checks the output paths, and connects a sweep to the active `SweepMonitor`."""

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        with _exit_on_error():
            _require_directory_path(config, "hydra.run.dir")

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        sweep_directory = Path(config.hydra.sweep.dir).resolve()
        planned_jobs = _list_planned_jobs(config.hydra)
        job_count = None if planned_jobs is None else len(planned_jobs)
        with _exit_on_error():
            _require_directory_path(config, "hydra.sweep.dir")
            require(
                job_count in (None, 1) or OmegaConf.is_interpolation(config.hydra.sweep, "subdir"),
                f"the sweep's {job_count} jobs have the same output directory; {_SUBDIRECTORY_ADVICE}",
            )
            summary_name = _OPTUNA_SUMMARY_FILE if "n_trials" in config.hydra.sweeper else _HYDRA_SUMMARY_FILE
            for path in (sweep_directory / summary_name, sweep_directory / PLANNED_JOBS_FILE):
                require(
                    not path.exists(follow_symlinks=False) or _is_written_by_sweep(path),
                    f"this sweep writes {path.name}, but {path} exists and is not a result of latentdrift; "
                    "move it, or choose another hydra.sweep.dir",
                )
            sweep_directory.mkdir(parents=True, exist_ok=True)
            write_json(sweep_directory / PLANNED_JOBS_FILE, planned_jobs or [])
        if _active_monitors:
            _active_monitors[-1].start_polling(sweep_directory, job_count)

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        """Remove Optuna's summary if its best trial has an infinite objective, which means that none has a result."""
        path = Path(config.hydra.sweep.dir, _OPTUNA_SUMMARY_FILE)
        if "n_trials" in config.hydra.sweeper and path.is_file():
            best_value = OmegaConf.select(OmegaConf.load(path), "best_value", default=0)
            if math.isinf(best_value):
                path.unlink()


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """Hydra reduces a callback's exception to a warning and continues, so only `SystemExit` stops the launch."""
    try:
        yield
    except (LatentDriftError, OSError) as error:
        exit_with_error(str(error))


def _require_directory_path(config: DictConfig, key: str) -> None:
    value = OmegaConf.select(config, key, throw_on_resolution_failure=False)  # None if only a job can resolve it
    directory = Path(str(value or ""))
    for path in (directory, *directory.parents):
        require(path.is_dir() or not path.exists(), f"{key} is {value}, but {path} is a file; choose a directory")


def _is_written_by_sweep(path: Path) -> bool:
    """Return whether the file has the structure that a sweep writes under its name."""
    try:
        contents = OmegaConf.to_container(OmegaConf.load(path)) if path.suffix == ".yaml" else read_json(path)
    except Exception:  # each parser has its own exception types
        return False
    match contents:
        case {"hydra": {"runtime": {"version": _, "cwd": _}, "overrides": _}}:
            return path.name == _HYDRA_SUMMARY_FILE
        case {"name": "optuna", "best_params": _} | {"name": "optuna", "solutions": _}:
            return path.name == _OPTUNA_SUMMARY_FILE
        case list():
            return path.name == PLANNED_JOBS_FILE and all(isinstance(job, list) for job in contents)
    return False


def _get_outcome_directory(sweep_directory: Path, launch_id: str) -> Path:
    return sweep_directory / f".latentdrift-launch-{launch_id}"


def _list_planned_jobs(hydra_config: DictConfig) -> list[list[str]] | None:
    """Return each job's overrides, which are empty for an Optuna trial, or None if only the sweeper can list them."""
    sweeper = hydra_config.sweeper
    if "n_trials" in sweeper:
        return [[] for _ in range(sweeper.n_trials)]
    arguments = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
    task_arguments: Any = OmegaConf.to_container(hydra_config.overrides.task, resolve=False)
    parsed_overrides = OverridesParser.create().parse_overrides(arguments + task_arguments)
    try:
        return BasicSweeper.split_arguments(parsed_overrides, max_batch_size=None)[0]
    except HydraException:  # as for `glob(…)`
        return None
