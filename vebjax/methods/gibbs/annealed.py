"""Steps of θ, made during a pass.

Drawing θ given β would crawl, since p coefficients pin θ down far more tightly than the data do. So θ′ is proposed
first, and each block's sweeps lead it there by equal stages. A sweep hands the coordinates to the next prior one at a
time, each with its own value summed out. This is an annealed importance step (Neal 2001), accepted with odds
exp Σ (F(θₛ; tⱼ, dⱼ) − F(θₛ₋₁; tⱼ, dⱼ)) over all draws. Its reverse visits the coordinates backwards, so the direction
is drawn at random. On an orthogonal design it sums β out entirely.

With many small effects the data hardly tell their number from their size, and the non-zero share must travel far
along that ridge. So its steps are lengthened, and keep their direction until one is refused (Gustafson 1998).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.estimation.hyperprior import Hyperprior
from vebjax.estimation.likelihood import Fields, log_norms
from vebjax.methods.gibbs.randoms import MoveRandoms
from vebjax.methods.gibbs.state import Chain
from vebjax.methods.gibbs.sweep import Passed
from vebjax.model.operators import Operator, Response
from vebjax.numerics.arrays import Array, choose
from vebjax.numerics.linalg import eliminate, small_cholesky
from vebjax.numerics.pytrees import traced_once

SCORING_PASSES = 14  # at the start of warm-up, which take a scoring step towards the bulk of θ's posterior
TUNED_AFTER = 36  # passes, until which the share's stride is tuned
_ACCEPTANCE = 0.5  # its aim. A refusal wastes a pass, so this is higher than suits θ alone
_TUNING_RATE, _STRIDE_LIMITS = 0.6, (0.7, 8.0)
_SCORING_FACTORS = 1.5, 6.0, 24.0, 96.0  # of that step; even the least overshoots, since β lags behind θ
_PLAIN_PERIOD = 16  # one pass in so many leaves θ alone, so that β keeps moving even where proposals fail
_STEP_LENGTH = 1.2  # over √k, in SDs under the metric; each step is stretched by a random factor from ½ to 1.35
_HYPERPRIOR_INFORMATION = 0.2  # for each coordinate, which keeps steps finite where the likelihood is flat
_GROUPS, _LARGEST_GROUP = 128, 16  # the metric is measured on two coordinates from each of at least so many groups


class Proposal(NamedTuple):
    step: Array  # of z
    length: Array  # in SDs under the metric; 0 in a pass that leaves θ alone
    metric: Array
    log_density: Array  # of the step, up to a constant


def _scores(hyper: Hyperprior, z: Array, index: Array, fields: Fields) -> Array:
    """(k, coordinates): the slope of each F in z."""
    return jax.jacfwd(lambda z: log_norms(hyper.decode(z).for_sampling(), index, fields))(z).T


def information(hyper: Hyperprior, scores: Array) -> Array:
    """From scores, (k, coordinates), without the library call that a matrix product would put in the kernel."""
    return jnp.sum(scores[:, None] * scores, axis=2) + jnp.diag(_HYPERPRIOR_INFORMATION / hyper.widths() ** 2)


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
    metric = information(hyper, scores * jnp.sqrt(counts))
    return metric.at[-1, -1].add(2 * response.n) if hyper.holds_noise else metric


def _moved_to(hyper: Hyperprior, chain: Chain, z: Array) -> Chain:
    return chain._replace(z=z, sigma2=hyper.noise_variance(z) if hyper.holds_noise else chain.sigma2)


def _scoring_step(
    hyper: Hyperprior, design: Operator, response: Response, chain: Chain, fields: Fields, metric: Array
) -> Chain:
    """Scores overstate the information where the prior is far too narrow, so longer steps are tried too."""
    columns, square = jnp.arange(len(chain.beta)), chain.residual_square(design, response)

    def beside_fields(z: Array) -> Array:
        noise = response._replace(yty=square).null_log_likelihood(hyper.noise_variance(z)) if hyper.holds_noise else 0
        return hyper.log_density(z) + noise

    scores = _scores(hyper, chain.z, columns, fields)
    score = scores.sum(1) + jax.grad(beside_fields)(chain.z)
    stride = jnp.nan_to_num(eliminate(metric + information(hyper, scores), score)[0])

    def attempt(factor: Array) -> tuple[Array, Array]:
        z = hyper.clip(chain.z + factor * stride / jnp.maximum(factor * jnp.max(abs(stride) / hyper.widths()), 1))
        return z, log_norms(hyper.decode(z).for_sampling(), columns, fields).sum() + beside_fields(z)

    points, heights = lax.map(attempt, jnp.asarray(_SCORING_FACTORS, stride.dtype))
    return _moved_to(hyper, chain, points[jnp.argmax(jnp.nan_to_num(heights, nan=-jnp.inf))])


def _stretched(hyper: Hyperprior, metric: Array, step: Array, factor: Array) -> Array:
    """The step with the share's part multiplied by `factor`, and the other coordinates following along the ridge."""
    if (share := hyper.spec.sparsity_index) is None:
        return step
    ridge, _ = eliminate(metric, jnp.zeros_like(step).at[share].set(1))
    return step + (factor - 1) * step[share] * ridge / ridge[share]


def log_step_density(root: Array, step: Array, length: Array | float = 1.0) -> Array:
    """Up to a constant, under the normal law of precision root·rootᵀ/length²."""
    square = jnp.sum(jnp.sum(step[:, None] * root, axis=0) ** 2) / length**2
    return jnp.log(jnp.diagonal(root)).sum() - square / 2


def propose(
    hyper: Hyperprior, design: Operator, response: Response, chain: Chain, randoms: MoveRandoms, iteration: Array
) -> Proposal:
    is_plain = (iteration < SCORING_PASSES) | (iteration % _PLAIN_PERIOD == 0)
    length = jnp.where(is_plain, 0, _STEP_LENGTH / len(chain.z) ** 0.5 * jnp.exp(randoms.stretch - 0.7))
    metric = _metric(hyper, design, response, chain)
    root = small_cholesky(metric)
    step, _ = eliminate(metric, jnp.sum(root * randoms.step, axis=1) * length)
    if (share := hyper.spec.sparsity_index) is not None:
        step = jnp.where(step[share] * chain.heading < 0, -step, step)
    return Proposal(
        _stretched(hyper, metric, step, abs(chain.heading)), length, metric, log_step_density(root, step, length)
    )


def path_of(hyper: Hyperprior, chain: Chain, proposal: Proposal, stages: int) -> dict[str, Array]:
    """The free parameters at the start, and after each stage."""
    points = chain.z + jnp.linspace(0, 1, stages + 1, dtype=chain.z.dtype)[:, None] * proposal.step
    parameters = jax.vmap(lambda z: hyper.decode(z).parameters())(points)
    return {name: parameters[name] for name in hyper.spec.free}


def noise_during(hyper: Hyperprior, chain: Chain, proposal: Proposal, backward: Array) -> Array:
    """A σ that is part of θ changes before a forward pass, and so after a backward one."""
    return jnp.where(backward, chain.sigma2, _moved_to(hyper, chain, chain.z + proposal.step).sigma2)


def settle(
    hyper: Hyperprior,
    design: Operator,
    response: Response,
    chain: Chain,
    proposal: Proposal,
    passed: Passed,
    randoms: MoveRandoms,
    backward: Array,
    iteration: Array,
) -> Chain:
    """The Metropolis–Hastings test of a pass, or early in warm-up a scoring step."""
    proposed = _moved_to(hyper, chain._replace(beta=passed.beta, image=passed.image), chain.z + proposal.step)
    log_odds = passed.log_ratio + hyper.log_density(proposed.z) - hyper.log_density(chain.z)
    if hyper.holds_noise:
        residual = response._replace(yty=choose(backward, proposed, chain).residual_square(design, response))
        log_odds += residual.null_log_likelihood(proposed.sigma2) - residual.null_log_likelihood(chain.sigma2)
    # The metric differs at the two ends, so the proposal is not symmetric.
    metric_back = _metric(hyper, design, response, proposed)
    step_back = _stretched(hyper, metric_back, proposal.step, 1 / abs(chain.heading))
    log_odds += log_step_density(small_cholesky(metric_back), step_back, proposal.length) - proposal.log_density

    is_accepted = (proposal.length == 0) | ((randoms.log_uniform < log_odds) & jnp.isfinite(log_odds))
    chain = choose(is_accepted, proposed, chain._replace(heading=-chain.heading))
    chance = jnp.nan_to_num(jnp.exp(jnp.minimum(log_odds, 0)))
    is_tuning = (iteration < TUNED_AFTER) & (proposal.length > 0)
    stride = jnp.clip(abs(chain.heading) * jnp.exp(_TUNING_RATE * (chance - _ACCEPTANCE)), *_STRIDE_LIMITS)
    chain = chain._replace(heading=jnp.where(is_tuning, jnp.sign(chain.heading) * stride, chain.heading))

    def score() -> Chain:
        fields = Fields.of(passed.t, design.diagonal / chain.sigma2)
        return _scoring_step(hyper, design, response, chain, fields, proposal.metric)

    return lax.cond(iteration < SCORING_PASSES, score, lambda: chain)
