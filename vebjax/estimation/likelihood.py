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
_ERROR_BINS, _VALUE_BINS = 16, 129
BINNED_SIZE = _ERROR_BINS * _VALUE_BINS


class Fields(NamedTuple):
    """The field (t, d) of each coordinate, and how often it counts. A field of (0, 0) says nothing."""

    t: Array
    d: Array
    counts: Array

    @classmethod
    def of(cls, t: Numeric, d: Numeric, counts: Numeric = 1.0) -> Self:
        t, d, counts = jnp.broadcast_arrays(*cast((t, d, counts), float_type(t, d)))
        if t.ndim != 1:
            raise ValueError(f"t and d must describe one problem, of shape (p,), not {t.shape}: use vmap or vb.batch")
        # Seeing constant counts, XLA would turn each product with them into a much slower reduction.
        return cls(t, d, lax.optimization_barrier(counts))

    def total(self, terms: Callable[[Array, "Fields"], Tree], chunk: int) -> Tree:
        """The sum of `terms(index, fields)` over chunks."""

        def on_chunk(counts: Array, index: Array, t: Array, d: Array) -> Tree:
            return terms(index, Fields(t, d, counts))

        return sum_in_chunks(on_chunk, self.counts, (jnp.arange(len(self.t)), self.t, self.d), chunk)

    def binned(self, order: int = 1) -> "Fields":
        """A few thousand fields on a grid with nearly the same likelihood, on which searching is cheap.

        Each field is spread over order² cells with the weights of polynomial interpolation: order 1 is a histogram.
        """
        seen, top = self.d > 0, self.d.max()
        rough = jnp.float32 if order == 1 else self.d.dtype
        fall = jnp.where(seen, -jnp.log((self.d / top).astype(rough)), 0)
        spacing = jnp.maximum(fall.max(), 1e-6) / (_ERROR_BINS - 1)
        levels = top * jnp.exp(-spacing * jnp.arange(_ERROR_BINS, dtype=self.d.dtype))
        row, row_weights = _interpolation(fall / spacing, _ERROR_BINS, order)
        # Values are measured in their row's standard error: evenly near zero, and geometrically far out.
        z = (divide(self.t, self.d) * jnp.sqrt(top)).astype(rough)[:, None] * jnp.exp(-spacing * row / 2).astype(rough)
        warped, half = jnp.arcsinh(z / 3), _VALUE_BINS // 2
        width = jnp.maximum(abs(warped).max(), 1e-6) / half
        column, column_weights = _interpolation(warped / width + half, _VALUE_BINS, order)
        shares = (jnp.where(seen, self.counts, 0)[:, None] * row_weights)[..., None] * column_weights
        counts = jnp.zeros(BINNED_SIZE, self.d.dtype).at[row[..., None] * _VALUE_BINS + column].add(shares)
        t = jnp.outer(jnp.sqrt(levels), 3 * jnp.sinh(width * jnp.arange(-half, half + 1, dtype=self.d.dtype))).ravel()
        return Fields(jnp.where(counts != 0, t, 0), jnp.repeat(levels, _VALUE_BINS), counts)


def _interpolation(position: Array, size: int, order: int) -> tuple[Array, Array]:
    """The `order` grid points around each position, and their Lagrange weights, along a new last axis."""
    first = jnp.clip(jnp.round(position - (order - 1) / 2), 0, size - order)
    factors = [[(position - first - j) / (k - j) for j in range(order) if j != k] for k in range(order)]
    weights = jnp.stack([math.prod(terms, start=jnp.ones_like(position)) for terms in factors], axis=-1)
    return first.astype(jnp.int32)[..., None] + jnp.arange(order, dtype=jnp.int32), weights


def log_norms(prior: Prior, index: Array, fields: Fields) -> Array:
    law_of = prior.laws()
    return jax.vmap(lambda j, t, d: law_of(j).tilt(t, d)[0])(index, fields.t, fields.d)


def objective(prior: Prior, fields: Fields) -> Array:
    return fields.total(lambda index, part: log_norms(prior, index, part) @ part.counts, prior.chunk)


def derivatives(decode: Decoder, x: Array, fields: Fields) -> tuple[Array, Array, Array]:
    """The objective at `decode(x)`, with its gradient and Hessian in x."""
    size = len(x)
    pairs = [(i, j) for i in range(size) for j in range(i + 1)]

    def by_forward_mode(index: Array, part: Fields) -> tuple[Array, Array, Array]:
        # Scalar tangents keep every term one flat array, and a single product then sums them all.
        def terms(*entries: Array) -> Array:
            return log_norms(decode(jnp.stack(entries)), index, part)

        def partial(function: Callable, i: int) -> Callable:
            return lambda *at: jax.jvp(lambda v: function(*at[:i], v, *at[i + 1 :]), (at[i],), (jnp.ones_like(at[i]),))[
                1
            ]

        functions = (
            [terms] + [partial(terms, i) for i in range(size)] + [partial(partial(terms, i), j) for i, j in pairs]
        )
        sums = [function(*x) @ part.counts for function in functions]
        lookup = [[1 + size + pairs.index((max(i, j), min(i, j))) for j in range(size)] for i in range(size)]
        return sums[0], jnp.stack(sums[1 : 1 + size]), jnp.asarray([[sums[k] for k in row] for row in lookup])

    def by_reverse_mode(index: Array, part: Fields) -> tuple[Array, Array, Array]:
        def gradient(x: Array) -> tuple[Array, tuple[Array, Array]]:
            value, grad = jax.value_and_grad(lambda x: log_norms(decode(x), index, part) @ part.counts)(x)
            return grad, (value, grad)

        hessian, (value, grad) = jax.jacfwd(gradient, has_aux=True)(x)
        return value, grad, hessian

    prior = decode(lax.stop_gradient(x))
    if size <= _FORWARD_LIMIT and prior.cost <= 8 and prior.coefficients is None:
        return fields.total(by_forward_mode, min(prior.chunk, chunk_size(4096)))
    return fields.total(by_reverse_mode, max(prior.chunk // size, 16))


def score_products(decode: Decoder, x: Array, fields: Fields) -> Array:
    """Σᵢ ∇Fᵢ ∇Fᵢᵀ: an information matrix that is never indefinite."""

    def on_chunk(index: Array, part: Fields) -> Array:
        scores = jax.jacfwd(lambda x: log_norms(decode(x), index, part))(x)
        return (scores.T * part.counts) @ scores

    return fields.total(on_chunk, max(decode(x).chunk // len(x), 16))
