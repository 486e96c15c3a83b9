"""Find where a density lives, knowing nothing of its units. The results only place quadrature nodes."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.numerics.arrays import Array, epsilon, tiny

LogDensity = Callable[[Array], Array]
_GRID = 257  # points of a search: each round narrows the bracket 128-fold
_PEAK_ROUNDS = 9  # 128⁹ exceeds 2⁶², so the peak is found to rounding, as a kink must be
_BULK_ROUNDS = 5  # the bulk need only be found to within the smallest offset below
# Distances are searched from `tiny` up to tiny^(−0.9), so that their squares do not overflow.
_FARTHEST_POWER = 0.9
_ZERO_WIDTH = 1e3  # in units of `tiny`: a peak this near zero is at zero
# Offsets in log distance from the bulk, spaced geometrically: from a very narrow law to the range of a float64.
_OFFSET_RANGE = 1e-7, 700


def _evaluate(function: LogDensity, points: Array) -> Array:
    """The function at each point, with NaN read as no density."""
    values = jax.vmap(function)(points)
    return jnp.where(jnp.isnan(values), -jnp.inf, values)


def _grid_search(function: LogDensity, low: Array, high: Array, rounds: int) -> Array:
    """The highest point of a function, by ever finer grids."""

    def narrow(_: Array, bracket: Array) -> Array:
        """A bracket is the best point so far, between its two neighbours."""
        grid = jnp.linspace(bracket[0], bracket[2], _GRID)
        values = _evaluate(function, grid)
        ties = values == values.max()
        best = jnp.argmax(jnp.cumsum(ties) > ties.sum() // 2)  # the middle of a flat top
        return grid[jnp.clip(best + jnp.arange(-1, 2), 0, _GRID - 1)]

    return lax.fori_loop(0, rounds, narrow, jnp.stack([low, low, high]))[1]


def find_peak(log_density: LogDensity, dtype: np.dtype) -> Array:
    """The mode on the whole line: the likeliest place for a kink or a pole."""
    unit = jnp.asarray(tiny(jnp.zeros((), dtype)), dtype)

    def point(u: Array) -> Array:
        """A signed logarithmic scale, which gives every order of magnitude equal room."""
        return jnp.sign(u) * (jnp.exp(abs(u) + jnp.log(unit)) - unit)

    low = (1 + _FARTHEST_POWER) * jnp.log(unit)
    high = -(1 + _FARTHEST_POWER) * jnp.log(unit)
    peak = point(_grid_search(lambda u: log_density(point(u)), low, high, _PEAK_ROUNDS))
    return jnp.where(abs(peak) < _ZERO_WIDTH * unit, 0, peak)


def nearest(anchor: Array) -> Array:
    """The least distance from an anchor that floating point resolves."""
    return jnp.maximum(8 * epsilon(anchor) * abs(anchor), tiny(anchor))


def log_distances(log_density: LogDensity, anchor: Array, sign: Array, length: Array, logits: Array) -> Array:
    """Quantiles of z = log |b − anchor| on one side of the anchor.

    Args:
        log_density: Of one number, normalised or not.
        anchor, sign, length: The side runs from `anchor`, in the direction of `sign`, for `length`. Scalars.
        logits: The levels, as log odds. The result has their shape.
    """

    def log_density_of_z(z: Array) -> Array:
        return log_density(anchor + sign * jnp.exp(z)) + z

    low = jnp.log(nearest(anchor))
    high = jnp.minimum(jnp.log(length), -_FARTHEST_POWER * math.log(tiny(anchor)))
    bulk = _grid_search(log_density_of_z, low, high, _BULK_ROUNDS)

    # The midpoint rule, on cells that widen away from the bulk.
    offsets = np.geomspace(*_OFFSET_RANGE, _GRID).astype(anchor.dtype)
    edges = jnp.clip(bulk + np.concatenate([-offsets[::-1], offsets]), low, high)
    values = _evaluate(log_density_of_z, (edges[1:] + edges[:-1]) / 2)
    shift = jnp.maximum(values.max(), -1 / tiny(anchor))  # finite even on a side without mass
    masses = jnp.exp(values - shift) * jnp.diff(edges)

    # Each tail is summed from its own end, lest it be lost in rounding.
    below = jnp.cumsum(jnp.append(0, masses))
    beyond = jnp.cumsum(jnp.append(masses, 0)[::-1])[::-1]
    floor = float(jnp.finfo(anchor.dtype).tiny)
    return jnp.interp(logits, jnp.log(below + floor) - jnp.log(beyond + floor), edges)
