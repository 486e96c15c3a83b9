"""Nonparametric families: many fixed components, of which only the weights are fitted."""

from typing import Self

import jax.numpy as jnp
import numpy as np

from vebjax.laws.gaussian import Atom, Gaussian, Zero
from vebjax.laws.mixture import Mixture
from vebjax.numerics.arrays import Array, rows
from vebjax.numerics.pytrees import pytree
from vebjax.priors.base import Prior
from vebjax.priors.constraints import LOCATION, MAGNITUDE, SIMPLEX
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.fixed_components import FixedComponents

# The sizes of the grids that the data place. They are constant, so that one compiled program serves all data.
SCALES = 48
POINTS = 160  # more, since an atom covers far less of the line than a normal component


class Grid(Prior):
    """A mixture with one component at each entry of its only fixed parameter."""

    weights: Array
    IS_REGULAR = False

    @property
    def grid(self) -> Array:
        """The scales or points, (K,)."""
        return getattr(self, self.ALWAYS_FIXED[0])

    @property
    def cost(self) -> int:
        return np.shape(self.weights)[-1]

    @property
    def has_null(self) -> bool:
        return bool(np.any(np.asarray(self.grid) == 0))

    @property
    def has_atoms(self) -> bool:
        return True

    @property
    def fixed_components(self) -> FixedComponents:
        return FixedComponents(self.weights, self.grid, self.law().components[0])

    def placed_for(self, summary: FieldSummary) -> Self:
        return rows(self.starts(summary), 0)

    @property
    def span(self) -> tuple[Array, Array]:
        high = self.grid.max(axis=-1)
        low = -high if self.IS_SYMMETRIC else self.grid.min(axis=-1)
        return low, high

    @classmethod
    def _on(cls, grid: Array) -> Self:
        """A single start, with equal weights on the grid."""
        return cls(jnp.full_like(grid, 1 / len(grid))[None], grid[None])  # type: ignore[call-arg]


@pytree
class ScaleMixture(Grid):
    """Σₖ weights[k]·N(0, scales[k]²), as in adaptive shrinkage. A scale of zero is a point mass.

    As a class it has 48 scales from zero to past the largest observation.

    Args:
        weights: (K,), summing to 1.
        scales: (K,), none negative. A fit leaves them as they are.
    """

    weights: Array
    scales: Array
    CONSTRAINTS = {"weights": SIMPLEX, "scales": MAGNITUDE.vector()}
    ALWAYS_FIXED = ("scales",)
    IS_SYMMETRIC = True

    def law(self) -> Mixture:
        return Mixture((self.weights, Gaussian(0.0, self.scales**2)))

    def for_sampling(self) -> Prior:
        return _SpikedScales(self.weights, self.scales)

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        # Even steps in the log of the observed variance, the scale on which the data tell components apart.
        floor = summary.least_error
        widest = jnp.log1p((2 * summary.reach / floor) ** 2)
        growth = jnp.linspace(0, widest, SCALES)[1:]
        return cls._on(jnp.append(0, floor * jnp.sqrt(jnp.expm1(growth))))


@pytree
class _SpikedScales(ScaleMixture):
    """The same law, with its atom at zero set apart, so that a sampler can pass over zeros."""

    def law(self) -> Mixture:
        is_zero = self.scales == 0
        slab = jnp.where(is_zero, 0, self.weights), Gaussian(0.0, self.scales**2)
        return Mixture((jnp.sum(jnp.where(is_zero, self.weights, 0)), Zero()), slab)


@pytree
class Discrete(Grid):
    """Σₖ weights[k]·δ(points[k]): the nonparametric maximum likelihood prior.

    As a class it has 160 points, one of them zero, that span the observations and skip the gaps between them.

    Args:
        weights: (K,), summing to 1.
        points: (K,). A fit leaves them as they are.
    """

    weights: Array
    points: Array
    CONSTRAINTS = {"weights": SIMPLEX, "points": LOCATION.vector()}
    ALWAYS_FIXED = ("points",)

    def law(self) -> Mixture:
        return Mixture((self.weights, Atom(self.points)))

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        x = jnp.sort(jnp.where(summary.seen > 0, summary.x, summary.mean))
        # Points are evenly spaced along the sorted observations, with each gap counted as one standard error at most.
        path = jnp.cumsum(jnp.append(0, jnp.minimum(jnp.diff(x), summary.error)))
        stops = jnp.linspace(0, path[-1], POINTS - 1)
        between = jnp.interp(stops, path, x)
        after = jnp.clip(jnp.searchsorted(path, stops), 1, len(x) - 1)
        # A point that falls in a wide gap moves to within half a standard error of its nearer side.
        left = x[after - 1] + stops - path[after - 1]
        right = x[after] + stops - path[after]
        points = jnp.where(between < (left + right) / 2, left, right)
        return cls._on(jnp.sort(jnp.append(points, 0)))
