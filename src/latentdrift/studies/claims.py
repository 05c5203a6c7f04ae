"""Verdicts on claims, each from a statistic, its confidence interval and a predefined rule."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

type Claim = dict[str, Any]  # an entry of claims.json

INCONCLUSIVE: Claim = {"verdict": "inconclusive"}

_VERDICTS_BY_SEVERITY = ("held", "inconclusive", "failed")
_RESAMPLE_COUNT = 2_000


class IntervalEstimate(NamedTuple):
    value: float
    low: float
    high: float


def compute_bootstrap_interval(
    statistic: Callable[..., float], confidence: float, *samples: np.ndarray
) -> IntervalEstimate:
    """Return `statistic(*samples)` and its percentile bootstrap interval. The samples are paired along axis 0."""
    sample_size = len(samples[0])
    resampled_indices = np.random.default_rng(0).integers(sample_size, size=(_RESAMPLE_COUNT, sample_size))
    levels = [(1 - confidence) / 2, (1 + confidence) / 2]
    with np.errstate(all="ignore"):
        resampled_values = [statistic(*(sample[indices] for sample in samples)) for indices in resampled_indices]
        low, high = np.quantile(np.nan_to_num(resampled_values), levels, method="nearest")
        return IntervalEstimate(float(np.nan_to_num(statistic(*samples))), float(low), float(high))


def build_claim(
    estimate: IntervalEstimate, rule: str, *, above: float = -np.inf, below: float = np.inf, **details: Any
) -> Claim:
    """The verdict is "held" if the interval lies inside (`above`, `below`), and "failed" if it lies outside."""
    if above < estimate.low and estimate.high < below:
        verdict = "held"
    elif estimate.high <= above or estimate.low >= below:
        verdict = "failed"
    else:
        verdict = "inconclusive"
    interval = [estimate.low, estimate.high]
    return {"verdict": verdict, "statistic": estimate.value, "interval": interval, "rule": rule, **details}


def apply_conditions(claim: Claim, *conditions: Claim) -> Claim:
    """Return `claim` with the most severe of its own verdict and the verdicts of `conditions`."""
    verdicts = [part["verdict"] for part in (claim, *conditions)]
    return claim | {"verdict": max(verdicts, key=_VERDICTS_BY_SEVERITY.index)}
