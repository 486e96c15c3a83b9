"""A design whose XᵀX is LD: blocks on the diagonal, and a term of low rank across them."""

from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np

from vebjax.io.validation import require_memory
from vebjax.model.correlations import Strip
from vebjax.model.design import Design, in_whole_blocks
from vebjax.model.ld_operator import PackedOperator
from vebjax.model.operators import Neighbours, Operator
from vebjax.model.packed_ld import PackedLD
from vebjax.numerics.arrays import as_inputs


class BlockDesign(Design):
    """diag(scale)·LD·diag(scale) + diag(extra). Its strips hold the diagonal blocks alone."""

    HAS_CHEAP_UPDATES = True

    def __init__(self, ld: PackedLD, scale: np.ndarray, extra: np.ndarray) -> None:
        self.ld, self.scale, self.extra = ld, scale, extra
        self.diagonal = scale**2 * ld.neighbourhood.diagonal + extra

    @classmethod
    def shrunk(cls, ld: PackedLD, lengths: np.ndarray, shrinkage: np.ndarray | float) -> Self:
        """For columns of those lengths, with that weight moved from the LD to the identity, and its rounding mended."""
        scale = lengths * np.sqrt(1 - shrinkage)
        return cls(ld, scale, lengths**2 * shrinkage + scale**2 * ld.for_variants(ld.rows.ridges))

    @cached_property
    def gram(self) -> np.ndarray:
        require_memory(6 * self.p**2, f"joining the LD blocks of {self.p} variants (method='gibbs' does not need to)")
        loadings = self.ld.loadings * self.scale[:, None]
        gram = (loadings * self.ld.signs) @ loadings.T
        for strip in self.strips():
            gram[strip.rows, strip.columns] = strip.entries
        return gram

    def times(self, vectors: np.ndarray) -> np.ndarray:
        # In the precision of the draws, which may be many.
        scale, extra = (each.astype(np.result_type(vectors, self.ld.dtype)) for each in (self.scale, self.extra))
        return self.ld.times(vectors * scale) * scale + vectors * extra

    def strips(self) -> Iterator[Strip]:
        for number, block in enumerate(self.ld):
            span = self.ld.span(number)
            entries = block * self.scale[span] * self.scale[span, None]
            np.fill_diagonal(entries, self.diagonal[span])
            yield Strip(span.start, span.start, entries)

    def operator(self, passes: float = np.inf) -> Operator:
        return PackedOperator.of(self.ld, self.scale, self.extra, self.p, float)

    def blocked(self, dtype: type) -> Operator:
        return PackedOperator.of(self.ld, self.scale, self.extra, in_whole_blocks(self.p), dtype)

    def rescaled(self, scale: np.ndarray) -> Self:
        return type(self)(self.ld, self.scale / scale, self.extra / scale**2)

    def _overlap(self) -> np.ndarray:
        """With each variant's own shrinkage standing in for that of its partners."""
        return self.ld.neighbourhood.overlaps * (1 - self.extra * self.inverse_norms**2) ** 2 * (self.scale > 0)

    def _nearest(self) -> Neighbours:
        _, index, entries, _ = self.ld.neighbourhood
        cross = entries * self.scale * self.scale[index]
        # Variants that were set aside go last.
        order = np.argsort(cross == 0, axis=0, kind="stable")
        return Neighbours(*as_inputs(*(np.take_along_axis(table, order, axis=0) for table in (index, cross))))
