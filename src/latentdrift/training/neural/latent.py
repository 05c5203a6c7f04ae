"""Learn `model=mlp` from outputs and inputs alone, by selecting among three kinds of candidate.

A learned state-space model must be as accurate as the linear baseline on the validation rows, and must reject the
Box–Jenkins model. The baseline itself is the last candidate.
"""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from latentdrift.errors import require
from latentdrift.evaluation.metrics import compute_rmse
from latentdrift.models.neural import NeuralModel
from latentdrift.series import Series
from latentdrift.settings.training import NeuralSettings
from latentdrift.training.dataset import split
from latentdrift.training.neural.baseline import substitute_baseline
from latentdrift.training.neural.box_jenkins.selection import BoxJenkinsHypothesis
from latentdrift.training.neural.candidate import BaselineComparison, ModelCandidate
from latentdrift.training.neural.learned import StateSpaceSearch
from latentdrift.training.neural.parameter_error import estimate_model_error
from latentdrift.training.neural.uncertainty import calibrate_band
from latentdrift.training.neural.validation import predict_outputs
from latentdrift.training.stages import StageRunner

_MAX_PROVISIONAL_ERROR_RATIO = 2.0
_MAX_VALIDATION_ERROR_RATIO = 1.5  # above it, the validation rows are searched for a load change
_MIN_LINEAR_ERROR_RATIO = 0.5  # a linear model's one-step RMSE is at least about this fraction of the baseline's


class LatentLearner:
    selected: ModelCandidate
    _search: StateSpaceSearch

    def __init__(self, settings: NeuralSettings, runner: StageRunner) -> None:
        require(settings.integrator == "euler", "model.integrator=rk4 needs known states; set data.states")
        self.settings, self.runner = settings, runner

    def fit(self, train: Series, validation: Series, *, is_provisional: bool) -> NeuralModel:
        self._search = StateSpaceSearch.build_from_series(train, validation, self.settings, self.runner, ())
        comparison = BaselineComparison.build_from_series(train, validation)
        self.selected = self._select_candidate(validation, comparison, is_provisional=is_provisional)
        self._estimate_model_error()
        return self.selected.model

    def refit(self, series: Series) -> NeuralModel | None:
        """Train on `series` with the hyperparameters from `fit`. Return None to keep the model from `fit`."""
        validated = self.selected.model
        changes = self._search.find_load_changes(series) if self._has_large_validation_error(series) else []
        if len(changes) > len(self._search.load_changes):
            # The validation rows could not compare the candidates, as they follow a load change.
            comparison = BaselineComparison.build_from_series(series, self._search.data.series)
            self._search = StateSpaceSearch.build_from_series(series, series, self.settings, self.runner, changes)
            self.selected = self._select_candidate(series, comparison, is_provisional=False)
        else:
            self.selected = self.selected.refit(series)
        model = self.selected.model
        if model is validated:
            return None
        self._estimate_model_error()
        assert model.model_error is not None
        assert validated.model_error is not None
        model.model_error.band_scales = validated.model_error.band_scales
        if self.selected.has_load_changes:  # one in the validation rows has inflated those scales
            calibrate_band(model, *split(series))
        return model

    def _has_large_validation_error(self, series: Series) -> bool:
        """Compare a free run's errors on the rows of `series` that `split` holds out with those on the others."""
        selected, warmup = self.selected, self.selected.comparison.warmup
        errors = (predict_outputs(selected.model, series, warmup) - series.outputs) / selected.data.output_scaling.scale
        errors[series.position < warmup] = np.nan
        training_rmse, validation_rmse = (compute_rmse(part.outputs) for part in split(replace(series, outputs=errors)))
        return not validation_rmse < _MAX_VALIDATION_ERROR_RATIO * training_rmse

    def _select_candidate(
        self, validation: Series, comparison: BaselineComparison, *, is_provisional: bool
    ) -> ModelCandidate:
        search = self._search
        get_hypothesis = cache(partial(BoxJenkinsHypothesis.build_from_data, search.data, self.settings, comparison))
        rejected = []
        for candidate in search.generate_candidates(validation, comparison, is_provisional=is_provisional):
            ratios = candidate.error_ratios
            may_be_linear = search.data.is_short or ratios.one_step >= _MIN_LINEAR_ERROR_RATIO
            if may_be_linear and (hypothesis := get_hypothesis()) and hypothesis.is_preferred(candidate):
                return hypothesis.candidate
            # A provisional ensemble has a fraction of the final one's members, so `refit` decides a close case.
            is_deferred = is_provisional and candidate.hyperparameters.member_count > 1
            if ratios.is_acceptable or (is_deferred and max(ratios) < _MAX_PROVISIONAL_ERROR_RATIO):
                return candidate
            rejected.append(candidate)
        if (hypothesis := get_hypothesis()) and hypothesis.is_acceptable(rejected[0]):
            return hypothesis.candidate
        return substitute_baseline(rejected[0])

    def _estimate_model_error(self) -> None:
        model, series, structure = self.selected.model, self.selected.data.series, self.selected.data.structure
        taps = [index for index, tap in enumerate(structure.taps) if tap.input_index in structure.unexcited_inputs]
        model.model_error = estimate_model_error(
            model, series, model.offset_count, is_identifiable=structure.is_identifiable, unexcited_taps=taps
        )
