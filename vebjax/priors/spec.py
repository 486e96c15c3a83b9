"""What to fit: a prior, which of its parameters are free, within what bounds, and from where."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from vebjax.numerics.arrays import Array, cast, float_type, rows
from vebjax.numerics.programs import Jitted
from vebjax.numerics.pytrees import STATIC, pytree
from vebjax.priors.base import Fixed, Prior
from vebjax.priors.constraints import Constraint, interval_of
from vebjax.priors.field_summary import FieldSummary

Bounds = Mapping[str, tuple[Any, Any]] | None

_MOST_SHRINKAGE = 100  # of a positive parameter that a correction would otherwise take to zero or below
_EDGE_MARGIN = 1e-7  # of a starting weight from 0 and 1: about the least that float32 tells from 1


@pytree
class PriorSpec:
    """A prior, and how to search over its parameters.

    With `is_global`, `prior` gives only the family and the shapes, and starts come from the data.
    """

    prior: Prior
    bounds: dict[str, tuple[Array, Array]]
    fixed: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    optimizer: Any = dataclasses.field(metadata=STATIC)
    is_global: bool = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(cls, prior: Prior | type[Prior], fixed: Fixed = (), bounds: Bounds = None, optimizer: Any = None) -> Self:
        """From the arguments of `estimate`, which are checked here."""
        is_global = isinstance(prior, type) and issubclass(prior, Prior)
        if isinstance(prior, type) and is_global:
            if fixed:
                raise ValueError(f"fixed needs values to hold: pass an instance of {prior.__name__}, not the class")
            prior = _placeholder(prior)  # type: ignore[arg-type]
        if not isinstance(prior, Prior):
            raise TypeError(f"prior must be a family such as vb.SpikeSlab, or an instance of one; got {prior!r}")
        free = prior.free_names(fixed)
        prior.free_names(tuple(bounds or ()))  # raises for an unknown name
        if weights := [name for name in bounds or () if prior.constraints[name].kind == "simplex"]:
            raise ValueError(f"{weights[0]} lie on a simplex and take no bounds")
        given = {**prior.DEFAULT_BOUNDS, **(bounds or {})}
        ends = {name: interval_of(tuple(pair)) for name, pair in given.items() if name in free}
        held = tuple(name for name in prior.constraints if name not in free)
        return cls(prior, ends, held, optimizer, is_global)

    @property
    def free(self) -> tuple[str, ...]:
        """The names of the parameters that are fitted."""
        return self.prior.free_names(self.fixed)

    def starting_at(self, prior: Prior) -> Self:
        """The same search, started at the given prior."""
        return dataclasses.replace(self, prior=prior, is_global=False)

    def with_start(self, parameters: dict[str, Array]) -> Self:
        """The same search, started at the given parameters."""
        return self.starting_at(self.prior.replace(**parameters))

    def with_weights(self, weights: Array) -> Prior:
        """The prior with new weights on its fixed components."""
        (name,) = self.free
        return self.prior.replace(**{name: weights})

    @property
    def sparsity_index(self) -> int | None:
        """The place in θ of the weight of the atom at zero, if that is learned."""
        name = self.prior.sparsity_parameter
        return self.theta_names.index(name) if name in self.free else None

    def limits(self, name: str) -> tuple[Array, Array]:
        """The range of a parameter: its constraint within the user's bounds."""
        constraint = self.prior.constraints[name]
        low, high = self.bounds.get(name, (-np.inf, np.inf))
        dtype = float_type(self.prior)
        return jnp.maximum(cast(low, dtype), constraint.low), jnp.minimum(cast(high, dtype), constraint.high)

    @property
    def theta_names(self) -> list[str]:
        """The parameter that each entry of θ belongs to."""
        entries = np.zeros(sum(np.size(value) for value in self.prior.parameters().values()))
        return [name for name, piece in self.prior.split(entries, self.fixed).items() for _ in piece]

    def where(self, condition: Callable[[Constraint], bool]) -> np.ndarray:
        """Which entries of θ have a constraint that meets the condition."""
        return np.array([condition(self.prior.constraints[name]) for name in self.theta_names], bool)

    def nearest_allowed(self, theta: Array) -> Prior:
        """The prior at θ, moved inside its limits. A parameter that must be positive keeps a hundredth of its value."""
        parameters = {}
        for name in self.free:
            constraint = self.prior.constraints[name]
            low, high = self.limits(name)
            if constraint.open_below:
                room = getattr(self.prior, name) - constraint.low
                low = jnp.maximum(low, constraint.low + room / _MOST_SHRINKAGE)
            value = jnp.clip(getattr(self.prior.with_theta(theta, self.fixed), name), low, high)
            parameters[name] = value / value.sum() if constraint.kind == "simplex" else value
        return self.prior.replace(**parameters)


def _zero_member(family: type[Prior]) -> Prior:
    shapes = jax.eval_shape(lambda x: rows(family.starts(FieldSummary(x, x, x)), 0), np.ones(2, np.float32))
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), shapes)


@functools.cache
def _placeholder(family: type[Prior]) -> Prior:
    """A member of the family with the right shapes, and every parameter zero. As a program, it is traced only once."""
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape), Jitted(functools.partial(_zero_member, family))())


@dataclasses.dataclass
class Coordinates:
    """The free parameters as a vector in a box, with `unit` as the unit of β, so that the entries are of order one."""

    spec: PriorSpec
    unit: Array

    def _each(self, entries: Callable[[str, Constraint, Array], Array]) -> Array:
        """`entries(name, constraint, value)` for each free parameter, joined into one vector."""
        prior = self.spec.prior
        pieces = [entries(name, prior.constraints[name], getattr(prior, name)) for name in self.spec.free]
        return jnp.concatenate([jnp.zeros(0, self.unit.dtype), *pieces])

    def encode(self, prior: Prior) -> Array:
        """The coordinates, (k,), of a member of the spec's family."""
        return self._each(lambda name, constraint, _: constraint.encode(getattr(prior, name), self.unit))

    def decode(self, x: Array) -> Prior:
        """The prior at coordinates x, (k,)."""
        prior = self.spec.prior
        parameters = {}
        for name, piece in prior.split(x, self.spec.fixed).items():
            parameters[name] = prior.constraints[name].decode(piece, self.unit, like=getattr(prior, name))
        return prior.replace(**parameters)

    def _end(self, side: int) -> Array:
        """A corner of the box: the lower for side 0, and the upper for side 1."""

        def entries(name: str, constraint: Constraint, value: Array) -> Array:
            if constraint.kind == "simplex":
                return jnp.full(len(value) - 1, side, self.unit.dtype)
            limit = self.spec.limits(name)[side]
            return constraint.encode(jnp.broadcast_to(limit, value.shape), self.unit)

        return self._each(entries)

    @property
    def lower(self) -> Array:
        return self._end(0)

    @property
    def upper(self) -> Array:
        return self._end(1)

    def away_from_edges(self, x: Array, smallest_scale: Array) -> Array:
        """A start off the places where the likelihood is flat or its slope unbounded: zero scales and weights."""
        is_weight = self.spec.where(lambda c: (c.low, c.high) == (0, 1))
        x = jnp.where(is_weight, jnp.clip(x, _EDGE_MARGIN, 1 - _EDGE_MARGIN), x)
        is_scale = self.spec.where(lambda c: c.is_scale)
        x = jnp.where(is_scale, jnp.maximum(x, jnp.log(smallest_scale / self.unit)), x)
        return jnp.clip(x, self.lower, self.upper)
