"""The progress line: bars for long jobs, and a word when a wait is compilation."""

import contextlib
import contextvars
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

from vebjax.numerics import programs

_BAR_DELAY, _NOTICE_DELAY = 2, 0.5  # seconds: a shorter wait needs no explanation
_NOTICE = "compiling, once for problems of about this size"
_ASKED = contextvars.ContextVar[bool | None]("progress", default=None)
_BARS: weakref.WeakSet[tqdm] = weakref.WeakSet()


def _is_shown(asked: bool | None) -> bool:
    """By default, on a terminal or in a notebook."""
    if asked is not None:
        return asked
    return (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules


def progress_bar(shown: bool | None, items: Iterable | None = None, **options: Any) -> tqdm:
    """A bar that appears once a job has lasted a while."""
    bar = tqdm(items, disable=not _is_shown(shown), delay=_BAR_DELAY, leave=False, **options)  # type: ignore[arg-type]
    if not bar.disable:
        _BARS.add(bar)
    return bar


@contextlib.contextmanager
def notices(shown: bool | None) -> Iterator[None]:
    """Whether compilations within the block are announced. An enclosing block's choice stands."""
    token = _ASKED.set(shown if _ASKED.get() is None else _ASKED.get())
    try:
        yield
    finally:
        _ASKED.reset(token)


class _Notice:
    """One notice, for as long as any thread compiles: on the open bar, or else on a line of its own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._compiling = 0
        self._undo = contextlib.ExitStack()

    def _show(self) -> None:
        with self._lock:
            if not self._compiling:
                return
            if bars := [bar for bar in _BARS if not bar.disable]:  # closing a bar disables it
                self._annotate(bars[0])
            else:
                self._undo.enter_context(tqdm(bar_format=_NOTICE, leave=False))

    def _annotate(self, bar: tqdm) -> None:
        bar.delay = 0  # a bar that is still within its delay would not erase itself
        self._undo.callback(bar.set_postfix_str, bar.postfix or "")
        bar.set_postfix_str("compiling")

    @contextlib.contextmanager
    def during(self) -> Iterator[None]:
        if not _is_shown(_ASKED.get()):
            yield
            return
        with self._lock:
            self._compiling += 1
            if self._compiling == 1:
                timer = threading.Timer(_NOTICE_DELAY, self._show)
                self._undo.callback(timer.cancel)
                timer.start()
        try:
            yield
        finally:
            with self._lock:
                self._compiling -= 1
                if not self._compiling:
                    self._undo.close()


programs.OBSERVERS.append(_Notice().during)
