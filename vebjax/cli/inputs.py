"""Rows of data for `fit` and `predict`, from a table or from PLINK files joined to tables by ID."""

from pathlib import Path

import numpy as np
import pandas as pd

from vebjax.data.tables import MISSING, Table, key, read_table

ID_NAMES = {"", "id", "iid", "fid", "index", "unnamed: 0"}


def is_plink(path: Path) -> bool:
    return path.suffix == ".bed" or (not path.is_file() and Path(f"{path}.bed").is_file())


def id_columns(table: Table, used: list[str]) -> list[str]:
    """Those named like an ID, and a first column of text that is different in every row."""
    first = table.cells.columns[0]
    labels = [first] * (table.cells[first].is_unique and table.is_text(first))
    return [column for column in table.cells if column not in used and (key(column) in ID_NAMES or column in labels)]


def covariate_levels(table: Table, columns: list[str]) -> dict[str, list[str] | None]:
    """The categories of each covariate that is text, and None for each that is a number."""
    return {c: sorted(set(table.cells[c].str.casefold()) - MISSING) if table.is_text(c) else None for c in columns}


def covariate_matrix(table: Table, levels: dict[str, list[str] | None]) -> np.ndarray:
    """With an indicator for each category but the first, and NaN where a value is missing."""
    pieces = [np.zeros((len(table.cells), 0))]
    for name, categories in levels.items():
        column = table.find(name)
        if categories is None:
            pieces.append(table.numbers([column]))
            continue
        text = table.cells[column].str.casefold()
        if (unknown := ~text.isin([*categories, *MISSING])).any():
            raise ValueError(
                f"{table.path}, line {unknown.idxmax()}, column {column!r}: the fit "
                f"saw no category {text[unknown].iloc[0]!r}"
            )
        pieces.append(
            np.where(
                text.isin(MISSING).to_numpy()[:, None],
                np.nan,
                text.to_numpy()[:, None] == np.array(categories[1:], object),
            )
        )
    return np.hstack(pieces)


def table_for_samples(path: Path, samples: pd.DataFrame) -> Table:
    """A phenotype or covariate file, with one row for each sample, in order. Rows that it lacks are missing."""
    table = read_table(path, lambda names: "iid" in names, "an IID column")
    shared = ["IID"]
    if "fid" in map(key, table.cells) and not samples["IID"].is_unique:
        shared = ["FID", "IID"]
    theirs = pd.MultiIndex.from_frame(table.cells[[table.find(name) for name in shared]])
    if theirs.has_duplicates:
        raise ValueError(f"{path}, line {table.cells.index[theirs.duplicated()][0]}: the sample is listed twice")
    if samples.duplicated(shared).any():
        raise ValueError(f"the .fam file repeats an IID, so {path} needs an FID column that tells those samples apart")
    places = theirs.get_indexer(pd.MultiIndex.from_frame(samples[shared].astype(object)))
    if (places < 0).all():
        raise ValueError(f"no IID in {path} is in the .fam file, whose first is {samples['IID'].iloc[0]!r}")
    cells = table.cells.iloc[places].copy()
    cells[(places < 0)[:, None] | cells.isin(["-9", "-9.0"]).to_numpy()] = ""  # −9 is PLINK's code for missing
    return Table(path, cells, table.separator)
