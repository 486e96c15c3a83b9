"""One side of a Laplace law, and its exact tilt: a truncated normal."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax.scipy.special import log_ndtr, ndtr, ndtri

from vebjax.laws.mixture import Component, ScaledExp
from vebjax.numerics.arrays import Array, Numeric, epsilon, float_type
from vebjax.numerics.panels import linear_rule
from vebjax.numerics.special import normal_tail


@dataclass
class _Side(Component):
    """loc + sign·scale·R for some R ≥ 0."""

    loc: Numeric
    sign: int
    scale: Numeric

    def _log_survival(self, r: Array) -> Array:
        raise NotImplementedError

    def _invert(self, log_survival: Array) -> Array:
        raise NotImplementedError

    def _tail(self, b: Array, direction: int) -> Array:
        beyond = self._log_survival(jnp.maximum(self.sign * (b - self.loc) / self.scale, 0))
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
        self.mean, self.var = self.loc + self.sign * self.scale * mean, self.scale**2 * var

    def _log_survival(self, r: Array) -> Array:
        start, end = jnp.maximum(self.edge, 0), self.edge + r
        step = jnp.where(self.edge > 0, r, jnp.maximum(end, 0))
        return jnp.log(normal_tail(end)[1] / self.mills.factor) - step * (start + step / 2)

    def _invert(self, log_survival: Array) -> Array:
        direct = -ndtri(jnp.exp(log_survival) * ndtr(-self.edge)) - self.edge
        # Far out that subtraction cancels. There the hazard is nearly constant, and Newton's method needs two steps.
        r = -2 * log_survival / (self.edge + jnp.sqrt(self.edge**2 - 2 * log_survival))
        for _ in range(2):
            r += (self._log_survival(r) - log_survival) * normal_tail(self.edge + r)[1]
        return jnp.maximum(jnp.where(self.edge < 5, direct, r), 0)


class Exponential(_Side):
    """R is a standard exponential."""

    def __init__(self, loc: Numeric, sign: int, scale: Numeric) -> None:
        super().__init__(loc, sign, scale)
        self.mean, self.var = loc + sign * scale, scale**2

    def tilt(self, t: Array, d: Array) -> tuple[ScaledExp, Component]:
        width = 1 / jnp.sqrt(jnp.where(d > 0, d, epsilon(d) / self.scale**2))
        rate = 1 / self.scale
        tilted = Truncated(self.loc, self.sign, width, jnp.multiply(rate - self.sign * (t - d * self.loc), width))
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
        return self.loc + self.sign * self.scale * jnp.linspace(0, 6.5, 9, dtype=float_type(self.scale)) ** 2

    def landmarks(self) -> Array:
        return jnp.atleast_1d(self.loc)

    def rule(self, cuts: Array) -> tuple[Numeric, Array]:
        r, lengths = linear_rule(Exponential(0.0, 1, jnp.ones((), cuts.dtype)).cuts())
        return self.loc + self.sign * self.scale * r, (jnp.exp(-r) * lengths)[None]
