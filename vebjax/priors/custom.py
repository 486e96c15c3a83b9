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
from vebjax.numerics.pytrees import STATIC, pytree
from vebjax.priors.base import Prior
from vebjax.priors.constraints import LOCATION, POSITIVE, PROBABILITY, REAL, Constraint, as_constraint, interval_of
from vebjax.priors.integrated import Integrated

_POSITIVE_NAMES = {"scale", "sd", "sigma", "tau", "rate", "shape", "concentration", "df", "variance", "precision"}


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


def _declare(params: Mapping[str, Any], constraints: Mapping[str, Any]) -> tuple[tuple, tuple]:
    if unknown := set(constraints) - set(params):
        raise ValueError(f"constraints names {sorted(unknown)}, but the parameters are {list(params)}")
    values = tuple(value if is_traced(value) else np.asarray(value, float)[()] for value in params.values())
    values = tuple(value.item() if isinstance(value, np.generic) else value for value in values)
    declared = []
    for name, value in zip(params, values, strict=True):
        constraint = as_constraint(constraints.get(name, POSITIVE if name in _POSITIVE_NAMES else REAL))
        declared.append((name, dataclasses.replace(constraint, rank=np.ndim(value))))
    return values, tuple(declared)


@pytree
class Custom(Named, Integrated):
    """Made by `from_log_density` and `from_numpyro`."""

    support: Any = dataclasses.field(metadata=STATIC)  # None where `function` builds a numpyro distribution
    signs: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    has_spike: bool = dataclasses.field(metadata=STATIC)
    kinks: tuple[float, ...] = dataclasses.field(metadata=STATIC)

    def _arguments(self) -> dict[str, Array]:
        return {name: v for name, v in self.parameters().items() if not (self.has_spike and name == "null_weight")}

    def raw_log_density(self, b: Array) -> Array:
        arguments = self._arguments()
        value = self.function(**arguments).log_prob(b) if self.support is None else self.function(b, **arguments)
        return jnp.asarray(value, b.dtype)

    def ends(self) -> tuple[Array, Array]:
        if self.support is None:
            return interval_of(self.function(**self._arguments()).support)
        is_function = callable(self.support) and not hasattr(self.support, "event_dim")
        return interval_of(self.support(**self._arguments()) if is_function else self.support)

    def _centre(self, dtype: np.dtype) -> Array:
        """The mode, moving with the real parameters as a kink there would."""
        frozen = lax.stop_gradient(self)
        peak = find_peak(frozen.raw_log_density, dtype)
        movers = {name: v for name, v in self.parameters().items() if self.constraints[name].low == -math.inf}
        if not movers:
            return peak
        one = jnp.ones((), dtype)
        step = 1e-3 * jnp.exp(log_distances(frozen.raw_log_density, peak, one, jnp.inf * one, 0 * one))

        def imbalance(centre: Array, parameters: dict) -> Array:
            moved = frozen.replace(**parameters)
            return moved.raw_log_density(centre + step) - moved.raw_log_density(centre - step)

        by_centre, by_parameter = jax.grad(imbalance, (0, 1))(peak, lax.stop_gradient(movers))
        for name, value in movers.items():
            speed = jnp.nan_to_num(-by_parameter[name] / by_centre, nan=0, posinf=0, neginf=0)
            peak += jnp.sum(jnp.clip(speed, -1e3, 1e3) * (value - lax.stop_gradient(value)))
        return peak

    def density(self) -> Density:
        dtype = float_type(self)
        if self.signs == (-1, 1):
            support = Support.around(self._centre(dtype))
        else:
            ends = dict(zip((1, -1), self.ends(), strict=True))
            support = Support(tuple(jnp.asarray(ends[sign], dtype) for sign in self.signs), self.signs)
        return Density(self.raw_log_density, support, self.rule, self.support is None, self.kinks)

    def law(self) -> Mixture:
        if self.has_spike:
            return Mixture((self.null_weight, Zero()), (1 - self.null_weight, self.density()))
        return Mixture((1.0, self.density()))


def _custom(
    function: Callable, params: dict, constraints: dict, support: Any, null_weight: Any, rule: Rule, kinks: Any
) -> Custom:
    has_spike = null_weight is not None
    if has_spike:
        params, constraints = {"null_weight": null_weight} | params, {"null_weight": PROBABILITY} | constraints
    values, declared = _declare(params, constraints)
    prior = Custom(values, declared, function, support, (), has_spike, tuple(float(k) for k in kinks), rule=rule)
    low, high = (is_traced(end) or bool(np.isfinite(end)) for end in prior.ends())
    signs = {(False, False): (-1, 1), (True, False): (1,), (False, True): (-1,), (True, True): (1, -1)}[low, high]
    return dataclasses.replace(prior, signs=signs)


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
    """A family from `log_prob(b, **params)`, a JAX function of one number b. It need not be normalised.

    `support` is "real", "positive", (low, high), or a function of the parameters that returns such a pair.
    `constraints` maps names to "real", "positive", "probability", "simplex", (low, high) or a numpyro constraint;
    names such as `scale`, `rate` and `df` are positive unless declared, and the rest real. `null_weight` adds a point
    mass at zero. `kinks` lists points other than the mode and the ends where the density is not smooth.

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
    """A family from a numpyro distribution class, or a function that returns a distribution, and starting values.

    >>> vb.from_numpyro(numpyro.distributions.Gamma, concentration=2.0, rate=1.0)
    """
    if hasattr(distribution, "log_prob") and not isinstance(distribution, type):
        raise TypeError(
            "from_numpyro takes the class and its parameters, as in from_numpyro(dist.Gamma, rate=1.0, ...)"
        )
    example = distribution(**params)
    if example.support.is_discrete or example.batch_shape or example.event_shape:
        raise ValueError("from_numpyro needs a continuous law of one number; for a discrete law use vb.Discrete")
    known = {name: rule for name, rule in example.arg_constraints.items() if name in params}
    known |= {name: LOCATION for name in ("low", "high") if name in params}
    return _custom(distribution, params, known | dict(constraints or {}), None, null_weight, rule, kinks)


@pytree
class Featured(Named):
    """Made by `with_features`."""

    features: Array
    refinements: int = dataclasses.field(default=0, metadata=STATIC)

    def at(self, row: Array) -> Prior:
        prior = self.function(row, **self.parameters())
        for _ in range(self.refinements):
            prior = prior.refined()
        return prior

    def _example(self) -> Prior:
        return jax.eval_shape(lambda prior: prior.at(prior.features[0]), self._single())

    def _single(self) -> Self:
        """Itself, or its first member if the parameters have leading axes."""
        ranks = self.constraints
        return self.replace(
            **{n: jnp.zeros(jnp.shape(v)[jnp.ndim(v) - ranks[n].rank :]) for n, v in self.parameters().items()}
        )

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
    def coefficients(self) -> int:
        return len(self.features)

    @property
    def cost(self) -> int:
        return self._example().cost * (1 if self.refined() is None else 16)

    @property
    def has_null(self) -> bool:
        return self._single().at(jnp.asarray(self.features[0])).has_null


def with_features(
    function: Callable, params: Mapping[str, Any], features: Any, *, constraints: Mapping[str, Any] | None = None
) -> Prior:
    """Give coefficient j the prior `function(features[j], **params)`. `constraints` is as in `from_log_density`.

    >>> def annotated(a, intercept, slope, scale):
    ...     return vb.SpikeSlab(jax.nn.sigmoid(intercept + slope * a), scale)
    >>> vb.with_features(annotated, {"intercept": 0.0, "slope": 0.0, "scale": 1.0}, annotation)
    """
    if not is_traced(features):
        features = np.asarray(features, float)
        if features.ndim == 0 or not np.isfinite(features).all():
            raise ValueError("features must hold one finite row for each coefficient")
    return Featured(*_declare(params, constraints or {}), function, features)
