"""Fit the noise of all outputs together, since their disturbances may have a common cause."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor

from latentdrift.training.neural.box_jenkins.blocks import OutputBlocks
from latentdrift.training.neural.likelihood import KalmanLikelihood, minimise_loss, transform_covariance
from latentdrift.training.windows import Grid

_PARAMETER_BOUNDS = (-8.0, 8.0)


class JointNoise(NamedTuple):
    """`x' = A x + N(0, Q)`, which adds `C x + N(0, R)` to the outputs."""

    A: np.ndarray
    C: np.ndarray
    Q: np.ndarray
    R: np.ndarray  # the diagonal
    prior_covariance: np.ndarray


def fit_joint_noise(outputs: Sequence[OutputBlocks], grid: Grid, sensor_variance_floor: np.ndarray) -> JointNoise:
    """Maximise the likelihood of the outputs' residuals over Q and R."""
    blocks = [block for output in outputs for block in output.noises]
    initial = JointNoise(
        A=block_diag(*(block.A for block in blocks)),
        C=block_diag(*(np.concatenate([block.c for block in output.noises]) for output in outputs)),
        Q=block_diag(*(block.Q for block in blocks)),
        R=np.maximum([output.sensor_variance for output in outputs], sensor_variance_floor),
        prior_covariance=block_diag(*(block.prior_covariance for block in blocks)),
    )
    if not len(initial.A):
        return initial
    A, C, initial_Q, initial_R, prior_covariance, floor = map(torch.from_numpy, (*initial, sensor_variance_floor))

    # The segments form one window, in which a transition of 0 restarts the state.
    residuals = torch.from_numpy(np.column_stack([output.residuals for output in outputs]))[:, None]
    is_start, ratios = (torch.tensor(values)[:, None, None, None] for values in (grid.position == 0, grid.step_ratios))
    identity, mask = torch.eye(len(A)).double(), residuals.isfinite().double()
    transitions = (identity + ratios * (A - identity)) * ~is_start.roll(-1, 0)
    corrections = A.new_zeros(len(grid), 1, len(A))
    system = transitions, corrections, C.expand(len(grid), 1, -1, -1), residuals.nan_to_num(0), mask

    def build_covariances(parameters: Tensor) -> tuple[Tensor, Tensor]:
        log_factors, mixing = parameters.split([len(initial_R), A.numel()])
        return transform_covariance(initial_Q, mixing), torch.maximum(initial_R * (2 * log_factors).exp(), floor)

    def compute_loss(parameters: Tensor) -> Tensor:
        Q, R = build_covariances(parameters)
        covariances = torch.where(is_start, prior_covariance, Q * ratios.roll(1, 0))
        return KalmanLikelihood.apply(covariances, R, *system) / mask.sum()

    parameters, loss = minimise_loss(compute_loss, len(initial_R) + A.numel(), _PARAMETER_BOUNDS)
    Q, R = build_covariances(parameters)
    return initial._replace(Q=Q.numpy(), R=R.numpy()) if np.isfinite(loss) else initial
