"""Padding: nearby sizes share programs, and no result feels it."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import compilations, regression
from numpy.testing import assert_allclose

import vebjax as vb
from vebjax.numerics.krylov import gmres
from vebjax.numerics.padding import Padding, padded
from vebjax.priors.evaluation import draws_from

SPIKE_SLAB = vb.SpikeSlab(0.5, 1.0)
thorough, slow = pytest.mark.thorough, pytest.mark.slow


def test_sizes_are_few_and_long_work_is_left_alone():
    sizes = np.arange(1, 20_000)
    widths = np.array([Padding.of(SPIKE_SLAB, (1, p)).width for p in sizes.tolist()])
    assert len(set(widths)) < 55 and np.all((sizes <= widths) & (widths < np.maximum(sizes + 64, 1.125 * sizes)))
    # Results depend on which side of these a problem lies.
    assert all(np.array_equal(sizes <= edge, widths <= edge) for edge in (128, 1024, 8192))
    assert Padding.of(SPIKE_SLAB, (100, 17)).width == 18 and Padding.of(vb.Horseshoe(1.0), (1, 17)).width == 32
    assert Padding.of(SPIKE_SLAB, (10**5, 201)) == Padding(201, 201, is_brief=False)
    assert Padding.of(SPIKE_SLAB, (1, 2**18 + 1)) == Padding(2**18 + 1, 2**18 + 2**14, is_brief=False)
    assert [padded(n) for n in (1, 442, 1000)] == [16, 448, 1024]


def means(prior):
    return lambda X, y: vb.fit_normal_means(y[:27] / 3, 1.0, prior)


def by(method, prior=None):
    return lambda X, y: vb.fit(X, y, prior, method=method)


@pytest.mark.filterwarnings("ignore::vebjax.VebjaxWarning")
@pytest.mark.parametrize(
    "fit",
    [
        pytest.param(means(vb.Normal), id="means"),
        pytest.param(means(vb.Discrete), marks=thorough, id="grid"),
        pytest.param(by("tap"), marks=thorough, id="tap"),
        pytest.param(by("mean_field", vb.Normal), marks=thorough, id="mean_field"),
        pytest.param(by("debiased"), marks=slow, id="debiased"),
        pytest.param(by("moments"), marks=slow, id="moments"),
        pytest.param(by("langevin", vb.Normal), marks=slow, id="langevin"),
        pytest.param(by("mean_field", vb.Cauchy), marks=slow, id="heavy tails"),
    ],
)
def test_results_are_those_without_padding(fit, monkeypatch):
    X, y, _ = regression(120, 19)

    def results():
        found = fit(X, y.ravel())
        return found.prior, found.stderr, found.coef, found.coef_sd, found.log_likelihood

    with_padding, of = results(), Padding.of

    def without_padding(prior, shape, *more):
        return dataclasses.replace(of(prior, shape, *more), width=shape[-1])

    monkeypatch.setattr(Padding, "of", without_padding)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-6, atol=1e-9), with_padding, results())


def test_a_column_fewer_compiles_nothing():
    x = np.random.default_rng(0).normal(0, 2, 27)
    vb.fit_normal_means(x, 1.0, vb.Normal).columns()
    with compilations() as compiled:
        assert len(vb.fit_normal_means(x[1:], 1.0, vb.Normal).columns()["coef"]) == 26
    assert not compiled


def test_draws_are_those_of_the_priors_own_method(x64):
    prior = vb.Normal(np.arange(7.0), 1.0)
    assert_allclose(draws_from(prior, (5, 7), seed=3), prior.sample(jax.random.key(3), (5, 7)), atol=1e-12)


def test_gmres_solves_systems_that_stall_it_or_outlast_its_memory(x64):
    random = np.random.default_rng(0)
    cycle = np.eye(150)
    cycle[:20, :20] = np.roll(np.eye(20), 1, axis=0)  # the residual does not fall until the last step
    graded = np.diag(np.geomspace(1, 3000, 150)) + 0.05 * random.standard_normal((150, 150))
    solve = jax.jit(lambda matrix, right: gmres(lambda x: matrix @ x, right))
    for matrix, right in ((cycle, np.eye(150)[0]), (graded, 1e-30 * random.random(150)), (graded, np.zeros(150))):
        assert_allclose(solve(matrix, right), np.linalg.solve(matrix, right), atol=1e-7 * abs(right).max())
