"""Random designs with entries of variance 1/n, as in arXiv 2601.16842, or the user's own matrix."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vebjax.io import validation as check

# Arrays of the result's size that are alive at once, for the check on memory.
_MATRIX_COPIES = 3  # the draws, their correlated form, and that rescaled
_FACTOR_COPIES = 5  # those, the upper triangle and the diagonal


class RandomDesign:
    """A law for the design matrix. A subclass gives `matrix`."""

    def matrix(self, random: np.random.Generator, n: int, p: int) -> np.ndarray:
        """One draw of X, (n, p)."""
        raise NotImplementedError

    def factor(self, random: np.random.Generator, n: int, p: int) -> np.ndarray:
        """A matrix of min(n, p) rows with the same law of XᵀX, which is all that a replication needs."""
        X = self.matrix(random, n, p)
        return np.asarray(np.linalg.qr(X, mode="r")) if n > p else X


@dataclass(frozen=True)
class Gaussian(RandomDesign):
    """Independent normal entries, of variance 1/n."""

    def _correlate(self, independent: np.ndarray) -> np.ndarray:
        return independent

    def matrix(self, random: np.random.Generator, n: int, p: int) -> np.ndarray:
        check.require_memory(_MATRIX_COPIES * n * p, f"a design of {n} × {p}")
        return self._correlate(random.standard_normal((n, p))) / np.sqrt(n)

    def factor(self, random: np.random.Generator, n: int, p: int) -> np.ndarray:
        if n <= p:
            return self.matrix(random, n, p)
        check.require_memory(_FACTOR_COPIES * p * p, f"a design of {p} columns")
        # Bartlett's decomposition of a Wishart matrix: the cost does not depend on n.
        triangle = np.triu(random.standard_normal((p, p)), 1)
        triangle += np.diag(np.sqrt(random.chisquare(n - np.arange(p))))
        return self._correlate(triangle) / np.sqrt(n)


@dataclass(frozen=True)
class Autoregressive(Gaussian):
    """Normal rows in which columns i and j have correlation rho^|i − j|.

    Args:
        rho: The correlation of neighbouring columns, strictly between −1 and 1.
    """

    rho: float

    def __post_init__(self) -> None:
        if not -1 < self.rho < 1:
            raise ValueError(f"rho must lie strictly between −1 and 1, got {self.rho}")

    def _correlate(self, independent: np.ndarray) -> np.ndarray:
        columns = independent.T.copy()
        for j in range(1, len(columns)):
            columns[j] = self.rho * columns[j - 1] + np.sqrt(1 - self.rho**2) * columns[j]
        return columns.T


@dataclass(frozen=True)
class Rademacher(RandomDesign):
    """Independent entries of ±1/√n."""

    def matrix(self, random: np.random.Generator, n: int, p: int) -> np.ndarray:
        check.require_memory(_MATRIX_COPIES * n * p, f"a design of {n} × {p}")
        return (2.0 * random.integers(2, size=(n, p), dtype=np.int8) - 1) / np.sqrt(n)


class Matrix(RandomDesign):
    """The user's own design, used as it is in every replication.

    Args:
        X: (n, p), finite. It is neither centred nor rescaled.
    """

    def __init__(self, X: Any) -> None:
        self.X = check.finite("X", X, (2,), copies=_MATRIX_COPIES)

    def matrix(self, random: np.random.Generator, n: int, p: int) -> np.ndarray:
        if (n, p) != self.X.shape:
            raise ValueError(f"the design has shape {self.X.shape}, but the size asked for is {(n, p)}")
        return self.X


def as_design(design: Any) -> RandomDesign:
    """From a design, its class or a matrix. None means `Gaussian`."""
    if isinstance(design, type) and issubclass(design, RandomDesign):
        return design()
    if design is None:
        return Gaussian()
    return design if isinstance(design, RandomDesign) else Matrix(design)
