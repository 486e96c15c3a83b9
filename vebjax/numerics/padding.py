"""Round sizes up to a few, so that problems of nearly one size share compiled programs.

A field of (0, 0) says nothing, and neither does a column of zeros, so padding moves a result by rounding alone.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Protocol, Self

import jax
import numpy as np

from vebjax.numerics.arrays import Tree
from vebjax.numerics.batching import run_batch

_LEAST_STEP = 16
# Numbers that a pass over the fields may always gain: its time is then still mostly that of the call.
_FREE_NUMBERS = 256
_NUMBERS_A_COLUMN = 4, 16  # the range that counts there, so one problem may gain 64 columns, or 16 at least
# Numbers in a pass, beyond which a search lasts seconds. Padding would then cost more than a compilation.
_MOST_NUMBERS = 2**22
_BRIEF_FIELDS = 2**15  # up to which a search is short beside its compilation: both grow with the prior's cost
MOST_ENTRIES = 2**23  # of an array that padding may copy: 64 MB


def padded(size: int, least_step: int = _LEAST_STEP, parts: int = 8) -> int:
    """Round up by less than `size`/`parts`, or than `least_step`. Both of those are powers of two."""
    step = max((1 << size.bit_length()) // (2 * parts), least_step)
    return -(-size // step) * step


def with_zeros(array: Any, *sizes: int) -> Any:
    """The array with its last axes filled up to these sizes."""
    shape = np.shape(array)
    if shape[-len(sizes) :] == sizes:
        return array
    filled = np.zeros(shape[: -len(sizes)] + sizes, array.dtype)
    filled[tuple(map(slice, shape))] = array
    return filled


class _Prior(Protocol):
    @property
    def cost(self) -> int: ...

    @property
    def coefficients(self) -> int | None: ...


@dataclasses.dataclass(frozen=True)
class Padding:
    """How the p coefficients of a batch go through compiled code, on the last axis of its arrays."""

    p: int
    width: int
    is_brief: bool  # whether a hurried compilation, whose code is a little slower, pays

    @classmethod
    def of(cls, prior: _Prior, shape: tuple[int, ...], weight: float = 1) -> Self:
        """For fields of shape (problems, ..., p). Each takes `weight` times as long as in a search for θ."""
        p, entries = int(shape[-1]), math.prod(shape)
        numbers = weight * prior.cost * entries
        is_brief = min(weight, 1) * entries <= _BRIEF_FIELDS
        if prior.coefficients or numbers > _MOST_NUMBERS or entries > MOST_ENTRIES:  # features fix a prior's length
            return cls(p, p, is_brief)
        problems = shape[0]
        free_columns = int(_FREE_NUMBERS / problems / np.clip(numbers / problems / p, *_NUMBERS_A_COLUMN))
        least_step = 1 << max(free_columns.bit_length() - 1, 0)
        # Larger work goes in finer steps, since the copy takes time too.
        return cls(p, padded(p, least_step, 8 if is_brief else 16), is_brief)

    def add(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: with_zeros(leaf, self.width), tree)

    def cut(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: leaf[..., : self.p], tree)

    def run(self, function: Callable, shared: tuple, problems: tuple, lanes: int = 1, **options: Any) -> Any:
        """`run_batch`, on arguments that `add` has been through."""
        return run_batch(function, shared, problems, lanes, brief=self.is_brief, **options)
