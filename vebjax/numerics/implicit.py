"""Derivatives of a solution by the implicit function theorem, to any order."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from vebjax.numerics.arrays import Array, Tree, by_precision, divide

Solver = Callable[[Callable[[Array], Array], Array, Array], Array]

# Relative residuals at which GMRES stops, in float64 and float32: each a little above what rounding allows.
_GMRES_TOLERANCES = 1e-9, 1e-4
_GMRES_RESTART = 60  # Krylov vectors held at once, which bounds the memory
_GMRES_CYCLES = 20  # restarts before it gives up


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def attach(residual: Callable[[Array, Any], Array], solve: Solver, root: Array, inputs: Any) -> Array:
    """Return `root`, with the derivatives in `inputs` that `residual(root, inputs) = 0` implies.

    With r the residual, d(root) = −(∂r/∂root)⁻¹ (∂r/∂inputs) d(inputs). `root` is (k,), and `inputs` any pytree.
    `solve(f, x, b)` applies the inverse of f's Jacobian at x to b. Neither function may close over a tracer.
    """
    return root


@attach.defjvp
def _attach_jvp(residual: Callable, solve: Solver, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    root, inputs = primals
    root = attach(residual, solve, root, inputs)  # the recursion is what makes second derivatives right
    _, inputs_tangent = tangents
    _, residual_tangent = jax.jvp(lambda moved: residual(root, moved), (inputs,), (inputs_tangent,))
    return root, -solve(lambda x: residual(x, inputs), root, residual_tangent)


def _gmres(operator: Callable[[Array], Array], right: Array) -> Array:
    # GMRES has absolute thresholds, so it is given a right-hand side of unit length.
    length = jnp.linalg.norm(right)
    tolerance = by_precision(right, *_GMRES_TOLERANCES)
    solution, _ = jax.scipy.sparse.linalg.gmres(
        operator,
        divide(right, length),
        tol=tolerance,
        restart=_GMRES_RESTART,
        maxiter=_GMRES_CYCLES,
        solve_method="incremental",
    )
    return solution * length


def _solve_matrix_free(function: Callable[[Array], Array], x: Array, right: Array) -> Array:
    _, jacobian_times = jax.linearize(function, x)
    return lax.custom_linear_solve(jacobian_times, right, _gmres, _gmres)


def attach_fixed_point(update: Callable[[Tree, Any], Tree], point: Tree, inputs: Any) -> Tree:
    """The same for `point = update(point, inputs)`, without forming the Jacobian. Keep `point` free of units."""
    flat, unflatten = ravel_pytree(lax.stop_gradient(point))

    def residual(x: Array, inputs: Any) -> Array:
        return x - ravel_pytree(update(unflatten(x), inputs))[0]

    return unflatten(attach(residual, _solve_matrix_free, flat, inputs))
