"""`task=filter`: estimate the state at each row of a log."""

from functools import partial

import numpy as np
import pandas as pd

from latentdrift.errors import require
from latentdrift.evaluation.assessment import Assessment
from latentdrift.evaluation.metrics import compute_diagnostics
from latentdrift.evaluation.verdict import check_residuals
from latentdrift.filters.collectors import ParticleHistory
from latentdrift.reporting import sections
from latentdrift.reporting.prediction_sections import add_assessments
from latentdrift.reporting.result import Result
from latentdrift.reporting.tables import build_row_table
from latentdrift.settings.tasks import FilterTaskSettings
from latentdrift.tasks.filtering import build_estimate_columns, flag_unreliable_rows, run_and_score_filter
from latentdrift.tasks.job import Job


def run(job: Job) -> Result:
    settings = job.section("task", FilterTaskSettings)
    require(
        settings.state_path is None, "task.state_path continues live input, so task=filter needs data.path=- with it"
    )
    job.reject_unused_overrides("estimator")
    checkpoint, series = job.model_and_data()
    is_outside_training = checkpoint.find_rows_outside_training(series)
    filter = job.filter(checkpoint.model, series)
    history = ParticleHistory(filter, series) if settings.keep_particles else None
    with job.create_progress_bar("filtering", len(series)) as progress_bar:
        estimate, metrics = run_and_score_filter(
            job, filter, checkpoint, series, settings.warmup, progress_bar, history, filtered_outputs=True
        )
    diagnostic_metrics, is_lost = compute_diagnostics(estimate, series, filter.settings.particles)

    is_scored = series.position >= max(settings.warmup, 1)
    assessment = Assessment.from_one_step(series, estimate.predicted, estimate.predicted_std, is_scored, metrics)
    objective = "rmse" if series.has_states else assessment.select_objective(has_common_unit=job.is_simulated)
    result = Result("State estimates", objective, metrics | diagnostic_metrics, {"rmse": "State RMSE"})
    add_assessments(result, [assessment])
    result.headline["log_likelihood"] = "Log-likelihood"
    result.warnings += check_residuals(assessment, estimate.used)
    state_names = checkpoint.columns.states
    columns = [
        *build_estimate_columns(estimate, series, state_names, is_lost),
        *flag_unreliable_rows(result, series, is_outside_training, checkpoint.ranges),
    ]
    result.tables["estimates.csv"] = build_row_table(series, columns)
    if history is not None:
        row_order = series.source_order
        result.files["particles.npz"] = partial(
            np.savez, particles=history.particles[row_order], weights=history.weights[row_order]
        )
    if is_lost.any():
        result.warnings.append(
            f"The filter probably diverged on {is_lost.mean():.1%} of the rows; see the `lost` column."
        )
    result.sections += sections.build_state_sections(estimate, series, state_names)
    result.sections += sections.build_diagnostic_sections(estimate, series, is_lost, filter.settings.particles)
    curves = {"row": np.arange(len(series)), "curves/ess": estimate.ess, "curves/lost": is_lost}
    result.curves = pd.DataFrame({name: values for name, values in curves.items() if values is not None})
    return result
