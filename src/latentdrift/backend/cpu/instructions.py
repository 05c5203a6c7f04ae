"""The loops that execute IR instructions.

An encoded instruction is its op, its length and three attributes, then the addresses of its results and operands.
A reduction is executed twice: on each tile, which stores a partial result, and then collectively, to combine those.
"""

import math
from typing import Any

import numpy as np

from latentdrift.backend.cpu import elementary, random
from latentdrift.backend.cpu.perceptron import run_perceptron
from latentdrift.backend.cpu.simd import (
    TILE_SIZE,
    broadcast_to_vector,
    cast_to_element,
    get_vector_length,
    load_vector,
    multiply_add,
    offset_pointer,
    store_vector,
)
from latentdrift.backend.ir import Op
from latentdrift.jit import inline, inner, inner_sum, inner_without_nan

HEADER_SIZE = 5


@inner
def _sum_shared_products(memory: Any, addresses: Any, pair_count: int) -> Any:
    total = cast_to_element(memory, 0)
    for k in range(pair_count):
        total += memory[addresses[2 * k]] * memory[addresses[2 * k + 1]]
    return total


@inline
def _sum_short_products(
    memory: Any, lanes: Any, lane_count: int, instruction: Any, shared_sum: Any, addresses: Any
) -> None:
    """The most frequent sums, with their addresses and factors in registers."""
    scaled_count, product_count, length = instruction[3], instruction[4], get_vector_length(lanes)
    result, first_factor = offset_pointer(lanes, instruction[HEADER_SIZE]), broadcast_to_vector(memory[addresses[0]])
    a, b = offset_pointer(lanes, addresses[0]), offset_pointer(lanes, addresses[1])
    c, d = offset_pointer(lanes, addresses[2]), offset_pointer(lanes, addresses[3])
    if scaled_count == 2:
        second_factor = broadcast_to_vector(memory[addresses[2]])
        for n in range(0, lane_count, length):
            total = multiply_add(shared_sum, first_factor, load_vector(b, n))
            store_vector(result, n, multiply_add(total, second_factor, load_vector(d, n)))
    elif product_count == 0:
        for n in range(0, lane_count, length):
            store_vector(result, n, multiply_add(shared_sum, first_factor, load_vector(b, n)))
    elif scaled_count == 0:
        for n in range(0, lane_count, length):
            store_vector(result, n, multiply_add(shared_sum, load_vector(a, n), load_vector(b, n)))
    else:
        for n in range(0, lane_count, length):
            total = multiply_add(shared_sum, first_factor, load_vector(b, n))
            store_vector(result, n, multiply_add(total, load_vector(c, n), load_vector(d, n)))


@inline
def _sum_products(memory: Any, lanes: Any, lane_count: int, instruction: Any) -> None:
    """The attributes count the products with two, one and no shared factors. A shared factor comes first."""
    shared_count, scaled_count, product_count = instruction[2], instruction[3], instruction[4]
    shared_addresses = offset_pointer(instruction, HEADER_SIZE + 1)
    scaled_addresses = offset_pointer(shared_addresses, 2 * shared_count)
    product_addresses = offset_pointer(scaled_addresses, 2 * scaled_count)
    shared_sum = broadcast_to_vector(_sum_shared_products(memory, shared_addresses, shared_count))
    length = get_vector_length(lanes)
    if 0 < scaled_count + product_count <= 2 and product_count < 2:
        _sum_short_products(memory, lanes, lane_count, instruction, shared_sum, scaled_addresses)
        return
    for start in range(0, lane_count, 2 * length):  # two accumulators hide the latency of an addition
        low, high = offset_pointer(lanes, start), offset_pointer(lanes, start + length)
        low_sum, high_sum = shared_sum, shared_sum
        for k in range(scaled_count):
            factor, address = broadcast_to_vector(memory[scaled_addresses[2 * k]]), scaled_addresses[2 * k + 1]
            low_sum = multiply_add(low_sum, factor, load_vector(low, address))
            high_sum = multiply_add(high_sum, factor, load_vector(high, address))
        for k in range(product_count):
            a, b = product_addresses[2 * k], product_addresses[2 * k + 1]
            low_sum = multiply_add(low_sum, load_vector(low, a), load_vector(low, b))
            high_sum = multiply_add(high_sum, load_vector(high, a), load_vector(high, b))
        store_vector(low, instruction[HEADER_SIZE], low_sum)
        store_vector(high, instruction[HEADER_SIZE], high_sum)


@inline
def _select_extreme(a: Any, b: Any, is_maximum: bool) -> Any:
    return b if (a < b if is_maximum else a > b) | (b != b) else a


@inline
def _apply_extreme(result: Any, a: Any, b: Any, is_b_shared: bool, lane_count: int, is_maximum: bool) -> None:
    if is_b_shared:
        bound = b[0]
        for n in range(lane_count):
            result[n] = _select_extreme(a[n], bound, is_maximum)
    else:
        for n in range(lane_count):
            result[n] = _select_extreme(a[n], b[n], is_maximum)


@inner
def _call_math_library(op: int, a: float, b: float) -> float:
    if op == Op.ERF:
        return math.erf(a)
    if op == Op.LOG1P:
        return math.log1p(a)
    if op == Op.EXPM1:
        return math.expm1(a)
    if op == Op.LGAMMA:
        return math.lgamma(a)
    return math.atan2(a, b) if op == Op.ATAN2 else math.pow(a, b)


@inner
def _apply_elementwise(op: int, result: Any, a: Any, b: Any, c: Any, lane_count: int) -> None:
    one = cast_to_element(result, 1)
    if op == Op.DIVIDE:
        for n in range(lane_count):
            result[n] = a[n] / b[n]
    elif op == Op.LESS:
        for n in range(lane_count):
            result[n] = a[n] < b[n]
    elif op == Op.EQUAL:
        for n in range(lane_count):
            result[n] = a[n] == b[n]
    elif op == Op.WHERE:
        for n in range(lane_count):
            if_true, if_false = b[n], c[n]
            result[n] = if_true if a[n] else if_false
    elif op == Op.SQRT:
        for n in range(lane_count):
            result[n] = np.sqrt(a[n])
    elif op == Op.EXP:
        for n in range(lane_count):
            result[n] = elementary.exp(a[n])
    elif op == Op.EXP_FLUSHED:
        for n in range(lane_count):
            result[n] = elementary.exp_flushed(a[n])
    elif op == Op.LOG:
        for n in range(lane_count):
            result[n] = elementary.log(a[n])
    elif op == Op.TANH:
        for n in range(lane_count):
            result[n] = elementary.clip(elementary.tanh(a[n]), one)
    elif op == Op.SIGMOID:
        for n in range(lane_count):
            result[n] = one / (one + elementary.exp(-a[n]))
    elif op == Op.SIN or op == Op.COS:
        elementary.fill_sin_or_cos(result, a, lane_count, op == Op.COS)
    elif op == Op.FLOOR:
        for n in range(lane_count):
            result[n] = np.floor(a[n])
    else:
        second = b if op == Op.ATAN2 or op == Op.POWER else a
        for n in range(lane_count):
            result[n] = _call_math_library(op, np.float64(a[n]), np.float64(second[n]))


@inner
def execute_lanewise(
    instruction: Any,
    code_size: int,
    memory: Any,
    first_lane: int,
    active_count: int,
    lane_count: int,
    weights: Any,
    key: Any,
    step_number: int,
) -> None:
    """Execute `code_size` words on `lane_count` lanes, of which the first `active_count` hold particles.

    The lanes are whole blocks, or one lane of shared values in an elementwise instruction other than DOT.
    """
    lanes = offset_pointer(memory, first_lane)
    while code_size > 0:
        op, addresses = instruction[0], offset_pointer(instruction, HEADER_SIZE)
        result = offset_pointer(lanes, addresses[0])
        if op == Op.DOT:
            _sum_products(memory, lanes, lane_count, instruction)
        elif op == Op.NORMAL:
            stream, pair_index, second_result = instruction[2], instruction[3], offset_pointer(lanes, addresses[1])
            random.fill_normal_pair(key, step_number, stream, pair_index, first_lane, lane_count, result, second_result)
        elif op == Op.PERCEPTRON:
            packed, input_addresses = offset_pointer(weights, instruction[2]), offset_pointer(addresses, instruction[3])
            run_perceptron(packed, lanes, lane_count, input_addresses, addresses)
        elif op == Op.PARTICLE_INDEX:
            for n in range(lane_count):
                result[n] = first_lane + n
        else:  # the pointers to absent operands are not dereferenced
            a, b = offset_pointer(lanes, addresses[1]), offset_pointer(lanes, addresses[2])
            c, partial_address = offset_pointer(lanes, addresses[3]), instruction[2] + first_lane // TILE_SIZE
            if op == Op.WEIGHTED_SUM:
                memory[partial_address] = _compute_weighted_sum(a, b, c, active_count)
            elif op == Op.REDUCE_MAXIMUM:
                memory[partial_address] = _find_maximum(a, active_count)
            elif op == Op.MAXIMUM or op == Op.MINIMUM:
                is_b_shared = instruction[2] != 0
                b = offset_pointer(memory, addresses[2]) if is_b_shared else b
                _apply_extreme(result, a, b, is_b_shared, lane_count, op == Op.MAXIMUM)
            elif op == Op.GATHER:
                source = offset_pointer(memory, addresses[1])
                for n in range(active_count):
                    result[n] = source[np.int32(b[n])]
            else:
                _apply_elementwise(op, result, a, b, c, lane_count)
        code_size -= instruction[1]
        instruction = offset_pointer(instruction, instruction[1])


@inner
def execute_shared(instruction: Any, code_size: int, memory: Any, key: Any, step_number: int) -> None:
    """Execute `code_size` words on shared values. The frequent instructions avoid the setup of a vectorised loop."""
    while code_size > 0:
        op, size, addresses = instruction[0], instruction[1], offset_pointer(instruction, HEADER_SIZE)
        result = offset_pointer(memory, addresses[0])
        if op == Op.DOT:
            total = memory[addresses[1]] * memory[addresses[2]]
            for k in range(1, instruction[2]):
                total += memory[addresses[2 * k + 1]] * memory[addresses[2 * k + 2]]
            result[0] = total
        elif op == Op.LESS:
            result[0] = memory[addresses[1]] < memory[addresses[2]]
        elif op == Op.WHERE:
            result[0] = memory[addresses[2]] if memory[addresses[1]] else memory[addresses[3]]
        elif op == Op.EQUAL:
            result[0] = memory[addresses[1]] == memory[addresses[2]]
        elif op == Op.DIVIDE:
            result[0] = memory[addresses[1]] / memory[addresses[2]]
        elif op == Op.SQRT:
            result[0] = np.sqrt(memory[addresses[1]])
        else:
            one = np.int64(1)
            execute_lanewise(instruction, size, memory, np.int64(0), one, one, memory, key, step_number)
        code_size -= size
        instruction = offset_pointer(instruction, size)


@inner_sum
def _compute_weighted_sum(weights: Any, a: Any, b: Any, lane_count: int) -> Any:
    total = zero = cast_to_element(weights, 0)
    for n in range(lane_count):
        term = weights[n] * a[n] * b[n]
        total += term if weights[n] != 0 else zero
    return total


@inner_sum
def _sum_in_double_precision(values: Any, count: int) -> float:
    total = 0.0
    for n in range(count):
        total += values[n]
    return total


@inner_without_nan
def _find_maximum(values: Any, count: int) -> Any:
    maximum = values[0]
    for n in range(count):
        maximum = values[n] if values[n] > maximum else maximum
    return maximum


@inner
def _resample(weights: Any, offset: float, particle_count: int, ancestors: Any, is_repeat: Any) -> None:
    # Each particle marks where its successor's offspring start; a running maximum fills the other entries.
    for n in range(particle_count):
        ancestors[n] = 0
    cumulative, scale = 0.0, particle_count / _sum_in_double_precision(weights, particle_count)
    for n in range(particle_count - 1):
        cumulative += weights[n]
        position = cumulative * scale + offset
        ancestors[np.int64(position if position < particle_count else particle_count)] = n + 1  # rows are padded
    for n in range(particle_count):
        is_repeat[n] = ancestors[n] == 0
    is_repeat[0], ancestor = 0, np.int32(0)
    for n in range(particle_count):
        ancestor = max(ancestor, np.int32(ancestors[n]))
        ancestors[n] = ancestor


@inner
def execute_collective(
    instruction: Any, code_size: int, memory: Any, particle_count: int, key: Any, step_number: int
) -> None:
    tile_count = -(-particle_count // TILE_SIZE)
    while code_size > 0:
        op, addresses = instruction[0], offset_pointer(instruction, HEADER_SIZE)
        result, partial_results = offset_pointer(memory, addresses[0]), offset_pointer(memory, instruction[2])
        if op == Op.WEIGHTED_SUM:
            result[0] = _sum_in_double_precision(partial_results, tile_count)
        elif op == Op.REDUCE_MAXIMUM:
            result[0] = _find_maximum(partial_results, tile_count)
        else:
            is_repeat, weights = offset_pointer(memory, addresses[1]), offset_pointer(memory, addresses[2])
            _resample(weights, random.generate_uniform(key, step_number), particle_count, result, is_repeat)
        code_size -= instruction[1]
        instruction = offset_pointer(instruction, instruction[1])
