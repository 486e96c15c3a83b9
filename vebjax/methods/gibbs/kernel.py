"""A Markov chain on (β, σ², θ) whose stationary law is the exact posterior.

An iteration is a sweep of single-site draws that also moves θ, then swaps of near-duplicate columns and a draw of σ².
Where it pays, a collapsed move follows every few iterations.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.estimation.hyperprior import Hyperprior
from vebjax.laws.mixture import Mixture
from vebjax.methods.gibbs.annealed import SCORING_SWEEPS, sweep_and_move
from vebjax.methods.gibbs.collapsed import collapsed_move
from vebjax.methods.gibbs.randoms import draw_randoms
from vebjax.methods.gibbs.state import Chain, SamplerDesign, Snapshot
from vebjax.methods.gibbs.swaps import swap
from vebjax.methods.gibbs.sweep import sweep
from vebjax.model.operators import Neighbours, Operator, Response
from vebjax.numerics.arrays import Array, key_from, put, take
from vebjax.numerics.kernels import as_one_kernel
from vebjax.priors.base import Prior

_RECORD_ENTRIES = 2**16  # of β, that one call returns
_COLLAPSE_COST = 1000  # a collapsed move of rank r costs about r²/1000 sweeps, and is made that seldom


class Span(NamedTuple):
    """From iteration `first` on, record so many `draws`, one after every `thinning` iterations."""

    first: Array
    draws: Array
    thinning: Array


def _learns_weights(hyper: Hyperprior) -> bool:
    return bool(hyper.spec.free) and not hyper.walks


def _prior_at(hyper: Hyperprior, z: Array) -> Prior:
    return hyper.spec.with_weights(z) if _learns_weights(hyper) else hyper.decode(z)


def _local_moves(
    hyper: Hyperprior, design: SamplerDesign, response: Response, chain: Chain, seed: Array, iteration: Array
) -> Chain:
    """Those made of scalar loops alone, which compile as one kernel."""
    operator, size = design.operator, len(chain.z) if hyper.walks else 0
    randoms = draw_randoms(seed, iteration, len(chain.beta), size, response.n + 2 * hyper.noise_shape)
    if hyper.walks:
        chain = sweep_and_move(hyper, operator, response, chain, randoms, iteration)
    else:
        chain, _ = sweep(operator, response, _prior_at(hyper, chain.z).for_sampling(), chain, randoms)
    if design.neighbours is not None:
        prior = _prior_at(hyper, chain.z).for_sampling()
        partners = Neighbours(*(take(table, iteration % len(table)) for table in design.neighbours))
        chain = swap(operator, response, prior, chain, partners, randoms.swap)
    if hyper.fits_noise and not hyper.holds_noise:
        sigma2 = (chain.residual_square(operator, response) + 2 * hyper.noise_rate) / randoms.chi_square
        chain = chain._replace(sigma2=jnp.where(jnp.isnan(randoms.chi_square), chain.sigma2, sigma2))
    return chain


def _iterate(
    hyper: Hyperprior, design: SamplerDesign, response: Response, seed: Array, iteration: Array, start: Chain
) -> Chain:
    is_plain = hyper.spec.prior.for_sampling().is_closed_form
    chain = as_one_kernel(lambda: _local_moves(hyper, design, response, start, seed, iteration), is_plain)

    def key() -> Array:
        return jax.random.fold_in(key_from(seed[::-1]), iteration)

    if _learns_weights(hyper) and (mixture := (prior := _prior_at(hyper, chain.z)).fixed_components) is not None:
        return chain._replace(z=mixture.draw_weights(prior.map(Mixture.origin, chain.beta), key()))
    if (factor := design.factor) is None:
        return chain
    period = max(len(factor) ** 2 // _COLLAPSE_COST, 4)
    is_due = (iteration >= SCORING_SWEEPS) & (iteration % period == 0)
    return lax.cond(
        is_due, lambda: collapsed_move(hyper, design.operator, factor, response, chain, key()), lambda: chain
    )


def _snapshot(hyper: Hyperprior, design: Operator, response: Response, chain: Chain) -> Snapshot:
    t = (response.xty - design.product(chain.image) + design.diagonal * chain.beta) / chain.sigma2
    energy = design.energy(chain.beta, chain.image)
    parameters = _prior_at(hyper, chain.z).parameters()
    square = response.residual_square(chain.beta, energy)
    return Snapshot(chain.beta, t, chain.sigma2, chain.z, parameters, energy, square)


def most_draws(p: int) -> int:
    """How many draws one call of `run_chain` has room for."""
    return int(np.clip(_RECORD_ENTRIES // p, 4, 1024))


def run_chain(
    design: SamplerDesign,
    hyper: Hyperprior,
    span: Span,
    centre: dict[str, Array],
    unit: Array,
    response: Response,
    position: tuple[Array, Array, Array],
    seed: Array,
) -> tuple[tuple[Array, Array, Array], Snapshot]:
    """Advance one chain from `position`, (β, σ², z). Returns its new position, and `most_draws` rows of snapshots.

    The first three arguments are shared by a batch. `centre` and `unit` fit the hyperprior to this chain's problem.
    """
    hyper = dataclasses.replace(hyper, spec=hyper.spec.with_start(centre), unit=unit)
    iterate = functools.partial(_iterate, hyper, design, response, seed)

    def advance(index: Array, state: tuple[Chain, Snapshot]) -> tuple[Chain, Snapshot]:
        chain, record = state
        first = span.first + index * span.thinning
        chain = lax.fori_loop(first, first + span.thinning, iterate, chain)
        snapshot = _snapshot(hyper, design.operator, response, chain)
        return chain, jax.tree.map(lambda table, row: put(table, index, row), record, snapshot)

    beta, sigma2, z = position
    chain = Chain(beta, design.operator.image_of_draw(beta), sigma2, z)
    shapes = jax.eval_shape(_snapshot, hyper, design.operator, response, chain)
    empty = jax.tree.map(lambda leaf: jnp.zeros((most_draws(len(beta)), *leaf.shape), leaf.dtype), shapes)
    chain, record = lax.fori_loop(0, span.draws, advance, (chain, empty))
    return (chain.beta, chain.sigma2, chain.z), record
