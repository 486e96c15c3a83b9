"""What a long study needs besides statistics: a clock that knows compilation, and chunks that survive a kill."""

import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vebjax.io.files import replacing

Columns = dict[str, np.ndarray]
_NAME_DIGITS = 16  # 64 bits: short enough for a file name, and no study has enough chunks to collide


@contextlib.contextmanager
def stopwatch() -> Iterator[dict[str, float]]:
    """Fills in `compile_seconds`, the time during which any thread traced or compiled, and `run_seconds`, the rest."""
    times: dict[str, float] = {}
    spans = []
    lock = threading.Lock()
    start = time.time()

    def listen(event: str, start_time: float, end_time: float, **kwargs: Any) -> None:
        if "/compile/" in event:
            with lock:
                spans.append((start_time, end_time))

    jax.monitoring.register_event_time_span_listener(listen)
    try:
        yield times
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)
    # The length of the union of the spans, which overlap.
    compiling, reached = 0.0, start
    for begin, end in sorted(spans):
        compiling += max(end - max(begin, reached), 0)
        reached = max(reached, end)
    times.update(compile_seconds=compiling, run_seconds=time.time() - start - compiling)


def fingerprint(*settings: Any) -> str:
    """A name for everything that a chunk's results depend on."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(settings):
        is_array = isinstance(leaf, np.ndarray | jax.Array)
        digest.update(np.ascontiguousarray(leaf).tobytes() if is_array else repr(leaf).encode())
    return digest.hexdigest()[:_NAME_DIGITS]


def remembered(folder: str | os.PathLike | None, name: str, compute: Callable[[], Columns]) -> Columns:
    """The chunk from the folder if it is there, and otherwise computed and put there."""
    if folder is None:
        return compute()
    path = Path(folder, f"{name}.npz")
    if _for_every_process(path.exists()):
        with np.load(path) as saved:
            # Under NumPy 2.0, release 0.1.0 wrote this option as a column.
            return {name: saved[name] for name in saved if name != "allow_pickle"}
    columns = compute()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as (draft,):
        np.savez(draft, **columns)  # type: ignore[arg-type]
    return columns


def _for_every_process(holds: bool) -> bool:
    """Processes compute together, so they must agree on what to skip."""
    if jax.process_count() == 1:
        return holds
    from jax.experimental.multihost_utils import process_allgather

    return bool(process_allgather(np.asarray(holds)).all())
