import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import vebjax as vb

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((80, 200))
NOISE = RANDOM.standard_normal(80)
Y = X[:, :3] @ [1, 1.5, 2] + NOISE


def least_squares_interval(columns):
    design = np.column_stack([X[:, columns], np.ones(80)])
    coef, square, *_ = np.linalg.lstsq(design, Y)
    freedom = 80 - design.shape[1]
    return np.array(
        stats.t.interval(0.95, freedom, coef, np.sqrt(square / freedom * np.diag(np.linalg.inv(design.T @ design))))
    )


@pytest.fixture(scope="module")
def fit():
    return vb.fit_sparse(X, Y)


def test_selects_the_true_model_with_least_squares_intervals(fit):
    assert np.flatnonzero(fit.selected).tolist() == [0, 1, 2] and fit.top_models()["columns"][0] == (0, 1, 2)
    assert_allclose(np.array(fit.coef_interval())[:, :3], least_squares_interval([0, 1, 2])[:, :3], atol=0.1)
    assert np.count_nonzero(np.median(fit.sparse_draws, axis=0)) == 3


def test_threshold_is_the_priors_quantile(fit):
    assert fit.threshold == pytest.approx(fit.prior.lam * stats.t.isf(200**-1.1 / 2, 3), rel=1e-4)


def test_second_interval_adds_each_unselected_column(fit):
    ends = np.array(fit.added_interval())
    assert np.isnan(ends[:, :3]).all()
    assert_allclose(ends[:, 50], least_squares_interval([50, 0, 1, 2])[:, 0])
    assert "posterior quantile intervals" in fit.summary() and "adding each to the selected model" in fit.summary()


def test_units_of_y_and_of_each_column_do_not_matter(fit):
    units = np.geomspace(1e-4, 1e4, 200)
    scaled = vb.fit_sparse(X * units, Y * 1e-5)
    assert_allclose(scaled.coef * units * 1e5, fit.coef, atol=0.02)
    assert (scaled.selected == fit.selected).all()


def test_pure_noise_selects_nothing():
    assert not vb.fit_sparse(X, NOISE).selected.any()


def test_noise_tied_to_the_prior_has_the_conjugate_posterior():
    design, y = X[:20, :30] / X[:20, :30].std(axis=0), Y[:20]
    fit = vb.fit_sparse(design, y, vb.Normal(0.0, 1.0), lam=0.3, intercept=False, noise_prior=(3, 0.2), chains=8)
    square = y @ np.linalg.solve(np.eye(20) + 0.09 * design @ design.T, y)
    assert fit.sigma2 == pytest.approx((0.2 * (y @ y) / 20 + square / 2) / (3 + 10 - 1), rel=0.06)
    assert_allclose(fit.coef, np.linalg.solve(design.T @ design + np.eye(30) / 0.09, design.T @ y), atol=0.04)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"prior": "horseshoe"}, marks=pytest.mark.slow),
        {"prior": "mixture"},
        pytest.param({"lam": "learn"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_other_priors_and_a_learned_scale(options):
    assert np.flatnonzero(vb.fit_sparse(X, Y, **options).selected).tolist() == [0, 1, 2]


def test_plot_and_saving(fit, tmp_path):
    assert [label.get_text() for label in fit.plot().axes[1].get_yticklabels()][:3] == ["0", "1", "2"]
    fit.save(tmp_path / "fit")
    assert vb.load(tmp_path / "fit").to_frame().equals(fit.to_frame())
