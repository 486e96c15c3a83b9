"""The sampler against sums over a grid, for every family, on a pair of columns that swaps must move between."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import vebjax as vb
from vebjax.priors.freed import ShiftedSpikeSlab
from vebjax.priors.rescaled import Rescaled

EDGES = np.linspace(-9, 9, 721)
LINE = (EDGES[1:] + EDGES[:-1]) / 2


def law(*smooth, atoms=(), density=None):
    """Points and their probabilities, from (weight, SciPy law) pairs, (weight, point) pairs and a density."""
    masses = sum((weight * np.diff(part.cdf(EDGES)) for weight, part in smooth), 0 * LINE)
    masses = masses + (0 if density is None else density(LINE) * np.diff(EDGES))
    return np.append(LINE, [point for _, point in atoms]), np.append(masses, [weight for weight, _ in atoms])


def horseshoe(b):
    return np.exp(b * b / 2) * special.exp1(b * b / 2) / np.sqrt(2 * np.pi**3)


def with_mean(row, scale):
    return vb.Normal(row, scale)


NORMAL, LAPLACE = stats.norm, stats.laplace
FAMILIES = {
    "Bernoulli": (vb.Bernoulli(0.3), law(atoms=[(0.7, 0), (0.3, 1)])),
    "Normal": (vb.Normal(1.0, 0.8), law((1, NORMAL(1, 0.8)))),
    "SpikeSlab": (vb.SpikeSlab(0.6, 2.0), law((0.4, NORMAL(0, 2)), atoms=[(0.6, 0)])),
    "shifted slab": (ShiftedSpikeSlab(0.6, 1.0, 1.0), law((0.4, NORMAL(1, 1)), atoms=[(0.6, 0)])),
    "NormalMixture": (
        vb.NormalMixture([0.3, 0.7], [-1.0, 1.0], [1.0, 0.5]),
        law((0.3, NORMAL(-1, 1)), (0.7, NORMAL(1, 0.5))),
    ),
    "SymmetricMixture": (vb.SymmetricMixture(1.0, 0.6), law((0.5, NORMAL(1, 0.6)), (0.5, NORMAL(-1, 0.6)))),
    "Laplace": (vb.Laplace(1.0, 0.7), law((1, LAPLACE(1, 0.7)))),
    "SpikeLaplace": (vb.SpikeLaplace(0.6, 1.5), law((0.4, LAPLACE(0, 1.5)), atoms=[(0.6, 0)])),
    "Cauchy": (vb.Cauchy(1.0, 0.3), law((1, stats.cauchy(1, 0.3)))),
    "StudentT": (vb.StudentT(4.0, 1.0, 0.7), law((1, stats.t(4, 1, 0.7)))),
    "Horseshoe": (vb.Horseshoe(1.0), law(density=horseshoe)),
    "ScaleMixture": (
        vb.ScaleMixture([0.5, 0.3, 0.2], [0.0, 0.5, 2.0]),
        law((0.3, NORMAL(0, 0.5)), (0.2, NORMAL(0, 2)), atoms=[(0.5, 0)]),
    ),
    "Discrete": (vb.Discrete([0.1, 0.5, 0.4], [-1.0, 0.0, 1.0]), law(atoms=[(0.1, -1), (0.5, 0), (0.4, 1)])),
    "rescaled": (Rescaled(0.5, 2.0, vb.Normal(1.0, 0.8)), law((1, NORMAL(1, 0.8)))),
    "one-sided": (vb.from_numpyro(dist.Gamma, concentration=2.0, rate=2.0), law((1, stats.gamma(2, scale=0.5)))),
    "one-sided with a spike": (
        vb.from_log_density(lambda b, rate: -rate * jnp.abs(b), {"rate": 1.0}, support="positive", null_weight=0.5),
        law((0.5, stats.expon()), atoms=[(0.5, 0)]),
    ),
}
QUICK = {"shifted slab", "StudentT"}  # each family costs a compilation


def pair(sign):
    random = np.random.default_rng(0)
    column = random.standard_normal(30)
    X = np.column_stack([column, sign * column + 0.25 * random.standard_normal(30)])
    return X, X @ [1.0, 0.0] + 0.8 * random.standard_normal(30)


def exact_moments(X, y, first, second):
    (a, mass_a), (b, mass_b), gram, xty = first, second, X.T @ X, X.T @ y
    log_likelihood = (a * (xty[0] - gram[0, 0] * a / 2))[:, None] + b * (xty[1] - gram[1, 1] * b / 2)
    weights = np.exp(log_likelihood - gram[0, 1] * np.outer(a, b)) * np.outer(mass_a, mass_b)
    margins = [(a, weights.sum(axis=1) / weights.sum()), (b, weights.sum(axis=0) / weights.sum())]
    mean = np.array([points @ masses for points, masses in margins])
    return mean, np.sqrt([points**2 @ masses for points, masses in margins] - mean**2)


def check(X, y, prior, first, second):
    mean, sd = exact_moments(X, y, first, second)
    fit = vb.fit(X, y, prior, method="gibbs", fixed=True, sigma2=1.0, intercept=False, chains=32)
    draws = fit.sample(32_000)
    assert_allclose(draws.mean(axis=0), mean, atol=0.05 * sd.max() + 0.005)
    assert_allclose(fit.coef, mean, atol=0.05 * sd.max() + 0.005)
    assert_allclose(draws.std(axis=0), sd, rtol=0.06, atol=0.02)


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.thorough) for n in FAMILIES])
def test_every_family_on_positively_and_negatively_correlated_columns(name):
    prior, points = FAMILIES[name]
    for sign in (1, -1):
        check(*pair(sign), prior, points, points)


@pytest.mark.slow
def test_a_prior_that_differs_by_column():
    prior = vb.with_features(with_mean, {"scale": 0.5}, [0.0, 1.0])
    for sign in (1, -1):
        check(*pair(sign), prior, law((1, NORMAL(0, 0.5))), law((1, NORMAL(1, 0.5))))


@pytest.mark.slow
@pytest.mark.parametrize("n", [30, 3], ids=["sweeps", "collapsed"])
def test_a_learned_location_and_scale_follow_their_exact_posterior(n):
    random = np.random.default_rng(1)
    X = random.standard_normal((n, 1)) * [1, -1, 1, -1, 1] + 0.5 * random.standard_normal((n, 5))
    y = X @ random.normal(2, 1, 5) + random.standard_normal(n)
    unit = np.sqrt(y @ y / np.mean(np.sum(X * X, axis=0)))
    # The hyperprior is uniform in these: the mean is Cauchy, and the log scale logistic.
    levels = (np.arange(200) + 0.5) / 200
    means, scales = unit * stats.cauchy.ppf(levels), unit * levels / (1 - levels)
    logs = np.array(
        [
            stats.multivariate_normal.logpdf(y - np.outer(means, X.sum(1)), cov=s**2 * X @ X.T + np.eye(n))
            for s in scales
        ]
    )
    weights = np.exp(logs - special.logsumexp(logs))
    fit = vb.fit(X, y, vb.Normal, method="gibbs", sigma2=1.0, intercept=False, standardize=False, chains=16)
    for name, values, masses in (("mean", means, weights.sum(axis=0)), ("scale", scales, weights.sum(axis=1))):
        below = np.interp(fit.conf_int(0.6)[name], values, np.cumsum(masses) - masses / 2)
        assert_allclose(below, [0.2, 0.8], atol=0.04)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_claims_symmetry_only_if_it_has_it(name):
    prior, (points, masses) = FAMILIES[name]
    with jax.enable_x64(True):
        claims = prior.IS_SYMMETRIC or prior.for_sampling().IS_SYMMETRIC
    assert not claims or abs(points @ masses) < 1e-9
