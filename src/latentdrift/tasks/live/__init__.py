"""`data.path=-`: answer each row of standard input on standard output, and save the state for a restart."""

import logging
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import BinaryIO

import numpy as np

from latentdrift.checkpoint import Checkpoint
from latentdrift.data.live import RowParser, read_lines
from latentdrift.data.roles import TrainingColumns
from latentdrift.errors import require
from latentdrift.recursive.stream import FILE_NAME
from latentdrift.reporting.result import Result
from latentdrift.reporting.tables import format_csv_rows
from latentdrift.series import Series
from latentdrift.tasks import inputs
from latentdrift.tasks.filtering import flag_unreliable_rows
from latentdrift.tasks.job import Job
from latentdrift.tasks.live.filter import FilterProcessor
from latentdrift.tasks.live.processor import Processor
from latentdrift.tasks.live.summary import RunningSummary
from latentdrift.tasks.live.track import TrackProcessor

log = logging.getLogger("latentdrift")

_SAVE_INTERVAL_SECONDS = 5.0


def run_live_task(job: Job, task: str, run_directory: Path, table_file: BinaryIO) -> Result:
    """Process rows until the input ends, or until SIGTERM or SIGINT."""
    require(task in ("track", "filter"), f"data.path=- is for task=track and task=filter, not task={task}")
    require(job.settings.ckpt_path, "data.path=- needs ckpt_path")
    job.reject_unused_overrides("trainer", "callbacks", "data.val_path", "data.test_path")
    job.reject_unused_overrides("data.rows", "data.sheet", "data.states", because="data.path is -")
    checkpoint = job.load_checkpoint(job.settings.ckpt_path or "")
    file_settings = job.get_file_settings(checkpoint)
    require(not file_settings.tag_column, "data.path=- needs one column for each sensor; set data.tag_column=[]")

    processor: Processor = (TrackProcessor if task == "track" else FilterProcessor)(job, checkpoint)
    state_path = run_directory / FILE_NAME
    _restore_state(processor, state_path, job.config["task"].get("state_path"))
    columns = TrainingColumns(checkpoint.columns._replace(states=[]), checkpoint.time_columns, checkpoint.group_columns)
    parser = RowParser(file_settings, columns, processor.notes, lambda series: _validate_series(series, checkpoint))
    summary = RunningSummary(job.config["task"]["warmup"])
    saved_row_count, save_time = 0, time.monotonic()
    with _catch_stop_signals() as stop_event:
        for lines in read_lines(sys.stdin.fileno(), file_settings.encoding, stop_event.is_set):
            for series, starts_trajectory in parser.parse_lines(lines):
                answer = processor.process_rows(inputs.adapt_series(series, checkpoint), starts_trajectory)
                is_outside_training = checkpoint.find_rows_outside_training(series)
                flag_columns = flag_unreliable_rows(Result("", None), series, is_outside_training)
                result_columns = answer.columns + flag_columns
                table_file.write(format_csv_rows(series, result_columns, include_header=not summary.row_count))
                table_file.flush()
                summary.add_rows(series, answer)
            if summary.row_count > saved_row_count and time.monotonic() - save_time > _SAVE_INTERVAL_SECONDS:
                processor.save_state(state_path)
                saved_row_count, save_time = summary.row_count, time.monotonic()
        if summary.row_count > saved_row_count:
            processor.save_state(state_path)
    require(
        summary.row_count or not parser.skipped_line_count,
        f"all {parser.skipped_line_count} rows of standard input were skipped",
    )
    return summary.build_result(parser.skipped_line_count)


def _restore_state(processor: Processor, own_path: Path, requested_path: str | None) -> None:
    """Continue from the run directory's own state, unless `task.state_path` names a state that it did not continue."""
    source = None if requested_path is None else Path(requested_path).expanduser().resolve()
    if source in (own_path.resolve(), own_path.parent.resolve()):
        source = None
    if own_path.exists():
        processor.load_state(own_path)
        require(
            source is None or processor.notes.get("source") == str(source),
            f"{own_path} holds another stream than task.state_path; choose another hydra.run.dir",
        )
        log.info("Continuing from %s", own_path)
    elif source is not None:
        processor.load_state(source / FILE_NAME if source.is_dir() else source)
        processor.notes["source"] = str(source)


def _validate_series(series: Series, checkpoint: Checkpoint) -> None:
    """Raise for the rows that would stop the model."""
    if len(series.columns.outputs + series.columns.inputs) != len(
        checkpoint.columns.outputs + checkpoint.columns.inputs
    ):
        return  # no row is at fault, and `adapt_series` ends the job
    checkpoint.find_rows_outside_training(series)
    if checkpoint.timed:
        checkpoint.model.count_steps(np.nan_to_num(series.dt, nan=checkpoint.model.dt), series.row_numbers)


@contextmanager
def _catch_stop_signals() -> Iterator[Event]:
    """A signal only sets the event, so that the saved state and the written rows end at the same row."""
    stop_event = Event()
    previous_handlers = {
        number: signal.signal(number, lambda *_: stop_event.set()) for number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        yield stop_event
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
