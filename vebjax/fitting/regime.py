"""Tests of whether `veb` and `tap` are right for a problem."""

from typing import NamedTuple

import numpy as np

from vebjax.data.designs import Design
from vebjax.data.regression import Regression
from vebjax.fitting.exact import solve_all
from vebjax.fitting.plugin import marginal_fields
from vebjax.fitting.uncertainty import Estimates
from vebjax.methods.likelihood import Fields, objective
from vebjax.methods.veb import Interference
from vebjax.numerics.arrays import Array, rows
from vebjax.posterior.state import Posterior
from vebjax.priors.search import Search

MEAN_INTERFERENCE, WORST_INTERFERENCE = 0.2, 1.0  # ωᵢ/dᵢ
BIAS = 0.4  # standard errors
OVERLAP = 0.5  # one column's squared correlations with all the others, summed

TAP_COLUMNS, TAP_ROWS = 150, 100
TAP_CORRELATION, TAP_EXCESS, TAP_NORMS = 0.6, 0.25, 2.0


def interference(problem: Regression, sigma2: np.ndarray) -> Interference:
    """From rough moments of β that need no fit. Correlated columns inflate them, which errs towards caution."""
    diagonal, noise = problem.design.diagonal, sigma2[:, None]
    mean = problem.xty.sum(axis=1, keepdims=True) / diagonal.sum()
    square = np.einsum("rj,rj,j->r", problem.xty, problem.xty, problem.design.inverse_norms**2)[:, None]
    square = (square - noise * np.count_nonzero(diagonal)) / diagonal.sum()
    return Interference.of(problem.design.coupling, noise, mean, np.maximum(square - mean**2, 0))


def _relative_interference(problem: Regression, sigma2: np.ndarray) -> np.ndarray:
    return interference(problem, sigma2).second_moment * sigma2[:, None] * problem.design.inverse_norms**2


def fields_are_clean(problem: Regression, sigma2: np.ndarray) -> np.ndarray:
    """Whether the term that `veb` ignores is small beside each field's own noise."""
    relative = _relative_interference(problem, sigma2)
    is_small = (relative.mean(axis=1) <= MEAN_INTERFERENCE) & (relative.max(axis=1) <= WORST_INTERFERENCE)
    return is_small & (problem.design.coupling.correlation_square.max() <= OVERLAP)


class Bias(NamedTuple):
    """`veb`'s predicted bias, in each parameter and as a distance in standard errors, and the mean of ωᵢ/dᵢ."""

    parameters: dict[str, np.ndarray]
    distance: np.ndarray
    interference: np.ndarray


def predicted_bias(problem: Regression, fit: Posterior) -> Bias:
    """How far θ̂ moves when the ignored term is treated as noise."""
    sigma2 = np.asarray(fit.sigma2)
    term, (t, d) = interference(problem, sigma2), marginal_fields(problem, sigma2)
    relative = _relative_interference(problem, sigma2).mean(axis=1)
    bias = Bias({name: np.zeros_like(fit.parameters[name]) for name in fit.search.free}, np.zeros(len(fit)), relative)
    # No prior can be moved further than this, so most problems in the paper's regime need no second fit.
    bound = np.sqrt(problem.design.p) * relative + np.linalg.norm(
        term.shift * np.sqrt(sigma2)[:, None] * problem.design.inverse_norms, axis=1
    )
    doubtful = np.flatnonzero((bound > BIAS) & bool(fit.search.free))
    if len(doubtful):
        fields = rows(term.removed_from(t, d), doubtful)
        corrected, first = solve_all(fit.search, *fields), rows(fit.parameters, doubtful)
        loss = corrected.objective - Estimates(fit.search, first, *fields).evaluate(_objective)
        bias.distance[doubtful] = np.sqrt(2 * np.maximum(loss, 0))
        for name, values in bias.parameters.items():
            values[doubtful] = first[name] - corrected.prior[name]
    return bias


def _objective(search: Search, fields: Fields) -> Array:
    return objective(search.prior, fields)


def objection_to_tap(design: Design, n: float) -> str | None:
    """Why one shared site variance would not do for this design, or None."""
    used = design.diagonal[design.diagonal > 0]
    if len(used) < TAP_COLUMNS or n < TAP_ROWS:
        return "the problem is small enough to sample exactly"
    if np.sqrt(used.max() / used.min()) > TAP_NORMS:
        return "the columns differ widely in scale"
    excess = design.coupling.correlation_square.sum() / len(used) - len(used) / n
    if excess > TAP_EXCESS or design.nearest_correlations.max() > TAP_CORRELATION:
        return "the columns are correlated"
    return None if design.has_cheap_spectrum else "the design is too large to decompose"
