"""Fits on fields that do not move with θ: normal means, and the first step of `veb`."""

from typing import Any

import numpy as np

from vebjax.estimation.likelihood import Fields
from vebjax.estimation.solver import Solution, solve
from vebjax.methods.base import Options
from vebjax.methods.evidence import beats_null
from vebjax.numerics.arrays import Array
from vebjax.numerics.batching import run_batch
from vebjax.numerics.precision import Lazy
from vebjax.posterior.base import Posterior
from vebjax.posterior.marginals import Marginals
from vebjax.posterior.uncertainty import Estimates, Uncertainty
from vebjax.priors.spec import PriorSpec


def as_parameters(found: Solution) -> Solution:
    """Only the parameters need to be stacked over problems, not a prior's features."""
    return found._replace(prior=found.prior.parameters())  # type: ignore[arg-type]


def _solve(spec: PriorSpec, t: Array, d: Array) -> Solution:
    return as_parameters(solve(spec, Fields.of(t, d)))


def solve_all(spec: PriorSpec, t: np.ndarray, d: np.ndarray) -> Any:
    """A `Solution` for each problem, stacked, with a dict of parameters as its prior."""
    return run_batch(_solve, (spec,), (t, d))


def point_marginals(parameters: dict[str, np.ndarray], t: np.ndarray, d: np.ndarray) -> Marginals:
    return Marginals({name: value[:, None] for name, value in parameters.items()}, t[:, None], d, np.ones((len(t), 1)))


def fit_independent(spec: PriorSpec, t: np.ndarray, d: np.ndarray, null: np.ndarray, options: Options) -> Posterior:
    """`null` is log p(data | β = 0)."""
    parameters, converged, steps, gain = solve_all(spec, t, d)
    uncertainty = Uncertainty(Estimates(spec, parameters, t, d), options.sandwich)
    posterior = Posterior(
        "exact",
        spec,
        parameters,
        sigma2=None,
        converged=converged,
        steps=steps,
        log_likelihood=null + gain,
        has_signal=beats_null(spec, gain),
        marginals=Lazy.of(point_marginals(parameters, t, d)),
        covariance=Lazy(uncertainty.covariance),
        loadings=Lazy(lambda: uncertainty.effects()[0]),
        profile=uncertainty.profile(),
        reason="the observations are independent, so the likelihood is exact",
    )
    posterior.allow_for_prior()
    return posterior
