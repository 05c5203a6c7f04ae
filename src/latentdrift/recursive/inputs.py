"""Hold missing inputs at their last observed values."""

from typing import NamedTuple

import numpy as np

from latentdrift.data.time_grid import fill_forward
from latentdrift.ops.inputs import compute_hold_variance
from latentdrift.storage.formats import Payload


class BlockInputs(NamedTuple):
    values: np.ndarray  # [lag_count + L, U], from `lag_count` rows before the block
    driving_values: np.ndarray  # [L, U], the previous row's input, which drives the transition to each row
    driving_variance: np.ndarray  # [L, U], 0 where that input is observed
    is_held: np.ndarray  # [L], whether any driving input is missing


class InputHold:
    def __init__(self, lag_count: int, input_count: int) -> None:
        self.history = np.zeros((lag_count, input_count))
        self.ages = np.zeros(input_count)
        # Of the standardised inputs in training.
        self.variance = np.ones(input_count)
        self.mean_squared_change = np.ones(input_count)

    def reset_history(self) -> None:
        self.history, self.ages = np.zeros(self.history.shape), np.zeros(len(self.ages))

    def fill_block(self, inputs: np.ndarray) -> BlockInputs:
        """Fill the next block of `inputs` [L, U], in which NaN marks a missing value."""
        if not np.count_nonzero(np.isnan(inputs)) and not np.count_nonzero(self.ages):
            values = np.concatenate([self.history, inputs])
            self.history = values[len(inputs) :]
            return BlockInputs(
                values, values[-len(inputs) - 1 : -1], np.zeros(inputs.shape), np.zeros(len(inputs), bool)
            )
        filled = fill_forward(inputs, self.history[-1], self.ages)
        values = np.concatenate([self.history, filled.values])
        driving_ages = np.concatenate([self.ages[None], filled.ages[:-1]])
        self.history, self.ages = values[len(inputs) :], filled.ages[-1]
        return BlockInputs(
            values,
            driving_values=values[-len(inputs) - 1 : -1],
            driving_variance=compute_hold_variance(driving_ages, self.variance, self.mean_squared_change),
            is_held=driving_ages.any(1),
        )

    def encode_state(self) -> Payload:
        return {
            "history": self.history,
            "ages": self.ages,
            "variance": self.variance,
            "mean_squared_change": self.mean_squared_change,
        }

    def restore_state(self, state: Payload) -> None:
        self.history = state["history"]
        self.ages = state["ages"]
        self.variance = state["variance"]
        self.mean_squared_change = state["mean_squared_change"]
