"""A move of θ given β, which costs no pass over the design.

Where effects are few and clear, the data fix them nearly as well as they fix θ, and this move is close to an
independent draw. It proposes from the normal law that one Fisher scoring step gives.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from vebjax.estimation.hyperprior import Hyperprior
from vebjax.methods.gibbs.annealed import information, log_step_density
from vebjax.methods.gibbs.randoms import MoveRandoms
from vebjax.numerics.arrays import Array
from vebjax.numerics.linalg import eliminate, small_cholesky


class _Expansion(NamedTuple):
    """Of θ's log density given β, about one point."""

    terms: Array  # each coefficient's, and then the hyperprior's
    metric: Array
    root: Array  # its Cholesky factor
    drift: Array  # the scoring step


def _expansion(hyper: Hyperprior, beta: Array, is_real: Array, z: Array) -> _Expansion:
    def log_probs(z: Array) -> tuple[Array, Array]:
        law_of = hyper.decode(z).for_sampling().laws()
        terms = jnp.where(is_real, jax.vmap(lambda j, b: law_of(j).log_prob(b))(jnp.arange(len(beta)), beta), 0)
        return terms, terms

    scores, terms = jax.jacfwd(log_probs, has_aux=True)(z)
    log_density, slope = jax.value_and_grad(hyper.log_density)(z)
    metric = information(hyper, scores.T)
    drift, _ = eliminate(metric, scores.T.sum(axis=1) + slope)
    return _Expansion(jnp.append(terms, log_density), metric, small_cholesky(metric), drift)


def conditional_move(hyper: Hyperprior, beta: Array, is_real: Array, z: Array, randoms: MoveRandoms) -> Array:
    """The new z."""
    here = _expansion(hyper, beta, is_real, z)
    noise, _ = eliminate(here.metric, jnp.sum(here.root * randoms.step, axis=1))
    step = here.drift + noise
    there = _expansion(hyper, beta, is_real, z + step)
    log_odds = jnp.sum(there.terms - here.terms)
    log_odds += log_step_density(there.root, -step - there.drift) - log_step_density(here.root, noise)
    return jnp.where((randoms.log_uniform < log_odds) & jnp.isfinite(log_odds), z + step, z)
