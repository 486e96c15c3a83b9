"""XᵀX as traceable operators. Each keeps an *image* of β, from which entries of XᵀXβ are cheap to read and update."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.numerics.arrays import Array, put, take
from vebjax.numerics.loops import in_turn, unless
from vebjax.numerics.pytrees import pytree

Update = Callable[[Array, Array], Array]  # (j, (XᵀXβ)ⱼ without βⱼ's own term) → the new βⱼ
BLOCK = 32  # columns swept together: enough for a matrix product, while their Gram matrix stays small
_ROUNDING = 8  # epsilons of yᵀy that may be lost when a residual is found by subtraction


class Swept(NamedTuple):
    """β and its image, during a sweep or after it."""

    beta: Array
    image: Array
    others: Array  # what each update was given


class Operator:
    """XᵀX for p columns. `beta` is always (p,), and the shape of an image is the operator's own."""

    diagonal: Array  # (p,)

    def image(self, beta: Array) -> Array:
        """The image of β, computed afresh."""
        raise NotImplementedError

    def image_of_draw(self, beta: Array) -> Array:
        """`image` for a β that may be mostly zeros, without derivatives."""
        return self.image(beta)

    def _added_up(self, beta: Array, padding: int, skips_zeros: bool) -> Array:
        """The image, one coordinate at a time. It has `padding` more entries than β."""

        def add(j: Array, image: Array) -> Array:
            return self.add(image, j, take(beta, j))

        def is_zero(j: Array, image: Array) -> tuple[Array, Array]:
            return take(beta, j) == 0, image

        empty = jnp.zeros(len(beta) + padding, beta.dtype)
        return in_turn(len(beta), add, empty, is_zero if skips_zeros else None)

    def product(self, image: Array) -> Array:
        """XᵀXβ."""
        return image[: len(self.diagonal)]

    def entry(self, image: Array, j: Array) -> Array:
        """(XᵀXβ)ⱼ."""
        return take(image, j)

    def add(self, image: Array, j: Array, change: Array) -> Array:
        """The image after βⱼ grows by `change`."""
        raise NotImplementedError

    def energy(self, beta: Array, image: Array) -> Array:
        """‖Xβ‖²."""
        return beta @ self.product(image)

    def sweep(
        self,
        update: Update,
        beta: Array,
        image: Array,
        backward: Array | bool = False,
        stays_zero: Update | None = None,
    ) -> Swept:
        """Update every coordinate in turn, as coordinate ascent and Gibbs sampling do.

        Args:
            update: Gives the new βⱼ from j and Σᵢ (XᵀX)ⱼᵢ βᵢ over i ≠ j.
            beta: The coefficients before the sweep, (p,).
            image: Their image.
            backward: Whether to run from the last coordinate to the first.
            stays_zero: A cheap test, on the arguments of `update`, that βⱼ is zero and will stay so.
        """
        size = len(beta)

        def coordinate(step: Array) -> Array:
            return jnp.where(backward, size - 1 - step, step)

        def can_skip(step: Array, state: Swept) -> tuple[Array, Swept]:
            assert stays_zero is not None
            j = coordinate(step)
            others = self.entry(state.image, j)  # βⱼ has no term of its own to remove if it is zero
            return stays_zero(j, others), state._replace(others=put(state.others, j, others))

        def visit(step: Array, state: Swept) -> Swept:
            j = coordinate(step)
            without_own = self.entry(state.image, j) - take(self.diagonal, j) * take(beta, j)
            others = put(state.others, j, without_own)
            # Values are read back from where they were put, or XLA would compute them again for each use.
            new = put(state.beta, j, update(j, take(others, j)))
            change = take(new, j) - take(beta, j)
            moved = unless(change == 0, lambda image: self.add(image, j, change), state.image)
            return Swept(new, moved, others)

        return in_turn(size, visit, Swept(beta, image, beta), None if stays_zero is None else can_skip)


@pytree
class Gram(Operator):
    """The matrix itself, perhaps in a lower precision than β. The image is XᵀXβ."""

    matrix: Array  # (p, p)
    diagonal: Array

    def image(self, beta: Array) -> Array:
        return self.matrix @ beta

    def image_of_draw(self, beta: Array) -> Array:
        # A product would first copy the whole matrix into β's precision.
        return self.image(beta) if self.matrix.dtype == beta.dtype else self._added_up(beta, 0, skips_zeros=True)

    def add(self, image: Array, j: Array, change: Array) -> Array:
        return image + change * take(self.matrix, j)


@pytree
class Banded(Operator):
    """A block-diagonal matrix. Row j holds the entries from column `starts[j]` on; the image is XᵀXβ, padded."""

    rows: Array  # (p, width)
    starts: Array  # (p,)
    diagonal: Array

    def image(self, beta: Array) -> Array:
        return self._added_up(beta, self.rows.shape[1], skips_zeros=False)

    def image_of_draw(self, beta: Array) -> Array:
        return self._added_up(beta, self.rows.shape[1], skips_zeros=True)

    def add(self, image: Array, j: Array, change: Array) -> Array:
        start, row = take(self.starts, j), take(self.rows, j)
        window = lax.dynamic_slice_in_dim(image, start, len(row), allow_negative_indices=False)
        return lax.dynamic_update_slice_in_dim(image, window + change * row, start, 0, allow_negative_indices=False)


@pytree
class Columns(Operator):
    """X itself, for when XᵀX would be larger or is not worth forming. The image is Xβ.

    `blocks` holds the columns as (blocks, BLOCK, n), padded with zeros, and `grams` the Gram matrix of each block.
    """

    blocks: Array
    grams: Array
    diagonal: Array

    def _split(self, vector: Array) -> Array:
        """(p,) as (blocks, BLOCK), padded with zeros."""
        return jnp.pad(vector, (0, -len(vector) % BLOCK)).reshape(-1, BLOCK)

    def _narrow(self, vector: Array) -> Array:
        """Products run in the precision of the columns, which may be lower than that of the sums."""
        return vector.astype(self.blocks.dtype)

    def _column(self, j: Array) -> Array:
        return take(self.blocks.reshape(-1, self.blocks.shape[-1]), j)

    def image(self, beta: Array) -> Array:
        return jnp.tensordot(self._narrow(self._split(beta)), self.blocks).astype(beta.dtype)

    def product(self, image: Array) -> Array:
        return (self.blocks @ self._narrow(image)).ravel()[: len(self.diagonal)].astype(image.dtype)

    def entry(self, image: Array, j: Array) -> Array:
        return (self._column(j) @ self._narrow(image)).astype(image.dtype)

    def add(self, image: Array, j: Array, change: Array) -> Array:
        return image + change * self._column(j)

    def energy(self, beta: Array, image: Array) -> Array:
        return image @ image

    def sweep(
        self,
        update: Update,
        beta: Array,
        image: Array,
        backward: Array | bool = False,
        stays_zero: Update | None = None,
    ) -> Swept:
        """Sweep each block on its own small Gram matrix, with two products by its columns."""
        size, count = len(beta), len(self.blocks)
        old, diagonals = self._split(beta), self._split(self.diagonal)

        def sweep_block(step: Array, state: Swept) -> Swept:
            k = jnp.where(backward, count - 1 - step, step).astype(jnp.int32)
            columns, before = take(self.blocks, k), take(old, k)

            def update_within(j: Array, others: Array) -> Array:
                return jnp.where(k * BLOCK + j < size, update(k * BLOCK + j, others), 0)

            block = Gram(take(self.grams, k), take(diagonals, k))
            products = (columns @ self._narrow(state.image)).astype(beta.dtype)
            stays_zero_within = stays_zero and (lambda j, others: stays_zero(k * BLOCK + j, others))
            after, _, others = block.sweep(update_within, before, products, backward, stays_zero_within)
            return Swept(
                put(state.beta, k, after),
                state.image + self._narrow(after - before) @ columns,
                put(state.others, k, others),
            )

        new, image, others = lax.fori_loop(0, count, sweep_block, Swept(old, image, old))
        return Swept(new.ravel()[:size], image, others.ravel()[:size])


def is_wide(n: int, p: int) -> bool:
    """Whether sweeps are faster on X than on XᵀX, which then no longer fits a cache and is several times the larger."""
    return p > max(3 * n, 1500)


def operator_of(X: Array) -> Operator:
    """The smaller form of a design that may be traced."""
    n, p = X.shape
    diagonal = jnp.sum(X * X, axis=0)
    if not is_wide(n, p):
        return Gram(X.T @ X, diagonal)
    blocks = jnp.pad(X.T, ((0, -p % BLOCK), (0, 0))).reshape(-1, BLOCK, n)
    return Columns(blocks, jax.vmap(lambda block: block @ block.T)(blocks), diagonal)


class Response(NamedTuple):
    """Xᵀy, (p,), yᵀy, and the number of independent observations."""

    xty: Array
    yty: Array
    n: Array

    def residual_square(self, beta: Array, energy: Array) -> Array:
        """‖y − Xβ‖² from `energy` = ‖Xβ‖², kept above the rounding error of the difference."""
        square = self.yty - 2 * beta @ self.xty + energy
        return jnp.maximum(square, _ROUNDING * jnp.finfo(self.xty.dtype).eps * self.yty)

    def null_log_likelihood(self, sigma2: Array, log: Callable = jnp.log) -> Array:
        """log p(y | β = 0)."""
        return -(self.n * log(2 * jnp.pi * sigma2) + self.yty / sigma2) / 2


class Neighbours(NamedTuple):
    """For each column, (m, p): its most correlated others, and their entries of XᵀX. A column pads its own list."""

    index: Array  # type: ignore[assignment]  # hides tuple.index
    cross: Array
