"""The posterior of a batch of problems under one method. Every array has the problems on its first axis."""

import dataclasses
from collections.abc import Callable
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from vebjax.estimation.likelihood import Fields
from vebjax.numerics.arrays import rows
from vebjax.numerics.batching import run_batch
from vebjax.numerics.precision import Lazy, current_dtype, precision
from vebjax.posterior import marginals
from vebjax.posterior.information import profile_ends
from vebjax.posterior.marginals import Marginals, Moments
from vebjax.posterior.plausible import Plausible, plausible_priors, point_count
from vebjax.priors.spec import PriorSpec

_PLUGIN_DRAWS = 64  # of a sampler's fields, over which the posterior under one prior is averaged
_NEGLIGIBLE_EXCESS = 0.1  # of the posterior variance, below which the delta method stands for averaging over θ


class Coupled(NamedTuple):
    """`tap`'s covariance: v·(I + cXᵀX)⁻¹, where XᵀX has these eigenvectors and eigenvalues."""

    vectors: np.ndarray
    values: np.ndarray
    c: np.ndarray
    v: np.ndarray

    def root(self, problem: int, vectors: np.ndarray) -> np.ndarray:
        """Each row times the symmetric square root of the covariance."""
        shrink = 1 - 1 / np.sqrt(1 + self.c[problem] * self.values)
        return np.sqrt(self.v[problem]) * (vectors - (vectors @ self.vectors * shrink) @ self.vectors.T)

    def sd(self, problem: int) -> np.ndarray:
        squares = self.vectors**2
        outside = np.maximum(1 - squares.sum(1), 0)
        return np.sqrt(self.v[problem] * (outside + squares @ (1 / (1 + self.c[problem] * self.values))))


class Draws(NamedTuple):
    """A sampler's draws, (problems, draws, ...), and the worst of its diagnostics."""

    beta: np.ndarray
    theta: np.ndarray
    sigma2: np.ndarray
    r_hat: np.ndarray
    effective_size: np.ndarray


class Profile(NamedTuple):
    """Fields whose likelihood gives intervals for θ, once its curvature is divided by `inflation`."""

    t: np.ndarray
    d: np.ndarray
    inflation: Lazy[np.ndarray]


def normal_quantile(level: float) -> float:
    """The half-width, in standard deviations, of a central interval."""
    return NormalDist().inv_cdf((1 + level) / 2)


def seeds(seed: int, streams: Any, purpose: int) -> np.ndarray:
    """Data for one JAX key a stream."""
    return np.stack([np.random.SeedSequence((seed, int(s), purpose)).generate_state(2) for s in streams])


def _profile(spec: PriorSpec, parameters: dict, t: np.ndarray, d: np.ndarray, roots: np.ndarray) -> np.ndarray:
    return profile_ends(spec.with_start(parameters), Fields.of(t, d), roots)


def _plausible(spec: PriorSpec, parameters: dict, t: np.ndarray, d: np.ndarray) -> Plausible:
    return plausible_priors(spec.with_start(parameters), Fields.of(t, d))


class Averaged(NamedTuple):
    """The posterior averaged over plausible priors, whose `parameters` are (problems, points, ...)."""

    parameters: dict[str, np.ndarray]
    moments: Moments


@dataclasses.dataclass
class Posterior:
    """Costly parts are computed when first asked for.

    `covariance` is that of θ̂, with an infinite variance where the data say nothing. The prior's uncertainty adds
    ‖loadings·q‖² to the variance of qᵀβ. `explained` holds draws of the share of variance explained.
    """

    method: str
    spec: PriorSpec
    parameters: dict[str, np.ndarray]
    sigma2: np.ndarray | None
    converged: np.ndarray
    steps: np.ndarray
    log_likelihood: np.ndarray | None
    has_signal: np.ndarray
    marginals: Lazy[Marginals]
    covariance: Lazy[np.ndarray]
    loadings: Lazy[np.ndarray]
    explained: Lazy[np.ndarray] | None = None
    profile: Profile | None = None
    coupled: Coupled | None = None
    draws: Draws | None = None
    twins: np.ndarray | None = None  # for each column, the first that is identical to it
    reason: str = ""
    dtype: str = dataclasses.field(default_factory=current_dtype)
    moments: Lazy[Moments] = None  # type: ignore[assignment]
    signs: Lazy[tuple[np.ndarray, np.ndarray]] = None  # type: ignore[assignment]
    averaged: Lazy[Averaged | None] = dataclasses.field(default_factory=lambda: Lazy.of(None))

    def __post_init__(self) -> None:
        self.moments = self.moments or Lazy(self._moments)
        self.signs = self.signs or Lazy(
            lambda: tuple(map(self.pool_twins, self._over(self.adjusted_marginals, marginals.signs)))
        )  # type: ignore[arg-type,return-value]

    def __len__(self) -> int:
        return len(self.converged)

    def _over(self, laws: Marginals, function: Callable, *each: Any, shared: tuple = (), row_bytes: int = 1) -> Any:
        with precision(self.dtype):
            return run_batch(function, (self.spec.prior, *shared), (laws, *each), row_bytes=row_bytes)

    @property
    def fields(self) -> Marginals:
        """Fields that cost nothing more to read: those that θ was fitted on, where the marginals are yet to be found."""
        if self.profile is None:
            return self.marginals.value
        return Marginals({}, self.profile.t[:, None], self.profile.d, np.ones((len(self), 1)))

    def allow_for_prior(self) -> None:
        """Let probabilities, intervals and draws average over θ. A sampler's do so already."""
        if self.draws is None:
            self.averaged = Lazy(self._average)

    def _average(self) -> Averaged | None:
        _, t, d, _ = self.marginals.value
        if not point_count(self.spec, t.shape[-1]):
            return None
        parameters, is_tight = run_batch(_plausible, (self.spec,), (self.parameters, t[:, 0], d))
        if is_tight.all():
            return None
        return Averaged(parameters, self._over(self._marginals_under(parameters), marginals.moments))

    def _marginals_under(self, parameters: dict[str, np.ndarray]) -> Marginals:
        points = next(iter(parameters.values())).shape[1]
        return self.marginals.value._replace(parameters=parameters, noise_precision=np.ones((len(self), points)))

    @property
    def adjusted_marginals(self) -> Marginals:
        averaged = self.averaged.value
        return self.marginals.value if averaged is None else self._marginals_under(averaged.parameters)

    @property
    def adjusted_moments(self) -> Moments:
        """With the variance taken about the plug-in mean, which stays the estimate."""
        plugin, averaged = self.moments.value, self.averaged.value
        if averaged is None:
            return plugin
        mean, var, null = averaged.moments
        return Moments(plugin.mean, var + (mean - plugin.mean) ** 2, null)

    def pool_twins(self, values: np.ndarray) -> np.ndarray:
        """Identical columns have identical posteriors, so their Monte Carlo estimates are pooled."""
        if self.twins is None:
            return values
        totals = np.stack([np.bincount(self.twins, row) for row in values])
        return totals[:, self.twins] / np.bincount(self.twins)[self.twins]

    def _moments(self) -> Moments:
        mean, var, null = self._over(self.marginals.value, marginals.moments)
        pooled = self.pool_twins(mean)
        return Moments(
            pooled, var if self.twins is None else self.pool_twins(var + (mean - pooled) ** 2), self.pool_twins(null)
        )

    def coef_interval(self, level: float, adjusted: bool) -> np.ndarray:
        """(problems, 2, p)."""
        levels = np.array([1 - level, 1 + level]) / 2
        if self.draws is not None and adjusted:
            return np.quantile(self.draws.beta, levels, axis=1, method="inverted_cdf").swapaxes(0, 1).astype(float)
        laws = self.adjusted_marginals if adjusted else self._plugin_marginals()
        return self._over(laws, marginals.quantiles, np.broadcast_to(levels[:, None], (len(self), 2, 1)))

    def _plugin_marginals(self) -> Marginals:
        _, t, d, noise_precision = self.marginals.value
        some = np.unique(np.linspace(0, t.shape[1] - 1, _PLUGIN_DRAWS).astype(int))
        held = {name: np.repeat(value[:, None], len(some), axis=1) for name, value in self.parameters.items()}
        return Marginals(held, t[:, some], d, noise_precision[:, some])

    def one_draw(self, problem: int) -> np.ndarray:
        """(p,): each coefficient drawn from its own plug-in law."""
        laws, key = rows(self.marginals.value, [problem]), seeds(0, [problem], 0)
        return self._over(laws, marginals.independent_draws, key, shared=(np.zeros(1),))[0, 0]

    def sample(self, count: int, seed: int, streams: np.ndarray) -> np.ndarray:
        """(problems, count, p)."""
        if self.draws is not None:
            picks = np.resize(np.random.default_rng(seed).permutation(self.draws.beta.shape[1]), count)
            return self.draws.beta[:, picks].astype(float)
        p = self.marginals.value.t.shape[-1]
        if self.coupled is None:
            keys = seeds(seed, streams, 0)
            return self._over(
                self.adjusted_marginals,
                marginals.independent_draws,
                keys,
                shared=(np.zeros(count),),
                row_bytes=8 * count * p,
            )
        from scipy.special import ndtr

        # A Gaussian copula: the tilted marginals, with the correlations of the Gaussian approximation.
        normals = [np.random.default_rng((seed, s)).standard_normal((count, p)) for s in streams]
        scores = np.stack([self.coupled.root(r, z) / self.coupled.sd(r) for r, z in enumerate(normals)])
        return self._over(self.adjusted_marginals, marginals.draws_at, ndtr(scores.clip(-5, 5)))

    def _variance_beside_loadings(self) -> np.ndarray:
        """Near a boundary the delta method misses much of the prior's uncertainty, and averaging supplies the rest."""
        plugin = self.moments.value.var
        if self.averaged.value is None:
            return plugin
        rest = np.maximum(self.adjusted_moments.var - np.sum(self.loadings.value**2, axis=1), plugin)
        is_irregular = rest.sum(axis=1) > (1 + _NEGLIGIBLE_EXCESS) * plugin.sum(axis=1)
        return np.where(is_irregular[:, None], rest, plugin)

    def projection_variance(self, q: np.ndarray, adjusted: bool) -> np.ndarray:
        """(problems, m): the variance of each row of q times β."""
        if self.draws is not None:
            total = (self.draws.beta @ q.T).var(axis=1)
            return total if adjusted else np.maximum(total - np.sum((self.loadings.value @ q.T) ** 2, axis=1), 0)
        var = self._variance_beside_loadings() if adjusted else self.moments.value.var
        if self.coupled is None:
            plugin = var @ (q * q).T
        else:
            rooted = (self.coupled.root(r, q * np.sqrt(var[r]) / self.coupled.sd(r)) for r in range(len(self)))
            plugin = np.stack([np.sum(each**2, axis=1) for each in rooted])
        return plugin + np.sum((self.loadings.value @ q.T) ** 2, axis=1) if adjusted else plugin

    def predictive_quantile(self, level: float) -> np.ndarray:
        """(problems,): the half-width of a central interval in SDs. Draws of σ² show how much heavier than normal."""
        if self.draws is None:
            return np.full(len(self), normal_quantile(level))
        from scipy.special import stdtrit

        # The log of a chi-square on ν degrees of freedom has a variance of about 2/(ν − 1).
        freedom = 1 + 2 / np.maximum(np.var(np.log(self.draws.sigma2), axis=1), 1e-12)
        return stdtrit(freedom, (1 + level) / 2)

    def interval(self, q: np.ndarray, level: float, adjusted: bool) -> np.ndarray:
        """(problems, 2, m)."""
        centre = self.moments.value.mean @ q.T
        if self.draws is not None and adjusted:
            values = self.draws.beta @ q.T
            ends = np.quantile(values, [(1 - level) / 2, (1 + level) / 2], axis=1, method="inverted_cdf")
            return ends.swapaxes(0, 1)
        half = normal_quantile(level) * np.sqrt(self.projection_variance(q, adjusted))
        return np.stack([centre - half, centre + half], axis=1)

    def stderr(self) -> dict[str, np.ndarray]:
        """For each free parameter, in its own shape."""
        if not self.spec.free:
            return {}
        covariance, theta_names, errors = self.covariance.value, np.array(self.spec.theta_names), {}
        for name in self.spec.free:
            block = covariance[:, theta_names == name][:, :, theta_names == name]
            variances = np.diagonal(block, axis1=1, axis2=2)
            if self.spec.prior.constraints[name].kind == "simplex":
                variances = np.column_stack([variances, block.sum(axis=(1, 2))])
            errors[name] = np.sqrt(np.maximum(variances, 0)).reshape(self.parameters[name].shape)
        return errors

    def conf_int(self, level: float) -> dict[str, np.ndarray]:
        """For each free parameter, (problems, 2, ...): posterior quantiles, likelihood-ratio or Wald intervals."""
        z, theta_names, ends = normal_quantile(level), np.array(self.spec.theta_names), None
        if self.draws is not None:
            theta = self.draws.theta
            ends = np.quantile(theta, [(1 - level) / 2, (1 + level) / 2], axis=1).swapaxes(0, 1)
            centre = np.median(theta, axis=1, keepdims=True)
            widening = np.sqrt(
                np.diagonal(self.covariance.value, axis1=1, axis2=2) / np.maximum(theta.var(axis=1), 1e-300)
            )
            ends = centre + (ends - centre) * widening[:, None]
        elif self.profile is not None and len(theta_names):
            t, d, inflation = self.profile
            with precision(self.dtype):
                ends = run_batch(_profile, (self.spec,), (self.parameters, t, d, z * np.sqrt(inflation.value)))
        intervals = {}
        for name, error in self.stderr().items():
            constraint, value = self.spec.prior.constraints[name], self.parameters[name][:, None]
            half = z * np.stack([-error, error], axis=1)
            if ends is not None and constraint.kind != "simplex":
                interval = ends[:, :, theta_names == name].reshape(half.shape)
            elif constraint.open_below:
                with np.errstate(over="ignore", divide="ignore"):
                    interval = constraint.low + (value - constraint.low) * np.exp(half / (value - constraint.low))
            else:
                interval = value + half
            low, high = self.spec.bounds.get(name, (-np.inf, np.inf))
            intervals[name] = np.clip(interval, np.maximum(low, constraint.low), np.minimum(high, constraint.high))
        return intervals

    def prior_of(self, problem: int) -> Any:
        return self.spec.prior.replace(**rows(self.parameters, problem))
