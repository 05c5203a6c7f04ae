"""The step that all filters share: missing inputs, gaps, outliers, and sensors that saturate or wrap."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from latentdrift.backend import Parameters, RandomSource, select_branch
from latentdrift.distributions import Periods, align_periodic
from latentdrift.filters import censoring
from latentdrift.filters.context import HeldInput, StepContext, StepInput
from latentdrift.filters.estimate import Estimate, Posterior
from latentdrift.filters.gating import InnovationGate
from latentdrift.models.bound import BoundModel

if TYPE_CHECKING:
    from latentdrift.filters.base import Filter

_MAX_SQUARED_INNOVATION = 1e30  # keeps the log-likelihood finite in float32
_MAX_SPACING_TO_NOISE = 0.5  # rounding then adds 2% to the noise variance


class FilterCarry(NamedTuple):
    belief: Any  # before the first row, the prior's mean and covariance
    held_input: HeldInput
    observations: Tensor  # [B, 1, M], NaN where not used
    gate: InnovationGate
    sensor_limits: Tensor  # [B, 1, 2 or 0, M]: the model's, except those that an observation has exceeded


class StepOutput(NamedTuple):
    estimate: Estimate
    checksum: Any  # [B, 1, 1], not finite if the filter has diverged
    is_unresolved: Any  # [B, 1, 1]: float32 is too coarse for an observation; None in float64
    collected: Any


type CollectFunction = Callable[[StepContext, FilterCarry, Posterior], Any]


class StepOptions(NamedTuple):
    """Each combination is traced once."""

    is_first: bool  # a first row runs alone, since it turns the prior into a belief
    periods: Periods = None
    filtered_outputs: bool = False
    collect: CollectFunction | None = None
    is_model_step: bool = False  # every `dt` is the model's, which is then traced as a constant


def run_filter_step(
    filter: Filter,
    options: StepOptions,
    parameters: Parameters,
    carry: FilterCarry,
    step_input: StepInput,
    rng: RandomSource,
) -> tuple[FilterCarry, StepOutput]:
    """One model step, as a pure function."""
    context, limits = _build_context(filter, options, parameters, carry, step_input, rng), carry.sensor_limits
    if options.is_first:
        prediction = filter.predict_first_row(carry.belief[0], carry.belief[1], context)
    else:
        prediction = filter.predict_belief(carry.belief, context)
    predicted, predicted_variance = prediction.output_mean, prediction.output_variance

    raw_observations = torch.where(step_input.is_row, step_input.observations, math.nan)
    observations, is_observed = align_periodic(raw_observations, predicted, options.periods), ~raw_observations.isnan()
    innovation = torch.where(is_observed, observations - censoring.clip_outputs(predicted, limits), 0.0)
    squared_innovation = innovation.square() / predicted_variance
    gate, is_used = carry.gate.screen_observations(
        squared_innovation, is_observed, filter.gate_threshold, filter.settings
    )
    observations = torch.where(is_used, observations, math.nan)
    is_informative, next_limits = censoring.compare_with_limits(observations, is_used, predicted, limits)
    filled_observations = torch.where(is_informative, observations, predicted)
    belief, posterior = filter.update_belief(prediction, filled_observations, is_informative, context)
    next_carry = FilterCarry(belief, context.current_input, observations, gate, next_limits)

    checked = [posterior.mean, posterior.variance, predicted, predicted_variance, posterior.log_likelihood]
    checksum = torch.cat(checked, -1).sum(-1, keepdim=True)
    is_unresolved = _detect_rounding(predicted, prediction.model.sensor_variance, is_used)
    log_likelihood = filtered = filtered_variance = collected = None
    if filter.has_log_likelihood:
        rejected_term = _score_rejected(squared_innovation, predicted_variance, is_observed & ~is_used)
        log_likelihood = posterior.log_likelihood + rejected_term
    if limits.shape[-2]:
        predicted, predicted_variance = censoring.compute_censored_moments(predicted, predicted_variance, limits)
        predicted_variance = torch.maximum(predicted_variance, prediction.model.sensor_variance)
    # A periodic output is reported in the period nearest to its observation, so that errors need no wrapping.
    predicted = align_periodic(predicted, raw_observations, options.periods)
    if options.filtered_outputs:
        filtered, filtered_variance = filter.compute_filtered_outputs(belief, context)
        filtered = align_periodic(filtered, predicted, options.periods)
    if options.collect is not None:
        collected = options.collect(
            context, next_carry, posterior._replace(previous_belief=carry.belief, prediction=prediction)
        )
    fields: Any = posterior.mean, posterior.variance, predicted, predicted_variance, is_used, posterior.ess
    estimate = Estimate._make([*fields, log_likelihood, posterior.drift, filtered, filtered_variance])
    return next_carry, StepOutput(estimate, checksum, is_unresolved, collected)


def _build_context(
    filter: Filter,
    options: StepOptions,
    parameters: Parameters,
    carry: FilterCarry,
    step_input: StepInput,
    rng: RandomSource,
) -> StepContext:
    # A given model's input is held across a gap by definition. In the log of a learned model, it is unknown.
    age_increment = 1.0 if filter.model.has_stationary_prior else step_input.is_row
    inputs = torch.where(step_input.is_row, step_input.inputs, math.nan)
    noise_inflation = None
    if filter.recovery_threshold is not None:
        noise_inflation = carry.gate.compute_noise_inflation(
            filter.recovery_threshold, filter.settings.recovery_inflation
        )
    model = BoundModel.bind_parameters(filter.calls, parameters, step_input.dt, options.periods)
    if step_input.observation_std is not None:
        model = model.replace_sensor_variance(step_input.observation_std.square())
    return StepContext(
        model=model,
        particle_count=filter.settings.particles,
        rng=rng,
        dt=torch.full_like(step_input.dt, filter.model.dt) if options.is_model_step else step_input.dt,
        previous_input=carry.held_input.confirm_input(step_input.inputs, filter.model.held_step_count),
        current_input=carry.held_input.update_input(inputs, age_increment),
        previous_observations=carry.observations,
        noise_inflation=noise_inflation,
        is_first=options.is_first,
    )


def _score_rejected(squared_innovation: Tensor, variance: Tensor, is_rejected: Tensor) -> Tensor:
    """Return the Gaussian predictive log-density of the rejected observations, without which outliers cost nothing."""

    def sum_log_densities() -> Tensor:
        terms = squared_innovation.clamp(max=_MAX_SQUARED_INNOVATION) + (2 * math.pi * variance).log()
        return -0.5 * torch.where(is_rejected, terms, 0.0).sum(-1, keepdim=True)

    return select_branch(
        is_rejected.any(-1, keepdim=True), sum_log_densities, lambda: torch.zeros_like(variance[..., :1])
    )


def _detect_rounding(predicted: Tensor, sensor_variance: Tensor, is_used: Tensor) -> Tensor | None:
    """Return whether the spacing of float32 numbers near an observed output is a large part of its noise."""
    if predicted.dtype != torch.float32:
        return None
    relative_spacing = torch.finfo(torch.float32).eps / _MAX_SPACING_TO_NOISE
    return (is_used & ((relative_spacing * predicted).square() > sensor_variance)).any(-1, keepdim=True)
