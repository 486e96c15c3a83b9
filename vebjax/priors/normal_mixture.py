from typing import Self

import jax.numpy as jnp
import numpy as np

from vebjax.laws.gaussian import normal_mixture
from vebjax.laws.mixture import Mixture
from vebjax.numerics.arrays import Array, Numeric
from vebjax.numerics.pytrees import pytree
from vebjax.priors.base import Prior
from vebjax.priors.constraints import LOCATION, SCALE, SIMPLEX
from vebjax.priors.field_summary import FieldSummary


@pytree
class NormalMixture(Prior):
    """Σₖ weights[k]·N(means[k], scales[k]²). As a class it has two components."""

    weights: Array | np.ndarray
    means: Array | np.ndarray
    scales: Array | np.ndarray
    CONSTRAINTS = {"weights": SIMPLEX, "means": LOCATION.vector(), "scales": SCALE.vector()}

    def law(self) -> Mixture:
        return normal_mixture(self.weights, self.means, self.scales)

    @property
    def cost(self) -> int:
        return np.shape(self.weights)[-1]

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        centre, sd, rare = summary.mean, summary.spread(summary.mean), 1 / (summary.size + 2)
        # Two bumps in several proportions, a core within a halo, and one outlier on either side.
        table: list[tuple[Numeric, ...]] = [
            (share, -0.9 * sd * ((1 - share) / share) ** 0.5, 0.9 * sd * (share / (1 - share)) ** 0.5, sd / 2, sd / 2)
            for share in (0.05, 0.2, 0.5, 0.8, 0.95)
        ]
        table += [(0.5, 0, 0, sd / 4, 1.4 * sd), (0.9, 0, 0, sd / 2, 3 * sd)]
        table += [(rare, summary.low - centre, 0, sd / 2, sd), (1 - rare, 0, summary.high - centre, sd, sd / 2)]
        columns = jnp.asarray(table, sd.dtype)
        return cls(jnp.column_stack([columns[:, 0], 1 - columns[:, 0]]), centre + columns[:, 1:3], columns[:, 3:])
