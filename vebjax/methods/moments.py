"""The method of moments on least-squares estimates, with their noise subtracted (Remark 3.3)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.methods.likelihood import Fields
from vebjax.methods.solver import Solution
from vebjax.numerics.arrays import Array, divide, rows
from vebjax.numerics.driver import maximize
from vebjax.numerics.linalg import inverse
from vebjax.priors.base import Prior
from vebjax.priors.search import Search, Space
from vebjax.priors.sketch import Sketch

HIGHEST_ORDER = 8


def _moments(prior: Prior, orders: tuple[int, ...], unit: Array) -> Array:
    return jnp.stack([jnp.mean(prior.moment(k)) / unit**k for k in orders])


def informative_orders(search: Search) -> tuple[int, ...]:
    """The lowest orders whose moments identify the free parameters. For a symmetric family they are even."""
    prior = search.prior
    if search.is_global:
        x = jnp.asarray([-2.0, 0.5, 5.0])
        prior = prior.replace(**rows(prior.starts(Sketch(x, x**0, x**0)).parameters(), -1))
    space = Space(search.starting_at(prior), jnp.sqrt(jnp.nan_to_num(jnp.mean(prior.moment(2)), posinf=1)))
    # A nudge breaks symmetries that hold at the start alone.
    x = space.encode(jax.tree.map(jnp.asarray, prior))
    x = jnp.clip(x + 0.05 * jnp.cos(jnp.arange(len(x))), space.lower + 0.01, space.upper - 0.01)
    orders: list[int] = []
    basis = np.zeros((0, len(x)))
    for order in range(1, HIGHEST_ORDER + 1 if len(x) <= HIGHEST_ORDER else 0):
        slope, value = jax.jacfwd(lambda x, k=order: (_moments(space.decode(x), (k,), space.unit),) * 2, has_aux=True)(
            x
        )
        if not np.isfinite(value).all():
            raise ValueError(f"method='moments' needs the moment of order {order}, which {prior!r} does not have")
        if np.linalg.matrix_rank(np.vstack([basis, slope]), tol=1e-5) > len(basis):
            orders, basis = [*orders, order], np.vstack([basis, slope])
        if len(orders) == len(x):
            return tuple(orders)
    raise ValueError(f"the first {HIGHEST_ORDER} moments do not identify the {len(x)} free parameters of {prior.name}")


def match_moments(search: Search, orders: tuple[int, ...], fields: Fields) -> tuple[Solution, Array]:
    """The estimate from independent observations t/d with variances 1/d, and its covariance."""
    sketch = Sketch(*fields)
    unit = jnp.hypot(sketch.spread(0.0), sketch.error)
    x, noise = sketch.x / unit, divide(1, fields.d) / unit**2
    # Hermite polynomials: the kth has expectation βᵏ whatever the noise variance.
    powers = [jnp.ones_like(x), x]
    for k in range(1, max(orders)):
        powers.append(x * powers[k] - k * noise * powers[k - 1])
    terms = jnp.stack([powers[k] for k in orders])
    observed = terms @ sketch.seen / sketch.size
    centred = (terms - observed[:, None]) * sketch.seen / sketch.size
    covariance = centred @ centred.T

    def from_start(parameters: dict) -> Solution:
        space = Space(search.holding(parameters), unit)

        def misfit(x: Array) -> Array:
            return (_moments(space.decode(x), orders, unit) - observed) / jnp.sqrt(jnp.diagonal(covariance))

        def agreement(x: Array) -> Array:
            return -jnp.sum(misfit(x) ** 2) / 2

        start = space.away_from_edges(space.encode(space.search.prior), sketch.least_error / 50)
        derivatives = lambda x: (*jax.value_and_grad(agreement)(x), jax.hessian(agreement)(x))  # noqa: E731
        best = maximize(derivatives, agreement, start, space.lower, space.upper, sketch.size, search.optimizer)
        return Solution(space.decode(best.x), best.converged, best.steps, best.value)

    if search.is_global:
        found = lax.map(from_start, search.prior.starts(sketch).parameters())
        solution = rows(found, jnp.nanargmax(found.objective))
    else:
        solution = from_start(search.prior.parameters())
    prior = solution.prior
    slope = jax.jacfwd(lambda theta: _moments(prior.with_theta(theta, search.fixed), orders, unit))(
        prior.theta(search.fixed)
    )
    return solution, inverse(slope.T @ inverse(covariance) @ slope)
