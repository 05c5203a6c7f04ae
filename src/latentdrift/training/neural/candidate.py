"""The interface of the models among which `LatentLearner` selects, and their comparison with the linear baseline."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from latentdrift.evaluation.metrics import compute_prediction_rmse, compute_rmse
from latentdrift.filters.forecast import select_validation_warmup
from latentdrift.models.arx import Arx
from latentdrift.models.neural import NeuralModel
from latentdrift.series import Series
from latentdrift.settings.training import NeuralSettings
from latentdrift.training.neural.disturbance import add_offsets
from latentdrift.training.neural.latent_data import LatentTrainingData
from latentdrift.training.neural.soft_sensor import add_soft_sensors
from latentdrift.training.neural.validation import predict_outputs

EQUAL_ERROR_RATIO = 1.1  # RMSEs that differ by less are equal within the sampling error of the validation rows
_MAX_ROW_COUNT = 10_000
_DIVERGED_ERROR_RATIO = 10.0  # of a free run's RMSE to the outputs' standard deviation
_DIVERGED_MAGNITUDE = 100.0  # of a standardised free run


class ErrorRatios(NamedTuple):
    """Of a model's validation RMSE to the baseline's."""

    one_step: float
    free_run: float

    @property
    def is_equal_or_better(self) -> bool:
        return max(self) <= EQUAL_ERROR_RATIO

    @property
    def is_acceptable(self) -> bool:
        """Whether the baseline is no better overall: it may lead in one RMSE only if it trails by more in the other."""
        return self.is_equal_or_better or self.one_step * self.free_run <= 1


class BaselineComparison(NamedTuple):
    """The rows, the warm-up and the baseline are those that `task=train` reports."""

    baseline: Arx
    validation: Series
    warmup: int

    @classmethod
    def build_from_series(cls, train: Series, validation: Series) -> BaselineComparison:
        validation = validation.take_first_rows(_MAX_ROW_COUNT)
        warmup = select_validation_warmup(validation)
        return cls(Arx.select(train, validation, warmup), validation, warmup)

    def refit_baseline(self, series: Series) -> BaselineComparison:
        return self._replace(baseline=Arx.fit(series, len(self.baseline.coefficients)))

    def compute_error_ratios(self, model: NeuralModel) -> ErrorRatios:
        return ErrorRatios(self._compute_error_ratio(model, None), self.compute_free_run_ratio(model))

    def compute_free_run_ratio(self, model: NeuralModel, shift: np.ndarray | float = 0.0) -> float:
        """`shift` is added to the model's predictions."""
        return self._compute_error_ratio(model, self.warmup, shift)

    def _compute_error_ratio(self, model: NeuralModel, warmup: int | None, shift: np.ndarray | float = 0.0) -> float:
        series = self.validation
        baseline_rmse = self._compute_rmse(self.baseline.predict(series, warmup))
        if not baseline_rmse < _DIVERGED_ERROR_RATIO * np.sqrt(np.nanvar(series.outputs, 0).mean()):
            return 1.0  # the plant is unstable, so which free run diverges later is chance
        noise_std = model.sensor_variance.min().sqrt().item()
        return self._compute_rmse(predict_outputs(model, series, warmup) + shift) / max(baseline_rmse, noise_std)

    def _compute_rmse(self, predicted: np.ndarray) -> float:
        """Only the targets count, if there are any."""
        series = self.validation
        rmse = compute_prediction_rmse(predicted, series.outputs, series.position >= self.warmup)
        return compute_rmse(rmse.by_column[list(series.target_indices)]) if series.target_indices else rmse.overall


@dataclass(frozen=True)
class ModelCandidate(ABC):
    model: NeuralModel
    error_ratios: ErrorRatios
    data: LatentTrainingData  # the rows as logged, and the inputs' structure in `model`
    settings: NeuralSettings
    comparison: BaselineComparison
    has_load_changes: bool  # whether any were separated from the inputs' effects

    has_sensor_noise = True  # whether `model` separates that from the process noise

    @abstractmethod
    def refit(self, series: Series) -> ModelCandidate:
        """Train on `series` with the choices that validation made. The result may keep `model`."""

    @property
    def needs_refit(self) -> bool:
        """Whether `refit` improves the model even on a long log."""
        return False

    @property
    def description(self) -> str:
        load_sentence = "A load step or a trend was separated from the inputs' effects. " * self.has_load_changes
        return (load_sentence + self.data.structure.describe_inputs(self.data.series.columns.inputs)).strip()

    @property
    def outcome(self) -> str:
        """The consequence of a loss to the baseline, for the warning."""
        return ""

    @property
    def warnings(self) -> list[str]:
        ratios = self.error_ratios
        loss = (
            f"The learned model's validation RMSE is {ratios.one_step:.3g} times the linear baseline's in one step, "
            f"and {ratios.free_run:.3g} times in a free run. {self.outcome}"
        )
        return self.data.structure.warnings + ([] if ratios.is_equal_or_better else [loss.strip()])

    @cached_property
    def training_free_run(self) -> np.ndarray | None:
        """The outputs [rows, M] of a free run on the training rows, or None if it diverges."""
        series, warmup = self.data.series, self.comparison.warmup
        free_run = predict_outputs(self.model, series, warmup)
        magnitudes = np.abs(self.data.output_scaling(free_run[series.position >= warmup]))
        return free_run if (magnitudes < _DIVERGED_MAGNITUDE).all() else None


def complete_model(
    model: NeuralModel, data: LatentTrainingData, settings: NeuralSettings, *, has_offsets: bool = True
) -> NeuralModel:
    """Add the soft sensors and the offsets. Only inputs can move a plant to a new operating point."""
    model.set_input_moments(data.series)
    if settings.has_fixed_state_count:
        return model
    model = add_soft_sensors(model, data.series, data.sensor_variance_floor)
    return add_offsets(model, data.series) if has_offsets and data.series.inputs.size else model
