"""Ridge regression and principal components."""

import numpy as np

DEFAULT_RIDGE = 1e-8


def fit_ridge_regression(regressors: np.ndarray, targets: np.ndarray, ridge: float = DEFAULT_RIDGE) -> np.ndarray:
    """Return the matrix W [K, J] that minimises `‖targets − regressors Wᵀ‖² / rows + ridge ‖W‖²`.

    `regressors` is [rows, J] and `targets` is [rows, K]. For `targets` [rows], W is [J].
    """
    row_count, regressor_count = regressors.shape
    gram = regressors.T @ regressors + ridge * row_count * np.eye(regressor_count)
    return np.linalg.solve(gram, regressors.T @ targets).T


def project_on_principal_components(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return centred `values` [rows, columns] or, if there are more columns, their `max_count` largest components."""
    if values.shape[1] <= max_count:
        return values
    _, directions = np.linalg.eigh(values.T @ values)
    return values @ directions[:, -max_count:] * (max_count / values.shape[1]) ** 0.5
