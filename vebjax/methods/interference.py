"""Tests of whether `veb` and `tap` are right for a problem."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vebjax.estimation.likelihood import Fields, objective
from vebjax.methods.exact import solve_all
from vebjax.methods.veb import Interference
from vebjax.model.design import Design
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import Array, rows
from vebjax.posterior.base import Posterior
from vebjax.posterior.uncertainty import Estimates
from vebjax.priors.spec import PriorSpec

MEAN_INTERFERENCE, WORST_INTERFERENCE = 0.2, 1.0  # ωᵢ/dᵢ
BIAS = 0.4  # standard errors
OVERLAP = 0.5  # one column's squared correlations with all the others, summed
NOISE_FREEDOM = 60  # from which σ² may be taken as known: a 95% interval is then 2% too short

TAP_COLUMNS, TAP_ROWS, TAP_SPECTRUM = 150, 100, 8000
TAP_CORRELATION, TAP_EXCESS, TAP_NORMS = 0.6, 0.25, 2.0


def _rough_moments(problem: Regression, sigma2: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """β's mean and variance without a fit. Correlated columns inflate them, which errs towards caution."""
    diagonal, (total, square) = problem.design.diagonal, problem.totals
    mean, square = total / diagonal.sum(), (square - sigma2 * np.count_nonzero(diagonal)) / diagonal.sum()
    return mean, np.maximum(square - mean**2, 0)


def _relative_interference(problem: Regression, sigma2: np.ndarray, over_columns: Callable) -> Interference:
    """In units of each field's own noise."""
    coupling, weights = problem.design.coupling, problem.design.inverse_norms**2
    total, square = np.sqrt(over_columns(coupling.total**2 * weights)), over_columns(coupling.square * weights)
    pooled = coupling._replace(total=total, square=square)
    return Interference.of(pooled, np.sqrt(sigma2), *_rough_moments(problem, sigma2))


def fields_are_clean(problem: Regression, sigma2: np.ndarray) -> np.ndarray:
    """Whether the term that `veb` ignores is small beside each field's own noise."""
    mean, worst = (_relative_interference(problem, sigma2, over).second_moment for over in (np.mean, np.max))
    overlap = problem.design.coupling.correlation_square.max()
    return (mean <= MEAN_INTERFERENCE) & (worst <= WORST_INTERFERENCE) & (overlap <= OVERLAP)


class Bias(NamedTuple):
    """`veb`'s predicted bias, in each parameter and as a distance in standard errors, and the mean of ωᵢ/dᵢ."""

    parameters: dict[str, np.ndarray]
    distance: np.ndarray
    interference: np.ndarray


def predicted_bias(problem: Regression, fit: Posterior) -> Bias:
    """How far θ̂ moves when the ignored term is treated as noise."""
    sigma2 = np.asarray(fit.sigma2)
    relative = _relative_interference(problem, sigma2, np.mean)
    none = {name: np.zeros_like(fit.parameters[name]) for name in fit.spec.free}
    bias = Bias(none, np.zeros(len(fit)), relative.second_moment)
    # No prior can be moved further than this, so most problems in the paper's regime need no second fit.
    bound = np.sqrt(problem.design.p) * (relative.second_moment + np.abs(relative.shift))
    doubtful = np.flatnonzero((bound > BIAS) & bool(fit.spec.free))
    if len(doubtful):
        each = rows((sigma2, *_rough_moments(problem, sigma2)), (doubtful, None))
        term = Interference.of(problem.design.coupling, *each)
        fields = term.removed_from(*problem[doubtful].fields(sigma2[doubtful]))
        corrected, first = solve_all(fit.spec, *fields), rows(fit.parameters, doubtful)
        loss = corrected.objective - Estimates(fit.spec, first, *fields).evaluate(_objective)
        bias.distance[doubtful] = np.sqrt(2 * np.maximum(loss, 0))
        for name, values in bias.parameters.items():
            values[doubtful] = first[name] - corrected.prior[name]
    return bias


def _objective(spec: PriorSpec, fields: Fields) -> Array:
    return objective(spec.prior, fields)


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
    return None if design.spectrum_size <= TAP_SPECTRUM else "the design is too large to decompose"
