"""Detect that a model has changed since its values were compiled into a step."""

from collections.abc import Iterable
from itertools import chain
from operator import is_
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_MAX_DEPTH = 4  # of containers and objects inside one module
_LIBRARY_NAMES = ("abc", "builtins", "latentdrift", "torch")
_UNUSED_MODULE_ATTRIBUTES = vars(nn.Module()).keys() - {
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
}


class Snapshot:
    """The identity of every attribute that is reachable from the roots, and the contents of every array among them.

    A tensor's version counter would be cheaper to check, but it misses writes through `.data` and NumPy views.
    """

    def __init__(self, *roots: Any) -> None:
        self._containers: list[Iterable[Any]] = []  # live views
        self.tensors: list[Tensor] = []
        self._arrays: list[np.ndarray] = []
        visited: set[int] = set()
        for root in roots:
            self._visit(root, 0, visited)
        self._arrays += [tensor.detach().numpy() for tensor in self.tensors if tensor.is_cpu]
        self._device_tensors = [tensor for tensor in self.tensors if not tensor.is_cpu]
        self._attributes, self._contents = list(chain.from_iterable(self._containers)), self._read_contents()

    def is_current(self) -> bool:
        attributes = list(chain.from_iterable(self._containers))
        has_same_attributes = len(attributes) == len(self._attributes) and all(
            map(is_, attributes, self._attributes, strict=True)
        )
        return has_same_attributes and self._read_contents() == self._contents

    def _read_contents(self) -> list[Any]:
        contents = [*map(Tensor.data_ptr, self.tensors), *map(np.ndarray.tobytes, self._arrays)]
        if self._device_tensors:
            flat_tensors = [tensor.detach().flatten().double() for tensor in self._device_tensors]
            contents.append(torch.cat(flat_tensors).numpy(force=True).tobytes())
        return contents

    def _visit(self, value: Any, depth: int, visited: set[int]) -> None:
        if id(value) in visited or isinstance(value, type | FunctionType | MethodType | ModuleType):
            return
        visited.add(id(value))
        if isinstance(value, Tensor):
            if value.layout is torch.strided:
                self.tensors.append(value)
            return
        if isinstance(value, np.ndarray):
            self._arrays.append(value)
            return
        if isinstance(value, nn.Module):
            depth = 0
            own_classes = [cls for cls in type(value).__mro__ if cls.__module__.partition(".")[0] not in _LIBRARY_NAMES]
            self._containers += [vars(cls).values() for cls in own_classes if id(cls) not in visited]
            visited.update(map(id, own_classes))
            visited.update(id(vars(value)[name]) for name in _UNUSED_MODULE_ATTRIBUTES)
        children = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", None)
        if children is not None and depth < _MAX_DEPTH:
            self._containers.append(children.values() if isinstance(children, dict) else children)
            for child in list(self._containers[-1]):
                self._visit(child, depth + 1, visited)
