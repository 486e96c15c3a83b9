"""A posterior that is known by draws."""

import dataclasses

import numpy as np

from vebjax.numerics.arrays import rows
from vebjax.numerics.precision import Lazy
from vebjax.posterior.base import Posterior, tail_levels
from vebjax.posterior.marginals import Marginals
from vebjax.priors.base import Prior

_FIELD_DRAWS = 8  # on which other forms of the prior are weighed; more would add time, and change few choices
_PLUGIN_DRAWS = 64  # of the fields, over which the posterior under one prior is averaged


def _central_ends(draws: np.ndarray, level: float) -> np.ndarray:
    """(problems, 2, m) from (problems, draws, m). Ends are draws themselves, so that one may be exactly zero."""
    return np.quantile(draws, tail_levels(level), axis=1, method="inverted_cdf").swapaxes(0, 1).astype(float)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class SampledPosterior(Posterior):
    """Draws are (problems, draws, ...). `marginals` holds the prior and the fields of each."""

    beta_draws: np.ndarray
    theta_draws: np.ndarray
    sigma2_draws: np.ndarray
    noise_freedom: np.ndarray  # the degrees of freedom of a Student's t with the tails that σ²'s uncertainty gives
    r_hat: np.ndarray  # the worst over the quantities that are watched
    effective_size: np.ndarray

    @property
    def draw_count(self) -> int:
        return self.beta_draws.shape[1]

    @property
    def diagnostics(self) -> dict[str, np.ndarray]:
        return {"r_hat": self.r_hat, "effective_size": self.effective_size}

    def coef_interval(self, level: float, adjusted: bool) -> np.ndarray:
        if adjusted:
            return _central_ends(self.beta_draws, level)
        laws = self.marginals.value
        some = np.unique(np.linspace(0, self.draw_count - 1, _PLUGIN_DRAWS).astype(int))
        held = {name: np.repeat(value[:, None], len(some), axis=1) for name, value in self.parameters.items()}
        return self._quantiles(Marginals(held, laws.t[:, some], laws.d, laws.noise_precision[:, some]), level)

    def sample(self, count: int, seed: int, streams: np.ndarray) -> np.ndarray:
        picks = np.resize(np.random.default_rng(seed).permutation(self.draw_count), count)
        return self.beta_draws[:, picks].astype(float)

    def joint_draw(self, problem: int) -> tuple[Prior, np.ndarray]:
        last = problem, -1
        return self.spec.prior.replace(**rows(self.marginals.value.parameters, last)), self.beta_draws[last]

    def independent_fields(self, problems: np.ndarray, overlap: Lazy[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Correlated columns share their fields' noise, which would count many times over. So most of it is redrawn."""
        laws = self.marginals.value
        chosen = np.ix_(problems, np.linspace(0, self.draw_count - 1, _FIELD_DRAWS).astype(int))
        d = laws.d[problems, None] * laws.noise_precision[chosen][..., None].astype(float)
        signal, kept = d * self.beta_draws[chosen], 1 / (1 + overlap.value)
        fresh = np.sqrt(d) * np.random.default_rng(0).standard_normal(d.shape)
        return signal + np.sqrt(kept) * (laws.t[chosen] - signal) + np.sqrt(1 - kept) * fresh, d

    def projection_variance(self, q: np.ndarray, adjusted: bool) -> np.ndarray:
        total = (self.beta_draws @ q.T).var(axis=1)
        return total if adjusted else np.maximum(total - np.sum((self.loadings.value @ q.T) ** 2, axis=1), 0)

    def interval(self, q: np.ndarray, level: float, adjusted: bool) -> np.ndarray:
        return _central_ends(self.beta_draws @ q.T, level) if adjusted else super().interval(q, level, adjusted)

    def predictive_quantile(self, level: float) -> np.ndarray:
        from scipy.special import stdtrit

        return stdtrit(self.noise_freedom, (1 + level) / 2)

    def theta_interval(self, level: float) -> np.ndarray:
        """Posterior quantiles, stretched about the median by as much as a sandwich has widened the covariance."""
        ends = np.quantile(self.theta_draws, tail_levels(level), axis=1).swapaxes(0, 1)
        centre = np.median(self.theta_draws, axis=1, keepdims=True)
        variances = np.diagonal(self.covariance.value, axis1=1, axis2=2)
        widening = np.sqrt(variances / np.maximum(self.theta_draws.var(axis=1), 1e-300))
        return centre + (ends - centre) * widening[:, None]
