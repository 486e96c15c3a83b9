"""What `mean_field` and `tap` share on a batch: running to a fixed point, and the posterior there."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from vebjax.estimation.fixed_point import FixedPoint, LinearResponse, linear_response
from vebjax.methods.base import Options
from vebjax.methods.evidence import beats_null
from vebjax.methods.padded_design import PaddedDesign
from vebjax.model.operators import Response
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import Array
from vebjax.numerics.precision import Lazy, current_dtype
from vebjax.posterior.base import Posterior
from vebjax.posterior.independent import IndependentPosterior
from vebjax.posterior.status import status_of
from vebjax.posterior.uncertainty import Estimates, Uncertainty
from vebjax.priors.spec import PriorSpec

_TOLERANCE, _LOOSE_TOLERANCE = 1e-7, 3e-4  # on the change in a step, in standard errors


def tolerance(spec: PriorSpec) -> float:
    """Single precision cannot do better, and a grid's weights are themselves known less exactly."""
    is_loose = current_dtype() == "float32" or (bool(spec.free) and not spec.prior.IS_REGULAR)
    return _LOOSE_TOLERANCE if is_loose else _TOLERANCE


@functools.cache
def _for_batches(iterate: Callable) -> Callable:
    def run(spec: PriorSpec, design: Any, limit: Array, start: dict | None, response: Response, sigma2: Array) -> Any:
        found = iterate(spec if start is None else spec.with_start(start), design, response, sigma2, limit)
        return found._replace(prior=found.prior.parameters())

    return run


def iterate_all(
    iterate: Callable, padded: PaddedDesign, spec: PriorSpec, limit: float, start: Any, sigma2: Any, **options: Any
) -> Any:
    """The stacked `Approximation`s, with a dict of parameters for a prior. Their sites keep their padding.

    `start` holds each problem's parameters, and `sigma2` its noise variance. Either may be None.
    """
    design, responses, padding = padded
    found = padding.run(_for_batches(iterate), (spec, design, limit), (start, responses, sigma2), **options)
    return found._replace(t=padding.cut(found.t), d=padding.cut(found.d))


@functools.cache
def _responding(fixed_point: FixedPoint, fits_noise: bool) -> Callable:
    def run(spec: PriorSpec, design: Any, parameters: dict, response: Response, sites: Any, sigma2: Array) -> Any:
        return linear_response(fixed_point, spec.with_start(parameters), design, response, sites, sigma2, fits_noise)

    return run


def response_at(
    fixed_point: FixedPoint, padded: PaddedDesign, spec: PriorSpec, found: Any, fits_noise: bool
) -> LinearResponse:
    """`found` is what `iterate_all` gave."""
    design, responses, padding = padded
    each = found.prior, responses, found.sites, found.sigma2
    response = padding.run(_responding(fixed_point, fits_noise), (spec, design), each)
    return response._replace(of_means=padding.cut(response.of_means))


def posterior_at(
    fixed_point: FixedPoint,
    padded: PaddedDesign,
    problem: Regression,
    spec: PriorSpec,
    options: Options,
    found: Any,
    kind: type[IndependentPosterior] = IndependentPosterior,
    **members: np.ndarray,
) -> Posterior:
    """`members` are those that `kind` adds to an independent posterior's."""
    fits_noise = problem.sigma2 is None
    respond = functools.partial(response_at, fixed_point, padded, spec, found, fits_noise)
    estimates = Estimates(spec, found.prior, found.t, found.d)
    uncertainty = Uncertainty(estimates, options.sandwich, respond if spec.free or fits_noise else None)
    loadings = Lazy(uncertainty.loadings)
    posterior = kind.on_fields(
        Lazy.of((found.t, found.d)),
        spec,
        found.prior,
        sigma2=found.sigma2,
        status=status_of(found.converged, found.prior),
        steps=found.steps,
        log_likelihood=found.log_likelihood,
        has_signal=beats_null(spec, found.log_likelihood - problem.null_log_likelihood()),
        covariance=Lazy(uncertainty.covariance),
        loadings=Lazy(lambda: loadings.value.on_means),
        profile=uncertainty.profile(),
        **members,
    )
    return posterior.with_variance_explained(problem, Lazy(lambda: loadings.value.on_share), options.seed)
