"""Two normal components, mirrored about zero."""

from typing import Self

import jax.numpy as jnp

from vebjax.laws.gaussian import Gaussian
from vebjax.laws.mixture import Mixture
from vebjax.numerics.arrays import Numeric
from vebjax.numerics.pytrees import pytree
from vebjax.priors.base import Prior
from vebjax.priors.constraints import MAGNITUDE, SCALE
from vebjax.priors.field_summary import FieldSummary

_START_SHARES = 0.1, 0.6, 0.95  # of the variance that is due to the means: from one mode to two far apart


@pytree
class SymmetricMixture(Prior):
    """½N(mean, scale²) + ½N(−mean, scale²).

    Args:
        mean: A number, at least 0.
        scale: The standard deviation of each component, a positive number.
    """

    mean: Numeric
    scale: Numeric
    CONSTRAINTS = {"mean": MAGNITUDE, "scale": SCALE}
    IS_SYMMETRIC = True

    def law(self) -> Mixture:
        return Mixture((0.5, Gaussian(self.mean, self.scale**2)), (0.5, Gaussian(-self.mean, self.scale**2)))

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        spread = summary.spread(0.0)
        shares = jnp.asarray(_START_SHARES, spread.dtype)
        return cls(spread * jnp.sqrt(shares), spread * jnp.sqrt(1 - shares))
