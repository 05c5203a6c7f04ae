"""Trace a step once, into the form that the compiled backends lower."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentdrift.backend.elementwise import register_elementwise_rules
from latentdrift.backend.ir import Instruction, IRGraph, Op
from latentdrift.backend.passes import coalesce_carry, eliminate_dead_code, merge_sums
from latentdrift.backend.random import RandomSource
from latentdrift.backend.structural import register_structural_rules
from latentdrift.backend.symbolic import ParameterExpression, Parameters, evaluate_expressions
from latentdrift.backend.tracer import TracedTensor, build_tensor, convert_to_traced, copy_tensor
from latentdrift.backend.trees import iterate_leaves, map_leaves

# (parameters, carry, inputs, random source) -> (next carry, outputs). The last four are trees of [B, 1 or N, …].
type Step = Callable[[Parameters, Any, Any, RandomSource], tuple[Any, Any]]

register_elementwise_rules()
register_structural_rules()


@dataclass
class Record:
    """A tree of traced tensors whose values lie in two regions, in the order of the leaves."""

    tree: Any
    shared_values: list[int]
    particle_values: list[int]

    @classmethod
    def allocate(cls, graph: IRGraph, examples: Any) -> Record:
        """`examples` is a tree whose leaves have the shapes and dtypes of the record's."""
        sizes = [0, 0]
        for example in iterate_leaves(examples):
            sizes[example.shape[1] > 1] += math.prod(example.shape[2:])
        regions = graph.create_region(sizes[0], False), graph.create_region(sizes[1], True)
        unused_values = [iter(region) for region in regions]

        def allocate_leaf(example: Any) -> TracedTensor:
            values = unused_values[example.shape[1] > 1]
            ids = [next(values) for _ in range(math.prod(example.shape[2:]))]
            dtype = torch.as_tensor(example[:0]).dtype if isinstance(example, np.ndarray) else example.dtype
            return build_tensor(graph, ids, example.shape, graph.dtype if dtype.is_floating_point else dtype)

        return cls(map_leaves(allocate_leaf, examples), *regions)

    @property
    def values(self) -> list[int]:
        return self.shared_values + self.particle_values


@dataclass
class TracedStep:
    graph: IRGraph
    instructions: list[Instruction]  # after the passes
    inputs: Record
    outputs: Record
    carry: Record
    next_carry: Record  # `carry` itself, unless the step changes its structure or shapes
    example_parameters: Parameters

    @property
    def parameter_values(self) -> list[int]:
        return [value for _, values in self.graph.parameter_regions.values() for value in values]

    def evaluate_parameters(self, parameters: Parameters) -> Tensor:
        """Return [1 or B, len(parameter_values)]."""
        expressions = [expression for expression, _ in self.graph.parameter_regions.values()]
        results = evaluate_expressions(expressions, parameters)
        return torch.cat([result.reshape(len(result), -1).to(self.graph.dtype) for result in results], 1)

    @property
    def has_parametrised_perceptrons(self) -> bool:
        return any(isinstance(leaf, ParameterExpression) for leaf in iterate_leaves(tuple(self.graph.perceptrons)))

    def evaluate_perceptrons(self, parameters: Parameters) -> Sequence[Sequence[Tensor]]:
        """Return each perceptron's weights, biases and skip matrix, with a leading axis of length 1 or B."""
        parameters = parameters if self.has_parametrised_perceptrons else {}
        return [
            evaluate_expressions([*perceptron.weights, *perceptron.biases, perceptron.skip_matrix], parameters)
            for perceptron in self.graph.perceptrons
        ]


def trace_step(step: Step, graph: IRGraph, parameters: Parameters, carry: Any, inputs: Any) -> TracedStep:
    """`parameters`, `carry` and `inputs` are examples of the step's arguments."""
    carry_record, input_record = Record.allocate(graph, carry), Record.allocate(graph, inputs)
    expressions, rng = ParameterExpression.declare_parameters(parameters), RandomSource(np.empty(0, np.uint64), 0)
    results = step(expressions, carry_record.tree, input_record.tree, rng)
    next_carry, outputs = map_leaves(lambda tensor: convert_to_traced(graph, tensor), results)
    output_record = Record.allocate(graph, outputs)
    map_leaves(copy_tensor, outputs, output_record.tree)

    if _describe_structure(next_carry) == _describe_structure(carry_record.tree):
        next_carry_record = carry_record
        next_carry = _copy_aliased_values(next_carry, carry_record)
        graph.instructions.append(Instruction(Op.BARRIER))
    else:
        next_carry_record = Record.allocate(graph, next_carry)
    map_leaves(copy_tensor, next_carry, next_carry_record.tree)

    live_values = [*output_record.values, *next_carry_record.values, *graph.cache_keys]
    instructions = merge_sums(graph, eliminate_dead_code(graph.instructions, live_values))
    if next_carry_record is carry_record:
        instructions = coalesce_carry(graph, instructions, carry_record.values)
    examples = {name: value[:1].detach() for name, value in parameters.items()}
    return TracedStep(graph, instructions, input_record, output_record, carry_record, next_carry_record, examples)


def _describe_structure(tree: Any) -> str:
    """Unlike equality, the description distinguishes named tuples of different types."""
    return repr(map_leaves(lambda tensor: list(tensor.shape), tree))


def _copy_aliased_values(next_carry: Any, carry: Record) -> Any:
    """Copy the values of `next_carry` that belong to `carry`, so that it can be overwritten in any order."""
    carry_values = set(carry.values)

    def copy_aliases(tensor: TracedTensor) -> TracedTensor:
        ids = [tensor.graph.copy_value(value) if value in carry_values else value for value in tensor.ids]
        return build_tensor(tensor.graph, ids, tensor.shape, tensor.dtype)

    return map_leaves(copy_aliases, next_carry)
