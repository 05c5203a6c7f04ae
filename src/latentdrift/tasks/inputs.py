"""Match a task's data to its model: columns, file format, time unit, prior, device and precision."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from latentdrift.checkpoint import Checkpoint
from latentdrift.data.files import read_files
from latentdrift.data.roles import TrainingColumns
from latentdrift.distributions import Gaussian
from latentdrift.errors import LatentDriftError, require
from latentdrift.models.base import StateSpaceModel
from latentdrift.models.linear import LinearModel
from latentdrift.series import Columns, Series
from latentdrift.settings.data import FileSettings
from latentdrift.systems.base import System

# These describe the source of a log; each tuple is inherited as a unit. The encoding, decimal mark, date order, header
# and sheet depend on the program that saved one file, so inheriting them could misread the next file without an error.
_INHERITED_SETTINGS = (
    ("missing",),
    ("timezone",),
    ("periods",),
    ("output_std",),
    ("targets",),
    ("tag_column", "value_column"),
)
_MAX_INTERVAL_RATIO = 50  # between the data's interval and the model's step, in either direction
_MAX_FLOAT32_SIGNAL_TO_NOISE = 2e4  # above this ratio, float32 does not resolve the noise
_MAX_FLOAT32_NOISE_EXPONENT = 12  # of a noise standard deviation, in base 10


def select_inherited_settings(
    settings: FileSettings, checkpoint: Checkpoint, overridden_keys: Collection[str]
) -> dict[str, Any]:
    """Return the format settings of the checkpoint's training file that the user has not set for this job."""
    training_settings = checkpoint.settings.get("data", {})
    if "_target_" in training_settings:  # trained on a simulator
        return {}
    inherited_settings: dict[str, Any] = {}
    for names in _INHERITED_SETTINGS:
        values = {name: training_settings.get(name) for name in names}
        # An integer is a column index, and another file may order its columns differently.
        if any(value is None or isinstance(value, int) for value in values.values()):
            continue
        if all(getattr(settings, name) is None and f"data.{name}" not in overridden_keys for name in names):
            inherited_settings |= values
    return inherited_settings


def read_for_checkpoint(
    settings: FileSettings, inherited_settings: dict[str, Any], checkpoint: Checkpoint, *, blank_tail: bool
) -> Series:
    """Read `settings.path`, with the checkpoint's columns as the default. An error names the inherited settings."""
    columns = checkpoint.columns._replace(states=[]) if checkpoint.latent else checkpoint.columns
    training_columns = TrainingColumns(columns, checkpoint.time_columns, checkpoint.group_columns)
    try:
        settings = replace(settings, **inherited_settings)
        return read_files(settings.path, settings, training_columns, blank_tail=blank_tail)
    except LatentDriftError as error:
        if not inherited_settings:
            raise
        assignments = ", ".join(f"data.{name}={value}" for name, value in inherited_settings.items())
        raise LatentDriftError(f"{error} (inherited from ckpt_path: {assignments}; null unsets it)") from error


def wrap_untrained_model(model: StateSpaceModel, series: Series, *, is_timed: bool) -> Checkpoint:
    """Return `model` as a checkpoint with numbered columns, and set its input moments from `series`."""
    if series.inputs.shape[1] == model.inputs:
        model.set_input_moments(series)
    columns = Columns.create_default_names(len(model.sensor_noise()), model.inputs, len(model.prior().mean))
    return Checkpoint(model, columns, is_timed)


def adapt_series(series: Series, checkpoint: Checkpoint) -> Series:
    """Check the column counts, drop the true states for a latent model, and rescale time for an untimed model."""
    if checkpoint.latent:
        series = replace(series, states=series.states[:, :0], columns=series.columns._replace(states=[]))
    matrix_hint = " and the model's matrices" if isinstance(checkpoint.model, LinearModel) else ""
    for role in ("outputs", "inputs", "states") if series.has_states else ("outputs", "inputs"):
        data_count = len(getattr(series.columns, role))
        model_count = len(getattr(checkpoint.columns, role))
        require(
            data_count == model_count,
            f"the model has {model_count} {role}, but the data has {data_count}; check data.{role}{matrix_hint}",
        )
    return series if checkpoint.timed else series.rescale_time(checkpoint.model.dt)


def require_same_time_unit(series: Series, model: StateSpaceModel) -> None:
    interval = series.typical_dt or model.dt
    require(
        model.dt / _MAX_INTERVAL_RATIO < interval < model.dt * _MAX_INTERVAL_RATIO,
        f"the rows are {interval:g} apart, but the model's step is {model.dt:g}; is the time in another unit? "
        "data.dt overrides the file's clock",
    )


def build_initial_prior(system: Any, prior_std: float | None, series: Series) -> Gaussian | None:
    """Return a prior around each simulated trajectory's true first state, or None to use the model's prior."""
    if prior_std is None or not series.has_states:
        return None
    if not isinstance(system, System) or system.settings.x0_mean is not None:
        return None
    first_states = torch.from_numpy(series.states[series.position == 0])
    return Gaussian(first_states, torch.full_like(first_states[0], (prior_std * system.settings.scale) ** 2))


def get_available_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda":
        device_count = torch.cuda.device_count()
        require(torch.cuda.is_available(), f"device is {name}, but CUDA is not available")
        require((device.index or 0) < device_count, f"device is {name}, but the CUDA device count is {device_count}")
    return device


@torch.no_grad()
def needs_float64(model: StateSpaceModel, series: Series) -> bool:
    """Return whether an output, state or input is so large relative to its noise that float32 would round it away."""
    if isinstance(model, LinearModel):
        return True  # its states are unbounded, and its results are compared with exact ones
    prior_mean = model.prior().mean
    state = prior_mean[None, None]
    mean_input = model.input_moments[:1, None].to(prior_mean)
    process_std = compute_std(
        model.transition(state, mean_input, state.new_full((1, 1, 1), model.dt)).batched_covariance[0, 0]
    )

    observed_magnitude = np.abs(np.nan_to_num(series.outputs[series.position == 0])).max(0)
    output_magnitude = np.maximum(observed_magnitude, model.decode(state, mean_input).abs().numpy()[0, 0])
    state_magnitude = prior_mean.abs().numpy() * (process_std > 0)
    magnitudes = np.concatenate([output_magnitude, state_magnitude, mean_input.abs().numpy().ravel()])
    input_resolution = 0.01 * model.input_moments[1].sqrt().numpy()
    noise_stds = np.concatenate([compute_std(model.sensor_noise()), process_std, input_resolution])

    has_noise = noise_stds > 0
    is_unresolved = magnitudes[has_noise] > _MAX_FLOAT32_SIGNAL_TO_NOISE * noise_stds[has_noise]
    is_out_of_range = np.abs(np.log10(noise_stds[has_noise])) > _MAX_FLOAT32_NOISE_EXPONENT
    return bool((is_unresolved | is_out_of_range).any())


def compute_std(covariance: torch.Tensor) -> np.ndarray:
    """Return the standard deviations [D] of a covariance matrix [D, D] or of a vector of variances [D]."""
    variances = covariance if covariance.ndim == 1 else covariance.diagonal()
    return variances.sqrt().numpy(force=True)
