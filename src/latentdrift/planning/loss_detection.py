"""Decide from its innovations whether the controller's filter is lost."""

import math
import statistics
from typing import NamedTuple

import numpy as np

UNEXPLAINED_INNOVATION = 10.0  # predicted standard deviations
_FIRST_INNOVATION_LIMIT = 100.0  # on the mean of the first window, which has no earlier one to compare with
_CONVERGENCE_RATIO = 0.9  # the largest ratio between the mean innovations of two windows of a converging filter
_BACKOFF_DECAY = 0.99  # for each explained row


class LossDetector(NamedTuple):
    """Consecutive unexplained rows form windows of `lost_timeout * backoff_factor` rows.

    The filter is lost at the end of a window whose mean innovation exceeds `innovation_limit`.
    """

    unexplained_row_count: int = 0  # in the current window
    innovation_sum: float = 0.0  # of those rows
    innovation_limit: float = _FIRST_INNOVATION_LIMIT
    backoff_factor: float = 1.0
    is_lost: bool = False  # it stays set after a restart, until a row is explained

    def add_row(self, innovation: np.ndarray, lost_timeout: int) -> LossDetector:
        """A row is unexplained if at least half of its readings are. `innovation` [M] is NaN for a missing one."""
        magnitudes = [abs(value) for value in innovation.tolist() if math.isfinite(value)]
        if not magnitudes:
            return self
        magnitude = statistics.median_high(magnitudes)
        if magnitude <= UNEXPLAINED_INNOVATION:
            return LossDetector(backoff_factor=max(1.0, _BACKOFF_DECAY * self.backoff_factor))
        if self.is_lost:
            return self
        row_count, innovation_sum = self.unexplained_row_count + 1, self.innovation_sum + magnitude
        if row_count < lost_timeout * self.backoff_factor:
            return self._replace(unexplained_row_count=row_count, innovation_sum=innovation_sum)
        if innovation_sum / row_count > self.innovation_limit:
            # A restart discards the drift estimate, so the next filter gets a longer timeout to converge in.
            return LossDetector(backoff_factor=2 * self.backoff_factor, is_lost=True)
        return LossDetector(0, 0.0, _CONVERGENCE_RATIO * innovation_sum / row_count, self.backoff_factor)
