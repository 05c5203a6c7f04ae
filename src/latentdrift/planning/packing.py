"""Named columns of one array. A scan copies each array to the device separately, so one array is faster than many."""

from itertools import accumulate
from typing import Any

import numpy as np

from latentdrift.backend import Array


class PackedArray[Fields: tuple]:
    def __init__(self, leading_shape: tuple[int, ...], sizes: Fields, dtype: np.dtype) -> None:
        """`sizes` is a named tuple with each field's number of columns. A field with 0 columns is None."""
        self._fields_class: Any = type(sizes)
        self._slices = [
            slice(end - size, end) if size else None for size, end in zip(sizes, accumulate(sizes), strict=True)
        ]
        self.array = np.zeros((*leading_shape, sum(sizes)), dtype)
        self.fields = self.split_columns(self.array)

    def split_columns(self, values: Array) -> Fields:
        """Return views of `values`, which has the columns of `array`."""
        return self._fields_class(*(columns and values[..., columns] for columns in self._slices))
