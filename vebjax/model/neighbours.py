"""Each column's most correlated others, in time linear in the size of X.

Those in a column's own block are read from the block's Gram matrix. Others are proposed by a sketch, in which every
column is a few random combinations of its rows, and are then measured exactly.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from vebjax.model.design import NEAR, NEIGHBOURS, OWN_SEED, in_whole_blocks
from vebjax.model.operators import BLOCK, Neighbours
from vebjax.numerics.arrays import aligned_zeros, as_inputs
from vebjax.numerics.batching import in_parallel
from vebjax.numerics.devices import serial_blas

SKETCH = 64  # combinations, which give a correlation r to within (1 − r²)/8
_SORTINGS = 6  # of the columns by the signs of their sketches. A pair at |r| = 0.95 meets in each about half the time
_SIGNS = 16  # that order one sorting, of which about log₂(p/BLOCK) decide whom a column meets
_BY_CHANCE = 0.55  # the sketched |r| that unrelated columns pass twice in a million
_ALIKE = 1 - 1e-5  # sketched |r|, beyond which columns tie and the first wins, so that all twins point to one
_DIGITS = 9  # of |r|, to which ties are decided likewise
_PAIR_ENTRIES = 2**18  # of X, read at once to measure pairs


def block_width(p: int) -> int:
    return in_whole_blocks(p) if in_whole_blocks(p) % BLOCK else BLOCK


class Scan(NamedTuple):
    """What one pass over the blocks finds."""

    grams: np.ndarray  # (in_whole_blocks(p), block_width(p)), in single precision
    nearest: Neighbours  # within each column's block

    def rescaled(self, factors: np.ndarray) -> "Scan":
        """With each column multiplied by its factor."""
        width = self.grams.shape[1]
        blocks = np.pad(factors, (0, len(self.grams) - len(factors))).astype(np.float32).reshape(-1, width)
        grams = aligned_zeros(self.grams.shape, self.grams.dtype)
        scaled = np.multiply(self.grams.reshape(-1, width, width), blocks[:, None], out=grams.reshape(-1, width, width))
        scaled *= blocks[..., None]
        index, cross = self.nearest
        return Scan(grams, Neighbours(index, cross * factors * factors[index]))


def _strongest(strength: np.ndarray, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The place and the value of each row's largest entry, then of its next, and so on. They are overwritten."""
    here = np.arange(len(strength))
    for _ in range(count):
        best = strength.argmax(axis=1)
        yield best, strength[here, best]
        strength[here, best] = 0


def scan_blocks(gram_of: Callable[[slice], np.ndarray], inverse_norms: np.ndarray, dtype: type) -> Scan:
    """`gram_of` gives the exact Gram matrix of a run of columns."""
    p = len(inverse_norms)
    width = block_width(p)
    grams = aligned_zeros((in_whole_blocks(p), width), np.dtype(dtype))
    index, cross = np.zeros((NEIGHBOURS, p), np.int32), np.zeros((NEIGHBOURS, p))

    def scan(first: int) -> None:
        block = slice(first, min(first + width, p))
        gram = gram_of(block)
        with np.errstate(over="ignore"):  # units that overflow single precision are never swept in it
            grams[block, : len(gram)] = gram
        strength = gram * inverse_norms[block]
        np.fill_diagonal(np.abs(strength, out=strength), 0)
        for rank, (best, value) in enumerate(_strongest(strength, NEIGHBOURS)):
            index[rank, block], cross[rank, block] = first + best, gram[np.arange(len(gram)), best] * (value > 0)

    with serial_blas():
        in_parallel(scan, range(0, p, width))
    return Scan(grams, Neighbours(*as_inputs(index, cross)))


def _proposed(unit: np.ndarray, order: np.ndarray, count: int, floor: np.ndarray) -> np.ndarray:
    """(2, pairs): in each run of BLOCK columns of `order`, each one's `count` likeliest partners from other blocks."""
    homes, pairs = order // block_width(len(unit)), [np.zeros((2, 0), int)]
    for first in range(0, len(order), BLOCK):
        own, home = order[first : first + BLOCK], homes[first : first + BLOCK]
        strength = np.abs(unit[own] @ unit[own].T)
        strength *= home[:, None] != home
        hopeful = np.flatnonzero(strength.max(axis=1) > floor[own])
        for best, value in _strongest(np.minimum(strength[hopeful], _ALIKE), count):
            pairs.append(np.stack([own[hopeful], own[best]])[:, value > floor[own[hopeful]]])
    return np.concatenate(pairs, axis=1)


def _candidates(sketch: np.ndarray, weakest: np.ndarray) -> np.ndarray:
    """(2, pairs) of columns in different blocks that may correlate more than the `weakest` of one's neighbours."""
    lengths = np.linalg.norm(sketch, axis=0)
    unit = np.ascontiguousarray((sketch / np.where(lengths > 0, lengths, 1)).T, np.float32)
    p, random = len(unit), np.random.default_rng(OWN_SEED + 1)
    floor = np.minimum(weakest, 2 * _ALIKE - 1)

    def by_signs(directions: np.ndarray) -> np.ndarray:
        signs = unit @ directions > 0
        order = np.argsort((signs ^ signs[:, :1]) @ (1 << np.arange(_SIGNS)[::-1]), kind="stable")
        return _proposed(unit, order, 1, np.maximum(floor, _BY_CHANCE))

    with serial_blas():
        across_ends = _proposed(unit, np.arange(BLOCK // 2, p), NEIGHBOURS, np.maximum(floor, NEAR))
        far = in_parallel(by_signs, random.standard_normal((_SORTINGS, SKETCH, _SIGNS), np.float32))
    pairs = np.sort(np.concatenate([across_ends, *far], axis=1), axis=0)
    return np.stack(np.divmod(np.unique(pairs[0] * p + pairs[1]), p))


def across_blocks(
    within: Neighbours,
    sketch: np.ndarray,
    columns: Callable[[np.ndarray], np.ndarray],
    n: int,
    inverse_norms: np.ndarray,
) -> Neighbours:
    """The neighbours `within` blocks, with stronger ones from other blocks put in their places.

    Args:
        within: from `scan_blocks`.
        sketch: (SKETCH, p).
        columns: gives some columns of X, as rows.
        n: their length.
        inverse_norms: (p,).
    """
    index, cross = map(np.asarray, within)
    p = len(inverse_norms)
    pairs = _candidates(sketch, np.abs(cross[-1]) * inverse_norms * inverse_norms[index[-1]])
    if not pairs.size:
        return within
    step = max(_PAIR_ENTRIES // n, 1)
    pieces = np.split(pairs, range(step, pairs.shape[1], step), axis=1)
    with serial_blas():
        measured = np.concatenate(in_parallel(lambda piece: np.vecdot(*map(columns, piece)), pieces))
    owners = np.concatenate([np.tile(np.arange(p), NEIGHBOURS), *pairs])
    others = np.concatenate([index.ravel(), *pairs[::-1]], dtype=np.int32)
    entries = np.concatenate([cross.ravel(), measured, measured])
    strength = np.abs(entries) * inverse_norms[owners] * inverse_norms[others]
    order = np.lexsort((others, -strength.round(_DIGITS), owners))
    kept = order[np.searchsorted(owners[order], np.arange(p)) + np.arange(NEIGHBOURS)[:, None]]
    return Neighbours(*as_inputs(others[kept], entries[kept]))
