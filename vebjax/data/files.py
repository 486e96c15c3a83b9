"""Writing files whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(*paths: str | os.PathLike) -> Iterator[list[Path]]:
    """Stand-ins to write to, for files of one folder. They take the real names only once all are written."""
    targets = [Path(path) for path in paths]
    if not targets[0].parent.is_dir():
        raise FileNotFoundError(f"the folder {targets[0].parent} does not exist")
    with tempfile.TemporaryDirectory(dir=targets[0].parent, prefix=".vebjax-") as folder:
        drafts = [Path(folder, target.name) for target in targets]
        yield drafts
        for draft, target in zip(drafts, targets, strict=True):
            draft.replace(target)
