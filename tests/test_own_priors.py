import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import normal_means
from numpy.testing import assert_allclose

import vebjax as vb

X, SE, _ = normal_means(200)


@pytest.mark.thorough
def test_a_rule_that_is_too_coarse_is_refined():
    prior = vb.from_log_density(lambda b, scale: -abs(b) / scale, {"scale": 1.0}, rule=vb.GaussHermite(8))
    fit = vb.fit_normal_means(X, SE, prior)
    assert fit.prior.rule == vb.GaussLegendre()
    assert fit.log_likelihood == pytest.approx(
        vb.fit_normal_means(X, SE, vb.Laplace(0.0, 1.0), fixed="loc").log_likelihood, abs=1e-4
    )


@pytest.mark.slow
def test_a_density_that_no_rule_resolves_is_reported():
    comb = vb.from_log_density(lambda b: -(b**2) / 8 + 3 * jnp.sin(900 * b))
    with pytest.warns(vb.ConvergenceWarning) as caught:
        assert not vb.fit_normal_means(X[:20], SE[:20], comb).converged
    assert "quadrature rule is too coarse" in str(caught[0].message)


def test_a_feature_that_marks_two_groups_gives_their_separate_fits():
    def prior(group, first, second):
        return vb.SpikeSlab(jnp.where(group > 0, second, first), 3.0)

    sparse = normal_means(200, 1, share=0.1)
    both = vb.with_features(
        prior,
        {"first": 0.5, "second": 0.5},
        np.repeat([0, 1], 200),
        constraints={"first": "probability", "second": "probability"},
    )
    fit = vb.fit_normal_means(np.append(X, sparse[0]), np.append(SE, sparse[1]), both)
    apart = [vb.fit_normal_means(x, se, vb.SpikeSlab(0.5, 3.0), fixed="scale") for x, se in ((X, SE), sparse[:2])]
    assert_allclose([fit.prior.first, fit.prior.second], [each.prior.null_weight for each in apart], rtol=1e-6)
    assert_allclose(fit.coef, np.append(apart[0].coef, apart[1].coef), atol=1e-6)
    with pytest.raises(ValueError, match="features has 400"):
        vb.fit_normal_means(X, SE, both)


def test_a_grid_grows_to_cover_effects_that_the_first_fields_hide():
    random = np.random.default_rng(0)
    X = random.standard_normal((100, 10))
    X[:, 1] = X[:, 0] + 0.2 * X[:, 1]
    fit = vb.fit(X, 20 * (X[:, 0] - X[:, 1]) + 0.5 * random.standard_normal(100), vb.ScaleMixture, method="mean_field")
    assert_allclose(fit.coef[:2], [20, -20], atol=1.5)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (vb.from_log_density(lambda b: -jnp.log1p(abs(b)) / 2), "not integrable"),
        (vb.from_log_density(lambda b: jnp.log(b) - b), "NaN"),
        (vb.from_log_density(lambda b: -b if b > 0 else b), "cannot trace"),
        (vb.from_log_density(lambda b: -(jnp.stack([b, b]) ** 2)), "one number"),
        (vb.from_log_density(lambda b, c: c - b**2, {"c": 1.0}), "c has no effect"),
        (vb.from_numpyro(dist.Gamma, concentration=2.0, rate=1.0).replace(rate=-1.0), "rate must lie"),
    ],
)
def test_the_checker_names_what_is_wrong(prior, message):
    assert message in " ".join(vb.check_prior(prior))


@pytest.mark.slow
def test_the_checker_passes_a_sound_family():
    assert vb.check_prior(vb.from_numpyro(dist.Gamma, concentration=2.0, rate=1.0, null_weight=0.5)) == []


def test_numpyro_instances_and_discrete_laws_are_refused():
    with pytest.raises(TypeError, match="takes the class"):
        vb.from_numpyro(dist.Normal(0, 1))
    with pytest.raises(ValueError, match="continuous"):
        vb.from_numpyro(dist.Poisson, rate=1.0)


def test_a_family_can_be_built_from_traced_parameters(x64):
    def mean(scale):
        return vb.from_numpyro(dist.HalfNormal, scale=scale).moment(1)

    assert jax.jit(jax.grad(mean))(2.0) == pytest.approx(np.sqrt(2 / np.pi))


@pytest.mark.thorough
def test_compare_ranks_the_true_family_first():
    x, se, _ = normal_means(200, share=0.15, scale=6.0)
    table = vb.compare(vb.fit_normal_means(x, se, family) for family in (vb.Normal, vb.SpikeSlab))
    assert table.index.tolist() == ["SpikeSlab", "Normal"] and table["delta_aic"].iloc[1] > 20


def test_numpyros_constraints_are_honoured_or_refused():
    def log_density(b, a):
        return -(b**2) - jnp.sum(a) * b**4

    vb.from_log_density(log_density, {"a": 0.0}, constraints={"a": dist.constraints.nonnegative}).validate()
    with pytest.raises(ValueError, match="must lie in"):
        vb.from_log_density(log_density, {"a": 0.0}, constraints={"a": dist.constraints.positive}).validate()
    for constraint in (dist.constraints.ordered_vector, dist.constraints.sphere, dist.constraints.positive_integer):
        with pytest.raises(ValueError, match="not a range or a simplex"):
            vb.from_log_density(log_density, {"a": [1.0, 2.0]}, constraints={"a": constraint})
