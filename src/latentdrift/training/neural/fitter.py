"""What the stages of a latent model's training share, and the observers that they start from."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from latentdrift.ops.network import Network
from latentdrift.settings.training import NeuralSettings
from latentdrift.training.neural.excitation import compute_excitation_covariance
from latentdrift.training.neural.latent_data import LatentTrainingData
from latentdrift.training.neural.objective import Objective
from latentdrift.training.neural.observer import Observer
from latentdrift.training.stages import StageRunner
from latentdrift.training.windows import Windows

_STATE_WINDOW_COUNT = 400
_MAX_ADDED_RATE = 0.2  # the fraction of an added state that decays in one step


@dataclass(frozen=True)
class ObserverFitter:
    data: LatentTrainingData
    objective: Objective
    settings: NeuralSettings
    runner: StageRunner

    def build_observer(self, order: int, hidden: Sequence[int] = (), decoder_hidden: Sequence[int] = ()) -> Observer:
        data, activation = self.data, self.settings.activation
        point_size = order + len(data.structure.taps)
        drift = Network(point_size, hidden, order, activation)
        decoder = Network(point_size, decoder_hidden, len(data.output_scaling.mean), activation)
        saturation_levels = torch.as_tensor(data.output_scaling(data.saturation_levels), dtype=torch.float32)
        return Observer(drift, decoder, saturation_levels, self.objective.lag_count, data.structure.has_feedthrough)

    def get_drift_hidden(self, order: int) -> list[int]:
        if self.settings.hidden is not None:
            return self.settings.hidden
        return [8] if self.data.is_short else [min(32, 8 * max(order, 2))]

    def extract_state_windows(self) -> Windows:
        """Return training windows whose rows after the first `lag_count` are a sample of the states."""
        grid, lag_count = self.data.grid, self.objective.lag_count
        return grid.extract_windows(grid.find_window_starts(lag_count + 1, 4, _STATE_WINDOW_COUNT), 2 * lag_count)

    def add_perceptrons(self, linear: Observer) -> Observer:
        """Return an observer with the predictions of `linear`, whose perceptrons' outputs are still zero."""
        linear = copy.deepcopy(linear)
        linear.whiten_states(self.extract_state_windows())
        if self.data.is_short and self.objective.has_free_run:
            linear.shrink_states(compute_excitation_covariance(linear, self.data.grid))
        observer = self._initialise_observer(linear.state_count)
        observer.load_state_dict(linear.state_dict(), strict=False)
        observer.increment_scale = linear.increment_scale
        return observer

    @torch.no_grad()
    def add_state(self, observer: Observer) -> Observer:
        """Return an observer with the same predictions, whose added state low-pass filters the states and inputs.

        Only the hidden units that the higher order adds read that state, and their outputs are still zero. They read
        the other states and the inputs in proportion to their relevance, so that a pruned dependence stays pruned.
        """
        order = observer.state_count
        extended = self._initialise_observer(order + 1)
        for weight, source in zip(extended.drift.weights[:1], observer.drift.weights[:1], strict=True):
            relevances = source.square().mean(0).sqrt()
            weight[:, torch.arange(weight.shape[1]) != order] *= relevances / relevances.max()
        extended.embed_observer(observer)
        rate = min(_MAX_ADDED_RATE, 10 * observer.increment_scale)
        filter_weights = extended.drift.matrix[order]
        filter_weights.normal_(0, rate / len(filter_weights) ** 0.5, generator=self.runner.create_generator())
        filter_weights[order] = -rate
        return extended

    def _initialise_observer(self, order: int) -> Observer:
        hidden, generator = self.get_drift_hidden(order), self.runner.create_generator()
        observer = self.build_observer(order, hidden, self.settings.decoder_hidden or [])
        observer.drift.initialise_weights(generator, 0.5 if self.data.is_short else 1.0)  # smoother for less data
        observer.decoder.initialise_weights(generator)
        return observer
