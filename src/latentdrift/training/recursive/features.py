"""The signal that the sensors share, and linear features that initialise an autoencoder."""

from typing import NamedTuple

import numpy as np
import torch

from latentdrift.ops.regression import fit_ridge_regression
from latentdrift.recursive.autoencoder import Autoencoder

FUTURE_ROW_COUNT = 4  # the rows that a window's features are selected to predict

_MAX_WHITE_AUTOCORRELATION = 0.2
_LATER_ROW_WEIGHT = 0.3  # of each future row after the first


class SharedSubspace(NamedTuple):
    noise_scale: np.ndarray  # [M], an estimate of each sensor's standard deviation
    axes: np.ndarray  # [M, M], the principal axes in units of `noise_scale`, by descending variance
    dimension: int  # the number of axes whose variance significantly exceeds the noise


def compute_unique_variance(rows: np.ndarray) -> np.ndarray:
    """Return each column's variance given the other columns, which is an upper bound on its noise."""
    covariance = np.atleast_2d(np.cov(rows.T))
    return 1 / np.linalg.inv(covariance + 1e-6 * np.eye(len(covariance))).diagonal()


def find_shared_subspace(rows: np.ndarray) -> SharedSubspace:
    unique_variance = compute_unique_variance(rows)
    # A duplicated or constant sensor appears noise-free, and must not dominate the others.
    noise_scale = np.sqrt(np.maximum(unique_variance, 0.01 * np.median(unique_variance)))
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov((rows / noise_scale).T)))
    sampling_edge = (1 + (len(noise_scale) / len(rows)) ** 0.5) ** 2  # of pure noise, by Marchenko–Pastur
    return SharedSubspace(noise_scale, vectors[:, ::-1], int((values > 1 + sampling_edge).sum()))


def has_white_residual(rows: np.ndarray) -> bool:
    """Return whether consecutive `rows` are white noise outside their shared subspace."""
    noise_scale, axes, dimension = find_shared_subspace(rows)
    residual = (rows - rows.mean(0)) / noise_scale @ axes[:, dimension:]
    return bool(np.sum(residual[1:] * residual[:-1]) < _MAX_WHITE_AUTOCORRELATION * np.sum(residual**2))


def compute_row_encoder(rows: np.ndarray, feature_count: int) -> np.ndarray:
    """Return the encoder matrix [F, M] for single rows. The features have a mean variance of 1."""
    noise_scale, axes, _ = find_shared_subspace(rows)
    matrix = axes[:, :feature_count].T / noise_scale
    return matrix / max(np.sqrt((rows @ matrix.T).var(0).mean()), 1e-6)


def compute_window_encoder(
    windows: np.ndarray, future_outputs: np.ndarray, output_count: int, feature_count: int
) -> np.ndarray:
    """Return the encoder matrix [F, window size].

    Its first features are the newest row. The others are the directions of the older rows that best predict
    `future_outputs`, given the newest row.
    """
    centred, identity = windows - windows.mean(0), np.eye(windows.shape[1])
    newest_rows = centred[:, :output_count]
    newest_encoder = compute_row_encoder(windows[:, :output_count], output_count) @ identity[:output_count]
    newest_encoder /= np.maximum((centred @ newest_encoder.T).std(0), 0.03)[:, None]

    residual_map = identity - fit_ridge_regression(newest_rows, centred, 1e-6) @ identity[:output_count]
    residuals = centred @ residual_map.T
    targets = future_outputs - future_outputs.mean(0)
    targets = targets - newest_rows @ fit_ridge_regression(newest_rows, targets, 1e-6).T
    ridge = 0.1 * windows.shape[1] / len(windows) * residuals.var(0).mean() + 1e-9
    coefficients = fit_ridge_regression(residuals, targets / np.maximum(targets.std(0), 1e-3), ridge)
    coefficients[output_count:] *= _LATER_ROW_WEIGHT
    coefficients = np.vstack([coefficients, 1e-3 * identity])  # directions that predict nothing rank by variance
    values, vectors = np.linalg.eigh(coefficients @ np.atleast_2d(np.cov(residuals.T)) @ coefficients.T)
    whitening_axes = (vectors / np.sqrt(np.maximum(values, 1e-12)))[:, ::-1]
    older_encoder = whitening_axes[:, : max(feature_count - output_count, 0)].T @ coefficients @ residual_map
    return np.vstack([newest_encoder, older_encoder])[:feature_count]


@torch.no_grad()
def initialise_linear_maps(autoencoder: Autoencoder, encoder_matrix: np.ndarray, windows: np.ndarray) -> None:
    """Set the encoder to `encoder_matrix`, and fit the decoder to `windows` by least squares."""
    output_count = autoencoder.output_count
    regressors = np.column_stack([windows @ encoder_matrix.T, np.ones(len(windows))])
    coefficients = fit_ridge_regression(regressors, windows, 1e-9)
    if len(encoder_matrix) >= output_count:  # decode the newest row exactly, even in directions with no variance
        coefficients[:output_count] = 0
        coefficients[:output_count, :output_count] = np.linalg.inv(encoder_matrix[:output_count, :output_count])
    autoencoder.encoder.matrix.copy_(torch.from_numpy(encoder_matrix.copy()))
    autoencoder.decoder.matrix.copy_(torch.from_numpy(coefficients[:, :-1]))
    autoencoder.decoder.bias.copy_(torch.from_numpy(coefficients[:, -1]))
