"""A Markov chain on (β, σ², θ) whose stationary law is the exact posterior.

An iteration is a sweep of single-site draws that also moves θ, then swaps of near-duplicate columns and a draw of σ².

Drawing θ given β would crawl, since p coefficients pin θ down far more tightly than the data do. So θ′ is proposed
first, and the sweep hands the coordinates to the new prior one at a time, each with its own value summed out. This is
an annealed importance step, accepted with odds exp Σᵢ (F(θ′; tᵢ, dᵢ) − F(θ; tᵢ, dᵢ)). Its reverse visits the
coordinates backwards, so the direction is drawn at random. On an orthogonal design it sums β out entirely.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.estimation.hyperprior import Hyperprior
from vebjax.estimation.likelihood import Fields, log_norms, objective
from vebjax.laws.gaussian import Zero
from vebjax.laws.mixture import Mixture
from vebjax.methods.gibbs.collapsed import redraw
from vebjax.methods.gibbs.randoms import SweepRandoms, draw_randoms
from vebjax.methods.gibbs.swaps import swap
from vebjax.model.operators import Neighbours, Operator, Response
from vebjax.numerics.arrays import Array, choose, key_from, put, take
from vebjax.numerics.kernels import as_one_kernel
from vebjax.numerics.linalg import eliminate, small_cholesky
from vebjax.numerics.pytrees import traced_once
from vebjax.priors.base import Prior

_GROUPS = 128  # the proposal's shape is measured on two coordinates from each of at least so many groups
_CLIMBS = 24  # iterations at the start that take a scoring step towards the bulk of θ's posterior
_PLAIN_PERIOD = 10  # one sweep in so many leaves θ alone, so that β keeps moving even where proposals fail


class SamplerDesign(NamedTuple):
    """The design as each move needs it, or None where that move does not apply."""

    operator: Operator
    neighbours: Neighbours | None
    factor: Array | None


class Span(NamedTuple):
    """From iteration `first` on, record so many `draws`, one after every `thinning` iterations."""

    first: Array
    draws: Array
    thinning: Array


class Chain(NamedTuple):
    beta: Array
    image: Array  # rebuilt at the start of each run, so that rounding cannot build up
    sigma2: Array
    z: Array  # θ in the hyperprior's coordinates; the weights themselves for a grid


class Snapshot(NamedTuple):
    beta: Array
    t: Array
    sigma2: Array
    z: Array
    parameters: dict[str, Array]
    energy: Array
    residual_square: Array


def _is_grid(hyper: Hyperprior) -> bool:
    return bool(hyper.spec.free) and not hyper.walks


def _prior_at(hyper: Hyperprior, z: Array) -> Prior:
    return hyper.spec.with_weights(z) if _is_grid(hyper) else hyper.decode(z)


def _residual_square(design: Operator, response: Response, chain: Chain) -> Array:
    return response.residual_square(chain.beta, design.energy(chain.beta, chain.image))


def _sweep(
    design: Operator, response: Response, prior: Prior, chain: Chain, randoms: SweepRandoms
) -> tuple[Chain, Fields]:
    """Draw each coefficient given the rest. Returns the fields that the draws were made under."""
    law_of, precision = prior.laws(), 1 / chain.sigma2
    d = design.diagonal * precision

    def field(j: Array, others: Array) -> Array:
        return (take(response.xty, j) - others) * precision

    def update(j: Array, others: Array) -> Array:
        return law_of(j).tilt(field(j, others), take(d, j))[1].draw(take(randoms.uniform, j), take(randoms.normal, j))

    def stays_zero(j: Array, others: Array) -> Array:
        return field(j, others) ** 2 < take(bounds, j)

    if has_spike := isinstance(law_of(jnp.zeros((), int)).components[0], Zero):
        bounds = jax.vmap(lambda j, *at: law_of(j).first_part_bound(*at))(jnp.arange(len(d)), randoms.uniform, d)
        bounds = jnp.where(chain.beta == 0, bounds, 0)
    swept = design.sweep(update, chain.beta, chain.image, randoms.backward, stays_zero if has_spike else None)
    return chain._replace(beta=swept.beta, image=swept.image), Fields.of((response.xty - swept.others) * precision, d)


def _scores(hyper: Hyperprior, z: Array, index: Array, fields: Fields) -> Array:
    return jax.jacfwd(lambda z: log_norms(hyper.decode(z).for_sampling(), index, fields))(z).T


def _products(scores: Array) -> Array:
    """scores·scoresᵀ, without the library call that a matrix product would put in the kernel."""
    return jnp.sum(scores[:, None] * scores, axis=2)


@traced_once
def _metric(hyper: Hyperprior, design: Operator, response: Response, chain: Chain) -> Array:
    """Roughly the information that a sweep's fields hold about z.

    Steps must follow it, because posteriors of θ lie along narrow, curved ridges. It is measured on fields made up
    from β: the largest of each group of coordinates, and one to stand for the others.
    """
    p = len(chain.beta)
    size = min(max(p // _GROUPS, 1), 16)
    index, counts = jnp.arange(p), jnp.ones(p, chain.beta.dtype)
    if size > 2:
        first = jnp.arange(p // size) * size
        largest = jnp.argmax((chain.beta**2 * design.diagonal)[: len(first) * size].reshape(-1, size), axis=1)
        index = jnp.concatenate([first + largest, first + (largest == 0)])
        counts = jnp.repeat(jnp.asarray([1, size - 1], chain.beta.dtype), len(first))
    d = design.diagonal[index] / chain.sigma2
    jitter = np.random.default_rng(0).standard_normal(len(index)).astype(d.dtype)
    scores = _scores(hyper, chain.z, index, Fields.of(d * chain.beta[index] + jnp.sqrt(d) * jitter, d))
    metric = _products(scores * jnp.sqrt(counts)) + jnp.diag(0.2 / hyper.widths() ** 2)
    return metric.at[-1, -1].add(2 * response.n) if hyper.holds_noise else metric


def _sweep_and_move(
    hyper: Hyperprior, design: Operator, response: Response, chain: Chain, randoms: SweepRandoms, iteration: Array
) -> Chain:
    climbs = iteration < _CLIMBS
    is_plain = climbs | (iteration % _PLAIN_PERIOD == 0)
    length = jnp.where(is_plain, 0, 1.7 / len(chain.z) ** 0.5 * jnp.exp(randoms.stretch - 0.7))
    metric = _metric(hyper, design, response, chain)
    root = small_cholesky(metric)
    step = eliminate(metric, root @ randoms.step * length)[0]
    z = chain.z + step
    old, new = hyper.decode(chain.z), hyper.decode(z)
    sigma2 = hyper.noise_variance(z) if hyper.holds_noise else chain.sigma2
    # A σ that is tied to θ changes before a forward sweep, and so after a backward one.
    during = chain._replace(sigma2=jnp.where(randoms.backward, chain.sigma2, sigma2))
    swept, fields = _sweep(design, response, new.for_sampling(), during, randoms)
    proposed = swept._replace(sigma2=sigma2, z=z)

    gain = objective(new.for_sampling(), fields) - objective(old.for_sampling(), fields)
    gain += hyper.log_density(z) - hyper.log_density(chain.z)
    if hyper.holds_noise:
        residual = response._replace(yty=_residual_square(design, response, choose(randoms.backward, proposed, chain)))
        gain += residual.null_log_likelihood(sigma2) - residual.null_log_likelihood(chain.sigma2)
    back = small_cholesky(_metric(hyper, design, response, proposed))
    gain += jnp.log(jnp.diagonal(back) / jnp.diagonal(root)).sum()
    gain += (jnp.sum(randoms.step**2) - jnp.sum(jnp.sum(step[:, None] * back, axis=0) ** 2) / length**2) / 2
    chain = choose(is_plain | ((randoms.log_uniform < gain) & jnp.isfinite(gain)), proposed, chain)

    def maximize_in_box() -> Chain:
        scores = _scores(hyper, chain.z, jnp.arange(len(chain.beta)), fields)
        score = scores.sum(1) + jax.grad(hyper.log_density)(chain.z)
        if hyper.holds_noise:
            score = score.at[-1].add(_residual_square(design, response, chain) / chain.sigma2 - response.n)
        stride = jnp.nan_to_num(eliminate(metric + _products(scores), 1.5 * score)[0])
        z = hyper.clip(chain.z + stride / jnp.maximum(jnp.max(abs(stride) / hyper.widths()), 1))
        return chain._replace(z=z, sigma2=hyper.noise_variance(z) if hyper.holds_noise else chain.sigma2)

    return lax.cond(climbs, maximize_in_box, lambda: chain)


def _draw_weights(prior: Any, beta: Array, key: Array) -> Array:
    """A grid has too many weights for a random walk. Given each coefficient's component they are Dirichlet."""
    return prior.fixed_components.draw_weights(prior.map(Mixture.origin, beta), key)


def _local_moves(
    hyper: Hyperprior, design: SamplerDesign, response: Response, chain: Chain, seed: Array, iteration: Array
) -> Chain:
    operator, size = design.operator, len(chain.z) if hyper.walks else 0
    randoms = draw_randoms(seed, iteration, len(chain.beta), size, response.n + 2 * hyper.noise_shape)
    if hyper.walks:
        chain = _sweep_and_move(hyper, operator, response, chain, randoms, iteration)
    else:
        chain = _sweep(operator, response, _prior_at(hyper, chain.z).for_sampling(), chain, randoms)[0]
    if design.neighbours is not None:
        prior = _prior_at(hyper, chain.z).for_sampling()
        partners = Neighbours(*(take(table, iteration % len(table)) for table in design.neighbours))
        beta, image = swap(operator, response.xty, chain.sigma2, prior, chain.beta, chain.image, partners, randoms.swap)
        chain = chain._replace(beta=beta, image=image)
    if hyper.fits_noise and not hyper.holds_noise:
        sigma2 = (_residual_square(operator, response, chain) + 2 * hyper.noise_rate) / randoms.chi_square
        chain = chain._replace(sigma2=jnp.where(jnp.isnan(randoms.chi_square), chain.sigma2, sigma2))
    return chain


def _iterate(
    hyper: Hyperprior, design: SamplerDesign, response: Response, seed: Array, iteration: Array, start: Chain
) -> Chain:
    is_plain = hyper.spec.prior.for_sampling().is_closed_form
    chain = as_one_kernel(lambda: _local_moves(hyper, design, response, start, seed, iteration), is_plain)

    def key() -> Array:
        return jax.random.fold_in(key_from(seed[::-1]), iteration)

    def collapse() -> Chain:
        beta, sigma2, z = redraw(hyper, design.factor, response, chain.beta, chain.sigma2, chain.z, key())
        return Chain(beta, design.operator.image_of_draw(beta), sigma2, z)

    if _is_grid(hyper):
        return chain._replace(z=_draw_weights(_prior_at(hyper, chain.z), chain.beta, key()))
    if design.factor is None:
        return chain
    period = max(len(design.factor) ** 2 // 1000, 4)  # about what a collapsed move costs, in sweeps
    return lax.cond((iteration >= _CLIMBS) & (iteration % period == 0), collapse, lambda: chain)


def _record(hyper: Hyperprior, design: Operator, response: Response, chain: Chain) -> Snapshot:
    t = (response.xty - design.product(chain.image) + design.diagonal * chain.beta) / chain.sigma2
    energy, parameters = design.energy(chain.beta, chain.image), _prior_at(hyper, chain.z).parameters()
    return Snapshot(
        chain.beta, t, chain.sigma2, chain.z, parameters, energy, response.residual_square(chain.beta, energy)
    )


def most_draws(p: int) -> int:
    """How many draws one call of `run_chain` has room for."""
    return int(np.clip(2**16 // p, 4, 1024))


def run_chain(
    design: SamplerDesign, hyper: Hyperprior, span: Span, response: Response, chain: Chain, seed: Array
) -> tuple[Chain, Snapshot]:
    iterate = functools.partial(_iterate, hyper, design, response, seed)

    def advance(index: Array, state: tuple[Chain, Snapshot]) -> tuple[Chain, Snapshot]:
        first = span.first + index * span.thinning
        chain = lax.fori_loop(first, first + span.thinning, iterate, state[0])
        draw = _record(hyper, design.operator, response, chain)
        return chain, jax.tree.map(lambda table, one: put(table, index, one), state[1], draw)

    chain = chain._replace(image=design.operator.image_of_draw(chain.beta))
    shapes = jax.eval_shape(_record, hyper, design.operator, response, chain)
    empty = jax.tree.map(lambda leaf: jnp.zeros((most_draws(len(chain.beta)), *leaf.shape), leaf.dtype), shapes)
    chain, draws = lax.fori_loop(0, span.draws, advance, (chain, empty))
    return chain._replace(image=None), draws
