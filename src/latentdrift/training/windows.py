"""A series on the model's time grid, and the windows extracted from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentdrift.data.scaling import Scaling
from latentdrift.data.time_grid import count_steps, expand_gaps, fill_forward
from latentdrift.errors import require
from latentdrift.models.delay import Tap
from latentdrift.series import Series, apply_forward_fill

_GAP_LIMIT_RANGE = (10, 50)  # in steps, of the longest gap that does not start a new segment


class Windows(NamedTuple):
    """Standardised rows [length, windows, channels], one model step apart."""

    outputs: Tensor  # 0 where missing
    observation_mask: Tensor  # 1 where the output is observed, otherwise 0
    inputs: Tensor
    step_ratios: Tensor  # the interval to the next row, as a multiple of the model's step

    def to(self, device: torch.device) -> Windows:
        return Windows(*(values.to(device) for values in self))


@dataclass(frozen=True)
class Grid:
    """Concatenated segments of standardised rows, one model step apart. Outputs are NaN inside a gap."""

    outputs: np.ndarray  # [rows, M]
    inputs: np.ndarray  # [rows, U]
    step_ratios: np.ndarray  # [rows]
    segment_starts: np.ndarray  # [segments], the first row of each
    has_fixed_windows: bool = False  # a window may start only at the first row of a segment
    input_variances: np.ndarray | None = None  # [rows, U], of the error in a held input; None if none is missing

    @classmethod
    def build_from_series(cls, series: Series, dt: float, output_scaling: Scaling, input_scaling: Scaling) -> Grid:
        row_order = np.concatenate(series.trajectories)
        interval_ratios = np.nan_to_num(series.dt[row_order] / dt, nan=1)
        logged_inputs = input_scaling(series.inputs[row_order])
        is_long_gap = count_steps(interval_ratios) > _select_gap_limit(logged_inputs)
        is_segment_start = (series.position[row_order] == 0) | is_long_gap
        interval_ratios[is_segment_start] = 1
        step_counts = count_steps(interval_ratios).astype(int)
        expansion = expand_gaps(step_counts)
        outputs = output_scaling(series.outputs[row_order])
        inputs = input_scaling(apply_forward_fill(series.inputs, series, input_scaling.mean)[row_order])
        incoming_step_ratios = (interval_ratios / step_counts)[expansion.row_indices]
        return cls(
            outputs=expansion.scatter_rows(outputs.astype(np.float32)),
            inputs=fill_forward(expansion.scatter_rows(inputs)).values.astype(np.float32),
            step_ratios=np.append(incoming_step_ratios[1:], 1).astype(np.float32),
            segment_starts=expansion.step_indices[is_segment_start],
            input_variances=_estimate_hold_variances(expansion.scatter_rows(logged_inputs)),
        )

    @classmethod
    def build_from_windows(cls, windows: Windows) -> Grid:
        """Make each window one segment."""
        outputs, mask, inputs, step_ratios = (values.transpose(0, 1).flatten(0, 1).numpy() for values in windows)
        segment_starts = np.arange(0, len(outputs), len(windows.outputs))
        outputs = np.where(mask > 0, outputs, np.nan)
        return cls(outputs, inputs, step_ratios[:, 0], segment_starts, has_fixed_windows=True)

    def delay_inputs(self, taps: Sequence[Tap], skipped_row_count: int) -> Grid:
        """Replace the inputs by `taps`, and drop each segment's first rows, whose delayed inputs are unknown."""
        if not skipped_row_count:
            return self
        rows = np.flatnonzero(self.position >= skipped_row_count)
        require(len(rows), f"no training or validation segment is longer than model.input_delay={skipped_row_count}")
        delays, input_indices = np.array([tap.delay for tap in taps]), np.array([tap.input_index for tap in taps])
        tap_indices = rows[:, None] - delays, input_indices
        segment_starts = np.flatnonzero(self.position[rows] == skipped_row_count)
        variances = None if self.input_variances is None else self.input_variances[tap_indices]
        inputs = self.inputs[tap_indices]
        return Grid(self.outputs[rows], inputs, self.step_ratios[rows], segment_starts, input_variances=variances)

    def __len__(self) -> int:
        return len(self.outputs)

    @property
    def segment_ends(self) -> np.ndarray:
        """The row after the last of each segment."""
        return np.append(self.segment_starts[1:], len(self))

    @property
    def position(self) -> np.ndarray:
        """Each row's index within its segment."""
        return np.arange(len(self)) - self.segment_starts.repeat(self.segment_ends - self.segment_starts)

    @property
    def typical_length(self) -> int:
        """The median, over the rows, of the length of a row's segment."""
        lengths = self.segment_ends - self.segment_starts
        return int(np.median(np.repeat(lengths, lengths)))

    @cached_property
    def interpolated_outputs(self) -> np.ndarray:
        """The outputs with missing values interpolated linearly, for initial estimates."""
        rows, outputs = np.arange(len(self)), self.outputs.copy()
        for column in outputs.T:
            is_missing = np.isnan(column)
            if is_missing.all():
                column[:] = 0
            else:
                column[is_missing] = np.interp(rows[is_missing], rows[~is_missing], column[~is_missing])
        return outputs

    def find_window_starts(self, min_length: int, stride: int, max_count: int | None = None) -> np.ndarray:
        """Return the rows, `stride` apart, that start a window of `min_length` rows, thinned to `max_count`."""
        stride = len(self) if self.has_fixed_windows else stride
        segments = zip(self.segment_starts, self.segment_ends, strict=True)
        start_rows = np.concatenate([np.arange(start, end - min_length + 1, stride) for start, end in segments])
        if max_count is None or len(start_rows) <= max_count:
            return start_rows
        return start_rows[np.linspace(0, len(start_rows) - 1, max_count).astype(int)]

    def extract_windows(self, start_rows: np.ndarray, length: int) -> Windows:
        """After the end of its segment, a window has no observations and a step ratio of 0."""
        end_rows = self.segment_ends[np.searchsorted(self.segment_ends, start_rows, side="right")]
        rows = start_rows + np.arange(min(length, (end_rows - start_rows).max()))[:, None]
        is_in_segment = (rows < end_rows)[..., None]
        rows = np.minimum(rows, end_rows - 1)
        outputs = self.outputs[rows]
        is_observed = is_in_segment & ~np.isnan(outputs)
        step_ratios = self.step_ratios[rows][..., None] * is_in_segment
        arrays = np.where(is_observed, outputs, 0), is_observed, self.inputs[rows], step_ratios
        return Windows(*(torch.as_tensor(values, dtype=torch.float32) for values in arrays))


def _select_gap_limit(inputs: np.ndarray) -> float:
    """Return the number of steps after which a held input is uninformative. `inputs` [rows, U] is standardised."""
    mean_square_change = np.square(np.nan_to_num(np.diff(inputs, axis=0))).sum(0).max(initial=0) / len(inputs)
    return float(np.clip(2 / max(mean_square_change, 1e-12), *_GAP_LIMIT_RANGE))


def _estimate_hold_variances(inputs: np.ndarray) -> np.ndarray | None:
    """A missing input has its previous or its next value. The variance is that of white noise with the same sum."""
    if not np.isnan(inputs).any():
        return None
    earlier, later = fill_forward(inputs), fill_forward(inputs[::-1])
    gap_lengths = (earlier.ages + later.ages[::-1] - 1).clip(0)
    return np.nan_to_num(gap_lengths * (later.values[::-1] - earlier.values) ** 2 / 2)
