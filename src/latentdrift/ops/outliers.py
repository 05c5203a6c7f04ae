"""The outlier rule. It uses only comparisons and logical operators, so it runs in torch, NumPy and Numba."""

from typing import Any


def should_reject(
    normalised_squared_innovation: Any,
    outlier_count: Any,
    threshold: float,
    extreme_factor: float,
    max_rejection_count: float,
) -> Any:
    """Return whether to reject an observation that follows `outlier_count` consecutive outliers of its sensor.

    A sensor that repeats an outlier is accepted, since the plant may have jumped. The last three parameters are
    those of `GateSettings`.
    """
    is_outlier = normalised_squared_innovation > threshold**2
    is_extreme_outlier = normalised_squared_innovation > (extreme_factor * threshold) ** 2
    return (is_outlier & (outlier_count < 1)) | (is_extreme_outlier & (outlier_count < max_rejection_count))
