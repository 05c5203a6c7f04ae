"""The eager backend: it calls the step in torch, on any device and with autograd."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentdrift.backend.interface import Carry, Schedule
from latentdrift.backend.primitives import select_trajectories
from latentdrift.backend.program import Step
from latentdrift.backend.random import RandomSource
from latentdrift.backend.symbolic import Parameters
from latentdrift.backend.trees import Array, convert_to_numpy, map_leaves


class EagerExecutor:
    def __init__(self, step: Step, dtype: torch.dtype, device: torch.device) -> None:
        self.step, self.dtype, self.device = step, dtype, device

    def run_steps(
        self, parameters: Parameters, carry: Carry, inputs: Any, schedule: Schedule, reverse: bool
    ) -> tuple[Carry, Any]:
        state, inputs = map_leaves(self._convert_array, (carry.value, inputs))
        step_numbers, batch_size = convert_to_numpy(schedule.step_numbers), len(schedule.keys)
        outputs: list[Any] = [None] * len(step_numbers)
        for index in reversed(range(len(outputs))) if reverse else range(len(outputs)):
            step_inputs = map_leaves(lambda values, index=index: values[index], inputs)
            rng = RandomSource(schedule.keys, step_numbers[index])
            next_state, outputs[index] = self.step(parameters, state, step_inputs, rng)
            is_active = index < schedule.lengths
            if not is_active.all():
                next_state = select_trajectories(self._convert_array(is_active), next_state, state)
            state = next_state

        def expand_batch(values: Tensor) -> Tensor:
            return values.expand(batch_size, *values.shape[1:])

        stacked_outputs = map_leaves(lambda *steps: torch.stack([*map(expand_batch, steps)]), *outputs)
        return Carry(map_leaves(expand_batch, state)), stacked_outputs

    def _convert_array(self, array: Array) -> Tensor:
        tensor = torch.tensor(array) if isinstance(array, np.ndarray) else array
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else tensor.dtype)
