"""The paper's estimators of θ, each followed by the mean-field posterior under the prior that it found."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from vebjax.estimation.likelihood import Fields
from vebjax.estimation.solver import Solution
from vebjax.methods.base import Options
from vebjax.methods.debiased import debias
from vebjax.methods.evidence import beats_null, has_any_signal
from vebjax.methods.exact import as_parameters, point_marginals, solve_all
from vebjax.methods.iterative import explained_draws, fit_mean_field, mean_field_at, response_at
from vebjax.methods.langevin import Eigenvalues, Langevin, run_langevin
from vebjax.methods.mean_field import MEAN_FIELD
from vebjax.methods.moments import informative_orders, match_moments
from vebjax.model.design import Coupling
from vebjax.model.operators import Operator, Response
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import Array, key_from
from vebjax.numerics.batching import run_batch
from vebjax.numerics.precision import Lazy
from vebjax.posterior.base import Posterior, seeds
from vebjax.posterior.information import expected_response
from vebjax.posterior.uncertainty import Estimates, Uncertainty
from vebjax.priors.bernoulli import Bernoulli
from vebjax.priors.grids import Grid
from vebjax.priors.spec import PriorSpec

_LANGEVIN_LANES = 16


def noise_variance(problem: Regression, spec: PriorSpec, options: Options) -> np.ndarray:
    """As given, or by equation (12), or from the lower bound (8) where least squares leaves no residuals."""
    if problem.sigma2 is not None:
        return problem.sigma2
    if problem.has_residuals:
        return problem.least_squares_variance()
    return np.asarray(fit_mean_field(problem, spec, options).sigma2)


def _assemble(
    name: str,
    problem: Regression,
    spec: PriorSpec,
    options: Options,
    sigma2: np.ndarray,
    fields: tuple[np.ndarray, np.ndarray],
    found: Solution,
    own: np.ndarray | None = None,
) -> Posterior:
    """`own` is the covariance of an estimator that does not maximise a likelihood."""
    parameters: dict = found.prior  # type: ignore[assignment]
    product = Lazy(lambda: mean_field_at(problem, spec, parameters, sigma2))
    estimates = Estimates(spec, parameters, *fields)

    def moving() -> Uncertainty:
        design = problem.design.operator(passes=10 * len(problem))
        respond = functools.partial(response_at, MEAN_FIELD, design, problem, spec, product.value, False)
        at_fixed_point = estimates._replace(t=product.value.t)
        return Uncertainty(at_fixed_point, options.sandwich, respond if spec.free else None)

    through = Lazy(moving)
    marginal = Uncertainty(estimates, options.sandwich, projecting=lambda: estimates.evaluate(expected_response))
    uncertainty = through if name == "langevin" else Lazy.of(marginal)
    has_likelihood = name in ("veb", "debiased")
    posterior = Posterior(
        name,
        spec,
        parameters,
        sigma2=sigma2,
        converged=found.converged,
        steps=found.steps,
        log_likelihood=problem.null_log_likelihood(sigma2) + found.objective if has_likelihood else None,
        has_signal=beats_null(spec, found.objective) if has_likelihood else has_any_signal(spec, problem),
        marginals=Lazy(lambda: point_marginals(parameters, product.value.t, product.value.d)),
        covariance=Lazy(lambda: uncertainty.value.covariance() if own is None else own),
        loadings=Lazy(lambda: uncertainty.value.effects(own)[0]),
        profile=marginal.profile() if name == "veb" else None,
    )
    posterior.explained = Lazy(lambda: explained_draws(problem, posterior, through.value.effects(own)[1], options.seed))
    return posterior


def fit_veb(problem: Regression, spec: PriorSpec, options: Options) -> Posterior:
    sigma2 = noise_variance(problem, spec, options)
    fields = problem.fields(sigma2)
    return _assemble("veb", problem, spec, options, sigma2, fields, solve_all(spec, *fields))


def _debias(spec: PriorSpec, coupling: Coupling, t: Array, d: Array, sigma2: Array) -> Solution:
    return as_parameters(debias(spec, Fields.of(t, d), coupling, sigma2))


def fit_debiased(problem: Regression, spec: PriorSpec, options: Options) -> Posterior:
    sigma2 = noise_variance(problem, spec, options)
    fields = problem.fields(sigma2)
    found = run_batch(_debias, (spec, problem.design.coupling), (*fields, sigma2))
    return _assemble("debiased", problem, spec, options, sigma2, fields, found)


@functools.cache
def _matching(orders: tuple[int, ...]) -> Callable:
    def run(spec: PriorSpec, t: Array, d: Array) -> tuple[Solution, Array]:
        solution, covariance = match_moments(spec, orders, Fields.of(t, d))
        return as_parameters(solution), covariance

    return run


def fit_moments(problem: Regression, spec: PriorSpec, options: Options) -> Posterior:
    orders = informative_orders(spec)
    used = problem.design.diagonal > 0
    if problem.n < used.sum() or (solved := problem.design.least_squares(problem.xty)).rank < used.sum():
        raise ValueError("method='moments' starts from least squares, so the columns of X must be linearly independent")
    sigma2 = noise_variance(problem, spec, options)
    d = np.divide(1, solved.inverse_diagonal, out=np.zeros(len(used)), where=used) / sigma2[:, None]
    found, covariance = run_batch(_matching(orders), (spec,), (solved.coef * d, d))
    return _assemble("moments", problem, spec, options, sigma2, problem.fields(sigma2), found, covariance)


@functools.cache
def _diffusing(settings: Langevin) -> Callable:
    def run(
        spec: PriorSpec, design: Operator, ends: Eigenvalues, response: Response, sigma2: Array, seed: Array
    ) -> Any:
        return as_parameters(run_langevin(settings, spec, design, ends, response, sigma2, key_from(seed)))

    return run


def fit_langevin(problem: Regression, spec: PriorSpec, options: Options, settings: Langevin = Langevin()) -> Posterior:  # noqa: B008 (immutable)
    if isinstance(spec.prior, Bernoulli | Grid) or spec.prior.has_null:
        raise ValueError(f"method='langevin' needs a prior with a density, but {spec.prior.name} has point masses")
    sigma2, values = noise_variance(problem, spec, options), problem.design.spectrum.values
    least = values.min() if len(values) == problem.design.p else 0.0
    shared = spec, problem.design.operator(), Eigenvalues(least, values.max())
    each = problem.responses, sigma2, seeds(options.seed, problem.streams, 1)
    found = run_batch(_diffusing(settings), shared, each, _LANGEVIN_LANES)
    return _assemble("langevin", problem, spec, options, sigma2, problem.fields(sigma2), found)
