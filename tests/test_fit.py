"""The front door, and the faults that users of similar tools meet."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import compilations, normal_means, regression
from numpy.testing import assert_allclose
from scipy import optimize, stats

import vebjax as vb

X, Y, BETA = regression(400, 160, share=0.1, scale=5.0)
MEANS, SE, _ = normal_means(200)


@pytest.fixture(scope="module")
def base():
    return vb.fit(X, Y)


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-6, 1.0), (1e6, -1e-6), (1.0, 1e6)])
def test_units_and_signs_change_no_conclusion(base, x_unit, y_unit):
    fit = vb.fit(X * x_unit, Y * y_unit)
    assert_allclose(fit.pip, base.pip, atol=1e-6)
    assert_allclose(fit.coef * x_unit / y_unit, base.coef, atol=1e-6)
    assert_allclose(np.array(fit.conf_int()["scale"]) * abs(x_unit / y_unit), base.conf_int()["scale"], rtol=1e-3)
    assert not jax.config.jax_enable_x64


def test_the_sampler_ignores_units_too():
    X, y, _ = regression(60, 12, rho=0.6)
    assert_allclose(vb.fit(X * 1e-6, y * 1e6).pip, vb.fit(X, y).pip, atol=0.05)


def test_column_order_does_not_matter(base):
    order = np.random.default_rng(0).permutation(160)
    assert_allclose(vb.fit(X[:, order], Y).coef, base.coef[order], atol=1e-6)


def test_standardize_makes_each_columns_units_irrelevant():
    units = np.geomspace(1e-3, 1e3, 160)
    assert_allclose(vb.fit(X * units, Y, standardize=True).coef * units, vb.fit(X, Y, standardize=True).coef, atol=1e-6)


def test_gram_statistics_give_the_same_fit(base):
    Xc, yc = X - X.mean(axis=0), Y - Y.mean()
    fit = vb.fit_gram(Xc.T @ Xc, Xc.T @ yc, yc @ yc, 399)
    assert_allclose(fit.coef, base.coef, atol=1e-6)
    assert fit.log_likelihood == pytest.approx(base.log_likelihood)


def test_covariates_and_constant_columns():
    Z = np.random.default_rng(1).standard_normal((400, 2))
    padded = X.copy()
    padded[:, 0], padded[:, 1] = 0.1, 3 * Z[:, 0] + 7
    fit, shifted = (vb.fit(padded, y, covariates=Z) for y in (Y, Y + 100 + Z @ [5, -2]))
    assert np.flatnonzero(fit.constant).tolist() == [0, 1] and "constant or explained" in fit.summary()
    assert not fit.coef[:2].any() and not fit.pip[:2].any() and np.isfinite(fit.to_frame(0.9).to_numpy(float)).all()
    assert_allclose(shifted.coef, fit.coef, atol=1e-6)
    assert_allclose(
        [shifted.intercept - fit.intercept, *(shifted.covariate_coef - fit.covariate_coef)], [100, 5, -2], atol=1e-5
    )
    assert_allclose(np.column_stack([Z, np.ones(400)]).T @ (Y - fit.predict(padded, Z)), 0, atol=1e-8)
    with pytest.raises(ValueError, match="covariates= must be given"):
        fit.predict(padded)


def test_pandas_names_are_carried_through_and_stay_text(base):
    frame = pd.DataFrame(X, columns=[f"<b>x{j}" for j in range(160)])
    fit = vb.fit(frame, pd.Series(Y))
    assert fit.to_frame().index.tolist() == frame.columns.tolist()
    assert_allclose(fit.predict(frame.iloc[:, ::-1]), base.predict(X))
    assert "&lt;b&gt;x" in fit.summary()._repr_html_() and "<b>" not in fit.summary()._repr_html_()
    with pytest.raises(ValueError, match="lacks 1 of the fitted columns"):
        fit.predict(frame.iloc[:, 1:])
    with pytest.raises(ValueError, match="different orders"):
        vb.fit(frame, pd.Series(Y)[::-1])


def test_a_bad_response_is_flagged_and_the_others_are_unchanged(base):
    table = np.column_stack([Y, np.where(np.arange(400) == 5, np.nan, Y), np.ones(400), -Y])
    with pytest.warns(vb.VebjaxWarning) as caught:
        fit = vb.fit(X, table)
    assert "y[5, 1] is nan" in str(caught[0].message) and caught[0].filename == __file__
    assert fit.converged.tolist() == [True, False, False, True] and fit.method.tolist() == [
        "tap",
        "none",
        "none",
        "tap",
    ]
    assert_allclose(fit.coef[[0, 3]], [base.coef, -base.coef], atol=1e-6)
    assert np.isnan(fit.coef[1]).all() and fit.predict(X[:3]).shape == (4, 3) and "2 converged" in fit.summary()


def test_cross_validation_compiles_once():
    folds = np.arange(399) % 5
    vb.fit(X[:399][folds != 0], Y[:399][folds != 0]).predict(X)
    with compilations() as compiled:
        for fold in range(1, 5):
            vb.fit(X[:399][folds != fold], Y[:399][folds != fold]).predict(X)
    assert not compiled


def test_single_precision_is_within_a_hundredth_of_a_standard_error(base):
    fit = vb.fit(X, Y, dtype="float32")
    # Results come back in float64 either way, so only their rounding shows that the work was done in float32.
    assert np.float32(fit.prior.scale).item() == fit.prior.scale
    assert np.float32(base.prior.scale).item() != base.prior.scale
    assert np.max(np.abs(fit.coef - base.coef) / base.coef_sd) < 0.01
    for name, error in base.stderr.items():
        assert abs(getattr(fit.prior, name) - getattr(base.prior, name)) < 0.01 * error


def test_pure_noise_selects_nothing_and_the_summary_says_why():
    noise = np.random.default_rng(0).standard_normal((200, 300))
    fits = vb.fit_normal_means(noise, 1.0)
    assert fits.converged.all() and np.mean(fits.pip.max(axis=1) > 0.5) <= 0.05
    fit = vb.fit_normal_means(noise[:, 0], 1.0)
    assert not fit.has_signal and not fit.select(0.5).any() and "No evidence of signal" in fit.summary()
    assert np.isfinite(fit.interval(np.ones(200))).all()
    assert fit.conf_int()["null_weight"] == (0, 1)


def test_posterior_summaries_of_normal_means_against_closed_forms():
    x = np.append(MEANS[2:], [80.0, -300.0])
    fit = vb.fit_normal_means(x, SE, vb.SpikeSlab(0.7, 3.0), fixed=True)
    log_odds = np.log(3 / 7) + stats.norm.logpdf(x, 0, np.hypot(SE, 3)) - stats.norm.logpdf(x, 0, SE)
    pip, slab = stats.logistic.cdf(log_odds), stats.norm(x * 9 / (9 + SE**2), 3 * SE / np.hypot(SE, 3))
    assert_allclose([fit.pip, fit.coef], [pip, pip * slab.mean()], atol=1e-12)
    assert_allclose(fit.lfsr, 1 - pip + pip * np.minimum(slab.cdf(0), slab.sf(0)), atol=1e-12)
    assert fit.lfsr.min() >= 0
    for end, level in zip(fit.coef_interval(0.9), (0.05, 0.95), strict=True):
        below = pip * slab.cdf(end) + (1 - pip) * (end > 0)
        assert np.all((below <= level + 1e-9) & (level - 1e-9 <= below + (1 - pip) * (end == 0)))
    draws = fit.sample(4000)
    assert_allclose((draws != 0).mean(axis=0), pip, atol=0.04)
    assert_allclose(draws.mean(axis=0), fit.coef, atol=0.12)
    chosen = fit.select(0.1)
    assert np.mean(1 - pip[chosen]) <= 0.1 < np.mean(np.sort(1 - pip)[: chosen.sum() + 1])


def test_standard_errors_and_intervals_for_a_normal_prior():
    fit, p = vb.fit_normal_means(MEANS, 0.5, vb.Normal), len(MEANS)
    total = MEANS.var()
    assert_allclose(list(fit.stderr.values()), [np.sqrt(total / p), total / np.sqrt(2 * p * (total - 0.25))], rtol=1e-6)

    def excess(scale):
        return p * (np.log((scale**2 + 0.25) / total) + total / (scale**2 + 0.25) - 1) - stats.chi2.ppf(0.95, 1)

    ends = [optimize.brentq(excess, *bracket) for bracket in ((0.1, fit.prior.scale), (fit.prior.scale, 9))]
    assert_allclose(fit.conf_int()["scale"], ends, rtol=1e-3)
    # With the prior's mean estimated, the average effect is known exactly as well as the average observation.
    assert_allclose(fit.interval(np.ones(p) / p), MEANS.mean() + np.array([-1, 1]) * 1.959964 * 0.5 / p**0.5, atol=1e-4)


def test_the_sandwich_corrects_a_wrong_prior():
    fit = vb.fit_normal_means(MEANS, 1.0, vb.Normal(0.0, 0.3), fixed="scale", sandwich=True)
    assert fit.stderr["mean"] == pytest.approx(MEANS.std() / np.sqrt(200))
    assert np.ptp(fit.conf_int()["mean"]) == pytest.approx(2 * 1.959964 * fit.stderr["mean"], rel=1e-3)


def with_value(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vb.fit(with_value(X, (3, 7), np.nan), Y), r"X\[3, 7\] is nan"),
        (lambda: vb.fit(X, with_value(Y, 9, np.inf)), r"y\[9\] is inf"),
        (lambda: vb.fit(X, Y[1:]), "y has 399 rows, but X has 400"),
        (lambda: vb.fit(X[:, 0], Y), "X must have 2 dimensions"),
        (lambda: vb.fit(X, np.ones(400)), "y is constant"),
        (lambda: vb.fit(np.ones((400, 2)), Y), "every column of X is constant"),
        (lambda: vb.fit(pd.DataFrame({"site": ["a"] * 400}), Y), "not numeric: 'site'"),
        (lambda: vb.fit(X, Y, sigma2=0), "sigma2 must be positive"),
        (lambda: vb.fit(X, Y, method="em"), "unknown method 'em'"),
        (lambda: vb.fit(X, Y, vb.SpikeSlab(1.5, 1.0)), r"null_weight must lie in \[0, 1\]"),
        (lambda: vb.fit(X, Y, vb.NormalMixture([0.5, 0.6], [0, 1], [1, 1])), "must sum to 1"),
        (lambda: vb.fit(X, Y, vb.NormalMixture([0.5, 0.5], [0, 1, 2], [1, 1])), "one entry per component"),
        (lambda: vb.fit(X, Y, fixed=["scale"]), "pass an instance"),
        (lambda: vb.fit(X, Y, bounds={"tau": (0, 1)}), "no parameter 'tau'"),
        (lambda: vb.fit(X, Y, bounds={"scale": (2, 1)}), "no allowed value"),
        (lambda: vb.fit(X[:100], Y[:100], method="moments"), "linearly independent"),
        (lambda: vb.fit_normal_means(MEANS, with_value(SE, 4, 0)), r"se\[4\] is 0"),
        (lambda: vb.fit_normal_means(MEANS, SE[1:]), "se must be a number, or have shape"),
        (lambda: vb.fit_gram([[1, 2], [2, 1]], [1, 1], 9, 9), "not positive semi-definite"),
        (lambda: vb.fit_gram(np.eye(2), [5, 5], 9, 9), "more than yty"),
        (lambda: vb.fit(np.broadcast_to(np.int8(1), (10**6, 10**6)), np.ones(10**6)), "needs about 279.0 GB"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
