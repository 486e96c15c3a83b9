"""The traceable operator of a packed design. It decodes words as it multiplies them, and never stores the numbers."""

import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.model.operators import ColumnOperator
from vebjax.model.packing import WORD_BITS, Coding
from vebjax.numerics.arrays import Array, put, take, take_block
from vebjax.numerics.loops import unless
from vebjax.numerics.pytrees import STATIC, pytree

_TOGETHER = 4  # columns that are added for each read and write of the image


def _pairwise_sum(terms: list[Array]) -> Array:
    """Of a power of two of terms. Short chains of additions keep a core's units busy."""
    while len(terms) > 1:
        terms = list(map(operator.add, terms[::2], terms[1::2]))
    return terms[0]


@pytree
class PackedColumns(ColumnOperator):
    """Column j is `factors[j]` times its codes, less their part along the `basis`.

    The image is (lanes, words), in the order of the codes. It is orthogonal to the basis, so reading needs no
    projection.
    """

    coding: Coding = dataclasses.field(metadata=STATIC)
    words: Array  # (columns, words)
    mean_codes: Array | None  # (columns,), if any entry is missing
    factors: Array  # (columns,)
    basis: Array  # (covariates, lanes, words), orthonormal
    grams: Array
    diagonal: Array

    @property
    def pass_cost(self) -> float:
        return self.coding.lanes * self.words.shape[1]

    def _zeros(self) -> Array:
        return jnp.zeros(self.basis.shape[1:], self.factors.dtype)

    def _decoded(self, fields: Array, gap: int, fill: Array | None) -> Array:
        # Signed integers convert in one vector instruction, and unsigned ones do not.
        codes = fields.astype(jnp.int32).astype(self.factors.dtype)
        return codes if fill is None else jnp.where(fields == np.uint32(gap), fill, codes)

    def _lane(self, words: Array, fill: Array | None, lane: int) -> tuple[Array, float]:
        """One code of each word, times the power of two that is returned: a mask alone is cheaper than a shift too."""
        shift, top = lane * self.coding.bits, self.coding.top
        if shift + self.coding.bits == WORD_BITS:  # which would reach the sign bit
            return self._decoded(words >> np.uint32(shift), top, fill), 1.0
        size = 2.0**shift
        return self._decoded(words & np.uint32(top << shift), top << shift, None if fill is None else fill * size), size

    def _column(self, j: Array) -> Array:
        """Its codes, in the shape of the image."""
        shifts = self.coding.bits * lax.iota(jnp.uint32, self.coding.lanes)
        fields = take(self.words, j) >> shifts[:, None] & np.uint32(self.coding.top)
        return self._decoded(fields, self.coding.top, None if self.mean_codes is None else take(self.mean_codes, j))

    def _lanes(self, first: Array, count: int) -> list[tuple[Array, float]]:
        """`_lane` for each lane of so many columns from first·count on."""
        words = take_block(self.words, first, count)
        fill = None if self.mean_codes is None else take_block(self.mean_codes, first, count)[:, None]
        return [self._lane(words, fill, lane) for lane in range(self.coding.lanes)]

    def _products(self, image: Array, first: Array, count: int) -> Array:
        terms = [codes * (image[lane] / size) for lane, (codes, size) in enumerate(self._lanes(first, count))]
        return _pairwise_sum(terms).sum(axis=1) * take_block(self.factors, first, count)

    def _projected(self, image: Array) -> Array:
        def without(c: Array, image: Array) -> Array:
            direction = take(self.basis, c)
            return image - jnp.sum(jnp.sum(direction * image, axis=1)) * direction

        return lax.fori_loop(0, len(self.basis), without, image) if len(self.basis) else image

    def _with_codes(self, image: Array, k: Array, changes: Array) -> tuple[Array, Array]:
        """The image with a block's codes added and nothing projected out, and how many columns that took."""
        size = self.block_size

        def note(i: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
            places, count = found
            return put(places, count, jnp.asarray(i, jnp.int32)), count + (take(changes, i) != 0)

        places, count = lax.fori_loop(0, size, note, (jnp.zeros(size, jnp.int32), jnp.zeros((), jnp.int32)))

        def term(rank: Array) -> Array:
            i = take(places, rank)
            weight = jnp.where(rank < count, take(changes, i) * take(self.factors, k * size + i), 0)
            return weight * self._column(k * size + i)

        def add_group(state: tuple[Array, Array]) -> tuple[Array, Array]:
            rank, image = state
            return rank + _TOGETHER, image + _pairwise_sum([term(rank + i) for i in range(_TOGETHER)])

        _, image = lax.while_loop(lambda state: state[0] < count, add_group, (jnp.zeros((), jnp.int32), image))
        return image, count

    def entries(self, image: Array, k: Array) -> Array:
        return self._products(image, k, self.block_size)

    def entry(self, image: Array, j: Array) -> Array:
        return self._products(image, j, 1)[0]

    def add(self, image: Array, j: Array, change: Array) -> Array:
        return self._projected(image + change * take(self.factors, j) * self._column(j))

    def add_block(self, image: Array, k: Array, changes: Array) -> Array:
        image, count = self._with_codes(image, k, changes)
        return unless(count == 0, self._projected, image)

    def image_of_draw(self, beta: Array) -> Array:
        blocks = self._split(beta)

        def add(k: Array, image: Array) -> Array:
            return self.add_block(image, k, take(blocks, k))

        return lax.fori_loop(0, len(blocks), add, self._zeros())

    # The last two serve derivatives. Without checkpoints, reverse mode would keep every decoded block.

    def image(self, beta: Array) -> Array:
        @jax.checkpoint
        def add(image: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
            k, weights = block
            return image + jnp.stack([weights @ codes / size for codes, size in self._lanes(k, self.block_size)]), None

        weights = self._split(beta) * self._split(self.factors)
        image, _ = lax.scan(add, self._zeros(), (jnp.arange(len(weights)), weights))
        return self._projected(image)

    def product(self, image: Array) -> Array:
        entries = jax.checkpoint(functools.partial(self.entries, image))
        return lax.map(entries, jnp.arange(len(self.words) // self.block_size)).ravel()[: len(self.diagonal)]
