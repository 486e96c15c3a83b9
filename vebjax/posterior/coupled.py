"""A posterior with tilted marginals, joined by the correlations of a Gaussian approximation."""

import dataclasses
from functools import cached_property

import numpy as np

from vebjax.model.resolvents import Spectrum
from vebjax.numerics.arrays import as_inputs
from vebjax.posterior import marginals
from vebjax.posterior.independent import IndependentPosterior

_FARTHEST = 5  # SDs; beyond it a probability would round to 1 in single precision


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class CoupledPosterior(IndependentPosterior):
    """The approximation's covariance is v·(I + cXᵀX)⁻¹, with v and c = v/σ² for each problem."""

    eigenvectors: np.ndarray  # of XᵀX
    eigenvalues: np.ndarray
    site_variance: np.ndarray  # v
    signal_to_noise: np.ndarray  # c

    @cached_property
    def _spectrum(self) -> Spectrum:
        return Spectrum.of(*as_inputs(self.eigenvectors, self.eigenvalues))

    def _times_root(self, problem: int, vectors: np.ndarray) -> np.ndarray:
        """Each row times the symmetric square root of the covariance."""
        shrink = 1 - 1 / np.sqrt(1 + self.signal_to_noise[problem] * self.eigenvalues)
        removed = (vectors @ self.eigenvectors * shrink) @ self.eigenvectors.T
        return np.sqrt(self.site_variance[problem]) * (vectors - removed)

    def _gaussian_sd(self, problem: int) -> np.ndarray:
        diagonal, _ = self._spectrum.diagonals(self.signal_to_noise[problem])
        return np.sqrt(self.site_variance[problem] * diagonal)

    def sample(self, count: int, seed: int, streams: np.ndarray) -> np.ndarray:
        """By a Gaussian copula."""
        from scipy.special import ndtr

        def scores(problem: int) -> np.ndarray:
            normal = np.random.default_rng((seed, streams[problem])).standard_normal((count, len(self.eigenvectors)))
            return self._times_root(problem, normal) / self._gaussian_sd(problem)

        levels = ndtr(np.stack([scores(r) for r in range(len(self))]).clip(-_FARTHEST, _FARTHEST))
        return self._over(marginals.draws_at, self._adjusted_marginals, by_coefficient=(levels,), rows=count)

    def _quadratic_form(self, q: np.ndarray, var: np.ndarray) -> np.ndarray:
        rooted = (self._times_root(r, q * np.sqrt(var[r]) / self._gaussian_sd(r)) for r in range(len(self)))
        return np.stack([np.sum(each**2, axis=1) for each in rooted])

    def _deviations(self, problem: int, normal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # The Gaussian approximation is right for the average square, but large effects need their own variances.
        spread = self._times_root(problem, normal)
        return spread, spread * np.sqrt(self.moments.value.var[problem]) / self._gaussian_sd(problem)
