"""The loop that runs any optax optimiser to a maximum on a box."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from vebjax.numerics.arrays import Array, by_precision, epsilon
from vebjax.numerics.damped_newton import NewtonState, newton, newton_step, pushes_outward

# Limits that only stop a search that has failed. A first-order optimiser converges linearly, so it gets far more.
NEWTON_STEPS = 200
FIRST_ORDER_STEPS = 20_000

# The gain, in log-likelihood units, below which a search ends.
_NEWTON_TOLERANCE = 1e-8
_FIRST_ORDER_TOLERANCE = 1e-10  # tighter, since no last Newton step follows
_FLOAT32_TOLERANCE = 2e-5  # rounding hides smaller gains

_SNAP = 4  # epsilons within which a coordinate counts as on its bound
_REMAINDER_FACTOR = 300  # a Newton step of length s is taken to leave at most (300·s)² of its gain: a wide margin
_QUADRATIC_RANGE = 0.01  # a step, in coordinates of order one, over which the quadratic model is sure to hold


class Maximum(NamedTuple):
    """Where a search ended, and the log-likelihood there."""

    x: Array
    value: Array
    converged: Array
    steps: Array


class _Iterate(NamedTuple):
    x: Array  # the next point to evaluate
    state: Any  # the optimiser's
    value: Array
    remaining_gain: Array  # as a Newton step predicts it
    steps: Array


def _project(x: Array, lower: Array, upper: Array) -> Array:
    """Clip, and snap onto a bound that was missed by rounding alone."""
    slack = _SNAP * epsilon(x)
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
    """Maximise a log-likelihood over a box.

    The optimiser sees minus the mean of the terms. Whichever it is, the search ends when a Newton step on the
    coordinates that are off their bounds promises a negligible gain, a test that no choice of units affects.

    Args:
        derivatives: Gives the value, gradient, (k,), and Hessian, (k, k), at a point.
        objective: Gives the value alone, for an optimiser's line search.
        start, lower, upper: The first point and the box, each (k,).
        size: The number of terms in the log-likelihood.
        optimizer: Any optax transformation; by default `newton()`.
        max_steps: By default, a limit that suits the optimiser.
    """
    optimizer = newton() if optimizer is None else optax.with_extra_args_support(optimizer)
    start = _project(start, lower, upper)
    initial = optimizer.init(start)
    is_newton = _is_newton(initial)
    has_newton = any(map(_is_newton, jax.tree.leaves(initial, is_leaf=_is_newton)))  # alone, or in a chain
    if max_steps is None:
        max_steps = NEWTON_STEPS if is_newton else FIRST_ORDER_STEPS
    tolerance = by_precision(start, _NEWTON_TOLERANCE if is_newton else _FIRST_ORDER_TOLERANCE, _FLOAT32_TOLERANCE)

    def loss(x: Array) -> Array:
        return -objective(jnp.clip(x, lower, upper)) / size

    def advance(current: _Iterate) -> _Iterate:
        x = current.x
        value, grad, hessian = (-part / size for part in derivatives(x))
        extras = {"hessian": hessian, "lower": lower, "upper": upper} if has_newton else {"value_fn": loss}
        # Without this mask, momentum and curvature estimates stall against the bounds.
        slope = grad if is_newton else jnp.where(pushes_outward(-grad, x, lower, upper), 0, grad)
        update, state = optimizer.update(slope, current.state, x, value=value, grad=slope, **extras)
        if is_newton:
            value = state.value
            # What remains after a short Newton step is smaller by about the square of its length.
            fall = state.predicted_fall * jnp.minimum(1, (_REMAINDER_FACTOR * state.length) ** 2)
        else:
            _, fall = newton_step(grad, hessian, x, lower, upper)
            update = jnp.where(fall * size < tolerance, 0, update)
        return _Iterate(_project(x + update, lower, upper), state, -value * size, fall * size, current.steps + 1)

    def unfinished(current: _Iterate) -> Array:
        return (current.remaining_gain >= tolerance) & (current.steps < max_steps)

    unknown = jnp.asarray(jnp.inf, start.dtype)
    first = _Iterate(start, initial, value=-unknown, remaining_gain=unknown, steps=jnp.asarray(0))
    last = lax.while_loop(unfinished, advance, first)
    converged = last.remaining_gain < tolerance
    if not is_newton:
        return Maximum(last.x, last.value, converged, last.steps)

    # The last step was never evaluated: keep it only where the quadratic model is sure to hold.
    keeps_step = converged & (jnp.abs(last.x - last.state.point).max() < _QUADRATIC_RANGE)
    x = jnp.where(keeps_step, last.x, last.state.point)
    value = last.value + jnp.where(keeps_step, last.state.predicted_fall * size, 0)
    return Maximum(x, value, converged, last.steps)
