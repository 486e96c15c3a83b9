"""Users' own families: a log-density, a numpyro distribution, or a prior that varies with features."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.laws.gaussian import Zero
from vebjax.laws.mixture import Mixture
from vebjax.laws.quadrature import Density, GaussLegendre, Rule, Support
from vebjax.laws.survey import find_peak, log_distances
from vebjax.numerics.arrays import Array, Numeric, float_type, is_traced, take
from vebjax.numerics.kernels import is_arithmetic
from vebjax.numerics.program_keys import content_of
from vebjax.numerics.pytrees import STATIC, pytree
from vebjax.priors.base import Prior
from vebjax.priors.constraints import LOCATION, POSITIVE, PROBABILITY, REAL, Constraint, as_constraint, interval_of
from vebjax.priors.integrated import Integrated

_POSITIVE_NAMES = {"scale", "sd", "sigma", "tau", "rate", "shape", "concentration", "df", "variance", "precision"}
_KINK_STEP = 1e-3  # of the median distance from the mode: near it, yet clear of a kink there
_MOST_SPEED = 1e3  # of the mode in a parameter. On a flat top, that ratio of derivatives is only rounding
_OWN_RULE_COST = 16  # with a law for each coefficient, every tilt must also survey and tabulate its own density
# A support's signs, by whether its lower and upper ends are finite.
_SIGNS = {(False, False): (-1, 1), (True, False): (1,), (False, True): (-1,), (True, True): (1, -1)}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Named(Prior):
    """Parameters whose names are known only at run time."""

    values: tuple[Array, ...]
    declared: tuple[tuple[str, Constraint], ...] = dataclasses.field(metadata=STATIC)
    function: Callable = dataclasses.field(metadata=STATIC)

    @property
    def constraints(self) -> dict[str, Constraint]:
        return dict(self.declared)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "custom").strip("<>")

    @property
    def sparsity_parameter(self) -> str | None:
        return "null_weight" if "null_weight" in self.constraints else None

    def parameters(self) -> dict[str, Array]:
        return dict(zip(self.constraints, self.values, strict=True))

    def replace(self, **parameters: Numeric) -> Self:
        self.free_names(tuple(parameters))
        values: tuple = tuple((self.parameters() | parameters).values())
        return dataclasses.replace(self, values=values)

    def __getattr__(self, name: str) -> Array:
        if name not in dict(self.__dict__.get("declared", ())):
            raise AttributeError(name)
        return self.parameters()[name]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class _Coded(Named):
    """Compiled code is reused for the same `function`. `reading` tells it apart once a variable of its has changed."""

    reading: str | None = dataclasses.field(default=None, kw_only=True, metadata=STATIC)


def _as_floats(value: Any) -> Numeric:
    """A Python number, which takes the precision of the data, or an array. A tracer is left as it is."""
    if is_traced(value):
        return value
    array = np.asarray(value, float)
    return array if array.ndim else array.item()


def _reading(function: Callable[[Any, Array], Any], prior: Prior, example: Numeric) -> str | None:
    """A digest of what `function(prior, example)` now computes, whatever the parameters' values."""
    try:
        return None if is_traced(prior) else content_of(jax.jit(function).lower(prior, example))
    except Exception:  # a fit, or `check_prior`, says what is wrong with it
        return None


def _declare(params: Mapping[str, Any], constraints: Mapping[str, Any]) -> tuple[tuple, tuple]:
    """The `values` and `declared` of a `Named` prior."""
    if unknown := set(constraints) - set(params):
        raise ValueError(f"constraints names {sorted(unknown)}, but the parameters are {list(params)}")
    values = tuple(_as_floats(value) for value in params.values())
    declared = []
    for name, value in zip(params, values, strict=True):
        default = POSITIVE if name in _POSITIVE_NAMES else REAL
        constraint = as_constraint(constraints.get(name, default))
        declared.append((name, dataclasses.replace(constraint, rank=np.ndim(value))))
    return values, tuple(declared)


@pytree
class Custom(_Coded, Integrated):
    """Made by `from_log_density` and `from_numpyro`."""

    support: Any = dataclasses.field(metadata=STATIC)  # None where `function` builds a numpyro distribution
    signs: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    has_spike: bool = dataclasses.field(metadata=STATIC)
    kinks: tuple[float, ...] = dataclasses.field(metadata=STATIC)

    @property
    def sparsity_parameter(self) -> str | None:
        return "null_weight" if self.has_spike else None

    def _arguments(self) -> dict[str, Array]:
        """The parameters that the user's function takes."""
        return {name: v for name, v in self.parameters().items() if not (self.has_spike and name == "null_weight")}

    def raw_log_density(self, b: Array) -> Array:
        """The user's log-density at one number, not normalised."""
        arguments = self._arguments()
        value = self.function(**arguments).log_prob(b) if self.support is None else self.function(b, **arguments)
        return jnp.asarray(value, b.dtype)

    def ends(self) -> tuple[Array, Array]:
        """Of the support."""
        if self.support is None:
            return interval_of(self.function(**self._arguments()).support)
        is_function = callable(self.support) and not hasattr(self.support, "event_dim")
        return interval_of(self.support(**self._arguments()) if is_function else self.support)

    def _centre(self, dtype: np.dtype) -> Array:
        """The mode, moving with the real parameters as a kink there would."""
        frozen = lax.stop_gradient(self)
        peak = find_peak(frozen.raw_log_density, dtype)
        unbounded = {name: v for name, v in self.parameters().items() if self.constraints[name].low == -math.inf}
        if not unbounded:
            return peak
        one = jnp.ones((), dtype)
        log_median = log_distances(frozen.raw_log_density, peak, sign=one, length=jnp.inf * one, logits=0 * one)
        step = _KINK_STEP * jnp.exp(log_median)

        def imbalance(centre: Array, parameters: dict) -> Array:
            moved = frozen.replace(**parameters)
            return moved.raw_log_density(centre + step) - moved.raw_log_density(centre - step)

        # The mode is a root of the imbalance, so it moves as the implicit function theorem says.
        by_centre, by_parameter = jax.grad(imbalance, (0, 1))(peak, lax.stop_gradient(unbounded))
        for name, value in unbounded.items():
            speed = jnp.nan_to_num(-by_parameter[name] / by_centre, nan=0, posinf=0, neginf=0)
            peak += jnp.sum(jnp.clip(speed, -_MOST_SPEED, _MOST_SPEED) * (value - lax.stop_gradient(value)))
        return peak

    def density(self) -> Density:
        """The law without its spike."""
        dtype = float_type(self)
        if self.signs == (-1, 1):
            support = Support.around(self._centre(dtype))
        else:
            ends = dict(zip((1, -1), self.ends(), strict=True))
            support = Support(tuple(jnp.asarray(ends[sign], dtype) for sign in self.signs), self.signs)
        return Density(self.raw_log_density, support, self.rule, normalized=self.support is None, kinks=self.kinks)

    def law(self) -> Mixture:
        if self.has_spike:
            return Mixture((self.null_weight, Zero()), (1 - self.null_weight, self.density()))
        return Mixture((1.0, self.density()))


def _custom(
    function: Callable, params: dict, constraints: dict, support: Any, null_weight: Any, rule: Rule, kinks: Any
) -> Custom:
    has_spike = null_weight is not None
    if has_spike:
        params = {"null_weight": null_weight} | params
        constraints = {"null_weight": PROBABILITY} | constraints
    values, declared = _declare(params, constraints)
    prior = Custom(values, declared, function, support, (), has_spike, tuple(float(k) for k in kinks), rule=rule)
    has_low, has_high = (is_traced(end) or bool(np.isfinite(end)) for end in prior.ends())
    reading = _reading(lambda own, b: (own.raw_log_density(b), own.ends()), prior, 1.0)
    return dataclasses.replace(prior, signs=_SIGNS[has_low, has_high], reading=reading)


def from_log_density(
    log_prob: Callable,
    params: Mapping[str, Any] | None = None,
    *,
    support: Any = "real",
    constraints: Mapping[str, Any] | None = None,
    null_weight: float | None = None,
    rule: Rule = GaussLegendre(),  # noqa: B008 (immutable)
    kinks: tuple[float, ...] = (),
) -> Prior:
    """A family from a log-density, which is tilted by quadrature.

    Args:
        log_prob: `log_prob(b, **params)`, a JAX function of one number b. It need not be normalised.
        params: The starting value of each parameter, by name: a number, or an array of any shape.
        support: "real", "positive", (low, high), or a function of the parameters that returns such a pair.
        constraints: Maps names to "real", "positive", "probability", "simplex", "location", "scale", (low, high) or a
            numpyro constraint. Names such as `scale`, `rate` and `df` are positive unless declared, and the rest real.
        null_weight: If given, the starting weight of a point mass at zero, which becomes the first parameter.
        rule: `GaussLegendre` or `GaussHermite`.
        kinks: Points other than the mode and the ends where the density is not smooth.

    >>> vb.from_log_density(lambda b, scale: -jnp.abs(b / scale) ** 1.5, {"scale": 1.0}, null_weight=0.5)
    """
    support = tuple(support) if isinstance(support, list) else support
    return _custom(log_prob, dict(params or {}), dict(constraints or {}), support, null_weight, rule, kinks)


def from_numpyro(
    distribution: Callable,
    /,
    *,
    null_weight: float | None = None,
    constraints: Mapping[str, Any] | None = None,
    rule: Rule = GaussLegendre(),  # noqa: B008 (immutable)
    kinks: tuple[float, ...] = (),
    **params: Any,
) -> Prior:
    """A family from a continuous numpyro distribution of one number, which is tilted by quadrature.

    Args:
        distribution: The class, or a function of the parameters that returns a distribution.
        null_weight, rule, kinks: As in `from_log_density`.
        constraints: As in `from_log_density`, where those that the distribution declares will not do.
        **params: The starting value of each parameter.

    >>> vb.from_numpyro(numpyro.distributions.Gamma, concentration=2.0, rate=1.0)
    """
    if hasattr(distribution, "log_prob") and not isinstance(distribution, type):
        raise TypeError(
            "from_numpyro takes the class and its parameters, as in from_numpyro(dist.Gamma, rate=1.0, ...)"
        )
    example = distribution(**params)
    if example.support.is_discrete or example.batch_shape or example.event_shape:
        raise ValueError("from_numpyro needs a continuous law of one number; for a discrete law use vb.Discrete")
    known = {name: constraint for name, constraint in example.arg_constraints.items() if name in params}
    known |= {name: LOCATION for name in ("low", "high") if name in params}
    return _custom(distribution, params, known | dict(constraints or {}), None, null_weight, rule, kinks)


@pytree
class Featured(_Coded):
    """Made by `with_features`."""

    features: Array
    refinements: int = dataclasses.field(default=0, metadata=STATIC)

    def at(self, row: Array) -> Prior:
        """The prior of a coefficient with that row of features."""
        prior = self.function(row, **self.parameters())
        for _ in range(self.refinements):
            prior = prior.refined()
        return prior

    def _example(self) -> Prior:
        """One coefficient's prior, as shapes alone."""
        return jax.eval_shape(lambda prior: prior.at(prior.features[0]), self._single())

    def _single(self) -> Self:
        """A stand-in with every parameter zero, and without leading axes."""
        zeros = {}
        for name, value in self.parameters().items():
            leading_axes = jnp.ndim(value) - self.constraints[name].rank
            zeros[name] = jnp.zeros(jnp.shape(value)[leading_axes:])
        return self.replace(**zeros)

    def laws(self) -> Callable[[Array], Mixture]:
        def law(index: Array) -> Mixture:
            prior = self.at(take(self.features, index))
            return jax.tree.map(lambda leaf: jnp.asarray(leaf, float_type(self)), prior).law()

        return law

    def law(self) -> Mixture:
        raise ValueError("this needs one law for all coefficients, but the prior varies with features")

    def refined(self) -> Self | None:
        is_exact = self._example().refined() is None
        return None if is_exact else dataclasses.replace(self, refinements=self.refinements + 1)

    @property
    def is_closed_form(self) -> bool:
        code = jax.make_jaxpr(lambda prior: prior.at(prior.features[0]))(self._single())
        return self._example().is_closed_form and is_arithmetic(code.jaxpr)

    @property
    def coefficients(self) -> int:
        return len(self.features)

    def of_coefficients(self, index: np.ndarray) -> Self:
        return dataclasses.replace(self, features=self.features[index])

    @property
    def cost(self) -> int:
        return self._example().cost * (1 if self.refined() is None else _OWN_RULE_COST)

    @property
    def has_null(self) -> bool:
        return self._single().at(jnp.asarray(self.features[0])).has_null


def with_features(
    function: Callable, params: Mapping[str, Any], features: Any, *, constraints: Mapping[str, Any] | None = None
) -> Prior:
    """Give coefficient j the prior `function(features[j], **params)`.

    Args:
        function: A JAX function that returns a `Prior`.
        params: The starting value of each parameter, by name: a number, or an array of any shape.
        features: One row for each coefficient, (p,) or (p, ...).
        constraints: As in `from_log_density`.

    >>> def annotated(a, intercept, slope, scale):
    ...     return vb.SpikeSlab(jax.nn.sigmoid(intercept + slope * a), scale)
    >>> vb.with_features(annotated, {"intercept": 0.0, "slope": 0.0, "scale": 1.0}, annotation)
    """
    if not is_traced(features):
        features = np.asarray(features, float)
        if features.ndim == 0 or not np.isfinite(features).all():
            raise ValueError("features must hold one finite row for each coefficient")
    prior = Featured(*_declare(params, constraints or {}), function, features)
    return dataclasses.replace(prior, reading=_reading(lambda own, row: own.at(row), prior, features[0]))
