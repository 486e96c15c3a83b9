"""GWAS files: formats, alignment, the checks that follow them, and sample sizes."""

import numpy as np
import pandas as pd
import pytest
from genotypes import BASE, COUNTS, GWAS, PLINK, TRAIT, marginal_results, needs_plink2, plink2, save, write_panel
from numpy.testing import assert_allclose
from scipy import stats

from vebjax.genetics import Panel, align, fit_gwas, read_sumstats
from vebjax.genetics.formats import FORMATS
from vebjax.genetics.sample_sizes import study_size
from vebjax.genetics.screening import Filters, screen
from vebjax.model.linkage import Block, repair

PANEL, RESULTS = Panel(BASE), marginal_results()

# In each file G adds 0.1 at z = 5, against A. Here: the format, whether it has a position, n, binary, share of cases.
SAMPLES = {
    "bolt.tsv": ("BOLT-LMM", True, None, False, None),
    "bolt_minus_nan.tsv": ("BOLT-LMM", True, None, False, None),
    "catalog_binary_empty_beta.tsv": ("GWAS-SSF", True, 1000, True, None),
    "catalog_hm.tsv": ("GWAS Catalog harmonised", True, None, False, None),
    "catalog_quant_empty_or.tsv": ("GWAS-SSF", True, 1000, False, None),
    "cojo.ma": ("COJO", False, 1000, False, None),
    "comment_legend.tsv": ("a table with A1", False, 1000, False, None),
    "daner.tsv": ("PGC daner", True, 1000, True, 0.2),
    "fastgwa_glmm.tsv": ("fastGWA", True, 1000, True, None),
    "finngen.tsv": ("FinnGen", True, None, False, None),
    "gemma.assoc.txt": ("GEMMA", True, None, False, None),
    "gwas.vcf": ("GWAS-VCF", True, None, False, None),
    "ldsc.sumstats": ("LDSC", False, 1000, False, None),
    "metal_stderr.tsv": ("METAL", False, None, False, None),
    "metal_z.tsv": ("METAL", False, 1000, False, None),
    "mtag.tsv": ("MTAG", True, 1000, False, None),
    "neale.tsv": ("Neale lab", True, 1000, False, None),
    "pgc_vcf.tsv": ("PGC sumstats VCF", True, 1000, True, 0.2),
    "plink19.assoc.linear": ("PLINK 1.9", True, 1000, False, None),
    "plink2_counts.tsv": ("PLINK 2", True, 1000, True, 0.2),
    "plink2_logistic_beta.tsv": ("PLINK 2", True, 1000, True, None),
    "plink2_multi.tsv": ("PLINK 2", True, 1000, False, None),
    "regenie_afcc.txt": ("regenie", True, 1000, True, 0.2),
    "regenie_binary.txt": ("regenie", True, 1000, False, None),
    "saige_binary.tsv": ("SAIGE", True, 1000, True, 0.2),
    "saige_quant.tsv": ("SAIGE", True, 1000, False, None),
    "ssf_no_se.tsv": ("GWAS-SSF", True, 1000, False, None),
    "ssf_ok.tsv": ("GWAS-SSF", True, 1000, True, None),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_each_sample_gives_the_same_association(name):
    kind, has_position, n, binary, case_fraction = SAMPLES[name]
    table = read_sumstats(GWAS / name)
    row = table[table["reason"] == ""].iloc[0]
    assert table.attrs["layouts"][0].startswith(f"Format: {kind}. Effect allele: ")
    assert (row["effect_allele"], row["other_allele"]) == ("G", "" if kind == "PLINK 1.9" else "A")
    assert_allclose(row[["z", "n", "position"]].tolist(), [5, n or np.nan, 100 if has_position else np.nan], rtol=1e-4)
    assert_allclose(row["beta"], np.nan if name in ("ldsc.sumstats", "metal_z.tsv") else 0.1, rtol=1e-4)
    assert (table.attrs["binary"], table.attrs["case_fraction"]) == (binary, case_fraction)


@pytest.mark.parametrize(
    ("name", "column", "values"),
    [
        ("saige_quant.tsv", "id", ["rs1", "rs2"]),
        ("saige_quant.tsv", "frequency", [0.3, 0.2]),
        ("bolt_minus_nan.tsv", "reason", ["", "missing statistic"]),
        ("fastgwa_glmm.tsv", "reason", ["", "the association test failed"]),
        ("regenie_binary.txt", "reason", ["", "the association test failed"]),
        ("ssf_ok.tsv", "chromosome", ["1", "MT"]),
        ("daner.tsv", "n_effective", [640]),
        ("pgc_vcf.tsv", "n_effective", [640]),
    ],
)
def test_details_of_the_samples(name, column, values):
    assert read_sumstats(GWAS / name)[column].tolist() == values


def test_a_file_that_lacks_something_says_what():
    with pytest.raises(ValueError, match="holds a polygenic score's weights"):
        read_sumstats(GWAS / "pgs_catalog.tsv")
    with pytest.raises(ValueError, match="no column for the effect allele"):
        read_sumstats(GWAS / "plink19.qassoc")


@pytest.mark.parametrize("names", [("Allele1", "Allele2", "FRQ"), ("REF", "ALT", "FRQ"), ("A1", "A2", "AF2")])
def test_a_doubtful_effect_allele_is_refused_until_it_is_named(names, tmp_path):
    path = save(RESULTS.rename(columns=dict(zip(("A2", "A1", "FRQ"), names, strict=True))), tmp_path / "file")
    with pytest.raises(ValueError, match=f"in doubt.*--column effect_allele={names[1]}"):
        read_sumstats(path)
    table = read_sumstats(path, {"effect_allele": names[1].lower()})
    assert table[["effect_allele", "other_allele"]].to_numpy().tolist() == RESULTS[["A1", "A2"]].to_numpy().tolist()


def test_users_can_name_every_column(tmp_path):
    names = {"id": "nom", "effect_allele": "dit", "other_allele": "autre", "beta": "pente", "se": "erreur", "n": "gens"}
    path = save(RESULTS[["SNP", "A1", "A2", "BETA", "SE", "N"]].set_axis(names.values(), axis=1), tmp_path / "file")
    assert_allclose(read_sumstats(path, names)["z"], RESULTS["BETA"] / RESULTS["SE"])
    with pytest.raises(ValueError, match="no field 'slope'"):
        read_sumstats(path, names | {"slope": "pente"})


# Each format's header, with the column of `in_every_form` that fills each place.
HEADERS = {
    "GWAS Catalog harmonised": "hm_rsid=SNP hm_chrom=CHR hm_pos=BP hm_other_allele=A2 hm_effect_allele=A1 hm_beta=BETA "
    "hm_odds_ratio=NA effect_allele=A2 other_allele=A1 beta=MINUS standard_error=SE n=N",
    "GWAS-SSF": "chromosome=CHR base_pair_location=BP effect_allele=A1 other_allele=A2 beta=BETA standard_error=SE "
    "effect_allele_frequency=FRQ n=N",
    "a table that names its effect allele": "MarkerName=SITE NEA=A2 EA=A1 EAF=FRQ BETA SE N",
    "SAIGE": "CHR POS=BP MarkerID=SNP Allele1=A2 Allele2=A1 AF_Allele2=FRQ BETA SE Tstat=P p.value=P N",
    "METAL": "MarkerName=SNP Allele1=A1 Allele2=A2 Freq1=FRQ Effect=BETA StdErr=SE P-value=P TotalSampleSize=N",
    "BOLT-LMM": "SNP CHR BP GENPOS=P ALLELE1=A1 ALLELE0=A2 A1FREQ=FRQ BETA SE P_BOLT_LMM_INF=P N",
    "regenie": "CHROM=CHR GENPOS=BP ID=NA ALLELE0=A2 ALLELE1=A1 A1FREQ=FRQ N TEST BETA SE EXTRA=NA",
    "GEMMA": "chr=CHR rs=SNP ps=BP n_obs=N allele1=A1 allele0=A2 af=FRQ beta=BETA se=SE p_wald=P",
    "MTAG": "SNP CHR BP A1 A2 Z=P N FRQ mtag_beta=BETA mtag_se=SE mtag_z=Z",
    "PGC daner": "CHR SNP BP A1 A2 FRQ_A_100=FRQ FRQ_U_300=FRQ OR SE P",
    "PGC sumstats VCF": "CHROM=CHR ID=SNP POS=BP A1 A2 FCAS=FRQ FCON=FRQ BETA SE NEFF=N",
    "PLINK 2": "#CHROM=CHR POS=BP ID=SNP REF ALT A1 TEST OBS_CT=N BETA SE T_STAT=Z",
    "PLINK 1.9": "CHR SNP BP A1 TEST NMISS=N BETA STAT=Z P",
    "fastGWA": "CHR SNP POS=BP A1 A2 N AF1=FRQ BETA SE P",
    "COJO": "SNP A1 A2 freq=FRQ b=BETA se=SE p=P N",
    "FinnGen": "#chrom=CHR pos=BP ref=A2 alt=A1 rsids=SNP beta=BETA sebeta=SE af_alt=FRQ n=N",
    "Neale lab": "variant=SITE minor_allele=ALT minor_AF=MAF n_complete_samples=N beta=BETA se=SE tstat=Z",
    "GWAS-VCF": "#CHROM=CHR POS=BP ID=SNP REF=A2 ALT=A1 QUAL=NA FILTER=NA INFO=NA FORMAT study=PACKED",
    "LDSC": "SNP A1 A2 Z N",
    "a table with A1": "SNP A1 A2 BETA P N",
    "a table with ALLELE1 and ALLELE0": "SNP ALLELE0=A2 ALLELE1=A1 BETA SE N",
}
FROM_Z_SCORES = {"PGC daner", "PGC sumstats VCF", "LDSC"}  # so their weights are in standard deviations of the trait


def in_every_form(table):
    z, text = table["BETA"] / table["SE"], table.astype(str)
    return table.assign(
        Z=z,
        P=2 * stats.norm.sf(abs(z)),
        OR=np.exp(table["BETA"]),
        MINUS=-table["BETA"],
        MAF=0.5 - abs(table["FRQ"] - 0.5),
        SITE="1:" + text["BP"] + ":" + text["A2"] + ":" + text["A1"],
        FORMAT="ES:SE:AF:SS",
        PACKED=text["BETA"] + ":" + text["SE"] + ":" + text["FRQ"] + ":" + text["N"],
        REF="A",
        ALT="G",
        TEST="ADD",
        NA=np.nan,
    )


def test_one_gwas_gives_the_same_weights_in_every_format(tmp_path):
    assert set(HEADERS) == {each.name for each in FORMATS if each.columns}
    source, options = in_every_form(RESULTS), {"method": "mean_field", "cache": tmp_path / "ld"}
    expected = fit_gwas(PLINK / "glm.y.glm.linear.zst", PANEL, **options).variants["coef"]
    assert np.corrcoef(COUNTS @ expected, TRAIT)[0, 1] > 0.5
    for kind, header in HEADERS.items():
        table = pd.DataFrame({item.split("=")[0]: source[item.split("=")[-1]] for item in header.split()})
        fit, variants, dropped = fit_gwas(save(table, tmp_path / "file"), PANEL, **options)
        assert dropped.empty and f"Format: {kind}." in " ".join(fit.notes)
        unit = TRAIT.std() if kind in FROM_Z_SCORES else 1
        assert_allclose(unit * variants["coef"], expected, atol=1e-4, err_msg=kind)


@needs_plink2
def test_plink2s_own_logistic_output_gives_the_cases(tmp_path):
    cases = np.quantile(TRAIT, 0.75) < TRAIT
    save(PANEL.samples.assign(y=1 + cases), tmp_path / "pheno")
    columns = "cols=+totallelecc,+ax,+a1freq,+machr2"
    plink2("--bfile", BASE, "--pheno", tmp_path / "pheno", "--glm", "allow-no-covars", columns, "--out", tmp_path / "o")
    table = read_sumstats(tmp_path / "o.y.glm.logistic.hybrid")
    assert table.attrs["binary"] and table.attrs["case_fraction"] == 0.25 and (table["n"] == 400).all()
    linear = [np.corrcoef(column, cases)[0, 1] * 20 for column in COUNTS.T]
    assert_allclose(align(table, PANEL.variants).matched["z"], linear, atol=0.5)


def test_every_dropped_row_has_its_reason(tmp_path):
    rows = {
        "same A G ADD 1 1": 1,
        "swapped G A ADD 1 1": -1,
        "flipped T C ADD 1 1": 1,
        "both c t ADD 1 1": -1,
        "twice A G ADD 1 1": 1,
        "twice G A ADD -1 1": "repeats another row",
        "clash A G ADD 1 1": "duplicate with different statistics",
        "clash A G ADD 2 1": "duplicate with different statistics",
        "same A G SEX 5 1": "not the additive test",
        "blank A G ADD NA NA": "missing statistic",
        "vague A G ADD 1 inf": "missing statistic",
        "exact A G ADD 1 0": "standard error is not positive",
        "other A C ADD 1 1": "alleles differ from the panel's",
        "absent A G ADD 1 1": "not in the panel",
        "shared A G ADD 1 1": "matches several of the panel's variants",
        "palindrome A T ADD 1 1": "strand-ambiguous (A/T or C/G)",
    }
    (tmp_path / "file").write_text("\n".join(["SNP A1 A2 TEST BETA SE", *rows]))
    ids = ["shared", *dict.fromkeys(row.split()[0] for row in rows if "absent" not in row)]
    panel = pd.DataFrame({"id": ids, "chromosome": "1", "position": range(len(ids)), "effect_allele": "A"})
    panel["other_allele"] = ["G"] * (len(ids) - 1) + ["T"]
    matched, dropped = align(read_sumstats(tmp_path / "file"), panel)
    outcomes = pd.concat([matched.set_index("line")["z"], dropped.set_index("line")["reason"]]).sort_index()
    assert outcomes.tolist() == list(rows.values()) and (matched["effect_allele"] == "A").all()


def test_a_variant_is_its_site_and_alleles(tmp_path, monkeypatch):
    monkeypatch.setattr("vebjax.genetics.matching._CHUNK", 3)
    panel = [
        "rs1 1 10 A G",
        "rs2 1 20 A G",
        "rs2 1 20 C G",
        ". 1 30 A G",
        "dup 1 40 A G",
        "dup 1 50 A G",
        "rs9 X 7 A G",
    ]
    rows = {
        "rs1 chr1 10 A G": 0,
        "rs2 1 20 C G": 2,
        "rs2 01 20 G A": 1,
        "rs404 1 30 A G": 3,
        "dup 1 50 A G": 5,
        "dup 1 60 A G": None,
        "NA 23 7 G A": 6,
        ". 2 30 A G": None,
    }
    (tmp_path / "file").write_text("\n".join(["SNP CHR BP A1 A2 Z", *(f"{row} 1" for row in rows)]))
    panel = pd.DataFrame(map(str.split, panel), columns=PANEL.variants.columns).astype({"position": int})
    matched = align(read_sumstats(tmp_path / "file"), panel, keep_ambiguous=True).matched
    assert matched["panel_index"].to_dict() == {
        row: found for row, found in enumerate(rows.values()) if found is not None
    }


def test_on_another_build_only_ids_match():
    matched, dropped = align(read_sumstats(PLINK / "other_build.tsv"), PANEL.variants)
    assert matched[["id", "position"]].to_numpy().tolist() == [["rs0", 100]]
    assert dropped["reason"].tolist() == ["not in the panel"] * 2


def screened(table, tmp_path, panel=PANEL, columns=None, increasing_alleles=False, **filters):
    sumstats = read_sumstats(save(table, tmp_path / "file"), columns)
    return screen(sumstats, panel, Filters(**filters), False, increasing_alleles)


def assert_as_the_clean_file(found):
    assert found.is_kept.all() and len(found.matched) == 20
    assert_allclose(found.matched["beta"], [stats.linregress(column, TRAIT).slope for column in COUNTS.T])


MISLABELLED = RESULTS.assign(A1=RESULTS["A2"], A2=RESULTS["A1"])


@pytest.mark.parametrize(
    ("table", "message", "remedy"),
    [
        (MISLABELLED, "run against the panel's.*--column effect_allele=A2", {"effect_allele": "A2"}),
        (RESULTS.assign(FRQ=1 - RESULTS["FRQ"]), "--column other_frequency=FRQ", {"other_frequency": "FRQ"}),
        (pd.concat([MISLABELLED[:10], RESULTS[10:]]), "mislabelled in part of the file", None),
        (RESULTS.assign(BETA=np.exp(RESULTS["BETA"])), "--column odds_ratio=BETA", {"odds_ratio": "BETA"}),
        (RESULTS.rename(columns={"BETA": "OR"}), "--column beta=OR", {"beta": "OR"}),
        (RESULTS.assign(BETA=abs(RESULTS["BETA"])), "lost their signs", None),
        (RESULTS.assign(BETA=-abs(RESULTS["BETA"])), "not centred on zero", None),
        (RESULTS.assign(SNP=".", BP=RESULTS["BP"] + 37 * np.arange(20)), "only 1 of the 20 .* genome build", None),
        (RESULTS.assign(A1="1", A2="2"), "alleles coded differently", None),
        (RESULTS.drop(columns="BP").assign(SNP="v" + RESULTS["SNP"]), "its IDs are not the panel's", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_makes_no_sense_is_refused_with_a_remedy_that_works(table, message, remedy, tmp_path):
    with pytest.raises(ValueError, match=message):
        screened(table, tmp_path)
    if remedy:
        assert_as_the_clean_file(screened(table, tmp_path, columns=remedy))


def test_the_frequencies_of_a_mungesumstats_file_show_its_effect_allele():
    table = read_sumstats(GWAS / "mungesumstats.tsv")
    with pytest.raises(ValueError, match="--column effect_allele=A2"):
        screen(table, PANEL, Filters(), False, False)


@pytest.mark.parametrize(
    "table",
    [
        RESULTS,
        RESULTS.assign(FRQ=0.5 - abs(RESULTS["FRQ"] - 0.5)),
        RESULTS.assign(BP=RESULTS["BP"] + 100),
        RESULTS.assign(SNP="rs9" + RESULTS["BP"].astype(str)),
        RESULTS.assign(SNP="chr1:" + RESULTS["BP"].astype(str)).drop(columns=["CHR", "BP"]),
        pd.concat([RESULTS, *(RESULTS.assign(SNP=".", CHR=k) for k in range(2, 23))]),
    ],
    ids=["clean", "minor frequencies", "another build", "other IDs", "sites as IDs", "more chromosomes"],
)
def test_sound_files_pass(table, tmp_path):
    assert_as_the_clean_file(screened(table, tmp_path))


def test_a_file_may_count_the_increasing_alleles(tmp_path):
    turned = MISLABELLED.assign(BETA=-RESULTS["BETA"], FRQ=1 - RESULTS["FRQ"])
    assert_as_the_clean_file(screened(RESULTS.where(RESULTS["BETA"] > 0, turned), tmp_path, increasing_alleles=True))


def test_one_reversed_frequency_drops_its_variant(tmp_path):
    reason = screened(pd.concat([MISLABELLED[:1], RESULTS[1:]]), tmp_path).reason
    assert reason.tolist() == ["allele frequency differs from the panel's"] + [""] * 19


def test_one_faulty_file_among_several_is_named(tmp_path):
    paths = save(RESULTS[:17], tmp_path / "chr1"), save(MISLABELLED[17:], tmp_path / "chr2")
    with pytest.raises(ValueError, match="frequencies in .*chr2 run against"):
        screen(read_sumstats(paths), PANEL, Filters(), False, False)


def test_filters_keep_what_they_should(tmp_path):
    table = RESULTS.assign(INFO=np.linspace(0.5, 1, 20), N=np.arange(400, 380, -1))
    (tmp_path / "ids").write_text("RS3\nrs5 rs7\n\nrs404\n")
    for filters, expected in [
        ({"extract": tmp_path / "ids"}, table["SNP"].isin(["rs3", "rs5", "rs7"])),
        ({"min_maf": 0.3}, COUNTS.mean(axis=0) >= 0.6),
        ({"min_info": 0.8}, table["INFO"] >= 0.8),
        ({"min_n": 395}, table["N"] >= 395),
    ]:
        assert 0 < sum(expected) < 20 and screened(table, tmp_path, **filters).is_kept.tolist() == list(expected)
    with pytest.raises(ValueError, match="no imputation scores"):
        screened(RESULTS, tmp_path, min_info=0.8)


@pytest.mark.slow
def test_files_and_panels_by_chromosome_give_the_fit_of_the_whole(tmp_path):
    chromosomes, options = np.repeat(["2", "10"], 10), {"method": "mean_field", "cache": tmp_path / "ld"}
    table = RESULTS.assign(CHR=chromosomes)
    for name in ("2", "10"):
        write_panel(tmp_path / f"chr{name}", columns=chromosomes == name, chromosome=chromosomes)
        save(table[chromosomes == name], tmp_path / f"gwas{name}.tsv")
    whole = fit_gwas(save(table, tmp_path / "all"), write_panel(tmp_path / "all", chromosome=chromosomes), **options)
    parts = fit_gwas(tmp_path / "gwas*.tsv", [tmp_path / "chr10", tmp_path / "chr2.bed"], **options)
    pd.testing.assert_frame_equal(parts.variants, whole.variants)


@pytest.mark.parametrize(
    ("columns", "given", "n", "case_fraction"),
    [
        ({"N": 400}, {}, 400, None),
        ({"N": 400}, {"n": 144}, 144, None),
        ({"N_CASES": 40, "N_CONTROLS": 360}, {}, 400, 0.1),
        ({"N": 144, "N_CASES": 40, "N_CONTROLS": 360}, {}, 400, 0.1),
        ({"N": 400, "N_CASES": 40}, {"n": 144}, 144, 0.5),
        ({"N": 400, "N_CASES": 40}, {"n": 300}, 300, 0.1),
        ({"N": 400, "N_CASES": 40}, {"n_effective": 72}, 72, 0.5),
        ({"N": 400, "N_CASES": 40, "NEFF": 108}, {}, 300, 0.1),
        ({"Neff_half": 72}, {}, 144, 0.5),
        ({"N": 400}, {"n_effective": 144, "case_fraction": 0.1}, 400, 0.1),
    ],
)
def test_total_and_effective_sizes_are_told_apart(columns, given, n, case_fraction, tmp_path):
    size = study_size(read_sumstats(save(RESULTS.drop(columns="N").assign(**columns), tmp_path / "file")), **given)
    assert_allclose(size.n, n)
    assert size.case_fraction == case_fraction


def test_clean_statistics_with_a_small_panel_set_nothing_aside():
    """Rare mutations that a panel misses make variants twins there that are not in the population."""
    random = np.random.default_rng(0)
    founders, rates = random.random((6, 100)) < 0.5, 0.02 * (random.random(100) < 0.3)
    haplotypes = founders[random.integers(6, size=2000)] ^ (random.random((2000, 100)) < rates)
    haplotypes = haplotypes[:, founders.std(axis=0) > 0] * 1.0
    null_scores = random.standard_normal((40, 2000)) @ stats.zscore(haplotypes) / np.sqrt(2000)
    block = Block(lambda: np.corrcoef(haplotypes[:100].T), ridge=0.0)
    assert all(repair(block, z, 100, is_one_sample=True).kept.all() for z in null_scores)
