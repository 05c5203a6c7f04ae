"""Find the directions along which a nonlinear model's state must be free to leave its training range.

The state is bounded, since a perceptron may be unstable beyond that range. But an integrating plant's position can
take any value, and its dynamics do not depend on it.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from latentdrift.ops.network import Network

# In units of the largest deviation of a training state from their mean, along the direction.
_AXIS_LENGTH, _TEST_DISPLACEMENT = 1.5, 3.0
_MAX_RATE_CHANGE = 0.5  # under the test displacement, relative to the root mean square of the rates
_MIN_RELATIVE_VARIANCE = 1e-10  # below it, the states are collinear


@torch.no_grad()
def find_integrator_axes(drift: Network, points: Tensor) -> Tensor | None:
    """Return a model's `integrator_axes`, from its standardised training `points` [rows, D + taps]."""
    state_count, linearisation = len(drift.bias), drift.compute_jacobian(points)
    deviations = points[:, :state_count] - points[:, :state_count].mean(0)
    variances, principal_axes = torch.linalg.eigh(deviations.T @ deviations)
    if not variances[0] > _MIN_RELATIVE_VARIANCE * variances[-1]:
        return None
    whitening, inverse = (principal_axes / variances.sqrt()).T, principal_axes * variances.sqrt()
    jacobian = (whitening @ linearisation.input_jacobian[..., :state_count] @ inverse).flatten(0, 1)
    rates, axes = linearisation.value @ whitening.T, []
    for direction in torch.linalg.eigh(jacobian.T @ jacobian).eigenvectors.T:
        extent = (deviations @ whitening.T @ direction).abs().amax()
        shift = pad(_TEST_DISPLACEMENT * extent * inverse @ direction, (0, points.shape[1] - state_count))
        changes = drift.forward_standardised(torch.stack([points + shift, points - shift])) @ whitening.T - rates
        # The direction's own rate is tested too, since the rates of fast states would hide a slow stable mode.
        own_ratio = _compute_rms(changes @ direction) / _compute_rms(rates @ direction)
        if max(_compute_rms(changes) / _compute_rms(rates), own_ratio) < _MAX_RATE_CHANGE:
            length = _AXIS_LENGTH * extent
            axes.append(torch.stack([length * inverse @ direction, direction @ whitening / length]))
    return torch.stack(axes, 1) if axes else None


def _compute_rms(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()
