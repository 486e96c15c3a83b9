"""The uncertainty that a fit reports for its prior, against closed forms and sums that share no code with it."""

import numpy as np
import pytest
from helpers import regression
from numpy.testing import assert_allclose
from scipy import linalg, special, stats

import vebjax as vb

pytestmark = pytest.mark.thorough  # each costs a compilation


def variance_of_the_fitted_mean(X, assumed_scale, true_scale):
    """With normal effects of a fixed scale and σ = 1, the likeliest mean is generalised least squares on X·1."""

    def covariance(scale):
        return scale**2 * X @ X.T + np.eye(len(X))

    weights = np.linalg.solve(covariance(assumed_scale), X.sum(axis=1))
    weights /= weights @ X.sum(axis=1)
    return weights @ covariance(true_scale) @ weights


@pytest.mark.parametrize("method", ["veb", "tap", "gibbs"])
@pytest.mark.parametrize(("assumed_scale", "true_scale"), [(0.5, 2.0), (2.0, 0.5)], ids=["narrow", "wide"])
def test_the_sandwich_gives_the_true_variance_under_a_wrong_prior(method, assumed_scale, true_scale):
    X, Y, _ = regression(400, 100, share=1.0, scale=true_scale, responses=24)
    if method == "veb":  # which needs nearly orthogonal columns
        random = np.random.default_rng(0)
        X = np.linalg.qr(X)[0] * np.linspace(0.7, 1.4, 100)
        Y = X @ random.normal(0, true_scale, (100, 24)) + random.standard_normal(Y.shape)
    # Responses share their chains' random numbers, so only more chains lessen the Monte Carlo error of a mean.
    options = {"method": method, "fixed": "scale", "sigma2": 1.0, "intercept": False, "chains": 16}
    plain, robust = (vb.fit(X, Y, vb.Normal(0.0, assumed_scale), sandwich=on, **options) for on in (False, True))

    believed = variance_of_the_fitted_mean(X, assumed_scale, assumed_scale)
    true = variance_of_the_fitted_mean(X, assumed_scale, true_scale)
    assert not 0.4 < believed / true < 2.5
    # The sampler's fields hold draws under the wrong prior, whose spread pulls the sandwich a little towards it.
    tolerance = 0.35 if method == "gibbs" else 0.12
    for fit, variance in ((plain, believed), (robust, true)):
        low, high = fit.conf_int(0.95)["mean"]
        assert np.mean(fit.stderr["mean"] ** 2) == pytest.approx(variance, rel=tolerance)
        assert np.mean(((high - low) / (2 * 1.96)) ** 2) == pytest.approx(variance, rel=tolerance)


def pairs_of_near_twins(count, rows):
    """Blocks of two columns that correlate at about ±0.98, and a response for each. Half the blocks hold an effect."""
    random = np.random.default_rng(0)
    first, other = random.standard_normal((2, count, rows))
    signs = np.resize([1, 1, -1, -1], count)[:, None]
    blocks = np.stack([first, signs * first + 0.2 * other], axis=2)
    effects = np.resize([1, 0], count) * random.normal(0, 3, count)
    return blocks, first * effects[:, None] + random.standard_normal((count, rows))


def exact_posterior(blocks, responses, shares, scales):
    """Sums over a grid of equally likely priors, and over each block's four sets of non-zero effects.

    Returns the posterior mass of each (share, scale), and each coefficient's mean and inclusion probability.
    """
    masks = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
    gram = np.einsum("bij,bik,mj,mk->bmjk", blocks, blocks, masks, masks)
    xty = np.einsum("bij,bi,mj->bmj", blocks, responses, masks)
    variances = scales[:, None, None, None, None] ** 2
    means = np.linalg.solve(gram + np.eye(2) / variances, xty[..., None])[..., 0]
    evidence = (np.sum(means * xty, axis=-1) - np.linalg.slogdet(gram * variances + np.eye(2))[1]) / 2
    joint = evidence + stats.bernoulli.logpmf(masks, shares[:, None, None]).sum(axis=-1)[:, None, None]
    masses = special.softmax(special.logsumexp(joint, axis=-1).sum(axis=-1))
    states = np.einsum("hs,hsbm->sbm", masses, special.softmax(joint, axis=-1))
    return masses, np.einsum("sbm,sbmj->bj", states, means).ravel(), (states.sum(axis=0) @ masks).ravel()


def test_the_sampler_learns_the_exact_posterior_where_effects_must_swap_between_columns():
    blocks, responses = pairs_of_near_twins(count=16, rows=12)
    X, y = linalg.block_diag(*blocks), responses.ravel()
    # Quantiles of the hyperprior: Beta(½, 2) for the share, and log-logistic about an effect that explains all of y.
    levels = (np.arange(300) + 0.5) / 300
    unit = np.sqrt(y @ y / np.mean(np.sum(X * X, axis=0)))
    shares, scales = stats.beta(0.5, 2).ppf(levels), unit * levels / (1 - levels)
    masses, mean, pip = exact_posterior(blocks, responses, shares, scales)
    assert np.sum((pip > 0.2) & (pip < 0.8)) >= 6

    fit = vb.fit(X, y, vb.SpikeSlab, method="gibbs", sigma2=1.0, intercept=False, standardize=False, chains=128)
    assert_allclose(fit.pip, pip, atol=0.02)
    assert np.max(np.abs(fit.coef - mean) / fit.coef_sd) < 0.06
    ends = fit.conf_int(0.6)
    for points, values, margin in (
        (1 - np.flip(ends["null_weight"]), shares, masses.sum(axis=1)),
        (ends["scale"], scales, masses.sum(axis=0)),
    ):
        assert_allclose(np.interp(points, values, np.cumsum(margin) - margin / 2), [0.2, 0.8], atol=0.015)
