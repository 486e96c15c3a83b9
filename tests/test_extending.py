"""The contracts, used as docs/design.md describes."""

import numpy as np
import pytest
from helpers import regression
from numpy.testing import assert_allclose

import vebjax as vb
from vebjax.api.driver import drive
from vebjax.methods import registry
from vebjax.methods.base import Method, Objection, Options
from vebjax.methods.exact import solve_all
from vebjax.methods.plugin import PluginFit
from vebjax.model.blocks import BlockDesign
from vebjax.model.dense import GramDesign, MatrixDesign
from vebjax.model.packed_ld import PackedLD
from vebjax.model.regression import Regression
from vebjax.priors.spec import PriorSpec

X, Y, _ = regression(200, 20, rho=0.3, scale=8.0, responses=3)


class TwoStage(Method):
    """Least squares, then normal means on its estimates."""

    name = "two_stage"
    merit = "least squares is possible"

    def objection(self, problem):
        return Objection.to_all(problem, None if problem.has_residuals else "there are too few rows")

    def run(self, problem, spec, options):
        fit, solved = PluginFit.of(problem, spec, options), problem.design.least_squares(problem.xty)
        d = 1 / solved.inverse_diagonal / fit.sigma2[:, None]
        return fit.of_baseline(solve_all(spec, solved.coef * d, d))


@pytest.mark.thorough
def test_a_new_method_gets_batches_summaries_and_saving(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "METHODS", (*registry.METHODS, TwoStage()))
    fit = vb.fit(X, Y, vb.SpikeSlab, method="two_stage", sigma2=1.0, intercept=False)
    errors = np.sqrt(np.diag(np.linalg.inv(X.T @ X)))
    assert_allclose(
        fit.prior.scale, vb.fit_normal_means(np.linalg.lstsq(X, Y)[0], errors, vb.SpikeSlab).prior.scale, 1e-5
    )
    fit.save(tmp_path / "fit")
    loaded = vb.load(tmp_path / "fit")
    assert "two_stage for 3" in loaded.summary() and loaded.to_frame(0.9).equals(fit.to_frame(0.9))


class Choosy(registry.Gibbs):
    name = "choosy"

    def objection(self, problem):
        return Objection(np.arange(len(problem)) == 0, "it dislikes the first")

    def objection_after(self, problem, posterior):
        return Objection(np.arange(len(problem)) == 1, "it doubts the last")


def test_problems_pass_down_the_list_of_methods(x64):
    problem = Regression(MatrixDesign(X), Y.T @ X, np.sum(Y * Y, axis=0), 200, None, np.zeros(3, int))
    first, second = drive(problem, np.arange(3), (Choosy(), registry.Gibbs()), PriorSpec.of(vb.SpikeSlab), Options())
    assert (first.method, first.places.tolist()) == ("choosy", [1, -1])
    assert (second.method, second.places.tolist(), second.reason) == ("gibbs", [0, 2], "it doubts the last")
    assert_allclose(first.posterior.sigma2[1], second.posterior.sigma2[1])


def designs():
    separate = X * (np.arange(200)[:, None] // 100 == np.arange(20) // 10)
    gram = separate.T @ separate
    ld = PackedLD.of([gram[:10, :10], gram[10:, 10:]], np.float64)
    blocks = BlockDesign.shrunk(ld, np.ones(20), 0.0)
    return [(design, gram) for design in (MatrixDesign(separate), GramDesign(gram), blocks)]


@pytest.mark.parametrize(("design", "gram"), designs(), ids=["matrix", "gram", "blocks"])
def test_every_design_keeps_the_contract(design, gram):
    scale, assembled = np.linspace(1, 3, 20), np.zeros((20, 20))
    for strip in design.strips():
        assembled[strip.rows, strip.columns] = strip.entries
    assert_allclose([assembled, design.gram, design.times(np.eye(20))], [gram] * 3, atol=1e-12)
    assert_allclose(design.rescaled(scale).gram, gram / np.outer(scale, scale), atol=1e-12)
    assert_allclose(design.coupling.square, np.sum(gram**2, axis=1) - np.diag(gram) ** 2)
