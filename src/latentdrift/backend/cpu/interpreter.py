"""Execute a program on one trajectory at a time, so that its particles stay in the cache."""

from enum import IntEnum, auto
from typing import Any

import numpy as np
from numba import prange

from latentdrift.backend.cpu.instructions import execute_collective, execute_lanewise, execute_shared
from latentdrift.backend.cpu.simd import BLOCK_SIZE, TILE_SIZE, offset_pointer
from latentdrift.jit import compile_kernel, inner, inner_threaded

FINISHED = 2**62  # the program counter of a trajectory that has taken all its steps


class CodeSegment(IntEnum):
    """A program is a table of segments. Each has this type and three arguments."""

    SHARED = auto()  # the start and the size of its code
    LANEWISE = auto()
    PARALLEL = auto()  # lanewise, with enough work to divide among threads
    COLLECTIVE = auto()
    JUMP_UNLESS = auto()  # the address of a condition, and the index of the segment to jump to
    CALL = auto()  # the index of the function that Python has to call
    READ = auto()  # an address, a size, and the offset in the step's inputs
    WRITE = auto()  # an address, a size, and the offset in the step's outputs


@inner
def _execute_tile(
    code: Any, code_size: int, memory: Any, tile: int, particle_count: int, weights: Any, key: Any, step_number: int
) -> None:
    first_lane = tile * TILE_SIZE
    active_count = min(TILE_SIZE, particle_count - first_lane)
    lane_count = -(-active_count // BLOCK_SIZE) * BLOCK_SIZE
    execute_lanewise(code, code_size, memory, first_lane, active_count, lane_count, weights, key, step_number)


@inner_threaded
def _execute_in_parallel(
    code: np.ndarray, memory: np.ndarray, particle_count: int, weights: np.ndarray, key: Any, step_number: int
) -> None:
    for tile in prange(-(-particle_count // TILE_SIZE)):
        code_pointer, memory_pointer = offset_pointer(code, 0), offset_pointer(memory, 0)
        weight_pointer = offset_pointer(weights, 0)
        _execute_tile(
            code_pointer, len(code), memory_pointer, np.int64(tile), particle_count, weight_pointer, key, step_number
        )


@inner
def _copy(source: Any, target: Any, size: int) -> None:
    for k in range(size):
        target[k] = source[k]


@compile_kernel
def execute_program(
    segments: np.ndarray,
    code: np.ndarray,
    particle_count: int,
    weight_sets: np.ndarray,
    memories: np.ndarray,
    inputs: np.ndarray,
    outputs: np.ndarray,
    keys: np.ndarray,
    step_numbers: np.ndarray,
    lengths: np.ndarray,
    reverse: bool,
    program_counters: np.ndarray,
    trajectory_indices: np.ndarray,
    use_threads: bool,
) -> None:
    """Run each of the given trajectories to its last step, or to its next CALL segment.

    A program counter is the number of finished steps times the number of segments, plus the segment's index.
    """
    for b in trajectory_indices:
        finished_count, index = divmod(program_counters[b], len(segments))
        memory, key, weight_set = offset_pointer(memories, b * memories.shape[1]), keys[b], b % len(weight_sets)
        weights = offset_pointer(weight_sets, weight_set * weight_sets.shape[1])
        while finished_count < lengths[b] and segments[index, 0] != CodeSegment.CALL:
            step = lengths[b] - 1 - finished_count if reverse else finished_count
            segment_type, start, size, offset = (
                segments[index, 0],
                segments[index, 1],
                segments[index, 2],
                segments[index, 3],
            )
            segment_code, step_number, row = offset_pointer(code, start), step_numbers[step, b], step * len(keys) + b
            index += 1
            if segment_type == CodeSegment.SHARED:
                execute_shared(segment_code, size, memory, key, step_number)
            elif segment_type == CodeSegment.PARALLEL and use_threads:
                _execute_in_parallel(
                    code[start : start + size], memories[b], particle_count, weight_sets[weight_set], key, step_number
                )
            elif segment_type == CodeSegment.LANEWISE or segment_type == CodeSegment.PARALLEL:
                for tile in range(-(-particle_count // TILE_SIZE)):
                    _execute_tile(segment_code, size, memory, tile, particle_count, weights, key, step_number)
            elif segment_type == CodeSegment.COLLECTIVE:
                execute_collective(segment_code, size, memory, particle_count, key, step_number)
            elif segment_type == CodeSegment.JUMP_UNLESS:
                index = index if memory[start] else size
            elif segment_type == CodeSegment.READ:
                _copy(offset_pointer(inputs, row * inputs.shape[2] + offset), offset_pointer(memory, start), size)
            else:
                _copy(offset_pointer(memory, start), offset_pointer(outputs, row * outputs.shape[2] + offset), size)
            if index == len(segments):
                finished_count, index = finished_count + 1, 0
        program_counters[b] = finished_count * len(segments) + index if finished_count < lengths[b] else FINISHED
