"""Tracing rules of elementwise torch functions. Each rule maps one value of each operand to one value."""

import math
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from latentdrift.backend.ir import MINUS_ONE, ONE, ZERO, IRGraph, Op, TracingError
from latentdrift.backend.tracer import RULES, TracedTensor, find_widest, map_values

type ValueRule = Callable[..., int]

_MAX_UNROLLED_EXPONENT = 8


def _negate_boolean(graph: IRGraph, a: int) -> int:
    return graph.subtract(ONE, a)


def _test_nonzero(graph: IRGraph, a: int) -> int:
    return _negate_boolean(graph, graph.apply(Op.EQUAL, a, ZERO))


def _test_nan(graph: IRGraph, a: int) -> int:
    return _negate_boolean(graph, graph.apply(Op.EQUAL, a, a))


def _test_finite(graph: IRGraph, a: int) -> int:
    """`a - a == 0` would be wrong: for a product, a fused multiply-add gives its rounding error."""
    is_above_minimum = graph.apply(Op.LESS, graph.get_constant(-math.inf), a)
    return graph.multiply(is_above_minimum, graph.apply(Op.LESS, a, graph.get_constant(math.inf)))


def _test_less_equal(graph: IRGraph, a: int, b: int) -> int:
    return graph.add(graph.apply(Op.LESS, a, b), graph.apply(Op.EQUAL, a, b))


def _compute_sign(graph: IRGraph, a: int) -> int:
    return graph.subtract(graph.apply(Op.LESS, ZERO, a), graph.apply(Op.LESS, a, ZERO))


def _compute_abs(graph: IRGraph, a: int) -> int:
    return graph.multiply(a, _compute_sign(graph, a))


def _select_extreme(graph: IRGraph, a: int, b: int, *, is_maximum: bool) -> int:
    """As in torch, NaN propagates, and equal operands share the derivative."""
    if not graph.is_differentiating:
        operands = (a, b) if graph.is_per_particle[a] else (b, a)
        return graph.emit(Op.MAXIMUM if is_maximum else Op.MINIMUM, operands, graph.is_per_particle[operands[0]])[0]
    is_b_selected = graph.apply(Op.LESS, *((a, b) if is_maximum else (b, a)))
    if math.isnan(graph.constants.get(b, math.nan)):
        is_b_selected = graph.add(is_b_selected, _test_nan(graph, b))
    extreme, half = graph.select(is_b_selected, b, a), graph.get_constant(0.5)
    return graph.select(graph.apply(Op.EQUAL, a, b), graph.sum_products([(half, a), (half, b)]), extreme)


def _compute_power(graph: IRGraph, base: int, exponent: int) -> int:
    number = graph.constants.get(exponent, math.nan)
    if 0 < graph.constants.get(base, 0) < math.inf:
        return graph.apply(Op.EXP, graph.multiply(exponent, graph.get_constant(math.log(graph.constants[base]))))
    if abs(number) == 0.5:
        power = graph.apply(Op.SQRT, base)
    elif abs(number) in range(_MAX_UNROLLED_EXPONENT + 1):
        power = reduce(graph.multiply, [base] * int(abs(number)), ONE)
    else:
        return graph.apply(Op.POWER, base, exponent)
    return graph.divide(ONE, power) if number < 0 else power


def _compute_softplus(graph: IRGraph, a: int) -> int:
    is_linear = graph.apply(Op.LESS, graph.get_constant(20.0), a)  # torch's default threshold
    return graph.select(is_linear, a, graph.apply(Op.LOG1P, graph.apply(Op.EXP, a)))


def _round_half_to_even(graph: IRGraph, a: int) -> int:
    half, lower = graph.get_constant(0.5), graph.apply(Op.FLOOR, a)
    fraction, halved = graph.subtract(a, lower), graph.multiply(half, lower)
    is_odd = graph.apply(Op.LESS, graph.apply(Op.FLOOR, halved), halved)
    return graph.add(
        lower, graph.select(graph.apply(Op.EQUAL, fraction, half), is_odd, graph.apply(Op.LESS, half, fraction))
    )


def _compute_remainder(graph: IRGraph, a: int, b: int) -> int:
    return graph.subtract(a, graph.multiply(b, graph.apply(Op.FLOOR, graph.apply(Op.DIVIDE, a, b))))


def _compute_xlogy(graph: IRGraph, a: int, b: int) -> int:
    is_zero = graph.multiply(graph.apply(Op.EQUAL, a, ZERO), graph.apply(Op.EQUAL, b, b))
    return graph.select(is_zero, ZERO, graph.multiply(a, graph.apply(Op.LOG, b)))


def _create_op_rule(op: Op) -> ValueRule:
    return lambda graph, *values: graph.apply(op, *values)


_ARITHMETIC_RULES: dict[str, ValueRule] = {
    **{
        op.name.lower(): _create_op_rule(op)
        for op in (Op.SQRT, Op.EXP, Op.LOG, Op.SIN, Op.COS, Op.TANH, Op.SIGMOID, Op.FLOOR, Op.ERF)
    },
    **{op.name.lower(): _create_op_rule(op) for op in (Op.LOG1P, Op.EXPM1, Op.LGAMMA, Op.ATAN2)},
    "add": IRGraph.add,
    "sub": IRGraph.subtract,
    "mul": IRGraph.multiply,
    "div": IRGraph.divide,
    "pow": _compute_power,
    "neg": lambda graph, a: graph.multiply(MINUS_ONE, a),
    "square": lambda graph, a: graph.multiply(a, a),
    "reciprocal": lambda graph, a: graph.divide(ONE, a),
    "rsqrt": lambda graph, a: graph.divide(ONE, graph.apply(Op.SQRT, a)),
    "tan": lambda graph, a: graph.divide(graph.apply(Op.SIN, a), graph.apply(Op.COS, a)),
    "atan": lambda graph, a: graph.apply(Op.ATAN2, a, ONE),
    "sign": _compute_sign,
    "abs": _compute_abs,
    "relu": lambda graph, a: graph.select(_test_less_equal(graph, a, ZERO), ZERO, a),
    "silu": lambda graph, a: graph.multiply(a, graph.apply(Op.SIGMOID, a)),
    "softplus": _compute_softplus,
    "ceil": lambda graph, a: graph.multiply(MINUS_ONE, graph.apply(Op.FLOOR, graph.multiply(MINUS_ONE, a))),
    "round": _round_half_to_even,
    "remainder": _compute_remainder,
    "xlogy": _compute_xlogy,
    "maximum": partial(_select_extreme, is_maximum=True),
    "minimum": partial(_select_extreme, is_maximum=False),
}
_EXACT_RULES: dict[str, ValueRule] = {  # a boolean result is already 0 or 1
    "where": IRGraph.select,
    "lt": _create_op_rule(Op.LESS),
    "gt": lambda graph, a, b: graph.apply(Op.LESS, b, a),
    "le": _test_less_equal,
    "ge": lambda graph, a, b: _test_less_equal(graph, b, a),
    "eq": _create_op_rule(Op.EQUAL),
    "ne": lambda graph, a, b: _negate_boolean(graph, graph.apply(Op.EQUAL, a, b)),
    "isnan": _test_nan,
    "isfinite": _test_finite,
}
_LOGICAL_RULES: dict[str, ValueRule] = {
    "invert": _negate_boolean,
    "and": IRGraph.multiply,
    "or": lambda graph, a, b: graph.apply(Op.LESS, ZERO, graph.add(a, b)),
}


def _describe_types(*operands: Any) -> list[Any]:
    """Return a number's Python type, or a tensor's dtype and its number of axes, 0 or 1."""
    return [(t.dtype, min(t.ndim, 1)) if isinstance(t, Tensor) else type(t) for t in operands]


@cache
def _infer_dtype(name: str, *operand_types: Any) -> torch.dtype:
    """Ask torch, for the result of `_describe_types`."""
    examples = [
        torch.ones([1] * operand[1], dtype=operand[0], device="cpu") if isinstance(operand, tuple) else operand(1)
        for operand in operand_types
    ]
    return (getattr(torch, name, None) or getattr(torch.nn.functional, name))(*examples).dtype


def _trace_elementwise(name: str, *operands: Any, inplace: bool = False) -> TracedTensor:
    if inplace:
        raise TracingError(f"{name} with inplace=True cannot be traced")
    dtype = _infer_dtype(name, *_describe_types(*operands))
    if name in _EXACT_RULES:
        return map_values(_EXACT_RULES[name], *operands, dtype=dtype)
    result = map_values(_ARITHMETIC_RULES[name], *operands, dtype=dtype)
    return map_values(_test_nonzero, result, dtype=dtype) if dtype is torch.bool else result  # True + True is True


def _trace_logical(name: str, *operands: Any) -> TracedTensor:
    if not all(isinstance(operand, bool) or getattr(operand, "dtype", None) is torch.bool for operand in operands):
        raise TracingError(f"the bitwise operation {name} can be traced for booleans only")
    return map_values(_LOGICAL_RULES[name], *operands, dtype=torch.bool)


def _trace_clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """As in torch, x has half its derivative at a bound that is a tensor, and none at a bound that is a number."""
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        x = x if min is None else torch.maximum(x, min)
        return x if max is None else torch.minimum(x, max)
    is_differentiating = find_widest([x]).graph.is_differentiating
    for name, bound in (("maximum", min), ("minimum", max)):
        if bound is not None and is_differentiating:
            x = torch.where(x <= bound if name == "maximum" else x >= bound, bound, x)
        elif bound is not None:
            x = map_values(_ARITHMETIC_RULES[name], x, bound, dtype=_infer_dtype("add", *_describe_types(x, bound)))
    return x


def _trace_conversion(x: TracedTensor, target: Any = None, *, dtype: Any = None) -> TracedTensor:
    dtype = dtype or getattr(target, "dtype", target)
    if dtype is torch.bool:
        return map_values(_test_nonzero, x, dtype=dtype)
    if not isinstance(dtype, torch.dtype) or (
        x.dtype.is_floating_point and torch.promote_types(x.dtype, dtype) != dtype
    ):
        raise TracingError(f"the conversion from {x.dtype} to {dtype} cannot be traced")
    return map_values(lambda _, value: value, x, dtype=dtype)


def _trace_full_like(x: TracedTensor, fill_value: float, *, dtype: torch.dtype | None = None) -> TracedTensor:
    number = torch.full((), fill_value, dtype=dtype or x.dtype, device="cpu").item()
    return map_values(lambda graph, _: graph.get_constant(float(number)), x, dtype=dtype or x.dtype)


def _swap_operands(rule: Callable[..., Any]) -> Callable[..., Any]:
    return lambda right, left: rule(left, right)


def register_elementwise_rules() -> None:
    RULES.update({name: partial(_trace_elementwise, name) for name in _ARITHMETIC_RULES | _EXACT_RULES})
    RULES.update({name: partial(_trace_logical, name) for name in _LOGICAL_RULES})
    RULES.update({f"r{name}": _swap_operands(RULES[name]) for name in ("add", "sub", "mul", "div", "pow", "and", "or")})
    RULES.update(
        truediv=RULES["div"],
        mod=RULES["remainder"],
        rmod=_swap_operands(RULES["remainder"]),
        masked_fill=lambda x, mask, value: torch.where(mask, value, x),
        log_sigmoid=lambda x: -torch.nn.functional.softplus(-x),
        rtruediv=RULES["rdiv"],
        clamp=_trace_clamp,
        clip=_trace_clamp,
        clamp_min=_trace_clamp,
        clamp_max=lambda x, max: _trace_clamp(x, max=max),
        to=_trace_conversion,
        type_as=_trace_conversion,
        float=partial(_trace_conversion, dtype=torch.float32),
        double=partial(_trace_conversion, dtype=torch.float64),
        clone=lambda x: x,  # no traced operation works in place
        contiguous=lambda x: x,
        full_like=_trace_full_like,
        zeros_like=partial(_trace_full_like, fill_value=0),
        ones_like=partial(_trace_full_like, fill_value=1),
    )
