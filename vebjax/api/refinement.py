"""Check a fit's numerical devices, a quadrature rule or a grid, and fit again where they fell short."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from vebjax.estimation.likelihood import Fields, log_norms
from vebjax.io.validation import ConvergenceWarning, warn
from vebjax.methods.registry import Part
from vebjax.numerics.arrays import Array, by_precision, rows
from vebjax.numerics.batching import run_batch
from vebjax.posterior.base import Posterior
from vebjax.priors.base import Prior
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.grids import Grid
from vebjax.priors.spec import PriorSpec

Fitter = Callable[[PriorSpec, np.ndarray], list[Part]]  # fits the problems at the given places
_REFINEMENTS, _REGROWTHS, _CHECKED = 3, 3, 64


def _typical_fields(fit: Posterior) -> tuple[np.ndarray, np.ndarray]:
    _, t, d, noise_precision = fit.marginals.value
    return t.mean(axis=1), d * noise_precision.mean(axis=1, keepdims=True)


def _rule_error(prior: Prior, finer: Prior, parameters: dict, index: Array, t: Array, d: Array) -> Array:
    coarse, fine = (log_norms(each.replace(**parameters), index, Fields.of(t, d)) for each in (prior, finer))
    return jnp.max(abs(coarse - fine) / (by_precision(t, 1e-5, 1e-3) + by_precision(t, 1e-13, 1e-5) * abs(fine)))


def _rule_fails(fit: Posterior, finer: Prior) -> np.ndarray:
    """Compared on fields that span the observations, the most extreme included."""
    t, d = _typical_fields(fit)
    index = np.argsort(t / np.sqrt(d + (d == 0)), axis=1)[:, np.linspace(0, t.shape[1] - 1, _CHECKED).astype(int)]
    some = (np.take_along_axis(values, index, axis=1) for values in (t, d))
    return ~(run_batch(_rule_error, (fit.spec.prior, finer), (fit.parameters, index, *some)) <= 1)


def _grid_for(prior: Prior, t: Array, d: Array) -> dict:
    return rows(prior.starts(FieldSummary(*Fields.of(t, d))).parameters(), 0)


def _outgrown(fit: Posterior) -> np.ndarray:
    """Whether a coefficient's field lies well beyond the grid, which was laid before the fields settled."""
    t, d = _typical_fields(fit)
    grid = fit.parameters[fit.spec.prior.ALWAYS_FIXED[0]]
    high = grid.max(axis=1, keepdims=True)
    low = -high if fit.spec.prior.IS_SYMMETRIC else grid.min(axis=1, keepdims=True)
    return np.any(np.maximum(t - d * high, d * low - t) > 3 * np.sqrt(d), axis=1)


def _refit(fitter: Fitter, spec: PriorSpec, places: np.ndarray) -> list[Part]:
    return [(np.where(own >= 0, places[own], -1), fit) for own, fit in fitter(spec, places)]


def fit_checked(fitter: Fitter, spec: PriorSpec, places: np.ndarray) -> list[Part]:
    """Fit the problems at `places`. The parts' places refer to the whole batch."""
    pending, done = [(0, part) for part in _refit(fitter, spec, places)], []
    while pending:
        tries, (places, fit) = pending.pop()
        failed, redone = np.zeros(len(fit), bool), []
        if (finer := fit.spec.prior.refined()) is not None:
            failed, limit, cause = (
                _rule_fails(fit, finer) & (places >= 0),
                _REFINEMENTS,
                "quadrature rule is too coarse",
            )
            if failed.any() and tries < limit:
                redone = _refit(fitter, dataclasses.replace(fit.spec, prior=finer), places[failed])
        elif spec.is_global and isinstance(spec.prior, Grid):
            failed, limit, cause = _outgrown(fit) & (places >= 0), _REGROWTHS, "grid does not cover the effects"
            for r in np.flatnonzero(failed) if tries < limit else ():
                grid = rows(run_batch(_grid_for, (spec.prior,), rows(_typical_fields(fit), [r])), 0)
                redone += _refit(fitter, spec.with_start(grid), places[[r]])
        if redone:
            places = np.where(failed, -1, places)
        elif failed.any():
            fit.converged = fit.converged & ~failed
            warn(f"the {cause} for this prior, even after {limit} refinements: see vb.check_prior", ConvergenceWarning)
        pending += [(tries + 1, part) for part in redone]
        done += [(places, fit)] if (places >= 0).any() else []
    return done
