"""A CUDA device without a GPU. Its tensors are CPU tensors with marked storages, and it enforces CUDA's device rules.

It finds code that mixes devices, or that converts a device tensor to NumPy without copying it to the host.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

_launch_interpreter = GridExecutor.__call__

CUDA = torch.device("cuda", 0)
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_ACCEPTS_MIXED_DEVICES = {"_has_compatible_shallow_copy_type", "__set__", "__deepcopy__", "expand_as", "backward"}


def _get_storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # a batched gradient has no storage
        return SimpleNamespace(is_on_device=True)


def _is_on_device(tensor):
    return getattr(_get_storage(tensor), "is_on_device", False)


def _find_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if type(leaf) in _PLAIN_TYPES]


def _mark_tensors(tree):
    for tensor in _find_tensors(tree):
        _get_storage(tensor).is_on_device = True
    return tree


def _move_tensor(tensor, *arguments, copy=False, **options):
    device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
    was_on_device = _is_on_device(tensor)
    is_on_device = was_on_device if device is None else device.type == "cuda"
    if arguments and isinstance(arguments[0], Tensor):
        is_on_device = _is_on_device(arguments[0])
    result = tensor.to(dtype or tensor.dtype, copy=copy or is_on_device != was_on_device)
    return _mark_tensors(result) if is_on_device else result


class _SimulatedDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), function.__name__
        if traced_types := [type_ for type_ in types if type_ not in _PLAIN_TYPES]:
            with self:  # their rules call torch too
                results = (type_.__torch_function__(function, types, arguments, options) for type_ in traced_types)
                return next(result for result in results if result is not NotImplemented)
        if name == "__get__" and function.__self__.__name__ in _PROPERTIES and _is_on_device(arguments[0]):
            return _PROPERTIES[function.__self__.__name__]
        if name in ("to", "cpu", "type_as"):
            return _move_tensor(*arguments, *["cpu"] * (name == "cpu"), **options)
        if name in ("_parse_to", "copy_"):
            return function(*arguments, **options)
        tensors = _find_tensors((arguments, options))
        is_on_device = any(map(_is_on_device, tensors))
        if is_on_device and name in ("numpy", "__array__"):
            assert options.get("force"), "a CUDA tensor cannot be converted to NumPy"
            return arguments[0].detach().numpy().copy()
        options.pop("pin_memory", None)
        if options.get("device") is not None:
            was_on_device, is_on_device = is_on_device, torch.device(options["device"]).type == "cuda"
            assert not (is_on_device and options.get("generator")), f"{name} got a CPU generator for a CUDA tensor"
            result = function(*arguments, **options | {"device": "cpu"})
            if name in ("as_tensor", "asarray") and is_on_device != was_on_device:
                result = result.clone()
            return _mark_tensors(result) if is_on_device else result
        if is_on_device and name not in _ACCEPTS_MIXED_DEVICES:
            # A device tensor takes indices, and operands without axes, from the host.
            operands = _find_tensors((arguments[:1], arguments[2:])) if name.endswith("etitem__") else tensors
            if name == "__setitem__" and _is_on_device(arguments[0]):
                operands = []
            assert all(_is_on_device(t) or t.ndim == 0 for t in operands), f"{name} got tensors on CUDA and the CPU"
            assert options.get("generator") is None, f"{name} got a CPU generator for a CUDA tensor"
        result = function(*arguments, **options)
        return _mark_tensors(result) if is_on_device else result


def _launch_on_host(interpreter, *arguments, **options):
    with torch._C.DisableTorchFunction():
        assert all(map(_is_on_device, _find_tensors(arguments))), "a Triton kernel got a CPU tensor"
        return _launch_interpreter(interpreter, *arguments, **options)


@contextmanager
def simulate_cuda():
    replacements = {
        "triton.runtime.interpreter.GridExecutor.__call__": _launch_on_host,
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.device_count": lambda: 1,
        "torch.cuda.set_device": lambda _: None,
        "torch.cuda.device": lambda _: nullcontext(),
        "torch.accelerator.current_accelerator": lambda **_: None,
        "torch.cuda.get_rng_state_all": list,
        "pytorch_lightning.accelerators.cuda._check_cuda_matmul_precision": lambda _: None,
        "pytorch_lightning.accelerators.cuda._clear_cuda_memory": lambda: None,
    }
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        stack.enter_context(_SimulatedDevice())
        yield
