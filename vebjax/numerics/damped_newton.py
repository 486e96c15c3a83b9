"""Damped active-set Newton on a box, as an optax transformation."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

from vebjax.numerics.arrays import Array, Numeric, choose, epsilon, tiny
from vebjax.numerics.linalg import eliminate, restrict

_ROUNDING = 16  # epsilons by which the value, a long sum, may rise through rounding alone
# The trust radius, as a multiple of the last step's length.
_GROWTH = 2  # after a step that was accepted
_SHRINKAGE = 4  # its divisor after one that was not: the larger, so that the two do not cycle


class NewtonState(NamedTuple):
    """The best point so far, the derivatives there, and the full Newton step from it."""

    point: Array
    value: Array
    grad: Array
    hessian: Array
    radius: Array  # the longest step now trusted
    length: Array  # of the full step, in the maximum norm
    predicted_fall: Array  # of the value over the full step: half the squared Newton decrement


def pushes_outward(step: Array, x: Array, lower: Numeric, upper: Numeric) -> Array:
    """Which coordinates lie on a bound that the step does not lead them away from."""
    return ((x <= lower) & (step <= 0)) | ((x >= upper) & (step >= 0))


def newton_step(grad: Array, hessian: Array, x: Array, lower: Numeric, upper: Numeric) -> tuple[Array, Array]:
    """A descent step that holds coordinates at the bounds they press on, and the fall that it predicts."""

    def solve(free: Array) -> Array:
        return eliminate(restrict(hessian, free), jnp.where(free, -grad, 0))[0]

    free = ~pushes_outward(-grad, x, lower, upper)
    step = solve(free)
    # A coordinate may want to leave its bound while the joint step drives it back in.
    step = solve(free & ~pushes_outward(step, x, lower, upper))
    step = jnp.where(pushes_outward(step, x, lower, upper), 0, step)
    return step, jnp.abs(jnp.sum(grad * step)) / 2


def newton(radius: float = 1.0) -> optax.GradientTransformationExtraArgs:
    """Minimise over a vector in a box by steps −H⁻¹g, each cut short at a trusted length or the first bound.

    This is a trust-region method. One call of `update` costs one evaluation: where the value has risen, the update
    leads back to a shorter step from the best point. Pivots of H are made positive, so that every step descends.

    Args:
        radius: The first trusted length, in the maximum norm.

    Returns:
        An optax transformation of a vector, (k,). Its `update` takes the keywords `value`, `hessian`, (k, k), and
        optionally `lower` and `upper`, (k,).
    """

    def init(params: Array) -> NewtonState:
        unknown = jnp.asarray(jnp.inf, params.dtype)
        zeros = jnp.zeros_like(params)
        return NewtonState(params, unknown, zeros, jnp.diag(zeros), jnp.asarray(radius, params.dtype), unknown, unknown)

    def update(
        updates: Array,
        state: NewtonState,
        params: Array,
        *,
        value: Array,
        hessian: Array,
        lower: Numeric = -jnp.inf,
        upper: Numeric = jnp.inf,
        **_: Any,
    ) -> tuple[Array, NewtonState]:
        rounding = _ROUNDING * epsilon(params) * (jnp.abs(state.value) + 1)
        has_fallen = value <= state.value + rounding
        accepted = has_fallen & jnp.isfinite(value + updates.sum() + hessian.sum())
        moved = jnp.abs(params - state.point).max()
        trusted = jnp.where(accepted, jnp.maximum(state.radius, _GROWTH * moved), moved / _SHRINKAGE)

        current = params, value, updates, hessian
        previous = state.point, state.value, state.grad, state.hessian
        point, value, grad, hessian = choose(accepted, current, previous)
        step, fall = newton_step(grad, hessian, point, lower, upper)

        room = jnp.where(step > 0, upper - point, point - lower)
        allowed_share = jnp.where(step == 0, 1, jnp.minimum(room, trusted) / (jnp.abs(step) + tiny(step)))
        target = point + jnp.minimum(allowed_share.min(), 1) * step
        fall = jnp.where(jnp.isfinite(value), fall, jnp.nan)
        return target - params, NewtonState(point, value, grad, hessian, trusted, jnp.abs(step).max(), fall)

    return optax.GradientTransformationExtraArgs(init, update)
