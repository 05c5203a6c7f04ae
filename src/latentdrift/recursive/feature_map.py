"""Evaluate an autoencoder in compiled code. On a block of rows, torch's overhead would exceed the arithmetic."""

from typing import NamedTuple

import numpy as np

from latentdrift.jit import compile_kernel
from latentdrift.recursive.matrices import add_block, add_to_rows, transpose_matrix
lazy from latentdrift.ops.network import Network

_MAX_JACOBIAN_SAMPLES = 16


class NetworkWeights(NamedTuple):
    """`x matrix + bias + silu(x hidden_weight + hidden_bias) output_weight`. A linear network has no hidden units."""

    matrix: np.ndarray  # [I, O]
    bias: np.ndarray  # [O]
    hidden_weight: np.ndarray  # [I, H]
    hidden_bias: np.ndarray  # [H]
    output_weight: np.ndarray  # [H, O]

    @classmethod
    def copy_from_network(cls, network: Network, output_count: int | None = None) -> NetworkWeights:
        """Keep the first `output_count` outputs of `network`, which has at most one hidden layer."""
        matrix, bias = network.matrix[:output_count], network.bias[:output_count]
        if network.hidden:
            (hidden_weight, output_weight), (hidden_bias,) = network.weights, network.biases
        else:
            hidden_weight, hidden_bias, output_weight = matrix[:0], bias[:0], matrix[:, :0]
        tensors = matrix, bias, hidden_weight, hidden_bias, output_weight[:output_count]
        return cls(*(tensor.numpy(force=True).T.copy() for tensor in tensors))


@compile_kernel
def evaluate_network(network: NetworkWeights, points: np.ndarray) -> np.ndarray:
    values = add_to_rows(points @ network.matrix, network.bias, 1.0)
    if len(network.hidden_bias):
        activations = points @ network.hidden_weight
        for row in range(len(points)):
            for unit in range(len(network.hidden_bias)):
                preactivation = activations[row, unit] + network.hidden_bias[unit]
                activations[row, unit] = preactivation / (1 + np.exp(-preactivation))
        add_block(values, 0, 0, activations @ network.output_weight, 1.0)
    return values


@compile_kernel
def compute_jacobian(network: NetworkWeights, points: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return the derivatives [n, D, O] along `directions` [D, I]. For a linear network, n is 1."""
    linear_derivatives, hidden_count = directions @ network.matrix, len(network.hidden_bias)
    direction_count, output_count = linear_derivatives.shape
    if not hidden_count:
        return linear_derivatives.reshape(1, direction_count, output_count)
    products, hidden_derivatives = points @ network.hidden_weight, directions @ network.hidden_weight
    scaled_derivatives = np.empty((len(points) * direction_count, hidden_count))
    for row in range(len(points)):
        for unit in range(hidden_count):
            preactivation = products[row, unit] + network.hidden_bias[unit]
            sigmoid = 1 / (1 + np.exp(-preactivation))
            slope = sigmoid * (1 + preactivation * (1 - sigmoid))
            for direction in range(direction_count):
                scaled_derivatives[row * direction_count + direction, unit] = (
                    slope * hidden_derivatives[direction, unit]
                )
    derivatives = scaled_derivatives @ network.output_weight
    for row in range(len(points)):
        add_block(derivatives, row * direction_count, 0, linear_derivatives, 1.0)
    return derivatives.reshape(len(points), direction_count, output_count)


@compile_kernel
def _compute_feature_noise(
    encoder: NetworkWeights, windows: np.ndarray, sensor_variances: np.ndarray, lag_count: int
) -> np.ndarray:
    output_count, feature_count = len(sensor_variances), len(encoder.bias)
    directions = np.zeros((lag_count * output_count, len(encoder.matrix)))
    for index in range(len(directions)):
        directions[index, index] = np.sqrt(sensor_variances[index % output_count])
    derivatives = compute_jacobian(encoder, windows, directions)
    factor, noise = derivatives.reshape(-1, feature_count), np.zeros((feature_count, feature_count))
    add_block(noise, 0, 0, transpose_matrix(factor) @ factor, 1 / len(derivatives))
    return noise


class FeatureMap:
    """An immutable copy of an autoencoder's weights."""

    def __init__(self, encoder: Network, decoder: Network, output_count: int, lag_count: int) -> None:
        self.output_count, self.lag_count = output_count, lag_count
        self.window_output_count, self.is_linear = lag_count * output_count, not encoder.hidden
        self.encoder, self.decoder = map(NetworkWeights.copy_from_network, (encoder, decoder))
        self.row_decoder = NetworkWeights.copy_from_network(decoder, output_count)  # of a window's newest outputs

    def encode_windows(self, windows: np.ndarray) -> np.ndarray:
        return evaluate_network(self.encoder, np.ascontiguousarray(windows))

    def decode_windows(self, features: np.ndarray) -> np.ndarray:
        return evaluate_network(self.decoder, features)

    def compute_feature_noise(self, windows: np.ndarray, sensor_variances: np.ndarray) -> np.ndarray:
        """Return `E[J R Jᵀ]`, the covariance [F, F] that `sensor_variances` [M] cause in the features."""
        if self.is_linear and self.lag_count == 1:  # the commonest design, for which J is the encoder's matrix
            return (self.encoder.matrix.T * sensor_variances).dot(self.encoder.matrix)
        return _compute_feature_noise(self.encoder, _subsample_windows(windows), sensor_variances, self.lag_count)

    def compute_residual_gains(self, windows: np.ndarray) -> np.ndarray:
        """Return the gain [lag_count · M, M] from each sensor's variance to each mean squared residual."""
        windows, size = _subsample_windows(windows), self.window_output_count
        encoder_derivatives = compute_jacobian(self.encoder, windows, np.eye(size, windows.shape[1]))
        features = self.encode_windows(windows)
        decoder_derivatives = compute_jacobian(self.decoder, features, np.eye(features.shape[1]))[..., :size]
        gains = np.square(np.eye(size) - encoder_derivatives @ decoder_derivatives).mean(0)
        return gains.reshape(self.lag_count, self.output_count, size).sum(0).T

    def compute_squared_residuals(self, windows: np.ndarray) -> np.ndarray:
        return np.square(windows - self.decode_windows(self.encode_windows(windows)))[:, : self.window_output_count]


def build_windows(outputs: np.ndarray, inputs: np.ndarray, lag_count: int) -> np.ndarray:
    """Return one window for each row that has `lag_count − 1` predecessors."""
    row_indices = np.arange(lag_count - 1, len(outputs))[:, None] - np.arange(lag_count)
    parts = outputs.take(row_indices, 0), inputs.take(row_indices[:, 1:], 0)
    return np.concatenate([part.reshape(len(row_indices), -1) for part in parts], 1)


def _subsample_windows(windows: np.ndarray) -> np.ndarray:
    return windows[:: len(windows) // _MAX_JACOBIAN_SAMPLES + 1].copy()
