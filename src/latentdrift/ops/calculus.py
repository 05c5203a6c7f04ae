"""Integration of differential equations, for each particle."""

from collections.abc import Callable

from torch import Tensor


def step_runge_kutta(vector_field: Callable[[Tensor], Tensor], x: Tensor, dt: Tensor) -> Tensor:
    """Take one step of the classical fourth-order method."""
    k1 = vector_field(x)
    k2 = vector_field(x + dt / 2 * k1)
    k3 = vector_field(x + dt / 2 * k2)
    k4 = vector_field(x + dt * k3)
    return x + dt / 6 * k1 + dt / 3 * k2 + dt / 3 * k3 + dt / 6 * k4
