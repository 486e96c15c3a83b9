"""A batch of regression problems on one design, and the covariates that were projected out of them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from vebjax.model.design import Design
from vebjax.model.operators import Response


@dataclass(frozen=True)
class Regression:
    design: Design
    xty: np.ndarray  # (responses, p)
    yty: np.ndarray
    n: float  # observations, less the rank of the covariates
    sigma2: np.ndarray | None  # None where it is to be estimated
    streams: np.ndarray  # with the seed, these give each response its random numbers
    inflation: np.ndarray | None = None  # what each row of XᵀX and Xᵀy was divided by, to allow for noisy LD

    def __len__(self) -> int:
        return len(self.yty)

    def __getitem__(self, index: Any) -> "Regression":
        sigma2 = None if self.sigma2 is None else self.sigma2[index]
        return replace(self, xty=self.xty[index], yty=self.yty[index], sigma2=sigma2, streams=self.streams[index])

    def rescaled(self, scale: np.ndarray) -> "Regression":
        """The problems for β·scale."""
        return self if (scale == 1).all() else replace(self, design=self.design.rescaled(scale), xty=self.xty / scale)

    @property
    def responses(self) -> Response:
        return Response(self.xty, self.yty, np.full(len(self), float(self.n)))

    @cached_property
    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        """Over the columns, the sums of Xᵀy and of what each would explain alone."""
        return self.xty.sum(axis=1), np.einsum("rj,rj,j->r", self.xty, self.xty, self.design.inverse_norms**2)

    def fields(self, sigma2: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Equation (3). Responses with one σ² share a single row of d."""
        distinct = sigma2[:1] if (sigma2 == sigma2[0]).all() else sigma2
        return self.xty / distinct[:, None], np.broadcast_to(self.design.diagonal / distinct[:, None], self.xty.shape)

    @property
    def null_variance(self) -> np.ndarray:
        """σ² as given, or its best value if β = 0."""
        return self.yty / self.n if self.sigma2 is None else self.sigma2

    @property
    def has_residuals(self) -> bool:
        """Whether least squares leaves enough degrees of freedom for equation (12)."""
        return bool(self.n - np.count_nonzero(self.design.diagonal) >= 1)

    def share_explained(self, response: int, energies: np.ndarray, beta: np.ndarray) -> np.ndarray:
        """‖Xβ‖² / (‖Xβ‖² + ‖y − Xβ‖²) for each row of `beta`. `energies` holds the terms βⱼ(XᵀXβ)ⱼ."""
        if self.inflation is not None:
            return energies @ self.inflation / self.yty[response]
        energy = energies.sum(axis=1)
        return energy / (self.yty[response] - 2 * beta @ self.xty[response] + 2 * energy)

    def least_squares_variance(self) -> np.ndarray:
        """Equation (12)."""
        coef, _, rank = self.design.least_squares(self.xty)
        return np.maximum(self.yty - np.sum(coef * self.xty, axis=1), 1e-15 * self.yty) / (self.n - rank)

    def null_log_likelihood(self, sigma2: np.ndarray | None = None) -> np.ndarray:
        return self.responses.null_log_likelihood(self.null_variance if sigma2 is None else sigma2, np.log)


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
