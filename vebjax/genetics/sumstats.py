"""One reader for PLINK 2, GWAS-SSF, COJO, regenie, LDSC and fastGWA files."""

import os

import numpy as np
import pandas as pd

from vebjax.data.tables import MISSING, key, read_table

# Each field's column names, most specific first. In all six formats A1 or ALLELE1 is the effect allele.
COLUMNS = {
    "id": ("rsid", "snp", "id", "variant_id", "markername"),
    "chromosome": ("chromosome", "chrom", "chr"),
    "position": ("base_pair_location", "pos", "genpos", "bp"),
    "effect_allele": ("effect_allele", "a1", "allele1"),
    "other_allele": ("other_allele", "a2", "allele0", "allele2", "ax", "omitted"),
    "ref": ("ref",),
    "alt": ("alt", "alt1"),
    "beta": ("beta", "b"),
    "ratio": ("odds_ratio", "or", "hazard_ratio"),
    "se": ("standard_error", "se", "log(or)_se"),
    "z": ("z", "z_stat", "t_stat"),
    "n": ("n", "obs_ct"),
    "cases": ("n_cases", "n_case", "case_ct"),
    "frequency": ("effect_allele_frequency", "a1freq", "a1_freq", "af1", "freq"),
    "test": ("test",),
    "error": ("errcode",),
    "remark": ("extra",),
}


def chromosome_names(values: pd.Series) -> pd.Series:
    return (
        values.astype(str)
        .str.upper()
        .str.removeprefix("CHR")
        .str.removesuffix(".0")
        .replace({"23": "X", "24": "Y", "26": "MT", "M": "MT"})
    )


def read_sumstats(path: str | os.PathLike) -> pd.DataFrame:
    """One row for each row of the file, gzipped or not, indexed by line number.

    The columns are id, chromosome, position, effect_allele, other_allele, beta, se, z, n, frequency, and `reason`,
    which is empty unless the row is unusable. What the file lacks is missing.
    `attrs` holds `binary` and `case_fraction`.
    """
    table = read_table(
        path,
        lambda names: bool(names & set(COLUMNS["effect_allele"])),
        "an effect allele (A1, ALLELE1 or effect_allele)",
    )
    present = {key(column): column for column in table.cells}
    found = {
        field: present[hits[0]] for field, names in COLUMNS.items() if (hits := [n for n in names if n in present])
    }
    for what, options in {
        "the other allele": [{"other_allele"}, {"ref", "alt"}],
        "an effect and its standard error, or a z-score": [{"beta", "se"}, {"ratio", "se"}, {"z"}],
        "a variant ID, or a chromosome and position": [{"id"}, {"chromosome", "position"}],
    }.items():
        if not any(option <= found.keys() for option in options):
            raise ValueError(f"{path} has no column for {what}; its columns are {', '.join(table.cells)}")

    def text(field: str) -> pd.Series:
        values = table.cells[found[field]] if field in found else pd.Series("", table.cells.index)
        return values.where(~values.str.casefold().isin(MISSING), "").astype(str)

    def number(field: str) -> np.ndarray:
        return table.numbers([found[field]])[:, 0] if field in found else np.full(len(table.cells), np.nan)

    effect, ref, alt = (text(field).str.upper() for field in ("effect_allele", "ref", "alt"))
    other = text("other_allele").str.upper() if "other_allele" in found else ref.where(effect != ref, alt)
    with np.errstate(divide="ignore", invalid="ignore"):
        beta, se = number("beta") if "beta" in found else np.log(number("ratio")), number("se")
        has_effects = "se" in found and bool({"beta", "ratio"} & found.keys())
        z = beta / se if has_effects else number("z")
    frame = pd.DataFrame(
        {
            "id": text("id"),
            "chromosome": chromosome_names(text("chromosome")),
            "position": number("position"),
            "effect_allele": effect,
            "other_allele": other,
            "beta": beta if has_effects else np.nan,
            "se": se if has_effects else np.nan,
            "z": z,
            "n": number("n"),
            "frequency": number("frequency"),
        }
    )
    # PLINK 2 marks a fit that stopped early as UNFINISHED, and still reports its estimate.
    problems = {
        "not the additive test": ("test" in found) & (text("test").str.upper() != "ADD"),
        "the association test failed": ~text("error").isin(["", "UNFINISHED"]) | (text("remark") == "TEST_FAIL"),
        "standard error is not positive": se <= 0,
        "missing statistic": ~np.isfinite(z),
        "missing allele": (effect == "") | (other == ""),
    }
    frame["reason"] = np.select(list(problems.values()), list(problems), "")
    frame.index.name = "line"
    shares = pd.Series(number("cases") / frame["n"]).dropna()
    frame.attrs = {
        "binary": "ratio" in found or "cases" in found,
        "case_fraction": shares.median() if len(shares) else None,
    }
    return frame
