"""XᵀX as traceable operators. Each keeps an *image* of β, from which entries of XᵀXβ are cheap to read and update."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from vebjax.numerics.arrays import Array, put, take, take_block
from vebjax.numerics.loops import in_turn
from vebjax.numerics.pytrees import pytree

Update = Callable[[Array, Array], Array]  # (j, (XᵀXβ)ⱼ without βⱼ's own term) → the new βⱼ
BLOCK = 256  # columns that the sampler sweeps together: they span most LD, and their Gram matrix fits a core's cache
_NARROW_BLOCK = 32  # for methods that sweep a block only once a pass, and so gain nothing from a wider one
_ROUNDING = 8  # epsilons of yᵀy that may be lost when a residual is found by subtraction


class Swept(NamedTuple):
    """β and its image, during a sweep or after it."""

    beta: Array
    image: Array
    others: Array  # what each update was given


class Operator:
    """XᵀX for p columns. `beta` is always (p,), and the shape of an image is the operator's own.

    The sampler works on blocks of `block_size` neighbouring columns, and gets an operator whose p is a multiple of it.
    """

    SHARES_PASSES = False  # whether reading a block is costly, so that several chains should do it together
    diagonal: Array  # (p,)

    @property
    def block_size(self) -> int:
        return len(self.diagonal) if len(self.diagonal) % BLOCK else BLOCK

    @property
    def pass_cost(self) -> float:
        """Roughly how many multiplications a column adds to a pass over the blocks. Only those that change add any."""
        return len(self.diagonal) / 2

    def image(self, beta: Array) -> Array:
        """The image of β, computed afresh."""
        raise NotImplementedError

    def image_of_draw(self, beta: Array) -> Array:
        """`image` for a β that may be mostly zeros, without derivatives."""
        return self.image(beta)

    def _added(self, image: Array, first: Array | int, changes: Array, skips_zeros: bool) -> Array:
        """The image after the coefficients from `first` on grow by `changes`, one at a time."""

        def add(i: Array, image: Array) -> Array:
            return self.add(image, first + i, take(changes, i))

        def is_zero(i: Array, image: Array) -> tuple[Array, Array]:
            return take(changes, i) == 0, image

        return in_turn(len(changes), add, image, is_zero if skips_zeros else None)

    def product(self, image: Array) -> Array:
        """XᵀXβ."""
        return image[: len(self.diagonal)]

    def entry(self, image: Array, j: Array) -> Array:
        """(XᵀXβ)ⱼ."""
        return take(image, j)

    def add(self, image: Array, j: Array, change: Array) -> Array:
        """The image after βⱼ grows by `change`."""
        raise NotImplementedError

    def entries(self, image: Array, k: Array) -> Array:
        """Block k of XᵀXβ."""
        return take_block(image, k, self.block_size)

    def row(self, j: Array) -> Array:
        """Row j of XᵀX, within j's own block."""
        raise NotImplementedError

    def add_block(self, image: Array, k: Array, changes: Array) -> Array:
        """The image after block k of β grows by `changes`, many of which may be zero."""
        return self._added(image, k * self.block_size, changes, skips_zeros=True)

    def block(self, k: Array) -> "Operator":
        """Block k alone. Its image is that block of XᵀXβ, so the other blocks' terms stay in it."""
        return _Block(self, k * self.block_size, take_block(self.diagonal, k, self.block_size))

    def energy(self, beta: Array, image: Array) -> Array:
        """‖Xβ‖²."""
        return beta @ self.product(image)

    def visit(self, update: Update, j: Array, old: Array, state: Swept) -> Swept:
        """Update βⱼ, whose value was `old`."""
        others = put(state.others, j, self.entry(state.image, j) - take(self.diagonal, j) * old)
        # Values are read back from where they were put, or XLA would compute them again for each use.
        beta = put(state.beta, j, update(j, take(others, j)))
        return Swept(beta, self.add(state.image, j, take(beta, j) - old), others)

    def sweep(self, update: Update, beta: Array, image: Array, backward: Array | bool = False) -> Swept:
        """Update every coordinate in turn, as coordinate ascent and Gibbs sampling do.

        Args:
            update: Gives the new βⱼ from j and Σᵢ (XᵀX)ⱼᵢ βᵢ over i ≠ j.
            beta: The coefficients before the sweep, (p,).
            image: Their image.
            backward: Whether to run from the last coordinate to the first.
        """

        def visit(step: Array, state: Swept) -> Swept:
            j = jnp.where(backward, len(beta) - 1 - step, step)
            return self.visit(update, j, take(beta, j), state)

        return in_turn(len(beta), visit, Swept(beta, image, beta))


@pytree
class _Block(Operator):
    whole: Operator
    first: Array  # the block's first column
    diagonal: Array

    def add(self, image: Array, j: Array, change: Array) -> Array:
        return image + change * self.whole.row(self.first + j)


@pytree
class Gram(Operator):
    """The matrix itself. The image is XᵀXβ."""

    matrix: Array  # (p, p)
    diagonal: Array

    def image(self, beta: Array) -> Array:
        return self.matrix @ beta

    def image_of_draw(self, beta: Array) -> Array:
        return self._added(jnp.zeros_like(beta), 0, beta, skips_zeros=True)

    def add(self, image: Array, j: Array, change: Array) -> Array:
        return image + change * take(self.matrix, j)

    def row(self, j: Array) -> Array:
        return take_block(take(self.matrix, j), lax.div(j, jnp.asarray(self.block_size, j.dtype)), self.block_size)


class ColumnOperator(Operator):
    """X itself, in some form, with the Gram matrix of each block. The image is Xβ.

    A kind of it gives `entries`, `entry` and `add`. It holds columns of zeros up to a whole number of blocks.
    """

    SHARES_PASSES = True
    grams: Array  # (columns, block_size): each column's row of its block's Gram matrix

    @property
    def block_size(self) -> int:
        return self.grams.shape[1]

    def _split(self, vector: Array) -> Array:
        """(p,) as (blocks, block_size), padded with zeros."""
        return jnp.pad(vector, (0, len(self.grams) - len(vector))).reshape(-1, self.block_size)

    def row(self, j: Array) -> Array:
        return take(self.grams, j)

    def product(self, image: Array) -> Array:
        blocks = jnp.arange(len(self.grams) // self.block_size, dtype=jnp.int32)
        return lax.map(lambda k: self.entries(image, k), blocks).ravel()[: len(self.diagonal)]

    def energy(self, beta: Array, image: Array) -> Array:
        return jnp.sum(image * image)

    def sweep(self, update: Update, beta: Array, image: Array, backward: Array | bool = False) -> Swept:
        """Sweep each block on its own Gram matrix, between two products with its columns."""
        size, old, diagonals = len(beta), self._split(beta), self._split(self.diagonal)

        def sweep_block(step: Array, state: Swept) -> Swept:
            k = jnp.where(backward, len(old) - 1 - step, step).astype(jnp.int32)
            first, before = k * self.block_size, take(old, k)

            def update_within(j: Array, others: Array) -> Array:
                return jnp.where(first + j < size, update(first + j, others), 0)

            block = _Block(self, first, take(diagonals, k))
            after, _, others = block.sweep(update_within, before, self.entries(state.image, k), backward)
            image = self.add_block(state.image, k, after - before)
            return Swept(put(state.beta, k, after), image, put(state.others, k, others))

        new, image, others = lax.fori_loop(0, len(old), sweep_block, Swept(old, image, old))
        return Swept(new.ravel()[:size], image, others.ravel()[:size])


@pytree
class Columns(ColumnOperator):
    """The columns as floating-point numbers, for when XᵀX would be larger or is not worth forming."""

    columns: Array  # (columns, n)
    grams: Array
    diagonal: Array

    @classmethod
    def of(cls, X: Array, diagonal: Array, block_size: int = _NARROW_BLOCK) -> "Columns":
        """From X, (n, p), on the host or traced."""
        pad = X.__array_namespace__().pad
        blocks = pad(X.T, ((0, -X.shape[1] % block_size), (0, 0))).reshape(-1, block_size, len(X))
        return cls(blocks.reshape(-1, len(X)), (blocks @ blocks.swapaxes(1, 2)).reshape(-1, block_size), diagonal)

    @property
    def pass_cost(self) -> float:
        return 2 * self.columns.shape[1]

    def image(self, beta: Array) -> Array:
        return self._split(beta).ravel() @ self.columns

    def product(self, image: Array) -> Array:
        return (self.columns @ image)[: len(self.diagonal)]

    def entry(self, image: Array, j: Array) -> Array:
        return take(self.columns, j) @ image

    def entries(self, image: Array, k: Array) -> Array:
        return jnp.sum(take_block(self.columns, k, self.block_size) * image, axis=1)

    def add(self, image: Array, j: Array, change: Array) -> Array:
        return image + change * take(self.columns, j)


def is_wide(n: int, p: int) -> bool:
    """Whether sweeps are faster on X than on XᵀX, which then no longer fits a cache and is several times the larger."""
    return p > max(3 * n, 1500)


def operator_of(X: Array) -> Operator:
    """The smaller form of a design that may be traced."""
    n, p = X.shape
    diagonal = jnp.sum(X * X, axis=0)
    return Columns.of(X, diagonal) if is_wide(n, p) else Gram(X.T @ X, diagonal)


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
