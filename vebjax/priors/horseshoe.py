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


@pytree
class Horseshoe(Integrated):
    """N(0, scale²λ²) with λ half-Cauchy: a pole at zero, and Cauchy tails."""

    scale: Numeric
    CONSTRAINTS = {"scale": SCALE}
    IS_SYMMETRIC = True

    def law(self) -> Mixture:
        constant = jnp.log(self.scale) + math.log(2 * math.pi**3) / 2

        def log_density(b: Array) -> Array:
            return jnp.log(scaled_exp1((b / self.scale) ** 2 / 2)) - constant

        return Mixture((1.0, Density(log_density, Support.around(jnp.zeros_like(self.scale)), self.rule, True)))

    def for_sampling(self) -> Prior:
        log_scales = jnp.linspace(-8, 17, 56, dtype=jnp.result_type(self.scale))
        return NormalScales.of(jnp.zeros_like(self.scale), self.scale, log_scales, -jnp.log(jnp.cosh(log_scales)))

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        return cls(summary.robust()[1][None] / 2)
