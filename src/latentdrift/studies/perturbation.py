"""Score filters on perturbed plants, and evaluate the five claims about the projection."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from latentdrift.backend import compute_value_and_jacobian
from latentdrift.distributions import ObservationWhitening
from latentdrift.evaluation.metrics import compute_gaussian_crps
from latentdrift.filters.estimate import Estimate
from latentdrift.filters.forecast import BAND_Z_SCORE
from latentdrift.filters.projection import Projection
from latentdrift.models.base import StateSpaceModel
from latentdrift.ops.linalg import compute_cholesky, matvec
from latentdrift.series import Series
from latentdrift.studies.claims import INCONCLUSIVE, Claim, apply_conditions, build_claim, compute_bootstrap_interval
from latentdrift.systems.perturbations import Perturbations

TAUS = 10.0 ** np.arange(4, -21, -1)

_NORM_SAMPLE_ROW_COUNT = 50
_ROUNDING_LEVEL = 1e3 * np.finfo(float).eps  # a residual below this multiple of the first one is rounding error


class _LinearisedStep(NamedTuple):
    """One model step from the states [1, N, D], with the observation function linearised at its mean."""

    projection: Projection
    process_cholesky_factor: Tensor  # of Q Δt
    observation_jacobian: Tensor  # H
    predicted_observation: Tensor

    def compute_correction(self, mismatch: Tensor) -> Tensor:
        """Return the change of state [1, N, D] that the projection applies for an observation `mismatch`."""
        return matvec(self.process_cholesky_factor, self.projection.compute_shift(mismatch))


@torch.no_grad()
def _linearise_step(model: StateSpaceModel, states: Tensor, tau: float | None) -> _LinearisedStep:
    no_inputs = states[:, :1, :0]
    dt = states.new_full((1, 1, 1), model.dt)
    transition = model.transition(states, no_inputs, dt)
    predicted_observation, jacobian = compute_value_and_jacobian(lambda x: model.decode(x, no_inputs), transition.mean)
    cholesky_factor = compute_cholesky(transition.batched_covariance)
    sensor_noise = model.sensor_noise()
    is_observed = states.new_ones(1, 1, len(sensor_noise), dtype=torch.bool)
    whitening = ObservationWhitening(sensor_noise[None, None], is_observed)
    projection = Projection(whitening, jacobian, cholesky_factor, None if tau is None else tau * dt)
    return _LinearisedStep(projection, cholesky_factor, jacobian, predicted_observation)


@torch.no_grad()
def compute_drift_norms(perturbations: Perturbations, series: Series, warmup: int, tau: float | None) -> np.ndarray:
    """Return each trajectory's mean ‖δf‖² and mean ‖Pδf‖² along its true states, with shape [2, trajectories]."""
    all_states = torch.from_numpy(series.states).unflatten(0, (len(series.trajectories), -1))
    squared_norms = []
    for row in np.unique(np.linspace(warmup, all_states.shape[1] - 1, _NORM_SAMPLE_ROW_COUNT).astype(int)):
        states = all_states[None, :, row]
        drift_error = perturbations(states, int(row))
        step = _linearise_step(perturbations.system, states, tau)
        projected_error = drift_error - step.compute_correction(matvec(step.observation_jacobian, drift_error))
        squared_norms.append(torch.cat([drift_error, projected_error]).square().sum(-1))
    return torch.stack(squared_norms).mean(0).numpy()


def score_trajectories(
    estimate: Estimate, series: Series, warmup: int, particle_count: int, lost_mse: float
) -> pd.DataFrame:
    """Return a row of scores for each trajectory of a simulated series."""

    def average_by_trajectory(values: np.ndarray) -> np.ndarray:
        return values.reshape(len(series.trajectories), series.position.max() + 1, -1)[:, warmup:].mean((1, 2))

    errors, std = estimate.mean - series.states, estimate.std
    mse = average_by_trajectory(errors**2)
    return pd.DataFrame(
        {
            "mse": mse,
            "ess": np.nan if estimate.ess is None else average_by_trajectory(estimate.ess) / particle_count,
            "crps": average_by_trajectory(compute_gaussian_crps(errors, std)),
            "coverage": average_by_trajectory(np.abs(errors) <= BAND_Z_SCORE * std),
            "lost": (mse > lost_mse).astype(float),
        }
    )


def pool_repeats(scores: pd.DataFrame, squared_norms: np.ndarray, repeat_count: int) -> pd.DataFrame:
    """Average the results of `score_trajectories` and `compute_drift_norms` over each perturbation's repeats."""
    scores = scores.assign(norm=squared_norms[0], projected_norm=squared_norms[1])
    means = scores.groupby(scores.index // repeat_count).mean().rename_axis("perturbation").reset_index()
    means[["norm", "projected_norm", "rmse"]] = means[["norm", "projected_norm", "mse"]] ** 0.5
    return means


def pool_perturbations(table: pd.DataFrame) -> pd.DataFrame:
    """Average the scores of each kind and filter over the perturbations. RMSEs are averaged as squares."""
    groups = table.assign(rmse=table["rmse"] ** 2).groupby(["kind", "filter"], sort=False)
    means = groups[["rmse", "lost", "ess", "crps", "coverage"]].mean()
    return means.assign(rmse=means["rmse"] ** 0.5)


def compute_r_squared(x: np.ndarray, y: np.ndarray) -> float:
    """Return R² of the linear regression of `y` on `x`, or 0 if its slope is not positive."""
    x, y = x - x.mean(), y - y.mean()
    cross_product = x @ y
    return float(cross_product**2 / ((x @ x) * (y @ y))) if cross_product > 0 else 0.0


def evaluate_projected_norm_claim(
    response: np.ndarray, norm: np.ndarray, projected_norm: np.ndarray, response_name: str, confidence: float
) -> Claim:
    """Test whether ‖Pδf‖² explains `response` better than ‖δf‖². Each array has one entry for each perturbation."""

    def compute_r_squared_gain(response: np.ndarray, norm: np.ndarray, projected_norm: np.ndarray) -> float:
        return compute_r_squared(projected_norm**2, response) - compute_r_squared(norm**2, response)

    return build_claim(
        compute_bootstrap_interval(compute_r_squared_gain, confidence, response, norm, projected_norm),
        f"R² of {response_name} on ‖Pδf‖² minus R² on ‖δf‖²: the {confidence:.0%} interval lies above 0",
        above=0,
        r2_projected=compute_r_squared(projected_norm**2, response),
        r2_plain=compute_r_squared(norm**2, response),
    )


def evaluate_suppression_claim(
    normal_mse: np.ndarray, tangent_mse: np.ndarray, nominal_mse: np.ndarray, max_ratio: float, confidence: float
) -> Claim:
    """Test whether normal perturbations add less error than tangent ones. The arrays are paired by perturbation."""
    normal_excess, tangent_excess = normal_mse - nominal_mse, tangent_mse - nominal_mse
    tangent_claim = build_claim(
        compute_bootstrap_interval(np.mean, confidence, tangent_excess), "tangent perturbations add error", above=0
    )
    ratio = compute_bootstrap_interval(
        lambda normal, tangent: normal.mean() / tangent.mean(), confidence, normal_excess, tangent_excess
    )
    rule = (
        f"squared error added by normal over that added by tangent perturbations: the {confidence:.0%} interval "
        f"lies below {max_ratio}, and tangent ones do add error"
    )
    return apply_conditions(build_claim(ratio, rule, below=max_ratio, tangent_remains=tangent_claim), tangent_claim)


@torch.no_grad()
def compute_tau_residuals(model: StateSpaceModel, states: Tensor, next_observations: Tensor) -> np.ndarray:
    """Return ‖H f_gc − ẏ‖ [N, len(TAUS)] at the fixed particles `states` [1, N, D], in the model's precision."""
    residuals = []
    for tau in TAUS:
        step = _linearise_step(model, states, float(tau))
        mismatch = next_observations - step.predicted_observation
        residual = matvec(step.observation_jacobian, step.compute_correction(mismatch)) - mismatch
        residuals.append(residual.norm(dim=-1)[0] / model.dt)
    return torch.stack(residuals, 1).double().numpy()


def _count_leading_true(flags: np.ndarray) -> int:
    return int(np.append(flags, False).argmin())


def _find_conditioning_limit(residuals: np.ndarray) -> float:
    """Return the smallest τ down to which the mean residual decreases: by 10% a step once it has halved."""
    curve = residuals.mean(0)
    max_ratios = np.where(curve[:-1] < curve[0] / 2, 0.9, 1.0)
    return float(TAUS[_count_leading_true(curve[1:] < max_ratios * curve[:-1])])


def evaluate_tau_claim(residuals_by_dtype: Mapping[str, np.ndarray], confidence: float) -> Claim:
    """Test whether the residual decreases with τ. The keys of `residuals_by_dtype` are "float32" and "float64"."""
    residuals = residuals_by_dtype["float64"]
    curve = residuals.mean(0)
    is_above_rounding = np.isfinite(curve) & (curve > _ROUNDING_LEVEL * curve[0])
    tau_count = max(_count_leading_true(is_above_rounding), 2)

    def compute_max_step_ratio(sample: np.ndarray) -> float:
        sample_curve = np.nan_to_num(sample[:, :tau_count].mean(0), nan=1e300)
        return float((sample_curve[1:] / sample_curve[:-1]).max())

    return build_claim(
        compute_bootstrap_interval(compute_max_step_ratio, confidence, residuals),
        f"the largest ratio of ‖H f_gc − ẏ‖ at τ/10 to that at τ, until it is down to rounding in float64: "
        f"the {confidence:.0%} interval lies below 1",
        below=1,
        conditioning_fails_below={
            name: _find_conditioning_limit(values) for name, values in residuals_by_dtype.items()
        },
    )


class Replicates(NamedTuple):
    """The posterior means [trajectories, rows, D] of two runs with independent random numbers."""

    first: np.ndarray
    second: np.ndarray


def evaluate_posterior_equivalence(
    candidate: Replicates, reference: Replicates, variance: np.ndarray, margin: float, confidence: float
) -> Claim:
    """Test the means for equivalence. The product of two independent differences has no Monte Carlo bias."""
    products = (candidate.first - reference.first) * (candidate.second - reference.second)
    squared_distances = (products / variance).mean((1, 2))
    return build_claim(
        compute_bootstrap_interval(lambda sample: max(sample.mean(), 0) ** 0.5, confidence, squared_distances),
        f"root mean square distance from bootstrap's mean, in posterior standard deviations: the {confidence:.0%} "
        f"interval lies below {margin}",
        below=margin,
    )


def evaluate_agreement_claim(consistent_claim: Claim, control_claim: Claim) -> Claim:
    """Return `consistent_claim`, which is at best inconclusive unless the biased `projected` filter fails its test."""
    rule = f"{consistent_claim['rule']}, and `projected` fails the same test"
    claim = consistent_claim | {"rule": rule, "control": control_claim}
    return claim if control_claim["verdict"] == "failed" else apply_conditions(claim, INCONCLUSIVE)
