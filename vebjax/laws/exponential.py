"""One side of a Laplace law, and its exact tilt: a truncated normal."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax.scipy.special import log_ndtr, ndtr, ndtri

from vebjax.laws.mixture import Component, ScaledExp
from vebjax.numerics.arrays import Array, Numeric, epsilon, float_type
from vebjax.numerics.panels import linear_rule
from vebjax.numerics.special import normal_tail

_FAR_EDGE = 5  # standard deviations, beyond which a quantile minus the edge cancels
_QUANTILE_NEWTON_STEPS = 2  # enough out there, where the hazard is nearly constant
# Cuts are evenly spaced in √R, so that panels widen as the density falls. They end at R ≈ 42, where e^(−R) is lost
# in rounding.
_LAST_ROOT, _CUTS = 6.5, 9


@dataclass
class _Side(Component):
    """loc + sign·scale·R for some R ≥ 0."""

    loc: Numeric
    sign: int
    scale: Numeric

    def _log_survival(self, r: Array) -> Array:
        """log P(R > r)."""
        raise NotImplementedError

    def _invert(self, log_survival: Array) -> Array:
        """The r at which `_log_survival` has that value."""
        raise NotImplementedError

    def _tail(self, b: Array, direction: int) -> Array:
        """The probability above b for a direction of 1, and below it for −1."""
        r = jnp.maximum(self.sign * (b - self.loc) / self.scale, 0)
        beyond = self._log_survival(r)
        return jnp.exp(beyond) if direction == self.sign else -jnp.expm1(beyond)

    def cdf(self, b: Array) -> Array:
        return self._tail(b, -1)

    def above(self, b: Array) -> Array:
        return self._tail(b, 1)

    def draw(self, normal: Array) -> Numeric:
        return self.loc + self.sign * self.scale * self._invert(log_ndtr(-self.sign * normal))


@dataclass
class Truncated(_Side):
    """R is Z − edge given Z > edge."""

    edge: Array

    def __post_init__(self) -> None:
        exponent, factor, mean, var = normal_tail(self.edge)
        self.mills = ScaledExp(exponent, factor)
        self.mean = self.loc + self.sign * self.scale * mean
        self.var = self.scale**2 * var

    def _log_survival(self, r: Array) -> Array:
        start, end = jnp.maximum(self.edge, 0), self.edge + r
        step = jnp.where(self.edge > 0, r, jnp.maximum(end, 0))
        _, end_factor, _, _ = normal_tail(end)
        return jnp.log(end_factor / self.mills.factor) - step * (start + step / 2)

    def _invert(self, log_survival: Array) -> Array:
        direct = -ndtri(jnp.exp(log_survival) * ndtr(-self.edge)) - self.edge
        # Far out that subtraction cancels. There Newton's method takes over.
        r = -2 * log_survival / (self.edge + jnp.sqrt(self.edge**2 - 2 * log_survival))
        for _ in range(_QUANTILE_NEWTON_STEPS):
            excess = self._log_survival(r) - log_survival
            _, mills, _, _ = normal_tail(self.edge + r)
            r += excess * mills
        return jnp.maximum(jnp.where(self.edge < _FAR_EDGE, direct, r), 0)


class Exponential(_Side):
    """R is a standard exponential."""

    def __init__(self, loc: Numeric, sign: int, scale: Numeric) -> None:
        super().__init__(loc, sign, scale)
        self.mean, self.var = loc + sign * scale, scale**2

    def tilt(self, t: Array, d: Array) -> tuple[ScaledExp, Component]:
        precision = jnp.where(d > 0, d, epsilon(d) / self.scale**2)  # a negligible one stands in for zero
        width = 1 / jnp.sqrt(precision)
        rate = 1 / self.scale
        tilted_rate = rate - self.sign * (t - d * self.loc)
        tilted = Truncated(self.loc, self.sign, width, edge=jnp.multiply(tilted_rate, width))
        exponent = tilted.mills.exponent + self.loc * (t - d * self.loc / 2)
        return ScaledExp(exponent, tilted.mills.factor * width * rate), tilted

    def _log_survival(self, r: Array) -> Array:
        return -r

    def _invert(self, log_survival: Array) -> Array:
        return -log_survival

    def log_density(self, b: Array) -> Array:
        inside = b >= self.loc if self.sign > 0 else b < self.loc
        return jnp.where(inside, -self.sign * (b - self.loc) / self.scale - jnp.log(self.scale), -jnp.inf)

    def moment(self, order: int) -> Numeric:
        return sum(
            math.perm(order, k) * (self.sign * self.scale) ** k * self.loc ** (order - k) for k in range(order + 1)
        )

    def cuts(self) -> Numeric:
        return self.loc + self.sign * self.scale * jnp.linspace(0, _LAST_ROOT, _CUTS, dtype=float_type(self.scale)) ** 2

    def landmarks(self) -> Array:
        return jnp.atleast_1d(self.loc)

    def rule(self, cuts: Array) -> tuple[Numeric, Array]:
        standard = Exponential(0.0, 1, jnp.ones((), cuts.dtype))
        r, lengths = linear_rule(standard.cuts())
        return self.loc + self.sign * self.scale * r, (jnp.exp(-r) * lengths)[None]
