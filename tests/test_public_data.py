"""These need the public data, and are skipped without it."""

import numpy as np
import pytest
from helpers import PEERS

import vebjax as vb
from vebjax.genetics import fit_gwas, read_sumstats


@pytest.mark.parametrize("name", PEERS["ebnm_on_woba"])
def test_woba_likelihoods_reach_ebnms(name, data):
    woba = np.load(data / "normalmeans_woba.npz")
    fit = vb.fit_normal_means(woba["x"] - 0.3 * ("0.3" in name), woba["s"], getattr(vb, name.split()[0]))
    assert fit.converged and fit.log_likelihood > PEERS["ebnm_on_woba"][name]["log_likelihood"] - 1e-4


def test_the_flipped_allele_is_named(data):
    region = np.load(data / "ss_SummaryConsistency.npz")
    fit = vb.fit_summary(region["z"], None, 10_000, region["ldref"])
    assert (
        np.flatnonzero(fit.set_aside).tolist() == [region["flip_id"] - 1]
        and fit.pip.argmax() == region["signal_id"] - 1
    )


def test_mismatched_ld_gives_effects_no_larger_than_the_marginal_ones(data):
    region = np.load(data / "ss_rss_mismatch_example.npz")
    fit = vb.fit_summary(region["bhat"], region["shat"], region["n"], region["R"], ld_n=503)
    assert np.abs(fit.coef).max() < np.abs(region["bhat"]).max() and fit.variance_explained().high < 0.01


def test_the_trap_for_coordinate_ascent_is_escaped(data):
    region = np.load(data / "ss_FinemappingConvergence.npz")
    sets = vb.fit_gram(region["XtX"], region["Xty"], region["yty"], region["n"]).credible_sets()
    assert sorted(np.count_nonzero(region["true_coef"][found.columns]) for found in sets) == [1, 1]


def test_real_files_agree_across_formats(data):
    first = read_sumstats(data / "formats/ukb_height_chr22.fastGWA.gz")[:2000]
    for suffix in ("ma", "ssf.tsv", "sumstats.gz"):
        table = read_sumstats(data / f"formats/ukb_height_2000.{suffix}")
        assert (table["effect_allele"] == first["effect_allele"]).all() and np.allclose(
            table["z"], first["z"], atol=1e-3
        )
    plink = read_sumstats(data / "formats/mouse_chr17_covar.CD8.glm.linear")
    assert (plink["reason"] == "not the additive test").sum() == 423
    assert (read_sumstats(data / "formats/test_bin_out_firth_Y1.regenie")["effect_allele"] == "1").any()


@pytest.mark.slow
def test_height_on_chromosome_22(data, tmp_path):
    fit, variants, dropped = fit_gwas(
        data / "formats/ukb_height_chr22.fastGWA.gz", data / "formats/1000G_eur_chr22", cache=tmp_path
    )
    assert (
        fit.converged and len(variants) + len(dropped) == 15_935 and 0.002 < fit.variance_explained().estimate < 0.012
    )
    assert not fit.set_aside.any()
