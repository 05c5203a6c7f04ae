"""The compiled filter of parameter sensitivities, against the textbook Kalman equations."""

import numpy as np
from numpy.testing import assert_allclose

from latentdrift.filters.sensitivity_kernel import LinearisedSteps, filter_sensitivities


def test_kernel_equals_the_kalman_equations_with_gaps_restarts_and_correlated_sensors():
    random = np.random.default_rng(0)
    A, F = random.normal(0, 0.4, (40, 4, 4)), random.normal(size=(40, 4, 2))
    C, D = random.normal(size=(40, 3, 4)), random.normal(size=(40, 3, 2))
    steps = LinearisedSteps(A, F, random.uniform(0.5, 1, 40), random.choice([0, 1, 1, 1, 1, 3], 40))
    Q, R, is_observed = random.uniform(0.1, 1, 4), np.eye(3) + 0.5, random.random((40, 3)) < 0.7
    prior, variances, jacobians, whitened = np.eye(4, 6), np.empty((40, 3)), D.copy(), np.zeros_like(D)
    filter_sensitivities(prior.copy(), prior, steps, Q, C, R, is_observed, variances, jacobians, whitened)

    P, sensitivity = np.hsplit(prior, [4])
    for row, mask in enumerate(is_observed):
        covariance, jacobian = C[row] @ P @ C[row].T + R, D[row] + C[row] @ sensitivity
        assert_allclose(variances[row], covariance.diagonal())
        assert_allclose(jacobians[row], jacobian)
        precision = np.linalg.inv(covariance[mask][:, mask])
        assert_allclose(whitened[row].T @ whitened[row], jacobian[mask].T @ precision @ jacobian[mask])
        gain = P @ C[row, mask].T @ precision
        P, sensitivity = P - gain @ C[row, mask] @ P, sensitivity - gain @ jacobian[mask]
        for _ in range(steps.counts[row]):
            P, sensitivity = A[row] @ P @ A[row].T + steps.ratios[row] * np.diag(Q), A[row] @ sensitivity + F[row]
        if not steps.counts[row]:
            P, sensitivity = np.hsplit(prior, [4])
