"""The default prior: a spike at zero, and a normal slab."""

from typing import Self

import jax.numpy as jnp

from vebjax.laws.gaussian import Gaussian, Zero
from vebjax.laws.mixture import Mixture
from vebjax.numerics.arrays import Array, Numeric
from vebjax.numerics.pytrees import pytree
from vebjax.priors.base import Prior
from vebjax.priors.constraints import PROBABILITY, SCALE
from vebjax.priors.field_summary import FieldSummary

_STARTS = 5  # the likelihood can have a dense maximum and a sparse one, and is flat along the ridge between them
# Limits on a start's non-zero share, which keep it off both bounds.
_FEWEST_EFFECTS = 0.2  # expected among all the coefficients
_MOST_SHARE = 0.9


def sparse_starts(summary: FieldSummary) -> tuple[Array, Array]:
    """Null weights and slab SDs that share the data's variance, from all effects small to one large."""
    spread = summary.spread(0.0)
    sds = jnp.geomspace(spread / 2, jnp.maximum(summary.reach, 2 * spread), _STARTS)
    shares = jnp.clip((spread / sds) ** 2, _FEWEST_EFFECTS / (summary.size + 1), _MOST_SHARE)
    return 1 - shares, sds


@pytree
class SpikeSlab(Prior):
    """null_weight·δ₀ + (1 − null_weight)·N(0, scale²).

    Args:
        null_weight: The share of coefficients that are zero, in [0, 1].
        scale: The standard deviation of the others, a positive number.
    """

    null_weight: Numeric
    scale: Numeric
    CONSTRAINTS = {"null_weight": PROBABILITY, "scale": SCALE}
    IS_SYMMETRIC = True
    SPARSITY_PARAMETER = "null_weight"

    def law(self) -> Mixture:
        return Mixture((self.null_weight, Zero()), (1 - self.null_weight, Gaussian(0.0, self.scale**2)))

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        return cls(*sparse_starts(summary))
