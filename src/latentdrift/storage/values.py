"""Convert values to and from the types that `torch.load(weights_only=True)` accepts."""

import os
from collections.abc import Mapping, Sequence, Set
from pathlib import Path, PurePath
from typing import Any

lazy import numpy as np
lazy import torch

from latentdrift.errors import LatentDriftError

# An array or a path is stored as a dictionary with one of these as its only key.
_ARRAY_TAG = "__ndarray__"
_PATH_TAG = "__path__"


def encode_value(value: Any, location: str) -> Any:
    """Return a storable copy of `value`. `location` names it in the error for an unsupported type."""
    match value:
        case None | bool() | torch.dtype() | torch.device():
            return value
        case torch.nn.Parameter():
            return torch.nn.Parameter(value.detach().cpu(), value.requires_grad)
        case torch.Tensor():
            return value.detach().cpu()
        case np.ndarray() if type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.char not in "gG":
            return {_ARRAY_TAG: torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))}
        case np.ndarray() if value.dtype.kind in "UTO":
            return encode_value(value.tolist(), location)
        case np.bool_():
            return bool(value)
        case int() | np.integer() if not isinstance(value, np.timedelta64):
            return int(value)
        case float() | np.floating():
            return float(value)
        case complex() | np.complexfloating():
            return complex(value)
        case str():
            return str.__str__(value)  # a subclass may override `__str__`
        case bytes():
            return bytes(value)
        case PurePath():
            return {_PATH_TAG: os.fspath(value)}
        case Mapping():
            return {
                _encode_key(key, location): encode_value(item, f"{location}[{key!r}]") for key, item in value.items()
            }
        case Set():
            return {_encode_key(key, location) for key in value}
        case Sequence():
            items = [encode_value(item, f"{location}[{index}]") for index, item in enumerate(value)]
            return tuple(items) if isinstance(value, tuple) else items
    raise LatentDriftError(
        f"{location} has the unsupported type {type(value).__name__}; "
        "use numbers, strings, paths, arrays, tensors, and lists or dictionaries of them"
    )


def decode_value(value: Any) -> Any:
    """Invert `encode_value`."""
    match value:
        case dict() if value.keys() == {_ARRAY_TAG}:
            return value[_ARRAY_TAG].numpy()
        case dict() if value.keys() == {_PATH_TAG}:
            return Path(value[_PATH_TAG])
        case dict():
            return {key: decode_value(item) for key, item in value.items()}
        case list():
            return [decode_value(item) for item in value]
        case tuple():
            return tuple(decode_value(item) for item in value)
    return value


def _encode_key(key: Any, location: str) -> Any:
    encoded_key = encode_value(key, f"a key of {location}")
    try:
        hash(encoded_key)
    except TypeError:
        raise LatentDriftError(f"{location} has the key {key!r}; use strings or numbers as keys") from None
    return encoded_key
