"""Whether chains have run long enough. A `record` is a `Snapshot` of NumPy arrays."""

from typing import Any, NamedTuple

import numpy as np

from vebjax.model.design import Design


class _Goal(NamedTuple):
    r_hat: float  # split, at most
    effective_size: float  # at least


_FOR_FIT = _Goal(1.05, 100)
_FOR_THETA = _Goal(1.1, 40)  # at 40, Monte Carlo error adds 2.5% to the variance of θ's estimate
_FIT_ERROR = 0.02  # Monte Carlo variance of the fitted values, as a share of their posterior variance
_SHARE_ERROR = 0.15  # the largest Monte Carlo error in how often a coefficient is clearly away from zero
_CLEARLY_AWAY = 3  # standard errors


class Mixing(NamedTuple):
    """For each problem, the worst of the quantities that are watched, and whether all meet their goals."""

    r_hat: np.ndarray
    effective_size: np.ndarray
    has_mixed: np.ndarray
    is_split: np.ndarray  # whether it is R-hat that falls short
    shortfall: np.ndarray  # the largest ratio of a goal for effective size to what has been reached


def mixing(theta: np.ndarray, record: Any) -> Mixing:
    """From arrays of shape (problems, chains, draws, ...). Quantities that are constant are left aside."""
    from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

    fit = np.stack([np.log(record.sigma2), np.sqrt(np.abs(record.energy)), record.residual_square], axis=-1)
    values = np.moveaxis(np.concatenate([fit, theta], axis=-1, dtype=float), 0, 2)
    varies = np.ptp(values, axis=(0, 1)) > 1e-6 * np.abs(values).max(axis=(0, 1))
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat = np.where(varies, split_gelman_rubin(values), 1)
        size = np.where(varies, np.abs(effective_sample_size(values)), np.inf)
    most, least = np.transpose([_FOR_FIT] * fit.shape[-1] + [_FOR_THETA] * theta.shape[-1])
    is_split = ~np.all(r_hat <= most, axis=1)
    smallest = np.where(varies.any(axis=1), size.min(axis=1), fit[0, ..., 0].size)
    shortfall = np.max(least / np.fmax(size, 1), axis=1)
    return Mixing(r_hat.max(axis=1), smallest, ~is_split & (shortfall <= 1), is_split, shortfall)


def _fitted_values_agree(record: Any, design: Design) -> bool:
    means, chains = record.beta.mean(axis=1, dtype=float), len(record.beta)
    centre = means.mean(axis=0)
    energies = design.energies(np.vstack([means - centre, centre]))
    monte_carlo = energies[:-1].sum() / (chains * (chains - 1))
    posterior = record.energy.mean() - energies[-1]
    return bool(monte_carlo <= _FIT_ERROR * max(posterior, record.sigma2.mean()))


def _selections_agree(record: Any, design: Design) -> bool:
    least = _CLEARLY_AWAY * np.sqrt(record.sigma2.mean()) * design.inverse_norms
    shares = np.stack([np.mean(np.abs(beta) > least, axis=0) for beta in record.beta]) * (design.diagonal > 0)
    pooled = np.stack([np.bincount(design.twins, row) for row in shares])
    return bool(pooled.std(axis=0, ddof=1).max() <= _SHARE_ERROR * np.sqrt(len(pooled)))


def chains_agree(record: Any, design: Design) -> bool:
    """For one problem, (chains, draws, ...). Scalars can mix well while chains sit on different sets of columns."""
    return _selections_agree(record, design) and _fitted_values_agree(record, design)
