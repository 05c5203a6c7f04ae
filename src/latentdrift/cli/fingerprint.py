"""Identify everything that a job's results depend on: settings, input files and source code."""

import ast
import hashlib
import json
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from site import getsitepackages, getusersitepackages
from typing import Any

from latentdrift.cli.overrides import is_path_setting
lazy from latentdrift.storage.run_directory import hash_file


def compute_fingerprint(config: Mapping[str, Any], input_digests: Iterable[str], code_digests: dict[str, str]) -> str:
    return _hash_json([{**config, "logger": None}, list(input_digests), code_digests])


def compute_input_digests(config: Mapping[str, Any], input_files: list[Path]) -> dict[str, str]:
    """Return a digest of each file, and one of the set of files that the path settings select."""
    file_digests = {f"file {path.resolve()}": hash_file(path) for path in input_files}
    path_settings = [f"{key}={value}" for key, value in iterate_path_settings(config)]
    return file_digests | {f"files of {' '.join(path_settings)}": _hash_json(list(file_digests.values()))}


def compute_code_digests(config: Mapping[str, Any]) -> dict[str, str]:
    """Hash latentdrift, the module or installed package of each `_target_`, and the local modules that it imports.

    Imports are found in the source, so that those inside functions count too, and no module is executed.
    """
    targets = [str(value) for key, value in _iterate_settings(config) if key.endswith("_target_")]
    pending_names = [target.replace(":", ".") for target in targets]
    package_names = {"latentdrift"} | {name.partition(".")[0] for name in pending_names if not _is_local(name)}
    digests = {f"package {name}": _hash_package(name) for name in sorted(package_names - sys.stdlib_module_names)}
    while pending_names:
        for module_name, path in _find_local_modules(pending_names.pop()):
            if f"module {module_name}" not in digests:
                digests[f"module {module_name}"] = hashlib.sha256(_read_source(path)).hexdigest()
                pending_names += _list_imported_names(module_name, path)
    return digests


def iterate_path_settings(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((key, value) for key, value in _iterate_settings(config) if value and is_path_setting(key))


def clear_source_cache() -> None:
    _read_source.cache_clear()
    _hash_package.cache_clear()


def _iterate_settings(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each scalar with its dotted key. The elements of a list share the list's key."""
    if isinstance(node, Mapping):
        for name, child in node.items():
            yield from _iterate_settings(child, f"{key}.{name}".removeprefix("."))
    elif isinstance(node, list):
        for child in node:
            yield from _iterate_settings(child, key)
    else:
        yield key, node


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@cache
def _read_source(path: Path) -> bytes:
    """Cached, because a sweep goes on executing the source that it imported, even if the file is then edited."""
    return path.read_bytes()


@cache
def _hash_package(name: str) -> str:
    source_paths = _list_source_paths(_find_top_level_spec(name))
    file_paths = [file for path in source_paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    return _hash_json([hash_file(path) for path in file_paths])


def _find_top_level_spec(dotted_name: str) -> ModuleSpec | None:
    with suppress(ValueError):  # an empty name, or `__main__`
        return find_spec(dotted_name.partition(".")[0])
    return None


def _list_source_paths(spec: ModuleSpec | None) -> list[Path]:
    """Return a package's directories, or a module's file."""
    if spec is None:
        return []
    if spec.submodule_search_locations is not None:
        return [Path(directory) for directory in spec.submodule_search_locations]
    return [Path(spec.origin)] if spec.has_location and spec.origin else []


def _is_local(dotted_name: str) -> bool:
    """Return whether the name belongs to neither latentdrift, the standard library nor an installed package."""
    if dotted_name.partition(".")[0] == "latentdrift":
        return False
    library_directories = [sysconfig.get_path("stdlib"), getusersitepackages()]
    library_directories += [directory for directory in getsitepackages() if directory != sys.prefix]
    return any(
        not any(path.is_relative_to(directory) for directory in library_directories)
        for path in _list_source_paths(_find_top_level_spec(dotted_name))
    )


def _find_local_modules(dotted_name: str) -> Iterator[tuple[str, Path]]:
    """Yield the name and the file of each local module along `dotted_name`, which may end in attributes."""
    if not _is_local(dotted_name):
        return
    parts = dotted_name.split(".")
    spec = _find_top_level_spec(dotted_name)
    for depth in range(1, len(parts) + 1):
        if spec is None:
            return
        if spec.has_location and spec.origin:  # a namespace package has no file
            yield ".".join(parts[:depth]), Path(spec.origin)
        if depth == len(parts) or spec.submodule_search_locations is None:
            return
        spec = PathFinder.find_spec(parts[depth], list(spec.submodule_search_locations))


def _list_imported_names(module_name: str, path: Path) -> list[str]:
    try:
        tree = ast.parse(_read_source(path))
    except SyntaxError:  # an extension module, or an error that the import will report
        return []
    package_name = module_name if path.stem == "__init__" else module_name.rpartition(".")[0]
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside a package
                parent_name = resolve_name("." * node.level + (node.module or ""), package_name)
                names += [f"{parent_name}.{alias.name}" for alias in node.names]
    return names
