"""Whether chains have run long enough. Draws are (problems, chains, draws, ...)."""

import numpy as np

from vebjax.methods.gibbs.kernel import Snapshot
from vebjax.model.design import Design

# (largest split R-hat, least effective size). At 40, Monte Carlo error adds 2.5% to the variance of θ's estimate.
FOR_FIT, FOR_THETA = (1.05, 100), (1.1, 40)
FIT_ERROR = 0.02  # Monte Carlo variance of the fitted values, as a share of their posterior variance
SHARE_ERROR = 0.15  # the largest Monte Carlo error in how often a coefficient is clearly away from zero


def mixing(theta: np.ndarray, draws: Snapshot) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each problem's worst R-hat and effective size, constants aside, and whether all meet their goals."""
    from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

    fit = np.stack([np.log(draws.sigma2), np.sqrt(np.abs(draws.energy)), draws.residual_square], axis=-1)
    values = np.moveaxis(np.concatenate([fit, theta], axis=-1, dtype=float), 0, 2)
    varies = np.ptp(values, axis=(0, 1)) > 1e-6 * np.abs(values).max(axis=(0, 1))
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat = np.where(varies, split_gelman_rubin(values), 1)
        size = np.where(varies, np.abs(effective_sample_size(values)), np.inf)
    most, least = np.transpose([FOR_FIT] * fit.shape[-1] + [FOR_THETA] * theta.shape[-1])
    worst = np.where(varies.any(axis=1), size.min(axis=1), fit[0, ..., 0].size)
    return r_hat.max(axis=1), worst, np.all((r_hat <= most) & (size >= least), axis=1)


def chains_agree(draws: Snapshot, design: Design) -> bool:
    """For one problem. Scalars can mix well while chains sit on different sets of columns."""
    means, count = draws.beta.mean(axis=1, dtype=float), len(draws.beta)
    centre, deviations = means.mean(axis=0), means - means.mean(axis=0)
    products = design.times(np.vstack([deviations, centre]))
    between = np.sum(deviations * products[:-1]) / (count * (count - 1))
    if not between <= FIT_ERROR * max(draws.energy.mean() - centre @ products[-1], draws.sigma2.mean()):
        return False
    least = 3 * np.sqrt(draws.sigma2.mean()) * design.inverse_norms
    clear = np.stack([np.mean(np.abs(beta) > least, axis=0) for beta in draws.beta]) * (design.diagonal > 0)
    clear = np.stack([np.bincount(design.twins, row) for row in clear])
    return clear.std(axis=0, ddof=1).max() <= SHARE_ERROR * np.sqrt(count)
