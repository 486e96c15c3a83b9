"""Designs that are held whole in memory: as XᵀX, or as X itself."""

import abc
from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np

from vebjax.io.validation import require_memory
from vebjax.model.correlations import ColumnCorrelations, LiveCorrelations, Strip
from vebjax.model.design import OWN_SEED, Coupling, Design, in_whole_blocks
from vebjax.model.neighbours import SKETCH, Scan, across_blocks, scan_blocks
from vebjax.model.operators import BLOCK, Columns, Gram, Neighbours, Operator, is_wide
from vebjax.model.resolvents import Spectrum
from vebjax.numerics.arrays import aligned_zeros, as_inputs
from vebjax.numerics.padding import padded

_STRIP_ENTRIES = 2**16  # of XᵀX, worked on at once, so that temporary arrays stay in a cache
_COLUMNS_A_PASS = 100  # forming XᵀX takes about as long as p/100 passes over X, which wait on memory
_PROBES = 32  # random vectors, which give each row's sum of squares to within about a quarter
_FEW_PROBES = 16  # and to within a third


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
        step = max(_STRIP_ENTRIES // self.p, 8)
        return (Strip(top, 0, self.gram[top : top + step]) for top in range(0, self.p, step))

    def operator(self, passes: float = np.inf) -> Operator:
        return Gram(*as_inputs(self.gram, self.diagonal))

    def blocked(self, dtype: type) -> Operator:
        matrix: np.ndarray = np.pad(self.gram.astype(dtype, copy=False), (0, in_whole_blocks(self.p) - self.p))
        return Gram(*as_inputs(matrix, np.diagonal(matrix).copy()))

    def rescaled(self, scale: np.ndarray) -> Self:
        return type(self)(self.gram / scale / scale[:, None])


class ColumnDesign(Design):
    """X itself, (n, p), in some form. It hands work to its XᵀX where that is the cheaper of the two.

    If it `is_wide` it is swept by its columns, and then all that a sampler needs takes time linear in its size.
    """

    def __init__(self, n: int, diagonal: np.ndarray, is_wide: bool, squared: GramDesign | None = None) -> None:
        self.n, self.diagonal, self._is_wide, self._squared = n, diagonal, is_wide, squared

    @abc.abstractmethod
    def fitted(self, coef: np.ndarray) -> np.ndarray:
        """Xβ for each row of `coef`, (responses, p). It may be as rough as their precision."""

    @abc.abstractmethod
    def cross(self, responses: np.ndarray) -> np.ndarray:
        """Xᵀy for each row of `responses`, (responses, n). It may be as rough as their precision."""

    @abc.abstractmethod
    def columns(self, index: slice | np.ndarray) -> np.ndarray:
        """Some columns, as rows."""

    @abc.abstractmethod
    def products(
        self, left: slice | np.ndarray, right: slice | np.ndarray | None = None, is_exact: bool = True
    ) -> np.ndarray:
        """The entries of XᵀX between two sets of columns, or within one."""

    @abc.abstractmethod
    def _on_columns(self, grams: np.ndarray, diagonal: np.ndarray) -> Operator:
        """The operator with these Gram matrices of its blocks, in their precision."""

    @property
    @abc.abstractmethod
    def _columns(self) -> Operator:
        """The operator for methods that sweep each block once a pass."""

    @property
    def squared(self) -> GramDesign:
        if self._squared is None:
            require_memory(3 * self.p**2, f"XᵀX for {self.p} columns")
            self._squared = GramDesign(self.products(slice(None)))
        return self._squared

    @property
    def gram(self) -> np.ndarray:
        return self.squared.gram

    def _prefers_gram(self, passes: float) -> bool:
        return self._squared is not None or (not self._is_wide and self.p < _COLUMNS_A_PASS * passes)

    def times(self, vectors: np.ndarray) -> np.ndarray:
        return self.squared.times(vectors) if self._prefers_gram(1) else self.cross(self.fitted(vectors))

    def energies(self, vectors: np.ndarray) -> np.ndarray:
        return super().energies(vectors) if self._prefers_gram(1) else np.sum(self.fitted(vectors) ** 2, axis=1)

    def strips(self) -> Iterator[Strip]:
        if not self._is_wide:
            return self.squared.strips()
        return (Strip(top, 0, self.products(slice(top, top + BLOCK), slice(None))) for top in range(0, self.p, BLOCK))

    def operator(self, passes: float = np.inf) -> Operator:
        return self.squared.operator() if self._prefers_gram(passes) else self._columns

    def blocked(self, dtype: type) -> Operator:
        if self._prefers_gram(np.inf):
            return self.squared.blocked(dtype)
        grams = self.scan.grams if np.dtype(dtype) == np.float32 else self._exact_grams
        return self._on_columns(grams, np.pad(self.diagonal, (0, len(grams) - self.p)).astype(dtype))

    @cached_property
    def scan(self) -> Scan:
        return self._scanned()

    def _scanned(self) -> Scan:
        return scan_blocks(self.products, self.inverse_norms, np.float32)

    @cached_property
    def _exact_grams(self) -> np.ndarray:
        return scan_blocks(self.products, self.inverse_norms, np.float64).grams

    @property
    def correlations(self) -> LiveCorrelations:
        return ColumnCorrelations(self.strips, self.inverse_norms, self) if self._is_wide else super().correlations

    def _nearest(self) -> Neighbours:
        if not self._is_wide:
            return super()._nearest()
        combinations = np.random.default_rng(OWN_SEED).standard_normal((SKETCH, self.n), np.float32)
        sketch = self.cross(combinations) * self.inverse_norms
        return across_blocks(self.scan.nearest, sketch, self.columns, self.n, self.inverse_norms)

    def _off_diagonal(self, probes: np.ndarray) -> np.ndarray:
        return self.times(probes) - probes * self.diagonal

    def _signs(self, count: int) -> np.ndarray:
        """Random signs estimate sums of squares without XᵀX. They belong to the design, so their seed is fixed."""
        return np.random.default_rng(OWN_SEED).choice([-1.0, 1.0], (count, self.p))

    def _coupling(self) -> Coupling:
        if self._prefers_gram(10):
            return super()._coupling()
        signs = self._signs(_PROBES)
        probes = np.vstack([np.ones(self.p), signs, signs * self.inverse_norms])
        total, plain, scaled = np.split(self._off_diagonal(probes), [1, 1 + _PROBES])
        return Coupling(total[0], np.mean(plain**2, axis=0), np.mean(scaled**2, axis=0) * self.inverse_norms**2)

    def _overlap(self) -> np.ndarray:
        if not self._is_wide:
            return self.coupling.correlation_square
        probes = self._signs(_FEW_PROBES) * self.inverse_norms
        return np.mean((self._off_diagonal(self._rough(probes)) * self.inverse_norms) ** 2, axis=0)

    def _rough(self, vectors: np.ndarray) -> np.ndarray:
        """In the precision in which they multiply fastest."""
        return vectors

    @property
    def spectrum_size(self) -> int:
        return min(self.n, self.p)

    def _spectrum(self) -> Spectrum:
        n, p = self.n, self.p
        if padded(n) >= p:
            return super()._spectrum()
        require_memory(5 * n * p, f"the singular value decomposition of a {n} × {p} design")
        columns = self.columns(slice(None))
        values, left = np.linalg.eigh(columns.T @ columns)
        kept = values > 1e-12 * values[-1]
        spare = padded(n) - kept.sum()
        vectors = columns @ (left[:, kept] / np.sqrt(values[kept]))
        return Spectrum.of(*as_inputs(np.pad(vectors, ((0, 0), (0, spare))), np.pad(values[kept], (0, spare))))


class MatrixDesign(ColumnDesign):
    """X as floating-point numbers."""

    def __init__(self, X: np.ndarray, squared: GramDesign | None = None) -> None:
        super().__init__(len(X), np.einsum("ij,ij->j", X, X), is_wide(*X.shape), squared)
        self.X = X

    def fitted(self, coef: np.ndarray) -> np.ndarray:
        return coef @ self.X.T

    def cross(self, responses: np.ndarray) -> np.ndarray:
        return responses @ self.X

    def columns(self, index: slice | np.ndarray) -> np.ndarray:
        return self.X[:, index].T

    def products(
        self, left: slice | np.ndarray, right: slice | np.ndarray | None = None, is_exact: bool = True
    ) -> np.ndarray:
        columns = self.columns(left)
        return columns @ (columns if right is None else self.columns(right)).T

    def _on_columns(self, grams: np.ndarray, diagonal: np.ndarray) -> Operator:
        # Rows of zeros let folds share compiled code.
        columns = aligned_zeros((len(grams), padded(self.n)), grams.dtype)
        for first in range(0, self.p, BLOCK):  # a block at a time, which transposes within the cache
            block = slice(first, min(first + BLOCK, self.p))
            columns[block, : self.n] = self.columns(block)
        return Columns(*as_inputs(columns, grams, diagonal))

    @cached_property
    def _columns(self) -> Operator:
        X, diagonal = as_inputs(np.pad(self.X, ((0, padded(self.n) - self.n), (0, 0))), self.diagonal)
        return Columns.of(X, diagonal)

    def rescaled(self, scale: np.ndarray) -> Self:
        return type(self)(self.X / scale, self._squared and self._squared.rescaled(scale))
