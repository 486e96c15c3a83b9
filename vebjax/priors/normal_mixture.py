"""Finite mixtures of normals, with every weight, mean and scale fitted."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from vebjax.laws.gaussian import normal_mixture
from vebjax.laws.mixture import Mixture
from vebjax.numerics.arrays import Array, Numeric
from vebjax.numerics.pytrees import pytree
from vebjax.priors.base import Prior
from vebjax.priors.constraints import LOCATION, SCALE, SIMPLEX
from vebjax.priors.field_summary import FieldSummary

_START_SHARES = 0.05, 0.2, 0.5, 0.8, 0.95  # of the lower component: the likelihood often has several maxima
_SEPARATION = 0.9  # the SD of the two means over the data's: the components' own widths supply the rest


class _Start(NamedTuple):
    """Two components, with their means measured from that of the data."""

    first_weight: Numeric
    first_mean: Numeric
    second_mean: Numeric
    first_scale: Numeric
    second_scale: Numeric


def _two_modes(share: float, sd: Array) -> _Start:
    below = -_SEPARATION * sd * ((1 - share) / share) ** 0.5
    above = _SEPARATION * sd * (share / (1 - share)) ** 0.5
    return _Start(share, below, above, sd / 2, sd / 2)


@pytree
class NormalMixture(Prior):
    """Σₖ weights[k]·N(means[k], scales[k]²). As a class it has two components.

    Args:
        weights: (K,), summing to 1.
        means: (K,).
        scales: Standard deviations, (K,), all positive.
    """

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
        centre = summary.mean
        sd = summary.spread(summary.mean)
        rare = 1 / (summary.size + 2)
        starts = [
            *(_two_modes(share, sd) for share in _START_SHARES),
            # A narrow component and a wide one, each pair with about the data's variance.
            _Start(0.5, 0, 0, sd / 4, 1.4 * sd),
            _Start(0.9, 0, 0, sd / 2, 3 * sd),
            # One outlier, on either side.
            _Start(rare, summary.low - centre, 0, sd / 2, sd),
            _Start(1 - rare, 0, summary.high - centre, sd, sd / 2),
        ]
        table = jnp.asarray(starts, sd.dtype)
        weights = jnp.column_stack([table[:, 0], 1 - table[:, 0]])
        return cls(weights, means=centre + table[:, 1:3], scales=table[:, 3:])
