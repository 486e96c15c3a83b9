"""One file, or one for each chromosome."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

Paths = str | os.PathLike | Sequence[str | os.PathLike]


def _numerically(name: str) -> list[str | int]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def expand(paths: Paths, suffixes: Sequence[str] = ("",)) -> list[Path]:
    """Each path once. One with a * stands for all that match it and end in one of `suffixes`, chr2 before chr10."""
    found = []
    for path in map(str, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if "*" not in path:
            found.append(path)
            continue
        pattern = "*".join(map(glob.escape, path.split("*")))
        matches = {name for ending in ("", *suffixes) for name in glob.glob(pattern + ending)}
        if not (usable := [name for name in matches if name.endswith(tuple(suffixes))]):
            raise FileNotFoundError(f"no file matches {path}")
        found += sorted(usable, key=_numerically)
    if not found:
        raise ValueError("the list of files is empty")
    return list(dict.fromkeys(map(Path, found)))
