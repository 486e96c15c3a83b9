"""Draws from a tilted law, planned before the field t is known.

A sampler learns each t only inside a loop that cannot be vectorised. So all that depends on d and on the random
numbers alone is done beforehand, for many coefficients at once. A plan's entries are scalars, as a `Mixture`'s are.
"""

from typing import NamedTuple

import jax.numpy as jnp

from vebjax.laws.gaussian import Gaussian, Zero
from vebjax.laws.mixture import Mixture
from vebjax.numerics.arrays import Array
from vebjax.numerics.special import log


class _SpikeAndNormal(NamedTuple):
    """The slab's log odds are quadratic in t, and its mean is linear: nothing is left but a comparison."""

    variance: Array  # the tilted slab's, and so the slope of its mean in t
    intercept: Array  # of that mean
    threshold: Array
    offset: Array  # the draw from the slab at t = 0

    def is_surely_zero(self, t: Array) -> Array:
        return t * (self.variance * t + 2 * self.intercept) < self.threshold

    def draw(self, law: Mixture, t: Array) -> Array:
        return jnp.where(self.is_surely_zero(t), 0, self.variance * t + self.offset)


class _AnyLaw(NamedTuple):
    d: Array
    uniform: Array
    normal: Array
    bound: Array  # on t², below which the draw is sure to be zero

    def is_surely_zero(self, t: Array) -> Array:
        return t * t < self.bound

    def draw(self, law: Mixture, t: Array) -> Array:
        _, tilted = law.tilt(t, self.d)
        return tilted.draw(self.uniform, self.normal)


Plan = _SpikeAndNormal | _AnyLaw


def has_spike(law: Mixture) -> bool:
    """Whether a plan can ever be sure of a zero."""
    return isinstance(law.components[0], Zero)


def plan_draw(law: Mixture, d: Array, uniform: Array, normal: Array) -> Plan:
    """Its `draw(law, t)` is `law.tilt(t, d)[1].draw(uniform, normal)`."""
    if not has_spike(law):
        return _AnyLaw(d, uniform, normal, jnp.zeros_like(d))
    (null_weight, weight, *others), slab = law.weights, law.components[1]
    if others or jnp.ndim(weight) or not isinstance(slab, Gaussian):
        return _AnyLaw(d, uniform, normal, law.first_part_bound(uniform, d))
    height, at_zero = slab.tilt(jnp.zeros_like(d), d)
    threshold = 2 * (log(null_weight * (1 - uniform) / (uniform * weight * height.factor)) - height.exponent)
    return _SpikeAndNormal(*map(jnp.asarray, (at_zero.var, at_zero.mean, threshold, at_zero.draw(normal))))
