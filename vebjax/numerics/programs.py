"""`jax.jit` whose compiled programs are bounded in memory, and kept on disk for later processes.

On disk a program lies under a digest of what it computes, so it is never stale. One of the package's own code also has
a `_Shortcut` to there under its name, by which a later process skips tracing too.
"""

import collections
import contextlib
import functools
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered
from jax.tree_util import PyTreeDef

from vebjax.numerics.arrays import is_traced
from vebjax.numerics.devices import CORES, local_device, on_cpu
from vebjax.numerics.precision import Lazy
from vebjax.numerics.program_keys import content_of, digest, name_of, settings, toolchain
from vebjax.numerics.program_store import ProgramStore

Kept = TypeVar("Kept")
CompilerOptions = dict[str, str | bool | int]

# Programs in memory. A fit with its summary uses about ten, and each holds a few MB and up to 200 of the 65,530
# memory mappings that Linux allows.
MOST_LOADED = 96
# Entered around each compilation. The progress line adds itself here.
OBSERVERS: list[Callable[[], contextlib.AbstractContextManager]] = []


class _Program(NamedTuple):
    """It maps a list of leaves to another, so that its file holds none of the arguments' classes or functions."""

    executable: Compiled
    results: PyTreeDef


class _Shortcut(NamedTuple):
    key: str  # of the executable
    results: PyTreeDef


_LOADED: collections.OrderedDict[Hashable, Lazy[_Program]] = collections.OrderedDict()
_LOCK = threading.Lock()
_THREAD = threading.local()


def quick_compilation() -> CompilerOptions | None:
    """For brief work on a CPU: options that compile two to three times faster, for code that may be a little slower."""
    if not on_cpu():
        return None
    options: CompilerOptions = {
        "xla_backend_optimization_level": 1,
        "xla_llvm_disable_expensive_passes": True,
        "xla_disable_hlo_passes": "tree_reduction_rewriter",  # it turns each sum into several kernels
        "xla_cpu_parallel_codegen_split_count": CORES,  # each further part costs time, and memory mappings
    }
    # The older emitters are the faster to compile, where JAX still has them.
    return options | {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else options


def seconds_waited() -> float:
    """By this thread so far, for programs to be loaded or compiled."""
    return getattr(_THREAD, "waited", 0.0)


def unload_programs() -> None:
    """Free the programs in memory."""
    with _LOCK:
        _LOADED.clear()


def _remembered(key: Hashable, make: Callable[[], _Program]) -> _Program:
    """Threads that want one program wait for it, and those that want different ones make them side by side."""
    with _LOCK:
        entry = _LOADED.setdefault(key, Lazy(make))
        _LOADED.move_to_end(key)
        while len(_LOADED) > MOST_LOADED:
            _LOADED.popitem(last=False)
    if entry.is_known:
        return entry.value
    start = time.perf_counter()
    program = entry.value
    _THREAD.waited = seconds_waited() + time.perf_counter() - start
    return program


def _read(store: ProgramStore, key: str, decode: Callable[[bytes], Kept]) -> Kept | None:
    content = store.read(key)
    try:
        return None if content is None else decode(content)
    except Exception:  # whatever the runtime refuses is compiled again
        return None


def _write(store: ProgramStore, key: str, encode: Callable[[Kept], bytes], kept: Kept) -> None:
    with contextlib.suppress(Exception):  # not every backend or result can be serialised, and each has its own error
        store.write(key, encode(kept))


def _serialized(executable: Compiled) -> bytes:
    ids = [device.id for device in executable.runtime_executable().local_devices()]  # type: ignore[union-attr]
    return pickle.dumps((serialize_executable.serialize(executable), ids))


def _deserialized(content: bytes) -> Compiled:
    if b"lapack_" in content:
        # JAX binds LAPACK when it first lowers a call of it. Without that, a loaded program would crash.
        jax.jit(jax.lax.linalg.cholesky).lower(np.eye(1))
    (payload, arguments, results), ids = pickle.loads(content)
    client = local_device().client
    devices = {device.id: device for device in client.devices()}
    return serialize_executable.deserialize_and_load(payload, arguments, results, client, [devices[k] for k in ids])


def _by_shortcut(store: ProgramStore, key: str) -> _Program | None:
    shortcut = _read(store, key, pickle.loads)
    executable = shortcut and _read(store, shortcut.key, _deserialized)
    return _Program(executable, shortcut.results) if shortcut and executable else None


@contextlib.contextmanager
def _observed() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for observer in OBSERVERS:
            stack.enter_context(observer())
        yield


def _leaf_type(leaf: Any) -> tuple:
    kind = jax.typeof(leaf)
    place = leaf.sharding if isinstance(leaf, jax.Array) and leaf.committed else None
    return kind.shape, str(kind.dtype), kind.weak_type, place


class Jitted:
    """Like `jax.jit(function, **options)`, for positional arguments. Options that name arguments are not allowed."""

    def __init__(self, function: Callable, **options: Any) -> None:
        self._function, self._options = function, options

    def __call__(self, *arguments: Any) -> Any:
        return self.prepared(*arguments)(*arguments)

    def prepared(self, *arguments: Any) -> Callable:
        """The function for arguments of these types and shapes, compiled now."""
        if is_traced(arguments) or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self._function
        leaves, structure = jax.tree.flatten(arguments)
        context = tuple(map(_leaf_type, leaves)), repr(self._options), settings()
        name = name_of(self._function, structure)
        key = name or (self._function, structure), context
        executable, results = _remembered(key, functools.partial(self._make, leaves, structure, name, context))
        return lambda *arguments: results.unflatten(executable(jax.tree.leaves(arguments)))

    def _make(self, leaves: list, structure: PyTreeDef, name: str | None, context: tuple) -> _Program:
        # Processes that compute together must all compile or none, so they leave the disk alone.
        store = ProgramStore.of_user() if jax.process_count() == 1 else None
        if store is None:
            with _observed():
                lowered, results = self._lower(leaves, structure, "vebjax")
                return _Program(lowered.compile(), results)
        shortcut_key = digest(name, context, toolchain())
        if name and (found := _by_shortcut(store, shortcut_key)):
            return found
        with _observed():
            # A title that JAX's own cache cannot know: what comes out of that would be serialised without its code.
            lowered, results = self._lower(leaves, structure, f"vebjax_{uuid.uuid4().hex}")
            if (content := content_of(lowered)) is None:
                return _Program(lowered.compile(), results)
            key = digest(content, context, toolchain())
            if (executable := _read(store, key, _deserialized)) is None:
                executable = lowered.compile()
                _write(store, key, _serialized, executable)
        if name:
            _write(store, shortcut_key, pickle.dumps, _Shortcut(key, results))
        return _Program(executable, results)

    def _lower(self, leaves: list, structure: PyTreeDef, title: str) -> tuple[Lowered, PyTreeDef]:
        """Under a new function each time, so that JAX's own caches let go of the program when this module does."""
        structures = []

        def program(leaves: list) -> list:
            outputs, results = jax.tree.flatten(self._function(*structure.unflatten(leaves)))
            structures.append(results)
            return outputs

        program.__name__ = title
        return jax.jit(program, **self._options).lower(leaves), structures[0]
