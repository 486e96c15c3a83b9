import jax
import numpy as np
import pytest
from helpers import enumerate_spike_slab, reference_rows, regression
from numpy.testing import assert_allclose

import vebjax as vb

pytestmark = pytest.mark.usefixtures("x64")


def test_reference_functionals():
    for row in reference_rows("functionals.jsonl"):
        got = vb.functionals(getattr(vb, row["prior"])(**row["args"]), row["sigma2"], row["fixed"])
        for name in ("V", "kappa", "J", "upsilon"):
            assert_allclose(getattr(got, name), row[name], atol=1e-8)


def test_normal_closed_forms_and_their_gradient():
    got = vb.functionals(vb.Normal(3.0, 2.0), 0.5)
    assert_allclose(got.I, np.diag([1 / 4, 2 / 4]), atol=1e-8)
    assert_allclose(got.V, np.diag([1 / 4.5, 2 * 4 / 4.5**2]), atol=1e-8)
    slope = jax.grad(lambda scale: vb.functionals(vb.Normal(3.0, scale), 0.5).upsilon)(2.0)
    assert slope == pytest.approx(2 * 2 * 0.25 / 4.5**2)


@pytest.mark.thorough
def test_kappa_of_a_cauchy_prior_is_said_not_to_exist():
    with pytest.warns(vb.VebjaxWarning, match="does not exist"):
        got = vb.functionals(vb.Cauchy(0.0, 2.0), 1e-4)
    assert np.isnan(got.kappa).all()
    assert_allclose(got.I, np.eye(2) / 8, atol=1e-6)
    assert_allclose(got.V, got.I, atol=1e-4)  # almost no noise


def test_misspecified_limit_is_that_of_a_sample_mean():
    got = vb.misspecified(vb.Normal(0.5, 1.0), vb.Normal(0.0, 2.0), fixed="scale")
    assert_allclose([got.prior.mean, got.covariance[0, 0], got.kappa[0]], [0, 5, 0], atol=1e-6)


@pytest.mark.thorough
def test_limit_law_and_debiasing_against_simulation():
    prior, n, p = vb.SymmetricMixture(1.0, 1.0), 10_000, 500
    law = vb.limit_law(prior, n, p, 0.25, "scale")
    table = vb.simulate.study(
        vb.simulate.Case(prior, fixed="scale"), [(n, p)], ["veb", "debiased"], sigma2=0.25, replications=2000
    ).table
    veb, debiased = table.itertuples()
    assert veb.bias == pytest.approx(float(law.bias[0]), rel=0.2)
    assert abs(debiased.bias) < 0.2 * veb.bias
    assert law.covariance[0, 0] < debiased.mse < veb.mse  # the limit is the least variance possible


def test_elbo_bounds_the_evidence_and_meets_it_on_an_orthogonal_design():
    X, y, _ = regression(40, 6, rho=0.6)
    prior, orthogonal = vb.SpikeSlab(0.6, 2.0), np.linalg.qr(X)[0]
    assert 1e-3 < enumerate_spike_slab(X, y, 0.6, 2.0, 1.5)[0] - vb.elbo(prior, X, y, 1.5) < 2
    assert vb.elbo(prior, orthogonal, y, 1.5) == pytest.approx(enumerate_spike_slab(orthogonal, y, 0.6, 2.0, 1.5)[0])


@pytest.mark.slow
def test_exact_fisher_information_tends_to_v():
    """Theorem 3.5. The exact score is the posterior mean of Σ ∇ℓ, so its variance over data sets is the information."""
    prior, p = vb.Bernoulli(0.3), 10
    *statistics, _ = vb.simulate.replicate(prior, p**3, p, 600)
    pip = vb.fit_gram(*statistics, prior, fixed=True, sigma2=1.0, method="gibbs").pip
    scores = np.sum(pip / 0.3 - (1 - pip) / 0.7, axis=1)
    assert np.mean(scores**2) / p == pytest.approx(float(vb.functionals(prior).V[0, 0]), rel=0.2)


def test_mean_field_marginals_approach_the_oracles_as_n_grows():
    """Theorem 4.1: the error is at most of order √(p/n)."""
    errors = []
    for n in (100, 10_000):
        X, y, _ = regression(n, 8, scale=1.0)
        options = {"fixed": True, "sigma2": 1.0, "intercept": False}
        oracle = vb.fit(X, y, vb.SpikeSlab(0.7, 1.0), method="gibbs", **options)
        errors.append(
            np.abs(vb.fit(X, y, vb.SpikeSlab(0.7, 1.0), method="mean_field", **options).pip - oracle.pip).max()
        )
        assert errors[-1] < 0.2 * np.sqrt(8 / n)
    assert errors[1] < errors[0] / 5


@pytest.mark.thorough
def test_shrinkage_conditions_tell_heavy_tails_from_light():
    heavy, light, wide = (
        vb.check_shrinkage(prior, 100, 500)
        for prior in (vb.StudentT(3.0, 0.0, 1e-5), vb.Laplace(0.0, 1e-5), vb.StudentT(3.0, 0.0, 1.0))
    )
    assert heavy.concentrated and light.concentrated and not wide.concentrated
    assert heavy.thick_tailed and wide.thick_tailed and not light.thick_tailed
    assert "FAILS" in str(light)
