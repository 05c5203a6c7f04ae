"""An exponentially weighted mean and covariance."""

import numpy as np

from latentdrift.jit import compile_kernel, inner_sum
from latentdrift.recursive.matrices import add_block, transpose_matrix
from latentdrift.storage.formats import Payload


class Moments:
    """Sample k of n has the weight γ^(n − k), independently of the division into blocks."""

    def __init__(self, size: int, gamma: float) -> None:
        self.gamma = gamma
        self.weight = 0.0  # the sum of the weights
        self.squared_weight = 0.0  # the sum of their squares
        self.mean = np.zeros(size)
        self.covariance = np.zeros((size, size))

    @property
    def effective_count(self) -> float:
        return self.weight**2 / self.squared_weight if self.squared_weight else 0.0

    def add_samples(self, samples: np.ndarray) -> float:
        """Add the finite rows of `samples` [n, size], and return their fraction of the total weight."""
        fraction, self.weight, self.squared_weight, self.mean, self.covariance = _add_samples(
            samples, float(self.gamma), float(self.weight), float(self.squared_weight), self.mean, self.covariance
        )
        return fraction

    def limit_weight(self, max_sample_count: float) -> None:
        """Give all samples so far at most the weight of `max_sample_count` new ones."""
        if self.weight > max_sample_count:
            self.weight = self.squared_weight = max_sample_count

    def encode_state(self) -> Payload:
        return {
            "weight": self.weight,
            "squared_weight": self.squared_weight,
            "mean": self.mean,
            "covariance": self.covariance,
        }

    def restore_state(self, state: Payload) -> None:
        self.weight = state["weight"]
        self.squared_weight = state["squared_weight"]
        self.mean = state["mean"]
        self.covariance = state["covariance"]


@compile_kernel
def _add_samples(
    samples: np.ndarray, gamma: float, weight: float, squared_weight: float, mean: np.ndarray, covariance: np.ndarray
) -> tuple[float, float, float, np.ndarray, np.ndarray]:
    """Return the fraction of the new weight that `samples` have, and the other arguments after the update."""
    row_count, size = samples.shape
    sample_weights, decay, added_weight, added_squared_weight = np.zeros(row_count), 1.0, 0.0, 0.0
    deviation_sum = np.zeros(size)
    for row in range(row_count - 1, -1, -1):
        row_sum = 0.0
        for column in range(size):
            row_sum += samples[row, column]
        if abs(row_sum) < np.inf:  # reassociation would fold `np.isfinite` to True
            sample_weights[row] = decay
            added_weight, added_squared_weight = added_weight + decay, added_squared_weight + decay**2
            for column in range(size):
                deviation_sum[column] += decay * (samples[row, column] - mean[column])
            decay *= gamma
    if not added_weight:
        return 0.0, weight, squared_weight, mean, covariance

    new_weight = decay * weight + added_weight
    retained_fraction = decay * weight / new_weight
    # The previous mean enters as one more deviation from the new mean, which avoids cancellation.
    new_mean, deviations = np.empty(size), np.zeros((row_count + 1, size))
    for column in range(size):
        new_mean[column] = mean[column] + deviation_sum[column] / new_weight
        deviations[row_count, column] = np.sqrt(retained_fraction) * (mean[column] - new_mean[column])
    for row in range(row_count):
        scale = np.sqrt(sample_weights[row] / new_weight)
        if scale:
            for column in range(size):
                deviations[row, column] = scale * (samples[row, column] - new_mean[column])
    new_covariance = transpose_matrix(deviations) @ deviations
    add_block(new_covariance, 0, 0, covariance, retained_fraction)
    new_squared_weight = decay**2 * squared_weight + added_squared_weight
    return added_weight / new_weight, new_weight, new_squared_weight, new_mean, new_covariance


@inner_sum
def compute_second_moment(mean: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    moment = covariance.copy()
    for i in range(len(mean)):
        for j in range(len(mean)):
            moment[i, j] += mean[i] * mean[j]
    return moment
