"""Linear algebra on small matrices, for which NumPy's checks cost more than the arithmetic.

The compiled functions are for other compiled code. The others call LAPACK directly.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from latentdrift.jit import inner_in_place, inner_sum

_MIN_ITERATIVE_SIZE = 48  # a full decomposition of a smaller matrix is as fast as subspace iteration
_ITERATION_COUNT = 3
_RESIDUAL_TOLERANCE = 1e-7


class Eigenpairs(NamedTuple):
    values: np.ndarray  # in descending order
    vectors: np.ndarray  # one in each column


@inner_in_place
def factorise_cholesky(matrix: np.ndarray) -> bool:
    """Overwrite the lower triangle of `matrix` with its Cholesky factor, and return whether it was positive definite.

    A pivot is raised to the level of the rounding error, so a semidefinite matrix has a factor too.
    """
    is_positive_definite = True
    for j in range(len(matrix)):
        pivot = matrix[j, j]
        for k in range(j):
            pivot -= matrix[j, k] ** 2
        is_positive_definite &= pivot > 0
        matrix[j, j] = np.sqrt(max(pivot, 1e-15 * abs(matrix[j, j]) + 1e-300))
        for i in range(j + 1, len(matrix)):
            total = matrix[i, j]
            for k in range(j):
                total -= matrix[i, k] * matrix[j, k]
            matrix[i, j] = total / matrix[j, j]
    return is_positive_definite


@inner_in_place
def substitute_forward(factor: np.ndarray, right_side: np.ndarray) -> None:
    """Overwrite `right_side` [n, m] with `factor⁻¹ right_side`. Only the lower triangle of `factor` is read."""
    for i in range(len(factor)):
        for k in range(i):
            coefficient = factor[i, k]
            for j in range(right_side.shape[1]):
                right_side[i, j] -= coefficient * right_side[k, j]
        inverse_pivot = 1 / factor[i, i]
        for j in range(right_side.shape[1]):
            right_side[i, j] *= inverse_pivot


@inner_sum
def solve_positive_definite(matrix: np.ndarray, right_side: np.ndarray) -> np.ndarray:
    """Return `matrix⁻¹ right_side` [n, m] for a symmetric positive definite `matrix`."""
    factor, solution = matrix.copy(), right_side.copy()
    factorise_cholesky(factor)
    substitute_forward(factor, solution)
    for i in range(len(factor) - 1, -1, -1):
        for j in range(solution.shape[1]):
            solution[i, j] /= factor[i, i]
        for k in range(i):
            coefficient = factor[i, k]
            for j in range(solution.shape[1]):
                solution[k, j] -= coefficient * solution[i, j]
    return solution


@inner_sum
def transpose_matrix(matrix: np.ndarray) -> np.ndarray:
    """Return a C-contiguous transpose. Numba compiles each function again for any other memory layout."""
    transposed = np.empty((matrix.shape[1], len(matrix)))
    for i in range(len(matrix)):
        for j in range(matrix.shape[1]):
            transposed[j, i] = matrix[i, j]
    return transposed


@inner_sum
def transform_covariance(linear_map: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return `linear_map covariance linear_mapᵀ`."""
    return linear_map @ covariance @ transpose_matrix(linear_map)


@inner_sum
def copy_block(matrix: np.ndarray, row: int, column: int, row_count: int, column_count: int) -> np.ndarray:
    """Return the block of `matrix` whose first entry is at (`row`, `column`)."""
    block = np.empty((row_count, column_count))
    for i in range(row_count):
        source = matrix[row + i, column:]  # an index with an offset could be negative, which prevents vectorisation
        for j in range(column_count):
            block[i, j] = source[j]
    return block


@inner_in_place
def add_block(matrix: np.ndarray, row: int, column: int, block: np.ndarray, factor: float) -> None:
    """Add `factor · block` to `matrix`, with its first entry at (`row`, `column`)."""
    for i in range(len(block)):
        target = matrix[row + i, column:]
        for j in range(block.shape[1]):
            target[j] += factor * block[i, j]


@inner_sum
def add_to_rows(matrix: np.ndarray, vector: np.ndarray, factor: float) -> np.ndarray:
    """Return `matrix + factor · vector`. A loop compiles faster than NumPy's broadcasting."""
    result = np.empty(matrix.shape)
    for i in range(len(matrix)):
        for j in range(len(vector)):
            result[i, j] = matrix[i, j] + factor * vector[j]
    return result


@inner_in_place
def add_to_diagonal(matrix: np.ndarray, value: float) -> None:
    for i in range(len(matrix)):
        matrix[i, i] += value


@inner_in_place
def compute_trace(matrix: np.ndarray) -> float:
    trace = 0.0
    for i in range(len(matrix)):
        trace += matrix[i, i]
    return trace


@inner_sum
def compute_quadratic_forms(matrix: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return `vᵀ matrix v` for each column v of `vectors`."""
    products, forms = matrix @ vectors, np.zeros(vectors.shape[1])
    for i in range(len(vectors)):
        for j in range(len(forms)):
            forms[j] += products[i, j] * vectors[i, j]
    return forms


def compute_spectral_radius(matrix: np.ndarray) -> float:
    real_parts, imaginary_parts, *_, status = lapack.dgeev(matrix, False, False)  # no eigenvectors
    _check_status(status)
    return max(np.hypot(real_parts, imaginary_parts).tolist())


def compute_eigenpairs(symmetric_matrix: np.ndarray) -> Eigenpairs:
    values, vectors, status = lapack.dsyevd(symmetric_matrix)
    _check_status(status)
    return Eigenpairs(values[::-1].copy(), vectors[:, ::-1].copy())


def is_positive_definite(matrix: np.ndarray) -> bool:
    _, status = lapack.dpotrf(matrix, clean=False)
    return not status


def compute_eigenpairs_above(matrix: np.ndarray, threshold_matrix: np.ndarray) -> Eigenpairs:
    """Return at least the eigenpairs (λ, v) of `matrix` with `λ > vᵀ threshold_matrix v`.

    Subspace iteration finds a few dominant pairs. If they cannot be proved complete, all pairs are returned.
    """
    if len(matrix) >= _MIN_ITERATIVE_SIZE and threshold_matrix.trace() > 0:
        basis = matrix[:, ::8]
        for _ in range(_ITERATION_COUNT):
            reflectors, reflector_scales, *_ = lapack.dgeqrf(matrix @ (matrix @ basis))
            basis = lapack.dorgqr(reflectors, reflector_scales)[0]
        values, rotation = compute_eigenpairs(basis.T @ matrix @ basis)
        vectors = basis @ rotation
        is_above = values > (threshold_matrix @ vectors * vectors).sum(0)
        values, vectors = values[is_above], vectors[:, is_above].copy()
        residuals = np.abs(matrix @ vectors - vectors * values)
        has_converged = len(values) > 0 and (residuals <= _RESIDUAL_TOLERANCE * values).all()
        # After these pairs are deflated, no other direction may exceed the threshold.
        if has_converged and is_positive_definite(threshold_matrix - matrix + vectors * (1e3 * values) @ vectors.T):
            return Eigenpairs(values, vectors)
    return compute_eigenpairs(matrix)


def _check_status(status: int) -> None:
    if status:
        raise np.linalg.LinAlgError(f"a matrix is singular or not finite (LAPACK status {status})")
