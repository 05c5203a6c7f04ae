"""The linear candidates for a training log, and the tracker design of each."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from latentdrift.errors import require
from latentdrift.recursive.autoencoder import Autoencoder
from latentdrift.recursive.design import TrackerConfig
from latentdrift.recursive.estimator import DEFAULT_GAMMA
from latentdrift.settings.recursive import EstimatorSettings, RecursiveSettings
from latentdrift.training.recursive import features
from latentdrift.training.recursive.initialisation import Candidate, TrainingLog
from latentdrift.training.recursive.sequences import sample_sequences

LAG_COUNTS = (4, 12, 32)

_MAX_WINDOW_SIZE = 400
_MIN_ROWS_PER_WINDOW_ENTRY = 6
_MEMORY_ROWS_PER_REGRESSOR = 40
_KEEP_ALL_DIRECTIONS = -1.0  # as `estimator.keep`


class EncoderShape(NamedTuple):
    lag_count: int
    feature_count: int


def list_encoder_shapes(log: TrainingLog, settings: RecursiveSettings, segment_length: int) -> list[EncoderShape]:
    """Return the shapes to evaluate, simplest first. `segment_length` is the typical length of a trajectory."""
    output_count, shared_count = log.output_count, log.shared_direction_count
    channel_count = output_count + log.input_count
    compressed_count = min(output_count, shared_count + int(np.clip((output_count - shared_count) // 4, 2, 6)))
    shapes = [EncoderShape(1, compressed_count)]
    if _count_spare_sensors(output_count, shared_count) and log.has_white_residual:
        max_lag_count = 1  # one row determines the state, and only this design attributes a fault to its sensor
    else:
        shapes.append(EncoderShape(1, output_count))
        max_window_size = min(_MAX_WINDOW_SIZE, len(log.grid) // _MIN_ROWS_PER_WINDOW_ENTRY)
        max_lag_count = min(max_window_size // channel_count, segment_length // 4)
    lag_counts = [settings.lags] if settings.lags else sorted({min(count, max_lag_count) for count in LAG_COUNTS})
    for lag_count in lag_counts:
        if lag_count > 1:
            older_feature_count = min((lag_count - 1) * channel_count // 2, max(2 * output_count, 6), 24)
            shapes.append(EncoderShape(lag_count, output_count + older_feature_count))

    requested_shapes = dict.fromkeys(
        EncoderShape(lag_count, settings.features or feature_count)
        for lag_count, feature_count in shapes
        if settings.lags in (None, lag_count)
    )
    feasible_shapes = [
        shape for shape in requested_shapes if shape.feature_count <= shape.lag_count * channel_count - log.input_count
    ]
    require(
        feasible_shapes, f"model.features is {settings.features}, which exceeds the size of a window; raise model.lags"
    )
    return feasible_shapes


def build_linear_candidate(
    log: TrainingLog, shape: EncoderShape, settings: RecursiveSettings, estimator: EstimatorSettings
) -> Candidate:
    autoencoder = Autoencoder(log.output_count, log.input_count, shape.lag_count, shape.feature_count, [])
    design = TrackerConfig(
        estimator,
        settings.alarm,
        settings.gate,
        noise=settings.noise,
        predict_from=settings.predict_from,
        shared_direction_count=log.shared_direction_count,
        spare_sensor_count=0,
        is_adaptive=settings.transition != "scratch",
    )
    if shape.lag_count == 1:
        windows = log.sampled_rows
        encoder_matrix = features.compute_row_encoder(windows, shape.feature_count)
        design = _specialise_for_rows(design, autoencoder, settings)
    else:
        sequences = sample_sequences(autoencoder, log.grid, 1 + features.FUTURE_ROW_COUNT).windows.numpy()
        windows = sequences[:, 0]
        future_outputs = sequences[:, 1:, : log.output_count].reshape(len(sequences), -1)
        encoder_matrix = features.compute_window_encoder(windows, future_outputs, log.output_count, shape.feature_count)
        design = _specialise_for_windows(design, autoencoder)
    features.initialise_linear_maps(autoencoder, encoder_matrix, windows)
    if design.noise == "likelihood" and design.predict_from == "encoder" and not design.spare_sensor_count:
        design = replace(design, noise="corrected")  # no Kalman filter runs, so there is no likelihood
    if design.estimator.keep is None and not design.spare_sensor_count:
        # The signal of a dropped direction would be estimated as noise, which would drop further directions.
        design = replace(design, estimator=replace(design.estimator, keep=_KEEP_ALL_DIRECTIONS))
    return Candidate(autoencoder, design)


def _specialise_for_rows(design: TrackerConfig, autoencoder: Autoencoder, settings: RecursiveSettings) -> TrackerConfig:
    is_compressed = autoencoder.feature_count < autoencoder.output_count or settings.features is not None
    if is_compressed and design.shared_direction_count <= autoencoder.feature_count:
        spare_count = _count_spare_sensors(autoencoder.output_count, design.shared_direction_count)
        design = replace(design, spare_sensor_count=spare_count)
    return replace(design, estimator=replace(design.estimator, gamma=design.estimator.gamma or DEFAULT_GAMMA))


def _specialise_for_windows(design: TrackerConfig, autoencoder: Autoencoder) -> TrackerConfig:
    """Consecutive windows share their noise. It is not subtracted, so that the regression acts as a filter."""
    memory_rows = _MEMORY_ROWS_PER_REGRESSOR * (autoencoder.feature_count + autoencoder.input_count)
    gamma = design.estimator.gamma or max(DEFAULT_GAMMA, 1 - 1 / memory_rows)
    return replace(design, estimator=replace(design.estimator, gamma=gamma, unshrink=False), predict_from="encoder")


def _count_spare_sensors(output_count: int, shared_count: int) -> int:
    return (output_count - shared_count) // 2 if shared_count and output_count >= 2 * shared_count + 2 else 0
