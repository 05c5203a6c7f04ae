"""The quantiles of a filter's predictive distribution of the observations."""

import numpy as np
import torch
from torch import Tensor

from latentdrift.backend import RandomStream, gather_particles, resample_systematic
from latentdrift.distributions import Gaussian, align_periodic, compute_output_moments
from latentdrift.filters.base import Filter
from latentdrift.filters.censoring import clip_outputs
from latentdrift.filters.collectors import Collector
from latentdrift.filters.context import StepContext
from latentdrift.filters.estimate import Posterior
from latentdrift.filters.step import FilterCarry
from latentdrift.models.observations import draw_observations
from latentdrift.ops.network import concatenate_inputs
from latentdrift.ops.weights import Weights
from latentdrift.series import Series


class BandCollector(Collector):
    """`bounds` [2, rows, M] holds the quantiles of one simulated observation for each resampled particle."""

    def __init__(self, filter: Filter, is_requested: np.ndarray, probability: float) -> None:
        self.filter, self.is_requested, self.probability = filter, is_requested, probability
        self.bounds = np.empty((2, len(is_requested), filter.shape.outputs))

    @staticmethod
    def collect_values(context: StepContext, carry: FilterCarry, posterior: Posterior) -> Tensor:
        ancestor_indices, _ = resample_systematic(carry.belief.weights.values, context.rng)
        model, particles = context.model, gather_particles(carry.belief.particles, ancestor_indices)
        inputs = context.draw_inputs(carry.held_input)
        if model.has_distribution:  # sampling from it cannot be traced
            return concatenate_inputs(particles, inputs)
        outputs = model.decode(particles, inputs)
        if model.periods is not None:
            mean, _ = compute_output_moments(Weights.create_uniform(outputs), outputs, model.periods)
            outputs = align_periodic(outputs, mean, model.periods)
        samples = Gaussian.from_batched(outputs, model.sensor_noise).draw_sample(context.rng, RandomStream.SENSORS)
        return clip_outputs(samples, carry.sensor_limits)

    def store_values(self, row_indices: np.ndarray, values: Tensor) -> None:
        if self.filter.model.has_observation_distribution:
            x, u = values.tensor_split([self.filter.shape.states], -1)
            values = draw_observations(
                self.filter.model, x.contiguous(), u.contiguous(), int(row_indices.max(initial=0))
            )
        is_requested, samples = self.is_requested[row_indices], values.mT
        ranks = [int((0.5 + side * self.probability / 2) * samples.shape[-1]) for side in (-1, 1)]
        if samples.is_cpu:  # NumPy sorts about ten times as fast as torch
            quantiles = np.sort(samples.numpy()[is_requested])[..., ranks]
        else:
            quantiles = samples.sort().values[..., ranks].numpy(force=True)[is_requested]
        self.bounds[:, row_indices[is_requested]] = np.moveaxis(quantiles, -1, 0)


@torch.no_grad()
def constrain_band(
    filter: Filter, series: Series, predicted: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Keep a band inside the observations' support, and put periodic outputs in the period nearest to `series`."""
    if (periods := filter.get_periods(series)) is not None:

        def align_values(values: np.ndarray, references: np.ndarray) -> np.ndarray:
            return align_periodic(torch.tensor(values), torch.tensor(references), periods).numpy()

        predicted, centre = align_values(predicted, series.outputs), (low + high) / 2
        shift = align_values(centre, predicted) - centre
        low, high = low + shift, high + shift
    if (support := filter.observation_support) is not None:
        # A bound that is a tensor may depend on the state.
        bounds = (getattr(support, name, None) for name in ("lower_bound", "upper_bound"))
        minimum, maximum = (bound if isinstance(bound, int | float) else None for bound in bounds)
        low, high = np.clip([low, high], minimum, maximum)
    return predicted, low, high
