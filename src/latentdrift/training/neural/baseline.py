"""Express the linear baseline as a model, which replaces a learned model that is less accurate."""

from dataclasses import replace
from typing import override

import numpy as np
import torch
from scipy.linalg import block_diag

from latentdrift.models.arx import Arx
from latentdrift.models.delay import Tap
from latentdrift.models.neural import NeuralModel
from latentdrift.series import Series
from latentdrift.training.neural.assemble import NoiseModel, assemble_model, build_affine_network
from latentdrift.training.neural.candidate import ModelCandidate, complete_model
from latentdrift.training.neural.latent_data import LatentTrainingData
from latentdrift.training.neural.observer import Observer

_MAX_STATE_COUNT = 128  # half of the default number of particles
_SENSOR_NOISE_FRACTION, _LAG_NOISE_FRACTION = 1e-3, 1e-6  # of the innovations' variance


class BaselineCandidate(ModelCandidate):
    """Its `error_ratios` are those of the learned model that it replaces."""

    description = "It is the linear baseline in state-space form."
    outcome = "The baseline was saved."
    has_sensor_noise = False

    @override
    def refit(self, series: Series) -> ModelCandidate:
        comparison = self.comparison.refit_baseline(series)
        return substitute_baseline(replace(self, data=self.data.replace_series(series), comparison=comparison))


def substitute_baseline(rejected: ModelCandidate) -> ModelCandidate:
    """Return `rejected` itself if the baseline has too many states, or if the settings ask for another model."""
    settings, comparison, series = rejected.settings, rejected.comparison, rejected.data.series
    baseline = comparison.baseline
    if (
        settings.has_requested_model
        or (settings.feedthrough, settings.input_delay) != ("auto", "auto")
        or len(baseline.coefficients) * series.outputs.shape[1] > _MAX_STATE_COUNT
    ):
        return rejected
    taps = [Tap(index, 0) for index in range(series.inputs.shape[1])]
    structure = rejected.data.structure._replace(taps=taps, has_feedthrough=baseline.feedthrough.any(1))
    data = LatentTrainingData(series, rejected.data.units, structure, 0)
    converted = convert_baseline(baseline, series, data)
    model = complete_model(converted, data, settings)
    if not comparison.compute_error_ratios(model).is_equal_or_better:
        model = complete_model(converted, data, settings, has_offsets=False)
    return BaselineCandidate(model, rejected.error_ratios, data, settings, comparison, rejected.has_load_changes)


@torch.no_grad()
def convert_baseline(baseline: Arx, series: Series, data: LatentTrainingData) -> NeuralModel:
    """Return `baseline` in observer canonical form, whose first states are the outputs less the feedthrough.

    `data` holds `series` without dead times, and with feedthrough.
    """
    lag_count, _, output_count = baseline.coefficients.shape
    scaling = data.output_scaling.concatenate_columns(data.input_scaling)
    output_scale, state_count = data.output_scaling.scale, lag_count * output_count
    coefficients = baseline.coefficients * scaling.scale[:, None] / output_scale
    output_weights, input_weights = np.split(np.vstack(coefficients.mT), [output_count], axis=1)
    feedthrough = (baseline.feedthrough * data.input_scaling.scale[:, None] / output_scale).T
    mean_shift = scaling.mean - baseline.mean
    offset = baseline.offset + mean_shift @ baseline.coefficients.sum(0) - mean_shift[:output_count]
    offset = (offset + mean_shift[output_count:] @ baseline.feedthrough) / output_scale

    A = np.eye(state_count, k=output_count)
    A[:, :output_count] = output_weights
    input_matrix, drift_bias = input_weights + output_weights @ feedthrough, np.pad(offset, (0, len(A) - output_count))
    drift = build_affine_network(np.column_stack([A - np.eye(state_count), input_matrix, drift_bias]))
    decoder = build_affine_network(
        np.column_stack([np.eye(output_count, state_count), feedthrough, np.zeros_like(offset)])
    )
    unbounded = torch.tensor([[-torch.inf], [torch.inf]]).expand(2, output_count)
    observer = Observer(drift, decoder, unbounded, lag_count, data.structure.has_feedthrough).double()
    observer.gain[:] = torch.from_numpy(output_weights)
    windows = data.grid.extract_windows(data.grid.find_window_starts(lag_count + 1, 1, 1_000), lag_count + 1)
    points = observer(type(windows)(*(values.double() for values in windows))).points[-1]

    innovations = ((series.outputs - baseline.predict(series)) / output_scale)[series.position >= lag_count]
    innovations = np.ma.masked_invalid(innovations)
    covariance = innovations.filled(0).T @ innovations.filled(0) / len(innovations)
    np.fill_diagonal(covariance, (innovations**2).mean(0).filled(1) + data.sensor_variance_floor)
    variances, axes = np.linalg.eigh(covariance)
    lag_variances = np.full(state_count - output_count, _LAG_NOISE_FRACTION * variances.min())
    noise = NoiseModel(
        process_axes=torch.from_numpy(block_diag(axes, np.eye(len(lag_variances)))),
        process_variances=torch.from_numpy(np.append(variances, lag_variances)),
        sensor_variances=torch.from_numpy(_SENSOR_NOISE_FRACTION * covariance.diagonal()),
        diffusion=None,
    )
    return assemble_model(observer, noise, points, data)
