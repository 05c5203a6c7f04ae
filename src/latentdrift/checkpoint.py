"""A trained model with what is needed to use it on another file. docs/formats.md describes the format."""

import gc
import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from latentdrift.errors import LatentDriftError, require
from latentdrift.models.arx import Arx
from latentdrift.models.base import StateSpaceModel
from latentdrift.models.linear import LinearModel
from latentdrift.models.neural import NeuralModel
from latentdrift.recursive.model import RecursiveModel
from latentdrift.series import Columns, Series
from latentdrift.storage import formats, migrations
from latentdrift.systems.lorenz import Lorenz63, Lorenz96
from latentdrift.systems.pendulums import CartPole, Pendulum
from latentdrift.systems.tanks import CascadedTanks

FILE_NAME = "model.ckpt"

type ModelClass = type[StateSpaceModel]

# The stored name of each built-in model. It stays the same when the class is renamed or moved.
_MODEL_REGISTRY: dict[ModelClass, str] = {
    CartPole: "CartPole",
    CascadedTanks: "CascadedTanks",
    LinearModel: "LinearModel",
    Lorenz63: "Lorenz63",
    Lorenz96: "Lorenz96",
    NeuralModel: "NeuralModel",
    Pendulum: "Pendulum",
    RecursiveModel: "RecursiveModel",
}
# A file of version 1 with one of these names holds a user's class.
_NAMES_ADDED_IN_VERSION_2 = ("CartPole", "CascadedTanks", "Pendulum")


@dataclass
class Checkpoint:
    model: StateSpaceModel
    columns: Columns
    timed: bool  # whether `model.dt` is in the data's unit of time; otherwise one step is one row
    latent: bool = False  # whether the states are learned, so that no column of a file holds them
    time_columns: list[str] = field(default_factory=list)
    group_columns: list[str] = field(default_factory=list)
    ranges: np.ndarray | None = None  # [2, M + U], the minimum and maximum of each channel in training
    baseline: Arx | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # of the training run

    @classmethod
    def trained_on(cls, model: StateSpaceModel, series: Series, *, latent: bool, **fields: Any) -> Checkpoint:
        """Create a checkpoint with the columns and the ranges of the training `series`."""
        state_names = (
            Columns.create_default_names(0, 0, len(model.prior().mean)).states if latent else series.columns.states
        )
        return cls(
            model,
            series.columns._replace(states=state_names),
            timed=series.typical_dt is not None,
            latent=latent,
            time_columns=series.time_columns,
            group_columns=series.group_columns,
            ranges=compute_channel_ranges(series),
            **fields,
        )

    def find_rows_outside_training(self, series: Series) -> np.ndarray:
        """Return a mask of the rows with a value outside `ranges`. Reject a change of an input that was constant."""
        if self.ranges is None:
            return np.zeros(len(series), bool)
        minimum, maximum = self.ranges
        channels = np.hstack([series.outputs, series.inputs])
        tolerance = 1e-9 * np.abs(self.ranges).max(0)
        is_outside = (channels < minimum - tolerance) | (channels > maximum + tolerance)
        is_constant = maximum - minimum <= tolerance
        for index, name in enumerate(series.columns.inputs, series.outputs.shape[1]):
            if is_constant[index] and is_outside[:, index].any():
                row = is_outside[:, index].argmax()
                raise LatentDriftError(
                    f"the input {name!r} was always {minimum[index]:g} in training, so its effect is unknown, "
                    f"but it is {channels[row, index]:g} at row {series.row_numbers[row]}"
                )
        return is_outside.any(1)

    def save(self, path: Path | str) -> None:
        """Write the file, after checking that the model can be rebuilt from it."""
        with torch.random.fork_rng(devices=[]):  # the check calls the model's constructor, which may draw weights
            formats.save_file(path, _create_format(type(self.model)), self)

    @classmethod
    def load(cls, path: Path | str, model_class: ModelClass | None = None) -> Checkpoint:
        """Load a checkpoint file or a run directory. The model is in float64, on the CPU.

        `model_class` replaces the stored class, for a user's class that was renamed or moved.
        """
        return formats.load_file(resolve_checkpoint_path(path), _create_format(model_class))


def compute_channel_ranges(series: Series) -> np.ndarray:
    """Return [2, M + U]: the minimum and the maximum of each output and input, or NaN if it has no value."""
    channels = np.hstack([series.outputs, series.inputs])
    return np.stack([np.fmin.reduce(channels), np.fmax.reduce(channels)])


def resolve_checkpoint_path(path: Path | str) -> Path:
    path = Path(path).expanduser()
    return path / FILE_NAME if path.is_dir() else path


def _create_format(model_class: ModelClass | None) -> formats.FileFormat[Checkpoint]:
    decode_payload = partial(_decode_checkpoint, model_class=model_class)
    return formats.FileFormat(
        "checkpoint", 2, _encode_checkpoint, decode_payload, {1: migrations.migrate_checkpoint_v1}
    )


def _encode_checkpoint(checkpoint: Checkpoint) -> formats.Payload:
    model, columns, baseline = checkpoint.model, checkpoint.columns, checkpoint.baseline
    identifier = _get_identifier(type(model))
    return {
        "model": {"module": identifier.module, "name": identifier.name},
        "arguments": model.arguments,
        "state_dict": model.state_dict(),
        "columns": {"outputs": columns.outputs, "inputs": columns.inputs, "states": columns.states},
        "timed": checkpoint.timed,
        "latent": checkpoint.latent,
        "time_columns": checkpoint.time_columns,
        "group_columns": checkpoint.group_columns,
        "ranges": checkpoint.ranges,
        "baseline": None if baseline is None else _encode_baseline(baseline),
        "settings": checkpoint.settings,
    }


def _encode_baseline(baseline: Arx) -> formats.Payload:
    return {
        "coefficients": baseline.coefficients,
        "feedthrough": baseline.feedthrough,
        "offset": baseline.offset,
        "mean": baseline.mean,
    }


def _decode_checkpoint(payload: formats.Payload, model_class: ModelClass | None) -> Checkpoint:
    model_class = model_class or _find_model_class(_Identifier(payload["model"]["module"], payload["model"]["name"]))
    model = model_class(**payload["arguments"]).double()
    model.load_state_dict(payload["state_dict"])
    columns, baseline = payload["columns"], payload["baseline"]
    if baseline is not None:
        baseline = Arx(baseline["coefficients"], baseline["feedthrough"], baseline["offset"], baseline["mean"])
    return Checkpoint(
        model,
        Columns(columns["outputs"], columns["inputs"], columns["states"]),
        timed=payload["timed"],
        latent=payload["latent"],
        time_columns=payload["time_columns"],
        group_columns=payload["group_columns"],
        ranges=payload["ranges"],
        baseline=baseline,
        settings=payload["settings"],
    )


class _Identifier(NamedTuple):
    module: str | None  # None in files of version 1
    name: str

    def __str__(self) -> str:
        return self.name if self.module is None else f"{self.module}.{self.name}"

    def could_equal(self, other: _Identifier) -> bool:
        """Return whether the two may denote one class. A script has another module name when it is imported."""
        if self.module is None:
            is_newer_model = other.module == "latentdrift" and other.name in _NAMES_ADDED_IN_VERSION_2
            return self.name == other.name.rpartition(".")[2] and not is_newer_model
        is_script = "__main__" in (self.module, other.module) and "latentdrift" not in (self.module, other.module)
        return self.name == other.name and is_script


def _get_identifier(model_class: ModelClass) -> _Identifier:
    if model_class in _MODEL_REGISTRY:
        return _Identifier("latentdrift", _MODEL_REGISTRY[model_class])
    return _Identifier(model_class.__module__, model_class.__qualname__)


def _find_model_class(identifier: _Identifier) -> ModelClass:
    """Search the classes that are already imported, since a checkpoint never imports code."""
    candidates = _list_candidates(identifier)
    if len(candidates) > 1:
        candidates.clear()
        gc.collect()  # `__subclasses__` lists an unreferenced class until it is collected
        candidates = _list_candidates(identifier)
    require(
        candidates,
        f"it holds a {identifier}, which is not imported; select that class's own model or data configuration too, "
        "or pass model_class to Checkpoint.load",
    )
    candidate_names = sorted(str(_get_identifier(candidate)) for candidate in candidates)
    require(
        len(candidates) == 1,
        f"it holds a {identifier}, which could be {' or '.join(candidate_names)}; pass model_class to Checkpoint.load",
    )
    return candidates[0]


def _list_candidates(identifier: _Identifier) -> list[ModelClass]:
    identifiers = {
        model_class: _get_identifier(model_class)
        for model_class in _list_subclasses(StateSpaceModel)
        if not _is_redefined(model_class)
    }
    exact_matches = [model_class for model_class, other in identifiers.items() if identifier == other]
    return exact_matches or [model_class for model_class, other in identifiers.items() if identifier.could_equal(other)]


def _list_subclasses(base_class: Any) -> list[ModelClass]:
    subclasses = base_class.__subclasses__()
    return subclasses + [descendant for subclass in subclasses for descendant in _list_subclasses(subclass)]


def _is_redefined(model_class: ModelClass) -> bool:
    """Return whether a later definition has replaced the class in its module, as when a notebook cell is rerun."""
    current_class = getattr(sys.modules.get(model_class.__module__), model_class.__qualname__, model_class)
    return (
        current_class is not model_class
        and isinstance(current_class, type)
        and _get_identifier(current_class) == _get_identifier(model_class)
    )
