"""Find the rows whose prediction still depends on a guess of the state, after a start or a long gap."""

import numpy as np

from latentdrift.jit import compile_kernel
from latentdrift.storage.formats import Payload

_MAX_GAP_ROWS = 50
_EXTRA_SETTLING_ROWS = 2  # after the encoder's window is full


class SettlingMonitor:
    def __init__(self, lag_count: int) -> None:
        self.settling_rows = lag_count + _EXTRA_SETTLING_ROWS
        self.start_trajectory()

    def start_trajectory(self) -> None:
        self.blank_count = _MAX_GAP_ROWS + 1  # consecutive rows without any observation
        self.settled_count = 0  # rows since the start or the last long gap

    def find_unsettled_rows(self, observations: np.ndarray) -> np.ndarray:
        """Return a mask [L] of the next block of `observations` [L, M]."""
        is_unsettled, self.blank_count, self.settled_count = _find_unsettled_rows(
            observations, self.blank_count, self.settled_count, self.settling_rows
        )
        return is_unsettled

    def encode_state(self) -> Payload:
        return {"blank_count": self.blank_count, "settled_count": self.settled_count}

    def restore_state(self, state: Payload) -> None:
        self.blank_count = state["blank_count"]
        self.settled_count = state["settled_count"]


@compile_kernel
def _find_unsettled_rows(
    observations: np.ndarray, blank_count: int, settled_count: int, settling_rows: int
) -> tuple[np.ndarray, int, int]:
    is_unsettled = np.empty(len(observations), np.bool_)
    for row in range(len(observations)):
        is_blank = True
        for sensor in range(observations.shape[1]):
            is_blank &= np.isnan(observations[row, sensor])
        blank_count = blank_count + 1 if is_blank else 0
        settled_count = settled_count + 1 if blank_count <= _MAX_GAP_ROWS else 0
        is_unsettled[row] = settled_count <= settling_rows
    return is_unsettled, blank_count, settled_count
