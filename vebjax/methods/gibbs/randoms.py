"""The random numbers of one iteration of the sampler, all from a single call of the cipher."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry_2x32

from vebjax.numerics.arrays import Array


class SweepRandoms(NamedTuple):
    uniform: Array  # with `normal`, a coefficient's draw
    normal: Array
    swap: Array
    step: Array  # standard normals, for θ
    stretch: Array  # uniform, for the length of that step
    log_uniform: Array
    backward: Array
    chi_square: Array  # NaN, rarely and regardless of the chain's state, where there is none this time


def _chi_square(freedom: Array, uniform: Array, normal: Array) -> Array:
    """One round of Marsaglia and Tsang's rejection method."""
    shape = freedom / 2 - 1 / 3
    cube = (1 + normal * lax.rsqrt(9 * shape)) ** 3
    accepted = jnp.log(uniform) < normal**2 / 2 + shape * (1 - cube + jnp.log(cube))
    return jnp.where(accepted, 2 * shape * cube, jnp.nan)


def draw_randoms(seed: Array, iteration: Array, p: int, size: int, freedom: Array) -> SweepRandoms:
    """For p coefficients and `size` coordinates of θ. 32 bits a number are ample, at a sixth of the usual cost."""
    key = seed[0], seed[1] + iteration.astype(jnp.uint32)
    width, dtype = (p + size + 3) // 2 * 2, freedom.dtype  # even, as the cipher takes pairs
    bits = threefry_2x32(key, jnp.arange(3 * width, dtype=jnp.uint32)).reshape(3, width)
    spare_bits = max(32 - jnp.finfo(dtype).nmant, 0)  # which would round a uniform up to 1
    uniform, swap = ((bits[:2] >> spare_bits).astype(dtype) + 0.5) * 2.0 ** (spare_bits - 32)
    signed_uniform = ((bits[2] >> 9).astype(jnp.float32) + 0.5) * 2.0**-22 - 1
    normal = (2**0.5 * lax.erf_inv(signed_uniform)).astype(dtype)
    return SweepRandoms(
        uniform=uniform[:p],
        normal=normal[:p],
        swap=swap[:p],
        step=normal[p : p + size],
        stretch=uniform[-2],
        log_uniform=jnp.log(swap[-1]),
        backward=swap[-2] < 0.5,
        chi_square=_chi_square(freedom, uniform[-1], normal[-1]),
    )
