"""Time alternatives in turn, so that each runs under the same load."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Timings(NamedTuple):
    """By the name of each alternative."""

    first_seconds: dict[str, float]
    seconds: dict[str, np.ndarray]  # of the later calls
    results: dict[str, object]


def time_call(function: Callable) -> tuple[float, object]:
    time.sleep(0.05)  # the previous call's threads spin for a while
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def time_alternatives(alternatives: dict[str, Callable], round_count: int = 5) -> Timings:
    first_seconds, results = zip(*map(time_call, alternatives.values()), strict=True)
    seconds = np.array([[time_call(function)[0] for function in alternatives.values()] for _ in range(round_count)])
    return Timings(*(dict(zip(alternatives, values, strict=True)) for values in (first_seconds, seconds.T, results)))


def format_ratio(numerator_seconds: np.ndarray, denominator_seconds: np.ndarray) -> str:
    """Return the median ratio and its range."""
    ratios = numerator_seconds / denominator_seconds
    return f"{np.median(ratios):.1f}× ({ratios.min():.1f}–{ratios.max():.1f})"
