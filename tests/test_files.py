"""Readers, allele alignment, and LD blocks."""

import gzip

import numpy as np
import pandas as pd
import pytest

from vebjax.data.files import replacing
from vebjax.data.tables import read_table, write_table
from vebjax.genetics import align, read_sumstats
from vebjax.genetics.panel import cut_points

# The same association in each format: allele G adds 0.2, with a standard error of 0.1.
FORMATS = {
    "plink2": "#CHROM\tPOS\tID\tREF\tALT\tA1\tTEST\tOBS_CT\tBETA\tSE\tT_STAT\tP\tERRCODE\n"
    "1\t50\trs1\tG\tA\tG\tADD\t900\t0.2\t0.1\t2\t0.05\t.\n",
    "plink2 logistic": "#CHROM\tPOS\tID\tREF\tALT\tA1\tOMITTED\tOBS_CT\tOR\tLOG(OR)_SE\tZ_STAT\n"
    "1\t50\trs1\tA\tG\tG\tA\t900\t1.2214028\t0.1\t2\n",
    "ssf": "chromosome\tbase_pair_location\teffect_allele\tother_allele\tbeta\tstandard_error\teffect_allele_frequency"
    "\tp_value\tvariant_id\trsid\tn\n1\t50\tG\tA\t0.2\t0.1\t#NA\t0.05\t1_50_A_G\trs1\t900\n",
    "cojo": "SNP A1 A2 freq b se p N\nrs1 g a 0.3 0.2 0.1 0.05 900\n",
    "regenie": (
        "CHROM GENPOS ID ALLELE0 ALLELE1 A1FREQ N TEST BETA SE CHISQ LOG10P EXTRA\n"
        "1 50 rs1 A G 0.3 900 ADD 0.2 0.1 4 1.3 NA\n"
    ),
    "ldsc": "N\tZ\tSNP\tA2\tA1\n900.000\t2.000\trs1\tA\tG\n",
    "fastgwa": "CHR\tSNP\tPOS\tA1\tA2\tN\tAF1\tBETA\tSE\tP\n1\trs1\t50\tG\tA\t900\t0.3\t0.2\t0.1\t0.05\n",
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_association(name, tmp_path):
    (tmp_path / "plain").write_text(FORMATS[name])
    (tmp_path / "packed.gz").write_bytes(gzip.compress(FORMATS[name].encode()))
    for path in tmp_path.iterdir():
        table = read_sumstats(path)
        (row,) = table.itertuples()
        assert (row.id, row.effect_allele, row.other_allele, row.n, row.reason) == ("rs1", "G", "A", 900, "")
        assert row.z == pytest.approx(2) and table.attrs["binary"] == ("logistic" in name)


def test_a_failed_regenie_test_is_not_used(tmp_path):
    (tmp_path / "file").write_text(FORMATS["regenie"].replace("1.3 NA", "NA TEST_FAIL"))
    assert read_sumstats(tmp_path / "file")["reason"].tolist() == ["the association test failed"]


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
        "exact A G ADD 1 0": "standard error is not positive",
        "other A C ADD 1 1": "alleles differ from the panel's",
        "absent A G ADD 1 1": "not in the panel",
        "palindrome A T ADD 1 1": "strand-ambiguous (A/T or C/G)",
    }
    (tmp_path / "file").write_text("\n".join(["SNP A1 A2 TEST BETA SE", *rows]))
    ids = list(dict.fromkeys(row.split()[0] for row in rows if "absent" not in row))
    panel = pd.DataFrame(
        {
            "id": ids,
            "chromosome": "1",
            "position": range(len(ids)),
            "effect_allele": "A",
            "other_allele": ["G"] * (len(ids) - 1) + ["T"],
        }
    )
    matched, dropped = align(read_sumstats(tmp_path / "file"), panel)
    outcomes = pd.concat([matched.set_index("line")["z"], dropped.set_index("line")["reason"]]).sort_index()
    assert outcomes.tolist() == list(rows.values()) and (matched["effect_allele"] == "A").all()


def test_variants_without_a_known_id_match_by_position(tmp_path):
    (tmp_path / "file").write_text(
        "chromosome base_pair_location effect_allele other_allele beta standard_error\n23 7 G A 1 1\n"
    )
    panel = pd.DataFrame({"id": ["rs9"], "chromosome": "X", "position": 7, "effect_allele": "A", "other_allele": "G"})
    assert align(read_sumstats(tmp_path / "file"), panel).matched[["id", "z"]].values.tolist() == [["rs9", -1]]


def read(tmp_path, text):
    (tmp_path / "table").write_bytes(text.encode())
    table = read_table(tmp_path / "table", lambda names: "y" in names, "y")
    return table.numbers([table.find("x"), table.find("y")], allow_missing=False).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n1.5,2\n3,4\n",
        "\ufeffX\tY\r\n1.5\t2\r\n3\t4",
        "x;y\n1,5;2\n3;4\n",
        "Study of x, y and more\n\n x , y \n\n1.5, 2\n,\n3,4\n\n",
        "  x   y\n  1.5 2\n  3   4\n",
        '"x","y",\n"1.5","2",\n3,4,\n',
        '"x" "y"\n"a" 1.5 2\n"b" 3 4\n',
    ],
)
def test_tables_as_people_save_them(text, tmp_path):
    assert read(tmp_path, text) == [[1.5, 2], [3, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('x,y\n1,2\n"1,234",4\n', "line 3, column 'x': '1,234' is not a number"),
        ("x,y\n1,2\n\n3,\n", "line 4, column 'y': '' is missing"),
        ("x,y\n1,2\n3,4,5\n", "line 3: the row has more cells"),
        ("x,y,x\n1,2,3\n", "more than one column named 'x'"),
        ("a,b\n1,2\n", "no header line"),
        ("x,y\n", "no rows"),
    ],
)
def test_unclear_tables_are_refused_with_the_place(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_names_like_formulas_stay_text(tmp_path):
    write_table(pd.DataFrame({"name": ["=1+1", "@a", "-", "ok"], "coef": -1.0}), tmp_path / "out")
    assert (tmp_path / "out").read_text().splitlines()[1:] == ["'=1+1\t-1", "'@a\t-1", "-\t-1", "ok\t-1"]


def test_a_failed_write_leaves_the_old_files(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(ZeroDivisionError), replacing(tmp_path / "a", tmp_path / "b") as (first, second):
        first.write_text("new")
        second.write_text(str(1 / 0))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_blocks_are_cut_where_ld_is_weakest():
    costs = np.full(25, 5.0)
    costs[[3, 8, 17]] = 0.5, 0, 0
    assert cut_points(costs, 10).tolist() == [0, 8, 17]
