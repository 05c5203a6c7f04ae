"""What a filter's step receives."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentdrift.backend import RandomSource, RandomStream, select_branch
from latentdrift.distributions import Gaussian
from latentdrift.models.bound import BoundModel
from latentdrift.ops.inputs import compute_hold_variance
from latentdrift.ops.linalg import scale_matrix
from latentdrift.ops.weights import Weights


class StepInput(NamedTuple):
    """One model step, [B, 1, …] each. A scan takes arrays with a leading axis over the steps."""

    dt: Any
    is_row: Any  # False inside a gap, where the later fields are those of the row that ends it
    observations: Any  # NaN where missing
    inputs: Any
    observation_std: Any = None  # NaN selects the model's noise


class HeldInput(NamedTuple):
    value: Tensor  # [B, 1, U], the last observed one
    age: Tensor  # in steps

    def update_input(self, inputs: Tensor, age_increment: Tensor | float) -> HeldInput:
        is_missing = inputs.isnan()
        return HeldInput(
            torch.where(is_missing, self.value, inputs), torch.where(is_missing, self.age + age_increment, 0.0)
        )

    def confirm_input(self, next_inputs: Tensor, max_age: int) -> HeldInput:
        """Count a value of at most `max_age` steps as observed if the next row repeats it."""
        if not max_age:
            return self
        return self._replace(age=torch.where((next_inputs == self.value) & (self.age <= max_age), 0.0, self.age))


class StepContext(NamedTuple):
    model: BoundModel
    particle_count: int
    rng: RandomSource
    dt: Tensor  # [B, 1, 1]
    previous_input: HeldInput  # drives the transition
    current_input: HeldInput  # goes to the decoder
    previous_observations: Tensor
    noise_inflation: Tensor | None  # [B, 1, 1], above 1 while the filter has lost track
    is_first: bool

    def inflate_covariance(self, covariance: Tensor) -> Tensor:
        return covariance if self.noise_inflation is None else scale_matrix(covariance, self.noise_inflation)

    def compute_input_variance(self, held_input: HeldInput) -> Tensor:
        _, variance, mean_squared_change = self.model.input_moments
        return compute_hold_variance(held_input.age, variance, mean_squared_change)

    def draw_inputs(self, held_input: HeldInput) -> Tensor:
        """Return an input for each particle. They differ only while an input is missing."""
        if not held_input.value.shape[-1]:
            return held_input.value

        def draw_uncertain_inputs() -> Tensor:
            mean = held_input.value.expand(-1, self.particle_count, -1)
            inputs = Gaussian(mean, self.compute_input_variance(held_input)).draw_sample(self.rng, RandomStream.INPUT)
            sampling_error = Weights.create_uniform(inputs).compute_mean(inputs) - held_input.value
            return inputs - sampling_error

        return select_branch(
            (held_input.age > 0).any(-1, keepdim=True), draw_uncertain_inputs, lambda: held_input.value
        )

    def predict_particles(self, particles: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the covariance of each particle's next state."""
        return self.model.compute_transition(particles, self.draw_inputs(self.previous_input), self.dt)
