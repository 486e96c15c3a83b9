"""Do the data speak against β = 0? Under pure noise a narrow slab fits as well as the spike, so θ̂ cannot say."""

import numpy as np

from vebjax.model.regression import Regression
from vebjax.priors.constraints import REAL
from vebjax.priors.spec import PriorSpec

# Log-likelihood units, set so that about 2% of pure-noise problems pass. A free location is one more way to pass.
_THRESHOLD, _FOR_LOCATION = 2.5, 1.5
_CLEAR_ENERGY = 20.0  # ‖Xβ‖²/σ² that nearly every draw must pass; under noise, many are near zero
_SMALL_RANK = 256  # up to which an eigendecomposition takes less time than the shortest run of the sampler


def beats_null(spec: PriorSpec, gain: np.ndarray) -> np.ndarray:
    """For a maximiser that gains so much over β = 0. A fixed prior is taken at its word."""
    if not spec.free:
        return np.isfinite(gain)
    can_shift = not spec.prior.IS_SYMMETRIC and any(c.low == REAL.low for c in spec.prior.constraints.values())
    return gain > _THRESHOLD + _FOR_LOCATION * can_shift


def _gain(problem: Regression, log_det: np.ndarray, explained: np.ndarray) -> np.ndarray:
    """A Gaussian model's log-likelihood ratio against β = 0, at the best σ² if that is unknown."""
    if problem.sigma2 is not None:
        return (explained / problem.sigma2[0] - log_det) / 2
    return -(problem.n * np.log(np.maximum(1 - explained / problem.yty[0], 1e-15)) + log_det) / 2


def _one_effect(problem: Regression) -> float:
    """Against one effect in an unknown column, of the best size."""
    squares = (problem.xty[0] * problem.design.inverse_norms)[problem.design.diagonal > 0] ** 2
    ratios = 4.0 ** np.arange(7)[:, None]
    gains = _gain(problem, np.log1p(ratios), squares * ratios / (1 + ratios))
    return float(gains.max() + np.log(np.exp(gains - gains.max()).mean(axis=1).max()))


def _all_effects(problem: Regression) -> float:
    """Against normal effects in every column, of the best size."""
    if problem.design.spectrum_size > _SMALL_RANK:
        return _all_effects_by_score(problem)
    spectrum = problem.design.spectrum
    kept = spectrum.values > 0
    values, along = spectrum.values[kept], (problem.xty[0] @ spectrum.vectors)[kept]
    ratios = np.geomspace(1e-3, 1e3, 40)[:, None] * values / values.mean()
    return float(_gain(problem, np.log1p(ratios).sum(1), ratios / (1 + ratios) @ (along**2 / values)).max())


def _all_effects_by_score(problem: Regression) -> float:
    """The same to first order in the size, with no factorisation: Σz² against a chi-square with its two moments."""
    columns = np.count_nonzero(problem.design.diagonal)
    half_variance = columns + problem.design.overlap.sum()
    if problem.sigma2 is None:
        # Dividing by yᵀy takes out the part of the variance that all columns share.
        half_variance = max(half_variance - columns**2 / problem.n, half_variance / problem.n)
    spread = 2 * half_variance / (9 * columns**2)
    ratio = problem.totals[1][0] / problem.null_variance[0] / columns
    deviate = (np.cbrt(ratio) - 1 + spread) / np.sqrt(spread)  # Wilson and Hilferty's normal approximation
    return max(deviate, 0) ** 2 / 2


def has_any_signal(spec: PriorSpec, problem: Regression, energies: np.ndarray | None = None) -> np.ndarray:
    """For methods with no likelihood to offer: exact ratios for the sparsest and the densest alternative.

    Effects that show only jointly escape both, so posterior draws of ‖Xβ‖²/σ², (problems, draws), can speak too.
    """
    if not spec.free:
        return np.ones(len(problem), bool)
    settled = np.zeros(len(problem), bool) if energies is None else np.quantile(energies, 0.005, axis=1) > _CLEAR_ENERGY
    each = (problem[r : r + 1] for r in range(len(problem)))
    return np.array(
        [
            known or _one_effect(one) > _THRESHOLD or _all_effects(one) > _THRESHOLD
            for known, one in zip(settled, each, strict=True)
        ]
    )
