"""Effects that are fitted without shrinkage, by projecting them out of X and y."""

from typing import NamedTuple, Self

import numpy as np


class Covariates(NamedTuple):
    """Least squares on the covariates Z, the intercept's column first: all that prediction needs of them."""

    on_y: np.ndarray  # (responses, m)
    on_X: np.ndarray  # (m, p)
    root: np.ndarray  # (m, rank); root·rootᵀ is a generalised inverse of ZᵀZ


class Span(NamedTuple):
    """What the covariates Z span: an orthonormal `basis`, (n, rank), which is Z·root."""

    basis: np.ndarray
    root: np.ndarray

    @classmethod
    def of(cls, Z: np.ndarray, intercept: bool) -> Self:
        # Centring and scaling first keeps the rank decision free of the covariates' units and offsets.
        mixing = np.eye(Z.shape[1])
        if intercept:
            mixing[0, 1:] = -Z[:, 1:].mean(axis=0)
        norms = np.linalg.norm(Z @ mixing, axis=0)
        mixing /= np.where(norms > 1e-13 * np.linalg.norm(Z, axis=0), norms, np.inf)
        basis, values, right = np.linalg.svd(Z @ mixing, full_matrices=False)
        kept = values > 1e-10
        return cls(basis[:, kept], mixing @ right[kept].T / values[kept])

    def split(self, A: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residuals of A's columns, and their coefficients on Z. Rounding error alone becomes exactly zero."""
        along = self.basis.T @ A
        if not len(along):
            return A, self.root @ along
        rest = self.basis * -along if len(along) == 1 else self.basis @ -along
        rest += A
        rest[:, np.einsum("ij,ij->j", rest, rest) <= 1e-24 * np.sum(along**2, axis=0)] = 0
        return rest, self.root @ along
