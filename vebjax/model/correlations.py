"""Correlations between columns, as credible sets need them. A saved fit keeps the strong ones, and not the design."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import numpy as np

from vebjax.model.operators import BLOCK, Neighbours
from vebjax.numerics.batching import in_parallel
from vebjax.numerics.devices import serial_blas

_ALL_PAIRS = 1024  # columns, up to which every pair is worth saving: 8 MB at most
_STRONG = 0.5  # beyond that, the least |r| that is saved, which is the default purity of a set
_ONE_WINDOW = 2048  # columns of a wide design, up to which all their pairs are measured


class Strip(NamedTuple):
    """A rectangle of XᵀX, with its first row and first column."""

    top: int
    left: int
    entries: np.ndarray

    @property
    def rows(self) -> slice:
        return slice(self.top, self.top + self.entries.shape[0])

    @property
    def columns(self) -> slice:
        return slice(self.left, self.left + self.entries.shape[1])


class Correlations(NamedTuple):
    """Every pair of columns with |r| ≥ `floor`, as compressed sparse rows."""

    row_starts: np.ndarray  # (p + 1,)
    columns: np.ndarray
    values: np.ndarray  # |r|
    floor: float

    @classmethod
    def independent(cls, p: int) -> "Correlations":
        return cls(np.zeros(p + 1, int), np.zeros(0, np.int32), np.zeros(0, np.float32), 0.0)

    def table(self, wanted: np.ndarray, floor: float | None = None) -> "Correlations":
        if floor is not None and floor < self.floor:
            raise ValueError(f"a saved fit of this size keeps only |r| ≥ {self.floor}: refit to ask for less purity")
        return self

    def row(self, j: int) -> tuple[np.ndarray, np.ndarray]:
        """The columns that are correlated with column j, in rising order, and their |r|."""
        span = slice(self.row_starts[j], self.row_starts[j + 1])
        return self.columns[span], self.values[span]

    def between(self, j: int, others: np.ndarray) -> np.ndarray:
        """|r| of column j with each of the others, or 0 where that is below the floor."""
        columns, values = self.row(j)
        places = np.searchsorted(columns, others)
        is_listed = np.append(columns, -1)[places] == others
        return np.append(values, 0)[places] * is_listed


@dataclasses.dataclass
class LiveCorrelations:
    """Correlations that are read from the design when they are asked for."""

    strips: Callable[[], Iterable[Strip]]
    inverse_norms: np.ndarray

    def table(self, wanted: np.ndarray, floor: float | None = None) -> Correlations:
        """Among the columns that `wanted` marks. By default, down to the floor that suits a file."""
        if not wanted.any():
            return Correlations.independent(len(wanted))
        if floor is None:
            floor = 0.0 if wanted.sum() <= _ALL_PAIRS else _STRONG
        return self._among(wanted, floor)

    def _among(self, wanted: np.ndarray, floor: float) -> Correlations:
        counts, columns, values = np.zeros(len(wanted), int), [], []
        for strip in self.strips():
            down = strip.top + np.flatnonzero(wanted[strip.rows])
            across = strip.left + np.flatnonzero(wanted[strip.columns])
            strength = np.abs(strip.entries[np.ix_(down - strip.top, across - strip.left)])
            strength = strength * self.inverse_norms[down, None] * self.inverse_norms[across]
            is_kept = strength >= floor
            counts[down] = is_kept.sum(axis=1)
            columns.append(across[np.nonzero(is_kept)[1]].astype(np.int32))
            values.append(np.minimum(strength[is_kept], 1).astype(np.float32))
        return Correlations(np.append(0, np.cumsum(counts)), np.concatenate(columns), np.concatenate(values), floor)


class _Columns(Protocol):
    @property
    def nearest(self) -> Neighbours: ...

    def products(self, left: np.ndarray, right: np.ndarray | None = None, is_exact: bool = True) -> np.ndarray: ...


@dataclasses.dataclass
class ColumnCorrelations(LiveCorrelations):
    """Those of a wide design, from the wanted columns alone.

    Where these are many, each is compared with at least BLOCK on either side, and with its nearest at any distance.
    Other pairs count as uncorrelated, which may split a set but never makes one seem purer than it is.
    """

    design: _Columns
    _last: tuple[np.ndarray, Correlations] | None = None  # sets and saving ask for the same table

    def _among(self, wanted: np.ndarray, floor: float) -> Correlations:
        if self._last is None or self._last[1].floor != floor or not np.array_equal(self._last[0], wanted):
            self._last = wanted.copy(), self._measured(wanted, floor)
        return self._last[1]

    def _strong(self, left: np.ndarray, right: np.ndarray, entries: np.ndarray, floor: float) -> tuple[np.ndarray, ...]:
        """The pairs with |r| ≥ floor, and their |r|. The arrays broadcast against each other."""
        strength = np.abs(entries * self.inverse_norms[left] * self.inverse_norms[right])
        is_kept = (strength >= floor) & (left <= right)
        ends = (np.broadcast_to(each, is_kept.shape)[is_kept].astype(np.int32) for each in (left, right))
        return *ends, np.minimum(strength[is_kept], 1).astype(np.float32)

    def _measured(self, wanted: np.ndarray, floor: float) -> Correlations:
        p, columns = len(wanted), np.flatnonzero(wanted)
        is_few = len(columns) <= _ONE_WINDOW
        windows = [columns] if is_few else np.split(columns, range(BLOCK, len(columns), BLOCK))

        def between(pair: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, ...]:
            left, right = pair
            entries = self.design.products(left, None if left is right else right, is_exact=is_few)
            return self._strong(left[:, None], right, entries, floor)

        with serial_blas(not is_few):
            found = in_parallel(between, [*zip(windows, windows, strict=True), *itertools.pairwise(windows)])
        if not is_few:
            index, cross = (np.asarray(table)[:, columns] for table in self.design.nearest)
            window_of = (np.cumsum(wanted) - 1) // BLOCK
            is_far = wanted[index] & (np.abs(window_of[index] - window_of[columns]) > 1) & (cross != 0)
            ends = np.sort([np.broadcast_to(columns, index.shape)[is_far], index[is_far]], axis=0)
            ends, first = np.unique(ends, axis=1, return_index=True)
            found.append(self._strong(ends[0], ends[1], cross[is_far][first], floor))
        left, right, values = map(np.concatenate, zip(*found, strict=True))
        is_mirrored = left != right
        down, across = np.append(left, right[is_mirrored]), np.append(right, left[is_mirrored])
        order = np.argsort(down.astype(np.int64) * p + across, kind="stable")
        row_starts = np.append(0, np.cumsum(np.bincount(down, minlength=p)))
        return Correlations(row_starts, across[order], np.append(values, values[is_mirrored])[order], floor)
