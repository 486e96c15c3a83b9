"""A sweep that also moves θ.

Drawing θ given β would crawl, since p coefficients pin θ down far more tightly than the data do. So θ′ is proposed
first, and the sweep hands the coordinates to the new prior one at a time, each with its own value summed out. This is
an annealed importance step, accepted with odds exp Σᵢ (F(θ′; tᵢ, dᵢ) − F(θ; tᵢ, dᵢ)). Its reverse visits the
coordinates backwards, so the direction is drawn at random. On an orthogonal design it sums β out entirely.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.estimation.hyperprior import Hyperprior
from vebjax.estimation.likelihood import Fields, log_norms, objective
from vebjax.methods.gibbs.randoms import SweepRandoms
from vebjax.methods.gibbs.state import Chain
from vebjax.methods.gibbs.sweep import sweep
from vebjax.model.operators import Operator, Response
from vebjax.numerics.arrays import Array, choose
from vebjax.numerics.linalg import eliminate, small_cholesky
from vebjax.numerics.pytrees import traced_once

SCORING_SWEEPS = 24  # at the start of warm-up, which take a scoring step towards the bulk of θ's posterior
_OVER_RELAXATION = 1.5  # of that step, since β lags behind θ
_PLAIN_PERIOD = 10  # one sweep in so many leaves θ alone, so that β keeps moving even where proposals fail
_STEP_LENGTH = 1.7  # over √k, in SDs under the metric; each step is stretched by a random factor from ½ to 1.35
_HYPERPRIOR_INFORMATION = 0.2  # for each coordinate, which keeps steps finite where the likelihood is flat
_GROUPS, _LARGEST_GROUP = 128, 16  # the metric is measured on two coordinates from each of at least so many groups


def _scores(hyper: Hyperprior, z: Array, index: Array, fields: Fields) -> Array:
    """(k, coordinates): the slope of each F in z."""
    return jax.jacfwd(lambda z: log_norms(hyper.decode(z).for_sampling(), index, fields))(z).T


def _products(scores: Array) -> Array:
    """scores·scoresᵀ, without the library call that a matrix product would put in the kernel."""
    return jnp.sum(scores[:, None] * scores, axis=2)


def _representatives(design: Operator, beta: Array) -> tuple[Array, Array]:
    """Coordinates, and how many each stands for: the largest of each group, and one for the others."""
    p = len(beta)
    size = min(max(p // _GROUPS, 1), _LARGEST_GROUP)
    if size <= 2:
        return jnp.arange(p), jnp.ones(p, beta.dtype)
    first = jnp.arange(p // size) * size
    strength = (beta**2 * design.diagonal)[: len(first) * size].reshape(-1, size)
    largest = jnp.argmax(strength, axis=1)
    index = jnp.concatenate([first + largest, first + (largest == 0)])
    return index, jnp.repeat(jnp.asarray([1, size - 1], beta.dtype), len(first))


@traced_once
def _metric(hyper: Hyperprior, design: Operator, response: Response, chain: Chain) -> Array:
    """Roughly the information that a sweep's fields hold about z, measured on fields made up from β.

    Steps must follow it, because posteriors of θ lie along narrow, curved ridges.
    """
    index, counts = _representatives(design, chain.beta)
    d = design.diagonal[index] / chain.sigma2
    jitter = np.random.default_rng(0).standard_normal(len(index)).astype(d.dtype)
    scores = _scores(hyper, chain.z, index, Fields.of(d * chain.beta[index] + jnp.sqrt(d) * jitter, d))
    metric = _products(scores * jnp.sqrt(counts)) + jnp.diag(_HYPERPRIOR_INFORMATION / hyper.widths() ** 2)
    return metric.at[-1, -1].add(2 * response.n) if hyper.holds_noise else metric


def _moved_to(hyper: Hyperprior, chain: Chain, z: Array) -> Chain:
    return chain._replace(z=z, sigma2=hyper.noise_variance(z) if hyper.holds_noise else chain.sigma2)


def _scoring_step(
    hyper: Hyperprior, design: Operator, response: Response, chain: Chain, fields: Fields, metric: Array
) -> Chain:
    scores = _scores(hyper, chain.z, jnp.arange(len(chain.beta)), fields)
    score = scores.sum(1) + jax.grad(hyper.log_density)(chain.z)
    if hyper.holds_noise:
        score = score.at[-1].add(chain.residual_square(design, response) / chain.sigma2 - response.n)
    stride = jnp.nan_to_num(eliminate(metric + _products(scores), _OVER_RELAXATION * score)[0])
    excess = jnp.maximum(jnp.max(abs(stride) / hyper.widths()), 1)
    return _moved_to(hyper, chain, hyper.clip(chain.z + stride / excess))


def sweep_and_move(
    hyper: Hyperprior, design: Operator, response: Response, chain: Chain, randoms: SweepRandoms, iteration: Array
) -> Chain:
    """One Metropolis–Hastings step on (β, θ), or early in warm-up a plain sweep and a scoring step."""
    is_scoring = iteration < SCORING_SWEEPS
    is_plain = is_scoring | (iteration % _PLAIN_PERIOD == 0)

    length = jnp.where(is_plain, 0, _STEP_LENGTH / len(chain.z) ** 0.5 * jnp.exp(randoms.stretch - 0.7))
    metric = _metric(hyper, design, response, chain)
    root = small_cholesky(metric)
    step, _ = eliminate(metric, root @ randoms.step * length)
    moved = _moved_to(hyper, chain, chain.z + step)
    old_prior, new_prior = hyper.decode(chain.z).for_sampling(), hyper.decode(moved.z).for_sampling()

    # A σ that is part of θ changes before a forward sweep, and so after a backward one.
    during = chain._replace(sigma2=jnp.where(randoms.backward, chain.sigma2, moved.sigma2))
    swept, fields = sweep(design, response, new_prior, during, randoms)
    proposed = swept._replace(sigma2=moved.sigma2, z=moved.z)

    log_odds = objective(new_prior, fields) - objective(old_prior, fields)
    log_odds += hyper.log_density(moved.z) - hyper.log_density(chain.z)
    if hyper.holds_noise:
        residual = response._replace(yty=choose(randoms.backward, proposed, chain).residual_square(design, response))
        log_odds += residual.null_log_likelihood(moved.sigma2) - residual.null_log_likelihood(chain.sigma2)
    # The metric differs at the two ends, so the proposal is not symmetric.
    root_back = small_cholesky(_metric(hyper, design, response, proposed))
    square_back = jnp.sum(jnp.sum(step[:, None] * root_back, axis=0) ** 2) / length**2
    log_odds += jnp.log(jnp.diagonal(root_back) / jnp.diagonal(root)).sum()
    log_odds += (jnp.sum(randoms.step**2) - square_back) / 2

    is_accepted = is_plain | ((randoms.log_uniform < log_odds) & jnp.isfinite(log_odds))
    chain = choose(is_accepted, proposed, chain)
    return lax.cond(is_scoring, lambda: _scoring_step(hyper, design, response, chain, fields, metric), lambda: chain)
