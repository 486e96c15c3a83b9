"""Do the data clearly contradict the prior's family, or the outcome's? Each finding is one line for the summary."""

from typing import NamedTuple

import numpy as np

from vebjax.numerics.padding import padded
from vebjax.numerics.precision import precision
from vebjax.posterior.base import Posterior
from vebjax.priors.base import Prior
from vebjax.priors.evaluation import draws_from
from vebjax.results.estimates import FitEstimates
from vebjax.results.residuals import CHECKED_PROBLEMS

MOST_EFFECTS = 5000  # that are compared with the prior, or drawn as points
_SIMULATIONS, _SIMULATED = 99, 50_000  # at least so many data sets, and so many effects in all
_CLEAR_DISTANCE = 4.0  # Anderson and Darling's; 1% would pass it even if no parameter had been fitted


class Simulated(NamedTuple):
    """A problem's z-scores beside others that its fitted prior would give, (simulations, coefficients)."""

    observed: np.ndarray
    z: np.ndarray


def prior_draws(prior: Prior, coefficients: int) -> np.ndarray:
    """(simulations, coefficients), in one shape for the summary and the plot, so that they share compiled code."""
    width = prior.coefficients or min(coefficients, MOST_EFFECTS)
    shape = max(_SIMULATIONS, _SIMULATED // width), width
    return draws_from(prior, shape, 0, room=max(_SIMULATIONS * padded(width), _SIMULATED))


def simulate(posterior: Posterior, problem: int) -> Simulated:
    """Fields in regression share their noise. So there, one posterior draw of β is observed anew, with fresh noise."""
    random, laws = np.random.default_rng(0), posterior.marginals.value
    precisions = laws.d[problem] * laws.noise_precision[problem, -1]
    some = np.flatnonzero(precisions > 0)
    if len(some) > MOST_EFFECTS:
        some = np.sort(random.choice(some, MOST_EFFECTS, replace=False))
    root = np.sqrt(precisions[some])
    if posterior.sigma2 is None:
        prior, observed = posterior.prior_of(problem), laws.t[problem, 0, some] / root
    else:
        prior, beta = posterior.joint_draw(problem)
        observed = beta[some] * root + random.standard_normal(len(some))
    with precision("float64"):
        effects = prior_draws(prior.of_coefficients(some).at_precision(precisions[some]), len(some))[: 2 * _SIMULATIONS]
    return Simulated(observed, effects * root + random.standard_normal(effects.shape))


def _distance(simulated: Simulated) -> float:
    """Anderson and Darling's, of the observed z-scores from the simulated ones."""
    reference, size = np.sort(simulated.z, axis=None), len(simulated.observed)
    levels = (np.searchsorted(reference, np.sort(simulated.observed)) + 0.5) / (len(reference) + 1)
    return float(-size - np.mean((2 * np.arange(size) + 1) * (np.log(levels) + np.log1p(-levels[::-1]))))


def _prior_findings(fit: FitEstimates) -> list[str]:
    findings = [""] * min(fit.layout.count, CHECKED_PROBLEMS)
    for places, posterior, *_ in fit.parts:
        is_checked = (places >= 0) & (places < CHECKED_PROBLEMS) & posterior.converged & posterior.spec.prior.has_code
        for row in np.flatnonzero(is_checked).tolist():
            if _distance(simulate(posterior, row)) > _CLEAR_DISTANCE:
                findings[places[row]] = (
                    f"The effects clearly do not follow the fitted {posterior.spec.prior.name}, so intervals may "
                    "mislead. Try vb.ScaleMixture (any shape that peaks at zero), vb.Discrete (any shape at all), or "
                    "vb.with_features if they differ by group or by precision."
                )
    return findings


def misfit_lines(fit: FitEstimates) -> list[str]:
    """At most one line on the prior, and one on the noise."""
    lines = []
    for findings in (_prior_findings(fit), [] if fit.residuals is None else fit.residuals.value.findings):
        if found := [k for k, finding in enumerate(findings) if finding]:
            which = f"In {len(found)} of the {len(findings)} problems checked, such as number {found[0]}: "
            lines.append(which * fit.layout.batched + findings[found[0]])
    return lines
