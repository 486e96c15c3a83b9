import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import vebjax as vb
from vebjax.simulate import Autoregressive, Case, Gaussian, Rademacher, replicate, study

PRIOR = vb.Bernoulli(0.5)
SCRIPT = """
import sys, vebjax as vb
options = dict(replications=5000, measures=["coef"], chunk=50, checkpoint=sys.argv[1])
vb.simulate.study(vb.Bernoulli(0.5), [(400, 20)], **options)
"""


@pytest.mark.parametrize(("design", "rho"), [(Gaussian(), 0), (Rademacher(), 0), (Autoregressive(0.7), 0.7)])
def test_designs_have_their_covariance_and_statistics_their_law(design, rho):
    XtX, Xty, yty, n, beta = replicate(vb.Normal(0.0, 1.0), 5000, 6, 4000, design=design, sigma2=4.0)
    assert_allclose(XtX, rho ** abs(np.subtract.outer(range(6), range(6))), atol=0.07)
    assert_allclose(np.cov(Xty - XtX @ beta.T) / 4, XtX, atol=0.07)
    residuals = (yty - np.sum(Xty * np.linalg.solve(XtX, Xty), axis=0)) / 4
    assert residuals.mean() == pytest.approx(n - 6, abs=6) and residuals.var() == pytest.approx(2 * n, rel=0.1)


@pytest.mark.parametrize("redraw", [False, True])
def test_results_depend_on_the_replication_number_and_not_on_chunks(redraw):
    few, more = (
        study(PRIOR, [(400, 20)], replications=r, chunk=c, redraw=redraw, known_sigma2=False).replications
        for r, c in ((7, 3), (12, None))
    )
    pd.testing.assert_frame_equal(few, more[:7], rtol=1e-9)
    assert more["prob"].nunique() > 8


def test_the_papers_bernoulli_cells():
    table = study(
        {"Ber": PRIOR}, [(40_000, 200)], replications=2000, measures=["average", "contrast", "theta"]
    ).table.set_index("quantity")
    assert table.loc["prob", "mse"] == pytest.approx(0.006, abs=0.001)
    assert_allclose(table.loc[["average", "contrast"], "width"], [3.24, 1.45], atol=0.04)
    assert_allclose(table["coverage"], 0.9, atol=0.03)
    assert (table["failed"] == 0).all() and (table["compile_seconds"] > 0).all()


def test_failed_replications_are_kept_and_flagged():
    case = Case(vb.Normal(0.0, 1e160), fit=vb.Normal(0.0, 1.0))
    with np.errstate(all="ignore"):
        result = study(case, [(400, 20)], replications=4)
    assert len(result.replications) == 4 and (result.table["failed"] == 4).all()


@pytest.mark.thorough
def test_a_killed_study_resumes_with_the_same_results(tmp_path):
    folder = tmp_path / "chunks"
    process = subprocess.Popen([sys.executable, "-c", SCRIPT, folder])
    while len(list(folder.glob("*.npz"))) < 3 and process.poll() is None:
        time.sleep(0.02)
    process.send_signal(signal.SIGKILL)
    process.wait()
    done = {path: path.stat().st_mtime_ns for path in folder.glob("*.npz")}
    assert 3 <= len(done) < 100
    resumed = study(PRIOR, [(400, 20)], replications=5000, measures=["coef"], chunk=50, checkpoint=folder)
    assert (
        all(path.stat().st_mtime_ns == stamp for path, stamp in done.items()) and len(list(folder.glob("*.npz"))) == 100
    )
    unbroken = study(PRIOR, [(400, 20)], replications=5000, measures=["coef"])
    pd.testing.assert_frame_equal(resumed.replications, unbroken.replications, rtol=1e-9)
