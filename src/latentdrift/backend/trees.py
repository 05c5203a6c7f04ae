"""Nested tuples, named or not, whose leaves are tensors. None is an empty subtree."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

type Array = np.ndarray | Tensor


def map_leaves(function: Callable[..., Any], tree: Any, *other_trees: Any) -> Any:
    """Apply `function` to the corresponding leaves of trees that have the same structure."""
    if not isinstance(tree, tuple):
        return None if tree is None else function(tree, *other_trees)
    if other_trees:
        children = [map_leaves(function, *subtrees) for subtrees in zip(tree, *other_trees, strict=True)]
    else:  # a live step maps over several trees, so leaves skip the recursive call
        children = [
            None if child is None else map_leaves(function, child) if isinstance(child, tuple) else function(child)
            for child in tree
        ]
    return tuple.__new__(type(tree), children)


def iterate_leaves(tree: Any) -> Iterator[Any]:
    for child in tree if isinstance(tree, tuple) else [tree]:
        if isinstance(child, tuple):
            yield from iterate_leaves(child)
        elif child is not None:
            yield child


def convert_to_numpy(array: Array) -> np.ndarray:
    return array if type(array) is np.ndarray or not isinstance(array, Tensor) else array.numpy(force=True)
