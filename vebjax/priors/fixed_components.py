"""What solvers and samplers need of a mixture whose components are given, and whose weights alone are fitted."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from vebjax.laws.mixture import Component
from vebjax.numerics.arrays import Array

_LEAST_WEIGHT = 1e-30  # a Dirichlet draw can underflow, and a weight of exactly zero could never return


class FixedComponents(NamedTuple):
    """K components, each marked by one number in `positions`. That is 0 for the atom at zero."""

    weights: Array  # (K,)
    positions: Array  # (K,)
    components: Component  # a vector of K

    @property
    def concentration(self) -> Array:
        """Of the Dirichlet hyperprior on the weights, under which the non-zero share is Beta(½, 2)."""
        is_zero = self.positions == 0
        return jnp.where(is_zero, 2, 0.5 / jnp.maximum(jnp.sum(~is_zero), 1))

    def draw_weights(self, counts: Array, key: Array) -> Array:
        """Given how many coefficients each component gave rise to."""
        weights = jax.random.dirichlet(key, counts + self.concentration, dtype=counts.dtype)
        return jnp.maximum(weights, _LEAST_WEIGHT)
