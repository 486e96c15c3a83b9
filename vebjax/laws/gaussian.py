"""Normal components and point masses, with exact tilts."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr

from vebjax.laws.mixture import Component, Mixture, ScaledExp
from vebjax.numerics.arrays import Array, Numeric, float_type
from vebjax.numerics.panels import linear_rule

_UNROLLED = 4  # components; more go on an array axis
_MOST_LANDMARKS = 12  # each costs an expectation a few hundred nodes
_SPAN = 9  # standard deviations, beyond which the density is lost in rounding
_CUTS = 13  # across that span
_CUTS_OF_MANY = 7  # fewer for each of many components, since every one is cut at the scales of all


def _thinned(points: Numeric) -> Array:
    points = jnp.atleast_1d(points)
    stride = math.ceil(len(points) / _MOST_LANDMARKS)
    return points[::stride]


@dataclass
class Atom(Component):
    """A point mass at `mean`."""

    mean: Numeric
    var: Numeric = 0.0

    def tilt(self, t: Array, d: Array) -> tuple[ScaledExp, Component]:
        return ScaledExp(self.mean * (t - d * self.mean / 2)), self

    def cdf(self, b: Array) -> Array:
        return jnp.asarray(self.mean <= b, b.dtype)

    def mass(self, b: Array) -> Array:
        return jnp.asarray(self.mean == b, b.dtype)

    def draw(self, normal: Array) -> Numeric:
        return self.mean + jnp.zeros_like(normal)

    def log_density(self, b: Array) -> Array:
        return jnp.full_like(b, -jnp.inf)

    def moment(self, order: int) -> Numeric:
        return self.mean**order

    def cuts(self) -> Numeric:
        return jnp.asarray(self.mean)

    def landmarks(self) -> Array:
        return _thinned(self.mean)

    def rule(self, cuts: Array) -> tuple[Array, Array]:
        points = jnp.atleast_1d(jnp.asarray(self.mean, cuts.dtype))
        return points, jnp.eye(len(points), dtype=cuts.dtype)


class Zero(Atom):
    """The atom at zero, whose tilt costs nothing."""

    def __init__(self) -> None:
        super().__init__(0.0)

    def tilt(self, t: Array, d: Array) -> tuple[ScaledExp, Component]:
        return ScaledExp(jnp.zeros((), t.dtype)), self


@jax.custom_jvp
def _shrink(var: Numeric, d: Array) -> tuple[Array, Array, Numeric]:
    """The share 1/(1 + d·var) of the variance that a tilt leaves, its square root, and the tilted variance."""
    share = 1 / (1 + d * var)
    return share, jnp.sqrt(share), var * share


@_shrink.defjvp
def _shrink_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    # No divisions, and none of the cancellation that the quotient rule suffers when d·var is large.
    (var, d), (dvar, dd) = primals, tangents
    share, root, tilted = _shrink(var, d)
    by_var, by_d = share * dvar, tilted * dd
    fall = d * by_var + by_d
    return (share, root, tilted), (-share * fall, -root / 2 * fall, share * by_var - tilted * by_d)


@dataclass
class Gaussian(Component):
    """N(mean, var). A variance of zero makes an atom."""

    mean: Numeric
    var: Numeric

    def tilt(self, t: Array, d: Array) -> tuple[ScaledExp, Component]:
        _, root, var = _shrink(self.var, d)
        centred_t = t - d * self.mean
        exponent = self.mean * (t + centred_t) / 2 + centred_t * centred_t * var / 2
        return ScaledExp(exponent, root), Gaussian(self.mean + centred_t * var, var)

    def envelope(self, d: Array) -> tuple[Array, Array]:
        _, root, var = _shrink(self.var, d)
        return root, jnp.where(self.mean == 0, var, 1 / d)

    def _standardize(self, b: Array) -> Array:
        return (b - self.mean) / jnp.sqrt(jnp.where(self.var > 0, self.var, 1))

    def cdf(self, b: Array) -> Array:
        return jnp.where(self.var > 0, ndtr(self._standardize(b)), self.mean <= b)

    def above(self, b: Array) -> Array:
        return jnp.where(self.var > 0, ndtr(-self._standardize(b)), self.mean > b)

    def mass(self, b: Array) -> Array:
        return jnp.asarray((self.var == 0) & (self.mean == b), b.dtype)

    def draw(self, normal: Array) -> Numeric:
        return self.mean + jnp.sqrt(self.var) * normal

    def log_density(self, b: Array) -> Array:
        log_constant = jnp.log(2 * math.pi * jnp.where(self.var > 0, self.var, 1))
        return jnp.where(self.var > 0, -(self._standardize(b) ** 2 + log_constant) / 2, -jnp.inf)

    def moment(self, order: int) -> Numeric:
        # E[Bᵏ⁺¹] = mean·E[Bᵏ] + k·var·E[Bᵏ⁻¹]
        before: Numeric = 0.0
        current: Numeric = 1.0
        for k in range(order):
            before, current = current, self.mean * current + k * self.var * before
        return current

    def cuts(self) -> Numeric:
        count = _CUTS if jnp.size(self.var) <= _UNROLLED else _CUTS_OF_MANY
        steps = jnp.linspace(-_SPAN, _SPAN, count, dtype=float_type(self.var))
        return jax.vmap(self.draw)(steps)

    def landmarks(self) -> Array:
        return _thinned(self.mean)

    def rule(self, cuts: Array) -> tuple[Array, Array]:
        nodes, lengths = linear_rule(cuts)
        smooth = jnp.exp(jax.vmap(self.log_density, out_axes=-1)(nodes)) * lengths
        mean, var = (jnp.atleast_1d(value) for value in jnp.broadcast_arrays(self.mean, self.var))
        # Each mean is a node too, which holds all the mass of a component of no variance.
        nodes = jnp.hstack([nodes, mean])
        smooth = jnp.atleast_2d(smooth)
        atoms = jnp.diag((var == 0).astype(var.dtype))
        return nodes, jnp.hstack([smooth, atoms])


def normal_mixture(weights: Array | np.ndarray, means: Array | np.ndarray, scales: Array | np.ndarray) -> Mixture:
    """Σₖ weights[k]·N(means[k], scales[k]²), with each argument (K,)."""
    if len(weights) > _UNROLLED:
        return Mixture((weights, Gaussian(means, scales**2)))
    means = jnp.broadcast_to(means, scales.shape)
    return Mixture(*((weights[k], Gaussian(means[k], scales[k] ** 2)) for k in range(len(weights))))
