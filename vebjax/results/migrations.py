"""Bring the manifest of an older file up to the present format. Fits then give the values that they gave before."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vebjax.posterior.status import Status

Arrays = dict[int, np.ndarray]


def _record(tag: str, fields: dict) -> dict:
    return {"class": tag, "fields": fields}


def _new_array(arrays: Arrays, values: np.ndarray) -> dict:
    arrays[len(arrays)] = values
    return {"array": len(arrays) - 1}


def _sub_batch_from_1(places: dict, fields: dict, arrays: Arrays) -> dict:
    """Format 1 had one record for every kind of posterior, with the other kinds' fields empty."""
    method, reason = fields.pop("method"), fields.pop("reason")
    profile, coupled, draws = fields.pop("profile"), fields.pop("coupled"), fields.pop("draws")
    del fields["twins"]  # the stored moments and signs are pooled over them already
    converged = arrays[fields.pop("converged")["array"]]
    fields["status"] = _new_array(arrays, np.where(converged, Status.CONVERGED, Status.STEP_LIMIT_REACHED))
    fields["spec"] = fields.pop("search")
    if draws is not None:
        tag, old = "SampledPosterior", draws["fields"]
        fields |= {f"{name}_draws": old[name] for name in ("beta", "theta", "sigma2")}
        fields |= {name: old[name] for name in ("r_hat", "effective_size")}
        fields["noise_freedom"] = _new_array(arrays, np.full(len(converged), np.inf))
    else:
        tag = "IndependentPosterior"
        fields |= {"profile": profile, "averaged": {"later": None}}
    if coupled is not None:
        tag, old = "CoupledPosterior", coupled["fields"]
        fields |= {"eigenvectors": old["vectors"], "eigenvalues": old["values"]}
        fields |= {"site_variance": old["v"], "signal_to_noise": old["c"]}
    return _record(
        "SubBatch", {"places": places, "posterior": _record(tag, fields), "method": method, "reason": reason}
    )


def _from_1(node: Any, arrays: Arrays) -> Any:
    if isinstance(node, list):
        return [_from_1(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    if "dict" in node:  # whose keys are the user's
        return {"dict": {key: _from_1(item, arrays) for key, item in node["dict"].items()}}
    if "class" not in node:
        return {key: _from_1(item, arrays) for key, item in node.items()}
    tag, fields = node["class"], {name: _from_1(item, arrays) for name, item in node["fields"].items()}
    if tag == "Search":
        tag = "PriorSpec"
    elif tag == "Marginals":
        fields["noise_precision"] = fields.pop("boost")
    elif tag == "Layout":
        fields |= {"correlations": None, "exponent": None, "family_name": "gaussian"}
    elif tag in ("Fit", "SparseFit", "SummaryFit"):
        pairs = [part["tuple"] for part in fields["parts"]["list"]]
        parts = [_sub_batch_from_1(places, posterior["fields"], arrays) for places, posterior in pairs]
        fields |= {"parts": {"list": parts}, "residuals": None}
        if tag == "SummaryFit":
            sigma2 = arrays[parts[0]["fields"]["posterior"]["fields"]["sigma2"]["array"]]
            fields |= {"unexplained": {"later": float(sigma2[0])}, "column_sd": None}
            fields |= {"undetermined": None, "score_correlation": None, "annotation_effects": None}
    return _record(tag, fields)


# Each takes a manifest of that version to the next, and may add arrays.
MIGRATIONS: dict[int, Callable[[Any, Arrays], Any]] = {1: _from_1}
