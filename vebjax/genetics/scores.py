"""Polygenic scores: from a fit and new genotypes, or as weights for plink2."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd

from vebjax.genetics.genotypes import Genotypes, variants_of
from vebjax.genetics.panel import Panel
from vebjax.genetics.variants import ALLELES, SITE_TEMPLATE, site_ids
from vebjax.results.fit import Fit
from vebjax.results.summary_fit import SummaryFit

_PLINK_ALLELE_LENGTH = 23  # the longest that plink2 puts in an ID unless told


def fitted_variants(fit: Fit) -> pd.DataFrame:
    """The variant of each coefficient, with the `mean` count of its effect allele. Positions may be unknown."""
    if "variants" not in fit.metadata:
        raise ValueError("the fit has no alleles, so it cannot score genotypes: give a table")
    return variants_of(fit.metadata)


def score(fit: Fit, panel: Panel | Genotypes) -> np.ndarray:
    """The intercept plus each sample's weighted sum of alleles. Missing calls and variants take the fit's means."""
    genotypes = panel if isinstance(panel, Genotypes) else Genotypes(panel)
    return fit.intercept + (genotypes.counts_of(fitted_variants(fit)) @ fit.coef[:, None])[:, 0]


def weights_table(fit: Fit) -> pd.DataFrame:
    """ID, effect allele and weight first, as plink2 --score expects. `site` stands in for a missing or shared ID."""
    variants = fitted_variants(fit).assign(coef=fit.coef)
    table = variants[["id", "effect_allele", "coef", "other_allele", "chromosome", "position"]]
    table = table.assign(id=fit.names, site=site_ids(variants))
    return table[~fit.set_aside] if isinstance(fit, SummaryFit) else table


def plink_command(fit: Fit, weights: Path) -> str:
    """The plink2 options that give the same sum as `score`. They match by site if some IDs cannot serve."""
    variants = fitted_variants(fit)
    path = shlex.quote(str(weights))
    if variants["id"].tolist() == fit.names:
        return f"--score {path} header cols=+scoresums"
    longest = max(_PLINK_ALLELE_LENGTH, *(variants[column].str.len().max() for column in ALLELES))
    renaming = f"--set-all-var-ids '{SITE_TEMPLATE}' --new-id-max-allele-len {longest} missing"
    return f"{renaming} --score {path} 7 2 3 header cols=+scoresums"
