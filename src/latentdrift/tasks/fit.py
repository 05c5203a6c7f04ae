"""`task=fit`: estimate chosen parameters of a model by maximum likelihood, and save the fitted model."""

import copy
import time
from dataclasses import replace

import numpy as np
import pandas as pd

from latentdrift.checkpoint import FILE_NAME, Checkpoint, compute_channel_ranges
from latentdrift.errors import require
from latentdrift.evaluation.predictions import compute_one_step_metrics
from latentdrift.filters.base import Filter
from latentdrift.filters.geometric import ConsistentFilter
from latentdrift.fitting.coordinates import get_tensors
from latentdrift.fitting.estimation import fit_parameters
from latentdrift.models.base import StateSpaceModel
from latentdrift.reporting import sections
from latentdrift.reporting.result import Result, Section
from latentdrift.series import Series
from latentdrift.settings.inference import FitSettings
from latentdrift.systems.base import System
from latentdrift.tasks import inputs
from latentdrift.tasks.filtering import build_prior
from latentdrift.tasks.job import Job

_STORED_SETTINGS = ("data", "model", "seed")
_HEADLINE = {
    "log_likelihood": "Log-likelihood",
    "initial_log_likelihood": "Log-likelihood at the start",
    "one_step_rmse": "One-step RMSE",
    "coverage": "Coverage of the 90% band",
}


def run(job: Job) -> Result:
    settings = job.section("task", FitSettings)
    unused_keys = (f"filter.{key}" for key in job.config["filter"] if key != "particles")
    job.reject_unused_overrides("estimator", "precision", *unused_keys)
    checkpoint, series = job.model_and_data()
    # With ckpt_path, this section is the one that the checkpoint stores.
    checkpoint.model.configured_arguments = {k: v for k, v in job.config["model"].items() if k != "_target_"}
    if not job.settings.ckpt_path:
        checkpoint = _describe_given_model(job, checkpoint, series)
    _require_stored_tensors(checkpoint.model, settings.parameters)
    start_time = time.perf_counter()
    with job.create_progress_bar("fitting", 0, "evaluations") as progress_bar:
        fit = fit_parameters(
            copy.deepcopy(checkpoint.model).double().to(inputs.get_available_device(job.settings.device)),
            series,
            settings.parameters,
            job.generator("fit"),
            bounds=settings.bounds,
            filter_class=_get_selected_filter_class(job),
            particles=job.config["filter"]["particles"],
            backend=job.settings.backend,
            prior=build_prior(job, series),
            on_progress=progress_bar.update,
        )
    metrics = {
        "fit_seconds": time.perf_counter() - start_time,
        "log_likelihood": fit.log_likelihood,
        "negative_log_likelihood": -fit.log_likelihood,
        "initial_log_likelihood": fit.initial_log_likelihood,
        "converged": int(fit.has_converged),
        "unidentifiable_parameters": sum(map(len, fit.unidentifiable)),
    }
    estimate, is_scored = fit.filter_estimate, series.position > 0
    metrics |= compute_one_step_metrics(series, estimate.predicted, estimate.predicted_std, None, is_scored)

    result = Result("Parameter estimates", "negative_log_likelihood", metrics, dict(_HEADLINE), warnings=fit.warnings)
    table = pd.DataFrame(fit.entries)
    result.tables["parameters.csv"] = table
    ranges = _compute_fitted_ranges(series) if checkpoint.ranges is None else checkpoint.ranges
    result.files[FILE_NAME] = replace(checkpoint, model=fit.model.cpu(), ranges=ranges).save
    text = (
        f"They maximise the likelihood that {fit.filter_class.__name__} computes. "
        "The standard errors assume that the model is correct."
    )
    result.sections += [
        Section("Parameters", text, table=table),
        sections.build_prediction_section(series, estimate.predicted, estimate.predicted_std),
    ]
    return result


def _get_selected_filter_class(job: Job) -> type[Filter] | None:
    """Return None, for an automatic choice, unless the user has selected a filter."""
    filter_class = job.builder.resolve_target("filter")
    return None if filter_class is ConsistentFilter and "filter" not in job.overridden_keys else filter_class


def _describe_given_model(job: Job, checkpoint: Checkpoint, series: Series) -> Checkpoint:
    """Add what other tasks need to read a file like this one."""
    return replace(
        checkpoint,
        columns=series.columns if series.has_states else series.columns._replace(states=checkpoint.columns.states),
        time_columns=series.time_columns,
        group_columns=series.group_columns,
        settings={key: job.config[key] for key in _STORED_SETTINGS},
    )


def _compute_fitted_ranges(series: Series) -> np.ndarray:
    """A given model states the effect of a constant input, so that input has no range, and may vary in later data."""
    ranges = compute_channel_ranges(series)
    input_ranges = ranges[:, series.outputs.shape[1] :]
    input_ranges[:, np.isclose(input_ranges[0], input_ranges[1], rtol=1e-9, atol=0)] = np.nan
    return ranges


def _require_stored_tensors(model: StateSpaceModel, names: list[str]) -> None:
    """Reject a tensor whose estimate the checkpoint would lose."""
    stored_names = {*model.state_dict(), *(model.setting_names if isinstance(model, System) else ())}
    for name in get_tensors(model).keys() & {name.partition("[")[0] for name in names}:
        require(name in stored_names, f"the buffer {name!r} is not persistent, so its estimate could not be saved")
