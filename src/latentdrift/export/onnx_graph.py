"""Convert one step of a model to an ONNX graph, and compare that graph with the model."""

import copy
import json
import logging
import warnings
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator
from onnxscript import opset20
from torch import Tensor, nn

from latentdrift.errors import LatentDriftError
from latentdrift.export.linearisation import compute_state_scale
from latentdrift.models.base import StateSpaceModel
from latentdrift.series import Columns

_INPUT_NAMES, _OUTPUT_NAMES = ("state", "input", "dt"), ("next_state", "output")
_SAMPLE_COUNT = 256
_TAYLOR_TERM_COUNT, _SQUARING_COUNT = 8, 16  # accurate to float32 for a matrix norm up to 10⁴


class ExportError(NamedTuple):
    """The largest differences between the graph and the model, relative to the scale of each state and output."""

    state: float
    output: float


class _Step(nn.Module):
    def __init__(self, model: StateSpaceModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, state: Tensor, input: Tensor, dt: Tensor) -> tuple[Tensor, Tensor]:
        return StateSpaceModel.forward(self.model, state, input, dt)  # a user's class may have its own `forward`


def convert_to_onnx(model: StateSpaceModel, columns: Columns) -> onnx.ModelProto:
    """Return the float32 graph of `model`, for any batch size. Its metadata holds `columns` and the step."""
    example = tuple(torch.from_numpy(array[:3]) for array in _draw_arguments(model))
    step = _Step(copy.deepcopy(model).float()).eval()
    batch_axis = {0: torch.export.Dim("batch")}
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):  # they log each optimisation, and absent optional packages
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # of deprecations inside torch
        try:
            program = torch.onnx.export(
                step,
                example,
                input_names=_INPUT_NAMES,
                output_names=_OUTPUT_NAMES,
                dynamic_shapes=(batch_axis,) * len(example),
                opset_version=opset20.version,
                custom_translation_table={torch.ops.aten.linalg_matrix_exp.default: _build_matrix_exponential},
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise LatentDriftError(f"{type(model).__name__} cannot be converted to ONNX: {cause}") from error
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the paths of this machine
    properties = columns._asdict() | {"dt": model.dt, "discrete": model.discrete}
    onnx.helper.set_model_props(graph, {name: json.dumps(value) for name, value in properties.items()})
    return graph


@torch.no_grad()
def measure_export_error(model: StateSpaceModel, graph: onnx.ModelProto) -> ExportError:
    """Run `graph` with ONNX's reference evaluator, and the float64 `model`, on states drawn around its prior."""
    arguments = _draw_arguments(model)
    expected = _Step(model)(*(torch.from_numpy(array).double() for array in arguments))
    with np.errstate(all="ignore"):
        actual: Any = ReferenceEvaluator(graph).run(None, dict(zip(_INPUT_NAMES, arguments, strict=True)))
    errors = []
    for actual_values, expected_tensor in zip(actual, expected, strict=True):
        is_defined = expected_tensor.isfinite().all(1).numpy()  # a drawn state may be outside the model's domain
        expected_values = expected_tensor.numpy()[is_defined]
        scale = np.sqrt(np.mean(expected_values**2, 0))
        differences = np.nan_to_num(np.abs(actual_values[is_defined] - expected_values), nan=np.inf)
        errors.append(float((differences / np.where(scale > 0, scale, 1)).max(initial=0)))
    return ExportError(*errors)


def _draw_arguments(model: StateSpaceModel) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    state_mean = model.prior().mean.numpy(force=True)
    input_mean, input_variance, _ = model.input_moments.numpy(force=True)
    arguments = (
        rng.normal(state_mean, compute_state_scale(model), (_SAMPLE_COUNT, len(state_mean))),
        rng.normal(input_mean, np.sqrt(input_variance), (_SAMPLE_COUNT, len(input_mean))),
        np.full((_SAMPLE_COUNT, 1), model.dt),
    )
    return [array.astype(np.float32) for array in arguments]


def _build_matrix_exponential(matrix: Any) -> Any:
    """ONNX has no such operator. Scale and square `exp(matrix) − I`, which keeps the digits of a small matrix."""
    op: Any = opset20  # its annotations do not admit Python scalars
    scaled = op.Div(matrix, op.CastLike(2.0**_SQUARING_COUNT, matrix))
    term = increment = scaled
    for degree in range(2, _TAYLOR_TERM_COUNT + 1):
        term = op.Div(op.MatMul(term, scaled), op.CastLike(float(degree), matrix))
        increment = op.Add(increment, term)
    for _ in range(_SQUARING_COUNT):
        increment = op.Add(op.Add(increment, increment), op.MatMul(increment, increment))
    identity = op.EyeLike(op.ConstantOfShape(op.Shape(matrix, start=-2)))
    return op.Add(increment, op.CastLike(identity, matrix))
