"""Tracing rules of the torch functions that rearrange, reduce or contract the axes after the first two."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from latentdrift.backend.ir import Op, TracingError
from latentdrift.backend.tracer import (
    RULES,
    TracedTensor,
    build_tensor,
    create_tensor,
    find_widest,
    get_value_ids,
    map_values,
)


def _rearrange(function: Callable[..., Tensor], *operands: Tensor) -> TracedTensor:
    widest = find_widest(operands)
    parts = [get_value_ids(widest.graph, operand) for operand in operands]
    value_ids = function(*parts)
    # On other leading sizes the result has the same trailing ones, unless the function touches the leading axes.
    probe = function(*(part.expand(0, 2, *part.shape[2:]) for part in parts))
    if value_ids.shape[:2] != (1, 1) or probe.shape != (0, 2, *value_ids.shape[2:]):
        raise TracingError("rearranging trajectories or particles cannot be traced")
    dtype = reduce(torch.promote_types, (operand.dtype for operand in operands))
    return create_tensor(widest.graph, value_ids, widest.shape[1], dtype)


def _trace_view(name: str, x: Tensor, *args: Any, **kwargs: Any) -> TracedTensor:
    return _rearrange(lambda value_ids: getattr(value_ids, name)(*args, **kwargs), x)


def _require_trailing_axis(x: Tensor, dim: Any) -> int:
    if not isinstance(dim, int) or dim % x.ndim < 2:
        raise TracingError(f"dim={dim} is not one of the axes after trajectories and particles")
    return dim


def _trace_index(x: Tensor, index: Any) -> TracedTensor:
    full_slice = slice(None)
    if not isinstance(x, TracedTensor) or not isinstance(index, tuple):
        raise TracingError("indexing trajectories, or by a traced tensor, cannot be traced")
    if any(isinstance(part, TracedTensor) for part in index):
        raise TracingError("indexing by a traced tensor cannot be traced")
    if index[0] is not ... and not all(isinstance(part, slice) and part == full_slice for part in index[:2]):
        raise TracingError("indexing trajectories or particles cannot be traced")
    index = tuple(part.cpu() if isinstance(part, Tensor) else part for part in index)
    if index[0] is ... and len(index) < x.ndim and all(type(part) in (int, slice) for part in index[1:]):
        return create_tensor(x.graph, x.value_ids[index], x.shape[1], x.dtype)  # the leading axes are untouched
    return _rearrange(lambda value_ids: value_ids[index], x)


def _get_sizes(sizes: Sequence[Any]) -> Sequence[int]:
    return sizes if isinstance(sizes[0], int) else sizes[0]


def _trace_expand(x: Tensor, *sizes: Any) -> TracedTensor:
    shape = _get_sizes(sizes)
    if not isinstance(x, TracedTensor) or len(shape) != x.ndim or shape[0] not in (1, -1):
        raise TracingError("expanding to new leading axes cannot be traced")
    particle_count = x.shape[1] if shape[1] == -1 else shape[1]
    if particle_count not in (x.shape[1], x.graph.particle_count):
        raise TracingError(f"a tensor has {particle_count} particles, but the step has {x.graph.particle_count}")
    return create_tensor(x.graph, x.value_ids.expand(1, 1, *shape[2:]), particle_count, x.dtype)


def _trace_broadcast(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(map_values(lambda _, value, *__: value, tensor, *tensors, dtype=tensor.dtype) for tensor in tensors)


def _trace_reshape(x: TracedTensor, *sizes: Any) -> TracedTensor:
    shape = torch.empty(x.shape, device="meta").reshape(_get_sizes(sizes)).shape
    if shape[:2] != x.shape[:2] or _get_sizes(sizes)[0] == -1:
        raise TracingError("reshaping trajectories or particles cannot be traced")
    return build_tensor(x.graph, x.ids, shape, x.dtype)


def _trace_matmul(left: Tensor, right: Tensor) -> Tensor:
    widest = find_widest((left, right))
    graph = widest.graph
    if left.ndim == 3 and right.ndim == 1:
        return (left * right).sum(-1)
    if left.ndim == 3 and right.ndim == 2 and left is widest and not isinstance(right, TracedTensor):
        return _trace_matmul(left[..., None, :], right)[..., 0, :]
    if any(t.ndim != 4 and (t.ndim != 2 or isinstance(t, TracedTensor)) for t in (left, right)):
        raise TracingError("only the product of one matrix for each particle can be traced")
    graph.count_operands(math.prod(left.shape[-2:]) * right.shape[-1] // 3)  # zeros take time to skip
    rows, columns = (get_value_ids(graph, matrix).reshape(matrix.shape[-2:]) for matrix in (left, right))
    column_ids = columns.T.tolist()
    ids = [graph.sum_products(zip(row, column, strict=True)) for row in rows.tolist() for column in column_ids]
    return build_tensor(graph, ids, (1, widest.shape[1], len(rows), len(column_ids)), widest.dtype)


def _trace_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = x @ weight.T
    return product if bias is None else product + bias


def _trace_sum(x: TracedTensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    value_ids = x.value_ids.movedim(_require_trailing_axis(x, dim), -1)
    ids = [x.graph.add(*terms) for terms in value_ids.flatten(0, -2).tolist()]
    dtype = x.dtype if x.dtype.is_floating_point else torch.int64
    total = build_tensor(x.graph, ids, (1, x.shape[1], *value_ids.shape[2:-1]), dtype)
    return total.unsqueeze(dim) if keepdim else total


def _trace_amax(x: TracedTensor, dim: int, keepdim: bool = False) -> Tensor:
    if dim == 1 and keepdim and not x.graph.is_tracing_model:
        return map_values(lambda graph, value: graph.apply_collective(Op.REDUCE_MAXIMUM, value)[0], x, particle_count=1)
    maximum = reduce(torch.maximum, x.unbind(dim))
    if x.graph.is_differentiating:  # as in torch, equal maxima share the derivative
        is_maximum = x == maximum.unsqueeze(dim)
        maximum = torch.where(is_maximum, x, 0).sum(dim) / is_maximum.sum(dim)
    return maximum.unsqueeze(dim) if keepdim else maximum


def _trace_norm(x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor:
    if p not in (2, "fro") or any(value is not None for value in options.values()):
        raise TracingError("only the Euclidean norm can be traced")
    return x.square().sum(dim, keepdim).sqrt()


def register_structural_rules() -> None:
    # The entries that `diag_embed` adds are 0, which is the id of the constant zero.
    view_names = ("diag_embed", "diagonal", "squeeze", "transpose", "unsqueeze", "flatten", "unflatten")
    RULES.update({name: partial(_trace_view, name) for name in view_names})
    RULES.update(
        getitem=_trace_index,
        mT=lambda x: x.transpose(-1, -2),
        expand=_trace_expand,
        broadcast_tensors=_trace_broadcast,
        expand_as=lambda x, other: _trace_expand(x, other.shape),
        reshape=_trace_reshape,
        view=_trace_reshape,
        roll=lambda x, shifts, dims: _trace_view("roll", x, shifts, _require_trailing_axis(x, dims)),
        flip=lambda x, dims: _trace_view("flip", x, [_require_trailing_axis(x, dim) for dim in _get_sizes([dims])]),
        unbind=lambda x, dim=0: tuple(
            _trace_view("select", x, _require_trailing_axis(x, dim), index) for index in range(x.shape[dim])
        ),
        cat=lambda tensors, dim=0: _rearrange(lambda *parts: torch.cat(parts, dim), *tensors),
        stack=lambda tensors, dim=0: _rearrange(lambda *parts: torch.stack(parts, dim), *tensors),
        matmul=_trace_matmul,
        rmatmul=lambda right, left: _trace_matmul(left, right),
        linear=_trace_linear,
        sum=_trace_sum,
        mean=lambda x, dim=None, keepdim=False: _trace_sum(x, dim, keepdim) / x.shape[dim],
        any=lambda x, dim=None, keepdim=False: _trace_sum(x if x.dtype is torch.bool else x != 0, dim, keepdim) > 0,
        amax=_trace_amax,
        norm=_trace_norm,
    )
