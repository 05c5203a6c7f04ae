"""The loss of an observer: its prediction errors, one step ahead and in a free run."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentdrift.training.neural.observer import Observer
from latentdrift.training.windows import Grid, Windows

DEFAULT_BATCH_ROW_COUNT = 24_000
_VALIDATION_WINDOW_COUNT = 128


class BatchLoss(NamedTuple):
    """The `Objective` on given windows, as a function of their errors [length, windows, M]."""

    row_groups: Tensor  # [groups, length], 1 where a row belongs to a group
    group_weights: Tensor  # [groups, M]
    observation_counts: Tensor  # [groups, M], at least 1
    min_mse: float

    def compute_loss(self, errors: Tensor) -> Tensor:
        return (self.group_weights * self._compute_mse(errors).log()).sum()

    def compute_error_weights(self, errors: Tensor) -> Tensor:
        """Return the weights [length, 1, M] of the least-squares problem that has the same gradient."""
        return (self.row_groups.T @ (self.group_weights / self.observation_counts / self._compute_mse(errors)))[:, None]

    def _compute_mse(self, errors: Tensor) -> Tensor:
        return self.row_groups @ errors.square().sum(1) / self.observation_counts + self.min_mse


class Objective(NamedTuple):
    """The mean log of each output's mean squared error, so that no output and no lead time dominates."""

    lag_count: int
    horizon: int
    one_step_weight: float  # the free run has the rest
    validation_horizon: int
    output_weights: tuple[float, ...] = (1.0,)  # one for all outputs or one for each, with a mean of 1
    max_batch_row_count: int = DEFAULT_BATCH_ROW_COUNT  # of a Levenberg–Marquardt step
    min_mse: float = 1e-12  # above the rounding errors of float32

    @property
    def has_free_run(self) -> bool:
        return self.one_step_weight < 1

    @property
    def max_validation_row_count(self) -> int:
        return _VALIDATION_WINDOW_COUNT * self.validation_horizon

    def count_corrected_rows(self, windows: Windows) -> int:
        """Return the number of rows whose observations correct the state."""
        return self.lag_count if self.has_free_run else len(windows.outputs) - 1

    def build_batch_loss(self, windows: Windows) -> BatchLoss:
        mask = windows.observation_mask
        rows = torch.arange(len(mask), device=mask.device)
        is_free_run = rows > self.count_corrected_rows(windows)
        burn_in_row_count = self.lag_count // 2 if self.has_free_run else self.lag_count
        row_groups = torch.stack([(rows >= burn_in_row_count) & ~is_free_run, is_free_run]).to(mask)
        counts = row_groups @ mask.sum(1)
        group_weights = mask.new_tensor([[self.one_step_weight], [1 - self.one_step_weight]])
        group_weights = group_weights * mask.new_tensor(self.output_weights) * (counts > 0) / mask.shape[-1]
        return BatchLoss(row_groups, group_weights, counts.clamp(min=1), self.min_mse)

    def compute_loss(self, observer: Observer, windows: Windows) -> Tensor:
        return self.build_batch_loss(windows).compute_loss(observer(windows, self.count_corrected_rows(windows)).errors)

    def find_window_starts(self, grid: Grid, max_count: int | None = None) -> np.ndarray:
        stride = max(1, min(self.lag_count // 2, self.horizon // 4)) if self.has_free_run else self.horizon
        return grid.find_window_starts(self.lag_count + min(self.horizon, 8), stride, max_count)

    def extract_validation_windows(self, grid: Grid) -> Windows:
        start_rows = self.find_window_starts(grid, _VALIDATION_WINDOW_COUNT)
        return grid.extract_windows(start_rows, self.lag_count + self.validation_horizon)

    @torch.no_grad()
    def evaluate_observer(self, observer: Observer, windows: Windows) -> float:
        """Return the loss, or infinity if the observer diverges."""
        loss = self.compute_loss(observer, windows).item()
        return loss if np.isfinite(loss) else np.inf
