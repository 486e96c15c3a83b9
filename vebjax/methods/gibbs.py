"""A Markov chain on (β, σ², θ) whose stationary law is the exact posterior.

An iteration is a sweep of single-site draws, swaps between near-duplicate columns, a draw of σ², and a move of θ.

Drawing θ given β would crawl, since p coefficients pin θ down far more tightly than the data do. So the move proposes
θ′ and sweeps again, handing the coordinates to the new prior one at a time, each with its own value summed out. This
is an annealed importance step, accepted with odds exp Σᵢ (F(θ′; tᵢ, dᵢ) − F(θ; tᵢ, dᵢ)). Its reverse visits the
coordinates backwards, so the direction is drawn at random. On an orthogonal design it sums β out entirely.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.data.operators import Neighbours, Operator, Response, Swept
from vebjax.laws.mixture import Mixture
from vebjax.methods.hyperprior import Hyperprior
from vebjax.methods.likelihood import Fields, log_norms, objective
from vebjax.numerics.arrays import Array, choose, put, rows, take
from vebjax.priors.base import Prior, noise
from vebjax.priors.sketch import Sketch

_SWAP_SIZE = 2.0  # squared standard errors; single-site draws already move smaller differences


class Chain(NamedTuple):
    beta: Array
    image: Array  # rebuilt at the start of each run, so that rounding cannot build up
    sigma2: Array
    z: Array  # θ in the hyperprior's coordinates; the weights themselves for a grid


class Dice(NamedTuple):
    """The few random numbers of each iteration that do not scale with p, along the first axis."""

    chi_square: Array
    step: Array
    log_uniform: Array
    backward: Array
    neighbour: Array


class Draw(NamedTuple):
    beta: Array
    t: Array
    sigma2: Array
    z: Array
    parameters: dict[str, Array]
    energy: Array
    residual_square: Array


def _is_grid(hyper: Hyperprior) -> bool:
    return bool(hyper.search.free) and not hyper.walks


def prior_at(hyper: Hyperprior, z: Array) -> Prior:
    return hyper.search.prior.replace(weights=z) if _is_grid(hyper) else hyper.decode(z)


def _sweep(design: Operator, response: Response, prior: Prior, chain: Chain, randoms: tuple, backward: Array) -> Swept:
    law_of, precision = prior.laws(), 1 / chain.sigma2
    uniform, normal = randoms

    def update(j: Array, others: Array) -> Array:
        tilted = law_of(j).tilt((take(response.xty, j) - others) * precision, take(design.diagonal, j) * precision)[1]
        return tilted.draw(take(uniform, j), take(normal, j))

    return design.sweep(update, chain.beta, chain.image, backward)


def _swap(design: Operator, response: Response, prior: Prior, chain: Chain, pairs: Neighbours, uniform: Array) -> Chain:
    """Offer each column to exchange effects with its partner, with signs flipped where they correlate negatively."""
    size, law_of = len(chain.beta), prior.laws()

    def proposal(beta: Array, j: Array) -> tuple[Array, Array, Array]:
        k, sign = take(pairs.index, j), jnp.where(take(pairs.cross, j) < 0, -1, 1)
        return k, sign * take(beta, k), sign * take(beta, j)

    def is_minor(beta: Array, j: Array) -> Array:
        k, new_j, _ = proposal(beta, j)
        return (k == j) | ((new_j - take(beta, j)) ** 2 * take(design.diagonal, j) < _SWAP_SIZE * chain.sigma2)

    def to_next_offer(state: tuple) -> tuple:
        j, beta, image = state
        j = lax.while_loop(lambda j: (j < size - 1) & is_minor(beta, j), lambda j: j + 1, j)
        k, new_j, new_k = proposal(beta, j)
        moves = [(j, take(beta, j), new_j), (k, take(beta, k), new_k)]
        gain = -(new_j - moves[0][1]) * (new_k - moves[1][1]) * take(pairs.cross, j) / chain.sigma2
        for i, old, new in moves:
            pull = take(response.xty, i) - design.entry(image, i) - (new - old) * take(design.diagonal, i) / 2
            gain += (new - old) * pull / chain.sigma2
            if not prior.IS_SYMMETRIC:
                gain += law_of(i).log_prob(new) - law_of(i).log_prob(old)
        accepted = (jnp.log(take(uniform, j)) < gain) & ~is_minor(beta, j)
        values = jnp.where(accepted, jnp.stack([new_j, new_k]), jnp.stack([moves[0][1], moves[1][1]]))
        changes = jnp.where(accepted, jnp.stack([new - old for _, old, new in moves]), 0)
        values, changes = lax.optimization_barrier((values, changes))
        image = design.add(design.add(image, j, changes[0]), k, changes[1])
        return j + 1, put(put(beta, j, values[0]), k, values[1]), image

    start = jnp.zeros((), jnp.int32), chain.beta, chain.image
    _, beta, image = lax.while_loop(lambda state: state[0] < size, to_next_offer, start)
    return chain._replace(beta=beta, image=image)


def _residual_square(design: Operator, response: Response, chain: Chain) -> Array:
    return response.residual_square(chain.beta, design.energy(chain.beta, chain.image))


def _move_theta(
    hyper: Hyperprior, design: Operator, response: Response, chain: Chain, dice: Dice, randoms: tuple
) -> Chain:
    z = chain.z + dice.step
    old, new = hyper.decode(chain.z), hyper.decode(z)
    sigma2 = new.sigma**2 if hyper.is_tied else chain.sigma2  # type: ignore[attr-defined]
    # A σ that is tied to θ changes before a forward sweep, and so after a backward one.
    during = jnp.where(dice.backward, chain.sigma2, sigma2)
    beta, image, others = _sweep(
        design, response, new.for_sampling(), chain._replace(sigma2=during), randoms, dice.backward
    )
    proposed, fields = (
        Chain(beta, image, sigma2, z),
        Fields.of((response.xty - others) / during, design.diagonal / during),
    )
    gain = objective(new.for_sampling(), fields) - objective(old.for_sampling(), fields)
    gain += hyper.log_density(z) - hyper.log_density(chain.z)
    if hyper.is_tied:
        residual = response._replace(yty=_residual_square(design, response, choose(dice.backward, proposed, chain)))
        gain += residual.null_log_likelihood(sigma2) - residual.null_log_likelihood(chain.sigma2)
    return choose((dice.log_uniform < gain) & jnp.isfinite(gain), proposed, chain)


def _draw_weights(prior: Prior, beta: Array, uniform: Array, key: Array) -> Array:
    """A grid has too many weights for a random walk. Given each coefficient's component they are Dirichlet."""
    below = jnp.cumsum(prior.map(Mixture.origin, beta), axis=1)[:, :-1]
    counts = jnp.bincount(jnp.sum(below <= uniform[:, None], axis=1), length=prior.cost)
    return jnp.maximum(jax.random.dirichlet(key, counts + 1 / prior.cost, dtype=beta.dtype), 1e-30)


def _iterate(
    hyper: Hyperprior,
    design: Operator,
    neighbours: Neighbours,
    response: Response,
    chain: Chain,
    dice: Dice,
    key: Array,
) -> Chain:
    uniforms, normals = noise(key, (2, len(chain.beta)), chain.beta.dtype)
    spare = jax.random.uniform(jax.random.fold_in(key, 2), chain.beta.shape, chain.beta.dtype)
    prior = prior_at(hyper, chain.z).for_sampling()
    beta, image, _ = _sweep(design, response, prior, chain, (uniforms[0], normals[0]), False)
    pairs = jax.tree.map(lambda table: take(table, dice.neighbour), neighbours)
    chain = _swap(design, response, prior, chain._replace(beta=beta, image=image), pairs, spare)
    if hyper.fits_noise and not hyper.is_tied:
        chain = chain._replace(
            sigma2=(_residual_square(design, response, chain) + 2 * hyper.noise_rate) / dice.chi_square
        )
    if _is_grid(hyper):
        return chain._replace(z=_draw_weights(prior, chain.beta, uniforms[1], jax.random.fold_in(key, 3)))
    if hyper.walks:
        return _move_theta(hyper, design, response, chain, dice, (uniforms[1], normals[1]))
    return chain


def _record(hyper: Hyperprior, design: Operator, response: Response, chain: Chain) -> Draw:
    t = (response.xty - design.product(chain.image) + design.diagonal * chain.beta) / chain.sigma2
    energy, parameters = design.energy(chain.beta, chain.image), prior_at(hyper, chain.z).parameters()
    return Draw(chain.beta, t, chain.sigma2, chain.z, parameters, energy, response.residual_square(chain.beta, energy))


def run_chain(
    design: Operator,
    neighbours: Neighbours,
    hyper: Hyperprior,
    response: Response,
    chain: Chain,
    dice: Dice,
    seed: Array,
    count: Array,
) -> tuple[Chain, Draw, tuple[Array, Array]]:
    """Run `count` iterations, and record each. Also returns the last one's score and information for θ."""
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")

    def advance(index: Array, state: tuple[Chain, Draw]) -> tuple[Chain, Draw]:
        own = jax.tree.map(lambda column: take(column, index), dice)
        chain = _iterate(hyper, design, neighbours, response, state[0], own, jax.random.fold_in(key, index))
        return chain, jax.tree.map(
            lambda all, one: put(all, index, one), state[1], _record(hyper, design, response, chain)
        )

    chain = chain._replace(image=design.image(chain.beta))
    shapes = jax.eval_shape(_record, hyper, design, response, chain)
    empty = jax.tree.map(lambda leaf: jnp.zeros((len(dice.step), *leaf.shape), leaf.dtype), shapes)
    chain, draws = lax.fori_loop(0, count, advance, (chain, empty))
    return chain._replace(image=None), draws, _local_geometry(hyper, design, response, chain)


def _local_geometry(hyper: Hyperprior, design: Operator, response: Response, chain: Chain) -> tuple[Array, Array]:
    size, last = len(chain.z), _record(hyper, design, response, chain)
    t = last.t
    if not hyper.walks:
        return jnp.zeros_like(chain.z), jnp.eye(size, dtype=t.dtype)
    fields, index = Fields.of(t, design.diagonal / chain.sigma2), jnp.arange(len(t))
    scores = jax.jacfwd(lambda z: log_norms(hyper.decode(z).for_sampling(), index, fields))(chain.z)
    score, information = scores.sum(0) + jax.grad(hyper.log_density)(chain.z), scores.T @ scores
    if hyper.is_tied:
        score = score.at[-1].add(last.residual_square / chain.sigma2 - response.n)
        information = information.at[-1, -1].add(2 * response.n)
    return score, information + jnp.diag(0.3 / hyper.widths() ** 2)


class Start(NamedTuple):
    parameters: dict[str, Array]
    z: Array
    lower: Array
    upper: Array
    widths: Array


def first_point(hyper: Hyperprior, fields: Fields) -> Start:
    """Where chains begin: the user's values, or the best of the family's starts. Also the box that z must keep to."""
    prior = hyper.search.prior
    if hyper.search.is_global:
        starts = prior.starts(Sketch(*fields)).parameters()
        values = lax.map(lambda start: objective(prior.replace(**start).for_sampling(), fields), starts)
        prior = prior.replace(**rows(starts, jnp.nanargmax(values)))
    if _is_grid(hyper):
        z = 0.9 * prior.parameters()["weights"] + 0.1 / prior.cost
        return Start(prior.parameters(), z, 0 * z, z**0, z**0)
    hyper = dataclasses.replace(hyper, search=hyper.search.starting_at(prior))
    return Start(prior.parameters(), hyper.encode(prior), *hyper.limits(), hyper.widths())
