"""Variational empirical Bayes: the main paper's estimator (arXiv 2601.16842, equation (11)).

Where columns are nearly orthogonal, the mean-field bound on the likelihood splits into one term a column, and
θ̂ = argmax Σⱼ F(θ; xⱼᵀy/σ², ‖xⱼ‖²/σ²). This ignores what the other columns add to each field.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from vebjax.estimation.likelihood import Fields, objective
from vebjax.io.validation import TooLargeError
from vebjax.methods.base import Method, Objection, Options
from vebjax.methods.exact import solve_all
from vebjax.methods.interference import Interference, relative_interference, rough_moments
from vebjax.methods.plugin import PluginFit
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import Array, rows
from vebjax.posterior.base import Posterior
from vebjax.posterior.uncertainty import Estimates
from vebjax.priors.spec import PriorSpec

# The variance that other columns may add to a field, over its own noise's: on average, and at worst.
_MEAN_INTERFERENCE, _WORST_INTERFERENCE = 0.2, 1.0
_OVERLAP = 0.5  # one column's squared correlations with all the others, summed
_BIAS = 0.4  # standard errors, which leaves a 95% interval covering 93%
_NOISE_FREEDOM = 60  # from which σ² may be taken as known: a 95% interval is then 2% too short
_BIASED = "veb would be biased"


class _Bias(NamedTuple):
    """The predicted bias, in each parameter and as a distance in standard errors, and the mean of ωᵢ/dᵢ."""

    parameters: dict[str, np.ndarray]
    distance: np.ndarray
    interference: np.ndarray


def _fields_are_clean(problem: Regression, sigma2: np.ndarray) -> np.ndarray:
    """Whether the term that is ignored is small beside each field's own noise."""
    mean = relative_interference(problem, sigma2, np.mean).second_moment
    worst = relative_interference(problem, sigma2, np.max).second_moment
    overlap = problem.design.coupling.correlation_square.max()
    return (mean <= _MEAN_INTERFERENCE) & (worst <= _WORST_INTERFERENCE) & (overlap <= _OVERLAP)


def _objective(spec: PriorSpec, fields: Fields) -> Array:
    return objective(spec.prior, fields)


def _predicted_bias(problem: Regression, posterior: Posterior) -> _Bias:
    """How far θ̂ moves when the ignored term is treated as noise."""
    spec, sigma2 = posterior.spec, np.asarray(posterior.sigma2)
    relative = relative_interference(problem, sigma2, np.mean)
    unmoved = {name: np.zeros_like(posterior.parameters[name]) for name in spec.free}
    bias = _Bias(unmoved, np.zeros(len(posterior)), relative.second_moment)
    # No prior can be moved further than this, so most problems in the paper's regime need no second fit.
    bound = np.sqrt(problem.design.p) * (relative.second_moment + np.abs(relative.shift))
    doubtful = np.flatnonzero((bound > _BIAS) & bool(spec.free))
    if len(doubtful):
        coupling = problem.design.coupling
        each = rows((sigma2, *rough_moments(problem, sigma2)), (doubtful, None))
        term = Interference.of(coupling.total, coupling.square, *each)
        fields = term.removed_from(*problem[doubtful].fields(sigma2[doubtful]))
        first, corrected = rows(posterior.parameters, doubtful), solve_all(spec, *fields)
        loss = corrected.objective - Estimates(spec, first, *fields).evaluate(_objective)
        bias.distance[doubtful] = np.sqrt(2 * np.maximum(loss, 0))
        for name, values in bias.parameters.items():
            values[doubtful] = first[name] - corrected.parameters[name]
    return bias


@dataclasses.dataclass(frozen=True)
class Veb(Method[Regression]):
    as_published: bool = True
    name = "veb"
    merit = "the columns are nearly orthogonal at this strength of signal, so the paper's theory holds"

    @property
    def is_plugin(self) -> bool:
        return self.as_published

    def run(self, problem: Regression, spec: PriorSpec, options: Options) -> Posterior:
        fit = PluginFit.of(problem, spec, options)
        return fit.of_maximiser(solve_all(spec, *fit.fields), has_profile=True)

    def objection(self, problem: Regression) -> Objection:
        sigma2, p = problem.sigma2, problem.design.p
        if sigma2 is None and problem.n <= p + max(p, _NOISE_FREEDOM):
            return Objection.to_all(problem, "veb needs more rows")
        if problem.design.overlap.max() > _OVERLAP:  # which is known without XᵀX
            return Objection.to_all(problem, _BIASED)
        if sigma2 is None:
            try:
                sigma2 = problem.least_squares_variance()
            except TooLargeError:
                return Objection.to_all(problem, "veb needs least squares, for which the design is too large")
        return Objection(~_fields_are_clean(problem, sigma2), _BIASED)

    def objection_after(self, problem: Regression, posterior: Posterior) -> Objection:
        is_unbiased = _predicted_bias(problem, posterior).distance <= _BIAS
        return Objection(~(posterior.converged & is_unbiased), _BIASED)

    def caveat(self, problem: Regression, posterior: Posterior) -> str | None:
        bias = _predicted_bias(problem, posterior)
        outside = ~_fields_are_clean(problem, np.asarray(posterior.sigma2)) | (bias.distance > _BIAS)
        if not outside.any():
            return None
        worst = np.argmax(np.where(outside, bias.distance, -1))
        which = f" for {outside.sum()} of {len(problem)} responses" if len(problem) > 1 else ""
        each = [f"{name} {np.array2string(v[worst], precision=3, threshold=6)}" for name, v in bias.parameters.items()]
        return (
            f"veb is outside its regime{which}: the other columns add {bias.interference[worst]:.2g} times a field's "
            f"own noise variance, and the predicted bias is {bias.distance[worst]:.2g} standard errors "
            f"({', '.join(each)}). method='auto' picks one that is right."
        )
