"""Packed LD as a traceable operator. The stored integers are shared by every trait, and scaled as they are read."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.model.operators import Operator
from vebjax.model.packed_ld import LINE, PackedLD, unit_of
from vebjax.numerics.arrays import Array, as_inputs, put, take
from vebjax.numerics.loops import in_turn
from vebjax.numerics.pytrees import STATIC, pytree

_WINDOW = 8  # lines of a row that are added at once
import os
_PASS_COST = 256*int(os.environ.get('SW',2))


class Image(NamedTuple):
    """Of u = scale·β."""

    within: Array  # the blocks times u, plus own·β; padded
    across: Array  # signs·loadingsᵀu, (rank,)


def _window(array: Array, start: Array, size: int) -> Array:
    return lax.dynamic_slice_in_dim(array, start, size, allow_negative_indices=False)


@pytree
class PackedOperator(Operator):
    """diag(scale)·(blocks + loadings·diag(signs)·loadingsᵀ)·diag(scale) + diag(scale·own).

    Row j of the blocks is `length[j]` lines from `lines[first[j]]` on, and begins at column LINE·`left[j]`. Offsets
    count lines, so 32 bits serve 137 GB.
    """

    lines: Array
    first: Array
    left: Array
    length: Array
    scale: Array
    own: Array
    loadings: Array  # (p, rank)
    diagonal: Array
    signs: Array
    most_windows: int = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(cls, ld: PackedLD, scale: np.ndarray, extra: np.ndarray, size: int, dtype: type) -> "PackedOperator":
        """With columns of zeros added up to `size`. `extra` is added to the diagonal, and is zero where `scale` is."""
        top, _, left, width, line = np.repeat(ld.rows.strips, ld.rows.strips[:, 1], axis=0).T
        length = width // LINE
        own = np.divide(extra, scale, out=np.zeros(ld.p), where=scale > 0)

        def padded(table: np.ndarray, dtype: type) -> np.ndarray:
            return np.pad(table.astype(dtype), [(0, size - ld.p)] + [(0, 0)] * (table.ndim - 1))

        places = line + (np.arange(ld.p) - top) * length, left // LINE, length
        numbers = scale, own, ld.loadings, scale**2 * ld.neighbourhood.diagonal + extra
        tables = [padded(table, np.int32) for table in places] + [padded(table, dtype) for table in numbers]
        fields: Any = *as_inputs(ld.rows.lines, *tables, ld.signs.astype(dtype)), -(-int(length.max()) // _WINDOW)
        return cls(*fields)

    @property
    def pass_cost(self) -> float:
        return _PASS_COST

    def _lines_of(self, j: Array, offset: Array, count: int, weight: Array) -> Array:
        """`weight` times so many lines of row j, from its line `offset` on, with zeros outside the row."""
        length = take(self.length, j)
        places = offset + jnp.arange(count, dtype=jnp.int32)
        weights = jnp.where((places >= 0) & (places < length), weight * unit_of(self.lines.dtype), 0)
        lines = _window(self.lines, take(self.first, j) + offset, count)
        return (lines.astype(weight.dtype) * weights[:, None]).ravel()

    def _add(self, image: Any, j: Array, change: Array, windows: Array | int) -> Any:
        dtype = image.within.dtype
        weight = change.astype(dtype) * take(self.scale, j).astype(dtype)

        def add_window(number: Array, within: Array) -> Array:
            offset = (number * _WINDOW).astype(jnp.int32)
            start = (take(self.left, j) + offset) * LINE
            total = _window(within, start, _WINDOW * LINE) + self._lines_of(j, offset, _WINDOW, weight)
            return lax.dynamic_update_slice_in_dim(within, total, start, 0, allow_negative_indices=False)

        within = lax.fori_loop(0, windows, add_window, image.within)
        within = put(within, j, take(within, j) + change.astype(dtype) * take(self.own, j).astype(dtype))
        return Image(within, image.across + weight * (take(self.loadings, j) * self.signs).astype(dtype))

    def add(self, image: Any, j: Array, change: Array) -> Any:
        return self._add(image, j, change, lax.div(take(self.length, j) + (_WINDOW - 1), np.int32(_WINDOW)))

    def _empty(self, dtype: np.dtype) -> Image:
        return Image(jnp.zeros(len(self.scale) + _WINDOW * LINE, dtype), jnp.zeros(len(self.signs), dtype))

    def image(self, beta: Array) -> Any:
        # A loop of fixed length has a reverse derivative.
        def add(j: Array, image: Image) -> Image:
            return self._add(image, j, take(beta, j), self.most_windows)

        return in_turn(len(beta), add, self._empty(beta.dtype))

    def image_of_draw(self, beta: Array) -> Any:
        empty: Any = self._empty(beta.dtype)
        return self._added(empty, 0, beta, skips_zeros=True)

    def _stretch(self, image: Any, start: Array | int, size: int) -> Array:
        """So many entries of XᵀXβ."""
        within, scale, loadings = (
            _window(table, jnp.asarray(start), size).astype(image.within.dtype)
            for table in (image.within, self.scale, self.loadings)
        )
        return scale * (within + jnp.sum(loadings * image.across, axis=1))

    def product(self, image: Any) -> Array:
        return self._stretch(image, 0, len(self.diagonal))

    def entry(self, image: Any, j: Array) -> Array:
        return self._stretch(image, j, 1)[0]

    def entries(self, image: Any, k: Array) -> Array:
        return self._stretch(image, k * self.block_size, self.block_size)

    def row(self, j: Array) -> Array:
        # A block starts on a line, since it is either the only one or a whole number of lines.
        size = self.block_size
        start = j - lax.rem(j, jnp.asarray(size, j.dtype))
        offset = lax.div(start.astype(jnp.int32), np.int32(LINE)) - take(self.left, j)
        within = self._lines_of(j, offset, -(-size // LINE), take(self.scale, j))[:size]
        within += jnp.where(jnp.arange(size, dtype=j.dtype) == j - start, take(self.own, j), 0)
        across = take(self.scale, j) * take(self.loadings, j) * self.signs
        return _window(self.scale, start, size) * (within + jnp.sum(_window(self.loadings, start, size) * across, axis=1))
