"""Count every effect of a GWAS per copy of the panel's first allele."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from vebjax.genetics.matching import REASONS, match_variants
from vebjax.genetics.variants import VARIANT_COLUMNS
from vebjax.io.tables import release_memory

_REPEATED, _CONFLICTING = "repeats another row", "duplicate with different statistics"


class Alignment(NamedTuple):
    """`matched` is in the panel's order, with `panel_index`, and `sign`: −1 where the alleles were swapped.

    `dropped` has every other row, with its `reason`. Both are indexed by the row's place in the GWAS.
    """

    matched: pd.DataFrame
    dropped: pd.DataFrame


def _duplicates(sumstats: pd.DataFrame, rows: np.ndarray, panel_index: np.ndarray, sign: np.ndarray) -> pd.Series:
    """A reason for each of `rows` that must go because it shares its variant with another."""
    rows = rows[np.bincount(panel_index[rows])[panel_index[rows]] > 1]
    shared = sumstats[["z", "se", "n"]].iloc[rows].set_axis(rows)
    shared = shared.assign(z=shared["z"] * sign[rows], variant=panel_index[rows])
    is_repeat = shared.duplicated()
    # Rows that disagree all go, so that the order of the file does not matter.
    conflicts = shared["variant"].isin(shared.loc[~is_repeat & shared.duplicated("variant"), "variant"])
    return pd.Series(np.where(conflicts, _CONFLICTING, _REPEATED), rows)[is_repeat | conflicts]


def aligned_rows(sumstats: pd.DataFrame, panel: pd.DataFrame, keep_ambiguous: bool) -> tuple[pd.DataFrame, pd.Series]:
    """`align`, with a reason for every row in place of the dropped ones. It is empty for those that match."""
    matches = match_variants(sumstats, panel, keep_ambiguous)
    # Reasons are categories, since ten million copies of one sentence would take hundreds of megabytes.
    own_codes, own_reasons = pd.factorize(sumstats["reason"])
    reasons = pd.Index([*REASONS, _REPEATED, _CONFLICTING, *own_reasons]).unique()
    codes = reasons.get_indexer(own_reasons).astype(np.int16)[own_codes]
    codes = np.where(codes == 0, matches.reason, codes)
    duplicates = _duplicates(sumstats, np.flatnonzero(codes == 0), matches.panel_index, matches.sign)
    codes[duplicates.index] = reasons.get_indexer(duplicates)

    table = sumstats.drop(columns="reason").reset_index()
    rows = np.flatnonzero(codes == 0)
    rows = rows[np.argsort(matches.panel_index[rows])]
    panel_index, sign = matches.panel_index[rows].astype(int), matches.sign[rows].astype(int)
    release_memory()
    matched = table.drop(columns=VARIANT_COLUMNS).take(rows)
    matched = matched.assign(
        **{column: panel[column].array.take(panel_index) for column in VARIANT_COLUMNS},
        z=matched["z"] * sign,
        beta=matched["beta"] * sign,
        frequency=matched["frequency"].where(sign > 0, 1 - matched["frequency"]),
        panel_index=panel_index,
        sign=sign,
    )
    return matched[[*table.columns, "panel_index", "sign"]], pd.Series(pd.Categorical.from_codes(codes, reasons))


def dropped_rows(sumstats: pd.DataFrame, reason: pd.Series) -> pd.DataFrame:
    """The rows whose `reason` is not empty, with their line and that reason."""
    release_memory()
    is_dropped = (reason != "").to_numpy()
    table = sumstats.reset_index().assign(reason=reason.where(is_dropped).cat.remove_unused_categories())
    # Column by column, since a frame selects rows through whole copies of its text.
    columns = {name: table[name].array[is_dropped] for name in table}
    return pd.DataFrame(columns, np.flatnonzero(is_dropped).astype(np.int32), copy=False)


def align(sumstats: pd.DataFrame, panel: pd.DataFrame, keep_ambiguous: bool = False) -> Alignment:
    """Match by position and alleles, with the ID as a help.

    Args:
        sumstats: from `read_sumstats`.
        panel: `Panel.variants`.
        keep_ambiguous: keep A/T and C/G variants, which read the same on both strands, if the strands agree.
    """
    matched, reason = aligned_rows(sumstats, panel, keep_ambiguous)
    return Alignment(matched, dropped_rows(sumstats, reason))
