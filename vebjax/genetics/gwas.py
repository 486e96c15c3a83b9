"""From a GWAS file and a reference panel to an effect-size distribution and polygenic weights."""

import os
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vebjax.fitting.entry import PriorLike
from vebjax.fitting.summary import SummaryFit, fit_summary
from vebjax.genetics.alignment import align
from vebjax.genetics.panel import Panel
from vebjax.genetics.sumstats import read_sumstats
from vebjax.priors.spike_slab import SpikeSlab

_SMALL_SAMPLE = 0.5  # of the usual sample size
_FREQUENCY_GAP = 0.2
VARIANT_COLUMNS = ["id", "effect_allele", "other_allele"]


class GwasFit(NamedTuple):
    """`variants` has a weight per copy of each effect allele; `dropped` has a reason for every other row."""

    fit: SummaryFit
    variants: pd.DataFrame
    dropped: pd.DataFrame


def variant_metadata(variants: pd.DataFrame, means: Any) -> dict:
    """What a saved fit needs in order to score other genotypes."""
    return {"variants": {name: variants[name].to_numpy(str) for name in VARIANT_COLUMNS} | {"mean": np.asarray(means)}}


def fit_gwas(
    sumstats: pd.DataFrame | str | os.PathLike,
    panel: Panel | str | os.PathLike,
    prior: PriorLike = SpikeSlab,
    *,
    n: float | None = None,
    standardize: bool = True,
    binary: bool = False,
    keep_ambiguous: bool = False,
    block_size: int = 1000,
    cache: str | os.PathLike | None = None,
    **options: Any,
) -> GwasFit:
    """Read, align, filter and fit. `options` go to `vb.fit_summary`.

    `n` overrides the file's sample sizes. By default effects are i.i.d. per standardised genotype, and with
    `standardize=False` per allele. A binary trait is fitted on the observed scale, from its z-scores.
    """
    sumstats = sumstats if isinstance(sumstats, pd.DataFrame) else read_sumstats(sumstats)
    panel = panel if isinstance(panel, Panel) else Panel(panel)
    binary = binary or sumstats.attrs.get("binary", False)
    if n is None and sumstats["n"].isna().all():
        raise ValueError("the summary statistics have no sample size: give it with n= or --n")
    table, dropped = align(sumstats if n is None else sumstats.assign(n=n), panel.variants, keep_ambiguous)
    if len(table):
        calls = panel.describe(table["panel_index"].to_numpy()).set_axis(table.index)
        # Minor allele frequencies, since files differ on which allele theirs is for.
        gap = abs(abs(table["frequency"] - 0.5) - abs(calls["mean"] / 2 - 0.5))
        problems = {
            "missing sample size": ~(table["n"] > 2),
            "sample size under half the usual": table["n"] < _SMALL_SAMPLE * table["n"].quantile(0.9),
            "does not vary in the panel": calls["sd"] < 1e-9,
            "allele frequency differs from the panel's": gap > _FREQUENCY_GAP,
        }
        table = table.join(calls).assign(reason=np.select(list(problems.values()), list(problems), ""))
        dropped, table = (
            pd.concat([dropped, table.loc[table["reason"] != "", dropped.columns]]),
            table[table["reason"] == ""],
        )
    if table.empty:
        counts = "; ".join(f"{reason}: {count}" for reason, count in dropped["reason"].value_counts().items())
        raise ValueError(f"no variant is left to fit ({counts})")

    table = table.assign(run=pd.factorize(table["chromosome"])[0]).sort_values(["run", "position", "panel_index"])
    ld = panel.ld_blocks(table["panel_index"].to_numpy(), block_size, cache, options.get("progress"))
    from_z = binary or table["se"].isna().all()
    se = 1 / (table["sd"] * np.sqrt(table["n"] - 2 + table["z"] ** 2)) if from_z else table["se"]
    beta = pd.Series((table["z"] * se).to_numpy(), table["id"])
    fit = fit_summary(
        beta,
        se.to_numpy(),
        table["n"].to_numpy(),
        ld,
        prior,
        ld_n=len(panel.samples),
        standardize=standardize,
        **options,
    )

    scale = "standard deviations of the trait" if from_z else "the units of the file's effects"
    scale += ", on the observed (0/1) scale of a binary trait" * binary
    fit.metadata |= variant_metadata(table, table["mean"]) | {
        "scale": scale,
        "binary": bool(binary),
        "missing_calls": int(table["missing"].sum()),
    }
    fit.notes.append(f"Coefficients are per copy of the effect allele, in {scale}.")
    fit.notes.append(f"{fit.metadata['missing_calls']} missing genotype calls in the panel took their variant's mean.")
    contradictory = table[fit.set_aside].assign(reason="z-score contradicts the LD")
    dropped = pd.concat([dropped, contradictory[dropped.columns]]).sort_index()
    weights = table[VARIANT_COLUMNS].assign(**fit.columns(), chromosome=table["chromosome"], position=table["position"])
    listed = [column for column in ("line", *VARIANT_COLUMNS, "reason") if column in dropped]
    return GwasFit(fit, weights[~fit.set_aside].reset_index(drop=True), dropped[listed].reset_index(drop=True))
