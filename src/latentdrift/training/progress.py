"""The progress bar and the elapsed time of a training."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tqdm.auto import tqdm

from latentdrift.storage.formats import load_file, save_file
from latentdrift.training.stage_files import ELAPSED_TIME_FORMAT


class EpochProgressBar:
    """Counts the epochs of one or more consecutive stages. The total is an upper bound, as a stage may stop early."""

    def __init__(self, *, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._bar: tqdm | None = None

    def start_stage(self, name: str, remaining_epoch_count: int) -> None:
        if self._bar is not None:
            self._bar.total = self._bar.n + remaining_epoch_count
        elif self._is_enabled:
            self._bar = tqdm(desc=name, total=remaining_epoch_count, unit="epoch", leave=False, mininterval=0.5)

    def count_epoch(self, losses: Mapping[str, float]) -> None:
        if self._bar is not None:
            self._bar.set_postfix(losses, refresh=False)
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


class TrainingTimer:
    """Sums the time inside `measure_time` over all attempts that share a `resume_directory`."""

    def __init__(self, resume_directory: Path | None) -> None:
        self._path = resume_directory and resume_directory / "elapsed.time"
        self._completed_seconds = 0.0
        self._start_time: float | None = None
        if self._path and self._path.exists():
            self._completed_seconds = load_file(self._path, ELAPSED_TIME_FORMAT)

    @property
    def elapsed_seconds(self) -> float:
        running_seconds = 0.0 if self._start_time is None else time.monotonic() - self._start_time
        return self._completed_seconds + running_seconds

    @contextmanager
    def measure_time(self) -> Iterator[None]:
        """Nested blocks count once."""
        if self._start_time is not None:
            yield
            return
        self._start_time = time.monotonic()
        try:
            yield
        except KeyboardInterrupt, SystemExit:
            self.save_elapsed_time()
            raise
        finally:
            self._completed_seconds = self.elapsed_seconds
            self._start_time = None

    def save_elapsed_time(self) -> None:
        if self._path is not None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            save_file(self._path, ELAPSED_TIME_FORMAT, self.elapsed_seconds)
