"""The default spike-and-slab, with each coefficient's own odds of being non-zero."""

from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
import numpy as np

from vebjax.laws.gaussian import Gaussian, Zero
from vebjax.laws.mixture import Mixture
from vebjax.numerics.arrays import Array, Numeric, take
from vebjax.numerics.pytrees import pytree
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.spike_slab import SpikeSlab, sparse_starts


@pytree
class EnrichedSpikeSlab(SpikeSlab):
    """Coefficient j's odds of being non-zero are odds[j]·(1 − null_weight)/null_weight. `odds` is not fitted here."""

    odds: Numeric
    IS_SYMMETRIC = False  # two coefficients that swap effects have different laws

    def laws(self) -> Callable[[Array], Mixture]:
        slab = Gaussian(0.0, self.scale**2)

        def law(index: Array) -> Mixture:
            nonzero = (1 - self.null_weight) * take(jnp.asarray(self.odds), index)
            inverse_total = 1 / (self.null_weight + nonzero)
            return Mixture((self.null_weight * inverse_total, Zero()), (nonzero * inverse_total, slab))

        return law

    def law(self) -> Mixture:
        raise ValueError("this needs one law for all coefficients, but the prior varies with annotations")

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        return cls(*sparse_starts(summary), odds=1.0)

    @property
    def coefficients(self) -> int:
        return jnp.shape(self.odds)[-1]

    def of_coefficients(self, index: np.ndarray) -> Self:
        return self.replace(odds=np.asarray(self.odds)[..., index])

    @property
    def is_closed_form(self) -> bool:
        return True
