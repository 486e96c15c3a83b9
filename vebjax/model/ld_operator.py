"""Packed LD as a traceable operator. The stored integers are shared by every trait, and scaled as they are read."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.model.operators import Operator
from vebjax.model.packed_ld import PackedLD, unit_of
from vebjax.numerics.arrays import Array, as_inputs, put, take
from vebjax.numerics.loops import in_turn
from vebjax.numerics.pytrees import STATIC, pytree

_WINDOW = 256  # entries of a row that are added at once, so that a short row costs little beside a long one


class Image(NamedTuple):
    """Of u = scale·β."""

    within: Array  # the blocks times u, plus own·β; padded
    across: Array  # signs·loadingsᵀu, (rank,)


def _window(array: Array, start: Array | int, size: int) -> Array:
    return lax.dynamic_slice_in_dim(array, start, size, allow_negative_indices=False)


@pytree
class PackedOperator(Operator):
    """diag(scale)·(blocks + loadings·diag(signs)·loadingsᵀ)·diag(scale) + diag(scale·own)."""

    pages: Array
    places: Array  # (p, 4): each row's page, its offset there, its first column and its length
    scale: Array
    own: Array
    loadings: Array  # (p, rank)
    diagonal: Array
    signs: Array
    most_windows: int = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(cls, ld: PackedLD, scale: np.ndarray, extra: np.ndarray, size: int, dtype: type) -> "PackedOperator":
        """With columns of zeros added up to `size`. `extra` is added to the diagonal, and is zero where `scale` is."""

        def padded(table: np.ndarray, dtype: type) -> np.ndarray:
            return np.pad(table.astype(dtype), [(0, size - ld.p)] + [(0, 0)] * (table.ndim - 1))

        top, _, left, width, start = np.repeat(ld.rows.strips, ld.rows.strips[:, 1], axis=0).T
        page, offset = np.divmod(start + (np.arange(ld.p) - top) * width, ld.rows.pages.shape[1])
        places = padded(np.column_stack([page, offset, left, width]), np.int32)
        own = np.divide(extra, scale, out=np.zeros(ld.p), where=scale > 0)
        diagonal = scale**2 * ld.neighbourhood.diagonal + extra
        tables = (padded(table, dtype) for table in (scale, own, ld.loadings, diagonal))
        arrays: Any = as_inputs(ld.rows.pages, places, *tables, ld.signs.astype(dtype))
        return cls(*arrays, most_windows=-(-int(width.max()) // _WINDOW))  # type: ignore[misc]

    @property
    def pass_cost(self) -> float:
        """Only the rows of changed coefficients are read, so the fewest sweeps a pass are best."""
        return 0

    def _part_of_row(self, j: Array, column: Array, size: int, weight: Array) -> Array:
        """`weight` times row j of the blocks, at so many columns from that one on, of which one must be in the row."""
        page, offset, left, length = take(self.places, j)
        skipped = column.astype(jnp.int32) - left
        entries = lax.dynamic_slice(self.pages, (page, offset + skipped), (1, size), allow_negative_indices=False)[0]
        along = skipped + jnp.arange(size, dtype=jnp.int32)
        scaled = entries.astype(weight.dtype) * (weight * unit_of(self.pages.dtype))
        return jnp.where((along >= 0) & (along < length), scaled, 0)

    def _add(self, image: Any, j: Array, change: Array, windows: Array | int) -> Image:
        change = change.astype(image.within.dtype)
        weight, left = change * take(self.scale, j), take(self.places, j)[2]

        def add_window(number: Array, within: Array) -> Array:
            start = left + number * _WINDOW
            total = _window(within, start, _WINDOW) + self._part_of_row(j, start, _WINDOW, weight)
            return lax.dynamic_update_slice_in_dim(within, total, start, 0, allow_negative_indices=False)

        within = lax.fori_loop(0, windows, add_window, image.within)
        within = put(within, j, take(within, j) + change * take(self.own, j))
        return Image(within, image.across + weight * take(self.loadings, j) * self.signs)

    def add(self, image: Any, j: Array, change: Array) -> Any:
        length = take(self.places, j)[3]
        return self._add(image, j, change, lax.div(length + (_WINDOW - 1), np.int32(_WINDOW)))

    def _empty(self, dtype: np.dtype) -> Any:
        return Image(jnp.zeros(len(self.scale) + _WINDOW, dtype), jnp.zeros(len(self.signs), dtype))

    def image(self, beta: Array) -> Any:
        # Only loops of fixed length have reverse derivatives.
        def add(j: Array, image: Image) -> Image:
            return self._add(image, j, take(beta, j), self.most_windows)

        return in_turn(len(beta), add, self._empty(beta.dtype))

    def image_of_draw(self, beta: Array) -> Any:
        return self._added(self._empty(beta.dtype), 0, beta, skips_zeros=True)

    def _scaled(self, within: Array, across: Array, start: Array | int) -> Array:
        """Entries of XᵀXβ from `start` on, given those of an image."""
        scale, loadings = (_window(table, start, len(within)) for table in (self.scale, self.loadings))
        return scale * (within + jnp.sum(loadings * across, axis=1))

    def product(self, image: Any) -> Array:
        return self._scaled(image.within[: len(self.diagonal)], image.across, 0)

    def entry(self, image: Any, j: Array) -> Array:
        return self._scaled(_window(image.within, j, 1), image.across, j)[0]

    def entries(self, image: Any, k: Array) -> Array:
        start = k * self.block_size
        return self._scaled(_window(image.within, start, self.block_size), image.across, start)

    def row(self, j: Array) -> Array:
        size, scale = self.block_size, take(self.scale, j)
        inside = lax.rem(j, jnp.asarray(size, j.dtype))
        own = jnp.where(jnp.arange(size, dtype=j.dtype) == inside, take(self.own, j), 0)
        within = self._part_of_row(j, j - inside, size, scale) + own
        return self._scaled(within, scale * take(self.loadings, j) * self.signs, j - inside)
