"""LD from a panel's genotypes, in blocks that are cut where it is weakest, and the cache that keeps it."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import platformdirs

from vebjax.genetics.stored_ld import DamagedError, PanelBlock, StoredLD, write_ld
from vebjax.genetics.structure import shared_directions
from vebjax.io.progress import progress_bar

_WINDOW = 250  # variants on either side of a cut whose LD counts against it
_STRONG = 10  # times the r² that chance alone gives

Counts = Callable[[np.ndarray], np.ndarray]
Cache = str | os.PathLike | None


def cut_points(costs: np.ndarray, largest: int) -> np.ndarray:
    """The starts of blocks of at most `largest` variants that cut the least LD. A cut before i costs `costs[i]`."""
    size = len(costs)
    totals, previous = np.zeros(size + 1), np.zeros(size + 1, int)
    for end in range(1, size + 1):
        first = max(end - largest, 0)
        previous[end] = first + totals[first:end].argmin()
        # The small constant keeps stretches without LD from being cut into slivers.
        totals[end] = totals[previous[end]] + (costs[end] + 1e-3 if end < size else 0)
    starts = [previous[size]]
    while starts[-1]:
        starts.append(previous[starts[-1]])
    return np.array(starts[::-1])


def _normalized(counts: np.ndarray) -> np.ndarray:
    counts -= counts.mean(axis=0)
    return counts / np.maximum(np.linalg.norm(counts, axis=0), 1e-300)


def _cut_costs(counts_of: Counts, variants: np.ndarray) -> np.ndarray:
    """The sum of the strong r² that each cut would sever."""
    changes = np.zeros(len(variants) + 1)
    for start in range(0, len(variants), _WINDOW):
        columns = _normalized(counts_of(variants[start : start + 2 * _WINDOW]))
        squares = np.tril(np.triu((columns[:, :_WINDOW].T @ columns) ** 2, 1), _WINDOW)
        squares[squares < _STRONG / len(columns)] = 0
        changes[start + 1 : start + 1 + squares.shape[0]] += squares.sum(axis=1)
        changes[start + 1 : start + 1 + squares.shape[1]] -= squares.sum(axis=0)
    return np.maximum(np.cumsum(changes)[:-1], 0)


def panel_blocks(
    counts_of: Counts, samples: int, stretches: list[np.ndarray], largest: int, progress: bool | None
) -> Iterator[PanelBlock]:
    """The correlations of each block, and its part of the LD across blocks.

    Args:
        counts_of: gives the (samples, variants) genotypes of some variants.
        samples: how many there are.
        stretches: the variants of each chromosome, in order.
        largest: the most variants in a block.
        progress: whether to show bars.
    """
    blocks = []
    for stretch in progress_bar(progress, stretches, desc="cutting the LD"):
        blocks += np.split(stretch, cut_points(_cut_costs(counts_of, stretch), largest)[1:])

    def each_block(label: str = "structure") -> Iterator[np.ndarray]:
        return (_normalized(counts_of(block)) for block in progress_bar(progress, blocks, desc=label))

    directions = shared_directions(each_block, np.array([len(block) for block in blocks]), samples)
    for columns in each_block("LD blocks"):
        correlations = columns.T @ columns
        np.fill_diagonal(correlations, 1)  # for a variant that does not vary, too
        yield PanelBlock(correlations, columns.T @ directions)


def cached_ld(cache: Cache, key: bytes, blocks: Iterable[PanelBlock], ld_n: float | None) -> StoredLD:
    """The LD that `key` stands for. `blocks` is read only if the cache lacks it, or holds it damaged."""
    folder = Path(cache or platformdirs.user_cache_path("vebjax") / "ld") / hashlib.sha256(key).hexdigest()[:24]
    try:
        return StoredLD(folder)
    except DamagedError:
        write_ld(folder, blocks, ld_n, pd.DataFrame())
        return StoredLD(folder)


def ld_among(ld: StoredLD, variants: np.ndarray, cache: Cache, progress: bool | None) -> StoredLD:
    """That of some of its variants, in rising order. Eigenvectors do not carry over to a part, so it is stored anew."""
    if len(variants) == ld.p:
        return ld
    key = np.append(ld.checksums, variants).astype(np.int64).tobytes()
    return cached_ld(cache, key, progress_bar(progress, ld.blocks_among(variants), desc="LD blocks"), ld.ld_n)
