"""Linear algebra primitives on one small matrix for each particle: LAPACK when eager, unrolled when traced.

Matrices are [B, N, I, J] and vectors [B, N, J]. A leading axis of length 1 is shared.
"""

import math

import torch
from torch import Tensor

from latentdrift.backend.primitives import is_traced


def matvec(matrix: Tensor, vectors: Tensor) -> Tensor:
    """A matrix [B, N, I] is diagonal."""
    if matrix.ndim == 3:
        return matrix * vectors
    if matrix.shape[1] > 1 or is_traced(matrix, vectors):
        return (matrix @ vectors[..., None])[..., 0]
    return vectors @ matrix[:, 0].mT


def compute_cholesky(covariance: Tensor) -> Tensor:
    """Return the lower factor of a matrix that may be diagonal [B, N, I]. If it is singular, some columns are zero."""
    if covariance.ndim == 3 and covariance.requires_grad:  # the derivative of sqrt at 0 would make others NaN
        return torch.where(covariance == 0, 1, covariance).sqrt() * (covariance != 0)
    if covariance.ndim == 3:
        return covariance.sqrt()
    if not is_traced(covariance):
        factor, error_codes = torch.linalg.cholesky_ex(covariance)
        if not error_codes.any():
            return factor
    epsilon, factor = torch.finfo(covariance.dtype).eps, covariance[..., :0]
    for j in range(covariance.shape[-1]):
        column = covariance[..., j:, j] + matvec(factor[..., j:, :], -factor[..., j, :])
        pivot = column[..., :1]
        is_singular = pivot <= epsilon * covariance[..., j, j : j + 1]
        column = column * torch.where(is_singular, math.inf, pivot).rsqrt()
        column = torch.cat([torch.zeros_like(covariance[..., :j, j]), column], -1)
        factor = torch.cat([factor, column[..., None]], -1)
    return factor


def solve_triangular(lower_factor: Tensor, right_side: Tensor, *, transposed: bool = False) -> Tensor:
    """Return `L⁻¹ right_side`, or `L⁻ᵀ right_side`, for vectors or matrices."""
    matrix, is_eager = lower_factor.mT if transposed else lower_factor, not is_traced(lower_factor, right_side)
    if right_side.ndim == 3 and is_eager and matrix.shape[1] == 1:  # the particles are the columns
        return torch.linalg.solve_triangular(matrix[:, 0], right_side.mT, upper=transposed).mT
    if right_side.ndim == 3:
        return solve_triangular(lower_factor, right_side[..., None], transposed=transposed)[..., 0]
    if is_eager:
        return torch.linalg.solve_triangular(matrix, right_side, upper=transposed)
    size, solution = right_side.shape[-2], right_side[..., :0, :]
    for i in reversed(range(size)) if transposed else range(size):
        row = matrix[..., i : i + 1, :]
        off_diagonal = row[..., i + 1 :] if transposed else row[..., :i]
        entry = (right_side[..., i : i + 1, :] - off_diagonal @ solution) / row[..., i : i + 1]
        solution = torch.cat([entry, solution] if transposed else [solution, entry], -2)
    return solution
