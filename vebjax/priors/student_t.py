import math
from typing import Self

import jax.numpy as jnp
from jax.scipy.special import gammaln

from vebjax.laws.mixture import Mixture
from vebjax.laws.quadrature import Density, Rule, Support
from vebjax.numerics.arrays import Array, Numeric
from vebjax.numerics.pytrees import pytree
from vebjax.priors.base import Prior
from vebjax.priors.constraints import LOCATION, POSITIVE, SCALE
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.integrated import Integrated, NormalScales
from vebjax.priors.location_scale import location_scale_starts


def _law(df: Numeric, loc: Numeric, scale: Numeric, rule: Rule) -> Mixture:
    constant = gammaln((df + 1) / 2) - gammaln(df / 2) - jnp.log(math.pi * df) / 2 - jnp.log(scale)
    inverse = 1 / (scale * jnp.sqrt(df))

    def log_density(b: Array) -> Array:
        return constant - (df + 1) / 2 * jnp.log1p(((b - loc) * inverse) ** 2)

    return Mixture((1.0, Density(log_density, Support.around(loc), rule, normalized=True)))


def _as_normal_scales(df: Numeric, loc: Numeric, scale: Numeric) -> NormalScales:
    # The log scale has a spread of 1/√(2df) and an exponential right tail: steps grow from the one to the other.
    dtype = jnp.result_type(scale)
    steps = jnp.minimum(0.6 / jnp.sqrt(df), 0.4) + (0.45 - jnp.minimum(0.6 / jnp.sqrt(df), 0.4)) / (
        1 + jnp.exp(6 - jnp.arange(40, dtype=dtype) / 3)
    )
    log_scales = jnp.cumsum(steps) - 6 * steps[0]
    return NormalScales.of(loc, scale, log_scales, -df * (log_scales + jnp.exp(-2 * log_scales) / 2))


@pytree
class StudentT(Integrated):
    """loc + scale·T, where T has `df` degrees of freedom. Fits keep df in [0.3, 1000]: beyond that it is normal."""

    df: Numeric
    loc: Numeric
    scale: Numeric
    CONSTRAINTS = {"df": POSITIVE, "loc": LOCATION, "scale": SCALE}
    DEFAULT_BOUNDS = {"df": (0.3, 1000.0)}

    def law(self) -> Mixture:
        return _law(self.df, self.loc, self.scale, self.rule)

    def for_sampling(self) -> Prior:
        return _as_normal_scales(self.df, self.loc, self.scale)

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        locs, scales = location_scale_starts(summary)
        return cls(jnp.asarray([2.0, 8.0], locs.dtype), locs, scales)


@pytree
class Cauchy(Integrated):
    """The density 1 / (π·scale·(1 + ((b − loc)/scale)²))."""

    loc: Numeric
    scale: Numeric
    CONSTRAINTS = {"loc": LOCATION, "scale": SCALE}

    def law(self) -> Mixture:
        return _law(1.0, self.loc, self.scale, self.rule)

    def for_sampling(self) -> Prior:
        return _as_normal_scales(1.0, self.loc, self.scale)

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        return cls(*location_scale_starts(summary))
