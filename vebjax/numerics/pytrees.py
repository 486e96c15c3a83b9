"""Frozen dataclasses as pytrees."""

import dataclasses
import functools
from typing import Any, TypeVar, dataclass_transform

import jax

Class = TypeVar("Class", bound=type)
STATIC = {"static": True}
# For a function that one program calls several times: it is traced once, and compiles as if written out.
traced_once = functools.partial(jax.jit, inline=True)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def pytree(cls: Class) -> Class:
    """Make a class a frozen dataclass and a pytree. Fields with `metadata=STATIC` are not leaves.

    `jax.tree_util.register_dataclass` will not do: it gives two classes with as many fields equal tree structures, so
    on a hash collision `jit` runs code compiled for the other class. Here the class is part of the structure.
    """
    frozen: Any = dataclasses.dataclass(frozen=True, repr=False, eq=False)(cls)
    fields = dataclasses.fields(frozen)
    static = [field.name for field in fields if field.metadata.get("static")]
    dynamic = [field.name for field in fields if field.name not in static]

    def flatten(node: Any) -> tuple[list, tuple]:
        return [getattr(node, name) for name in dynamic], (cls, *(getattr(node, name) for name in static))

    def flatten_with_keys(node: Any) -> tuple[list, tuple]:
        children, structure = flatten(node)
        return list(zip(map(jax.tree_util.GetAttrKey, dynamic), children, strict=True)), structure

    def unflatten(structure: tuple, children: Any) -> Any:
        _, *static_values = structure
        node: Any = object.__new__(cls)  # without `__post_init__`, which would run again on tracers
        node.__dict__.update(zip(static + dynamic, (*static_values, *children), strict=True))
        return node

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls
