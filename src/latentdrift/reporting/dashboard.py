"""What a job logs to its Weights & Biases run. A W&B error is logged as a warning, and never costs a result."""

import math
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

import pandas as pd
lazy import wandb

from latentdrift.reporting.charts import Chart
from latentdrift.reporting.images import encode_png
from latentdrift.reporting.page import render_chart
from latentdrift.reporting.result import Result, Section
from latentdrift.reporting.wandb_errors import suppress_wandb_errors
from latentdrift.reporting.wandb_run import RunIdentity, call_with_timeout, open_run
from latentdrift.settings.logger import WandbSettings
lazy from latentdrift.reporting.lightning_logger import GuardedWandbLogger

_MAX_CURVE_POINT_COUNT = 500
_CHECKPOINT_FILE = "model.ckpt"


class Dashboard:
    """A context manager that holds the job's run. If `settings` is None, every method does nothing."""

    def __init__(
        self, settings: WandbSettings | None, directory: Path, config: dict[str, Any], identity: RunIdentity
    ) -> None:
        self._settings = settings
        self._open_run = None if settings is None else partial(open_run, settings, directory, config, identity)
        self._run: wandb.Run | None = None
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        if self._open_run is not None:
            with suppress_wandb_errors():
                self._run = self._exit_stack.enter_context(self._open_run())
                for name in ("train/loss", "val/loss"):
                    self._run.define_metric(name, step_metric="epoch")
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._run = None
        with suppress_wandb_errors():
            self._exit_stack.__exit__(*exception_info)

    def create_lightning_logger(self) -> GuardedWandbLogger | None:
        """Return a Lightning logger that writes to this job's run, or None if there is no run."""
        return None if self._run is None else GuardedWandbLogger(experiment=self._run)

    def log_config(self, name: str, values: Mapping[str, Any]) -> None:
        if self._run is not None:
            with suppress_wandb_errors():
                self._run.config.update({name: dict(values)}, allow_val_change=True)

    def log_result(self, result: Result, output_directory: Path) -> None:
        """Log the tables and artifacts last: they need the server, and the first timeout abandons the rest."""
        if self._run is None or self._settings is None:
            return
        run, settings = self._run, self._settings
        sections = [section for section in result.sections if settings.upload_data or not section.shows_rows]
        with suppress_wandb_errors():
            if result.curves is not None:
                _log_curves(run, result.curves)
            verdicts = {f"claims/{name}": claim["verdict"] for name, claim in result.claims.items()}
            run.log(result.metrics | verdicts)
            _log_figures(run, sections)
            for request in _create_upload_requests(run, settings, result, sections, output_directory):
                if run.offline:
                    request()
                else:
                    call_with_timeout(request, settings)


def _log_curves(run: wandb.Run, curves: pd.DataFrame) -> None:
    step_name, *curve_names = curves.columns
    for name in curve_names:
        run.define_metric(name, step_metric=step_name)
    rows_per_point = math.ceil(len(curves) / _MAX_CURVE_POINT_COUNT)
    for point in curves.groupby(curves.index // rows_per_point).mean().to_dict("records"):
        run.log({name: value for name, value in point.items() if not math.isnan(value)})


def _log_figures(run: wandb.Run, sections: list[Section]) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        media: dict[str, wandb.Html | wandb.Image] = {}
        for section in sections:
            key = _get_section_key(section)
            if isinstance(section.figure, Chart):
                chart_html = render_chart(section.title, section.figure)
                media[f"figures/{key}"] = wandb.Html(chart_html, inject=False, data_is_not_path=True)
            elif section.figure is not None:
                path = Path(temporary_directory, f"{key}.png")
                path.write_bytes(encode_png(section.figure).contents)
                media[f"figures/{key}"] = wandb.Image(str(path))
        run.log(media)


def _create_upload_requests(
    run: wandb.Run, settings: WandbSettings, result: Result, sections: list[Section], output_directory: Path
) -> Iterator[Callable[[], object]]:
    """Yield the call that logs each table and artifact. Files are staged here, outside the call's timeout."""
    for section in sections:
        if section.table is not None:
            yield partial(run.log, {f"tables/{_get_section_key(section)}": wandb.Table(dataframe=section.table)})
    artifact_types = dict.fromkeys(result.tables, "table") if settings.upload_data else {}
    if settings.upload_checkpoint and _CHECKPOINT_FILE in result.files:
        artifact_types[_CHECKPOINT_FILE] = "model"
    for file_name, artifact_type in artifact_types.items():
        artifact = wandb.Artifact(f"{Path(file_name).stem}-{run.id}", artifact_type)
        artifact.add_file(str(output_directory / file_name))
        yield partial(run.log_artifact, artifact)


def _get_section_key(section: Section) -> str:
    return re.sub(r"\W+", "_", section.title.lower()).strip("_")
