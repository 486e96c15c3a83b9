"""Designs that are held whole in memory: as XᵀX, or as X itself."""

from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np

from vebjax.io.validation import require_memory
from vebjax.model.correlations import Strip
from vebjax.model.design import Coupling, Design, in_whole_blocks, padded
from vebjax.model.operators import BLOCK, Columns, Gram, Neighbours, Operator, is_wide
from vebjax.model.resolvents import Spectrum
from vebjax.numerics.arrays import as_inputs

_STRIP_ENTRIES = 2**22  # of XᵀX, held at once
_COLUMNS_A_PASS = 100  # forming XᵀX takes about as long as p/100 passes over X, which wait on memory
_PROBES = 32  # random vectors, which give each row's sum of squares to within about a quarter


class GramDesign(Design):
    """XᵀX alone, (p, p)."""

    def __init__(self, gram: np.ndarray) -> None:
        self._gram, self.diagonal = gram, np.diagonal(gram).copy()

    @property
    def gram(self) -> np.ndarray:
        return self._gram

    def times(self, vectors: np.ndarray) -> np.ndarray:
        return vectors @ self.gram

    def strips(self) -> Iterator[Strip]:
        step = max(_STRIP_ENTRIES // self.p, 1)
        return (Strip(top, 0, self.gram[top : top + step]) for top in range(0, self.p, step))

    def operator(self, passes: float = np.inf) -> Operator:
        return Gram(*as_inputs(self.gram, self.diagonal))

    def blocked(self, dtype: type) -> Operator:
        matrix = np.pad(self.gram.astype(dtype, copy=False), (0, in_whole_blocks(self.p) - self.p))
        return Gram(*as_inputs(matrix, np.diagonal(matrix).copy()))

    def rescaled(self, scale: np.ndarray) -> Self:
        return type(self)(self.gram / scale / scale[:, None])


class MatrixDesign(Design):
    """X itself, (n, p). It hands work to its XᵀX where that is the cheaper of the two."""

    def __init__(self, X: np.ndarray, squared: GramDesign | None = None) -> None:
        self.X, self.diagonal, self._squared = X, np.einsum("ij,ij->j", X, X), squared
        self._is_wide = is_wide(*X.shape)

    @property
    def squared(self) -> GramDesign:
        if self._squared is None:
            require_memory(2 * self.p**2, f"XᵀX for {self.p} columns")
            self._squared = GramDesign(self.X.T @ self.X)
        return self._squared

    @property
    def gram(self) -> np.ndarray:
        return self.squared.gram

    def _prefers_gram(self, passes: float) -> bool:
        return self._squared is not None or (not self._is_wide and self.p < _COLUMNS_A_PASS * passes)

    def fitted(self, coef: np.ndarray) -> np.ndarray:
        """Xβ for each row of `coef`, (responses, p)."""
        return coef @ self.X.T

    def cross(self, responses: np.ndarray) -> np.ndarray:
        """Xᵀy for each row of `responses`, (responses, n)."""
        return responses @ self.X

    def times(self, vectors: np.ndarray) -> np.ndarray:
        return self.squared.times(vectors) if self._prefers_gram(1) else self.cross(self.fitted(vectors))

    def strips(self) -> Iterator[Strip]:
        return self._rounded_strips() if self._is_wide else self.squared.strips()

    def _rounded_strips(self) -> Iterator[Strip]:
        """Single precision is twice as fast, and enough to rank correlations. Unit columns keep it from overflowing."""
        step = max(_STRIP_ENTRIES // self.p, 64)
        unit, norms = (self.X * self.inverse_norms).astype(np.float32), np.sqrt(self.diagonal)
        for top in range(0, self.p, step):
            span = slice(top, top + step)
            yield Strip(top, 0, unit[:, span].T @ unit * norms[span, None] * norms)

    def operator(self, passes: float = np.inf) -> Operator:
        return self.squared.operator() if self._prefers_gram(passes) else self._columns

    def blocked(self, dtype: type) -> Operator:
        if self._prefers_gram(np.inf):
            return self.squared.blocked(dtype)
        size = in_whole_blocks(self.p)
        matrix, diagonal = self._padded(size, dtype), np.pad(self.diagonal, (0, size - self.p)).astype(dtype)
        return Columns.of(*as_inputs(matrix, diagonal), size if size % BLOCK else BLOCK)

    @cached_property
    def _columns(self) -> Columns:
        return Columns.of(*as_inputs(self._padded(self.p, np.float64), self.diagonal))

    def _padded(self, columns: int, dtype: type) -> np.ndarray:
        """X with rows of zeros added, so that folds share compiled code, and columns of zeros up to that many."""
        n, p = self.X.shape
        return np.pad(self.X.astype(dtype, copy=False), ((0, padded(n) - n), (0, columns - p)))

    def rescaled(self, scale: np.ndarray) -> Self:
        return type(self)(self.X / scale, self._squared and self._squared.rescaled(scale))

    def _nearest(self) -> Neighbours:
        index, cross = super()._nearest()
        if self._is_wide:
            # Swaps and twins need the chosen entries in full precision.
            exact = [np.einsum("ij,ij->j", self.X, self.X.take(row, axis=1)) for row in index]
            (cross,) = as_inputs(np.where(cross != 0, exact, 0))
        return Neighbours(index, cross)

    def _coupling(self) -> Coupling:
        if self._prefers_gram(10):
            return super()._coupling()
        # Random signs estimate the sums of squares without XᵀX. They belong to the design, so their seed is fixed.
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, self.p))
        probes = np.vstack([np.ones(self.p), signs, signs * self.inverse_norms])
        total, plain, scaled = np.split(self.times(probes) - probes * self.diagonal, [1, 1 + _PROBES])
        return Coupling(total[0], np.mean(plain**2, axis=0), np.mean(scaled**2, axis=0) * self.inverse_norms**2)

    @property
    def spectrum_size(self) -> int:
        return min(self.X.shape)

    def _spectrum(self) -> Spectrum:
        n, p = self.X.shape
        if padded(n) >= p:
            return super()._spectrum()
        require_memory(5 * n * p, f"the singular value decomposition of a {n} × {p} design")
        values, left = np.linalg.eigh(self.X @ self.X.T)
        kept = values > 1e-12 * values[-1]
        spare = padded(n) - kept.sum()
        vectors = self.X.T @ (left[:, kept] / np.sqrt(values[kept]))
        return Spectrum.of(*as_inputs(np.pad(vectors, ((0, 0), (0, spare))), np.pad(values[kept], (0, spare))))
