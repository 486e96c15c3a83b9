"""Any density as a part of a mixture, tilted by quadrature."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtr

from vebjax.laws.mixture import Component, ScaledExp
from vebjax.laws.survey import LogDensity, log_distances, nearest
from vebjax.numerics.arrays import Array, Numeric, epsilon, rows, take, tiny
from vebjax.numerics.panels import Panels, sort_short

# Where panels are cut. Levels of the prior are log odds of the distance from an anchor.
_WHOLE_LEVELS = (-30, -22, -15, -10, -7, -4.5, -3, -2, -1, 0, 1, 1.8, 3, 4.5, 7, 10, 14, 18, 22, 30, 40, 50, 65, 80)
_PRIOR_LEVELS = (-10, -4.5, -2, 0, 1.8, 4.5, 10, 22)
_GRADED_LEVELS = (-22, -10, -4.5, -1)  # the prior's approach to its anchor, repeated at the likelihood's scale
_AROUND_OBSERVATION = (-6.3, -2.9, 0, 2.9, 6.3)  # standard errors
_AROUND_MODE = (-20, -8, -3.6, 0, 3.6, 8, 20)  # local widths


@dataclass(frozen=True)
class GaussLegendre:
    """The default rule: about 300 nodes on panels cut at the prior's scales, the observation and the tilted mode.

    `splits` divides each panel further.
    """

    splits: int = 1

    @property
    def nodes(self) -> int:
        return 300 * self.splits

    def finer(self) -> "GaussLegendre":
        return GaussLegendre(2 * self.splits)


@dataclass(frozen=True)
class GaussHermite:
    """A cheaper rule centred on the tilted mode. Right only for priors that are smooth on the likelihood's scale."""

    nodes: int = 32

    def finer(self) -> GaussLegendre:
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
        return cls((centre, centre), (-1, 1))

    @property
    def is_bounded(self) -> bool:
        return self.signs == (1, -1)


class Sum(NamedTuple):
    """A rule applied to exp(log_weight): the integral, and the law that it leaves on the nodes."""

    total: ScaledExp
    nodes: Array
    masses: Array

    @classmethod
    def of(cls, log_weight: LogDensity, nodes: Array, lengths: Array) -> "Sum":
        heights = jnp.where(lengths > 0, jnp.vectorize(log_weight)(nodes), -jnp.inf)
        shift = lax.stop_gradient(heights.max())
        masses = jnp.exp(heights - shift) * lengths
        return cls(ScaledExp(shift, masses.sum()), nodes, masses / masses.sum())


class Tabulated(Component):
    """The law with density ∝ exp(log_weight). Its moments come from `rule`, which defaults to that of the panels."""

    def __init__(self, log_weight: LogDensity, panels: Panels, rule: tuple[Array, Array] | None = None) -> None:
        self.log_weight, self.panels = log_weight, panels
        on_panels = Sum.of(log_weight, *panels.rule())
        self._panel_masses = on_panels.masses.sum(0)
        self._log_total = on_panels.total.exponent + jnp.log(on_panels.total.factor)
        self.total, self.nodes, self.masses = on_panels if rule is None else Sum.of(log_weight, *rule)
        self.mean = jnp.sum(self.masses * self.nodes)
        self.var = jnp.sum(self.masses * (self.nodes - self.mean) ** 2)

    def _density(self, b: Array) -> Array:
        return jnp.exp(self.log_weight(b) - self._log_total)

    def _integrate(self, panel: Panels, upto: Array) -> Array:
        nodes, lengths = panel.rule(upto)
        return jnp.where(lengths > 0, jax.vmap(self._density)(nodes) * lengths, 0).sum()

    def cdf(self, b: Array) -> Array:
        covered = self.panels.position(b)
        index = jnp.argmax(covered * (1 - covered))
        partial = self._integrate(rows(self.panels, index), covered[index] % 1)
        return jnp.sum(jnp.where(covered == 1, self._panel_masses, 0)) + partial

    def draw(self, normal: Array) -> Array:
        cumulative = jnp.cumsum(self._panel_masses)
        target = jnp.minimum(ndtr(normal), 1 - epsilon(normal)) * cumulative[-1]
        index = jnp.sum(cumulative[:-1] <= target)
        panel, mass = jax.tree.map(lambda column: take(column, index), (self.panels, self._panel_masses))
        target -= take(cumulative, index) - mass

        def refine(_: Array, bracket: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            low, position, high = bracket
            b, slope = panel.at(position)
            excess = self._integrate(panel, position) - target
            low, high = jnp.where(excess < 0, position, low), jnp.where(excess < 0, high, position)
            step = position - excess / (self._density(b) * slope)
            return low, jnp.where((low <= step) & (step <= high), step, (low + high) / 2), high

        start = jnp.zeros_like(target), jnp.clip(target / mass, 0, 1), jnp.ones_like(target)
        return panel.at(lax.fori_loop(0, 6, refine, start)[1])[0]


class Density(Component):
    """A law given by a log-density of one number, normalised or not."""

    def __init__(
        self, log_density: LogDensity, support: Support, rule: Rule, normalized: bool, kinks: tuple[float, ...] = ()
    ) -> None:
        self._log_density, self._support, self._rule, self._normalized = log_density, support, rule, normalized
        self._anchors = lax.stop_gradient(jnp.stack(support.anchors))
        dtype = self._anchors.dtype
        self._signs, self._kinks = jnp.asarray(support.signs, dtype), jnp.asarray(kinks, dtype)
        length = jnp.diff(self._anchors)[0] / 2 if support.is_bounded else jnp.asarray(jnp.inf, dtype)
        levels = jnp.asarray(_WHOLE_LEVELS, dtype)
        self._distances = jnp.exp(
            jax.vmap(lambda anchor, sign: log_distances(self._frozen, anchor, sign, length, levels))(
                self._anchors, self._signs
            )
        )
        self._median = self._distances[:, _WHOLE_LEVELS.index(0)]
        self._whole = self._tabulate(log_density, self.cuts(), 2)
        self.mean, self.var = self.moment(1), jnp.where(self._has_moment(2), self._whole.var, jnp.inf)

    def _frozen(self, b: Array) -> Array:
        return lax.stop_gradient(self._log_density(b))

    def _inside(self, b: Array) -> Array:
        """The nearest point strictly inside the support."""
        if self._support.signs == (-1, 1):
            return b
        for anchor, sign in zip(self._anchors, self._support.signs, strict=True):
            b = (jnp.maximum if sign > 0 else jnp.minimum)(b, anchor + sign * nearest(anchor))
        return b

    def _points(self, distances: Array) -> Array:
        anchors = self._anchors[:, None]
        return (anchors + self._signs[:, None] * jnp.maximum(distances, nearest(anchors))).ravel()

    def _at_levels(self, levels: tuple[float, ...]) -> Array:
        return self._distances[:, np.array([_WHOLE_LEVELS.index(level) for level in levels])]

    def _tabulate(self, log_weight: LogDensity, cuts: Array, splits: int) -> Tabulated:
        middle = [self._anchors.mean()] if self._support.is_bounded else []
        cuts = self._inside(jnp.hstack([cuts, self._kinks, *middle]))
        # A cut on the anchor itself would leave a panel that no geometric map can reach.
        cuts = jnp.where(abs(cuts - self._anchors[0]) < nearest(self._anchors[0]), cuts[0], cuts)
        splits *= self._rule.splits if isinstance(self._rule, GaussLegendre) else 1
        panels = Panels.between(sort_short(cuts), self._anchors[np.array([0, -1])], tiny(cuts), splits)
        first, last = self._support.anchors[0], self._support.anchors[-1]
        stretch = (last - first) / jnp.diff(self._anchors)[0] if self._support.is_bounded else 1.0
        anchor = jnp.where(panels.anchor == self._anchors[0], first, last)
        panels = Panels(anchor, panels.offset * stretch, panels.growth)
        return Tabulated(log_weight, panels)

    def _mode(self, t: Array, d: Array, observed: Array) -> tuple[Array, Array]:
        """A mode of the tilted density between the prior's bulk and the observation, and the width there."""
        slope = jax.grad(lambda b: self._log_density(b) + b * (t - d * b / 2))
        medians = self._points(self._median[:, None])
        origin = self._anchors[0] if self._support.signs == (-1, 1) else medians.mean()
        unit = jnp.minimum(self._median.min(), lax.rsqrt(d)) * 1e-2

        def point(u: Array) -> Array:
            return self._inside(origin + jnp.sign(observed - origin) * unit * (jnp.exp(u) - 1))

        def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            near, width = bracket
            outward = slope(point(near + width / 2)) * (observed - origin) > 0
            return jnp.where(outward, near + width / 2, near), width / 2

        near, width = lax.fori_loop(0, 22, halve, (jnp.zeros_like(t), jnp.log1p(abs(observed - origin) / unit)))
        mode = point(near + width)
        pull, curvature = jax.jvp(slope, (mode,), (jnp.ones_like(mode),))
        width = lax.rsqrt(jnp.maximum(-curvature, d) + pull**2)
        return lax.stop_gradient((mode, jnp.where(width > 0, width, lax.rsqrt(d))))

    def tilt(self, t: Array, d: Array) -> tuple[ScaledExp, Component]:
        precision = lax.stop_gradient(jnp.where(d > 0, d, 1 / self._median.max() ** 2))
        error, observed = lax.rsqrt(precision), lax.stop_gradient(t) / precision
        mode, width = self._mode(lax.stop_gradient(t), precision, observed)
        # Exponents are taken about the higher of the two places that can hold the mass, lest they cancel.
        candidates = jnp.stack([mode, self._inside(observed)])
        heights = jax.vmap(self._frozen)(candidates) - precision * (candidates - observed) ** 2 / 2
        base = jnp.where(heights[1] > heights[0], candidates[1], mode)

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
            z, weights = np.polynomial.hermite_e.hermegauss(self._rule.nodes)
            nodes, lengths = mode + width * z.astype(t.dtype), width * (weights * np.exp(z * z / 2)).astype(t.dtype)
            inside = self._inside(nodes)
            tilted = Tabulated(log_weight, tilted.panels, (inside, jnp.where(inside == nodes, lengths, 0)))
        exponent = tilted.total.exponent + base * (t - d * base / 2) - self._log_constant
        return ScaledExp(exponent, tilted.total.factor), tilted

    @property
    def log_integral(self) -> Numeric:
        return self._whole.total.exponent + jnp.log(self._whole.total.factor)

    @property
    def _log_constant(self) -> Numeric:
        return 0.0 if self._normalized else self.log_integral

    def log_density(self, b: Array) -> Array:
        if self._support.signs == (-1, 1):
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
        far = self._distances[:, -2:-1] * jnp.asarray([1, 2], self._anchors.dtype)
        fall = -jnp.diff(jax.vmap(self._frozen)(self._points(far)).reshape(-1, 2))
        return jnp.nan_to_num(fall / np.log(2).item() - 1, nan=jnp.inf).min()

    def _has_moment(self, order: int) -> Array:
        return self.tail_index > order + 0.01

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
