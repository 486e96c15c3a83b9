"""Solve a linear system by products with its matrix alone.

This is the adaptive simpler GMRES of Jiránek and Rozložník (2010). It has no small triangular system to solve, and one
product in all its code, so it compiles several times faster than `jax.scipy.sparse.linalg.gmres`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from vebjax.numerics.arrays import Array, by_precision, divide, put

# Relative residuals at which it stops, in float64 and float32: each a little above what rounding allows.
_TOLERANCES = 1e-9, 1e-4
_MEMORY = 60  # directions held at once, after which it starts again from the best x
_MOST_STEPS = 20 * _MEMORY
_STALL = 0.9  # a residual that keeps more of its length than this would be nearly the last direction again


class _Search(NamedTuple):
    x: Array
    residual: Array
    direction: Array  # the next to try
    past: Array  # (memory, 2, size): earlier directions, each beside its product. The products are orthonormal
    steps: Array


def gmres(operator: Callable[[Array], Array], right: Array) -> Array:
    """x with `operator(x) = right`, both (size,)."""
    length = jnp.linalg.norm(right)
    unit = divide(right, length)
    tolerance = by_precision(right, *_TOLERANCES)

    def from_direction(direction: Array, steps: Array) -> _Search:
        return _Search(0 * unit, unit, direction, jnp.zeros((_MEMORY, 2, len(unit)), unit.dtype), steps)

    def advance(state: _Search) -> _Search:
        pair = jnp.stack([state.direction, operator(state.direction)])
        for _ in range(2):  # one round of Gram–Schmidt leaves rounding errors that grow without bound
            pair -= jnp.tensordot(state.past[:, 1] @ pair[1], state.past, 1)
        direction, product = pair = divide(pair, jnp.linalg.norm(pair[1]))
        step = product @ state.residual
        residual = state.residual - step * product
        has_stalled = residual @ residual > _STALL**2 * (state.residual @ state.residual)
        past = put(state.past, state.steps % _MEMORY, pair)
        next_direction = jnp.where(has_stalled, product, residual)
        return _Search(state.x + step * direction, residual, next_direction, past, state.steps + 1)

    def unfinished(state: _Search) -> Array:
        return (jnp.linalg.norm(state.residual) > tolerance) & (state.steps < _MOST_STEPS)

    def cycle(last: _Search) -> _Search:
        """Its first direction is the x so far, which also finds the residual afresh."""
        start = from_direction(jnp.where(last.steps == 0, unit, last.x), last.steps)
        return lax.while_loop(lambda state: unfinished(state) & (state.steps < last.steps + _MEMORY), advance, start)

    return lax.while_loop(unfinished, cycle, from_direction(unit, jnp.asarray(0))).x * length
