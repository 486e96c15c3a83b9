"""Derivatives of a solution by the implicit function theorem, to any order."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.flatten_util import ravel_pytree

from vebjax.numerics.arrays import Array, Tree
from vebjax.numerics.krylov import gmres

Solver = Callable[[Callable[[Array], Array], Array, Array], Array]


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


def _solve_matrix_free(function: Callable[[Array], Array], x: Array, right: Array) -> Array:
    _, jacobian_times = jax.linearize(function, x)
    return lax.custom_linear_solve(jacobian_times, right, gmres, gmres)


def attach_fixed_point(update: Callable[[Tree, Any], Tree], point: Tree, inputs: Any) -> Tree:
    """The same for `point = update(point, inputs)`, without forming the Jacobian. Keep `point` free of units."""
    flat, unflatten = ravel_pytree(lax.stop_gradient(point))

    def residual(x: Array, inputs: Any) -> Array:
        return x - ravel_pytree(update(unflatten(x), inputs))[0]

    return unflatten(attach(residual, _solve_matrix_free, flat, inputs))
