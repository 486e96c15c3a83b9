"""A batch of regression problems on one design."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from vebjax.model.design import Design
from vebjax.model.operators import Response
from vebjax.model.problem import Problem
from vebjax.numerics.arrays import as_inputs


@dataclass(frozen=True)
class Regression(Problem):
    """Gaussian responses, by their sufficient statistics."""

    design: Design
    xty: np.ndarray  # (responses, p)
    yty: np.ndarray
    n: float  # observations, less the rank of the covariates
    sigma2: np.ndarray | None  # None where it is to be estimated
    streams: np.ndarray  # with the seed, these give each response its random numbers
    inflation: np.ndarray | None = None  # what each row of XᵀX and Xᵀy was divided by, to allow for noisy LD

    def __len__(self) -> int:
        return len(self.yty)

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        sigma2 = None if self.sigma2 is None else self.sigma2[index]
        return replace(self, xty=self.xty[index], yty=self.yty[index], sigma2=sigma2, streams=self.streams[index])

    def rescaled(self, scale: np.ndarray) -> Self:
        """The problems for β·scale."""
        return self if (scale == 1).all() else replace(self, design=self.design.rescaled(scale), xty=self.xty / scale)

    @property
    def responses(self) -> Response:
        return Response(*as_inputs(self.xty, self.yty, np.full(len(self), float(self.n))))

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
        energy = energies.sum(axis=1)
        return energy / (self.yty[response] - 2 * beta @ self.xty[response] + 2 * energy)

    def least_squares_variance(self) -> np.ndarray:
        """Equation (12)."""
        coef, _, rank = self.design.least_squares(self.xty)
        return np.maximum(self.yty - np.sum(coef * self.xty, axis=1), 1e-15 * self.yty) / (self.n - rank)

    def null_log_likelihood(self, sigma2: np.ndarray | None = None) -> np.ndarray:
        (variance,) = as_inputs(self.null_variance if sigma2 is None else sigma2)
        return np.asarray(self.responses.null_log_likelihood(variance, np.log))
