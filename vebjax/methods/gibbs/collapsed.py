"""A sampler move for few rows and many columns, with every coefficient summed out at once.

When p ≫ n, the other coefficients say far more about each one than the data do, and sweeps move θ and σ² very slowly.
But under a mixture of normals, y is normal given each coefficient's component, with an n × n covariance. The move holds
fixed a uniform number for each coefficient, from which the weights pick its component. So θ can change how many
effects are non-zero, along with their size.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve

from vebjax.estimation.hyperprior import Hyperprior
from vebjax.laws.gaussian import Atom, Gaussian
from vebjax.laws.mixture import Mixture
from vebjax.model.operators import Response
from vebjax.numerics.arrays import Array, choose, divide
from vebjax.priors.base import Prior

STEPS = 4


class _Point(NamedTuple):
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
    pairs = zip(law.weights, law.components, strict=True)
    return jnp.hstack([jnp.stack(jnp.broadcast_arrays(jnp.atleast_1d(w), part.mean, part.var)) for w, part in pairs])


def _pick(weights: Array, uniform: Array) -> Array:
    return jnp.sum(jnp.cumsum(weights, axis=-1)[..., :-1] <= uniform[:, None], axis=1)


def redraw(
    hyper: Hyperprior, factor: Array, response: Response, beta: Array, sigma2: Array, z: Array, key: Array
) -> tuple[Array, Array, Array]:
    """New (β, σ², z). `factor` has orthogonal rows, few of them, and factorᵀ·factor = XᵀX."""
    (rank, p), dtype = factor.shape, beta.dtype
    first, second = jax.random.split(key)
    labels, positions, tests = jnp.split(jax.random.uniform(first, (2 * p + 2 * STEPS,), dtype), [p, 2 * p])
    effects, errors, steps = jnp.split(
        jax.random.normal(second, (p + rank + STEPS * (len(z) + 2),), dtype), [p, p + rank]
    )
    y = divide(factor @ response.xty, jnp.sum(factor * factor, axis=1))

    prior = hyper.decode(z)
    weights, label = _components(prior)[0], _pick(prior.for_sampling().map(Mixture.origin, beta), labels)
    latent = jnp.cumsum(weights)[label] - weights[label] * jnp.clip(positions, 1e-6, 1 - 1e-6)

    def evaluate(z: Array, sigma2: Array) -> _Point:
        weights, means, variances = _components(hyper.decode(z))
        label = _pick(weights, latent)
        means, variances = means[label], variances[label]
        root = jnp.linalg.cholesky((factor * variances) @ factor.T + sigma2 * jnp.eye(rank, dtype=dtype))
        residual = y - factor @ means
        square = residual @ cho_solve((root, True), residual) + jnp.maximum(response.yty - y @ y, 0) / sigma2
        log_det = 2 * jnp.log(jnp.diagonal(root)).sum() + (response.n - rank) * jnp.log(sigma2)
        log_prior = hyper.log_density(z) + hyper.log_noise_density(sigma2)
        return _Point(log_prior - (square + log_det) / 2, z, sigma2, means, variances, root)

    is_shape = hyper.spec.where(lambda c: not c.has_units)
    is_scale = hyper.spec.where(lambda c: c.has_units and c.kind == "log")

    def log_size(z: Array) -> Array:
        weights, _, variances = _components(hyper.decode(jnp.where(is_shape, z, 0)))
        return jnp.log(weights @ variances + 1e-12 * hyper.unit**2) / 2

    def step(current: _Point, randoms: tuple[Array, Array]) -> tuple[_Point, None]:
        (size, test), normal = randoms
        normal = normal * jnp.exp(2 * size - 1.6) * jnp.isfinite(current.log_posterior)
        z = current.z + jnp.where(is_shape, 1.2 * normal[2:], 0)
        # Scales follow the shape so as to keep the variance: a shear, which leaves the proposal symmetric.
        z += jnp.where(is_scale, 0.2 * normal[0] + log_size(current.z) - log_size(z), 0)
        proposed = evaluate(z, current.sigma2 * jnp.exp(0.7 * normal[1] * hyper.fits_noise))
        return choose(jnp.log(test) < proposed.log_posterior - current.log_posterior, proposed, current), None

    # The first step has no length, and only evaluates the present point.
    blank = _Point(-jnp.inf * sigma2, z, sigma2, beta, 0 * beta, jnp.eye(rank, dtype=dtype))
    randoms = jnp.pad(tests.reshape(STEPS, 2), ((1, 0), (0, 0))), jnp.pad(steps.reshape(STEPS, -1), ((1, 0), (0, 0)))
    _, z, sigma2, means, variances, root = lax.scan(step, blank, randoms)[0]
    # A draw from the prior, corrected towards the data (Bhattacharya, Chakraborty and Mallick 2016).
    beta = means + jnp.sqrt(variances) * effects
    return (
        beta + variances * (cho_solve((root, True), y - factor @ beta - jnp.sqrt(sigma2) * errors) @ factor),
        sigma2,
        z,
    )
