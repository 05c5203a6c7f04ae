"""`task=filter` on live input."""

import hashlib
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from latentdrift.backend import Carry, Schedule, convert_to_numpy, map_leaves
from latentdrift.checkpoint import Checkpoint
from latentdrift.data.time_grid import expand_gaps
from latentdrift.errors import require
from latentdrift.evaluation.metrics import detect_divergence, standardise_innovations
from latentdrift.filters.base import Filter, FilterState, number_steps
from latentdrift.filters.context import StepInput
from latentdrift.filters.estimate import Estimate, FilterDivergedError, PrecisionError, build_estimate
from latentdrift.filters.step import StepOptions
from latentdrift.series import Series
from latentdrift.settings.tasks import FilterTaskSettings
from latentdrift.storage import formats
from latentdrift.tasks.filtering import build_estimate_columns
from latentdrift.tasks.job import Job
from latentdrift.tasks.live.processor import Answer, compute_intervals

_CHUNK_STEP_COUNT = 1_000  # bounds the memory of one call to the backend
_RETAINED_INNOVATION_COUNT = 50  # of each sensor; at least the window of `detect_divergence`
_FORMAT: formats.FileFormat[formats.Payload] = formats.FileFormat("filter state", 1, dict, dict)


class FilterProcessor:
    """The filter is built for the first row, which determines its precision as it does for a file."""

    filter: Filter
    state: FilterState

    def __init__(self, job: Job, checkpoint: Checkpoint) -> None:
        require(not job.section("task", FilterTaskSettings).keep_particles, "task.keep_particles needs a file")
        job.reject_unused_overrides("estimator")
        self.job, self.checkpoint, self.generator = job, checkpoint, job.generator("filter")
        self.notes: dict[str, Any] = {}
        self.first_outputs: np.ndarray | None = None  # [1, M]
        self.innovations = np.full((_RETAINED_INNOVATION_COUNT, len(checkpoint.columns.outputs)), np.nan)

    def _start_filter(self, first_outputs: np.ndarray) -> Series:
        """Return a series of one row with `first_outputs`."""
        series = Series.from_arrays(first_outputs, np.zeros((1, self.checkpoint.model.inputs)))
        self.first_outputs, self.filter = first_outputs, self.job.filter(self.checkpoint.model, series)
        self.state = self.filter.start(self.generator)
        return series

    def process_rows(self, series: Series, starts_trajectory: bool) -> Answer:
        if self.first_outputs is None:
            self._start_filter(series.outputs[:1])
        intervals = compute_intervals(series, self.checkpoint)
        step_counts = self.filter.model.count_steps(intervals, series.row_numbers)
        if starts_trajectory:
            step_counts[0], self.innovations[:] = 0, np.nan

        # A count of 0 restarts the filter. A first row runs alone.
        is_first = step_counts == 0
        is_first[0] |= not self.state.row_count
        is_chunk_start = is_first | np.roll(is_first, 1)
        is_chunk_start[1:] |= np.diff(np.cumsum(step_counts) // _CHUNK_STEP_COUNT) > 0
        estimates = []
        for start, stop in pairwise([0, *np.flatnonzero(is_chunk_start[1:]) + 1, len(series)]):
            if not step_counts[start]:
                self.state = self.filter.start(self.generator)
            if is_first[start]:
                intervals[start], step_counts[start] = self.filter.model.dt, 1
            rows = np.arange(start, stop)
            estimates.append(self._filter_rows(series.take(rows), intervals[rows], step_counts[rows]))
        estimate = map_leaves(lambda *parts: np.concatenate(parts), *estimates)

        is_lost = self._detect_divergence(standardise_innovations(estimate, series))
        columns = build_estimate_columns(estimate, series, self.checkpoint.columns.states, is_lost)
        return Answer(columns, estimate.predicted, {"lost_fraction": is_lost})

    @torch.no_grad()
    def _filter_rows(self, series: Series, intervals: np.ndarray, step_counts: np.ndarray) -> Estimate:
        filter, state = self.filter, self.state
        grid = expand_gaps(step_counts)
        rows = grid.row_indices
        steps_to_row = grid.step_indices[rows] - np.arange(len(rows))
        step_dt = np.full(len(series), filter.model.dt) if filter.model.discrete else intervals / step_counts
        step_input: Any = StepInput(
            step_dt[rows, None, None, None],
            steps_to_row[:, None, None, None] == 0,
            series.outputs[rows, None, None],
            series.inputs[rows, None, None],
            None if series.output_std is None else series.output_std[rows, None, None],
        )
        step_numbers = number_steps(state.row_count + rows, steps_to_row)[:, None]
        options = StepOptions(not state.row_count, filter.get_periods(series), filtered_outputs=True)
        carry, output = filter.run_steps(
            {}, state.carry, step_input, Schedule(state.keys, step_numbers, np.array([len(rows)])), options
        )
        output = map_leaves(lambda values: convert_to_numpy(values)[grid.step_indices, 0, 0], output)
        if (has_diverged := ~np.isfinite(output.checksum[:, 0])).any():
            raise FilterDivergedError(series.row_numbers[has_diverged.argmax()])
        if output.is_unresolved is not None and output.is_unresolved.any():
            raise PrecisionError(series.row_numbers[output.is_unresolved[:, 0].argmax()])
        self.state = state._replace(carry=carry, row_count=state.row_count + len(series))
        return build_estimate(output.estimate)

    def _detect_divergence(self, new_innovations: np.ndarray) -> np.ndarray:
        innovations = np.concatenate([self.innovations, new_innovations])
        observed_last = np.argsort(~np.isnan(innovations), axis=0, kind="stable")
        self.innovations = np.take_along_axis(innovations, observed_last[-_RETAINED_INNOVATION_COUNT:], 0)
        return detect_divergence(innovations, Series.from_arrays(innovations))[_RETAINED_INNOVATION_COUNT:]

    def _compute_model_digest(self) -> str:
        digest = hashlib.sha256()
        for values in self.checkpoint.model.state_dict().values():
            digest.update(convert_to_numpy(values).tobytes())
        return digest.hexdigest()

    def save_state(self, path: Path) -> None:
        leaves: list[torch.Tensor] = []
        map_leaves(lambda leaf: leaves.append(torch.as_tensor(leaf).clone()), self.state.carry.value)
        payload = {
            "model_digest": self._compute_model_digest(),
            "signature": self.state.signature,
            "first_outputs": self.first_outputs,
            "carry": leaves,
            "row_count": self.state.row_count,
            "keys": self.state.keys.view(np.int64),
            "generator": self.generator.get_state(),
            "innovations": self.innovations,
            "notes": self.notes,
        }
        formats.save_file(path, _FORMAT, payload)

    def load_state(self, path: Path) -> None:
        payload = formats.load_file(path, _FORMAT)
        require(payload["model_digest"] == self._compute_model_digest(), f"{path} belongs to another model")
        first_row = self._start_filter(payload["first_outputs"])
        require(
            payload["signature"] == self.state.signature,
            f"{path} is from a {payload['signature']}, but this is a {self.state.signature}",
        )
        self._filter_rows(first_row, np.full(1, self.filter.model.dt), np.ones(1, int))  # gives the carry's structure
        leaves = iter(payload["carry"])
        carry = Carry(map_leaves(lambda _: next(leaves).to(self.filter.backend.device), self.state.carry.value))
        self.state = FilterState(carry, payload["row_count"], payload["keys"].view(np.uint64), payload["signature"])
        self.generator.set_state(payload["generator"])
        self.innovations, self.notes = payload["innovations"], payload["notes"]
