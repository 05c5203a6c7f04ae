"""Cut a grid of training rows into sequences of windows, and into segments for tracking."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentdrift.errors import require
from latentdrift.recursive.autoencoder import Autoencoder
from latentdrift.recursive.estimator import RecursiveEstimator
from latentdrift.recursive.feature_map import build_windows
from latentdrift.training.windows import Grid

MAX_SAMPLE_COUNT = 10_000

_MIN_SEQUENCE_COUNT = 4


class Sequences(NamedTuple):
    """Sequences of consecutive windows."""

    windows: Tensor  # [sequences, length, window size]
    inputs: Tensor  # [sequences, length, U], of each window's newest row


def sample_sequences(autoencoder: Autoencoder, grid: Grid, length: int) -> Sequences:
    """Return evenly spaced sequences of `length` windows, with missing outputs interpolated."""
    lag_count = autoencoder.lag_count
    row_count = lag_count + length - 1
    start_indices = grid.find_window_starts(row_count, 1, MAX_SAMPLE_COUNT)
    require(
        len(start_indices) >= _MIN_SEQUENCE_COUNT,
        f"the trajectories are too short for windows of {lag_count} rows and a horizon of {length - 1}",
    )
    row_indices = (start_indices[:, None] + np.arange(row_count)).ravel()
    outputs, inputs = grid.interpolated_outputs[row_indices], grid.inputs[row_indices]
    window_indices = row_count * np.arange(len(start_indices))[:, None] + np.arange(length)
    return Sequences(
        torch.from_numpy(build_windows(outputs, inputs, lag_count)[window_indices].astype(float)),
        torch.from_numpy(inputs[window_indices + lag_count - 1].astype(float)),
    )


def iterate_segments(grid: Grid, row_count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the outputs and the inputs of each contiguous segment in the last `row_count` rows of `grid`."""
    for start, stop in zip(np.maximum(grid.segment_starts, len(grid) - row_count), grid.segment_ends, strict=True):
        if start < stop:
            yield grid.outputs[start:stop].astype(float), grid.inputs[start:stop].astype(float)


def add_sequences(
    estimator: RecursiveEstimator, autoencoder: Autoencoder, sequences: Sequences, sensor_variances: np.ndarray
) -> None:
    """Update `estimator` with the features of `sequences`."""
    windows, feature_map = sequences.windows.flatten(0, 1).numpy(), autoencoder.create_feature_map()
    features = feature_map.encode_windows(windows).reshape(*sequences.windows.shape[:2], -1)
    estimator.update(
        _join_sequences(features),
        _join_sequences(sequences.inputs.numpy()),
        feature_map.compute_feature_noise(windows, sensor_variances),
    )


def _join_sequences(values: np.ndarray) -> np.ndarray:
    """Concatenate sequences with a row of NaN after each, so that no pair of rows spans two."""
    return np.concatenate(np.pad(values, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan))
