import itertools

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import enumerate_spike_slab, regression
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import vebjax as vb
from vebjax.laws.draws import plan_draw
from vebjax.methods.evidence import has_any_signal
from vebjax.methods.gibbs import chains, method
from vebjax.methods.gibbs.dispatch import Dispatcher
from vebjax.methods.gibbs.randoms import Stream
from vebjax.model.dense import MatrixDesign
from vebjax.model.regression import Regression
from vebjax.priors.freed import ShiftedSpikeSlab
from vebjax.priors.spec import PriorSpec

KNOWN = {"method": "gibbs", "fixed": True, "intercept": False}


@pytest.mark.parametrize("as_columns", [False, True])
def test_matches_enumeration_on_correlated_columns(as_columns, monkeypatch):
    monkeypatch.setattr(MatrixDesign, "_prefers_gram", lambda *_: not as_columns)
    X, y, _ = regression(40, 8, rho=0.8, sigma=5.0, scale=25.0, share=0.5)
    X[:, 1] *= -1
    _, mean, covariance, pip = enumerate_spike_slab(X, y, 0.7, 20.0, 25.0)
    fit, sd = vb.fit(X, y, vb.SpikeSlab(0.7, 20.0), sigma2=25.0, chains=16, **KNOWN), np.sqrt(np.diag(covariance))
    assert_allclose(fit.pip, pip, atol=0.04)
    assert_allclose(fit.coef / sd, mean / sd, atol=0.1)
    assert_allclose(np.cov(fit.sample(16_000).T) / np.outer(sd, sd), covariance / np.outer(sd, sd), atol=0.15)


@pytest.mark.parametrize(
    ("n", "p", "first", "width"),
    [(30, 6, 0, 6), (6, 8, 0, 8), pytest.param(30, 6, 253, 512, marks=pytest.mark.thorough)],
    ids=["sweeps", "collapsed", "blocks"],
)
def test_the_prior_and_the_noise_are_drawn_from_their_exact_posterior(n, p, first, width, monkeypatch):
    """Columns of zeros change nothing, and put the others across the edge of two blocks that chains share."""
    X, y, _ = regression(n, p, rho=0.5, share=0.5, scale=6.0, seed=4)
    unit = np.sqrt(y @ y / np.mean(np.sum(X * X, axis=0)))
    grid = np.array(
        list(itertools.product(1 - np.arange(0.05, 1, 0.1) ** 2, np.linspace(-6, 4, 21), np.linspace(-9, 5, 29)))
    )
    fits = [enumerate_spike_slab(X, y, weight, unit * np.exp(z), np.exp(noise)) for weight, z, noise in grid]
    # The hyperprior: Beta(½, 2 or 1) in the non-zero share, logistic in the log scale, and flat in σ or its log.
    logs = (
        np.array([fit[0] for fit in fits])
        - 2 * np.logaddexp(grid[:, 1] / 2, -grid[:, 1] / 2)
        + (p >= n) * grid[:, 2] / 2
    )
    logs += (p < n) * np.log(grid[:, 0])
    weights = np.exp(logs - logs.max()) / np.exp(logs - logs.max()).sum()
    if width > p:
        monkeypatch.setattr(MatrixDesign, "_prefers_gram", lambda *_: False)
        monkeypatch.setattr(method, "_collapses", lambda *_: False)
    X, count = np.pad(X, ((0, 0), (first, width - first - p))), 8 if width == p else 128
    fit = vb.fit(X, y, vb.SpikeSlab, method="gibbs", intercept=False, standardize=False, chains=count)
    posterior = fit.parts[0].posterior
    null_weight, scale = posterior.theta_draws[0].T
    draws = np.column_stack([null_weight, np.log(scale / unit), np.log(posterior.sigma2_draws[0])])
    sd = np.sqrt(weights @ grid**2 - (weights @ grid) ** 2)
    assert_allclose(draws.mean(axis=0) / sd, weights @ grid / sd, atol=0.12)
    assert_allclose(draws.std(axis=0), sd, rtol=0.15)
    assert_allclose(
        1 - posterior.moments.value.null[0, first : first + p], weights @ [fit[3] for fit in fits], atol=0.04
    )


def test_swaps_respect_a_prior_that_is_not_symmetric():
    X, y, _ = regression(40, 6, rho=0.95, seed=2)
    X, y = 3 * X * [1, -1, 1, 1, -1, 1], y + 3 * X[:, 2]
    states = np.array(list(itertools.product([0.0, 1.0], repeat=6)))
    weights = np.exp(-np.sum((y - states @ X.T) ** 2, axis=1) / 2) * (0.3 / 0.7) ** states.sum(1)
    assert_allclose(
        vb.fit(X, y, vb.Bernoulli(0.3), sigma2=1.0, **KNOWN).pip, weights @ states / weights.sum(), atol=0.04
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("prior", "law"),
    [(vb.Laplace(0.0, 1.0), dist.Laplace), (vb.from_numpyro(dist.Logistic, loc=0.0, scale=1.0), dist.Logistic)],
    ids=["closed form", "quadrature"],
)
def test_matches_nuts_for_a_continuous_prior(prior, law):
    X, y, _ = regression(40, 5, rho=0.7, share=0.6)

    def model():
        numpyro.sample("y", dist.Normal(X @ numpyro.sample("beta", law(0.0, 1.0).expand([5])), 1.0), obs=y)

    nuts = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=500, num_samples=10_000, progress_bar=False)
    nuts.run(jax.random.key(0))
    draws, fit = np.asarray(nuts.get_samples()["beta"]), vb.fit(X, y, prior, sigma2=1.0, **KNOWN)
    assert_allclose([fit.coef, fit.coef_sd], [draws.mean(axis=0), draws.std(axis=0)], atol=0.06)
    assert_allclose(fit.coef_interval(0.8), np.quantile(draws, [0.1, 0.9], axis=0), atol=0.15)


def test_identical_columns_share_equally_and_form_one_credible_set():
    X, y, _ = regression(200, 30, share=0)
    X[:, [11, 25]] = X[:, [3]]
    X[:, 20] = -X[:, 7] + 1e-3 * X[:, 20]
    fit = vb.fit(X, y + 30 * X[:, 3] + 30 * X[:, 7])
    assert fit.pip[3] == fit.pip[11] == fit.pip[25] and fit.coef[3] == pytest.approx(10, rel=0.1)
    assert fit.pip[7] == pytest.approx(fit.pip[20], abs=0.1)
    assert sorted(found.columns.tolist() for found in fit.credible_sets()) == [[3, 11, 25], [7, 20]]
    groups = fit.group_pip({"triple": [3, 11, 25], "other": [0]})
    assert groups["triple"] == 1 and groups["other"] < 0.2


def test_two_columns_that_imitate_a_third_give_way_to_it():
    random = np.random.default_rng(3)
    X = random.standard_normal((40, 8))
    X[:, 5] = X[:, 1] + X[:, 2] + 0.004 * random.standard_normal(40)
    y = 30 * X[:, 5] + 5 * random.standard_normal(40)
    pip = enumerate_spike_slab(X, y, 0.7, 20.0, 25.0)[3]
    assert 0.05 < pip[1] < 0.5
    assert_allclose(vb.fit(X, y, vb.SpikeSlab(0.7, 20.0), sigma2=25.0, chains=16, **KNOWN).pip, pip, atol=0.04)


@pytest.mark.parametrize(
    "prior",
    [ShiftedSpikeSlab(0.9, 0.5, 2.0), vb.SpikeLaplace(0.7, 0.5), vb.ScaleMixture([0.1, 0.8, 0.1], [0.3, 0.0, 2.0])],
    ids=lambda prior: prior.name,
)
def test_a_planned_draw_is_the_tilted_laws_own_and_is_skipped_only_if_zero(prior, x64):
    random, law = np.random.default_rng(0), prior.for_sampling().law()
    uniform, d = random.random(20_000), np.exp(random.uniform(-5, 8, 20_000))
    t = 2 * np.sqrt(d) * random.standard_normal(len(d))

    def both(t, d, uniform):
        plan = plan_draw(law, d, uniform, 0 * t + 0.5)
        return plan.is_surely_zero(t), plan.draw(law, t), law.tilt(t, d)[1].draw(uniform, 0 * t + 0.5)

    skipped, planned, direct = map(np.asarray, jax.jit(jax.vmap(both))(t, d, uniform))
    assert skipped.mean() > 0.2 and not direct[skipped].any()
    assert_allclose(planned, direct, atol=1e-12)


def test_random_numbers_have_their_laws_and_are_independent(x64):
    def draw(iteration):
        stream, dtype, numbers = Stream(np.uint32([3, 4]), iteration), np.dtype(float), 0 * iteration + np.arange(2)
        moves = [stream.for_move(k, 2, np.float64(5)) for k in range(2)]
        pairs = [stream.for_sweep(k, 2, dtype) for k in numbers] + [stream.for_relocation(k, dtype) for k in numbers]
        uniforms = [uniform for uniform, _ in pairs] + [stream.for_swaps(k, 2, dtype) for k in numbers]
        uniforms += [stream.for_labels(2, dtype), *(move.stretch for move in moves)]
        return uniforms, [normal for _, normal in pairs] + [move.step for move in moves], moves[0].chi_square

    *tables, squares = jax.jit(jax.vmap(draw))(np.arange(20_000))
    uniforms, normals, squares = *map(np.column_stack, tables), np.asarray(squares)[~np.isnan(squares)]
    assert len(squares) > 19_000
    for draws, law in [(uniforms, stats.uniform), (normals, stats.norm), (squares, stats.chi2(5))]:
        assert stats.kstest(np.ravel(draws), law.cdf).pvalue > 1e-3
    correlations = np.corrcoef(np.hstack([uniforms, normals]).T)
    assert np.abs(correlations - np.eye(len(correlations))).max() < 0.03


def test_a_killed_run_resumes_with_the_same_result(monkeypatch, tmp_path):
    X, Y, _ = regression(200, 30, rho=0.5, responses=2)
    run, calls, limit = Dispatcher.run, [], [np.inf]

    def counted(*arguments):
        if len(calls) == limit[0]:
            raise KeyboardInterrupt
        calls.append(None)
        return run(*arguments)

    monkeypatch.setattr(Dispatcher, "run", counted)
    monkeypatch.setattr(chains, "_SECONDS_UNSAVED", 0)
    monkeypatch.setattr(chains, "_WORK_A_SAVE", 0)
    whole, needed = vb.fit(X, Y, vb.SpikeSlab, method="gibbs"), len(calls)
    limit[0] = 2 * needed - 1
    with pytest.raises(KeyboardInterrupt):
        vb.fit(X, Y, vb.SpikeSlab, method="gibbs", checkpoint=tmp_path)
    limit[0] = np.inf
    assert_array_equal(vb.fit(X, Y, vb.SpikeSlab, method="gibbs", checkpoint=tmp_path).coef, whole.coef)
    assert len(calls) == 2 * needed > 2
    assert not np.array_equal(vb.fit(X, Y, vb.SpikeSlab, method="gibbs", checkpoint=tmp_path, seed=1).coef, whole.coef)


def test_a_nearly_noiseless_fit_is_not_limited_by_single_precision():
    X, _, beta = regression(500, 320, share=0.02)
    y = X @ beta + 1e-5 * np.random.default_rng(1).standard_normal(500)
    fit = vb.fit(X, y, vb.SpikeSlab(0.98, 4.0), **KNOWN)
    assert fit.sigma2 == pytest.approx(1e-10, rel=0.25)
    assert_allclose(fit.coef, beta, atol=1e-4)


def test_the_seed_alone_sets_the_answer():
    X, y, _ = regression(200, 30, rho=0.5)
    first = vb.fit(X, y, seed=1).coef
    assert_array_equal(vb.fit(X, np.column_stack([-y, y]), seed=1).coef[1].round(6), first.round(6))
    assert not np.array_equal(vb.fit(X, y, seed=2).coef, first)


def test_a_run_that_is_cut_short_says_so():
    X, y, _ = regression(200, 300, rho=0.99, share=0.5)
    with pytest.warns(vb.ConvergenceWarning, match="max_sweeps"):
        fit = vb.fit(X, y, max_sweeps=20)
    assert not fit.converged and "NOT CONVERGED" in fit.summary()


@pytest.mark.slow
def test_pure_noise_selects_nothing():
    X, Y, _ = regression(200, 30, rho=0.5, share=0, responses=100)
    fit = vb.fit(X, Y, method="gibbs")
    assert np.mean(fit.pip.max(axis=1) > 0.5) <= 0.05


@pytest.mark.parametrize("known", [False, True])
def test_weak_signal_is_weighed_without_factorising_the_design(known, monkeypatch):
    monkeypatch.setattr(MatrixDesign, "spectrum", property(lambda _: pytest.fail("the design was factorised")))
    X, noise, _ = regression(300, 400, rho=0.7, share=0, responses=400)
    dense = regression(300, 400, rho=0.7, share=1, scale=0.5, responses=400)[1]
    rates = []
    for Y in (noise, dense):
        sigma2 = np.ones(400) if known else None
        problem = Regression(MatrixDesign(X), Y.T @ X, np.sum(Y * Y, axis=0), 300, sigma2, np.zeros(400, int))
        rates.append(has_any_signal(PriorSpec.of(vb.SpikeSlab), problem).mean())
    assert rates[0] < 0.05 and rates[1] > 0.8
