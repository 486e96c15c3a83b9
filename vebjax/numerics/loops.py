"""Loops over coordinates. A CPU gains by branching around work, where an accelerator would wait for each decision."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from vebjax.numerics.arrays import Array, Tree
from vebjax.numerics.devices import on_cpu


class _Visiting(NamedTuple):
    step: Array  # the next to visit
    state: Any


class _Skipping(NamedTuple):
    step: Array  # the last that was tested
    goes_on: Array | bool
    state: Any


class _Once(NamedTuple):
    is_done: Array | bool
    state: Any


def in_turn(
    size: int,
    visit: Callable[[Array, Tree], Tree],
    state: Tree,
    can_skip: Callable[[Array, Tree], tuple[Array, Tree]] | None = None,
) -> Tree:
    """Run `state = visit(step, state)` for each step below `size`.

    `can_skip(step, state)` is a cheap test that a visit is not needed, and gives a state too. Where it says True, that
    state must be the one that the visit would give.
    """
    first = _Visiting(jnp.zeros((), jnp.int32), state)

    def visit_next(current: _Visiting, _: None) -> tuple[_Visiting, None]:
        return _Visiting(current.step + 1, visit(current.step, current.state)), None

    if can_skip is None or not on_cpu():
        last, _ = lax.scan(visit_next, first, length=size)
        return last.state

    def skip_next(current: _Skipping) -> _Skipping:
        step = current.step + 1
        is_idle, state = can_skip(step, current.state)
        return _Skipping(step, is_idle & (step < size - 1), state)  # the last step is always visited

    def skip_then_visit(current: _Visiting) -> _Visiting:
        before = _Skipping(current.step - 1, True, current.state)
        stop = lax.while_loop(lambda skipping: skipping.goes_on, skip_next, before)
        return _Visiting(stop.step + 1, visit(stop.step, stop.state))

    return lax.while_loop(lambda current: current.step < size, skip_then_visit, first).state


def unless(is_idle: Array, work: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`work(state)`, which must change nothing if `is_idle`."""
    if not on_cpu():
        return work(state)

    def run(current: _Once) -> _Once:
        return _Once(True, work(current.state))

    # A loop of at most one turn updates in place, where a conditional would copy.
    return lax.while_loop(lambda current: ~current.is_done, run, _Once(is_idle, state)).state
