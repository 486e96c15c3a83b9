"""Run a function of one problem over many: in bounded memory, on every core, device and process."""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vebjax.numerics.arrays import is_traced, map_in_chunks, rows
from vebjax.numerics.devices import (
    CORES,
    accelerator_bytes,
    all_devices,
    for_sweeps,
    local_device,
    on_cpu,
    platform,
    send,
    serial_blas,
)
from vebjax.numerics.kernels import jit_with_kernels
from vebjax.numerics.programs import MOST_LOADED, Jitted, quick_compilation

# A call takes enough problems to repay its dispatch, and few enough that the cores share the work and memory evenly.
_CPU_CHUNK_ROWS = 256
_CPU_CHUNK_BYTES = 2**24
_DEVICE_CHUNK_ROWS = 2**15  # an accelerator needs far more problems a call to be kept busy
_SWEEP_LANES = 4096  # problems a call on an accelerator, where that must be fixed so that one program serves
_STREAMS = 4  # threads that feed a single accelerator, so that copying overlaps computing
_ITEMS_A_CORE = 4  # held at once by `in_order`: enough to even out their costs
_SMALL = 256  # entries, up to which passing an array with each call costs less than placing it once
_WORKSPACE = 64  # an accelerator's working memory per byte of a problem's input and output, generously


def in_parallel(function: Callable[[Any], Any], items: Iterable[Any], threads: int = CORES) -> list[Any]:
    """`map` on all cores. JAX's settings are per thread, so the caller's are carried over."""
    items = list(items)
    x64 = jax.enable_x64.value
    matmul = jax.default_matmul_precision.value
    device = jax.default_device.value
    context = contextvars.copy_context()

    def run(item: Any) -> Any:
        with jax.enable_x64(x64), jax.default_matmul_precision(matmul), jax.default_device(device):
            return context.copy().run(function, item)

    if min(len(items), threads) == 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(run, items))


def in_order(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`map` on all cores, a few items at a time. Each gets one core, since one factorisation uses several poorly."""
    waiting = iter(items)
    while turn := list(itertools.islice(waiting, _ITEMS_A_CORE * CORES)):
        with serial_blas(len(turn) > 1):
            results = in_parallel(function, turn)
        yield from results


def _over_rows(function: Callable, lanes: int, shared: tuple, chunk: tuple) -> Any:
    """The traced part of a batch: `lanes` problems at a time."""

    def one(*problem: Any) -> Any:
        return function(*shared, *problem)

    return lax.map(lambda problem: one(*problem), chunk) if lanes == 1 else map_in_chunks(one, chunk, lanes)


def _over_mesh(mesh: Mesh, run: Callable, shared: tuple, chunk: tuple) -> Any:
    split = PartitionSpec("problems")
    sharded = jax.shard_map(run, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False)
    return sharded(shared, chunk)


@functools.lru_cache(maxsize=MOST_LOADED)
def _jitted(function: Callable, lanes: int, mesh: Mesh | None, sweeps: bool, brief: bool, _platform: str) -> Jitted:
    """`_platform` only keys the cache: the options differ between a CPU and an accelerator."""
    run = functools.partial(_over_rows, function, lanes)
    flags = quick_compilation() if brief else None
    jit = functools.partial(jit_with_kernels if sweeps else Jitted, compiler_options=flags)
    if mesh is None:
        return jit(run)
    return jit(functools.partial(_over_mesh, mesh, run), out_shardings=NamedSharding(mesh, PartitionSpec()))


def _place(tree: Any, mesh: Mesh | None, *axes: str) -> Any:
    """Put arrays on the local device, or on a mesh: split along `axes`, and otherwise copied to each device."""
    if mesh is None:
        device = local_device()
        return jax.tree.map(lambda x: x if _goes_as_it_is(x) else send(x, device), tree)
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    return jax.tree.map(lambda x: jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__), tree)


def _goes_as_it_is(x: Any) -> bool:
    return np.size(x) <= _SMALL and not isinstance(x, jax.Array)


def _rows_per_worker(count: int, workers: int, row_bytes: int) -> int:
    """A power of two, so that batches of many sizes share a few compiled programs."""
    if on_cpu():
        most = min(_CPU_CHUNK_ROWS, _CPU_CHUNK_BYTES // row_bytes)
    else:
        most = min(_DEVICE_CHUNK_ROWS, accelerator_bytes() // (_WORKSPACE * row_bytes))
    even_share = -(-count // workers)
    log_share = (even_share - 1).bit_length()  # rounded up
    log_most = most.bit_length() - 1  # rounded down
    return 1 << max(min(log_share, log_most), 0)


def run_batch(
    function: Callable,
    shared: tuple,
    problems: tuple,
    lanes: int = 1,
    row_bytes: int = 1,
    sweeps: bool = False,
    singly: bool = False,
    brief: bool = False,
) -> Any:
    """Stack `function(*shared, *problem)` over the leading axis of `problems`, as NumPy arrays.

    Args:
        function: A pure function of one problem. Compiled code is cached under it.
        shared: Pytrees that every problem is given whole.
        problems: Pytrees whose leaves are (R, ...), for R problems.
        lanes: How many problems a CPU core takes at once.
        row_bytes: The memory that one problem needs, where that is far more than its input.
        sweeps: Whether the function's time goes into scalar loops.
        singly: Fix the size of a call (one problem, on a CPU), so that a batch that keeps shrinking compiles once.
        brief: Whether the work is short beside a compilation, which is then hurried.
    """
    if is_traced((shared, problems)):
        return _over_rows(function, lanes, shared, problems)
    problems = jax.tree.map(lambda x: x if isinstance(x, jax.Array) and not on_cpu() else np.asarray(x), problems)
    count = len(jax.tree.leaves(problems)[0])
    row_bytes += sum(leaf.nbytes for leaf in jax.tree.leaves(problems)) // count
    with for_sweeps(count) if sweeps or singly else contextlib.nullcontext():
        is_spread = len(all_devices()) > 1 and count > 1
        mesh = Mesh(all_devices(), ("problems",)) if is_spread else None
        local_workers = CORES if on_cpu() else 1
        size = _rows_per_worker(count, mesh.size if mesh else local_workers, row_bytes)
        if singly:
            size = 1 if on_cpu() else _rows_per_worker(_SWEEP_LANES, 1, row_bytes)
        lanes = min(lanes, size) if on_cpu() else size
        jitted = _jitted(function, lanes, mesh, sweeps, brief, platform())
        return _in_chunks(jitted, _place(shared, mesh), problems, size, mesh)


def _in_chunks(jitted: Jitted, shared: tuple, problems: tuple, size: int, mesh: Mesh | None) -> Any:
    """Call `jitted` on `size` problems a device at a time, and join the results."""
    count = len(jax.tree.leaves(problems)[0])
    size *= mesh.size if mesh else 1

    def chunk_from(start: int) -> tuple:
        end = start + size
        # The last chunk is filled by repeating the last problem.
        index = slice(start, end) if end <= count else np.minimum(np.arange(start, end), count - 1)
        chunk = rows(problems, index)
        return _place(chunk, mesh, "problems") if mesh or not on_cpu() else chunk

    first = chunk_from(0)
    compiled = jitted.prepared(shared, first)

    def run(start: int) -> Any:
        return jax.device_get(compiled(shared, chunk_from(start) if start else first))

    local_threads = CORES if on_cpu() else _STREAMS
    threads = 1 if mesh else local_threads  # processes must make their calls in one order
    results = in_parallel(run, range(0, count, size), threads)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)


def batch(function: Callable, *, lanes: int = 1) -> Callable:
    """Like `jax.vmap(function)`, but compiled, in bounded memory, and spread over cores, devices and processes.

    Args:
        function: A pure function of one problem. Keep it between calls, as compiled code is cached under it.
        lanes: How many problems a CPU core takes at once. More pays only for matrix products, since lanes wait for
            the slowest.

    Returns:
        A function whose positional arguments are (R, ...), for R problems, as are its results, in NumPy arrays.

    >>> fit_all = vb.batch(lambda t: vb.estimate(vb.SpikeSlab(0.5, 1.0), t, 1.0))
    >>> fit_all(fields).prior.scale
    """
    return lambda *problems: run_batch(function, (), problems, lanes)
