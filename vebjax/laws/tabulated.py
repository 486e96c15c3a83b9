"""A law that is known through a quadrature rule: what a density becomes once its panels are chosen."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtr

from vebjax.laws.mixture import Component, ScaledExp
from vebjax.laws.survey import LogDensity
from vebjax.numerics.arrays import Array, epsilon, rows, take
from vebjax.numerics.panels import Panels

_QUANTILE_NEWTON_STEPS = 6  # within one panel, where the density is smooth and the linear start is close


class _Integral(NamedTuple):
    """A rule applied to exp(log_weight): the integral, and the law that it leaves on the nodes."""

    total: ScaledExp
    nodes: Array
    masses: Array

    @classmethod
    def of(cls, log_weight: LogDensity, nodes: Array, lengths: Array) -> "_Integral":
        log_values = jnp.where(lengths > 0, jnp.vectorize(log_weight)(nodes), -jnp.inf)
        shift = lax.stop_gradient(log_values.max())
        masses = jnp.exp(log_values - shift) * lengths
        return cls(ScaledExp(shift, masses.sum()), nodes, masses / masses.sum())


class _Bracket(NamedTuple):
    """Positions within a panel, from 0 to 1."""

    low: Array
    position: Array
    high: Array


class Tabulated(Component):
    """The law with density ∝ exp(log_weight). Its moments come from `rule`, which defaults to that of the panels."""

    def __init__(self, log_weight: LogDensity, panels: Panels, rule: tuple[Array, Array] | None = None) -> None:
        self.log_weight, self.panels = log_weight, panels
        on_panels = _Integral.of(log_weight, *panels.rule())
        self._panel_masses = on_panels.masses.sum(0)
        self._log_total = on_panels.total.exponent + jnp.log(on_panels.total.factor)
        self.total, self.nodes, self.masses = on_panels if rule is None else _Integral.of(log_weight, *rule)
        self.mean = jnp.sum(self.masses * self.nodes)
        self.var = jnp.sum(self.masses * (self.nodes - self.mean) ** 2)

    def _density(self, b: Array) -> Array:
        return jnp.exp(self.log_weight(b) - self._log_total)

    def _integrate(self, panel: Panels, upto: Array) -> Array:
        """The probability of one panel, up to a position in it."""
        nodes, lengths = panel.rule(upto)
        return jnp.where(lengths > 0, jax.vmap(self._density)(nodes) * lengths, 0).sum()

    def cdf(self, b: Array) -> Array:
        covered = self.panels.position(b)
        index = jnp.argmax(covered * (1 - covered))  # the panel that b falls in, if any
        partial = self._integrate(rows(self.panels, index), covered[index] % 1)
        return jnp.sum(jnp.where(covered == 1, self._panel_masses, 0)) + partial

    def draw(self, normal: Array) -> Array:
        """Find the quantile's panel, and then its place there by Newton's method, safeguarded by bisection."""
        cumulative = jnp.cumsum(self._panel_masses)
        target = jnp.minimum(ndtr(normal), 1 - epsilon(normal)) * cumulative[-1]
        index = jnp.sum(cumulative[:-1] <= target)
        panel, mass = jax.tree.map(lambda column: take(column, index), (self.panels, self._panel_masses))
        target -= take(cumulative, index) - mass

        def refine(_: Array, bracket: _Bracket) -> _Bracket:
            b, slope = panel.at(bracket.position)
            excess = self._integrate(panel, bracket.position) - target
            low = jnp.where(excess < 0, bracket.position, bracket.low)
            high = jnp.where(excess < 0, bracket.high, bracket.position)
            newton = bracket.position - excess / (self._density(b) * slope)
            is_inside = (low <= newton) & (newton <= high)
            return _Bracket(low, jnp.where(is_inside, newton, (low + high) / 2), high)

        start = _Bracket(jnp.zeros_like(target), jnp.clip(target / mass, 0, 1), jnp.ones_like(target))
        found = lax.fori_loop(0, _QUANTILE_NEWTON_STEPS, refine, start)
        b, _ = panel.at(found.position)
        return b
