"""What all smoothers share: a record of each filter step, and a pure step that runs backwards over those records."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor

from latentdrift.backend import Parameters, RandomSource
from latentdrift.distributions import Periods, compute_output_moments
from latentdrift.filters.base import Filter
from latentdrift.filters.context import StepContext
from latentdrift.filters.estimate import Posterior
from latentdrift.filters.step import FilterCarry
from latentdrift.models.bound import BoundModel
from latentdrift.ops.weights import Weights


class StepRecord(NamedTuple):
    """Trees of tensors [B, 1 or N, …]."""

    inputs: Any  # of the decoder
    belief: Any  # after the step's observations
    transition: Any  # None at the start of a forward or a backward pass


class Marginal(NamedTuple):
    """The smoothed moments of the state and of the noise-free outputs."""

    mean: Any
    variance: Any
    output_mean: Any
    output_variance: Any


class Smoother(ABC):
    """A subclass writes its methods in torch and without branching on values, as a filter does."""

    def __init__(self, filter: Filter, periods: Periods) -> None:
        self.filter, self.periods = filter, periods
        self.start_scan = filter.backend.create_scan(self._run_start_step, filter.settings.particles)
        self.backward_scan = filter.backend.create_scan(self._run_backward_step, filter.settings.particles)

    @property
    @abstractmethod
    def values_per_step(self) -> int:
        """The approximate size of one trajectory's `StepRecord`."""

    @abstractmethod
    def record_belief(self, belief: Any, posterior: Posterior) -> Any:
        """Return what the backward pass needs of the filter's belief."""

    @abstractmethod
    def record_transition(self, context: StepContext, posterior: Posterior) -> Any:
        """Return what the backward pass needs of the transition that led to this step."""

    @abstractmethod
    def start_backward(self, record: StepRecord, model: BoundModel, rng: RandomSource) -> tuple[Any, Marginal]:
        """Return the carry and the marginal at the last step, where smoothing equals filtering."""

    @abstractmethod
    def step_backward(
        self, later: Any, record: StepRecord, model: BoundModel, rng: RandomSource
    ) -> tuple[Any, Marginal]:
        """Return the carry and the marginal one step before `later`. `record.transition` leads to `later`."""

    def record_step(self, context: StepContext, carry: FilterCarry, posterior: Posterior) -> StepRecord:
        """It is traced as part of the filter's step."""
        transition = None if context.is_first else self.record_transition(context, posterior)
        return StepRecord(context.current_input.value, self.record_belief(carry.belief, posterior), transition)

    def _run_start_step(
        self, parameters: Parameters, _: None, record: StepRecord, rng: RandomSource
    ) -> tuple[Any, Marginal]:
        model = BoundModel.bind_parameters(self.filter.calls, parameters, record.inputs, self.periods)
        return self.start_backward(record, model, rng)

    def _run_backward_step(
        self, parameters: Parameters, later: Any, record: StepRecord, rng: RandomSource
    ) -> tuple[Any, Marginal]:
        model = BoundModel.bind_parameters(self.filter.calls, parameters, record.inputs, self.periods)
        return self.step_backward(later, record, model, rng)


def decode_samples(model: BoundModel, samples: Tensor, weights: Weights, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance [B, 1, M] of the outputs, over the samples in the decoder's domain."""
    outputs = model.decode(samples, inputs)
    if model.sensor_matrix is None:
        weights, _ = weights.exclude_invalid(outputs)
    return compute_output_moments(weights, outputs, model.periods)
