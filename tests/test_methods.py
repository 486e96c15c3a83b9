"""Each method against an answer that does not use it."""

import jax
import numpy as np
import pytest
from helpers import central_difference, enumerate_spike_slab, regression
from numpy.testing import assert_allclose
from scipy import optimize, stats

import vebjax as vb
from vebjax.model.dense import MatrixDesign

KNOWN = {"fixed": True, "intercept": False}


@pytest.mark.parametrize("method", ["veb", "mean_field", "tap"])
def test_orthogonal_design_matches_enumeration_when_sigma2_is_far_from_one(method):
    X, y, _ = regression(40, 6, sigma=30.0, scale=90.0)
    X = np.linalg.qr(X)[0]
    evidence, mean, covariance, pip = enumerate_spike_slab(X, y, 0.6, 70.0, 900.0)
    fit = vb.fit(X, y, vb.SpikeSlab(0.6, 70.0), method=method, sigma2=900.0, **KNOWN)
    assert_allclose([fit.coef, fit.coef_sd**2, fit.pip], [mean, np.diag(covariance), pip], rtol=1e-6)
    assert fit.log_likelihood == pytest.approx(evidence)


@pytest.mark.parametrize(("n", "p"), [pytest.param(150, 60, marks=pytest.mark.slow), (100, 150)])
def test_tap_is_exact_for_a_normal_prior(n, p):
    X, y, _ = regression(n, p, rho=0.5, share=1, scale=2.0, seed=1)
    fit = vb.fit(X, y, vb.Normal(0.0, 1.0), method="tap", fixed="mean", intercept=False)

    def evidence(v):
        return stats.multivariate_normal.logpdf(y, cov=v[0] ** 2 * X @ X.T + v[1] * np.eye(n))

    best = optimize.minimize(lambda v: -evidence(v), [1, 1], method="Nelder-Mead", tol=1e-10)
    assert_allclose([fit.prior.scale, fit.sigma2, fit.log_likelihood], [*best.x, -best.fun], rtol=1e-4)
    covariance = np.linalg.inv(X.T @ X / fit.sigma2 + np.eye(p) / fit.prior.scale**2)
    q = np.cos(np.arange(p) / 5)
    centre, half = q @ covariance @ X.T @ y / fit.sigma2, 1.959964 * np.sqrt(q @ covariance @ q)
    assert_allclose(fit.interval(q, kind="plugin"), [centre - half, centre + half], rtol=1e-4)
    steps = np.eye(2)
    hessian = [
        [
            central_difference(
                lambda h, a=a, b=b: central_difference(lambda k: evidence(best.x + h * a + k * b), 1e-3), 1e-3
            )
            for a in steps
        ]
        for b in steps
    ]
    assert fit.stderr["scale"] == pytest.approx(np.sqrt(np.linalg.inv(-np.array(hessian))[0, 0]), rel=1e-3)


def test_mean_field_maximises_the_bound_over_the_prior_and_the_noise(x64):
    X, y, _ = regression(80, 40, rho=0.3, scale=6.0)
    fit = vb.fit(X, y, method="mean_field", intercept=False)
    assert vb.elbo(fit.prior, X, y, fit.sigma2) == pytest.approx(fit.log_likelihood)
    for factors in 1 + 0.03 * np.vstack([np.eye(3), -np.eye(3)]):
        assert (
            vb.elbo(fit.prior.with_theta(fit.prior.theta() * factors[:2]), X, y, fit.sigma2 * factors[2])
            < fit.log_likelihood
        )


@pytest.mark.parametrize(
    "estimate",
    [
        lambda *a: vb.estimate(a[0], *vb.fields(*a[1:], 1.0)),
        pytest.param(lambda *a: vb.estimate_debiased(*a, 1.0), marks=pytest.mark.slow),
        vb.estimate_mean_field,
        pytest.param(vb.estimate_tap, marks=pytest.mark.thorough),
    ],
    ids=["veb", "debiased", "mean_field", "tap"],
)
def test_gradients_reach_the_design_and_the_response(estimate, x64):
    X, y, _ = regression(120, 30, scale=4.0)
    dX, dy, _ = regression(120, 30, seed=1)

    def scale(step):
        return estimate(vb.SpikeSlab(0.5, 2.0), X + step * dX, y + step * dy).prior.scale

    assert jax.jit(jax.grad(scale))(0.0) == pytest.approx(central_difference(scale, 1e-3), rel=1e-3)


def test_veb_estimates_the_noise_by_least_squares_and_ends_at_the_mean_field_fixed_point(x64):
    X, y, _ = regression(2500, 50, scale=1.5)
    fit = vb.fit(X, y, intercept=False)
    assert fit.method == "veb"
    assert fit.sigma2 == pytest.approx(np.linalg.lstsq(X, y)[1][0] / (2500 - 50))
    d = np.sum(X * X, axis=0) / fit.sigma2
    assert_allclose(fit.coef, fit.prior.tilt(X.T @ (y - X @ fit.coef) / fit.sigma2 + d * fit.coef, d).mean, atol=1e-6)


def test_veb_with_known_noise_never_forms_the_gram_matrix_and_warns_outside_its_regime(monkeypatch):
    monkeypatch.setattr(MatrixDesign, "squared", property(lambda _: pytest.fail("XᵀX was formed")))
    X, y, _ = regression(300, 1200, share=0.1)
    with pytest.warns(vb.RegimeWarning, match="predicted bias"):
        assert np.isfinite(vb.fit(X, y, method="veb", sigma2=1.0).coef).all()


def test_moments_subtract_the_least_squares_noise():
    X, y, _ = regression(100, 40, share=1)
    estimates, noise = np.linalg.lstsq(X, y)[0], np.diag(np.linalg.inv(X.T @ X))
    prior = vb.fit(X, y, vb.Normal, method="moments", sigma2=1.0, intercept=False).prior
    assert_allclose([prior.mean, prior.scale**2], [estimates.mean(), estimates.var() - noise.mean()], rtol=1e-6)


def test_auto_follows_the_design():
    for (n, p, rho), method in {(2500, 50, 0.0): "veb", (400, 200, 0.0): "tap", (400, 200, 0.9): "gibbs"}.items():
        fit = vb.fit(*regression(n, p, rho=rho, share=0.1)[:2])
        assert fit.method == method and fit.converged


def test_auto_leaves_veb_when_a_faint_correlation_shifts_every_field():
    p, n, random = 200, 40_000, np.random.default_rng(0)
    gram = 0.995 * np.eye(p) + 0.005
    xty = gram @ (1 + random.standard_normal(p)) + np.linalg.cholesky(gram) @ random.standard_normal(p)
    fit = vb.fit_gram(gram, xty, n + 600, n, vb.Normal, sigma2=1.0)
    assert fit.method != "veb" and abs(fit.prior.mean - 1) < 0.3


def test_auto_moves_on_when_tap_fails(monkeypatch):
    monkeypatch.setattr("vebjax.methods.tap.tolerance", lambda _: -1.0)
    fit = vb.fit(*regression(400, 200, share=0.1)[:2])
    assert fit.method == "gibbs" and "tap did not converge" in fit.summary()


@pytest.mark.thorough
def test_default_intervals_cover_when_p_is_near_n():
    X, Y, beta = regression(400, 200, share=0.1, scale=4.0, responses=300)
    fit = vb.fit(X, Y)
    new = regression(400, 200, seed=1)[0][:40]
    q = np.vstack([np.ones(200), np.repeat([1, -1], 100), new])
    low, high = fit.interval(q, 0.9)
    covered = (low <= beta @ q.T) & (beta @ q.T <= high)
    assert (
        0.84 < covered[:, 0].mean() < 0.95
        and 0.84 < covered[:, 1].mean() < 0.95
        and 0.86 < covered[:, 2:].mean() < 0.94
    )
    low, high = fit.predict_interval(new, 0.9)
    future = beta @ new.T + np.random.default_rng(2).standard_normal(low.shape)
    assert 0.88 < np.mean((low <= future) & (future <= high)) < 0.92
    low, high = fit.conf_int(0.9)["null_weight"]
    assert np.mean((low <= 0.9) & (high >= 0.9)) > 0.85
    _, low, high = fit.variance_explained(0.9)
    share = np.var(X @ beta.T, axis=0) / (np.var(X @ beta.T, axis=0) + np.var(Y - X @ beta.T, axis=0))
    assert np.mean((low <= share) & (share <= high)) > 0.8
    assert np.mean(beta[fit.select(0.1)] == 0) < 0.15


def test_mean_field_reaches_a_stationary_prior_on_correlated_columns(x64):
    X, Y, _ = regression(100, 12, rho=0.8, responses=60)
    fit = vb.fit(X, Y, method="mean_field")
    _, t, d, _ = fit.parts[0][1].marginals.value

    def left_to_gain(prior, t, d):
        return vb.estimate(prior, t, d).objective - prior.tilt(t, d).log_norm.sum()

    assert fit.converged.all() and vb.batch(left_to_gain)(fit.prior, t[:, 0], d).max() < 1e-6


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "estimate"),
    [
        (vb.ScaleMixture, lambda family, X, y: vb.estimate(family, *vb.fields(X, y, 1.0))),
        pytest.param(
            vb.Discrete, lambda family, X, y: vb.estimate(family, *vb.fields(X, y, 1.0)), marks=pytest.mark.slow
        ),
        pytest.param(vb.ScaleMixture, lambda *a: vb.estimate_mean_field(*a, 1.0), marks=pytest.mark.slow),
        pytest.param(vb.ScaleMixture, lambda *a: vb.estimate_tap(*a, 1.0), marks=pytest.mark.slow),
    ],
    ids=["scales", "points", "mean_field", "tap"],
)
def test_gradients_follow_a_grid_that_the_data_place(family, estimate, x64):
    X, y, _ = regression(600, 30, scale=4.0)
    strongest = X[:, np.argmax(np.abs(y @ X))]

    def loss(step):
        return jax.numpy.mean(estimate(family, X, y + step * strongest).prior.tilt(y @ X, 1.0).mean ** 2)

    value_and_slope = jax.jit(jax.value_and_grad(loss))
    assert value_and_slope(0.0)[1] == pytest.approx(central_difference(lambda h: value_and_slope(h)[0], 1e-3), rel=5e-3)
