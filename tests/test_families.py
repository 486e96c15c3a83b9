"""One table of families, through everything that a prior must do."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import central_difference
from numpy.polynomial.hermite_e import HermiteE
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
SYMMETRIC = {"SpikeSlab", "SymmetricMixture", "SpikeLaplace", "ScaleMixture", "own"}  # odd moments say nothing
SKEWED_POSTERIOR = {"StudentT"}  # the data put no upper limit on df, so standard errors are not comparable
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


def orthogonal_problem(prior):
    """X, y and the fields t, whose precision is 4. Here the regression is normal means: t/4 with errors of ½."""
    random = np.random.default_rng(3)
    X = 2 * np.linalg.qr(random.standard_normal((300, P)))[0]
    y = X @ np.asarray(prior.sample(jax.random.key(3), P), float) + random.standard_normal(300)
    return X, y, X.T @ y


def log_likelihood(prior, t):
    return prior.tilt(t, 4.0).log_norm.sum()


def check_maximiser(fit, name, t):
    assert log_likelihood(fit.prior, t) > log_likelihood(FAMILIES[name], t) - 1e-6


def check_near_the_maximum(fit, name, t):
    """With this many coefficients θ's posterior is nearly normal, about the maximum of the exact likelihood.

    A loss of 0.2 log-likelihood units is a distance of 0.6 standard errors, over all the parameters together.
    """
    exact = vb.fit_normal_means(t / 4, 0.5, FAMILIES[name])
    slack = 2 if (name, fit.method) == ("Horseshoe", "langevin") else 1  # steps of finite size blur its pole at zero
    assert log_likelihood(exact.prior, t) - log_likelihood(fit.prior, t) < 0.2 * slack**2
    assert np.sqrt(np.mean((fit.coef - exact.coef) ** 2)) < 0.02 * slack
    assert_allclose(fit.coef, exact.coef, atol=0.06 * slack)
    if name not in SKEWED_POSTERIOR:
        for parameter, error in exact.stderr.items():
            assert_allclose(fit.stderr[parameter], error, rtol=0.3 * slack)


def check_moments_match(fit, name, t):
    """The kth Hermite polynomial of an observation, in units of its error, is unbiased for that power of the effect."""
    count = len(fit.prior.theta())
    orders = range(2, 2 * count + 1, 2) if name in SYMMETRIC else range(1, count + 1)
    for order in (1, 2, 4) if name == "StudentT" else orders:
        assert fit.prior.moment(order) == pytest.approx(HermiteE.basis(order)(t / 2).mean() / 2**order, rel=1e-4)


CHECKS = {"gibbs": check_near_the_maximum, "langevin": check_near_the_maximum, "moments": check_moments_match}


def cell(name, method):
    marks = [] if (name, method) in QUICK else [pytest.mark.slow]
    return pytest.param(name, method, marks=marks)


@pytest.mark.parametrize(("name", "method"), [cell(name, method) for name in FAMILIES for method in METHODS])
def test_every_method_finds_the_exact_posterior_on_an_orthogonal_design(name, method):
    """Correlated columns, between which the sampler must swap, are in test_exact_sampler.py and test_calibration.py."""
    prior = FAMILIES[name]
    X, y, t = orthogonal_problem(prior)
    if (method == "langevin" and name in NO_DENSITY) or (method == "moments" and name in NO_MOMENTS):
        with pytest.raises(ValueError, match="point masses|moment of order|do not identify"):
            vb.fit(X, y, prior, method=method)
        return
    fit = vb.fit(X, y, prior, method=method, sigma2=1.0, intercept=False)
    with jax.enable_x64(True):
        if method != "gibbs":  # which averages over θ
            assert_allclose(fit.coef, fit.prior.tilt(t, 4.0).mean, atol=1e-5)
        CHECKS.get(method, check_maximiser)(fit, name, t)
