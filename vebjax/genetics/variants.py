"""What identifies a variant: its chromosome, position and alleles, with its ID as a help."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vebjax.io.files import open_text
from vebjax.io.tables import MISSING

ALLELES = ["effect_allele", "other_allele"]
VARIANT_COLUMNS = ["id", *ALLELES, "chromosome", "position"]
PLINK_CHROMOSOMES = {"23": "X", "24": "Y", "26": "MT"}
SITE_TEMPLATE = "@:#:$1:$2"  # makes plink2's --set-all-var-ids give the names of `site_ids`

Extract = str | os.PathLike | Iterable[str] | None


def chromosome_names(values: pd.Series, numbered: Mapping[str, str] = PLINK_CHROMOSOMES) -> pd.Series:
    """One spelling for chr1, 01 and 1.0. `numbered` gives the chromosomes that numbers stand for."""
    codes, spellings = pd.factorize(values, use_na_sentinel=False)
    names = pd.Series(spellings).astype("str").fillna("").str.upper()
    names = names.str.replace(r"^(CHR)?0*([^.]+)(\.0+)?$", r"\2", regex=True).replace({"M": "MT", **numbered})
    return pd.Series(names.array.take(codes), values.index)


def chromosome_order(chromosomes: pd.Series) -> np.ndarray:
    """A rank for each entry: numbers in order, and then names."""
    codes, names = pd.factorize(chromosomes)
    numbers = pd.to_numeric(pd.Series(names), errors="coerce").fillna(np.inf)
    return np.argsort(np.lexsort((np.asarray(names, str), numbers)))[codes]


def genome_order(variants: pd.DataFrame) -> np.ndarray:
    """The places that sort a table by chromosome and position."""
    return np.lexsort((variants["position"], chromosome_order(variants["chromosome"])))


def wanted_ids(extract: str | os.PathLike | Iterable[str]) -> list[str]:
    """IDs in lower case, from a list or from a file of them."""
    if isinstance(extract, str | os.PathLike):
        with open_text(Path(extract)) as file:
            return re.findall(r'[^\s,"]+', file.read().lower())
    return [name.lower() for name in extract]


def site_ids(variants: pd.DataFrame) -> pd.Series:
    """CHROMOSOME:POSITION:ALLELE:ALLELE, with the alleles in alphabetical order."""
    effect, other = (variants[column].replace("0", ".") for column in ALLELES)
    alleles = (effect + ":" + other).where(effect <= other, other + ":" + effect)
    return variants["chromosome"].replace("25", "XY") + ":" + variants["position"].astype("str") + ":" + alleles


def variant_names(variants: pd.DataFrame, rows: np.ndarray) -> pd.Series:
    """For these rows: the ID, or the site where the ID is missing or shared with another of `variants`."""
    ids, chosen = variants["id"], variants.iloc[rows]
    is_unnamed = (ids.isin(MISSING) | ids.duplicated(keep=False)).to_numpy()[rows]
    return chosen["id"].mask(is_unnamed, site_ids(chosen))


def variant_metadata(variants: pd.DataFrame, means: Any) -> dict:
    """What a saved fit needs in order to score other genotypes. `means` are the mean counts of the effect alleles."""
    columns = {name: variants[name].to_numpy(int if name == "position" else str) for name in VARIANT_COLUMNS}
    return {"variants": columns | {"mean": np.asarray(means)}}
