"""The operations of a step that plain torch code cannot express. Each has one eager rule and one traced rule."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from latentdrift.backend.autodiff import compute_tangents
from latentdrift.backend.ir import Instruction, IRGraph, Op, Perceptron, PythonCall
from latentdrift.backend.random import RandomSource
from latentdrift.backend.symbolic import ParameterExpression, Parameters, reraise_caught_errors
from latentdrift.backend.tracer import (
    TracedTensor,
    allocate_tensor,
    build_tensor,
    convert_to_traced,
    copy_tensor,
    map_values,
)
from latentdrift.backend.trees import map_leaves
from latentdrift.errors import LatentDriftError, require

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": silu, "tanh": torch.tanh}

_MAX_SEQUENTIAL_BACKWARD_PASSES = 4  # a batched backward pass costs about as much as this many
_NOT_DIFFERENTIABLE = "the model's output does not depend differentiably on the state"


def is_traced(*tensors: Tensor) -> bool:
    return TracedTensor in map(type, tensors)


def is_known_equal(tensor: Tensor, number: float) -> bool:
    """Whether all entries equal `number` whenever the calling code runs, which may then omit other cases."""
    if isinstance(tensor, TracedTensor):
        constants = [tensor.graph.constants.get(value, math.nan) for value in tensor.ids]
        tensor = torch.tensor(constants, dtype=tensor.graph.dtype)
    try:
        return not torch.compiler.is_exporting() and bool((tensor == number).all())
    except RuntimeError:  # vmap hides the values
        return False


def lift_parameter(parameter: Tensor, like: Tensor) -> Tensor:
    """Return a parameter [1 or B, …] as a tensor [1 or B, 1, …] of the step that `like` belongs to."""
    return convert_to_traced(like.graph, parameter[:, None]) if isinstance(like, TracedTensor) else parameter[:, None]


def select_trajectories[T](condition: Tensor, if_true: T, if_false: T) -> T:
    def select(first: Tensor, second: Tensor) -> Tensor:
        return torch.where(condition.reshape(-1, *[1] * (first.ndim - 1)), first, second)

    return map_leaves(select, if_true, if_false)


def select_branch[T](condition: Tensor, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """For each trajectory, return the result of one of two functions, as its `condition` [B, 1, 1] selects."""
    if not isinstance(condition, TracedTensor):
        true_count = int(condition.sum())
        if true_count in (0, condition.numel()):
            return if_true() if true_count else if_false()
        return select_trajectories(condition, if_true(), if_false())

    graph = condition.graph
    branch_results, end_indices = [], []
    for function, is_selected in ((if_true, condition), (if_false, ~condition)):
        with graph.execute_if(*convert_to_traced(graph, is_selected).ids):
            branch_results.append(function())
            end_indices.append(len(graph.instructions))
    branch_copies: tuple[list[Instruction], ...] = [], []

    def merge_values(*sources: int) -> int:
        if sources[0] == sources[1]:
            return sources[0]
        target = graph.create_value(any(graph.is_per_particle[source] for source in sources))
        for source, copies in zip(sources, branch_copies, strict=True):
            copies.append(Instruction.create_copy(source, target))
        return target

    def merge_tensors(first: TracedTensor, second: TracedTensor) -> Tensor:
        return map_values(lambda _, *sources: merge_values(*sources), first, second, dtype=first.dtype)

    merged = map_leaves(merge_tensors, *branch_results)
    for index, copies in zip(end_indices[::-1], branch_copies[::-1], strict=True):
        graph.instructions[index:index] = copies
    return merged


def cache_invariants(like: Tensor) -> AbstractContextManager[None]:
    """Mark a block whose operands seldom change between steps, so that a compiled backend can skip it."""
    return like.graph.cache_invariants() if isinstance(like, TracedTensor) else nullcontext()


def call_traced(
    function: Callable[..., tuple[Tensor, ...]], parameters: Parameters, arguments: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Trace a model's `function(parameters, *arguments)`. After an exception, the step's trace can continue."""
    graph = next(argument.graph for argument in arguments if isinstance(argument, TracedTensor))
    with graph.trace_model(), reraise_caught_errors():
        results = function(parameters, *(convert_to_traced(graph, argument) for argument in arguments))
        return tuple(convert_to_traced(graph, result) for result in results)


def call_in_torch(
    function: Callable[..., tuple[Tensor, ...]],
    parameters: Parameters,
    arguments: Sequence[Tensor],
    examples: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    """Run `function(parameters, *arguments)` in torch at every step, whatever the backend.

    It receives contiguous copies, so it may call `view` on them or modify them in place.
    While tracing, it is called once on the `examples`, broadcast like the arguments, for the shapes of its results.
    """
    if not isinstance(arguments[0], TracedTensor):
        return function(parameters, *map(_copy_contiguous, arguments))
    graph = arguments[0].graph
    copies = tuple(copy_tensor(convert_to_traced(graph, argument)) for argument in arguments)
    example_parameters = {name: expression.example for name, expression in parameters.items()}  # type: ignore[attr-defined]
    example_arguments = (
        _copy_contiguous(example.expand(copy.shape)) for copy, example in zip(copies, examples, strict=False)
    )
    example_results = function(example_parameters, *example_arguments)
    results = tuple(allocate_tensor(graph, example.shape, graph.dtype) for example in example_results)
    result_ids, operand_ids = (tuple(value for t in tensors for value in t.ids) for tensors in (results, copies))
    graph.instructions.append(Instruction(Op.CALL, result_ids, operand_ids, (len(graph.calls),)))
    graph.calls.append(PythonCall(function, copies, results))
    return results


def _copy_contiguous(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def compute_value_and_jacobian(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `function(x)` [B, N, M] and its Jacobian [B, N, M, D]. In grad mode, both are differentiable."""
    if isinstance(x, TracedTensor):
        return _trace_jacobian(function, x)
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        x = x if create_graph and x.requires_grad else x.detach().requires_grad_()
        value = function(x)
    require(value.requires_grad, _NOT_DIFFERENTIABLE)

    def compute_rows(vectors: Tensor, is_batched: bool = False) -> Tensor:
        try:
            (rows,) = torch.autograd.grad(
                value, x, vectors, True, create_graph, allow_unused=True, is_grads_batched=is_batched
            )
        except RuntimeError as error:
            raise LatentDriftError(f"torch cannot differentiate the model: {str(error).splitlines()[0]}") from error
        require(rows is not None, _NOT_DIFFERENTIABLE)
        return rows

    # Particles do not interact, so one backward pass serves one output of all of them.
    basis = torch.eye(value.shape[-1], dtype=value.dtype, device=x.device)[:, None, None].expand(-1, *value.shape)
    is_small = len(basis) <= _MAX_SEQUENTIAL_BACKWARD_PASSES
    rows = torch.stack([*map(compute_rows, basis)]) if is_small else compute_rows(basis, is_batched=True)
    return value if create_graph else value.detach(), rows.permute(1, 2, 0, 3)


def _trace_jacobian(function: Callable[[Tensor], Tensor], x: TracedTensor) -> tuple[Tensor, Tensor]:
    graph = x.graph
    variables = [graph.copy_value(value) for value in x.ids]
    start, was_differentiating, graph.is_differentiating = len(graph.instructions), graph.is_differentiating, True
    value = convert_to_traced(graph, function(build_tensor(graph, variables, x.shape)))
    instructions, graph.is_differentiating = graph.instructions[start:], was_differentiating
    tangents = [compute_tangents(graph, instructions, variable) for variable in variables]
    jacobian_ids = [column[output] for output in value.ids for column in tangents]
    return value, build_tensor(graph, jacobian_ids, (*x.shape[:2], value.shape[-1], len(variables)))


def evaluate_perceptron(perceptron: Perceptron, x: Tensor) -> Tensor:
    if isinstance(x, TracedTensor) and x.is_per_particle and x.ndim == 3 and not x.graph.is_differentiating:
        graph, output_count = x.graph, len(perceptron.skip_matrix)
        inputs = [graph.broadcast(value) for value in x.ids]
        outputs = graph.emit(Op.PERCEPTRON, inputs, True, (_register_perceptron(graph, perceptron),), output_count)
        return build_tensor(graph, outputs, (*x.shape[:2], output_count))
    hidden = x
    for weight, bias in zip(perceptron.weights[:-1], perceptron.biases, strict=False):
        hidden = ACTIVATIONS[perceptron.activation](linear(hidden, weight, bias))
    return linear(hidden, perceptron.weights[-1], perceptron.biases[-1]) + linear(x, perceptron.skip_matrix)


def _register_perceptron(graph: IRGraph, perceptron: Perceptron) -> int:
    """Return its index in `graph.perceptrons`. Equal constant perceptrons share one."""

    def describe_constants(candidate: Perceptron) -> list[Any]:
        tensors = [*candidate.weights, *candidate.biases, candidate.skip_matrix]
        contents = (
            id(t) if isinstance(t, ParameterExpression) else (t.shape, t.numpy(force=True).tobytes()) for t in tensors
        )
        return [candidate.activation, *contents]

    descriptions = [*map(describe_constants, graph.perceptrons)]
    if (description := describe_constants(perceptron)) in descriptions:
        return descriptions.index(description)
    graph.perceptrons.append(perceptron)
    return len(descriptions)


def exponentiate_log_weights(log_weights: Tensor) -> Tensor:
    """`exp`, except that a compiled backend may flush results below 1e-34 to zero, since subnormals are slow."""
    if isinstance(log_weights, TracedTensor):
        return map_values(lambda graph, value: graph.apply(Op.EXP_FLUSHED, value), log_weights)
    return log_weights.exp()


def compute_weighted_sum(weights: Tensor, first: Tensor | float, second: Tensor | float = 1.0) -> Tensor:
    """Sum `weights * first * second` over the particles. The factors may be NaN where the weight is zero."""
    if isinstance(weights, TracedTensor):

        def sum_values(graph: IRGraph, weight: int, *factors: int) -> int:
            return graph.apply_collective(Op.WEIGHTED_SUM, weight, *sorted(factors))[0]

        return map_values(sum_values, weights, first, second, particle_count=1)
    return torch.where(weights == 0, 0, weights * first * second).sum(1, keepdim=True)


def compute_weighted_outer_sum(weights: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Sum the weighted outer products of `first` [B, N, I] and `second` [B, N, J], to [B, 1, I, J]."""
    if isinstance(weights, TracedTensor):
        return compute_weighted_sum(weights[..., None], first[..., :, None], second[..., None, :])
    first, second = (torch.where(weights == 0, 0, factor) for factor in (first, second))
    return ((weights * first).mT @ second)[:, None]


def get_particle_indices(like: Tensor) -> Tensor:
    """Return 0, 1, …, N − 1 as [B, N, 1], for `like` [B, N, …]."""
    shape = (*like.shape[:2], 1)
    if isinstance(like, TracedTensor):
        return build_tensor(like.graph, like.graph.emit(Op.PARTICLE_INDEX, (), True), shape, torch.int64)
    return torch.arange(shape[1], device=like.device)[:, None].expand(shape)


def convert_to_indices(values: Tensor) -> Tensor:
    """Round non-negative `values` [B, N, 1] down to particle indices."""
    if isinstance(values, TracedTensor):
        return map_values(lambda graph, value: graph.apply(Op.FLOOR, value), values, dtype=torch.int64)
    return values.long()


def resample_systematic(weights: Tensor, rng: RandomSource) -> tuple[Tensor, Tensor]:
    """Return the ancestor indices [B, N, 1] in ascending order, and whether each repeats the previous one."""
    if isinstance(weights, TracedTensor):
        graph = weights.graph
        ancestors, repeats = graph.apply_collective(Op.RESAMPLE, *weights.ids, is_per_particle=True, result_count=2)
        return build_tensor(graph, [ancestors], weights.shape, torch.int64), build_tensor(
            graph, [repeats], weights.shape, torch.bool
        )
    particle_count = weights.shape[1]
    cumulative = weights[..., 0].detach().double().cumsum(1)
    offsets = torch.as_tensor(rng.draw_resampling_offsets(), device=weights.device)
    offspring_ends = (cumulative * (particle_count / cumulative[:, -1:]) + offsets[:, None]).long()
    indices = get_particle_indices(weights)[..., 0].contiguous()
    ancestor_indices = torch.searchsorted(offspring_ends, indices, right=True).clamp(max=particle_count - 1)
    is_repeat = ancestor_indices.diff(prepend=indices[:, :1] - 1) == 0
    return ancestor_indices[..., None], is_repeat[..., None]


def gather_particles(samples: Tensor, indices: Tensor) -> Tensor:
    """Return the `samples` [B, N, D] at the particle `indices` [B, N, 1]."""
    if isinstance(samples, TracedTensor):

        def gather_value(graph: IRGraph, value: int, index: int) -> int:
            return graph.apply_collective(Op.GATHER, value, index, is_per_particle=True)[0]

        return map_values(gather_value, samples, indices, dtype=samples.dtype)
    return samples.take_along_dim(indices, 1)
