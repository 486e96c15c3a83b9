"""The method of moments on least-squares estimates: a baseline of the main paper (arXiv 2601.16842, Remark 3.3).

An estimate is xⱼ = βⱼ + noise of known variance, so its kth Hermite polynomial Hₖ has expectation βⱼᵏ. θ̂ solves
E_θ[Bᵏ] = meanⱼ Hₖ(xⱼ) for the lowest orders k that identify it.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.estimation.likelihood import Fields
from vebjax.estimation.solver import Solution
from vebjax.methods.base import Method, Options
from vebjax.methods.exact import Solutions
from vebjax.methods.plugin import PluginFit
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import Array, divide, rows
from vebjax.numerics.batching import run_batch
from vebjax.numerics.driver import maximize
from vebjax.numerics.linalg import inverse
from vebjax.numerics.padding import Padding
from vebjax.posterior.base import Posterior
from vebjax.priors.base import Prior
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.spec import Coordinates, PriorSpec

HIGHEST_ORDER = 8  # beyond which sample moments are mostly noise


def _moments(prior: Prior, orders: tuple[int, ...], unit: Array) -> Array:
    each = prior.map(lambda law: [law.moment(k) + jnp.zeros_like(unit) for k in orders])
    return jnp.stack([jnp.mean(moment) / unit**k for k, moment in zip(orders, each, strict=True)])


def _probe_moments(spec: PriorSpec, data: Array) -> tuple[Array, Array]:
    """Every order's moment, and its slopes, near the start. For a class, that is one of its starts for the `data`."""
    prior = spec.prior
    if spec.is_global:
        prior = prior.replace(**rows(prior.starts(FieldSummary(data, data**0, data**0)).parameters(), -1))
    coordinates = Coordinates(spec.starting_at(prior), jnp.sqrt(jnp.nan_to_num(jnp.mean(prior.moment(2)), posinf=1)))
    # A nudge breaks symmetries that hold at the start alone.
    x = coordinates.encode(prior)
    x = jnp.clip(x + 0.05 * jnp.cos(jnp.arange(len(x))), coordinates.lower + 0.01, coordinates.upper - 0.01)

    def moments(x: Array) -> tuple[Array, Array]:
        values = _moments(coordinates.decode(x), tuple(range(1, HIGHEST_ORDER + 1)), coordinates.unit)
        return values, values

    slopes, values = jax.jacfwd(moments, has_aux=True)(x)
    return values, slopes


def informative_orders(spec: PriorSpec) -> tuple[int, ...]:
    """The lowest orders whose moments identify the free parameters. For a symmetric family they are even."""
    size, prior = len(spec.theta_names), spec.prior
    if 0 < size <= HIGHEST_ORDER:
        values, slopes = rows(run_batch(_probe_moments, (spec,), (np.array([[-2.0, 0.5, 5.0]]),), brief=True), 0)
        chosen: list[int] = []
        for k in range(HIGHEST_ORDER):
            if not np.isfinite(values[k]):
                which = prior.name if spec.is_global else repr(prior)
                raise ValueError(f"method='moments' needs the moment of order {k + 1}, which {which} does not have")
            if np.linalg.matrix_rank(slopes[[*chosen, k]], tol=1e-5) > len(chosen):
                chosen.append(k)
            if len(chosen) == size:
                return tuple(k + 1 for k in chosen)
    raise ValueError(f"the first {HIGHEST_ORDER} moments do not identify the {size} free parameters of {prior.name}")


def match_moments(spec: PriorSpec, orders: tuple[int, ...], fields: Fields) -> tuple[Solution, Array]:
    """The estimate from independent observations t/d with variances 1/d, and its covariance."""
    summary = FieldSummary(*fields)
    unit = jnp.hypot(summary.spread(0.0), summary.error)
    x, noise = summary.x / unit, divide(1, fields.d) / unit**2
    powers = [jnp.ones_like(x), x]
    for k in range(1, max(orders)):
        powers.append(x * powers[k] - k * noise * powers[k - 1])
    terms = jnp.stack([powers[k] for k in orders])
    observed = terms @ summary.seen / summary.size
    centred = (terms - observed[:, None]) * summary.seen / summary.size
    covariance = centred @ centred.T

    def from_start(parameters: dict) -> Solution:
        coordinates = Coordinates(spec.with_start(parameters), unit)

        def misfit(x: Array) -> Array:
            return (_moments(coordinates.decode(x), orders, unit) - observed) / jnp.sqrt(jnp.diagonal(covariance))

        def agreement(x: Array) -> Array:
            return -jnp.sum(misfit(x) ** 2) / 2

        def derivatives(x: Array) -> tuple[Array, Array, Array]:
            return *jax.value_and_grad(agreement)(x), jax.hessian(agreement)(x)

        start = coordinates.away_from_edges(coordinates.encode(coordinates.spec.prior), summary.least_error / 50)
        best = maximize(
            derivatives, agreement, start, coordinates.lower, coordinates.upper, summary.size, spec.optimizer
        )
        return Solution(coordinates.decode(best.x), best.converged, best.steps, best.value)

    if spec.is_global:
        found = lax.map(from_start, spec.prior.starts(summary).parameters())
        solution = rows(found, jnp.nanargmax(found.objective))
    else:
        solution = from_start(spec.prior.parameters())
    prior = solution.prior

    def moments_at(theta: Array) -> Array:
        return _moments(prior.with_theta(theta, spec.fixed), orders, unit)

    slope = jax.jacfwd(moments_at)(prior.theta(spec.fixed))
    return solution, inverse(slope.T @ inverse(covariance) @ slope)


@functools.cache
def _for_batches(orders: tuple[int, ...]) -> Callable:
    def run(spec: PriorSpec, t: Array, d: Array) -> tuple[Solutions, Array]:
        solution, covariance = match_moments(spec, orders, Fields.padded(t, d))
        return Solutions.of(solution), covariance

    return run


class MethodOfMoments(Method[Regression]):
    name = "moments"
    is_plugin = True

    def run(self, problem: Regression, spec: PriorSpec, options: Options) -> Posterior:
        orders, used = informative_orders(spec), problem.design.diagonal > 0
        if problem.n < used.sum() or (solved := problem.design.least_squares(problem.xty)).rank < used.sum():
            raise ValueError(
                "method='moments' starts from least squares, so the columns of X must be linearly independent"
            )
        fit = PluginFit.of(problem, spec, options)
        d = np.divide(1, solved.inverse_diagonal, out=np.zeros(len(used)), where=used) / fit.sigma2[:, None]
        padding = Padding.of(spec.prior, d.shape)
        return fit.of_baseline(*padding.run(_for_batches(orders), (spec,), padding.add((solved.coef * d, d))))
