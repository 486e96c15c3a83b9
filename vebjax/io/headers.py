"""Find a delimited file's header and separator, below any title or comments."""

import csv
import itertools
import re
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from vebjax.io.files import open_text

WHITESPACE = " "  # as a separator: any run of spaces and tabs
_SEPARATORS = ("\t", ",", ";", "|", WHITESPACE)
_SEARCHED_LINES = 200  # more than any title or legend takes; the ## lines of a VCF do not count
_SAMPLED_ROWS = 20  # enough to outvote a stray row
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?")

HeaderTest = Callable[[set[str]], bool]


class Header(NamedTuple):
    """`line` is the header's number, or 0 without one. Rows have `width` cells, of which any past `names` are empty."""

    line: int
    separator: str
    names: list[str]
    width: int


class NoHeaderError(ValueError):
    """No line names the expected columns."""


def key(name: str) -> str:
    """Column names are matched without regard to case, padding or a leading #."""
    return name.strip().lstrip("#").strip().casefold()


def split(line: str, separator: str) -> list[str]:
    """The cells of one line, without their quotes and padding."""
    line = " ".join(line.split()) if separator == WHITESPACE else line
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return [line]  # a wide row under the wrong separator passes the csv module's limit on a cell


def _sample_rows(lines: Iterable[str], separator: str) -> list[list[str]]:
    rows = (split(line, separator) for line in lines if not line.startswith("# "))
    return list(itertools.islice(filter(any, rows), _SAMPLED_ROWS))


def _filled_width(cells: list[str]) -> int:
    return max(place for place, cell in enumerate(cells, 1) if cell)


def _has_row_names(names: list[str], rows: list[list[str]]) -> bool:
    """R leaves its column of row names out of the header. A separator that ends each row is no such column."""
    labels = [row[0] for row in rows]
    is_one_wider = min(map(len, rows)) == max(map(_filled_width, rows)) == len(names) + 1
    return is_one_wider and len(set(labels)) == len(labels) and not any(map(_FRACTION.fullmatch, labels))


def find_header(path: Path, is_header: HeaderTest, expected: str) -> Header:
    """The first line that names the wanted columns and is as wide as the rows below it, unlike a title.

    Args:
        path: the file.
        is_header: given a line's cells as keys, says whether they name the wanted columns.
        expected: describes such a line, for the error if there is none.
    """
    with open_text(path) as file:
        numbered = ((number, line) for number, line in enumerate(file, 1) if not line.startswith("##"))
        lines = dict(itertools.islice(numbered, _SEARCHED_LINES))
    misfits = []
    for (number, line), separator in itertools.product(lines.items(), _SEPARATORS):
        cells = split(line, separator)
        if not any(cells) or not is_header(set(map(key, cells))):
            continue
        names = cells[: _filled_width(cells)]
        rows = _sample_rows((text for later, text in lines.items() if later > number), separator) or [cells]
        if rows[0] != cells and is_header(set(map(key, rows[0]))) and not any(map(_NUMBER.fullmatch, rows[0])):
            continue  # a title or legend that mentions a column
        if len(names) == 1 and any(len(split(lines.get(number + 1, ""), other)) > 1 for other in _SEPARATORS):
            continue  # a title of one word
        if _has_row_names(names, rows):
            names = ["", *names]
        width = statistics.mode(map(len, rows))
        header = Header(number, separator, names, max(width, len(names)))
        if statistics.mode(map(_filled_width, rows)) <= len(names) <= width:
            return header
        misfits.append((abs(width - len(names)), header))
    if misfits:
        return min(misfits)[1]  # reading the rows will name the first that does not fit
    first = next((line.strip()[:150] for line in lines.values() if line.strip()), "")
    raise NoHeaderError(f"{path} has no header line with {expected}; it begins {first!r}")


def number_columns(path: Path, leading: list[str], stem: str) -> Header:
    """Names for a whitespace-separated file that has none: `leading`, and then STEM1, STEM2 and so on."""
    with open_text(path) as file:
        first = next(iter(_sample_rows(file, WHITESPACE)), [])
    names = leading[: len(first)] + [f"{stem}{number + 1}" for number in range(len(first) - len(leading))]
    return Header(0, WHITESPACE, names, len(names))
