"""Features of a window of standardised rows, and the sensor noise estimated from their reconstruction residual."""

import numpy as np
import torch
from torch import nn
lazy from scipy.optimize import nnls

from latentdrift.ops.network import Network
from latentdrift.recursive.feature_map import FeatureMap
from latentdrift.storage.formats import Payload

_RESIDUAL_WINDOW_ROWS = 150


class Autoencoder(nn.Module):
    """A window holds the outputs of `lag_count` rows, newest first, and then the inputs of all but the newest."""

    def __init__(
        self, output_count: int, input_count: int, lag_count: int, feature_count: int, hidden_sizes: list[int]
    ) -> None:
        super().__init__()
        self.output_count = output_count
        self.input_count = input_count
        self.lag_count = lag_count
        self.feature_count = feature_count
        self.hidden_sizes = hidden_sizes
        self.window_output_count = lag_count * output_count
        window_size = self.window_output_count + (lag_count - 1) * input_count
        self.encoder = Network(window_size, hidden_sizes, feature_count)
        self.decoder = Network(feature_count, hidden_sizes, window_size)
        self.double()

    @property
    def arguments(self) -> Payload:
        return {
            "output_count": self.output_count,
            "input_count": self.input_count,
            "lag_count": self.lag_count,
            "feature_count": self.feature_count,
            "hidden_sizes": self.hidden_sizes,
        }

    @property
    def is_linear(self) -> bool:
        return not self.hidden_sizes

    def create_feature_map(self) -> FeatureMap:
        return FeatureMap(self.encoder, self.decoder, self.output_count, self.lag_count)

    def run_gradient_step(self, windows: torch.Tensor, learning_rate: float) -> None:
        """Reduce the reconstruction error by one step, with the gradient's norm clipped to 1."""
        weights = list(self.requires_grad_().parameters())
        with torch.enable_grad():
            reconstruction = self.decoder.forward_standardised(self.encoder.forward_standardised(windows))
            gradients = torch.autograd.grad((reconstruction - windows).square().mean(), weights)
        step_size = learning_rate / max(1.0, torch.nn.utils.get_total_norm(gradients).item())
        with torch.no_grad():
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.sub_(step_size * gradient)


class ResidualNoiseEstimator:
    """Estimates sensor variances from the autoencoder's residual r, which omits the noise that is reconstructed.

    With `M = I − ∂decode(encode(y))/∂y`, the correction solves `E[r²] = (M ∘ M) diag(R)` for R ≥ 0.
    """

    def __init__(self, autoencoder: Autoencoder) -> None:
        self.mean_squared_residuals = np.zeros(autoencoder.window_output_count)
        self.weight = 0.0
        self.corrected_variance = np.zeros(autoencoder.output_count)

    @property
    def raw_variance(self) -> np.ndarray:
        return self.mean_squared_residuals.reshape(-1, len(self.corrected_variance)).mean(0)

    def add_windows(self, feature_map: FeatureMap, windows: np.ndarray) -> None:
        self.weight = self.weight * np.exp(-len(windows) / _RESIDUAL_WINDOW_ROWS) + len(windows)
        deviations = feature_map.compute_squared_residuals(windows) - self.mean_squared_residuals
        self.mean_squared_residuals = self.mean_squared_residuals + deviations.sum(0) / self.weight
        gains = feature_map.compute_residual_gains(windows)
        self.corrected_variance, _ = nnls(gains, self.mean_squared_residuals, maxiter=50 * feature_map.output_count)

    def encode_state(self) -> Payload:
        return {
            "mean_squared_residuals": self.mean_squared_residuals,
            "weight": self.weight,
            "corrected_variance": self.corrected_variance,
        }

    def restore_state(self, state: Payload) -> None:
        self.mean_squared_residuals = state["mean_squared_residuals"]
        self.weight = state["weight"]
        self.corrected_variance = state["corrected_variance"]
