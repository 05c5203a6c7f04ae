"""Detect a change of a sensor's noise, and a bias."""

from typing import NamedTuple

import numpy as np

from latentdrift.jit import compile_kernel
from latentdrift.recursive.kalman import BlockEstimate
from latentdrift.recursive.matrices import add_to_diagonal, solve_positive_definite
from latentdrift.recursive.moments import Moments, compute_second_moment
from latentdrift.settings.recursive import AlarmSettings
from latentdrift.storage.formats import Payload

_ERROR_COVARIANCE_ROWS = 1_000
_PRE_FAULT_WEIGHT = 0.2  # of a sensor's sums when its fault is detected, since they mostly predate the fault


class NoiseMonitor:
    """Scores a change that appears both in a sensor's variance estimate and in the power of its residuals.

    The estimate alone can drift, since sensor noise and process noise explain similar errors.
    """

    def __init__(self, output_count: int, settings: AlarmSettings, innovation_cap: float) -> None:
        self.settings = settings
        self.innovation_cap = innovation_cap
        self.residual_power = np.zeros(output_count)
        self.sample_count = np.zeros(output_count)
        self.baseline_levels = np.ones((2, output_count))  # of the variance estimate and of the residual power
        self.error_moments = Moments(output_count, 1 - 1 / _ERROR_COVARIANCE_ROWS)

    def remove_shared_errors(self, errors: np.ndarray, error_variance: np.ndarray) -> np.ndarray:
        """Return `errors` [L, M] less their regression on the other sensors' errors, which is mostly process noise."""
        moments = self.error_moments
        residuals, clipped_errors = _remove_shared_errors(
            errors,
            error_variance,
            moments.mean,
            moments.covariance,
            moments.effective_count,
            float(self.innovation_cap),
        )
        moments.add_samples(clipped_errors)
        return residuals

    def score_block(
        self, noise_variance: np.ndarray, masking_variance: np.ndarray, residuals: np.ndarray
    ) -> np.ndarray:
        """Add `residuals` [L, M], and return each sensor's score. A large `masking_variance` [M] reduces it."""
        settings = self.settings
        return _score_noise_changes(
            self.residual_power,
            self.sample_count,
            self.baseline_levels,
            noise_variance,
            masking_variance,
            residuals,
            float(settings.noise_window_rows),
            float(settings.noise_baseline_rows),
            float(settings.noise_ratio),
            float(self.innovation_cap),
        )

    def encode_state(self) -> Payload:
        return {
            "residual_power": self.residual_power,
            "sample_count": self.sample_count,
            "baseline_levels": self.baseline_levels,
            "error_moments": self.error_moments.encode_state(),
        }

    def restore_state(self, state: Payload) -> None:
        self.residual_power = state["residual_power"]
        self.sample_count = state["sample_count"]
        self.baseline_levels = state["baseline_levels"]
        self.error_moments.restore_state(state["error_moments"])


@compile_kernel
def _remove_shared_errors(
    errors: np.ndarray,
    error_variance: np.ndarray,
    mean: np.ndarray,
    covariance: np.ndarray,
    sample_count: float,
    innovation_cap: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the residuals, and the errors to add to the moments, in which a missing error is 0."""
    row_count, output_count = errors.shape
    moment, identity = compute_second_moment(mean, covariance), np.zeros(covariance.shape)
    add_to_diagonal(identity, 1.0)
    filled_errors, clipped_errors = np.zeros(errors.shape), np.zeros(errors.shape)
    for sensor in range(output_count):
        ridge = (moment[sensor, sensor] + 0.1 * error_variance[sensor]) * output_count / (sample_count + 1)
        moment[sensor, sensor] += ridge
        max_error = np.sqrt(innovation_cap * error_variance[sensor])
        for row in range(row_count):
            error = errors[row, sensor]
            if not np.isnan(error):
                filled_errors[row, sensor], clipped_errors[row, sensor] = error, min(max(error, -max_error), max_error)
    precision = solve_positive_definite(moment, identity)
    residuals = filled_errors @ precision
    for row in range(row_count):
        for sensor in range(output_count):
            residuals[row, sensor] /= np.nan if np.isnan(errors[row, sensor]) else precision[sensor, sensor]
    return residuals, clipped_errors


@compile_kernel
def _score_noise_changes(
    residual_power: np.ndarray,
    sample_count: np.ndarray,
    baseline_levels: np.ndarray,
    noise_variance: np.ndarray,
    masking_variance: np.ndarray,
    residuals: np.ndarray,
    window_rows: float,
    baseline_rows: float,
    noise_ratio: float,
    innovation_cap: float,
) -> np.ndarray:
    """Update the first three arguments in place, and return the scores [M]."""
    scores = np.empty(len(noise_variance))
    variance_rate = -np.expm1(-len(residuals) / baseline_rows)
    power_rate = -np.expm1(-len(residuals) / (2 * baseline_rows))
    for sensor in range(len(scores)):
        variance, masking = noise_variance[sensor], masking_variance[sensor]
        max_square = innovation_cap * (residual_power[sensor] + variance + masking)
        observed_count, deviation_sum = 0, 0.0
        for row in range(len(residuals)):
            if not np.isnan(residuals[row, sensor]):
                observed_count += 1
                deviation_sum += min(residuals[row, sensor] ** 2, max_square) - residual_power[sensor]
        sample_count[sensor] = sample_count[sensor] * np.exp(-observed_count / window_rows) + observed_count
        residual_power[sensor] += deviation_sum / max(sample_count[sensor], 1.0)

        power = residual_power[sensor] + 0.1 * variance
        baseline_variance, baseline_power = baseline_levels[0, sensor], baseline_levels[1, sensor]
        if sample_count[sensor] < window_rows / 2:
            baseline_variance, baseline_power = variance, power
        baseline_levels[0, sensor] = baseline_variance * (variance / baseline_variance) ** variance_rate
        baseline_levels[1, sensor] = baseline_power * (power / baseline_power) ** power_rate
        variance_change = np.log((variance + masking) / (baseline_variance + masking))
        scores[sensor] = min(abs(variance_change), abs(np.log(power / baseline_power))) / np.log(noise_ratio)
    return scores


class BiasFit(NamedTuple):
    """`residual = offset + gain · signal + N(0, noise_variance)`. Each field has shape [M]."""

    offset: np.ndarray
    gain: np.ndarray
    noise_variance: np.ndarray
    score: np.ndarray


class BiasMonitor:
    """Regresses each sensor's leave-one-out residual e on the other sensors' estimate s of its signal."""

    def __init__(self, output_count: int, settings: AlarmSettings) -> None:
        self.settings = settings
        self.sums = np.zeros((7, output_count))  # exponentially weighted, of 1, s, s², e, e s, e² and the variance of s
        self.is_faulty = np.zeros(output_count, bool)
        self._refit_bias()

    def add_block(self, outputs: np.ndarray, cross_check: BlockEstimate) -> None:
        """Add the observations in `outputs` [L, M] that `cross_check` used, and those of the faulty sensors."""
        _add_bias_samples(
            self.sums,
            outputs,
            cross_check.residual,
            cross_check.estimate_variance,
            cross_check.is_used,
            self.is_faulty,
            float(self.settings.bias_window_rows),
        )
        self._refit_bias()

    def _refit_bias(self) -> None:
        settings = self.settings
        self.fit = BiasFit(
            *_fit_bias(
                self.sums,
                float(settings.bias_significance),
                float(settings.bias_noise_fraction),
                float(settings.bias_signal_fraction),
                float(settings.bias_min_rows),
            )
        )

    def update_faults(self, thresholds: np.ndarray, max_fault_count: int) -> bool:
        """Return whether `is_faulty` changes. Only the worst sensor is added, since its fault raises other scores."""
        was_faulty = self.is_faulty
        if not np.count_nonzero(was_faulty) and not np.count_nonzero(self.fit.score > thresholds):
            return False
        score = self.fit.score / thresholds
        is_uncleared = (score > self.settings.bias_clear_score) | (self.sums[0] < self.settings.bias_clear_rows)
        self.is_faulty = was_faulty & is_uncleared
        worst_sensor = np.where(self.is_faulty, 0, score).argmax()
        if score[worst_sensor] > 1 and not self.is_faulty[worst_sensor] and self.is_faulty.sum() < max_fault_count:
            self.is_faulty[worst_sensor] = True
            self.sums[:, ~self.is_faulty] = 0
            self.sums[:, worst_sensor] *= _PRE_FAULT_WEIGHT
            self._refit_bias()
        return bool((self.is_faulty != was_faulty).any())

    def encode_state(self) -> Payload:
        return {"sums": self.sums, "is_faulty": self.is_faulty}

    def restore_state(self, state: Payload) -> None:
        self.sums = state["sums"]
        self.is_faulty = state["is_faulty"]
        self._refit_bias()


@compile_kernel
def _add_bias_samples(
    sums: np.ndarray,
    outputs: np.ndarray,
    residuals: np.ndarray,
    estimate_variance: np.ndarray,
    is_used: np.ndarray,
    is_faulty: np.ndarray,
    window_rows: float,
) -> None:
    block_sums = np.zeros(sums.shape)
    for row in range(len(outputs)):
        for sensor in range(outputs.shape[1]):
            residual = residuals[row, sensor]
            if (is_used[row, sensor] or is_faulty[sensor]) and not np.isnan(residual):
                signal = outputs[row, sensor] - residual
                block_sums[0, sensor] += 1
                block_sums[1, sensor] += signal
                block_sums[2, sensor] += signal**2
                block_sums[3, sensor] += residual
                block_sums[4, sensor] += residual * signal
                block_sums[5, sensor] += residual**2
                block_sums[6, sensor] += estimate_variance[row, sensor]
    for sensor in range(outputs.shape[1]):
        decay = np.exp(-block_sums[0, sensor] / window_rows)
        for term in range(len(sums)):
            sums[term, sensor] = decay * sums[term, sensor] + block_sums[term, sensor]


@compile_kernel
def _fit_bias(
    sums: np.ndarray, significance: float, noise_fraction: float, signal_fraction: float, min_sample_count: float
) -> tuple[np.ndarray, ...]:
    """Return the fields of `BiasFit`."""
    output_count = sums.shape[1]
    offset, gain, noise_variance = np.zeros(output_count), np.zeros(output_count), np.zeros(output_count)
    score = np.zeros(output_count)
    for sensor in range(output_count):
        sample_count = max(sums[0, sensor], 1e-9)
        signal_mean, signal_power = sums[1, sensor] / sample_count, sums[2, sensor] / sample_count
        residual_mean, estimate_variance = sums[3, sensor] / sample_count, sums[6, sensor] / sample_count
        residual_variance = max(sums[5, sensor] / sample_count - residual_mean**2, 1e-12)
        # The error of the estimate s is part of s and, negated, part of e.
        signal_variance = max(signal_power - signal_mean**2 - estimate_variance, 0.0)
        if signal_variance > estimate_variance:
            covariance = sums[4, sensor] / sample_count - residual_mean * signal_mean + estimate_variance
            gain[sensor] = covariance / (signal_variance + 1e-12)
        gain_variance = gain[sensor] ** 2 * signal_variance
        offset[sensor] = residual_mean - gain[sensor] * signal_mean
        noise_variance[sensor] = max(residual_variance - gain_variance - estimate_variance, 0.0)

        if sample_count >= min_sample_count:
            inflation = 1 + estimate_variance / (signal_variance + estimate_variance + 1e-12)
            min_squared_bias = (
                significance * residual_variance * inflation / sample_count
                + noise_fraction * noise_variance[sensor]
                + signal_fraction * signal_power
            )
            score[sensor] = (residual_mean**2 + gain_variance) / (min_squared_bias + 1e-300)
    return offset, gain, noise_variance, score
