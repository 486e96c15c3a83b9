"""Mixture weights of maximum likelihood, by sequential quadratic programming, to a certified optimum.

Maximising Σᵢ cᵢ log (Lx)ᵢ on the simplex is the same as maximising it minus (Σc)(Σx) over x ≥ 0
(Kim, Carbonetto, Stephens and Anitescu 2020), so each step is a non-negative least-squares problem.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from vebjax.numerics.arrays import Array, by_precision, epsilon, sum_in_chunks
from vebjax.numerics.driver import NEWTON_STEPS, Maximum
from vebjax.numerics.linalg import cholesky_solve, restrict

# Pairs are for float64 and float32.
_TOLERANCES = 1e-6, 1e-3  # log-likelihood units that any other weights may still gain
_RIDGES = 1e-11, 1e-5  # relative to the Hessian's diagonal: neighbouring components are nearly collinear
_LEAST_CURVATURE = 1e-6  # keeps that ridge positive for a component that explains no observation

# Epsilons that rounding alone may add to a multiplier, to a step's mean gain, and to the gap per observation.
_MULTIPLIER_ROUNDING, _GAIN_ROUNDING, _GAP_ROUNDING = 8, 16, 64

_PIVOTS_A_COMPONENT = 5  # ends an active-set search that rounding has sent round in a cycle
_CHUNK_ROWS = 4096  # observations whose scaled likelihoods are held at once
_MOST_DENSITY_LOST = 0.9  # by any observation in one step: winning it back takes many
_SHORTEST_STEP = 1e-8  # where backtracking gives up
_UNIFORM_SHARE = 0.001  # mixed into the start, so that every observation has some density


class _ActiveSet(NamedTuple):
    y: Array
    support: Array
    has_changed: Array | bool
    steps: Array | int


class _Iterate(NamedTuple):
    x: Array
    density: Array  # Lx, for each observation
    slope: Array  # of the mean log-likelihood, in each weight
    gap: Array  # an upper bound on what any other weights gain
    steps: Array


def _nonnegative_quadratic(matrix: Array, linear: Array) -> Array:
    """argmin ½ yᵀMy − bᵀy over y ≥ 0, growing the support from nothing, since few weights end positive."""
    scale = lax.rsqrt(jnp.diagonal(matrix))
    matrix = matrix * scale[:, None] * scale
    linear = linear * scale
    index = jnp.arange(len(linear))

    def advance(state: _ActiveSet) -> _ActiveSet:
        y, support = state.y, state.support
        target = cholesky_solve(restrict(matrix, support), jnp.where(support, linear, 0))

        # Move towards the minimum on the support. The first entry to reach zero on the way leaves it.
        allowed_share = jnp.where(target < 0, y / (y - target), jnp.inf)
        blocked = allowed_share.min() < 1
        leaving = blocked & (index == allowed_share.argmin())
        moved = y + jnp.minimum(allowed_share.min(), 1) * (target - y)
        y = jnp.where(leaving, 0, jnp.maximum(moved, 0))

        # If none did, the entry outside the support with the steepest descent enters it.
        descent = jnp.where(support, 0, linear - matrix @ y)
        is_steepest = ~blocked & (index == descent.argmax())
        entering = is_steepest & (descent > _MULTIPLIER_ROUNDING * epsilon(y) * jnp.abs(linear))
        return _ActiveSet(y, (support & ~leaving) | entering, blocked | entering.any(), state.steps + 1)

    def unfinished(state: _ActiveSet) -> Array | bool:
        return state.has_changed & (state.steps < _PIVOTS_A_COMPONENT * len(index))

    start = _ActiveSet(jnp.zeros_like(linear), support=index == linear.argmax(), has_changed=True, steps=0)
    return scale * lax.while_loop(unfinished, advance, start).y


def maximize_weights(likelihoods: Array, counts: Array, start: Array, max_steps: Array | int | None = None) -> Maximum:
    """The weights x on the simplex that maximise Σᵢ cᵢ log (Lx)ᵢ.

    Converged means that no weights do better by over 1e-6, or 1e-3 in float32.

    Args:
        likelihoods: L, (observations, K). Each row may be scaled by any factor.
        counts: c, (observations,), none negative.
        start: Weights, (K,).
        max_steps: By default, `NEWTON_STEPS`.
    """
    limit = NEWTON_STEPS if max_steps is None else max_steps
    total = counts.sum()
    shares = counts / total
    tolerance = by_precision(start, *_TOLERANCES) + _GAP_ROUNDING * epsilon(start) * total

    def curvature(shares: Array, chunk: Array, density: Array) -> Array:
        scaled = chunk * (jnp.sqrt(shares) / density)[:, None]
        return scaled.T @ scaled

    def assess(x: Array, steps: Array) -> _Iterate:
        density = jnp.where(counts > 0, likelihoods @ x, 1)
        slope = (shares / density) @ likelihoods
        gap = total * jnp.log(slope.max())  # by Jensen's inequality
        return _Iterate(x, density, slope, gap, steps)

    def advance(state: _Iterate) -> _Iterate:
        x = state.x
        hessian = sum_in_chunks(curvature, shares, (likelihoods, state.density), _CHUNK_ROWS)
        hessian += jnp.diag(by_precision(x, *_RIDGES) * (jnp.diagonal(hessian) + _LEAST_CURVATURE))
        step = _nonnegative_quadratic(hessian, hessian @ x + state.slope - 1) - x
        relative_change = jnp.where(counts > 0, likelihoods @ step / state.density, 0)

        def too_long(length: Array) -> Array:
            gain = shares @ jnp.log1p(length * relative_change) - length * step.sum()
            return ~(gain >= -_GAIN_ROUNDING * epsilon(x)) & (length > _SHORTEST_STEP)

        worst_loss = jnp.maximum(-relative_change.min(), 0.5)  # the floor only keeps the divisor positive
        longest = jnp.minimum(1, _MOST_DENSITY_LOST / worst_loss)
        length = lax.while_loop(too_long, lambda length: length / 2, longest)
        x = x + length * step
        return assess(x / x.sum(), state.steps + 1)

    def unfinished(state: _Iterate) -> Array:
        return (state.gap > tolerance) & (state.steps < limit)

    interior = (1 - _UNIFORM_SHARE) * start + _UNIFORM_SHARE / len(start)
    last = lax.while_loop(unfinished, advance, assess(interior, jnp.asarray(0)))
    return Maximum(last.x, counts @ jnp.log(last.density), last.gap <= tolerance, last.steps)
