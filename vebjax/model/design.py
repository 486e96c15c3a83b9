"""The contract of a design, and what follows from it. Each factorisation is made once, when first needed."""

import abc
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from vebjax.io.validation import require_memory
from vebjax.model.correlations import LiveCorrelations, Strip
from vebjax.model.operators import BLOCK, Neighbours, Operator
from vebjax.model.resolvents import Spectrum
from vebjax.numerics.arrays import as_inputs

NEIGHBOURS = 6  # kept for each column; the sampler offers a swap with one of them a sweep
NEAR = 0.5  # the least correlation at which two columns are offered swaps
# For a design's own random numbers. Data simulated from the same seed would follow them, so it is not a usual one.
OWN_SEED = 0x9E3779B97F4A7C15


class Coupling(NamedTuple):
    """For each row of XᵀX, off the diagonal: the sums of the entries, their squares, and squared correlations."""

    total: np.ndarray
    square: np.ndarray
    correlation_square: np.ndarray


class LeastSquares(NamedTuple):
    coef: np.ndarray  # (responses, p)
    inverse_diagonal: np.ndarray
    rank: int


def padded(size: int) -> int:
    """Round up by at most an eighth, so that cross-validation folds share compiled code."""
    step = max(1 << max(size.bit_length() - 4, 0), 16)
    return -(-size // step) * step


def in_whole_blocks(p: int) -> int:
    """The number of columns that the sampler works on: one short block, or several full ones."""
    return padded(p) if padded(p) < 2 * BLOCK else -(-padded(p) // BLOCK) * BLOCK


class Design(abc.ABC):
    """The matrix X of a regression, on the host.

    A kind of design sets `diagonal` and gives the abstract members. `gibbs` needs no more than those. `gram`, and the
    spectrum and least squares that rest on it, may refuse a design that is too large.
    """

    HAS_CHEAP_UPDATES = False  # whether changing one coefficient touches only a few others
    diagonal: np.ndarray  # (p,): each column's squared length

    @abc.abstractmethod
    def times(self, vectors: np.ndarray) -> np.ndarray:
        """Each row of `vectors`, (m, p), multiplied by XᵀX."""

    @abc.abstractmethod
    def strips(self) -> Iterator[Strip]:
        """Every non-zero entry of XᵀX, a few rows at a time and in order."""

    @abc.abstractmethod
    def operator(self, passes: float = np.inf) -> Operator:
        """The traceable form that is cheapest for so many sweeps over the coordinates."""

    @abc.abstractmethod
    def blocked(self, dtype: type) -> Operator:
        """The sampler's operator, in that precision, with columns of zeros added up to `in_whole_blocks(p)`."""

    @abc.abstractmethod
    def rescaled(self, scale: np.ndarray) -> Self:
        """With each column divided by its entry of `scale`, (p,)."""

    @property
    @abc.abstractmethod
    def gram(self) -> np.ndarray:
        """XᵀX in full."""

    @property
    def p(self) -> int:
        return len(self.diagonal)

    def energies(self, vectors: np.ndarray) -> np.ndarray:
        """‖Xβ‖² for each row of `vectors`, (m, p). That may take one pass where `times` takes two."""
        return np.sum(vectors * self.times(vectors), axis=1)

    @cached_property
    def inverse_norms(self) -> np.ndarray:
        """One over each column's length, or 0 for a column of zeros."""
        return np.divide(1, np.sqrt(self.diagonal), out=np.zeros(self.p), where=self.diagonal > 0)

    @property
    def correlations(self) -> LiveCorrelations:
        return LiveCorrelations(self.strips, self.inverse_norms)

    @cached_property
    def coupling(self) -> Coupling:
        return self._coupling()

    def _coupling(self) -> Coupling:
        totals, squares, weighted = np.zeros((3, self.p))
        weights = self.inverse_norms**2
        for strip in self.strips():
            entry_squares = strip.entries.astype(float) ** 2
            totals[strip.rows] = strip.entries.sum(axis=1, dtype=float)
            squares[strip.rows] = entry_squares.sum(axis=1)
            weighted[strip.rows] = entry_squares @ weights[strip.columns]
        return Coupling(
            total=totals - self.diagonal,
            square=np.maximum(squares - self.diagonal**2, 0),
            correlation_square=np.maximum(weighted - self.diagonal, 0) * weights,
        )

    @cached_property
    def overlap(self) -> np.ndarray:
        """(p,): `coupling.correlation_square`, or a rougher estimate of it where that is cheaper."""
        return self._overlap()

    def _overlap(self) -> np.ndarray:
        return self.coupling.correlation_square

    @cached_property
    def nearest(self) -> Neighbours:
        """The most correlated other columns, in falling order, however weak the correlation."""
        return self._nearest()

    def _nearest(self) -> Neighbours:
        index = np.zeros((NEIGHBOURS, self.p), np.int32)
        cross = np.zeros((NEIGHBOURS, self.p))
        for strip in self.strips():
            here = np.arange(len(strip.entries))
            strength = np.abs(strip.entries * self.inverse_norms[strip.columns])
            strength[here, here + strip.top - strip.left] = 0
            for rank in range(NEIGHBOURS):
                best = strength.argmax(axis=1)
                index[rank, strip.rows] = strip.left + best
                cross[rank, strip.rows] = np.where(strength[here, best] > 0, strip.entries[here, best], 0)
                strength[here, best] = 0
        return Neighbours(*as_inputs(index, cross))

    @cached_property
    def nearest_correlations(self) -> np.ndarray:
        return np.abs(self.nearest.cross) * self.inverse_norms * self.inverse_norms[self.nearest.index]

    @cached_property
    def neighbours(self) -> Neighbours | None:
        """Those near enough to swap with. A column that has few goes through them again."""
        counts = np.sum(self.nearest_correlations > NEAR, axis=0)
        if not counts.any():
            return None
        own = np.arange(self.p, dtype=np.int32)
        ranks = np.arange(NEIGHBOURS)[:, None] % np.maximum(counts, 1)
        index, cross = (table[ranks, own] for table in self.nearest)
        return Neighbours(*as_inputs(np.where(counts > 0, index, own), np.asarray(cross)))

    @cached_property
    def twins(self) -> np.ndarray:
        """For each column, the first one that is identical to it."""
        index, cross = self.nearest
        distance = self.diagonal + self.diagonal[index] - 2 * cross
        same = (distance <= 1e-12 * self.diagonal) & (cross > 0)
        first = np.where(same, index, self.p).min(axis=0).clip(max=np.arange(self.p))
        while (first[first] != first).any():
            first = first[first]
        return first

    @property
    def spectrum_size(self) -> int:
        """The side of the matrix that `spectrum` must decompose."""
        return self.p

    @cached_property
    def spectrum(self) -> Spectrum:
        return self._spectrum()

    def _spectrum(self) -> Spectrum:
        require_memory(5 * self.p**2, f"the eigendecomposition of {self.p} columns")
        values, vectors = np.linalg.eigh(self.gram)
        return Spectrum.of(*as_inputs(vectors, np.where(values > 1e-14 * values[-1], values, 0)))

    @property
    def condition_number(self) -> float:
        """Of the correlations between the columns that vary."""
        used = self.diagonal > 0
        values = np.linalg.eigvalsh(self.correlation_matrix()[np.ix_(used, used)])
        return values[-1] / max(values[0], 1e-16)

    def factor(self, rank: float) -> np.ndarray:
        """F with orthogonal rows and FᵀF = XᵀX, for a design of at most that rank."""
        top = np.argsort(-self.spectrum.values)[: padded(int(rank))]
        return np.ascontiguousarray((self.spectrum.vectors[:, top] * np.sqrt(self.spectrum.values[top])).T)

    def correlation_matrix(self) -> np.ndarray:
        return self.gram * self.inverse_norms * self.inverse_norms[:, None]

    @cached_property
    def _whitener(self) -> np.ndarray:
        """W with WᵀW a generalised inverse of XᵀX, and as many rows as the design has rank."""
        from scipy.linalg import lapack

        require_memory(4 * self.p**2, f"least squares on {self.p} columns")
        factor, order, rank, _ = lapack.dpstrf(self.correlation_matrix(), tol=1e-11, lower=True)
        inverse_factor, _ = lapack.dtrtri(factor[:rank, :rank], lower=True)
        whitener = np.zeros((rank, self.p))
        whitener[:, order[:rank] - 1] = np.tril(inverse_factor)
        return whitener * self.inverse_norms

    def least_squares(self, xty: np.ndarray) -> LeastSquares:
        """For each row of `xty`, (responses, p)."""
        whitener = self._whitener
        return LeastSquares(xty @ whitener.T @ whitener, np.sum(whitener**2, axis=0), len(whitener))
