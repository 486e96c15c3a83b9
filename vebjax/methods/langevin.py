"""Adaptive Langevin dynamics: β diffuses in its posterior while θ follows the prior's score."""

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.data.operators import Operator, Response
from vebjax.methods.solver import Solution
from vebjax.numerics.arrays import Array, rows
from vebjax.priors.search import Search
from vebjax.priors.sketch import Sketch

STEPS, RATE = 4000, 0.01  # the paper's, for a design with d = 1


def diffuse(search: Search, design: Operator, top: Array, response: Response, sigma2: Array, key: Array) -> Solution:
    """θ averaged over the last quarter of the path. `top` is the largest eigenvalue of XᵀX, which limits the step."""
    sketch = Sketch(response.xty / sigma2, design.diagonal / sigma2, jnp.ones_like(response.xty))
    if search.is_global:
        starts = search.prior.starts(sketch).parameters()
        search = search.holding(rows(starts, (len(next(iter(starts.values()))) - 1) // 4))
    rate = jnp.minimum(RATE, sigma2 / top / sketch.error**2)
    step = rate * sketch.error**2
    theta_rate = rate * jnp.where(search.where(lambda c: c.has_units), sketch.error**2, 1)
    # Below this scale the step on β would be unstable.
    floor = jnp.where(search.where(lambda c: c.has_units and c.open_below), jnp.sqrt(step), -jnp.inf)

    def log_prior(theta: Array, beta: Array) -> Array:
        return search.prior.with_theta(theta, search.fixed).log_prob(beta)

    def advance(state: tuple, index: Array) -> tuple[tuple, Array]:
        theta, beta, previous = state
        values, pull_back = jax.vjp(log_prior, theta, beta)
        by_theta, by_beta = pull_back(jnp.ones_like(values))
        allowed = jnp.isfinite(values + by_beta)  # a coordinate that left the support steps back
        drift = (response.xty - design.product(design.image(beta))) / sigma2 + jnp.clip(
            by_beta, -3 / step**0.5, 3 / step**0.5
        )
        moved = (
            beta
            + step * drift
            + jnp.sqrt(2 * step) * jax.random.normal(jax.random.fold_in(key, index), beta.shape, beta.dtype)
        )
        theta = jnp.maximum(theta + theta_rate * jnp.nan_to_num(by_theta / len(beta), posinf=0, neginf=0), floor)
        theta = search.nearest_allowed(theta).theta(search.fixed)
        return (theta, jnp.where(allowed, moved, previous), jnp.where(allowed, beta, previous)), theta

    theta, zeros = search.prior.theta(search.fixed), jnp.zeros_like(response.xty)
    inside = search.prior.map(lambda law, zero: law.draw(zero + 0.5, zero + 0.1), zeros)
    beta = jnp.where(jnp.isfinite(log_prior(theta, zeros)), zeros, inside)
    path = lax.scan(advance, (theta, beta, inside), jnp.arange(STEPS))[1]
    theta = path[-STEPS // 4 :].mean(0)
    return Solution(
        search.prior.with_theta(theta, search.fixed), jnp.isfinite(theta).all(), jnp.asarray(STEPS), jnp.nan * rate
    )
