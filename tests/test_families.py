"""One table of families, through everything that a prior must do."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import central_difference
from numpy.testing import assert_allclose

import vebjax as vb

P = 120


def annotated(row, slope, scale):
    return vb.SpikeSlab(jax.nn.sigmoid(slope * row), scale)


FAMILIES = {
    "Bernoulli": vb.Bernoulli(0.3),
    "Normal": vb.Normal(0.5, 2.0),
    "SpikeSlab": vb.SpikeSlab(0.6, 3.0),
    "NormalMixture": vb.NormalMixture([0.3, 0.7], [-3.0, 2.0], [1.0, 0.7]),
    "SymmetricMixture": vb.SymmetricMixture(2.5, 1.0),
    "Laplace": vb.Laplace(0.5, 1.5),
    "SpikeLaplace": vb.SpikeLaplace(0.6, 2.5),
    "Cauchy": vb.Cauchy(0.3, 0.5),
    "StudentT": vb.StudentT(7.0, 0.3, 1.5),
    "Horseshoe": vb.Horseshoe(0.5),
    "ScaleMixture": vb.ScaleMixture([0.5, 0.3, 0.2], [0.0, 1.5, 5.0]),
    "Discrete": vb.Discrete([0.2, 0.5, 0.3], [-3.0, 0.0, 3.0]),
    "numpyro": vb.from_numpyro(dist.Gamma, concentration=2.0, rate=1.0),
    "own": vb.from_log_density(lambda b, scale: -((b / scale) ** 4), {"scale": 4.0}, null_weight=0.4),
    "features": vb.with_features(annotated, {"slope": 1.5, "scale": 3.0}, np.linspace(-2, 2, P)),
}
SHARED_LAW = [name for name in FAMILIES if name != "features"]
METHODS = ["veb", "debiased", "mean_field", "tap", "gibbs", "moments", "langevin"]
NO_DENSITY = {"Bernoulli", "SpikeSlab", "SpikeLaplace", "ScaleMixture", "Discrete", "own", "features"}
NO_MOMENTS = {"Cauchy", "Horseshoe", "features"}  # the last's are the same at every slope
# Compilation makes the whole table take half an hour, so the default run meets each family and each method once.
QUICK = {
    ("Bernoulli", "moments"),
    ("Normal", "langevin"),
    ("NormalMixture", "gibbs"),
    ("SymmetricMixture", "debiased"),
    ("SpikeLaplace", "tap"),
    ("Laplace", "mean_field"),
    ("ScaleMixture", "tap"),
    ("Discrete", "gibbs"),
    ("Normal", "veb"),
    ("features", "gibbs"),
}


def some_slow(names, slow):
    return [pytest.param(name, marks=pytest.mark.slow) if name in slow else name for name in names]


@pytest.mark.parametrize("name", some_slow(SHARED_LAW, {"Cauchy", "own"}))
def test_density_cdf_and_draws_describe_one_law(name, x64):
    prior = FAMILIES[name]
    draws = np.asarray(prior.sample(jax.random.key(0), 20_000))
    values, counts = np.unique(draws, return_counts=True)
    atoms = values[counts > 1]
    edges = np.sinh(np.linspace(-22, 22, 200_001)) / 1000
    masses = np.exp(prior.log_prob((edges[1:] + edges[:-1]) / 2)) * np.diff(edges)
    atom_masses = np.exp(prior.log_prob(atoms)) if len(atoms) else atoms
    assert masses.sum() + atom_masses.sum() == pytest.approx(1, abs=2e-5)
    points = edges[50_000:150_000:1000]
    integral = np.cumsum(masses)[49_999:149_999:1000] + (atoms <= points[:, None]) @ atom_masses
    assert_allclose(prior.cdf(points), integral, atol=2e-5)
    assert_allclose((draws <= points[:, None]).mean(axis=1), integral, atol=0.014)
    if name in NO_MOMENTS:
        assert prior.moment(2) == np.inf
    else:
        assert prior.moment(2) == pytest.approx(
            masses @ ((edges[1:] + edges[:-1]) / 2) ** 2 + atoms**2 @ atom_masses, rel=1e-5
        )


@pytest.mark.parametrize(
    "name", some_slow(FAMILIES, {"Cauchy", "Horseshoe", "numpyro", "StudentT", "SymmetricMixture", "SpikeLaplace"})
)
def test_derivatives_match_finite_differences_under_jit_and_vmap(name, x64):
    prior = FAMILIES[name]
    b, t, theta = prior.sample(jax.random.key(1), P), jnp.linspace(-6, 6, P), prior.theta()
    direction = np.cos(np.arange(len(theta)))

    @jax.jit
    def along(step):
        moved = prior.with_theta(theta + step * direction)
        return moved.log_prob(b), moved.score(b) @ direction, moved.tilt(t, 1.3)

    _, slope, tilt = along(0.0)
    assert_allclose(slope, central_difference(lambda h: along(h)[0]), atol=1e-5, rtol=1e-5)
    assert_allclose(
        jax.jit(lambda: prior.hessian(b))() @ direction @ direction,
        central_difference(lambda h: along(h)[1]),
        atol=1e-4,
        rtol=1e-4,
    )
    gradient = jax.jit(
        jax.vmap(
            jax.grad(lambda step, t: prior.with_theta(theta + step * direction).tilt(t, 1.3).log_norm.sum(), (0, 1))
        )
    )
    by_step, by_field = gradient(jnp.zeros(1), t[None])
    assert by_step[0] == pytest.approx(central_difference(lambda h: along(h)[2].log_norm.sum()), rel=1e-4, abs=1e-4)
    assert_allclose(by_field[0], tilt.mean, atol=1e-6)


@pytest.mark.parametrize(
    "name", some_slow(SHARED_LAW, {"Cauchy", "StudentT", "numpyro", "Laplace", "Horseshoe", "own"})
)
def test_parameters_are_recovered_within_their_standard_errors(name):
    prior, p = FAMILIES[name], 3000
    x = np.asarray(prior.sample(jax.random.key(2), p), float) + 0.7 * np.random.default_rng(2).standard_normal(p)
    fit = vb.fit_normal_means(x, 0.7, prior if name in ("ScaleMixture", "Discrete", "numpyro", "own") else type(prior))
    assert fit.converged and fit.has_signal
    order = np.argsort(fit.prior.means) if name == "NormalMixture" else ...
    for parameter, error in fit.stderr.items():
        distance = np.abs(np.asarray(getattr(fit.prior, parameter))[order] - getattr(prior, parameter))
        assert np.all(distance < 4 * np.asarray(error)[order]) and np.all(
            error < 0.5 * np.abs(getattr(prior, parameter))
        )


@pytest.mark.parametrize(
    ("name", "method"),
    [pytest.param(n, m, marks=[] if (n, m) in QUICK else pytest.mark.slow) for n in FAMILIES for m in METHODS],
)
def test_every_method_finds_the_exact_posterior_on_an_orthogonal_design(name, method):
    prior, random = FAMILIES[name], np.random.default_rng(3)
    X = 2 * np.linalg.qr(random.standard_normal((300, P)))[0]
    y = X @ np.asarray(prior.sample(jax.random.key(3), P), float) + random.standard_normal(300)
    if (method == "langevin" and name in NO_DENSITY) or (method == "moments" and name in NO_MOMENTS):
        with pytest.raises(ValueError, match="point masses|moment of order|do not identify"):
            vb.fit(X, y, prior, method=method)
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", vb.ConvergenceWarning if method == "moments" else DeprecationWarning)
        fit = vb.fit(X, y, prior, method=method, sigma2=1.0, intercept=False)
    with jax.enable_x64(True):
        t = X.T @ y
        ours, truth = fit.prior.tilt(t, 4.0), prior.tilt(t, 4.0)
        assert_allclose(fit.coef, ours.mean, atol=0.25 if method == "gibbs" else 1e-5)
        assert ours.log_norm.sum() - truth.log_norm.sum() > (-1e-6 if method in METHODS[:4] else -8)
