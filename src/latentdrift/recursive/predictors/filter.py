"""Predict the next row with a Kalman filter on the sensors."""

import numpy as np

from latentdrift.jit import compile_kernel, inner_sum
from latentdrift.recursive.autoencoder import Autoencoder
from latentdrift.recursive.estimator import FilteredFeatures, Fit
from latentdrift.recursive.feature_map import FeatureMap, NetworkWeights, compute_jacobian, evaluate_network
from latentdrift.recursive.inputs import BlockInputs
from latentdrift.recursive.kalman import BlockEstimate, BlockModel, NoiseAdaptiveFilter
from latentdrift.recursive.matrices import (
    add_block,
    add_to_diagonal,
    add_to_rows,
    copy_block,
    transform_covariance,
    transpose_matrix,
)
from latentdrift.recursive.moments import Moments
from latentdrift.recursive.predictors.autoregression import (
    AUTOREGRESSION_ORDER,
    fit_autoregression,
    predict_innovations,
)
from latentdrift.recursive.predictors.base import (
    BlockPrediction,
    linearise_decoder,
    project_features,
    reconstruct_features,
)
from latentdrift.storage.formats import Payload


class FilterPredictor:
    """Weights each sensor by its noise. The estimate is stored in feature space, so a refit may change the basis."""

    def __init__(self, autoencoder: Autoencoder, gamma: float) -> None:
        self.error_size = autoencoder.feature_count
        self.mean = np.zeros(autoencoder.feature_count)
        self.covariance = np.eye(autoencoder.feature_count)
        self.innovation_history = np.full((AUTOREGRESSION_ORDER, autoencoder.feature_count), np.nan)
        self.innovation_moments = Moments((AUTOREGRESSION_ORDER + 1) * autoencoder.feature_count, gamma)
        # The autoregression's coefficients, which the rows of one block share, and the fit whose basis they are in.
        self._coefficients: np.ndarray | None = None
        self._coefficient_fit: Fit | None = None

    def start_trajectory(self, fit: Fit) -> None:
        self.mean = fit.mean.copy()
        self.covariance = np.eye(len(fit.mean)) * fit.variances.max()
        self.innovation_history = np.full(self.innovation_history.shape, np.nan)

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
        networks, moments = (feature_map.encoder, feature_map.row_decoder), self.innovation_moments
        mean, covariance, *model = _build_filter(*networks, fit, observations, inputs, self.mean, self.covariance)
        estimate = sensor_noise.filter_block(mean, covariance, BlockModel(fit.A, *model), observations, None, row_count)
        if self._coefficients is None or self._coefficient_fit is not fit:
            self._coefficients = fit_autoregression(
                fit.basis, moments.mean, moments.covariance, moments.effective_count
            )
            self._coefficient_fit = fit
        autoregression = self.innovation_history, self._coefficients
        (signal, signal_variance), samples, next_state = _predict_outputs(
            *networks, fit, observations, inputs, self.mean, estimate, autoregression, row_count
        )
        windows, features, is_informative, errors, regressors, filtered_features, lagged_innovations = samples
        if row_count == len(observations):  # an incomplete block is processed again
            self.mean, (self.covariance, self.innovation_history) = filtered_features[-1], next_state
            moments.add_samples(lagged_innovations)
            self._coefficients = None
        return BlockPrediction(
            signal=signal,
            signal_variance=signal_variance,
            noise_variance=estimate.noise_variance,
            windows=windows,
            features=features,
            is_informative=is_informative,
            errors=errors,
            regressors=regressors,
            error_basis=fit.basis[:, : max(fit.rank, 1)],
            masking_variance=estimate.estimate_variance[-1],
            filtered=FilteredFeatures(filtered_features, self.covariance),
        )

    def encode_state(self) -> Payload:
        autoregression = {"history": self.innovation_history, "moments": self.innovation_moments.encode_state()}
        return {"mean": self.mean, "covariance": self.covariance, "autoregression": autoregression}

    def restore_state(self, state: Payload) -> None:
        self.mean = state["mean"]
        self.covariance = state["covariance"]
        self.innovation_history = state["autoregression"]["history"]
        self.innovation_moments.restore_state(state["autoregression"]["moments"])


@compile_kernel
def _build_filter(
    encoder: NetworkWeights,
    row_decoder: NetworkWeights,
    fit: Fit,
    observations: np.ndarray,
    inputs: BlockInputs,
    feature_mean: np.ndarray,
    feature_covariance: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Return the state's mean and covariance before the block, and the fields of `BlockModel` after `A`."""
    (state_count, input_count), transposed_basis = fit.B.shape, transpose_matrix(fit.basis)
    mean = (add_to_rows(feature_mean.reshape(1, -1), fit.mean, -1.0) @ fit.basis)[0]
    forcing = add_to_rows(inputs.driving_values @ transpose_matrix(fit.B), fit.offset, 1.0)
    has_held_input = False
    for row in range(len(observations)):
        has_held_input |= inputs.is_held[row]
    Q = np.empty((len(observations) if has_held_input else 1, state_count, state_count))
    for row in range(len(Q)):
        for i in range(state_count):
            for j in range(state_count):
                Q[row, i, j] = fit.Q[i, j]
                for index in range(input_count):
                    Q[row, i, j] += fit.B[i, index] * inputs.driving_variance[row, index] * fit.B[j, index]
    H_transposed, offset = linearise_decoder(encoder, row_decoder, fit, observations)
    return mean, transform_covariance(transposed_basis, feature_covariance), forcing, Q, H_transposed, offset


@inner_sum
def _compute_signal_variance(H_transposed: np.ndarray, covariance: np.ndarray, row_count: int) -> np.ndarray:
    """Return the diagonals [L, M] of `H covariance Hᵀ` for the first `row_count` rows, and then zeros."""
    linearisation_count, state_count, output_count = H_transposed.shape
    variance = np.zeros((len(covariance), output_count))
    for row in range(row_count):
        sensitivity = H_transposed[min(row, linearisation_count - 1)]
        for i in range(state_count):
            for j in range(i + 1):
                coefficient = covariance[row, i, j] * (1 if i == j else 2)
                for sensor in range(output_count):
                    variance[row, sensor] += coefficient * sensitivity[i, sensor] * sensitivity[j, sensor]
    return variance


@compile_kernel
def _predict_outputs(
    encoder: NetworkWeights,
    row_decoder: NetworkWeights,
    fit: Fit,
    observations: np.ndarray,
    inputs: BlockInputs,
    previous_features: np.ndarray,
    estimate: BlockEstimate,
    autoregression: tuple[np.ndarray, np.ndarray],
    row_count: int,
) -> tuple[tuple[np.ndarray, ...], ...]:
    """Return the signal and its variance, the samples for learning, and the predictor's next covariance and history."""
    (block_length, output_count), (feature_count, state_count) = observations.shape, fit.basis.shape
    filtered_features, transposed_basis = reconstruct_features(fit, estimate.filtered_mean), transpose_matrix(fit.basis)
    windows, is_informative = evaluate_network(row_decoder, filtered_features), np.empty(block_length, np.bool_)
    for row in range(block_length):
        used_count = 0
        for sensor in range(output_count):
            if estimate.is_used[row, sensor]:
                windows[row, sensor] = observations[row, sensor]
                used_count += 1
        is_informative[row] = used_count >= min(state_count, (output_count + 1) // 2)
    features = evaluate_network(encoder, windows)

    innovations, corrections = project_features(fit, features), estimate.filtered_mean.copy()
    for row in range(block_length):
        has_error = is_informative[row] and not inputs.is_held[row]
        for state in range(state_count):
            innovations[row, state] -= estimate.predicted_mean[row, state] if is_informative[row] else np.nan
            corrections[row, state] -= estimate.predicted_mean[row, state] if has_error else np.nan
    predicted_states, lagged_innovations, history = predict_innovations(innovations, fit.basis, *autoregression)
    add_block(predicted_states, 0, 0, estimate.predicted_mean, 1.0)
    predicted_features = reconstruct_features(fit, predicted_states)
    H_transposed = compute_jacobian(row_decoder, predicted_features, transposed_basis)
    signal_variance = _compute_signal_variance(H_transposed, estimate.predicted_covariance, row_count)

    regressors = np.zeros((block_length, feature_count + fit.B.shape[1]))
    add_block(regressors, 0, 0, previous_features.reshape(1, -1), 1.0)
    add_block(regressors, 1, 0, copy_block(filtered_features, 0, 0, block_length - 1, feature_count), 1.0)
    add_block(regressors, 0, feature_count, inputs.driving_values, 1.0)
    # The directions outside the basis get the variance of the weakest state.
    state_covariance = estimate.final_covariance.copy()
    add_to_diagonal(state_covariance, -fit.variances[-1])
    feature_covariance = transform_covariance(fit.basis, state_covariance)
    add_to_diagonal(feature_covariance, fit.variances[-1])
    errors = corrections @ transposed_basis
    return (
        (evaluate_network(row_decoder, predicted_features), signal_variance),
        (windows, features, is_informative, errors, regressors, filtered_features, lagged_innovations),
        (feature_covariance, history),
    )
