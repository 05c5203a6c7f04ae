"""Lower a perceptron to Triton source. The hidden layers run on the tensor cores, and the thin outer ones do not."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from latentdrift.backend.gpu.plan import round_up_to_power_of_two
from latentdrift.backend.ir import Perceptron, TracingError

_MIN_WIDTH, _MAX_WIDTH = 16, 128  # of a padded layer; the weights of a wider one do not fit in shared memory


def pad_perceptron(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Pad the hidden widths of the weights, biases and skip matrix [sets, …] with zeros, to powers of two.

    Every weight matrix but the last is transposed, so that the kernel reads contiguous rows.
    """
    layer_count = len(tensors) // 2
    weights, biases = tensors[:layer_count], tensors[layer_count:-1]
    widths = [bias.shape[-1] for bias in biases[:-1]]
    if max(widths) > _MAX_WIDTH:
        raise TracingError(f"a hidden layer has width {max(widths)}, and the Triton backend takes up to {_MAX_WIDTH}")
    paddings = [0, *(max(round_up_to_power_of_two(width), _MIN_WIDTH) - width for width in widths), 0]
    padded = [pad(weight, (0, paddings[k], 0, paddings[k + 1])) for k, weight in enumerate(weights)]
    padded_biases = [pad(bias, (0, paddings[k + 1])) for k, bias in enumerate(biases)]
    return [*(weight.mT for weight in padded[:-1]), padded[-1], *padded_biases, tensors[-1]]


def pack_perceptrons(perceptrons: Sequence[Sequence[Tensor]]) -> Tensor:
    """Return [sets, size]."""
    return torch.cat([tensor.flatten(1) for tensors in perceptrons for tensor in pad_perceptron(tensors)], 1)


class PerceptronSource:
    def __init__(self, perceptron: Perceptron, tensors: Sequence[Tensor], offset: int) -> None:
        """`tensors` are the perceptron's, with a leading axis. It starts at `offset` in the packed weights."""
        padded = pad_perceptron(tensors)
        self.activation, self.layer_count = perceptron.activation, len(perceptron.weights)
        self.shapes = [tensor.shape[1:] for tensor in padded]
        *self.offsets, self.end_offset = accumulate((shape.numel() for shape in self.shapes), initial=offset)

    def generate_setup(self) -> list[str]:
        """Load the matrices between hidden layers, once for all steps."""
        lines = []
        for layer in range(1, self.layer_count - 1):
            offset, (input_count, output_count) = self.offsets[layer], self.shapes[layer]
            indices = f"{output_count} * tl.arange(0, {input_count})[:, None] + tl.arange(0, {output_count})[None, :]"
            lines.append(f"high{offset}, low{offset} = split_operand(tl.load(weights + {offset} + {indices}))")
        return lines

    def generate_evaluation(self, results: Sequence[str], inputs: Sequence[str]) -> list[str]:
        last_layer, bias_offsets = self.layer_count - 1, self.offsets[self.layer_count : -1]
        hidden = [f"{results[0]}_hidden{layer}" for layer in range(last_layer)]

        def load_row(offset: int, width: int, row: int = 0) -> str:
            return f"tl.load(weights + {offset + row * width} + tl.arange(0, {width}))[None, :]"

        lines = []
        for layer in range(last_layer):
            offset, width = self.offsets[layer], self.shapes[layer][1]
            if layer:
                terms = [f"multiply_matrices({hidden[layer - 1]}, high{offset}, low{offset})"]
            else:
                terms = [f"{x}[:, None] * {load_row(offset, width, k)}" for k, x in enumerate(inputs)]
            preactivation = " + ".join([load_row(bias_offsets[layer], width), *terms])
            lines.append(f"{hidden[layer]} = apply_{self.activation}({preactivation})")
        for row, result in enumerate(results):
            product = f"{hidden[-1]} * {load_row(self.offsets[last_layer], self.shapes[last_layer][1], row)}"
            skip_offset = self.offsets[-1] + row * len(inputs)
            terms = [f"{x} * tl.load(weights + {skip_offset + k})" for k, x in enumerate(inputs)]
            lines.append(
                f"{result} = tl.sum({product}, 1) + tl.load(weights + {bias_offsets[-1] + row}) + {' + '.join(terms)}"
            )
        return lines
