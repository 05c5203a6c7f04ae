"""Simulate states under a model and its process noise."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentdrift.backend import Carry, Parameters, RandomSource, Schedule, call_in_torch
from latentdrift.distributions import Gaussian
from latentdrift.models.base import StateSpaceModel
from latentdrift.models.bound import BoundModel
from latentdrift.models.calls import ModelCalls

type Disturbance = Callable[[Tensor, int], Tensor]  # (x [1, trajectories, D], row) -> a term added to the drift

_MAX_BLOCK_VALUES = 1_000_000  # states and inputs in one call to the backend
_MIN_ROW_SIZE = 64  # the backend pads the particle axis
_ROW_RADIX = 4096  # a row index is passed as two digits, which float32 holds exactly


class _RolloutInput(NamedTuple):
    row_digits: Any
    inputs: Any


class _Rollout:
    """The trajectories lie along the particle axis, which is the vectorised one."""

    def __init__(self, model: StateSpaceModel, x: Tensor, disturbance: Disturbance | None, backend: str) -> None:
        self.calls, self.disturbance = ModelCalls(model, x[0, 0], backend), disturbance
        self.scan = self.calls.backend.create_scan(self.run_step, x.shape[1])

    def run_step(
        self, parameters: Parameters, x: Tensor, step_input: _RolloutInput, rng: RandomSource
    ) -> tuple[Tensor, Tensor]:
        dt = x.new_full((1, 1, 1), self.calls.model.dt)
        mean, covariance = BoundModel.bind_parameters(self.calls, parameters, x).compute_transition(
            x, step_input.inputs, dt
        )
        if self.disturbance is not None:
            examples = self.calls.reference_state, dt.new_zeros(2)
            (drift_error,) = call_in_torch(self._evaluate_disturbance, parameters, (x, step_input.row_digits), examples)
            mean = mean + drift_error * dt
        next_state = Gaussian.from_batched(mean, covariance).draw_sample(rng)
        return next_state, next_state

    def _evaluate_disturbance(self, _: Parameters, x: Tensor, row_digits: Tensor) -> tuple[Tensor]:
        assert self.disturbance is not None
        high_digit, low_digit = map(int, row_digits.flatten().tolist())
        return (self.disturbance(x, high_digit * _ROW_RADIX + low_digit).expand_as(x),)


@lru_cache(maxsize=8)
def _get_rollout_slot(*_: Any) -> list[_Rollout]:
    """The latest rollouts stay compiled. A slot is refilled when its model has changed."""
    return []


@torch.no_grad()
def simulate_states(
    model: StateSpaceModel,
    x: Tensor,
    inputs: np.ndarray,
    key: np.ndarray,
    steps_per_row: int = 1,
    disturbance: Disturbance | None = None,
    backend: str = "auto",
) -> Tensor:
    """Return the states [K, rows, D] that follow x [1, K, D] under inputs [K, rows, U]."""
    trajectory_count, row_count, input_count = inputs.shape
    slot = _get_rollout_slot(model, x.shape, x.dtype, x.device, backend) if disturbance is None else []
    if not slot or slot[0].calls.is_stale():
        slot[:] = [_Rollout(model, x, disturbance, backend)]
    rollout, carry, states = slot[0], Carry(x), x.new_empty(trajectory_count, row_count, x.shape[-1])
    step_count = row_count * steps_per_row
    block_length = max(1, _MAX_BLOCK_VALUES // (max(trajectory_count, _MIN_ROW_SIZE) * (x.shape[-1] + input_count)))
    for start in range(0, step_count, block_length):
        steps = np.arange(start, min(start + block_length, step_count))
        rows = steps // steps_per_row
        row_digits = np.column_stack(np.divmod(rows, _ROW_RADIX)).astype(float)[:, None, None]
        step_input = _RolloutInput(row_digits, np.asarray(inputs[:, rows], float).swapaxes(0, 1)[:, None])
        with rollout.calls.ignore_own_changes():
            carry, outputs = rollout.scan.run_steps(
                {}, carry, step_input, Schedule(key, steps[:, None] + 1, np.array([len(steps)]))
            )
        row_outputs = torch.as_tensor(outputs[(-start - 1) % steps_per_row :: steps_per_row, 0])
        states[:, rows[0] : rows[0] + len(row_outputs)] = row_outputs.transpose(0, 1)
    return states
