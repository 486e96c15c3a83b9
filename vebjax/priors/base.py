"""What every prior family shares."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from vebjax.laws.mixture import Mixture
from vebjax.numerics.arrays import Array, Numeric, cast, float_type, is_traced, map_in_chunks
from vebjax.numerics.devices import chunk_size
from vebjax.priors.constraints import Constraint
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.fixed_components import FixedComponents

Fixed = bool | str | tuple[str, ...] | list[str]
Vector = TypeVar("Vector", Array, np.ndarray)
_CHUNK_NODES = 2**18  # numbers that a chunk of tilts holds: 2 MB in float64, about a CPU's cache


class Tilt(NamedTuple):
    """F = log ∫ exp(tb − db²/2) dμ(b), and the moments of the law that is reweighted by that integrand."""

    log_norm: Array
    mean: Array
    var: Array


def tilt_of(law: Mixture, t: Array, d: Array) -> Tilt:
    """The tilt of one law by one field: t and d are scalars."""
    log_norm, tilted = law.tilt(t, d)
    return Tilt(log_norm, tilted.mean, tilted.var)


def noise(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> tuple[Array, Array]:
    """The random numbers that `Mixture.draw` takes."""
    first, second = jax.random.split(key)
    return jax.random.uniform(first, shape, dtype), jax.random.normal(second, shape, dtype)


class Prior:
    """A law μ_θ for the coefficients, with named parameters.

    A family gives `CONSTRAINTS`, `law` and `starts`. Solvers and samplers know it only by what it declares here.

    Parameters may have leading axes, which make the prior a batch. Array arguments broadcast against those axes and
    each other, and results have the broadcast shape. `fixed` is always a name, several names, or True for all: it
    leaves those parameters out of θ. The length of θ is called k.
    """

    CONSTRAINTS: ClassVar[dict[str, Constraint]]  # each parameter's range, in constructor order
    ALWAYS_FIXED: ClassVar[tuple[str, ...]] = ()  # parameters that no fit moves
    DEFAULT_BOUNDS: ClassVar[dict[str, tuple[float, float]]] = {}  # for a fit, unless the user gives others
    IS_SYMMETRIC: ClassVar[bool] = False  # about zero, whatever the parameters: swaps then skip the prior's ratio

    # Whether θ's information is invertible and its maximum interior, as expansions about the estimate need.
    IS_REGULAR: ClassVar[bool] = True
    SPARSITY_PARAMETER: ClassVar[str | None] = None  # the weight of the atom at zero
    NOISE_PARAMETER: ClassVar[str | None] = None  # a last parameter that is σ itself, for a prior on β/σ

    def __post_init__(self) -> None:
        for name, value in self.parameters().items():
            if isinstance(value, list | tuple) and name in self.__dict__:
                object.__setattr__(self, name, jnp.asarray(value) if is_traced(value) else np.asarray(value, float))

    def law(self) -> Mixture:
        """The prior as a mixture of components, for parameters without leading axes."""
        raise NotImplementedError

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        """Starting points for a global search, along the first axis of every parameter."""
        raise NotImplementedError

    @property
    def constraints(self) -> dict[str, Constraint]:
        """The range of each parameter, by name."""
        return self.CONSTRAINTS

    @property
    def name(self) -> str:
        """The family's name, for reports."""
        return type(self).__name__

    @property
    def has_null(self) -> bool:
        """Whether the law has an atom at zero."""
        return self.sparsity_parameter is not None

    @property
    def sparsity_parameter(self) -> str | None:
        """The name of the weight of the atom at zero, if a parameter is that."""
        return self.SPARSITY_PARAMETER

    @property
    def has_atoms(self) -> bool:
        """Whether any point has mass, so that the law has no density."""
        return self.has_null

    @property
    def fixed_components(self) -> FixedComponents | None:
        """For a mixture of which only the weights are fitted: it gets a convex solver, and conjugate draws."""
        return None

    def placed_for(self, summary: FieldSummary) -> Self | None:
        """The prior with the parameters that the data place, such as a grid's points; None if it has none."""
        return None

    @property
    def span(self) -> tuple[Numeric, Numeric]:
        """The effects that the placed parameters allow for. Parameters may have leading axes."""
        return -jnp.inf, jnp.inf

    @property
    def has_code(self) -> bool:
        """False for a user's family that was read from a file, which holds its parameters alone."""
        return True

    @property
    def cost(self) -> int:
        """Roughly how many numbers one tilt holds."""
        return 2

    @property
    def coefficients(self) -> int | None:
        """How many coefficients the prior describes, if each has its own law."""
        return None

    def of_coefficients(self, index: np.ndarray) -> Self:
        """The prior of those coefficients alone."""
        return self

    def laws(self) -> Callable[[Array], Mixture]:
        """The law of each coefficient by its index. Shared work is done once, outside the caller's loop."""
        law = self.law()
        return lambda _: law

    def refined(self) -> Self | None:
        """The same prior with a finer quadrature rule, or None if its tilt is exact."""
        return None

    @property
    def is_closed_form(self) -> bool:
        """Whether a tilt is plain arithmetic, with neither quadrature nor a user's library calls."""
        return self.coefficients is None and self.refined() is None

    def at_precision(self, d: Array) -> "Prior":
        """The law of the effects whose observations have precision d, for a family where that matters."""
        return self

    def for_sampling(self) -> "Prior":
        """A prior with the same law, or very nearly, whose tilt is cheap to draw from."""
        return self

    def parameters(self) -> dict[str, Array]:
        """Every parameter by name, in constructor order."""
        return {name: getattr(self, name) for name in self.constraints}

    def replace(self, **parameters: Numeric) -> Self:
        """A copy with the named parameters changed, as in `prior.replace(scale=2.0)`."""
        return dataclasses.replace(self, **parameters)  # type: ignore[type-var]

    def validate(self) -> None:
        """Raise if a concrete parameter is out of range."""
        for name, value in self.parameters().items():
            if problem := self.constraints[name].problem_with(value):
                raise ValueError(f"{self.name}: {name} {problem}, got {value}")
        shapes = {np.shape(value) for value in self.parameters().values()}
        if type(self).__dict__.get("CONSTRAINTS") and len(shapes) > 1:
            raise ValueError(f"{self.name}: {', '.join(self.constraints)} must have one entry per component")

    def free_names(self, fixed: Fixed = ()) -> tuple[str, ...]:
        """The parameters that make up θ, in constructor order. An unknown name in `fixed` raises ValueError."""
        if isinstance(fixed, bool):
            fixed = tuple(self.constraints) if fixed else ()
        held = (fixed,) if isinstance(fixed, str) else tuple(fixed)
        if unknown := [name for name in held if name not in self.constraints]:
            raise ValueError(f"{self.name} has no parameter {unknown[0]!r}; it has {', '.join(self.constraints)}")
        return tuple(name for name in self.constraints if name not in held + self.ALWAYS_FIXED)

    def theta(self, fixed: Fixed = ()) -> Array:
        """θ, (k,): the parameters not in `fixed`, in constructor order. K weights count as their first K − 1."""
        values = cast(self.parameters(), float_type(self))
        pieces = [self.constraints[name].free_part(values[name]) for name in self.free_names(fixed)]
        return jnp.concatenate([jnp.zeros(0, float_type(self)), *pieces])

    def split(self, vector: Vector, fixed: Fixed = ()) -> dict[str, Vector]:
        """The stretch of a vector like θ, (k,), that belongs to each free parameter."""
        pieces, start = {}, 0
        for name in self.free_names(fixed):
            size = np.size(getattr(self, name)) - (self.constraints[name].kind == "simplex")
            pieces[name] = vector[start : start + size]
            start += size
        return pieces

    def with_theta(self, theta: Array, fixed: Fixed = ()) -> Self:
        """The inverse of `theta`: a copy whose parameters not in `fixed` are read from `theta`, (k,)."""
        pieces = self.split(theta, fixed).items()
        values = {name: self.constraints[name].complete(piece, getattr(self, name)) for name, piece in pieces}
        return self.replace(**values)

    def _leading_shapes(self) -> dict[str, tuple[int, ...]]:
        """Each parameter's shape without its own axes: empty, unless the prior is a batch."""
        parameters = self.parameters().items()
        return {name: jnp.shape(v)[: jnp.ndim(v) - self.constraints[name].rank] for name, v in parameters}

    def map(self, function: Callable[..., Any], *arrays: Numeric) -> Any:
        """`function(law, *scalars)` over arrays that broadcast with each other and with the parameters."""
        dtype = float_type(self, arrays)
        prior = cast(self, dtype)
        inputs = [jnp.asarray(array, dtype) for array in arrays]
        index = jnp.arange(self.coefficients) if self.coefficients else jnp.zeros((), int)
        leading = prior._leading_shapes()
        shape = jnp.broadcast_shapes(index.shape, *leading.values(), *(array.shape for array in inputs))

        def flatten(array: Array, axes: int) -> Array:
            return jnp.broadcast_to(array, shape + array.shape[axes:]).reshape(-1, *array.shape[axes:])

        def one(parameters: dict, index: Array, *scalars: Array) -> Any:
            return function(prior.replace(**parameters).laws()(index), *scalars)

        flat = [flatten(array, array.ndim) for array in (index, *inputs)]
        varying = {name: flatten(prior.parameters()[name], len(axes)) for name, axes in leading.items() if axes}
        results = map_in_chunks(one, (varying, *flat), self.chunk)
        return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), results)

    @property
    def chunk(self) -> int:
        """How many coordinates to tilt at once."""
        return max(chunk_size(_CHUNK_NODES) // self.cost, 1)

    @jax.jit
    def tilt(self, t: Numeric, d: Numeric) -> Tilt:
        """The posterior of b after an observation t/d with precision d.

        That is the prior reweighted by exp(tb − db²/2). The log of its normalising constant is F, equation (9) of
        arXiv 2601.16842, and its mean and variance are ∂F/∂t and ∂²F/∂t².

        Args:
            t: The observation times its precision, of any shape.
            d: The precision, at least 0, of a shape that broadcasts with t.

        Returns:
            `log_norm`, `mean` and `var`, each of the broadcast shape.
        """
        return self.map(tilt_of, t, d)

    @jax.jit
    def log_prob(self, b: Numeric) -> Array:
        """ℓ(θ; b) for b of any shape, with respect to counting measure on the atoms and length elsewhere."""
        return self.map(Mixture.log_prob, b)

    @jax.jit
    def cdf(self, b: Numeric) -> Array:
        """P(B ≤ b), for b of any shape."""
        return self.map(Mixture.cdf, b)

    @functools.partial(jax.jit, static_argnums=1)
    def moment(self, k: int) -> Array:
        """E[Bᵏ], for a whole number k. One that does not exist is infinite for even k, and NaN for odd k."""
        return self.map(lambda law: law.moment(k) + jnp.zeros((), float_type(self)))

    def sample(self, key: Array, shape: int | tuple[int, ...] = ()) -> Array:
        """Independent draws.

        Args:
            key: A JAX random key.
            shape: That of the result, once broadcast against the parameters' leading axes. If each of p coefficients
                has its own law, the last axis has length p.
        """
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        per_coefficient = (self.coefficients,) if self.coefficients else ()
        shape = jnp.broadcast_shapes(shape, *self._leading_shapes().values(), per_coefficient)
        return self._sample(key, shape)

    @functools.partial(jax.jit, static_argnums=2)
    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.map(Mixture.draw, *noise(key, shape, float_type(self)))

    def score(self, b: Numeric, fixed: Fixed = ()) -> Array:
        """∇ℓ(θ; b) in the parameters not in `fixed`. For b of shape (...), it is (..., k)."""
        return jax.jacfwd(lambda theta: self.with_theta(theta, fixed).log_prob(b))(self.theta(fixed))

    def hessian(self, b: Numeric, fixed: Fixed = ()) -> Array:
        """∇²ℓ(θ; b) in the parameters not in `fixed`. For b of shape (...), it is (..., k, k)."""
        return jax.jacfwd(lambda theta: self.with_theta(theta, fixed).score(b, fixed))(self.theta(fixed))

    def __repr__(self) -> str:
        def show(value: Any) -> str:
            if not isinstance(value, np.ndarray | np.generic | jax.Array) or is_traced(value):
                return repr(value)
            return np.array2string(np.asarray(value), separator=", ", threshold=8, formatter={"all": "{:.4g}".format})

        arguments = ", ".join(f"{name}={show(value)}" for name, value in self.parameters().items())
        return f"{self.name}({arguments})"
