"""Time the recursive estimator against odmd plus scikit-learn's IncrementalPCA, on blocks of 64 rows."""

import sys
from itertools import pairwise

import numpy as np
from odmd import OnlineDMD
from sklearn.decomposition import IncrementalPCA
from threadpoolctl import threadpool_limits
from timing import format_ratio, time_alternatives

from latentdrift import RecursiveEstimator

ROW_COUNT = 6_400
BLOCK_LENGTH = 64
GAMMA = 0.998
NOISE_VARIANCE = 0.01
POLES = np.array([0.8, 0.9, 0.97])


def compare_estimators(feature_count: int) -> None:
    rng = np.random.default_rng(0)
    states = rng.normal(size=(ROW_COUNT, len(POLES)))
    for row in range(1, ROW_COUNT):
        states[row] += POLES * states[row - 1]
    features = states @ rng.normal(size=(len(POLES), feature_count))
    features += NOISE_VARIANCE**0.5 * rng.normal(size=features.shape)
    blocks = features.reshape(-1, BLOCK_LENGTH, feature_count)
    noise_covariance = NOISE_VARIANCE * np.eye(feature_count)

    def run_latentdrift():
        estimator = RecursiveEstimator(feature_count, gamma=GAMMA)
        for block in blocks:
            estimator.update(block, noise=noise_covariance)
            fit = estimator.fit()
        return fit.rho

    def run_peers():
        dmd, pca = OnlineDMD(feature_count, GAMMA), IncrementalPCA(len(POLES))
        for block in blocks:
            pca.partial_fit(block)
        for previous_row, row in pairwise(features):
            dmd.update(previous_row, row)
        return np.abs(np.linalg.eigvals(dmd.A)).max()

    _, seconds, spectral_radii = time_alternatives({"latentdrift": run_latentdrift, "peers": run_peers})
    if abs(spectral_radii["latentdrift"] - spectral_radii["peers"]) > 0.02:
        sys.exit(f"the spectral radii disagree: {spectral_radii}")
    microseconds = {name: np.median(values) / ROW_COUNT * 1e6 for name, values in seconds.items()}
    print(
        f"{feature_count} features: {microseconds['latentdrift']:.1f} µs a sample,",
        f"the peers {microseconds['peers']:.1f} µs:",
        format_ratio(seconds["peers"], seconds["latentdrift"]),
    )


if __name__ == "__main__":
    with threadpool_limits(1):  # faster for both
        compare_estimators(16)
        compare_estimators(64)
