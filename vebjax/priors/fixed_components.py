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

    def draw_weights(self, odds: Array, key: Array) -> Array:
        """Draw each coefficient's component from its row of `odds`, (p, K), and the weights given those.

        A row sums to 1, or to 0 if it is to be left out.
        """
        label_key, weight_key = jax.random.split(key)
        cumulative = jnp.cumsum(odds, axis=1)
        uniform = jax.random.uniform(label_key, (len(odds), 1), odds.dtype)
        labels = jnp.sum(cumulative[:, :-1] <= uniform * cumulative[:, -1:], axis=1)
        counts = jnp.bincount(labels, cumulative[:, -1], length=odds.shape[1])
        weights = jax.random.dirichlet(weight_key, counts + self.concentration, dtype=odds.dtype)
        return jnp.maximum(weights, _LEAST_WEIGHT)
