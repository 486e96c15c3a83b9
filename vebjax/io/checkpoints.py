"""Arrays that survive a kill."""

import hashlib
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vebjax.io.files import replacing

Arrays = dict[str, np.ndarray]
_NAME_DIGITS = 16  # 64 bits: short enough for a file name, and no folder has enough files to collide


def fingerprint(*settings: Any) -> str:
    """A name for everything that a result depends on."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(settings):
        is_array = isinstance(leaf, np.ndarray | jax.Array)
        digest.update(np.ascontiguousarray(leaf).tobytes() if is_array else repr(leaf).encode())
    return digest.hexdigest()[:_NAME_DIGITS]


def read_checkpoint(folder: str | os.PathLike, name: str) -> Arrays | None:
    """None unless every process finds it: they compute together, so they must agree on what to skip."""
    path = Path(folder, f"{name}.npz")
    if not _for_every_process(path.exists()):
        return None
    with np.load(path) as saved:
        # Under NumPy 2.0, release 0.1.0 wrote this option as a column.
        return {name: saved[name] for name in saved if name != "allow_pickle"}


def write_checkpoint(folder: str | os.PathLike, name: str, arrays: Arrays) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    with replacing(Path(folder, f"{name}.npz")) as (draft,):
        np.savez(draft, **arrays)  # type: ignore[arg-type]


def _for_every_process(holds: bool) -> bool:
    if jax.process_count() == 1:
        return holds
    from jax.experimental.multihost_utils import process_allgather

    return bool(process_allgather(np.asarray(holds)).all())
