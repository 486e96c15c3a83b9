"""A move with every coefficient summed out at once, for designs of low rank on which sweeps crawl.

When p ≫ n, or columns are collinear, the other coefficients say far more about each one than the data do. But under a
mixture of normals, y is normal given each coefficient's component, with a covariance of the design's rank. The move
holds fixed a uniform number for each coefficient, from which the weights pick its component. So θ can change how many
effects are non-zero, along with their size. All of β is then drawn anew.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve

from vebjax.estimation.hyperprior import Hyperprior
from vebjax.laws.gaussian import Atom, Gaussian
from vebjax.laws.mixture import Mixture, pick
from vebjax.methods.gibbs.state import Chain
from vebjax.model.operators import Operator, Response
from vebjax.numerics.arrays import Array, choose, divide
from vebjax.priors.base import Prior

_STEPS = 4  # of a random walk on (θ, σ²)
# SDs of a step on the log or logit scale. The data fix the prior's whole variance far better than its shape.
_SHAPE_STEP, _SIZE_STEP, _NOISE_STEP = 1.2, 0.2, 0.7


class _Point(NamedTuple):
    """A value of (θ, σ²), with each coefficient's normal component, and the factor of y's covariance."""

    log_posterior: Array
    z: Array
    sigma2: Array
    means: Array
    variances: Array
    cholesky: Array


def is_normal_mixture(prior: Prior) -> bool:
    kinds: list[type] = []
    if prior.coefficients is None:
        jax.eval_shape(lambda own: kinds.extend(map(type, own.for_sampling().law().components)), prior)
    return bool(kinds) and all(issubclass(kind, Gaussian | Atom) for kind in kinds)


def _components(prior: Prior) -> Array:
    """Rows of weights, means and variances."""
    law = prior.for_sampling().law()
    columns = [
        jnp.stack(jnp.broadcast_arrays(jnp.atleast_1d(weight), component.mean, component.var))
        for weight, component in zip(law.weights, law.components, strict=True)
    ]
    return jnp.hstack(columns)


def _latent_uniforms(prior: Prior, beta: Array, for_labels: Array, positions: Array) -> Array:
    """Uniform numbers under which the prior's weights pick a component that could have given each coefficient."""
    weights = _components(prior)[0]
    label = jax.vmap(pick)(prior.for_sampling().map(Mixture.origin, beta), for_labels)
    return jnp.cumsum(weights)[label] - weights[label] * jnp.clip(positions, 1e-6, 1 - 1e-6)


def _proposed_theta(hyper: Hyperprior, z: Array, for_size: Array, for_shape: Array) -> Array:
    """Scales follow the shape so as to keep the variance: a shear, which leaves the proposal symmetric."""
    is_shape = hyper.spec.where(lambda c: not c.has_units)
    is_scale = hyper.spec.where(lambda c: c.is_scale)

    def log_size(z: Array) -> Array:
        weights, _, variances = _components(hyper.decode(jnp.where(is_shape, z, 0)))
        return jnp.log(weights @ variances + 1e-12 * hyper.unit**2) / 2

    reshaped = z + jnp.where(is_shape, _SHAPE_STEP * for_shape, 0)
    return reshaped + jnp.where(is_scale, _SIZE_STEP * for_size + log_size(z) - log_size(reshaped), 0)


def collapsed_move(
    hyper: Hyperprior, design: Operator, factor: Array, response: Response, chain: Chain, key: Array
) -> Chain:
    """`factor` has orthogonal rows, few of them, and factorᵀ·factor = XᵀX."""
    (rank, p), dtype = factor.shape, chain.beta.dtype
    uniform_key, normal_key = jax.random.split(key)
    uniforms = jax.random.uniform(uniform_key, (2 * p + 2 * _STEPS,), dtype)
    normals = jax.random.normal(normal_key, (p + rank + _STEPS * (len(chain.z) + 2),), dtype)
    for_labels, positions, step_uniforms = jnp.split(uniforms, [p, 2 * p])
    for_effects, for_errors, step_normals = jnp.split(normals, [p, p + rank])

    y = divide(factor @ response.xty, jnp.sum(factor * factor, axis=1))
    outside_square = jnp.maximum(response.yty - y @ y, 0)
    latent = _latent_uniforms(hyper.decode(chain.z), chain.beta, for_labels, positions)

    def evaluate(z: Array, sigma2: Array) -> _Point:
        weights, means, variances = _components(hyper.decode(z))
        label = jax.vmap(pick, (None, 0))(weights, latent)
        means, variances = means[label], variances[label]
        root = jnp.linalg.cholesky((factor * variances) @ factor.T + sigma2 * jnp.eye(rank, dtype=dtype))
        residual = y - factor @ means
        square = residual @ cho_solve((root, True), residual) + outside_square / sigma2
        log_det = 2 * jnp.log(jnp.diagonal(root)).sum() + (response.n - rank) * jnp.log(sigma2)
        log_prior = hyper.log_density(z) + hyper.log_noise_density(sigma2)
        return _Point(log_prior - (square + log_det) / 2, z, sigma2, means, variances, root)

    def step(current: _Point, randoms: tuple[Array, Array]) -> tuple[_Point, None]:
        (stretch, test), normal = randoms
        # Lengths vary from a fifth to one and a half, since no one length suits every problem.
        normal = normal * jnp.exp(2 * stretch - 1.6) * jnp.isfinite(current.log_posterior)
        z = _proposed_theta(hyper, current.z, normal[0], normal[2:])
        proposed = evaluate(z, current.sigma2 * jnp.exp(_NOISE_STEP * normal[1] * hyper.fits_noise))
        return choose(jnp.log(test) < proposed.log_posterior - current.log_posterior, proposed, current), None

    # A first step of no length evaluates the present point, so that `evaluate` is compiled once.
    unknown = -jnp.inf * chain.sigma2
    blank = _Point(unknown, chain.z, chain.sigma2, chain.beta, 0 * chain.beta, jnp.eye(rank, dtype=dtype))
    for_tests, for_steps = (
        jnp.pad(each.reshape(_STEPS, -1), ((1, 0), (0, 0))) for each in (step_uniforms, step_normals)
    )
    point, _ = lax.scan(step, blank, (for_tests, for_steps))

    # A draw from the prior, corrected towards the data (Bhattacharya, Chakraborty and Mallick 2016).
    beta = point.means + jnp.sqrt(point.variances) * for_effects
    residual = y - factor @ beta - jnp.sqrt(point.sigma2) * for_errors
    beta += point.variances * (cho_solve((point.cholesky, True), residual) @ factor)
    return Chain(beta, point.sigma2, point.z, chain.heading, design.image_of_draw(beta))
