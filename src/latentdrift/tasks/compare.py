"""`task=compare`: run several filters on the same data, after training the model if it needs training."""

from latentdrift.evaluation.metrics import compute_diagnostics
from latentdrift.reporting import sections
from latentdrift.reporting.result import Result
from latentdrift.settings.tasks import CompareSettings
from latentdrift.tasks.filtering import prepare_evaluation, run_and_score_filter
from latentdrift.tasks.job import Job


def run(job: Job) -> Result:
    settings = job.section("task", CompareSettings)
    evaluation = prepare_evaluation(job)
    checkpoint, series = evaluation.checkpoint, evaluation.series
    if series.has_states:
        error_name, error_label = "rmse", "State RMSE"
    elif job.is_simulated or len(series.columns.outputs) == 1:
        error_name, error_label = "one_step_rmse", "One-step RMSE"
    else:
        error_name, error_label = "one_step_nrmse", "Mean one-step RMSE in output standard deviations"
    result = Result("Filters compared", f"{settings.filters[-1]}/{error_name}")

    metrics_by_filter, ess_fraction_by_filter = {}, {}
    with job.create_progress_bar("comparing filters", len(settings.filters) * len(series)) as progress_bar:
        for name in settings.filters:
            filter = job.filter(checkpoint.model, series, name)
            particle_count = filter.settings.particles
            estimate, metrics = run_and_score_filter(job, filter, checkpoint, series, settings.warmup, progress_bar)
            metrics_by_filter[name] = metrics | compute_diagnostics(estimate, series, particle_count).metrics
            if estimate.ess is not None:
                ess_fraction_by_filter[name] = estimate.ess / particle_count

    for name, metrics in metrics_by_filter.items():
        result.metrics |= {f"{name}/{key}": value for key, value in metrics.items()}
        result.headline[f"{name}/{error_name}"] = f"{error_label}, {name}"
    result.sections.append(sections.build_comparison_section(metrics_by_filter, series, particle_count))
    prediction_section = sections.build_prediction_section(series, estimate.predicted, estimate.predicted_std)
    for section in (prediction_section, *sections.build_state_sections(estimate, series, checkpoint.columns.states)):
        section.title += f", by {settings.filters[-1]}"
        result.sections.append(section)
    if ess_fraction_by_filter:
        result.sections.append(sections.build_ess_comparison_section(ess_fraction_by_filter, series))
    evaluation.add_training_result(result)
    return result
