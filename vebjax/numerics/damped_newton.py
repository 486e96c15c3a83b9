"""Damped active-set Newton on a box, as an optax transformation."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

from vebjax.numerics.arrays import Array, Numeric, choose, epsilon, tiny
from vebjax.numerics.linalg import eliminate, restrict


class NewtonState(NamedTuple):
    """The best point so far, the longest step now trusted, and the length and promised fall of a full step."""

    point: Array
    value: Array
    grad: Array
    hessian: Array
    radius: Array
    length: Array
    promise: Array


def pushes_outward(step: Array, x: Array, lower: Numeric, upper: Numeric) -> Array:
    return ((x <= lower) & (step <= 0)) | ((x >= upper) & (step >= 0))


def newton_step(grad: Array, hessian: Array, x: Array, lower: Numeric, upper: Numeric) -> tuple[Array, Array]:
    """A descent step that holds coordinates at the bounds they press on, and the fall that it promises."""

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

    `update` takes the keywords `value`, `hessian`, `lower` and `upper`. One call costs one evaluation: where the
    value has risen, the update leads back to a shorter step from the best point. `radius` is the first trusted length.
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
        rounding = 16 * epsilon(params) * (jnp.abs(state.value) + 1)
        accepted = (value <= state.value + rounding) & jnp.isfinite(value + updates.sum() + hessian.sum())
        moved = jnp.abs(params - state.point).max()
        trusted = jnp.where(accepted, jnp.maximum(state.radius, 2 * moved), moved / 4)
        point, value, grad, hessian = choose(accepted, (params, value, updates, hessian), state[:4])
        step, promise = newton_step(grad, hessian, point, lower, upper)
        room = jnp.where(step > 0, upper - point, point - lower)
        reach = jnp.where(step == 0, 1, jnp.minimum(room, trusted) / (jnp.abs(step) + tiny(step)))
        target = point + jnp.minimum(reach.min(), 1) * step
        promise = jnp.where(jnp.isfinite(value), promise, jnp.nan)
        return target - params, NewtonState(point, value, grad, hessian, trusted, jnp.abs(step).max(), promise)

    return optax.GradientTransformationExtraArgs(init, update)
