"""The draws of a run, thinned as it grows so that they take bounded memory."""

import dataclasses
from typing import Any

import jax
import numpy as np

from vebjax.methods.gibbs.state import Snapshot
from vebjax.numerics.arrays import rows
from vebjax.numerics.pytrees import pytree


@pytree
class Record:
    """`tables` is a `Snapshot` of (problems, chains, capacity, ...). Rows that were never filled take no memory."""

    tables: Any
    filled: np.ndarray  # (problems,): the rows that hold draws

    @classmethod
    def empty(cls, one: Snapshot, problems: int, chains: int, capacity: int) -> "Record":
        """For draws shaped like `one`."""
        tables = jax.tree.map(lambda x: np.zeros((problems, chains, capacity, *x.shape), x.dtype), one)
        return cls(tables, np.zeros(problems, int))

    def in_precision(self, dtype: type) -> "Record":
        """Able to hold β in that precision, or a higher one."""
        beta = self.tables.beta.astype(np.promote_types(self.tables.beta.dtype, dtype), copy=False)
        return dataclasses.replace(self, tables=self.tables._replace(beta=beta))

    def append(self, problems: np.ndarray, draws: Any) -> None:
        """`draws` is (those problems, chains, count, ...). The problems must have equally many so far."""
        first, count = self.filled[problems[0]], draws.sigma2.shape[2]
        for table, entries in zip(jax.tree.leaves(self.tables), jax.tree.leaves(draws), strict=True):
            table[problems, :, first : first + count] = entries
        self.filled[problems] += count

    def drop_every_other(self, problems: np.ndarray) -> None:
        self.filled[problems] //= 2
        for table in jax.tree.leaves(self.tables):
            for chain in (chain for r in problems for chain in table[r]):
                chain[: len(chain) // 2] = chain[1::2]

    def window(self, problem: int, least: int) -> Any:
        """The rows that count, for every problem. A run that had to be extended may have started badly, so where it
        has more than the `least` draws, up to a fifth are left out.
        """
        filled = self.filled[problem]
        return rows(self.tables, np.s_[:, :, min(filled // 5, max(filled - least, 0)) : filled])

    def spaced(self, problem: int, least: int, count: int) -> Any:
        """So many evenly spaced draws of one problem, with its chains end to end."""
        window = rows(self.window(problem, least), problem)
        picks = np.linspace(0, window.sigma2.size - 1, count).round().astype(int)
        return rows(window, np.unravel_index(picks, window.sigma2.shape))
