"""Linear algebra for the small matrices of θ, safe under `vmap`."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from vebjax.numerics.arrays import Array, by_precision, tiny


def restrict(matrix: Array, keep: Array) -> Array:
    """The matrix on the kept coordinates, and the identity on the others."""
    return jnp.where(keep[:, None] & keep, matrix, jnp.eye(len(keep), dtype=matrix.dtype))


def eliminate(matrix: Array, right: Array) -> tuple[Array, Array]:
    """Solve a symmetric system with each pivot made positive, and return the smallest relative pivot too.

    Gauss–Jordan elimination in plain array operations: at these sizes a LAPACK call costs more than the
    arithmetic, and batched ones can deadlock. The floor on pivots is relative, so units do not matter.
    """
    size = len(matrix)
    diagonal = jnp.abs(matrix.ravel()[:: size + 1]) + tiny(matrix)
    floor = by_precision(matrix, 1e-12, 1e-6)

    def clear_column(k: Array | int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        table, smallest = state
        pivot = table[k, k]
        row = table[k] / jnp.maximum(jnp.abs(pivot), floor * diagonal[k])
        table = jnp.where((jnp.arange(size) == k)[:, None], row, table - table[:, k, None] * row)
        return table, jnp.minimum(smallest, pivot / diagonal[k])

    state = jnp.column_stack([matrix, right]), jnp.ones((), matrix.dtype)
    if size <= 3:
        for k in range(size):
            state = clear_column(k, state)
    else:
        state = lax.fori_loop(0, size, clear_column, state)
    return state[0][:, size:].reshape(right.shape), state[1]


def inverse(matrix: Array) -> Array:
    """The inverse of an information matrix: huge where it is near singular, zero where it has no information."""
    informed = jnp.diagonal(matrix) > tiny(matrix)
    return eliminate(restrict(matrix, informed), jnp.diag(informed.astype(matrix.dtype)))[0]


def is_positive_definite(matrix: Array) -> Array:
    return eliminate(matrix, jnp.diagonal(matrix))[1] > 0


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
