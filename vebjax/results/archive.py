"""Saved fits: a NumPy `.npz` archive of arrays, with a JSON manifest that says how they fit together. No pickle."""

import dataclasses
import json
import os
from typing import Any

import numpy as np

from vebjax.io.files import replacing
from vebjax.numerics.precision import Lazy
from vebjax.priors.base import Prior
from vebjax.priors.spec import PriorSpec
from vebjax.priors.unsaved import Unsaved
from vebjax.results.migrations import MIGRATIONS, Arrays
from vebjax.results.schema import FITS, RECORDS, VERSION

_TAGS = {record.kind: tag for tag, record in RECORDS.items()}


def _without_code(value: Any) -> Any:
    if isinstance(value, Prior) and type(value) not in _TAGS:
        parameters, constraints = tuple(value.parameters().values()), tuple(value.constraints.items())
        return Unsaved(parameters, constraints, value.name, value.has_null)  # type: ignore[arg-type]
    return dataclasses.replace(value, optimizer=None) if isinstance(value, PriorSpec) else value


def _encode(value: Any, arrays: Arrays) -> Any:
    value = _without_code(value)
    if isinstance(value, Lazy):
        return {"later": _encode(value.value, arrays)}
    if (tag := _TAGS.get(type(value))) is not None:
        fields = {name: _encode(getattr(value, name), arrays) for name in RECORDS[tag].fields.split()}
        return {"class": tag, "fields": fields}
    if isinstance(value, dict):
        return {"dict": {name: _encode(item, arrays) for name, item in value.items()}}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_encode(item, arrays) for item in value]}
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        arrays[len(arrays)] = array.astype(str) if array.dtype == object else array
        return {"array": len(arrays) - 1}
    return value


def _with_code(saved: Unsaved, prior: Prior) -> Prior:
    if list(prior.constraints) != list(saved.constraints):
        raise ValueError(f"the saved prior has the parameters {list(saved.constraints)}, unlike the one given")
    return prior.replace(**saved.parameters())


def _decode(node: Any, arrays: Arrays, prior: Prior | None) -> Any:
    def decode(item: Any) -> Any:
        return _decode(item, arrays, prior)

    match node:
        case {"class": tag, "fields": fields}:
            kind, names = RECORDS[tag]
            value = kind(**{name: decode(fields[name]) for name in names.split()})
            return _with_code(value, prior) if isinstance(value, Unsaved) and prior is not None else value
        case {"later": item}:
            return Lazy.of(decode(item))
        case {"dict": items}:
            return {name: decode(item) for name, item in items.items()}
        case {"list": items}:
            return [decode(item) for item in items]
        case {"tuple": items}:
            return tuple(map(decode, items))
        case {"array": number}:
            return arrays[number]
    return node


def write_archive(kind: str, state: dict[str, Any], path: str | os.PathLike) -> None:
    """`state` holds the fields of that kind of fit."""
    arrays: Arrays = {}
    fit = {"class": kind, "fields": {name: _encode(state[name], arrays) for name in FITS[kind].split()}}
    # Labels that JSON has no type for, such as dates, are kept as text.
    manifest = json.dumps({"format": "vebjax", "version": VERSION, "fit": fit}, default=str)
    with replacing(path) as (draft,), draft.open("wb") as file:
        named: dict[str, Any] = {f"array_{number}": array for number, array in arrays.items()}
        np.savez(file, manifest=np.frombuffer(manifest.encode(), np.uint8), **named)


def read_archive(path: str | os.PathLike, prior: Prior | None) -> tuple[str, dict[str, Any]]:
    """The kind of fit, and its fields. `prior` supplies the code of a family that is not built in."""
    with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as stored:
        manifest = json.loads(stored["manifest"].tobytes())
        if manifest["version"] > VERSION:
            raise ValueError(f"{path} has format version {manifest['version']}, which needs a newer vebjax")
        arrays = {number: stored[f"array_{number}"] for number in range(len(stored) - 1)}
    fit = manifest["fit"]
    for version in range(manifest["version"], VERSION):
        fit = MIGRATIONS[version](fit, arrays)
    return fit["class"], {name: _decode(fit["fields"][name], arrays, prior) for name in FITS[fit["class"]].split()}
