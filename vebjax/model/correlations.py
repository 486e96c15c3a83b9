"""Correlations between columns, as credible sets need them. A saved fit keeps the strong ones, and not the design."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

_ALL_PAIRS = 1024  # columns, up to which every pair is worth saving: 8 MB at most
_STRONG = 0.5  # beyond that, the least |r| that is saved, which is the default purity of a set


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
