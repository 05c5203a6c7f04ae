"""A linear Gaussian model in discrete time."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from latentdrift.distributions import Gaussian
from latentdrift.errors import LatentDriftError, require, require_positive
from latentdrift.models.base import StateSpaceModel, require_covariance


class LinearModel(StateSpaceModel):
    """`x[k+1] = A x[k] + B u[k] + N(0, Q)` and `y[k] = C x[k] + N(0, R)`, in float64 until converted.

    A covariance may be given as its diagonal. The prior is for the first row.
    """

    discrete = pure = is_trace_tested = True
    A: Tensor
    B: Tensor
    C: Tensor
    Q: Tensor
    R: Tensor
    x0_mean: Tensor
    x0_cov: Tensor

    def __init__(
        self,
        *,
        A: ArrayLike,
        C: ArrayLike,
        Q: ArrayLike,
        R: ArrayLike,
        x0_mean: ArrayLike,
        x0_cov: ArrayLike,
        B: ArrayLike | None = None,
        dt: float = 1.0,
    ) -> None:
        tensors = {
            "A": _convert_to_tensor("A", A, 2),
            "C": _convert_to_tensor("C", C, 2),
            "x0_mean": _convert_to_tensor("x0_mean", x0_mean, 1),
        }
        states, outputs = len(tensors["A"]), len(tensors["C"])
        tensors["B"] = (
            tensors["A"][:, :0]
            if B is None or not len(np.atleast_1d(np.array(B, object)))
            else _convert_to_tensor("B", B, 2)
        )
        inputs = tensors["B"].shape[-1]
        shapes = {"A": [states, states], "B": [states, inputs], "C": [outputs, states], "x0_mean": [states]}
        for name, expected in shapes.items():
            shape = list(tensors[name].shape)
            require(shape == expected, f"model.{name} has shape {shape}; with {states} states it must be {expected}")
        for name, values, size in (("Q", Q, states), ("R", R, outputs), ("x0_cov", x0_cov, states)):
            matrix = _convert_to_tensor(name, values, 1)
            require_covariance(f"model.{name}", matrix, size, allow_singular=name != "R")
            tensors[name] = torch.diag(matrix) if matrix.ndim == 1 else matrix
        require_positive("model.dt", dt)
        super().__init__(inputs, dt)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)
        self.double()

    @property
    def arguments(self) -> dict[str, Any]:
        matrices = {name: getattr(self, name).tolist() for name in ("A", "B", "C", "Q", "R", "x0_mean", "x0_cov")}
        return matrices | {"dt": self.dt}

    def transition(self, x: Tensor, u: Tensor, dt: Tensor) -> Gaussian:
        return Gaussian(x @ self.A.T + u @ self.B.T, covariance=self.Q)

    def decode(self, x: Tensor, u: Tensor) -> Tensor:
        return x @ self.C.T

    def sensor_matrix(self) -> Tensor:
        return self.C

    def sensor_noise(self) -> Tensor:
        return self.R

    def prior(self) -> Gaussian:
        return Gaussian(self.x0_mean, covariance=self.x0_cov)


def _convert_to_tensor(name: str, values: ArrayLike, min_axis_count: int) -> Tensor:
    try:
        array = np.array(values, float, ndmin=min_axis_count)
    except TypeError, ValueError:
        raise LatentDriftError(f"model.{name} must be numbers, in rows of equal length") from None
    require(np.isfinite(array).all(), f"model.{name} is missing or not finite")
    return torch.from_numpy(array)
