"""The sampler's random numbers. Each is a cipher's output for its own place, so none depends on how work is split."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry_2x32

from vebjax.numerics.arrays import Array

# Where each use's counters begin. They leave room for 50 million coefficients.
_FOR_MOVES, _FOR_SWAPS, _FOR_LABELS, _FOR_SWEEPS, _FOR_RELOCATIONS = map(np.uint32, (0, 2**16, 2**28, 2**29, 2**31))


class MoveRandoms(NamedTuple):
    step: Array  # standard normals, for θ
    stretch: Array  # uniform, for the length of that step
    log_uniform: Array
    chi_square: Array  # NaN, rarely and regardless of the chain's state, where there is none this time


class Stream(NamedTuple):
    """The numbers of one chain in one iteration. 32 bits each are ample, at a sixth of the usual cost."""

    seed: Array  # two 32-bit words
    iteration: Array

    def _bits(self, first: Array | np.uint32, count: int) -> Array:
        """(2, count), since the cipher takes pairs."""
        key = self.seed[0], self.seed[1] + self.iteration.astype(jnp.uint32)
        counters = jnp.asarray(first, jnp.uint32) + jnp.arange(2 * count, dtype=jnp.uint32)
        return threefry_2x32(key, counters).reshape(2, count)

    def for_sweep(self, number: Array, size: int, dtype: np.dtype) -> tuple[Array, Array]:
        """A uniform and a normal for each coefficient of the iteration's `number`-th sweep of a block."""
        first, second = self._bits(_FOR_SWEEPS + 2 * size * number.astype(jnp.uint32), size)
        return _uniform(first, dtype), _normal(second, dtype)

    def for_relocation(self, number: Array, dtype: np.dtype) -> tuple[Array, Array]:
        """Four uniforms and four normals, for the relocation before that sweep."""
        first, second = self._bits(_FOR_RELOCATIONS + 8 * number.astype(jnp.uint32), 4)
        return _uniform(first, dtype), _normal(second, dtype)

    def for_swaps(self, number: Array, size: int, dtype: np.dtype) -> Array:
        """A uniform for each of an even number of coefficients, in the iteration's `number`-th round of swaps."""
        return _uniform(self._bits(_FOR_SWAPS + size * number.astype(jnp.uint32), size // 2).ravel(), dtype)

    def for_labels(self, size: int, dtype: np.dtype) -> Array:
        """A uniform for each of an even number of coefficients, to pick its component."""
        return _uniform(self._bits(_FOR_LABELS, size // 2).ravel(), dtype)

    def for_move(self, number: int, size: int, freedom: Array) -> MoveRandoms:
        """For the iteration's `number`-th move of θ's `size` coordinates, and a chi-square with that `freedom`."""
        first, second = self._bits(_FOR_MOVES + 2 * (size + 3) * number, size + 3)
        uniform, normal = _uniform(first, freedom.dtype), _normal(second, freedom.dtype)
        chi_square = _chi_square(freedom, uniform[2], normal[-1])
        return MoveRandoms(normal[:size], uniform[0], jnp.log(uniform[1]), chi_square)

    def coin(self) -> Array:
        return self._bits(_FOR_MOVES, 1)[0, 0] % 2 == 1


def _uniform(bits: Array, dtype: np.dtype) -> Array:
    spare_bits = max(32 - jnp.finfo(dtype).nmant, 1)  # which would round it up to 1, or make the integer negative
    return ((bits >> spare_bits).astype(jnp.int32).astype(dtype) + 0.5) * 2.0 ** (spare_bits - 32)


def _normal(bits: Array, dtype: np.dtype) -> Array:
    return (2**0.5 * lax.erf_inv(2 * _uniform(bits, np.dtype(np.float32)) - 1)).astype(dtype)


def _chi_square(freedom: Array, uniform: Array, normal: Array) -> Array:
    """One round of Marsaglia and Tsang's rejection method."""
    shape = freedom / 2 - 1 / 3
    cube = (1 + normal * lax.rsqrt(9 * shape)) ** 3
    accepted = jnp.log(uniform) < normal**2 / 2 + shape * (1 - cube + jnp.log(cube))
    return jnp.where(accepted, 2 * shape * cube, jnp.nan)
