"""Counter-based random numbers: a function of a trajectory's key, the step number, the stream and the particle.

They depend neither on the backend, nor on threads, nor on the other trajectories of the batch.
"""

import math
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from latentdrift.backend.cpu.random import generate_normals, generate_uniforms
from latentdrift.backend.ir import Op
from latentdrift.backend.splitmix import INCREMENT, MULTIPLIERS, RESAMPLING_STREAM, SHIFTS, STREAM_COUNT
from latentdrift.backend.tracer import TracedTensor, build_tensor


class RandomStream(IntEnum):
    """The samples of one step are independent if their streams differ."""

    PROCESS, INPUT, PRIOR, JITTER, SENSORS, BACKWARD, PLANNING = range(7)


class RandomSource:
    def __init__(self, keys: np.ndarray, step_numbers: np.ndarray | int) -> None:
        """`keys` and `step_numbers` have one entry for each trajectory."""
        self.keys, self.step_numbers = keys, np.full(len(keys), step_numbers, np.int64)

    def draw_normal(self, like: Tensor, stream: int = RandomStream.PROCESS) -> Tensor:
        """Return standard normal samples with the shape [B, N, D], dtype and device of `like`."""
        if not 0 <= stream < RESAMPLING_STREAM:
            raise ValueError(f"stream={stream} would repeat other samples; it must be below {RESAMPLING_STREAM}")
        _, particle_count, size = like.shape
        pair_count = (size + 1) // 2
        if isinstance(like, TracedTensor):
            pairs = (like.graph.emit(Op.NORMAL, (), like.is_per_particle, (stream, k), 2) for k in range(pair_count))
            return build_tensor(like.graph, [value for pair in pairs for value in pair][:size], like.shape)
        if like.is_cpu:  # about ten times as fast as the same in torch
            arguments = self.keys, self.step_numbers, int(stream), particle_count, pair_count
            samples = torch.from_numpy(generate_normals(*arguments))
        else:
            samples = self.generate_normals_in_torch(stream, particle_count, pair_count, like.device)
        return samples[:, :size].mT.to(like.dtype)

    def draw_resampling_offsets(self) -> np.ndarray:
        """Return one uniform sample in [0, 1) for each trajectory."""
        return generate_uniforms(self.keys, self.step_numbers)

    def generate_normals_in_torch(
        self, stream: int, particle_count: int, pair_count: int, device: torch.device
    ) -> Tensor:
        """Return [B, 2 × pair_count, particle_count], by the Box–Muller transform."""
        keys = _generate_bits(
            torch.from_numpy(self.keys.view(np.int64)), torch.from_numpy(self.step_numbers * STREAM_COUNT + stream)
        )
        keys = _generate_bits(keys[:, None], torch.arange(pair_count)).to(device)
        bits = _generate_bits(keys[..., None], torch.arange(particle_count, device=device))
        radius = (2 * ((_shift_right(bits, 33).float() + 0.5) * 2.0**-31).log()).abs().sqrt()
        angle = bits.int().float() * (math.pi * 2.0**-31)
        return torch.stack([radius * angle.sin(), radius * angle.cos()], 2).flatten(1, 2)


def draw_trajectory_keys(generator: torch.Generator, count: int) -> np.ndarray:
    seed = torch.randint(2**62, (), generator=generator, device=generator.device).item()
    return np.random.SeedSequence(int(seed)).generate_state(count, np.uint64)


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    """The logical shift. torch has no arithmetic on uint64, so the bits are held in int64."""
    return (bits >> shift) & ((1 << (64 - shift)) - 1)


def _generate_bits(keys: Tensor, counters: Tensor) -> Tensor:
    bits = keys + (counters + 1) * (INCREMENT - 2**64)
    for shift, multiplier in zip(SHIFTS, MULTIPLIERS, strict=False):
        bits = (bits ^ _shift_right(bits, shift)) * (multiplier - 2**64)
    return bits ^ _shift_right(bits, SHIFTS[-1])
