"""Moves that exchange the effects of near-duplicate columns, between which single-site draws stick."""

import jax.numpy as jnp
from jax import lax

from vebjax.data.operators import Neighbours, Operator
from vebjax.numerics.arrays import Array, put, take
from vebjax.priors.base import Prior

_LEAST = 4.0  # squared standard errors; single-site draws already move smaller differences


def swap(
    design: Operator,
    xty: Array,
    sigma2: Array,
    prior: Prior,
    beta: Array,
    image: Array,
    neighbours: Neighbours,
    rank: Array,
    uniform: Array,
) -> tuple[Array, Array]:
    """Offer each column a swap with its neighbour of that rank, with signs flipped where they correlate negatively.

    A negative rank offers none. Returns the new β and its image.
    """
    size, law_of = len(beta), prior.laws()
    partners, cross = (take(table, jnp.maximum(rank, 0)) for table in neighbours)

    def proposal(beta: Array, j: Array) -> tuple[Array, Array, Array]:
        k, sign = take(partners, j), jnp.where(take(cross, j) < 0, -1, 1)
        return k, sign * take(beta, k), sign * take(beta, j)

    def is_minor(beta: Array, j: Array) -> Array:
        k, new_j, _ = proposal(beta, j)
        return (k == j) | ((new_j - take(beta, j)) ** 2 * take(design.diagonal, j) < _LEAST * sigma2)

    def to_next_offer(state: tuple) -> tuple:
        j, beta, image = state
        j = lax.while_loop(lambda j: (j < size - 1) & is_minor(beta, j), lambda j: j + 1, j)
        k, new_j, new_k = proposal(beta, j)
        old, new = jnp.stack([take(beta, j), take(beta, k)]), jnp.stack([new_j, new_k])
        change = new - old
        gain = -change[0] * change[1] * take(cross, j) / sigma2
        for side, i in enumerate((j, k)):
            pull = take(xty, i) - design.entry(image, i) - change[side] * take(design.diagonal, i) / 2
            gain += change[side] * pull / sigma2
            if not prior.IS_SYMMETRIC:
                gain += law_of(i).log_prob(new[side]) - law_of(i).log_prob(old[side])
        # Barker's rule: under Metropolis's, identical columns would always swap, and then always swap back.
        accepted = (jnp.log(take(uniform, j) / (1 - take(uniform, j))) < gain) & ~is_minor(beta, j)

        def apply(state: tuple) -> tuple:
            return (
                False,
                put(put(state[1], j, new[0]), k, new[1]),
                design.add(design.add(state[2], j, change[0]), k, change[1]),
            )

        # A loop of at most one turn updates in place, where a conditional would copy.
        return j + 1, *lax.while_loop(lambda state: state[0], apply, (accepted, beta, image))[1:]

    start = jnp.where(rank < 0, size, 0).astype(jnp.int32), beta, image
    return lax.while_loop(lambda state: state[0] < size, to_next_offer, start)[1:]
