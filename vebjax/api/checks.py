"""Checks of the arguments that the fitting functions share."""

import numbers
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vebjax.io import validation as check
from vebjax.io.files import require_writable
from vebjax.methods.base import Options
from vebjax.model.dense import GramDesign
from vebjax.priors.base import Fixed, Prior
from vebjax.priors.spec import Bounds, PriorSpec

PriorLike = Prior | type[Prior]
_FEWEST_SWEEPS = 20  # which leave each chain the four draws that split R-hat needs
_RIDGE = 1e-4  # on the correlations, which forgives statistics that were rounded


def checked_spec(prior: PriorLike, fixed: Fixed, bounds: Bounds, optimizer: Any, p: int) -> PriorSpec:
    spec = PriorSpec.of(prior, fixed, bounds, optimizer)
    if not spec.is_global:
        spec.prior.validate()
    if spec.prior.coefficients:
        check.same_length("features", spec.prior.coefficients, "the problem", p, "coefficients")
    for name, (low, high) in spec.bounds.items():
        constraint = spec.prior.constraints[name]
        if not np.all(np.maximum(low, constraint.low) <= np.minimum(high, constraint.high)):
            raise ValueError(f"bounds for {name} leave no allowed value: got ({low}, {high})")
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), spec)


def checked_options(
    sandwich: bool,
    seed: int,
    chains: int,
    max_sweeps: int | None,
    progress: bool | None,
    checkpoint: str | os.PathLike | None = None,
) -> Options:
    limits = ("seed", seed, 0), ("chains", chains, 2), ("max_sweeps", max_sweeps or _FEWEST_SWEEPS, _FEWEST_SWEEPS)
    for name, value, least in limits:
        if not isinstance(value, numbers.Integral) or value < least:
            raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}")
    if checkpoint is not None:
        require_writable(Path(checkpoint))
    return Options(bool(sandwich), int(seed), int(chains), max_sweeps, progress, checkpoint)


def checked_gram(name: str, values: Any) -> np.ndarray:
    gram = check.finite(name, values, (2,), copies=4)
    if gram.shape[0] != gram.shape[1]:
        raise ValueError(f"{name} must be square, but has shape {gram.shape}")
    if (is_negative := np.diagonal(gram) < 0).any():
        raise ValueError(f"{name} has a negative diagonal entry at position {np.argmax(is_negative)}")
    sizes = np.sqrt(np.diagonal(gram))
    if (lopsided := np.abs(gram - gram.T) > 1e-5 * sizes * sizes[:, None]).any():
        first = check.describe_first(name, gram, lopsided)
        raise ValueError(f"{name} must be symmetric, but {first}, unlike its mirror")
    return (gram + gram.T) / 2


def require_consistent(design: GramDesign, xty: np.ndarray, yty: np.ndarray | None) -> None:
    """Statistics that no data could give let the likelihood grow without bound. `yty` matters if σ² is unknown."""
    from scipy.linalg import LinAlgError, cholesky, solve_triangular

    try:
        factor = cholesky(design.correlation_matrix() + _RIDGE * np.eye(design.p), lower=True, check_finite=False)
    except LinAlgError:
        raise ValueError("XtX is not positive semi-definite; for LD from an outside panel use vb.fit_summary") from None
    if yty is None:
        return
    whitened = solve_triangular(factor, (xty * design.inverse_norms).T, lower=True, check_finite=False)
    explained = np.sum(whitened**2, axis=0)
    if (over := (explained > 1.001 * yty) & (yty > 0)).any():
        r = np.argmax(over)
        raise ValueError(f"XtX and Xty explain a sum of squares of {explained[r]:.6g}, more than yty = {yty[r]:.6g}")
