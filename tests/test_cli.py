import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from bed_reader import to_bed
from helpers import regression
from numpy.testing import assert_allclose
from scipy import stats
from typer.testing import CliRunner

import vebjax as vb
from vebjax.cli.app import app

N, P = 600, 60


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def tsv(path):
    return pd.read_csv(path, sep="\t")


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Genotypes with a few missing calls, a trait with three causal variants, and its GWAS."""
    folder, random = tmp_path_factory.mktemp("cohort"), np.random.default_rng(0)
    counts = sum(regression(N, P, seed, rho=0.8)[0] * N**0.5 > 0.4 for seed in (1, 2)).astype(float)
    sex = random.integers(2, size=N)
    y = counts[:, [5, 30, 50]] @ [0.6, -0.5, 0.5] + 0.3 * sex + random.standard_normal(N)
    ids, samples = [f"rs{j}" for j in range(P)], [f"s{i}" for i in range(N)]
    fits = [stats.linregress(column, y) for column in counts.T]
    pd.DataFrame(
        {"SNP": ids, "A1": "A", "A2": "G", "b": [f.slope for f in fits], "se": [f.stderr for f in fits], "N": N}
    ).to_csv(folder / "gwas.ma", sep=" ", index=False)
    pd.DataFrame({"IID": samples, "trait": y, "sex": np.array(["f", "m"])[sex]})[::-1].to_csv(
        folder / "pheno.csv", index=False
    )
    counts[:4, 0] = np.nan
    properties = {"iid": samples, "sid": ids, "chromosome": ["1"] * P, "bp_position": np.arange(1, P + 1)}
    to_bed(folder / "panel.bed", counts, properties | {"allele_1": ["A"] * P, "allele_2": ["G"] * P})
    to_bed(folder / "swapped.bed", 2 - counts, properties | {"allele_1": ["G"] * P, "allele_2": ["A"] * P})
    run(
        "sumstats",
        folder / "gwas.ma",
        "--panel",
        folder / "panel",
        "--out",
        folder / "gwas",
        "--cache",
        folder / "ld",
        "--block-size",
        40,
    )
    return folder, np.where(np.isnan(counts), np.nanmean(counts, axis=0), counts), y, sex


def test_demo_prints_the_truth_beside_the_estimates():
    output = run("demo")
    truth, estimate, error = map(
        float, next(line for line in output.splitlines() if line.startswith("scale")).split()[1:]
    )
    assert abs(truth - estimate) < 3 * error and "fits a second" in output


def test_fit_and_predict_a_table(tmp_path):
    X, y, _ = regression(80, 5, rho=0.5, scale=9.0, share=0.6)
    frame = pd.DataFrame(X, [f"row{i}" for i in range(80)], ["a", "b", "c", "d", "=e"]).assign(Y=y)
    frame.iloc[0, -1] = np.nan
    frame.to_csv(tmp_path / "in.csv")
    frame.iloc[:, ::-1].to_csv(tmp_path / "new.tsv", sep="\t")
    assert "1 rows lack the response" in run(
        "fit", tmp_path / "in.csv", "--response", "y", "--out", tmp_path / "o", "--no-plots"
    )
    run("predict", tmp_path / "o.fit.npz", tmp_path / "new.tsv", "--out", tmp_path / "o")
    fit, table = vb.fit(X[1:], y[1:]), tsv(tmp_path / "o.coefficients.tsv")
    assert table["name"].tolist() == ["a", "b", "c", "d", "'=e"]
    assert_allclose(table["coef"], fit.coef, atol=0.1)
    assert_allclose(tsv(tmp_path / "o.predictions.tsv")["prediction"], fit.predict(X), atol=0.05)


def test_fit_genotypes_joined_by_id(cohort, tmp_path):
    folder, counts, y, sex = cohort
    pheno = folder / "pheno.csv"
    run(
        "fit",
        folder / "panel",
        "--pheno",
        pheno,
        "--response",
        "trait",
        "--covariates",
        "sex",
        "--out",
        tmp_path / "o",
        "--no-plots",
    )
    run("predict", tmp_path / "o.fit.npz", folder / "swapped", "--covar", pheno, "--out", tmp_path / "o")
    assert_allclose(
        tsv(tmp_path / "o.predictions.tsv")["prediction"],
        vb.fit(counts, y, covariates=sex).predict(counts, sex),
        atol=0.03,
    )
    assert json.loads((tmp_path / "o.summary.json").read_text())["missing_calls"] == 4


def test_sumstats_finds_the_effects_and_the_heritability(cohort):
    folder, counts, y, _ = cohort
    summary, variants = json.loads((folder / "gwas.summary.json").read_text()), tsv(folder / "gwas.variants.tsv")
    genetic = counts[:, [5, 30, 50]] @ [0.6, -0.5, 0.5]
    low, high = summary["heritability_interval"]
    assert (
        low < genetic.var() / y.var() < high and summary["converged"] and (folder / "gwas.png").stat().st_size > 10_000
    )
    assert np.corrcoef(counts @ variants["coef"], genetic)[0, 1] > 0.95


def test_row_order_allele_order_and_case_leave_the_weights_alone(cohort, tmp_path):
    folder = cohort[0]
    table = pd.read_csv(folder / "gwas.ma", sep=" ")
    table.loc[::2, ["A1", "A2"]], table.loc[::2, "b"] = ["g", "a"], -table["b"][::2]
    table.sample(frac=1, random_state=0).rename(columns=str.lower).to_csv(tmp_path / "messy.csv", index=False)
    run(
        "sumstats",
        tmp_path / "messy.csv",
        "--panel",
        folder / "panel",
        "--out",
        tmp_path / "o",
        "--cache",
        folder / "ld",
        "--block-size",
        40,
        "--no-plots",
    )
    assert (tmp_path / "o.weights.txt").read_text() == (folder / "gwas.weights.txt").read_text()
    assert len(list((folder / "ld").iterdir())) == 1


def test_a_binary_trait_is_labelled_and_converted(cohort, tmp_path):
    folder = cohort[0]
    options = "--cache", folder / "ld", "--block-size", 40, "--no-plots", "--prevalence", 0.5, "--case-fraction", 0.5
    assert "observed" in run(
        "sumstats", folder / "gwas.ma", "--panel", folder / "panel", "--out", tmp_path / "o", *options
    )
    summary = json.loads((tmp_path / "o.summary.json").read_text())
    assert summary["heritability_liability"] == pytest.approx(summary["heritability"] * np.pi / 2)


@pytest.mark.skipif(not shutil.which("plink2"), reason="plink2 is not installed")
def test_plink2_scores_the_weights_as_predict_does(cohort, tmp_path):
    folder = cohort[0]
    score = ["--score", folder / "gwas.weights.txt", "header", "cols=+scoresums", "--out", tmp_path / "plink"]
    subprocess.run(["plink2", "--bfile", folder / "swapped", *score], check=True, capture_output=True)
    run("predict", folder / "gwas.fit.npz", folder / "swapped", "--out", tmp_path / "o")
    assert_allclose(
        tsv(tmp_path / "plink.sscore")["SCORE1_SUM"], tsv(tmp_path / "o.predictions.tsv")["prediction"], atol=1e-4
    )


def test_bad_input_exits_with_one_line_and_no_files(tmp_path):
    (tmp_path / "in.csv").write_text("x,y\n1,2\noops,3\n")
    command = [sys.executable, "-m", "vebjax", "fit", tmp_path / "in.csv", "--response", "y", "--out", tmp_path / "o"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "line 3, column 'x'" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]
