"""The Lightning stage that trains an autoencoder."""

import numpy as np
import torch
from torch import Tensor, nn

from latentdrift.recursive.autoencoder import Autoencoder
from latentdrift.recursive.estimator import RecursiveEstimator
from latentdrift.settings.recursive import RecursiveSettings
from latentdrift.training.recursive.sequences import Sequences, add_sequences
from latentdrift.training.stages import AdamStage

_SCRATCH_RATE_FACTOR = 5  # on the learning rate, for a transition that starts at zero


class FeatureStage(AdamStage):
    """The loss has terms for reconstruction, and for one-step and multistep prediction of states and outputs."""

    steps_per_epoch = 25
    max_epoch_count = 20
    patience = 4
    learning_rate_factor = 0.2
    # The estimator's model in feature space. These names are keys of the stage's checkpoint.
    transition: Tensor
    projector: Tensor
    centre: Tensor
    offset: Tensor

    def __init__(
        self,
        autoencoder: Autoencoder,
        estimator: RecursiveEstimator,
        sensor_variances: np.ndarray,
        train_set: Sequences,
        validation_set: Sequences,
        model_settings: RecursiveSettings,
    ) -> None:
        super().__init__()
        self.autoencoder = autoencoder
        self.estimator = estimator
        self.sensor_variances = sensor_variances
        self.train_set = self.last_batch = train_set
        self.validation_set = validation_set
        self.update_interval = model_settings.update_every
        self.trains_transition = model_settings.transition != "regression"
        initial_features = autoencoder.create_feature_map().encode_windows(train_set.windows[:, 0].numpy())
        self.initial_variances = torch.from_numpy(initial_features.var(0)) + 1e-6

        feature_count = autoencoder.feature_count
        self.register_buffer("projector", torch.eye(feature_count).double())
        self.register_buffer("centre", torch.zeros(feature_count).double())
        self.register_buffer("offset", torch.zeros(feature_count).double())
        transition = torch.zeros(feature_count, feature_count + autoencoder.input_count).double()
        if self.trains_transition:
            self.transition = nn.Parameter(transition)
        else:
            self.register_buffer("transition", transition)
        starts_from_zero = model_settings.transition == "scratch"
        if starts_from_zero:
            self.learning_rate_factor *= _SCRATCH_RATE_FACTOR
        self._refit_estimator(train_set, copies_transition=not starts_from_zero)

    def update_estimator(self) -> None:
        """Add the last minibatch to the estimator, and use its new fit."""
        self._refit_estimator(self.last_batch, copies_transition=not self.trains_transition)

    @torch.no_grad()
    def _refit_estimator(self, sequences: Sequences, *, copies_transition: bool) -> None:
        """The fit is copied as constants, so no gradient passes through the eigendecomposition."""
        add_sequences(self.estimator, self.autoencoder, sequences, self.sensor_variances)
        fit = self.estimator.fit()
        self.projector.copy_(torch.from_numpy(fit.basis @ fit.projection))
        self.centre.copy_(torch.from_numpy(fit.mean))
        self.offset.copy_(torch.from_numpy(fit.basis @ fit.offset))
        if copies_transition:
            self.transition.copy_(torch.from_numpy(fit.compute_feature_coefficients()))

    def compute_loss(self, rng: np.random.Generator) -> Tensor:
        indices = rng.integers(len(self.train_set.windows), size=self.settings.batch_size)
        self.last_batch = Sequences(self.train_set.windows[indices], self.train_set.inputs[indices])
        return self._compute_sequence_loss(self.last_batch)

    def compute_validation_loss(self) -> float:
        return self._compute_sequence_loss(self.validation_set).item()

    def _compute_sequence_loss(self, sequences: Sequences) -> Tensor:
        windows, inputs = sequences.windows.to(self.device), sequences.inputs.to(self.device)
        initial_variances = self.initial_variances.to(self.device)
        decode, output_count = self.autoencoder.decoder.forward_standardised, self.autoencoder.output_count
        features = self.autoencoder.encoder.forward_standardised(windows)
        states = (features - self.centre) @ self.projector.T
        state, rollout = states[:, 0], []
        for step_inputs in inputs[:, :-1].unbind(1):
            state = torch.cat([state, step_inputs], -1) @ self.transition.T @ self.projector.T + self.offset
            rollout.append(state)
        predicted_states = torch.stack(rollout, 1)

        state_errors = (predicted_states - states[:, 1:]).square() / initial_variances.mean()
        output_errors = (decode(predicted_states + self.centre) - windows[:, 1:])[..., :output_count].square()
        reconstruction_errors = (decode(features) - windows).square()
        terms = [
            reconstruction_errors,
            reconstruction_errors[..., :output_count] + output_errors[:, :1].detach(),
            state_errors[:, 0],
            state_errors,
            output_errors[:, 0],
            output_errors,
        ]
        # The prediction terms alone would shrink the features to zero.
        scale_penalty = (features.var((0, 1)).sum() / initial_variances.sum()).log().square()
        return torch.stack([(term.mean() + 1e-6).log() for term in terms]).mean() + scale_penalty
