"""Any density as a component of a mixture, tilted by quadrature.

The integrand exp(tb − db²/2)·density(b) has detail on the prior's scale and on the likelihood's, which may differ by
many orders of magnitude. So panels are cut afresh for each tilt: at quantiles of the prior, around the observation t/d,
and around the mode of their product.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.laws.mixture import Component, ScaledExp
from vebjax.laws.survey import LogDensity, log_distances, nearest
from vebjax.laws.tabulated import Tabulated
from vebjax.numerics.arrays import Array, Numeric, tiny
from vebjax.numerics.panels import Panels, sort_short

# Where panels are cut. Levels of the prior are log odds of the distance from an anchor.
_WHOLE_LEVELS = (-30, -22, -15, -10, -7, -4.5, -3, -2, -1, 0, 1, 1.8, 3, 4.5, 7, 10, 14, 18, 22, 30, 40, 50, 65, 80)
_PRIOR_LEVELS = (-10, -4.5, -2, 0, 1.8, 4.5, 10, 22)
_GRADED_LEVELS = (-22, -10, -4.5, -1)  # the prior's approach to its anchor, repeated at the likelihood's scale
_AROUND_OBSERVATION = (-6.3, -2.9, 0, 2.9, 6.3)  # standard errors
_AROUND_MODE = (-20, -8, -3.6, 0, 3.6, 8, 20)  # local widths

_NODES_A_SPLIT = 300  # roughly what those cuts give a tilt
_WHOLE_SPLITS = 2  # the prior itself is tabulated only once, so it can afford finer panels
_MODE_UNIT = 1e-2  # of the narrower of prior and likelihood: the search for the mode is linear below this distance
_MODE_BISECTIONS = 22  # on a log scale. The mode only places cuts, so it need not be exact
_TAIL_MARGIN = 0.01  # the tail index is measured, so a moment counts as finite only if its order is clearly below it


@dataclass(frozen=True)
class GaussLegendre:
    """The default rule: about 300 nodes on panels cut at the prior's scales, the observation and the tilted mode.

    Args:
        splits: Into how many parts each panel is divided. The cost grows in proportion.
    """

    splits: int = 1

    @property
    def nodes(self) -> int:
        return _NODES_A_SPLIT * self.splits

    def finer(self) -> "GaussLegendre":
        """The rule to check this one against: twice the panels."""
        return GaussLegendre(2 * self.splits)


@dataclass(frozen=True)
class GaussHermite:
    """A cheaper rule centred on the tilted mode. Right only for priors that are smooth on the likelihood's scale.

    Args:
        nodes: How many nodes it has.
    """

    nodes: int = 32

    def finer(self) -> GaussLegendre:
        """The rule to check this one against: the default."""
        return GaussLegendre()


Rule = GaussLegendre | GaussHermite


class Support(NamedTuple):
    """One or two stretches of the line, each running from an anchor in the direction of its sign.

    Anchors are where a density may have an edge, a kink or a pole. Nodes move with them when θ is differentiated,
    which keeps the integrand smooth in θ.
    """

    anchors: tuple[Numeric, ...]
    signs: tuple[int, ...]

    @classmethod
    def around(cls, centre: Numeric) -> "Support":
        """The whole line, as two stretches from a centre."""
        return cls((centre, centre), (-1, 1))

    @property
    def is_bounded(self) -> bool:
        return self.signs == (1, -1)

    @property
    def is_whole_line(self) -> bool:
        return self.signs == (-1, 1)


class _Bisection(NamedTuple):
    """The interval from `near` to `near + width`."""

    near: Array
    width: Array


def _without_derivatives(log_density: LogDensity, dtype: np.dtype) -> LogDensity:
    """In θ. They are stopped on the way in, since any that were stopped on the way out would still be traced."""
    traced = jax.make_jaxpr(log_density)(jax.ShapeDtypeStruct((), dtype))
    constants = lax.stop_gradient(traced.consts)
    return lambda b: jax.core.eval_jaxpr(traced.jaxpr, constants, b)[0]


class Density(Component):
    """A law given by a log-density of one number.

    Args:
        log_density: A JAX function of a scalar.
        support: Where it is defined.
        rule: How tilts are integrated.
        normalized: Whether it integrates to one already. If not, it is divided by its integral.
        kinks: Points other than the anchors where it is not smooth.
    """

    def __init__(
        self, log_density: LogDensity, support: Support, rule: Rule, normalized: bool, kinks: tuple[float, ...] = ()
    ) -> None:
        self._log_density, self._support, self._rule, self._normalized = log_density, support, rule, normalized
        self._anchors = lax.stop_gradient(jnp.stack(support.anchors))
        dtype = self._anchors.dtype
        self._frozen = _without_derivatives(log_density, dtype)  # for placing nodes
        self._signs, self._kinks = jnp.asarray(support.signs, dtype), jnp.asarray(kinks, dtype)
        length = jnp.diff(self._anchors)[0] / 2 if support.is_bounded else jnp.asarray(jnp.inf, dtype)
        levels = jnp.asarray(_WHOLE_LEVELS, dtype)

        def log_quantiles(anchor: Array, sign: Array) -> Array:
            return log_distances(self._frozen, anchor, sign, length, levels)

        self._distances = jnp.exp(jax.vmap(log_quantiles)(self._anchors, self._signs))  # (stretches, levels)
        self._median = self._distances[:, _WHOLE_LEVELS.index(0)]
        self._whole = self._tabulate(log_density, self.cuts(), _WHOLE_SPLITS)
        self.mean = self.moment(1)
        self.var = jnp.where(self._has_moment(2), self._whole.var, jnp.inf)

    def _inside(self, b: Array) -> Array:
        """The nearest point strictly inside the support."""
        if self._support.is_whole_line:
            return b
        for anchor, sign in zip(self._anchors, self._support.signs, strict=True):
            edge = anchor + sign * nearest(anchor)
            b = jnp.maximum(b, edge) if sign > 0 else jnp.minimum(b, edge)
        return b

    def _points(self, distances: Array) -> Array:
        """The points at distances (stretches, m) from the anchors, as one vector."""
        anchors = self._anchors[:, None]
        return (anchors + self._signs[:, None] * jnp.maximum(distances, nearest(anchors))).ravel()

    def _at_levels(self, levels: tuple[float, ...]) -> Array:
        return self._distances[:, np.array([_WHOLE_LEVELS.index(level) for level in levels])]

    def _tabulate(self, log_weight: LogDensity, cuts: Array, splits: int) -> Tabulated:
        """The law ∝ exp(log_weight), on panels between the cuts and the kinks."""
        middle = [self._anchors.mean()] if self._support.is_bounded else []
        cuts = self._inside(jnp.hstack([cuts, self._kinks, *middle]))
        # A cut on the anchor itself would leave a panel that no geometric map can reach.
        cuts = jnp.where(abs(cuts - self._anchors[0]) < nearest(self._anchors[0]), cuts[0], cuts)
        splits *= self._rule.splits if isinstance(self._rule, GaussLegendre) else 1
        panels = Panels.between(sort_short(cuts), self._anchors[np.array([0, -1])], tiny(cuts), splits)
        # The panels were laid without derivatives. Tied to the live anchors, they move with θ.
        first, last = self._support.anchors[0], self._support.anchors[-1]
        stretch = (last - first) / jnp.diff(self._anchors)[0] if self._support.is_bounded else 1.0
        anchor = jnp.where(panels.anchor == self._anchors[0], first, last)
        panels = Panels(anchor, panels.offset * stretch, panels.growth)
        return Tabulated(log_weight, panels)

    def _mode(self, t: Array, d: Array, observed: Array) -> tuple[Array, Array]:
        """A mode of the tilted density between the prior's bulk and the observation, and the width there."""
        slope = jax.grad(lambda b: self._frozen(b) + b * (t - d * b / 2))
        medians = self._points(self._median[:, None])
        origin = self._anchors[0] if self._support.is_whole_line else medians.mean()
        unit = jnp.minimum(self._median.min(), lax.rsqrt(d)) * _MODE_UNIT

        def point(u: Array) -> Array:
            return self._inside(origin + jnp.sign(observed - origin) * unit * (jnp.exp(u) - 1))

        def halve(_: Array, bracket: _Bisection) -> _Bisection:
            near, width = bracket
            outward = slope(point(near + width / 2)) * (observed - origin) > 0
            return _Bisection(jnp.where(outward, near + width / 2, near), width / 2)

        whole_way = _Bisection(jnp.zeros_like(t), jnp.log1p(abs(observed - origin) / unit))
        found = lax.fori_loop(0, _MODE_BISECTIONS, halve, whole_way)
        mode = point(found.near + found.width)
        # At an edge or a kink the gradient is not zero, and it sets the width.
        gradient, curvature = jax.jvp(slope, (mode,), (jnp.ones_like(mode),))
        width = lax.rsqrt(jnp.maximum(-curvature, d) + gradient**2)
        return lax.stop_gradient((mode, jnp.where(width > 0, width, lax.rsqrt(d))))

    def _hermite_rule(self, size: int, mode: Array, width: Array, dtype: np.dtype) -> tuple[Array, Array]:
        """Nodes about the mode, and their weights with respect to length. Those outside the support have none."""
        z, weights = np.polynomial.hermite_e.hermegauss(size)
        nodes = mode + width * z.astype(dtype)
        lengths = width * (weights * np.exp(z * z / 2)).astype(dtype)
        inside = self._inside(nodes)
        return inside, jnp.where(inside == nodes, lengths, 0)

    def tilt(self, t: Array, d: Array) -> tuple[ScaledExp, Component]:
        precision = lax.stop_gradient(jnp.where(d > 0, d, 1 / self._median.max() ** 2))
        error = lax.rsqrt(precision)
        observed = lax.stop_gradient(t) / precision
        mode, width = self._mode(lax.stop_gradient(t), precision, observed)
        # Exponents are taken about the higher of the two places that can hold the mass, lest they cancel.
        candidates = jnp.stack([mode, self._inside(observed)])
        log_values = jax.vmap(self._frozen)(candidates) - precision * (candidates - observed) ** 2 / 2
        base = jnp.where(log_values[1] > log_values[0], candidates[1], mode)

        def log_weight(b: Array) -> Array:
            return self._log_density(b) + (b - base) * (t - d * base - d * (b - base) / 2)

        graded = self._at_levels(_GRADED_LEVELS) * (error / self._median)[:, None]
        graded = graded.at[:, 0].min(self._at_levels(_GRADED_LEVELS[:1])[:, 0])
        cuts = [
            self._points(jnp.hstack([self._at_levels(_PRIOR_LEVELS), graded])),
            observed + error * jnp.asarray(_AROUND_OBSERVATION, t.dtype),
            mode + width * jnp.asarray(_AROUND_MODE, t.dtype),
        ]
        tilted = self._tabulate(log_weight, jnp.hstack(cuts), 1)
        if isinstance(self._rule, GaussHermite):
            tilted = Tabulated(log_weight, tilted.panels, self._hermite_rule(self._rule.nodes, mode, width, t.dtype))
        exponent = tilted.total.exponent + base * (t - d * base / 2) - self._log_constant
        return ScaledExp(exponent, tilted.total.factor), tilted

    @property
    def log_integral(self) -> Numeric:
        """Of the density as it was given."""
        return self._whole.total.exponent + jnp.log(self._whole.total.factor)

    @property
    def _log_constant(self) -> Numeric:
        return 0.0 if self._normalized else self.log_integral

    def log_density(self, b: Array) -> Array:
        if self._support.is_whole_line:
            return self._log_density(b) - self._log_constant
        outside = jnp.any(self._signs * (b - self._anchors) < 0)
        inner = jnp.where(outside, self._points(self._median[:, None])[0], b)
        return jnp.where(outside, -jnp.inf, self._log_density(inner) - self._log_constant)

    def cdf(self, b: Array) -> Array:
        return self._whole.cdf(b)

    def draw(self, normal: Array) -> Array:
        return self._whole.draw(normal)

    @property
    def tail_index(self) -> Array:
        """α in P(|B| > b) ≈ b^(−α), measured far out. Light tails give a large value."""
        if self._support.is_bounded:
            return jnp.asarray(jnp.inf, self._anchors.dtype)
        # Over a doubling of the distance, the log-density falls by (α + 1)·log 2.
        far = self._distances[:, -2:-1] * jnp.asarray([1, 2], self._anchors.dtype)
        fall = -jnp.diff(jax.vmap(self._frozen)(self._points(far)).reshape(-1, 2))
        return jnp.nan_to_num(fall / np.log(2).item() - 1, nan=jnp.inf).min()

    def _has_moment(self, order: int) -> Array:
        return self.tail_index > order + _TAIL_MARGIN

    def moment(self, order: int) -> Array:
        nodes, masses = self._whole.nodes, self._whole.masses
        exists = self._has_moment(order)
        value = jnp.sum(masses * jnp.where(exists & (masses > 0), nodes, 0) ** order)
        return jnp.where(exists, value, jnp.nan if order % 2 else jnp.inf)

    def cuts(self) -> Array:
        return self._points(self._distances)

    def landmarks(self) -> Array:
        return self._anchors[: 2 if self._support.is_bounded else 1]

    def rule(self, cuts: Array) -> tuple[Array, Array]:
        return self._whole.nodes.ravel(), self._whole.masses.reshape(1, -1)
