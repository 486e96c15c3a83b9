"""`mean_field` and `tap` for a batch of responses."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from vebjax.data.operators import Response
from vebjax.data.regression import Regression
from vebjax.fitting.evidence import beats_null
from vebjax.fitting.exact import as_parameters, point_marginals
from vebjax.fitting.options import Options
from vebjax.fitting.uncertainty import Estimates, Uncertainty
from vebjax.methods.fixed_point import Approximation, LinearResponse, Scheme, linear_response
from vebjax.methods.mean_field import MEAN_FIELD, ascend
from vebjax.methods.tap import TAP, propagate
from vebjax.numerics.arrays import Array
from vebjax.numerics.batching import run_batch
from vebjax.numerics.precision import Later, current_dtype
from vebjax.posterior.state import Coupled, Posterior
from vebjax.priors.grids import Grid
from vebjax.priors.search import Search

_SHARE_DRAWS = 400
_TAP_LANES = 16  # responses whose products with the eigenvectors are made together


def tolerance(search: Search) -> float:
    """On the change in a step, in standard errors. A grid's weights are themselves known less exactly."""
    is_loose = current_dtype() == "float32" or (isinstance(search.prior, Grid) and search.free)
    return 3e-4 if is_loose else 1e-7


@functools.cache
def _running(method: Callable) -> Callable:
    def run(search: Search, design: Any, limit: Array, start: dict | None, response: Response, sigma2: Array) -> Any:
        return as_parameters(
            method(search if start is None else search.holding(start), design, response, sigma2, limit)
        )

    return run


@functools.cache
def _responding(scheme: Scheme, fits_noise: bool) -> Callable:
    def run(search: Search, design: Any, parameters: dict, response: Response, sites: Any, sigma2: Array) -> Any:
        return linear_response(scheme, search.holding(parameters), design, response, sites, sigma2, fits_noise)

    return run


def mean_field_at(problem: Regression, search: Search, parameters: dict, sigma2: np.ndarray) -> Approximation:
    """The mean-field posterior under given priors."""
    held = Search.of(search.prior, fixed=True)
    shared = held, problem.design.operator(passes=10 * len(problem)), tolerance(held)
    return run_batch(_running(ascend), shared, (parameters, problem.responses, sigma2), sweeps=True)


def response_at(
    scheme: Scheme, design: Any, problem: Regression, search: Search, found: Approximation, fits_noise: bool
) -> LinearResponse:
    each = found.prior, problem.responses, found.sites, found.sigma2
    return run_batch(_responding(scheme, fits_noise), (search, design), each)


def explained_draws(problem: Regression, posterior: Posterior, loadings: np.ndarray, seed: int) -> np.ndarray:
    """Draws of ‖Xβ‖² / (‖Xβ‖² + ‖y − Xβ‖²), which depends on so many coefficients that normal ones will do."""
    mean, var, _ = posterior.moments.value
    shares = []
    for r, stream in enumerate(problem.streams):
        random = np.random.default_rng((seed, stream))
        normal = random.standard_normal((_SHARE_DRAWS, problem.design.p))
        spread = noise = normal * np.sqrt(var[r])
        if (coupled := posterior.coupled) is not None:
            # The Gaussian approximation is right for the average square, but large effects need their own variances.
            spread = coupled.root(r, normal)
            noise = spread * np.sqrt(var[r]) / coupled.sd(r)
        energies = (mean[r] + 2 * noise) * problem.design.times(mean[r]) + spread * problem.design.times(spread)
        share = problem.share_explained(r, energies, mean[r] + noise)
        shares.append(share + np.linalg.norm(loadings[r]) * random.standard_normal(_SHARE_DRAWS))
    return np.clip(shares, 0, 1)


def _fit(
    name: str,
    method: Callable,
    scheme: Scheme,
    design: Any,
    lanes: int,
    problem: Regression,
    search: Search,
    options: Options,
) -> tuple[Posterior, Approximation]:
    each = None, problem.responses, problem.sigma2
    found = run_batch(_running(method), (search, design, tolerance(search)), each, lanes, sweeps=method is ascend)
    fits_noise = problem.sigma2 is None
    moving = functools.partial(response_at, scheme, design, problem, search, found, fits_noise)
    estimates = Estimates(search, found.prior, found.t, found.d)
    uncertainty = Uncertainty(estimates, options.sandwich, moving if search.free or fits_noise else None)
    effects = Later(uncertainty.effects)
    posterior = Posterior(
        name,
        search,
        found.prior,
        sigma2=found.sigma2,
        converged=found.converged,
        steps=found.steps,
        log_likelihood=found.log_likelihood,
        has_signal=beats_null(search, found.log_likelihood - problem.null_log_likelihood()),
        marginals=Later.of(point_marginals(found.prior, found.t, found.d)),
        covariance=Later(uncertainty.covariance),
        loadings=Later(lambda: effects.value[0]),
        profile=uncertainty.profile(),
    )
    posterior.explained = Later(lambda: explained_draws(problem, posterior, effects.value[1], options.seed))
    return posterior, found


def fit_mean_field(problem: Regression, search: Search, options: Options) -> Posterior:
    return _fit("mean_field", ascend, MEAN_FIELD, problem.design.operator(), 1, problem, search, options)[0]


def fit_tap(problem: Regression, search: Search, options: Options) -> Posterior:
    spectrum = problem.design.spectrum
    lanes = _TAP_LANES if search.prior.cost <= 8 else 1
    posterior, found = _fit("tap", propagate, TAP, spectrum, lanes, problem, search, options)
    v = found.sites.sd.astype(float) ** 2
    posterior.coupled = Coupled(spectrum.vectors, spectrum.values, v / found.sigma2, v)
    return posterior
