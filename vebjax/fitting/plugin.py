"""The paper's estimators of θ, each followed by the mean-field posterior under the prior that it found."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from vebjax.data.designs import Coupling
from vebjax.data.operators import Operator, Response
from vebjax.data.regression import Regression
from vebjax.fitting.evidence import beats_null, has_any_signal
from vebjax.fitting.exact import as_parameters, point_marginals, solve_all
from vebjax.fitting.iterative import explained_draws, fit_mean_field, mean_field_at, response_at
from vebjax.fitting.options import Options
from vebjax.fitting.uncertainty import Estimates, Uncertainty
from vebjax.methods.debiased import debias
from vebjax.methods.langevin import Eigenvalues, Langevin, run_langevin
from vebjax.methods.likelihood import Fields
from vebjax.methods.mean_field import MEAN_FIELD
from vebjax.methods.moments import informative_orders, match_moments
from vebjax.methods.solver import Solution
from vebjax.numerics.arrays import Array, key_from
from vebjax.numerics.batching import run_batch
from vebjax.numerics.precision import Later
from vebjax.posterior.information import expected_response
from vebjax.posterior.state import Posterior, seeds
from vebjax.priors.bernoulli import Bernoulli
from vebjax.priors.grids import Grid
from vebjax.priors.search import Search

_LANGEVIN_LANES = 16


def noise_variance(problem: Regression, search: Search, options: Options) -> np.ndarray:
    """As given, or by equation (12), or from the lower bound (8) where least squares leaves no residuals."""
    if problem.sigma2 is not None:
        return problem.sigma2
    if problem.has_residuals:
        return problem.least_squares_variance()
    return np.asarray(fit_mean_field(problem, search, options).sigma2)


def _assemble(
    name: str,
    problem: Regression,
    search: Search,
    options: Options,
    sigma2: np.ndarray,
    fields: tuple[np.ndarray, np.ndarray],
    found: Solution,
    own: np.ndarray | None = None,
) -> Posterior:
    """`own` is the covariance of an estimator that does not maximise a likelihood."""
    parameters: dict = found.prior  # type: ignore[assignment]
    product = Later(lambda: mean_field_at(problem, search, parameters, sigma2))
    estimates = Estimates(search, parameters, *fields)

    def moving() -> Uncertainty:
        design = problem.design.operator(passes=10 * len(problem))
        respond = functools.partial(response_at, MEAN_FIELD, design, problem, search, product.value, False)
        at_fixed_point = estimates._replace(t=product.value.t)
        return Uncertainty(at_fixed_point, options.sandwich, respond if search.free else None)

    through = Later(moving)
    marginal = Uncertainty(estimates, options.sandwich, projecting=lambda: estimates.evaluate(expected_response))
    uncertainty = through if name == "langevin" else Later.of(marginal)
    has_likelihood = name in ("veb", "debiased")
    posterior = Posterior(
        name,
        search,
        parameters,
        sigma2=sigma2,
        converged=found.converged,
        steps=found.steps,
        log_likelihood=problem.null_log_likelihood(sigma2) + found.objective if has_likelihood else None,
        has_signal=beats_null(search, found.objective) if has_likelihood else has_any_signal(search, problem),
        marginals=Later(lambda: point_marginals(parameters, product.value.t, product.value.d)),
        covariance=Later(lambda: uncertainty.value.covariance() if own is None else own),
        loadings=Later(lambda: uncertainty.value.effects(own)[0]),
        profile=marginal.profile() if name == "veb" else None,
    )
    posterior.explained = Later(
        lambda: explained_draws(problem, posterior, through.value.effects(own)[1], options.seed)
    )
    return posterior


def fit_veb(problem: Regression, search: Search, options: Options) -> Posterior:
    sigma2 = noise_variance(problem, search, options)
    fields = problem.fields(sigma2)
    return _assemble("veb", problem, search, options, sigma2, fields, solve_all(search, *fields))


def _debias(search: Search, coupling: Coupling, t: Array, d: Array, sigma2: Array) -> Solution:
    return as_parameters(debias(search, Fields.of(t, d), coupling, sigma2))


def fit_debiased(problem: Regression, search: Search, options: Options) -> Posterior:
    sigma2 = noise_variance(problem, search, options)
    fields = problem.fields(sigma2)
    found = run_batch(_debias, (search, problem.design.coupling), (*fields, sigma2))
    return _assemble("debiased", problem, search, options, sigma2, fields, found)


@functools.cache
def _matching(orders: tuple[int, ...]) -> Callable:
    def run(search: Search, t: Array, d: Array) -> tuple[Solution, Array]:
        solution, covariance = match_moments(search, orders, Fields.of(t, d))
        return as_parameters(solution), covariance

    return run


def fit_moments(problem: Regression, search: Search, options: Options) -> Posterior:
    orders = informative_orders(search)
    used = problem.design.diagonal > 0
    if problem.n < used.sum() or (solved := problem.design.least_squares(problem.xty)).rank < used.sum():
        raise ValueError("method='moments' starts from least squares, so the columns of X must be linearly independent")
    sigma2 = noise_variance(problem, search, options)
    d = np.divide(1, solved.inverse_diagonal, out=np.zeros(len(used)), where=used) / sigma2[:, None]
    found, covariance = run_batch(_matching(orders), (search,), (solved.coef * d, d))
    return _assemble("moments", problem, search, options, sigma2, problem.fields(sigma2), found, covariance)


@functools.cache
def _diffusing(settings: Langevin) -> Callable:
    def run(search: Search, design: Operator, ends: Eigenvalues, response: Response, sigma2: Array, seed: Array) -> Any:
        return as_parameters(run_langevin(settings, search, design, ends, response, sigma2, key_from(seed)))

    return run


def fit_langevin(problem: Regression, search: Search, options: Options, settings: Langevin = Langevin()) -> Posterior:  # noqa: B008 (immutable)
    if isinstance(search.prior, Bernoulli | Grid) or search.prior.has_null:
        raise ValueError(f"method='langevin' needs a prior with a density, but {search.prior.name} has point masses")
    sigma2, values = noise_variance(problem, search, options), problem.design.spectrum.values
    least = values.min() if len(values) == problem.design.p else 0.0
    shared = search, problem.design.operator(), Eigenvalues(least, values.max())
    each = problem.responses, sigma2, seeds(options.seed, problem.streams, 1)
    found = run_batch(_diffusing(settings), shared, each, _LANGEVIN_LANES)
    return _assemble("langevin", problem, search, options, sigma2, problem.fields(sigma2), found)
