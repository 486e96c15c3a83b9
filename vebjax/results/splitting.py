"""One problem of a batch, as if it had been fitted alone."""

import dataclasses
from typing import Any

import jax
import numpy as np

from vebjax.numerics.precision import Lazy
from vebjax.posterior.base import Posterior, SubBatch
from vebjax.results.layout import Layout
from vebjax.results.residuals import Residuals

_SHARED = {"spec", "dtype", "eigenvectors", "eigenvalues"}  # a posterior's members that have no axis of problems


def _row(tree: Any, row: int) -> Any:
    """With an axis of one problem. What was put off stays so."""

    def of(leaf: Any) -> Any:
        return Lazy(lambda: _row(leaf.value, row)) if isinstance(leaf, Lazy) else leaf[row : row + 1]

    return jax.tree.map(of, tree)


def _posterior_of(posterior: Posterior, row: int) -> Posterior:
    own = (field.name for field in dataclasses.fields(posterior) if field.name not in _SHARED)
    return dataclasses.replace(posterior, **{name: _row(getattr(posterior, name), row) for name in own})


def part_of(parts: list[SubBatch], problem: int) -> SubBatch:
    for part in parts:
        for row in np.flatnonzero(part.places == problem).tolist():
            return part._replace(places=np.zeros(1, int), posterior=_posterior_of(part.posterior, row))
    raise ValueError(f"problem {problem} of the batch could not be fitted")


def layout_of(layout: Layout, problem: int) -> Layout:
    covariates = layout.covariates and layout.covariates._replace(on_y=_row(layout.covariates.on_y, problem))
    return dataclasses.replace(layout, count=1, batched=False, response_names=None, covariates=covariates)


def residuals_of(residuals: Residuals, problem: int) -> Residuals | None:
    """None for a problem that lies beyond those that were checked."""
    if problem >= len(residuals.findings):
        return None
    values, fitted = _row((residuals.values, residuals.fitted), problem)
    return Residuals(residuals.expected, values, fitted, [residuals.findings[problem]])
