"""Row labels and covariates for `fit` and `predict`, from a table or from the files that go with genotypes."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from vebjax.genetics.panel import Panel
from vebjax.genetics.phenotypes import table_for_samples
from vebjax.genetics.plink import holds_genotypes
from vebjax.io.headers import key
from vebjax.io.tables import Table, category_keys

ID_NAMES = {"", "id", "iid", "fid", "index", "unnamed: 0"}
# Such as eid, sample_id and PatientID, but not lipid.
_LIKE_AN_ID = re.compile(r"(?i:(.*[\W_])?e?id|(sample|subject|patient|animal|record|person)id)|.*[a-z]I[dD]")

Levels = dict[str, list[str] | None]


def open_genotypes(paths: list[Path]) -> Panel | None:
    """The genotypes that these paths name, or None if they name one table."""
    is_pattern = "*" in str(paths[0]) and not paths[0].is_file()
    return Panel(paths) if len(paths) > 1 or is_pattern or holds_genotypes(paths[0]) else None


def sample_tables(panel: Panel, pheno: Path | None, covar: Path | None) -> tuple[Table, Table]:
    """Where phenotypes and covariates are looked for. As in plink2, each falls back on the file before it."""
    traits = table_for_samples(pheno, panel.samples, "PHENO") if pheno else panel.sample_table
    return traits, table_for_samples(covar, panel.samples, "COVAR") if covar else traits


def id_columns(table: Table, used: list[str]) -> list[str]:
    """Those named as IDs; and those that differ in every row, if named like an ID or standing first as text."""

    def is_label(column: str) -> bool:
        could_be = _LIKE_AN_ID.fullmatch(column) or (column == table.columns[0] and table.is_text(column))
        return key(column) in ID_NAMES or (bool(could_be) and table.text(column).is_unique)

    taken = set(used)
    return [column for column in table.columns if column not in taken and is_label(column)]


def looks_like_id(table: Table, column: str) -> bool:
    """Distinct whole numbers in the first column may be IDs, or a predictor such as a price."""
    text = table.text(column)
    return column == table.columns[0] and text.is_unique and text.str.fullmatch(r"\d+").all()


def covariate_levels(table: Table, columns: list[str], factors: list[str]) -> Levels:
    """The sorted categories of each covariate that is text or one of `factors`, and None for each other."""
    levels: Levels = dict.fromkeys(columns)
    for column in columns:
        if column in factors or table.is_text(column):
            labels = table.labels(column).loc[lambda text: text != ""]
            spellings = labels.groupby(category_keys(labels)).first()
            numbers = pd.to_numeric(spellings.index, errors="coerce")
            levels[column] = spellings.iloc[np.argsort(numbers, kind="stable")].tolist()
    return levels


def covariate_matrix(table: Table, levels: Levels) -> pd.DataFrame:
    """With an indicator for each category but the first, and NaN where a value is missing."""
    columns = {}
    for name, categories in levels.items():
        column = table.find(name)
        if categories is None:
            try:
                columns[name] = table.finite_number(column)
            except ValueError as error:
                raise ValueError(f"{error}; if the column holds categories, name it in --factors") from None
            continue
        labels = table.labels(column)
        codes = pd.Index(category_keys(pd.Series(categories, dtype="str"))).get_indexer(category_keys(labels))
        if (is_unknown := (codes < 0) & (labels != "")).any():
            raise table.error(int(is_unknown.argmax()), column, "is not a category that the fit saw")
        for code, category in enumerate(categories[1:], 1):
            columns[f"{name}={category}"] = np.where(codes < 0, np.nan, codes == code)
    return pd.DataFrame(columns, pd.RangeIndex(len(table)))
