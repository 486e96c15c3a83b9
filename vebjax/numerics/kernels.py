"""Compile a nest of scalar loops as one CPU kernel.

XLA's dispatch between operations costs several times the work of a sweep. From JAX 0.11 on it merges such loops
unasked. Before, it must be asked.
"""

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

import jax

Result = TypeVar("Result")
_ALLOWED = contextvars.ContextVar("kernels_allowed", default=False)


def _must_ask() -> bool:
    return jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11)


def jit_with_kernels(function: Callable, **options: Any) -> Callable:
    """`jax.jit`, without the library fusions that the kernel emitter cannot hold. Only here is `as_one_kernel` heeded."""
    if not _must_ask():
        return jax.jit(function, **options)

    def traced(*arguments: Any) -> Any:
        token = _ALLOWED.set(True)
        try:
            return function(*arguments)
        finally:
            _ALLOWED.reset(token)

    return jax.jit(traced, compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""}, **options)


def as_one_kernel(loops: Callable[[], Result], is_plain: bool) -> Result:
    """`is_plain` promises arithmetic alone: the emitter lacks sorts and library calls, which a user's prior might use."""
    if not (is_plain and _ALLOWED.get()):
        return loops()
    from jax.experimental.scheduling_groups import xla_metadata_call

    return xla_metadata_call(loops, xla_cpu_small_call="true", inlineable="false")()
