"""What a long study needs besides statistics: a clock that knows compilation, and chunks that survive a kill."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from vebjax.io.checkpoints import read_checkpoint, write_checkpoint

Columns = dict[str, np.ndarray]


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


def remembered(folder: str | os.PathLike | None, name: str, compute: Callable[[], Columns]) -> Columns:
    """The chunk from the folder if it is there, and otherwise computed and put there."""
    if folder is None:
        return compute()
    if (columns := read_checkpoint(folder, name)) is None:
        write_checkpoint(folder, name, columns := compute())
    return columns
