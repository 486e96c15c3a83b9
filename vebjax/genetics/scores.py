"""Polygenic scores: from a fit and new genotypes, or as weights for plink2."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd

from vebjax.genetics.matching import Matches, match_variants
from vebjax.genetics.panel import Panel
from vebjax.genetics.variants import ALLELES, SITE_TEMPLATE, VARIANT_COLUMNS, site_ids
from vebjax.io.validation import warn
from vebjax.results.fit import Fit
from vebjax.results.summary_fit import SummaryFit

_LEAST_FOUND = 0.5  # of the fit's variants; with fewer, the genotypes are more likely the wrong ones than incomplete
_PLINK_ALLELE_LENGTH = 23  # the longest that plink2 puts in an ID unless told


def fitted_variants(fit: Fit) -> pd.DataFrame:
    """The variant of each coefficient, with the `mean` count of its effect allele. Positions may be unknown."""
    if "variants" not in fit.metadata:
        raise ValueError("the fit has no alleles, so it cannot score genotypes: give a table")
    return pd.DataFrame({"chromosome": "", "position": np.nan} | fit.metadata["variants"])


def _locate(variants: pd.DataFrame, panel: pd.DataFrame) -> Matches:
    """One list of variants is matched row by row, which tells apart even those that nothing else does."""
    known = VARIANT_COLUMNS if variants["position"].notna().all() else ["id", *ALLELES]
    if len(variants) == len(panel) and all((variants[column] == panel[column]).all() for column in known):
        ones = np.ones(len(panel), int)
        return Matches(np.arange(len(panel)), ones, 0 * ones, ones > 0)
    return match_variants(variants, panel, keep_ambiguous=True)


def score(fit: Fit, panel: Panel) -> np.ndarray:
    """The intercept plus each sample's weighted sum of alleles. Missing calls and variants take the fit's means."""
    variants = fitted_variants(fit)
    matches = _locate(variants, panel.variants)
    rows = pd.Series(matches.panel_index).where(matches.reason == 0)
    # Variants of the fit that share an ID, and nothing else, cannot all be one variant here.
    found = np.flatnonzero(rows.notna() & (matches.by_position | ~rows.duplicated(keep=False)))
    if len(found) < _LEAST_FOUND * len(variants):
        raise ValueError(
            f"only {len(found)} of the fit's {len(variants)} variants are in these genotypes: "
            "are chromosomes missing, or is it another genome build with other IDs?"
        )
    if lacking := len(variants) - len(found):
        warn(f"{lacking} of {len(variants)} variants are not in these genotypes, and take their mean")
    means = variants["mean"].to_numpy()
    scores = np.full(len(panel.samples), fit.intercept + means @ fit.coef)
    for chunk in panel.chunks(found):
        signs = matches.sign[chunk]
        their_means = 1 + signs * (means[chunk] - 1)
        counts = panel.genotypes(matches.panel_index[chunk], means=their_means).counts
        scores += (counts - their_means) @ (signs * fit.coef[chunk])
    return scores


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
