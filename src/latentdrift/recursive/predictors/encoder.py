"""Predict the next row from the encoder's features of the rows before it."""

import numpy as np

from latentdrift.ops.outliers import should_reject
from latentdrift.recursive.autoencoder import Autoencoder
from latentdrift.recursive.estimator import Fit
from latentdrift.recursive.feature_map import FeatureMap, build_windows, compute_jacobian, evaluate_network
from latentdrift.recursive.inputs import BlockInputs
from latentdrift.recursive.kalman import BlockModel, NoiseAdaptiveFilter
from latentdrift.recursive.monitors.runs import count_blanks
from latentdrift.recursive.predictors.base import BlockPrediction, project_features, reconstruct_features
from latentdrift.settings.gating import GateSettings
from latentdrift.storage.formats import Payload

# After a missing observation or an outlier the prediction is unreliable, so the gate measures the error in this
# multiple of the output's own standard deviation.
_UNRELIABLE_STD_FACTOR = 12.5
# A stable model can diverge when its predictions replace only some sensors. A standardised imputed value therefore
# never grows beyond this.
_MAX_IMPUTED_MAGNITUDE = 10.0


class EncoderPredictor:
    """With a window of several rows, the regression itself acts as a filter."""

    def __init__(self, autoencoder: Autoencoder, gamma: float, gate: GateSettings) -> None:
        self.error_size = output_count = autoencoder.output_count
        self.gate = gate
        self.history = np.zeros((autoencoder.lag_count, output_count))
        self.observation_ages = np.zeros(output_count)  # rows since each sensor was last used
        self.outlier_count = np.zeros(output_count, np.int64)  # consecutive outliers of each sensor
        self.error_noise = NoiseAdaptiveFilter(output_count, gamma, gate)  # the variance of the prediction errors

    def start_trajectory(self, fit: Fit) -> None:
        self.history = np.full(self.history.shape, np.nan)
        self.observation_ages = np.full(self.error_size, np.inf)

    def predict_block(
        self,
        feature_map: FeatureMap,
        fit: Fit,
        observations: np.ndarray,
        inputs: BlockInputs,
        sensor_noise: NoiseAdaptiveFilter,
        row_count: int,
    ) -> BlockPrediction:
        """The rows from `row_count` on are padding, and their predictions are not used."""
        output_count, lag_count = feature_map.output_count, feature_map.lag_count
        row_decoder, input_directions = feature_map.row_decoder, fit.B.T.dot(fit.basis.T)
        mean_outputs = evaluate_network(row_decoder, fit.mean[None])[0]
        is_used = ~np.isnan(observations)
        rows = np.concatenate([self.history, np.where(is_used, observations, 0)])
        is_first_block = np.isnan(self.history).all()
        if is_first_block:  # a trajectory has no history, so its first row is repeated
            rows[:lag_count] = np.where(is_used[0], observations[0], mean_outputs)
        forcing = inputs.driving_values @ fit.B.T + fit.offset

        # A prediction replaces each missing or rejected observation, which changes the predictions after it.
        first_unchecked_row = 0
        while True:
            windows = build_windows(rows, inputs.values, lag_count)
            features = feature_map.encode_windows(windows)
            states = project_features(fit, features[:-1]) @ fit.A.T + forcing
            signal = evaluate_network(row_decoder, reconstruct_features(fit, states))
            if is_first_block:
                signal[0] = mean_outputs
            is_rejected, outlier_count = self._apply_gate(np.square(observations - signal), is_used)
            is_unusable = is_rejected | ~is_used
            remaining_rows = np.flatnonzero(is_unusable[first_unchecked_row:row_count].any(1))
            if not len(remaining_rows):
                break
            row = first_unchecked_row + remaining_rows[0]
            is_used[row] = ~is_unusable[row]
            max_magnitude = np.maximum(np.abs(rows[lag_count + row - 1]), _MAX_IMPUTED_MAGNITUDE)
            imputed = signal[row].clip(-max_magnitude, max_magnitude)
            rows[lag_count + row] = np.where(is_used[row], observations[row], imputed)
            first_unchecked_row = row + 1

        ages = _count_consecutive(~is_used, self.observation_ages)
        errors = np.where(is_used & (ages[:-1] == 0), observations - signal, np.nan)
        noise_variance = self._update_error_variance(errors, sensor_noise.min_variance)
        gap_variance = np.minimum(ages[:-1] * noise_variance, 1)  # at most that of a standardised output
        input_gain = compute_jacobian(row_decoder, fit.mean[None], input_directions)[0]
        self.history, self.observation_ages, self.outlier_count = rows[-lag_count:], ages[-1], outlier_count

        is_informative = 2 * is_used.sum(1) >= output_count
        is_informative[0] &= not is_first_block
        error_variance = self.error_noise.variance
        return BlockPrediction(
            signal=signal,
            signal_variance=gap_variance + inputs.driving_variance @ input_gain**2,
            noise_variance=noise_variance,
            windows=windows[1:],
            features=features[1:],
            is_informative=is_informative,
            errors=errors,
            regressors=np.concatenate([features[:-1], inputs.driving_values], 1),
            error_basis=np.diag(error_variance**-0.5)[:, error_variance > 2 * sensor_noise.min_variance],
            masking_variance=0.25 * error_variance,
        )

    def _apply_gate(self, squared_errors: np.ndarray, is_used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mask [L, M] of rejected observations, and the outlier count [M] after the last row."""
        gate, error_variance = self.gate, self.error_noise.variance
        is_outlier = squared_errors > gate.threshold**2 * error_variance
        if not is_outlier.any():
            return is_outlier, np.zeros_like(self.outlier_count)
        outlier_counts = _count_consecutive(is_outlier, self.outlier_count)
        follows_gap = np.concatenate([self.observation_ages[None] > 0, ~is_used[:-1]])
        is_unreliable = follows_gap | (outlier_counts[:-1] > 0)
        variance = np.where(is_unreliable, _UNRELIABLE_STD_FACTOR**2 * (1 + error_variance), error_variance)
        is_rejected = should_reject(
            squared_errors / variance,
            outlier_counts[:-1],
            gate.threshold,
            gate.extreme_factor,
            gate.max_rejection_count,
        )
        return is_rejected, outlier_counts[-1]

    def _update_error_variance(self, errors: np.ndarray, min_variance: np.ndarray) -> np.ndarray:
        """Return the variance [L, M] before each row of `errors`, from a filter with no states."""
        row_count, output_count = errors.shape
        model = BlockModel(
            A=np.zeros((0, 0)),
            forcing=np.zeros((row_count, 0)),
            Q=np.zeros((1, 0, 0)),
            H_transposed=np.zeros((1, 0, output_count)),
            offset=np.zeros((1, output_count)),
        )
        self.error_noise.min_variance = min_variance
        return self.error_noise.filter_block(np.zeros(0), np.zeros((0, 0)), model, errors).noise_variance

    def encode_state(self) -> Payload:
        return {
            "history": self.history,
            "observation_ages": self.observation_ages,
            "outlier_count": self.outlier_count,
            "error_noise": self.error_noise.encode_state(),
        }

    def restore_state(self, state: Payload) -> None:
        self.history = state["history"]
        self.observation_ages = state["observation_ages"]
        self.outlier_count = state["outlier_count"]
        self.error_noise.restore_state(state["error_noise"])


def _count_consecutive(mask: np.ndarray, initial_counts: np.ndarray) -> np.ndarray:
    """Return the run length [L + 1, M] of True in `mask` [L, M], before the first row and after each row."""
    return count_blanks(np.where(mask, np.nan, 0), initial_counts.astype(float)).astype(initial_counts.dtype)
