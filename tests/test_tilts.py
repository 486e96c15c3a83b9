"""Tilts against high-precision integrals."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import reference_rows
from numpy.testing import assert_allclose

import vebjax as vb
from vebjax.numerics import special

pytestmark = pytest.mark.usefixtures("x64")
ROWS = reference_rows("tilted.jsonl")


def assert_tilts_agree(got, log_norm, mean, var, tolerance=1e-6):
    assert np.max(np.abs(got.log_norm - log_norm)) < tolerance
    assert np.max(np.abs(got.mean - mean) / np.sqrt(var)) < tolerance
    assert np.max(np.abs(got.var / var - 1)) < 10 * tolerance


@pytest.mark.parametrize("name", sorted({row["prior"] for row in ROWS}))
def test_reference_rows_in_any_units(name):
    for row in (row for row in ROWS if row["prior"] == name):
        for unit in (1.0, 1e-6, 1e6):
            powers = {"scale": 1, "low": 1, "high": 1, "rate": -1}
            args = {key: value * unit ** powers.get(key, 0) for key, value in row["args"].items()}
            prior = vb.from_numpyro(getattr(dist, name[8:]), **args) if "." in name else getattr(vb, name)(**args)
            got = prior.tilt(row["t"] / unit, row["d"] / unit**2)
            tolerance = 1e-10 if name in ("SpikeSlab", "Laplace", "SpikeLaplace") else 1e-6
            assert_tilts_agree(got, row["log_norm"], row["mean"] * unit, row["var"] * unit**2, tolerance)


@pytest.mark.parametrize(
    ("exact", "log_prob"),
    [
        (vb.Normal, lambda b, loc, scale: -(((b - loc) / scale) ** 2) / 2),
        (vb.Laplace, lambda b, loc, scale: -abs(b - loc) / scale),
    ],
)
def test_quadrature_of_an_unnormalised_density_matches_the_closed_form(exact, log_prob):
    random = np.random.default_rng(0)
    x = np.concatenate([random.normal(0, 3, 150), random.uniform(-40, 40, 50)])
    for loc, scale in zip(random.normal(0, 3, 12), np.geomspace(1e-4, 1e3, 12), strict=True):
        own = vb.from_log_density(log_prob, {"loc": loc, "scale": scale})
        assert_tilts_agree(own.tilt(x, 1.0), *exact(loc, scale).tilt(x, 1.0), tolerance=5e-6)


@pytest.mark.thorough
def test_a_kink_that_moves_keeps_its_second_derivative():
    def curvature(prior):
        return jax.hessian(lambda theta: prior.with_theta(theta).tilt(jnp.array([0.2, 2.5]), 1.0).log_norm.sum())(
            prior.theta()
        )

    assert_allclose(
        curvature(vb.from_numpyro(dist.Laplace, loc=0.3, scale=0.7)), curvature(vb.Laplace(0.3, 0.7)), rtol=1e-5
    )


@pytest.mark.parametrize(
    ("prior", "density", "cuts"),
    [
        (vb.from_numpyro(dist.Gamma, concentration=0.5, rate=1.0), lambda b: b**-0.5 * mpmath.exp(-b), [0, 1, 5, 50]),
        (
            vb.from_numpyro(dist.Beta, concentration1=0.7, concentration0=0.6),
            lambda b: b**-0.3 * (1 - b) ** -0.4,
            [0, 0.5, 1],
        ),
        (vb.from_log_density(lambda b: b, support=(None, 2.0)), mpmath.exp, [-60, -5, 0, 2]),
    ],
)
def test_poles_and_edges_against_mpmath(prior, density, cuts):
    for t, d in [(0.0, 1.0), (-12.0, 4.0), (9.0, 2.0)]:
        with mpmath.workdps(30):
            moments = [
                mpmath.quad(lambda b, k=k, t=t, d=d: b**k * mpmath.exp(t * b - d * b * b / 2) * density(b), cuts)
                for k in range(3)
            ]
            mean, total = moments[1] / moments[0], mpmath.quad(density, cuts)
            expected = float(mpmath.log(moments[0] / total)), float(mean), float(moments[2] / moments[0] - mean**2)
        assert_tilts_agree(prior.tilt(t, d), *expected, tolerance=3e-6)


def test_gauss_hermite_is_exact_for_a_smooth_prior():
    prior = vb.from_numpyro(dist.Normal, loc=1.0, scale=2.0, rule=vb.GaussHermite())
    t = np.linspace(-8, 8, 9)
    assert_tilts_agree(prior.tilt(t, 1.5), *vb.Normal(1.0, 2.0).tilt(t, 1.5), tolerance=1e-9)


@pytest.mark.parametrize(
    "prior", [vb.StudentT(3.0, 0.5, 0.01), vb.StudentT(30.0, 0.0, 2.0), vb.Cauchy(0.0, 0.01), vb.Horseshoe(0.01)]
)
def test_the_samplers_scale_mixture_has_the_priors_tilt(prior):
    t = np.linspace(-20, 20, 41)
    assert_tilts_agree(prior.for_sampling().tilt(t, 1.0), *prior.tilt(t, 1.0), tolerance=5e-3)


def test_a_weight_of_zero_keeps_its_derivative():
    slope = jax.grad(lambda weight: vb.SpikeSlab(weight, 1.0).tilt(2.0, 1.0).log_norm)
    bayes_factor = np.exp(1) / np.sqrt(2)
    assert_allclose([slope(1.0), slope(0.0)], [1 - bayes_factor, 1 / bayes_factor - 1])
    assert vb.SpikeSlab(1.0, 1.0).tilt(1e3, 1.0) == (0, 0, 0)


def test_parameters_broadcast_with_fields():
    scales, t = np.array([[1.0], [2.0]]), np.array([0.5, 1.0, 3.0])
    assert_allclose(vb.Normal(0.0, scales).tilt(t, 1.0).mean, t * scales**2 / (1 + scales**2))


def test_families_with_as_many_parameters_are_different_trees():
    assert jax.tree.structure(vb.Laplace(0.0, 1.0)) != jax.tree.structure(vb.SpikeSlab(0.0, 1.0))


def test_special_functions_in_their_tails():
    x = np.array([-30, -3, -0.1, 0, 0.7, 5, 9.3, 26.6, 300])
    exponent, factor, mean, var = special.normal_tail(jnp.asarray(x))
    with mpmath.workdps(50):
        mills = [mpmath.ncdf(-v) / mpmath.npdf(v) for v in map(mpmath.mpf, x)]
        expected = np.array(
            [[mpmath.log(m), 1 / m - v, 1 - (1 / m - v) / m] for m, v in zip(mills, x, strict=True)], float
        )
    assert_allclose(np.column_stack([exponent + np.log(factor), mean, var]), expected, rtol=1e-10)
    x = np.geomspace(1e-8, 1e8, 50)
    assert_allclose(special.scaled_exp1(x), [float(mpmath.exp(v) * mpmath.e1(v)) for v in x], rtol=1e-9)
    assert_allclose(special.log(jnp.asarray(x**30)), np.log(x**30), rtol=1e-14)
