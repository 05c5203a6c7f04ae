"""Convert the inputs that represent load changes in training to states, which a filter estimates."""

import re

import torch
from torch import Tensor

from latentdrift.models.neural import NeuralModel

_DECAY_RATE = 1e-5  # per model step; it bounds the variance of a load that the outputs do not reveal
_MAX_LEVEL = 3.0  # the levels in training are from −1 to 1
# The variance that a load's random walk reaches over the log. One of the size of the change would bias a nonlinear
# model's mean forecast.
_WALK_VARIANCE = 0.05
# The entries of `state_dict` with a column for each network input, a row for each state, and both for each state.
_INPUT_COLUMN_ENTRIES = re.compile(r"(drift|decoder)\.(matrix|weights\.0|input_.*)")
_STATE_ROW_ENTRIES = re.compile(r"drift\.(matrix|bias|weights\.1|output_.*)|prior_mean|disturbance_drift")
_STATE_MATRIX_ENTRIES = re.compile(r"step_coefficients|nonlinear_correction\..*|prior_covariance")


@torch.no_grad()
def convert_loads_to_states(model: NeuralModel, load_count: int, row_count: int) -> NeuralModel:
    """Return a model whose last learned states replace the last `load_count` inputs. The log has `row_count` rows."""
    if not load_count:
        return model
    state_count = model.learned_state_count

    def insert_loads(values: Tensor, dim: int, load_values: Tensor | float = 0.0) -> Tensor:
        before, after = values.movedim(dim, 0).tensor_split([state_count])
        inserted = before.new_zeros(load_count, *before.shape[1:]) + load_values
        return torch.cat([before, inserted, after]).movedim(0, dim)

    def convert_entry(name: str, values: Tensor) -> Tensor:
        if _INPUT_COLUMN_ENTRIES.fullmatch(name):
            states, inputs = values.tensor_split([state_count], -1)
            values = torch.cat([states, inputs.roll(load_count, -1)], -1)
        if name == "integrator_axes":
            return insert_loads(values, -1)
        if _STATE_MATRIX_ENTRIES.fullmatch(name):
            return insert_loads(insert_loads(values, -1), -2)
        return insert_loads(values, 0) if _STATE_ROW_ENTRIES.fullmatch(name) else values

    entries = {name: convert_entry(name, values) for name, values in model.state_dict().items()} | {
        "process_variance": insert_loads(model.process_variance, 0, _WALK_VARIANCE / row_count / model.dt),
        "bounds": insert_loads(model.bounds, 1, torch.tensor([-_MAX_LEVEL, _MAX_LEVEL])),
        "input_moments": model.input_moments[:, :-load_count],
    }
    sizes = {"states": state_count + load_count, "inputs": model.inputs - load_count}
    converted = NeuralModel(**model.arguments | sizes | {"taps": model.delay_line.taps[:-load_count]}).double()  # type: ignore[arg-type]
    converted.load_state_dict(entries)
    loads = slice(state_count, state_count + load_count)
    converted.drift.output_scale[loads] = 1 / model.dt
    converted.drift.matrix[loads, loads] = -_DECAY_RATE * torch.eye(load_count)
    converted.prior_covariance[loads, loads] = torch.eye(load_count)
    return converted
