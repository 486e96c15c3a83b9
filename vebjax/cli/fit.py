from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer

import vebjax as vb
from vebjax.cli import inputs, options
from vebjax.cli.outputs import check_prefix, describe, write_outputs
from vebjax.data.tables import Table, key, read_table
from vebjax.genetics.gwas import VARIANT_COLUMNS, variant_metadata
from vebjax.genetics.panel import Panel


def _predictors(table: Table, used: list[str], rows: np.ndarray) -> tuple[pd.DataFrame, list[str]]:
    labels = inputs.id_columns(table, used)
    columns = [column for column in table.cells if column not in used + labels]
    if not columns:
        raise ValueError(f"{table.path} has no columns left to use as predictors")
    kept = Table(table.path, table.cells[rows], table.separator)
    try:
        return pd.DataFrame(kept.numbers(columns, allow_missing=False), columns=columns), labels
    except ValueError as error:
        raise ValueError(f"{error}; mend it, or name the column in --ignore or --covariates") from None


def fit(
    data: Annotated[Path, typer.Argument(metavar="TABLE", help="A delimited table, or the prefix of PLINK files.")],
    response: Annotated[str, typer.Option(help="The column to explain.")],
    out: options.Out,
    covariates: Annotated[str, typer.Option(help="Columns to fit without shrinkage, separated by commas.")] = "",
    ignore: Annotated[str, typer.Option(help="Columns to leave out, separated by commas.")] = "",
    pheno: Annotated[Path | None, typer.Option(help="With PLINK input: phenotypes, joined by IID.")] = None,
    covar: options.CovariateFile = None,
    prior: options.Family = "SpikeSlab",
    method: options.Method = "auto",
    standardize: Annotated[bool, typer.Option(help="Let the prior describe unit-variance columns.")] = False,
    prevalence: options.Prevalence = None,
    seed: options.Seed = 0,
    max_sweeps: options.Sweeps = None,
    plots: options.Plots = True,
) -> None:
    """Fit a table of predictors, or PLINK genotypes."""
    family = options.family(prior)
    check_prefix(out)
    panel = Panel(data) if inputs.is_plink(data) else None
    if (panel is None) != (pheno is None) or (covar and panel is None):
        raise ValueError("PLINK input needs --pheno, and only PLINK input takes --pheno or --covar")
    if panel is not None and pheno is not None:
        table = inputs.table_for_samples(pheno, panel.samples)
        extra = inputs.table_for_samples(covar, panel.samples) if covar else table
    else:
        table = extra = read_table(data, lambda names: key(response) in names, f"a column named {response!r}")
    response, unshrunk = table.find(response), [extra.find(name) for name in options.names(covariates)]
    if covar and not unshrunk:
        unshrunk = [
            column for column in extra.cells if key(column) not in inputs.ID_NAMES and key(column) != key(response)
        ]
    levels = inputs.covariate_levels(extra, unshrunk)
    y, Z = table.numbers([response])[:, 0], inputs.covariate_matrix(extra, levels)
    rows = ~np.isnan(y) & ~np.isnan(Z).any(axis=1)
    if not rows.any():
        raise ValueError(f"no row has both {response!r} and every covariate")
    values, notes = (
        np.unique(y[rows]),
        [f"{np.sum(~rows)} rows lack the response or a covariate, and were left out."] * (not rows.all()),
    )
    if prevalence is not None and len(values) != 2:
        raise ValueError(f"--prevalence is for a binary trait, but {response!r} takes {len(values)} values")
    liability = None if prevalence is None else (prevalence, float(np.mean(y[rows] == values[1])))
    metadata = {
        "response": response,
        "rows_left_out": int(np.sum(~rows)),
        "binary": len(values) == 2,
        "covariates": levels,
    }
    notes += ["The response is binary, and is fitted on the observed scale."] * (len(values) == 2)
    if panel is None:
        X, labels = _predictors(table, [response, *unshrunk, *map(table.find, options.names(ignore))], rows)
        notes += [f"Taken as row labels, not predictors: {', '.join(map(repr, labels))}."] * bool(labels)
    else:
        counts, missing = panel.genotypes(samples=rows)
        X = pd.DataFrame(counts, columns=panel.variants["id"], copy=False)
        metadata |= variant_metadata(panel.variants, counts.mean(axis=0)) | {"missing_calls": int(missing.sum())}
        notes.append(
            f"Coefficients are per copy of the effect allele. {missing.sum()} missing calls took their variant's mean."
        )

    result = vb.fit(
        X,
        y[rows],
        family,
        method=method,
        covariates=Z[rows] if Z.size else None,
        standardize=standardize,
        seed=seed,
        max_sweeps=max_sweeps,
    )
    result.notes, result.metadata = notes, metadata
    coefficients = result.to_frame(0.95).reset_index()
    weights = None if panel is None else panel.variants[VARIANT_COLUMNS].assign(coef=result.coef)
    if weights is not None:
        coefficients = coefficients.join(weights[VARIANT_COLUMNS[1:]])
    summary = describe(result, "variance_explained" if panel is None else "heritability", liability)
    write_outputs(out, result, summary, {"coefficients": coefficients}, weights, plots)
