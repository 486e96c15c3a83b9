"""Packed LD as a traceable operator. The stored integers are shared by every trait, and scaled as they are read."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.model.operators import BLOCK, Operator
from vebjax.model.packed_ld import LINE, SPARE_LINES, PackedLD, unit_of
from vebjax.numerics.arrays import Array, as_inputs, put, take
from vebjax.numerics.loops import in_turn
from vebjax.numerics.pytrees import STATIC, pytree

_WINDOW = SPARE_LINES  # lines of a row that are added at once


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
    count lines, so 32 bits serve 137 GB. Every table but `diagonal` is padded with zeros to whole sweep blocks.
    """

    lines: Array
    first: Array
    left: Array
    length: Array
    scale: Array
    own: Array
    loadings: Array  # (padded p, rank)
    signs: Array
    diagonal: Array
    most_windows: int = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(cls, ld: PackedLD, scale: np.ndarray, extra: np.ndarray, diagonal: np.ndarray) -> "PackedOperator":
        """`extra` is added to the diagonal, and is zero wherever `scale` is."""
        top, _, left, width, line = np.repeat(ld.rows.strips, ld.rows.strips[:, 1], axis=0).T
        length = width // LINE
        places = (each.astype(np.int32) for each in (line + (np.arange(ld.p) - top) * length, left // LINE, length))
        own = np.divide(extra, scale, out=np.zeros(ld.p), where=scale > 0)
        padding = 0, -ld.p % BLOCK
        tables = (np.pad(table, [padding, (0, 0)][: table.ndim]) for table in (*places, scale, own, ld.loadings))
        inputs: Any = as_inputs(ld.rows.lines, *tables, ld.signs, diagonal)
        return cls(*inputs, most_windows=-(-int(length.max()) // _WINDOW))  # type: ignore[misc]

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
        def add(j: Array, image: Image) -> Image:
            return self.add(image, j, take(beta, j))

        return in_turn(len(beta), add, self._empty(beta.dtype), lambda j, image: (take(beta, j) == 0, image))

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
