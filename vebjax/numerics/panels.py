"""Gauss–Legendre panels that are linear, or geometric in the distance from an anchor."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from vebjax.numerics.arrays import Array, Numeric

ORDER = 8  # nodes a panel: exact for polynomials of degree 15
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(ORDER)


def sort_short(values: Array) -> Array:
    """Sort a few dozen numbers by counting, which vectorises over coordinates where XLA's sort does not."""
    rank = jnp.sum(values[:, None] > values, axis=1, dtype=values.dtype)
    slots = jnp.arange(len(values), dtype=values.dtype)
    return jnp.max(jnp.where(rank <= slots[:, None], values, -jnp.inf), axis=1)


def linear_rule(cuts: Numeric) -> tuple[Array, Array]:
    """Nodes and weights, each (ORDER·(m − 1),), on the panels between m cuts, in any order."""
    cuts = jnp.sort(cuts)
    half = jnp.diff(cuts)[:, None] / 2
    nodes = cuts[:-1, None] + half * (1 + _NODES).astype(cuts.dtype)
    return nodes.ravel(), (half * _WEIGHTS.astype(cuts.dtype)).ravel()


class Panels(NamedTuple):
    """Panel k is b = anchor[k] + offset[k]·exp(s·growth[k]) for s in [0, 1].

    Poles and power-law tails are smooth in s, and a panel far from its anchor is nearly linear.
    """

    anchor: Array
    offset: Array
    growth: Array

    @classmethod
    def between(cls, cuts: Array, anchors: Array, gap: float, splits: int = 1) -> "Panels":
        """Panels between sorted cuts, each about the nearer of two anchors, and `gap` or more away from it.

        Each is divided into `splits`. One that straddles or touches its anchor gets no growth, and so no weight.
        """
        left, right = cuts[:-1], cuts[1:]
        anchor = jnp.where(left + right <= anchors[0] + anchors[1], anchors[0], anchors[1])
        start, end = left - anchor, right - anchor
        on_one_side = jnp.sign(start) == jnp.sign(end)
        usable = on_one_side & (jnp.minimum(abs(start), abs(end)) >= gap / 2)
        log_ratio = jnp.log1p((right - left) / jnp.where(usable, start, 1))
        growth = jnp.where(usable, log_ratio, 0) / splits
        offset = start[:, None] * jnp.exp(growth[:, None] * jnp.arange(splits, dtype=cuts.dtype))
        return cls(jnp.repeat(anchor, splits), offset.ravel(), jnp.repeat(growth, splits))

    def at(self, position: Array) -> tuple[Array, Array]:
        """b and db/ds at s = position."""
        distance = self.offset * jnp.exp(position * self.growth)
        return self.anchor + distance, distance * self.growth

    def position(self, b: Array) -> Array:
        """How much of each panel lies below b."""
        ratio = jnp.maximum((b - self.anchor) / self.offset, 0)
        return jnp.where(self.growth == 0, 0, jnp.clip(jnp.log(ratio) / self.growth, 0, 1))

    def rule(self, upto: Array | float = 1.0) -> tuple[Array, Array]:
        """Nodes and weights for s in [0, upto], with the nodes of a panel along a new first axis."""
        shape = (ORDER,) + (1,) * self.offset.ndim
        unit_nodes = ((1 + _NODES) / 2).astype(self.offset.dtype).reshape(shape)
        unit_weights = (_WEIGHTS / 2).astype(self.offset.dtype).reshape(shape)
        nodes, slope = self.at(upto * unit_nodes)
        return nodes, slope * upto * unit_weights
