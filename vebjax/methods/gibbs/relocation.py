"""Take one large effect out of a block, and put it back at any of the block's empty columns.

A large effect sticks to its column, and two can stick together in place of the one that they jointly imitate:
single-site draws would have to pass through a state that fits far worse. So the new column is drawn with the effect's
size summed out, and that of a partner, which keeps its column. Both sizes are then drawn anew. This is exact for a
normal slab, and a Metropolis–Hastings test allows for any other.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.laws.mixture import Mixture, pick
from vebjax.model.operators import Operator, Swept
from vebjax.numerics.arrays import Array, by_precision, choose, put, take
from vebjax.numerics.loops import unless
from vebjax.numerics.special import log

_LARGE = 16.0  # squared standard errors; single-site draws already move smaller effects
_LEAST_PRECISIONS = 1e-12, 1e-4  # of the slab over the data's, in float64 and float32: twins would divide by rounding


class BlockProblem(NamedTuple):
    """A block's coefficients, given all others. Arrays are (block size,)."""

    gram: Operator
    columns: Array  # their numbers in the whole design
    is_real: Array
    xty: Array
    precision: Array  # 1/σ², a scalar

    def fields(self, others: Array) -> tuple[Array, Array]:
        return (self.xty - others) * self.precision, self.gram.diagonal * self.precision


def _slab_precision(law: Mixture, d: Array) -> Array:
    """Of the normal law that stands in for the slab. By the fourth moment, it follows a mixture's widest parts."""
    precision = jnp.nan_to_num(3 * law.moment(2) / law.moment(4))
    return jnp.maximum(precision, by_precision(d, *_LEAST_PRECISIONS) * d.max())


def _any_of(weights: Array, uniform: Array) -> tuple[Array, Array]:
    """A place drawn in proportion to the weights, and whether it has any: all may be zero."""
    place = pick(weights, uniform * weights.sum())
    return place, take(weights, place) > 0


def relocate(
    block: BlockProblem,
    law_of: Callable[[Array], Mixture],
    randoms: Callable[[], tuple[Array, Array]],
    state: Swept,
    is_due: Array,
) -> Swept:
    """`randoms()` gives four uniforms and four normals."""
    gram, size, d = block.gram, len(state.beta), block.gram.diagonal * block.precision
    large = state.beta**2 * d > _LARGE
    is_needed = is_due & large.any()

    def with_effects(state: Swept, places: Array, values: Array) -> Swept:
        def assign(k: Array, state: Swept) -> Swept:
            j, value = take(places, k), take(values, k)
            return Swept(put(state.beta, j, value), gram.add(state.image, j, value - take(state.beta, j)), state.others)

        return lax.fori_loop(0, len(places), assign, state)

    def move(state: Swept) -> Swept:
        uniform, normal = randoms()
        source, has_source = _any_of(large.astype(d.dtype), uniform[0])
        others = (state.beta != 0) & (jnp.arange(size) != source)
        partner, has_partner = _any_of(others.astype(d.dtype), uniform[1])
        old = jnp.stack([take(state.beta, source), jnp.where(has_partner, take(state.beta, partner), 0)])

        # The fields without the two effects, and then with the partner summed out.
        coupling = jnp.where(has_partner, gram.add(jnp.zeros_like(d), partner, block.precision), 0)
        t = block.fields(gram.add(state.image, source, -old[0]))[0] + coupling * old[1]
        slab = _slab_precision(law_of(block.columns[0]), d)
        partner_t, partner_d = take(t, partner), take(d, partner) + slab
        own_t, own_d = t - coupling * partner_t / partner_d, d + slab - coupling**2 / partner_d

        log_odds = jnp.where(block.is_real & ~others, own_t**2 / own_d / 2, -jnp.inf)
        place, has_place = _any_of(jnp.exp(log_odds - log_odds.max()) * lax.rsqrt(own_d), uniform[2])
        effect = take(own_t, place) / take(own_d, place) + normal[0] * lax.rsqrt(take(own_d, place))
        partner_effect = (partner_t - take(coupling, place) * effect) / partner_d + normal[1] * lax.rsqrt(partner_d)
        new = jnp.stack([effect, jnp.where(has_partner, partner_effect, 0)])

        def log_weight(j: Array, b: Array) -> Array:
            """The prior's odds of b against zero, over its stand-in's."""
            law = law_of(take(block.columns, j))
            return law.log_prob(b) - log(jnp.asarray(law.weights[0], b.dtype)) + slab * b**2 / 2

        weights = jax.vmap(log_weight)(jnp.stack([place, partner, source, partner]), jnp.concatenate([new, old]))
        log_ratio = weights[0] - weights[2] + jnp.where(has_partner, weights[1] - weights[3], 0)
        # The way back must pick the new effect from among those that are large by then.
        is_large = new**2 * d[jnp.stack([place, partner])] > _LARGE
        count = large.sum(dtype=d.dtype)
        log_ratio += log(count / (count + is_large[1] - (has_partner & take(large, partner))))
        is_accepted = is_needed & has_source & has_place & is_large[0] & (log(uniform[3]) < log_ratio)

        # The partner comes first, so that it does no harm where there is none.
        places = jnp.stack([partner, source, place])
        values = jnp.stack([jnp.where(has_partner, new[1], take(state.beta, partner)), jnp.zeros_like(effect), effect])
        return choose(is_accepted, with_effects(state, places, values), state)

    return unless(~is_needed, move, state)
