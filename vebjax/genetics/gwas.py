"""From a GWAS file and a reference panel to an effect-size distribution and polygenic weights."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vebjax.api.checks import PriorLike
from vebjax.api.enrichment import Units
from vebjax.api.summary import Standardize, fit_summary
from vebjax.genetics.alignment import dropped_rows
from vebjax.genetics.annotations import annotations_of, read_annotations
from vebjax.genetics.ld import ld_among
from vebjax.genetics.panel import Panel
from vebjax.genetics.paths import Paths
from vebjax.genetics.sample_sizes import study_size
from vebjax.genetics.screening import Filters, Screened, screen
from vebjax.genetics.stored_ld import StoredLD, is_stored_ld
from vebjax.genetics.sumstats import read_sumstats
from vebjax.genetics.variants import ALLELES, Extract, genome_order, variant_metadata, variant_names
from vebjax.priors.spike_slab import SpikeSlab
from vebjax.results.summary_fit import SummaryFit


class GwasFit(NamedTuple):
    """`variants` has a weight per copy of each effect allele; `dropped` has a reason for every other row."""

    fit: SummaryFit
    variants: pd.DataFrame
    dropped: pd.DataFrame

    def plot(self) -> Any:
        """A matplotlib figure: inclusion probabilities by position, and the GWAS's frequencies against the panel's."""
        from vebjax.genetics.plots import plot_variants

        return plot_variants(self.fit)


def open_reference(panel: Panel | StoredLD | Paths) -> Panel | StoredLD:
    """Genotypes, or the LD that was stored from them if a folder of it is named."""
    if isinstance(panel, Panel | StoredLD):
        return panel
    paths = [panel] if isinstance(panel, str | os.PathLike) else panel
    return StoredLD(paths[0]) if len(paths) == 1 and is_stored_ld(Path(paths[0])) else Panel(paths)


def _standard_errors(table: pd.DataFrame, from_z: bool) -> pd.Series:
    """Those of a trait with unit variance, or the file's. A row that lacks one gets that implied by the others."""
    standardized = 1 / (table["sd"] * np.sqrt(table["n"] - 2 + table["z"] ** 2))
    return standardized if from_z else table["se"].fillna(standardized * (table["se"] / standardized).median())


def _frequency_metadata(screened: Screened) -> dict:
    """For the plot, which shows the dropped variants too."""
    gwas, panel = (screened.matched[name].to_numpy(np.float32) for name in ("frequency", "panel_frequency"))
    is_known = ~np.isnan(gwas)
    return {"frequencies": {"gwas": gwas[is_known], "panel": panel[is_known], "used": screened.is_kept[is_known]}}


def fit_gwas(
    sumstats: pd.DataFrame | Paths,
    panel: Panel | StoredLD | Paths,
    prior: PriorLike = SpikeSlab,
    *,
    n: float | None = None,
    n_effective: float | None = None,
    case_fraction: float | None = None,
    annotations: pd.DataFrame | Paths | None = None,
    standardize: Standardize = "auto",
    binary: bool = False,
    columns: Mapping[str, str] | None = None,
    keep_ambiguous: bool = False,
    increasing_alleles: bool = False,
    extract: Extract = None,
    min_maf: float = 0.0,
    min_info: float = 0.0,
    min_n: float = 0.0,
    block_size: int = 1000,
    cache: str | os.PathLike | None = None,
    **options: Any,
) -> GwasFit:
    """Read, align, check, filter and fit. A file that does not make sense is refused, with the likely cause.

    Args:
        sumstats, panel: each a path, a list of paths or a pattern; or the result of `read_sumstats`, and a `Panel`
            or a `StoredLD`, or its folder.
        prior: one for all the variants, as in `vb.fit`.
        n, n_effective: the total or the effective sample size, in place of the file's.
        case_fraction: the share of cases, in place of the file's. `fit.metadata` keeps the one that was used.
        annotations: a table or files with a row for each variant, found by ID or position, and a column for each
            annotation. `fit.enrichment()` says what they do to the prior.
        standardize: the prior is on effects per standardised genotype, or with False per allele. "auto" starts from
            the first, and learns the dependence on frequency if there clearly is one.
        binary: fit on the observed scale, from the z-scores. Odds ratios and counts of cases imply it.
        columns: the file's own column for some fields, as in `read_sumstats`.
        keep_ambiguous: trust the strand of A/T and C/G variants.
        increasing_alleles: each effect allele is the one that raises the trait, so that no effect is negative.
        extract: the IDs of the only variants to fit, or a file of them.
        min_maf, min_info, min_n: the least minor allele frequency, imputation score and sample size to keep.
        block_size, cache: the most variants in an LD block, and a folder for the blocks.
        options: for `vb.fit_summary`.
    """
    if not isinstance(sumstats, pd.DataFrame):
        sumstats = read_sumstats(sumstats, columns)
    elif columns:
        raise ValueError("columns= applies to a file: give it to read_sumstats")
    panel = open_reference(panel)
    annotations = None if annotations is None else read_annotations(annotations)
    size = study_size(sumstats, n, n_effective, case_fraction)
    binary = binary or sumstats.attrs.get("binary", False) or case_fraction is not None or n_effective is not None
    filters = Filters(extract, min_maf, min_info, min_n)
    screened = screen(sumstats.assign(n=size.n), panel, filters, keep_ambiguous, increasing_alleles)
    table = screened.matched[screened.is_kept]
    table = table.iloc[genome_order(table)]

    rows = table["panel_index"].to_numpy()
    features, annotation_notes = (None, []) if annotations is None else annotations_of(table, annotations)
    if isinstance(panel, StoredLD):
        ld = ld_among(panel, rows, cache, options.get("progress"))
    else:
        ld = panel.ld_blocks(rows, block_size, cache, options.get("progress"))
    from_z = binary or table["se"].isna().all()
    se = _standard_errors(table, from_z).to_numpy()
    beta = pd.Series(table["z"].to_numpy() * se, variant_names(panel.variants, rows))
    features = None if features is None else features.set_axis(beta.index)
    units = Units(1.0, is_learned=True) if standardize == "auto" else standardize
    fit = fit_summary(beta, se, table["n"].to_numpy(), ld, prior, annotations=features, standardize=units, **options)
    screened = screened.without(table.index[fit.set_aside], "z-score contradicts the LD")

    scale = "standard deviations of the trait" if from_z else "the units of the file's effects"
    scale += ", on the observed (0/1) scale of a binary trait" * binary
    fit.metadata |= variant_metadata(table, table["mean"]) | _frequency_metadata(screened)
    fit.metadata |= {"scale": scale, "binary": bool(binary), "missing_calls": int(table["missing"].sum())}
    fit.metadata |= {"case_fraction": size.case_fraction} if binary else {}
    fit.notes += [*sumstats.attrs.get("layouts", []), *size.notes, *annotation_notes]
    fit.notes.append(f"Coefficients are per copy of the effect allele, in {scale}.")
    fit.notes.append(f"{fit.metadata['missing_calls']} missing genotype calls in the panel took their variant's mean.")
    weights = table[["id", *ALLELES]].assign(**fit.columns(), **table[["chromosome", "position"]])
    dropped = dropped_rows(sumstats.filter(["id", *ALLELES, "file"]), screened.reason)
    return GwasFit(fit, weights[~fit.set_aside].reset_index(drop=True), dropped.reset_index(drop=True))
