"""Compile a nest of scalar loops as one CPU kernel.

XLA's dispatch between operations costs several times the work of a sweep. From JAX 0.11 on it merges such loops
unasked. Before, it must be asked.
"""

import contextvars
import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxprs_in_params

from vebjax.numerics.devices import on_cpu
from vebjax.numerics.programs import CompilerOptions, Jitted

Result = TypeVar("Result")
_ALLOWED = contextvars.ContextVar("kernels_allowed", default=False)

# A kernel cannot hold library fusions, nor operations that are split over threads.
_KERNEL_OPTIONS: CompilerOptions = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter",
    "xla_cpu_multi_thread_eigen": False,
}
# Operations that XLA writes out as plain loops. A product counts only between two vectors.
_ARITHMETIC = re.compile(
    "abs|add|and|broadcast_in_dim|clamp|concatenate|convert_element_type|copy|custom_jvp_call|div|dynamic_slice|eq|erf|"
    "exp|expm1|ge|gt|integer_pow|iota|jit|le|log|log1p|logistic|lt|max|min|mul|ne|neg|not|or|pow|reduce_max|reduce_sum|"
    "reshape|rsqrt|select_n|sign|slice|sqrt|square|squeeze|stop_gradient|sub|tanh"
)


def is_arithmetic(jaxpr: Any) -> bool:
    """Whether traced code may stand in a kernel."""

    def is_allowed(equation: Any) -> bool:
        if equation.primitive.name == "dot_general":
            return all(operand.aval.ndim == 1 for operand in equation.invars)
        inner = jaxprs_in_params(equation.params)
        return bool(_ARITHMETIC.fullmatch(equation.primitive.name)) and all(map(is_arithmetic, inner))

    return all(map(is_allowed, jaxpr.eqns))


def _must_ask() -> bool:
    return on_cpu() and jax.__version_info__ < (0, 11)


def _with_kernels(function: Callable, *arguments: Any) -> Any:
    token = _ALLOWED.set(True)
    try:
        return function(*arguments)
    finally:
        _ALLOWED.reset(token)


def jit_with_kernels(function: Callable, compiler_options: CompilerOptions | None = None, **options: Any) -> Jitted:
    """`Jitted`, in which `as_one_kernel` is heeded."""
    if not _must_ask():
        return Jitted(function, compiler_options=compiler_options, **options)
    flags = (compiler_options or {}) | _KERNEL_OPTIONS
    return Jitted(functools.partial(_with_kernels, function), compiler_options=flags, **options)


def as_one_kernel(loops: Callable[[], Result], is_plain: bool) -> Result:
    """`is_plain` promises arithmetic alone: a kernel cannot hold the sorts or library calls of a user's prior."""
    if not (is_plain and _ALLOWED.get()):
        return loops()
    from jax.experimental.scheduling_groups import xla_metadata_call

    closed, shapes = jax.make_jaxpr(loops, return_shape=True)()

    def kernel(*inputs: Any) -> tuple[list, Any]:
        # XLA aborts on a kernel with an input that optimisation has left unused, so one entry of each is read.
        touched = sum(_first_entry(x) for x in inputs)
        return jax.core.eval_jaxpr(closed.jaxpr, inputs), touched

    call = xla_metadata_call(kernel, xla_cpu_small_call="true", inlineable="false")
    inputs = lax.optimization_barrier(closed.consts)
    outputs, _ = lax.optimization_barrier(call(*inputs))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _first_entry(x: jax.Array) -> jax.Array:
    """As a float, whatever the array holds. That of an empty array is 0."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    return jnp.ravel(x)[:1].astype(float).sum()
