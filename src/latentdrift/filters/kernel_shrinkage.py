"""Kernel shrinkage, for posteriors that the particles cannot resolve.

A fraction h² of the covariance between the particles is moved into each one's transition, and the particles are
shrunk towards their mean to compensate. The mixture keeps its mean and covariance, so nothing is lost on a linear
Gaussian model, and the proposal can then correct states that it would otherwise leave to the weights.
"""

import math

import torch
from torch import Tensor

from latentdrift.backend import compute_weighted_outer_sum
from latentdrift.models.base import ModelShape, StateSpaceModel
from latentdrift.ops.linalg import (
    compute_cholesky,
    convert_to_dense,
    create_identity,
    get_diagonal,
    matvec,
    scale_matrix,
    solve_triangular,
)
from latentdrift.ops.weights import Weights

# The tolerated variance ratio grows with the particle count, so that the posterior is exact in the limit.
_PARTICLES_PER_VARIANCE_RATIO = 64
_MIN_TOLERATED_VARIANCE_RATIO = 3.0
_MIN_COVERED_STATE_COUNT = 4
_NEGLIGIBLE_VARIANCE_RATIO = 1e-8  # of the process noise to the prior
_REGRESSION_RIDGE = 1e-4  # relative to each variance


def choose_min_shrinkage(model: StateSpaceModel, shape: ModelShape, particle_count: int) -> float:
    """Return 1, which keeps only the mean and covariance between steps, where weighted particles would collapse.

    They do if the process noise never reaches a state, or if the unobserved states outnumber what they can cover.
    """
    if model.kernel_shrinkage:
        return model.kernel_shrinkage
    max_unobserved_count = max(_MIN_COVERED_STATE_COUNT, math.log2(particle_count) / 2)
    return float(shape.states - shape.outputs > max_unobserved_count or has_noise_free_state(model))


@torch.no_grad()
def has_noise_free_state(model: StateSpaceModel) -> bool:
    """Return whether some uncertain state gets no noise, directly or through the states that it depends on."""
    prior = model.prior()
    prior_variance, state_count = get_diagonal(prior.batched_covariance)[0, 0], len(prior.mean)
    offsets = torch.cat([0 * prior_variance[None], torch.diag(prior_variance.sqrt() / 4)])
    point = prior.mean + prior_variance.sqrt() / 8  # the mean itself is often an equilibrium
    u = model.input_moments[None, :1].to(point)
    transition = model.transition((point + offsets)[None], u.clone(), point.new_full((1, 1, 1), model.dt))
    process_variance = get_diagonal(transition.batched_covariance)[0, 0].to(point)
    is_reached = ~(process_variance <= _NEGLIGIBLE_VARIANCE_RATIO * prior_variance)
    depends_on = (transition.mean[0, 1:] != transition.mean[0, :1]).T
    for _ in range(0 if is_reached.all() else state_count):
        is_reached |= (depends_on & is_reached).any(1)
    return bool((~is_reached & (prior_variance > 0)).any())


def standardise_noise(weights: Weights, noise: Tensor) -> Tensor:
    """Remove the sampling error of the mean and covariance, which would accumulate under full shrinkage."""
    noise = noise - weights.compute_mean(noise)
    covariance, state_count = compute_weighted_outer_sum(weights.values, noise, noise), noise.shape[-1]
    # With few effective particles the covariance is nearly singular, and the noise is left as it is.
    is_well_conditioned = (weights.compute_effective_size() > 2 * state_count)[..., None]
    covariance = torch.where(is_well_conditioned, covariance, create_identity(state_count, noise))
    return solve_triangular(compute_cholesky(covariance), noise)


def whiten_anomalies(weights: Weights, anomalies: Tensor, cholesky_factor: Tensor) -> Tensor:
    """Return the noise with which full shrinkage reproduces the predicted particles, so that they keep their shape.

    New noise at each step would make the nonlinear terms of successive steps independent. In a chaotic system they
    are correlated, and the filter would underestimate its error.
    """
    return standardise_noise(weights, solve_triangular(_mask_singular_pivots(cholesky_factor), anomalies))


def _mask_singular_pivots(cholesky_factor: Tensor) -> Tensor:
    """Replace zero pivots by infinity, so that a triangular solve returns zero for them."""
    diagonal = get_diagonal(cholesky_factor)
    return cholesky_factor + convert_to_dense(torch.where(diagonal == 0, math.inf, torch.zeros_like(diagonal)))


def compute_shrinkage(variance_ratio: Tensor, min_shrinkage: float, particle_count: int) -> Tensor:
    """Return each trajectory's h², [B, 1, 1]. `variance_ratio` is as in `Prediction`."""
    tolerated_ratio = max(_MIN_TOLERATED_VARIANCE_RATIO, particle_count / _PARTICLES_PER_VARIANCE_RATIO)
    max_ratio = variance_ratio.amax(-1, keepdim=True).clamp(min=tolerated_ratio)
    return ((max_ratio - tolerated_ratio) / max_ratio / (1 + tolerated_ratio)).clamp(min=min_shrinkage)


def shrink_mixture(
    weights: Weights, means: Tensor, cholesky_factor: Tensor, shrinkage: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the components' new means, and the Cholesky factor of their new covariance."""
    is_diagonal = cholesky_factor.ndim == 3
    covariance = convert_to_dense(cholesky_factor.square()) if is_diagonal else cholesky_factor @ cholesky_factor.mT
    covariance = covariance + scale_matrix(weights.compute_covariance(means), shrinkage)
    mixture_mean, _ = weights.compute_moments(means)
    return mixture_mean + (1 - shrinkage).sqrt() * (means - mixture_mean), compute_cholesky(covariance)


def estimate_process_noise(z: Tensor, cholesky_factor: Tensor, process_factor: Tensor) -> Tensor:
    """Return the expected whitened process noise, given the whitened sample z of a shrunk component."""
    whitened = solve_triangular(_mask_singular_pivots(cholesky_factor), z, transposed=True)
    return matvec(convert_to_dense(process_factor).mT, whitened)


def transport_auxiliary(weights: Weights, auxiliary: Tensor, means: Tensor, displacements: Tensor) -> Tensor:
    """Move `auxiliary` with the `displacements` that shrinkage gave the `means`, by its regression on those means.

    Otherwise each step would erase their correlation, through which the observations correct `auxiliary`.
    """
    covariance = weights.compute_covariance(means)
    factor = compute_cholesky(covariance + _REGRESSION_RIDGE * convert_to_dense(get_diagonal(covariance)))
    factor = _mask_singular_pivots(factor)
    directions = solve_triangular(factor, solve_triangular(factor, displacements), transposed=True)
    return auxiliary + matvec(weights.compute_covariance(auxiliary, means), directions)


def compute_jitter_covariance(weights: Weights, particles: Tensor, bandwidth: float) -> Tensor:
    """Return the covariance of a kernel with the particles' own shape, for the duplicates that resampling makes.

    If a few particles have all the weight, their covariance is near zero, and a collapsed filter never recovers.
    So the unweighted covariance is added, with a coefficient that is otherwise small.
    """
    _, particle_count, state_count = particles.shape
    log_indicator = torch.where(weights.log_values > -math.inf, 0.0, weights.log_values)
    unweighted, _ = Weights.create_uniform(particles).update_weights(log_indicator)
    coefficient = 1 / weights.compute_effective_size() ** 2
    covariance = weights.compute_covariance(particles) + scale_matrix(
        unweighted.compute_covariance(particles), coefficient
    )
    return bandwidth**2 * particle_count ** (-2 / (state_count + 4)) * covariance
