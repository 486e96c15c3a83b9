"""Matrices of small whole numbers, such as genotypes, held in 2 to 16 bits an entry and decoded a tile at a time."""

import abc
import dataclasses
import functools
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from vebjax.io.validation import TooLargeError, require_memory
from vebjax.model.design import in_whole_blocks
from vebjax.model.operators import BLOCK
from vebjax.numerics.arrays import aligned_zeros
from vebjax.numerics.batching import in_parallel
from vebjax.numerics.devices import serial_blas
from vebjax.numerics.padding import padded

WORD_BITS = 32
_TILE_ROWS = 2048  # with a block of columns, a tile that stays in the cache
_GROUPS = 8  # of blocks, whose sums are added up in a fixed order on any number of cores
_IN_MEMORY = 2**30  # bytes, beyond which the words lie in a temporary file that the system may page out
_NUMBERS_A_COLUMN = 2 * BLOCK  # that a fit holds beside the words, at the least: the blocks' Gram matrices, and draws


class Coding(NamedTuple):
    """A code of so many bits stands for lowest + step·code."""

    bits: int
    lowest: float = 0.0
    step: float = 1.0

    @property
    def top(self) -> int:
        """The highest code, which marks a missing entry in a matrix that has any."""
        return (1 << self.bits) - 1

    @property
    def lanes(self) -> int:
        """Codes in a word."""
        return WORD_BITS // self.bits


@functools.cache
def _byte_table(bits: int, dtype: type) -> np.ndarray:
    """The codes in each of the 256 bytes."""
    return (np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1).astype(dtype)


def _in_bytes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Rows of unsigned codes, joined in pairs until they fill bytes."""
    while bits < 8:
        if codes.shape[1] % 2:
            codes = np.pad(codes, ((0, 0), (0, 1)))
        if codes.flags.c_contiguous:
            pairs = codes.view("<u2")
            codes = (pairs | pairs >> 8 - bits).astype(np.uint8)
        else:
            codes = codes[:, ::2] + codes[:, 1::2] * np.uint8(1 << bits)
        bits *= 2
    return np.ascontiguousarray(codes).view(np.uint8) if bits > 8 else codes


def _totals(words: np.ndarray, coding: Coding) -> tuple[np.ndarray, np.ndarray]:
    """For each row of words, the sum of its codes and how many of them are the top one."""
    first_bits = np.uint32(sum(1 << shift for shift in range(0, WORD_BITS, coding.bits)))
    planes = [words >> bit & first_bits for bit in range(coding.bits)]
    ones = np.bitwise_count([*planes, np.bitwise_and.reduce(planes)]).sum(axis=2, dtype=int)
    return (1 << np.arange(coding.bits)) @ ones[:-1], ones[-1]


def _word_shape(n: int, p: int, coding: Coding) -> tuple[int, int]:
    return in_whole_blocks(p), padded(-(-n // coding.lanes))


def _require_room(n: int, p: int, coding: Coding) -> None:
    """Refuse a matrix that is too large to fit even when packed."""
    numbers = math.prod(_word_shape(n, p, coding)) / 2 + _NUMBERS_A_COLUMN * p
    require_memory(numbers, f"a design of {n:,} rows and {p:,} columns, even at {coding.bits} bits an entry,")


def _zero_words(shape: tuple[int, int]) -> np.ndarray:
    size = 4 * math.prod(shape)
    if size <= _IN_MEMORY:
        return aligned_zeros(shape, np.dtype(np.uint32))
    folder = tempfile.gettempdir()
    if size > shutil.disk_usage(folder).free:
        raise TooLargeError(f"the packed design needs {size / 1e9:,.1f} GB in {folder}: set TMPDIR to a larger folder")
    with tempfile.TemporaryFile() as file:  # it has no name, and goes with the last use of the map
        return np.asarray(np.memmap(file, np.uint32, "w+", shape=shape))


def blocks_of(p: int) -> list[slice]:
    return [slice(first, min(first + BLOCK, p)) for first in range(0, p, BLOCK)]


@dataclasses.dataclass(frozen=True, eq=False)
class PackedMatrix:
    """An (n, p) matrix. Row `lanes·w + s` of column j is the s-th code, from the low end, of `words[j, w]`."""

    words: np.ndarray  # with columns and rows of zeros added, so that folds share compiled code
    n: int
    coding: Coding
    mean_codes: np.ndarray  # (p,): which missing entries take
    missing: np.ndarray  # (p,): how many there are

    @classmethod
    def of(cls, read: Callable[[slice], np.ndarray], n: int, p: int, coding: Coding, has_gaps: bool) -> Self:
        """`read` gives the unsigned codes of some columns, (columns, n). It is called from several threads.

        With `has_gaps` the top code marks a missing entry.
        """
        _require_room(n, p, coding)
        words = _zero_words(_word_shape(n, p, coding))

        def pack(columns: slice) -> tuple[np.ndarray, np.ndarray]:
            packed = _in_bytes(read(columns), coding.bits)
            words[columns].view(np.uint8)[:, : packed.shape[1]] = packed
            return _totals(words[columns], coding)

        sums, tops = np.concatenate(in_parallel(pack, blocks_of(p)), axis=1)
        missing = tops * has_gaps
        return cls(words, n, coding, (sums - coding.top * missing) / np.maximum(n - missing, 1), missing)

    def __len__(self) -> int:
        return self.n

    @property
    def shape(self) -> tuple[int, int]:
        return self.n, len(self.mean_codes)

    @property
    def means(self) -> np.ndarray:
        return self.coding.lowest + self.coding.step * self.mean_codes

    def filled_with(self, means: np.ndarray) -> Self:
        """With these values, (p,), for the missing entries."""
        return dataclasses.replace(self, mean_codes=(means - self.coding.lowest) / self.coding.step)

    def codes(self, columns: slice | np.ndarray, rows: slice, dtype: type = np.float64) -> np.ndarray:
        """(columns, rows), with missing entries filled. `rows` must start at a multiple of 4."""
        bits, (start, stop, _) = self.coding.bits, rows.indices(self.n)
        codes: np.ndarray
        if bits >= 8:
            codes = self.words.view(f"<u{bits // 8}")[: self.shape[1]][columns, start:stop].astype(dtype)
        else:
            packed = self.words.view(np.uint8)[: self.shape[1]][columns, start * bits // 8 : -(-stop * bits // 8)]
            codes = _byte_table(bits, dtype).take(packed, axis=0, mode="wrap")
            codes = codes.reshape(len(packed), -1)[:, : stop - start]
        if self.missing[columns].any():
            np.copyto(codes, self.mean_codes[columns, None].astype(dtype), where=codes == self.coding.top)
        return codes

    def tiles(self, columns: slice | np.ndarray, dtype: type = np.float64) -> Iterator[tuple[slice, np.ndarray]]:
        """The codes of some columns, a few rows at a time."""
        for start in range(0, self.n, _TILE_ROWS):
            rows = slice(start, start + _TILE_ROWS)
            yield rows, self.codes(columns, rows, dtype)

    def products(self, left: slice | np.ndarray, right: slice | np.ndarray | None, is_exact: bool) -> np.ndarray:
        """Of the codes of two sets of columns, or of one with itself."""
        # A tile's sums of products of 4-bit codes are below 2²⁴, so single precision holds them exactly.
        has_means = any(self.missing[each].any() for each in (left, right) if each is not None)
        dtype = np.float64 if is_exact and (has_means or self.coding.bits > 4) else np.float32
        total = np.zeros(())
        for rows, tile in self.tiles(left, dtype):
            total = total + tile @ (tile if right is None else self.codes(right, rows, dtype)).T
        return total

    def combined(self, weights: np.ndarray) -> np.ndarray:
        """The columns' codes summed under each row of `weights`, (m, p), and in its precision."""
        used = np.flatnonzero(weights.any(axis=0))

        def total_of(group: np.ndarray) -> np.ndarray:
            total = np.zeros((len(weights), self.n), weights.dtype)
            for block in blocks_of(len(group)):
                own = weights[:, group[block]]
                for rows, tile in self.tiles(group[block], weights.dtype.type):
                    total[:, rows] += own @ tile
            return total

        with serial_blas():
            return functools.reduce(np.add, in_parallel(total_of, np.array_split(used, _GROUPS)))

    def against(self, vectors: np.ndarray) -> np.ndarray:
        """The product of each column's codes with each row of `vectors`, (m, n), in its precision."""

        def products(columns: slice) -> Any:
            return sum(tile @ vectors[:, rows].T for rows, tile in self.tiles(columns, vectors.dtype.type))

        with serial_blas():
            return np.concatenate(in_parallel(products, blocks_of(self.shape[1]))).T

    def __matmul__(self, weights: np.ndarray) -> np.ndarray:
        """The matrix times `weights`, (p, m)."""
        return self.coding.step * self.combined(weights.T).T + self.coding.lowest * weights.sum(axis=0)

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Some rows as numbers, from a multiple of 4 on."""
        count = len(range(self.n)[rows])
        require_memory(3 * count * self.shape[1], f"expanding {count:,} rows of {self.shape[1]:,} columns")
        return self.coding.lowest + np.multiply(self.coding.step, self.codes(slice(None), rows).T, order="C")


class PackedSource(abc.ABC):
    """Data outside memory that `fit` and `predict` take as X."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abc.abstractmethod
    def names(self) -> list[str]:
        """The columns' labels."""

    @abc.abstractmethod
    def packed(self) -> PackedMatrix: ...

    @abc.abstractmethod
    def metadata(self, matrix: PackedMatrix) -> dict[str, Any]:
        """What a fit of `packed()` must keep in order to predict from other data of this kind."""

    @abc.abstractmethod
    def packed_like(self, names: list | None, metadata: dict[str, Any]) -> PackedMatrix:
        """With the columns of the fit that has these names and metadata."""


def _whole_range(values: np.ndarray) -> tuple[float, float] | None:
    """The least and the greatest, if all are whole numbers within 8 bits of each other."""
    low, high = float(values.min()), float(values.max())
    if not (high - low < 256 and abs(low) < 2**15):  # which NaN fails too
        return None
    return (low, high) if values.dtype.kind != "f" or (values == np.rint(values)).all() else None


def packed_if_whole(X: np.ndarray, may_shift: bool) -> PackedMatrix | None:
    """X packed, if it holds small whole numbers. Unless `may_shift`, codes must be the numbers themselves."""
    if X.dtype.kind not in "biuf" or _whole_range(X[:2]) is None:
        return None
    _require_room(len(X), X.shape[1], Coding(2))  # before all of it is read
    pieces = [X[:, columns] for columns in blocks_of(X.shape[1])] if X.flags.f_contiguous else np.array_split(X, 64)
    ranges = in_parallel(_whole_range, filter(np.size, pieces))
    if None in ranges:
        return None
    low, high = np.min(ranges), np.max(ranges)
    lowest = low if may_shift else 0.0
    if low < lowest or high - lowest > 255:
        return None

    def read(columns: slice) -> np.ndarray:
        values = X[:, columns].T
        return (values - lowest if lowest else values).astype(np.uint8)

    bits = next(bits for bits in (2, 4, 8) if high - lowest < 1 << bits)
    return PackedMatrix.of(read, len(X), X.shape[1], Coding(bits, float(lowest)), has_gaps=False)
