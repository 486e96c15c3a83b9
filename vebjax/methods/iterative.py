"""`mean_field` and `tap` for a batch of responses."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from vebjax.estimation.fixed_point import Approximation, FixedPoint, LinearResponse, linear_response
from vebjax.methods.base import Options
from vebjax.methods.evidence import beats_null
from vebjax.methods.exact import as_parameters, point_marginals
from vebjax.methods.mean_field import MEAN_FIELD, run_cavi
from vebjax.methods.tap import TAP, run_ep
from vebjax.model.operators import Response
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import Array
from vebjax.numerics.batching import run_batch
from vebjax.numerics.precision import Lazy, current_dtype
from vebjax.posterior.base import Coupled, Posterior
from vebjax.posterior.uncertainty import Estimates, Uncertainty
from vebjax.priors.grids import Grid
from vebjax.priors.spec import PriorSpec

_SHARE_DRAWS = 400
_TAP_LANES = 16  # responses whose products with the eigenvectors are made together


def tolerance(spec: PriorSpec) -> float:
    """On the change in a step, in standard errors. A grid's weights are themselves known less exactly."""
    is_loose = current_dtype() == "float32" or (isinstance(spec.prior, Grid) and spec.free)
    return 3e-4 if is_loose else 1e-7


@functools.cache
def _running(method: Callable) -> Callable:
    def run(spec: PriorSpec, design: Any, limit: Array, start: dict | None, response: Response, sigma2: Array) -> Any:
        return as_parameters(method(spec if start is None else spec.with_start(start), design, response, sigma2, limit))

    return run


@functools.cache
def _responding(fixed_point: FixedPoint, fits_noise: bool) -> Callable:
    def run(spec: PriorSpec, design: Any, parameters: dict, response: Response, sites: Any, sigma2: Array) -> Any:
        return linear_response(fixed_point, spec.with_start(parameters), design, response, sites, sigma2, fits_noise)

    return run


def mean_field_at(problem: Regression, spec: PriorSpec, parameters: dict, sigma2: np.ndarray) -> Approximation:
    """The mean-field posterior under given priors."""
    held = PriorSpec.of(spec.prior, fixed=True)
    shared = held, problem.design.operator(passes=10 * len(problem)), tolerance(held)
    return run_batch(_running(run_cavi), shared, (parameters, problem.responses, sigma2), sweeps=True)


def response_at(
    fixed_point: FixedPoint, design: Any, problem: Regression, spec: PriorSpec, found: Approximation, fits_noise: bool
) -> LinearResponse:
    each = found.prior, problem.responses, found.sites, found.sigma2
    return run_batch(_responding(fixed_point, fits_noise), (spec, design), each)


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
    fixed_point: FixedPoint,
    design: Any,
    lanes: int,
    problem: Regression,
    spec: PriorSpec,
    options: Options,
) -> tuple[Posterior, Approximation]:
    each = None, problem.responses, problem.sigma2
    found = run_batch(_running(method), (spec, design, tolerance(spec)), each, lanes, sweeps=method is run_cavi)
    fits_noise = problem.sigma2 is None
    moving = functools.partial(response_at, fixed_point, design, problem, spec, found, fits_noise)
    estimates = Estimates(spec, found.prior, found.t, found.d)
    uncertainty = Uncertainty(estimates, options.sandwich, moving if spec.free or fits_noise else None)
    effects = Lazy(uncertainty.effects)
    posterior = Posterior(
        name,
        spec,
        found.prior,
        sigma2=found.sigma2,
        converged=found.converged,
        steps=found.steps,
        log_likelihood=found.log_likelihood,
        has_signal=beats_null(spec, found.log_likelihood - problem.null_log_likelihood()),
        marginals=Lazy.of(point_marginals(found.prior, found.t, found.d)),
        covariance=Lazy(uncertainty.covariance),
        loadings=Lazy(lambda: effects.value[0]),
        profile=uncertainty.profile(),
    )
    posterior.explained = Lazy(lambda: explained_draws(problem, posterior, effects.value[1], options.seed))
    return posterior, found


def fit_mean_field(problem: Regression, spec: PriorSpec, options: Options) -> Posterior:
    return _fit("mean_field", run_cavi, MEAN_FIELD, problem.design.operator(), 1, problem, spec, options)[0]


def fit_tap(problem: Regression, spec: PriorSpec, options: Options) -> Posterior:
    spectrum = problem.design.spectrum
    lanes = _TAP_LANES if spec.prior.cost <= 8 else 1
    posterior, found = _fit("tap", run_ep, TAP, spectrum, lanes, problem, spec, options)
    v = found.sites.sd.astype(float) ** 2
    posterior.coupled = Coupled(spectrum.vectors, spectrum.values, v / found.sigma2, v)
    return posterior
