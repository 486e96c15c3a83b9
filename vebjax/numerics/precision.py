"""Work in a chosen precision without touching JAX's global settings."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import jax
import numpy as np

Value = TypeVar("Value")


@contextlib.contextmanager
def precision(dtype: Any) -> Iterator[None]:
    """Compute in float64 or float32 within the block.

    Products are at full precision too: GPUs would otherwise round float32 ones to ten bits.
    """
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float64 or float32, got {dtype!r}")
    with jax.enable_x64(np.dtype(dtype) == np.float64), jax.default_matmul_precision("highest"):
        yield


def current_dtype() -> str:
    return "float64" if jax.enable_x64.value else "float32"


class Lazy(Generic[Value]):
    """A value that is computed when first asked for, in the precision of the moment it was promised."""

    def __init__(self, compute: Callable[[], Value]) -> None:
        self._compute: Callable[[], Value] | None = compute
        self._dtype = current_dtype()
        self._lock = threading.RLock()  # its own: before Python 3.12, `cached_property` has one for all instances

    @classmethod
    def of(cls, value: Value) -> "Lazy[Value]":
        return cls(lambda: value)

    @property
    def is_known(self) -> bool:
        return self._compute is None

    @property
    def value(self) -> Value:
        with self._lock:
            if self._compute is not None:
                with precision(self._dtype):
                    self._value = self._compute()
                self._compute = None  # which frees what it closed over
        return self._value

    def __reduce__(self) -> tuple:
        return Lazy.of, (self.value,)
