"""Take a fraction r of a learned step `x + Δ(x)`, by an exponential Runge–Kutta method of second order.

With J the mean Jacobian of Δ and `A = I + J`, the linear part advances exactly, by `φ₁(r) = (Aʳ − I) J⁻¹`. The
remainder `Δ(x) − J x` is taken to change at a constant rate along the step, which `φ₂(r) = (φ₁(r) − r I) J⁻¹`
integrates. At r = 1, φ₁ is I and φ₂ is 0, so the learned step is unchanged.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from latentdrift.backend import matvec

STEP_POLYNOMIAL_DEGREE = 4
_MAX_STEP_RATIO = 1.5  # a filter crosses a longer interval in several steps
_FITTED_STEP_RATIOS = np.linspace(0.1, _MAX_STEP_RATIO, 29)[:, None]
_STAGE_RATIO = 0.5  # of the point at which the remainder is evaluated again
_MIN_RATE = 1e-5  # a slower mode has the same φ₁ and φ₂ within this tolerance, and would lose digits


class NonlinearCorrection(nn.Module):
    """The term of φ₂, which a linear drift does not need."""

    mean_jacobian: Tensor
    stage_matrix: Tensor  # φ₁ at `_STAGE_RATIO`
    coefficients: Tensor  # of `φ₂(r) / r`, for `evaluate_step_polynomial`

    def __init__(self, state_count: int) -> None:
        super().__init__()
        self.register_buffer("mean_jacobian", torch.zeros(state_count, state_count))
        self.register_buffer("stage_matrix", torch.zeros(state_count, state_count))
        self.register_buffer("coefficients", torch.zeros(STEP_POLYNOMIAL_DEGREE, state_count, state_count))

    @classmethod
    def build_from_jacobian(cls, mean_jacobian: np.ndarray) -> NonlinearCorrection:
        correction = cls(len(mean_jacobian))
        correction.mean_jacobian = torch.tensor(mean_jacobian)
        correction.coefficients = fit_step_coefficients(mean_jacobian, order=2)
        stage_ratio, identity = torch.tensor([_STAGE_RATIO]).double(), torch.eye(len(mean_jacobian))
        polynomial = evaluate_step_polynomial(fit_step_coefficients(mean_jacobian), stage_ratio)
        correction.stage_matrix = _STAGE_RATIO * (identity + polynomial)
        return correction

    def forward(self, drift: Callable[[Tensor], Tensor], x: Tensor, rate: Tensor, dt: float, ratio: Tensor) -> Tensor:
        """Return the change in the mean rate over `ratio` model steps of length `dt`. `rate` is `drift(x)`."""
        stage_rate = linear(rate, self.stage_matrix)
        remainder_change = drift(x + dt * stage_rate) - rate - linear(stage_rate, self.mean_jacobian)
        return matvec(evaluate_step_polynomial(self.coefficients, ratio) / _STAGE_RATIO, remainder_change)

    def differentiate_by_rate(self, jacobians: Tensor, ratio: Tensor) -> Tensor:
        """Return the matrices by which `forward` multiplies `rate`, where the step has the local `jacobians`."""
        polynomial = evaluate_step_polynomial(self.coefficients, ratio) / _STAGE_RATIO
        return polynomial @ (jacobians - self.mean_jacobian) @ self.stage_matrix


def evaluate_step_polynomial(coefficients: Tensor, step_ratio: Tensor) -> Tensor:
    """Return [..., D, D] for `step_ratio` [..., 1]. `coefficients` multiply the powers 1, 2, … of `step_ratio − 1`."""
    offset = (step_ratio.clamp(max=_MAX_STEP_RATIO) - 1)[..., None]
    *lower_coefficients, polynomial = coefficients
    for coefficient in reversed(lower_coefficients):
        polynomial = polynomial * offset + coefficient
    return polynomial * offset


def fit_step_coefficients(mean_jacobian: np.ndarray, order: int = 1) -> Tensor:
    """Return the coefficients [degree, D, D] of `φ₁(r) / r − I`, or with `order=2` those of `φ₂(r) / r`.

    Each mode is fitted by least squares. For a negative eigenvalue of A the real part is taken, which keeps it stable.
    """
    rates, modes = np.linalg.eig(mean_jacobian.astype(complex))
    ratios, divisors = _FITTED_STEP_RATIOS, np.where(np.abs(rates) < _MIN_RATE, -_MIN_RATE, rates)
    second_order_terms = (((1 + divisors) ** ratios - 1) / divisors - ratios) / divisors
    basis = ratios * (ratios - 1) ** np.arange(1, STEP_POLYNOMIAL_DEGREE + 1)
    modal_coefficients = np.linalg.pinv(basis) @ (second_order_terms * rates ** (2 - order))
    return torch.tensor((modes * modal_coefficients[:, None, :] @ np.linalg.pinv(modes)).real)
