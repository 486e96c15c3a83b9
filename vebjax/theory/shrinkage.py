"""The threshold and the two conditions on a prior of Song and Liang (arXiv 1712.08964, Theorem 2.1)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.numerics.arrays import Array, Numeric, cast, float_type
from vebjax.numerics.precision import precision
from vebjax.priors.base import Prior

_LOG_SIZE_RANGE = 60.0  # e^±60 covers any sensible units, and fits in a float32
_BISECTIONS = 50  # leave the logarithm within about 1e-13
_DENSITY_PROBES = 64  # on each side of zero. Their ends are enough for a unimodal prior, and the rest find any dip


class _Bracket(NamedTuple):
    low: Array
    high: Array


def theory_scale(n: float, p: int) -> float:
    """λ = 1/√(n p log p), for unit-variance columns: log λ is of order −log p, as the theory asks."""
    return 1 / math.sqrt(n * p * math.log(max(p, 2)))


def _beyond(prior: Prior, size: Numeric) -> Array:
    """P(|B| > size)."""
    return prior.map(lambda law, size: law.above(size) + law.cdf(-size), size)


@jax.jit
def tail_quantile(prior: Prior, share: Numeric) -> Array:
    """The least a with P(|B| > a) ≤ share."""
    prior = cast(prior, float_type(prior))
    law = prior.law()

    def halve(_: Array, log_size: _Bracket) -> _Bracket:
        middle = (log_size.low + log_size.high) / 2
        too_low = law.above(jnp.exp(middle)) + law.cdf(-jnp.exp(middle)) > share
        return _Bracket(jnp.where(too_low, middle, log_size.low), jnp.where(too_low, log_size.high, middle))

    dtype = float_type(prior)
    start = _Bracket(jnp.asarray(-_LOG_SIZE_RANGE, dtype), jnp.asarray(_LOG_SIZE_RANGE, dtype))
    return jnp.exp(lax.fori_loop(0, _BISECTIONS, halve, start).high)


class Conditions(NamedTuple):
    """P(|β/σ| > radius) = p^−(1+u), and the least density on [−largest, largest] is p^−tail_exponent.

    The theory needs u > 0, and a tail exponent that stays bounded as p grows.
    """

    radius: float
    u: float
    tail_exponent: float
    concentrated: bool
    thick_tailed: bool

    def __str__(self) -> str:
        verdicts = {True: "holds", False: "FAILS"}
        return (
            f"Mass near zero {verdicts[self.concentrated]}: P(|β/σ| > "
            f"{self.radius:.3g}) = p^−(1+u) with u = {self.u:.2f}, "
            "which must be positive.\n"
            f"Tail thickness {verdicts[self.thick_tailed]}: the density at the largest effect is "
            f"p^−{self.tail_exponent:.1f}, and the exponent must be moderate."
        )


def check_shrinkage(
    prior: Prior, n: int, p: int, *, sparsity: int = 1, largest: float = 10.0, most_exponent: float = 10.0
) -> Conditions:
    """Check the conditions for posterior consistency of Song and Liang (arXiv 1712.08964, Theorem 2.1).

    Nearly all the mass must lie within √(sparsity·log p / n)/p of zero, and the tails must be thick enough to cover the
    true effects. The conditions are asymptotic, so "thick enough" is read as a density of at least p^−most_exponent.
    Both are sufficient, not necessary.

    Args:
        prior: An instance: the law of β/σ, on unit-variance columns.
        n, p: The numbers of rows and columns.
        sparsity: How many effects are expected not to be zero.
        largest: The largest effect to cover, in noise SDs.
        most_exponent: The largest tail exponent that counts as moderate.

    Returns:
        `Conditions`, which prints as two sentences.
    """
    radius = math.sqrt(sparsity * math.log(p) / n) / p
    with precision("float64"):
        u = float(-jnp.log(_beyond(prior, radius)) / math.log(p) - 1)
        sizes = jnp.geomspace(radius, largest, _DENSITY_PROBES)
        least_log_density = prior.log_prob(jnp.append(sizes, -sizes)).min()
        exponent = float(-least_log_density / math.log(p))
    return Conditions(radius, u, exponent, concentrated=u > 0, thick_tailed=exponent <= most_exponent)
