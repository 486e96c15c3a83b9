"""Moves that exchange the effects of near-duplicate columns, between which single-site draws stick."""

from typing import NamedTuple

import jax.numpy as jnp

from vebjax.methods.gibbs.state import Chain
from vebjax.model.operators import Neighbours, Operator, Response
from vebjax.numerics.arrays import Array, put, take
from vebjax.numerics.loops import in_turn, unless
from vebjax.priors.base import Prior

_LEAST = 4.0  # squared standard errors; single-site draws already move smaller differences


class _Effects(NamedTuple):
    beta: Array
    image: Array


class _Offer(NamedTuple):
    is_minor: Array
    partner: Array
    values: tuple[Array, Array]  # the column's new effect, and its partner's


def swap(
    design: Operator, response: Response, prior: Prior, chain: Chain, neighbours: Neighbours, uniform: Array
) -> Chain:
    """Offer each column a swap with its one neighbour, with signs flipped where they correlate negatively."""
    law_of, (partners, cross), sigma2 = prior.laws(), neighbours, chain.sigma2

    def offer_to(j: Array, beta: Array) -> _Offer:
        k, sign = take(partners, j), jnp.where(take(cross, j) < 0, -1, 1)
        new_j, new_k = sign * take(beta, k), sign * take(beta, j)
        is_minor = (k == j) | ((new_j - take(beta, j)) ** 2 * take(design.diagonal, j) < _LEAST * sigma2)
        return _Offer(is_minor, k, (new_j, new_k))

    def visit(j: Array, effects: _Effects) -> _Effects:
        offer = offer_to(j, effects.beta)
        columns = j, offer.partner
        old, new = [take(effects.beta, i) for i in columns], offer.values
        log_odds = -(new[0] - old[0]) * (new[1] - old[1]) * take(cross, j) / sigma2
        for i, before, after in zip(columns, old, new, strict=True):
            pull = (
                take(response.xty, i) - design.entry(effects.image, i) - (after - before) * take(design.diagonal, i) / 2
            )
            log_odds += (after - before) * pull / sigma2
            if not prior.IS_SYMMETRIC:
                log_odds += law_of(i).log_prob(after) - law_of(i).log_prob(before)
        # Barker's rule: under Metropolis's, identical columns would always swap, and then always swap back.
        is_accepted = (take(uniform, j) * (1 + jnp.exp(-log_odds)) < 1) & ~offer.is_minor
        chosen = [jnp.where(is_accepted, after, before) for before, after in zip(old, new, strict=True)]

        def apply(effects: _Effects) -> _Effects:
            for i, before, after in zip(columns, old, chosen, strict=True):
                effects = _Effects(put(effects.beta, i, after), design.add(effects.image, i, after - before))
            return effects

        return unless(~is_accepted, apply, effects)

    def can_skip(j: Array, effects: _Effects) -> tuple[Array, _Effects]:
        return offer_to(j, effects.beta).is_minor, effects

    beta, image = in_turn(len(chain.beta), visit, _Effects(chain.beta, chain.image), can_skip)
    return chain._replace(beta=beta, image=image)
