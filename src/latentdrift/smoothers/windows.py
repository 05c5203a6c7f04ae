"""Buffer the records of a filter's steps, and run a smoother backwards over each window once it is complete.

A window is a range of consecutive steps that ends at a row. Without a lag, each segment is one window. With a lag,
each row starts its own, and the buffer is circular, so that its size does not depend on the length of the series.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentdrift import limits
from latentdrift.backend import Carry, Schedule, convert_to_numpy, map_leaves
from latentdrift.errors import require
from latentdrift.filters.collectors import Collector
from latentdrift.filters.steps import StepBlock, compute_step_intervals
from latentdrift.series import Series
from latentdrift.smoothers.base import Marginal, Smoother, StepRecord

_MAX_BATCH_VALUES = 50_000_000  # in the buffer, unless one trajectory needs more
_MAX_CALL_VALUES = 1_000_000  # in one call to the backend
_MAX_CHUNK_LENGTH = 4096  # steps that enter the buffer together


class Windows(NamedTuple):
    """One entry for each window."""

    last_steps: np.ndarray  # among the steps of all segments
    lengths: np.ndarray  # the number of backward steps
    columns: np.ndarray  # in the buffer
    is_final: np.ndarray  # it ends its segment, so it gives the result of all its rows and not only of the first

    def select(self, indices: Any) -> Windows:
        return map_leaves(lambda values: values[indices], self)


class WindowCollector(Collector):
    """After the filter has run, `marginals` holds arrays [rows, …]."""

    def __init__(self, smoother: Smoother, series: Series, lag: int | None, key: np.ndarray) -> None:
        """`key` [1] seeds the random numbers of the backward pass."""
        self.smoother, self.key = smoother, key
        self._plan_windows(series, lag)
        max_window_length = int(self._window_lengths.max()) + 1
        self._chunk_length = int(np.clip(_MAX_CALL_VALUES // smoother.values_per_step, 1, _MAX_CHUNK_LENGTH))
        self._capacity = max_window_length + (0 if lag is None else self._chunk_length)
        value_count = self._capacity * smoother.values_per_step
        require(
            value_count <= limits.PARTICLE_VALUES,
            f"smoothing over {max_window_length:,} steps would keep {value_count:,} numbers; the limit is "
            f"{limits.PARTICLE_VALUES:,}, so set a shorter task.lag",
        )
        self.max_batch_size = max(1, _MAX_BATCH_VALUES // value_count)
        shape = smoother.filter.shape
        sizes = shape.states, shape.states, shape.outputs, shape.outputs
        self.marginals = Marginal._make(np.empty((len(series), size)) for size in sizes)
        self._buffer = StepRecord(None, None, None)  # tensors [capacity, B, 1 or N, …]

    def _plan_windows(self, series: Series, lag: int | None) -> None:
        """Find the step of each row, and the window that ends at it. The arrays are in the order of the steps."""
        self._row_indices = np.concatenate(series.trajectories)
        step_counts = compute_step_intervals(self.smoother.filter.model, series)[1][self._row_indices]
        self._row_steps = np.cumsum(np.maximum(step_counts, 1)) - 1
        is_first, ranks = step_counts == 0, np.arange(len(series))
        self._is_final = np.roll(is_first, -1)
        positions = ranks - np.maximum.accumulate(ranks * is_first)
        lag = len(series) if lag is None else min(lag, len(series))
        self._ends_window = self._is_final | (positions >= lag)
        self._window_lengths = self._row_steps - self._row_steps[ranks - np.minimum(positions, lag)]

    @property
    def collect_values(self) -> Any:  # type: ignore[override]
        return self.smoother.record_step

    def store_block(self, block: StepBlock, values: StepRecord) -> None:
        if values.transition is None:  # the first step of a new batch
            self._buffer = map_leaves(self._allocate_buffer, values)
        elif self._buffer.transition is None:
            self._buffer = self._buffer._replace(transition=map_leaves(self._allocate_buffer, values.transition))
        for start in range(0, len(block.step_indices), self._chunk_length):
            chunk = slice(start, start + self._chunk_length)
            steps, is_active, is_output = block.step_indices[chunk], block.is_active[chunk], block.is_output[chunk]
            self._write_records(steps, is_active, map_leaves(lambda leaf, chunk=chunk: leaf[chunk], values))
            self._smooth_complete_windows(convert_to_numpy(steps), convert_to_numpy(is_output))

    def _allocate_buffer(self, values: Tensor) -> Tensor:
        return values.new_empty(self._capacity, *values.shape[1:])

    def _write_records(self, steps: Tensor, is_active: Tensor, records: StepRecord) -> None:
        """A transition is stored with the step that it leaves."""
        columns = torch.arange(steps.shape[1], device=steps.device).expand_as(steps)
        is_dense = bool(is_active.all())

        def select_active(values: Tensor) -> Tensor:
            return values.flatten(0, 1) if is_dense else values[is_active]

        def write_tree(buffers: Any, tree: Any, target_steps: Tensor) -> None:
            def write_leaf(values: Tensor, buffer: Tensor) -> None:
                indices = select_active(target_steps % self._capacity * buffer.shape[1] + columns)
                buffer.flatten(0, 1).index_copy_(0, indices, select_active(values))

            map_leaves(write_leaf, tree, buffers)

        write_tree(self._buffer[:2], records[:2], steps)
        write_tree(self._buffer.transition, records.transition, steps - 1)

    def _smooth_complete_windows(self, steps: np.ndarray, is_output: np.ndarray) -> None:
        """Both arguments are [T, B], for the steps that have just entered the buffer."""
        last_steps, columns = steps[is_output], is_output.nonzero()[1]
        ranks = np.searchsorted(self._row_steps, last_steps)
        windows = Windows(last_steps, self._window_lengths[ranks], columns, self._is_final[ranks])
        windows = windows.select(self._ends_window[ranks])
        windows = windows.select(np.argsort(-windows.lengths, kind="stable"))
        with self.smoother.filter.calls.ignore_own_changes():
            for start in range(0, len(windows.lengths), self._chunk_length):
                self._smooth_windows(windows.select(slice(start, start + self._chunk_length)))

    def _smooth_windows(self, windows: Windows) -> None:
        """`windows` are sorted by decreasing length, so the batch shrinks from its end as they finish."""
        keys = self.key + windows.last_steps.astype(np.uint64) + np.uint64(1)
        scan, buffer, carry, start = self.smoother.start_scan, self._buffer._replace(transition=None), Carry(None), 0
        while active_count := int(np.count_nonzero(windows.lengths >= start)):
            active = windows.select(slice(active_count))
            stop = min(start + self._chunk_length // active_count, active.lengths[0] + 1) if start else 1
            offsets = np.arange(start, stop)[:, None]
            steps = active.last_steps - np.minimum(offsets, active.lengths)
            schedule = Schedule(keys[:active_count], steps, np.minimum(active.lengths + 1, stop) - start)
            records = self._read_records(buffer, steps, active.columns)
            carry, marginals = scan.run_steps({}, carry.select(slice(active_count)), records, schedule)
            is_result = np.where(active.is_final, offsets <= active.lengths, offsets == active.lengths)
            self._store_marginals(steps, is_result, marginals)
            scan, buffer, start = self.smoother.backward_scan, self._buffer, stop

    def _read_records(self, buffer: StepRecord, steps: np.ndarray, columns: np.ndarray) -> StepRecord:
        def read_leaf(values: Tensor) -> Tensor:
            indices = torch.from_numpy(steps % self._capacity * values.shape[1] + columns).to(values.device)
            return values.flatten(0, 1).index_select(0, indices.flatten()).unflatten(0, steps.shape)

        return map_leaves(read_leaf, buffer)

    def _store_marginals(self, steps: np.ndarray, is_result: np.ndarray, marginals: Marginal) -> None:
        ranks = np.searchsorted(self._row_steps, steps)
        is_result = is_result & (self._row_steps[ranks] == steps)  # the other steps lie inside a gap
        row_indices = self._row_indices[ranks[is_result]]
        for field, values in zip(self.marginals, marginals, strict=True):
            field[row_indices] = convert_to_numpy(values)[is_result][:, 0]
