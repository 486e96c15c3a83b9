"""Which rows of a GWAS to fit: align them, check each file, and drop the doubtful and the unwanted."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from vebjax.genetics import checks
from vebjax.genetics.alignment import aligned_rows
from vebjax.genetics.matching import NOT_IN_PANEL, OTHER_ALLELES
from vebjax.genetics.panel import LEAST_SD, Panel
from vebjax.genetics.stored_ld import StoredLD
from vebjax.genetics.variants import Extract, wanted_ids

_SMALL_SAMPLE, _USUAL_QUANTILE = 0.5, 0.9  # a row goes if its n is under half of what a tenth of the rows exceed
FREQUENCY_GAP = 0.2  # five standard errors or more, in a panel of 80


class Filters(NamedTuple):
    """The user's choice of variants. See `fit_gwas`."""

    extract: Extract = None
    min_maf: float = 0.0
    min_info: float = 0.0
    min_n: float = 0.0


class Screened(NamedTuple):
    """`matched` has every aligned row, with the panel's mean, sd, missing and panel_frequency.

    `reason` has an entry for every row of the GWAS, which is empty if it is to be fitted. Both are indexed by row.
    """

    matched: pd.DataFrame
    reason: pd.Series

    @property
    def is_kept(self) -> np.ndarray:
        """For each row of `matched`."""
        return (self.reason == "").to_numpy()[self.matched.index]

    def without(self, rows: pd.Index, why: str) -> "Screened":
        """With these rows dropped too."""
        reason = self.reason.cat.add_categories(why)
        reason.iloc[rows] = why
        return self._replace(reason=reason)


def _files(sumstats: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
    """Each file's name, and a mask of its usable rows. One faulty file among many would hide in the whole."""
    is_usable = (sumstats["reason"] == "").to_numpy()
    if "file" not in sumstats:
        yield "the GWAS file", is_usable
        return
    for name in sumstats["file"].unique():
        yield name, is_usable & (sumstats["file"] == name).to_numpy()


def _check_files(sumstats: pd.DataFrame, reason: pd.Series, panel: pd.DataFrame, increasing_alleles: bool) -> None:
    columns = sumstats.attrs.get("columns", {})
    effects = next((columns[field] for field in ("beta", "odds_ratio", "z") if field in columns), "NAME")
    is_absent, has_other_alleles = (reason == NOT_IN_PANEL).to_numpy(), (reason == OTHER_ALLELES).to_numpy()
    chromosomes = ["", *panel["chromosome"].unique()]
    for source, rows in _files(sumstats):
        beta, z = (sumstats[name].to_numpy()[rows] for name in ("beta", "z"))
        checks.require_centred(source, beta, z, effects, increasing_alleles)
        # A chromosome that the panel lacks says nothing against the file.
        rows = rows & (sumstats["chromosome"].isin(chromosomes).to_numpy() | ~is_absent)
        found, other_alleles = np.sum(rows & ~is_absent & ~has_other_alleles), np.sum(rows & has_other_alleles)
        checks.require_overlap(source, sumstats.loc[rows, ["chromosome", "position"]], found, other_alleles, panel)


def _frequencies(sumstats: pd.DataFrame, table: pd.DataFrame) -> pd.Series:
    """The effect allele's frequency in the GWAS. A minor allele's is put on the panel's side of a half."""
    frequency, minor = table["frequency"].copy(), table.get("maf", pd.Series(np.nan, table.index)).copy()
    for source, is_own in _files(sumstats):
        rows = is_own[table.index]
        if checks.is_minor_frequency(source, table[rows], sumstats.attrs.get("columns", {})):
            minor[rows], frequency[rows] = frequency[rows], np.nan
    return frequency.fillna(0.5 + np.copysign(minor - 0.5, table["panel_frequency"] - 0.5))


def _unwanted(sumstats: pd.DataFrame, table: pd.DataFrame, filters: Filters) -> dict[str, pd.Series]:
    if not 0 <= filters.min_maf <= 0.5:
        raise ValueError(f"the least minor allele frequency must lie between 0 and 0.5, got {filters.min_maf}")
    frequency = table["frequency"].fillna(table["panel_frequency"])
    problems = {
        f"minor allele frequency under {filters.min_maf:g}": np.minimum(frequency, 1 - frequency) < filters.min_maf,
        f"sample size under {filters.min_n:g}": table["n"] < filters.min_n,
    }
    if filters.min_info:
        if "info" not in table or sumstats["info"].isna().all():
            raise ValueError(
                "the GWAS has no imputation scores to filter by: name their column with --column info=NAME"
            )
        problems[f"INFO under {filters.min_info:g}"] = table["info"] < filters.min_info
    if filters.extract is None:
        return problems
    wanted, own_ids = wanted_ids(filters.extract), sumstats["id"].iloc[table.index].set_axis(table.index)
    is_listed = table["id"].str.lower().isin(wanted) | own_ids.str.lower().isin(wanted)
    return {"not in the list to extract": ~is_listed} | problems


def screen(
    sumstats: pd.DataFrame, panel: Panel | StoredLD, filters: Filters, keep_ambiguous: bool, increasing_alleles: bool
) -> Screened:
    """Give every row its place in the panel, or a reason to go. The arguments are those of `fit_gwas`."""
    table, reason = aligned_rows(sumstats, panel.variants, keep_ambiguous)
    _check_files(sumstats, reason, panel.variants, increasing_alleles)
    calls = panel.describe(table["panel_index"].to_numpy()).set_axis(table.index)
    table = table.assign(**calls, panel_frequency=calls["mean"] / 2)
    table["frequency"] = _frequencies(sumstats, table)
    problems = _unwanted(sumstats, table, filters) | {
        "missing sample size": ~(table["n"] > 2) | np.isinf(table["n"]),
        "sample size under half the usual": table["n"] < _SMALL_SAMPLE * table["n"].quantile(_USUAL_QUANTILE),
        "does not vary in the panel": table["sd"] < LEAST_SD,
        "allele frequency differs from the panel's": abs(table["frequency"] - table["panel_frequency"]) > FREQUENCY_GAP,
    }
    screened = Screened(table, reason)
    for why, is_affected in problems.items():
        screened = screened.without(table.index[is_affected & screened.is_kept], why)
    if not screened.is_kept.any():
        raise ValueError(f"no variant is left to fit ({checks.list_counts(checks.count_reasons(screened.reason))})")
    return screened
