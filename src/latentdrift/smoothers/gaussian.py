"""The Rauch–Tung–Striebel recursion, on the moments of an extended Kalman filter or of a set of samples."""

import math
from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from latentdrift.backend import RandomSource, RandomStream
from latentdrift.distributions import Gaussian
from latentdrift.filters.context import StepContext
from latentdrift.filters.estimate import Posterior
from latentdrift.filters.kalman import EnsembleKalmanFilter, SquareRootGaussian
from latentdrift.filters.particle import ParticleSet, Prediction
from latentdrift.models.bound import BoundModel
from latentdrift.ops.linalg import compute_cholesky, convert_to_dense, get_diagonal, matvec, solve_triangular
from latentdrift.ops.weights import Weights
from latentdrift.smoothers.base import Marginal, Smoother, StepRecord, decode_samples

_RIDGE = 8  # machine epsilons of each predicted variance, so that rounding errors do not become pivots


class Moments(NamedTuple):
    mean: Tensor  # [B, 1, D]
    covariance: Tensor  # [B, 1, D, D]


class Regression(NamedTuple):
    """Given the next state x', a state is N(mean + gain (x' − predicted_mean), residual_covariance)."""

    mean: Tensor
    predicted_mean: Tensor
    gain: Tensor
    residual_covariance: Tensor


def regress_on_next_state(
    state: Moments, predicted_mean: Tensor, predicted_covariance: Tensor, cross_covariance: Tensor
) -> Regression:
    """`cross_covariance` has the next state along its rows. `predicted_covariance` may be singular."""
    ridge = _RIDGE * torch.finfo(predicted_mean.dtype).eps * get_diagonal(predicted_covariance)
    factor = compute_cholesky(predicted_covariance + convert_to_dense(ridge))
    pivots = get_diagonal(factor)
    factor = factor + convert_to_dense(torch.where(pivots == 0, math.inf, torch.zeros_like(pivots)))
    whitened = solve_triangular(factor, cross_covariance)
    gain = solve_triangular(factor, whitened, transposed=True).mT
    return Regression(state.mean, predicted_mean, gain, state.covariance - whitened.mT @ whitened)


class GaussianSmoother(Smoother):
    @property
    def values_per_step(self) -> int:
        return 3 * self.filter.shape.states * (self.filter.shape.states + 1)

    @abstractmethod
    def decode_moments(
        self, state: Moments, inputs: Tensor, model: BoundModel, rng: RandomSource
    ) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of the noise-free outputs."""

    def start_backward(self, record: StepRecord, model: BoundModel, rng: RandomSource) -> tuple[Moments, Marginal]:
        return record.belief, self._compute_marginal(record.belief, record.inputs, model, rng)

    def step_backward(
        self, later: Moments, record: StepRecord, model: BoundModel, rng: RandomSource
    ) -> tuple[Moments, Marginal]:
        regression: Regression = record.transition
        mean = regression.mean + matvec(regression.gain, later.mean - regression.predicted_mean)
        covariance = regression.residual_covariance + regression.gain @ later.covariance @ regression.gain.mT
        state = Moments(mean, covariance)
        return state, self._compute_marginal(state, record.inputs, model, rng)

    def _compute_marginal(self, state: Moments, inputs: Tensor, model: BoundModel, rng: RandomSource) -> Marginal:
        variance = get_diagonal(state.covariance).clamp(min=0)
        return Marginal(state.mean, variance, *self.decode_moments(state, inputs, model, rng))


def linearise_outputs(state: Moments, inputs: Tensor, model: BoundModel) -> tuple[Tensor, Tensor]:
    output_mean, jacobian = model.linearise_decoder(state.mean, inputs)
    return output_mean, (jacobian @ state.covariance * jacobian).sum(-1).clamp(min=0)


class ExtendedKalmanSmoother(GaussianSmoother):
    """On a linear model it gives the exact posterior."""

    def record_belief(self, belief: SquareRootGaussian, posterior: Posterior) -> Moments:
        return Moments(belief.mean, belief.cholesky_factor @ belief.cholesky_factor.mT)

    def record_transition(self, context: StepContext, posterior: Posterior) -> Regression:
        previous = self.record_belief(posterior.previous_belief, posterior)
        predicted = self.record_belief(posterior.prediction.state, posterior)
        _, jacobian, _ = context.model.linearise_transition(previous.mean, context.previous_input.value, context.dt)
        cross_covariance = jacobian[..., : self.filter.shape.states] @ previous.covariance
        return regress_on_next_state(previous, predicted.mean, predicted.covariance, cross_covariance)

    def decode_moments(
        self, state: Moments, inputs: Tensor, model: BoundModel, rng: RandomSource
    ) -> tuple[Tensor, Tensor]:
        return linearise_outputs(state, inputs, model)


class EnsembleSmoother(GaussianSmoother):
    """Takes the regression from the members of an ensemble, or from weighted particles.

    The process noise enters as its covariance and not as samples, so that a small ensemble has no spurious
    correlation with distant rows.
    """

    def record_belief(self, belief: ParticleSet, posterior: Posterior) -> Moments:
        mean, _ = belief.weights.compute_moments(belief.particles)
        return Moments(mean, belief.weights.compute_covariance(belief.particles))

    def record_transition(self, context: StepContext, posterior: Posterior) -> Regression:
        if isinstance(self.filter, EnsembleKalmanFilter):
            previous, inflation = posterior.previous_belief, self.filter.settings.inflation
            means, noise = context.predict_particles(previous.particles)
            previous = previous._replace(weights=previous.weights.exclude_invalid(means)[0])
            noise = average_covariance(previous.weights, context.inflate_covariance(noise))
        else:
            previous, inflation = posterior.prediction.previous, 1.0
            means, noise = posterior.prediction.mean, compute_process_covariance(posterior.prediction)
        weights, state = previous.weights, self.record_belief(previous, posterior)
        # Inflation stands for noise that follows the update. As part of the state, it would compound backwards.
        state = state._replace(covariance=state.covariance / inflation**2)
        cross_covariance = weights.compute_covariance(means, previous.particles) / inflation**2
        predicted_mean, _ = weights.compute_moments(means)
        return regress_on_next_state(state, predicted_mean, weights.compute_covariance(means) + noise, cross_covariance)

    def decode_moments(
        self, state: Moments, inputs: Tensor, model: BoundModel, rng: RandomSource
    ) -> tuple[Tensor, Tensor]:
        if model.sensor_matrix is not None:
            return linearise_outputs(state, inputs, model)
        means = state.mean.expand(-1, self.filter.settings.particles, -1)
        samples = Gaussian(means, covariance=state.covariance).draw_sample(rng, RandomStream.BACKWARD)
        return decode_samples(model, samples, Weights.create_uniform(samples), inputs)


def average_covariance(weights: Weights, covariance: Tensor) -> Tensor:
    """Return the dense mean [B, 1, D, D] of a covariance that may be diagonal, and may differ between particles."""
    if covariance.shape[1] > 1:
        covariance = weights.compute_mean(covariance.flatten(2)).unflatten(2, covariance.shape[2:])
    return convert_to_dense(covariance)


def compute_process_covariance(prediction: Prediction) -> Tensor:
    """Return the mean covariance [B, 1, D, D] of the particles' transitions."""
    factor = prediction.cholesky_factor
    return average_covariance(prediction.previous.weights, factor.square() if factor.ndim == 3 else factor @ factor.mT)
