"""Student's t and Cauchy priors, for effects with heavy tails."""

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

_START_DFS = 2.0, 8.0  # heavy tails with the robust start, and nearly normal ones with the moments

# The sampler's grid of log scales. Their law has a spread of 1/√(2df) and an exponential right tail, so steps grow
# from the one to the other along a logistic curve.
_GRID_SIZE = 40
_POINTS_BELOW = 6  # steps from the start of the grid to the mode: the left tail falls doubly exponentially
_BULK_STEP = 0.6  # over √df: a little under that spread
_LARGEST_BULK_STEP, _TAIL_STEP = 0.4, 0.45  # normals further apart than this would leave ripples in the density
_GROWTH_DELAY, _GROWTH_LENGTH = 6, 3  # the curve is halfway at point 6·3, past the bulk, and rises over about 3


def _law(df: Numeric, loc: Numeric, scale: Numeric, rule: Rule) -> Mixture:
    constant = gammaln((df + 1) / 2) - gammaln(df / 2) - jnp.log(math.pi * df) / 2 - jnp.log(scale)
    inverse = 1 / (scale * jnp.sqrt(df))

    def log_density(b: Array) -> Array:
        return constant - (df + 1) / 2 * jnp.log1p(((b - loc) * inverse) ** 2)

    return Mixture((1.0, Density(log_density, Support.around(loc), rule, normalized=True)))


def _as_normal_scales(df: Numeric, loc: Numeric, scale: Numeric) -> NormalScales:
    """T as a normal whose precision is Gamma(df/2, df/2)."""
    bulk_step = jnp.minimum(_BULK_STEP / jnp.sqrt(df), _LARGEST_BULK_STEP)
    index = jnp.arange(_GRID_SIZE, dtype=jnp.result_type(scale))
    steps = bulk_step + (_TAIL_STEP - bulk_step) / (1 + jnp.exp(_GROWTH_DELAY - index / _GROWTH_LENGTH))
    log_scales = jnp.cumsum(steps) - _POINTS_BELOW * steps[0]
    log_density = -df * (log_scales + jnp.exp(-2 * log_scales) / 2)
    return NormalScales.of(loc, scale, log_scales, log_density)


@pytree
class StudentT(Integrated):
    """loc + scale·T, where T has Student's t distribution.

    Args:
        df: The degrees of freedom, a positive number. Fits keep it in [0.3, 1000]: beyond that the law is normal.
        loc: The centre, a number.
        scale: A positive number.
        rule: The quadrature rule, by keyword.
    """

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
        return cls(jnp.asarray(_START_DFS, locs.dtype), locs, scales)


@pytree
class Cauchy(Integrated):
    """The density 1 / (π·scale·(1 + ((b − loc)/scale)²)).

    Args:
        loc: The centre, a number.
        scale: A positive number.
        rule: The quadrature rule, by keyword.
    """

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
