"""The geometry of one update, in whitened coordinates.

Write the next state as `m + L z` with `L Lᵀ = Q Δt`, so that z ~ N(0, I), and scale the sensors so that their
noise is N(0, I) too. The decoder's Jacobian becomes `G = R^(−1/2) H L`. No inverse of Q is needed, and a missing
sensor is a zero row of G.
"""

from torch import Tensor

from latentdrift.backend import cache_invariants
from latentdrift.distributions import ObservationWhitening
from latentdrift.ops.linalg import (
    compute_cholesky,
    compute_log_determinant,
    compute_squared_norm,
    create_identity,
    matmul,
    matvec,
    solve_cholesky,
    solve_triangular,
)


class Projection:
    """Solves for the posterior mean and covariance of z, in the smaller of the state and sensor dimensions."""

    def __init__(
        self, whitening: ObservationWhitening, jacobian: Tensor, cholesky_factor: Tensor, ridge: Tensor | None = None
    ) -> None:
        """`cholesky_factor` is L, and `ridge` [b, 1, 1] is τ Δt, where None stands for 1."""
        self.whitening = whitening
        with cache_invariants(whitening.matrix):
            self.G = matmul(matmul(whitening.matrix, jacobian), cholesky_factor)
            self._is_in_sensor_space = self.G.shape[2] < self.G.shape[3]
            gram = self.G @ self.G.mT if self._is_in_sensor_space else self.G.mT @ self.G
            self._identity = create_identity(gram.shape[-1], gram)
            self._factor = self._ridge_factor = compute_cholesky(gram + self._identity)
            if ridge is not None:
                self._ridge_factor = compute_cholesky(gram + ridge[..., None] * self._identity)
            self.log_determinant = -compute_log_determinant(self._factor)  # of `transform_noise`

    def compute_shift(self, innovation: Tensor) -> Tensor:
        """Return the mean of z under the projected drift, `Gᵀ (G Gᵀ + τΔt I)⁻¹ R^(−1/2) innovation`."""
        whitened = self.whitening.whiten_residuals(innovation)
        if self._is_in_sensor_space:
            return matvec(self.G.mT, solve_cholesky(self._ridge_factor, whitened))
        return solve_cholesky(self._ridge_factor, matvec(self.G.mT, whitened))

    def transform_noise(self, noise: Tensor) -> Tensor:
        """Map N(0, I) to the posterior's N(0, (I + Gᵀ G)⁻¹), for vectors or the columns of a matrix."""
        if not self._is_in_sensor_space:
            return solve_triangular(self._factor, noise, transposed=True)
        # With F Fᵀ = I + G Gᵀ, the matrix I − Gᵀ F⁻ᵀ (F + I)⁻¹ G is a square root of (I + Gᵀ G)⁻¹.
        multiply = matvec if noise.ndim == 3 else matmul
        projected = solve_triangular(self._factor + self._identity, multiply(self.G, noise))
        return noise + multiply(-self.G.mT, solve_triangular(self._factor, projected, transposed=True))

    def compute_log_prob(self, innovation: Tensor) -> Tensor:
        """Return the log-density of an innovation, whose covariance is `H Q Δt Hᵀ + R`. The ridge must be 1."""
        whitened = self.whitening.whiten_residuals(innovation)
        if self._is_in_sensor_space:
            squared_distance = compute_squared_norm(solve_triangular(self._factor, whitened))
        else:
            shift = self.compute_shift(innovation)
            squared_distance = compute_squared_norm(whitened + matvec(-self.G, shift)) + compute_squared_norm(shift)
        return self.whitening.log_normaliser + self.log_determinant + -0.5 * squared_distance
