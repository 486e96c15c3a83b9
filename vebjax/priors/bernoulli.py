"""The prior of a coefficient that is either zero or one."""

from typing import Self

import jax.numpy as jnp

from vebjax.laws.gaussian import Atom, Zero
from vebjax.laws.mixture import Mixture
from vebjax.numerics.arrays import Numeric
from vebjax.numerics.pytrees import pytree
from vebjax.priors.base import Prior
from vebjax.priors.constraints import PROBABILITY
from vebjax.priors.field_summary import FieldSummary

_START_RANGE = 0.05, 0.95  # off the ends, where the likelihood can be very steep


@pytree
class Bernoulli(Prior):
    """One with probability `prob`, and otherwise zero.

    Args:
        prob: A number in [0, 1].
    """

    prob: Numeric
    CONSTRAINTS = {"prob": PROBABILITY}

    def law(self) -> Mixture:
        return Mixture((1 - self.prob, Zero()), (self.prob, Atom(1.0)))

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        return cls(jnp.clip(summary.mean, *_START_RANGE)[None])  # one is enough: the likelihood is concave

    @property
    def has_null(self) -> bool:
        return True
