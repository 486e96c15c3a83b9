"""Split the rows of a delimited file into cells with Arrow's reader, keeping each row's line number."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from vebjax.io.files import open_text
from vebjax.io.headers import WHITESPACE, Header, split


class Rows(NamedTuple):
    """Cells without their padding, and the line of the file that each row is on."""

    cells: pa.Table
    lines: np.ndarray


def _width_error(path: Path, line: int, header: Header, comparison: str) -> ValueError:
    return ValueError(f"{path}, line {line}: the row has {comparison} cells than the {len(header.names)} columns")


def _tidied(text: str, separator: str) -> str:
    """Arrow wants one character between cells, and a quotation mark right after it."""
    if separator != WHITESPACE:
        return text.replace(f'{separator} "', f'{separator}"')
    text = text.replace("\t", " ")
    if "  " in f" {text}".replace("\n", " "):  # going line by line is slow, and most files do not need it
        return "\n".join([" ".join(line.split()) for line in text.split("\n")]) or "\n"
    return text


def _parse(path: Path, text: str, first_line: int, header: Header, places: list[int]) -> Rows:
    """The cells at `places` of each row. Arrow hands back rows of another width, which are mended or refused."""
    irregular: dict[int, str] = {}

    def set_aside(row: csv.InvalidRow) -> str:
        irregular[first_line + row.number - 1] = row.text
        return "skip"

    data, names = text.encode(), [str(place) for place in places]
    cells = csv.read_csv(
        pa.BufferReader(data),
        # Rows are numbered only on one thread.
        csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=list(map(str, range(header.width)))),
        csv.ParseOptions(delimiter=header.separator, ignore_empty_lines=False, invalid_row_handler=set_aside),
        csv.ConvertOptions(include_columns=names, column_types=dict.fromkeys(names, pa.string())),
    )
    lines = first_line + np.arange(len(cells) + len(irregular), dtype=np.int32)
    if len(lines) < text.count("\n") and text.count('"') % 2:
        line = first_line + next(k for k, row in enumerate(text.split("\n")) if row.count('"') % 2)
        raise ValueError(f"{path}, line {line}: a quotation mark is never closed")
    lines = lines[~np.isin(lines, list(irregular))]

    mended = {}
    for line, row in irregular.items():
        parts = split(row, header.separator)
        if not any(parts) or parts[0].startswith("#"):
            continue
        if len(parts) < len(header.names) or any(parts[len(header.names) :]):
            raise _width_error(path, line, header, "fewer" if len(parts) < len(header.names) else "more")
        mended[line] = dict(zip(map(str, range(header.width)), parts + [""] * header.width, strict=False))
    if mended:
        cells = pa.concat_tables([cells, pa.Table.from_pylist(list(mended.values()), cells.schema)])
        lines = np.append(lines, list(mended))
        cells, lines = cells.take(np.argsort(lines)), np.sort(lines)
    return Rows(pa.table([pc.utf8_trim_whitespace(column) for column in cells.columns], names), lines)


def _holds_data(cells: pa.Table, names: list[str]) -> np.ndarray:
    """False for empty rows, comments, and the repeated headers of files that were joined."""

    def all_equal(columns: list[pa.ChunkedArray], values: Iterator[str]) -> np.ndarray:
        masks = (mask.to_numpy() for mask in map(pc.equal, columns, values))
        return functools.reduce(np.logical_and, masks, np.ones(len(cells), bool))

    first = cells.column(0)
    is_blank = pc.match_substring_regex(first, "^(#|$)").to_numpy()
    is_header = pc.equal(first, names[0]).to_numpy()
    if is_blank.any():
        is_blank = is_blank & all_equal(cells.columns[1:], itertools.repeat("")) | pc.equal(first, "#").to_numpy()
    if is_header.any():
        is_header = all_equal(cells.columns, iter(names))
    return ~is_blank & ~is_header


def read_rows(path: Path, header: Header, columns: list[str], characters: int) -> Iterator[Rows]:
    """The rows below the header, a block at a time.

    Args:
        path, header: the file, and how it is laid out.
        columns: the names to keep.
        characters: about how much text a block holds.
    """
    wanted, named = set(columns), len(header.names)
    kept = [place for place, name in enumerate(header.names) if name in wanted]
    places = sorted({0, *kept, *range(named, header.width)})
    names = [header.names[place] if place < named else "" for place in places]
    with open_text(path) as file:
        for _ in range(header.line):
            file.readline()
        first_line = header.line + 1
        while text := file.read(characters) + file.readline():
            cells, lines = _parse(path, _tidied(text, header.separator), first_line, header, places)
            first_line += text.count("\n")
            if not (has_data := _holds_data(cells, names)).all():
                cells, lines = cells.filter(has_data), lines[has_data]
            for place in range(named, header.width):
                if (overflows := pc.not_equal(cells[str(place)], "").to_numpy()).any():
                    raise _width_error(path, lines[overflows][0], header, "more")
            if len(lines):
                yield Rows(cells.select(list(map(str, kept))).rename_columns([header.names[k] for k in kept]), lines)
