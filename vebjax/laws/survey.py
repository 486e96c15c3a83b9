"""Find where a density lives, knowing nothing of its units. The results only place quadrature nodes."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.numerics.arrays import Array, epsilon, tiny

LogDensity = Callable[[Array], Array]
_GRID = 257


def _heights(function: LogDensity, points: Array) -> Array:
    values = jax.vmap(function)(points)
    return jnp.where(jnp.isnan(values), -jnp.inf, values)


def _zoom(function: LogDensity, low: Array, high: Array, rounds: int) -> Array:
    """The highest point of a function, by ever finer grids."""

    def narrow(_: Array, bracket: Array) -> Array:
        grid = jnp.linspace(bracket[0], bracket[2], _GRID)
        heights = _heights(function, grid)
        ties = heights == heights.max()
        best = jnp.argmax(jnp.cumsum(ties) > ties.sum() // 2)  # the middle of a flat top
        return grid[jnp.clip(best + jnp.arange(-1, 2), 0, _GRID - 1)]

    return lax.fori_loop(0, rounds, narrow, jnp.stack([low, low, high]))[1]


def find_peak(log_density: LogDensity, dtype: np.dtype) -> Array:
    """The mode on the whole line: the likeliest place for a kink or a pole."""
    unit = jnp.asarray(tiny(jnp.zeros((), dtype)), dtype)

    def point(u: Array) -> Array:
        return jnp.sign(u) * (jnp.exp(abs(u) + jnp.log(unit)) - unit)

    peak = point(_zoom(lambda u: log_density(point(u)), 1.9 * jnp.log(unit), -1.9 * jnp.log(unit), 9))
    return jnp.where(abs(peak) < 1e3 * unit, 0, peak)


def nearest(anchor: Array) -> Array:
    """The least distance from an anchor that floating point resolves."""
    return jnp.maximum(8 * epsilon(anchor) * abs(anchor), tiny(anchor))


def log_distances(log_density: LogDensity, anchor: Array, sign: Array, length: Array, logits: Array) -> Array:
    """Quantiles of log |b − anchor| on one side of the anchor, at levels given as log odds."""

    def height(z: Array) -> Array:
        return log_density(anchor + sign * jnp.exp(z)) + z

    low, high = jnp.log(nearest(anchor)), jnp.minimum(jnp.log(length), -0.9 * math.log(tiny(anchor)))
    offsets = np.geomspace(1e-7, 700, _GRID).astype(anchor.dtype)
    edges = jnp.clip(_zoom(height, low, high, 5) + np.concatenate([-offsets[::-1], offsets]), low, high)
    heights = _heights(height, (edges[1:] + edges[:-1]) / 2)
    masses = jnp.exp(heights - jnp.maximum(heights.max(), -1 / tiny(anchor))) * jnp.diff(edges)
    below, beyond = jnp.cumsum(jnp.append(0, masses)), jnp.cumsum(jnp.append(masses, 0)[::-1])[::-1]
    floor = float(jnp.finfo(anchor.dtype).tiny)
    return jnp.interp(logits, jnp.log(below + floor) - jnp.log(beyond + floor), edges)
