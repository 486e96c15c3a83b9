"""Moves that exchange the effects of near-duplicate columns, between which single-site draws stick."""

import jax.numpy as jnp

from vebjax.model.operators import Neighbours, Operator
from vebjax.numerics.arrays import Array, put, take
from vebjax.numerics.loops import in_turn, unless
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
    uniform: Array,
) -> tuple[Array, Array]:
    """Offer each column a swap with its one neighbour, with signs flipped where they correlate negatively.

    Returns the new β and its image.
    """
    law_of, (partners, cross) = prior.laws(), neighbours

    def proposal(j: Array, beta: Array) -> tuple[Array, Array, Array, Array]:
        k, sign = take(partners, j), jnp.where(take(cross, j) < 0, -1, 1)
        new_j = sign * take(beta, k)
        is_minor = (k == j) | ((new_j - take(beta, j)) ** 2 * take(design.diagonal, j) < _LEAST * sigma2)
        return is_minor, k, new_j, sign * take(beta, j)

    def offer(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        beta, image = state
        is_minor, k, *new = proposal(j, beta)
        old = take(beta, j), take(beta, k)
        gain = -(new[0] - old[0]) * (new[1] - old[1]) * take(cross, j) / sigma2
        for i, before, after in zip((j, k), old, new, strict=True):
            pull = take(xty, i) - design.entry(image, i) - (after - before) * take(design.diagonal, i) / 2
            gain += (after - before) * pull / sigma2
            if not prior.IS_SYMMETRIC:
                gain += law_of(i).log_prob(after) - law_of(i).log_prob(before)
        # Barker's rule: under Metropolis's, identical columns would always swap, and then always swap back.
        accepted = (take(uniform, j) * (1 + jnp.exp(-gain)) < 1) & ~is_minor
        new = [jnp.where(accepted, after, before) for before, after in zip(old, new, strict=True)]

        def apply(state: tuple[Array, Array]) -> tuple[Array, Array]:
            beta, image = state
            for i, before, after in zip((j, k), old, new, strict=True):
                beta, image = put(beta, i, after), design.add(image, i, after - before)
            return beta, image

        return unless(~accepted, apply, state)

    return in_turn(len(beta), offer, (beta, image), lambda j, state: (proposal(j, state[0])[0], state))
