"""`task=perturbation_study`: the perturbation experiment, and a verdict on each of the five claims."""

import copy
from typing import Any

import torch

from latentdrift.reporting import perturbation_sections as sections
from latentdrift.reporting.result import Result
from latentdrift.settings.studies import PerturbationStudySettings
from latentdrift.studies import perturbation as study
from latentdrift.studies.claims import Claim
from latentdrift.tasks.job import Job
from latentdrift.tasks.perturb import TABLE_NAME, PerturbationExperiment

_MAX_PERTURBATION_COUNT = 64  # in the comparisons of directions and of particle counts
_MAX_AGREEMENT_TRAJECTORY_COUNT = 32
_MAX_AGREEMENT_ROW_COUNT = 200  # of each trajectory
_TAU_TRAJECTORY_COUNT = 8
_MAX_TAU_PARTICLE_COUNT = 512


def run(job: Job) -> Result:
    settings = job.section("task", PerturbationStudySettings)
    experiment = PerturbationExperiment(job, settings)
    result = experiment.build_result("The perturbation study")
    _add_norm_claims(settings, result)
    _add_direction_claim(experiment, settings, result)
    _add_tau_claim(experiment, settings, result)
    _add_agreement_claim(experiment, settings, result)
    _add_particle_count_comparison(experiment, settings, result)
    experiment.evaluation.add_training_result(result)
    return result


def _select_main_claim(claim_by_filter: dict[str, Claim]) -> Claim:
    """Return the claim about `consistent`, with the other filters' claims as a detail."""
    other_claims = {name: claim for name, claim in claim_by_filter.items() if name != "consistent"}
    return claim_by_filter["consistent"] | {"other_filters": other_claims}


def _add_norm_claims(settings: PerturbationStudySettings, result: Result) -> None:
    table = result.tables[TABLE_NAME]
    table = table[table["kind"] == "constant"].dropna(subset="ess")
    responses = {
        "projected_error": ("squared error", table["rmse"] ** 2),
        "projected_ess": ("lost ESS", 1 - table["ess"]),
    }
    claims_by_response = {}
    for claim_name, (response_name, response) in responses.items():
        claim_by_filter = {
            name: study.evaluate_projected_norm_claim(
                response[rows.index].to_numpy(),
                rows["norm"].to_numpy(),
                rows["projected_norm"].to_numpy(),
                response_name,
                settings.confidence,
            )
            for name, rows in table.groupby("filter", sort=False)
        }
        claims_by_response[response_name] = claim_by_filter
        result.claims[claim_name] = _select_main_claim(claim_by_filter)
    result.sections.append(sections.build_norm_section(claims_by_response))


def _add_direction_claim(
    experiment: PerturbationExperiment, settings: PerturbationStudySettings, result: Result
) -> None:
    kinds = ("normal", "tangent", "none")
    names = [name for name in settings.filters if name in ("bootstrap", "as_specified", "consistent", "adaptive")]
    table = experiment.score_filters(
        "comparing directions",
        kinds,
        names,
        min_size=settings.paired_size,
        max_size=settings.paired_size,
        perturbations=min(settings.perturbations, _MAX_PERTURBATION_COUNT),
    )
    claim_by_filter = {}
    for name, rows in table.groupby("filter", sort=False):
        normal_mse, tangent_mse, nominal_mse = (rows["rmse"][rows["kind"] == kind].to_numpy() ** 2 for kind in kinds)
        claim_by_filter[name] = study.evaluate_suppression_claim(
            normal_mse, tangent_mse, nominal_mse, settings.suppression, settings.confidence
        )
    result.claims["normal_suppressed"] = _select_main_claim(claim_by_filter)
    result.tables["directions.csv"] = table
    result.sections.append(sections.build_direction_section(table, settings.paired_size))


def _add_tau_claim(experiment: PerturbationExperiment, settings: PerturbationStudySettings, result: Result) -> None:
    _, series = experiment.simulate_plant("none", perturbations=_TAU_TRAJECTORY_COUNT, repeats=1)
    earlier_rows, later_rows = series.pairs
    stride = len(earlier_rows) // _MAX_TAU_PARTICLE_COUNT + 1
    states = torch.from_numpy(series.states[None, earlier_rows[::stride]])
    next_observations = torch.from_numpy(series.outputs[None, later_rows[::stride]])
    residuals_by_dtype = {
        name: study.compute_tau_residuals(
            copy.deepcopy(experiment.model).to(dtype), states.to(dtype), next_observations.to(dtype)
        )
        for name, dtype in (("float32", torch.float32), ("float64", torch.float64))
    }
    claim = study.evaluate_tau_claim(residuals_by_dtype, settings.confidence)
    result.claims["tau_monotone"] = claim
    result.sections.append(
        sections.build_tau_section(study.TAUS, residuals_by_dtype, claim["conditioning_fails_below"])
    )


def _add_agreement_claim(
    experiment: PerturbationExperiment, settings: PerturbationStudySettings, result: Result
) -> None:
    job = experiment.job
    trajectory_count = min(settings.perturbations, _MAX_AGREEMENT_TRAJECTORY_COUNT)
    _, series = experiment.simulate_plant("none", perturbations=trajectory_count, repeats=1)
    series = series.take(series.position < _MAX_AGREEMENT_ROW_COUNT)
    shape = (trajectory_count, -1, series.states.shape[1])
    overrides_by_filter: dict[str, dict[str, Any]] = {
        "projected": {},
        "consistent": {"inflation": settings.agreement_inflation},
        "bootstrap": {},
    }
    means, variances = {}, {}
    with job.create_progress_bar("comparing posteriors", 2 * len(overrides_by_filter) * len(series)) as progress_bar:
        for name, overrides in overrides_by_filter.items():
            filter = job.filter(experiment.model, series, name, particles=settings.agreement_particles, **overrides)
            first, second = (
                experiment.estimate_states(filter, series, progress_bar, f"{name} {replicate}") for replicate in (1, 2)
            )
            means[name] = study.Replicates(first.mean.reshape(shape), second.mean.reshape(shape))
            variances[name] = first.variance.reshape(shape).mean(1, keepdims=True)
    consistent_claim, control_claim = (
        study.evaluate_posterior_equivalence(
            means[name], means["bootstrap"], variances["bootstrap"], settings.margin, settings.confidence
        )
        for name in ("consistent", "projected")
    )
    result.claims["posterior_agreement"] = study.evaluate_agreement_claim(consistent_claim, control_claim)


def _add_particle_count_comparison(
    experiment: PerturbationExperiment, settings: PerturbationStudySettings, result: Result
) -> None:
    table = experiment.score_filters(
        "comparing particle counts",
        ("none", "constant"),
        [name for name in settings.filters if name in ("bootstrap", "consistent", "adaptive")],
        settings.particle_counts,
        perturbations=min(settings.perturbations, _MAX_PERTURBATION_COUNT),
        repeats=1,
    )
    result.tables["particles.csv"] = table
    result.sections.append(sections.build_particle_count_section(table))
