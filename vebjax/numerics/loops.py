"""Loops over coordinates. A CPU gains by branching around work, where an accelerator would wait for each decision."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from vebjax.numerics.arrays import Array, Tree
from vebjax.numerics.devices import on_cpu


def in_turn(
    size: int,
    visit: Callable[[Array, Tree], Tree],
    state: Tree,
    can_skip: Callable[[Array, Tree], tuple[Array, Tree]] | None = None,
) -> Tree:
    """Visit each step below `size`. Where `glance` says True, the state that it gives must be the visit's own."""
    first = jnp.zeros((), jnp.int32)
    if can_skip is None or not on_cpu():
        return lax.scan(lambda carry, _: ((carry[0] + 1, visit(*carry)), None), (first, state), length=size)[0][1]

    def pass_over(carry: tuple) -> tuple:
        step = carry[0] + 1
        is_idle, state = can_skip(step, carry[2])
        return step, is_idle & (step < size - 1), state

    def to_next_visit(carry: tuple) -> tuple:
        step, _, state = lax.while_loop(lambda carry: carry[1], pass_over, (carry[0] - 1, True, carry[1]))
        return step + 1, visit(step, state)

    return lax.while_loop(lambda carry: carry[0] < size, to_next_visit, (first, state))[1]


def unless(is_idle: Array, work: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`work(state)`, which must change nothing if `is_idle`."""
    if not on_cpu():
        return work(state)
    # A loop of at most one turn updates in place, where a conditional would copy.
    start: tuple = is_idle, state
    return lax.while_loop(lambda carry: ~carry[0], lambda carry: (True, work(carry[1])), start)[1]
