"""A rough view of the data, from which a family proposes starting points."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax

from vebjax.numerics.arrays import Array, Numeric, divide


@dataclass
class FieldSummary:
    """Fields read as noisy observations t/d of the coefficients, each counted `counts` times."""

    t: Array
    d: Array
    counts: Array

    @property
    def x(self) -> Array:
        return divide(self.t, self.d)

    @property
    def seen(self) -> Array:
        return jnp.where(self.d > 0, self.counts, 0)

    @property
    def size(self) -> Array:
        return self.seen.sum()

    @property
    def error(self) -> Array:
        """A typical standard error: the unit of β in which searches are posed."""
        total = self.seen @ self.d
        return jnp.where(total > 0, jnp.sqrt(divide(self.size, total)), 1)

    @property
    def least_error(self) -> Array:
        return jnp.where(self.size > 0, lax.rsqrt(jnp.max(jnp.where(self.seen > 0, self.d, 0))), 1)

    @property
    def mean(self) -> Array:
        return divide(self.seen @ self.t, self.seen @ self.d)

    def spread(self, centre: Numeric) -> Array:
        """The root mean square of β about a centre, with the noise taken out, but never negligible."""
        excess = divide(self.seen @ (self.d * (self.x - centre) ** 2 - 1), self.seen @ self.d)
        return jnp.sqrt(jnp.maximum(excess, self.error**2 / jnp.sqrt(self.size + 10)))

    @property
    def low(self) -> Array:
        return jnp.min(jnp.where(self.seen > 0, self.x, self.mean))

    @property
    def high(self) -> Array:
        return jnp.max(jnp.where(self.seen > 0, self.x, self.mean))

    @property
    def reach(self) -> Array:
        return jnp.maximum(jnp.maximum(-self.low, self.high), self.error)

    def robust(self) -> tuple[Array, Array]:
        """A centre and a scale that heavy tails do not sway: those of a Cauchy fit."""

        def reweight(_: Array, fit: tuple[Array, Array]) -> tuple[Array, Array]:
            centre, square = fit
            weights = self.seen / (square + (self.x - centre) ** 2)
            moved = divide(weights @ self.x, weights.sum())
            return moved, divide(weights @ (self.x - moved) ** 2, weights.sum()) + self.least_error**2 / 100

        centre, square = lax.fori_loop(0, 30, reweight, (self.mean, self.spread(self.mean) ** 2))
        return centre, jnp.sqrt(square)
