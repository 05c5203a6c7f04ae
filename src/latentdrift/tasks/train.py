"""`task=train`: learn a model, validate it, and save it."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from latentdrift.checkpoint import FILE_NAME, Checkpoint
from latentdrift.data.roles import TrainingColumns
from latentdrift.errors import LatentDriftError, require
from latentdrift.evaluation.assessment import Assessment, RowSource
from latentdrift.evaluation.predictions import compute_free_run_metrics, compute_one_step_metrics
from latentdrift.evaluation.verdict import check_clock, check_residuals, check_training_ranges
from latentdrift.export.linearisation import copy_as_float64, select_operating_point
from latentdrift.filters.batch import run_filter
from latentdrift.filters.delayed_inputs import estimate_outputs
from latentdrift.filters.estimate import FilterDivergedError
from latentdrift.filters.forecast import forecast, select_validation_warmup
from latentdrift.models.arx import Arx
from latentdrift.reporting import sections
from latentdrift.reporting.model_sections import build_model_sections
from latentdrift.reporting.prediction_sections import add_assessments
from latentdrift.reporting.result import Result, Section
from latentdrift.series import Series
from latentdrift.settings.tasks import NoSettings
from latentdrift.settings.training import TrainerSettings
from latentdrift.tasks import inputs
from latentdrift.tasks.job import Job
from latentdrift.training.dataset import SHORT_LOG_ROW_COUNT, remove_spikes, split
from latentdrift.training.learner import Learner
from latentdrift.training.stages import StageRunner

log = logging.getLogger(__name__)

_MAX_VALIDATION_ROW_COUNT = 10_000
_STORED_SETTINGS = ("data", "model", "trainer", "estimator", "seed")
_REFIT_NOTE = (
    "The saved model was refitted on the whole log after validation. The checks and the figures on the validation "
    "rows describe the model before that, which had not seen those rows."
)
_RECURSIVE_NOTE = (
    "These figures and the verdict are for the model as a frozen snapshot, as in task=filter, forecast and export. "
    "task=track adapts the model and mixes in other predictors, so its one-step errors can be much smaller."
)


class _Evaluation(NamedTuple):
    one_step: Assessment
    free_run: Assessment
    is_used: np.ndarray  # [rows, M], false for an outlier

    @property
    def warnings(self) -> list[str]:
        return check_residuals(self.one_step, self.is_used) + check_clock(self.one_step)

    def rename_rows(self, name: str) -> _Evaluation:
        source = self.one_step.source._replace(name=name)
        return _Evaluation(replace(self.one_step, source=source), replace(self.free_run, source=source), self.is_used)


def run(job: Job) -> Result:
    job.section("task", NoSettings)
    job.reject_unused_overrides(
        "ckpt_path", because="training starts from scratch; to resume a run, repeat it in the same directory"
    )
    _, result = train_model(job)
    return result


def train_model(job: Job) -> tuple[Checkpoint, Result]:
    """Fit the learner that `model` selects, and score it on the validation rows and on `data.test_path`."""
    inputs.get_available_device(job.settings.device)  # the scoring needs it, so fail before the training
    trainer_settings = job.section("trainer", TrainerSettings)
    stage_runner = StageRunner(
        trainer_settings,
        job.settings.seed,
        job.resume_directory,
        callbacks=job.builder.build_callbacks(),
        logger=job.dashboard.create_lightning_logger(),
    )
    learner = _build_learner(job, stage_runner)
    result = Result("Training", None)

    series = job.simulate("train") if job.is_simulated else job.read()
    validation_file = _read_optional_file(job, "val_path", series)
    test_file = _read_optional_file(job, "test_path", series)
    if spike_count := sum(remove_spikes(part) for part in (series, validation_file) if part is not None):
        result.warnings.append(f"{spike_count} isolated outliers were excluded from training and validation.")
    training, validation = split(series) if validation_file is None else (series, validation_file)
    log.info("Training on %d rows, validating on %d", len(training), len(validation))

    # A short log needs all of its rows, so after validation the same hyperparameters are refitted on the whole log.
    allows_refit = trainer_settings.refit and validation_file is None
    learner.provisional = allows_refit and len(training) < SHORT_LOG_ROW_COUNT
    with stage_runner.measure_time():
        model = learner.fit(training, validation)
    validation_name = "the validation rows"
    if len(validation) > _MAX_VALIDATION_ROW_COUNT:
        validation_name = f"the first {_MAX_VALIDATION_ROW_COUNT:,} validation rows"
    is_validation = np.zeros(len(series), bool) if validation_file else _find_validation_rows(series, training)
    validation = validation.take_first_rows(_MAX_VALIDATION_ROW_COUNT)
    baseline = Arx.select(training, validation, select_validation_warmup(validation))
    checkpoint = Checkpoint.trained_on(model, training, baseline=baseline, latent=learner.latent)
    evaluations = [_evaluate_model(job, checkpoint, validation, RowSource(validation_name, "val/"))]
    result.objective = _select_objective(job, evaluations[0], learner)

    if learner.provisional or (allows_refit and learner.needs_refit):
        with stage_runner.measure_time():
            refitted_model = learner.refit(series)
        if refitted_model is not None:
            model, baseline = refitted_model, Arx.fit(series, len(baseline.coefficients))
            evaluations = [evaluations[0].rename_rows(f"{validation_name} before the refit")]
            result.verdict_note = _REFIT_NOTE
    if learner.recursive:
        result.notes.append(_RECURSIVE_NOTE)
    stored_settings = {key: job.config[key] for key in _STORED_SETTINGS}
    checkpoint = Checkpoint.trained_on(
        model, series, baseline=baseline, latent=learner.latent, settings=stored_settings
    )
    if test_file is not None:
        checkpoint.find_rows_outside_training(test_file)  # raises if an input that was constant in training varies
        evaluations.insert(0, _evaluate_model(job, checkpoint, test_file, RowSource("the test rows", "test/")))
        result.warnings += check_training_ranges(test_file, checkpoint.ranges, "the test rows")

    output_order = evaluations[0].free_run.output_order
    assessments = [
        assessment for evaluation in evaluations for assessment in (evaluation.free_run, evaluation.one_step)
    ]
    add_assessments(result, assessments)
    result.warnings += [warning for evaluation in evaluations for warning in evaluation.warnings]
    summary_section, *response_sections = _describe_model(checkpoint, output_order)
    result.sections.insert(1, summary_section)  # below the scores, which do not reveal a gain with the wrong sign
    result.sections += response_sections
    result.sections.append(sections.build_log_section(series, is_validation, output_order))

    history = stage_runner.history
    result.metrics |= {
        "train_seconds": stage_runner.elapsed_seconds,
        "epochs": len(history),
        "states": len(checkpoint.columns.states),
    }
    noise_std = inputs.compute_std(model.sensor_noise()) if learner.has_sensor_noise else None
    result.warnings += learner.warnings
    result.sections += sections.build_training_sections(learner.summary, series.columns.outputs, noise_std, history)
    result.files[FILE_NAME] = checkpoint.save
    return checkpoint, result


def _build_learner(job: Job, stage_runner: StageRunner) -> Learner:
    require("_target_" in job.config["model"], "model=known has nothing to train")
    require(
        job.builder.is_learner_selected(),
        "model._target_ is not a Learner; use this model with task=filter, or train model=mlp",
    )
    learner = job.builder.build_learner(stage_runner)
    if not learner.recursive:
        job.reject_unused_overrides("estimator", because="only the recursive models have an estimator")
    return learner


def _read_optional_file(job: Job, key: str, series: Series) -> Series | None:
    """Read `data.<key>` with the columns of `series`, or return None if it is not set."""
    if not job.config["data"].get(key):
        return None
    return job.read(key, TrainingColumns(series.columns, series.time_columns, series.group_columns))


def _find_validation_rows(series: Series, training: Series) -> np.ndarray:
    """Return a mask of the rows that `split` left out of `training`, which has the first rows of each trajectory."""
    training_row_counts = np.bincount(training.trajectory, minlength=series.trajectory.max() + 1)
    return series.position >= training_row_counts[series.trajectory]


def _select_objective(job: Job, validation: _Evaluation, learner: Learner) -> str:
    """A model with inputs is for simulation, unless it is recursive: a tracker predicts one step ahead."""
    is_for_simulation = validation.free_run.series.inputs.size > 0 and not learner.recursive
    assessment = validation.free_run if is_for_simulation else validation.one_step
    return assessment.select_objective(has_common_unit=job.is_simulated)


def _describe_model(checkpoint: Checkpoint, output_order: np.ndarray) -> list[Section]:
    """A user's model need not be differentiable, which must not cost the training."""
    model = copy_as_float64(checkpoint.model)
    try:
        point = select_operating_point(model, model.input_moments[0].numpy(), checkpoint.ranges)
    except LatentDriftError as error:
        return [Section("Gains and time constants", f"Not available: {error}")]
    return build_model_sections(checkpoint, point, output_order)


def _evaluate_model(job: Job, checkpoint: Checkpoint, series: Series, source: RowSource) -> _Evaluation:
    """Assess the one-step predictions and the free run of `series`, on the same rows."""
    if not checkpoint.timed:
        series = series.rescale_time(checkpoint.model.dt)
    filter = job.filter(checkpoint.model, series)
    warmup = select_validation_warmup(series)
    try:
        with job.create_progress_bar(f"scoring {source.name}", 2 * len(series)) as progress_bar:
            estimate = estimate_outputs(
                run_filter, filter, series, job.generator("filter"), on_progress=progress_bar.update
            )
            prediction = forecast(
                filter, series, warmup, job.generator("filter"), band=False, on_progress=progress_bar.update
            )
    except FilterDivergedError as error:
        raise LatentDriftError(f"training diverged: the model overflows at row {error.row} of {source.name}") from None
    baseline, is_scored = checkpoint.baseline, prediction.free
    metrics = compute_one_step_metrics(series, estimate.predicted, estimate.predicted_std, baseline, is_scored)
    one_step = Assessment.from_one_step(series, estimate.predicted, estimate.predicted_std, is_scored, metrics, source)
    metrics = compute_free_run_metrics(series, prediction, baseline, warmup)
    free_run = Assessment.from_free_run(series, prediction, metrics, source)
    return _Evaluation(one_step, free_run, estimate.used)
