"""A multilayer perceptron for many small inputs.

BLAS would pass over all particles once for each layer. This kernel takes one vector of particles through every
layer while it is in the cache, with the accumulators of four outputs in registers.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from latentdrift.backend.cpu import elementary
from latentdrift.backend.cpu.simd import (
    broadcast_to_vector,
    get_vector_length,
    load_vector,
    multiply_add,
    offset_pointer,
    store_vector,
)
from latentdrift.jit import inner

_GROUP_SIZE = 4  # outputs that are accumulated together


def pack_perceptron(arrays: Sequence[np.ndarray], activation: str) -> np.ndarray:
    """Pack the weights, the biases and the skip matrix, each [sets, …], to [sets, size] in the kernel's order."""
    layer_count, skip_matrix = len(arrays) // 2, arrays[-1]
    set_count, _, input_count = skip_matrix.shape
    weights, biases = arrays[:layer_count], arrays[layer_count:-1]
    header = [activation == "silu", layer_count, input_count, *(bias.shape[1] for bias in biases)]
    parts = [np.tile(header, (set_count, 1))]
    for layer, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        table = np.concatenate([bias[..., None], *[skip_matrix] * (layer == layer_count - 1), weight], 2)
        padded = np.pad(table, ((0, 0), (0, -table.shape[1] % _GROUP_SIZE), (0, 0)))
        parts.append(padded.reshape(set_count, -1, _GROUP_SIZE, table.shape[2]).swapaxes(2, 3).reshape(set_count, -1))
    return np.hstack(parts)


@inner
def _apply_layer(weights: Any, source: Any, input_count: int, target: Any, output_count: int) -> Any:
    """Return the pointer to the next layer's weights."""
    length = get_vector_length(source)
    for output in range(0, output_count, _GROUP_SIZE):
        a, b = broadcast_to_vector(weights[0]), broadcast_to_vector(weights[1])
        c, d = broadcast_to_vector(weights[2]), broadcast_to_vector(weights[3])
        for k in range(input_count):
            x, w = load_vector(source, k * length), offset_pointer(weights, (k + 1) * _GROUP_SIZE)
            a, b = multiply_add(a, broadcast_to_vector(w[0]), x), multiply_add(b, broadcast_to_vector(w[1]), x)
            c, d = multiply_add(c, broadcast_to_vector(w[2]), x), multiply_add(d, broadcast_to_vector(w[3]), x)
        store_vector(target, output * length, a)
        store_vector(target, (output + 1) * length, b)
        store_vector(target, (output + 2) * length, c)
        store_vector(target, (output + 3) * length, d)
        weights = offset_pointer(weights, (input_count + 1) * _GROUP_SIZE)
    return weights


@inner
def _apply_activation(values: Any, count: int, is_silu: bool) -> None:
    if is_silu:
        for k in range(count):
            values[k] = elementary.silu(values[k])
    else:
        for k in range(count):
            values[k] = elementary.tanh(values[k])


@inner
def run_perceptron(packed: Any, lanes: Any, lane_count: int, input_addresses: Any, output_addresses: Any) -> None:
    """The addresses are offsets from `lanes`."""
    is_silu, layer_count, sizes = packed[0] > 0, int(packed[1]), offset_pointer(packed, 2)
    input_count, max_width, length = int(sizes[0]), 0, get_vector_length(lanes)
    for layer in range(layer_count):
        max_width = max(max_width, int(sizes[layer + 1]))
    # Two buffers alternate. Each holds the input and then one layer, so that the last layer can read both.
    buffer_size, layer_offset = (input_count + max_width + _GROUP_SIZE) * length, input_count * length
    scratch = np.empty(2 * buffer_size + 16, type(packed[0]))
    source = offset_pointer(scratch, -np.int64(scratch.ctypes.data) % 64 // scratch.itemsize)
    target = offset_pointer(source, buffer_size)
    for start in range(0, lane_count, length):
        for k in range(input_count):
            values = load_vector(lanes, input_addresses[k] + start)
            store_vector(source, k * length, values)
            store_vector(target, k * length, values)
        weights = offset_pointer(sizes, layer_count + 1)
        for layer in range(layer_count):
            is_last, width = layer == layer_count - 1, int(sizes[layer + 1])
            inputs = source if is_last or layer == 0 else offset_pointer(source, layer_offset)
            outputs = offset_pointer(target, layer_offset)
            weights = _apply_layer(weights, inputs, int(sizes[layer]) + input_count * is_last, outputs, width)
            if not is_last:
                _apply_activation(outputs, width * length, is_silu)
            source, target = target, source
        for k in range(int(sizes[layer_count])):
            values = load_vector(source, layer_offset + k * length)
            store_vector(lanes, output_addresses[k] + start, values)
    scratch[0] = 0  # pointers hold no reference to the array
