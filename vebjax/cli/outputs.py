"""The files that the subcommands write."""

import contextlib
import importlib.util
import json
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vebjax.genetics.scores import fitted_variants, plink_command, weights_table
from vebjax.genetics.variants import VARIANT_COLUMNS
from vebjax.io.files import replacing, require_writable
from vebjax.io.tables import write_table
from vebjax.results.fit import Fit
from vebjax.results.summary_fit import liability_factor

Writers = dict[str, Callable[[Path], object]]


def check_prefix(prefix: Path) -> None:
    """Before the fit, so that its time is not lost."""
    if prefix.is_dir():
        raise ValueError(f"--out is the start of the files' names, but {prefix} is a folder: try {prefix / 'result'}")
    require_writable(prefix.parent)


@contextlib.contextmanager
def checkpoint_folder(prefix: Path) -> Iterator[Path]:
    """PREFIX.checkpoint. It is removed on success, and after a failure unless it holds something to resume."""
    folder = Path(f"{prefix}.checkpoint")
    try:
        yield folder
        shutil.rmtree(folder)
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()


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
    if is_known := not math.isnan(share):
        label = share_name.replace("_", " ").capitalize()
        fit.notes.append(f"{label}: {share:.4g} (95% interval {ends[0]:.4g} to {ends[1]:.4g}).")
    if (null_weight := fit.prior.sparsity_parameter) in intervals:
        low, high = 1 - np.array(intervals[null_weight][::-1])
        summary |= {"nonzero_share": 1 - summary["prior"][null_weight], "nonzero_share_interval": [low, high]}
        fit.notes.append(f"Non-zero share: {summary['nonzero_share']:.4g} (95% interval {low:.4g} to {high:.4g}).")
    if liability is not None:
        factor = liability_factor(*liability)
        summary |= {
            "heritability_liability": factor * share,
            "heritability_liability_interval": factor * np.array(ends),
        }
        fit.notes += [f"Heritability on the liability scale: {factor * share:.4g}."] * is_known
    facts = {name: value for name, value in fit.metadata.items() if not isinstance(value, dict)}
    return summary | facts | {"notes": fit.notes}


def _credible_sets(fit: Fit) -> pd.DataFrame:
    """One row for each member of each set."""
    sets = fit.credible_sets()
    members = [
        (number, j, found.probability, found.purity) for number, found in enumerate(sets, 1) for j in found.columns
    ]
    table = pd.DataFrame(members, columns=["set", "column", "probability", "purity"])
    columns = table.pop("column").to_numpy(int)
    described = fit.to_frame().reset_index()[["name", "pip", "coef"]]
    if "variants" in fit.metadata:
        described = described.join(fitted_variants(fit)[VARIANT_COLUMNS[1:]])
    return table.join(described.iloc[columns].reset_index(drop=True))


def _plot_writers(fit: Fit) -> Writers:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    from vebjax.genetics.plots import plot_variants

    def save(figure: Any, path: Path) -> None:
        figure.savefig(path, dpi=100)
        pyplot.close(figure)

    writers: Writers = {"png": lambda path: save(fit.plot(), path)}
    if "variants" in fit.metadata:
        writers["variants.png"] = lambda path: save(plot_variants(fit), path)
    return writers


def table_writer(table: pd.DataFrame) -> Callable[[Path], None]:
    return lambda path: write_table(table, path)


def json_writer(contents: dict) -> Callable[[Path], object]:
    return lambda path: path.write_text(json.dumps(_plain(contents), indent=2, allow_nan=False) + "\n")


def write_files(prefix: Path, writers: Writers) -> list[str]:
    """PREFIX.ENDING for each ending. Every file appears, or none does."""
    paths = [f"{prefix}.{ending}" for ending in writers]
    with replacing(*paths) as drafts:
        for write, draft in zip(writers.values(), drafts, strict=True):
            write(draft)
    return paths


def write_outputs(prefix: Path, fit: Fit, summary: dict, tables: dict[str, pd.DataFrame], plots: bool) -> None:
    """Write what every fit gives beside these tables, and print the summary."""
    if np.size(fit.covariate_coef):
        covariates = fit.covariate_frame().reset_index()
        tables, summary = tables | {"covariates": covariates}, summary | {"covariates": covariates.to_dict("records")}
    if fit.pip is not None:
        tables = tables | {"credible_sets": _credible_sets(fit)}
    writers: Writers = {f"{name}.tsv": table_writer(table) for name, table in tables.items()}
    writers |= {"summary.json": json_writer(summary), "fit.npz": fit.save}
    if has_variants := "variants" in fit.metadata:
        # PLINK reads this, and must find each ID exactly as it is.
        writers["weights.txt"] = lambda path: weights_table(fit).to_csv(
            path, sep="\t", index=False, float_format="%.8g"
        )
    if plots and importlib.util.find_spec("matplotlib"):
        writers |= _plot_writers(fit)
    paths = write_files(prefix, writers)
    print(fit.summary(), "\n\nWrote " + ", ".join(paths))
    if has_variants:
        print(f"To score genotypes: vebjax predict, or plink2 {plink_command(fit, Path(f'{prefix}.weights.txt'))}")
