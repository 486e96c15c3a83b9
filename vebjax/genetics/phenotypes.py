"""Phenotypes and covariates, which mean here what they mean to plink2."""

from pathlib import Path

import numpy as np
import pandas as pd

from vebjax.genetics.plink import NO_FAMILY, read_sample_table
from vebjax.io.headers import key
from vebjax.io.tables import Table

_MISSING_NUMBER, _MISSING_CATEGORY, _UNKNOWN_SEX = -9, "NONE", "0"
_ID_COLUMNS = {"", "fid", "iid", "sid", "pat", "mat"}


def _join_columns(table: Table, samples: pd.DataFrame) -> list[str]:
    """FID and IID, unless one side has no families."""
    if table.has("FID") and (samples["FID"] != NO_FAMILY).any():
        return ["FID", "IID"]
    if samples["IID"].is_unique:
        return ["IID"]
    raise ValueError(f"the genotypes repeat an IID, so {table.path} and they need an FID to tell those samples apart")


def table_for_samples(path: Path, samples: pd.DataFrame, stem: str) -> Table:
    """A phenotype or covariate file, with one row for each sample, in order. Rows that it lacks are empty.

    Args:
        path: the file. Without a header its columns are FID, IID, STEM1, STEM2 and so on.
        samples: `Panel.samples`.
        stem: PHENO or COVAR.
    """
    table = read_sample_table(path, ["FID", "IID"], stem)
    shared = _join_columns(table, samples)
    wanted = pd.MultiIndex.from_frame(samples[shared])
    listed = pd.MultiIndex.from_arrays([table.text(table.find(name)) for name in shared])
    if wanted.has_duplicates:
        raise ValueError(f"the genotypes list the sample {' '.join(wanted[wanted.duplicated()][0])} twice")
    rows = np.flatnonzero(listed.isin(wanted))
    if not len(rows):
        raise ValueError(
            f"no sample of {path} is in the genotypes, by {' and '.join(shared)}: "
            f"its first is {' '.join(listed[0])!r}, and theirs is {' '.join(wanted[0])!r}"
            + ". A header must name an IID column"
            * bool(table.lines[0] == 1)
        )
    if (repeats := listed[rows].duplicated()).any():
        raise ValueError(f"{path}, line {table.lines[rows[repeats][0]]}: the sample is listed twice")
    return table.take(np.append(rows, -1)[listed[rows].get_indexer(wanted)])


def value_columns(table: Table) -> list[str]:
    """The columns that do not identify samples."""
    return [column for column in table.columns if key(column) not in _ID_COLUMNS]


def without_missing_codes(table: Table, columns: list[str]) -> Table:
    """With an empty cell for −9 and for NONE in these columns, and for the unknown sex of a .fam or .psam file."""
    blanked = {}
    for column in columns:
        text = table.text(column)
        is_missing = (table.readable_number(column) == _MISSING_NUMBER) | (text == _MISSING_CATEGORY)
        if key(column) == "sex" and table.path.suffix in (".fam", ".psam"):
            is_missing |= text == _UNKNOWN_SEX
        blanked[column] = text.mask(is_missing, "")
    return table.with_text(blanked)


def choose_trait(table: Table, name: str | None) -> str:
    """The column of that name, or with no name the table's only phenotype."""
    if name is not None:
        return table.find(name)
    traits = [column for column in value_columns(table) if key(column) != "sex"]
    if len(traits) != 1:
        found = f"several phenotypes ({', '.join(traits[:12])})" if traits else "no phenotype"
        raise ValueError(f"{table.path} has {found}: give {'--response' if traits else '--pheno'}")
    return traits[0]


def read_trait(table: Table, column: str, keep_zeros: bool = False) -> tuple[np.ndarray, list[str]]:
    """A phenotype with NaN where it is missing, and notes on how it was read.

    Args:
        table, column: where it is.
        keep_zeros: take 0 as a value beside 1 and 2, as plink2 does with --1.
    """
    values = without_missing_codes(table, [column]).finite_number(column)
    seen = set(np.unique(values[~np.isnan(values)]))
    if keep_zeros or not {0, 2} <= seen <= {0, 1, 2}:
        return values, []
    note = (
        f"{column!r} takes no values but 0, 1 and 2, so as in PLINK 1 is a control, 2 is a case, and its "
        f"{np.sum(values == 0)} zeros are missing. If 0 is a value, give --1."
    )
    return np.where(values == 0, np.nan, values), [note]
