"""Predict windows of a log: estimate the state from the first rows, then simulate the rest in a free run."""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.functional import linear

from latentdrift.ops.network import Network
from latentdrift.ops.regression import fit_ridge_regression
from latentdrift.training.neural.kernels import PackedNetwork, PackedObserver, differentiate_windows, simulate_windows
from latentdrift.training.neural.subspace import LinearFit
from latentdrift.training.windows import Windows

_MIN_RELATIVE_VARIANCE = 1e-8  # of a direction of the state, to that of the largest


class Rollout(NamedTuple):
    points: Tensor  # [length, windows, D + U], each row's state followed by its inputs
    errors: Tensor  # [length, windows, M], observed minus predicted outputs; 0 where missing or censored


class Observer(nn.Module):
    """A latent model with its encoder, in standardised units.

    The encoder runs the model itself over `lag_count` rows, and corrects its state by a learned gain. It therefore
    accepts missing values and uneven steps, and is always consistent with the dynamics.
    """

    saturation_levels: Tensor  # [2, M]
    decoder_mask: Tensor  # [D + U], 0 for the inputs without feedthrough
    increment_scale = 1.0  # the typical change of a state in one step, which is the unit of the drift's weights

    def __init__(
        self, drift: Network, decoder: Network, saturation_levels: Tensor, lag_count: int, has_feedthrough: ArrayLike
    ) -> None:
        super().__init__()
        self.drift, self.decoder, self.lag_count = drift, decoder, lag_count
        self.state_count, self.output_count = len(drift.bias), len(decoder.bias)
        input_count = drift.matrix.shape[1] - self.state_count
        self.gain = nn.Parameter(torch.zeros(self.state_count, self.output_count))
        self.initial_state_matrix = nn.Parameter(torch.zeros(self.state_count, self.output_count + input_count))
        self.register_buffer("saturation_levels", saturation_levels)
        decoder_mask = torch.cat([torch.ones(self.state_count), torch.tensor(has_feedthrough, dtype=torch.float32)])
        self.register_buffer("decoder_mask", decoder_mask, persistent=False)

    @torch.no_grad()
    def load_linear_fit(self, fit: LinearFit) -> Observer:
        for network, affine_map in ((self.drift, fit.transition), (self.decoder, fit.decoder)):
            network.matrix.copy_(torch.as_tensor(affine_map[:, :-1]))
            network.bias.copy_(torch.as_tensor(affine_map[:, -1]))
        self.drift.matrix.diagonal().sub_(1)
        self.gain.copy_(torch.as_tensor(fit.gain))
        self.initial_state_matrix.copy_(torch.as_tensor(fit.initial_state_matrix))
        return self

    @torch.no_grad()
    def whiten_states(self, windows: Windows) -> None:
        """Transform this linear observer so that its states in `windows` are centred, uncorrelated and of variance 1.

        Fitting changes the coordinates freely, and a perceptron cannot resolve a state whose range is small.
        """
        state_count, first_row = self.state_count, min(self.lag_count, len(windows.outputs) - 1)
        is_observed = windows.observation_mask[first_row:].any(-1)
        points = self(windows, len(windows.outputs)).points[first_row:][is_observed].double()
        if len(points) <= state_count or not points.isfinite().all():
            return
        states, inputs = points[:, :state_count], points[:, state_count:]
        regressors = torch.cat([windows.outputs[first_row:][is_observed], inputs, torch.ones_like(states[:, :1])], 1)
        ridge = (regressors.shape[1] / len(regressors)) ** 2  # negligible, except for a wide log
        regression = torch.from_numpy(fit_ridge_regression(regressors.numpy(), states.numpy(), ridge))
        origin = regression[:, -1]  # the state at the mean outputs and inputs, where a window's first state is 0
        variances, axes = torch.linalg.eigh((states - origin).T @ (states - origin) / len(states))
        stds = variances.clamp(min=_MIN_RELATIVE_VARIANCE * variances[-1]).sqrt()
        whitening, inverse = axes / stds @ axes.T, axes * stds @ axes.T
        increments = self.drift.forward_standardised(points.float()).double() @ whitening
        self.increment_scale = increments.square().mean().sqrt().item() or 1.0
        for network in (self.drift, self.decoder):
            network.bias.add_(network.matrix[:, :state_count].double() @ origin)
        self._transform_states(whitening, inverse)
        self.initial_state_matrix.copy_(whitening @ regression[:, :-1])

    def shrink_states(self, covariance: Tensor) -> None:
        """Rescale the directions in which `covariance` [D, D] exceeds 1, so that it is 1 there."""
        variances, axes = torch.linalg.eigh(covariance)
        stds = variances.clamp(min=1).sqrt()
        self._transform_states(axes / stds @ axes.T, axes * stds @ axes.T)

    def rotate_states(self, axes: Tensor) -> None:
        """Make the orthonormal columns of `axes` [D, D] the state's axes. The predictions do not change."""
        self._transform_states(axes.T, axes)

    @torch.no_grad()
    def embed_observer(self, source: Observer) -> None:
        """Take the predictions of `source`, which may have fewer states and hidden units. It gets the first of each."""
        state_count = source.state_count
        input_indices = [*range(state_count), *range(self.state_count, len(self.decoder_mask))]
        self.drift.embed_network(source.drift, input_indices)
        self.decoder.embed_network(source.decoder, input_indices)
        self.gain[:state_count], self.initial_state_matrix[:state_count] = source.gain, source.initial_state_matrix
        self.increment_scale = source.increment_scale

    def build_parameter_vector(self, values: Mapping[nn.Parameter, Tensor | float], default: float) -> Tensor:
        """Return a value for each flattened parameter: its entry of `values`, broadcast, or else `default`."""
        return self.flatten_parameters(
            {parameter: torch.zeros_like(parameter) + values.get(parameter, default) for parameter in self.parameters()}
        )

    def flatten_parameters(self, values: Mapping[nn.Parameter, Tensor] | None = None) -> Tensor:
        """Return the parameters, or the entry of `values` for each, in the order of the Jacobian's columns."""
        return torch.cat([view.flatten() for view in self._get_parameter_views(values)])

    @torch.no_grad()
    def load_parameter_vector(self, vector: Tensor) -> None:
        views = self._get_parameter_views()
        for view, values in zip(views, vector.split([view.numel() for view in views]), strict=True):
            view.copy_(values.view(view.shape))

    def decode_points(self, points: Tensor) -> Tensor:
        return self.decoder.forward_standardised(points * self.decoder_mask)

    def forward(self, windows: Windows, lag_count: int | None = None) -> Rollout:
        """Correct the state at the first `lag_count` rows of each window."""
        lag_count = self.lag_count if lag_count is None else lag_count
        if self.gain.dtype == torch.float32 and not torch.is_grad_enabled():
            return self.run_compiled(self.flatten_parameters(), windows, lag_count)
        state = linear(torch.cat([windows.outputs[0], windows.inputs[0]], -1), self.initial_state_matrix)
        low, high = self._compute_censoring_bounds(windows)
        points, errors = [], []
        for row, (outputs, observation_mask, inputs, step_ratio) in enumerate(zip(*windows, strict=True)):
            points.append(torch.cat([state, inputs], -1))
            errors.append((outputs - self.decode_points(points[-1]).clamp(low[row], high[row])) * observation_mask)
            state = torch.addcmul(state, step_ratio, self.drift.forward_standardised(points[-1]))
            if row < lag_count:
                state = torch.addmm(state, errors[-1], self.gain.T)
        return Rollout(torch.stack(points), torch.stack(errors))

    def compute_jacobian(
        self,
        windows: Windows,
        rollout: Rollout,
        lag_count: int | None = None,
        weights: Tensor | None = None,
        buffer: np.ndarray | None = None,
    ) -> Tensor:
        """Return the derivatives [length, windows, M, parameters] of the predictions of `self(windows, lag_count)`.

        They are multiplied by `weights` [length, 1, M], and are 0 where the observation is missing or censored.
        A flat float32 `buffer` that is reused for the result saves the page faults of a new array.
        """
        vector, errors = self.flatten_parameters(), rollout.errors
        weights = torch.ones_like(errors[:, :1]) if weights is None else weights
        size = errors.numel() * len(vector)
        jacobian = (np.empty(size, np.float32) if buffer is None else buffer[:size]).reshape(*errors.shape, -1)
        lag_count = self.lag_count if lag_count is None else lag_count
        arrays = _convert_to_arrays(*rollout, weights)
        differentiate_windows(self._pack_parameters(vector), _convert_to_arrays(*windows), lag_count, *arrays, jacobian)
        return torch.from_numpy(jacobian).to(errors)

    def run_compiled(self, vector: Tensor, windows: Windows, lag_count: int) -> Rollout:
        """Return the result of `forward` for the flattened parameters `vector`, without a gradient."""
        length, window_count, input_count = windows.inputs.shape
        points = np.empty((length, window_count, self.state_count + input_count), np.float32)
        errors = np.empty(windows.outputs.shape, np.float32)
        simulate_windows(self._pack_parameters(vector), _convert_to_arrays(*windows), lag_count, points, errors)
        return Rollout(torch.from_numpy(points).to(vector.device), torch.from_numpy(errors).to(vector.device))

    @torch.no_grad()
    def _transform_states(self, matrix: Tensor, inverse: Tensor) -> None:
        """Replace the state x by `matrix @ x`."""
        self.drift.transform_inputs(inverse)
        self.decoder.transform_inputs(inverse)
        self.drift.transform_outputs(matrix)
        for parameter in (self.gain, self.initial_state_matrix):
            parameter.copy_(matrix @ parameter.to(matrix))

    def _get_parameter_views(self, values: Mapping[nn.Parameter, Tensor] | None = None) -> list[Tensor]:
        """The hidden layers' weights are transposed, as `PackedNetwork` requires."""
        drift, decoder = self.drift, self.decoder
        parameters = *drift.get_parameters(), self.gain, self.initial_state_matrix, *decoder.get_parameters()
        hidden_weights = {*drift.get_hidden_weights(), *decoder.get_hidden_weights()}
        tensors = parameters if values is None else [values[parameter] for parameter in parameters]
        return [tensor.T if key in hidden_weights else tensor for key, tensor in zip(parameters, tensors, strict=True)]

    def _pack_parameters(self, vector: Tensor) -> PackedObserver:
        parameters, decoder_mask, levels = _convert_to_arrays(vector, self.decoder_mask, self.saturation_levels)
        point_size, state_count, output_count = len(decoder_mask), self.state_count, self.output_count
        drift_sizes = [point_size, *self.drift.hidden, state_count]
        drift = PackedNetwork.build_from_vector(parameters, drift_sizes, self.drift.activation)
        ends = len(drift.parameters) + np.cumsum([0, self.gain.numel(), self.initial_state_matrix.numel()])
        gain, initial_state_matrix = (parameters[start:end].reshape(state_count, -1) for start, end in pairwise(ends))
        decoder_sizes = [point_size, *self.decoder.hidden, output_count]
        decoder = PackedNetwork.build_from_vector(parameters[ends[-1] :], decoder_sizes, self.decoder.activation)
        return PackedObserver(drift, decoder, decoder_mask, gain, initial_state_matrix, levels)

    def _compute_censoring_bounds(self, windows: Windows) -> tuple[Tensor, Tensor]:
        """Return bounds [length, windows, M] that make the error 0 for a prediction beyond a saturated observation."""
        outputs, (low, high) = windows.outputs, self.saturation_levels
        return torch.where(outputs <= low, outputs, -torch.inf), torch.where(outputs >= high, outputs, torch.inf)


def _convert_to_arrays(*tensors: Tensor) -> tuple[np.ndarray, ...]:
    """Return contiguous float32 arrays, so that each kernel is compiled only once."""
    return tuple(np.ascontiguousarray(tensor.numpy(force=True), np.float32) for tensor in tensors)
