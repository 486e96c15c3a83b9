"""Effects that are fitted without shrinkage, by projecting them out of X and y."""

from typing import NamedTuple

import numpy as np


class Covariates(NamedTuple):
    """Least squares on the covariates Z, the intercept's column first: all that prediction needs of them."""

    on_y: np.ndarray  # (responses, m)
    on_X: np.ndarray  # (m, p)
    root: np.ndarray  # (m, rank); root·rootᵀ is a generalised inverse of ZᵀZ


def project_out(
    Z: np.ndarray, X: np.ndarray, Y: np.ndarray, intercept: bool
) -> tuple[np.ndarray, np.ndarray, Covariates]:
    """The residuals of X and of the rows of Y on Z. Those left with rounding error alone become exactly zero."""
    # Centring and scaling first keeps the rank decision free of the covariates' units and offsets.
    mixing = np.eye(Z.shape[1])
    if intercept:
        mixing[0, 1:] = -Z[:, 1:].mean(axis=0)
    norms = np.linalg.norm(Z @ mixing, axis=0)
    mixing /= np.where(norms > 1e-13 * np.linalg.norm(Z, axis=0), norms, np.inf)
    basis, values, right = np.linalg.svd(Z @ mixing, full_matrices=False)
    kept = values > 1e-10
    basis, root = basis[:, kept], mixing @ right[kept].T / values[kept]

    def residuals(A: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        along = basis.T @ A
        if not kept.any():
            return A, root @ along
        rest = basis * -along if len(along) == 1 else basis @ -along
        rest += A
        rest[:, np.einsum("ij,ij->j", rest, rest) <= 1e-24 * np.sum(along**2, axis=0)] = 0
        return rest, root @ along

    (X, on_X), (Y, on_y) = residuals(X), residuals(Y.T)
    return X, Y.T, Covariates(on_y.T, on_X, root)
