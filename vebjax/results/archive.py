"""Saved fits: a NumPy `.npz` archive of arrays, with a JSON manifest that says how they fit together. No pickle."""

import dataclasses
import json
import os
import zipfile
from typing import Any

import numpy as np

from vebjax.api.sparse import SparseFit
from vebjax.api.summary import SummaryFit
from vebjax.io.files import replacing
from vebjax.laws.quadrature import GaussHermite, GaussLegendre
from vebjax.model.correlations import Correlations
from vebjax.model.regression import Covariates
from vebjax.numerics.precision import Lazy
from vebjax.posterior.base import Averaged, Coupled, Draws, Posterior, Profile
from vebjax.posterior.marginals import Marginals, Moments
from vebjax.priors.base import Prior
from vebjax.priors.constraints import Constraint
from vebjax.priors.families import FAMILIES
from vebjax.priors.freed import ScaledSpikeSlab, ShiftedScaledSpikeSlab, ShiftedSpikeSlab
from vebjax.priors.rescaled import Rescaled
from vebjax.priors.spec import PriorSpec
from vebjax.priors.unsaved import Unsaved
from vebjax.results.fit import Fit, Layout
from vebjax.results.misfit import Residuals

VERSION = 2


# The only classes that a file can ask for.
_RECORDS = (
    Fit,
    SparseFit,
    SummaryFit,
    Layout,
    Covariates,
    Correlations,
    Residuals,
    Posterior,
    Marginals,
    Moments,
    Averaged,
    Coupled,
    Draws,
    Profile,
    PriorSpec,
)
_CLASSES = {
    kind.__name__: kind
    for kind in (
        *_RECORDS,
        *FAMILIES.values(),
        ShiftedSpikeSlab,
        ScaledSpikeSlab,
        ShiftedScaledSpikeSlab,
        Rescaled,
        Unsaved,
        Constraint,
        GaussLegendre,
        GaussHermite,
    )
}


def _encode(value: Any, arrays: dict[int, np.ndarray]) -> Any:
    if isinstance(value, Prior) and type(value) not in _CLASSES.values():
        value = Unsaved(
            tuple(value.parameters().values()),
            tuple(value.constraints.items()),
            value.name,  # type: ignore[arg-type]
            value.has_null,
        )
    if isinstance(value, PriorSpec):
        value = dataclasses.replace(value, optimizer=None)
    if isinstance(value, Lazy):
        return {"later": _encode(value.value, arrays)}
    if type(value) in _CLASSES.values():
        names = getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]
        fields = value.__getstate__() if isinstance(value, Fit) else {name: getattr(value, name) for name in names}
        return {"class": type(value).__name__, "fields": {name: _encode(item, arrays) for name, item in fields.items()}}
    if isinstance(value, dict):
        return {"dict": {name: _encode(item, arrays) for name, item in value.items()}}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_encode(item, arrays) for item in value]}
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        arrays[len(arrays)] = array.astype(str) if array.dtype == object else array
        return {"array": len(arrays) - 1}
    return value


def _decode(node: Any, arrays: Any, prior: Prior | None) -> Any:
    def decode(item: Any) -> Any:
        return _decode(item, arrays, prior)

    match node:
        case {"class": name, "fields": fields}:
            value = _CLASSES[name](**{key: decode(item) for key, item in fields.items()})
            if isinstance(value, Unsaved) and prior is not None:
                if list(prior.constraints) != list(value.constraints):
                    raise ValueError(
                        f"the saved prior has the parameters {list(value.constraints)}, unlike the one given"
                    )
                return prior.replace(**value.parameters())
            return value
        case {"later": item}:
            return Lazy.of(decode(item))
        case {"dict": items}:
            return {name: decode(item) for name, item in items.items()}
        case {"list": items}:
            return [decode(item) for item in items]
        case {"tuple": items}:
            return tuple(map(decode, items))
        case {"array": number}:
            return arrays[f"array_{number}"]
    return node


def save(fit: Fit, path: str | os.PathLike) -> None:
    arrays: dict[int, np.ndarray] = {}
    # Labels that JSON has no type for, such as dates, are kept as text.
    manifest = json.dumps({"format": "vebjax", "version": VERSION, "fit": _encode(fit, arrays)}, default=str)
    with replacing(path) as (draft,), draft.open("wb") as file:
        named: dict[str, Any] = {f"array_{number}": array for number, array in arrays.items()}
        np.savez(file, manifest=np.frombuffer(manifest.encode(), np.uint8), **named)


def load(path: str | os.PathLike, prior: Prior | None = None) -> Fit:
    """Read a fit that `fit.save` wrote.

    A file holds no code. For a family of your own, pass it as `prior` to get new quantiles, draws and plots too.
    """
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            manifest = json.loads(arrays["manifest"].tobytes())
            if manifest["version"] > VERSION:
                raise ValueError(f"{path} has format version {manifest['version']}, which needs a newer vebjax")
            return _decode(manifest["fit"], arrays, prior)
    except (zipfile.BadZipFile, KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is not a saved vebjax fit, or is damaged ({error})") from None
