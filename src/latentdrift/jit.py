"""Numba decorators. Kernels are compiled on first use and cached on disk under a hash of their sources."""

import ast
import hashlib
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from platformdirs import user_cache_path

# NaN and infinity keep their IEEE semantics, since they mark missing observations and zero-weight particles.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "nsz"}, "error_model": "numpy", "nogil": True}
_REASSOCIATING_OPTIONS = _OPTIONS | {"fastmath": {"contract", "nsz", "reassoc"}}  # a sum can vectorise
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # halves the compilation time

# Functions with these decorators can be called from compiled code only.
inner = numba.njit(**_OPTIONS, **_NO_WRAPPERS)
inline = numba.njit(forceinline=True, **_OPTIONS, **_NO_WRAPPERS)
inner_sum = numba.njit(**_REASSOCIATING_OPTIONS, **_NO_WRAPPERS)
# It cannot allocate or return an array, and so needs no reference counting, which can exceed a short loop's time.
inner_in_place = numba.njit(_nrt=False, **_REASSOCIATING_OPTIONS, **_NO_WRAPPERS)
inline_in_place = numba.njit(_nrt=False, forceinline=True, **_REASSOCIATING_OPTIONS, **_NO_WRAPPERS)
inner_without_nan = numba.njit(fastmath={"nnan", "nsz", "reassoc"}, **_NO_WRAPPERS)  # a maximum can vectorise
inner_threaded = numba.njit(parallel=True, **_OPTIONS, **_NO_WRAPPERS)


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` for calls from Python. It is not cached if the cache directory is read-only."""
    cache_root = Path(numba.config.CACHE_DIR or user_cache_path("latentdrift"))
    cache_directory = cache_root / f"kernels-{hash_sources(function.__module__)}"
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        is_cached = False
    else:
        is_cached = os.access(cache_directory, os.W_OK)
    configured_directory, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache_directory)
    try:
        return numba.njit(cache=is_cached, **_REASSOCIATING_OPTIONS)(function)  # the decorator reads CACHE_DIR
    finally:
        numba.config.CACHE_DIR = configured_directory


@cache
def hash_sources(module_name: str) -> str:
    """Hash a module and the package modules that it imports, transitively. Numba checks the first file only."""
    source = Path(sys.modules[module_name].__file__ or "").read_bytes()
    digest = hashlib.sha256(source)
    for node in ast.parse(source).body:
        if not isinstance(node, ast.ImportFrom) or node.is_lazy:  # compiled code cannot use a lazy import
            continue
        if node.module and node.module.startswith(f"{__package__}."):
            for alias in node.names:
                submodule_name = f"{node.module}.{alias.name}"
                digest.update(hash_sources(submodule_name if submodule_name in sys.modules else node.module).encode())
    return digest.hexdigest()[:16]
