from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
import typer

import vebjax as vb
from vebjax.cli import inputs, options
from vebjax.cli.outputs import check_prefix, describe, write_outputs
from vebjax.genetics import phenotypes
from vebjax.genetics.panel import Panel
from vebjax.genetics.screening import wanted_ids
from vebjax.genetics.variants import VARIANT_COLUMNS, variant_metadata, variant_names
from vebjax.io.headers import key
from vebjax.io.tables import Table, read_table
from vebjax.priors.families import FAMILIES

_LISTED = 20  # predictors named in the summary
Names = list[str] | None


class _Study(NamedTuple):
    """The response, with NaN where it is missing, and the table that holds the covariates."""

    response: str
    y: np.ndarray
    table: Table
    covariates: list[str]
    notes: list[str]


class _Predictors(NamedTuple):
    X: pd.DataFrame
    notes: list[str]
    metadata: dict


def _table_study(path: Path, response: str | None, covariates: list[str]) -> _Study:
    if response is None:
        raise ValueError("a table needs --response, the column to explain")
    table = read_table(path, lambda names: key(response) in names, f"a column named {response!r}")
    column = table.find(response)
    return _Study(column, table.finite_number(column), table, list(map(table.find, covariates)), [])


def _plink_study(traits: Table, extra: Table, response: str | None, covariates: list[str], keep_zeros: bool) -> _Study:
    column = phenotypes.choose_trait(traits, response)
    y, notes = phenotypes.read_trait(traits, column, keep_zeros)
    if len(np.unique(y[~np.isnan(y)])) < 2:
        raise ValueError(
            f"{column!r} in {traits.path} is missing or the same for every sample: give another with --pheno"
        )
    columns = [found for found in map(extra.find, covariates) if key(found) != key(column)]
    return _Study(column, y, phenotypes.without_missing_codes(extra, columns), columns, notes)


def _table_predictors(table: Table, used: list[str]) -> _Predictors:
    labels = inputs.id_columns(table, used)
    taken = {*used, *labels}
    columns = [column for column in table.columns if column not in taken]
    if not columns:
        raise ValueError(f"{table.path} has no columns left to use as predictors")
    try:
        X = pd.DataFrame(table.numbers(columns, allow_missing=False), columns=columns)
    except ValueError as error:
        raise ValueError(f"{error}; mend it, or name the column in --ignore or --covariates") from None
    rest = f" and {len(columns) - _LISTED} more" * (len(columns) > _LISTED)
    notes = [f"Predictors: {', '.join(columns[:_LISTED])}{rest}."]
    if labels:
        notes.append(f"Taken as row labels, not predictors, as each looks like an ID: {', '.join(map(repr, labels))}.")
    if inputs.looks_like_id(table, columns[0]):
        notes.append(f"The predictor {columns[0]!r} looks like an ID: if it is one, name it in --ignore.")
    return _Predictors(X, notes, {})


def _genotype_predictors(panel: Panel, samples: np.ndarray, extract: Path | None, min_maf: float) -> _Predictors:
    rows = np.arange(len(panel.variants))
    if extract is not None:
        rows = rows[panel.variants["id"].str.lower().isin(wanted_ids(extract))]
    if min_maf:
        frequency = panel.describe(rows, samples)["mean"] / 2
        rows = rows[np.minimum(frequency, 1 - frequency) >= min_maf]
    if not len(rows):
        raise ValueError("--extract and --min-maf leave no variant to fit")
    counts, missing = panel.genotypes(rows, samples)
    X = pd.DataFrame(counts, columns=variant_names(panel.variants, rows), copy=False)
    notes = [
        f"Coefficients are per copy of the effect allele. {missing.sum()} missing calls took their variant's mean."
    ]
    if len(rows) < len(panel.variants):
        notes.append(f"{len(rows)} of {len(panel.variants)} variants were kept.")
    metadata = variant_metadata(panel.variants.iloc[rows], counts.mean(axis=0)) | {"missing_calls": int(missing.sum())}
    return _Predictors(X, notes, metadata)


def _complete_rows(study: _Study, factors: list[str]) -> np.ndarray:
    """The places of the rows that have the response and every covariate."""
    Z = inputs.covariate_matrix(study.table, inputs.covariate_levels(study.table, study.covariates, factors))
    rows = np.flatnonzero(~np.isnan(study.y) & Z.notna().all(axis=1))
    if not len(rows):
        raise ValueError(f"no row has both {study.response!r} and every covariate")
    return rows


def fit(
    data: options.Data,
    out: options.Out,
    response: Annotated[
        str | None, typer.Option(help="The column to explain. With PLINK input, by default the only phenotype.")
    ] = None,
    covariates: Annotated[Names, typer.Option(help="Columns to fit without shrinkage, separated by commas.")] = None,
    factors: Annotated[Names, typer.Option(help="Covariates whose numbers are categories, such as herds.")] = None,
    ignore: Annotated[Names, typer.Option(help="Columns to leave out, separated by commas.")] = None,
    pheno: Annotated[Path | None, typer.Option(help="With PLINK input: phenotypes, in place of the .fam's.")] = None,
    covar: options.CovariateFile = None,
    keep_zeros: options.KeepZeros = False,
    extract: options.Extract = None,
    min_maf: options.MinMaf = 0.0,
    prior: Annotated[
        str | None, typer.Option(help=f"One of {', '.join(FAMILIES)}. By default a spike-and-slab that adapts.")
    ] = None,
    method: options.Method = "auto",
    standardize: Annotated[
        bool | None,
        typer.Option(help="Let the prior describe unit-variance columns, or not. By default it is learned."),
    ] = None,
    prevalence: options.Prevalence = None,
    seed: options.Seed = 0,
    max_sweeps: options.Sweeps = None,
    plots: options.Plots = True,
) -> None:
    """Fit a table of predictors, or PLINK genotypes."""
    family = None if prior is None else options.family(prior)
    check_prefix(out)
    named, categorical, ignored = map(options.names, (covariates, factors, ignore))
    if (panel := inputs.open_genotypes(data)) is None:
        if pheno or covar or keep_zeros or extract or min_maf:
            raise ValueError(f"--pheno, --covar, --1, --extract and --min-maf need PLINK files, and {data[0]} is none")
        study = _table_study(data[0], response, named + categorical)
    else:
        traits, extra = inputs.sample_tables(panel, pheno, covar)
        if covar and not named:
            left_out = {*inputs.ID_NAMES, *map(key, map(extra.find, ignored))}
            named = [column for column in phenotypes.value_columns(extra) if key(column) not in left_out]
        study = _plink_study(traits, extra, response, named + categorical, keep_zeros)

    categorical = list(map(study.table.find, categorical))
    rows = _complete_rows(study, categorical)
    table, y = study.table.take(rows), study.y[rows]
    levels = inputs.covariate_levels(table, study.covariates, categorical)
    Z, values = inputs.covariate_matrix(table, levels), np.unique(y)
    if prevalence is not None and len(values) != 2:
        raise ValueError(f"--prevalence is for a binary trait, but {study.response!r} takes {len(values)} values")
    liability = None if prevalence is None else (prevalence, float(np.mean(y == values[1])))
    if liability is not None:
        vb.liability_factor(*liability)  # to refuse a bad value before the fit
    if panel is None:
        predictors = _table_predictors(table, [study.response, *study.covariates, *map(table.find, ignored)])
    else:
        predictors = _genotype_predictors(panel, rows, extract, min_maf)

    result = vb.fit(
        predictors.X,
        y,
        family,
        method=method,
        covariates=Z if Z.size else None,
        standardize="auto" if standardize is None else standardize,
        seed=seed,
        max_sweeps=max_sweeps,
    )
    lacking, is_binary = len(study.y) - len(rows), len(values) == 2
    result.notes += study.notes + [f"{lacking} rows lack the response or a covariate, and were left out."] * (
        lacking > 0
    )
    result.notes += ["The response is binary, and is fitted on the observed scale."] * is_binary + predictors.notes
    result.notes += [f"Each {name} is compared with {found[0]!r}." for name, found in levels.items() if found]
    result.metadata |= {"response": study.response, "rows_left_out": lacking, "binary": is_binary, "covariates": levels}
    result.metadata |= predictors.metadata
    coefficients = result.to_frame(0.95).reset_index()
    if panel is not None:
        coefficients = coefficients.join(pd.DataFrame(result.metadata["variants"])[VARIANT_COLUMNS[1:]])
    summary = describe(result, "variance_explained" if panel is None else "heritability", liability)
    write_outputs(out, result, summary, {"coefficients": coefficients}, plots)
