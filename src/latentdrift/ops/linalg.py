"""Linear algebra on one small matrix for each particle.

Matrices are [B, N, I, J] and vectors [B, N, J]. A leading axis of length 1 is shared. Where a function allows it,
a matrix [B, N, I] is diagonal.
"""

import torch
from torch import Tensor

from latentdrift.backend import compute_cholesky, matvec, solve_triangular

__all__ = [
    "compute_cholesky",
    "compute_log_determinant",
    "compute_squared_norm",
    "convert_to_dense",
    "create_identity",
    "get_diagonal",
    "matmul",
    "matvec",
    "scale_matrix",
    "solve_cholesky",
    "solve_triangular",
]


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Either factor may be diagonal, but not both."""
    if left.ndim == 3:
        return right * left[..., None]
    return left * right[..., None, :] if right.ndim == 3 else left @ right


def solve_cholesky(lower_factor: Tensor, right_side: Tensor) -> Tensor:
    """Return `(L Lᵀ)⁻¹ right_side`."""
    return solve_triangular(lower_factor, solve_triangular(lower_factor, right_side), transposed=True)


def create_identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)[None, None]


def scale_matrix(matrix: Tensor, factor: Tensor) -> Tensor:
    """Multiply a matrix, which may be diagonal, by a factor [b, n, 1]."""
    return matrix * (factor if matrix.ndim == 3 else factor[..., None])


def convert_to_dense(matrix: Tensor) -> Tensor:
    return torch.diag_embed(matrix) if matrix.ndim == 3 else matrix


def get_diagonal(matrix: Tensor) -> Tensor:
    return matrix if matrix.ndim == 3 else matrix.diagonal(dim1=-2, dim2=-1)


def compute_log_determinant(triangular_matrix: Tensor) -> Tensor:
    """Return [b, n, 1]. The matrix may be diagonal."""
    return get_diagonal(triangular_matrix).log().sum(-1, keepdim=True)


def compute_squared_norm(vectors: Tensor) -> Tensor:
    """Return [b, n, 1]."""
    return vectors.square().sum(-1, keepdim=True)
