"""Maximum likelihood on fields that do not move with θ: exact for normal means, and the first step of `veb`."""

from typing import Generic, NamedTuple

import numpy as np

from vebjax.estimation.likelihood import Fields
from vebjax.estimation.solver import Solution, solve
from vebjax.methods.base import Method, Options
from vebjax.methods.evidence import beats_null
from vebjax.model.problem import NormalMeans
from vebjax.numerics.arrays import Array, Table
from vebjax.numerics.padding import Padding
from vebjax.numerics.precision import Lazy
from vebjax.posterior.base import Posterior
from vebjax.posterior.independent import IndependentPosterior
from vebjax.posterior.status import status_of
from vebjax.posterior.uncertainty import Estimates, Uncertainty
from vebjax.priors.spec import PriorSpec


class Solutions(NamedTuple, Generic[Table]):
    """A `Solution` for each problem, stacked. Only the prior's parameters are kept, and not its features."""

    parameters: dict[str, Table]
    converged: Table
    steps: Table
    objective: Table

    @staticmethod
    def of(solution: Solution) -> "Solutions[Array]":
        return Solutions(solution.prior.parameters(), solution.converged, solution.steps, solution.objective)


def _solve(spec: PriorSpec, t: Array, d: Array) -> Solutions[Array]:
    return Solutions.of(solve(spec, Fields.padded(t, d)))


def solve_all(spec: PriorSpec, t: np.ndarray, d: np.ndarray) -> Solutions[np.ndarray]:
    """For fields of shape (problems, p)."""
    padding = Padding.of(spec.prior, t.shape)
    return padding.run(_solve, (spec,), padding.add((t, d)))


class Exact(Method[NormalMeans]):
    """θ̂ = argmax Σⱼ F(θ; xⱼ/seⱼ², 1/seⱼ²), which is the log-likelihood of normal means up to a constant."""

    name = "exact"
    merit = "the observations are independent, so the likelihood is exact"
    IS_IMPLIED = True

    def run(self, problem: NormalMeans, spec: PriorSpec, options: Options) -> Posterior:
        found = solve_all(spec, problem.t, problem.d)
        uncertainty = Uncertainty(Estimates(spec, found.parameters, problem.t, problem.d), options.sandwich)
        return IndependentPosterior.on_fields(
            Lazy.of((problem.t, problem.d)),
            spec,
            found.parameters,
            sigma2=None,
            status=status_of(found.converged, found.parameters),
            steps=found.steps,
            log_likelihood=problem.null_log_likelihood + found.objective,
            has_signal=beats_null(spec, found.objective),
            covariance=Lazy(uncertainty.covariance),
            loadings=Lazy(lambda: uncertainty.loadings().on_means),
            profile=uncertainty.profile(),
        )
