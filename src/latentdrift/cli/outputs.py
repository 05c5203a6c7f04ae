"""Write a job's `Result` as the files of its run directory."""

import logging
import math
import shlex
from pathlib import Path

from omegaconf import OmegaConf

from latentdrift.reporting import page
from latentdrift.reporting.result import Result
from latentdrift.reporting.tables import write_csv
from latentdrift.storage.job_record import write_json
from latentdrift.storage.run_directory import LOG_FILE, METRICS_FILE
from latentdrift.tasks.job import Job

log = logging.getLogger("latentdrift")

REPORT_FILE, _CONFIG_FILE, _CLAIMS_FILE = "report.html", "config.yaml", "claims.json"

# A collision with one of these names is rejected before the job starts. Other names are known only from the
# `Result`, and a file that collides with one of those is archived.
_TASK_OUTPUT_NAMES = frozendict(
    simulate=("data.csv", "model.ckpt"),
    train=("model.ckpt",),
    filter=("estimates.csv",),
    forecast=("forecast.csv",),
    track=("track.csv", "stream.state"),
    perturb=("perturbations.csv",),
    perturbation_study=("perturbations.csv", _CLAIMS_FILE),
    switching_study=("switching.csv", _CLAIMS_FILE),
    report=("summary.csv",),
    export=("model.onnx", "linear_model.mat"),
    smooth=("smoothed.csv",),
    fit=("parameters.csv", "model.ckpt"),
    plan=("plan.csv",),
    control=("control.csv",),
    planning_study=(_CLAIMS_FILE,),
)


def list_output_names(task: str | None) -> list[str]:
    """Return the file names that `task` is known to write, whatever its settings; for None, those of every task."""
    return [*_TASK_OUTPUT_NAMES.get(task or "", ()), _CONFIG_FILE, LOG_FILE, METRICS_FILE, REPORT_FILE]


def drop_undefined_metrics(metrics: dict[str, float]) -> dict[str, float]:
    """Omit NaN and infinite values, such as an error over no observations, and convert NumPy scalars."""
    finite_metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
    return {name: value if isinstance(value, int) else float(value) for name, value in finite_metrics.items()}


def log_summary(result: Result) -> None:
    for warning in result.warnings:
        log.warning(warning)
    for name, label in result.headline.items():
        if name in result.metrics:
            title, parenthesis, details = label.partition(" (")
            log.info("%s: %s%s%s", title, page.format_number(result.metrics[name]), parenthesis, details)
    for name, claim in result.claims.items():
        log.info("%s: %s", name, claim["verdict"])


def write_result(result: Result, job: Job, output_directory: Path) -> None:
    for name, table in result.tables.items():
        write_csv(table, output_directory / name)
    for name, write_file in result.files.items():
        write_file(output_directory / name)
    if result.claims:
        write_json(output_directory / _CLAIMS_FILE, result.claims)
    write_json(output_directory / METRICS_FILE, result.metrics)
    config_yaml = OmegaConf.to_yaml(job.config)
    (output_directory / _CONFIG_FILE).write_text(config_yaml, encoding="utf-8")
    report_html = page.render_report(result, shlex.join(["latentdrift", *job.overrides]), config_yaml)
    (output_directory / REPORT_FILE).write_text(report_html, encoding="utf-8")
