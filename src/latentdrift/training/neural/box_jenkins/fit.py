"""Fit the Box–Jenkins models of all outputs of a log."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from latentdrift.models.neural import NeuralModel
from latentdrift.settings.training import NeuralSettings
from latentdrift.training.neural.box_jenkins.blocks import build_blocks
from latentdrift.training.neural.box_jenkins.common_noise import refit_with_common_noise
from latentdrift.training.neural.box_jenkins.estimation import DelayPrior, OutputEstimator
from latentdrift.training.neural.box_jenkins.joint_noise import fit_joint_noise
from latentdrift.training.neural.box_jenkins.parameters import OutputModel
from latentdrift.training.neural.box_jenkins.regression import OutputLog
from latentdrift.training.neural.box_jenkins.search import select_model
from latentdrift.training.neural.box_jenkins.state_space import assemble_blocks
from latentdrift.training.neural.latent_data import LatentTrainingData
from latentdrift.training.neural.structure import InputStructure
from latentdrift.training.windows import Grid

_MAX_ROW_COUNT, _MAX_SEGMENT_COUNT, _MAX_PATH_COUNT = 8_192, 64, 16
_MIN_OBSERVATION_COUNT, _MIN_SEGMENT_LENGTH = 50, 40
# Each row of a dead time is a state, which slows the filters. Lags represent a longer one that was not detected.
_MAX_UNDETECTED_DELAY, _DELAY_MARGIN = 24, 4


class BoxJenkinsFit(NamedTuple):
    data: LatentTrainingData
    grid: Grid
    estimators: list[OutputEstimator]  # [M]
    models: list[OutputModel]  # [M]

    @property
    def has_load_changes(self) -> bool:
        return any(model.has_load_changes for model in self.models)

    @property
    def has_slow_pole(self) -> bool:
        return any(self._map_outputs(lambda estimator, model: any(map(estimator.has_slow_pole, model.paths))))

    def assemble_model(self) -> tuple[NeuralModel, LatentTrainingData]:
        blocks = self._map_outputs(lambda estimator, model: build_blocks(estimator.log, model))
        return assemble_blocks(blocks, fit_joint_noise(blocks, self.grid, self.data.sensor_variance_floor), self.data)

    def compute_trend_slopes(self) -> np.ndarray:
        """Return each output's change in one model step that a trend in the load causes, in the user's units."""
        changes = self._map_outputs(lambda estimator, model: model.has_trend * estimator.log.regress(model).weights[-1])
        return np.array(changes) / len(self.grid) * self.data.output_scaling.scale

    def exclude_warmup(self, warmup: int) -> BoxJenkinsFit:
        """Refit the parameters without the outputs of each trajectory's first `warmup` rows."""
        series = self.data.series
        outputs = np.where(series.position[:, None] < warmup, np.nan, series.outputs)
        masks = np.isnan(_build_grid(self.data, outputs).outputs.T)
        estimators = [*map(OutputEstimator.exclude_rows, self.estimators, masks, strict=True)]
        models = [estimator.fit_model(model).model for estimator, model in zip(estimators, self.models, strict=True)]
        return self._replace(estimators=estimators, models=models)

    def compute_regressor_gain(self, regressors: np.ndarray) -> float:
        """Return the mean decrease of the outputs' criteria when each also reads its column of `regressors`."""
        columns = _build_grid(self.data, regressors).outputs.T.astype(float)
        return float(np.mean(self._map_outputs(OutputEstimator.compute_regressor_gain, columns)))

    def _map_outputs[T](self, function: Callable[..., T], *arguments: Iterable[object]) -> list[T]:
        return [*map(function, self.estimators, self.models, *arguments, strict=True)]


def fit_box_jenkins(data: LatentTrainingData, settings: NeuralSettings) -> BoxJenkinsFit | None:
    """Return None if `settings` ask for another model, the log is unsuitable, or an output responds to no input."""
    if settings.has_requested_model or settings.lags or settings.horizon or settings.members:
        return None
    structure, grid = data.structure, _build_grid(data, data.series.outputs)
    low, high = data.output_scaling(data.saturation_levels).astype(np.float32)
    is_excluded = (grid.outputs <= low) | (grid.outputs >= high) | (grid.position < structure.max_delay)[:, None]
    outputs, input_count = np.where(is_excluded, np.nan, grid.outputs.astype(float)).T, grid.inputs.shape[1]
    if not (
        data.has_varying_inputs
        and structure.is_identifiable
        and len(outputs) * input_count <= _MAX_PATH_COUNT
        and len(grid.segment_starts) <= _MAX_SEGMENT_COUNT
        and grid.typical_length >= _MIN_SEGMENT_LENGTH
        and np.isfinite(outputs).sum(1).min() >= _MIN_OBSERVATION_COUNT
    ):
        return None
    static_columns = np.vstack([grid.inputs.T[structure.feedthrough_inputs], np.ones(len(grid))])
    priors = [_build_delay_prior(structure, index) for index in range(input_count)]
    estimators = [OutputEstimator(OutputLog(output, grid, static_columns), priors) for output in outputs]
    models = [select_model(estimator) for estimator in estimators]
    if structure.has_feedback and len(outputs) > 1:
        estimators, models = refit_with_common_noise(estimators, models)
    has_paths = all(any(path.log_rates for path in model.paths) for model in models)
    return BoxJenkinsFit(data, grid, estimators, models) if has_paths else None


def _build_grid(data: LatentTrainingData, outputs: np.ndarray) -> Grid:
    """Unlike `data.grid`, it has the undelayed inputs."""
    series = replace(data.series, outputs=outputs).take_first_rows(_MAX_ROW_COUNT)
    return Grid.build_from_series(series, data.dt, data.output_scaling, data.input_scaling)


def _build_delay_prior(structure: InputStructure, input_index: int) -> DelayPrior:
    low, high = structure.delay_ranges[input_index]
    delays = sorted({low, *(tap.delay for tap in structure.taps if tap.input_index == input_index)})
    return DelayPrior(delays, low, min(high, max(_MAX_UNDETECTED_DELAY, delays[-1] + _DELAY_MARGIN)))
