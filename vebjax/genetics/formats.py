"""The layouts of GWAS files: the columns that mark each, and what its columns mean.

Names are in lower case, with an underscore for any space, point or hyphen. Where a field lists several, each row takes
the first that has a value.
"""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from vebjax.genetics.variants import PLINK_CHROMOSOMES
from vebjax.io.headers import key

# The names that mean the same whoever wrote them. The effect allele is not here: only a format can tell it.
COMMON = {
    "id": "rsid rsids rs_id snp rs id variant_id markername markerid marker snpid snp_id variant",
    "chromosome": "chromosome chrom chr",
    "position": "base_pair_location pos bp position",
    "effect_allele": "",
    # The first of these that is not the row's effect allele.
    "other_allele": "other_allele non_effect_allele nea omitted a2 a0 allele0 allele2 a1 allele1 ref alt1 alt ax",
    "beta": "beta b effect log_odds logor",
    "odds_ratio": "odds_ratio or hazard_ratio",
    "se": "standard_error se log(or)_se stderr sebeta",
    "z": "z z_stat t_stat zscore z_score",
    "p": "p p_value pval pvalue",
    "n": "n obs_ct n_total totalsamplesize sample_size samplesize",
    "n_effective": "n_effective neff n_eff neff_half neffdiv2",
    "cases": "n_cases n_case ncases ncase ncas nca n_cas num_cases case_ct case_allele_ct",
    "controls": "n_controls n_control n_ctrl ncontrols ncontrol ncon nco n_con num_controls ctrl_ct ctrl_allele_ct",
    "frequency": "effect_allele_frequency eaf a1freq a1_freq af1 freq1 freq frq",
    "other_frequency": "",
    "maf": "maf minor_af",
    "info": "info impinfo imputationinfo mach_r2",
    "test": "test",
}
FIELDS = tuple(COMMON)  # those that users can map
_FLAGS = {
    "error": "errcode",
    "remark": "extra",
    "converged": "converge",
    "case_control": "firth? a1_case_freq a1freq_cases af_case af_cases af_alt_cases is_spa p_value_na p_nospa fcas",
}
# What turns a column into its field's unit.
FACTORS = {"neff_half": 2.0, "neffdiv2": 2.0, "case_allele_ct": 0.5, "ctrl_allele_ct": 0.5}
_DANER_FREQUENCY = re.compile(r"(frq_[au])_(\d+)")  # FRQ_A_200 is the frequency among 200 cases
_SSF_CHROMOSOMES = {"23": "X", "24": "Y", "25": "MT"}


@dataclasses.dataclass(frozen=True)
class Format:
    """A header is of this format if it has every name of one of `marks`. `columns` take the place of `COMMON`'s.

    `packing` says where values share a cell: "id" for CHROMOSOME:POSITION:REF:ALT, and "vcf" for a FORMAT column.
    """

    name: str
    marks: tuple[str, ...]
    columns: Mapping[str, str]
    chromosomes: Mapping[str, str] = dataclasses.field(default_factory=lambda: PLINK_CHROMOSOMES)
    lists_other_allele: bool = True
    packing: str | None = None


# The first that fits is taken, so a format stands above those whose columns it repeats.
FORMATS = (
    Format(
        "GWAS Catalog harmonised",
        ("hm_effect_allele",),
        # The submitted columns stand beside these, and may count the other allele.
        {
            "id": "hm_rsid hm_variant_id",
            "chromosome": "hm_chrom",
            "position": "hm_pos",
            "effect_allele": "hm_effect_allele",
            "other_allele": "hm_other_allele",
            "beta": "hm_beta",
            "odds_ratio": "hm_odds_ratio",
            "z": "",
            "frequency": "hm_effect_allele_frequency",
        },
        _SSF_CHROMOSOMES,
    ),
    Format("GWAS-SSF", ("effect_allele base_pair_location",), {"effect_allele": "effect_allele"}, _SSF_CHROMOSOMES),
    Format(
        "a table that names its effect allele",
        ("effect_allele", "ea", "tested_allele"),
        {"effect_allele": "effect_allele ea tested_allele"},
    ),
    Format(
        "SAIGE",
        ("allele2 af_allele2", "allele2 ac_allele2", "allele1 allele2 tstat p_value"),
        {"effect_allele": "allele2", "frequency": "af_allele2"},
    ),
    Format(
        "METAL",
        ("allele1 allele2 effect stderr", "allele1 allele2 weight zscore"),
        {"effect_allele": "allele1", "n": COMMON["n"] + " weight"},
    ),
    Format(
        "BOLT-LMM",  # GENPOS is in morgans here
        ("allele1 allele0 genpos bp", "allele1 p_bolt_lmm_inf", "allele1 p_bolt_lmm", "allele1 p_linreg"),
        {"effect_allele": "allele1"},
    ),
    Format("regenie", ("allele1 allele0 genpos",), {"effect_allele": "allele1", "position": "genpos"}),
    Format(
        "GEMMA",
        ("allele1 allele0 ps", "allele1 allele0 p_wald"),
        {"effect_allele": "allele1", "position": "ps", "frequency": "af", "n": "n_obs n"},
    ),
    Format(
        "MTAG",  # Z is the input's
        ("a1 mtag_z", "a1 mtag_beta"),
        {
            "effect_allele": "a1",
            "beta": "mtag_beta",
            "odds_ratio": "",
            "se": "mtag_se",
            "z": "mtag_z",
            "p": "mtag_pval",
            "frequency": "frq meta_freq",
        },
    ),
    Format(
        "PGC daner",  # a plain Neff has been both the whole and the half
        ("a1 frq_a frq_u", "a1 nca nco"),
        {"effect_allele": "a1", "frequency": "frq_u", "n_effective": "neff_half"},
    ),
    Format("PGC sumstats VCF", ("a1 fcas fcon", "a1 ncas ncon"), {"effect_allele": "a1", "frequency": "fcon"}),
    Format(
        "PLINK 2",
        ("a1 obs_ct", "a1 errcode", "a1 t_stat", "a1 z_stat", "a1 ref alt", "a1 omitted"),
        {"effect_allele": "a1", "case_control": _FLAGS["case_control"] + " z_stat"},
    ),
    Format(
        "PLINK 1.9",
        ("a1 nmiss", "a1 f_a f_u"),
        {"effect_allele": "a1", "z": "stat", "n": "nmiss n", "frequency": "f_u"},
        lists_other_allele=False,
    ),
    Format("fastGWA", ("a1 a2 af1",), {"effect_allele": "a1"}),
    Format("COJO", ("a1 a2 freq b se",), {"effect_allele": "a1"}),
    Format("FinnGen", ("ref alt sebeta",), {"effect_allele": "alt", "frequency": "af_alt"}),
    Format(
        "Neale lab",
        ("variant minor_allele n_complete_samples",),
        {"id": "rsid variant", "effect_allele": "alt", "n": "n_complete_samples"},
        packing="id",
    ),
    Format(
        "GWAS-VCF",
        ("ref alt filter format",),
        {
            "effect_allele": "alt",
            "beta": "es",
            "z": "ez",
            "n": "ss",
            "cases": "nc",
            "frequency": "af",
            "info": "si",
        },
        packing="vcf",
    ),
    # A1 is the effect allele by custom, which a frequency of A2 calls into doubt.
    Format("a table with A2's frequency", ("a2 af2", "a2 a2freq", "a2 a2_freq", "a2 freq2", "a2 freq_a2"), {}),
    Format("LDSC", ("snp a1 a2 z",), {"effect_allele": "a1"}),
    Format("a table with A1", ("a1",), {"effect_allele": "a1"}),
    Format("a table with ALLELE1 and ALLELE0", ("allele1 allele0",), {"effect_allele": "allele1"}),
    Format("a table", ("",), {}),
)
KNOWN_NAMES = {
    name
    for listings in (COMMON.values(), *([*each.columns.values(), *each.marks] for each in FORMATS))
    for listing in listings
    for name in listing.split()
}


class Layout(NamedTuple):
    """A file's columns for each field that it has, and the numbers of cases and controls that its header gives."""

    format: Format
    columns: dict[str, list[str]]
    counts: dict[str, float]


def column_key(name: str) -> str:
    """A column's name as the formats spell it."""
    plain = re.sub(r"[-. ]", "_", key(name))
    return counted[1] if (counted := _DANER_FREQUENCY.fullmatch(plain)) else plain


def recognise(names: list[str]) -> Format:
    """The format of a file with these columns."""
    keys = set(map(column_key, names))
    return next(each for each in FORMATS if any(set(mark.split()) <= keys for mark in each.marks))


def _named_by_user(path: Path, names: list[str], mapped: Mapping[str, str]) -> dict[str, list[str]]:
    columns = {}
    for field, name in mapped.items():
        if field not in FIELDS:
            raise ValueError(f"there is no field {field!r} to give a column for: choose from {', '.join(FIELDS)}")
        columns[field] = [name] if name in names else [each for each in names if key(each) == key(name)]
        if len(columns[field]) != 1:
            raise ValueError(f"{path} has no single column {name!r}; its columns are {', '.join(names)}")
    return columns


def _require_enough(path: Path, names: list[str], layout: Layout) -> None:
    found, listed = layout.columns.keys(), f"its columns are {', '.join(names)}"
    has_estimate = bool({"beta", "odds_ratio"} & found)
    if "effect_weight" in map(column_key, names) and not has_estimate:
        raise ValueError(f"{path} holds a polygenic score's weights, not the results of a GWAS: use plink2 --score")
    if "effect_allele" not in found and "other_allele" in found:
        options = " or ".join(f"--column effect_allele={name}" for name in layout.columns["other_allele"][:2])
        raise ValueError(
            f"the header of {path} leaves the effect allele in doubt, since programs differ on these names: "
            f"see the study's description, and give {options}"
        )
    needs = {
        "the effect allele": "effect_allele" in found,
        "the other allele": "other_allele" in found or not layout.format.lists_other_allele,
        "an effect with its standard error or p-value, or a z-score": "z" in found
        or (has_estimate and bool({"se", "p"} & found)),
        "a variant ID, or a chromosome and position": "id" in found or {"chromosome", "position"} <= found,
    }
    if lacking := [what for what, is_met in needs.items() if not is_met]:
        raise ValueError(
            f"{path} has no column for {lacking[0]}; {listed}. If one of them holds it, give --column FIELD=NAME"
        )


def lay_out(path: Path, names: list[str], kind: Format, mapped: Mapping[str, str]) -> Layout:
    """Assign a file's columns to fields, or say what it lacks.

    Args:
        path, names, kind: the file, its columns and its format.
        mapped: the user's own column for some fields. Such a column serves no other field.
    """
    chosen = _named_by_user(path, names, mapped)
    free = [name for name in names if [name] not in chosen.values()]
    listings = {**COMMON, **_FLAGS, **kind.columns}
    # The user's word on a quantity also rules out the file's other ways of giving it.
    for rivals in (("beta", "odds_ratio"), ("frequency", "other_frequency", "maf"), ("n", "n_effective")):
        if chosen.keys() & rivals:
            listings |= dict.fromkeys(rivals, "")
    if "z" in chosen and not chosen.keys() & {"beta", "odds_ratio", "se"}:
        listings |= dict.fromkeys(("beta", "se"), "")
    columns = {
        field: [name for wanted in listing.split() for name in free if column_key(name) == wanted]
        for field, listing in listings.items()
    }
    columns |= chosen
    columns["other_allele"] = [name for name in columns["other_allele"] if name not in columns["effect_allele"]]
    groups = {"frq_a": "cases", "frq_u": "controls"}
    counts = {groups[found[1]]: float(found[2]) for name in names if (found := _DANER_FREQUENCY.fullmatch(key(name)))}
    layout = Layout(kind, {field: found for field, found in columns.items() if found}, counts)
    _require_enough(path, names, layout)
    return layout
