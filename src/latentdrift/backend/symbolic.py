"""The base of the tensors that a step receives while it is traced, and the expressions of declared parameters."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from latentdrift.backend.ir import TracingError

type Parameters = Mapping[str, Tensor]  # each has a leading axis of length 1, or one entry for each trajectory

# These depend on a tensor's shape, dtype and device, but not on its values.
METADATA_FUNCTION_NAMES = frozenset(
    {"dim", "size", "numel", "len", "device", "is_cpu", "is_cuda", "is_floating_point", "is_complex", "requires_grad"}
    | {"new_zeros", "new_ones", "new_full", "new_tensor"}
)


class SymbolicTensor(Tensor):
    """It passes `isinstance(x, Tensor)` but has no storage, so code that bypasses the tracer cannot read a value."""

    # Plain attributes, since the properties of `Tensor` would go through `__torch_function__`.
    shape: torch.Size = torch.Size()
    ndim: int = 0
    dtype: torch.dtype = torch.float32

    @classmethod
    def create(cls, shape: Sequence[int], dtype: torch.dtype) -> Self:
        tensor = Tensor._make_subclass(cls, _create_meta_tensor(tuple(shape), dtype))
        tensor.shape, tensor.ndim, tensor.dtype = torch.Size(shape), len(shape), dtype
        return tensor

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={list(self.shape)}, dtype={self.dtype})"


@lru_cache(maxsize=1024)
def _create_meta_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


_RECORDED_ERRORS: ContextVar[list[Exception] | None] = ContextVar("recorded_errors", default=None)


def record_error(error: Exception) -> None:
    if (errors := _RECORDED_ERRORS.get()) is not None:
        errors.append(error)


@contextmanager
def reraise_caught_errors() -> Iterator[None]:
    """Fail a trace in which an operation failed, even if the traced code caught the exception."""
    errors: list[Exception] = []
    token = _RECORDED_ERRORS.set(errors)
    try:
        yield
    finally:
        _RECORDED_ERRORS.reset(token)
    if errors:
        raise errors[0]


def get_function_name(function: Any) -> str:
    """Return the name of a function or property that `__torch_function__` received, without double underscores."""
    name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    return name[2:-2] if name.startswith("__") else name


class ParameterExpression(SymbolicTensor):
    """A function of the declared parameters alone. It may use any torch operation, and is evaluated once a run."""

    example: Tensor  # its value for the first parameter set
    evaluate: Callable[[Parameters], Tensor]  # for one parameter set

    @classmethod
    def build(cls, example: Tensor, evaluate: Callable[[Parameters], Tensor]) -> Self:
        expression = cls.create(example.shape, example.dtype)
        expression.example, expression.evaluate = example, evaluate
        return expression

    @classmethod
    def declare_parameters(cls, parameters: Parameters) -> Parameters:
        return {
            name: cls.build(value[:1].detach().clone(), lambda values, name=name: values[name])  # type: ignore[misc]
            for name, value in parameters.items()
        }

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(operand_type, SymbolicTensor) and operand_type is not cls for operand_type in types):
            return NotImplemented
        try:
            return cls._defer_function(function, args, kwargs or {})
        except Exception as error:
            record_error(error)
            raise

    @classmethod
    def _defer_function(cls, function: Any, args: Any, kwargs: Any) -> Any:
        name, arguments = get_function_name(function), (args, kwargs)
        if name.endswith("_") or name in ("setitem", "iadd", "isub", "imul", "idiv") or "out" in arguments[1]:
            raise TracingError(f"the in-place operation {name} involves a declared parameter")

        def call_with(get_value: Callable[[Any], Tensor]) -> Any:
            positional, keywords = tree_map_only(cls, get_value, arguments)
            return function(*positional, **keywords)

        example = call_with(lambda expression: expression.example)
        if name in METADATA_FUNCTION_NAMES and not any(isinstance(leaf, cls) for leaf in tree_leaves(args[1:])):
            return example
        indices = iter(range(len(tree_leaves(example))))

        def build_result(leaf: Any) -> Tensor:
            if not isinstance(leaf, Tensor):
                raise TracingError(f"{name} converts a declared parameter to a Python value")
            index = next(indices)
            return cls.build(leaf, lambda values: tree_leaves(call_with(lambda node: node.evaluate(values)))[index])

        return tree_map(build_result, example)


def map_over_parameter_sets(
    function: Callable[..., tuple[Tensor, ...]], parameters: Parameters, *arguments: Tensor
) -> tuple[Tensor, ...]:
    """Call `function(parameters, *arguments)` for each parameter set, and concatenate its results.

    In each call, the parameters and the results have a leading axis of length 1. So do the arguments, unless there
    is one set for all trajectories.
    """
    set_count = max((len(value) for value in parameters.values()), default=1)
    if set_count == 1:
        return function(parameters, *arguments)
    inputs = tree_map(lambda value: value.expand(set_count, *value.shape[1:])[:, None], (dict(parameters), *arguments))
    try:
        return tuple(result[:, 0] for result in torch.vmap(function)(*inputs))
    except RuntimeError:  # vmap rejects control flow that depends on values; any other error is raised again below
        results = [function(*tree_map(lambda value, k=k: value[k], inputs)) for k in range(set_count)]
        return tuple(torch.cat(torch.broadcast_tensors(*parts)) for parts in zip(*results, strict=True))


def evaluate_expressions(tensors: Sequence[Tensor], parameters: Parameters) -> tuple[Tensor, ...]:
    """Return each constant or parameter expression with a new leading axis over the parameter sets."""

    def evaluate(values: Parameters) -> tuple[Tensor, ...]:
        return tuple((t.evaluate(values) if isinstance(t, ParameterExpression) else t)[None] for t in tensors)

    return map_over_parameter_sets(evaluate, parameters) if tensors else ()
