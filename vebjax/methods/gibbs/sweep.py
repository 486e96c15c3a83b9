"""A pass over the design, in which each block of columns is swept several times.

A sweep draws each βⱼ from the prior tilted by tⱼ = xⱼᵀ(y − X₋ⱼβ₋ⱼ)/σ² and dⱼ = ‖xⱼ‖²/σ². Within a block that needs only
the block's Gram matrix, so further sweeps cost little beside reading its columns. They pay, because it is between
neighbouring columns that effects move slowly.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.estimation.likelihood import Fields, log_norms
from vebjax.laws.draws import has_spike, plan_draw
from vebjax.methods.gibbs.randoms import Stream
from vebjax.methods.gibbs.state import SamplerDesign
from vebjax.model.operators import Operator, Swept, Update
from vebjax.numerics.arrays import Array, take
from vebjax.numerics.devices import on_cpu
from vebjax.priors.base import Prior

_SWEEP_COST = (
    128  # multiplications of a pass that take as long as a coordinate's draw, for each number that a tilt holds
)
_SWEEP_LIMITS = 2, 16
_WINDOW = 32  # coefficients tested at once for whether they stay zero


class Conditions(NamedTuple):
    """What one chain's sweeps are made under."""

    path: dict[str, Array]  # parameters of the prior before a block's first sweep, and in each; none if it is constant
    parameters: dict[str, Array]
    sigma2: Array
    stream: Stream

    def prior_in(self, family: Prior, sweep: Array) -> Prior:
        moving = {name: take(values, sweep) for name, values in self.path.items()}
        return family.replace(**self.parameters | moving).for_sampling()


class Passed(NamedTuple):
    beta: Array
    image: Array
    t: Array  # the fields of the last sweep
    log_ratio: Array  # over all draws, the sum of F under the prior then in force, less F under the one before


def sweeps_a_pass(design: Operator, prior: Prior) -> int:
    """So many that they take about as long as the pass itself."""
    least, most = _SWEEP_LIMITS
    return min(max(round(design.pass_cost / (_SWEEP_COST * prior.for_sampling().cost)), least), most)


def each_chain(design: Operator, function: Callable, *arguments: Any) -> Any:
    """Call a function of one chain. Arguments have an axis of chains first, if the design's passes are shared."""
    return lax.map(lambda own: function(*own), arguments) if design.SHARES_PASSES else function(*arguments)


def _sweep(
    block: Operator,
    columns: Array,
    is_real: Array,
    xty: Array,
    prior: Prior,
    precision: Array,
    randoms: tuple[Array, Array],
    backward: Array,
    start: Swept,
) -> Swept:
    """Draw each coefficient of a block given the rest. `columns` holds their numbers in the whole design."""
    law_of = prior.laws()
    plans = jax.vmap(lambda j, *own: plan_draw(law_of(j), *own))(columns, block.diagonal * precision, *randoms)

    def update(i: Array, others: Array) -> Array:
        plan, t = jax.tree.map(lambda entries: take(entries, i), plans), (take(xty, i) - others) * precision
        return jnp.where(take(is_real, i), plan.draw(law_of(take(columns, i)), t), 0)

    def stays_zero(window: Callable[[Array], Array], others: Array) -> Array:
        is_zero = jax.tree.map(window, plans).is_surely_zero((window(xty) - others) * precision)
        return (window(start.beta) == 0) & (is_zero | ~window(is_real))

    if on_cpu() and has_spike(law_of(columns[0])):
        return _sweep_past_zeros(block, update, stays_zero, backward, start)
    return block.sweep(update, start.beta, start.image, backward)


def _sweep_past_zeros(block: Operator, update: Update, stays_zero: Callable, backward: Array, start: Swept) -> Swept:
    """`block.sweep`, but going straight to the next coefficient that may change. An accelerator would wait for each
    such decision. `stays_zero(window, others)` tests several at once, which `window` picks from any array.
    """
    size = len(start.beta)
    width = min(_WINDOW, size)

    def reflected(index: Array) -> Array:
        """From steps to coordinates, and back."""
        return jnp.where(backward, size - 1 - index, index)

    def visit_next(current: tuple[Array, Swept]) -> tuple[Array, Swept]:
        step, state = current
        first = jnp.clip(jnp.where(backward, size - width - step, step), 0, size - width)

        def window(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(array, first, width, allow_negative_indices=False)

        steps = reflected(first + jnp.arange(width, dtype=step.dtype))
        # A coefficient that is zero has no term of its own in the image.
        others = jnp.where(steps < step, window(state.others), window(state.image))
        is_passed_over = (steps < step) | stays_zero(window, window(state.image))
        step = jnp.min(jnp.where(is_passed_over, jnp.minimum(step + width, size) - 1, steps))
        state = state._replace(
            others=lax.dynamic_update_slice_in_dim(state.others, others, first, 0, allow_negative_indices=False)
        )
        return step + 1, block.visit(update, reflected(step), take(start.beta, reflected(step)), state)

    return lax.while_loop(lambda current: current[0] < size, visit_next, (jnp.zeros((), jnp.int32), start))[1]


def _sweep_block(
    design: SamplerDesign,
    family: Prior,
    backward: Array,
    k: Array,
    conditions: Conditions,
    xty: Array,
    beta: Array,
    image: Array,
) -> Passed:
    """One chain's sweeps of block k. `xty` and `beta` are that block's."""
    operator, precision = design.operator, 1 / conditions.sigma2
    block, count = operator.block(k), sweeps_a_pass(operator, family)
    columns = k * len(beta) + jnp.arange(len(beta), dtype=k.dtype)
    is_real = columns < design.size

    def fields_of(swept: Swept) -> Fields:
        return Fields((xty - swept.others) * precision, block.diagonal * precision, is_real)

    def sweep_once(number: Array, state: tuple[Swept, Array]) -> tuple[Swept, Array]:
        start, log_ratios = state
        prior = conditions.prior_in(family, number + 1)
        randoms = conditions.stream.for_sweep(k * count + number, len(beta), beta.dtype)
        swept = _sweep(block, columns, is_real, xty, prior, precision, randoms, backward, start)
        if conditions.path:
            fields = fields_of(swept)
            log_ratios += log_norms(prior, columns, fields) - log_norms(
                conditions.prior_in(family, number), columns, fields
            )
        return swept, log_ratios

    start = Swept(beta, operator.entries(image, k), beta)
    swept, log_ratios = lax.fori_loop(0, count, sweep_once, (start, jnp.zeros_like(beta)))
    log_ratio = jnp.sum(jnp.where(is_real, log_ratios, 0))
    return Passed(swept.beta, operator.add_block(image, k, swept.beta - beta), fields_of(swept).t, log_ratio)


def sweep_blocks(
    design: SamplerDesign, family: Prior, backward: Array, conditions: Conditions, xty: Array, beta: Array, image: Array
) -> Passed:
    """One pass. Chains that share it take turns on each block, while its columns are in the cache."""
    operator = design.operator
    count = len(operator.diagonal) // operator.block_size

    def in_order(blocks: Array) -> Array:
        return jnp.where(backward, blocks[::-1], blocks)

    def split(vector: Array) -> Array:
        return in_order(jnp.moveaxis(vector.reshape(*vector.shape[:-1], count, -1), -2, 0))

    def join(blocks: Array) -> Array:
        return jnp.moveaxis(in_order(blocks), 0, -2).reshape(beta.shape)

    def visit(image: Array, block: tuple[Array, Array, Array]) -> tuple[Array, Passed]:
        k, *own = block
        passed = each_chain(
            operator, functools.partial(_sweep_block, design, family, backward, k), conditions, *own, image
        )
        return passed.image, passed._replace(image=None)

    numbers = in_order(jnp.arange(count, dtype=jnp.int32))
    image, blocks = lax.scan(visit, image, (numbers, split(xty), split(beta)))
    return Passed(join(blocks.beta), image, join(blocks.t), blocks.log_ratio.sum(axis=0))
