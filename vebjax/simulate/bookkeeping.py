"""What a long study needs besides statistics: a clock that knows compilation, and chunks that survive a kill."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

import numpy as np

from vebjax.io.checkpoints import read_checkpoint, write_checkpoint
from vebjax.numerics.programs import seconds_waited

Columns = dict[str, np.ndarray]


@contextlib.contextmanager
def stopwatch() -> Iterator[dict[str, float]]:
    """Fills in `compile_seconds`, the time that this thread waited for programs, and `run_seconds`, the rest."""
    times: dict[str, float] = {}
    start, waited = time.perf_counter(), seconds_waited()
    yield times
    waited = seconds_waited() - waited
    times.update(compile_seconds=waited, run_seconds=time.perf_counter() - start - waited)


def remembered(folder: str | os.PathLike | None, name: str, compute: Callable[[], Columns]) -> Columns:
    """The chunk from the folder if it is there, and otherwise computed and put there."""
    if folder is None:
        return compute()
    if (columns := read_checkpoint(folder, name)) is None:
        write_checkpoint(folder, name, columns := compute())
    return columns
