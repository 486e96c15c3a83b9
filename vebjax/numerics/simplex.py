"""Mixture weights of maximum likelihood, by sequential quadratic programming, to a certified optimum.

Maximising Σᵢ cᵢ log (Lx)ᵢ on the simplex is the same as maximising it minus (Σc)(Σx) over x ≥ 0
(Kim, Carbonetto, Stephens and Anitescu 2020), so each step is a non-negative least-squares problem.
"""

import jax.numpy as jnp
from jax import lax

from vebjax.numerics.arrays import Array, by_precision, epsilon, sum_in_chunks
from vebjax.numerics.driver import NEWTON_STEPS, Maximum
from vebjax.numerics.linalg import cholesky_solve, restrict


def _nonnegative_quadratic(matrix: Array, linear: Array) -> Array:
    """argmin ½ yᵀMy − bᵀy over y ≥ 0, growing the support from nothing, since few weights end positive."""
    scale = lax.rsqrt(jnp.diagonal(matrix))
    matrix, linear = matrix * scale[:, None] * scale, linear * scale
    index = jnp.arange(len(linear))

    def advance(state: tuple) -> tuple:
        y, support, _, steps = state
        target = cholesky_solve(restrict(matrix, support), jnp.where(support, linear, 0))
        reach = jnp.where(target < 0, y / (y - target), jnp.inf)
        blocked = reach.min() < 1
        leaving = blocked & (index == reach.argmin())
        y = jnp.where(leaving, 0, jnp.maximum(y + jnp.minimum(reach.min(), 1) * (target - y), 0))
        pull = jnp.where(support, 0, linear - matrix @ y)
        entering = ~blocked & (index == pull.argmax()) & (pull > 8 * epsilon(y) * jnp.abs(linear))
        return y, (support & ~leaving) | entering, blocked | entering.any(), steps + 1

    start = jnp.zeros_like(linear), index == linear.argmax(), True, 0
    return scale * lax.while_loop(lambda state: state[2] & (state[3] < 5 * len(index)), advance, start)[0]


def maximize_weights(likelihoods: Array, counts: Array, start: Array, max_steps: Array | int | None = None) -> Maximum:
    """`likelihoods` is (observations, components). Converged means that no weights do better by over 1e-6."""
    total = counts.sum()
    shares = counts / total
    tolerance = by_precision(start, 1e-6, 1e-3) + 64 * epsilon(start) * total

    def curvature(shares: Array, chunk: Array, density: Array) -> Array:
        scaled = chunk * (jnp.sqrt(shares) / density)[:, None]
        return scaled.T @ scaled

    def assess(x: Array, steps: Array | int) -> tuple:
        density = jnp.where(counts > 0, likelihoods @ x, 1)
        slope = (shares / density) @ likelihoods
        return x, density, slope, total * jnp.log(slope.max()), steps  # the gap bounds any gain, by Jensen

    def advance(state: tuple) -> tuple:
        x, density, slope, _, steps = state
        hessian = sum_in_chunks(curvature, shares, (likelihoods, density), 4096)
        hessian += jnp.diag(by_precision(x, 1e-11, 1e-5) * (jnp.diagonal(hessian) + 1e-6))
        step = _nonnegative_quadratic(hessian, hessian @ x + slope - 1) - x
        change = jnp.where(counts > 0, likelihoods @ step / density, 0)

        def too_long(length: Array) -> Array:
            gain = shares @ jnp.log1p(length * change) - length * step.sum()
            return ~(gain >= -16 * epsilon(x)) & (length > 1e-8)

        # No observation may lose most of its density in a step: winning it back takes many.
        longest = jnp.minimum(1, 0.9 / jnp.maximum(-change.min(), 0.5))
        x = x + lax.while_loop(too_long, lambda length: length / 2, longest) * step
        return assess(x / x.sum(), steps + 1)

    def unfinished(state: tuple) -> Array:
        return (state[3] > tolerance) & (state[4] < (NEWTON_STEPS if max_steps is None else max_steps))

    x, density, _, gap, steps = lax.while_loop(unfinished, advance, assess(0.999 * start + 0.001 / len(start), 0))
    return Maximum(x, counts @ jnp.log(density), gap <= tolerance, steps)
