"""Where work runs."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from threadpoolctl import ThreadpoolController

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_SMALL_ACCELERATOR = 2**32  # bytes, assumed where the allocator keeps no statistics
# Where each version of Linux's control groups keeps its limit, by the controller's name.
_CGROUP_LIMITS = {"": ("sys/fs/cgroup", "memory.max"), "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes")}
_LIMITING = threading.RLock()  # held by the thread that has limited BLAS
_ACCELERATOR_CHUNKS = 64  # a CPU's chunks that an accelerator takes at once
_SWEEPS_A_CORE = 32  # problems at once, from which an accelerator sweeps faster than the host's cores


def platform() -> str:
    """That of `jax.default_device`, if one is set."""
    chosen = jax.default_device.value
    return getattr(chosen, "platform", chosen) or jax.default_backend()


def on_cpu() -> bool:
    return platform() == "cpu"


def chunk_size(for_cpu: int) -> int:
    """Chunks that fit a CPU's cache would leave an accelerator idle."""
    return for_cpu if on_cpu() else _ACCELERATOR_CHUNKS * for_cpu


def local_device() -> jax.Device:
    """The first device that belongs to this process."""
    return next(device for device in all_devices() if device.process_index == jax.process_index())


def all_devices() -> list[jax.Device]:
    """Those of every process, unless `jax.default_device` names one."""
    chosen = jax.default_device.value
    return [chosen] if isinstance(chosen, jax.Device) else jax.devices(chosen)


def send(array: np.ndarray | jax.Array, device: jax.Device) -> jax.Array:
    """`jax.device_put`, which would copy out every row of a broadcast array and send them all."""
    if isinstance(array, np.ndarray) and array.strides[:1] == (0,):
        return jnp.broadcast_to(jax.device_put(array[:1], device), array.shape)
    return jax.device_put(array, device)


@functools.cache
def _least_of_all_processes(what: str, value: int) -> int:
    """`what` keeps two numbers apart that happen to be equal on one host alone."""
    from jax.experimental.multihost_utils import process_allgather

    return int(process_allgather(np.float32(value)).min())


def agreed(what: str, value: int) -> int:
    """The least of a number over the processes that compute together, which must all cut their work alike."""
    is_shared = any(device.process_index != jax.process_index() for device in all_devices())
    return _least_of_all_processes(what, value) if is_shared else value


def accelerator_bytes() -> int:
    """The memory of one accelerator: the least, if processes differ."""
    statistics = local_device().memory_stats() or {}
    return agreed("memory", statistics.get("bytes_limit") or _SMALL_ACCELERATOR)


@functools.cache
def memory_limit(root: Path = Path("/")) -> int:
    """The host's memory in bytes, or less if a container or a job scheduler allows less."""
    limits = [psutil.virtual_memory().total]
    listing = root / "proc/self/cgroup"
    lines = listing.read_text().splitlines() if listing.exists() else []
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers in _CGROUP_LIMITS:
            mount, name = _CGROUP_LIMITS[controllers]
            own = Path(group.lstrip("/"))
            files = (root / mount / folder / name for folder in (own, *own.parents))
            texts = (file.read_text().strip() for file in files if os.access(file, os.R_OK))
            limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def host() -> jax.Device:
    """The CPU, unless JAX was told to leave it out."""
    platforms = jax.config.values["jax_platforms"] or "cpu"
    return jax.local_devices(backend="cpu" if "cpu" in platforms else None)[0]


@functools.lru_cache(maxsize=1)
def _libraries(_modules: int) -> ThreadpoolController:
    """The search takes milliseconds, so it is repeated only after an import."""
    return ThreadpoolController()


@contextlib.contextmanager
def serial_blas(is_small: bool = True) -> Iterator[None]:
    """After a product, BLAS's threads spin for a tenth of a second, on cores that compiled code then needs."""
    with contextlib.ExitStack() as stack:
        # The limit is the whole process's: a second thread would save the first one's, and restore that for good.
        if is_small and _LIMITING.acquire(blocking=False):
            stack.callback(_LIMITING.release)
            stack.enter_context(_libraries(len(sys.modules)).limit(limits=1, user_api="blas"))
        yield


def for_sweeps(count: int) -> contextlib.AbstractContextManager:
    """A sweep is a long chain of tiny steps, so a few of them run far faster on the host."""
    if on_cpu() or count >= _SWEEPS_A_CORE * agreed("cores", CORES):
        return contextlib.nullcontext()
    return jax.default_device(host())
