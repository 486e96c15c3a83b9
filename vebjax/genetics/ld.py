"""Blocks of LD from a panel's genotypes, cut where it is weakest and cached on disk."""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vebjax.io.files import replacing, require_writable
from vebjax.io.progress import progress_bar

_WINDOW = 250  # variants on either side of a cut whose LD counts against it
_STRONG = 10  # times the r² that chance alone gives
_CHECKSUM_BYTES = 4

Counts = Callable[[np.ndarray], np.ndarray]


class Blocks(Sequence):
    """LD matrices in a folder, each read only when it is asked for."""

    def __init__(self, folder: Path, count: int) -> None:
        self.folder, self.count_ = folder, count

    def __len__(self) -> int:
        return self.count_

    def __getitem__(self, index: Any) -> Any:
        return np.load(self.folder / f"{range(len(self))[index]}.npy", mmap_mode="r")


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


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)


def _is_intact(path: Path) -> bool:
    data = memoryview(path.read_bytes() if path.is_file() else b"")
    return len(data) > _CHECKSUM_BYTES and _checksum(data[:-_CHECKSUM_BYTES]) == data[-_CHECKSUM_BYTES:]


def _store(path: Path, array: np.ndarray) -> None:
    """With a checksum after the array, which NumPy ignores. Each file appears whole, so runs can share a folder."""
    with replacing(path) as (draft,), draft.open("w+b") as file:
        np.save(file, array)
        file.seek(0)
        file.write(_checksum(file.read()))


def cached_blocks(
    folder: Path, counts_of: Counts, stretches: list[np.ndarray], largest: int, progress: bool | None
) -> Blocks:
    """Correlation matrices in single precision. Any that the folder lacks, or holds damaged, are computed.

    Args:
        folder: the cache of these genotypes, variants and block size, and of no others.
        counts_of: gives the (samples, variants) genotypes of some variants.
        stretches: the variants of each chromosome, in order.
        largest: the most variants in a block.
        progress: whether to show a bar.
    """
    if not _is_intact(sizes_file := folder / "sizes.npy"):
        require_writable(folder)
        cuts = [np.append(cut_points(_cut_costs(counts_of, each), largest), len(each)) for each in stretches]
        _store(sizes_file, np.concatenate(list(map(np.diff, cuts))))
    blocks = np.split(np.concatenate(stretches), np.cumsum(np.load(sizes_file))[:-1])
    for number, block in enumerate(progress_bar(progress, blocks, desc="LD blocks")):
        if not _is_intact(path := folder / f"{number}.npy"):
            columns = _normalized(counts_of(block))
            _store(path, (columns.T @ columns).astype(np.float32))
    return Blocks(folder, len(blocks))
