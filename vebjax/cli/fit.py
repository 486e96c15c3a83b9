import contextlib
import re
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
import typer

import vebjax as vb
from vebjax.cli import inputs, options
from vebjax.cli.outputs import check_prefix, checkpoint_folder, describe, write_outputs
from vebjax.genetics import phenotypes
from vebjax.genetics.genotypes import Genotypes
from vebjax.genetics.variants import VARIANT_COLUMNS, wanted_ids
from vebjax.io.headers import key
from vebjax.io.tables import Table, read_table
from vebjax.priors.families import FAMILIES

_LISTED = 20  # predictors named in the summary
_UNSAFE = re.compile(r"[^\w.+-]")  # in a file's name
Names = list[str] | None


class _Study(NamedTuple):
    """The response, with NaN where it is missing, and the table that holds the covariates."""

    response: str
    y: np.ndarray
    table: Table
    covariates: list[str]
    notes: list[str]


class _Predictors(NamedTuple):
    X: pd.DataFrame | Genotypes
    notes: list[str]


class _Cohort(NamedTuple):
    """Responses that are known for the same rows, and so are fitted together."""

    studies: list[_Study]
    rows: np.ndarray


def _table_studies(path: Path, responses: Names, covariates: list[str]) -> list[_Study]:
    if not (listed := options.names(responses)):
        raise ValueError("a table needs --response, the column to explain")
    assert responses is not None
    first = {key(responses[0]), key(listed[0])}
    table = read_table(path, lambda names: bool(first & set(names)), f"a column named {listed[0]!r}")
    found = list(map(table.find, covariates))
    return [_Study(column, table.finite_number(column), table, found, []) for column in _columns(table, responses)]


def _columns(table: Table, listings: list[str]) -> list[str]:
    """Each listing is one column's name, which may hold a comma, or several names between commas."""
    names = (name for listed in listings for name in ([listed] if table.has(listed) else options.names([listed])))
    return list(dict.fromkeys(map(table.find, names)))


def _plink_study(traits: Table, extra: Table, column: str, covariates: list[str], keep_zeros: bool) -> _Study:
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
    return _Predictors(X, notes)


def _genotype_predictors(genotypes: Genotypes, extract: Path | None, min_maf: float) -> _Predictors:
    count = genotypes.shape[1]
    kept = np.arange(count)
    if extract is not None:
        kept = kept[genotypes.variants["id"].str.lower().isin(wanted_ids(extract))]
    if min_maf and len(kept):
        frequency = genotypes[:, kept].frequencies()
        kept = kept[np.minimum(frequency, 1 - frequency) >= min_maf]
    if not len(kept):
        raise ValueError("--extract and --min-maf leave no variant to fit")
    return _Predictors(genotypes[:, kept], [f"{len(kept)} of {count} variants were kept."] * (len(kept) < count))


def _complete_rows(study: _Study, factors: list[str]) -> np.ndarray:
    """The places of the rows that have the response and every covariate."""
    Z = inputs.covariate_matrix(study.table, inputs.covariate_levels(study.table, study.covariates, factors))
    rows = np.flatnonzero(~np.isnan(study.y) & Z.notna().all(axis=1))
    if not len(rows):
        raise ValueError(f"no row has both {study.response!r} and every covariate")
    return rows


def _cohorts(studies: list[_Study], factors: list[str]) -> list[_Cohort]:
    cohorts: dict[tuple, _Cohort] = {}
    for study in studies:
        rows = _complete_rows(study, factors)
        cohorts.setdefault((rows.tobytes(), *study.covariates), _Cohort([], rows)).studies.append(study)
    return list(cohorts.values())


def _liability(study: _Study, rows: np.ndarray, prevalence: float | None) -> tuple[float, float] | None:
    """The prevalence, and the share of cases."""
    if prevalence is None:
        return None
    if len(values := np.unique(study.y[rows])) != 2:
        raise ValueError(f"--prevalence is for a binary trait, but {study.response!r} takes {len(values)} values")
    liability = prevalence, float(np.mean(study.y[rows] == values[1]))
    vb.liability_factor(*liability)  # to refuse a bad value before the fit
    return liability


def _prefixes(out: Path, responses: list[str]) -> dict[str, Path]:
    """PREFIX for one response, and PREFIX.RESPONSE for each of several."""
    if len(responses) == 1:
        return {responses[0]: out}
    prefixes = {name: Path(f"{out}.{_UNSAFE.sub('_', name)}") for name in responses}
    if len({str(prefix).casefold() for prefix in prefixes.values()}) < len(responses):
        raise ValueError(f"two of the responses {', '.join(responses)} would give their files one name: rename one")
    return prefixes


def _annotate(result: vb.Fit, study: _Study, rows: np.ndarray, predictors: _Predictors, levels: inputs.Levels) -> None:
    lacking, is_binary = len(study.y) - len(rows), len(np.unique(study.y[rows])) == 2
    result.notes += study.notes
    result.notes += [f"{lacking} rows lack the response or a covariate, and were left out."] * (lacking > 0)
    result.notes += ["The response is binary, and is fitted on the observed scale."] * is_binary
    if (missing := result.metadata.get("missing_calls")) is not None:
        result.notes.append(
            f"Coefficients are per copy of the effect allele. {missing} missing calls took their variant's mean."
        )
    result.notes += predictors.notes
    result.notes += [f"Each {name} is compared with {found[0]!r}." for name, found in levels.items() if found]
    result.metadata |= {"response": study.response, "rows_left_out": lacking, "binary": is_binary, "covariates": levels}


def _write(prefix: Path, result: vb.Fit, liability: tuple[float, float] | None, plots: bool) -> None:
    coefficients, has_variants = result.to_frame(0.95).reset_index(), "variants" in result.metadata
    if has_variants:
        coefficients = coefficients.join(pd.DataFrame(result.metadata["variants"])[VARIANT_COLUMNS[1:]])
    summary = describe(result, "heritability" if has_variants else "variance_explained", liability)
    write_outputs(prefix, result, summary, {"coefficients": coefficients}, plots)


def fit(
    data: options.Data,
    out: options.Out,
    response: Annotated[
        Names,
        typer.Option(
            help="The column to explain, or several between commas. With PLINK input, by default the only one."
        ),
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
    progress: Annotated[bool | None, typer.Option(help="Show progress. By default, on a terminal.")] = None,
    checkpoint: Annotated[
        bool, typer.Option(help="Keep a long run's state in PREFIX.checkpoint, so that the same command resumes it.")
    ] = True,
) -> None:
    """Fit a table of predictors, or PLINK genotypes."""
    family = None if prior is None else options.family(prior)
    check_prefix(out)
    named, categorical, ignored = map(options.names, (covariates, factors, ignore))
    if (panel := inputs.open_genotypes(data)) is None:
        if pheno or covar or keep_zeros or extract or min_maf:
            raise ValueError(f"--pheno, --covar, --1, --extract and --min-maf need PLINK files, and {data[0]} is none")
        studies = _table_studies(data[0], response, named + categorical)
    else:
        traits, extra = inputs.sample_tables(panel, pheno, covar)
        if covar and not named:
            left_out = {*inputs.ID_NAMES, *map(key, map(extra.find, ignored))}
            named = [column for column in phenotypes.value_columns(extra) if key(column) not in left_out]
        columns = _columns(traits, response or []) or [phenotypes.choose_trait(traits, None)]
        studies = [_plink_study(traits, extra, column, named + categorical, keep_zeros) for column in columns]

    categorical = list(map(studies[0].table.find, categorical))
    prefixes, cohorts = _prefixes(out, [study.response for study in studies]), _cohorts(studies, categorical)
    liabilities = {study.response: _liability(study, rows, prevalence) for own, rows in cohorts for study in own}
    with checkpoint_folder(out) if checkpoint else contextlib.nullcontext() as folder:
        for own, rows in cohorts:
            table = own[0].table.take(rows)
            levels = inputs.covariate_levels(table, own[0].covariates, categorical)
            Z, Y = inputs.covariate_matrix(table, levels), np.column_stack([study.y[rows] for study in own])
            if panel is None:
                predictors = _table_predictors(table, [*prefixes, *own[0].covariates, *map(table.find, ignored)])
            else:
                predictors = _genotype_predictors(Genotypes(panel)[rows], extract, min_maf)
            batch = vb.fit(
                predictors.X,
                Y,
                family,
                method=method,
                covariates=Z if Z.size else None,
                standardize="auto" if standardize is None else standardize,
                seed=seed,
                max_sweeps=max_sweeps,
                progress=progress,
                checkpoint=folder,
            )
            if (is_unfitted := batch.method == "none").any():
                raise ValueError(f"{own[is_unfitted.argmax()].response!r} is constant, or explained by the covariates")
            for study, result in zip(own, batch.split(), strict=True):
                _annotate(result, study, rows, predictors, levels)
                _write(prefixes[study.response], result, liabilities[study.response], plots)
            del batch, result  # and with them the design, before the next is read
