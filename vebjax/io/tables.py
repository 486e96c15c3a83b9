"""Tables as people save them: columns as numbers or text, with errors that name the line and the value."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from vebjax.io.delimited import read_rows
from vebjax.io.headers import Header, HeaderTest, find_header, key

# As programs spell it. "None", "null" and "Na" are not here, since each can be a category.
MISSING = ("", ".", "NA", "na", "NaN", "nan", "NAN", "N/A", "n/a", "#NA", "#N/A", "NULL")
# What else may stand where a number is expected, in any letter case.
_WORDS = {word.lower(): "nan" for word in (*MISSING, "none")} | {"true": "1", "false": "0"}
_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
_FORMATTED_NUMBER = r"^[-+−$€£(]*\d[-\d.,%')\s]*$"
_GROUPED = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"  # 1.234 or 1,234, whose mark may be for thousands
_STREAMED_CHARACTERS = 2**24  # about 200,000 rows of a GWAS: little memory, and little overhead
_WHOLE_CHARACTERS = 2**28  # a wide table pays for each column of each block, so its blocks are large
_WRITTEN_ROWS = 2**18  # at once, so that millions of dropped rows are not copied whole
_LISTED_COLUMNS = 12


def _matches(text: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).to_numpy()


def _stacked(cells: pa.Table) -> pa.ChunkedArray:
    """Every cell, column after column."""
    return pa.chunked_array([chunk for column in cells.columns for chunk in column.chunks], pa.string())


def _decimal_mark(cells: pa.Table, separator: str) -> str:
    """The mark of most numbers that leave no doubt. Where none does, only semicolons speak for the comma."""
    text = _stacked(cells)
    if not pc.any(pc.match_substring(text, ",")).as_py():
        return "."
    is_clear = ~_matches(text, _GROUPED)
    commas, points = (_matches(text, rf"^[-+]?\d*[{mark}]\d+([eE][-+]?\d+)?$") for mark in ",.")
    lead = np.sum(commas & is_clear) - np.sum(points & is_clear)
    return "," if lead > 0 or (lead == 0 and separator == ";" and commas.any()) else "."


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows of a file, with the line that each is on, and the file's one decimal mark."""

    path: Path
    cells: pa.Table
    lines: np.ndarray
    decimal: str

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def columns(self) -> list[str]:
        return self.cells.column_names

    @cached_property
    def _columns_by_key(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for column in self.columns:
            groups.setdefault(key(column), []).append(column)
        return groups

    def has(self, name: str) -> bool:
        return key(name) in self._columns_by_key

    def find(self, name: str) -> str:
        """The column of that name, in any letter case."""
        matches = self._columns_by_key.get(key(name), [])
        if name in matches:
            return name
        if len(matches) != 1:
            known = ", ".join(self.columns[:_LISTED_COLUMNS]) + ", ..." * (len(self.columns) > _LISTED_COLUMNS)
            problem = "several columns like" if matches else "no column"
            raise ValueError(f"{self.path} has {problem} {name!r}; its columns are {known}")
        return matches[0]

    def take(self, rows: np.ndarray) -> "Table":
        """The rows at these places. A place of −1 gives an empty row."""
        taken = self.cells.take(pa.array(rows, mask=rows < 0))
        if (rows < 0).any():
            taken = pa.table([column.fill_null("") for column in taken.columns], self.columns)
        return dataclasses.replace(self, cells=taken, lines=self.lines[rows])

    def with_text(self, columns: dict[str, pd.Series]) -> "Table":
        """With these columns added or replaced."""
        cells = dict(zip(self.columns, self.cells.columns, strict=True))
        cells |= {name: pa.array(text).cast(pa.string()) for name, text in columns.items()}
        return dataclasses.replace(self, cells=pa.table(cells))

    def text(self, column: str) -> pd.Series:
        """The cells as they are written."""
        return pd.Series(self.cells[column], dtype="str")

    def labels(self, column: str) -> pd.Series:
        """The text, empty where it says that the value is missing."""
        text = self.text(column)
        return text.mask(text.isin(MISSING), "")

    def _spelled_out(self, columns: list[str]) -> pa.ChunkedArray:
        """The cells, column after column, in the spelling that Arrow parses."""
        text = pc.ascii_lower(_stacked(self.cells.select(columns)))
        words = pa.array(list(_WORDS.values())).take(pc.index_in(text, pa.array(list(_WORDS))))
        if self.decimal == ",":
            # A point is then a thousands mark or a slip, and must not parse.
            text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
        return pc.coalesce(words, text)

    def is_text(self, column: str) -> bool:
        """Whether the column holds words, and nothing that is meant as a number."""
        has_words = not _matches(self._spelled_out([column]), _NUMBER).all()
        return has_words and not _matches(self.cells[column], _FORMATTED_NUMBER).any()

    def error(self, row: int, column: str, complaint: str) -> ValueError:
        """An error that names a cell."""
        text = self.cells[column][row].as_py()
        return ValueError(f"{self.path}, line {self.lines[row]}, column {column!r}: {text!r} {complaint}")

    def _first_error(self, columns: list[str], wrong: np.ndarray, complaint: str) -> ValueError:
        row, place = np.argwhere(wrong.reshape(len(columns), -1).T)[0]
        if re.fullmatch(r"[-+]?\d+([.,'\s]\d+)+", self.cells[columns[place]][row].as_py()):
            mark = "a point" if self.decimal == "." else "a comma"
            complaint += f" (this file's decimal mark is {mark}; write no thousands marks)"
        return self.error(row, columns[place], complaint)

    def numbers(self, columns: list[str], allow_missing: bool = True) -> np.ndarray:
        """(rows, columns), with NaN for missing values. Without `allow_missing`, all must be finite."""
        text = self._spelled_out(columns)
        try:
            values = np.array(text.cast(pa.float64()))
        except pa.ArrowInvalid:
            raise self._first_error(columns, ~_matches(text, _NUMBER), "is not a number") from None
        if not allow_missing and not np.isfinite(values).all():
            raise self._first_error(columns, ~np.isfinite(values), "is missing or infinite")
        return values.reshape(len(columns), len(self)).T

    def number(self, column: str) -> np.ndarray:
        """One column, with NaN for missing values."""
        return self.numbers([column])[:, 0]

    def finite_number(self, column: str) -> np.ndarray:
        """One column, in which a value may be missing but not infinite."""
        values = self.number(column)
        if np.isinf(values).any():
            raise self.error(int(np.isinf(values).argmax()), column, "is infinite")
        return values

    def whole_number(self, column: str) -> np.ndarray:
        """One column of integers, none missing. 1.000 is refused, since its mark may be for thousands."""
        values = self.numbers([column], allow_missing=False)[:, 0]
        if (is_wrong := (values % 1 != 0) | _matches(self.cells[column], _GROUPED)).any():
            raise self.error(int(is_wrong.argmax()), column, "is not a whole number without thousands marks")
        return values.astype(np.int64)

    def readable_number(self, column: str) -> np.ndarray:
        """One column, with NaN for whatever is not a number."""
        text = self._spelled_out([column])
        return np.array(pc.if_else(pc.match_substring_regex(text, _NUMBER), text, "nan").cast(pa.float64()))


def stream_table(
    path: Path, header: Header, columns: list[str], characters: int = _STREAMED_CHARACTERS
) -> Iterator[Table]:
    """The named columns of a long file, in blocks of about so many characters. The first sets the decimal mark."""
    counts = Counter(header.names)
    if repeated := [name for name in columns if name and counts[name] > 1]:
        raise ValueError(f"{path} has more than one column named {repeated[0]!r}")
    decimal = None
    for cells, lines in read_rows(path, header, columns, characters):
        decimal = decimal or _decimal_mark(cells, header.separator)
        yield Table(path, cells, lines, decimal)
    if decimal is None:
        raise ValueError(f"{path} has no rows")


def load_table(path: Path, header: Header) -> Table:
    """Every column of a file whose layout is known, less those with neither a name nor a value."""
    blocks = list(stream_table(path, header, header.names, _WHOLE_CHARACTERS))
    cells = pa.concat_tables(block.cells for block in blocks)
    kept = [place for place, name in enumerate(header.names) if name or _matches(cells.column(place), ".").any()]
    if sum(not header.names[place] for place in kept) > 1:
        raise ValueError(f"{path} has more than one column with no name")
    return Table(path, cells.select(kept), np.concatenate([block.lines for block in blocks]), blocks[0].decimal)


def read_table(path: str | os.PathLike, is_header: HeaderTest, expected: str) -> Table:
    """A whole table, whose header `find_header` finds with these arguments."""
    return load_table(Path(path), find_header(Path(path), is_header, expected))


def category_keys(labels: pd.Series) -> pd.Series:
    """One spelling for High, high and "High.", and for 1 and 1.0."""
    codes, spellings = pd.factorize(labels)
    keys = spellings.str.normalize("NFKC").str.casefold().str.rstrip(".")
    return pd.Series(keys.str.replace(r"^(\d+)[.,]0+$", r"\1", regex=True).take(codes), labels.index)


def release_memory() -> None:
    """Hand back what Arrow has freed, which it would keep and NumPy cannot use."""
    pa.default_memory_pool().release_unused()


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Tab-separated. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def defuse(values: pd.Series) -> pd.Series:
        text = values.astype("str")
        return text.mask(text.str.contains(r"^(?:\s*[=+\-@].|[\t\r])"), "'" + text)

    texts = [name for name in frame if frame[name].dtype.kind not in "biuf"]
    header = defuse(frame.columns.to_series()).tolist()
    with path.open("w", encoding="utf-8", newline="") as file:
        for start in range(0, max(len(frame), 1), _WRITTEN_ROWS):
            rows = frame[start : start + _WRITTEN_ROWS]
            rows = rows.assign(**{name: defuse(rows[name]) for name in texts})
            rows.to_csv(file, sep="\t", header=start == 0 and header, index=False, na_rep="NA", float_format="%.8g")
