"""What values a parameter may take, and the coordinates in which it is searched."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.numerics.arrays import Array, Numeric, divide, tiny

_SUM_TOLERANCE = 1e-6  # weights that were rounded to float32 must still sum to 1


@dataclass(frozen=True)
class Constraint:
    """A range of values.

    `kind` sets the search coordinates: the value itself, its log above `low`, or stick-breaking shares.
    `has_units` marks a parameter in the units of β. `rank` counts the parameter's own axes.
    """

    kind: Literal["linear", "log", "simplex"] = "linear"
    low: float = -math.inf
    high: float = math.inf
    has_units: bool = False
    open_below: bool = False
    rank: int = 0

    @property
    def is_scale(self) -> bool:
        """Whether the parameter is a size in the units of β, searched by its logarithm."""
        return self.kind == "log" and self.has_units

    def vector(self) -> "Constraint":
        """The same range for each entry of a vector."""
        return replace(self, rank=1)

    def problem_with(self, value: Numeric) -> str | None:
        """Why a concrete value is not allowed, or None."""
        value = np.asarray(value, float)
        if value.ndim != self.rank:
            return "must be a single number" if self.rank == 0 else f"must have {self.rank} axes, not {value.ndim}"
        if not np.isfinite(value).all():
            return "must be finite"
        too_low = value <= self.low if self.open_below else value < self.low
        if too_low.any() or (value > self.high).any():
            return f"must lie in {'(' if self.open_below else '['}{self.low:g}, {self.high:g}]"
        if self.kind == "simplex" and abs(value.sum() - 1) > _SUM_TOLERANCE:
            return "must sum to 1"
        return None

    def free_part(self, value: Array) -> Array:
        """The entries that count as parameters: weights on a simplex count as their first K − 1."""
        return value[:-1] if self.kind == "simplex" else jnp.ravel(value)

    def complete(self, entries: Array, like: Numeric) -> Array:
        """The inverse of `free_part`: a value with the shape of `like`."""
        if self.kind == "simplex":
            # Rounding must not make the last weight negative, and must not cost it its derivative.
            last = 1 - entries.sum()
            return jnp.append(entries, last - lax.stop_gradient(jnp.minimum(last, 0)))
        return entries.reshape(jnp.shape(like))

    def encode(self, value: Array, unit: Array) -> Array:
        """A value's search coordinates, as a vector. `unit` is the unit of β."""
        if self.kind == "simplex":
            remaining = jnp.cumsum(value[::-1])[::-1]
            return divide(value, remaining)[:-1]
        value = jnp.ravel(value) / (unit if self.has_units else 1)
        return jnp.log(jnp.maximum(value - self.low, tiny(value))) if self.kind == "log" else value

    def decode(self, x: Array, unit: Array, like: Numeric) -> Array:
        """The inverse of `encode`: a value with the shape of `like`."""
        if self.kind == "simplex":
            return jnp.append(x, 1) * jnp.cumprod(jnp.append(1, 1 - x))
        value = self.low + jnp.exp(x) if self.kind == "log" else x
        return (value * (unit if self.has_units else 1)).reshape(jnp.shape(like))


REAL = Constraint()
POSITIVE = Constraint("log", 0.0, open_below=True)
PROBABILITY = Constraint("linear", 0.0, 1.0)
SIMPLEX = Constraint("simplex", 0.0, 1.0, rank=1)
LOCATION = Constraint(has_units=True)
SCALE = Constraint("log", 0.0, has_units=True, open_below=True)
MAGNITUDE = Constraint("log", 0.0, has_units=True)

_NAMED = {
    "real": REAL,
    "positive": POSITIVE,
    "probability": PROBABILITY,
    "unit_interval": PROBABILITY,
    "simplex": SIMPLEX,
    "location": LOCATION,
    "scale": SCALE,
}
# Pairs, and the classes of numpyro's constraints that put each entry in a range of its own.
_RANGES = {"tuple", "list", "_Real", "_Interval", "_GreaterThan", "_LessThan", "_SoftplusPositive", "_Circular"}


def interval_of(description: Any) -> tuple[Any, Any]:
    """The ends of a range given as a name, a pair or a numpyro constraint."""
    if isinstance(description, str):
        if description not in _NAMED:
            raise ValueError(f"unknown constraint {description!r}: use (low, high) or one of {', '.join(_NAMED)}")
        return _NAMED[description].low, _NAMED[description].high
    if isinstance(description, tuple | list):
        low, high = description
        return -math.inf if low is None else low, math.inf if high is None else high
    description = getattr(description, "base_constraint", description)
    return getattr(description, "lower_bound", -math.inf), getattr(description, "upper_bound", math.inf)


def as_constraint(description: Any) -> Constraint:
    """A constraint from a name, a pair (low, high) or a numpyro constraint."""
    if isinstance(description, Constraint):
        return description
    low, high = (float(end) for end in interval_of(description))
    if isinstance(description, str):
        return _NAMED[description]
    # Classes are known by name, so that numpyro need not be imported.
    base = getattr(description, "base_constraint", description)
    kinds = {kind.__name__ for kind in type(base).__mro__}
    if "_Simplex" in kinds:
        return SIMPLEX
    if not kinds & _RANGES:
        raise ValueError(
            f"the constraint {description} is not a range or a simplex: rewrite the parameter in terms that are, such "
            "as positive increments for an ordered vector"
        )
    if math.isfinite(low) and not math.isfinite(high) and "_GreaterThanEq" not in kinds:
        return Constraint("log", low, open_below=True)
    return Constraint("linear", low, high)
