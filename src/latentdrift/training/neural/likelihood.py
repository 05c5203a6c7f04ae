"""The likelihood of a time-varying Kalman filter, and its gradient by the noise and the dynamics.

The filter takes one sensor at a time, so its cost is linear in their number. The gradient comes from the
disturbance smoother of Koopman and Shephard (1992), at a hundredth of the cost of automatic differentiation.
"""

from collections.abc import Callable
from typing import Any, override

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from latentdrift.jit import compile_kernel

_MAX_EVALUATION_COUNT = 80
_LOSS_TOLERANCE = 1e-6


class KalmanLikelihood(torch.autograd.Function):
    """The negative log-likelihood of `δ' = A δ − corrections + w` and `errors = C δ + v`, without its constant.

    The arguments are float64 [length, windows, ...], except the diagonal `R` [M]. `covariances[0]` is that of the
    first δ, and `covariances[k]` that of the noise that enters at row k. The gradient is that by
    `covariances`, `R`, `A` and `corrections`.
    """

    @staticmethod
    @override
    def forward(context: Any, covariances: Tensor, R: Tensor, *system: Tensor) -> Tensor:
        """`system` is A, corrections, C, errors and the observation mask."""
        arrays = [np.ascontiguousarray(values.numpy(force=True)) for values in (covariances, R, *system)]
        gradients = [np.zeros_like(values) for values in arrays[:4]]
        total = _run_smoother(*arrays, *gradients)
        context.gradients = [torch.from_numpy(gradient).to(R.device) for gradient in gradients]
        return R.new_tensor(total)

    @staticmethod
    @override
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        return *(output_gradients[0] * gradient for gradient in context.gradients), *[None] * 3


def minimise_loss(
    compute_loss: Callable[[Tensor], Tensor], parameter_count: int, bounds: tuple[float, float]
) -> tuple[Tensor, float]:
    """Return the parameters and their loss, by L-BFGS from 0 and with each parameter within `bounds`."""

    @torch.enable_grad()
    def compute_loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = torch.tensor(values, requires_grad=True)
        loss = compute_loss(parameters)
        return loss.item(), torch.autograd.grad(loss, parameters)[0].numpy()

    options = {"maxfun": _MAX_EVALUATION_COUNT, "ftol": _LOSS_TOLERANCE, "maxcor": 30}
    start = np.zeros(parameter_count)
    result = minimize(compute_loss_and_gradient, start, jac=True, bounds=[bounds] * parameter_count, options=options)
    return torch.from_numpy(result.x), result.fun


def transform_covariance(covariance: Tensor, parameters: Tensor) -> Tensor:
    """Return a positive semidefinite matrix, which is `covariance` where the flattened `parameters` are 0."""
    variances, axes = torch.linalg.eigh(covariance)
    matrix = parameters.view_as(covariance)
    factor = axes * variances.clamp(min=0).sqrt() @ (matrix.tril(-1) + torch.diag(matrix.diagonal().exp()))
    return factor @ factor.T


@compile_kernel
def _run_smoother(
    covariances: np.ndarray,
    R: np.ndarray,
    A: np.ndarray,
    corrections: np.ndarray,
    C: np.ndarray,
    errors: np.ndarray,
    mask: np.ndarray,
    covariance_gradient: np.ndarray,
    sensor_gradient: np.ndarray,
    transition_gradient: np.ndarray,
    correction_gradient: np.ndarray,
) -> float:
    length, window_count, output_count, size = C.shape
    gains = np.empty((length, output_count, size))
    innovations, variances = np.empty((length, output_count)), np.empty((length, output_count))
    filtered_means, propagated_covariances = np.empty((length, size)), np.empty((length, size, size))
    product, total = np.empty(size), 0.0
    for window in range(window_count):
        mean, P = np.zeros(size), np.zeros((size, size))
        for row in range(length):
            for i in range(size):
                for j in range(i + 1):
                    P[i, j] = P[j, i] = P[i, j] + covariances[row, window, i, j]
            for sensor in range(output_count):
                if not mask[row, window, sensor]:
                    continue
                c, innovation, variance = C[row, window, sensor], errors[row, window, sensor], R[sensor]
                for i in range(size):
                    product[i] = 0.0
                    for j in range(size):
                        product[i] += P[i, j] * c[j]
                    variance += c[i] * product[i]
                    innovation -= c[i] * mean[i]
                for i in range(size):
                    gain = gains[row, sensor, i] = product[i] / variance
                    mean[i] += gain * innovation
                    for j in range(size):
                        P[i, j] -= gain * product[j]
                innovations[row, sensor], variances[row, sensor] = innovation, variance
                total += 0.5 * (innovation**2 / variance + np.log(variance))
            filtered_means[row], propagated_covariances[row] = mean, A[row, window] @ P
            mean = A[row, window] @ mean
            for i in range(size):
                mean[i] -= corrections[row, window, i]
            P = propagated_covariances[row] @ A[row, window].T

        score, N = np.zeros(size), np.zeros((size, size))  # of the later observations by the state, and its variance
        for row in range(length - 1, -1, -1):
            correction_gradient[row, window] = score
            smoothed_mean = filtered_means[row] + score @ propagated_covariances[row]
            transition_gradient[row, window] = N @ propagated_covariances[row] - np.outer(score, smoothed_mean)
            score, N = score @ A[row, window], A[row, window].T @ N @ A[row, window]
            for sensor in range(output_count - 1, -1, -1):
                if not mask[row, window, sensor]:
                    continue
                c, precision = C[row, window, sensor], 1 / variances[row, sensor]
                sensor_score = innovations[row, sensor] * precision
                for i in range(size):
                    product[i] = 0.0
                    for j in range(size):
                        product[i] += N[i, j] * gains[row, sensor, j]
                    sensor_score -= gains[row, sensor, i] * score[i]
                    precision += gains[row, sensor, i] * product[i]
                sensor_gradient[sensor] += 0.5 * (precision - sensor_score**2)
                for i in range(size):
                    score[i] += c[i] * sensor_score
                    for j in range(size):
                        N[i, j] += c[i] * (c[j] * precision - product[j]) - product[i] * c[j]
            for i in range(size):
                for j in range(size):
                    covariance_gradient[row, window, i, j] = 0.5 * (N[i, j] - score[i] * score[j])
    return total
