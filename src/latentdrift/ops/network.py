"""The network that all learned models use."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.functional import linear

from latentdrift.backend import ACTIVATIONS, Perceptron, evaluate_perceptron, is_traced


class NetworkJacobian(NamedTuple):
    """The standardised network's value and derivatives at points [..., I]."""

    value: Tensor  # [..., O]
    input_jacobian: Tensor  # [..., O, I]
    layer_inputs: list[Tensor]  # [..., J] for each entry of `weights`
    preactivation_jacobians: list[Tensor]  # [..., O, H], of the output by each hidden layer's preactivation


class Network(nn.Module):
    """A linear map plus a multilayer perceptron that starts at zero.

    Its inputs and outputs are in the user's units, and are standardised internally.
    """

    input_mean: Tensor
    input_scale: Tensor
    output_mean: Tensor
    output_scale: Tensor

    def __init__(
        self, inputs: int, hidden: Sequence[int], outputs: int, activation: str = "silu", periods: Sequence[float] = ()
    ) -> None:
        """`periods` has, for each of the first inputs, the period of the network in that input, or 0."""
        super().__init__()
        self.periods = list(periods)
        self.activation, self.hidden = activation, list(hidden)
        self.matrix = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))
        sizes = list(pairwise([inputs, *hidden, outputs])) if hidden else []
        self.weights = nn.ParameterList(torch.zeros(fan_out, fan_in) for fan_in, fan_out in sizes)
        self.biases = nn.ParameterList(torch.zeros(size) for size in hidden)
        for name, size in (("input", inputs), ("output", outputs)):
            self.register_buffer(f"{name}_mean", torch.zeros(size))
            self.register_buffer(f"{name}_scale", torch.ones(size))

    @torch.no_grad()
    def initialise_weights(self, generator: torch.Generator, gain: float = 1.0) -> None:
        for weight, bias in zip(self.weights, self.biases, strict=False):  # the last weight stays zero
            weight.copy_(torch.randn(weight.shape, generator=generator) * gain / weight.shape[1] ** 0.5)
            bias.copy_(torch.randn(bias.shape, generator=generator) * gain / 2)

    def get_parameters(self) -> list[nn.Parameter]:
        """Return the same as `parameters`, which takes several times as long."""
        return [self.matrix, self.bias, *self.weights._parameters.values(), *self.biases._parameters.values()]  # type: ignore[list-item]

    def get_hidden_weights(self) -> list[nn.Parameter]:
        return self.get_parameters()[2 : 2 + len(self.hidden)]

    @torch.no_grad()
    def transform_inputs(self, matrix: Tensor) -> None:
        """Compose the standardised network with `matrix` [D, D], which acts on its first D inputs."""
        for weight in (self.matrix, *self.weights[:1]):
            weight[:, : len(matrix)] = weight[:, : len(matrix)].to(matrix) @ matrix

    @torch.no_grad()
    def transform_outputs(self, matrix: Tensor) -> None:
        """Multiply the standardised outputs by `matrix` [O, O]."""
        for parameter in (self.matrix, self.bias, *self.weights[-1:]):
            parameter.copy_(matrix @ parameter.to(matrix))

    @torch.no_grad()
    def embed_network(self, source: Network, input_indices: Sequence[int]) -> None:
        """Make the first outputs those of `source` on the inputs `input_indices`. No layer of `source` may be wider.

        The other hidden units and outputs keep their weights.
        """
        input_matrices = {source.matrix, *source.weights[:1]}
        for target, values in zip(self.get_parameters(), source.get_parameters(), strict=True):
            target[: len(values)] = 0
            if values in input_matrices:
                target[: len(values), input_indices] = values
            else:
                target[tuple(map(slice, values.shape))] = values

    def set_units(self, side: str, mean: ArrayLike, scale: ArrayLike) -> None:
        """`side` is `input` or `output`."""
        getattr(self, f"{side}_mean").copy_(torch.as_tensor(mean))
        getattr(self, f"{side}_scale").copy_(torch.as_tensor(scale))

    def forward_standardised(self, x: Tensor) -> Tensor:
        """Evaluate the network on standardised inputs, and return standardised outputs."""
        result = linear(x, self.matrix, self.bias)
        if not self.hidden:
            return result
        *weights, last = self.weights._parameters.values()  # indexing a ParameterList costs more than a layer
        for weight, bias in zip(weights, self.biases._parameters.values(), strict=True):
            x = ACTIVATIONS[self.activation](linear(x, weight, bias))  # type: ignore[arg-type]
        return result + linear(x, last)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        if self.periods:
            x = wrap_columns(x, self.periods)
        if is_traced(x):
            perceptron = self.fold_units()
            return (
                evaluate_perceptron(perceptron, x)
                if self.hidden
                else linear(x, *perceptron.weights, *perceptron.biases)
            )
        standardised_output = self.forward_standardised((x - self.input_mean) / self.input_scale)
        return standardised_output * self.output_scale + self.output_mean

    @torch.no_grad()
    def compute_jacobian(self, points: Tensor, output_count: int | None = None) -> NetworkJacobian:
        """Differentiate the first `output_count` outputs of `forward_standardised`, by the chain rule.

        It is about ten times as fast as one backward pass for each output.
        """
        matrix = self.matrix[:output_count]
        value = linear(points, matrix, self.bias[:output_count])
        if not self.hidden:
            return NetworkJacobian(value, matrix.expand(*points.shape[:-1], -1, -1), [], [])
        *hidden_weights, output_weight = self.weights.parameters()
        layer_inputs, slopes = [points], []
        for weight, bias in zip(hidden_weights, self.biases.parameters(), strict=True):
            preactivation = linear(layer_inputs[-1], weight, bias).requires_grad_()
            with torch.enable_grad():
                activation = ACTIVATIONS[self.activation](preactivation)
                slopes.append(torch.autograd.grad(activation.sum(), preactivation)[0])
            layer_inputs.append(activation.detach())
        jacobian: Tensor = output_weight[:output_count]
        value = value + linear(layer_inputs[-1], jacobian)
        preactivation_jacobians: list[Tensor] = []
        for weight, slope in zip(hidden_weights[::-1], slopes[::-1], strict=True):
            preactivation_jacobians.insert(0, jacobian * slope[..., None, :])
            jacobian = preactivation_jacobians[0] @ weight
        return NetworkJacobian(value, matrix + jacobian, layer_inputs, preactivation_jacobians)

    def compute_linear_map(self) -> Tensor:
        """Return the matrix of the linear part, in the user's units."""
        return self.output_scale[:, None] * self.matrix / self.input_scale

    def fold_units(self) -> Perceptron:
        """Return the equivalent perceptron in the user's units. Without hidden layers, it has one layer."""
        matrix = self.compute_linear_map()
        output_bias = self.output_mean + self.output_scale * self.bias - matrix @ self.input_mean
        if not self.hidden:
            return Perceptron((matrix,), (output_bias,), torch.zeros_like(matrix), self.activation)
        first_weight = self.weights[0] / self.input_scale
        weights = first_weight, *list(self.weights)[1:-1], self.output_scale[:, None] * self.weights[-1]
        biases = self.biases[0] - first_weight @ self.input_mean, *list(self.biases)[1:], output_bias
        return Perceptron(weights, biases, matrix, self.activation)


def wrap_columns(values: Tensor, periods: Sequence[float | None]) -> Tensor:
    """Reduce each of the first columns of `values` that has a period to within half that period of zero."""
    lengths = [period or 0.0 for period in periods] + [0.0] * (values.shape[-1] - len(periods))
    turn_counts = (values * values.new_tensor([length and 1 / length for length in lengths]) + 0.5).floor()
    return values - values.new_tensor(lengths) * turn_counts


def concatenate_inputs(x: Tensor, u: Tensor) -> Tensor:
    """Concatenate states [B, N, D] and inputs [B, 1 or N, U] along the last axis."""
    return torch.cat([x, u.expand(*x.shape[:-1], -1)], -1) if u.shape[-1] else x
