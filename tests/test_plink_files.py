"""Panels, phenotypes and the LD cache, against plink2 where it has a say."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from genotypes import BASE, COUNTS, PLINK, needs_plink2, plink2, tsv, with_other_files, write_panel
from numpy.testing import assert_allclose, assert_array_equal

from vebjax.genetics import Panel, phenotypes
from vebjax.genetics.ld import cut_points

PANEL = Panel(BASE)


def assert_is_base(panel):
    pd.testing.assert_frame_equal(panel.variants, PANEL.variants)
    pd.testing.assert_frame_equal(panel.samples, PANEL.samples)
    assert_array_equal(panel.genotypes().counts, COUNTS)
    assert_array_equal(panel.genotypes([17, 2], [5, 1, 9]).counts, COUNTS[np.ix_([5, 1, 9], [17, 2])])


def test_pgen_files_and_a_bim_with_spaces_are_read(tmp_path):
    for prefix in (PLINK / "pg", PLINK / "pg.pgen", with_other_files("space_bim", tmp_path)):
        assert_is_base(Panel(prefix))


def test_file_sets_are_joined_whatever_the_order_of_their_samples(tmp_path):
    write_panel(tmp_path / "chr2", columns=slice(12))
    write_panel(
        tmp_path / "chr10", COUNTS[::-1], slice(12, 20), fid=PANEL.samples["FID"][::-1], iid=PANEL.samples["IID"][::-1]
    )
    assert_is_base(Panel(tmp_path / "chr*"))
    with pytest.raises(ValueError, match="list different samples"):
        Panel([tmp_path / "chr2", write_panel(tmp_path / "fewer", COUNTS[1:])])


@needs_plink2
@pytest.mark.parametrize(
    ("record", "options", "counts"),
    [
        ("G . . . GT:DS 0/0:0.25 ./.:. 1/1:1.75", ["dosage=DS"], [0.25, 1, 1.75]),
        ("G,T . . . GT 0/1 2/2 1/1", [], [1, 0, 2]),
    ],
    ids=["dosages and a missing call", "a third allele"],
)
def test_a_vcf_is_read_once_plink2_has_converted_it(record, options, counts, tmp_path):
    rows = f"#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b c\nchr1 10 v1 A {record}\n".replace(" ", "\t")
    (tmp_path / "in.vcf").write_text(
        '##fileformat=VCFv4.2\n##FORMAT=<ID=DS,Number=A,Type=Float,Description="">\n' + rows
    )
    with pytest.raises(ValueError, match=r"plink2 --vcf .*in.vcf --make-pgen"):
        Panel(tmp_path / "in.vcf")
    plink2("--vcf", tmp_path / "in.vcf", *options, "--make-pgen", "vzs", "--out", tmp_path / "o")
    panel = Panel(tmp_path / "o")
    assert panel.variants.to_numpy().tolist() == [["v1", "1", 10, "G", "A"]]
    assert panel.samples.to_numpy().tolist() == [["0", "a"], ["0", "b"], ["0", "c"]]
    assert_allclose(panel.genotypes().counts[:, 0], counts)


@pytest.mark.parametrize(
    ("prefix", "name", "damage", "message"),
    [
        ("base", "base.bed", lambda data: data[:-7], "base.bed is damaged"),
        ("base", "base.bed", lambda data: b"abc" + data[3:], "base.bed is damaged"),
        ("base", "base.bim", lambda data: data.replace(b"\t300\t", b"\t"), "base.bim, line 3: the row has fewer"),
        ("base", "base.bim", lambda data: data.replace(b"\t300\t", b"\tx\t"), "base.bim, line 3, column 'POS'"),
        ("pg", "pg.pvar", lambda data: data.replace(b"\t1000\t", b"\t1.000\t"), "line 11, .* thousands marks"),
        ("pg", "pg.psam", lambda data: data + b"f\ti\t1\n", "pg.pgen is damaged, or does not hold"),
    ],
)
def test_damaged_genotypes_name_the_file(prefix, name, damage, message, tmp_path):
    for path in PLINK.glob(f"{prefix}.*"):
        (tmp_path / path.name).write_bytes(damage(path.read_bytes()) if path.name == name else path.read_bytes())
    with pytest.raises(ValueError, match=message):
        Panel(tmp_path / prefix).genotypes()


def test_bgen_gets_the_command_that_converts_it(tmp_path):
    with pytest.raises(ValueError, match=r"plink2 --bgen .*x.bgen ref-first"):
        Panel(tmp_path / "x.bgen")


def test_chromosome_23_of_cattle_is_not_x(tmp_path):
    for last, expected in (("22", "X"), ("29", "23")):
        panel = Panel(write_panel(tmp_path / last, chromosome=["23"] + [last] * 19))
        assert panel.variants["chromosome"][0] == expected


def trait(path, keep_zeros=False):
    table = phenotypes.table_for_samples(path, PANEL.samples, "PHENO")
    return phenotypes.read_trait(table, phenotypes.choose_trait(table, None), keep_zeros)[0]


@pytest.mark.parametrize(
    ("name", "known"),
    [("case_control_zero", 300), ("minus_nine_padded", 380), ("wrong_family", 1), ("iid_in_two_families", 2)],
)
def test_samples_with_a_phenotype_are_counted(name, known):
    assert np.isfinite(trait(PLINK / f"{name}.tsv")).sum() == known


PHENOTYPES = {
    **{name: (PLINK / f"{name}.tsv").read_text() for name in ("case_control_zero", "minus_nine_padded")},
    **{name: (PLINK / f"{name}.tsv").read_text() for name in ("wrong_family", "iid_in_two_families")},
    "no header": "f1 i1 1.5\nf0 i0 0\nf2 i2 nan\n",
    "commas": "#FID,IID,y\nf0,i0,-9e0\nf1,i1,NA\nf2,i2,-9.5\n",
    "a 3 in a sample that is not there": "FID IID y\nf0 i0 0\nf1 i1 1.0\nf2 i2 2\nzz zz 3\n",
    "a count": "FID IID y\nf0 i0 0\nf1 i1 1\nf2 i2 2\nf3 i3 3\n",
    "a stranger twice": "FID IID y\nzz zz 0\nzz zz 1\nf0 i0 4\n",
}


@needs_plink2
@pytest.mark.parametrize("keep_zeros", [False, True])
@pytest.mark.parametrize("name", PHENOTYPES)
def test_phenotypes_are_what_plink2_reads(name, keep_zeros, tmp_path):
    (path := tmp_path / "pheno").write_text(PHENOTYPES[name])
    plink2("--bfile", BASE, "--pheno", path, *["--1"] * keep_zeros, "--make-just-psam", "--out", tmp_path / "o")
    assert_allclose(trait(path, keep_zeros), tsv(tmp_path / "o.psam").iloc[:, -1], rtol=1e-5)


@needs_plink2
def test_covariates_are_what_plink2_reads(tmp_path):
    (path := tmp_path / "covar").write_text("FID IID a b\nf2 i2 2 x\nf0 i0 0 NONE\nf1 i1 1 None\nf3 i3 -9.0 x\n")
    plink2("--bfile", BASE, "--covar", path, "--write-covar", "--out", tmp_path / "o")
    theirs = pd.read_csv(tmp_path / "o.cov", sep="\t", keep_default_na=False, na_values=["NA", "NONE"])
    table = phenotypes.without_missing_codes(phenotypes.table_for_samples(path, PANEL.samples, "COVAR"), ["a", "b"])
    assert_array_equal(table.number("a"), theirs["a"])
    assert table.labels("b").tolist() == theirs["b"].fillna("").tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("FID IID y\nf0 i0 1\nf0 i0 2\n", "line 3: the sample is listed twice"),
        ("FID IID y\ni0 i0 1\n", "by FID and IID: its first is 'i0 i0', and theirs is 'f0 i0'"),
        ("FID IID y z\nf0 i0 1 2\n", r"several phenotypes \(y, z\): give --response"),
        ("FID IID y\nf1 i1 1\nf0 i0 case\n", "line 3, column 'y': 'case' is not a number"),
    ],
)
def test_unclear_phenotypes_are_refused(text, message, tmp_path):
    (tmp_path / "pheno").write_text(text)
    with pytest.raises(ValueError, match=message):
        trait(tmp_path / "pheno")


def test_blocks_are_cut_where_ld_is_weakest():
    costs = np.full(25, 5.0)
    costs[[3, 8, 17]] = 0.5, 0, 0
    assert cut_points(costs, 10).tolist() == [0, 8, 17]


def assert_right_ld(cache):
    blocks, start = Panel(BASE).ld_blocks(np.arange(20), 6, cache), 0
    for block in blocks:
        assert_allclose(block, np.atleast_2d(np.corrcoef(COUNTS[:, start : start + len(block)].T)), atol=2e-5)
        start += len(block)
    assert start == 20


def test_runs_that_share_an_empty_cache_all_finish(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_right_ld, [tmp_path / "ld"] * 4))


def test_a_damaged_cache_is_rebuilt(tmp_path):
    assert_right_ld(tmp_path)
    (folder,) = tmp_path.iterdir()
    (folder / "rows.bin").write_bytes(bytes((folder / "rows.bin").stat().st_size))
    assert_right_ld(tmp_path)
    (folder / "index.npz").write_text("junk")
    assert_right_ld(tmp_path)
