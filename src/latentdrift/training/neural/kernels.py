"""An observer's rollout and its forward sensitivities, compiled by Numba. They process one window at a time.

In torch, each row of a window would cost a dozen calls, whose overhead exceeds the arithmetic many times.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numba import float32 as f32
from numba import uint64

from latentdrift.jit import compile_kernel, inline_in_place
from latentdrift.ops.vectors import add_scaled, compute_dot

type WindowArrays = tuple[np.ndarray, ...]  # the fields of `Windows`

_VECTOR_LENGTH = 32  # of an unrolled loop; a remainder would be processed one number at a time
_MIN_SENSITIVITY = f32(1e-15)  # smaller ones are flushed to zero, since arithmetic on subnormal numbers is slow


class PackedNetwork(NamedTuple):
    """A `Network` as arrays, with the buffers of its last evaluation. Layer 0 is the input."""

    parameters: np.ndarray  # as `Network.parameters`, but hidden layers' weights are transposed, so loops vectorise
    sizes: np.ndarray  # of the input and of each hidden layer
    weight_offsets: np.ndarray  # in `parameters`, of the matrix that reads each layer
    bias_offsets: np.ndarray  # of each hidden layer
    is_tanh: bool
    values: np.ndarray  # [layers, width]
    slopes: np.ndarray  # [layers, width], of the activation
    adjoints: np.ndarray  # [layers, width], the derivatives of one output by `values`
    output: np.ndarray

    @classmethod
    def build_from_vector(cls, vector: np.ndarray, layer_sizes: list[int], activation: str) -> PackedNetwork:
        """`vector` starts with the parameters. `layer_sizes` are those of the input, hidden and output layers."""
        input_count, *hidden, output_count = layer_sizes
        weight_counts = [fan_in * fan_out * bool(hidden) for fan_in, fan_out in pairwise(layer_sizes)]
        offsets = np.array(list(accumulate([(input_count + 1) * output_count, *weight_counts, *hidden])))
        sizes = np.array(layer_sizes[:-1])
        weight_offsets, bias_offsets = offsets[: len(sizes)], offsets[len(sizes) :]
        values, slopes, adjoints = np.zeros((3, len(sizes), max(layer_sizes)), np.float32)
        is_tanh, output = activation == "tanh", np.zeros(output_count, np.float32)
        return cls(
            vector[: offsets[-1]], sizes, weight_offsets, bias_offsets, is_tanh, values, slopes, adjoints, output
        )


class PackedObserver(NamedTuple):
    drift: PackedNetwork
    decoder: PackedNetwork
    decoder_mask: np.ndarray
    gain: np.ndarray
    initial_state_matrix: np.ndarray
    saturation_levels: np.ndarray


@inline_in_place
def _compute_sigmoid(x: float) -> float:
    """`exp(−x)` is the 32nd power of a Taylor series, which vectorises. The error is below float32's rounding."""
    z = min(max(x, -24.0), 24.0) * (-1 / 32)
    root = 1 + z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120 + z * (1 / 720))))))
    for _ in range(5):
        root *= root
    return f32(1) / f32(1 + root)


@inline_in_place
def _evaluate_network(network: PackedNetwork) -> None:
    """Compute `network.output` from `network.values[0]`."""
    parameters, sizes, weight_offsets, bias_offsets, is_tanh, values, slopes, _, output = network
    for layer in range(1, len(sizes)):
        value, slope, size = values[layer], slopes[layer], sizes[layer]
        for unit in range(size):
            value[unit] = parameters[uint64(bias_offsets[layer - 1] + unit)]
        for index in range(sizes[layer - 1]):
            add_scaled(value, 0, values[layer - 1, index], parameters, weight_offsets[layer - 1] + index * size, size)
        if is_tanh:
            for unit in range(size):
                value[unit] = f32(2) * _compute_sigmoid(2 * value[unit]) - f32(1)
                slope[unit] = f32(1) - value[unit] * value[unit]
        else:
            for unit in range(size):
                sigmoid = _compute_sigmoid(value[unit])
                value[unit] *= sigmoid
                slope[unit] = sigmoid + value[unit] * (f32(1) - sigmoid)
    last_layer = len(sizes) - 1
    for index in range(len(output)):
        total = parameters[len(output) * sizes[0] + index] + compute_dot(
            parameters, index * sizes[0], values[0], sizes[0]
        )
        if last_layer:
            total += compute_dot(parameters, weight_offsets[-1] + index * sizes[-1], values[last_layer], sizes[-1])
        output[index] = total


@inline_in_place
def _add_gradient(network: PackedNetwork, output_index: int, scale: float, gradient: np.ndarray) -> None:
    """Add `scale` times an output's derivative by the parameters to `gradient`. `adjoints[0]` is that by the input."""
    parameters, sizes, weight_offsets, bias_offsets, _, values, slopes, adjoints, output = network
    last_layer = len(sizes) - 1
    offset = weight_offsets[-1] + output_index * sizes[-1] if last_layer else 0
    for unit in range(sizes[-1]):
        adjoints[last_layer, unit] = scale * parameters[uint64(offset + unit)] if last_layer else 0
    if last_layer:
        add_scaled(gradient, offset, scale, values[last_layer], 0, sizes[-1])
    for layer in range(last_layer, 0, -1):
        adjoint, slope, size = adjoints[layer], slopes[layer], sizes[layer]
        for unit in range(size):
            adjoint[unit] *= slope[unit]
        add_scaled(gradient, bias_offsets[layer - 1], f32(1), adjoint, 0, size)
        for index in range(sizes[layer - 1]):
            offset = weight_offsets[layer - 1] + index * size
            add_scaled(gradient, offset, values[layer - 1, index], adjoint, 0, size)
            adjoints[layer - 1, index] = compute_dot(parameters, offset, adjoint, size)
    add_scaled(gradient, output_index * sizes[0], scale, values[0], 0, sizes[0])
    add_scaled(adjoints[0], 0, scale, parameters, output_index * sizes[0], sizes[0])
    gradient[len(output) * sizes[0] + output_index] += scale


@inline_in_place
def _evaluate_point(observer: PackedObserver, point: np.ndarray) -> None:
    for index in range(len(point)):
        observer.drift.values[0, index] = point[index]
        observer.decoder.values[0, index] = point[index] * observer.decoder_mask[index]
    _evaluate_network(observer.drift)
    _evaluate_network(observer.decoder)


@inline_in_place
def _is_censored(observer: PackedObserver, index: int, observed: float) -> bool:
    """Return whether output `index` is observed at a saturation level, and predicted beyond it."""
    levels, predicted = observer.saturation_levels, observer.decoder.output[index]
    return levels[1, index] <= observed < predicted or predicted < observed <= levels[0, index]


@compile_kernel
def simulate_windows(
    observer: PackedObserver, windows: WindowArrays, corrected_row_count: int, points: np.ndarray, errors: np.ndarray
) -> None:
    """Fill `points` and `errors`, as `Observer.forward` does in torch."""
    outputs, observation_mask, inputs, step_ratios = windows
    (length, window_count, output_count), state_count = outputs.shape, len(observer.gain)
    states = np.empty((window_count, state_count))  # float32 would round the increments of an oversampled plant
    for window in range(window_count):
        for index in range(state_count):
            weights = observer.initial_state_matrix[index]
            states[window, index] = compute_dot(weights, 0, outputs[0, window], output_count)
            states[window, index] += compute_dot(weights, output_count, inputs[0, window], inputs.shape[2])
    for row in range(length):
        for window in range(window_count):
            state, point, error = states[window], points[row, window], errors[row, window]
            for index in range(len(point)):
                point[index] = state[index] if index < state_count else inputs[row, window, index - state_count]
            _evaluate_point(observer, point)
            for index in range(output_count):
                observed = outputs[row, window, index]
                difference = 0 if _is_censored(observer, index, observed) else observed - observer.decoder.output[index]
                error[index] = difference * observation_mask[row, window, index]
            for index in range(state_count):
                state[index] += step_ratios[row, window, 0] * observer.drift.output[index]
                if row < corrected_row_count:
                    state[index] += compute_dot(observer.gain[index], 0, error, output_count)


@inline_in_place
def _advance_sensitivity(drift: PackedNetwork, step_ratio: float, current: np.ndarray, following: np.ndarray) -> None:
    """Set `following` to `S + r (∂f/∂x S + ∂f/∂θ)`, for the `current` sensitivity S [D, parameters]."""
    state_count, parameter_count = current.shape
    for index in range(state_count):
        source, target = current[index], following[index]
        for column in range(parameter_count):
            target[column] = source[column] if abs(source[column]) > _MIN_SENSITIVITY else f32(0)
        _add_gradient(drift, index, step_ratio, target)
        for other in range(state_count):
            add_scaled(target, 0, drift.adjoints[0, other], current[other], 0, parameter_count)


@compile_kernel
def differentiate_windows(
    observer: PackedObserver,
    windows: WindowArrays,
    corrected_row_count: int,
    points: np.ndarray,
    errors: np.ndarray,
    weights: np.ndarray,
    jacobian: np.ndarray,
) -> None:
    """Fill `jacobian` [length, windows, M, parameters] with the derivatives of the predictions, times `weights`."""
    drift, decoder, _, gain, initial_state_matrix, _ = observer
    outputs, observation_mask, inputs, step_ratios = windows
    (length, window_count, output_count, parameter_count), state_count = jacobian.shape, len(gain)
    gain_start, decoder_start = len(drift.parameters), parameter_count - len(decoder.parameters)
    padded_count = -(-parameter_count // _VECTOR_LENGTH) * _VECTOR_LENGTH
    sensitivities, derivative = np.empty((2, state_count, padded_count), f32), np.empty(padded_count, f32)
    for window in range(window_count):
        sensitivities.fill(0)
        for index in range(state_count):
            offset = gain_start + gain.size + index * initial_state_matrix.shape[1]
            add_scaled(sensitivities[0, index], offset, f32(1), outputs[0, window], 0, output_count)
            add_scaled(sensitivities[0, index], offset + output_count, f32(1), inputs[0, window], 0, inputs.shape[2])
        for row in range(length):
            current, following = sensitivities[row % 2], sensitivities[1 - row % 2]
            _evaluate_point(observer, points[row, window])
            _advance_sensitivity(drift, step_ratios[row, window, 0], current, following)
            for output_index in range(output_count):
                cell = row, window, output_index
                derivative.fill(0)
                if observation_mask[cell] and not _is_censored(observer, output_index, outputs[cell]):
                    _add_gradient(decoder, output_index, f32(1), derivative[decoder_start:])
                    for index in range(state_count):
                        add_scaled(derivative, 0, decoder.adjoints[0, index], current[index], 0, padded_count)
                if row < corrected_row_count:
                    for index in range(state_count):
                        add_scaled(following[index], 0, -gain[index, output_index], derivative, 0, padded_count)
                        following[index, gain_start + index * output_count + output_index] += errors[cell]
                result, weight = jacobian[cell], weights[row, 0, output_index]
                for column in range(parameter_count):
                    result[column] = weight * derivative[column]
