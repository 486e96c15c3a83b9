"""Opening text files, and writing files whole or not at all."""

import contextlib
import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

_COMPRESSIONS = {".gz": "gzip", ".bgz": "gzip", ".zst": "zstd"}


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A UTF-8 file, unpacked if its name ends in .gz, .bgz or .zst. Errors in reading it name the file."""
    import pyarrow as pa

    with path.open("rb") as raw:
        stream = pa.input_stream(raw, compression=_COMPRESSIONS.get(path.suffix.lower()))
        try:
            yield io.TextIOWrapper(stream, encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError(
                f"{path} is not UTF-8 text: save it as 'CSV UTF-8' from a spreadsheet, or with to_csv from pandas. "
                "A compressed file's name must end in .gz or .zst"
            ) from None
        except OSError as error:
            raise ValueError(f"{path} is damaged, or not compressed as its name says ({error})") from None


def _draft_folder(folder: Path) -> tempfile.TemporaryDirectory:
    if not folder.is_dir():
        raise FileNotFoundError(f"the folder {folder} does not exist")
    try:
        return tempfile.TemporaryDirectory(dir=folder, prefix=".vebjax-")
    except OSError as error:
        raise type(error)(f"cannot write in the folder {folder}: {error.strerror}") from None


def require_writable(folder: Path) -> None:
    """Make the folder if need be, and fail now if `replacing` would fail in it later."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise type(error)(f"cannot make the folder {folder}: {error.strerror}") from None
    _draft_folder(folder).cleanup()


@contextlib.contextmanager
def replacing(*paths: str | os.PathLike) -> Iterator[list[Path]]:
    """Stand-ins to write to, for files of one folder. They take the real names only once all are written."""
    targets = [Path(path) for path in paths]
    if folders := [target for target in targets if target.is_dir()]:
        raise IsADirectoryError(f"cannot write {folders[0]}: a folder has that name")
    with _draft_folder(targets[0].parent) as folder:
        drafts = [Path(folder, target.name) for target in targets]
        yield drafts
        for draft, target in zip(drafts, targets, strict=True):
            draft.replace(target)
