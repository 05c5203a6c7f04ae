"""What live input requires of a task."""

from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from latentdrift.checkpoint import Checkpoint
from latentdrift.reporting.tables import Column
from latentdrift.series import Series


class Answer(NamedTuple):
    columns: list[Column]
    predicted: np.ndarray  # [rows, M]
    flag_masks: dict[str, np.ndarray]  # [rows] each, by the name of the metric that is their mean
    anomaly_score: np.ndarray | None = None  # [rows]


class Processor(Protocol):
    notes: dict[str, Any]  # saved with the state

    def process_rows(self, series: Series, starts_trajectory: bool) -> Answer:
        """The result is independent of the division of the rows among calls."""

    def save_state(self, path: Path) -> None: ...

    def load_state(self, path: Path) -> None: ...


def compute_intervals(series: Series, checkpoint: Checkpoint) -> np.ndarray:
    """Return each row's interval in the model's unit of time. A model trained without a clock steps once a row."""
    model_dt = checkpoint.model.dt
    return np.nan_to_num(series.dt, nan=model_dt) if checkpoint.timed else np.full(len(series), model_dt)
