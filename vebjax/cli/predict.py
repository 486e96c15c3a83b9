from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
import typer

import vebjax as vb
from vebjax.cli import inputs, options
from vebjax.cli.outputs import Writers, check_prefix, json_writer, table_writer, write_files
from vebjax.genetics import phenotypes
from vebjax.genetics.panel import Panel
from vebjax.genetics.scores import score
from vebjax.io.headers import key
from vebjax.io.tables import Table, read_table

_LEAST_OBSERVED = 3  # any two points lie on a line


class _Observed(NamedTuple):
    """The outcomes of the predicted rows, with NaN where one is unknown."""

    response: str
    y: np.ndarray


def _levels(fit: vb.Fit) -> inputs.Levels:
    return fit.metadata.get("covariates") or dict.fromkeys(map(str, fit.layout.covariate_names or ()))


def _covariates(fit: vb.Fit, table: Table) -> np.ndarray | None:
    Z = inputs.covariate_matrix(table, _levels(fit))
    if (is_missing := Z.isna().to_numpy()).any():
        row, column = np.argwhere(is_missing)[0]
        raise ValueError(
            f"{table.path} lacks the covariate {Z.columns[column]!r} for row {row + 1} of those to predict"
        )
    return Z.to_numpy() if Z.size else None


def _read_new_rows(fit: vb.Fit, path: Path) -> Table:
    if fit.names is None:
        raise ValueError("the fit has no column names to match: fit a DataFrame, or use vebjax fit")
    keys = {key(str(name)) for name in fit.names}
    return read_table(path, lambda cells: bool(cells & keys), f"the fitted columns, such as {str(fit.names[0])!r}")


def _from_table(fit: vb.Fit, table: Table) -> pd.DataFrame:
    columns = [table.find(str(name)) for name in fit.names or ()]
    X, Z = table.numbers(columns, allow_missing=False), _covariates(fit, table)
    labels = {column or "row": table.text(column) for column in inputs.id_columns(table, columns)}
    result = pd.DataFrame(labels | {"prediction": fit.predict(X, Z)})
    if fit.sigma2 is not None and not isinstance(fit, vb.SummaryFit):
        result["low"], result["high"] = fit.predict_interval(X, covariates=Z)
    return result


def _table_outcomes(table: Table, pheno: Path | None, response: str | None) -> _Observed:
    """From the table itself, or from another that shares its row labels."""
    if response is None:
        raise ValueError("the fit does not name its response: give the observed column with --response")
    if pheno is not None and not pheno.samefile(table.path):
        other = read_table(pheno, lambda names: key(response) in names, f"a column named {response!r}")
        if not (shared := list(filter(other.has, inputs.id_columns(table, [])))):
            raise ValueError(f"{pheno} and {table.path} share no ID column to join their rows by")
        ours, theirs = (pd.MultiIndex.from_arrays([t.text(t.find(name)) for name in shared]) for t in (table, other))
        if theirs.has_duplicates:
            raise ValueError(f"{pheno}, line {other.lines[theirs.duplicated()][0]}: the ID is listed twice")
        table = other.take(theirs.get_indexer(ours))
    return _Observed(table.find(response), table.finite_number(table.find(response)))


def _from_genotypes(fit: vb.Fit, panel: Panel, table: Table) -> pd.DataFrame:
    if lacking := [name for name in _levels(fit) if not table.has(name)]:
        raise ValueError(
            f"the fit had covariates that {table.path} lacks, {', '.join(lacking)}: give them with --covar"
        )
    Z = _covariates(fit, phenotypes.without_missing_codes(table, list(map(table.find, _levels(fit)))))
    return panel.samples.assign(prediction=score(fit, panel) + (0 if Z is None else Z @ fit.covariate_coef))


def accuracy(prediction: np.ndarray, observed: _Observed) -> dict:
    """The squared correlation; and for two outcomes the AUC, with the larger as the case."""
    is_known = ~np.isnan(observed.y)
    y, prediction = observed.y[is_known], prediction[is_known]
    if len(y) < _LEAST_OBSERVED or np.ptp(y) == 0:
        raise ValueError(f"{observed.response!r} is known for {len(y)} of these rows: too few, or all the same")
    correlation = np.corrcoef(prediction, y)[0, 1] if np.ptp(prediction) else 0.0
    result = {"response": observed.response, "n": len(y), "r2": correlation**2, "correlation": correlation}
    if len(np.unique(y)) > 2:
        return result
    # The Mann–Whitney statistic: the chance that a case scores above a control.
    case_ranks = pd.Series(prediction).rank()[y == y.max()]
    cases = len(case_ranks)
    return result | {"cases": cases, "auc": (case_ranks.mean() - (cases + 1) / 2) / (len(y) - cases)}


def _describe(found: dict) -> str:
    if "auc" in found:
        return f"AUC for {found['response']}: {found['auc']:.4f}, on {found['n']} rows with {found['cases']} cases."
    return (
        f"R² for {found['response']}: {found['r2']:.4f} (correlation {found['correlation']:.4f}), on {found['n']} rows."
    )


def predict(
    saved: Annotated[Path, typer.Argument(metavar="FIT", help="A saved fit, such as PREFIX.fit.npz.")],
    data: options.Data,
    out: options.Out,
    covar: options.CovariateFile = None,
    pheno: Annotated[Path | None, typer.Option(help="Observed outcomes, to report R² or AUC.")] = None,
    response: Annotated[
        str | None, typer.Option(help="The column of observed outcomes, in --pheno, the table or the .fam (PHENO1).")
    ] = None,
    keep_zeros: options.KeepZeros = False,
) -> None:
    """Apply a saved fit to new rows, matching columns by name, and variants by position and alleles."""
    check_prefix(out)
    fit = vb.load(saved)
    if fit.layout.batched:
        raise ValueError(f"{saved} holds a batch of {fit.layout.count} fits, and predict takes one")
    fitted, observed = fit.metadata.get("response"), None
    if (panel := inputs.open_genotypes(data)) is None:
        table = _read_new_rows(fit, data[0])
        if pheno or response:
            observed = _table_outcomes(table, pheno, response or fitted)
        result = _from_table(fit, table)
    else:
        traits, extra = inputs.sample_tables(panel, pheno, covar)
        if pheno or response:
            column = phenotypes.choose_trait(traits, response or (fitted if fitted and traits.has(fitted) else None))
            observed = _Observed(column, phenotypes.read_trait(traits, column, keep_zeros)[0])
        result = _from_genotypes(fit, panel, extra)

    writers: Writers = {"predictions.tsv": table_writer(result)}
    found = None if observed is None else accuracy(result["prediction"].to_numpy(), observed)
    if found is not None:
        writers["accuracy.json"] = json_writer(found)
    print(f"Wrote {len(result)} predictions to {write_files(out, writers)[0]}")
    if found is not None:
        print(_describe(found))
