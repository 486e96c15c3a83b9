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
_NUMBERS_A_COLUMN = 2, 16  # the range that counts there: a costlier prior has a costlier call too
# Numbers in a pass, beyond which a search lasts seconds. Padding would then cost more than a compilation.
_MOST_NUMBERS = 2**22
MOST_ENTRIES = 2**23  # of an array that padding may copy: 64 MB


def padded(size: int, least_step: int = _LEAST_STEP) -> int:
    """Round up by less than an eighth, or than `least_step`, which is a power of two."""
    step = max(1 << max(size.bit_length() - 4, 0), least_step)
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
    is_brief: bool  # whether the work is short beside a compilation

    @classmethod
    def of(cls, prior: _Prior, shape: tuple[int, ...], weight: float = 1) -> Self:
        """For fields of that shape, (problems, ..., p), each of which takes `weight` times as long as in a search for θ."""
        p, entries = int(shape[-1]), math.prod(shape)
        numbers = weight * prior.cost * entries
        is_brief = numbers <= _MOST_NUMBERS and entries <= MOST_ENTRIES
        if prior.coefficients or not is_brief:  # a prior with features has its own length
            return cls(p, p, is_brief)
        problems = shape[0]
        free_columns = int(_FREE_NUMBERS / problems / np.clip(numbers / problems / p, *_NUMBERS_A_COLUMN))
        return cls(p, padded(p, 1 << max(free_columns.bit_length() - 1, 0)), is_brief)

    def add(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: with_zeros(leaf, self.width), tree)

    def cut(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: leaf[..., : self.p], tree)

    def run(self, function: Callable, shared: tuple, problems: tuple, lanes: int = 1, **options: Any) -> Any:
        """`run_batch`, on arguments that `add` has been through."""
        return run_batch(function, shared, problems, lanes, brief=self.is_brief, **options)
