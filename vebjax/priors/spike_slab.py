from typing import Self

import jax.numpy as jnp

from vebjax.laws.gaussian import Gaussian, Zero
from vebjax.laws.mixture import Mixture
from vebjax.numerics.arrays import Array, Numeric
from vebjax.numerics.pytrees import pytree
from vebjax.priors.base import Prior
from vebjax.priors.constraints import PROBABILITY, SCALE
from vebjax.priors.field_summary import FieldSummary


def sparse_starts(summary: FieldSummary) -> tuple[Array, Array]:
    """Null weights and slab SDs that share the data's variance, from all effects small to one large."""
    spread = summary.spread(0.0)
    sds = jnp.geomspace(spread / 2, jnp.maximum(summary.reach, 2 * spread), 5)
    return 1 - jnp.clip((spread / sds) ** 2, 0.2 / (summary.size + 1), 0.9), sds


@pytree
class SpikeSlab(Prior):
    """null_weight·δ₀ + (1 − null_weight)·N(0, scale²)."""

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
