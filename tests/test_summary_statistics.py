import numpy as np
import pandas as pd
import pytest
from helpers import blocks_problem, normal_means, regression
from numpy.testing import assert_allclose
from scipy import linalg, stats

import vebjax as vb


def marginal(X, y):
    fits = [stats.linregress(column, y) for column in X.T]
    return np.array([fit.slope for fit in fits]), np.array([fit.stderr for fit in fits])


@pytest.mark.parametrize("standardize", [False, True])
def test_in_sample_ld_reproduces_the_fit_on_individuals(standardize):
    X, y, _ = regression(300, 30, rho=0.6, scale=6.0)
    X = X * np.linspace(1, 3, 30)
    options = {"method": "mean_field", "standardize": standardize}
    whole, summary = vb.fit(X, y, **options), vb.fit_summary(*marginal(X, y), 300, np.corrcoef(X.T), **options)
    assert_allclose([summary.coef, summary.pip], [whole.coef, whole.pip], atol=1e-5)
    assert summary.sigma2 == pytest.approx(whole.sigma2 / y.var(ddof=1)) and not summary.shrinkage.any()


def test_identity_ld_and_small_effects_are_normal_means():
    x, se, _ = normal_means(200)
    fit = vb.fit_summary(x, se, 10**6, [np.eye(120), np.eye(80)])
    assert_allclose(fit.coef, vb.fit_normal_means(x, se).coef, atol=0.01)


def test_blocks_equal_the_whole_matrix():
    z, blocks, _ = blocks_problem(4, 30, 10**5)
    blocks = [blocks[0][:20, :20], blocks[0][:10, :10], *blocks[1:]]
    fits = [vb.fit_summary(z, None, 10**5, ld, method="mean_field") for ld in (blocks, linalg.block_diag(*blocks))]
    assert_allclose(fits[0].pip, fits[1].pip, atol=1e-4)


@pytest.mark.parametrize("ld_n", [None, 2000])
def test_a_flipped_allele_is_named_and_a_lone_effect_is_not(ld_n):
    ld = linalg.block_diag(0.95 ** abs(np.subtract.outer(range(39), range(39))), 1)
    z = 9 * ld[20] + 12 * ld[39] + np.linalg.cholesky(ld) @ np.random.default_rng(0).standard_normal(40)
    z[22] *= -1
    fit = vb.fit_summary(pd.Series(z, [f"rs{j}" for j in range(40)]), None, 10**5, ld, ld_n=ld_n)
    assert np.flatnonzero(fit.set_aside).tolist() == [22] and fit.coef[22] == 0 and "rs22" in fit.summary()
    assert fit.pip[39] > 0.99 and fit.pip[19:22].sum() > 0.9


@pytest.mark.parametrize("ld_n", [None, 25])
def test_a_singular_or_indefinite_panel_is_repaired_and_reported(ld_n):
    z, (ld,), _ = blocks_problem(1, 40, 10**5, seed=3)
    panel = np.corrcoef(np.linalg.cholesky(ld) @ np.random.default_rng(0).standard_normal((40, 25))).round(1)
    fit = vb.fit_summary(z, None, np.linspace(9e4, 1e5, 40), panel, ld_n=ld_n)
    assert (
        np.abs(fit.coef).max() * 10**2.5 < 1.5 * np.abs(z).max()
        and fit.shrinkage[0] > 0.1
        and "regularised" in fit.summary()
    )


@pytest.mark.thorough
def test_ld_that_is_missing_between_blocks_withholds_an_impossible_heritability():
    X, y, _ = regression(300, 30, rho=0.3, scale=40.0, share=0.3)
    beta, se = (np.tile(values, 3) for values in marginal(X, y))
    with pytest.warns(vb.VebjaxWarning, match="across blocks"):
        fit = vb.fit_summary(beta, se, 300, [np.corrcoef(X.T)] * 3, method="mean_field")
    assert "withheld" in fit.summary() and np.isnan([*fit.variance_explained(), *fit.expected_r2()]).all()


@pytest.mark.parametrize(("prevalence", "case_fraction"), [(0.01, 0.5), (0.01, 0.01), (0.2, 0.05), (0.7, 0.4)])
def test_liability_factor_recovers_the_heritability_of_a_threshold_trait(prevalence, case_fraction):
    """One variant explains a small share of the liability. Its R² in a case-control sample is summed exactly."""
    heritability, counts = 1e-6, np.arange(3)
    population, genotype = stats.binom.pmf(counts, 2, 0.5), (counts - 1) / np.sqrt(0.5)
    risk = stats.norm.sf(stats.norm.isf(prevalence), np.sqrt(heritability) * genotype, np.sqrt(1 - heritability))
    cases, controls = population * risk, population * (1 - risk)
    sample = np.append(case_fraction * cases / cases.sum(), (1 - case_fraction) * controls / controls.sum())
    covariance = np.cov(np.tile(genotype, 2), np.repeat([1, 0], 3), aweights=sample)
    observed = covariance[0, 1] ** 2 / (covariance[0, 0] * covariance[1, 1])
    assert observed * vb.liability_factor(prevalence, case_fraction) == pytest.approx(heritability, rel=1e-4)


@pytest.mark.parametrize(
    ("ld", "n", "message"),
    [
        (np.eye(3), 100, "ld has 3 variants, but beta has 4"),
        (2 * np.eye(4), 100, "must hold correlations"),
        ([np.eye(2), np.full((2, 2), np.nan)], 100, r"ld\[1\]\[0, 0\] is nan"),
        (np.eye(4), [100, 100, 1, 100], r"n\[2\] is 1"),
    ],
)
def test_bad_input_names_its_cause(ld, n, message):
    with pytest.raises(ValueError, match=message):
        vb.fit_summary(np.ones(4), np.ones(4), n, ld)


def test_prediction_intervals_are_in_the_traits_units():
    X, y, _ = regression(3000, 30, rho=0.6, scale=20.0)
    X, y = X - X.mean(axis=0), 100 * (y - y.mean())
    fit = vb.fit_summary(*marginal(X, y), 3000, np.corrcoef(X.T), method="mean_field")
    low, high = fit.predict_interval(X, 0.9)
    assert np.mean((low <= y) & (y <= high)) == pytest.approx(0.9, abs=0.02)
    assert_allclose(fit.predict_interval(X[:2], 0.9, trait_sd=y.std()), [low[:2], high[:2]], rtol=1e-2)
    with pytest.raises(ValueError, match="give trait_sd="):
        fit.predict_interval(X[:2])
