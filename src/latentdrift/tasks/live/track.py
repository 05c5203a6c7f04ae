"""`task=track` on live input."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from latentdrift import limits
from latentdrift.checkpoint import Checkpoint
from latentdrift.errors import require
from latentdrift.recursive.stream import Stream
from latentdrift.series import Series
from latentdrift.tasks import tracking
from latentdrift.tasks.job import Job
from latentdrift.tasks.live.processor import Answer, compute_intervals

log = logging.getLogger("latentdrift")


class TrackProcessor:
    def __init__(self, job: Job, checkpoint: Checkpoint) -> None:
        self.job, self.checkpoint = job, checkpoint
        self.settings = tracking.parse_track_settings(job)
        require(self.settings.label_column is None, "task.label_column needs a file, and not data.path=-")
        self.model = tracking.apply_estimator_overrides(job, checkpoint)
        self.notes: dict[str, Any] = {}
        self.stream = self._create_stream()
        for warning in tracking.list_model_warnings(self.model):
            log.warning(warning)

    def _create_stream(self) -> Stream:
        stream = Stream(self.model, self.settings.encoder_rate, self.settings.false_alarm_rate)
        stream.notes = self.notes
        return stream

    def process_rows(self, series: Series, starts_trajectory: bool) -> Answer:
        if starts_trajectory:
            self.stream = self._create_stream()
        step_counts = self.model.count_steps(compute_intervals(series, self.checkpoint), series.row_numbers)
        step_counts[step_counts == 0] = limits.GAP_STEPS  # a count of 0 marks a gap above the limit
        output = self.stream.track(series.outputs, series.inputs, step_counts)
        predicted_std, noise_std = np.sqrt(output.variance), np.sqrt(output.noise)
        columns = tracking.build_tracking_columns(output, series.columns.outputs, predicted_std, noise_std)
        return Answer(columns, output.predicted, tracking.compute_flag_masks(output), output.anomaly_score)

    def save_state(self, path: Path) -> None:
        self.stream.save(path)

    def load_state(self, path: Path) -> None:
        self.stream = tracking.load_stream(self.job, str(path), self.model, self.settings)
        self.notes = self.stream.notes
