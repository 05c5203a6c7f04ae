"""The textbook Kalman filter, as an independent answer."""

import numpy as np
from scipy.stats import multivariate_normal


def random_system(seed, states=3, outputs=2, inputs=1):
    rng = np.random.default_rng(seed)

    def draw_covariance(size, scale):
        factor = rng.normal(size=(size, size))
        return scale * (factor @ factor.T / size + 0.3 * np.eye(size))

    A = rng.normal(size=(states, states))
    return {
        "A": 0.9 * A / np.abs(np.linalg.eigvals(A)).max(),
        "B": rng.normal(size=(states, inputs)),
        "C": rng.normal(size=(outputs, states)),
        "Q": draw_covariance(states, 0.3),
        "R": draw_covariance(outputs, 1.0),
        "x0_mean": rng.normal(size=states),
        "x0_cov": draw_covariance(states, 2.0),
    }


def sample(system, rows, seed, missing=0.25):
    rng = np.random.default_rng(seed)
    u = rng.normal(size=(rows, system["B"].shape[1]))
    x, y = rng.multivariate_normal(system["x0_mean"], system["x0_cov"]), []
    for row in u:
        y.append(rng.multivariate_normal(system["C"] @ x, system["R"]))
        x = rng.multivariate_normal(system["A"] @ x + system["B"] @ row, system["Q"])
    return np.where(rng.random(np.shape(y)) < missing, np.nan, y), u


def kalman(system, y, u):
    """Means, variances, predictions and their variances for each row, and the log-likelihood."""
    A, B, C, Q, R, x, P = (np.asarray(system[key]) for key in ("A", "B", "C", "Q", "R", "x0_mean", "x0_cov"))
    rows, total = [], 0.0
    for observations, inputs in zip(y, u, strict=True):
        predicted, S, is_observed = C @ x, C @ P @ C.T + R, ~np.isnan(observations)
        if is_observed.any():
            observed_covariance = S[np.ix_(is_observed, is_observed)]
            total += multivariate_normal.logpdf(observations[is_observed], predicted[is_observed], observed_covariance)
            gain = P @ C[is_observed].T @ np.linalg.inv(observed_covariance)
            x, P = x + gain @ (observations - predicted)[is_observed], P - gain @ C[is_observed] @ P
        rows.append((x, P.diagonal(), predicted, S.diagonal()))
        x, P = A @ x + B @ inputs, A @ P @ A.T + Q
    return *map(np.array, zip(*rows, strict=True)), total
