"""Whole fits of summary statistics, against the simulated truth. Nearly all have 2,000 variants, to share programs."""

import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from genotypes import BASE, PLINK, run, save, summary, tsv, write_panel
from numpy.testing import assert_allclose
from test_stored_ld import families, ld_of

import vebjax as vb

pytestmark = pytest.mark.thorough
COUNT, SIZE, N = 20, 100, 20_000
P = COUNT * SIZE
LD = 0.9 ** abs(np.subtract.outer(range(SIZE), range(SIZE)))
BLOCKS = [LD] * COUNT


def times_ld(vector):
    return (vector.reshape(COUNT, SIZE) @ LD).ravel()


def noise(random):
    return (random.standard_normal((COUNT, SIZE)) @ np.linalg.cholesky(LD).T).ravel()


def simulated(random, shares, sizes=5.0):
    """z-scores, and standardised effects."""
    effects = sizes * random.standard_normal(P) * (random.random(P) < shares)
    return times_ld(effects) + noise(random), effects / np.sqrt(N)


def marginal(X, y):
    X, y = X - X.mean(axis=0), y - y.mean()
    lengths = np.sum(X * X, axis=0)
    beta = y @ X / lengths
    return beta, np.sqrt((y @ y / lengths - beta**2) / (len(y) - 2))


@pytest.mark.parametrize("ld_n", [None, 5000])
def test_stored_ld_gives_the_fit_of_its_matrices_and_finds_a_lone_locus(ld_n, tmp_path):
    z = 25 * times_ld(1.0 * (np.arange(P) == 1234)) + noise(np.random.default_rng(0))
    stored = vb.fit_summary(z, None, N, vb.genetics.StoredLD.create(tmp_path, BLOCKS, ld_n))
    plain = vb.fit_summary(z, None, N, BLOCKS, ld_n=ld_n)
    assert np.flatnonzero(stored.select(0.05)).tolist() == [1234]
    assert_allclose(stored.coef, plain.coef, atol=2e-3)
    assert_allclose([stored.shrinkage, stored.inflation], [plain.shrinkage, plain.inflation], atol=5e-3)


def test_a_meta_analysis_selects_few_false_variants_and_keeps_its_heritability():
    """Half the variants are typed in the first of two cohorts alone."""
    random = np.random.default_rng(1)
    effects, is_short = simulated(random, 0.03, 10.0)[1], random.random(P) < 0.5
    first, second = (times_ld(effects) + noise(random) / np.sqrt(N / 2) for _ in range(2))
    sizes, estimates = np.where(is_short, N / 2, N), np.where(is_short, first, (first + second) / 2)
    fit = vb.fit_summary(estimates * np.sqrt(sizes), None, sizes, BLOCKS)
    selected, (_, low, high) = fit.select(0.05), fit.variance_explained(0.99)
    assert selected.sum() > 20 and np.mean(effects[selected] == 0) < 0.12
    assert low < effects @ times_ld(effects) < high


def test_one_larger_sample_size_leaves_heritability_alone(tmp_path):
    table = tsv(PLINK / "glm.y.glm.linear")
    odd = save(table.assign(OBS_CT=np.where(table["ID"] == "rs19", 800, 400)), tmp_path / "odd")
    fits = [vb.genetics.fit_gwas(file, BASE, cache=tmp_path).fit for file in (PLINK / "glm.y.glm.linear", odd)]
    assert fits[1].variance_explained().estimate == pytest.approx(fits[0].variance_explained().estimate, abs=0.03)


def test_the_expected_accuracy_is_that_in_new_people():
    z, effects = simulated(np.random.default_rng(2), 0.2, 1.5)
    fit = vb.fit_summary(z, None, N, BLOCKS)
    actual = (effects @ times_ld(fit.coef)) ** 2 / (fit.coef @ times_ld(fit.coef))
    _, low, high = fit.expected_r2(0.99)
    assert low < actual < high < 2 * low and fit.expected_r2().estimate < 0.8 * fit.variance_explained().estimate


@pytest.mark.filterwarnings("ignore::vebjax.ConvergenceWarning")
def test_relatives_do_not_multiply_heritability(tmp_path):
    random, counts = np.random.default_rng(0), families(20, 70, P)
    study, panel = np.split(counts[random.permutation(len(counts))], [1000])
    ld = ld_of(panel[:, is_used := panel.std(axis=0) > 0], tmp_path, chromosomes=10)
    study = study[:, is_used]
    genetic = study @ (random.standard_normal(ld.p) * (random.random(ld.p) < 0.05))
    y = genetic / genetic.std() + random.standard_normal(1000)
    fit = vb.fit_summary(*marginal(study, y), 1000, ld, max_sweeps=300)
    # With so few families the noise is raised more than it need be, which errs towards shrinking.
    assert 0.2 < fit.variance_explained().estimate < 0.65 and 0.7 < np.polyfit(study @ fit.coef, y, 1)[0] < 2
    with warnings.catch_warnings(action="ignore"):
        apart = vb.fit_summary(*marginal(study, y), 1000, list(ld), ld_n=400, max_sweeps=300)
    assert np.polyfit(study @ apart.coef, y, 1)[0] < 0.6


@pytest.mark.filterwarnings("ignore::vebjax.ConvergenceWarning")
def test_a_trait_that_follows_ancestry_has_no_heritability_to_report(tmp_path):
    random, group = np.random.default_rng(0), np.arange(4400) % 2
    counts = random.binomial(2, (0.5 + 0.04 * random.standard_normal((2, P)))[group]).astype(float)
    file = tmp_path / "gwas"
    beta, se = marginal(counts[400:], group[400:] + random.standard_normal(4000))
    save(
        pd.DataFrame({"SNP": [f"rs{j}" for j in range(P)], "A1": "G", "A2": "A", "b": beta, "se": se, "N": 4000}), file
    )
    panel = write_panel(tmp_path / "panel", counts[:400])
    with pytest.warns(vb.VebjaxWarning, match="confounded with ancestry"):
        run("sumstats", file, "--panel", panel, "--out", file, "--cache", tmp_path, "--max-sweeps", 200, "--no-plots")
    assert summary(file)["heritability"] is None and np.isnan(vb.load(f"{file}.fit.npz").variance_explained()).all()


def test_a_tiny_panel_withholds_heritability():
    z, _ = simulated(np.random.default_rng(0), 0.03)
    fit = vb.fit_summary(z, None, N, BLOCKS, ld_n=20)
    assert np.isnan(fit.variance_explained()).all() and "a panel of 20 is too small" in fit.undetermined


def test_annotations_are_joined_by_name_and_their_enrichments_recovered(tmp_path):
    random = np.random.default_rng(3)
    table = pd.DataFrame(random.random((P, 3)) < 0.2, [f"rs{j}" for j in range(P)], ["often", "large", "useless"])
    z, effects = simulated(random, np.where(table["often"], 0.24, 0.03), np.where(table["large"], 15, 5))
    fit = vb.fit_summary(pd.Series(z, table.index), None, N, BLOCKS, annotations=table[::-1])
    found = fit.enrichment(0.99)
    for name, truth in {"nonzero_odds": [10.2, 1, 1], "scale": [1, 3, 1], "heritability": [10.2, 9, 1]}.items():
        assert np.all((found[f"{name}_low"] < truth) & (truth < found[f"{name}_high"])), found
    assert found["nonzero_odds_low"]["often"] > 3 and found["scale_low"]["large"] > 1.3
    errors = [each.coef - effects for each in (fit, vb.fit_summary(z, None, N, BLOCKS))]
    assert errors[0] @ times_ld(errors[0]) < errors[1] @ times_ld(errors[1])
    fit.save(tmp_path / "fit")
    loaded = vb.load(tmp_path / "fit")
    assert loaded.enrichment(0.99).equals(found) and "often" in loaded.summary()


@pytest.mark.parametrize("exponent", [0.0, 1.0])
def test_the_dependence_on_frequency_is_learned(exponent):
    random = np.random.default_rng(4)
    spread = np.exp(random.uniform(-2, 0, P))
    z, _ = simulated(random, 0.1, 12 * (spread / 0.8) ** (1 - exponent) / (1 + exponent))
    se = 1 / (spread * np.sqrt(N))
    assert vb.fit_summary(z * se, se, N, BLOCKS).spread_exponent == pytest.approx(exponent, abs=0.3)


def test_a_prior_with_features_starts_sparse_whatever_its_starting_values():
    def annotated(row, intercept, slopes, scale):
        return vb.SpikeSlab(jax.nn.sigmoid(intercept + row @ slopes), scale)

    def sorting(row, slopes, **others):
        return annotated(row, slopes=jax.numpy.sort(slopes), **others)

    random = np.random.default_rng(5)
    features, start = 1.0 * (random.random((P, 1)) < 0.2), {"intercept": -3.0, "slopes": np.zeros(1), "scale": 1e3}
    z, _ = simulated(random, np.where(features[:, 0], 0.2, 0.02), 8.0)
    prior = vb.with_features(annotated, start, features)
    assert prior.is_closed_form and not vb.with_features(sorting, start, features).is_closed_form
    fit = vb.fit_summary(z, None, N, BLOCKS, prior)
    (low,), (high,) = fit.conf_int(0.99)["slopes"]
    assert fit.converged and low < np.log(4 / 49) < high < -1
