"""Families that are tilted by quadrature."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from vebjax.laws.gaussian import Gaussian
from vebjax.laws.mixture import Mixture
from vebjax.laws.quadrature import GaussLegendre, Rule
from vebjax.numerics.arrays import Array, Numeric
from vebjax.numerics.pytrees import STATIC, pytree
from vebjax.priors.base import Prior


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Integrated(Prior):
    """A family without a closed-form tilt. `rule` says how it is integrated."""

    rule: Rule = dataclasses.field(default=GaussLegendre(), kw_only=True, metadata=STATIC)

    @property
    def cost(self) -> int:
        return self.rule.nodes

    def refined(self) -> Self:
        return dataclasses.replace(self, rule=self.rule.finer())


@pytree
class NormalScales(Prior):
    """A continuous scale mixture of normals, with its log scale on a grid: the sampler's form of a heavy tail."""

    loc: Numeric
    weights: Array
    scales: Numeric
    CONSTRAINTS = {}

    @classmethod
    def of(cls, loc: Numeric, scale: Numeric, log_scales: Array, log_density: Numeric) -> Self:
        """By the trapezoid rule on any smooth, increasing grid. `log_scales` and their `log_density` are (K,)."""
        spacing = jnp.asarray(jnp.gradient(log_scales))
        weights = jax.nn.softmax(log_density + jnp.log(spacing))
        return cls(loc, weights, scale * jnp.exp(log_scales))

    def law(self) -> Mixture:
        return Mixture((self.weights, Gaussian(self.loc, self.scales**2)))

    @property
    def cost(self) -> int:
        return self.weights.shape[-1]
