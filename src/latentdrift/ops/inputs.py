"""The uncertainty of a missing input, which is held at its last observed value."""

from typing import Any

UNOBSERVED_INPUT_AGE = 1e9  # steps


def compute_hold_variance(age: Any, variance: Any, mean_squared_change: Any) -> Any:
    """Return the variance of an input that was last observed `age` steps ago, for tensors or arrays.

    It grows like a random walk, up to the variance of the difference of two independent values.
    """
    return (age * mean_squared_change).clip(max=2 * variance)
