"""The layout of a record in device memory: its shared values, and then one row for each per-particle value."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentdrift.backend.program import Record
from latentdrift.backend.tracer import TracedTensor
from latentdrift.backend.trees import iterate_leaves, map_leaves


def get_record_size(record: Record, particle_count: int) -> int:
    return len(record.shared_values) + particle_count * len(record.particle_values)


@dataclass(frozen=True)
class _Leaf:
    start: int
    shape: tuple[int, ...]  # [1 or N, …]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def get_view(self, buffer: Tensor) -> Tensor:
        shape, strides = (*buffer.shape[:-1], *self.shape), (*buffer.stride()[:-1], *self.strides)
        return buffer.as_strided(shape, strides, int(buffer.storage_offset()) + self.start)

    def read_tensor(self, buffer: Tensor) -> Tensor:
        view = self.get_view(buffer)
        return view if self.dtype.is_floating_point else view.to(self.dtype)


@dataclass(frozen=True)
class RecordLayout:
    leaves: Any  # the record's tree
    size: int

    @classmethod
    def from_record(cls, record: Record, particle_count: int) -> RecordLayout:
        ends = [0, len(record.shared_values)]  # of the shared values and of the rows so far

        def locate_leaf(tensor: TracedTensor) -> _Leaf:
            start, shape = ends[tensor.is_per_particle], tensor.shape[1:]
            ends[tensor.is_per_particle] += shape.numel()
            strides = [shape[0] * math.prod(shape[axis + 1 :]) for axis in range(1, len(shape))]
            return _Leaf(start, tuple(shape), (1, *strides), tensor.dtype)

        return cls(map_leaves(locate_leaf, record.tree), get_record_size(record, particle_count))

    def __call__(self, buffer: Tensor) -> Any:
        """Return the tree of tensors [..., 1 or N, …] that `buffer` [..., size] holds."""
        return map_leaves(lambda leaf: leaf.read_tensor(buffer), self.leaves)

    def pack_tree(self, tree: Any, leading_shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return a buffer [*leading_shape, size]. NumPy arrays alone are packed on the host, and uploaded at once."""
        arrays = list(iterate_leaves(tree))
        is_on_host = all(isinstance(array, np.ndarray) for array in arrays)
        buffer = torch.empty(*leading_shape, max(1, self.size), dtype=dtype, device="cpu" if is_on_host else device)
        for leaf, array in zip(iterate_leaves(self.leaves), arrays, strict=True):
            if math.prod(leaf.shape):
                leaf.get_view(buffer).copy_(torch.tensor(array) if isinstance(array, np.ndarray) else array)
        return buffer.to(device)
