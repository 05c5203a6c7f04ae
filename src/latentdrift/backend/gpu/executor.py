"""Compile a traced step with Triton, and launch it on tensors that stay on the device."""

import hashlib
import linecache
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton.errors import TritonError

from latentdrift.backend.gpu import device_functions
from latentdrift.backend.gpu.codegen import KernelGenerator, KernelSource
from latentdrift.backend.gpu.perceptron import PerceptronSource, pack_perceptrons
from latentdrift.backend.gpu.plan import LaunchPlan, plan_launch
from latentdrift.backend.gpu.records import RecordLayout
from latentdrift.backend.interface import Carry, Schedule
from latentdrift.backend.ir import TracingError
from latentdrift.backend.program import TracedStep
from latentdrift.backend.symbolic import Parameters
from latentdrift.backend.trees import Array
from latentdrift.errors import require

MAX_OPERAND_COUNT = 30_000  # a larger step takes minutes to compile


class TritonExecutor:
    def __init__(self, step: TracedStep) -> None:
        self.step, self.graph = step, step.graph
        self._is_interpreted = bool(device_functions.IS_INTERPRETED)
        require(
            self.graph.device.type == "cuda" or self._is_interpreted,
            "backend=triton needs device=cuda, or TRITON_INTERPRET=1 in the environment",
        )
        operand_count = sum(len(instruction.operands) for instruction in step.instructions)
        if operand_count > MAX_OPERAND_COUNT:
            raise TracingError(
                f"the step has {operand_count:,} operands, and the Triton backend takes up to {MAX_OPERAND_COUNT:,}"
            )
        self._perceptrons: list[PerceptronSource] = []
        for perceptron, tensors in zip(
            self.graph.perceptrons, step.evaluate_perceptrons(step.example_parameters), strict=True
        ):
            offset = self._perceptrons[-1].end_offset if self._perceptrons else 0
            self._perceptrons.append(PerceptronSource(perceptron, tensors, offset))
        self._is_parametrised = step.has_parametrised_perceptrons
        self._weights = self._pack_weights(step.example_parameters)
        self._sources: dict[LaunchPlan, KernelSource] = {}
        self._input_layout, self._output_layout, self._carry_layout, self._next_carry_layout = (
            RecordLayout.from_record(record, self.graph.particle_count)
            for record in (step.inputs, step.outputs, step.carry, step.next_carry)
        )

    def plan_launch(self, batch_size: int) -> LaunchPlan:
        # The interpreter runs programs one after another, so they cannot wait for each other.
        multiprocessor_count = (
            1 if self._is_interpreted else torch.cuda.get_device_properties(self.graph.device).multi_processor_count
        )
        particle_value_count = len(self.step.next_carry.particle_values)
        return plan_launch(
            self.graph.particle_count, batch_size, multiprocessor_count, particle_value_count, bool(self._perceptrons)
        )

    def generate_source(self, plan: LaunchPlan) -> KernelSource:
        if plan not in self._sources:
            self._sources[plan] = KernelGenerator(
                self.step, self._perceptrons, plan, not self._is_interpreted
            ).generate_source()
        return self._sources[plan]

    def run_steps(
        self, parameters: Parameters, carry: Carry, inputs: Any, schedule: Schedule, reverse: bool
    ) -> tuple[Carry, Any]:
        step, step_numbers = self.step, self._upload(schedule.step_numbers).contiguous()
        step_count, batch_size = step_numbers.shape
        plan = self.plan_launch(batch_size)
        source = self.generate_source(plan)
        outputs = self._allocate(step_count, batch_size, self._output_layout.size)
        next_carry = self._allocate(batch_size, self._next_carry_layout.size)
        dtype, device = self.graph.dtype, self.graph.device
        is_packed = carry.layout == self._carry_layout and (carry.data.dtype, carry.data.device) == (dtype, device)
        packed_carry = (
            carry.data if is_packed else self._carry_layout.pack_tree(carry.value, (batch_size,), dtype, device)
        )
        parameter_values = step.evaluate_parameters(parameters) if step.parameter_values else self._allocate(1, 1)
        weights = self._pack_weights(parameters) if self._is_parametrised else self._weights
        keys, lengths, counters = self._upload(
            np.stack([schedule.keys.view(np.int64), schedule.lengths, np.zeros(batch_size, np.int64)])
        )
        arguments = (
            *(self._input_layout.pack_tree(inputs, (step_count, batch_size), dtype, device), outputs),
            *(packed_carry.contiguous(), next_carry),
            *(parameter_values, weights, keys, step_numbers, lengths),
            self._allocate(batch_size * source.workspace_size + 1),
            self._allocate(batch_size * source.partials_size, dtype=torch.float64),
            *(counters, batch_size, int(reverse)),
            *(values.shape[1] * (len(values) > 1) for values in (parameter_values, weights)),
        )
        options = {
            "num_warps": plan.warp_count,
            "num_stages": 1,
            "enable_fp_fusion": True,
            "launch_cooperative_grid": plan.program_count > 1,
        }
        try:
            with np.errstate(all="ignore") if self._is_interpreted else torch.cuda.device(self.graph.device):
                load_kernel(source.text)[batch_size * plan.program_count,](*arguments, **options)
        except TritonError as error:
            raise TracingError(f"Triton cannot compile the step: {str(error).strip().splitlines()[-1]}") from error
        return Carry(next_carry, self._next_carry_layout), self._output_layout(outputs)

    def _allocate(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.graph.dtype, device=self.graph.device)

    def _upload(self, array: Array) -> Tensor:
        return (
            torch.tensor(array, device=self.graph.device)
            if isinstance(array, np.ndarray)
            else array.to(self.graph.device)
        )

    def _pack_weights(self, parameters: Parameters) -> Tensor:
        if not self._perceptrons:
            return self._allocate(1, 1)
        return pack_perceptrons(self.step.evaluate_perceptrons(parameters)).to(self.graph.dtype)


@lru_cache(maxsize=64)
def load_kernel(source: str) -> Any:
    """Triton reads a kernel's source through `inspect`, and caches the binary on disk under a hash of it."""
    file_name = f"<latentdrift kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file_name] = len(source), None, source.splitlines(keepends=True), file_name
    namespace = dict(vars(device_functions))
    exec(compile(source, file_name, "exec"), namespace)
    return namespace["run_steps"]
