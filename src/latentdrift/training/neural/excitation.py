"""The range of a linear observer's states under inputs that its log may lack.

A few sines hardly move some states. Whitening would magnify those, and a perceptron that reads them would be far
outside its training range at any other frequency.
"""

import numpy as np
import torch
from torch import Tensor

from latentdrift.training.neural.observer import Observer
from latentdrift.training.windows import Grid

_HOLD_ROW_COUNT = 10  # the mean time between the changes of an input
_ROW_COUNT = 64  # after which the covariance is taken, so that it is finite for an integrator


def compute_excitation_covariance(linear: Observer, grid: Grid) -> Tensor:
    """Return the states' covariance [D, D] under independent random steps with the input variances of `grid`."""
    drift, state_count = linear.drift.matrix.double().numpy(force=True), linear.state_count
    input_variances, retention = grid.inputs.var(0), 1 - 1 / _HOLD_ROW_COUNT
    transition = np.diag(np.append(np.ones(state_count), np.full(len(input_variances), retention)))
    transition[:state_count] += drift
    covariance = np.diag(np.pad(input_variances, (state_count, 0))).astype(float)
    noise = (1 - retention**2) * covariance
    for _ in range(_ROW_COUNT):
        covariance = transition @ covariance @ transition.T + noise
    return torch.from_numpy(covariance[:state_count, :state_count])
