"""Match variants to a panel's, and count every effect per copy of the panel's first allele."""

from typing import NamedTuple

import numpy as np
import pandas as pd

_COMPLEMENT = {"A": "T", "C": "G", "G": "C", "T": "A"}


class Alignment(NamedTuple):
    """`matched` is in the panel's order, with `panel_index`, and `sign`: −1 where the alleles were swapped.

    `dropped` has every other row, with its `reason`.
    """

    matched: pd.DataFrame
    dropped: pd.DataFrame


def match_variants(variants: pd.DataFrame, panel: pd.DataFrame, keep_ambiguous: bool = False) -> pd.DataFrame:
    """For each row of `variants`: `panel_index`, `sign`, and a `reason` that is empty where the match holds."""
    alleles = ["effect_allele", "other_allele"]
    theirs = panel[["id", "chromosome", "position", *alleles]].reset_index(drop=True).reset_index(names="panel_index")
    ours = variants.reset_index(drop=True).reset_index(names="row")

    def join(rows: pd.DataFrame, on: list[str]) -> pd.DataFrame:
        return rows[["row", *on, *alleles]].dropna().merge(theirs, on=on, suffixes=("", "_panel"))

    ours["id"], theirs["id"] = ours["id"].str.casefold(), theirs["id"].str.casefold()
    by_id = join(ours[~ours["id"].isin(["", "."])], ["id"])
    theirs["position"] = theirs["position"].astype(float)
    pairs = pd.concat(
        [by_id, join(ours[~ours["row"].isin(by_id["row"])], ["chromosome", "position"])], ignore_index=True
    )
    effect, other, first, second = (pairs[column] for column in (*alleles, "effect_allele_panel", "other_allele_panel"))
    flipped_effect, flipped_other = effect.map(_COMPLEMENT), other.map(_COMPLEMENT)
    orientations = [(effect, other), (other, effect), (flipped_effect, flipped_other), (flipped_other, flipped_effect)]
    fits = [((a == first) & (b == second)).to_numpy(bool) for a, b in orientations]
    pairs["sign"], pairs["rank"] = np.select(fits, [1, -1, 1, -1], 0), np.select(fits, [0, 0, 1, 1], 2)
    ambiguous = (flipped_effect == other) & (not keep_ambiguous)
    pairs["reason"] = np.select(
        [pairs["sign"] == 0, ambiguous], ["alleles differ from the panel's", "strand-ambiguous (A/T or C/G)"], ""
    )
    best = pairs.sort_values(["rank", "panel_index"]).drop_duplicates("row").set_index("row").reindex(ours["row"])
    result = best[["panel_index", "sign", "reason"]].fillna(
        {"panel_index": -1, "sign": 0, "reason": "not in the panel"}
    )
    return result.astype({"panel_index": int, "sign": int}).set_axis(variants.index)


def align(sumstats: pd.DataFrame, panel: pd.DataFrame, keep_ambiguous: bool = False) -> Alignment:
    """Match by ID, or by position where the ID is unknown. `panel` is `Panel.variants`.

    A/T and C/G variants read the same on both strands, so they are dropped unless the strands are known to agree.
    """
    table = sumstats.reset_index()
    match = match_variants(table, panel, keep_ambiguous)
    table = table.assign(
        panel_index=match["panel_index"],
        sign=match["sign"],
        reason=table["reason"].where(table["reason"] != "", match["reason"]),
    )
    usable = table[table["reason"] == ""]
    usable = usable.assign(z=usable["z"] * usable["sign"], beta=usable["beta"] * usable["sign"])
    repeated = usable.duplicated(["panel_index", "z", "se", "n"])
    # Rows that disagree all go, so that the order of the file does not matter.
    conflicting = usable["panel_index"].isin(usable.loc[~repeated & usable.duplicated("panel_index"), "panel_index"])
    table.loc[usable.index[repeated], "reason"] = "repeats another row"
    table.loc[usable.index[conflicting], "reason"] = "duplicate with different statistics"
    matched = usable[~repeated & ~conflicting].sort_values("panel_index").drop(columns="reason")
    matched["frequency"] = matched["frequency"].where(matched["sign"] > 0, 1 - matched["frequency"])
    for column in ("id", "chromosome", "position", "effect_allele", "other_allele"):
        matched[column] = panel[column].to_numpy()[matched["panel_index"]]
    return Alignment(matched, table[table["reason"] != ""].drop(columns=["panel_index", "sign"]))
