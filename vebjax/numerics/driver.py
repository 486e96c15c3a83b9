"""The loop that runs any optax optimiser to a maximum on a box."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from vebjax.numerics.arrays import Array, by_precision, epsilon
from vebjax.numerics.damped_newton import NewtonState, newton, newton_step, pushes_outward

NEWTON_STEPS = 200
FIRST_ORDER_STEPS = 20_000


class Maximum(NamedTuple):
    x: Array
    value: Array
    converged: Array
    steps: Array


def _project(x: Array, lower: Array, upper: Array) -> Array:
    """Clip, and snap onto a bound that was missed by rounding alone."""
    slack = 4 * epsilon(x)
    return jnp.where(x <= lower + slack, lower, jnp.where(x >= upper - slack, upper, x))


def _is_newton(state: Any) -> bool:
    return isinstance(state, NewtonState)


def maximize(
    derivatives: Callable[[Array], tuple[Array, Array, Array]],
    objective: Callable[[Array], Array],
    start: Array,
    lower: Array,
    upper: Array,
    size: Array,
    optimizer: Any = None,
    max_steps: Array | int | None = None,
) -> Maximum:
    """Maximise a log-likelihood of `size` terms; `derivatives` gives its value, gradient and Hessian.

    The optimiser sees minus the mean of the terms. Whichever it is, the search ends when a Newton step on the
    coordinates that are off their bounds promises a negligible gain, a test that no choice of units affects.
    """
    optimizer = newton() if optimizer is None else optax.with_extra_args_support(optimizer)
    start = _project(start, lower, upper)
    initial = optimizer.init(start)
    is_newton = _is_newton(initial)
    has_newton = any(map(_is_newton, jax.tree.leaves(initial, is_leaf=_is_newton)))  # alone, or in a chain
    if max_steps is None:
        max_steps = NEWTON_STEPS if is_newton else FIRST_ORDER_STEPS
    tolerance = by_precision(start, 1e-8 if is_newton else 1e-10, 2e-5)

    def loss(x: Array) -> Array:
        return -objective(jnp.clip(x, lower, upper)) / size

    def advance(carry: tuple) -> tuple:
        x, state, _, _, steps = carry
        value, grad, hessian = (-part / size for part in derivatives(x))
        extras = {"hessian": hessian, "lower": lower, "upper": upper} if has_newton else {"value_fn": loss}
        # Without this mask, momentum and curvature estimates stall against the bounds.
        slope = grad if is_newton else jnp.where(pushes_outward(-grad, x, lower, upper), 0, grad)
        update, state = optimizer.update(slope, state, x, value=value, grad=slope, **extras)
        if is_newton:
            # What remains after a short Newton step is smaller by about the square of its length.
            value, promise = state.value, state.promise * jnp.minimum(1, (300 * state.length) ** 2)
        else:
            promise = newton_step(grad, hessian, x, lower, upper)[1]
            update = jnp.where(promise * size < tolerance, 0, update)
        return _project(x + update, lower, upper), state, -value * size, promise * size, steps + 1

    def unfinished(carry: tuple) -> Array:
        *_, promise, steps = carry
        return (promise >= tolerance) & (steps < max_steps)

    unknown = jnp.asarray(jnp.inf, start.dtype)
    first: tuple = start, initial, -unknown, unknown, 0
    x, state, value, promise, steps = lax.while_loop(unfinished, advance, first)
    converged = promise < tolerance
    if is_newton:
        # The last step was never evaluated: keep it only where the quadratic model is sure to hold.
        polished = converged & (jnp.abs(x - state.point).max() < 0.01)
        x, value = jnp.where(polished, x, state.point), value + jnp.where(polished, state.promise * size, 0)
    return Maximum(x, value, converged, steps)
