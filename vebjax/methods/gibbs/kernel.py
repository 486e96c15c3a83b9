"""A Markov chain on (β, σ², θ) whose stationary law is the exact posterior.

An iteration is a pass of single-site draws that also moves θ, then a move of θ given β, swaps of near-duplicate
columns and a draw of σ². Where it pays, a collapsed move follows every few iterations.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.estimation.hyperprior import Hyperprior
from vebjax.laws.mixture import Mixture, pick
from vebjax.methods.gibbs import annealed
from vebjax.methods.gibbs.collapsed import collapsed_move
from vebjax.methods.gibbs.conditional import conditional_move
from vebjax.methods.gibbs.randoms import MoveRandoms, Stream
from vebjax.methods.gibbs.state import Chain, Position, SamplerDesign, Snapshot
from vebjax.methods.gibbs.swaps import swap
from vebjax.methods.gibbs.sweep import Conditions, Passed, each_chain, sweep_blocks, sweeps_a_pass
from vebjax.model.operators import Neighbours, Operator, Response
from vebjax.numerics.arrays import Array, key_from, put, take
from vebjax.numerics.kernels import as_one_kernel
from vebjax.numerics.loops import in_turn
from vebjax.priors.base import Prior

_RECORD_ENTRIES = 2**16  # of β, that one call returns
_COLLAPSE_COST = 1000  # a collapsed move of rank r costs about r²/1000 sweeps, and is made that seldom
_SWEEPS_A_CONDITIONAL = 4  # a move of θ given β costs about one sweep
_SWEEPS_A_SWAP = 4  # a round of swaps costs less than a sweep, but matters to fewer coefficients


class Span(NamedTuple):
    """From iteration `first` on, record so many `draws`, one after every `thinning` iterations."""

    first: Array
    draws: Array
    thinning: Array


class Target(NamedTuple):
    """A chain's own problem. `centre` and `unit` fit the hyperprior to it."""

    centre: dict[str, Array]
    unit: Array
    response: Response
    seed: Array

    def own(self, hyper: Hyperprior) -> Hyperprior:
        return dataclasses.replace(hyper, spec=hyper.spec.with_start(self.centre), unit=self.unit)


def _learns_weights(hyper: Hyperprior) -> bool:
    return bool(hyper.spec.free) and not hyper.walks


def _prior_at(hyper: Hyperprior, z: Array) -> Prior:
    return hyper.spec.with_weights(z) if _learns_weights(hyper) else hyper.decode(z)


class _Opening(NamedTuple):
    conditions: Conditions
    randoms: MoveRandoms
    proposal: annealed.Proposal | None


def _before_pass(
    hyper: Hyperprior, design: Operator, iteration: Array, backward: Array, target: Target, chain: Chain
) -> _Opening:
    hyper, stream = target.own(hyper), Stream(target.seed, iteration)
    randoms = stream.for_move(0, len(chain.z) if hyper.walks else 0, target.response.n + 2 * hyper.noise_shape)
    conditions = Conditions({}, _prior_at(hyper, chain.z).parameters(), chain.sigma2, stream)
    if not hyper.walks:
        return _Opening(conditions, randoms, None)
    proposal = annealed.propose(hyper, design, target.response, chain, randoms, iteration)
    path = annealed.path_of(hyper, chain, proposal, sweeps_a_pass(design, hyper.spec.prior))
    sigma2 = annealed.noise_during(hyper, chain, proposal, backward)
    return _Opening(conditions._replace(path=path, sigma2=sigma2), randoms, proposal)


def _swaps(
    design: Operator, neighbours: Neighbours, response: Response, prior: Prior, stream: Stream, chain: Chain
) -> Chain:
    """Each round offers every column the next of its neighbours."""
    rounds = -(-sweeps_a_pass(design, prior) // _SWEEPS_A_SWAP)

    def one_round(number: Array, chain: Chain) -> Chain:
        turn = stream.iteration * rounds + number
        partners = Neighbours(*(take(table, turn % len(table)) for table in neighbours))
        uniform = stream.for_swaps(number, len(chain.beta), chain.beta.dtype)
        return swap(design, response, prior.for_sampling(), chain, partners, uniform)

    return lax.fori_loop(0, rounds, one_round, chain)


def _conditional_move(hyper: Hyperprior, design: SamplerDesign, stream: Stream, chain: Chain) -> Array:
    period = -(-_SWEEPS_A_CONDITIONAL // sweeps_a_pass(design.operator, hyper.spec.prior))

    def move() -> Array:
        randoms = stream.for_move(1, len(chain.z), jnp.ones_like(chain.sigma2))
        return conditional_move(hyper, chain.beta, design.is_real, chain.z, randoms)

    is_due = (stream.iteration >= annealed.SCORING_PASSES) & (stream.iteration % period == 0)
    return lax.cond(is_due, move, lambda: chain.z)


def _after_pass(
    hyper: Hyperprior,
    design: SamplerDesign,
    backward: Array,
    target: Target,
    chain: Chain,
    opening: _Opening,
    passed: Passed,
) -> Chain:
    hyper, operator, response = target.own(hyper), design.operator, target.response
    (_, randoms, proposal), stream = opening, opening.conditions.stream
    if proposal is None:
        chain = chain._replace(beta=passed.beta, image=passed.image)
    else:
        chain = annealed.settle(hyper, operator, response, chain, proposal, passed, randoms, backward, stream.iteration)
    if hyper.spec.sparsity_index is not None and not hyper.holds_noise:
        chain = chain._replace(z=_conditional_move(hyper, design, stream, chain))
    if design.neighbours is not None:
        chain = _swaps(operator, design.neighbours, response, _prior_at(hyper, chain.z), stream, chain)
    if hyper.fits_noise and not hyper.holds_noise:
        sigma2 = (chain.residual_square(operator, response) + 2 * hyper.noise_rate) / randoms.chi_square
        chain = chain._replace(sigma2=jnp.where(jnp.isnan(randoms.chi_square), chain.sigma2, sigma2))
    return chain


def _local_moves(hyper: Hyperprior, design: SamplerDesign, common: Stream, target: Target, chain: Chain) -> Chain:
    """Those made of scalar loops alone, which compile as one kernel."""
    operator, backward = design.operator, common.coin()
    before = functools.partial(_before_pass, hyper, operator, common.iteration, backward)
    opening = each_chain(operator, before, target, chain)
    family, xty = hyper.spec.prior, target.response.xty
    passed = sweep_blocks(design, family, backward, opening.conditions, xty, chain.beta, chain.image)
    return each_chain(operator, functools.partial(_after_pass, hyper, design, backward), target, chain, opening, passed)


def _component_counts(law: Mixture, design: SamplerDesign, stream: Stream, beta: Array) -> Array:
    """Draw the component that gave rise to each coefficient. Zeros all go to the same one."""
    uniform, origin_of_zero = stream.for_labels(len(beta), beta.dtype), law.origin(jnp.zeros((), beta.dtype))

    def count(j: Array, counts: Array) -> Array:
        label = pick(law.origin(take(beta, j)), take(uniform, j))
        return put(counts, label, take(counts, label) + (take(beta, j) != 0))

    zeros = jnp.sum((beta == 0) & design.is_real, dtype=beta.dtype)
    counts = jnp.where(jnp.arange(len(origin_of_zero)) == jnp.argmax(origin_of_zero), zeros, 0)
    return in_turn(len(beta), count, counts, lambda j, counts: (take(beta, j) == 0, counts))


def _global_moves(hyper: Hyperprior, design: SamplerDesign, iteration: Array, target: Target, chain: Chain) -> Chain:
    hyper = target.own(hyper)

    def key() -> Array:
        return jax.random.fold_in(key_from(target.seed[::-1]), iteration)

    if _learns_weights(hyper) and (mixture := (prior := _prior_at(hyper, chain.z)).fixed_components) is not None:
        stream = Stream(target.seed, iteration)
        counts = as_one_kernel(lambda: _component_counts(prior.law(), design, stream, chain.beta), is_plain=True)
        return chain._replace(z=mixture.draw_weights(counts, key()))
    if (factor := design.factor) is None:
        return chain
    period = max(len(factor) ** 2 // _COLLAPSE_COST, 4) // sweeps_a_pass(design.operator, hyper.spec.prior)
    is_due = (iteration >= annealed.SCORING_PASSES) & (iteration % max(period, 2) == 0)
    return lax.cond(
        is_due, lambda: collapsed_move(hyper, design.operator, factor, target.response, chain, key()), lambda: chain
    )


def _snapshot(hyper: Hyperprior, design: Operator, target: Target, chain: Chain) -> Snapshot:
    energy = design.energy(chain.beta, chain.image)
    parameters = _prior_at(target.own(hyper), chain.z).parameters()
    square = target.response.residual_square(chain.beta, energy)
    return Snapshot(chain.beta, chain.sigma2, chain.z, parameters, energy, square)


def most_draws(p: int) -> int:
    """How many draws one call of `run_chain` has room for."""
    return int(np.clip(_RECORD_ENTRIES // p, 8, 1024))


def run_chain(
    design: SamplerDesign, hyper: Hyperprior, seed: Array, span: Span, target: Target, position: Position
) -> tuple[Position, Snapshot]:
    """Advance a chain from `position`. Returns its new position, and `most_draws` rows of snapshots.

    The first four arguments are shared by a batch, and `seed` gives all its chains one direction in each pass. If the
    design's passes are shared, `target` and `position` hold several chains, as does each row of the snapshots.
    """
    operator, is_plain = design.operator, hyper.spec.prior.for_sampling().is_closed_form

    def iterate(iteration: Array, start: Chain) -> Chain:
        chain = as_one_kernel(lambda: _local_moves(hyper, design, Stream(seed, iteration), target, start), is_plain)
        return each_chain(operator, functools.partial(_global_moves, hyper, design, iteration), target, chain)

    def snapshot(chain: Chain) -> Snapshot:
        return each_chain(operator, functools.partial(_snapshot, hyper, operator), target, chain)

    def advance(index: Array, state: tuple[Chain, Snapshot]) -> tuple[Chain, Snapshot]:
        chain, record = state
        first = span.first + index * span.thinning
        chain = lax.fori_loop(first, first + span.thinning, iterate, chain)
        return chain, jax.tree.map(lambda table, row: put(table, index, row), record, snapshot(chain))

    image = as_one_kernel(lambda: each_chain(operator, operator.image_of_draw, position.beta), is_plain=True)
    chain, rows = Chain(*position, image), most_draws(len(operator.diagonal))
    empty = jax.tree.map(lambda leaf: jnp.zeros((rows, *leaf.shape), leaf.dtype), jax.eval_shape(snapshot, chain))
    chain, record = lax.fori_loop(0, span.draws, advance, (chain, empty))
    return Position(*chain[:-1]), record
