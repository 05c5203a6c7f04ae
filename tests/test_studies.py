"""Each claim must hold on a case where it is true, and fail on a control where it is false."""

import json

import numpy as np
import pytest
import torch
from conftest import create_generator
from numpy.random import default_rng
from numpy.testing import assert_allclose

import latentdrift as ld
from latentdrift.settings.studies import PERTURBATION_KINDS
from latentdrift.studies import perturbation, switching
from latentdrift.studies.claims import IntervalEstimate, build_claim
from latentdrift.systems.perturbations import Perturbations, compute_sensor_jacobian


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [(0.1, 0.9, "held"), (-0.1, 0.5, "inconclusive"), (0.5, 1.1, "inconclusive"), (-1, 0, "failed"), (1, 2, "failed")],
)
def test_verdict_depends_on_the_whole_interval(low, high, verdict):
    assert build_claim(IntervalEstimate((low + high) / 2, low, high), "", above=0, below=1)["verdict"] == verdict


@pytest.mark.parametrize("kind", PERTURBATION_KINDS[1:])
@pytest.mark.parametrize("system", [ld.Lorenz96(), ld.Lorenz63(sensor="nonlinear")])
def test_perturbations_have_their_size_and_direction(system, kind):
    states = system.attractor[None]
    perturbations = Perturbations(system, kind, torch.tensor([2.0]), states.shape[1], 10, create_generator())
    drift_error = perturbations(states, 10)
    assert drift_error.square().sum(-1).mean().sqrt() == pytest.approx(2, rel=0.01)
    strength_before_onset = {"step": 0, "ramp": 0.5}.get(kind, 1)
    assert perturbations(states, 5).norm() == pytest.approx(drift_error.norm() * strength_before_onset)
    max_observed_error = (compute_sensor_jacobian(system, states) @ drift_error[..., None]).abs().max()
    assert (max_observed_error < 1e-6) == (kind == "tangent")


@pytest.mark.parametrize(("kind", "retained_fraction"), [("normal", 1 / 3), ("tangent", 1)])
def test_projected_norm_matches_the_closed_form(kind, retained_fraction):
    """With Q = I, R = 0.01 I and τ = 50, P retains 0.5 / 1.5 of an observed coordinate."""
    perturbations = Perturbations(ld.Lorenz96(), kind, torch.tensor([3.0]), 2, 0, create_generator())
    series = ld.simulate(perturbations.system, 2, 10, create_generator(), disturbance=perturbations)
    norms = perturbation.compute_drift_norms(perturbations, series, 0, None) ** 0.5
    assert_allclose(norms, [[3, 3], [3 * retained_fraction] * 2])


def test_projected_norm_claim():
    norm, retained_fraction, noise = default_rng(0).uniform([[0], [0.3], [0]], [[6], [1], [3]], (3, 100))
    projected_norm = norm * retained_fraction
    for cause, verdict in ((projected_norm, "held"), (norm, "failed")):
        claim = perturbation.evaluate_projected_norm_claim(cause**2 + noise, norm, projected_norm, "error", 0.95)
        assert claim["verdict"] == verdict


def test_suppression_claim():
    nominal_mse, small_mse, large_mse = default_rng(0).uniform(0, 0.01, (3, 50)) + np.array([[0.1], [0.11], [0.3]])

    def get_verdict(normal_mse, tangent_mse):
        return perturbation.evaluate_suppression_claim(normal_mse, tangent_mse, nominal_mse, 0.5, 0.95)["verdict"]

    assert get_verdict(small_mse, large_mse) == "held"
    assert get_verdict(large_mse, large_mse) == "failed"
    assert get_verdict(small_mse, nominal_mse - 0.01) == "failed"


def test_tau_claim(monkeypatch):
    states = ld.Lorenz96().attractor[None, :50]

    def evaluate_claim():
        residuals_by_dtype = {
            name: perturbation.compute_tau_residuals(
                ld.Lorenz96().to(dtype), states.to(dtype), states[..., ::2].to(dtype)
            )
            for name, dtype in (("float32", torch.float32), ("float64", torch.float64))
        }
        return perturbation.evaluate_tau_claim(residuals_by_dtype, 0.95)

    claim = evaluate_claim()
    assert claim["verdict"] == "held"
    assert claim["conditioning_fails_below"]["float64"] < 1e-6 * claim["conditioning_fails_below"]["float32"]
    correct_shift = perturbation.Projection.compute_shift
    monkeypatch.setattr(
        perturbation.Projection, "compute_shift", lambda self, mismatch: 1.5 * correct_shift(self, mismatch)
    )
    assert evaluate_claim()["verdict"] == "failed"


def test_agreement_claim():
    def draw_replicates(seed, bias=0.0):
        return perturbation.Replicates(*default_rng(seed).normal(bias, 0.15, (2, 20, 200, 4)))

    unbiased, biased = (
        perturbation.evaluate_posterior_equivalence(draw_replicates(1, bias), draw_replicates(0), np.ones(1), 0.1, 0.95)
        for bias in (0, 0.2)
    )
    assert biased["statistic"] == pytest.approx(0.2, abs=0.01)
    assert perturbation.evaluate_agreement_claim(unbiased, biased)["verdict"] == "held"
    assert perturbation.evaluate_agreement_claim(biased, biased)["verdict"] == "failed"
    assert perturbation.evaluate_agreement_claim(unbiased, unbiased)["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    ("fractions", "verdict"), [((1, 1, 1), "held"), ((0, 1, 1), "failed"), ((1, 0, 1), "failed"), ((1, 1, 0), "failed")]
)
def test_rank_claim(fractions, verdict):
    fractions_by_seed = [np.full(5, fraction) for fraction in fractions]
    assert switching.evaluate_rank_claim(*fractions_by_seed, 0.9, 0.95)["verdict"] == verdict


@pytest.mark.parametrize("time_constant", [0.3, 1.0, 2.5])
def test_time_constant_of_an_exponential_between_any_levels(time_constant):
    curve = -0.1 + 0.8 * np.exp(-np.arange(1, 26) * 0.2 / time_constant)
    assert switching.fit_time_constant(curve[None], 0.995) == pytest.approx(time_constant, rel=0.002)


def test_adaptation_claim_needs_equal_state_variance():
    progress_counts = []
    table = switching.measure_adaptation([0.995], 60, 0.8, default_rng(0), progress_counts.append)
    assert switching.evaluate_adaptation_claim(table[table["equal_variance"]], 0.2, 0.8)["verdict"] == "held"
    assert switching.evaluate_adaptation_claim(table[~table["equal_variance"]], 0.2, 0.8)["verdict"] == "failed"
    assert sum(progress_counts) == 4 * 60


@pytest.mark.parametrize(("epsilon", "verdict"), [(1e-3, "held"), (None, "failed")])
def test_stability_claim_needs_the_projection(epsilon, verdict):
    table = switching.measure_stability([0.9, 1.02], 10, epsilon, default_rng(0))
    assert switching.evaluate_stability_claim(table, 0.99, 0.95)["verdict"] == verdict


def test_perturb_scores_each_perturbation_and_filter(run):
    overrides = "data.steps=200", "task.perturbations=24", "task.min_size=5", "task.repeats=2"
    table = run("task=perturb", "model=known", *overrides).table("perturbations.csv")
    assert len(table) == 2 * 24 * 6  # kinds × perturbations × filters
    mse = (table["rmse"] ** 2).groupby([table["kind"], table["filter"]]).mean()
    assert mse["none", "consistent"] < mse["constant", "adaptive"]
    assert mse["constant", "adaptive"] < mse["constant", "consistent"] < mse["constant", "bootstrap"]


@pytest.mark.parametrize(
    ("study", "deterministic_claims", "statistical_claims"),
    [
        (
            "perturbation_study",
            {"tau_monotone"},
            {"projected_error", "projected_ess", "normal_suppressed", "posterior_agreement"},
        ),
        ("switching_study", {"stability_boundary"}, {"rank_held", "adaptation_time"}),
    ],
)
def test_deterministic_claims_hold_in_a_small_study(small_runs, study, deterministic_claims, statistical_claims):
    """The deterministic claims follow from linear algebra; the others need the sample size of the full study."""
    claims = json.loads((small_runs[study] / "claims.json").read_text())
    assert set(claims) == deterministic_claims | statistical_claims
    for name in deterministic_claims:
        assert claims[name]["verdict"] == "held"
    for claim in claims.values():
        low, high = claim["interval"]
        assert low <= claim["statistic"] <= high
        assert claim["rule"]


@pytest.mark.parametrize(
    ("experiment", "published_rmse"), [("sakov2012_pf", 0.28), ("sakov2012_enkf", 0.56), ("sakov2008_enkf", 0.22)]
)
def test_published_scores(run, experiment, published_rmse):
    assert run(f"experiment={experiment}").metrics["time_averaged_rmse"] == pytest.approx(published_rmse, rel=0.15)
