"""What the paper's estimators and baselines share: an estimate of θ, then the mean-field posterior under it."""

import dataclasses
import functools
from typing import Any, Self

import numpy as np

from vebjax.estimation.fixed_point import Approximation
from vebjax.methods.base import Options
from vebjax.methods.evidence import beats_null, has_any_signal
from vebjax.methods.exact import Solutions
from vebjax.methods.iterative import response_at
from vebjax.methods.mean_field import MEAN_FIELD, MeanField, mean_field_at, swept_design
from vebjax.methods.padded_design import PaddedDesign
from vebjax.model.regression import Regression
from vebjax.numerics.precision import Lazy
from vebjax.posterior.base import Posterior
from vebjax.posterior.independent import IndependentPosterior
from vebjax.posterior.information import expected_response
from vebjax.posterior.status import Status, status_of
from vebjax.posterior.uncertainty import Estimates, Uncertainty
from vebjax.priors.spec import PriorSpec


@dataclasses.dataclass(frozen=True)
class PluginFit:
    """A batch with its σ² and its marginal fields (t, d), ready to take an estimate of θ."""

    problem: Regression
    spec: PriorSpec
    options: Options
    sigma2: np.ndarray
    fields: tuple[np.ndarray, np.ndarray]
    _padded: Lazy[PaddedDesign]  # made once, since the sites of a mean-field fit hold its padding

    @classmethod
    def of(cls, problem: Regression, spec: PriorSpec, options: Options) -> Self:
        """σ² is as given, or from least squares (equation (12)), or failing residuals from the bound (8)."""
        if problem.sigma2 is not None:
            sigma2 = problem.sigma2
        elif problem.has_residuals:
            sigma2 = problem.least_squares_variance()
        else:
            sigma2 = np.asarray(MeanField().run(problem, spec, options).sigma2)
        return cls(problem, spec, options, sigma2, problem.fields(sigma2), Lazy(lambda: swept_design(problem, spec)))

    def of_maximiser(self, found: Solutions[np.ndarray], has_profile: bool) -> Posterior:
        """For an estimate that has the likelihood, and the limiting variance, of the marginal fields."""
        uncertainty = self._marginal_uncertainty(found)
        return self._posterior(
            found,
            self._mean_field(found),
            Lazy.of(uncertainty),
            log_likelihood=self.problem.null_log_likelihood(self.sigma2) + found.objective,
            has_signal=beats_null(self.spec, found.objective),
            profile=uncertainty.profile() if has_profile else None,
        )

    def of_baseline(
        self,
        found: Solutions[np.ndarray],
        covariance: np.ndarray | None = None,
        failure: Status = Status.STEP_LIMIT_REACHED,
    ) -> Posterior:
        """For an estimate with no likelihood. Without a `covariance` of its own, it is taken to be efficient."""
        mean_field = self._mean_field(found)
        if covariance is None:
            uncertainty = Lazy(lambda: self._moving_uncertainty(found, mean_field.value))
        else:
            uncertainty = Lazy.of(self._marginal_uncertainty(found))
        has_signal = has_any_signal(self.spec, self.problem)
        return self._posterior(
            found, mean_field, uncertainty, covariance, failure, log_likelihood=None, has_signal=has_signal
        )

    def _mean_field(self, found: Solutions[np.ndarray]) -> Lazy[Approximation]:
        return Lazy(lambda: mean_field_at(self._padded.value, self.spec, found.parameters, self.sigma2))

    def _marginal_uncertainty(self, found: Solutions[np.ndarray]) -> Uncertainty:
        estimates = Estimates(self.spec, found.parameters, *self.fields)
        return Uncertainty(
            estimates, self.options.sandwich, for_projections=lambda: estimates.response(expected_response)
        )

    def _moving_uncertainty(self, found: Solutions[np.ndarray], mean_field: Approximation) -> Uncertainty:
        respond = functools.partial(response_at, MEAN_FIELD, self._padded.value, self.spec, mean_field, False)
        estimates = Estimates(self.spec, found.parameters, np.asarray(mean_field.t), self.fields[1])
        return Uncertainty(estimates, self.options.sandwich, respond if self.spec.free else None)

    def _posterior(
        self,
        found: Solutions[np.ndarray],
        mean_field: Lazy[Approximation],
        uncertainty: Lazy[Uncertainty],
        covariance: np.ndarray | None = None,
        failure: Status = Status.STEP_LIMIT_REACHED,
        **rest: Any,
    ) -> Posterior:
        posterior = IndependentPosterior.on_fields(
            Lazy(lambda: (np.asarray(mean_field.value.t), np.asarray(mean_field.value.d))),
            self.spec,
            found.parameters,
            sigma2=self.sigma2,
            status=status_of(found.converged, found.parameters, failure),
            steps=found.steps,
            covariance=Lazy(lambda: uncertainty.value.covariance() if covariance is None else covariance),
            loadings=Lazy(lambda: uncertainty.value.loadings(covariance).on_means),
            **rest,
        )
        on_share = Lazy(lambda: self._moving_uncertainty(found, mean_field.value).loadings(covariance).on_share)
        return posterior.with_variance_explained(self.problem, on_share, self.options.seed)
