"""Finite mixtures: the one place where weights are combined, for priors and for their tilts."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from vebjax.numerics.arrays import Array, Numeric, by_precision, take
from vebjax.numerics.special import known_exp, log, reciprocal

# Caps on an exponent over the shift, in float64 and float32. Only components of weight zero reach them, and their
# derivatives must not overflow.
_EXPONENT_CEILINGS = 150.0, 20.0


class ScaledExp(NamedTuple):
    """The number factor·exp(exponent). Keeping the two apart saves a logarithm per component."""

    exponent: Numeric
    factor: Numeric = 1.0


class Component:
    """One component of a mixture, or a vector of components of one kind. Arguments are scalars."""

    mean: Numeric
    var: Numeric

    def tilt(self, t: Array, d: Array) -> tuple[ScaledExp, "Component"]:
        """∫ exp(tb − db²/2) over this law, and the law reweighted by that integrand."""
        raise NotImplementedError

    def envelope(self, d: Array) -> tuple[Numeric, Array]:
        """(a, c) such that the tilt's integral is at most a·exp(ct²/2) for every t."""
        return 1.0, 1 / d

    def cdf(self, b: Array) -> Array:
        """P(B ≤ b)."""
        raise NotImplementedError

    def above(self, b: Array) -> Array:
        """P(B > b)."""
        return 1 - self.cdf(b)

    def draw(self, normal: Array) -> Numeric:
        """The quantile at the same level as a standard normal draw."""
        raise NotImplementedError

    def mass(self, b: Array) -> Array:
        """P(B = b)."""
        return jnp.zeros_like(b)

    def log_density(self, b: Array) -> Array:
        """With respect to length, leaving out any atom."""
        raise NotImplementedError

    def moment(self, order: int) -> Numeric:
        """E[B^order]."""
        raise NotImplementedError

    def cuts(self) -> Numeric:
        """Points that span the law, between which its density is smooth."""
        raise NotImplementedError

    def landmarks(self) -> Array:
        """A few points near which the law may have detail at any scale."""
        raise NotImplementedError

    def rule(self, cuts: Array) -> tuple[Numeric, Array]:
        """Nodes and probabilities, (components, nodes), for integrands that are smooth between the cuts."""
        raise NotImplementedError


def _total(terms: Iterable[Numeric]) -> Array:
    return functools.reduce(operator.add, (jnp.sum(term) for term in terms))


def _weigh(weights: Sequence[Numeric], values: Sequence[ScaledExp]) -> tuple[Array, list[Numeric]]:
    """A shift, and each weight·value over exp(shift), as in log-sum-exp.

    The terms are linear in the weights, so a weight of zero keeps its true derivative.
    """
    pairs = list(zip(weights, values, strict=True))
    largest = [jnp.max(jnp.where(weight > 0, value.exponent, -jnp.inf)) for weight, value in pairs]
    shift = lax.stop_gradient(functools.reduce(jnp.maximum, largest))
    shift = jnp.maximum(shift, jnp.finfo(shift.dtype).min)
    ceiling = by_precision(shift, *_EXPONENT_CEILINGS)

    def capped(excess: Numeric) -> Array:
        return jnp.where(excess < ceiling, excess, ceiling)

    excesses = [capped(value.exponent - shift) for value in values]
    if len(excesses) == 2 and not any(map(jnp.ndim, excesses)):
        # One of the two is zero, so one exponential serves.
        other = lax.stop_gradient(jnp.exp(excesses[0] + excesses[1]))
        powers = [known_exp(excess, jnp.where(excess == 0, 1, other)) for excess in excesses]
    else:
        powers = [jnp.exp(excess) for excess in excesses]
    return shift, [weight * value.factor * power for (weight, value), power in zip(pairs, powers, strict=True)]


def pick(weights: Array, uniform: Array) -> Array:
    """The first place at which the running total of the weights, (K,), passes `uniform`, or else the last."""

    def add(state: tuple[Array, Array], weight: Array) -> tuple[tuple[Array, Array], None]:
        total, place = state
        return (total + weight, place + (total + weight <= uniform)), None

    # On a CPU, `cumsum` takes time in K².
    (_, place), _ = lax.scan(
        add, (jnp.zeros((), weights.dtype), jnp.zeros((), jnp.int32)), lax.stop_gradient(weights[:-1])
    )
    return place


class Mixture:
    """Σₖ weights[k]·components[k], made from (weight, component) pairs. Its methods take scalars, as a `Component`'s.

    A weight may be a vector, for a vector of components. Scalar ones are unrolled, which is much faster than a short
    array axis.
    """

    def __init__(self, *components: tuple[Numeric, Component]) -> None:
        self.weights: tuple[Numeric, ...] = tuple(weight for weight, _ in components)
        self.components: tuple[Component, ...] = tuple(component for _, component in components)

    def average(self, quantity: Callable[[Component], Numeric]) -> Array:
        """Σₖ weights[k]·quantity(components[k])."""
        return _total(
            weight * quantity(component) for weight, component in zip(self.weights, self.components, strict=True)
        )

    def tilt(self, t: Array, d: Array) -> tuple[Array, "Mixture"]:
        """F = log ∫ exp(tb − db²/2) dμ(b), and the tilted law."""
        integrals, tilted = zip(*(component.tilt(t, d) for component in self.components), strict=True)
        if len(tilted) == 1 and jnp.ndim(self.weights[0]) == 0:
            exponent, factor = integrals[0]
            # Adding 0·t gives a constant factor the type of t.
            return exponent + log(factor + 0 * t), Mixture((1.0, tilted[0]))
        shift, terms = _weigh(self.weights, integrals)
        total = _total(terms)
        log_norm = shift + log(total)
        weights = [term * reciprocal(total) for term in terms]
        return log_norm, Mixture(*zip(weights, tilted, strict=True))

    @property
    def mean(self) -> Array:
        return self.average(lambda component: component.mean)

    @property
    def var(self) -> Array:
        mean = self.mean
        return self.average(lambda component: component.var + (component.mean - mean) ** 2)

    def cdf(self, b: Array) -> Array:
        return jnp.clip(self.average(lambda component: component.cdf(b)), 0, 1)

    def above(self, b: Array) -> Array:
        return jnp.clip(self.average(lambda component: component.above(b)), 0, 1)

    def mass(self, b: Array) -> Array:
        return jnp.clip(self.average(lambda component: component.mass(b)), 0, 1)

    def moment(self, order: int) -> Array:
        return self.average(lambda component: component.moment(order))

    def _densities_at(self, b: Array) -> list[ScaledExp]:
        """Densities with respect to the base measure: counting on the atoms, length elsewhere."""
        masses = [component.mass(b) for component in self.components]
        on_atom = _total(masses) > 0
        return [
            ScaledExp(jnp.where(on_atom, jnp.where(mass > 0, 0, -jnp.inf), component.log_density(b)))
            for mass, component in zip(masses, self.components, strict=True)
        ]

    def log_prob(self, b: Array) -> Array:
        """The log of the mass at b if an atom is there, and otherwise of the density."""
        shift, terms = _weigh(self.weights, self._densities_at(b))
        return shift + log(_total(terms))

    def origin(self, b: Array) -> Array:
        """The probability that each component gave rise to b."""
        _, terms = _weigh(self.weights, self._densities_at(b))
        odds = jnp.hstack(terms)
        return odds / odds.sum()

    def draw(self, uniform: Array, normal: Array) -> Array:
        """The uniform picks a component, and the normal a value from it."""
        result: Any = None
        cumulative: Numeric = 0.0
        for weight, component in zip(self.weights, self.components, strict=True):
            value = component.draw(normal)
            if jnp.ndim(weight):
                value = take(
                    jnp.broadcast_to(value, jnp.shape(weight)), pick(jnp.asarray(weight), uniform - cumulative)
                )
            result = value if result is None else jnp.where(uniform < cumulative, result, value)
            cumulative = cumulative + jnp.sum(weight)
        return result

    def first_part_bound(self, uniform: Array, d: Array) -> Array:
        """With the atom at zero first: a t² below which `uniform` is sure to pick it after the tilt.

        The tilt leaves that atom a probability of at least w₀ / (w₀ + rest·exp(curvature·t²/2)), by the envelopes.
        """
        factors, curvatures = zip(*(component.envelope(d) for component in self.components[1:]), strict=True)
        rest = _total(weight * factor for weight, factor in zip(self.weights[1:], factors, strict=True))
        curvature = functools.reduce(jnp.maximum, map(jnp.max, curvatures))
        return 2 * log(self.weights[0] * (1 - uniform) / (uniform * rest)) / curvature

    def cuts(self) -> Array:
        return jnp.hstack([jnp.ravel(component.cuts()) for component in self.components])

    def landmarks(self) -> Array:
        return jnp.hstack([component.landmarks() for component in self.components])

    def rule(self) -> tuple[Array, Array]:
        """Nodes and probabilities for expectations under the law. Every component is cut at the scales of all."""
        cuts = lax.stop_gradient(self.cuts())
        nodes, masses = [], []
        for weight, component in zip(self.weights, self.components, strict=True):
            points, probabilities = component.rule(cuts)
            nodes.append(points)
            masses.append(jnp.atleast_1d(weight) @ probabilities)
        return jnp.hstack(nodes), jnp.hstack(masses)
