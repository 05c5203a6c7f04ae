"""Forward-mode differentiation of IR instructions."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from latentdrift.backend.ir import MINUS_ONE, ONE, ZERO, Instruction, IRGraph, Op, TracingError

_PIECEWISE_CONSTANT_OPS = frozenset({Op.LESS, Op.EQUAL, Op.FLOOR})
# Their derivatives can be infinite or NaN where their values are finite, as that of sqrt is at 0.
_SINGULAR_OPS = frozenset({Op.DIVIDE, Op.SQRT, Op.LOG, Op.LOG1P, Op.ATAN2, Op.POWER})


def compute_tangents(graph: IRGraph, instructions: Sequence[Instruction], variable: int) -> Mapping[int, int]:
    """Return the derivative of each value with respect to `variable`, adding its instructions to `graph`."""
    tangents: dict[int, int] = defaultdict(lambda: ZERO, {variable: ONE})
    for op, results, operands, _ in instructions:
        operand_tangents = [tangents.get(operand, ZERO) for operand in operands]
        if any(operand_tangents) and op not in _PIECEWISE_CONSTANT_OPS:
            tangents[results[0]] = _propagate_tangents(graph, op, results[0], operands, operand_tangents)
    return tangents


def _propagate_tangents(graph: IRGraph, op: Op, result: int, operands: Sequence[int], tangents: Sequence[int]) -> int:
    if op is Op.DOT:
        return graph.sum_products((tangent, operands[index ^ 1]) for index, tangent in enumerate(tangents))
    if op is Op.WHERE:
        return graph.select(operands[0], tangents[1], tangents[2])
    terms = []
    for index, tangent in enumerate(tangents):
        if tangent == ZERO:
            continue
        term = graph.multiply(_compute_partial(graph, op, result, operands, index), tangent)
        if op in _SINGULAR_OPS and tangent not in graph.constants:
            # As in reverse mode, sqrt(clamp(x, min=0)) has the derivative 0 for x < 0, and not 0 × ∞.
            term = graph.select(graph.apply(Op.EQUAL, tangent, ZERO), ZERO, term)
        terms.append(term)
    return graph.add(*terms)


def _compute_partial(graph: IRGraph, op: Op, result: int, operands: Sequence[int], index: int) -> int:
    """Return the derivative of `result` with respect to `operands[index]`."""
    a, b = operands[0], operands[-1]

    def negate(value: int) -> int:
        return graph.multiply(MINUS_ONE, value)

    match op:
        case Op.DIVIDE:
            return graph.divide(negate(result) if index else ONE, b)
        case Op.SQRT:
            return graph.divide(graph.get_constant(0.5), result)
        case Op.EXP | Op.EXP_FLUSHED:
            return result
        case Op.EXPM1:
            return graph.add(result, ONE)
        case Op.LOG:
            return graph.divide(ONE, a)
        case Op.LOG1P:
            return graph.divide(ONE, graph.add(a, ONE))
        case Op.SIN:
            return graph.apply(Op.COS, a)
        case Op.COS:
            return negate(graph.apply(Op.SIN, a))
        case Op.TANH:
            return graph.sum_products([(ONE, ONE), (negate(result), result)])
        case Op.SIGMOID:
            return graph.multiply(result, graph.subtract(ONE, result))
        case Op.ERF:
            gaussian = graph.apply(Op.EXP, graph.multiply(negate(a), a))
            return graph.multiply(graph.get_constant(2 / math.sqrt(math.pi)), gaussian)
        case Op.ATAN2:
            squared_norm = graph.sum_products([(a, a), (b, b)])
            partial = graph.divide(negate(a) if index else b, squared_norm)
            return graph.select(graph.apply(Op.EQUAL, squared_norm, ZERO), ZERO, partial)
        case Op.POWER if index:
            return graph.select(graph.apply(Op.EQUAL, a, ZERO), ZERO, graph.multiply(result, graph.apply(Op.LOG, a)))
        case Op.POWER:
            partial = graph.multiply(b, graph.apply(Op.POWER, a, graph.subtract(b, ONE)))
            return graph.select(graph.apply(Op.EQUAL, b, ZERO), ZERO, partial)
    raise TracingError(f"{op.name.lower()} has no derivative rule")
