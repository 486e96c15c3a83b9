"""The files that `fit` and `sumstats` write."""

import importlib.util
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vebjax.data.files import replacing
from vebjax.data.tables import write_table
from vebjax.fitting.result import Fit
from vebjax.fitting.summary import liability_factor


def check_prefix(prefix: Path) -> None:
    """Before the fit, so that its time is not lost."""
    if prefix.is_dir():
        raise ValueError(f"--out is the start of the files' names, but {prefix} is a folder: try {prefix / 'result'}")
    prefix.parent.mkdir(parents=True, exist_ok=True)


def _plain(value: Any) -> Any:
    """For strict JSON, which has no infinity."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def describe(fit: Fit, share_name: str, liability: tuple[float, float] | None) -> dict:
    """The contents of PREFIX.summary.json. `liability` is a binary trait's prevalence and share of cases."""
    intervals, (share, *ends) = fit.conf_int(), fit.variance_explained()
    summary = {
        "method": fit.method,
        "converged": fit.converged,
        "has_signal": fit.has_signal,
        "n": fit.layout.n,
        "p": int(np.sum(~fit.constant)),
        "prior": {"family": fit.prior.name, **fit.prior.parameters()},
        "prior_stderr": fit.stderr,
        "prior_interval": intervals,
        "sigma2": fit.sigma2,
        "intercept": fit.intercept,
        "log_likelihood": fit.log_likelihood,
        share_name: share,
        f"{share_name}_interval": ends,
    }
    fit.notes.append(
        f"{share_name.replace('_', ' ').capitalize()}: {share:.4g} (95% interval {ends[0]:.4g} to {ends[1]:.4g})."
    )
    if "null_weight" in intervals:
        low, high = 1 - np.array(intervals["null_weight"][::-1])
        summary |= {"nonzero_share": 1 - summary["prior"]["null_weight"], "nonzero_share_interval": [low, high]}
        fit.notes.append(f"Non-zero share: {summary['nonzero_share']:.4g} (95% interval {low:.4g} to {high:.4g}).")
    if liability is not None:
        factor = liability_factor(*liability)
        summary |= {
            "heritability_liability": factor * share,
            "heritability_liability_interval": factor * np.array(ends),
        }
        fit.notes.append(f"Heritability on the liability scale: {factor * share:.4g}.")
    facts = {name: value for name, value in fit.metadata.items() if not isinstance(value, dict)}
    return _plain(summary | facts | {"notes": fit.notes})


def write_outputs(
    prefix: Path, fit: Fit, summary: dict, tables: dict[str, pd.DataFrame], weights: pd.DataFrame | None, plots: bool
) -> None:
    """Every file appears, or none does."""
    writers: dict[str, Any] = {
        f"{name}.tsv": lambda path, table=table: write_table(table, path) for name, table in tables.items()
    }
    writers["summary.json"] = lambda path: path.write_text(json.dumps(summary, indent=2, allow_nan=False) + "\n")
    writers["fit.npz"] = fit.save
    if weights is not None:
        # PLINK reads this, and must find each ID exactly as it is.
        columns = weights[["id", "effect_allele", "coef"]]
        writers["weights.txt"] = lambda path: columns.to_csv(path, sep="\t", index=False, float_format="%.8g")
    if plots and importlib.util.find_spec("matplotlib"):
        import matplotlib

        matplotlib.use("agg")
        writers["png"] = lambda path: fit.plot().savefig(path, dpi=100)
    paths = [Path(f"{prefix}.{suffix}") for suffix in writers]
    with replacing(*paths) as drafts:
        for write, draft in zip(writers.values(), drafts, strict=True):
            write(draft)
    print(fit.summary(), "\n\nWrote " + ", ".join(map(str, paths)))
