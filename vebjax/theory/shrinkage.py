"""The shrinkage paper's threshold, and its two conditions on a prior (Song and Liang, Theorem 2.1)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.numerics.arrays import Array, Numeric, cast, float_type
from vebjax.numerics.precision import precision
from vebjax.priors.base import Prior


def theory_scale(n: float, p: int) -> float:
    """λ = 1/√(n p log p), for unit-variance columns: log λ is of order −log p, as the theory asks."""
    return 1 / math.sqrt(n * p * math.log(max(p, 2)))


def _beyond(prior: Prior, size: Numeric) -> Array:
    return prior.map(lambda law, size: law.above(size) + law.cdf(-size), size)


@jax.jit
def tail_quantile(prior: Prior, share: Numeric) -> Array:
    """The least a with P(|B| > a) ≤ share."""
    prior = cast(prior, float_type(prior))
    law = prior.law()

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        too_low = law.above(jnp.exp(middle)) + law.cdf(-jnp.exp(middle)) > share
        return jnp.where(too_low, middle, bracket[0]), jnp.where(too_low, bracket[1], middle)

    return jnp.exp(lax.fori_loop(0, 50, halve, cast((-60.0, 60.0), float_type(prior)))[1])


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
    """Check a prior for β/σ, on unit-variance columns, at a given size of problem.

    The mass must lie within √(sparsity·log p / n)/p of zero. The conditions are asymptotic, so "thick enough" is read
    as a density of at least p^−most_exponent for effects up to `largest` noise SDs. Both are sufficient, not necessary.
    """
    radius = math.sqrt(sparsity * math.log(p) / n) / p
    with precision("float64"):
        u = float(-jnp.log(_beyond(prior, radius)) / math.log(p) - 1)
        sizes = jnp.geomspace(radius, largest, 64)
        exponent = float(-prior.log_prob(jnp.append(sizes, -sizes)).min() / math.log(p))
    return Conditions(radius, u, exponent, u > 0, exponent <= most_exponent)
