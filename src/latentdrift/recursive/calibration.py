"""Thresholds for a false-alarm rate, from the scores of normal rows."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

_MAX_STORED_SCORE_COUNT = 1_000
_MIN_DEGREES_OF_FREEDOM = 3


class ScoreSample(NamedTuple):
    """The field names are the keys of the stored form."""

    scores: np.ndarray  # [n, statistics], non-negative, with each column sorted
    independent_count: float  # the number of independent values that the sample is equivalent to

    @classmethod
    def build_from_scores(cls, scores: np.ndarray, independent_count: float) -> ScoreSample:
        """Keep evenly spaced order statistics of `scores` [n, statistics]."""
        indices = np.linspace(0, len(scores) - 1, min(len(scores), _MAX_STORED_SCORE_COUNT)).round().astype(int)
        return cls(np.sort(scores, axis=0)[indices], independent_count)

    def compute_thresholds(self, false_alarm_rate: float) -> np.ndarray:
        """Return thresholds that a new normal row exceeds, in any statistic, with at most this probability.

        The cube root of a χ²-like score is nearly Gaussian, so Student's prediction interval extrapolates beyond the
        sample, and widens as the sample shrinks. The empirical quantile covers a heavier tail.
        """
        probability = 1 - false_alarm_rate / self.scores.shape[1]
        degrees_of_freedom = max(self.independent_count - 1, _MIN_DEGREES_OF_FREEDOM)
        std_factor = stdtrit(degrees_of_freedom, probability) * np.sqrt(1 + 1 / (degrees_of_freedom + 1))
        roots = np.cbrt(self.scores)
        prediction_limits = (roots.mean(0) + std_factor * roots.std(0)) ** 3
        return np.maximum(prediction_limits, np.quantile(self.scores, probability, axis=0))
