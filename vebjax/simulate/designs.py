"""Random designs with entries of variance 1/n, as in the paper, or the user's own matrix."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vebjax.io import validation as check


class RandomDesign:
    def matrix(self, random: np.random.Generator, n: int, p: int) -> np.ndarray:
        raise NotImplementedError

    def factor(self, random: np.random.Generator, n: int, p: int) -> np.ndarray:
        """A matrix of min(n, p) rows with the same law of XᵀX, which is all that a replication needs."""
        X = self.matrix(random, n, p)
        return np.asarray(np.linalg.qr(X, mode="r")) if n > p else X


@dataclass(frozen=True)
class Gaussian(RandomDesign):
    """Independent normal entries."""

    def _correlate(self, independent: np.ndarray) -> np.ndarray:
        return independent

    def matrix(self, random: np.random.Generator, n: int, p: int) -> np.ndarray:
        check.require_memory(3 * n * p, f"a design of {n} × {p}")
        return self._correlate(random.standard_normal((n, p))) / np.sqrt(n)

    def factor(self, random: np.random.Generator, n: int, p: int) -> np.ndarray:
        if n <= p:
            return self.matrix(random, n, p)
        check.require_memory(5 * p * p, f"a design of {p} columns")
        # Bartlett's decomposition of a Wishart matrix: the cost does not depend on n.
        triangle = np.triu(random.standard_normal((p, p)), 1) + np.diag(np.sqrt(random.chisquare(n - np.arange(p))))
        return self._correlate(triangle) / np.sqrt(n)


@dataclass(frozen=True)
class Autoregressive(Gaussian):
    """Normal rows in which columns i and j have correlation rho^|i − j|."""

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
    """Independent random signs."""

    def matrix(self, random: np.random.Generator, n: int, p: int) -> np.ndarray:
        check.require_memory(3 * n * p, f"a design of {n} × {p}")
        return (2.0 * random.integers(2, size=(n, p), dtype=np.int8) - 1) / np.sqrt(n)


class Matrix(RandomDesign):
    """The user's own X, used as it is."""

    def __init__(self, X: Any) -> None:
        self.X = check.finite("X", X, (2,), copies=3)

    def matrix(self, random: np.random.Generator, n: int, p: int) -> np.ndarray:
        if (n, p) != self.X.shape:
            raise ValueError(f"the design has shape {self.X.shape}, but the size asked for is {(n, p)}")
        return self.X


def as_design(design: Any) -> RandomDesign:
    if isinstance(design, type) and issubclass(design, RandomDesign):
        return design()
    return Gaussian() if design is None else design if isinstance(design, RandomDesign) else Matrix(design)
