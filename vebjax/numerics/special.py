"""Special functions whose derivatives stay right in far tails, where those of `erfcx` and `log_ndtr` do not."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.numerics.arrays import Array

SQRT_2PI = math.sqrt(2 * math.pi)
_MANTISSA_BITS = 52  # of a float64
_LOG_TERMS = 10  # of the series for artanh, whose argument is at most 0.172: the next is below rounding

# The normal tail.
_PIVOT = 4.0  # the x that lands in the middle when [0, ∞) is mapped onto [−1, 1]
_MILLS_DEGREE = 20  # of the polynomial on that interval
_MILLS_FRACTION_DEPTH = 600  # of the continued fraction that it is fitted to, which converges slowly near x = 1
_ASYMPTOTIC_FROM = 100.0  # where the exact third cumulant cancels, and its series takes over

# The exponential integral. These lengths give about 1e-11 on each side of the switch.
_EXP1_SWITCH = 3.0  # from the power series to the continued fraction
_EXP1_SERIES_TERMS = 22
_EXP1_FRACTION_DEPTH = 36


def _horner(coefficients: Sequence[float], x: Array) -> Array:
    """Σₖ coefficients[k]·xᵏ, for two or more coefficients."""
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


@jax.custom_jvp
def reciprocal(x: Array) -> Array:
    """1/x, whose derivatives need no further division."""
    return 1 / x


reciprocal.defjvps(lambda dx, _, x: -dx * reciprocal(x) ** 2)


@jax.custom_jvp
def known_exp(x: Array, value: Array) -> Array:
    """exp(x), when its value is at hand."""
    return value


@known_exp.defjvp
def _known_exp_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    value = known_exp(*primals)
    return value, value * tangents[0]


@jax.custom_jvp
def log(x: Array) -> Array:
    """log x for x ≥ 0. XLA's float64 logarithm is a library call, which keeps the loop around it from vectorising."""
    if x.dtype != jnp.float64:
        return jnp.log(x)
    # x = mantissa·2^power with the mantissa in [√½, √2), whose logarithm is 2·artanh(ratio).
    bits = lax.bitcast_convert_type(x, jnp.int64)
    root_half_bits = np.float64(math.sqrt(0.5)).view(np.int64).item()
    power = (bits - root_half_bits) >> _MANTISSA_BITS
    mantissa = lax.bitcast_convert_type(bits - (power << _MANTISSA_BITS), jnp.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _horner([2 / k for k in range(1, 2 * _LOG_TERMS, 2)], ratio * ratio)
    value = series + power.astype(jnp.int32).astype(x.dtype) * math.log(2)
    return jnp.where(x == 0, -jnp.inf, value + 0 * x)  # the last term passes NaN on


log.defjvps(lambda dx, _, x: dx * reciprocal(x))


@functools.cache
def _remainder_coefficients() -> list[float]:
    """A polynomial in y = (x − 4)/(x + 4) for (x + 4) c(x), where the Mills ratio is 1/(x + 1/(x + c(x)))."""

    def scaled_remainder(y: float) -> float:
        x = _PIVOT * (1 + y) / (1 - y)
        if x < 1:
            mills = SQRT_2PI / 2 * math.exp(x * x / 2) * math.erfc(x / math.sqrt(2))
            return (x + _PIVOT) * (1 / (1 / mills - x) - x)
        fraction = 0.0
        for k in range(_MILLS_FRACTION_DEPTH, 1, -1):
            fraction = k / (x + fraction)
        return (x + _PIVOT) * fraction

    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(scaled_remainder), _MILLS_DEGREE)
    return np.polynomial.chebyshev.cheb2poly(series).tolist()


def _normal_tail(x: Array) -> tuple[Array, Array, Array]:
    """The Mills ratio over exp(min(x, 0)²/2), and the mean and variance of Z − x given Z > x."""
    size = jnp.abs(x)
    inverse = 1 / (size + _PIVOT)
    remainder = inverse * _horner(_remainder_coefficients(), (size - _PIVOT) * inverse)
    excess = 1 / (size + remainder)
    mills = 1 / (size + excess)
    # For x < 0, by the symmetry of the normal law.
    density = jnp.exp(-x * x / 2)
    reflected = SQRT_2PI - mills * density
    hazard = density / reflected
    return (
        jnp.where(x < 0, reflected, mills),
        jnp.where(x < 0, hazard - x, excess),
        jnp.where(x < 0, 1 - hazard * (hazard - x), excess * (remainder - excess)),
    )


@jax.custom_jvp
def normal_tail(x: Array) -> tuple[Array, Array, Array, Array]:
    """(exponent, factor, mean, var): the Mills ratio is factor·exp(exponent); Z − x given Z > x has these moments.

    The exponent counts as a constant, and the factor carries the whole derivative.
    """
    return jnp.minimum(x, 0) ** 2 / 2, *_normal_tail(x)


@normal_tail.defjvp
def _normal_tail_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    (x,), (dx,) = primals, tangents
    exponent, factor, mean, var = normal_tail(x)
    far = jnp.maximum(x, _ASYMPTOTIC_FROM)
    is_near = x < _ASYMPTOTIC_FROM
    exact = (mean + x) * (mean * mean - var)
    asymptotic = (2 - 24 / far**2 + 300 / far**4) / far**3
    third = jnp.where(is_near, exact, asymptotic)  # cumulant
    return (exponent, factor, mean, var), (jnp.zeros_like(dx), -mean * factor * dx, -var * dx, -third * dx)


@functools.cache
def _exp1_fraction() -> tuple[list, list]:
    """Numerator and denominator, in 1/x, of the continued fraction for x eˣ E₁(x)."""
    top, bottom = np.polynomial.Polynomial([1.0]), np.polynomial.Polynomial([1.0])
    for term in range(_EXP1_FRACTION_DEPTH, 0, -1):
        top, bottom = bottom, bottom + np.polynomial.Polynomial([0, (term + 1) // 2]) * top
    return top.coef.tolist(), bottom.coef.tolist()


@jax.jit
def scaled_exp1(x: Array) -> Array:
    """eˣ E₁(x) for x ≥ 0, to about 1e-11."""
    # Each branch gets a harmless argument where it is not used, so that derivatives stay finite.
    small = jnp.where(x < _EXP1_SWITCH, x, 1.0)
    inverse = 1 / jnp.where(x < _EXP1_SWITCH, _EXP1_SWITCH, x)
    powers = range(1, _EXP1_SERIES_TERMS + 1)
    series = [-np.euler_gamma] + [(-1) ** (k + 1) / (k * math.factorial(k)) for k in powers]
    top, bottom = _exp1_fraction()
    near = jnp.exp(small) * (_horner(series, small) - jnp.log(small))
    return jnp.where(x < _EXP1_SWITCH, near, inverse * _horner(top, inverse) / _horner(bottom, inverse))
