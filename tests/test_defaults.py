"""Default fits of data that bend the model. Few shapes are used, since each costs a compilation."""

import itertools

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose
from scipy import stats

import vebjax as vb

N, P = 200, 20


def table(seed, share=0.5, size=0.5):
    random = np.random.default_rng(seed)
    X, beta = random.standard_normal((N, P)), size * random.standard_normal(P) * (random.random(P) < share)
    return X, X @ beta + random.standard_normal(N), beta


def covers(interval, truth):
    return np.mean((interval[0] <= truth) & (truth <= interval[1]))


def false_discovery_rate(chosen, beta):
    return np.mean((chosen & (beta == 0)).sum(axis=1) / np.maximum(chosen.sum(axis=1), 1))


def test_columns_in_their_own_units_are_standardised():
    X, y, _ = table(0)
    units = np.geomspace(1e-2, 1e4, P)
    fit, plain = vb.fit(X * units, y), vb.fit(X, y)
    assert (fit.spread_exponent, plain.spread_exponent) == (1, 0) and "per SD of each column" in fit.summary()
    assert_allclose(fit.coef * units, plain.coef, atol=0.02)
    centred, response = (X - X.mean(axis=0)) * units, y - y.mean()
    from_gram = vb.fit_gram(centred.T @ centred, centred.T @ response, response @ response, N - 1)
    assert_allclose(from_gram.coef * units, plain.coef, atol=0.02)


@pytest.mark.parametrize(("column", "factor"), [(0, 1e3), (3, 1e-3), (7, 1e6)])
def test_rescaling_one_column_moves_no_inclusion_probability(column, factor):
    X, y, _ = table(1)
    assert_allclose(vb.fit(np.where(np.arange(P) == column, factor, 1) * X, y).pip, vb.fit(X, y).pip, atol=0.07)


def test_effects_that_share_a_unit_are_taken_as_given():
    X, _, beta = table(2, share=1)
    X = X * np.geomspace(0.03, 30, P)
    fit = vb.fit(X, X @ beta + np.random.default_rng(0).standard_normal(N))
    assert fit.spread_exponent == 0 and "per unit of each column" in fit.summary()


@pytest.mark.filterwarnings("ignore::vebjax.VebjaxWarning")
@pytest.mark.parametrize("options", [{"bounds": {"scale": (1e-9, 9)}}, {"method": "veb"}])
def test_bounds_and_the_papers_estimator_speak_of_the_inputs_units(options):
    X, y, _ = table(0)
    assert vb.fit(X * np.geomspace(1e-2, 1, P), y, max_sweeps=20, **options).spread_exponent == 0


@pytest.mark.filterwarnings("ignore::vebjax.ConvergenceWarning")
def test_a_stuck_chain_is_seen():
    X, y, _ = table(3, share=0)
    y = y + X[:, :4] @ [2, -1, 0.5, 0.5]
    X[:, 0] *= 1e6
    fit = vb.fit(X, y, standardize=False, max_sweeps=2000)
    assert fit.coef[1] == pytest.approx(-1, abs=0.2) if fit.converged else fit.r_hat > 1.5


@pytest.mark.filterwarnings("ignore::vebjax.ConvergenceWarning")
@pytest.mark.parametrize("limit", [20, 200, 333])
def test_max_sweeps_is_a_limit(limit):
    assert limit - 2 <= vb.fit(*table(0)[:2], method="gibbs", max_sweeps=limit).steps <= limit


@pytest.mark.parametrize("effects", [3, 12])
def test_a_small_table_keeps_its_false_discovery_rate(effects):
    random = np.random.default_rng(4)
    beta = 3.0 * (np.arange(P) < effects) * (-1) ** np.arange(P)
    Xty = beta[:, None] + random.standard_normal((P, 512))
    regressions = vb.fit_gram(np.eye(P), Xty, 4000 + np.sum(Xty**2, axis=0), 4000 + P)
    assert set(regressions.method) == {"veb"}
    for fit in (regressions, vb.fit_normal_means(Xty, 1.0)):
        assert false_discovery_rate(fit.select(0.05), beta) < 0.065 and fit.select(0.05).sum() > 100
        assert fit.pip[:, effects:].mean() < 0.7


def test_naming_veb_gives_the_plug_in_posterior():
    Xty = 3.0 * (np.arange(P) < 12)[:, None] + np.random.default_rng(4).standard_normal((P, 512))
    fit = vb.fit_gram(np.eye(P), Xty, 4000 + np.sum(Xty**2, axis=0), 4000 + P, method="veb")
    on_boundary = fit.prior.null_weight == 0
    assert on_boundary.any() and (fit.pip[on_boundary] == 1).all() and set(fit.stderr) == {"null_weight", "scale"}


def test_eight_schools_against_integration_over_the_prior():
    x, se = np.array([28, 8, -3, 7, -1, 1, 18, 12.0]), np.array([15, 10, 16, 11, 9, 11, 10, 18.0])
    mean, scale = (each.reshape(-1, 1) for each in np.meshgrid(np.linspace(-30, 45, 150), np.linspace(0.05, 60, 300)))
    weights = stats.norm.pdf(x, mean, np.hypot(se, scale)).prod(axis=1)
    share = scale**2 / (scale**2 + se**2)
    fit = vb.fit_normal_means(x, se, vb.Normal)
    for end, level in zip(fit.coef_interval(), (0.025, 0.975), strict=True):
        below = weights @ stats.norm.cdf(end, mean + share * (x - mean), se * np.sqrt(share)) / weights.sum()
        assert_allclose(below, level, atol=0.006)
    assert np.ptp(fit.coef_interval(kind="plugin"), axis=0).max() < 0.1
    assert fit.coef_sd[0] > 7 and fit.sample(2000)[:, 0].std() > 7 and np.ptp(fit.interval(np.eye(8)[0])) > 28
    assert_allclose(vb.fit_normal_means(-1e3 * x, 1e3 * se, vb.Normal).lfsr, fit.lfsr, atol=1e-4)


def test_intervals_cover_with_twenty_means():
    random = np.random.default_rng(5)
    beta = 2 * random.standard_normal((512, P)) * (random.random((512, P)) < 0.4)
    assert covers(vb.fit_normal_means((beta + random.standard_normal(beta.shape)).T, 1.0).coef_interval(), beta) > 0.9


@pytest.mark.slow
def test_a_grid_that_empties_its_spike_does_not_select_everything():
    beta = 3.0 * (np.arange(P) < 6) * (-1) ** np.arange(P)
    fit = vb.fit_normal_means(beta[:, None] + np.random.default_rng(0).standard_normal((P, 256)), 1.0, vb.ScaleMixture)
    assert np.mean(fit.prior.weights[:, 0] < 1e-6) > 0.1 and false_discovery_rate(fit.select(0.05), beta) < 0.06


def means(effects, p=200):
    random = np.random.default_rng(6)
    se = np.exp(0.8 * random.standard_normal(p))
    beta = effects(se, random.standard_normal(p), random.random(p))
    return beta + se * random.standard_normal(p), se, beta


def test_means_that_suit_the_default_free_nothing():
    fit = vb.fit_normal_means(*means(lambda se, z, u: 4 * z * (u < 0.3))[:2])
    assert type(fit.prior) is vb.SpikeSlab and "clearly" not in fit.summary()


def test_off_centre_means_free_the_slabs_centre(tmp_path):
    x, se, beta = means(lambda se, z, u: 10 + z)
    fit = vb.fit_normal_means(x, se)
    oracle = 10 + (x - 10) / (1 + se**2)
    assert list(fit.stderr) == ["null_weight", "scale", "mean"] and isinstance(fit.prior, vb.SpikeSlab)
    assert np.mean((fit.coef - beta) ** 2) < 1.1 * np.mean((oracle - beta) ** 2)
    named = vb.fit_normal_means(x, se, vb.SpikeSlab)
    assert type(named.prior) is vb.SpikeSlab and "do not follow the fitted SpikeSlab" in named.summary()


@pytest.mark.parametrize("centre", [0, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("p", [200, pytest.param(100_000, marks=pytest.mark.slow)])
def test_effects_that_follow_their_errors(centre, p, tmp_path):
    x, se, beta = means(lambda se, z, u: se * (centre + 2 * z), p)
    fit, oracle = vb.fit_normal_means(x, se), centre * se + 0.8 * (x - centre * se)
    assert abs(fit.prior.exponent - 1) < 3 * fit.stderr["exponent"] and covers(fit.coef_interval(), beta) > 0.9
    assert np.mean((fit.coef - beta) ** 2) < 1.1 * np.mean((oracle - beta) ** 2)
    fit.save(tmp_path / "fit")
    assert_allclose(vb.load(tmp_path / "fit").lfsr, fit.lfsr)


@pytest.mark.slow
def test_off_centre_effects_in_a_regression():
    X, y, _ = table(7, share=0)
    fit = vb.fit(X, y + X.sum(axis=1) / 2)
    assert fit.prior.mean == pytest.approx(0.5, abs=0.05) and np.mean((fit.coef - 0.5) ** 2) < 0.3 / N


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda y: y, None),
        (lambda y: 1.0 * (y > 0), "two values"),
        (lambda y: y + 30 * (np.arange(N) == 17), "row 17"),
        (lambda y: np.exp(y / 1.5), "transform the response"),
    ],
)
def test_the_summary_says_when_the_noise_is_not_normal(change, words):
    X, y, _ = table(8)
    summary = " ".join(vb.fit(X, change(y)).summary().lines)
    assert words in summary if words else "response" not in summary and "clearly" not in summary


def test_the_plot_shows_the_residuals():
    X, y, _ = table(8)
    fit = vb.fit(X, y)
    figure, residuals = fit.plot(), y - fit.predict(X)
    (panel,) = (axes for axes in figure.axes if axes.get_title() == "Residuals")
    expected = np.column_stack([fit.predict(X), residuals / residuals.std()])[np.argsort(residuals)]
    assert_allclose(panel.lines[1].get_xydata(), expected, atol=1e-8)
    plt.close(figure)


def test_covariates_have_the_errors_of_least_squares_when_effects_are_strong():
    X, y, _ = table(9, share=1, size=5)
    Z = pd.DataFrame({"age": 40 + X[:, :3].sum(axis=1) + np.random.default_rng(0).standard_normal(N)})
    whole = np.column_stack([np.ones(N), Z, X])
    estimates, (square,), *_ = np.linalg.lstsq(whole, y)
    errors = np.sqrt(square / (N - P - 2) * np.diag(np.linalg.inv(whole.T @ whole)))[:2]
    fit = vb.fit(X, y, covariates=Z)
    frame = fit.covariate_frame()
    assert frame.index.tolist() == ["intercept", "age"] and "age" in fit.summary()
    assert_allclose(frame["stderr"], errors, rtol=0.1)
    assert_allclose(frame["estimate"] / errors, estimates[:2] / errors, atol=0.3)


def test_credible_sets_hold_only_correlated_columns(tmp_path):
    X, y, _ = table(10, share=0)
    X[:, 1] = 0.98 * X[:, 0] + 0.2 * X[:, 1]
    fit = vb.fit(X, y + 0.4 * (X[:, 0] + X[:, 1]) / 2)
    (found,) = fit.credible_sets()
    columns, probability = found
    assert columns.tolist() == [0, 1] and probability >= 0.95
    assert found.purity == pytest.approx(np.corrcoef(X[:, :2].T)[0, 1], abs=1e-6)
    assert fit.credible_sets(min_purity=0.999) == []
    fit.save(tmp_path / "fit")
    assert vb.load(tmp_path / "fit").credible_sets()[0].purity == found.purity


def test_dates_as_labels_survive_saving(tmp_path):
    X, y, _ = table(0)
    frame = pd.DataFrame(X, columns=pd.date_range("2020-01-01", periods=P))
    fit = vb.fit(frame, y)
    fit.save(tmp_path / "fit")
    assert_allclose(vb.load(tmp_path / "fit").predict(frame.iloc[:, ::-1]), fit.predict(X))


def test_three_points_on_a_line_give_a_sane_noise_variance():
    x, y = np.array([[0.0], [1], [2]]), np.array([1.0, 3.01, 4.99])
    fit = vb.fit(x, y)
    assert fit.sigma2 < 0.1 * y.var() and fit.coef[0] == pytest.approx(2, abs=0.5)


@pytest.mark.parametrize("p", [1, P, *(pytest.param(p, marks=pytest.mark.slow) for p in (2, 3, 7))])
def test_strong_effects_give_least_squares_whatever_the_units_offsets_and_correlation(p):
    for seed, (rows, rho, size) in enumerate(itertools.product((p + 25, 30 * p + 25), (0, 0.995, -0.6), (30, 1e4))):
        random = np.random.default_rng(seed)
        root = np.linalg.cholesky(rho ** abs(np.subtract.outer(range(p), range(p))))
        Z, units = random.standard_normal((rows, p)) @ root.T, 10 ** random.uniform(-3, 3, p)
        beta = size / np.sqrt(rows * (1 - rho**2)) * random.choice([-1, 1], p) * random.uniform(1, 3, p)
        X, y = (Z + 1e3 * random.random(p)) * units, (Z @ beta + random.standard_normal(rows) + 1e3) * units[0] ** 2
        centred = (X - X.mean(axis=0)) / units
        estimates, (square,), *_ = np.linalg.lstsq(centred, y - y.mean())
        errors = np.sqrt(square / (rows - p - 1) * np.diag(np.linalg.inv(centred.T @ centred)))
        fit = vb.fit(X, y)
        assert_allclose(fit.coef * units / errors, estimates / errors, atol=0.6, err_msg=f"{rows}, {rho}, {size}")
        assert_allclose(fit.coef_sd * units, errors, rtol=0.25)
        assert fit.sigma2 == pytest.approx(square / (rows - p - 1), rel=0.2) and fit.select().all()


@pytest.mark.parametrize("rho", [0, 0.9])
def test_langevin_runs_until_it_has_settled(rho):
    X, y, beta = vb.simulate.dataset(vb.Normal(1.0, 1.0), 1000, 60, design=vb.simulate.Autoregressive(rho))
    X, y = 30 * X, y + 29 * X @ beta
    fit = vb.fit(X, y, vb.Normal(0.0, 5.0), method="langevin", sigma2=1.0)
    assert fit.converged
    assert_allclose([fit.prior.mean, fit.prior.scale], [beta.mean(), beta.std()], atol=0.08)
    with pytest.warns(vb.ConvergenceWarning):
        assert vb.fit(X, y, vb.Normal(0.0, 5.0), method=vb.Langevin(4000), sigma2=1.0).steps == 4000
