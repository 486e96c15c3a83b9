"""Types and small array helpers shared by the traceable code."""

import math
import typing
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Array: TypeAlias = jax.Array  # tracers too
# What users pass, and constants: the parameters of a prior, or a weight that is simply 1.0.
Numeric: TypeAlias = jax.Array | np.ndarray | float
Table = TypeVar("Table", jax.Array, np.ndarray)  # JAX's for one problem, and NumPy's when stacked over a batch
Tree = TypeVar("Tree")

_VECTOR = 16  # rows, of which a chunk holds a multiple: loops over an odd number vectorise badly
_TINY_POWER = 0.45  # of the smallest normal number: just under ½, so that the square is still normal
_ALIGNMENT = 64  # bytes: XLA adopts such memory as it is, where it would copy any other


def as_inputs(*arrays: np.ndarray | np.generic | float) -> tuple[Array, ...]:
    """Host values on their way into compiled code, which takes them as they are. Only their declared type changes."""
    return typing.cast(tuple[Array, ...], arrays)


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    spare = np.zeros(math.prod(shape) + _ALIGNMENT, dtype)
    first = -spare.ctypes.data % _ALIGNMENT // spare.itemsize
    return spare[first : first + math.prod(shape)].reshape(shape)


def float_type(*trees: Any) -> np.dtype:
    """The floating type that the leaves promote to. Python numbers follow the arrays."""
    return np.dtype(jnp.result_type(float, *jax.tree.leaves(trees)))


def cast(tree: Tree, dtype: np.dtype) -> Tree:
    """The tree with every leaf a JAX array of that type."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def epsilon(x: Numeric) -> float:
    """The machine epsilon of x's floating type."""
    return float(jnp.finfo(float_type(x)).eps)


def tiny(x: Numeric) -> float:
    """A positive number that is negligible in any units, yet whose square does not underflow."""
    return float(jnp.finfo(float_type(x)).tiny) ** _TINY_POWER


def by_precision(x: Numeric, double: float, single: float) -> float:
    """One of two constants, for x in float64 and in float32."""
    return double if float_type(x) == np.float64 else single


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def choose(condition: Numeric, if_true: Tree, if_false: Tree) -> Tree:
    """`jnp.where` on every leaf."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def rows(tree: Tree, index: Any) -> Tree:
    """`leaf[index]` for every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def joined(trees: list[Tree]) -> Tree:
    """Trees of NumPy arrays, end to end. A single one is not copied."""
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *parts: np.concatenate(parts), *trees)


def divide(top: Numeric, bottom: Numeric) -> Array:
    """top / bottom, or 0 with a zero gradient where bottom is not positive."""
    return jnp.where(bottom > 0, top / jnp.where(bottom > 0, bottom, 1), 0)


def take(array: Array, index: Array | int) -> Array:
    """array[index] without the negative-index check, which costs as much as the read in a scalar loop."""
    return lax.dynamic_index_in_dim(array, index, 0, keepdims=False, allow_negative_indices=False)


def put(array: Array, index: Array | int, value: Array) -> Array:
    """The array with `value` at `index`: the counterpart of `take`."""
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def take_block(array: Array, index: Array | int, size: int) -> Array:
    """The `size` rows from row index·size on."""
    return lax.dynamic_slice_in_dim(array, index * size, size, allow_negative_indices=False)


def key_from(seed: Array) -> Array:
    """A key from two 32-bit words, whatever generator JAX is set to."""
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def _chunks(arrays: Any, size: int) -> tuple[Any, int]:
    """Equal chunks of at most `size` rows. The last is filled by repetition, so that one body is compiled."""
    length = len(jax.tree.leaves(arrays)[0])
    count = -(-length // size)
    size = min(-(-length // (count * _VECTOR)) * _VECTOR, size)

    def split(leaf: Array) -> Array:
        padding = [(0, count * size - length)] + [(0, 0)] * (leaf.ndim - 1)
        return jnp.pad(leaf, padding, mode="edge").reshape(count, size, *leaf.shape[1:])

    return jax.tree.map(split, arrays), length


def map_in_chunks(function: Callable[..., Tree], arrays: tuple, size: int) -> Tree:
    """`vmap(function)(*arrays)` on at most `size` rows at a time, so that memory is bounded, in reverse mode too."""
    if len(jax.tree.leaves(arrays)[0]) <= size:
        return jax.vmap(function)(*arrays)
    chunks, length = _chunks(arrays, size)
    results = lax.map(jax.checkpoint(lambda chunk: jax.vmap(function)(*chunk)), chunks)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:length], results)


def sum_in_chunks(function: Callable[..., Tree], weights: Array, arrays: tuple, size: int) -> Tree:
    """The total of `function(weights, *arrays)` over chunks. Rows of weight zero must add nothing."""
    if len(weights) <= size:
        return function(weights, *arrays)
    (weights, *chunks), length = _chunks((weights, *arrays), size)
    weights = jnp.where(jnp.arange(weights.size).reshape(weights.shape) < length, weights, 0)
    totals = lax.map(jax.checkpoint(lambda chunk: function(*chunk)), (weights, *chunks))
    return jax.tree.map(lambda leaf: leaf.sum(0), totals)
