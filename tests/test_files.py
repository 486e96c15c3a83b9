"""Tables as people save them, and files that appear whole or not at all."""

import gzip
import os
import tempfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from genotypes import TABLES

from vebjax.io.files import replacing, require_writable
from vebjax.io.headers import find_header
from vebjax.io.tables import read_table, stream_table, write_table


def has_y(names):
    return "y" in names


def read(tmp_path, text):
    (tmp_path / "table").write_bytes(text.encode())
    table = read_table(tmp_path / "table", has_y, "y")
    return table.numbers([table.find("x"), table.find("y")], allow_missing=False).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n1.5,2\n3,4\n",
        "\ufeffX\tY\r\n1.5\t2\r\n3\t4",
        "x;y\n1,5;2\n3;4\n",
        "x\ty\n1,5\t2\n3\t4\n",
        'x,y\n"1,5",2\n3,4\n',
        "Study of x, y and more\n\n x , y \n\n1.5, 2\n,\n3,4\n\n",
        "Doses of x, y\nx,y\n1.5,2\n3,4\n",
        "y\nx,y\n1.5,2\n3,4\n",
        "# y measured\nx y\n1.5 2\n# a remark on this row\n# short\n3 4\n",
        "  x   y\n  1.5 2\n  3   4\n",
        "x y \n1.5 2 \n3 4 ",
        '"x","y",\n"1.5","2",\n3,4,\n',
        '"x", "y"\n"1.5", "2"\n3, 4\n',
        "x,y\n1.5,2,\n3,4,\n",
        "x,y\n1.5,2,\n3,4\n",
        "x,y\n1.5,2\n3,4,,\n",
        "x,y,,\n1.5,2\n3,4\n",
        "x,y\n1.5,2\nx,y\n3,4\n",
        'x,y,note\n1.5,2,"two\nlines"\n3,4,\n',
        'x,y,note\n1.5,2,5" disk\n3,4,\n',
        '"x" "y"\n"a" 1.5 2\n"b" 3 4\n',
        "x,y\n1,1.5,2\n2,3,4\n",
    ],
)
def test_tables_as_people_save_them(text, tmp_path):
    assert read(tmp_path, text) == [[1.5, 2], [3, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('x,y\n1,2\n"1,234",4\n', "line 3, column 'x': '1,234' is not a number"),
        ("x;y\n1.5;2.25\n1,234;4\n", "line 3, column 'x': '1,234' is not a number"),
        ("x;y;z\n1.319;2;0,5\n3;4;1\n", "line 2, column 'x': '1.319' is not a number .* mark is a comma"),
        ("x,y\n1,2\n\n3,\n", "line 4, column 'y': '' is missing"),
        ("x,y\n1,2\n3,4,5\n", "line 3: the row has more cells"),
        ("x,y\n1,2,5\n3,4\n5,6\n", "line 2: the row has more cells"),
        ("x,y\n1.5,2,5\n3.5,4,6\n", "line 2: the row has more cells"),
        ("x y z\n1 2 3\n4 6\n7 8 9\n", "line 3: the row has fewer cells"),
        ('x,y,note\n1,2,"open\n3,4,a\n', "line 2: a quotation mark is never closed"),
        ("x,y,x\n1,2,3\n", "more than one column named 'x'"),
        ("a,b\n1,2\n", "no header line"),
        ("x,y\n", "no rows"),
    ],
)
def test_unclear_tables_are_refused_with_the_place(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_thousands_points_beside_decimal_commas_are_refused():
    with pytest.raises(ValueError, match="line 2, column 'y': '1.319'"):
        read_table(TABLES / "german.csv", has_y, "y").number("y")


def test_a_separator_that_ends_each_row_shifts_no_column():
    trailing, plain = (read_table(TABLES / name, has_y, "y") for name in ("trailing.csv", "plain.csv"))
    assert trailing.columns == [*plain.columns, "batch"]
    assert np.array_equal(trailing.numbers(plain.columns), pd.read_csv(TABLES / "plain.csv"))


def test_blocks_keep_the_line_numbers_and_the_decimal_mark(tmp_path):
    (path := tmp_path / "table").write_text(
        "title\nx;y\n0,5;3\n\n   \n" + "".join(f"1;{k}\n" for k in range(6, 40)) + "2.5;40"
    )
    blocks = list(stream_table(path, find_header(path, has_y, "y"), ["x", "y"], characters=20))
    assert len(blocks) > 5 and all(np.array_equal(block.lines, block.number("y")) for block in blocks)
    with pytest.raises(ValueError, match="line 40, column 'x'"):
        blocks[-1].number("x")


@pytest.mark.parametrize(("suffix", "codec"), [(".gz", "gzip"), (".BGZ", "gzip"), (".zst", "zstd")])
def test_compressed_files_are_read_to_the_end_of_their_last_part(suffix, codec, tmp_path):
    parts = [pa.compress(text, codec, asbytes=True) for text in (b"x,y\n1,2\n", b"3,4\n")]
    (path := tmp_path / f"table{suffix}").write_bytes(b"".join(parts))
    assert read_table(path, has_y, "y").number("y").tolist() == [2, 4]


PACKED = gzip.compress((TABLES / "plain.csv").read_bytes())


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("cp1252.csv", (TABLES / "cp1252.csv").read_bytes(), "save it as 'CSV UTF-8'"),
        ("utf16.csv", "x,y\n1,2\n".encode("utf-16"), "save it as 'CSV UTF-8'"),
        ("sheet.xlsx", b"PK\x03\x04" + PACKED, "save it as 'CSV UTF-8'"),
        ("frame.parquet", b"PAR1" + PACKED, "save it as 'CSV UTF-8'"),
        ("cut.csv.gz", PACKED[:-200], "cut.csv.gz is damaged"),
        ("corrupt.csv.gz", PACKED[:20] + bytes(50) + PACKED[70:], "corrupt.csv.gz is damaged"),
        ("plain.csv.zst", b"x,y\n1,2\n", "not compressed as its name says"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_not_text_say_what_to_do(name, contents, message, tmp_path):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        read_table(tmp_path / name, has_y, "y")


def test_names_like_formulas_stay_text(tmp_path, monkeypatch):
    monkeypatch.setattr("vebjax.io.tables._WRITTEN_ROWS", 3)
    write_table(pd.DataFrame({"=id": ["=1+1", "@a", "-", "ok"], "coef": -1.0}), tmp_path / "out")
    assert (tmp_path / "out").read_text().splitlines() == ["'=id\tcoef", "'=1+1\t-1", "'@a\t-1", "-\t-1", "ok\t-1"]


def test_a_failed_write_leaves_the_old_files(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(ZeroDivisionError), replacing(tmp_path / "a", tmp_path / "b") as (first, second):
        first.write_text("new")
        second.write_text(str(1 / 0))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_a_read_only_folder_is_named(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, os.strerror(13))

    monkeypatch.setattr(tempfile, "mkdtemp", refuse)  # permissions do not bind the superuser
    with pytest.raises(PermissionError, match=f"cannot write in the folder .*{tmp_path.name}"):
        require_writable(tmp_path)
