"""The normal prior, under which the posterior mean is ridge regression."""

from typing import Self

import jax.numpy as jnp

from vebjax.laws.gaussian import Gaussian
from vebjax.laws.mixture import Mixture
from vebjax.numerics.arrays import Numeric
from vebjax.numerics.pytrees import pytree
from vebjax.priors.base import Prior
from vebjax.priors.constraints import LOCATION, SCALE
from vebjax.priors.field_summary import FieldSummary


@pytree
class Normal(Prior):
    """N(mean, scale²).

    Args:
        mean: A number.
        scale: The standard deviation, a positive number.
    """

    mean: Numeric
    scale: Numeric
    CONSTRAINTS = {"mean": LOCATION, "scale": SCALE}

    def law(self) -> Mixture:
        return Mixture((1.0, Gaussian(self.mean, self.scale**2)))

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        # Unequal standard errors can give the scale several maxima: start at the moments, and far to each side.
        scales = jnp.stack([summary.spread(summary.mean), summary.least_error / 4, summary.reach / 2])
        return cls(jnp.full(3, summary.mean), scales)
