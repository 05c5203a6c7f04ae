"""Tensors [B, 1 or N, …] that add the torch operations applied to them to an IR graph."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentdrift.backend.ir import Instruction, IRGraph, TracingError
from latentdrift.backend.symbolic import (
    METADATA_FUNCTION_NAMES,
    ParameterExpression,
    SymbolicTensor,
    get_function_name,
    record_error,
)

type Rule = Callable[..., Any]

RULES: dict[str, Rule] = {}  # by function name; `elementwise` and `structural` fill it. Any other function falls back
_TENSOR_COST = 50  # the time to trace one operation, in operands


class TracedTensor(SymbolicTensor):
    graph: IRGraph
    ids: list[int]  # of its values, in row-major order

    @cached_property
    def value_ids(self) -> Tensor:
        """`ids` as [1, 1, …], on the CPU."""
        return torch.from_numpy(np.array(self.ids, np.int64).reshape(1, 1, *self.shape[2:]))

    @property
    def is_per_particle(self) -> bool:
        return self.shape[1] > 1

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return cls._trace_function(function, args, kwargs or {})
        except Exception as error:
            record_error(error)
            raise

    @staticmethod
    def _trace_function(function: Any, args: Any, kwargs: Any) -> Any:
        name = get_function_name(function)
        if function is Tensor.where:  # the method and the function order their arguments differently
            return torch.where(args[1], args[0], *args[2:], **kwargs)
        if name in RULES:
            try:
                return RULES[name](*args, **kwargs)
            except TypeError as error:
                raise TracingError(
                    f"{name} cannot be traced with the arguments {', '.join(kwargs) or 'given'}"
                ) from error
        if name in METADATA_FUNCTION_NAMES and not any(isinstance(argument, SymbolicTensor) for argument in args[1:]):
            example = torch.empty((), dtype=args[0].dtype, device=args[0].graph.device).expand(args[0].shape)
            return function(example, *args[1:], **kwargs)
        raise TracingError(
            "the code branches on a tensor's value" if name == "bool" else f"the operation {name} cannot be traced"
        )


def create_tensor(graph: IRGraph, value_ids: Tensor, particle_count: int, dtype: torch.dtype) -> TracedTensor:
    return build_tensor(graph, value_ids.numpy().ravel().tolist(), (1, particle_count, *value_ids.shape[2:]), dtype)


def build_tensor(
    graph: IRGraph, ids: Sequence[int], shape: Sequence[int], dtype: torch.dtype | None = None
) -> TracedTensor:
    """Return a tensor of `shape` [1, 1 or N, …] that holds the values `ids`, by default in the graph's dtype."""
    if dtype not in (None, graph.dtype, torch.float32, torch.bool, torch.int64):
        raise TracingError(f"a step in {graph.dtype} cannot hold a tensor of {dtype}")
    graph.count_operands(_TENSOR_COST)
    tensor = TracedTensor.create((1, *shape[1:]), dtype or graph.dtype)
    tensor.graph, tensor.ids = graph, list(ids)
    return tensor


def allocate_tensor(graph: IRGraph, shape: Sequence[int], dtype: torch.dtype) -> TracedTensor:
    """Return a tensor of new values that are contiguous in memory."""
    if shape[1] not in (1, graph.particle_count):
        raise TracingError(f"a tensor has {shape[1]} particles, but the step has {graph.particle_count}")
    return build_tensor(graph, graph.create_region(math.prod(shape[2:]), shape[1] > 1), shape, dtype)


def copy_tensor(source: TracedTensor, target: TracedTensor | None = None) -> TracedTensor:
    """Copy `source` to `target`, by default a newly allocated tensor."""
    if target is None:
        target = allocate_tensor(source.graph, source.shape, source.dtype)
    source.graph.instructions += map(Instruction.create_copy, source.ids, target.ids, strict=True)
    return target


def get_value_ids(graph: IRGraph, operand: Any) -> Tensor:
    """Return the values of a traced tensor, a parameter expression or a constant, in the operand's shape."""
    if isinstance(operand, TracedTensor):
        return operand.value_ids
    if isinstance(operand, ParameterExpression):
        if id(operand) not in graph.parameter_regions:
            graph.parameter_regions[id(operand)] = operand, graph.create_region(math.prod(operand.shape), False)
        ids, shape = graph.parameter_regions[id(operand)][1], operand.shape
    elif isinstance(operand, Tensor):
        if operand.is_meta:
            raise TracingError("an operation bypassed the tracer")
        graph.count_operands(operand.numel() // 2)
        ids, shape = [graph.get_constant(float(number)) for number in operand.flatten().tolist()], operand.shape
    else:
        ids, shape = [graph.get_constant(float(operand))], torch.Size()
    return torch.tensor(ids, dtype=torch.int64, device="cpu").reshape(shape)


def convert_to_traced(graph: IRGraph, tensor: Tensor) -> TracedTensor:
    """`tensor` is traced, or else a constant or a parameter expression [1, 1, …]."""
    if isinstance(tensor, TracedTensor):
        return tensor
    if tensor.shape[:2] != (1, 1):
        raise TracingError(f"a constant of shape {list(tensor.shape)} varies along trajectories or particles")
    return create_tensor(
        graph, get_value_ids(graph, tensor), 1, graph.dtype if tensor.is_floating_point() else tensor.dtype
    )


def find_widest(operands: Sequence[Any]) -> TracedTensor:
    """Return the traced operand with the most particles."""
    return max((operand for operand in operands if isinstance(operand, TracedTensor)), key=lambda t: t.shape[1])


def map_values(
    rule: Callable[..., int], *operands: Any, dtype: torch.dtype | None = None, particle_count: int | None = None
) -> TracedTensor:
    """Broadcast the operands, and compute each value of the result as `rule(graph, one value of each operand)`."""
    widest = find_widest(operands)
    graph = widest.graph
    shape, size = widest.shape, len(widest.ids)
    if all(t.shape[2:] == shape[2:] if isinstance(t, TracedTensor) else not isinstance(t, Tensor) for t in operands):
        columns = [t.ids if isinstance(t, TracedTensor) else [graph.get_constant(float(t))] * size for t in operands]
    else:
        value_ids = torch.broadcast_tensors(*(get_value_ids(graph, operand) for operand in operands))
        shape, columns = value_ids[0].shape, [part.numpy().ravel().tolist() for part in value_ids]
        if shape[:2] != (1, 1) or any(isinstance(t, TracedTensor) and t.ndim < len(shape) for t in operands):
            raise TracingError("broadcasting along trajectories or particles cannot be traced")
    ids = [rule(graph, *values) for values in zip(*columns, strict=True)]
    return build_tensor(graph, ids, (1, particle_count or widest.shape[1], *shape[2:]), dtype)
