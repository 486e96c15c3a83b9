"""The objective that every method shares, Σᵢ F(θ; tᵢ, dᵢ), and its derivatives."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.numerics.arrays import Array, Numeric, Tree, cast, divide, float_type, sum_in_chunks
from vebjax.numerics.devices import chunk_size
from vebjax.priors.base import Prior

Decoder = Callable[[Array], Prior]
_FORWARD_LIMIT = 3  # parameters; beyond it, forward over reverse differentiation is cheaper
_FORWARD_COST = 8  # of a tilt. Forward mode repeats it for every derivative, so it must be cheap
_FORWARD_CHUNK = 4000  # fields, whose copies all stay in a CPU's cache. From 4,096 on, XLA's sums take twice as long
_LEAST_CHUNK = 16  # fields, so that a costly prior with many parameters still vectorises

# The grid of binned fields. F varies slowly with the precision, so that needs few rows.
_ERROR_BINS = 16
_VALUE_BINS = 129  # odd, so that one is at zero
BINNED_SIZE = _ERROR_BINS * _VALUE_BINS
# Fields up to which binning does not repay a second search: four times the bins, at a size that padding never crosses.
MOST_UNBINNED = 2**13
_EVEN_WITHIN = 3  # standard errors: where most observations lie, and the bins are evenly spaced
_LEAST_RANGE = 1e-6  # keeps a grid's spacing positive when all fields are alike


class Fields(NamedTuple):
    """The field (t, d) of each coordinate, and how often it counts. All are (p,).

    A field is an observation t/d of the coefficient, with precision d. One of (0, 0) says nothing.
    """

    t: Array
    d: Array
    counts: Array

    @classmethod
    def of(cls, t: Numeric, d: Numeric, counts: Numeric = 1.0) -> Self:
        """From arguments that broadcast to (p,)."""
        t, d, counts = jnp.broadcast_arrays(*cast((t, d, counts), float_type(t, d)))
        if t.ndim != 1:
            raise ValueError(f"t and d must describe one problem, of shape (p,), not {t.shape}: use vmap or vb.batch")
        # Seeing constant counts, XLA would turn each product with them into a much slower reduction.
        return cls(t, d, lax.optimization_barrier(counts))

    @classmethod
    def padded(cls, t: Array, d: Array) -> Self:
        """From fields of which some may be padding. Those do not count, so that no search or sum feels them."""
        return cls.of(t, d, d > 0)

    def total(self, terms: Callable[[Array, "Fields"], Tree], chunk: int) -> Tree:
        """The sum of `terms(index, fields)` over chunks."""

        def on_chunk(counts: Array, index: Array, t: Array, d: Array) -> Tree:
            return terms(index, Fields(t, d, counts))

        return sum_in_chunks(on_chunk, self.counts, (jnp.arange(len(self.t)), self.t, self.d), chunk)

    def binned(self, order: int = 1) -> "Fields":
        """A few thousand fields on a grid with nearly the same likelihood, on which searching is cheap.

        Each field is spread over order² cells with the weights of polynomial interpolation: order 1 is a histogram.
        """
        dtype = self.d.dtype
        rough = jnp.float32 if order == 1 else dtype  # a histogram needs only to find the cell
        seen = self.d > 0
        top = self.d.max()

        # Rows: precisions, evenly spaced in their logarithm below the largest.
        log_fall = jnp.where(seen, -jnp.log((self.d / top).astype(rough)), 0)
        spacing = jnp.maximum(log_fall.max(), _LEAST_RANGE) / (_ERROR_BINS - 1)
        precisions = top * jnp.exp(-spacing * jnp.arange(_ERROR_BINS, dtype=dtype))
        row, row_weights = _interpolation(log_fall / spacing, _ERROR_BINS, order)

        # Columns: values in their row's standard error, evenly spaced near zero and geometrically far out.
        z_at_top = (divide(self.t, self.d) * jnp.sqrt(top)).astype(rough)
        z = z_at_top[:, None] * jnp.exp(-spacing * row / 2).astype(rough)
        warped = jnp.arcsinh(z / _EVEN_WITHIN)
        half = _VALUE_BINS // 2
        width = jnp.maximum(abs(warped).max(), _LEAST_RANGE) / half
        column, column_weights = _interpolation(warped / width + half, _VALUE_BINS, order)

        row_shares = jnp.where(seen, self.counts, 0)[:, None] * row_weights
        shares = row_shares[..., None] * column_weights
        empty = jnp.zeros(BINNED_SIZE, dtype)
        counts = empty.at[row[..., None] * _VALUE_BINS + column].add(shares)
        root_precisions = jnp.sqrt(precisions)
        z_grid = _EVEN_WITHIN * jnp.sinh(width * jnp.arange(-half, half + 1, dtype=dtype))
        t = jnp.outer(root_precisions, z_grid).ravel()
        return Fields(jnp.where(counts != 0, t, 0), jnp.repeat(precisions, _VALUE_BINS), counts)


def _interpolation(position: Array, size: int, order: int) -> tuple[Array, Array]:
    """The `order` grid points around each position, and their Lagrange weights, along a new last axis."""
    first = jnp.clip(jnp.round(position - (order - 1) / 2), 0, size - order)
    factors = [[(position - first - j) / (k - j) for j in range(order) if j != k] for k in range(order)]
    weights = jnp.stack([math.prod(terms, start=jnp.ones_like(position)) for terms in factors], axis=-1)
    return first.astype(jnp.int32)[..., None] + jnp.arange(order, dtype=jnp.int32), weights


@jax.jit  # so that it and its derivatives are traced once, for all the programs that use them
def log_norms(prior: Prior, index: Array, fields: Fields) -> Array:
    """F for each field, (m,), where `index`, (m,), says which coefficients they belong to."""
    law_of = prior.laws()
    return jax.vmap(lambda j, t, d: law_of(j).tilt(t, d)[0])(index, fields.t, fields.d)


def objective(prior: Prior, fields: Fields) -> Array:
    """Σᵢ countsᵢ·F(θ; tᵢ, dᵢ): the sum in equation (11) of arXiv 2601.16842."""
    return fields.total(lambda index, part: log_norms(prior, index, part) @ part.counts, prior.chunk)


def _partial_derivative(function: Callable[..., Array], i: int) -> Callable[..., Array]:
    """Of a function of several scalars, in the i-th."""

    def derivative(*at: Array) -> Array:
        def along(entry: Array) -> Array:
            return function(*at[:i], entry, *at[i + 1 :])

        _, slope = jax.jvp(along, (at[i],), (jnp.ones_like(at[i]),))
        return slope

    return derivative


def derivatives(decode: Decoder, x: Array, fields: Fields) -> tuple[Array, Array, Array]:
    """The objective at `decode(x)`, with its gradient, (k,), and Hessian, (k, k), in x."""
    size = len(x)

    def by_forward_mode(index: Array, part: Fields) -> tuple[Array, Array, Array]:
        # Scalar tangents keep every term one flat array, and a single product then sums them all.
        def terms(*entries: Array) -> Array:
            return log_norms(decode(jnp.stack(entries)), index, part)

        firsts = [_partial_derivative(terms, i) for i in range(size)]
        seconds = {(i, j): _partial_derivative(firsts[i], j) for i in range(size) for j in range(i + 1)}
        value = terms(*x) @ part.counts
        grad = [first(*x) @ part.counts for first in firsts]
        triangle = {pair: second(*x) @ part.counts for pair, second in seconds.items()}
        hessian = [[triangle[max(i, j), min(i, j)] for j in range(size)] for i in range(size)]
        return value, jnp.stack(grad), jnp.asarray(hessian)

    def by_reverse_mode(index: Array, part: Fields) -> tuple[Array, Array, Array]:
        def gradient(x: Array) -> tuple[Array, tuple[Array, Array]]:
            value, grad = jax.value_and_grad(lambda x: log_norms(decode(x), index, part) @ part.counts)(x)
            return grad, (value, grad)

        hessian, (value, grad) = jax.jacfwd(gradient, has_aux=True)(x)
        return value, grad, hessian

    prior = decode(lax.stop_gradient(x))
    if size <= _FORWARD_LIMIT and prior.cost <= _FORWARD_COST and prior.coefficients is None:
        return fields.total(by_forward_mode, min(prior.chunk, chunk_size(_FORWARD_CHUNK)))
    return fields.total(by_reverse_mode, max(prior.chunk // size, _LEAST_CHUNK))


def score_products(decode: Decoder, x: Array, fields: Fields) -> Array:
    """Σᵢ ∇Fᵢ ∇Fᵢᵀ: an information matrix that is never indefinite."""

    def on_chunk(index: Array, part: Fields) -> Array:
        scores = jax.jacfwd(lambda x: log_norms(decode(x), index, part))(x)
        return (scores.T * part.counts) @ scores

    return fields.total(on_chunk, max(decode(x).chunk // len(x), _LEAST_CHUNK))
