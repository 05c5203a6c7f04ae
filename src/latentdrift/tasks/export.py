"""`task=export`: write a model as ONNX, and its linearisation as a MATLAB file."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx
from scipy.io import savemat

from latentdrift.checkpoint import Checkpoint
from latentdrift.errors import require
from latentdrift.export import linearisation
from latentdrift.export.linearisation import Linearisation, OperatingPoint
from latentdrift.export.onnx_graph import convert_to_onnx, measure_export_error
from latentdrift.export.responses import compute_poles
from latentdrift.models.base import check_model
from latentdrift.reporting.model_sections import build_model_sections
from latentdrift.reporting.result import Result
from latentdrift.series import Columns
from latentdrift.settings.export import ExportSettings
from latentdrift.tasks.job import Job

_MAX_EXPORT_ERROR = 1e-4
_HEADLINE = {
    "onnx_state_error": "Largest relative difference of the ONNX file's next_state from the model's",
    "onnx_output_error": "Largest relative difference of the ONNX file's output from the model's",
    "spectral_radius": "Largest magnitude of the plant's poles, which is below 1 if the linearisation is stable",
}


def run(job: Job) -> Result:
    settings = job.section("task", ExportSettings)
    job.reject_unused_overrides("filter", "trainer", "estimator", "callbacks")
    checkpoint = _get_checkpoint(job)
    model = linearisation.copy_as_float64(checkpoint.model)
    check_model(model)
    result = Result("Export", None, headline=dict(_HEADLINE))

    inputs = _select_inputs(settings, checkpoint, result)
    if settings.state is None:
        point = linearisation.select_operating_point(model, inputs, checkpoint.ranges)
    else:
        state_count = len(checkpoint.columns.states)
        require(len(settings.state) == state_count, f"task.state must have {state_count} values, one for each state")
        point = OperatingPoint(linearisation.compute_linearisation(model, settings.state, inputs), "task.state")
    system = point.linearisation

    graph = convert_to_onnx(model, checkpoint.columns)
    error = measure_export_error(model, graph)
    if max(error) > _MAX_EXPORT_ERROR:
        result.warnings.append(f"model.onnx differs from the model by {max(error):.2g} of a state's or output's scale.")
    result.metrics = {
        "onnx_state_error": error.state,
        "onnx_output_error": error.output,
        "spectral_radius": _compute_plant_radius(system, checkpoint),
    }
    result.files["model.onnx"] = partial(onnx.save, graph)
    result.files["linear_model.mat"] = partial(_save_linearisation, system, checkpoint.columns)
    result.sections = build_model_sections(checkpoint, point)
    return result


def _compute_plant_radius(system: Linearisation, checkpoint: Checkpoint) -> float:
    """A latent state that no input drives is a load, an offset or noise, and not part of the plant."""
    poles, is_driven = compute_poles(system)
    return np.abs(poles[is_driven] if checkpoint.latent and is_driven.any() else poles).max()


def _get_checkpoint(job: Job) -> Checkpoint:
    """Return the model that `ckpt_path` or `model` selects. Data only names an untrained model's channels."""
    if job.settings.ckpt_path:
        return job.load_checkpoint(job.settings.ckpt_path)
    if job.is_simulated and "_target_" in job.config["model"] and not job.builder.is_learner_selected():
        model = job.builder.build_model()
        columns = Columns.create_default_names(len(model.sensor_noise()), model.inputs, len(model.prior().mean))
        return Checkpoint(model, columns, timed=True)
    checkpoint, series = job.model_and_data()
    checkpoint.columns = series.columns._replace(states=checkpoint.columns.states)
    return checkpoint


def _select_inputs(settings: ExportSettings, checkpoint: Checkpoint, result: Result) -> np.ndarray:
    """Return the operating point's inputs, and add a warning to `result` for each one outside its training range."""
    names = checkpoint.columns.inputs
    inputs = checkpoint.model.input_moments[0].double().numpy(force=True).copy()
    for name, value in settings.inputs.items():
        require(name in names, f"task.inputs names {name!r}, but the model's inputs are {names}")
        inputs[names.index(name)] = value
        if checkpoint.ranges is not None:
            minimum, maximum = checkpoint.ranges[:, len(checkpoint.columns.outputs) + names.index(name)]
            if value < minimum or value > maximum:
                result.warnings.append(f"{name} = {value:g} is outside the training range, {minimum:g} to {maximum:g}.")
    return inputs


def _save_linearisation(system: Linearisation, columns: Columns, path: Path) -> None:
    matrices = {"A": system.A, "B": system.B, "C": system.C, "D": system.D, "dt": system.dt}
    point = {"x0": system.state, "u0": system.inputs, "y0": system.outputs, "x0_next": system.next_state}
    names = {f"{role[:-1]}_names": np.array(values, object) for role, values in columns._asdict().items()}
    savemat(path, matrices | point | names, oned_as="column")
