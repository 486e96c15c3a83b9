"""Expectation-consistent inference, known in physics as the TAP approximation (Thouless, Anderson and Palmer).

A Gaussian site N(μⱼ, v) stands in for each coefficient's prior, so that the posterior is Gaussian with covariance
v·(I + (v/σ²)·XᵀX)⁻¹. Taking site j out again leaves a cavity field (tⱼ, dⱼ). θ maximises Σⱼ F(θ; tⱼ, dⱼ), and the sites
move until the Gaussian has the tilted priors' means, and their variances on average. It is expectation propagation
with one shared variance, so one eigendecomposition serves every step (Opper and Winther, "Expectation consistent
approximate inference", 2005).

Sites are kept as means and a standard deviation, in which form pure noise (v → 0) needs no special case.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.estimation.fixed_point import Approximation, Cavity, FixedPoint, with_derivatives
from vebjax.estimation.likelihood import Fields, objective
from vebjax.estimation.rows import marginal_fields, summarize
from vebjax.estimation.solver import local_maximum, solve, with_grid
from vebjax.laws.gaussian import Gaussian
from vebjax.methods.base import Method, Objection, Options
from vebjax.methods.iterative import for_batches, posterior_at, tolerance
from vebjax.model.operators import Response
from vebjax.model.regression import Regression
from vebjax.model.resolvents import Inverted, Spectrum
from vebjax.numerics.arrays import Array, by_precision, cast, divide, epsilon, tiny
from vebjax.numerics.batching import run_batch
from vebjax.posterior.base import Posterior
from vebjax.posterior.coupled import CoupledPosterior
from vebjax.priors.base import Fixed, Prior
from vebjax.priors.spec import Bounds, PriorSpec

MAX_STEPS = 400
_THETA_STEPS = 4  # Newton steps for θ between two updates of the sites
_VARIANCE_STEPS = 16  # Newton steps for the sites' variance
_RIDGE_STEPS = 6  # of MacKay's updates, for a start
_LANES = 16  # responses whose products with the eigenvectors are made together
_CHEAP_TILT = 8  # numbers held, beyond which lanes would fall out of the cache

# One shared variance suits designs that are like random ones, and large enough to average over.
_FEWEST_COLUMNS, _FEWEST_ROWS = 150, 100
_MOST_CORRELATION = 0.6
_MOST_EXCESS = 0.25  # a column's sum of squared correlations, over a random design's
_MOST_LENGTH_RATIO = 2.0
_LARGEST_SPECTRUM = 8000  # whose decomposition takes about a minute


class Sites(NamedTuple):
    means: Array
    sd: Array


class _Propagation(NamedTuple):
    prior: Prior
    sites: Sites
    sigma2: Array
    cavity: Cavity
    change: Array
    steps: Array


def _cavity(design: Spectrum | Inverted, response: Response, sites: Sites, _: Prior | None, sigma2: Array) -> Cavity:
    c = sites.sd**2 / sigma2
    solved, diagonal, gram_diagonal, product = design.resolve(c, response.xty, sites.means)
    informed = gram_diagonal > 1e4 * epsilon(c) ** 2 * gram_diagonal.max()
    d = jnp.where(informed, gram_diagonal / diagonal, 0) / sigma2
    t = jnp.where(informed, d * sites.means + solved / diagonal / sigma2, 0)
    # At the posterior mean m = μ + c·solved, Xᵀ(y − Xm) is `solved` itself.
    at_sites = response.residual_square(sites.means, sites.means @ product)
    square = at_sites - c * solved @ (response.xty - product + solved)
    return Cavity(Fields.of(t, d), jnp.maximum(square, epsilon(c) * response.yty), c * gram_diagonal.sum())


def _match(prior: Prior, _: Sites, fields: Fields) -> Sites:
    """Sites under which the Gaussian has the tilted means, and the tilted variances on average."""
    tilt, d = prior.tilt(fields.t, fields.d), fields.d
    seen = d > 0
    target = jnp.sum(jnp.where(seen, tilt.var, 0))
    # Σ v/(1 + dv) is concave, so Newton's method rises to the root from zero. The ceiling serves where it has none.
    ceiling = 1e4 * jnp.max(jnp.where(seen, tilt.var + tilt.mean**2, 0))

    def refine(v: Array, _: None) -> tuple[Array, None]:
        shares = jnp.where(seen, 1 / (1 + d * v), 0)
        return jnp.minimum(v + divide(target - v * shares.sum(), shares @ shares), ceiling), None

    v = lax.scan(refine, jnp.zeros_like(target), length=_VARIANCE_STEPS)[0]
    return Sites(tilt.mean + v * (d * tilt.mean - fields.t), jnp.sqrt(v + tiny(v) ** 2))


TAP = FixedPoint(_cavity, _match)


def _ridge_start(design: Spectrum, response: Response, sigma2: Array | None) -> tuple[Array, Array]:
    """The variance of a centred normal prior, and σ², by MacKay's updates."""
    along = divide((response.xty @ design.vectors) ** 2, design.values)
    first = response.yty / design.values.sum() / 2

    def update(_: Array, variances: tuple[Array, Array]) -> tuple[Array, Array]:
        v, noise = variances
        shares = 1 / (1 + v / noise * design.values)
        freedom = jnp.sum(1 - shares)
        v = (v / noise) ** 2 * jnp.sum(along * design.values * shares**2) / freedom
        square = jnp.maximum(response.yty - along @ (1 - shares**2), 1e-6 * response.yty)
        return jnp.maximum(v, 1e-6 * first), square / (response.n - freedom) if sigma2 is None else noise

    return lax.fori_loop(0, _RIDGE_STEPS, update, (first, response.yty / response.n / 2 if sigma2 is None else sigma2))


def _log_likelihood(found: Approximation, response: Response, design: Spectrum | Inverted, log_det: Array) -> Array:
    """The Gaussian model's evidence, corrected site by site."""
    (means, sd), sigma2 = found.sites, found.sigma2
    solved, _, _, product = design.resolve(sd**2 / sigma2, response.xty, means)
    square = response.residual_square(means, means @ product) - sd**2 / sigma2 * solved @ (response.xty - product)
    gaussian = response._replace(yty=square).null_log_likelihood(sigma2) - log_det / 2
    of_sites, _ = Gaussian(means, sd**2).tilt(found.t, found.d)
    of_priors = objective(found.prior, Fields.of(found.t, found.d))
    return gaussian + of_priors - jnp.sum(of_sites.exponent + jnp.log(of_sites.factor))


def _change(old: Fields, new: Fields) -> Array:
    """The largest move of a field, in standard errors, or relative where it is huge."""
    in_t = divide(abs(new.t - old.t), jnp.sqrt(new.d) + abs(new.t) / 100)
    return jnp.max(in_t + divide(abs(new.d - old.d), new.d))


def run_ep(spec: PriorSpec, design: Spectrum, response: Response, sigma2: Array | None, limit: Array) -> Approximation:
    """Update θ, the sites (damped by half) and σ² in turn, until the change is within `limit`."""
    v, noise = _ridge_start(design, response, sigma2)
    sites = Sites(jnp.zeros_like(response.xty), jnp.sqrt(v))
    cavity = _cavity(design, response, sites, None, noise)
    prior = solve(spec, cavity.fields).prior if spec.is_global else spec.prior

    def advance(state: _Propagation) -> _Propagation:
        solution = local_maximum(spec.starting_at(state.prior), state.cavity.fields, _THETA_STEPS)
        matched = _match(solution.prior, state.sites, state.cavity.fields)
        sites = Sites((state.sites.means + matched.means) / 2, jnp.sqrt((state.sites.sd**2 + matched.sd**2) / 2))
        noise = state.sigma2
        if sigma2 is None:
            # The same fixed point as the EM update, reached in far fewer steps when p ≥ n.
            freedom = jnp.maximum(response.n - state.cavity.freedom, epsilon(v) * response.n)
            noise = jnp.sqrt(noise * (state.cavity.residual_square / freedom))
        cavity = _cavity(design, response, sites, None, noise)
        change = _change(state.cavity.fields, cavity.fields)
        change = jnp.where(solution.converged, change, change + 1)
        return _Propagation(solution.prior, sites, noise, cavity, change, state.steps + 1)

    start = _Propagation(prior, sites, noise, cavity, jnp.inf * v, jnp.asarray(0))
    last = lax.while_loop(lambda state: (state.change > limit) & (state.steps < MAX_STEPS), advance, start)
    t, d, _ = last.cavity.fields
    found = Approximation(last.prior, last.sigma2, t, d, jnp.nan * v, last.change <= limit, last.steps, last.sites)
    log_det = jnp.log1p(last.sites.sd**2 / last.sigma2 * design.values).sum()
    return found._replace(log_likelihood=_log_likelihood(found, response, design, log_det))


def _reason_against(problem: Regression) -> str | None:
    design = problem.design
    used = design.diagonal[design.diagonal > 0]
    if len(used) < _FEWEST_COLUMNS or problem.n < _FEWEST_ROWS:
        return "the problem is small enough to sample exactly"
    if np.sqrt(used.max() / used.min()) > _MOST_LENGTH_RATIO:
        return "the columns differ widely in scale"
    chance = len(used) / problem.n
    if (
        design.nearest_correlations.max() > _MOST_CORRELATION
        or design.coupling.correlation_square.sum() / len(used) - chance > _MOST_EXCESS
    ):
        return "the columns are correlated"
    return "the design is too large to decompose" if design.spectrum_size > _LARGEST_SPECTRUM else None


class Tap(Method[Regression]):
    name = "tap"
    merit = "the design is like a random one"

    def objection(self, problem: Regression) -> Objection:
        return Objection.to_all(problem, _reason_against(problem))

    def run(self, problem: Regression, spec: PriorSpec, options: Options) -> Posterior:
        spectrum, each = problem.design.spectrum, (None, problem.responses, problem.sigma2)
        lanes = _LANES if spec.prior.cost <= _CHEAP_TILT else 1
        found = run_batch(for_batches(run_ep), (spec, spectrum, tolerance(spec)), each, lanes)
        site_variance = found.sites.sd.astype(float) ** 2
        return posterior_at(
            TAP,
            spectrum,
            problem,
            spec,
            options,
            found,
            CoupledPosterior,
            eigenvectors=np.asarray(spectrum.vectors),
            eigenvalues=np.asarray(spectrum.values),
            site_variance=site_variance,
            signal_to_noise=site_variance / found.sigma2,
        )


@jax.jit
def _estimate(spec: PriorSpec, X: Array, y: Array, sigma2: Array | None) -> Approximation:
    X, response = summarize(X, y)
    spec, sigma2 = cast((spec, sigma2), X.dtype)
    spec = with_grid(spec, marginal_fields(X, response, sigma2))
    _, singular, vectors = jnp.linalg.svd(lax.stop_gradient(X), full_matrices=False)
    spectrum = Spectrum.of(vectors.T, jnp.where(singular > 100 * epsilon(X) * singular[0], singular**2, 0))
    found = run_ep(*lax.stop_gradient((spec, spectrum, response, sigma2)), jnp.asarray(by_precision(X, 1e-10, 1e-4)))
    found = with_derivatives(TAP, spec, Inverted(X), response, sigma2, found)
    smaller_gram = X @ X.T if len(X) < X.shape[1] else X.T @ X
    identity = jnp.eye(len(smaller_gram), dtype=X.dtype)
    _, log_det = jnp.linalg.slogdet(identity + found.sites.sd**2 / found.sigma2 * smaller_gram)
    return found._replace(log_likelihood=_log_likelihood(found, response, Inverted(X), log_det))


def estimate_tap(
    prior: Prior | type[Prior],
    X: Array,
    y: Array,
    sigma2: Array | None = None,
    fixed: Fixed = (),
    bounds: Bounds = None,
) -> Approximation:
    """The traceable form of `method="tap"`, with derivatives in X, y, σ² and the fixed parameters.

    Args:
        prior: a class, to search globally, or an instance to start from.
        X: (n, p). There is no intercept.
        y: (n,).
        sigma2: the noise variance, or None to fit it too.
        fixed, bounds: as in `vb.fit`.
    """
    return _estimate(PriorSpec.of(prior, fixed, bounds), X, y, sigma2)
