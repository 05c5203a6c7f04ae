"""Compare the controller with the optimal controller of a linear-Gaussian plant."""

import numpy as np
import scipy.linalg
import torch

import latentdrift as ld

NOISE_STD = 0.1  # of each state in one step, and of each sensor


def compute_cost_ratio(A, B, C, state_weights, input_weight, max_input, row_count, generator, seed) -> float:
    """Control the plant, and its copy under LQG, with the same noise. Return the ratio of their costs.

    The running cost is `state_weights · x² + input_weight |u|²`.
    """
    (state_count, input_count), output_count = B.shape, len(C)
    Q, R = NOISE_STD**2 * np.eye(state_count), NOISE_STD**2 * np.eye(output_count)
    input_weights = input_weight * np.eye(input_count)
    value = scipy.linalg.solve_discrete_are(A, B, np.diag(state_weights), input_weights)
    feedback_gain = np.linalg.solve(input_weights + B.T @ value @ B, B.T @ value @ A)
    covariance = scipy.linalg.solve_discrete_are(A.T, C.T, Q, R)
    kalman_gain = covariance @ C.T @ np.linalg.inv(C @ covariance @ C.T + R)

    def compute_cost(x, y, u):
        state_cost = sum(float(weight) * x[..., index] ** 2 for index, weight in enumerate(state_weights))
        return state_cost + input_weight * (u**2).sum(-1)

    model = ld.LinearModel(A=A, B=B, C=C, Q=Q, R=R, x0_mean=np.zeros(state_count), x0_cov=covariance)
    controller = ld.MPPIController(ld.ExtendedKalmanFilter(model), compute_cost, (-max_input, max_input))
    state, total_cost, optimal_cost = controller.start(torch.Generator().manual_seed(seed)), 0.0, 0.0
    x, optimal_x, optimal_mean = np.zeros((3, state_count))
    for _ in range(row_count):
        process_noise, sensor_noise = (generator.normal(0, NOISE_STD, size) for size in (state_count, output_count))
        state, u = controller.step(state, C @ x + sensor_noise)
        optimal_mean = optimal_mean + kalman_gain @ (C @ (optimal_x - optimal_mean) + sensor_noise)
        optimal_u = -feedback_gain @ optimal_mean
        total_cost += compute_cost(x, None, u)
        optimal_cost += compute_cost(optimal_x, None, optimal_u)
        x, optimal_x = A @ x + B @ u + process_noise, A @ optimal_x + B @ optimal_u + process_noise
        optimal_mean = A @ optimal_mean + B @ optimal_u
    return total_cost / optimal_cost
