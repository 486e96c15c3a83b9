"""LD held compactly: blocks as packed rows in a mapped file, and a term of low rank across them."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np

from vebjax.io import validation as check
from vebjax.model.correlations import Strip
from vebjax.model.linkage import Block
from vebjax.numerics.batching import in_order
from vebjax.numerics.devices import CORES

PAGE = 2**26  # entries. A place is a page and an offset, since XLA's indices may have only 32 bits
MARGIN = 512  # zeros at each end of a page, so that a window of so many entries may overhang any row
# The integer that stands for 1. Eight bits would move the eigenvalues of 1,000 variants by 0.15; these, by 0.0006.
ONE = 2**15 - 1
_STRIP_ROWS = 64  # that share one range of columns
_VARIANTS_A_CORE = 2048  # in a product, for a thread to repay its start
_NEIGHBOURS = 6
_POWER_STEPS, _NORM_MARGIN = 12, 1.3  # so many steps find about 0.9 of a rounding error's norm


class Rows(NamedTuple):
    """Symmetric blocks, a strip of rows at a time. Zeros at the ends of a strip's rows are left out."""

    pages: np.ndarray  # (pages, entries)
    strips: np.ndarray  # (strips, 5): the first row, the height, the first column, the width, and the file's entry
    edges: np.ndarray  # where each block starts, and the last one ends
    ridges: np.ndarray  # for each block, what rounding may have taken from its eigenvalues


class Neighbourhood(NamedTuple):
    """What a design needs of each variant, and would otherwise read all the LD to find."""

    diagonal: np.ndarray  # (p,)
    nearest: np.ndarray  # (6, p): the most correlated others in its block
    nearest_entries: np.ndarray
    overlaps: np.ndarray  # (p,): the sum of its squared correlations with all others


def unit_of(dtype: np.dtype) -> float:
    """What a stored entry is multiplied by."""
    return 1 / ONE if dtype == np.int16 else 1.0


def _norm(symmetric: np.ndarray) -> float:
    """The largest eigenvalue in size, nearly, by the power method."""
    vector = np.random.default_rng(0).standard_normal(len(symmetric)).astype(symmetric.dtype)
    for _ in range(_POWER_STEPS):
        vector = symmetric @ (vector / max(np.linalg.norm(vector), 1e-30))
    return float(np.linalg.norm(vector))


class Rounded(NamedTuple):
    entries: np.ndarray
    ridge: float  # which makes up for the rounding: with it, a positive semi-definite block stays so


def rounded(block: np.ndarray, dtype: Any) -> Rounded:
    """A block of correlations as it is stored: in float64, or as 16-bit integers."""
    exact = (block + block.T) * (0.5 / unit_of(dtype))
    if dtype != np.int16:
        return Rounded(exact.astype(dtype), 0.0)
    entries = np.rint(exact).clip(-ONE, ONE)
    return Rounded(entries.astype(dtype), _NORM_MARGIN * _norm((entries - exact).astype(np.float32)) / ONE)


def write_rows(file: IO[bytes], blocks: Iterable[Rounded], dtype: Any) -> Rows:
    """Write the blocks to an empty file, and map it."""
    strips, edges, ridges, place, size = [], [0], [], MARGIN, np.dtype(dtype).itemsize
    for entries, ridge in blocks:
        start = edges[-1]
        for top in range(0, len(entries), _STRIP_ROWS):
            rows = entries[top : top + _STRIP_ROWS]
            is_used = np.count_nonzero(rows, axis=0) > 0
            is_used[top : top + len(rows)] = True
            first, last = np.flatnonzero(is_used)[[0, -1]]
            strip = np.ascontiguousarray(rows[:, first : last + 1])
            if place % PAGE + strip.size + MARGIN > PAGE:
                place += -place % PAGE + MARGIN
            file.seek(place * size)
            file.write(strip.data)
            strips.append((start + top, len(rows), start + first, strip.shape[1], place))
            place += strip.size
        edges.append(start + len(entries))
        ridges.append(ridge)
    file.truncate(size * (place + (MARGIN if place < PAGE else -place % PAGE)))
    file.flush()
    return Rows(map_pages(file, dtype), np.array(strips), np.array(edges), np.array(ridges))


def map_pages(file: Any, dtype: Any) -> np.ndarray:
    """A mapping is aligned, so XLA adopts it without a copy."""
    entries = np.asarray(np.memmap(file, dtype, "r"))
    return entries.reshape(-1, min(len(entries), PAGE))


def scratch_rows(blocks: Iterable[Rounded], dtype: Any) -> Rows:
    """In a file without a name, which goes when they do."""
    with tempfile.TemporaryFile() as file:
        return write_rows(file, blocks, dtype)


def checked_blocks(blocks: Sequence, name: str) -> Iterator[np.ndarray]:
    """A user's correlation matrices, one at a time."""
    if not len(blocks):
        raise ValueError(f"{name} has no blocks")
    for number in range(len(blocks)):
        label = name if len(blocks) == 1 else f"{name}[{number}]"
        block = check.finite(label, blocks[number], (2,), copies=6)
        if block.shape[0] != block.shape[1] or np.abs(block - block.T).max() > 1e-3:
            raise ValueError(f"{label} must be a square, symmetric matrix of correlations; it has shape {block.shape}")
        if np.abs(np.diagonal(block) - 1).max() > 1e-2 or np.abs(block).max() > 1.01:
            raise ValueError(f"{label} must hold correlations, with ones on its diagonal; for XᵀX use vb.fit_gram")
        yield block


@dataclasses.dataclass(eq=False, repr=False)
class PackedLD(Sequence):
    """The matrix blockdiag(rows) + loadings·diag(signs)·loadingsᵀ. As a sequence, it gives its diagonal blocks."""

    rows: Rows
    loadings: np.ndarray  # (p, rank)
    signs: np.ndarray  # (rank,)
    ld_n: float | None = None

    @classmethod
    def of(cls, blocks: Iterable[np.ndarray], dtype: Any) -> "PackedLD":
        """Of independent blocks, for one fit."""
        rows = scratch_rows(in_order(lambda block: rounded(block, dtype), blocks), dtype)
        return PackedLD(rows, np.zeros((rows.edges[-1], 0), np.float32), np.zeros(0, np.float32))

    @property
    def p(self) -> int:
        return int(self.rows.edges[-1])

    @property
    def dtype(self) -> np.dtype:
        """That in which products are taken."""
        return np.result_type(self.rows.pages.dtype, np.float32)

    def __len__(self) -> int:
        return len(self.rows.ridges)

    def span(self, number: int) -> slice:
        return slice(*self.rows.edges[number : number + 2])

    def for_variants(self, of_blocks: Any) -> np.ndarray:
        """Each block's value, repeated for its variants."""
        return np.repeat(of_blocks, np.diff(self.rows.edges))

    def _strips(self, span: slice) -> Iterator[Strip]:
        """Those that start at these rows, as they are stored."""
        chosen = slice(*np.searchsorted(self.rows.strips[:, 0], [span.start, span.stop]))
        for top, height, left, width, place in self.rows.strips[chosen].tolist():
            yield Strip(top, left, self.rows.pages.ravel()[place : place + height * width].reshape(height, width))

    def within(self, number: int) -> np.ndarray:
        """A block without the term of low rank."""
        span = self.span(number)
        block = np.zeros((span.stop - span.start,) * 2, self.dtype)
        for strip in self._strips(span):
            inside = Strip(strip.top - span.start, strip.left - span.start, strip.entries)
            block[inside.rows, inside.columns] = strip.entries
        block *= unit_of(self.rows.pages.dtype)
        return block

    def __getitem__(self, number: Any) -> Any:
        number = range(len(self))[number]
        block, loadings = self.within(number), self.loadings[self.span(number)]
        return block + (loadings * self.signs) @ loadings.T if len(self.signs) else block

    def block(self, number: int) -> Block:
        """For the checks against z-scores."""
        return Block(lambda: self[number], self.rows.ridges[number])

    def over_blocks(self, function: Callable[[int], Any]) -> Iterator[Any]:
        """`function(number)` for each block in order, on all cores."""
        return in_order(function, range(len(self)))

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """Each row of `vectors`, (m, p), multiplied by the matrix."""
        vectors = vectors.astype(self.dtype, copy=False)
        products = np.empty(vectors.shape, self.dtype)

        def multiply(span: slice) -> None:
            for strip in self._strips(span):
                products[..., strip.rows] = vectors[..., strip.columns] @ strip.entries.astype(self.dtype).T

        cuts = np.linspace(0, self.p, min(CORES, self.p // _VARIANTS_A_CORE + 1) + 1).astype(int)
        list(in_order(multiply, map(slice, cuts[:-1], cuts[1:])))
        products *= unit_of(self.rows.pages.dtype)
        if len(self.signs):
            products += vectors @ self.loadings * self.signs @ self.loadings.T
        return products

    @cached_property
    def neighbourhood(self) -> Neighbourhood:
        signed = self.loadings * self.signs
        whole = self.loadings.T @ self.loadings

        def of_block(number: int) -> Neighbourhood:
            block, span = self[number], self.span(number)
            diagonal, here = np.diagonal(block).astype(float), np.arange(len(block))
            weights = np.divide(1, diagonal, out=np.zeros(len(block)), where=diagonal > 0).astype(block.dtype)
            strength = block**2 * weights
            strength[here, here] = 0
            elsewhere = whole - self.loadings[span].T @ self.loadings[span]
            squares = strength.sum(axis=1, dtype=float) + np.sum(signed[span] @ elsewhere * signed[span], axis=1)
            nearest, entries = np.zeros((_NEIGHBOURS, len(block)), np.int32), np.zeros((_NEIGHBOURS, len(block)))
            for rank in range(_NEIGHBOURS):
                best = strength.argmax(axis=1)
                nearest[rank] = span.start + best
                entries[rank] = np.where(strength[here, best] > 0, block[here, best], 0)
                strength[here, best] = 0
            return Neighbourhood(diagonal, nearest, entries, squares * weights)

        pieces = zip(*self.over_blocks(of_block), strict=True)
        return Neighbourhood(*(np.concatenate(piece, axis=-1) for piece in pieces))
