"""The horseshoe prior, whose density is exp(x)·E₁(x) / (scale·√(2π³)) at x = b²/(2·scale²)."""

import math
from typing import Self

import jax.numpy as jnp

from vebjax.laws.mixture import Mixture
from vebjax.laws.quadrature import Density, Support
from vebjax.numerics.arrays import Array, Numeric
from vebjax.numerics.pytrees import pytree
from vebjax.numerics.special import scaled_exp1
from vebjax.priors.base import Prior
from vebjax.priors.constraints import SCALE
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.integrated import Integrated, NormalScales

# The sampler's grid of log λ. Its density falls as exp(−|log λ|), and the grid reaches further on the side that a
# large effect needs.
_LOG_SCALE_RANGE = -8, 17
_LOG_SCALE_COUNT = 56


@pytree
class Horseshoe(Integrated):
    """N(0, scale²λ²) with λ half-Cauchy: a pole at zero, and Cauchy tails.

    Args:
        scale: A positive number.
        rule: The quadrature rule, by keyword.
    """

    scale: Numeric
    CONSTRAINTS = {"scale": SCALE}
    IS_SYMMETRIC = True

    def law(self) -> Mixture:
        constant = jnp.log(self.scale) + math.log(2 * math.pi**3) / 2

        def log_density(b: Array) -> Array:
            return jnp.log(scaled_exp1((b / self.scale) ** 2 / 2)) - constant

        support = Support.around(jnp.zeros_like(self.scale))
        return Mixture((1.0, Density(log_density, support, self.rule, normalized=True)))

    def for_sampling(self) -> Prior:
        log_scales = jnp.linspace(*_LOG_SCALE_RANGE, _LOG_SCALE_COUNT, dtype=jnp.result_type(self.scale))
        return NormalScales.of(jnp.zeros_like(self.scale), self.scale, log_scales, -jnp.log(jnp.cosh(log_scales)))

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        _, scale = summary.robust()
        return cls(scale[None] / 2)
