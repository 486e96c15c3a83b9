import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import central_difference, normal_means, spike_slab_log_likelihood
from numpy.testing import assert_allclose
from scipy import optimize, stats

import vebjax as vb

pytestmark = pytest.mark.usefixtures("x64")
X, SE, _ = normal_means(200)
T, D = X / SE**2, SE**-2
START = vb.SpikeSlab(0.5, 1.0)


def test_normal_prior_has_its_closed_form():
    found = vb.estimate(vb.Normal(0.0, 1.0), X / 0.25, 4.0)
    assert found.converged
    assert_allclose([found.prior.mean, found.prior.scale], [X.mean(), np.sqrt(X.var() - 0.25)], rtol=1e-7)


@pytest.mark.parametrize("optimizer", [None, optax.adam(0.02), optax.lbfgs()], ids=["newton", "adam", "lbfgs"])
def test_optimisers_reach_scipys_maximum_inside_and_on_a_bound(optimizer):
    for high in (10.0, 2.0):
        best = optimize.minimize(
            lambda v: -spike_slab_log_likelihood(X, SE, *v), [0.5, 1], bounds=[(0.01, 1), (0.2, high)], tol=1e-14
        )
        found = vb.estimate(START, T, D, bounds={"scale": (0.2, high)}, optimizer=optimizer)
        assert found.converged
        assert_allclose(found.prior.theta(), best.x, rtol=1e-4)


def test_maxima_on_the_boundary_are_reached_exactly():
    uniform = np.linspace(-4, 4, 200)
    assert vb.estimate(START, uniform, np.ones(200)).prior.null_weight == 0
    assert vb.estimate(vb.Bernoulli(0.5), uniform - 3, np.ones(200)).prior.prob == 0


@pytest.mark.parametrize("start", [vb.SpikeSlab(1.0, 1.0), vb.SpikeSlab(0.0, 1e-9), vb.SpikeSlab(0.999, 1e5)])
def test_poor_starts_reach_the_maximum(start):
    assert vb.estimate(start, T, D).objective == pytest.approx(float(vb.estimate(START, T, D).objective), abs=1e-7)


def test_a_class_finds_the_global_maximum_of_weak_signals():
    problems = [normal_means(200, seed, share=0.05, scale=1.0)[:2] for seed in range(100)]
    fits = vb.fit_normal_means(*np.transpose(problems, (1, 2, 0)))
    shares = np.concatenate([[0], np.geomspace(1e-3, 1, 60)])[:, None, None]
    scales = np.geomspace(0.02, 10, 60)[:, None]
    grid = [spike_slab_log_likelihood(x, se, 1 - shares, scales).max() for x, se in problems]
    assert np.mean(fits.log_likelihood > np.array(grid) - 1e-6) >= 0.99


def test_derivatives_in_the_data_and_in_fixed_parameters_to_second_order():
    direction = np.cos(np.arange(200))

    def through_data(step):
        return vb.estimate(START, T + step * direction, D * (1 + step)).prior.scale

    def through_fixed(step):
        return vb.estimate(vb.SpikeSlab(0.5, 2 + step), T, D, fixed="scale").prior.null_weight

    for function in (through_data, through_fixed):
        slope = jax.jit(jax.grad(function))
        assert slope(0.0) == pytest.approx(central_difference(function, 1e-3), rel=1e-4)
        assert jax.jit(jax.jacfwd(slope))(0.0) == pytest.approx(central_difference(slope, 1e-3), rel=1e-3)


def test_a_parameter_on_its_bound_does_not_move_with_the_data():
    def fitted(step):
        return vb.estimate(START, T * (1 + step), D, bounds={"scale": (0.2, 2.0)}).prior.theta()

    assert_allclose(jax.jacfwd(fitted)(0.0), central_difference(fitted, 1e-3), rtol=1e-4, atol=1e-9)


def test_one_bad_lane_is_flagged_and_leaves_the_others_alone():
    def solve(t):
        return vb.estimate(START, t, D)

    fields = np.stack([T, np.where(np.arange(200) == 3, np.nan, T), -T])
    for batched in (jax.jit(jax.vmap(solve)), vb.batch(solve)):
        found = batched(fields)
        assert found.converged.tolist() == [True, False, True]
        assert_allclose(found.prior.scale[::2], solve(T).prior.scale, rtol=1e-9)


def test_batch_crosses_chunks_and_can_be_differentiated():
    values = np.arange(1500.0).reshape(-1, 3)
    squares = vb.batch(lambda row: jnp.sum(row**2))
    assert_allclose(squares(values), np.sum(values**2, axis=1))
    assert_allclose(jax.grad(lambda v: squares(v).sum())(values), 2 * values)


def test_the_core_follows_its_inputs_precision():
    single = vb.estimate(START, T.astype(np.float32), D.astype(np.float32))
    assert single.converged and single.prior.scale.dtype == np.float32
    assert_allclose(single.prior.theta(), vb.estimate(START, T, D).prior.theta(), rtol=1e-3)


@pytest.mark.parametrize("family", [vb.ScaleMixture, vb.Discrete])
def test_grid_weights_meet_the_optimality_conditions(family):
    x = np.append(X[1:], 60.0)
    prior = vb.fit_normal_means(x, SE, family).prior
    means, scales = (0, prior.scales) if family is vb.ScaleMixture else (prior.points, 0 * prior.points)
    likelihoods = stats.norm.pdf(x[:, None], means, np.hypot(SE[:, None], scales))
    assert prior.weights.min() >= 0 and prior.weights.sum() == pytest.approx(1) and prior.grid.max() >= 59.9
    assert np.max(likelihoods.T @ (1 / (likelihoods @ prior.weights))) < len(x) + 1e-5


def test_a_large_problem_ends_at_the_maximum_of_all_its_data():
    x, se, _ = normal_means(30_000, share=0.002, scale=5.0)
    best = optimize.minimize(
        lambda v: -spike_slab_log_likelihood(x, se, *v),
        [0.99, 4],
        method="Nelder-Mead",
        bounds=[(0, 1), (0.1, 50)],
        tol=1e-10,
    )
    assert vb.fit_normal_means(x, se).log_likelihood == pytest.approx(-best.fun, abs=1e-6)
