"""Names for compiled programs that hold across processes, and change with anything that could change the code."""

import dataclasses
import enum
import functools
import hashlib
import os
import platform
import re
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import optax

from vebjax.numerics.devices import CORES, local_device, on_cpu

# Code whose version is part of every key, so that its name says what it does.
_KNOWN_PACKAGES = {"vebjax", "optax", "jax", "jaxlib", "numpy", "builtins"}
_PLAIN = type(None), bool, int, float, str, bytes, np.dtype
_UNSET = types.CellType()
_REMEMBERED = 256  # names, since finding one takes as long as a small program runs
_DEEPEST = 40  # levels of nesting, beyond which a value must refer to itself
# JAX's settings, bar those that say only what it reports and keeps.
_SETTINGS = [name for name in sorted(jax.config.values) if not re.search("cache|_log_|logging|traceback|dump", name)]


class _ForeignCode(Exception):
    """A user's function or class. It may read anything, so only tracing it shows what it does."""


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _source_digest() -> str:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")) if path.is_file()]
    # Installed without sources, the code cannot be told from another version's.
    return hashlib.sha256(b"\0".join(sources) or os.urandom(16)).hexdigest()


_SOURCE = _source_digest()  # on import, since the files may later change under a running process


@functools.cache
def _processor() -> list[str]:
    """Hosts that share a home folder may differ in their instructions."""
    listing = Path("/proc/cpuinfo")
    if not listing.exists():
        return [platform.machine(), platform.node()]
    return sorted(set(re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", listing.read_text(), re.MULTILINE)))


def toolchain() -> tuple:
    """The compiler and the hardware."""
    device = local_device()
    versions = sys.version, *(module.__version__ for module in (jax, jaxlib, np, optax))
    hardware = _processor(), CORES, device.client.platform_version, device.device_kind, jax.device_count()
    return versions, hardware, os.environ.get("XLA_FLAGS")


def settings() -> str:
    """What this thread has asked of JAX, such as the precision and the device."""
    values = jax.config.values
    return repr([on_cpu(), *(values[name] for name in _SETTINGS)])


def content_of(lowered: jax.stages.Lowered) -> str | None:
    """A digest of all that a program computes, or None if it calls back to Python, which may do anything."""
    text = re.sub(r"^module @\S+", "", lowered.as_text())  # without its title
    # From JAX 0.12 on, large constants are hidden arguments, which the text leaves out.
    constants = getattr(lowered._lowering, "const_args", None)
    if constants is None or "callback" in text:
        return None
    return digest(text, [hashlib.sha256(np.asarray(constant).tobytes()).hexdigest() for constant in constants])


def _known(module: str, *names: Any) -> tuple:
    if module.partition(".")[0] not in _KNOWN_PACKAGES:
        raise _ForeignCode
    return module, *names


def _exported(value: Any) -> tuple:
    """A class, or a wrapped function, by the name under which a known module holds it."""
    module, name = str(getattr(value, "__module__", "")), getattr(value, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is not value:
        raise _ForeignCode
    return _known(module, name)


def _describe(value: Any, depth: int = 0) -> Any:
    """Nested tuples of plain values, which are equal for values that trace alike. It may raise `_ForeignCode`.

    A function is its place in a known package and all that it closes over, so two calls of `optax.adam(0.1)` agree.
    """
    if depth > _DEEPEST:
        raise _ForeignCode

    def each(*members: Any) -> tuple:
        return tuple(_describe(member, depth + 1) for member in members)

    if (
        type(value) in _PLAIN
        or value is type(None)
        or isinstance(value, np.dtype | jax.sharding.Mesh | jax.sharding.Sharding)
    ):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, jax.tree_util.PyTreeDef):
        return each(value.node_data(), *value.children())
    if isinstance(value, types.FunctionType):
        code = value.__code__
        cells = [[] if cell == _UNSET else [cell.cell_contents] for cell in value.__closure__ or ()]
        place = _known(value.__globals__.get("__name__", ""), code.co_qualname, *code.co_positions())
        return digest(place), each(cells, value.__defaults__, value.__kwdefaults__)
    if isinstance(value, types.MethodType):
        return each(value.__func__, value.__self__)
    if type(value) is functools.partial:
        return "partial", each(value.func, value.args, value.keywords)
    if isinstance(value, enum.Enum):
        return each(type(value), value.name)
    if isinstance(value, tuple | list):
        return each(type(value), *value)
    if isinstance(value, dict):
        return each(type(value), *value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return each(type(value), *(getattr(value, field.name) for field in dataclasses.fields(value)))
    return _exported(value)


@functools.lru_cache(maxsize=_REMEMBERED)
def name_of(function: Callable, structure: jax.tree_util.PyTreeDef) -> str | None:
    """For a function and the structure of its arguments, or None if either holds a user's code."""
    try:
        return digest(_SOURCE, _describe((function, structure)))
    except _ForeignCode:
        return None
