"""Learn `model=mlp`, in the series' states if it has any, and otherwise in latent states."""

from typing import override

import torch

from latentdrift.errors import require
from latentdrift.models.neural import NeuralModel
from latentdrift.ops.network import Network
from latentdrift.ops.threads import limit_to_one_thread
from latentdrift.series import Series
from latentdrift.settings.training import NeuralSettings
from latentdrift.training.learner import Learner
from latentdrift.training.neural.latent import LatentLearner
from latentdrift.training.neural.supervised import train_supervised
from latentdrift.training.neural.uncertainty import calibrate_band


class NeuralLearner(Learner):
    Settings = NeuralSettings
    settings: NeuralSettings

    @override
    def fit(self, train: Series, validation: Series) -> NeuralModel:
        train, validation = train.unwrap_outputs(), validation.unwrap_outputs()
        self.latent = not train.has_states
        if self.latent:
            with limit_to_one_thread():
                self._latent_learner = LatentLearner(self.settings, self.session)
                model = self._latent_learner.fit(train, validation, is_provisional=self.provisional)
            self.needs_refit = self._latent_learner.selected.needs_refit
        else:
            for name in ("latent_size", "lags", "horizon", "members"):
                is_unset = getattr(self.settings, name) is None
                require(is_unset, f"model.{name} is for a latent state, but the data has known states")
            require(self.settings.input_delay == "auto", "model.input_delay is for a latent state; omit data.states")
            require(validation.has_states, "the validation data lacks the state columns")
            model = train_supervised(train, validation, self.settings, self.session)
        model = self._finalise_model(model, train)
        calibrate_band(model, train, validation)
        return model

    @override
    def refit(self, series: Series) -> NeuralModel | None:
        if not self.latent:
            return None
        with limit_to_one_thread():
            model = self._latent_learner.refit(series.unwrap_outputs())
        self.warnings = self._latent_learner.selected.warnings
        return None if model is None else self._finalise_model(model, series)

    def _finalise_model(self, model: NeuralModel, series: Series) -> NeuralModel:
        state_count, process_noise = model.learned_state_count, self.settings.process_noise
        if process_noise is not None:
            require(
                len(process_noise) in (1, state_count),
                f"model.process_noise has {len(process_noise)} entries, but there are {state_count} states",
            )
            model.process_variance[:state_count] = torch.tensor(process_noise)
        model.set_input_moments(series)
        self.summary = (
            f"{state_count} {'latent' if self.latent else 'known'} states. "
            f"The drift is {_describe_network(model.drift)}, the decoder is {_describe_network(model.decoder)}, "
            f"and the diffusion {'is constant' if model.diffusion is None else 'depends on the state'}."
        )
        if self.latent:
            self.warnings = self._latent_learner.selected.warnings
            self.has_sensor_noise = self._latent_learner.selected.has_sensor_noise
            input_summary = self._latent_learner.selected.description
            disturbance_summary = f"Disturbance states: {model.disturbance_count}." if model.disturbance_count else ""
            self.summary = " ".join(filter(None, (self.summary, disturbance_summary, input_summary)))
        return model.requires_grad_(False)


def _describe_network(network: Network) -> str:
    return f"a perceptron with hidden layers {network.hidden}" if network.hidden else "linear"
