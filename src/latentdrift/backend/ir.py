"""The intermediate representation (IR): scalar arithmetic on the values of one trajectory.

A value is identified by an integer. It is either shared (one number) or per-particle (one number for each particle).
Constants, products with zero and common subexpressions are folded as instructions are added, so a sparse matrix
costs only its nonzero entries. Booleans are the numbers 0 and 1.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum, auto
from typing import Any, NamedTuple

import torch

ZERO, ONE, MINUS_ONE = range(3)  # the first three values of every graph
MAX_OPERAND_COUNT = 2_000_000  # beyond this, tracing takes seconds and torch's own products are efficient
_MAX_REASSOCIATED_OPERAND_COUNT = 6
_MAX_REASSOCIATED_FACTOR = 1e9  # a larger constant, or its inverse, could overflow when it is reassociated


class TracingError(Exception):
    """The step uses an operation that a compiled backend cannot execute with torch's semantics."""


class Op(IntEnum):
    DOT = auto()  # the sum of the products of consecutive pairs of operands
    DIVIDE = auto()
    LESS = auto()
    EQUAL = auto()
    WHERE = auto()
    MAXIMUM = auto()  # NaN propagates; the second operand may be shared where the first is per-particle
    MINIMUM = auto()
    SQRT = auto()
    EXP = auto()
    EXP_FLUSHED = auto()  # exp, with results near or below the smallest normal number flushed to zero
    LOG = auto()
    SIN = auto()
    COS = auto()
    TANH = auto()
    SIGMOID = auto()
    FLOOR = auto()
    ERF = auto()
    LOG1P = auto()
    EXPM1 = auto()
    LGAMMA = auto()
    ATAN2 = auto()
    POWER = auto()
    PARTICLE_INDEX = auto()
    NORMAL = auto()  # two standard normal results; attributes: the random stream and the pair's index
    PERCEPTRON = auto()  # attributes: the index in `IRGraph.perceptrons`
    WEIGHTED_SUM = auto()  # of weight × first × second over the particles, ignoring those of weight zero
    REDUCE_MAXIMUM = auto()  # over the particles; no operand is NaN
    RESAMPLE = auto()  # systematic; results: the ancestor indices, and whether each repeats the previous one
    GATHER = auto()
    IF = auto()  # executes the instructions up to the matching END_IF if its operand is nonzero
    END_IF = auto()
    BARRIER = auto()  # no instruction is moved across it
    CALL = auto()  # attributes: the index in `IRGraph.calls`

    @property
    def is_collective(self) -> bool:
        """Whether a result depends on more than one particle."""
        return self in _COLLECTIVE_OPS

    @property
    def is_control(self) -> bool:
        return self in _CONTROL_OPS


_COLLECTIVE_OPS = frozenset({Op.WEIGHTED_SUM, Op.REDUCE_MAXIMUM, Op.RESAMPLE, Op.GATHER})
_CONTROL_OPS = frozenset({Op.IF, Op.END_IF, Op.BARRIER, Op.CALL})


class Instruction(NamedTuple):
    op: Op
    results: tuple[int, ...] = ()
    operands: tuple[int, ...] = ()
    attributes: tuple[int, ...] = ()

    @classmethod
    def create_copy(cls, source: int, target: int) -> Instruction:
        return cls(Op.DOT, (target,), (ONE, source))


class Perceptron(NamedTuple):
    """Hidden layers and an output layer, plus a linear map from the input to the output."""

    weights: tuple[torch.Tensor, ...]
    biases: tuple[torch.Tensor, ...]
    skip_matrix: torch.Tensor
    activation: str  # silu or tanh


class PythonCall(NamedTuple):
    """A function of the parameters and the arguments that runs in torch in the middle of a compiled step."""

    function: Callable[..., tuple[torch.Tensor, ...]]
    arguments: tuple[Any, ...]  # traced tensors, each in a region
    results: tuple[Any, ...]


class IRGraph:
    def __init__(self, particle_count: int, dtype: torch.dtype, device: torch.device) -> None:
        self.particle_count, self.dtype, self.device = particle_count, dtype, device
        self.instructions: list[Instruction] = []
        self.is_per_particle: list[bool] = []
        self.constants: dict[int, float] = {}
        self.regions: list[list[int]] = []  # values that are contiguous in memory, for inputs and outputs
        self.cache_keys: list[int] = []  # initially NaN; they keep their contents from one step to the next
        self.cached_values: set[int] = set()  # they too keep their contents
        self.parameter_regions: dict[int, tuple[Any, list[int]]] = {}  # by id: an expression and the values it fills
        self.perceptrons: list[Perceptron] = []
        self.calls: list[PythonCall] = []
        self.is_differentiating = False
        self.is_tracing_model = False  # if so, a quotient is rounded as in torch, not computed by a reciprocal
        self._subexpressions: dict[Any, tuple[int, ...]] = {}
        self._scaled_values: dict[int, list[int]] = {}  # per-particle values as [shared factor, per-particle base]
        self._constant_values: dict[float, int] = {}
        self._operand_count = 0
        for number in (0.0, 1.0, -1.0):
            self.get_constant(number)

    def create_value(self, is_per_particle: bool) -> int:
        self.is_per_particle.append(is_per_particle)
        return len(self.is_per_particle) - 1

    def get_constant(self, number: float) -> int:
        if number not in self._constant_values:
            self._constant_values[number] = value = self.create_value(False)
            self.constants[value] = number
        return self._constant_values[number]

    def create_region(self, size: int, is_per_particle: bool) -> list[int]:
        self.regions.append([self.create_value(is_per_particle) for _ in range(size)])
        return self.regions[-1]

    def count_operands(self, operand_count: int) -> None:
        self._operand_count += operand_count
        if self._operand_count > MAX_OPERAND_COUNT:
            raise TracingError(f"the operand count exceeds MAX_OPERAND_COUNT={MAX_OPERAND_COUNT:,}")

    def emit(
        self,
        op: Op,
        operands: Sequence[int],
        is_per_particle: bool,
        attributes: tuple[int, ...] = (),
        result_count: int = 1,
    ) -> tuple[int, ...]:
        """Add an instruction, unless an identical one has already computed its results."""
        key = op, tuple(operands), is_per_particle, attributes
        if key not in self._subexpressions:
            self.count_operands(len(operands))
            self._subexpressions[key] = results = tuple(self.create_value(is_per_particle) for _ in range(result_count))
            self.instructions.append(Instruction(op, results, key[1], attributes))
        return self._subexpressions[key]

    def sum_products(self, pairs: Iterable[tuple[int, int]]) -> int:
        constants, is_per_particle = self.constants, self.is_per_particle
        operands: list[int] = []
        constant_term = 0.0
        for a, b in pairs:
            if a in constants and b in constants:
                constant_term += constants[a] * constants[b]
            elif a != ZERO and b != ZERO:
                operands += (a, b) if a < b else (b, a)
        if not operands:
            return self.get_constant(constant_term)
        if constant_term:
            operands += ONE, self.get_constant(constant_term)
        if len(operands) == 2 and operands[0] == ONE:
            return operands[1]
        if len(operands) <= _MAX_REASSOCIATED_OPERAND_COUNT:
            operands = [value for k in range(0, len(operands), 2) for value in self._reassociate(*operands[k : k + 2])]
        (result,) = self.emit(Op.DOT, operands, any(is_per_particle[value] for value in operands))
        if len(operands) == 2 and is_per_particle[operands[0]] != is_per_particle[operands[1]]:
            self._scaled_values[result] = sorted(operands, key=is_per_particle.__getitem__)
        return result

    def _reassociate(self, a: int, b: int) -> tuple[int, int]:
        """Rewrite a · (c · x) as (a · c) · x where a and c are shared, which saves a pass over the particles."""
        shared, other = (b, a) if self.is_per_particle[a] else (a, b)
        if self.is_per_particle[shared] or other not in self._scaled_values:
            return a, b
        factor, base = self._scaled_values[other]
        for value in (shared, factor):
            if not 1 / _MAX_REASSOCIATED_FACTOR < abs(self.constants.get(value, 1.0)) < _MAX_REASSOCIATED_FACTOR:
                return a, b
        return self.multiply(shared, factor), base

    def add(self, *terms: int) -> int:
        return self.sum_products((ONE, term) for term in terms)

    def subtract(self, a: int, b: int) -> int:
        if a == b and a in self._scaled_values:  # reassociated and fused, it would give the product's rounding error
            return self.emit(Op.DOT, (ONE, a, MINUS_ONE, a), True)[0]
        return self.sum_products([(ONE, a), (MINUS_ONE, b)])

    def multiply(self, a: int, b: int) -> int:
        return self.sum_products([(a, b)])

    def divide(self, a: int, b: int) -> int:
        divisor = self.constants.get(b)
        if divisor and (not self.is_tracing_model or abs(math.frexp(divisor)[0]) == 0.5):
            return self.multiply(a, self.get_constant(1 / divisor))
        if self.is_tracing_model:
            return self.apply(Op.DIVIDE, a, b)
        return self.multiply(a, self.apply(Op.DIVIDE, ONE, b))

    def select(self, condition: int, if_true: int, if_false: int) -> int:
        if condition in self.constants or if_true == if_false:
            return if_false if condition == ZERO else if_true
        return self.apply(Op.WHERE, condition, if_true, if_false)

    def apply(self, op: Op, *operands: int) -> int:
        """Add an elementwise instruction."""
        is_per_particle = any(self.is_per_particle[value] for value in operands)
        return self.emit(op, [*map(self.broadcast, operands)] if is_per_particle else operands, is_per_particle)[0]

    def apply_collective(
        self, op: Op, *operands: int, is_per_particle: bool = False, result_count: int = 1
    ) -> tuple[int, ...]:
        return self.emit(op, [*map(self.broadcast, operands)], is_per_particle, result_count=result_count)

    def broadcast(self, value: int) -> int:
        return value if self.is_per_particle[value] else self.emit(Op.DOT, (ONE, value), True)[0]

    def copy_value(self, source: int) -> int:
        """Return a copy that is not known to equal any other value."""
        target = self.create_value(self.is_per_particle[source])
        self.instructions.append(Instruction.create_copy(source, target))
        return target

    @contextmanager
    def trace_model(self) -> Iterator[None]:
        """Mark a model's code. If it raises, its operands do not count towards `MAX_OPERAND_COUNT`."""
        operand_count, is_differentiating, was_tracing_model = (
            self._operand_count,
            self.is_differentiating,
            self.is_tracing_model,
        )
        self.is_tracing_model = True
        try:
            yield
        except Exception:
            self._operand_count = operand_count
            raise
        finally:
            self.is_differentiating, self.is_tracing_model = is_differentiating, was_tracing_model

    @contextmanager
    def execute_if(self, condition: int) -> Iterator[None]:
        subexpressions = dict(self._subexpressions)
        self.instructions.append(Instruction(Op.IF, operands=(condition,)))
        yield
        self.instructions.append(Instruction(Op.END_IF))
        self._subexpressions = subexpressions  # those of the block are undefined if it is skipped

    @contextmanager
    def cache_invariants(self) -> Iterator[None]:
        """If all results of the block are shared, skip it at steps where none of its operands has changed."""
        start = len(self.instructions)
        yield
        body = self.instructions[start:]
        results = {value for instruction in body for value in instruction.results}
        if any(self.is_per_particle[value] for value in results):
            return
        if any(op is Op.NORMAL or op.is_collective or op.is_control for op, *_ in body):
            return
        operands = {value for instruction in body for value in instruction.operands} - results - self.constants.keys()
        operands.add(ONE)  # so that a block that depends on constants alone runs once
        if len(body) < 3 * len(operands):  # the comparisons would cost as much as the block
            return
        del self.instructions[start:]
        keys = {operand: self.create_value(False) for operand in sorted(operands)}
        self.cache_keys += keys.values()
        self.cached_values |= results
        unchanged_count = self.add(*(self.apply(Op.EQUAL, operand, key) for operand, key in keys.items()))
        with self.execute_if(self.apply(Op.LESS, unchanged_count, self.get_constant(len(operands)))):
            self.instructions += [*body, *(Instruction.create_copy(operand, key) for operand, key in keys.items())]
