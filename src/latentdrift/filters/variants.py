"""Filters of the same kind for a model that is derived from a learned one."""

import copy
from collections.abc import Callable
from weakref import WeakKeyDictionary

from latentdrift.filters.base import Filter
from latentdrift.models.calls import ModelCalls
from latentdrift.models.neural import NeuralModel

type ModelTransform = Callable[[NeuralModel], NeuralModel]

_cache: WeakKeyDictionary[ModelCalls, dict[ModelTransform, Filter]] = WeakKeyDictionary()


def get_filter_variant(filter: Filter, transform: ModelTransform) -> Filter:
    """Return the filter of `transform(filter.model)`. It stays compiled until `filter.model` changes."""
    filter.refresh_model()
    assert isinstance(filter.model, NeuralModel)
    variants = _cache.setdefault(filter.calls, {})
    if transform not in variants:
        variant = copy.copy(filter)
        variant.model = transform(filter.model)
        variant.prepare_model()
        variants[transform] = variant
    return variants[transform]
