"""Delimited text files as people save them, read as text so that errors can name the line and the value."""

import csv
import gzip
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

MISSING = {"", "na", "nan", "#na", "n/a", "#n/a", "null", "none", "."}
_SEPARATORS = ("\t", ",", ";", "|", " ")
_HEADER_LINES = 200


def key(name: str) -> str:
    """Column names are matched without regard to case or padding."""
    return name.strip().lstrip("#").casefold()


@dataclass
class Table:
    """`cells` is indexed by line number."""

    path: Path
    cells: pd.DataFrame
    separator: str

    def find(self, name: str) -> str:
        matches = [column for column in self.cells if column == name] or [c for c in self.cells if key(c) == key(name)]
        if len(matches) != 1:
            known = ", ".join(self.cells.columns[:12]) + ", ..." * (self.cells.shape[1] > 12)
            raise ValueError(
                f"{self.path} has {'several columns like' if matches else 'no column'} "
                f"{name!r}; its columns are {known}"
            )
        return matches[0]

    def _parse(self, columns: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The values, and where a cell is neither a number nor missing."""
        text = pd.Series(self.cells[columns].to_numpy().ravel(), dtype=object)
        # A comma is a decimal mark only where that cannot be a thousands mark: with semicolons, and no points in sight.
        if self.separator == ";" and not text.str.contains(r"\.\d").any():
            text = text.str.replace(",", ".")
        values = pd.to_numeric(text, errors="coerce").to_numpy(float, copy=True)
        unread = np.flatnonzero(np.isnan(values))
        words = text.iloc[unread].str.casefold()
        values[unread] = words.map({"true": 1.0, "false": 0.0}).to_numpy(float)
        bad = np.zeros(len(values), bool)
        bad[unread] = ~words.isin(MISSING | {"true", "false"})
        return values.reshape(-1, len(columns)), bad.reshape(-1, len(columns))

    def is_text(self, column: str) -> bool:
        values, bad = self._parse([column])
        return bool(
            bad.any() and np.isnan(values).all() and not self.cells[column].str.fullmatch(r"[-+−$€£\d.,%' ]+").any()
        )

    def numbers(self, columns: list[str], allow_missing: bool = True) -> np.ndarray:
        """(rows, columns), with NaN for missing values."""
        if not columns:
            return np.zeros((len(self.cells), 0))
        values, bad = self._parse(columns)
        if (wrong := bad if allow_missing else ~np.isfinite(values)).any():
            row, column = np.unravel_index(wrong.argmax(), wrong.shape)
            text = self.cells[columns[column]].iloc[row]
            cause = "is not a number" + " (use a point for decimals, and no thousands marks)" * ("," in text)
            cause = cause if bad[row, column] else "is missing or infinite"
            raise ValueError(f"{self.path}, line {self.cells.index[row]}, column {columns[column]!r}: {text!r} {cause}")
        return values


def _split(line: str, separator: str) -> list[str]:
    line = " ".join(line.split()) if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _find_header(lines: list[str], is_header: Callable[[set[str]], bool]) -> tuple[int, str, list[str]] | None:
    """The first line that names the wanted columns and is as wide as the rows below it, unlike a title."""
    found = []
    for number, line in enumerate(lines):
        for separator in _SEPARATORS:
            names = _split(line, separator)
            if sum(map(bool, names)) > 1 and is_header(set(map(key, names))):
                below = next(
                    (cells for cells in (_split(later, separator) for later in lines[number + 1 :]) if any(cells)),
                    names,
                )
                # R leaves its column of row names out of the header.
                if len(below) - len(names) in (0, 1):
                    return number, separator, [""] * (len(below) - len(names)) + names
                found.append((number, separator, names))
    return found[0] if found else None


def read_table(path: str | os.PathLike, is_header: Callable[[set[str]], bool], expected: str) -> Table:
    """`is_header` is given a line's cells as keys. `expected` describes such a line, for the error if there is none."""
    path = Path(path)
    try:
        with (gzip.open if path.suffix.lower() in (".gz", ".bgz") else open)(path, "rt", encoding="utf-8-sig") as file:
            lines = list(itertools.islice(file, _HEADER_LINES))
            if (header := _find_header(lines, is_header)) is None:
                first = next((line.strip()[:150] for line in lines if line.strip()), "")
                raise ValueError(f"{path} has no header line with {expected}; it begins {first!r}")
            number, separator, names = header
            file.seek(0)
            cells = pd.read_csv(
                file,
                sep=r"\s+" if separator == " " else separator,
                skiprows=number + 1,
                names=range(len(names) + 1),  # one spare, for a separator at the end of each row
                index_col=False,
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
    except (UnicodeDecodeError, EOFError, csv.Error, gzip.BadGzipFile, pd.errors.ParserError) as error:
        raise ValueError(f"{path} cannot be read as a table in UTF-8 text: {str(error).strip()}") from None
    text = np.frompyfunc(str.strip, 1, 1)(cells.to_numpy())
    line_numbers, names = np.arange(len(text)) + number + 2, [*names, ""]
    filled = text != ""
    is_comment = np.array([cell.startswith("#") for cell in text[:, 0]], bool) & ~filled[:, 1:].any(axis=1)
    rows = filled.any(axis=1) & ~is_comment & ~(text == np.array(names, object)).all(axis=1)
    if filled[rows, -1].any():
        raise ValueError(
            f"{path}, line {line_numbers[rows & filled[:, -1]][0]}: the row has more cells than the header"
        )
    columns = filled[rows].any(axis=0) | np.array([bool(name) for name in names])
    cells = pd.DataFrame(
        text[rows][:, columns], line_numbers[rows], list(itertools.compress(names, columns)), dtype=object
    )
    if cells.columns.has_duplicates:
        raise ValueError(f"{path} has more than one column named {cells.columns[cells.columns.duplicated()][0]!r}")
    if cells.empty:
        raise ValueError(f"{path} has a header but no rows")
    return Table(path, cells, separator)


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Tab-separated. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def defuse(text: pd.Series) -> pd.Series:
        return text.astype(str).str.replace(r"^(?=\s*[=+\-@].|[\t\r])", "'", regex=True).where(text.notna())

    frame = frame.assign(**{name: defuse(frame[name]) for name in frame if frame[name].dtype.kind not in "biuf"})
    frame.to_csv(path, sep="\t", index=False, na_rep="NA", float_format="%.8g")
