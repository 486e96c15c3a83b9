"""Laplace priors, with and without a spike at zero. Their tilts are exact."""

from typing import Self

from vebjax.laws.exponential import Exponential
from vebjax.laws.gaussian import Zero
from vebjax.laws.mixture import Mixture
from vebjax.numerics.arrays import Numeric
from vebjax.numerics.pytrees import pytree
from vebjax.priors.base import Prior
from vebjax.priors.constraints import LOCATION, PROBABILITY, SCALE
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.location_scale import location_scale_starts
from vebjax.priors.spike_slab import sparse_starts


def _sides(weight: Numeric, loc: Numeric, scale: Numeric) -> list[tuple[Numeric, Exponential]]:
    """A Laplace law as two exponential components, which share the weight."""
    return [(weight / 2, Exponential(loc, sign, scale)) for sign in (-1, 1)]


@pytree
class Laplace(Prior):
    """The density exp(−|b − loc|/scale) / (2·scale).

    Args:
        loc: The centre, a number.
        scale: A positive number.
    """

    loc: Numeric
    scale: Numeric
    CONSTRAINTS = {"loc": LOCATION, "scale": SCALE}

    def law(self) -> Mixture:
        return Mixture(*_sides(1.0, self.loc, self.scale))

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        return cls(*location_scale_starts(summary))


@pytree
class SpikeLaplace(Prior):
    """null_weight·δ₀ + (1 − null_weight)·Laplace(0, scale).

    Args:
        null_weight: The share of coefficients that are zero, in [0, 1].
        scale: The mean size of the others, a positive number.
    """

    null_weight: Numeric
    scale: Numeric
    CONSTRAINTS = {"null_weight": PROBABILITY, "scale": SCALE}
    IS_SYMMETRIC = True
    SPARSITY_PARAMETER = "null_weight"

    def law(self) -> Mixture:
        return Mixture((self.null_weight, Zero()), *_sides(1 - self.null_weight, 0.0, self.scale))

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        null_weights, sds = sparse_starts(summary)
        return cls(null_weights, sds / 2**0.5)  # a Laplace law has SD √2·scale
