"""The contract of a posterior, for a batch of problems. Every array has the problems on its first axis."""

import abc
import dataclasses
from collections.abc import Callable
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np

from vebjax.numerics.arrays import rows
from vebjax.numerics.precision import Lazy, current_dtype, precision
from vebjax.posterior import marginals
from vebjax.posterior.marginals import Marginals, Moments
from vebjax.posterior.status import Status
from vebjax.priors.base import Prior
from vebjax.priors.spec import PriorSpec


def normal_quantile(level: float) -> float:
    """The half-width, in standard deviations, of a central interval."""
    return NormalDist().inv_cdf((1 + level) / 2)


def tail_levels(level: float) -> np.ndarray:
    """The probabilities below the two ends of a central interval."""
    return np.array([1 - level, 1 + level]) / 2


def seeds(seed: int, streams: Any, purpose: int) -> np.ndarray:
    """Data for one JAX key a stream."""
    return np.stack([np.random.SeedSequence((seed, int(s), purpose)).generate_state(2) for s in streams])


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Posterior(abc.ABC):
    """What a method returns. It never changes, and its costly parts are computed when first asked for."""

    spec: PriorSpec
    parameters: dict[str, np.ndarray]  # the estimate of each of the prior's parameters
    sigma2: np.ndarray | None  # None for normal means
    status: np.ndarray  # of `Status`
    steps: np.ndarray
    log_likelihood: np.ndarray | None
    has_signal: np.ndarray
    marginals: Lazy[Marginals[np.ndarray]]
    moments: Lazy[Moments[np.ndarray]]
    signs: Lazy[tuple[np.ndarray, np.ndarray]]  # P(β ≤ 0) and P(β ≥ 0)
    covariance: Lazy[np.ndarray]  # of θ̂, with an infinite variance where the data say nothing
    loadings: Lazy[np.ndarray]  # the prior's uncertainty adds ‖loadings·q‖² to the variance of qᵀβ
    explained: Lazy[np.ndarray] | None = None  # draws of the share of variance explained
    dtype: str = dataclasses.field(default_factory=current_dtype)

    @abc.abstractmethod
    def coef_interval(self, level: float, adjusted: bool) -> np.ndarray:
        """(problems, 2, p). `adjusted`, here and below, allows for the prior's uncertainty."""

    @abc.abstractmethod
    def sample(self, count: int, seed: int, streams: np.ndarray) -> np.ndarray:
        """(problems, count, p) draws of β. With the seed, `streams` gives each problem its random numbers."""

    @abc.abstractmethod
    def joint_draw(self, problem: int) -> tuple[Prior, np.ndarray]:
        """One draw of the prior, and one of β under it, (p,)."""

    @abc.abstractmethod
    def projection_variance(self, q: np.ndarray, adjusted: bool) -> np.ndarray:
        """(problems, m): the variance of each row of q, (m, p), times β."""

    @abc.abstractmethod
    def theta_interval(self, level: float) -> np.ndarray | None:
        """(problems, 2, k): ends for each entry of θ, or None if there are none better than Wald's."""

    @abc.abstractmethod
    def independent_fields(self, problems: np.ndarray, overlap: Lazy[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """(t, d), each (problems, draws, p), that are like those of normal means with the same effects.

        `overlap` is each column's sum of squared correlations with the others. Nothing may need compiling.
        """

    @property
    @abc.abstractmethod
    def draw_count(self) -> int:
        """How many draws to take for probabilities of joint events."""

    def allowing_for_prior(self) -> Self:
        """The same posterior, averaged over θ if it is not so already."""
        return self

    @property
    def adjusted_moments(self) -> Moments[np.ndarray]:
        return self.moments.value

    @property
    def diagnostics(self) -> dict[str, np.ndarray]:
        """Measures of convergence beyond the status, by name."""
        return {}

    def predictive_quantile(self, level: float) -> np.ndarray:
        """(problems,): the half-width, in SDs, of a central interval for a new response."""
        return np.full(len(self), normal_quantile(level))

    def interval(self, q: np.ndarray, level: float, adjusted: bool) -> np.ndarray:
        """(problems, 2, m): for each row of q, (m, p), times β."""
        centre = self.moments.value.mean @ q.T
        half = normal_quantile(level) * np.sqrt(self.projection_variance(q, adjusted))
        return np.stack([centre - half, centre + half], axis=1)

    def __len__(self) -> int:
        return len(self.status)

    @property
    def converged(self) -> np.ndarray:
        return self.status == Status.CONVERGED

    def prior_of(self, problem: int) -> Prior:
        return self.spec.prior.replace(**rows(self.parameters, problem))

    def _over(self, function: Callable, laws: Marginals[np.ndarray], *each: Any, **options: Any) -> Any:
        """`marginals.for_all`, in the precision of the fit."""
        with precision(self.dtype):
            return marginals.for_all(function, self.spec.prior, laws, *each, **options)

    def _quantiles(self, laws: Marginals[np.ndarray], level: float) -> np.ndarray:
        levels = np.broadcast_to(tail_levels(level)[:, None], (len(self), 2, 1))
        return self._over(marginals.quantiles, laws, levels)

    def stderr(self) -> dict[str, np.ndarray]:
        """For each free parameter, in its own shape."""
        errors = {}
        for name in self.spec.free:
            own = np.array(self.spec.theta_names) == name
            block = self.covariance.value[:, own][:, :, own]
            variances = np.diagonal(block, axis1=1, axis2=2)
            if self.spec.prior.constraints[name].kind == "simplex":
                variances = np.column_stack([variances, block.sum(axis=(1, 2))])
            errors[name] = np.sqrt(np.maximum(variances, 0)).reshape(self.parameters[name].shape)
        return errors

    def conf_int(self, level: float) -> dict[str, np.ndarray]:
        """For each free parameter, (problems, 2, ...), inside its limits."""
        ends = self.theta_interval(level) if self.spec.free else None
        intervals = {}
        for name, error in self.stderr().items():
            constraint, value = self.spec.prior.constraints[name], self.parameters[name][:, None]
            half = normal_quantile(level) * np.stack([-error, error], axis=1)
            if ends is not None and constraint.kind != "simplex":
                interval = ends[:, :, np.array(self.spec.theta_names) == name].reshape(half.shape)
            elif constraint.open_below:
                # Wald's interval on the log scale, which cannot cross the limit.
                with np.errstate(over="ignore", divide="ignore"):
                    interval = constraint.low + (value - constraint.low) * np.exp(half / (value - constraint.low))
            else:
                interval = value + half
            low, high = self.spec.bounds.get(name, (-np.inf, np.inf))
            intervals[name] = np.clip(interval, np.maximum(low, constraint.low), np.minimum(high, constraint.high))
        return intervals


class SubBatch(NamedTuple):
    """Those problems of a batch that one run of one method fitted."""

    places: np.ndarray  # each problem's place in the whole batch, or −1 if another sub-batch replaces it
    posterior: Posterior
    method: str
    reason: str  # why that method was taken
