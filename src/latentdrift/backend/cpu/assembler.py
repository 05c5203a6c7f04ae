"""Lower a traced step to a program for the interpreter: schedule the instructions, allocate memory and encode."""

from collections.abc import Iterator, Sequence
from itertools import count, groupby, product
from typing import NamedTuple

import numpy as np

from latentdrift.backend.cpu.instructions import HEADER_SIZE
from latentdrift.backend.cpu.interpreter import CodeSegment
from latentdrift.backend.cpu.simd import BLOCK_SIZE, TILE_SIZE
from latentdrift.backend.ir import Instruction, IRGraph, Op, TracingError
from latentdrift.backend.program import Record, TracedStep

_CACHE_LINE_SIZE = 16  # numbers, at most
_MAX_MEMORY_SIZE = 2**31  # addresses are int32
# Costs are rough counts of multiplications.
_MIN_PARALLEL_COST = 400_000  # of a segment
_OP_COSTS = {Op.DOT: 2, Op.NORMAL: 40, Op.PERCEPTRON: 1000}
_DEFAULT_OP_COST = 10
_REDUCTION_OPS = Op.WEIGHTED_SUM, Op.REDUCE_MAXIMUM


class MemoryLayout(NamedTuple):
    """A trajectory's memory holds the shared values, one row for each per-particle value, and partial results."""

    addresses: np.ndarray  # of each value
    stride: int  # between rows
    shared_size: int
    partials_address: int
    size: int


class Program(NamedTuple):
    segments: np.ndarray
    code: np.ndarray
    layout: MemoryLayout
    initial_memory: np.ndarray  # the shared part, with its constants
    persistent_size: int  # the prefix of the memory that the next step needs
    step_cost: int


def assemble_program(step: TracedStep, weight_offsets: Sequence[int]) -> Program:
    """`weight_offsets` locates each perceptron in the packed weights."""
    graph = step.graph
    instructions = _schedule_shared_first(graph, step.instructions)
    layout = _allocate_memory(graph, instructions)
    if layout.size >= _MAX_MEMORY_SIZE:
        raise TracingError(f"one trajectory needs {layout.size:,} numbers; the limit is {_MAX_MEMORY_SIZE:,}")
    initial_memory = np.zeros(layout.shared_size)
    initial_memory[layout.addresses[list(graph.constants)]] = list(graph.constants.values())
    initial_memory[layout.addresses[graph.cache_keys]] = np.nan
    persistent_size = max(layout.shared_size, layout.addresses[step.next_carry.values].max(initial=0) + layout.stride)

    segments = _create_copy_segments(CodeSegment.READ, step.inputs, layout)
    code, step_cost = _encode_instructions(graph, instructions, layout, weight_offsets, segments)
    segments += _create_copy_segments(CodeSegment.WRITE, step.outputs, layout)
    padded_code = np.array(code + [0] * HEADER_SIZE, np.int32)
    return Program(np.array(segments, np.int64), padded_code, layout, initial_memory, persistent_size, step_cost)


def _create_copy_segments(segment_type: CodeSegment, record: Record, layout: MemoryLayout) -> list[list[int]]:
    """Outside the memory, a record is its shared values and then its rows. There is at least one segment."""
    shared, rows = record.shared_values, record.particle_values
    segments = [[segment_type, layout.addresses[shared[0]] if shared else 0, len(shared), 0]]
    if rows:
        segments.append([segment_type, layout.addresses[rows[0]], len(rows) * layout.stride, len(shared)])
    return segments


def _schedule_shared_first(graph: IRGraph, instructions: list[Instruction]) -> list[Instruction]:
    """Lengthen the segments. Between collective instructions, no shared value depends on a per-particle one."""

    def is_movable(instruction: Instruction) -> bool:
        return not (instruction.op.is_collective or instruction.op.is_control)

    def is_per_particle(instruction: Instruction) -> bool:
        return is_movable(instruction) and graph.is_per_particle[instruction.results[0]]

    return [item for _, group in groupby(instructions, is_movable) for item in sorted(group, key=is_per_particle)]


def _allocate_memory(graph: IRGraph, instructions: list[Instruction]) -> MemoryLayout:
    """A row is reused after the last use of its value, unless that value belongs to a region."""
    is_per_particle = graph.is_per_particle
    pinned_values = (value for region in graph.regions for value in region if is_per_particle[value])
    rows = {value: row for row, value in enumerate(pinned_values)}
    pinned_count = row_count = len(rows)
    last_uses = {
        value: index for index, (_, results, operands, _) in enumerate(instructions) for value in operands + results
    }
    free_rows: list[int] = []
    for index, (_, results, operands, _) in enumerate(instructions):
        for value in results:
            if is_per_particle[value] and value not in rows:
                rows[value], row_count = (free_rows.pop(), row_count) if free_rows else (row_count, row_count + 1)
        for value in dict.fromkeys(results + operands):
            if is_per_particle[value] and last_uses[value] == index and rows[value] >= pinned_count:
                free_rows.append(rows[value])

    is_shared = ~np.array(is_per_particle)
    addresses = np.cumsum(is_shared) - 1  # the values of a region are consecutive, so they stay contiguous
    shared_size = -(-int(is_shared.sum()) // _CACHE_LINE_SIZE) * _CACHE_LINE_SIZE
    # An odd number of cache lines between rows keeps them from mapping to the same cache sets.
    stride = -(-graph.particle_count // (2 * BLOCK_SIZE)) * 2 * BLOCK_SIZE + _CACHE_LINE_SIZE
    addresses[list(rows)] = shared_size + stride * np.array(list(rows.values()), np.int64)
    partials_address = shared_size + stride * row_count
    runs = groupby(instructions, lambda instruction: instruction.op in _REDUCTION_OPS)
    max_reduction_count = max((len([*run]) for is_reduction, run in runs if is_reduction), default=0)
    partials_size = -(-max_reduction_count * _count_tiles(graph) // _CACHE_LINE_SIZE) * _CACHE_LINE_SIZE
    return MemoryLayout(addresses, stride, shared_size, partials_address, partials_address + partials_size)


def _count_tiles(graph: IRGraph) -> int:
    return -(-graph.particle_count // TILE_SIZE)


def _assign_segment_types(
    graph: IRGraph, instructions: list[Instruction], partials_address: int
) -> Iterator[tuple[CodeSegment | None, Instruction]]:
    """Control instructions have no type. A reduction gets the address of its partial results as an attribute."""
    barrier = None, Instruction(Op.BARRIER)
    for is_reduction, run in groupby(instructions, lambda instruction: instruction.op in _REDUCTION_OPS):
        if is_reduction:
            addresses = count(partials_address, _count_tiles(graph))
            reductions = [instruction._replace(attributes=(next(addresses),)) for instruction in run]
            yield from product((CodeSegment.LANEWISE, CodeSegment.COLLECTIVE), reductions)
            continue
        for instruction in run:
            if instruction.op.is_control:
                yield None, instruction
            elif instruction.op is Op.RESAMPLE:
                yield CodeSegment.COLLECTIVE, instruction
            elif instruction.op is Op.GATHER:  # it reads other tiles
                yield from (barrier, (CodeSegment.LANEWISE, instruction), barrier)
            else:
                is_per_particle = graph.is_per_particle[instruction.results[0]]
                yield CodeSegment.LANEWISE if is_per_particle else CodeSegment.SHARED, instruction


def _encode_instructions(
    graph: IRGraph,
    instructions: list[Instruction],
    layout: MemoryLayout,
    weight_offsets: Sequence[int],
    segments: list[list[int]],
) -> tuple[list[int], int]:
    """Append to `segments`, and return their code and the cost of a step."""
    code: list[int] = []
    open_jumps: list[list[int]] = []
    step_cost, addresses = 0, layout.addresses.tolist()
    typed_instructions = _assign_segment_types(graph, instructions, layout.partials_address)
    for segment_type, group in groupby(typed_instructions, lambda pair: pair[0]):
        start, cost = len(code), 0
        for _, (op, results, operands, attributes) in group:
            if op is Op.IF:
                segments.append([CodeSegment.JUMP_UNLESS, addresses[operands[0]], 0, 0])
                open_jumps.append(segments[-1])
            elif op is Op.END_IF:
                open_jumps.pop()[2] = len(segments)
            elif op is Op.CALL:
                segments.append([CodeSegment.CALL, attributes[0], 0, 0])
            elif op is not Op.BARRIER:
                if op is Op.DOT:
                    operands, attributes = _sort_products(graph, operands)
                elif op in (Op.MAXIMUM, Op.MINIMUM):
                    attributes = (not graph.is_per_particle[operands[1]],)
                elif op is Op.PERCEPTRON:
                    attributes = weight_offsets[attributes[0]], len(results)
                code += [op, HEADER_SIZE + len(results) + len(operands), *(*attributes, 0, 0, 0)[:3]]
                code += [addresses[value] for value in results + operands]
                cost += _OP_COSTS.get(op, _DEFAULT_OP_COST) + len(operands) // 2
        if segment_type is not None:
            cost *= graph.particle_count if segment_type is CodeSegment.LANEWISE else BLOCK_SIZE
            is_parallel = segment_type is CodeSegment.LANEWISE and cost > _MIN_PARALLEL_COST
            segments.append([CodeSegment.PARALLEL if is_parallel else segment_type, start, len(code) - start, 0])
            step_cost += cost
    return code, step_cost


def _sort_products(graph: IRGraph, operands: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the products with two, one and no shared factors, shared factor first, and the count of each."""
    is_per_particle = graph.is_per_particle
    groups: tuple[list[int], ...] = [], [], []
    for a, b in zip(operands[::2], operands[1::2], strict=True):
        groups[is_per_particle[a] + is_per_particle[b]].extend((b, a) if is_per_particle[a] else (a, b))
    return (*groups[0], *groups[1], *groups[2]), tuple(len(group) // 2 for group in groups)
