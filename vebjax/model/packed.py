"""A design that stays packed. Covariates, scaling and missing entries are applied as it is read."""

from functools import cached_property
from typing import Any, Self

import numpy as np

from vebjax.model.dense import ColumnDesign
from vebjax.model.neighbours import Scan
from vebjax.model.operators import Operator, is_wide
from vebjax.model.packed_columns import PackedColumns
from vebjax.model.packing import Coding, PackedMatrix, blocks_of, packed_if_whole
from vebjax.numerics.arrays import as_inputs
from vebjax.numerics.batching import in_parallel
from vebjax.numerics.devices import serial_blas

_LARGEST_GRAM = 4096  # columns, beyond which forming XᵀX takes longer than a sampler's passes over packed ones
_LARGEST_EXPANDED = 2**24  # entries: 128 MB for each copy in double precision
_EXPLAINED = 1e-11  # of a column's squared length: less than this, left after the covariates, is rounding error


def _is_swept_packed(n: int, p: int) -> bool:
    return is_wide(n, p) or p > _LARGEST_GRAM


def packing_pays(n: int, p: int) -> bool:
    """Small and tall designs are faster as floating-point numbers, and then as XᵀX."""
    return _is_swept_packed(n, p) or n * p > _LARGEST_EXPANDED


def packed_if_it_pays(X: Any, may_shift: bool) -> PackedMatrix | None:
    """A user's X, if it holds small whole numbers."""
    shape = getattr(X, "shape", ())
    is_plain = len(shape) == 2 and min(shape) > 0 and hasattr(X, "__array__") and not np.ma.is_masked(X)
    return packed_if_whole(np.asarray(X), may_shift) if is_plain and packing_pays(*shape) else None


class PackedDesign(ColumnDesign):
    """Column j is `factors[j]` times its codes, less their part `along[:, j]` the orthonormal `basis`, (n, rank).

    Where the matrix's lowest value is not 0, the basis must span the intercept.
    """

    def __init__(
        self,
        matrix: PackedMatrix,
        basis: np.ndarray,
        along: np.ndarray,
        factors: np.ndarray,
        diagonal: np.ndarray,
        unscaled: Self | None = None,
    ) -> None:
        super().__init__(matrix.n, diagonal, _is_swept_packed(*matrix.shape))
        self.matrix, self.basis, self.along, self.factors, self._unscaled = matrix, basis, along, factors, unscaled

    @classmethod
    def of(cls, matrix: PackedMatrix, basis: np.ndarray) -> tuple[Self, np.ndarray]:
        """The design with the basis projected out, and each column's sum of squares about its mean."""

        def survey(columns: slice) -> Any:
            total = 0
            for rows, tile in matrix.tiles(columns):
                total += np.column_stack([np.vecdot(tile, tile), tile @ basis[rows]])
            return total

        with serial_blas():
            table = np.concatenate(in_parallel(survey, blocks_of(matrix.shape[1]))).T
        squares, along, step = table[0], table[1:], matrix.coding.step

        def beyond(explained: np.ndarray) -> np.ndarray:
            return np.where(squares - explained > _EXPLAINED * squares, squares - explained, 0) * step**2

        diagonal = beyond(np.sum(along**2, axis=0))
        return cls(matrix, basis, along, step * (diagonal > 0), diagonal), beyond(matrix.n * matrix.mean_codes**2)

    def _projected(self, vectors: np.ndarray) -> np.ndarray:
        return (vectors - vectors @ self.basis @ self.basis.T).astype(vectors.dtype)

    def fitted(self, coef: np.ndarray) -> np.ndarray:
        weights = np.atleast_2d(coef * self.factors).astype(np.result_type(coef, np.float32))
        return self._projected(self.matrix.combined(weights)).reshape(*coef.shape[:-1], self.n)

    def cross(self, responses: np.ndarray) -> np.ndarray:
        products = self.matrix.against(self._projected(np.atleast_2d(responses)))
        return (products * self.factors).reshape(*responses.shape[:-1], self.p)

    def columns(self, index: slice | np.ndarray) -> np.ndarray:
        columns = self.matrix.codes(index, slice(None))
        columns -= np.dot(self.along[:, index].T, self.basis.T)
        columns *= self.factors[index, None]
        return columns

    def products(
        self, left: slice | np.ndarray, right: slice | np.ndarray | None = None, is_exact: bool = True
    ) -> np.ndarray:
        products, right = self.matrix.products(left, right, is_exact), left if right is None else right
        products -= np.dot(self.along[:, left].T, self.along[:, right])
        products *= self.factors[left, None]
        products *= self.factors[right]
        return products

    def _scanned(self) -> Scan:
        if self._unscaled is None:
            return super()._scanned()
        return self._unscaled.scan.rescaled(self._unscaled.inverse_norms * np.sqrt(self.diagonal))

    def _overlap(self) -> np.ndarray:
        return super()._overlap() if self._unscaled is None else self._unscaled.overlap

    def _rough(self, vectors: np.ndarray) -> np.ndarray:
        return vectors.astype(np.float32)

    def _on_columns(self, grams: np.ndarray, diagonal: np.ndarray) -> Operator:
        matrix, dtype = self.matrix, grams.dtype
        (columns, words), lanes = matrix.words.shape, matrix.coding.lanes

        def for_all_columns(values: np.ndarray) -> np.ndarray:
            return np.pad(values, (0, columns - self.p)).astype(dtype)

        basis = np.pad(self.basis, ((0, lanes * words - self.n), (0, 0))).reshape(words, lanes, -1).T
        means, factors = for_all_columns(matrix.mean_codes), for_all_columns(self.factors)
        codes, fill, *rest = as_inputs(
            matrix.words, means, factors, np.ascontiguousarray(basis, dtype), grams, diagonal
        )
        # Only the width of the codes is compiled in.
        return PackedColumns(Coding(matrix.coding.bits), codes, fill if matrix.missing.any() else None, *rest)

    @cached_property
    def _columns(self) -> Operator:
        return self._on_columns(self._exact_grams, self.diagonal)

    def rescaled(self, scale: np.ndarray) -> Self:
        parts = self.matrix, self.basis, self.along, self.factors / scale, self.diagonal / scale**2
        design = type(self)(*parts, self._unscaled or self)
        design._squared = self._squared and self._squared.rescaled(scale)
        return design
