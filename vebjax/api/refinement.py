"""Check a fit's numerical devices, a quadrature rule or a grid, and say how to fit again where they fell short."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from vebjax.estimation.likelihood import Fields, log_norms
from vebjax.numerics.arrays import Array, by_precision, rows
from vebjax.numerics.batching import run_batch
from vebjax.posterior.base import Posterior
from vebjax.posterior.status import Status
from vebjax.priors.base import Prior
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.spec import PriorSpec

_CHECKED = 64  # fields of each problem, on which two rules are compared
_BEYOND = 3  # standard errors past the grid's end, at which an effect no longer fits on it


class Shortfall(NamedTuple):
    """Some of a posterior's problems, by their rows in it, and the spec under which to fit them again."""

    rows: np.ndarray
    spec: PriorSpec
    status: Status  # if they are not fitted again


def _typical_fields(posterior: Posterior) -> tuple[np.ndarray, np.ndarray]:
    laws = posterior.marginals.value
    return laws.t.mean(axis=1), laws.d * laws.noise_precision.mean(axis=1, keepdims=True)


def _rule_error(prior: Prior, finer: Prior, parameters: dict, index: Array, t: Array, d: Array) -> Array:
    """The largest difference in F, over its tolerance."""
    coarse, fine = (log_norms(each.replace(**parameters), index, Fields.of(t, d)) for each in (prior, finer))
    tolerance = by_precision(t, 1e-5, 1e-3) + by_precision(t, 1e-13, 1e-5) * abs(fine)
    return jnp.max(abs(coarse - fine) / tolerance)


def _rule_fails(posterior: Posterior, finer: Prior) -> np.ndarray:
    """Compared on fields that span the observations, the most extreme included."""
    t, d = _typical_fields(posterior)
    ranks = np.linspace(0, t.shape[1] - 1, _CHECKED).astype(int)
    index = np.argsort(t / np.sqrt(d + (d == 0)), axis=1)[:, ranks]
    some = (np.take_along_axis(values, index, axis=1) for values in (t, d))
    errors = run_batch(_rule_error, (posterior.spec.prior, finer), (posterior.parameters, index, *some), brief=True)
    return ~(errors <= 1)


def _placed_parameters(prior: Prior, t: Array, d: Array) -> dict:
    return (prior.placed_for(FieldSummary(*Fields.of(t, d))) or prior).parameters()


def _outgrown(posterior: Posterior) -> list[Shortfall]:
    """A grid is laid before the fields settle, and one of them may end well beyond it."""
    spec = posterior.spec
    found: list[Shortfall] = []
    low, high = (np.reshape(end, (-1, 1)) for end in spec.prior.replace(**posterior.parameters).span)
    if np.isinf(high).all():
        return found
    t, d = _typical_fields(posterior)
    is_beyond = np.maximum(t - d * high, d * low - t) > _BEYOND * np.sqrt(d)
    for r in np.flatnonzero(is_beyond.any(axis=1)):
        placed = rows(run_batch(_placed_parameters, (spec.prior,), (t[[r]], d[[r]])), 0)
        found.append(Shortfall(np.array([r]), spec.with_start(placed), Status.GRID_TOO_NARROW))
    return found


def shortfalls(posterior: Posterior, may_place: bool) -> list[Shortfall]:
    """`may_place` is False where the user chose the grid."""
    if (finer := posterior.spec.prior.refined()) is not None:
        failed = np.flatnonzero(_rule_fails(posterior, finer))
        return [Shortfall(failed, dataclasses.replace(posterior.spec, prior=finer), Status.QUADRATURE_TOO_COARSE)]
    return _outgrown(posterior) if may_place else []
