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
from vebjax.laws.mixture import Mixture
from vebjax.methods.gibbs.randoms import Stream
from vebjax.methods.gibbs.relocation import BlockProblem, relocate
from vebjax.methods.gibbs.state import SamplerDesign
from vebjax.model.operators import Operator, Swept, Update
from vebjax.numerics.arrays import Array, take
from vebjax.numerics.devices import on_cpu
from vebjax.priors.base import Prior

_SWEEP_COST = 128  # multiplications of a pass that take as long as a draw, for each number that a tilt holds
_MOST_SWEEPS = 10  # beyond which what mixes slowly is between blocks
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
    """An even number, so many that they take about as long as the pass itself."""
    pairs = round(design.pass_cost / (2 * _SWEEP_COST * prior.for_sampling().cost))
    return min(max(2 * pairs, 2), _MOST_SWEEPS)


def each_chain(design: Operator, function: Callable, *arguments: Any) -> Any:
    """Call a function of one chain. Arguments have an axis of chains first, if the design's passes are shared."""
    return lax.map(lambda own: function(*own), arguments) if design.SHARES_PASSES else function(*arguments)


def _sweep(
    block: BlockProblem, law_of: Callable[[Array], Mixture], randoms: tuple[Array, Array], backward: Array, start: Swept
) -> Swept:
    """Draw each coefficient of a block given the rest."""
    gram, columns, is_real, xty, precision = block
    plans = jax.vmap(lambda j, *own: plan_draw(law_of(j), *own))(columns, gram.diagonal * precision, *randoms)

    def update(i: Array, others: Array) -> Array:
        plan, t = jax.tree.map(lambda entries: take(entries, i), plans), (take(xty, i) - others) * precision
        return jnp.where(take(is_real, i), plan.draw(law_of(take(columns, i)), t), 0)

    def stays_zero(window: Callable[[Array], Array], others: Array) -> Array:
        is_zero = jax.tree.map(window, plans).is_surely_zero((window(xty) - others) * precision)
        return (window(start.beta) == 0) & (is_zero | ~window(is_real))

    if on_cpu() and has_spike(law_of(columns[0])):
        return _sweep_past_zeros(gram, update, stays_zero, backward, start)
    return gram.sweep(update, start.beta, start.image, backward)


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
        others = lax.dynamic_update_slice_in_dim(state.others, others, first, 0, allow_negative_indices=False)
        j = reflected(step)
        return step + 1, block.visit(update, j, take(start.beta, j), state._replace(others=others))

    return lax.while_loop(lambda current: current[0] < size, visit_next, (jnp.zeros((), jnp.int32), start))[1]


def _sweep_block(
    design: SamplerDesign,
    family: Prior,
    backward: Array,
    k: Array,
    conditions: Conditions,
    xty: Array,
    beta: Array,
    entries: Array,
    image: Array,
) -> Passed:
    """One chain's sweeps of block k. `xty`, `beta` and the `entries` of XᵀXβ are that block's."""
    operator, stream, count = design.operator, conditions.stream, sweeps_a_pass(design.operator, family)
    columns = k * len(beta) + jnp.arange(len(beta), dtype=k.dtype)
    block = BlockProblem(operator.block(k), columns, columns < design.size, xty, 1 / conditions.sigma2)

    def sweep_once(number: Array, state: tuple[Swept, Array]) -> tuple[Swept, Array]:
        swept, log_ratios = state
        before, prior = conditions.prior_in(family, number), conditions.prior_in(family, number + 1)
        if has_spike(prior.laws()(columns[0])):
            # After every other sweep of an even number, so that the reverse pass makes the same moves.
            randoms = functools.partial(stream.for_relocation, k * count + number, beta.dtype)
            swept = relocate(block, before.laws(), randoms, swept, is_due=number % 2 == 1)
        draws = stream.for_sweep(k * count + number, len(beta), beta.dtype)
        swept = _sweep(block, prior.laws(), draws, backward, swept)
        if conditions.path:
            fields = Fields(*block.fields(swept.others), block.is_real)
            log_ratios += log_norms(prior, columns, fields) - log_norms(before, columns, fields)
        return swept, log_ratios

    swept, log_ratios = lax.fori_loop(0, count, sweep_once, (Swept(beta, entries, beta), jnp.zeros_like(beta)))
    image, (t, _) = operator.add_block(image, k, swept.beta - beta), block.fields(swept.others)
    return Passed(swept.beta, image, t, jnp.sum(jnp.where(block.is_real, log_ratios, 0)))


def sweep_blocks(
    design: SamplerDesign, family: Prior, backward: Array, conditions: Conditions, xty: Array, beta: Array, image: Array
) -> Passed:
    """One pass. Chains that share it read each block together, and then take turns to sweep it."""
    operator = design.operator
    count = len(operator.diagonal) // operator.block_size

    # Mapped chain by chain instead, the decoding of packed columns would be hoisted and stored, at thrice the cost.
    entries_of = jax.vmap(operator.entries, (0, None)) if operator.SHARES_PASSES else operator.entries

    def in_order(blocks: Array) -> Array:
        return jnp.where(backward, blocks[::-1], blocks)

    def split(vector: Array) -> Array:
        return in_order(jnp.moveaxis(vector.reshape(*vector.shape[:-1], count, -1), -2, 0))

    def join(blocks: Array) -> Array:
        return jnp.moveaxis(in_order(blocks), 0, -2).reshape(beta.shape)

    def visit(image: Array, block: tuple[Array, Array, Array]) -> tuple[Array, Passed]:
        k, own_xty, own_beta = block
        sweeps = functools.partial(_sweep_block, design, family, backward, k)
        passed = each_chain(operator, sweeps, conditions, own_xty, own_beta, entries_of(image, k), image)
        return passed.image, passed._replace(image=None)

    numbers = in_order(jnp.arange(count, dtype=jnp.int32))
    image, blocks = lax.scan(visit, image, (numbers, split(xty), split(beta)))
    return Passed(join(blocks.beta), image, join(blocks.t), blocks.log_ratio.sum(axis=0))
