"""Saving, plots, and the scikit-learn estimator."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import REFERENCE, normal_means, regression
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose, assert_equal
from sklearn.utils.estimator_checks import check_estimator

import vebjax as vb
from vebjax.sklearn import EBRegressor

X, Y, _ = regression(60, 12, rho=0.3, scale=8.0)
FRAME = pd.DataFrame(X, columns=[f"x{j}" for j in range(12)])


def everything(fit):
    results = (
        fit.coef,
        fit.coef_sd,
        fit.pip,
        fit.lfsr,
        fit.stderr,
        fit.conf_int(0.8),
        fit.coef_interval(0.5),
        fit.sample(3),
    )
    return (
        *results,
        fit.interval(np.ones(12)),
        fit.predict_interval(FRAME),
        fit.variance_explained(),
        str(fit.summary()),
    )


@pytest.mark.parametrize("method", ["tap", "gibbs"])
def test_a_saved_fit_answers_as_the_original(method, tmp_path):
    fit = vb.fit(FRAME, Y, method=method)
    fit.save(tmp_path / "fit")
    assert [path.name for path in tmp_path.iterdir()] == ["fit"]
    assert_equal(everything(vb.load(tmp_path / "fit")), everything(fit))
    assert_equal(everything(pickle.loads(pickle.dumps(fit))), everything(fit))


@pytest.mark.parametrize("name", ["tap", "gibbs", "sparse", "summary"])
def test_files_of_format_version_1_give_the_values_that_they_gave(name, tmp_path):
    fit = vb.load(REFERENCE / "saved" / f"v1_{name}.npz")
    expected = json.loads((REFERENCE / "saved" / "v1_expected.json").read_text())[name]
    p = len(fit.coef)
    ours = {
        "coef": fit.coef,
        "coef_sd": fit.coef_sd,
        "pip": fit.pip,
        "lfsr": fit.lfsr,
        "coef_interval": fit.coef_interval(0.8),
        "interval": fit.interval(np.ones(p)),
        "predict_interval": fit.predict_interval(np.cos(np.arange(3 * p).reshape(3, p))),
        "variance_explained": fit.variance_explained(),
        "conf_int": list(fit.conf_int(0.8).values()),
        "sample": fit.sample(1),
    }
    if fit.pip is not None:
        ours["sets"] = [column for found in fit.credible_sets() for column in found.columns]
        assert all(np.isnan(found.purity) for found in fit.credible_sets())
    for key, values in expected.items():
        assert_allclose(ours[key], values, rtol=1e-6, atol=1e-9, err_msg=key)
    fit.save(tmp_path / "again")
    assert_allclose(vb.load(tmp_path / "again").coef_sd, fit.coef_sd)
    assert fit.names[0] == "x0" and "Converged" in fit.summary()


@pytest.mark.slow
def test_a_users_own_prior_is_saved_without_its_code(tmp_path):
    prior = vb.from_log_density(lambda b, scale: -((b / scale) ** 2), {"scale": 1.0})
    fit = vb.fit_normal_means(*normal_means(30)[:2], prior)
    fit.save(tmp_path / "fit")
    bare = vb.load(tmp_path / "fit")
    assert bare.prior.scale == fit.prior.scale and bare.to_frame().equals(fit.to_frame())
    with pytest.raises(ValueError, match="prior="):
        bare.sample(2)
    assert_equal(vb.load(tmp_path / "fit", prior).sample(2), fit.sample(2))


def test_other_files_are_refused(tmp_path):
    (tmp_path / "text").write_text("hello")
    with pytest.raises(ValueError, match="not a saved vebjax fit"):
        vb.load(tmp_path / "text")
    np.savez(tmp_path / "new.npz", manifest=np.frombuffer(b'{"version": 99}', np.uint8))
    with pytest.raises(ValueError, match="newer vebjax"):
        vb.load(tmp_path / "new.npz")


def test_the_plot_shows_the_fit():
    x, se, _ = normal_means(200)
    fit = vb.fit_normal_means(pd.Series(x, [f"$a_{j}$" for j in range(200)]), se)
    figure = fit.plot()
    figure.canvas.draw()
    _, shrinkage, effects, _, point_mass = figure.axes
    assert_allclose(shrinkage.lines[1].get_xydata(), np.column_stack([x, fit.coef]))
    assert_allclose(point_mass.lines[0].get_xydata(), [[0, fit.prior.null_weight]])
    assert effects.get_yticklabels()[0].get_text().startswith(r"\$a_")
    plt.close(figure)


def test_the_estimator_predicts_as_the_fit_does():
    assert_allclose(
        EBRegressor(method="gibbs").fit(FRAME, Y).predict(FRAME), vb.fit(FRAME, Y, method="gibbs").predict(FRAME)
    )


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_scikit_learns_estimator_checks():
    check_estimator(EBRegressor())
