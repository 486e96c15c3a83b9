from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer

import vebjax as vb
from vebjax.cli import inputs, options
from vebjax.cli.outputs import check_prefix
from vebjax.data.files import replacing
from vebjax.data.tables import Table, key, read_table, write_table
from vebjax.data.validation import warn
from vebjax.genetics.alignment import match_variants
from vebjax.genetics.panel import Panel


def _covariates(fit: vb.Fit, table: Table | None) -> np.ndarray | None:
    levels = fit.metadata.get("covariates") or dict.fromkeys(map(str, fit.layout.covariate_names or ()))
    if not levels:
        return None
    if table is None:
        raise ValueError(f"the fit had the covariates {', '.join(levels)}: give them with --covar")
    Z = inputs.covariate_matrix(table, levels)
    if np.isnan(Z).any():
        raise ValueError(
            f"{table.path} lacks a covariate for row {np.isnan(Z).any(axis=1).argmax() + 1} of those to predict"
        )
    return Z


def _from_table(fit: vb.Fit, path: Path) -> pd.DataFrame:
    if fit.names is None:
        raise ValueError("the fit has no column names to match: fit a DataFrame, or use vebjax fit")
    names = [str(name) for name in fit.names]
    table = read_table(
        path, lambda cells: bool(cells & set(map(key, names))), f"the fitted columns, such as {names[0]!r}"
    )
    columns = [table.find(name) for name in names]
    X, Z = table.numbers(columns, allow_missing=False), _covariates(fit, table)
    result = (
        table.cells[inputs.id_columns(table, columns)].rename(columns={"": "row"}).assign(prediction=fit.predict(X, Z))
    )
    if fit.sigma2 is not None and not isinstance(fit, vb.SummaryFit):
        result["low"], result["high"] = fit.predict_interval(X, covariates=Z)
    return result


def _from_genotypes(fit: vb.Fit, panel: Panel, covar: Path | None) -> pd.DataFrame:
    if "variants" not in fit.metadata:
        raise ValueError("the fit has no alleles, so it cannot score genotypes: give a table")
    variants = pd.DataFrame(fit.metadata["variants"]).assign(chromosome="", position=np.nan)
    match = match_variants(variants, panel.variants, keep_ambiguous=True)
    found = np.flatnonzero(match["reason"] == "")
    if len(found) < len(variants) / 2:
        raise ValueError(f"only {len(found)} of the fit's {len(variants)} variants are in these genotypes")
    if len(found) < len(variants):
        warn(
            f"{len(variants) - len(found)} of {len(variants)} variants are not in these genotypes, and take their mean"
        )
    means, signs = variants["mean"].to_numpy(), match["sign"].to_numpy()
    scores = np.full(len(panel.samples), fit.intercept + means @ fit.coef)
    for chunk in np.array_split(found, len(found) * len(scores) // 2**22 + 1):
        their_means = 1 + signs[chunk] * (means[chunk] - 1)
        counts = panel.genotypes(match["panel_index"].to_numpy()[chunk], means=their_means).counts
        scores += (counts - their_means) @ (signs[chunk] * fit.coef[chunk])
    Z = _covariates(fit, inputs.table_for_samples(covar, panel.samples) if covar else None)
    return panel.samples.assign(prediction=scores if Z is None else scores + Z @ fit.covariate_coef)


def predict(
    saved: Annotated[Path, typer.Argument(metavar="FIT", help="A saved fit, such as PREFIX.fit.npz.")],
    data: Annotated[Path, typer.Argument(metavar="TABLE", help="New rows: a table, or the prefix of PLINK files.")],
    out: options.Out,
    covar: options.CovariateFile = None,
) -> None:
    """Apply a saved fit to new rows, matching columns by name."""
    check_prefix(out)
    fit = vb.load(saved)
    if fit.layout.batched:
        raise ValueError(f"{saved} holds a batch of {fit.layout.count} fits, and predict takes one")
    result = _from_genotypes(fit, Panel(data), covar) if inputs.is_plink(data) else _from_table(fit, data)
    with replacing(path := f"{out}.predictions.tsv") as (draft,):
        write_table(result, draft)
    print(f"Wrote {len(result)} predictions to {path}")
