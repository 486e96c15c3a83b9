"""Fits on fields that do not move with θ: normal means, and the first step of `veb`."""

from typing import Any

import numpy as np

from vebjax.fitting.evidence import beats_null
from vebjax.fitting.options import Options
from vebjax.fitting.uncertainty import Estimates, Uncertainty
from vebjax.methods.likelihood import Fields
from vebjax.methods.solver import Solution, solve
from vebjax.numerics.arrays import Array
from vebjax.numerics.batching import run_batch
from vebjax.numerics.precision import Later
from vebjax.posterior.marginals import Marginals
from vebjax.posterior.state import Posterior
from vebjax.priors.search import Search


def as_parameters(found: Solution) -> Solution:
    """Only the parameters need to be stacked over problems, not a prior's features."""
    return found._replace(prior=found.prior.parameters())  # type: ignore[arg-type]


def _solve(search: Search, t: Array, d: Array) -> Solution:
    return as_parameters(solve(search, Fields.of(t, d)))


def solve_all(search: Search, t: np.ndarray, d: np.ndarray) -> Any:
    """A `Solution` for each problem, stacked, with a dict of parameters as its prior."""
    return run_batch(_solve, (search,), (t, d))


def point_marginals(parameters: dict[str, np.ndarray], t: np.ndarray, d: np.ndarray) -> Marginals:
    return Marginals({name: value[:, None] for name, value in parameters.items()}, t[:, None], d, np.ones((len(t), 1)))


def fit_independent(search: Search, t: np.ndarray, d: np.ndarray, null: np.ndarray, options: Options) -> Posterior:
    """`null` is log p(data | β = 0)."""
    parameters, converged, steps, gain = solve_all(search, t, d)
    uncertainty = Uncertainty(Estimates(search, parameters, t, d), options.sandwich)
    posterior = Posterior(
        "exact",
        search,
        parameters,
        sigma2=None,
        converged=converged,
        steps=steps,
        log_likelihood=null + gain,
        has_signal=beats_null(search, gain),
        marginals=Later.of(point_marginals(parameters, t, d)),
        covariance=Later(uncertainty.covariance),
        loadings=Later(lambda: uncertainty.effects()[0]),
        profile=uncertainty.profile(),
        reason="the observations are independent, so the likelihood is exact",
    )
    posterior.allow_for_prior()
    return posterior
