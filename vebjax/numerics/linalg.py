"""Linear algebra for the small matrices of θ, safe under `vmap`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from vebjax.numerics.arrays import Array, by_precision, tiny

# The least pivot, relative to its diagonal entry, in float64 and float32: anything smaller is mostly rounding.
_PIVOT_FLOORS = 1e-12, 1e-6
_UNROLLED = 3  # columns; more go in a loop, which keeps the program small


class _Elimination(NamedTuple):
    table: Array  # the matrix, with the right-hand sides beside it
    smallest_pivot: Array


def restrict(matrix: Array, keep: Array) -> Array:
    """The matrix on the kept coordinates, and the identity on the others."""
    return jnp.where(keep[:, None] & keep, matrix, jnp.eye(len(keep), dtype=matrix.dtype))


def eliminate(matrix: Array, right: Array) -> tuple[Array, Array]:
    """Solve a symmetric system with each pivot made positive, and return the smallest relative pivot too.

    Gauss–Jordan elimination in plain array operations: at these sizes a LAPACK call costs more than the
    arithmetic, and batched ones can deadlock. The floor on pivots is relative, so units do not matter.
    `matrix` is (k, k), and `right` is (k,) or (k, m).
    """
    size = len(matrix)
    diagonal = jnp.abs(matrix.ravel()[:: size + 1]) + tiny(matrix)
    floor = by_precision(matrix, *_PIVOT_FLOORS)

    def clear_column(k: Array | int, state: _Elimination) -> _Elimination:
        table = state.table
        pivot = table[k, k]
        row = table[k] / jnp.maximum(jnp.abs(pivot), floor * diagonal[k])
        is_pivot_row = (jnp.arange(size) == k)[:, None]
        table = jnp.where(is_pivot_row, row, table - table[:, k, None] * row)
        return _Elimination(table, jnp.minimum(state.smallest_pivot, pivot / diagonal[k]))

    state = _Elimination(jnp.column_stack([matrix, right]), jnp.ones((), matrix.dtype))
    if size <= _UNROLLED:
        for k in range(size):
            state = clear_column(k, state)
    else:
        state = lax.fori_loop(0, size, clear_column, state)
    return state.table[:, size:].reshape(right.shape), state.smallest_pivot


def inverse(matrix: Array) -> Array:
    """The inverse of an information matrix: huge where it is near singular, zero where it has no information."""
    informed = jnp.diagonal(matrix) > tiny(matrix)
    solution, _ = eliminate(restrict(matrix, informed), jnp.diag(informed.astype(matrix.dtype)))
    return solution


def is_positive_definite(matrix: Array) -> Array:
    _, smallest_pivot = eliminate(matrix, jnp.diagonal(matrix))
    return smallest_pivot > 0


def small_cholesky(matrix: Array) -> Array:
    """The lower factor of a positive definite matrix, column by column."""
    columns = []
    for k in range(len(matrix)):
        column = matrix[:, k] * lax.rsqrt(matrix[k, k]) * (jnp.arange(len(matrix)) >= k)
        columns.append(column)
        matrix = matrix - column[:, None] * column
    return jnp.stack(columns, axis=1)


@sequential_vmap
def cholesky_solve(matrix: Array, right: Array) -> Array:
    """For larger systems. `vmap` takes them one at a time, which avoids the deadlock."""
    return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(matrix), right)
