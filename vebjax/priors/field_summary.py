"""A rough view of the data, from which a family proposes starting points."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from vebjax.numerics.arrays import Array, Numeric, divide

_EXTRA_SIZE = 10  # added to the size in the floor on the spread, which is then modest for a handful of observations
_CAUCHY_STEPS = 30  # of EM. The fit only gives a starting point, so it need not converge
_CAUCHY_FLOOR = 100  # the least squared error over this is added at each step, so that ties cannot collapse the scale


class _CauchyFit(NamedTuple):
    centre: Array
    square: Array  # of the scale


@dataclass
class FieldSummary:
    """Fields read as noisy observations t/d of the coefficients, each counted `counts` times. All are (p,)."""

    t: Array
    d: Array
    counts: Array

    @property
    def x(self) -> Array:
        """The observations, (p,). Zero where d is."""
        return divide(self.t, self.d)

    @property
    def seen(self) -> Array:
        """The counts, (p,), with zero for a field that says nothing."""
        return jnp.where(self.d > 0, self.counts, 0)

    @property
    def size(self) -> Array:
        """How many observations there are."""
        return self.seen.sum()

    @property
    def error(self) -> Array:
        """A typical standard error: the unit of β in which searches are posed."""
        total = self.seen @ self.d
        return jnp.where(total > 0, jnp.sqrt(divide(self.size, total)), 1)

    @property
    def least_error(self) -> Array:
        """The standard error of the most precise observation."""
        return jnp.where(self.size > 0, lax.rsqrt(jnp.max(jnp.where(self.seen > 0, self.d, 0))), 1)

    @property
    def mean(self) -> Array:
        """The mean of the observations, weighted by their precisions."""
        return divide(self.seen @ self.t, self.seen @ self.d)

    def spread(self, centre: Numeric) -> Array:
        """The root mean square of β about a centre, with the noise taken out, but never negligible."""
        excess = divide(self.seen @ (self.d * (self.x - centre) ** 2 - 1), self.seen @ self.d)
        floor = self.error**2 / jnp.sqrt(self.size + _EXTRA_SIZE)  # about the sampling error of the excess
        return jnp.sqrt(jnp.maximum(excess, floor))

    @property
    def low(self) -> Array:
        """The smallest observation."""
        return jnp.min(jnp.where(self.seen > 0, self.x, self.mean))

    @property
    def high(self) -> Array:
        """The largest observation."""
        return jnp.max(jnp.where(self.seen > 0, self.x, self.mean))

    @property
    def reach(self) -> Array:
        """The largest size of an observation, or the typical standard error if that is more."""
        return jnp.maximum(jnp.maximum(-self.low, self.high), self.error)

    def robust(self) -> tuple[Array, Array]:
        """A centre and a scale that heavy tails do not sway: those of a Cauchy fit."""

        def reweight(_: Array, fit: _CauchyFit) -> _CauchyFit:
            weights = self.seen / (fit.square + (self.x - fit.centre) ** 2)
            centre = divide(weights @ self.x, weights.sum())
            square = divide(weights @ (self.x - centre) ** 2, weights.sum())
            return _CauchyFit(centre, square + self.least_error**2 / _CAUCHY_FLOOR)

        start = _CauchyFit(self.mean, self.spread(self.mean) ** 2)
        fit = lax.fori_loop(0, _CAUCHY_STEPS, reweight, start)
        return fit.centre, jnp.sqrt(fit.square)
