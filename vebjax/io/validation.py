"""Checks on users' input, with errors that name the argument and the position."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from vebjax.numerics.devices import memory_limit

_BYTES_A_NUMBER = 8
_USABLE_MEMORY = 0.8  # of the machine's: the rest is for the system, the interpreter and compiled code


class VebjaxWarning(UserWarning):
    """Base class of this package's warnings."""


class ConvergenceWarning(VebjaxWarning):
    """A fit did not reach its tolerance."""


class RegimeWarning(VebjaxWarning):
    """A method was asked for on a problem where it is not right."""


class TooLargeError(MemoryError, ValueError):
    """A problem would not fit in memory."""


def warn(message: str, category: type[VebjaxWarning] = VebjaxWarning) -> None:
    """Warn at the user's call, however deep inside the package this is."""
    import inspect

    package = str(Path(__file__).parents[1])
    outside = (depth for depth, frame in enumerate(inspect.stack(0)) if not frame.filename.startswith(package))
    warnings.warn(message, category, stacklevel=next(outside, 1) + 1)


def require_memory(numbers: float, what: str) -> None:
    """Refuse a job that needs more float64 numbers than the machine can hold."""
    needed = _BYTES_A_NUMBER * numbers
    total = memory_limit()
    if needed > _USABLE_MEMORY * total:
        raise TooLargeError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory; this machine has {total / 1e9:.1f} GB"
        )


def _position(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))


def describe_first(name: str, values: np.ndarray, bad: np.ndarray) -> str:
    """The first entry that the mask `bad` marks, as in "X[3, 0] is nan"."""
    at = _position(bad)
    return f"{name}{list(at) if at else ''} is {values[at]}"


def numeric(name: str, values: Any, ranks: tuple[int, ...], copies: float = 1) -> np.ndarray:
    """The argument as a float64 array, not empty.

    Args:
        name: What errors call it.
        values: Anything array-like, pandas objects too. Masked and missing entries become NaN.
        ranks: The numbers of axes that it may have.
        copies: How many arrays of its size the job will hold.
    """
    if hasattr(values, "toarray"):
        raise TypeError(f"{name} is a sparse matrix: pass {name}.toarray()")
    if hasattr(values, "shape"):
        require_memory(copies * math.prod(values.shape), f"{name} of shape {tuple(values.shape)}")
    dtypes: Any = getattr(values, "dtypes", None)  # a DataFrame's, by column
    for column, dtype in dtypes.items() if hasattr(dtypes, "items") else ():
        if dtype.kind not in "biuf":
            raise ValueError(f"{name} has a column that is not numeric: {column!r} ({dtype})")
    if np.ma.is_masked(values):
        values = values.astype(float).filled(np.nan)
    if getattr(getattr(values, "dtype", None), "kind", "") == "c":
        raise ValueError(f"{name} must be real, not complex")
    try:
        array = values.to_numpy(float, na_value=np.nan) if hasattr(values, "to_numpy") else np.asarray(values, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None
    if array.ndim not in ranks:
        raise ValueError(f"{name} must have {' or '.join(map(str, ranks))} dimensions, but has shape {array.shape}")
    if array.size == 0:
        raise ValueError(f"{name} is empty: it has shape {array.shape}")
    return array


def finite(name: str, values: Any, ranks: tuple[int, ...], copies: float = 1) -> np.ndarray:
    """`numeric`, with no NaN or infinity."""
    array = numeric(name, values, ranks, copies)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but {describe_first(name, array, ~np.isfinite(array))}")
    return array


def positive(name: str, values: Any, ranks: tuple[int, ...]) -> np.ndarray:
    """`finite`, with every entry above zero."""
    array = finite(name, values, ranks)
    if (array <= 0).any():
        raise ValueError(f"{name} must be positive, but {describe_first(name, array, array <= 0)}")
    return array


def responses(name: str, values: Any, copies: float) -> tuple[np.ndarray, np.ndarray, bool]:
    """From (n,) or (n, R): one problem a row, (R, n); which are usable, (R,); and whether the input was a batch.

    In a batch, a problem with a missing value is zeroed and flagged, so that it does not cost the others.
    """
    array = numeric(name, values, (1, 2), copies)
    table = array.reshape(len(array), -1)
    usable = np.isfinite(table).all(axis=0)
    if not usable.all():
        if not usable.any():
            finite(name, array, (1, 2))  # raises
        cause = describe_first(name, array, ~np.isfinite(array))
        warn(f"{cause}: {np.sum(~usable)} of {len(usable)} problems are not finite, and are flagged as not converged")
        table = np.where(usable, table, 0)
    return table.T, usable, array.ndim == 2


def same_length(name: str, size: int, other: str, other_size: int, unit: str = "rows") -> None:
    """Refuse two arguments that differ in length."""
    if size != other_size:
        raise ValueError(f"{name} has {size} {unit}, but {other} has {other_size}")


def aligned(**tables: Any) -> None:
    """Refuse pandas inputs whose rows carry the same labels in different orders."""
    indexed = [(name, table.index) for name, table in tables.items() if hasattr(table, "iloc")]
    for name, index in indexed[1:]:
        first, reference = indexed[0]
        if not index.equals(reference) and set(index) == set(reference):
            raise ValueError(
                f"{name} and {first} have the same row labels in different orders: use {name}.loc[{first}.index]"
            )


def probability(name: str, value: float) -> float:
    """The value as a float, which must lie strictly between 0 and 1."""
    if not 0 < value < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, got {value}")
    return float(value)


def labels(values: Any, axis: str) -> list | None:
    """The `columns` or `index` of a pandas object."""
    return getattr(values, axis).tolist() if hasattr(values, "iloc") and hasattr(values, axis) else None
