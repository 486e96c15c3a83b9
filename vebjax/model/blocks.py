"""A design whose XᵀX is block-diagonal, as LD is taken to be."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np

from vebjax.io.validation import require_memory
from vebjax.model.correlations import Strip
from vebjax.model.design import Design, in_whole_blocks, padded
from vebjax.model.operators import Banded, Operator
from vebjax.numerics.arrays import aligned_zeros, as_inputs


class BlockDesign(Design):
    """In the precision of its blocks. Rows are padded to one of a few widths."""

    HAS_CHEAP_UPDATES = True

    def __init__(self, blocks: Iterator[np.ndarray], p: int, width: int) -> None:
        """Columns that the blocks leave over are zero, so that several designs can share one shape."""
        first = next(blocks)
        self.rows = aligned_zeros((p, padded(int(width))), first.dtype)
        self.blocks: list[np.ndarray] = []
        start = 0
        for block in itertools.chain([first], blocks):
            self.blocks.append(self.rows[start : start + len(block), : len(block)])
            self.blocks[-1][:] = block
            start += len(block)
        self.blocks += [self.rows[top : top + width, : min(width, p - top)] for top in range(start, p, width)]
        self.starts = np.cumsum([0, *map(len, self.blocks[:-1])])
        self.diagonal = np.concatenate([np.diagonal(block) for block in self.blocks], dtype=float)

    @cached_property
    def gram(self) -> np.ndarray:
        from scipy.linalg import block_diag

        require_memory(6 * self.p**2, f"joining the LD blocks of {self.p} variants (method='gibbs' does not need to)")
        return block_diag(*self.blocks).astype(float)

    def times(self, vectors: np.ndarray) -> np.ndarray:
        pieces = np.split(vectors.astype(self.rows.dtype), self.starts[1:], axis=-1)
        products = [piece @ block for piece, block in zip(pieces, self.blocks, strict=True)]
        return np.concatenate(products, axis=-1, dtype=float)

    def strips(self) -> Iterator[Strip]:
        return map(Strip, self.starts, self.starts, self.blocks)

    def operator(self, passes: float = np.inf) -> Operator:
        starts = np.repeat(self.starts, [len(block) for block in self.blocks])
        return Banded(*as_inputs(self.rows, starts.astype(np.int32), self.diagonal))

    def blocked(self, dtype: type) -> Operator:
        spare = in_whole_blocks(self.p) - self.p
        starts = np.repeat(self.starts, [len(block) for block in self.blocks]).astype(np.int32)
        rows = np.pad(self.rows.astype(dtype, copy=False), ((0, spare), (0, 0)))
        return Banded(*as_inputs(rows, np.pad(starts, (0, spare)), np.pad(self.diagonal, (0, spare)).astype(dtype)))

    def rescaled(self, scale: np.ndarray) -> Self:
        blocks = (strip.entries / scale[strip.rows, None] / scale[strip.columns] for strip in self.strips())
        return type(self)((block.astype(self.rows.dtype) for block in blocks), self.p, self.rows.shape[1])
