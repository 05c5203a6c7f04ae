"""Decide whether the Box–Jenkins model replaces a model with more parameters.

Under a slow disturbance, the validation rows hold too few independent errors to decide that. So the Box–Jenkins model
is the null hypothesis, which the other model must reject. A trend in the load is not extrapolated, as it may end with
the log, so it is removed from the Box–Jenkins model's errors.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import override

import numpy as np

from latentdrift.series import Series
from latentdrift.settings.training import NeuralSettings
from latentdrift.training.neural.box_jenkins.fit import BoxJenkinsFit, fit_box_jenkins
from latentdrift.training.neural.candidate import EQUAL_ERROR_RATIO, BaselineComparison, ModelCandidate, complete_model
from latentdrift.training.neural.latent_data import LatentTrainingData
from latentdrift.training.neural.validation import compute_log_likelihood

_MAX_REGRESSOR_GAIN = 10.0  # of the Bayesian information criterion
# Ratios of free-run RMSEs on the validation rows, which a slow disturbance causes by chance.
_MAX_ERROR_RATIO, _MAX_BASELINE_RATIO = 2.0, 1.5
_SUFFICIENT_BASELINE_RATIO = 0.5
_MIN_VALIDATION_LOG_LIKELIHOOD_GAIN = 5.0  # over the baseline, for a free run under feedback to be ignored
_DECISIVE_LOG_LIKELIHOOD_GAIN = 15.0  # on the training rows; it outweighs a worse free run on validation


@dataclass(frozen=True)
class BoxJenkinsCandidate(ModelCandidate):
    fit: BoxJenkinsFit

    @property
    @override
    def description(self) -> str:
        kind = "It is a Box–Jenkins model, with one transfer function for each input and output."
        return f"{kind} {super().description}".strip()

    @property
    @override
    def outcome(self) -> str:
        if self.error_ratios.is_acceptable:
            return ""
        if self.data.structure.has_feedback:
            return "It was kept, since a free run under feedback can favour a biased model."
        return "It was kept, since a slow disturbance decides such a short free run by chance."

    @override
    def refit(self, series: Series) -> ModelCandidate:
        fit = fit_box_jenkins(self.fit.data.replace_series(series), self.settings)
        if fit is None:
            return self
        model, data = fit.assemble_model()
        model = complete_model(model, data, self.settings)
        return replace(self, model=model, data=data, has_load_changes=fit.has_load_changes, fit=fit)


@dataclass(frozen=True)
class BoxJenkinsHypothesis:
    fit: BoxJenkinsFit
    settings: NeuralSettings
    comparison: BaselineComparison

    @classmethod
    def build_from_data(
        cls, data: LatentTrainingData, settings: NeuralSettings, comparison: BaselineComparison
    ) -> BoxJenkinsHypothesis | None:
        fit = fit_box_jenkins(data, settings)
        return None if fit is None else cls(fit, settings, comparison)

    @cached_property
    def candidate(self) -> BoxJenkinsCandidate:
        fit, (model, data) = self.fit, self.fit.assemble_model()
        model = complete_model(model, data, self.settings)
        ratios = self.comparison.compute_error_ratios(model)
        return BoxJenkinsCandidate(model, ratios, data, self.settings, self.comparison, fit.has_load_changes, fit)

    def is_acceptable(self, other: ModelCandidate) -> bool:
        """Return whether the linear baseline is no better, except by chance, and the plant may be stable.

        This model's poles are stable, so one near that bound supports `other`, if its free run diverges.
        """
        if self.fit.has_slow_pole and other.training_free_run is None:
            return False
        ratios = self.candidate.error_ratios
        return self._beats_baseline or (
            ratios.one_step <= EQUAL_ERROR_RATIO and self._free_run_ratio < _MAX_BASELINE_RATIO
        )

    def is_preferred(self, other: ModelCandidate) -> bool:
        """The tests are in order of cost."""
        other_ratios = other.error_ratios
        if not (
            self._compute_free_run_gain(other) < _MAX_REGRESSOR_GAIN
            and self.is_acceptable(other)
            and self.candidate.error_ratios.one_step < EQUAL_ERROR_RATIO * other_ratios.one_step
        ):
            return False
        gain = self._log_likelihood - compute_log_likelihood(other.model, self.fit.data.series, self.comparison.warmup)
        if not self._free_run_ratio < max(_MAX_ERROR_RATIO * other_ratios.free_run, _SUFFICIENT_BASELINE_RATIO):
            return self.fit.data.structure.has_feedback and gain > _DECISIVE_LOG_LIKELIHOOD_GAIN
        if other_ratios.is_acceptable and not (self._beats_baseline or self.fit.has_load_changes):
            return gain > _DECISIVE_LOG_LIKELIHOOD_GAIN
        return gain > -sum(values.numel() for values in other.model.get_mean_parameters().values())  # Akaike's penalty

    def _compute_free_run_gain(self, other: ModelCandidate) -> float:
        """Return how much the free run of `other` explains of this model's innovations, as by a nonlinearity."""
        free_run = other.training_free_run
        return 0.0 if free_run is None else self._fit_after_warmup.compute_regressor_gain(free_run)

    @property
    def _beats_baseline(self) -> bool:
        """Under feedback, the inputs reveal the disturbances, so a biased model can have the better free run."""
        ratios, observation_count = self.candidate.error_ratios, np.isfinite(self.comparison.validation.outputs).sum()
        is_better_in_one_step = ratios.one_step < np.exp(-_MIN_VALIDATION_LOG_LIKELIHOOD_GAIN / observation_count)
        return ratios.is_acceptable or (self.fit.data.structure.has_feedback and is_better_in_one_step)

    @cached_property
    def _fit_after_warmup(self) -> BoxJenkinsFit:
        return self.fit.exclude_warmup(self.comparison.warmup)

    @cached_property
    def _free_run_ratio(self) -> float:
        ratio, slopes = self.candidate.error_ratios.free_run, self.fit.compute_trend_slopes()
        if not slopes.any():
            return ratio
        trend = np.outer(self.comparison.validation.position - self.comparison.warmup / 2, slopes)
        return min(ratio, self.comparison.compute_free_run_ratio(self.candidate.model, trend))

    @cached_property
    def _log_likelihood(self) -> float:
        series = self.fit.data.series
        trend = np.outer(series.position - series.position.mean(), self.fit.compute_trend_slopes())
        detrended = replace(series, outputs=series.outputs - trend)
        return compute_log_likelihood(self.candidate.model, detrended, self.comparison.warmup)
