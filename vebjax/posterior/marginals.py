"""Summaries of one problem's coefficients, from the tilted laws that every method ends with."""

import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.laws.mixture import Mixture
from vebjax.numerics.arrays import Array, Table, by_precision, key_from, rows
from vebjax.numerics.padding import Padding
from vebjax.priors.base import Prior, noise

_PASSES_A_SEARCH = 128  # over the fields, which take about as long as a search for θ and its summary


class Marginals(NamedTuple, Generic[Table]):
    """Coefficient j's posterior is the average over s of the prior with `parameters[s]`, tilted by
    (t[s, j], d[j]·boost[s]). Where the fields are the same for every s, `t` has one row.
    """

    parameters: dict[str, Table]
    t: Table
    d: Table
    noise_precision: Table


class Moments(NamedTuple, Generic[Table]):
    mean: Table
    var: Table
    null: Table  # P(β = 0)


def _of_term(
    prior: Prior, marginals: Marginals[Array], quantity: Callable[..., Any], s: Array | int, *arguments: Array
) -> Any:
    """`quantity(tilted law, *arguments)` of every coefficient, under term s of the average."""
    own = prior.replace(**rows(marginals.parameters, s))
    own = own.for_sampling() if len(marginals.noise_precision) > 1 else own
    t, d = marginals.t[s % len(marginals.t)], marginals.d * marginals.noise_precision[s]
    return own.map(lambda law, t, d, *more: quantity(law.tilt(t, d)[1], *more), t, d, *arguments)


def _average(prior: Prior, marginals: Marginals[Array], quantity: Callable[..., Any], *arguments: Array) -> Any:
    count = len(marginals.noise_precision)

    def one(s: Array | int) -> Any:
        return _of_term(prior, marginals, quantity, s, *arguments)

    def add(s: Array, total: Any) -> Any:
        return jax.tree.map(lambda so_far, term: so_far + term / count, total, one(s))

    if count == 1:
        return one(0)
    return lax.fori_loop(0, count, add, jax.tree.map(jnp.zeros_like, jax.eval_shape(one, 0)))


def moments(prior: Prior, marginals: Marginals[Array]) -> Moments[Array]:
    def of(law: Mixture) -> tuple[Array, Array, Array, Array]:
        mean = law.mean
        return mean, law.var, mean * mean, law.mass(jnp.zeros_like(mean))

    mean, within, square, null = _average(prior, marginals, of)
    return Moments(
        mean, within + jnp.maximum(square - mean * mean, 0) if len(marginals.noise_precision) > 1 else within, null
    )


def signs(prior: Prior, marginals: Marginals[Array]) -> tuple[Array, Array]:
    """P(β ≤ 0) and P(β ≥ 0), each summed from its own tail so that small values keep their digits."""
    zero = jnp.zeros((), marginals.t.dtype)
    return _average(prior, marginals, lambda law: (law.cdf(zero), law.above(zero) + law.mass(zero)))


def _quantile(law: Mixture, level: Array, average: Callable[[Array], Array] = lambda x: x) -> Array:
    """Of the law, or of a mixture of laws over which `average` takes a mean."""
    mean = average(law.mean)
    sd = jnp.sqrt(average(law.var + (law.mean - mean) ** 2))
    reach = 1.001 * sd / jnp.sqrt(jnp.minimum(level, 1 - level))  # by Chebyshev's inequality

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        reached = average(law.cdf(middle)) >= level
        return jnp.where(reached, bracket[0], middle), jnp.where(reached, middle, bracket[1])

    low, high = lax.fori_loop(0, int(by_precision(mean, 40, 26)), halve, (mean - reach, mean + reach))
    return jnp.where((low <= 0) & (high >= 0), 0, high)


def quantiles(prior: Prior, marginals: Marginals[Array], levels: Array) -> Array:
    """`levels` broadcasts against the coefficients."""
    of_mixture = functools.partial(_quantile, average=lambda x: lax.pmean(x, "terms"))
    terms = jnp.arange(len(marginals.noise_precision))
    return jax.vmap(lambda s: _of_term(prior, marginals, of_mixture, s, levels), axis_name="terms")(terms)[0]


def _term_by_term(
    prior: Prior, marginals: Marginals[Array], quantity: Callable[..., Array], *arguments: Array
) -> Array:
    """Arguments are (draws, p). Their rows are dealt out to terms that span the average."""
    count, p = arguments[0].shape
    used = min(len(marginals.noise_precision), count)
    terms = jnp.arange(used) * len(marginals.noise_precision) // used
    dealt = [jnp.pad(each, ((0, -count % used), (0, 0)), mode="edge").reshape(-1, used, p) for each in arguments]
    each = terms, *(table.swapaxes(0, 1) for table in dealt)
    values = lax.map(lambda term: _of_term(prior, marginals, quantity, *term), each)
    return values.swapaxes(0, 1).reshape(-1, p)[:count]


def draws_at(prior: Prior, marginals: Marginals[Array], levels: Array) -> Array:
    """(draws, p) coefficients that lie at the given levels of their laws."""
    return _term_by_term(prior, marginals, _quantile, levels)


def independent_draws(prior: Prior, like: Array, p: Array, marginals: Marginals[Array], seed: Array) -> Array:
    """As many draws as `like` has entries. The first p coefficients get the same random numbers however many follow."""
    count, width = len(like), len(marginals.d)
    places = jnp.arange(count)[:, None] * p + jnp.arange(width)
    randoms = (numbers[places] for numbers in noise(key_from(seed), (count * width,), marginals.t.dtype))
    return _term_by_term(prior, marginals, Mixture.draw, *randoms)


def for_all(
    function: Callable,
    prior: Prior,
    laws: Marginals[np.ndarray],
    *each: np.ndarray,
    shared: tuple = (),
    by_coefficient: tuple = (),
    rows: int = 1,
) -> Any:
    """`function(prior, *shared, laws, *each, *by_coefficient)`, one of the above, for every problem of a batch.

    Its results have the coefficients on their last axis, and so many `rows` of them.
    """
    problems, terms = laws.noise_precision.shape
    passes = max(terms, rows)
    padding = Padding.of(prior, (problems, passes, laws.d.shape[-1]), 1 / min(passes, _PASSES_A_SEARCH))
    t, d, by_coefficient = padding.add((laws.t, laws.d, by_coefficient))
    own = laws._replace(t=t, d=d), *each, *by_coefficient
    return padding.cut(padding.run(function, (prior, *shared), own, row_bytes=8 * rows * padding.width))
