"""Learn `model=mlp` from rows whose states are known."""

import copy
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from latentdrift.backend import map_leaves
from latentdrift.data.scaling import Scaling, compute_scaling
from latentdrift.models.neural import NeuralModel, compute_variance_factor
from latentdrift.ops.network import Network
from latentdrift.series import Series
from latentdrift.settings.training import NeuralSettings
from latentdrift.training.dataset import compute_noise_floor
from latentdrift.training.neural import noisy_states
from latentdrift.training.neural.assemble import HELD_STEP_COUNT, enable_exponential_step
from latentdrift.training.neural.example_fit import (
    add_linear_fit,
    compute_gaussian_loss,
    compute_output_errors,
    compute_transition_errors,
    estimate_variance,
    fit_linear_part,
    set_input_units,
)
from latentdrift.training.neural.examples import Examples
from latentdrift.training.neural.noisy_states import FilteredExamples, StateNoise
from latentdrift.training.neural.periodic import propose_periods
from latentdrift.training.stages import AdamStage, StageRunner

DIFFUSION_HIDDEN = [16]
MIN_VALIDATION_GAIN = 0.02  # nats per value, by which an optional part of the model must lower the validation loss

_DRIFT_HIDDEN, _DECODER_HIDDEN = [64, 64], [32, 32]
_DENOISING_ROUND_COUNT, _DENOISING_WINDOW_LENGTH = 2, 32
_MIN_NONLINEAR_GAIN = 0.002  # nats per noisy state, whose likelihood depends little on the drift
_MIN_NOISE_ROW_COUNT = 200  # for estimating the noise from the validation rows


class SupervisedStage(AdamStage):
    """Maximum likelihood, with each constant variance at its optimum for the batch."""

    def __init__(self, model: NeuralModel, train: Examples, validation: Examples) -> None:
        super().__init__()
        self.model, self.training_examples, self.validation_examples = model, train, validation

    @override
    def compute_loss(self, random: np.random.Generator) -> Tensor:
        rows = random.integers(self.training_examples.row_count, size=self.settings.batch_size)
        return self._evaluate_examples(self.training_examples.select_rows(rows))

    @override
    def compute_validation_loss(self) -> float:
        return self._evaluate_examples(self.validation_examples).item()

    def _evaluate_examples(self, examples: Examples) -> Tensor:
        examples = Examples(*(values.to(self.device) for values in examples))
        transition_errors = compute_transition_errors(self.model, examples)
        output_errors = compute_output_errors(self.model, examples)
        transition_loss = compute_gaussian_loss(transition_errors)
        loss = transition_loss + compute_gaussian_loss(output_errors)
        if self.model.diffusion is None:
            return loss
        # With detached errors, a large variance cannot down-weight the states at which the drift is inaccurate.
        variance_factors = compute_variance_factor(self.model.diffusion(examples.states))
        return loss + compute_gaussian_loss(transition_errors.detach(), variance_factors) - transition_loss.detach()


class _FilteredStateStage(AdamStage):
    """Maximises the likelihood of noisy measured states, and regresses the outputs on the filtered ones."""

    steps_per_epoch, max_epoch_count, learning_rate_factor = 50, 6, 0.2

    def __init__(
        self, model: NeuralModel, noise: StateNoise, train: FilteredExamples, validation: FilteredExamples
    ) -> None:
        super().__init__()
        self.model, self.noise, self.training_examples, self.validation_examples = model, noise, train, validation

    @override
    def compute_loss(self, random: np.random.Generator) -> Tensor:
        window_count = max(1, 2 * self.settings.batch_size // _DENOISING_WINDOW_LENGTH)
        windows = self.training_examples.sample_windows(random, window_count, _DENOISING_WINDOW_LENGTH)
        return self._evaluate_examples(windows)

    @override
    def compute_validation_loss(self) -> float:
        return self._evaluate_examples(self.validation_examples).item()

    def _evaluate_examples(self, filtered: FilteredExamples) -> Tensor:
        filtered, noise = map_leaves(lambda values: values.to(self.device), (filtered, self.noise))
        output_loss = compute_gaussian_loss(compute_output_errors(self.model, filtered.examples))
        return noisy_states.compute_state_loss(self.model, noise, filtered) + output_loss


def train_supervised(train: Series, validation: Series, settings: NeuralSettings, runner: StageRunner) -> NeuralModel:
    columns, dt = train.columns, train.typical_dt or 1.0
    state_scaling = Scaling.build_from_columns(train.states, columns.states)
    input_scaling = Scaling.build_from_columns(train.inputs, columns.inputs)
    output_scaling = Scaling.build_from_columns(train.outputs, columns.outputs)
    point_scaling = state_scaling.concatenate_columns(input_scaling)
    examples = Examples.build_from_series(train, dt, input_scaling.mean)
    training_sample = examples.subsample_rows()
    validation_sample = Examples.build_from_series(validation, dt, input_scaling.mean).subsample_rows()

    linear_decoder = Network(len(point_scaling.mean), (), len(columns.outputs), settings.activation).double()
    rates = (training_sample.next_states - training_sample.states) / training_sample.dt
    rate_scaling = Scaling.build_from_columns(rates[0].numpy(), columns.states)
    fit_linear_part(linear_decoder, training_sample, training_sample.outputs, point_scaling, output_scaling)

    def fit_model(stage_name: str, **periods: list[float]) -> SupervisedStage:
        model = _build_model(train, dt, settings, runner.create_generator(), **periods)
        fit_linear_part(model.drift, training_sample, rates, point_scaling, rate_scaling)
        fit_linear_part(model.decoder, training_sample, training_sample.outputs, point_scaling, output_scaling)
        if model.diffusion is not None:
            set_input_units(model.diffusion, training_sample.states, state_scaling)
        runner.fit(stage_name, stage := SupervisedStage(model, examples, validation_sample))
        return stage

    stages = [fit_model("dynamics")]
    points = training_sample.states[0].numpy(), training_sample.inputs[0].numpy()
    if stages[0].model.drift.hidden and (drift_periods := propose_periods(*points, rates[0].numpy())):
        outputs = training_sample.outputs[0].numpy()
        decoder_periods = propose_periods(*points, outputs) if stages[0].model.decoder.hidden else []
        stages.append(fit_model("dynamics, periodic", drift_periods=drift_periods, decoder_periods=decoder_periods))
    model = min(stages, key=lambda stage: stage.progress["best_loss"]).model

    if settings.decoder_hidden is None:
        _select_decoder(model, linear_decoder, validation_sample)
    if settings.diffusion == "auto":
        _select_diffusion(model, validation_sample)
    sensor_variance_floor = compute_noise_floor(train.outputs, output_scaling.scale)
    _estimate_noise(model, training_sample, validation_sample, sensor_variance_floor)
    model.prior_mean = training_sample.states[0].mean(0)
    model.prior_covariance = training_sample.states[0].T.cov().reshape(len(columns.states), -1)
    if noisy_states.detect_state_noise(model, Examples.build_from_series(_sort_rows(train), dt, input_scaling.mean)):
        model = _retrain_on_filtered_states(model, _sort_rows(train), _sort_rows(validation), settings, runner)
        model.sensor_variance = model.sensor_variance.maximum(torch.from_numpy(sensor_variance_floor))
    if settings.integrator == "euler":
        enable_exponential_step(model, training_sample)
    return model


def _sort_rows(series: Series) -> Series:
    """Return one trajectory after another, so that consecutive rows are consecutive in time."""
    return series.take(np.concatenate(series.trajectories))


def _retrain_on_filtered_states(
    model: NeuralModel, train: Series, validation: Series, settings: NeuralSettings, runner: StageRunner
) -> NeuralModel:
    """Alternate between filtering the measured states and fitting `model`, and likewise with a linear drift."""
    default_inputs = model.drift.input_mean[len(model.prior_mean) :].numpy()
    measured = Examples.build_from_series(train, model.dt, default_inputs)
    if settings.diffusion != "state":
        model.diffusion = None

    def filter_examples(candidate: NeuralModel, noise: StateNoise, series: Series) -> FilteredExamples:
        examples = Examples.build_from_series(series, model.dt, default_inputs)
        return FilteredExamples(
            examples._replace(states=noisy_states.filter_states(candidate, noise, series)), examples.states
        )

    def fit_candidate(candidate: NeuralModel) -> tuple[float, NeuralModel]:
        noise = noisy_states.fit_linear_drift(candidate, FilteredExamples(measured, measured.states))
        for _ in range(_DENOISING_ROUND_COUNT):
            filtered = filter_examples(candidate, noise, train)
            if candidate.drift.hidden or (candidate is model and candidate.decoder.hidden):
                stage = _FilteredStateStage(candidate, noise, filtered, filter_examples(candidate, noise, validation))
                runner.fit("dynamics, filtered states", stage)
            noise = noisy_states.fit_linear_drift(candidate, filtered)
        filtered = filter_examples(candidate, noise, train)
        sample = filtered.examples.subsample_rows()
        with torch.no_grad():
            add_linear_fit(candidate.decoder, sample, compute_output_errors(candidate, sample))
            loss = noisy_states.compute_state_loss(candidate, noise, filter_examples(candidate, noise, validation))
        candidate.process_variance = noise.process_variance
        candidate.sensor_variance = noisy_states.fit_sensor_variance(candidate, filtered)
        return loss.item(), candidate

    loss, model = fit_candidate(model)
    if settings.hidden is not None:
        return model
    linear_model = copy.deepcopy(model)
    linear_model.drift = Network(len(model.drift.input_mean), (), len(model.prior_mean), settings.activation).double()
    sample, drift = measured.subsample_rows(), model.drift
    point_scaling = compute_scaling(torch.cat([sample.states, sample.inputs], -1)[0].numpy())
    rate_scaling = Scaling(drift.output_mean.numpy(), drift.output_scale.numpy())
    fit_linear_part(
        linear_model.drift, sample, (sample.next_states - sample.states) / sample.dt, point_scaling, rate_scaling
    )
    linear_loss, linear_model = fit_candidate(linear_model)
    return linear_model if linear_loss < loss + _MIN_NONLINEAR_GAIN else model


def _build_model(
    train: Series, dt: float, settings: NeuralSettings, generator: torch.Generator, **periods: Any
) -> NeuralModel:
    learns_diffusion = settings.diffusion != "constant" and settings.process_noise is None
    model = NeuralModel(
        len(train.columns.states),
        len(train.columns.outputs),
        len(train.columns.inputs),
        dt,
        hidden=_DRIFT_HIDDEN if settings.hidden is None else settings.hidden,
        decoder_hidden=_DECODER_HIDDEN if settings.decoder_hidden is None else settings.decoder_hidden,
        diffusion_hidden=DIFFUSION_HIDDEN if learns_diffusion else (),
        activation=settings.activation,
        integrator=settings.integrator,
        held_step_count=HELD_STEP_COUNT,
        **periods,
    )
    for network in filter(None, (model.drift, model.decoder, model.diffusion)):
        network.initialise_weights(generator)
    return model.double()  # the user's units may have offsets that float32 cannot resolve


@torch.no_grad()
def _select_decoder(model: NeuralModel, linear_decoder: Network, validation: Examples) -> None:
    """Replace the decoder by `linear_decoder`, unless it has a clearly lower validation loss."""
    nonlinear_decoder = model.decoder
    nonlinear_loss = compute_gaussian_loss(compute_output_errors(model, validation))
    model.decoder = linear_decoder
    if compute_gaussian_loss(compute_output_errors(model, validation)) > nonlinear_loss + MIN_VALIDATION_GAIN:
        model.decoder = nonlinear_decoder


@torch.no_grad()
def _select_diffusion(model: NeuralModel, validation: Examples) -> None:
    """Remove the state-dependent diffusion, unless it clearly lowers the validation loss."""
    if model.diffusion is None:
        return
    errors = compute_transition_errors(model, validation)
    variance_factors = compute_variance_factor(model.diffusion(validation.states))
    if compute_gaussian_loss(errors) < compute_gaussian_loss(errors, variance_factors) + MIN_VALIDATION_GAIN:
        model.diffusion = None


@torch.no_grad()
def _estimate_noise(
    model: NeuralModel, train: Examples, validation: Examples, sensor_variance_floor: np.ndarray
) -> None:
    """Use the validation rows if there are enough, so that the variances include the generalisation error."""
    examples = validation if validation.row_count >= _MIN_NOISE_ROW_COUNT else train
    variance_factors = 1.0 if model.diffusion is None else compute_variance_factor(model.diffusion(examples.states))
    process_variance = estimate_variance(compute_transition_errors(model, examples), variance_factors)
    model.process_variance = process_variance * model.dt * model.drift.output_scale**2
    sensor_variance = torch.maximum(
        estimate_variance(compute_output_errors(model, examples)),
        estimate_variance(compute_output_errors(model, train)),
    )
    sensor_variance = sensor_variance * model.decoder.output_scale**2
    model.sensor_variance = sensor_variance.maximum(torch.from_numpy(sensor_variance_floor))
