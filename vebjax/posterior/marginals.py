"""Summaries of one problem's coefficients, from the tilted laws that every method ends with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.laws.mixture import Mixture
from vebjax.numerics.arrays import Array, by_precision, key_from, rows
from vebjax.priors.base import Prior, noise


class Marginals(NamedTuple):
    """Coefficient j's posterior is the average over s of the prior with `parameters[s]`, tilted by
    (t[s, j], d[j]·boost[s]). Only a sampler has more than one s.
    """

    parameters: dict[str, Array]
    t: Array
    d: Array
    boost: Array


class Moments(NamedTuple):
    mean: Array
    var: Array
    null: Array  # P(β = 0)


def _average(prior: Prior, marginals: Marginals, quantity: Callable[..., Any], *arguments: Array) -> Any:
    count = len(marginals.t)

    def one(parameters: dict, t: Array, boost: Array) -> Any:
        own = prior.replace(**parameters)
        own = own.for_sampling() if count > 1 else own
        return own.map(lambda law, t, d, *more: quantity(law.tilt(t, d)[1], *more), t, marginals.d * boost, *arguments)

    draws = marginals.parameters, marginals.t, marginals.boost
    if count == 1:
        return one(*rows(draws, 0))
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, *rows(draws, 0)))
    return lax.scan(
        lambda total, draw: (jax.tree.map(lambda a, b: a + b / count, total, one(*draw)), None), zeros, draws
    )[0]


def moments(prior: Prior, marginals: Marginals) -> Moments:
    def of(law: Mixture) -> tuple[Array, Array, Array, Array]:
        mean = law.mean
        return mean, law.var, mean * mean, law.mass(jnp.zeros_like(mean))

    mean, within, square, null = _average(prior, marginals, of)
    return Moments(mean, within + jnp.maximum(square - mean * mean, 0) if len(marginals.t) > 1 else within, null)


def signs(prior: Prior, marginals: Marginals) -> tuple[Array, Array]:
    """P(β ≤ 0) and P(β ≥ 0), each summed from its own tail so that small values keep their digits."""
    zero = jnp.zeros((), marginals.t.dtype)
    return _average(prior, marginals, lambda law: (law.cdf(zero), law.above(zero) + law.mass(zero)))


def _quantile(law: Mixture, level: Array) -> Array:
    mean, sd = law.mean, jnp.sqrt(law.var)
    reach = 1.001 * sd / jnp.sqrt(jnp.minimum(level, 1 - level))  # by Chebyshev's inequality

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        reached = law.cdf(middle) >= level
        return jnp.where(reached, bracket[0], middle), jnp.where(reached, middle, bracket[1])

    low, high = lax.fori_loop(0, int(by_precision(mean, 56, 26)), halve, (mean - reach, mean + reach))
    return jnp.where((low <= 0) & (high >= 0), 0, high)


def quantiles(prior: Prior, marginals: Marginals, levels: Array) -> Array:
    """For marginals with one s. `levels` broadcasts against the coefficients."""
    return _average(prior, marginals, _quantile, levels)


def independent_draws(prior: Prior, like: Array, marginals: Marginals, seed: Array) -> Array:
    """As many draws as `like` has entries, from marginals with one s."""
    shape = len(like), len(marginals.d)
    return _average(prior, marginals, Mixture.draw, *noise(key_from(seed), shape, marginals.t.dtype))
