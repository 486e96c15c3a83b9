"""Expectation-consistent (TAP) inference: a Gaussian site N(μᵢ, v) stands in for each coefficient's prior.

Sites are kept as means and one shared standard deviation, in which form pure noise (v → 0) needs no special case.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.estimation.fixed_point import Approximation, Cavity, FixedPoint, with_derivatives
from vebjax.estimation.likelihood import Fields, objective
from vebjax.estimation.solver import local_maximum, solve, with_grid
from vebjax.laws.gaussian import Gaussian
from vebjax.methods.veb import marginal_fields, summarize
from vebjax.model.operators import Response
from vebjax.model.resolvents import Inverted, Spectrum
from vebjax.numerics.arrays import Array, by_precision, cast, divide, epsilon, tiny
from vebjax.priors.base import Fixed, Prior
from vebjax.priors.spec import Bounds, PriorSpec

MAX_STEPS = 400


class Sites(NamedTuple):
    means: Array
    sd: Array


def _cavity(design: Spectrum | Inverted, response: Response, sites: Sites, _: Prior | None, sigma2: Array) -> Cavity:
    c = sites.sd**2 / sigma2
    solved, diagonal, gram_diagonal, product = design.resolve(c, response.xty, sites.means)
    informed = gram_diagonal > 1e4 * epsilon(c) ** 2 * gram_diagonal.max()
    d = jnp.where(informed, gram_diagonal / diagonal, 0) / sigma2
    t = jnp.where(informed, d * sites.means + solved / diagonal / sigma2, 0)
    # At the posterior mean m = μ + c·solved, Xᵀ(y − Xm) is `solved` itself.
    square = response.residual_square(sites.means, sites.means @ product) - c * solved @ (
        response.xty - product + solved
    )
    return Cavity(Fields.of(t, d), jnp.maximum(square, epsilon(c) * response.yty), c * gram_diagonal.sum())


def _match(prior: Prior, _: Sites, fields: Fields) -> Sites:
    """Sites under which the Gaussian has the tilted means, and the tilted variances on average."""
    tilt, d = prior.tilt(fields.t, fields.d), fields.d
    target, seen = jnp.sum(jnp.where(d > 0, tilt.var, 0)), d > 0
    # Σ v/(1 + dv) is concave, so Newton's method rises to the root from zero. The ceiling serves where it has none.
    ceiling, v = 1e4 * jnp.max(jnp.where(seen, tilt.var + tilt.mean**2, 0)), jnp.zeros_like(target)

    def refine(v: Array, _: None) -> tuple[Array, None]:
        shares = jnp.where(seen, 1 / (1 + d * v), 0)
        return jnp.minimum(v + divide(target - v * shares.sum(), shares @ shares), ceiling), None

    v = lax.scan(refine, v, length=16)[0]
    return Sites(tilt.mean + v * (d * tilt.mean - fields.t), jnp.sqrt(v + tiny(v) ** 2))


TAP = FixedPoint(_cavity, _match)


def _ridge_start(design: Spectrum, response: Response, sigma2: Array | None) -> tuple[Array, Array]:
    """The variance of a centred normal prior, and σ², by MacKay's updates."""
    along = divide((response.xty @ design.vectors) ** 2, design.values)

    def update(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        v, noise = state
        shares = 1 / (1 + v / noise * design.values)
        freedom = jnp.sum(1 - shares)
        v = (v / noise) ** 2 * jnp.sum(along * design.values * shares**2) / freedom
        square = jnp.maximum(response.yty - along @ (1 - shares**2), 1e-6 * response.yty)
        return jnp.maximum(v, 1e-6 * first), square / (response.n - freedom) if sigma2 is None else noise

    first = response.yty / design.values.sum() / 2
    return lax.fori_loop(0, 6, update, (first, response.yty / response.n / 2 if sigma2 is None else sigma2))


def _log_likelihood(found: Approximation, response: Response, design: Spectrum | Inverted, log_det: Array) -> Array:
    """The Gaussian model's evidence, corrected site by site."""
    (means, sd), sigma2 = found.sites, found.sigma2
    solved, _, _, product = design.resolve(sd**2 / sigma2, response.xty, means)
    square = response.residual_square(means, means @ product) - sd**2 / sigma2 * solved @ (response.xty - product)
    gaussian = response._replace(yty=square).null_log_likelihood(sigma2) - log_det / 2
    height = Gaussian(means, sd**2).tilt(found.t, found.d)[0]
    return (
        gaussian
        + objective(found.prior, Fields.of(found.t, found.d))
        - jnp.sum(height.exponent + jnp.log(height.factor))
    )


def run_ep(
    spec: PriorSpec, design: Spectrum, response: Response, sigma2: Array | None, tolerance: Array
) -> Approximation:
    v, noise = _ridge_start(design, response, sigma2)
    sites = Sites(jnp.zeros_like(response.xty), jnp.sqrt(v))
    cavity = _cavity(design, response, sites, None, noise)
    prior = solve(spec, cavity.fields).prior if spec.is_global else spec.prior

    def advance(carry: tuple) -> tuple:
        prior, sites, noise, cavity, _, steps = carry
        solution = local_maximum(spec.starting_at(prior), cavity.fields, 4)
        matched = _match(solution.prior, sites, cavity.fields)
        sites = Sites((sites.means + matched.means) / 2, jnp.sqrt((sites.sd**2 + matched.sd**2) / 2))
        if sigma2 is None:
            # The same fixed point as the EM update, reached in far fewer steps when p ≥ n.
            target = cavity.residual_square / jnp.maximum(response.n - cavity.freedom, epsilon(v) * response.n)
            noise = jnp.sqrt(noise * target)
        old, cavity = cavity.fields, _cavity(design, response, sites, None, noise)
        (t, d, _), size = cavity.fields, jnp.sqrt(cavity.fields.d)
        change = jnp.max(divide(abs(t - old.t), size + abs(t) / 100) + divide(abs(d - old.d), d))
        return solution.prior, sites, noise, cavity, jnp.where(solution.converged, change, change + 1), steps + 1

    prior, sites, noise, cavity, change, steps = lax.while_loop(
        lambda carry: (carry[4] > tolerance) & (carry[5] < MAX_STEPS),
        advance,
        (prior, sites, noise, cavity, jnp.inf * v, 0),
    )
    found = Approximation(prior, noise, *cavity.fields[:2], noise, change <= tolerance, steps, sites)
    log_det = jnp.log1p(sites.sd**2 / noise * design.values).sum()
    return found._replace(log_likelihood=_log_likelihood(found, response, design, log_det))


@jax.jit
def _estimate(spec: PriorSpec, X: Array, y: Array, sigma2: Array | None) -> Approximation:
    X, response = summarize(X, y)
    spec, sigma2 = cast((spec, sigma2), X.dtype)
    spec = with_grid(spec, marginal_fields(X, response, sigma2))
    _, singular, vectors = jnp.linalg.svd(lax.stop_gradient(X), full_matrices=False)
    spectrum = Spectrum.of(vectors.T, jnp.where(singular > 100 * epsilon(X) * singular[0], singular**2, 0))
    found = run_ep(*lax.stop_gradient((spec, spectrum, response, sigma2)), by_precision(X, 1e-10, 1e-4))
    found = with_derivatives(TAP, spec, Inverted(X), response, sigma2, found)
    small = X @ X.T if len(X) < X.shape[1] else X.T @ X
    log_det = jnp.linalg.slogdet(jnp.eye(len(small), dtype=X.dtype) + found.sites.sd**2 / found.sigma2 * small)[1]
    return found._replace(log_likelihood=_log_likelihood(found, response, Inverted(X), log_det))


def estimate_tap(
    prior: Prior | type[Prior],
    X: Array,
    y: Array,
    sigma2: Array | None = None,
    fixed: Fixed = (),
    bounds: Bounds = None,
) -> Approximation:
    """The traceable form of `method="tap"`, with no intercept. `sigma2=None` fits σ² too."""
    return _estimate(PriorSpec.of(prior, fixed, bounds), X, y, sigma2)
