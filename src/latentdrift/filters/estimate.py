"""What a filter reports."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from latentdrift.errors import LatentDriftError


class Posterior(NamedTuple):
    """The summary of one update, [B, 1, …] each."""

    mean: Tensor
    variance: Tensor
    log_likelihood: Tensor
    ess: Tensor | None = None
    drift: Tensor | None = None
    ancestor_indices: Tensor | None = None  # [B, N, 1]: each particle's parent in the previous step's particles
    previous_belief: Any = None  # for collectors: the belief before this step, or the prior at a first row
    prediction: Any = None  # for collectors: the result of `predict_belief`


class Estimate(NamedTuple):
    """A filter's results, in the model's units. Inside a step, the fields are tensors [B, 1, …] instead."""

    mean: np.ndarray  # [rows, D], after the row's observations
    variance: np.ndarray
    predicted: np.ndarray  # [rows, M], before the row's observations
    predicted_variance: np.ndarray  # includes the sensor noise
    used: np.ndarray  # [rows, M]: the observation was neither missing nor rejected as an outlier
    ess: np.ndarray | None  # [rows]; None for a filter without weights
    log_likelihood: np.ndarray | None  # [rows], of all observations, rejected ones included; None for `projected`
    drift: np.ndarray | None = None  # [rows, D], for `adaptive`
    filtered: np.ndarray | None = None  # [rows, M], the noise-free outputs after the row, if requested
    filtered_variance: np.ndarray | None = None

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.variance)

    @property
    def predicted_std(self) -> np.ndarray:
        return np.sqrt(self.predicted_variance)


class FilterDivergedError(LatentDriftError):
    def __init__(self, row: int, parameter_set: int | None = None) -> None:
        super().__init__(row, parameter_set)
        self.row, self.parameter_set = row, parameter_set

    def __str__(self) -> str:
        model = "the model" if self.parameter_set is None else f"parameter set {self.parameter_set}"
        return (
            f"the filter failed at row {self.row}: all weights vanished or the state overflowed, "
            f"so {model} cannot explain the observations there"
        )


class PrecisionError(LatentDriftError):
    def __init__(self, row: int) -> None:
        super().__init__(row)
        self.row = row

    def __str__(self) -> str:
        return (
            f"at row {self.row} an output is too large for float32 to resolve its noise; use float64, "
            "with precision=64 or model.double()"
        )


def build_estimate(arrays: Estimate) -> Estimate:
    """Convert the fields of a step's estimate, [rows, …] each, to the shapes and dtypes that users get."""
    fields: dict[str, Any] = {
        name: values if values is None or name == "used" else values.astype(float, copy=False)
        for name, values in zip(Estimate._fields, arrays, strict=True)
    }
    for name in ("ess", "log_likelihood"):
        fields[name] = None if fields[name] is None else fields[name][:, 0]
    return Estimate._make(fields.values())
