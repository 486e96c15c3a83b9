"""The command line. Most fits have the shape of the `base` panel, so that they are compiled once."""

import json
import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from genotypes import (
    BASE,
    COUNTS,
    FILES,
    PLINK,
    QUICK,
    TABLES,
    TRAIT,
    marginal_results,
    needs_plink2,
    plink2,
    run,
    save,
    summary,
    tsv,
    with_other_files,
    write_panel,
)
from helpers import regression
from numpy.testing import assert_allclose
from scipy import stats

import vebjax as vb

SAMPLES = vb.genetics.Panel(BASE).samples
SAMPLED = "--method", "gibbs", "--no-plots"  # the method that compiles soonest here
GLM, ODD_IDS = PLINK / "glm.y.glm.linear", ("duplicate_ids", "dot_ids", "all_dots", "position_ids")


def sumstats(file, out, *options, panel=BASE):
    return run("sumstats", file, "--panel", panel, "--out", out, "--cache", out.parent / "ld", *SAMPLED, *options)


def predict(fit, data, out, *options):
    run("predict", f"{fit}.fit.npz", data, "--out", out, *options)
    return tsv(f"{out}.predictions.tsv")["prediction"]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """The prefix of a fit to `base`'s GWAS, and the scores of its samples."""
    prefix = tmp_path_factory.mktemp("fitted") / "base"
    sumstats(GLM, prefix)
    return prefix, COUNTS @ tsv(f"{prefix}.variants.tsv")["coef"]


def test_demo_prints_the_truth_beside_the_estimates():
    words = run("demo").split()
    truth, estimate, error = map(float, words[words.index("scale") + 1 :][:3])
    assert abs(truth - estimate) < 3 * error and "second," in words


def test_fit_and_predict_a_table(tmp_path):
    X, y, _ = regression(80, 5, rho=0.5, scale=9.0, share=0.6)
    frame = pd.DataFrame(X, [f"row{i}" for i in range(80)], ["a", "b", "c", "d", "=e"]).assign(Y=y)
    frame.iloc[0, -1] = np.nan
    frame.to_csv(tmp_path / "in.csv")
    frame.iloc[:, ::-1].to_csv(tmp_path / "new.tsv", sep="\t")
    output = run("fit", tmp_path / "in.csv", "--response", "y", "--out", tmp_path / "o", "--no-plots")
    assert "1 rows lack the response" in output and "Predictors: a, b, c, d, =e." in output
    predictions = predict(tmp_path / "o", tmp_path / "new.tsv", tmp_path / "o", "--pheno", tmp_path / "in.csv")
    fit, table = vb.fit(X[1:], y[1:]), tsv(tmp_path / "o.coefficients.tsv")
    assert table["name"].tolist() == ["a", "b", "c", "d", "'=e"]
    assert_allclose(table["coef"], fit.coef, atol=0.1)
    assert_allclose(predictions, fit.predict(X), atol=0.05)
    accuracy = json.loads((tmp_path / "o.accuracy.json").read_text())
    assert accuracy["n"] == 79 and accuracy["r2"] == pytest.approx(stats.linregress(predictions[1:], y[1:]).rvalue ** 2)


def test_a_first_column_of_distinct_whole_numbers_is_pointed_out(tmp_path):
    output = run("fit", TABLES / "eid.csv", "--response", "y", "--out", tmp_path / "o", *QUICK)
    assert "Predictors: x1, x2, x3, x4, x5." in output and "looks like an ID: 'eid'" in output
    unnamed = pd.read_csv(TABLES / "eid.csv").rename(columns={"eid": "tag"}).drop(columns="x5")
    output = run("fit", save(unnamed, tmp_path / "in"), "--response", "y", "--out", tmp_path / "o", *QUICK)
    assert "Predictors: tag, x1, x2, x3, x4." in output and "The predictor 'tag' looks like an ID" in output


def test_factors_are_fitted_and_reported_as_least_squares_has_them(tmp_path):
    table = pd.read_csv(TABLES / "none_level.csv", keep_default_na=False).assign(herd=np.arange(200) % 3 + 9)
    table["y"] += 2.0 * (table["herd"] == 10)
    options = "--response", "y", "--covariates", "treatment", "--factors", "herd", "--out", tmp_path / "o"
    assert "treatment=None" in run("fit", save(table, tmp_path / "in"), *options, *QUICK)
    found = tsv(tmp_path / "o.covariates.tsv").set_index("name")
    design = pd.get_dummies(table.drop(columns="y"), columns=["treatment", "herd"], prefix_sep="=", drop_first=True)
    design = design.assign(intercept=1).astype(float)
    inverse = pd.DataFrame(np.linalg.inv(design.T @ design), design.columns, design.columns)
    estimate = inverse @ design.T @ table["y"]
    error = np.sqrt(np.diag(inverse.loc[found.index, found.index])) * np.std(table["y"] - design @ estimate)
    assert found.index.tolist() == ["intercept", "treatment=Low", "treatment=None", "herd=10", "herd=11"]
    assert_allclose(found["estimate"], estimate[found.index], atol=error.min() / 2)  # β is shrunk a little
    assert_allclose(found["stderr"], error, rtol=0.1)
    assert summary(tmp_path / "o")["n"] == 200 and summary(tmp_path / "o")["covariates"][3]["name"] == "herd=10"
    respelled = save(table.assign(herd=table["herd"] * 1.0, treatment=table["treatment"].str.upper()), tmp_path / "new")
    assert np.std(predict(tmp_path / "o", respelled, tmp_path / "o") - design @ estimate) < 0.15


def test_several_traits_are_each_fitted_on_their_own_samples(tmp_path, monkeypatch):
    calls, fit = [], vb.fit

    def recorded(X, Y, *arguments, checkpoint, **options):
        calls.append((Y.shape, checkpoint))
        return fit(X, Y, *arguments, checkpoint=checkpoint, **options)

    monkeypatch.setattr(vb, "fit", recorded)
    traits = {"a": TRAIT, "b/c": np.where(np.arange(400) < 10, np.nan, -TRAIT), "d": TRAIT + 2 * COUNTS[:, 5]}
    pheno = save(SAMPLES.assign(**traits), tmp_path / "in")
    run("fit", BASE, "--pheno", pheno, "--response", "a,b/c", "--response", "d", "--out", tmp_path / "o", *QUICK)
    assert calls == [((400, 2), tmp_path / "o.checkpoint"), ((390, 1), tmp_path / "o.checkpoint")]
    assert not (tmp_path / "o.checkpoint").exists()
    for name, y in traits.items():
        prefix, known = tmp_path / f"o.{name.replace('/', '_')}", ~np.isnan(y)
        alone = fit(COUNTS[known], y[known], vb.SpikeSlab, standardize=False)
        assert (summary(prefix)["response"], summary(prefix)["n"]) == (name, known.sum())
        assert_allclose(predict(prefix, BASE, prefix), alone.predict(COUNTS), atol=0.01)


def test_fit_genotypes_joined_by_id(tmp_path):
    counts, sex = COUNTS.copy(), np.arange(400) % 2
    counts[:4, 0] = np.nan
    pheno = save(SAMPLES[["IID"]].assign(trait=TRAIT + sex, sex=np.array(["f", "m"])[sex])[::-1], tmp_path / "in", ",")
    panel = write_panel(tmp_path / "panel", counts)
    swapped = write_panel(
        tmp_path / "swapped", 2 - counts, slice(None, None, -1), allele_1=["A"] * 20, allele_2=["G"] * 20
    )
    run("fit", panel, "--pheno", pheno, "--response", "trait", "--covariates", "sex", "--out", tmp_path / "o", *QUICK)
    counts[:4, 0] = np.nanmean(counts[:, 0])
    expected = vb.fit(counts, TRAIT + sex, vb.SpikeSlab, covariates=sex, standardize=False).predict(counts, sex)
    assert_allclose(predict(tmp_path / "o", swapped, tmp_path / "o", "--covar", pheno), expected, atol=1e-4)
    assert summary(tmp_path / "o")["missing_calls"] == 4


def test_the_trait_may_come_from_the_fam_and_zero_is_missing_beside_one_and_two(tmp_path):
    status = tsv(PLINK / "case_control_zero.tsv")["y"]
    panel = write_panel(tmp_path / "panel", pheno=status.astype(str).tolist())
    assert "100 zeros are missing" in run("fit", panel, "--out", tmp_path / "o", *QUICK)
    found = summary(tmp_path / "o")
    assert found["n"] == 300 and found["binary"] and found["heritability"] == pytest.approx(0.32, abs=0.03)
    scores = predict(tmp_path / "o", BASE, tmp_path / "o", "--pheno", PLINK / "case_control_zero.tsv")
    cases, controls = scores[status == 2], scores[status == 1]
    auc = stats.mannwhitneyu(cases, controls).statistic / len(cases) / len(controls)
    assert json.loads((tmp_path / "o.accuracy.json").read_text())["auc"] == pytest.approx(auc) and auc > 0.7


def test_sumstats_finds_the_effects_and_writes_its_sets_and_plots(tmp_path):
    effects = np.where(np.isin(np.arange(20), [3, 11, 17]), 0.6, 0)
    y = COUNTS @ effects + np.random.default_rng(0).standard_normal(400)
    file = save(marginal_results(COUNTS, y), tmp_path / "gwas")
    output = run("sumstats", file, "--panel", BASE, "--out", tmp_path / "o", "--cache", tmp_path / "ld", *SAMPLED[:2])
    low, high = summary(tmp_path / "o")["heritability_interval"]
    assert low < np.var(COUNTS @ effects) / y.var() < high and "20 of 20 rows were used" in output
    assert sorted(tsv(tmp_path / "o.credible_sets.tsv")["position"]) == [400, 1200, 1800]
    assert min((tmp_path / name).stat().st_size for name in ("o.png", "o.variants.png")) > 10_000


def test_a_saige_file_gives_the_weights_of_plinks(fitted, tmp_path):
    assert "Format: SAIGE. Effect allele: Allele2" in sumstats(PLINK / "saige_full.tsv", tmp_path / "o")
    assert_allclose(COUNTS @ tsv(tmp_path / "o.weights.txt")["coef"], fitted[1], atol=1e-6)


def test_order_case_and_the_users_own_columns_leave_the_weights_alone(tmp_path):
    sumstats(save(marginal_results(), tmp_path / "clean.tsv"), tmp_path / "clean")
    table = marginal_results().sample(frac=1, random_state=0).rename(columns={"A1": "a2", "A2": "a1"})
    table = table.assign(a1=table["a1"].str.lower())
    halves = [write_panel(tmp_path / f"half{k}", columns=slice(10 * k, 10 * k + 10)) for k in range(2)]
    options = save(table[7:], tmp_path / "more"), "--column", "effect_allele=A2", "--panel", halves[0]
    sumstats(save(table[:7], tmp_path / "some.csv", ","), tmp_path / "o", *options, panel=halves[1])
    assert (tmp_path / "o.weights.txt").read_text() == (tmp_path / "clean.weights.txt").read_text()


def test_an_effective_sample_size_is_corrected_once(tmp_path):
    results = []
    for size in ([], ["--n", 144], ["--n-effective", 144]):
        assert "observed" in sumstats(PLINK / "cases_and_neff.tsv", tmp_path / "o", "--prevalence", 0.01, *size)
        results.append(summary(tmp_path / "o"))
    factor = (0.01 * 0.99 / stats.norm.pdf(stats.norm.ppf(0.01))) ** 2
    for result, share in zip(results, (0.1, 0.5, 0.5), strict=True):
        assert result["heritability_liability"] == pytest.approx(result["heritability"] * factor / share / (1 - share))
    assert_allclose([each["heritability_liability"] for each in results], [0.46, 0.41, 0.41], atol=0.03)


@pytest.mark.parametrize("name", ODD_IDS)
def test_missing_shared_and_positional_ids_change_no_prediction(name, fitted, tmp_path):
    odd = with_other_files(name, tmp_path)
    sumstats(GLM, tmp_path / "o", panel=odd)
    for fit, panel in ((fitted[0], odd), (tmp_path / "o", odd), (tmp_path / "o", BASE)):
        assert_allclose(predict(fit, panel, tmp_path / "new"), fitted[1], atol=1e-6)


@needs_plink2
@pytest.mark.parametrize("name", ["base", *ODD_IDS])
def test_the_printed_plink2_command_gives_the_same_sum(name, fitted, tmp_path):
    panel = with_other_files(name, tmp_path)
    options = sumstats(GLM, tmp_path / "o", panel=panel).split(" or plink2 ")[1]
    plink2("--bfile", panel, *shlex.split(options), "--out", tmp_path / "plink")
    assert_allclose(tsv(tmp_path / "plink.sscore")["SCORE1_SUM"], fitted[1], atol=1e-4)


def test_an_allele_that_no_sample_has_counts_as_none(fitted, tmp_path):
    first = tsv(f"{fitted[0]}.variants.tsv")["coef"][0]
    predictions = predict(fitted[0], with_other_files("zero_allele", tmp_path), tmp_path / "o")
    assert_allclose(predictions, fitted[1] - first * COUNTS[:, 0], atol=1e-6)


def test_a_variant_that_is_absent_takes_its_mean(fitted, tmp_path):
    first = tsv(f"{fitted[0]}.variants.tsv")["coef"][0]
    with pytest.warns(vb.VebjaxWarning, match="1 of 20 variants"):
        predictions = predict(fitted[0], write_panel(tmp_path / "fewer", columns=slice(1, 20)), tmp_path / "o")
    assert_allclose(predictions, fitted[1] - first * (COUNTS[:, 0] - COUNTS[:, 0].mean()), atol=1e-6)


@pytest.mark.parametrize("name", ["sumstats", "genotypes"])
def test_fits_saved_without_positions_predict_as_they_did(name, tmp_path):
    covar = save(SAMPLES.assign(site=["North", "South"] * 200), tmp_path / "covar")
    for panel in (BASE, write_panel(tmp_path / "reversed", columns=slice(None, None, -1))):
        run("predict", FILES / f"released/{name}.npz", panel, "--covar", covar, "--out", tmp_path / "o")
        pd.testing.assert_frame_equal(tsv(tmp_path / "o.predictions.tsv"), tsv(FILES / f"released/{name}.tsv"))


@pytest.mark.slow
def test_genotypes_can_be_extracted_and_filtered(tmp_path):
    (tmp_path / "ids").write_text("\n".join(f"rs{j}" for j in range(5, 20)))
    options = "--pheno", PLINK / "y.tsv", "--extract", tmp_path / "ids", "--min-maf", 0.3
    run("fit", PLINK / "pg", *options, "--out", tmp_path / "o", *QUICK)
    kept = [f"rs{j}" for j in range(5, 20) if COUNTS[:, j].mean() >= 0.6]
    assert tsv(tmp_path / "o.weights.txt")["id"].tolist() == kept


def test_a_folder_that_cannot_be_made_is_found_before_anything_is_read(tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(OSError, match="cannot make the folder"):
        run("fit", tmp_path / "absent.csv", "--response", "y", "--out", tmp_path / "file" / "folder" / "o")


def test_bad_input_exits_with_one_line_and_no_files(tmp_path):
    (tmp_path / "in.csv").write_text("x,y\n1,2\noops,3\n")
    command = [sys.executable, "-m", "vebjax", "fit", tmp_path / "in.csv", "--response", "y", "--out", tmp_path / "o"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "line 3, column 'x'" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]
