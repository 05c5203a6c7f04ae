"""Read the arrays of MATLAB and NumPy files as columns."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy.io import loadmat

from latentdrift.data.cells import normalise_name
from latentdrift.data.table import reject_wide_matrix, require_table_size
from latentdrift.errors import require

logger = logging.getLogger(__name__)


def read_array_file(path: Path, requested_names: Collection[str], transpose: bool | None = None) -> pd.DataFrame:
    """Each vector is a column. A matrix gives `name_0`, `name_1`, …, or `0`, `1`, … if it is the only array."""
    arrays = {
        name: _orient_array(array, transpose)
        for name, array in _load_arrays(path, requested_names).items()
        if array.ndim in (1, 2) and array.dtype.kind != "c"
    }
    require(arrays, "the file has no real vector or matrix")
    row_count = _select_row_count(arrays, requested_names)
    for name, array in arrays.items():
        if transpose is None and array.ndim == 2 and row_count in array.shape:
            reject_wide_matrix(f"the matrix {name}".rstrip(), *array.shape)
    matrices = {name: array.reshape(row_count, -1) for name, array in arrays.items() if len(array) == row_count}
    require_table_size(row_count, sum(matrix.shape[1] for matrix in matrices.values()))
    columns = {}
    for name, matrix in matrices.items():
        for index, column in enumerate(matrix.T):
            if name and matrix.shape[1] == 1:
                column_name = name
            else:
                column_name = f"{name}_{index}" if len(matrices) > 1 else str(index)
            columns[column_name] = np.array(column, column.dtype.newbyteorder("="))  # pandas needs the native order
    return pd.DataFrame(columns)


def _orient_array(array: np.ndarray, transpose: bool | None) -> np.ndarray:
    """Return `array` with one row for each sample. A single row or column is a vector, unless `transpose` is False."""
    if transpose is not False and 1 in array.shape:
        return array.ravel()
    return array.T if transpose else array


def _load_arrays(path: Path, requested_names: Collection[str]) -> Mapping[str, np.ndarray]:
    match path.suffix.lower():
        case ".npz":
            with np.load(path) as archive:
                return dict(archive)
        case ".npy":
            array = np.load(path, mmap_mode="r")
            return {name: array[name] for name in array.dtype.names} if array.dtype.names else {"": array}
        case _:
            return _shorten_field_names(dict(_flatten_structs(loadmat(path, simplify_cells=True))), requested_names)


def _flatten_structs(variables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    for name, value in variables.items():
        if isinstance(value, dict):
            yield from _flatten_structs(value, f"{prefix}{name}.")
        elif isinstance(value, np.ndarray) and value.size:
            yield prefix + name, value


def _shorten_field_names(arrays: dict[str, np.ndarray], requested_names: Collection[str]) -> dict[str, np.ndarray]:
    """Name `struct.field` as `field`, unless that is ambiguous or the full name is requested."""
    renamed_arrays = {}
    for full_name, array in arrays.items():
        field_name = full_name.rpartition(".")[2]
        homonyms = [name for name in arrays if name.rpartition(".")[2] == field_name]
        require(
            len(homonyms) == 1 or field_name in arrays or not _is_requested(field_name, requested_names),
            f"{field_name!r} is a field of several structs; select one of {homonyms}",
        )
        keeps_full_name = len(homonyms) > 1 or _is_requested(full_name, requested_names)
        renamed_arrays[full_name if keeps_full_name else field_name] = array
    return renamed_arrays


def _is_requested(array_name: str, requested_names: Collection[str]) -> bool:
    """Return whether the array, or a column of it such as `name_0`, is requested."""
    return any(
        normalise_name(array_name) in (normalise_name(name), normalise_name(re.sub(r"_\d+$", "", name)))
        for name in requested_names
    )


def _select_row_count(arrays: Mapping[str, np.ndarray], requested_names: Collection[str]) -> int:
    """Return the length of the requested arrays, or else the most frequent length."""
    lengths = {name: len(array) for name, array in arrays.items()}
    requested_lengths = {name: length for name, length in lengths.items() if _is_requested(name, requested_names)}
    length_counts = Counter((requested_lengths or lengths).values())
    row_count = max(length_counts, key=lambda length: (length_counts[length], length))
    if ignored_lengths := {name: length for name, length in lengths.items() if length != row_count}:
        logger.warning("Ignoring the arrays whose length is not %d: %s", row_count, ignored_lengths)
    return row_count
