from typing import Self

import jax.numpy as jnp

from vebjax.laws.gaussian import Atom, Zero
from vebjax.laws.mixture import Mixture
from vebjax.numerics.arrays import Numeric
from vebjax.numerics.pytrees import pytree
from vebjax.priors.base import Prior
from vebjax.priors.constraints import PROBABILITY
from vebjax.priors.field_summary import FieldSummary


@pytree
class Bernoulli(Prior):
    """One with probability `prob`, and otherwise zero."""

    prob: Numeric
    CONSTRAINTS = {"prob": PROBABILITY}

    def law(self) -> Mixture:
        return Mixture((1 - self.prob, Zero()), (self.prob, Atom(1.0)))

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        return cls(jnp.clip(summary.mean, 0.05, 0.95)[None])  # the likelihood is concave

    @property
    def has_null(self) -> bool:
        return True
