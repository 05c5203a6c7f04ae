"""Divide the particles of a batch among Triton programs."""

from typing import NamedTuple

_WARP_SIZE = 32
_MAX_TILE_SIZE = 1024
_MAX_PERCEPTRON_TILE_SIZE = 256  # a tile's hidden layer has to fit in the registers
_MIN_PERCEPTRON_TILE_SIZE = 64  # the rows of one tensor-core instruction
_MAX_WARP_COUNT = 16
_MAX_DENSE_VALUE_COUNT = 8  # per-particle values in the carry, up to which a thread can hold eight particles


class LaunchPlan(NamedTuple):
    tile_size: int  # particles that a program processes at once
    tile_count: int  # for each program; with one tile, the particles stay in registers
    program_count: int  # for each trajectory; several synchronise at every collective instruction
    warp_count: int


def plan_launch(
    particle_count: int, batch_size: int, multiprocessor_count: int, particle_value_count: int, has_perceptron: bool
) -> LaunchPlan:
    """Programs that wait for each other must be co-resident, so there is then at most one for each multiprocessor."""
    max_program_count = max(1, multiprocessor_count // round_up_to_power_of_two(batch_size))
    tile_size = max(_WARP_SIZE, min(round_up_to_power_of_two(particle_count), _MAX_TILE_SIZE))
    if has_perceptron:
        tile_size = max(_MIN_PERCEPTRON_TILE_SIZE, min(tile_size, _MAX_PERCEPTRON_TILE_SIZE))
    total_tile_count = -(-particle_count // tile_size)
    tile_count = -(-total_tile_count // max_program_count)
    # A full device is limited by throughput, and few warps need little synchronisation. Otherwise latency counts.
    is_device_full = batch_size >= 4 * multiprocessor_count and particle_value_count <= _MAX_DENSE_VALUE_COUNT
    particles_per_thread = 1 if has_perceptron else 8 if is_device_full else 2
    warp_count = min(max(tile_size // (_WARP_SIZE * particles_per_thread), 4 if has_perceptron else 1), _MAX_WARP_COUNT)
    return LaunchPlan(tile_size, tile_count, -(-total_tile_count // tile_count), warp_count)


def round_up_to_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
