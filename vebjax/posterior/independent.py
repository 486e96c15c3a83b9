"""A posterior under one estimate of θ, in which the coefficients are independent."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from vebjax.model.regression import Regression
from vebjax.numerics.arrays import rows
from vebjax.numerics.precision import Lazy, precision
from vebjax.posterior import marginals
from vebjax.posterior.base import Posterior, normal_quantile, seeds
from vebjax.posterior.information import profile_ends
from vebjax.posterior.marginals import Marginals, Moments
from vebjax.posterior.plausible import plausible_priors, point_count
from vebjax.posterior.uncertainty import Estimates, Profile
from vebjax.priors.base import Prior
from vebjax.priors.spec import PriorSpec

_NEGLIGIBLE_EXCESS = 0.1  # of the posterior variance, below which the delta method stands for averaging over θ
_EVENT_DRAWS = 2000  # which give a probability near 0.95 to within 0.005
_SHARE_DRAWS = 400  # of the share of variance explained


class Averaged(NamedTuple):
    """The posterior averaged over plausible priors, whose `parameters` are (problems, points, ...)."""

    parameters: dict[str, np.ndarray]
    moments: Moments[np.ndarray]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class IndependentPosterior(Posterior):
    """Coefficient j has the law of the prior tilted by its field."""

    profile: Profile | None = None
    averaged: Lazy[Averaged | None] = dataclasses.field(default_factory=lambda: Lazy.of(None))

    @classmethod
    def on_fields(
        cls,
        fields: Lazy[tuple[np.ndarray, np.ndarray]],
        spec: PriorSpec,
        parameters: dict[str, np.ndarray],
        **rest: Any,
    ) -> Self:
        """`fields` gives (t, d), each (problems, p). `rest` holds the other members, bar those that follow."""

        def single_term() -> Marginals[np.ndarray]:
            t, d = fields.value
            return Marginals(rows(parameters, np.s_[:, None]), t[:, None], d, np.ones((len(t), 1)))

        laws = Lazy(single_term)
        moments = Lazy(lambda: marginals.for_all(marginals.moments, spec.prior, laws.value))
        signs = Lazy(lambda: marginals.for_all(marginals.signs, spec.prior, laws.value))
        return cls(spec=spec, parameters=parameters, marginals=laws, moments=moments, signs=signs, **rest)

    def allowing_for_prior(self) -> Self:
        averaged = Lazy(self._average)
        signs = Lazy(lambda: self._over(marginals.signs, self._marginals_under(averaged.value)))
        return dataclasses.replace(self, averaged=averaged, signs=signs)

    def _average(self) -> Averaged | None:
        """None where the estimate is as good as the average, or must serve for it."""
        laws = self.marginals.value
        if not point_count(self.spec, laws.t.shape[-1]):
            return None
        parameters, is_tight = Estimates(self.spec, self.parameters, laws.t[:, 0], laws.d).evaluate(plausible_priors)
        if is_tight.all():
            return None
        return Averaged(parameters, self._over(marginals.moments, self._with_priors(parameters)))

    def _with_priors(self, parameters: dict[str, np.ndarray]) -> Marginals[np.ndarray]:
        points = next(iter(parameters.values())).shape[1]
        return self.marginals.value._replace(parameters=parameters, noise_precision=np.ones((len(self), points)))

    def _marginals_under(self, averaged: Averaged | None) -> Marginals[np.ndarray]:
        return self.marginals.value if averaged is None else self._with_priors(averaged.parameters)

    @property
    def _adjusted_marginals(self) -> Marginals[np.ndarray]:
        return self._marginals_under(self.averaged.value)

    @property
    def adjusted_moments(self) -> Moments[np.ndarray]:
        """With the variance taken about the plug-in mean, which stays the estimate."""
        plugin, averaged = self.moments.value, self.averaged.value
        if averaged is None:
            return plugin
        mean, var, null = averaged.moments
        return Moments(plugin.mean, var + (mean - plugin.mean) ** 2, null)

    def independent_fields(self, problems: np.ndarray, overlap: Lazy[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """After `veb` the marginals take many sweeps to find, so the fields that θ was fitted on stand in."""
        if self.profile is None:
            return self.marginals.value.t[problems], self.marginals.value.d[problems, None]
        return self.profile.t[problems, None], self.profile.d[problems, None]

    @property
    def draw_count(self) -> int:
        return _EVENT_DRAWS

    def coef_interval(self, level: float, adjusted: bool) -> np.ndarray:
        return self._quantiles(self._adjusted_marginals if adjusted else self.marginals.value, level)

    def sample(self, count: int, seed: int, streams: np.ndarray) -> np.ndarray:
        return self._independent_draws(self._adjusted_marginals, count, seeds(seed, streams, 0))

    def joint_draw(self, problem: int) -> tuple[Prior, np.ndarray]:
        draws = self._independent_draws(rows(self.marginals.value, [problem]), 1, seeds(0, [problem], 0))
        return self.prior_of(problem), draws[0, 0]

    def _independent_draws(self, laws: Marginals[np.ndarray], count: int, keys: np.ndarray) -> np.ndarray:
        shared = np.zeros(count), laws.t.shape[-1]
        return self._over(marginals.independent_draws, laws, keys, shared=shared, rows=count)

    def theta_interval(self, level: float) -> np.ndarray | None:
        """Likelihood-ratio intervals."""
        if self.profile is None:
            return None
        t, d, inflation = self.profile
        with precision(self.dtype):
            roots = normal_quantile(level) * np.sqrt(inflation.value)
            return Estimates(self.spec, self.parameters, t, d).evaluate(profile_ends, roots)

    def projection_variance(self, q: np.ndarray, adjusted: bool) -> np.ndarray:
        if not adjusted:
            return self._quadratic_form(q, self.moments.value.var)
        by_theta = np.sum((self.loadings.value @ q.T) ** 2, axis=1)
        return self._quadratic_form(q, self._variance_beside_loadings()) + by_theta

    def _variance_beside_loadings(self) -> np.ndarray:
        """Near a boundary the delta method misses much of the prior's uncertainty, and averaging supplies the rest."""
        plugin = self.moments.value.var
        if self.averaged.value is None:
            return plugin
        rest = np.maximum(self.adjusted_moments.var - np.sum(self.loadings.value**2, axis=1), plugin)
        is_irregular = rest.sum(axis=1) > (1 + _NEGLIGIBLE_EXCESS) * plugin.sum(axis=1)
        return np.where(is_irregular[:, None], rest, plugin)

    def _quadratic_form(self, q: np.ndarray, var: np.ndarray) -> np.ndarray:
        """(problems, m): qᵀCq, for the covariance C that has these variances."""
        return var @ (q * q).T

    def _deviations(self, problem: int, normal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Draws of β less its mean, from standard normal ones: for the energy's own square, and for all else."""
        deviations = normal * np.sqrt(self.moments.value.var[problem])
        return deviations, deviations

    def with_variance_explained(self, problem: Regression, loadings: Lazy[np.ndarray], seed: int) -> Self:
        """`loadings`, (problems, k), are those of θ̂'s error on the share ‖Xβ‖² / (‖Xβ‖² + ‖y − Xβ‖²)."""

        def draws_of(r: int) -> np.ndarray:
            # The share depends on so many coefficients that normal draws will do.
            random = np.random.default_rng((seed, problem.streams[r]))
            mean = self.moments.value.mean[r]
            spread, noise = self._deviations(r, random.standard_normal((_SHARE_DRAWS, len(mean))))
            energies = (mean + 2 * noise) * problem.design.times(mean) + spread * problem.design.times(spread)
            by_theta = np.linalg.norm(loadings.value[r]) * random.standard_normal(_SHARE_DRAWS)
            return np.clip(problem.share_explained(r, energies, mean + noise) + by_theta, 0, 1)

        return dataclasses.replace(self, explained=Lazy(lambda: np.stack([draws_of(r) for r in range(len(self))])))
