"""Move a scan's arrays into and out of the interpreter's memory, and divide its work among threads."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from latentdrift.backend.cpu.assembler import assemble_program
from latentdrift.backend.cpu.interpreter import FINISHED, CodeSegment, execute_program
from latentdrift.backend.cpu.perceptron import pack_perceptron
from latentdrift.backend.interface import Carry, Schedule
from latentdrift.backend.ir import TracingError
from latentdrift.backend.program import Record, TracedStep
from latentdrift.backend.symbolic import Parameters
from latentdrift.backend.tracer import TracedTensor
from latentdrift.backend.trees import convert_to_numpy, iterate_leaves, map_leaves

_MIN_THREADED_COST = 20_000_000  # multiplications in one run
_ALIGNMENT_BYTES = 64
_NUMPY_DTYPES: dict[torch.dtype, type[np.generic]] = {
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.bool: np.bool_,
    torch.int64: np.int64,
}

# Numba's workqueue threading layer aborts the process if two threads enter parallel regions at once.
_PARALLEL_REGION_LOCK = threading.Lock()


@dataclass(frozen=True, slots=True)
class BufferView:
    """The location of a tensor in the last axis of a buffer."""

    start: int
    stop: int
    shape: tuple[int, ...]  # [1 or N, …]
    stride: int  # between the rows of a per-particle tensor
    cast_dtype: Any  # None for floating-point tensors

    def get_view(self, buffer: np.ndarray) -> np.ndarray:
        if len(self.shape) == 2 and self.stride == 1:
            return buffer[..., None, self.start : self.stop]
        values, leading_shape = buffer[..., self.start : self.stop], buffer.shape[:-1]
        if self.stride > 1:
            values = values.reshape(*leading_shape, -1, self.stride)[..., : self.shape[0]].swapaxes(-1, -2)
        return values.reshape(leading_shape + self.shape)

    def read_array(self, buffer: np.ndarray) -> np.ndarray:
        values = self.get_view(buffer)
        if self.cast_dtype is None:
            return values
        if self.cast_dtype is np.bool_:
            return values != 0
        with np.errstate(invalid="ignore"):  # the outputs after a trajectory's last step are undefined
            return values.astype(self.cast_dtype)


@dataclass(frozen=True)
class _CarryLayout:
    views: Any

    def __call__(self, memory: np.ndarray) -> Any:
        return map_leaves(lambda view: torch.from_numpy(view.read_array(memory)), self.views)


class NumbaExecutor:
    def __init__(self, step: TracedStep) -> None:
        _start_numba_threads()
        self.step, self.dtype = step, _NUMPY_DTYPES[step.graph.dtype]
        self._is_parametrised = step.has_parametrised_perceptrons
        packed_perceptrons = self._pack_perceptrons(step.example_parameters)
        self._weights = self._join_weights(packed_perceptrons)
        self.program = assemble_program(step, [0, *accumulate(packed.shape[1] for packed in packed_perceptrons)])
        self._has_parallel_segments = CodeSegment.PARALLEL in self.program.segments[:, 0]
        self._parameter_addresses = self.program.layout.addresses[step.parameter_values]
        self._carry_layout = self._next_carry_layout = _CarryLayout(map_leaves(self._locate_in_memory, step.carry.tree))
        if step.next_carry is not step.carry:
            self._next_carry_layout = _CarryLayout(map_leaves(self._locate_in_memory, step.next_carry.tree))
        input_views, self._input_size = self._locate_record(step.inputs)
        self._input_views = list(iterate_leaves(input_views))
        self._output_views, self._output_size = self._locate_record(step.outputs)
        self._call_views = [map_leaves(self._locate_in_memory, call[1:]) for call in step.graph.calls]

    def run_steps(
        self, parameters: Parameters, carry: Carry, inputs: Any, schedule: Schedule, reverse: bool
    ) -> tuple[Carry, Any]:
        step_numbers = np.ascontiguousarray(convert_to_numpy(schedule.step_numbers))
        batch_size, program = len(schedule.keys), self.program
        assert self._next_carry_layout is self._carry_layout or len(step_numbers) == 1
        input_buffer = np.zeros((*step_numbers.shape, self._input_size), self.dtype)
        output_buffer = np.empty((*step_numbers.shape, self._output_size), self.dtype)
        with np.errstate(over="ignore"):  # a number beyond the precision's range becomes infinite, as in torch
            memory = self._allocate_memory(carry, batch_size)
            for view, values in zip(self._input_views, iterate_leaves(inputs), strict=True):
                view.get_view(input_buffer)[...] = convert_to_numpy(values)
        if len(self._parameter_addresses):
            memory[:, self._parameter_addresses] = convert_to_numpy(self.step.evaluate_parameters(parameters))
        weights = self._join_weights(self._pack_perceptrons(parameters)) if self._is_parametrised else self._weights

        program_counters = np.zeros(batch_size, np.int64)
        execute = partial(
            execute_program,
            *(program.segments, program.code, self.step.graph.particle_count, weights),
            *(memory, input_buffer, output_buffer, schedule.keys, step_numbers, schedule.lengths, reverse),
            program_counters,
        )
        thread_count = torch.get_num_threads()
        is_long_run = program.step_cost * step_numbers.size > _MIN_THREADED_COST
        if 1 < thread_count <= batch_size and is_long_run and not self._call_views:
            with ThreadPoolExecutor(thread_count) as pool:
                chunks = np.array_split(np.arange(batch_size), min(batch_size, 8 * thread_count))
                list(pool.map(lambda indices: execute(indices, False), chunks))
        elif thread_count > 1 and self._has_parallel_segments and _PARALLEL_REGION_LOCK.acquire(blocking=False):
            try:
                numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
                self._execute_with_calls(execute, True, parameters, memory, program_counters)
            finally:
                _PARALLEL_REGION_LOCK.release()
        else:
            self._execute_with_calls(execute, False, parameters, memory, program_counters)
        outputs = map_leaves(lambda view: view.read_array(output_buffer), self._output_views)
        return Carry(memory, self._next_carry_layout), outputs

    def _pack_perceptrons(self, parameters: Parameters) -> list[np.ndarray]:
        tensors, perceptrons = self.step.evaluate_perceptrons(parameters), self.step.graph.perceptrons
        return [
            pack_perceptron([*map(convert_to_numpy, arrays)], perceptron.activation)
            for arrays, perceptron in zip(tensors, perceptrons, strict=True)
        ]

    def _join_weights(self, packed_perceptrons: list[np.ndarray]) -> np.ndarray:
        return np.ascontiguousarray(np.hstack(packed_perceptrons or [np.empty((1, 0))]), self.dtype)

    def _create_view(self, tensor: TracedTensor, start: int) -> BufferView:
        stride = self.program.layout.stride if tensor.is_per_particle else 1
        cast_dtype = None if tensor.dtype.is_floating_point else _NUMPY_DTYPES[tensor.dtype]
        return BufferView(
            start, start + math.prod(tensor.shape[2:]) * stride, tuple(tensor.shape[1:]), stride, cast_dtype
        )

    def _locate_in_memory(self, tensor: TracedTensor) -> BufferView:
        return self._create_view(tensor, int(self.program.layout.addresses[min(tensor.ids, default=0)]))

    def _locate_record(self, record: Record) -> tuple[Any, int]:
        """Return the views of a record in an input or output buffer, and the size of one step's entry."""
        ends = [0, len(record.shared_values)]  # of the shared values and of the rows so far

        def locate_leaf(tensor: TracedTensor) -> BufferView:
            view = self._create_view(tensor, ends[tensor.is_per_particle])
            ends[tensor.is_per_particle] = view.stop
            return view

        return map_leaves(locate_leaf, record.tree), ends[1]

    def _allocate_memory(self, carry: Carry, batch_size: int) -> np.ndarray:
        """Return a new, aligned memory that holds `carry`, which stays unchanged."""
        size = batch_size * self.program.layout.size
        allocation = np.zeros(size + _ALIGNMENT_BYTES, self.dtype)
        start = -allocation.ctypes.data % _ALIGNMENT_BYTES // allocation.itemsize
        memory = allocation[start : start + size].reshape(batch_size, -1)
        if carry.layout is self._carry_layout:
            memory[:, : self.program.persistent_size] = carry.data[:, : self.program.persistent_size]
        else:
            memory[:, : self.program.layout.shared_size] = self.program.initial_memory
            for view, values in zip(iterate_leaves(self._carry_layout.views), iterate_leaves(carry.value), strict=True):
                view.get_view(memory)[...] = convert_to_numpy(values)
        return memory

    def _execute_with_calls(
        self,
        execute: Callable[..., None],
        use_threads: bool,
        parameters: Parameters,
        memory: np.ndarray,
        counters: np.ndarray,
    ) -> None:
        """Run all trajectories, and the Python functions that they wait for. Those at one call form a batch."""
        execute(np.arange(len(memory)), use_threads)
        if not self._call_views:
            return
        segments, graph = self.program.segments, self.step.graph
        is_cpu = graph.device.type == "cpu"
        call_tensors = map_leaves(lambda view: torch.from_numpy(view.get_view(memory)), tuple(self._call_views))
        while (earliest_counter := counters.min()) < FINISHED:
            call_index = segments[earliest_counter % len(segments), 1]
            (waiting_indices,) = (counters == earliest_counter).nonzero()
            arguments, targets = call_tensors[call_index]
            call_parameters, selection = parameters, Ellipsis
            if len(waiting_indices) < len(memory):
                selection = torch.from_numpy(waiting_indices)  # type: ignore[assignment]
                arguments = [argument[selection] for argument in arguments]
                call_parameters = {name: v[selection] if len(v) > 1 else v for name, v in parameters.items()}
            arguments = [(argument if is_cpu else argument.to(graph.device)).contiguous() for argument in arguments]
            for target, result in zip(
                targets, graph.calls[call_index].function(call_parameters, *arguments), strict=True
            ):
                _require_traced_shape(result, target)
                if selection is Ellipsis:
                    target.copy_(result)
                else:
                    target[selection] = result.to(target)
            counters[waiting_indices] += 1
            execute(waiting_indices, use_threads)


def _require_traced_shape(result: Tensor, target: Tensor) -> None:
    if result.ndim != target.ndim or result.shape[1] > target.shape[1]:
        raise TracingError(
            f"the shape of a model's result changed from {[1, *target.shape[1:]]} to {list(result.shape)}"
        )


def _start_numba_threads() -> None:
    """Starting Numba's threads resets the OpenMP thread count, which torch shares."""
    thread_count = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != thread_count:
        torch.set_num_threads(thread_count)
