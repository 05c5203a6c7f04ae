"""A Kalman filter over a block of rows that also estimates each sensor's noise variance.

Each observation is compared with its leave-one-out estimate, from the earlier rows and the other sensors. The
gradient of the likelihood by a sensor's variance depends only on that residual, which gives a recursive estimate.
"""

from typing import NamedTuple

import numpy as np

from latentdrift.jit import compile_kernel, inner, inner_in_place
from latentdrift.ops.outliers import should_reject
from latentdrift.recursive.matrices import factorise_cholesky, substitute_forward
from latentdrift.settings.gating import GateSettings
from latentdrift.storage.formats import Payload

# Two CUSUM tests detect a rise or a fall of a variance, and then restart its average.
_CUSUM_VARIANCE_RATIO = 4.0
_CUSUM_THRESHOLD = 16.0  # nats
_RESTART_SAMPLE_COUNT = 4.0  # the weight of the previous variance after a restart
_SAMPLE_COUNT_STEP = 0.5  # below 1, so that the samples just after a change decay faster than in a plain mean
_MAX_UPDATE_INNOVATION = 25.0  # upper bound on a normalised squared innovation in the update of a variance

_should_reject = inner(should_reject)


class BlockModel(NamedTuple):
    """`x[k] = A x[k−1] + forcing[k] + N(0, Q[k])` and `y[k] = H[k] x[k] + offset[k] + N(0, R)`."""

    A: np.ndarray  # [r, r]
    forcing: np.ndarray  # [L, r]
    Q: np.ndarray  # [L or 1, r, r]
    H_transposed: np.ndarray  # [L or 1, r, M]
    offset: np.ndarray  # [L or 1, M]


class BlockEstimate(NamedTuple):
    predicted_mean: np.ndarray  # [L, r]
    predicted_covariance: np.ndarray  # [L, r, r]
    filtered_mean: np.ndarray  # [L, r]
    final_covariance: np.ndarray  # [r, r], after the last row
    residual: np.ndarray  # [L, M], each observation less its leave-one-out estimate
    estimate_variance: np.ndarray  # [L, M], of the leave-one-out estimate
    is_used: np.ndarray  # [L, M]
    noise_variance: np.ndarray  # [L, M], before each row


class NoiseAdaptiveFilter:
    """Holds the sensor variances and the gate's state. The caller holds the state estimate."""

    def __init__(self, output_count: int, gamma: float, gate: GateSettings, max_memory_factor: float = 1.0) -> None:
        """A poorly observable variance is averaged over up to `max_memory_factor / (1 − gamma)` rows."""
        self.memory_rows = 1 / max(1 - gamma, 1e-9)  # 0 disables the estimation
        self.max_memory_factor = max_memory_factor
        self.gate = gate
        self.variance = np.ones(output_count)
        self.min_variance = np.full(output_count, 1e-8)
        self.sample_count = np.full(output_count, _RESTART_SAMPLE_COUNT)
        self.change_evidence = np.zeros((2, output_count))  # the CUSUM statistics of a rise and of a fall
        self.rejection_count = np.zeros(output_count, np.int64)  # consecutive rejections of each sensor

    def filter_block(
        self,
        mean: np.ndarray,
        covariance: np.ndarray,
        model: BlockModel,
        observations: np.ndarray,
        is_excluded: np.ndarray | None = None,
        row_count: int | None = None,
    ) -> BlockEstimate:
        """Filter `observations` [L, M], from the state before the first row.

        A sensor with `is_excluded` [M] gets residuals, but does not update the state. The results for the rows
        from `row_count` on are zero.
        """
        gate = self.gate
        if self.memory_rows:  # the caller may still hold the previous arrays
            self.variance, self.sample_count = self.variance.copy(), self.sample_count.copy()
            self.change_evidence, self.rejection_count = self.change_evidence.copy(), self.rejection_count.copy()
        return BlockEstimate(
            *_filter_rows(
                mean,
                covariance,
                *model,
                observations,
                len(observations) if row_count is None else row_count,
                np.zeros(len(self.variance), bool) if is_excluded is None else is_excluded,
                self.variance,
                self.min_variance,
                self.sample_count,
                self.change_evidence,
                self.rejection_count,
                self.memory_rows,
                self.max_memory_factor,
                float(gate.threshold),
                float(gate.extreme_factor),
                float(gate.max_rejection_count),
                float(gate.innovation_cap),
            )
        )

    def create_frozen_copy(self) -> NoiseAdaptiveFilter:
        """Return a filter that keeps the current variances, and rejects every outlier."""
        frozen_filter = object.__new__(NoiseAdaptiveFilter)  # `copy.copy` takes ten times as long
        vars(frozen_filter).update(vars(self), memory_rows=0.0, rejection_count=np.zeros(len(self.variance), np.int64))
        return frozen_filter

    def encode_state(self) -> Payload:
        return {
            "variance": self.variance,
            "min_variance": self.min_variance,
            "sample_count": self.sample_count,
            "change_evidence": self.change_evidence,
            "rejection_count": self.rejection_count,
        }

    def restore_state(self, state: Payload) -> None:
        self.variance = state["variance"]
        self.min_variance = state["min_variance"]
        self.sample_count = state["sample_count"]
        self.change_evidence = state["change_evidence"]
        self.rejection_count = state["rejection_count"]


@inner_in_place
def _propagate_covariance(A: np.ndarray, P: np.ndarray, Q: np.ndarray, product: np.ndarray, prior: np.ndarray) -> None:
    """Write `A P Aᵀ + Q` to `prior`. `product` [r, r] is a work array."""
    for i in range(len(A)):
        for j in range(len(A)):
            total = 0.0
            for k in range(len(A)):
                total += A[i, k] * P[j, k]
            product[i, j] = total
        for j in range(i + 1):
            total = Q[i, j]
            for k in range(len(A)):
                total += product[i, k] * A[j, k]
            prior[i, j] = prior[j, i] = total


@inner_in_place
def _factorise_posterior(
    prior: np.ndarray, H_transposed: np.ndarray, weights: np.ndarray, factor: np.ndarray, roots: np.ndarray
) -> None:
    """Write `W [Hᵀ I]` to `roots` [r, M + r], where `Wᵀ W` is the posterior covariance. `factor` is a work array.

    `weights` [M] are the sensors' precisions. With `prior = L Lᵀ` and `I + Lᵀ Hᵀ diag(weights) H L = C Cᵀ`, W is
    `C⁻¹ Lᵀ`. Every long loop of this square-root information form is over the sensors, and vectorises.
    """
    state_count, output_count = H_transposed.shape
    for i in range(state_count):
        for j in range(i + 1):
            factor[i, j] = prior[i, j]
    factorise_cholesky(factor)
    for i in range(state_count):
        for column in range(output_count + state_count):
            roots[i, column] = 0
        for k in range(i, state_count):
            roots[i, output_count + k] = coefficient = factor[k, i]
            for sensor in range(output_count):
                roots[i, sensor] += coefficient * H_transposed[k, sensor]
    for i in range(state_count):
        for j in range(i + 1):
            total = 1.0 if i == j else 0.0
            for sensor in range(output_count):
                total += roots[i, sensor] * weights[sensor] * roots[j, sensor]
            factor[i, j] = total
    factorise_cholesky(factor)
    substitute_forward(factor, roots)


@inner_in_place
def _update_mean(
    roots: np.ndarray,
    weights: np.ndarray,
    innovations: np.ndarray,
    x: np.ndarray,
    residual: np.ndarray,
    estimate_variance: np.ndarray,
) -> None:
    """Add the update to the prior mean `x`, and write each sensor's leave-one-out statistics."""
    output_count = len(weights)
    for sensor in range(output_count):
        residual[sensor], estimate_variance[sensor] = innovations[sensor], 0
    for i in range(len(x)):
        coordinate = 0.0
        for sensor in range(output_count):
            innovation = innovations[sensor]
            coordinate += roots[i, sensor] * weights[sensor] * (innovation if weights[sensor] else 0.0)
        for sensor in range(output_count):
            residual[sensor] -= roots[i, sensor] * coordinate
            estimate_variance[sensor] += roots[i, sensor] ** 2
        for j in range(len(x)):
            x[j] += roots[i, output_count + j] * coordinate
    for sensor in range(output_count):
        inflation = 1 / max(1 - estimate_variance[sensor] * weights[sensor], 1e-12)  # 1 / (1 − leverage)
        residual[sensor] *= inflation
        estimate_variance[sensor] *= inflation


@inner_in_place
def _detect_variance_change(evidence: np.ndarray, sensor: int, squared_innovation: float, can_fall: bool) -> bool:
    """Update the sensor's two CUSUM statistics. Reset them and return True if either exceeds the threshold."""
    log_ratio = np.log(_CUSUM_VARIANCE_RATIO)
    rise = evidence[0, sensor] + 0.5 * (squared_innovation * (1 - 1 / _CUSUM_VARIANCE_RATIO) - log_ratio)
    fall = evidence[1, sensor] + 0.5 * (squared_innovation * (1 - _CUSUM_VARIANCE_RATIO) + log_ratio)
    rise, fall = max(0.0, rise), max(0.0, fall) if can_fall else 0.0
    has_changed = max(rise, fall) > _CUSUM_THRESHOLD
    evidence[0, sensor], evidence[1, sensor] = (0.0, 0.0) if has_changed else (rise, fall)
    return has_changed


@compile_kernel
def _filter_rows(
    x: np.ndarray,
    P: np.ndarray,
    A: np.ndarray,
    forcing: np.ndarray,
    Q: np.ndarray,
    H_transposed: np.ndarray,
    offset: np.ndarray,
    observations: np.ndarray,
    row_count: int,
    is_excluded: np.ndarray,
    R: np.ndarray,
    min_variance: np.ndarray,
    sample_count: np.ndarray,
    change_evidence: np.ndarray,
    rejection_count: np.ndarray,
    memory_rows: float,
    max_memory_factor: float,
    threshold: float,
    extreme_factor: float,
    max_rejection_count: float,
    innovation_cap: float,
) -> tuple[np.ndarray, ...]:
    """Return the fields of `BlockEstimate`. If `memory_rows` is positive, update the noise state in place."""
    output_count, state_count = len(R), len(x)
    predicted_mean, filtered_mean = np.zeros(forcing.shape), np.zeros(forcing.shape)
    predicted_covariance = np.zeros((len(observations), state_count, state_count))
    residual, estimate_variance = np.zeros(observations.shape), np.zeros(observations.shape)
    noise_variance, is_used = np.zeros(observations.shape), np.zeros(observations.shape, np.bool_)
    x, P, work_matrix = x.copy(), P.copy(), np.empty(P.shape)
    roots = np.empty((state_count, output_count + state_count))
    innovations, weights = np.empty(output_count), np.empty(output_count)
    for row in range(row_count):
        prior_covariance, sensitivity = predicted_covariance[row], H_transposed[min(row, len(H_transposed) - 1)]
        _propagate_covariance(A, P, Q[min(row, len(Q) - 1)], work_matrix, prior_covariance)
        for sensor in range(output_count):
            innovations[sensor] = observations[row, sensor] - offset[min(row, len(offset) - 1), sensor]
            is_unusable = np.isnan(innovations[sensor]) | is_excluded[sensor]
            weights[sensor], noise_variance[row, sensor] = 0.0 if is_unusable else 1 / R[sensor], R[sensor]
        for i in range(state_count):
            prior_mean = forcing[row, i]
            for j in range(state_count):
                prior_mean += A[i, j] * x[j]
            predicted_mean[row, i] = prior_mean
            for sensor in range(output_count):
                innovations[sensor] -= sensitivity[i, sensor] * prior_mean

        # An outlier also inflates the other sensors' residuals, so each pass rejects only the largest.
        while True:
            for i in range(state_count):
                x[i] = predicted_mean[row, i]
            _factorise_posterior(prior_covariance, sensitivity, weights, work_matrix, roots)
            _update_mean(roots, weights, innovations, x, residual[row], estimate_variance[row])
            worst_sensor, worst_innovation = -1, threshold**2
            for sensor in range(output_count):
                squared_residual = residual[row, sensor] ** 2
                total_variance = estimate_variance[row, sensor] + R[sensor]
                if squared_residual > worst_innovation * total_variance and weights[sensor]:
                    squared_innovation = squared_residual / total_variance
                    if _should_reject(
                        squared_innovation, rejection_count[sensor], threshold, extreme_factor, max_rejection_count
                    ):
                        worst_sensor, worst_innovation = sensor, squared_innovation
            if worst_sensor < 0:
                break
            weights[worst_sensor] = 0

        for i in range(state_count):
            filtered_mean[row, i] = x[i]
            for j in range(i + 1):
                total = 0.0
                for k in range(state_count):
                    total += roots[k, output_count + i] * roots[k, output_count + j]
                P[i, j] = P[j, i] = total
        for sensor in range(output_count):
            is_used[row, sensor] = weights[sensor] > 0

        for sensor in range(output_count if memory_rows else 0):
            if np.isnan(innovations[sensor]) or is_excluded[sensor]:
                continue
            rejection_count[sensor] = 0 if is_used[row, sensor] else rejection_count[sensor] + 1
            total_variance = estimate_variance[row, sensor] + R[sensor]
            squared_innovation = residual[row, sensor] ** 2 / total_variance
            can_fall = R[sensor] > 2 * min_variance[sensor]
            if _detect_variance_change(change_evidence, sensor, min(squared_innovation, innovation_cap), can_fall):
                sample_count[sensor] = _RESTART_SAMPLE_COUNT
            # A sensor whose noise is a small part of its residual needs more samples for the same accuracy.
            max_sample_count = memory_rows * min((total_variance / R[sensor]) ** 2, max_memory_factor)
            sample_count[sensor] = min(sample_count[sensor] + _SAMPLE_COUNT_STEP, max_sample_count)
            step = (min(squared_innovation, _MAX_UPDATE_INNOVATION) - 1) * total_variance / sample_count[sensor]
            R[sensor] = max(R[sensor] + step, 0.5 * R[sensor], min_variance[sensor])
    return predicted_mean, predicted_covariance, filtered_mean, P, residual, estimate_variance, is_used, noise_variance
