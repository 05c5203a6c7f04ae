"""Generate the candidates that are state-space models, with or without a perceptron."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, override

import numpy as np

from latentdrift.models.neural import NeuralModel
from latentdrift.series import Series, concatenate
from latentdrift.settings.training import NeuralSettings
from latentdrift.training.neural.baseline import substitute_baseline
from latentdrift.training.neural.candidate import BaselineComparison, ModelCandidate, complete_model
from latentdrift.training.neural.ensemble import is_ensemble_improvement
from latentdrift.training.neural.latent_data import LatentTrainingData
from latentdrift.training.neural.linear import OrderSearch, regularise_linear, select_nonlinear_order
from latentdrift.training.neural.load_states import convert_loads_to_states
from latentdrift.training.neural.loads import LoadChange, append_loads, append_validation_loads, find_load_changes
from latentdrift.training.neural.noise import LinearisedTrajectory
from latentdrift.training.neural.noise_model import fit_noise_model
from latentdrift.training.neural.nonlinear import Candidate, Hyperparameters, NonlinearFitter
from latentdrift.training.neural.observer import Observer
from latentdrift.training.neural.structure_search import search_structures
from latentdrift.training.neural.supervised import MIN_VALIDATION_GAIN
from latentdrift.training.neural.validation import ONE_STEP_ROW_COUNT, compute_forecast_loss, compute_one_step_error
from latentdrift.training.stages import StageRunner
from latentdrift.training.windows import Grid


class StateSpaceSearch(NamedTuple):
    fitter: NonlinearFitter  # its data has one more input for each load change
    orders: OrderSearch
    data: LatentTrainingData  # as logged
    load_changes: Sequence[LoadChange]

    @classmethod
    def build_from_series(
        cls,
        train: Series,
        validation: Series,
        settings: NeuralSettings,
        runner: StageRunner,
        changes: Sequence[LoadChange],
    ) -> StateSpaceSearch:
        """Search for load changes, unless they are given."""
        fitter, orders = search_structures(train, validation, settings, runner)
        data, changes = fitter.data, changes or find_load_changes(fitter)
        if changes:
            fitter, orders = search_structures(train, validation, settings, runner, changes)
        return cls(fitter, orders, data, changes)

    def find_load_changes(self, series: Series) -> list[LoadChange]:
        return find_load_changes(replace(self.fitter, data=self.data.replace_series(series)))

    def replace_series(self, series: Series) -> StateSpaceSearch:
        """Keep the inputs' structure. Any load changes are located anew."""
        data = self.data.replace_series(series)
        changes = self.load_changes and find_load_changes(replace(self.fitter, data=data))
        fitter = replace(self.fitter, data=append_loads(data, changes))
        if len(changes) == len(self.load_changes):
            fitter.data.validated_observers = self.orders.observers
        return StateSpaceSearch(fitter, self.orders, data, changes)

    def generate_candidates(
        self, validation: Series, comparison: BaselineComparison, *, is_provisional: bool
    ) -> Iterator[LearnedCandidate]:
        """Yield them in order of preference."""
        settings, has_load_changes = self.fitter.settings, bool(self.load_changes)
        validation = append_validation_loads(validation, self.data.series, self.load_changes)
        for model, hyperparameters in self._generate_models(validation, is_provisional):
            completed = self._complete_model(model)
            ratios = comparison.compute_error_ratios(completed)
            has_state_dependent_noise = model.diffusion is not None
            validated = replace(hyperparameters, has_state_dependent_noise=has_state_dependent_noise)
            yield LearnedCandidate(
                completed, ratios, self.data, settings, comparison, has_load_changes, self, validated
            )

    def refit_model(self, hyperparameters: Hyperparameters, validated: NeuralModel) -> NeuralModel:
        """Return `validated` unless the refitted model is better."""
        observer = self.fitter.fit_without_validation(hyperparameters)
        model = self._fit_noise(observer, None, has_state_dependent_noise=hyperparameters.has_state_dependent_noise)
        if not self._is_filter_accurate(model, observer, self.fitter.data.series):
            return validated
        models = [self._complete_model(model), validated]
        return self._select_by_forecast(models, self.data.series) if self._compares_forecasts else models[0]

    @property
    def _compares_forecasts(self) -> bool:
        return self.data.has_varying_inputs and self.fitter.objective.has_free_run

    def _generate_models(
        self, validation: Series, is_provisional: bool
    ) -> Iterator[tuple[NeuralModel, Hyperparameters]]:
        fitter, orders, settings = self.fitter, self.orders, self.fitter.settings
        grid = self.fitter.data.build_grid(validation)
        get_linear = cache(lambda order: regularise_linear(fitter, orders.observers[order]))

        is_requested = settings.hidden or settings.decoder_hidden
        if is_requested or settings.hidden is None:
            linear = get_linear(select_nonlinear_order(fitter, orders, grid))
            for candidate in fitter.fit_candidates(linear, grid, is_provisional):
                if is_requested or self._is_improvement(candidate, grid):
                    model = self._fit_noise(candidate.observer, grid)
                    if self._is_filter_accurate(model, candidate.observer, validation):
                        yield model, candidate.hyperparameters
                        if is_requested:
                            return

        best_orders = dict.fromkeys([orders.select_order(), *sorted(orders.scores, key=orders.scores.__getitem__)[:3]])
        linear_models = ((self._fit_noise(get_linear(order), grid), Hyperparameters(order)) for order in best_orders)
        if not (self.data.is_short and self._compares_forecasts):
            yield from linear_models
            return
        # Linear models hardly overfit, so on a short log they are compared under the filter on all rows.
        remaining = dict(linear_models)
        while remaining:
            model = self._select_by_forecast(list(remaining), concatenate([fitter.data.series, validation]))
            yield model, remaining.pop(model)

    def _complete_model(self, model: NeuralModel) -> NeuralModel:
        model = convert_loads_to_states(model, len(self.load_changes), len(self.data.grid))
        return complete_model(model, self.data, self.fitter.settings)

    def _is_improvement(self, candidate: Candidate, validation: Grid) -> bool:
        """Compare with the selected linear observer, under the objective that `candidate` was fitted to."""
        linear, fit = self.orders.observers[self.orders.select_order()], candidate.hyperparameters.multistart_fit
        if candidate.hyperparameters.member_count > 1:
            return is_ensemble_improvement(self.fitter, candidate.observer, linear, validation)
        objective = fit.objective if fit else self.fitter.objective
        windows = objective.extract_validation_windows(validation)
        loss = objective.evaluate_observer(candidate.observer, windows)
        return objective.evaluate_observer(linear, windows) - loss > MIN_VALIDATION_GAIN

    def _fit_noise(
        self, observer: Observer, validation: Grid | None, *, has_state_dependent_noise: bool = False
    ) -> NeuralModel:
        return fit_noise_model(self.fitter, observer, validation, has_state_dependent_noise=has_state_dependent_noise)

    def _is_filter_accurate(self, model: NeuralModel, observer: Observer, series: Series) -> bool:
        """Compare the particle filter's error with the observer's, as particles reach states that it never visits."""
        grid = self.fitter.data.build_grid(series.take_first_rows(ONE_STEP_ROW_COUNT))
        trajectory = LinearisedTrajectory.build_from_observer(observer, grid)
        observer_error = float(trajectory.errors.square().sum() / trajectory.observation_mask.sum().clamp(min=1))
        filter_error = compute_one_step_error(model, series, self.fitter.objective)
        sensor_variance = (model.sensor_variance / model.decoder.output_scale**2).mean().item()
        return filter_error <= 4 * observer_error + sensor_variance

    def _select_by_forecast(self, models: list[NeuralModel], series: Series) -> NeuralModel:
        if len(models) == 1:
            return models[0]
        # The models were fitted to `series`, so the Bayesian information criterion charges for each state's parameters.
        observation_count = np.isfinite(series.outputs).sum()
        penalty = (series.outputs.shape[1] + series.inputs.shape[1]) * np.log(observation_count) / observation_count
        losses = [compute_forecast_loss(model, series, self.fitter.objective) for model in models]
        return models[np.argmin(losses + penalty * np.array([model.learned_state_count for model in models]))]


@dataclass(frozen=True)
class LearnedCandidate(ModelCandidate):
    search: StateSpaceSearch
    hyperparameters: Hyperparameters

    @property
    @override
    def needs_refit(self) -> bool:
        return self.hyperparameters.has_calibrated_drift

    @override
    def refit(self, series: Series) -> ModelCandidate:
        """A candidate that lost to the baseline is compared with it again."""
        search = self.search.replace_series(series)
        model = search.refit_model(self.hyperparameters, self.model)
        refitted = replace(
            self, model=model, data=search.data, search=search, has_load_changes=bool(search.load_changes)
        )
        if self.error_ratios.is_acceptable:
            return refitted
        comparison = self.comparison.refit_baseline(series)
        refitted = replace(refitted, comparison=comparison, error_ratios=comparison.compute_error_ratios(model))
        return refitted if refitted.error_ratios.is_acceptable else substitute_baseline(refitted)
