"""The recursive noise-corrected estimator: from blocks of features and controls to a rank, A and B."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from latentdrift.errors import LatentDriftError, require
from latentdrift.recursive import regression
from latentdrift.recursive.design import encode_estimator_settings
from latentdrift.recursive.matrices import compute_eigenpairs, compute_eigenpairs_above, compute_spectral_radius
from latentdrift.recursive.moments import Moments
from latentdrift.recursive.stability import project_spectrum
from latentdrift.settings.recursive import EstimatorSettings
from latentdrift.storage import formats, migrations

DEFAULT_GAMMA = 0.998

_FILTERED_RIDGE_SAMPLES = 100  # pure-noise samples that regularise directions in which filtered states barely vary


class Fit(NamedTuple):
    """`x[k+1] = A x[k] + B u[k] + offset + N(0, Q)`, where the features are `mean + basis x`."""

    basis: np.ndarray  # [F, r]
    mean: np.ndarray  # [F]
    projection: np.ndarray  # [r, F]: `projection (o − mean)` estimates x. It is `basisᵀ` for isotropic noise
    A: np.ndarray
    B: np.ndarray
    offset: np.ndarray
    Q: np.ndarray
    variances: np.ndarray  # [r], of the states
    rank: int
    rho_raw: float  # the spectral radius of A before it is limited
    rho: float

    def compute_feature_coefficients(self) -> np.ndarray:
        """Return [A B] in feature space, which is independent of the signs and the order of the eigenvectors."""
        return self.basis @ np.hstack([self.A @ self.basis.T, self.B])


class FilteredFeatures(NamedTuple):
    """A filter's estimates of the noise-free features."""

    mean: np.ndarray  # [n, F]
    covariance: np.ndarray  # [F, F], representative of all n


class Spectrum(NamedTuple):
    eigenvalues: np.ndarray  # [F], of the covariance less the noise, in descending order
    noise_variances: np.ndarray  # [F], along each eigenvector


class RecursiveEstimator:
    """Its memory use, and its cost for each sample, are independent of the length of the stream."""

    def __init__(self, features: int, controls: int = 0, **settings: Any) -> None:
        """`features` and `controls` are the sizes F and U; `settings` are those of `EstimatorSettings`."""
        self.feature_count = features
        self.control_count = controls
        self.settings = EstimatorSettings(**settings)
        self.moments = Moments(2 * features + controls, self.settings.gamma or DEFAULT_GAMMA)  # of (o[k], u[k], o[k+1])
        self.noise_covariance = np.zeros((features, features))
        self.estimate_covariance: np.ndarray | None = None  # the mean covariance of the filtered features
        self.previous_regressors = np.full(features + controls, np.nan)
        self.prior_coefficients = np.zeros((features, features + controls))  # the ridge's centre, in feature space

    def update(
        self,
        features: ArrayLike,
        controls: ArrayLike | None = None,
        noise: ArrayLike | None = None,
        filtered: FilteredFeatures | None = None,
    ) -> None:
        """Add the next rows of `features` [n, F] and `controls` [n, U]. `noise` [F, F] is the features' noise.

        A row with a NaN is in no pair, so it also separates two trajectories. If `filtered` is given, it must be given
        with every block, and its estimates replace the features as regressors.
        """
        features = np.asarray(features, float)
        controls = np.empty((len(features), 0)) if controls is None else np.asarray(controls, float)
        if features.shape[1:] != (self.feature_count,) or controls.shape != (len(features), self.control_count):
            raise LatentDriftError(
                f"expected features [n, {self.feature_count}] and controls [n, {self.control_count}], not "
                f"{list(features.shape)} and {list(controls.shape)}"
            )
        regressor_features = features if filtered is None else np.where(np.isfinite(features), filtered.mean, np.nan)
        pairs, self.previous_regressors = regression.build_pairs(
            self.previous_regressors, *map(np.ascontiguousarray, (regressor_features, controls, features))
        )
        fraction = self.moments.add_samples(pairs)
        noise_change = np.subtract(0 if noise is None else noise, self.noise_covariance)
        self.noise_covariance = self.noise_covariance + fraction * noise_change
        if filtered is not None:
            previous = filtered.covariance if self.estimate_covariance is None else self.estimate_covariance
            self.estimate_covariance = previous + fraction * (filtered.covariance - previous)

    def compute_spectrum(self) -> Spectrum:
        values, vectors = compute_eigenpairs(self._signal_covariance)
        return Spectrum(values, (self.noise_covariance @ vectors * vectors).sum(0))

    def fit(self, state_count: int | None = None) -> Fit:
        """Fit a model to the current moments. `state_count` overrides the selected number of directions."""
        require(self.moments.weight, "the estimator has not seen two complete rows in succession")
        basis, variances, rank = self._select_subspace(state_count)
        settings, moments, is_filtered = self.settings, self.moments, self.estimate_covariance is not None
        sample_count = moments.effective_count
        projection, covariance, state_noise = regression.project_moments(
            moments.covariance, self.noise_covariance, basis, settings.unshrink, is_filtered
        )
        ridges = float(settings.ridge), is_filtered * _FILTERED_RIDGE_SAMPLES / sample_count
        prior_coefficients = np.ascontiguousarray(self.prior_coefficients)
        A, B = regression.solve_transition(covariance, basis, prior_coefficients, state_noise, *ridges)
        rho = rho_raw = compute_spectral_radius(A)
        if settings.epsilon is not None and rho_raw > 1 - settings.epsilon:
            rho = 1.0 - settings.epsilon
            A[:] = project_spectrum(A, rho)

        estimate_covariance = self.estimate_covariance if is_filtered else np.zeros(self.noise_covariance.shape)
        offset, Q = regression.compute_residual_moments(
            A, B, projection, moments.mean, covariance, estimate_covariance, state_noise, sample_count
        )
        feature_mean = moments.mean[: self.feature_count]
        return Fit(basis, feature_mean, projection, A, B, offset, Q, variances, rank, rho_raw, rho)

    @property
    def _signal_covariance(self) -> np.ndarray:
        return self.moments.covariance[-self.feature_count :, -self.feature_count :] - self.noise_covariance

    def _select_subspace(self, state_count: int | None) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the basis of the directions used in prediction, their variances, and the rank."""
        settings, size = self.settings, self.feature_count
        if settings.threshold is None:
            # The largest sample eigenvalue of pure noise (the Marchenko–Pastur edge, with a margin).
            sampling_edge = (1 + 1.5 * (size / self.moments.effective_count) ** 0.5) ** 2 - 1
            rank_threshold = settings.c
            keep_threshold = min(sampling_edge, settings.c) if settings.keep is None else settings.keep
            unit_matrix = self.noise_covariance
        else:
            rank_threshold = keep_threshold = settings.threshold
            unit_matrix = np.eye(size)
        if state_count:
            values, vectors = compute_eigenpairs(self._signal_covariance)
        else:
            threshold_matrix = min(rank_threshold, keep_threshold) * unit_matrix
            values, vectors = compute_eigenpairs_above(self._signal_covariance, threshold_matrix)
        thresholds = float(rank_threshold), float(keep_threshold)
        return regression.select_directions(
            values, vectors, self.noise_covariance, *thresholds, settings.threshold is None, state_count or 0
        )

    def encode_state(self) -> formats.Payload:
        return {
            "moments": self.moments.encode_state(),
            "noise_covariance": self.noise_covariance,
            "estimate_covariance": self.estimate_covariance,
            "previous_regressors": self.previous_regressors,
            "prior_coefficients": self.prior_coefficients,
        }

    def restore_state(self, state: formats.Payload) -> None:
        self.moments.restore_state(state["moments"])
        self.noise_covariance = state["noise_covariance"]
        self.estimate_covariance = state["estimate_covariance"]
        self.previous_regressors = state["previous_regressors"]
        self.prior_coefficients = state["prior_coefficients"]

    def save(self, path: Path | str) -> None:
        formats.save_file(path, _FORMAT, self)

    @staticmethod
    def load(path: Path | str) -> RecursiveEstimator:
        return formats.load_file(path, _FORMAT)


def _encode_estimator(estimator: RecursiveEstimator) -> formats.Payload:
    return {
        "feature_count": estimator.feature_count,
        "control_count": estimator.control_count,
        "settings": encode_estimator_settings(estimator.settings),
        "state": estimator.encode_state(),
    }


def _decode_estimator(payload: formats.Payload) -> RecursiveEstimator:
    estimator = RecursiveEstimator(payload["feature_count"], payload["control_count"], **payload["settings"])
    estimator.restore_state(payload["state"])
    return estimator


_FORMAT = formats.FileFormat("estimator", 2, _encode_estimator, _decode_estimator, {1: migrations.migrate_estimator_v1})
