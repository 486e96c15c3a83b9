"""A design on the host. Each factorisation is made when first needed, and shared by every response and method."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vebjax.data.correlations import LiveCorrelations
from vebjax.data.operators import BLOCK, Banded, Columns, Gram, Neighbours, Operator
from vebjax.data.resolvents import Spectrum
from vebjax.data.validation import require_memory
from vebjax.numerics.arrays import Array

_PROBES = 32
_NEIGHBOURS = 6
_NEAR = 0.5  # the least correlation at which two columns are offered swaps
_CACHED_COLUMNS = 300  # up to which XᵀX fits a core's own cache
_STRIP = 2**22  # entries of XᵀX held at once while looking for neighbours


class Coupling(NamedTuple):
    """For each row of XᵀX, off the diagonal: the sums of the entries, their squares, and squared correlations."""

    total: Array
    square: Array
    correlation_square: Array


class LeastSquares(NamedTuple):
    coef: np.ndarray  # (responses, p)
    inverse_diagonal: np.ndarray
    rank: int


def _padded(size: int) -> int:
    """Round up by at most an eighth, so that cross-validation folds share compiled code."""
    step = max(1 << max(size.bit_length() - 4, 0), 16)
    return -(-size // step) * step


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    spare = np.zeros(math.prod(shape) + 64, dtype)
    return spare[-spare.ctypes.data % 64 // spare.itemsize :][: math.prod(shape)].reshape(shape)


class Design:
    diagonal: np.ndarray

    @property
    def p(self) -> int:
        return len(self.diagonal)

    @cached_property
    def inverse_norms(self) -> np.ndarray:
        return np.divide(1, np.sqrt(self.diagonal), out=np.zeros(self.p), where=self.diagonal > 0)

    @property
    def gram(self) -> np.ndarray:
        raise NotImplementedError

    @property
    def spectrum_size(self) -> int:
        """The side of the matrix that `spectrum` must decompose."""
        return self.p

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """Each row of `vectors` multiplied by XᵀX."""
        return vectors @ self.gram

    def strips(self) -> Iterator[tuple[int, int, np.ndarray]]:
        """Every non-zero entry of XᵀX, in pieces: the first row, the first column, and the entries."""
        step = max(_STRIP // self.p, 1)
        return ((start, 0, self.gram[start : start + step]) for start in range(0, self.p, step))

    def rescaled(self, scale: np.ndarray) -> "Design":
        """With each column divided by its entry of `scale`."""
        return GramDesign(self.gram / scale / scale[:, None])

    @property
    def correlations(self) -> LiveCorrelations:
        return LiveCorrelations(self.strips, self.inverse_norms)

    def operator(self, passes: float = np.inf) -> Operator:
        """The form that is cheapest for so many passes over the coordinates."""
        return Gram(self.gram, self.diagonal)

    def rounded_operator(self) -> Operator:
        """In single precision, where sweeps would wait on memory and the units allow it."""
        is_safe = np.all(np.abs(np.log10(self.diagonal[self.diagonal > 0])) < 20)
        return self._in_single_precision() if is_safe and self.p > _CACHED_COLUMNS else self.operator()

    def _in_single_precision(self) -> Operator:
        return Gram(self.gram.astype(np.float32), self.diagonal)

    @cached_property
    def spectrum(self) -> Spectrum:
        require_memory(5 * self.p**2, f"the eigendecomposition of {self.p} columns")
        values, vectors = np.linalg.eigh(self.gram)
        return Spectrum.of(vectors, np.where(values > 1e-14 * values[-1], values, 0))

    @property
    def condition_number(self) -> float:
        """Of the correlations between the columns that vary."""
        used = self.diagonal > 0
        values = np.linalg.eigvalsh((self.gram * self.inverse_norms * self.inverse_norms[:, None])[np.ix_(used, used)])
        return values[-1] / max(values[0], 1e-16)

    def factor(self, rank: float) -> np.ndarray:
        """F with orthogonal rows and FᵀF = XᵀX, for a design of at most that rank."""
        top = np.argsort(-self.spectrum.values)[: _padded(int(rank))]
        return np.ascontiguousarray((self.spectrum.vectors[:, top] * np.sqrt(self.spectrum.values[top])).T)

    def eigen(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positive eigenvalues of XᵀX, and a vector's coordinates along their eigenvectors."""
        kept = self.spectrum.values > 0
        return self.spectrum.values[kept], (vector @ self.spectrum.vectors)[kept]

    @cached_property
    def coupling(self) -> Coupling:
        parts, weights = np.zeros((3, self.p)), self.inverse_norms**2
        for row, column, entries in self.strips():
            squares = entries.astype(float) ** 2
            sums = entries.sum(1, dtype=float), squares.sum(1), squares @ weights[column : column + entries.shape[1]]
            parts[:, row : row + len(entries)] = sums
        squares = np.maximum(parts[1:] - [self.diagonal**2, self.diagonal], 0)
        return Coupling(parts[0] - self.diagonal, squares[0], squares[1] * weights)

    @cached_property
    def nearest(self) -> Neighbours:
        """The most correlated other columns, in falling order, however weak the correlation."""
        index, cross = np.zeros((_NEIGHBOURS, self.p), np.int32), np.zeros((_NEIGHBOURS, self.p))
        scale = self.inverse_norms
        for row, column, entries in self.strips():
            here, span = np.arange(len(entries)), slice(row, row + len(entries))
            strength = np.abs(entries * scale[column : column + entries.shape[1]])
            strength[here, here + row - column] = 0
            for rank in range(_NEIGHBOURS):
                best = strength.argmax(axis=1)
                index[rank, span] = column + best
                cross[rank, span] = np.where(strength[here, best] > 0, entries[here, best], 0)
                strength[here, best] = 0
        return Neighbours(index, cross)

    @cached_property
    def nearest_correlations(self) -> np.ndarray:
        return np.abs(self.nearest.cross) * self.inverse_norms * self.inverse_norms[self.nearest.index]

    @cached_property
    def neighbours(self) -> Neighbours | None:
        """Those near enough to swap with. A column that has few goes through them again."""
        counts, own = np.sum(self.nearest_correlations > _NEAR, axis=0), np.arange(self.p, dtype=np.int32)
        index, cross = (table[np.arange(_NEIGHBOURS)[:, None] % np.maximum(counts, 1), own] for table in self.nearest)
        return Neighbours(np.where(counts > 0, index, own), cross) if counts.any() else None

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

    @cached_property
    def _whitener(self) -> np.ndarray:
        """W with WᵀW a generalised inverse of XᵀX, and as many rows as the design has rank."""
        from scipy.linalg import lapack

        require_memory(4 * self.p**2, f"least squares on {self.p} columns")
        scale = self.inverse_norms
        factor, order, rank, _ = lapack.dpstrf(self.gram * scale * scale[:, None], tol=1e-11, lower=True)
        whitener = np.zeros((rank, self.p))
        whitener[:, order[:rank] - 1] = np.tril(lapack.dtrtri(factor[:rank, :rank], lower=True)[0])
        return whitener * scale

    def least_squares(self, xty: np.ndarray) -> LeastSquares:
        whitener = self._whitener
        return LeastSquares(xty @ whitener.T @ whitener, np.sum(whitener**2, axis=0), len(whitener))


class GramDesign(Design):
    def __init__(self, gram: np.ndarray) -> None:
        self._gram, self.diagonal = gram, np.diagonal(gram).copy()

    @property
    def gram(self) -> np.ndarray:
        return self._gram


class MatrixDesign(Design):
    """X itself. XᵀX is formed only where it is the cheaper of the two."""

    def __init__(self, X: np.ndarray) -> None:
        self.X, self.diagonal = X, np.einsum("ij,ij->j", X, X)
        self._is_wide = self.p > max(3 * len(X), 1500)

    @cached_property
    def gram(self) -> np.ndarray:
        require_memory(2 * self.p**2, f"XᵀX for {self.p} columns")
        return self.X.T @ self.X

    @property
    def spectrum_size(self) -> int:
        return min(self.X.shape)

    def rescaled(self, scale: np.ndarray) -> "MatrixDesign":
        design = MatrixDesign(self.X / scale)
        if "gram" in self.__dict__:
            design.gram = self.gram / scale / scale[:, None]
        return design

    def _prefers_gram(self, passes: float) -> bool:
        # Forming XᵀX runs about as fast as p/100 passes over X, which wait on memory.
        return "gram" in self.__dict__ or (not self._is_wide and self.p < 100 * passes)

    def times(self, vectors: np.ndarray) -> np.ndarray:
        return super().times(vectors) if self._prefers_gram(1) else vectors @ self.X.T @ self.X

    def strips(self) -> Iterator[tuple[int, int, np.ndarray]]:
        if not self._is_wide:
            return super().strips()
        # Single precision is twice as fast, and enough to rank correlations. Unit columns keep it from overflowing.
        step, unit, norms = (
            max(_STRIP // self.p, 64),
            (self.X * self.inverse_norms).astype(np.float32),
            np.sqrt(self.diagonal),
        )
        return (
            (k, 0, unit[:, k : k + step].T @ unit * norms[k : k + step, None] * norms) for k in range(0, self.p, step)
        )

    @cached_property
    def nearest(self) -> Neighbours:
        index, cross = Design.nearest.func(self)  # type: ignore[attr-defined]
        if self._is_wide:
            cross = np.where(cross != 0, [np.einsum("ij,ij->j", self.X, self.X.take(row, axis=1)) for row in index], 0)
        return Neighbours(index, cross)

    def operator(self, passes: float = np.inf) -> Operator:
        return super().operator() if self._prefers_gram(passes) else self._columns

    def _in_single_precision(self) -> Operator:
        return super()._in_single_precision() if self._prefers_gram(np.inf) else self._in_blocks(np.float32)

    @cached_property
    def _columns(self) -> Columns:
        return self._in_blocks(np.float64)

    def _in_blocks(self, dtype: type) -> Columns:
        n, p = self.X.shape
        blocks = np.pad(self.X.T, ((0, -p % BLOCK), (0, _padded(n) - n))).reshape(-1, BLOCK, _padded(n))
        return Columns(blocks.astype(dtype, copy=False), blocks @ blocks.transpose(0, 2, 1), self.diagonal)

    @cached_property
    def coupling(self) -> Coupling:
        if self._prefers_gram(10):
            return Design.coupling.func(self)  # type: ignore[attr-defined]
        # Random signs estimate the sums of squares without XᵀX. They belong to the design, so their seed is fixed.
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, self.p))
        probes = np.vstack([np.ones(self.p), signs, signs * self.inverse_norms])
        total, plain, scaled = np.split(self.times(probes) - probes * self.diagonal, [1, 1 + _PROBES])
        return Coupling(total[0], np.mean(plain**2, axis=0), np.mean(scaled**2, axis=0) * self.inverse_norms**2)

    @cached_property
    def spectrum(self) -> Spectrum:
        n, p = self.X.shape
        if _padded(n) >= p:
            return Design.spectrum.func(self)  # type: ignore[attr-defined]
        require_memory(5 * n * p, f"the singular value decomposition of a {n} × {p} design")
        values, left = np.linalg.eigh(self.X @ self.X.T)
        kept = values > 1e-12 * values[-1]
        spare = _padded(n) - kept.sum()
        vectors = self.X.T @ (left[:, kept] / np.sqrt(values[kept]))
        return Spectrum.of(np.pad(vectors, ((0, 0), (0, spare))), np.pad(values[kept], (0, spare)))


class BlockDesign(Design):
    """A block-diagonal XᵀX, in the precision of its blocks. Rows are padded to one of a few widths."""

    def __init__(self, blocks: Iterator[np.ndarray], p: int, width: int) -> None:
        """Columns that the blocks leave over are zero, so that several designs can share one shape."""
        first = next(blocks)
        # XLA adopts aligned memory as it is, where it would copy any other.
        self.rows, self.blocks, start = _aligned_zeros((p, _padded(int(width))), first.dtype), [], 0
        for block in itertools.chain([first], blocks):
            self.blocks.append(self.rows[start : start + len(block), : len(block)])
            self.blocks[-1][:], start = block, start + len(block)
        self.blocks += [self.rows[k : k + width, : min(width, p - k)] for k in range(start, p, width)]
        self.starts = np.cumsum([0, *map(len, self.blocks[:-1])])
        self.diagonal = np.concatenate([np.diagonal(block) for block in self.blocks], dtype=float)

    @cached_property
    def gram(self) -> np.ndarray:
        from scipy.linalg import block_diag

        require_memory(6 * self.p**2, f"joining the LD blocks of {self.p} variants (method='gibbs' does not need to)")
        return block_diag(*self.blocks).astype(float)

    def times(self, vectors: np.ndarray) -> np.ndarray:
        pieces = np.split(vectors.astype(self.rows.dtype), self.starts[1:], axis=-1)
        return np.concatenate(
            [piece @ block for piece, block in zip(pieces, self.blocks, strict=True)], -1, dtype=float
        )

    def strips(self) -> Iterator[tuple[int, int, np.ndarray]]:
        return zip(self.starts, self.starts, self.blocks, strict=True)

    def rounded_operator(self) -> Operator:
        return self.operator()

    def operator(self, passes: float = np.inf) -> Operator:
        return Banded(self.rows, np.repeat(self.starts, [len(b) for b in self.blocks]).astype(np.int32), self.diagonal)
