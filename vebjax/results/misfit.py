"""Do the data clearly contradict the prior's family, or normal noise? Each finding is one line for the summary."""

from statistics import NormalDist
from typing import NamedTuple

import jax
import numpy as np

from vebjax.methods.registry import Part
from vebjax.numerics.precision import precision
from vebjax.posterior.base import Posterior
from vebjax.priors.base import Prior

_PROBLEMS = 20  # of a batch, that are checked
_RESPONSE_ENTRIES = 2**22  # kept for residuals, over the first responses of a batch
_KEPT_RESIDUALS = 500  # for the plot, spanning the ranks
_EXTREMES = 25  # among them, at each end
_MOST_EFFECTS, _SIMULATIONS, _SIMULATED = 5000, 99, 50_000
_CLEAR_DISTANCE = 4.0  # Anderson and Darling's; 1% would pass it even if no parameter had been fitted
_CLEAR = 5.0  # standard errors; generous, since sample kurtosis has a long tail
_HEAVY_KURTOSIS = 2.0  # in excess of the normal's; less does no harm to intervals
_UNEVEN = 0.25  # rank correlation of the residuals' size with the fitted values, below which intervals still serve


class Residuals(NamedTuple):
    """For the first responses of a batch: a few hundred residuals in SDs, sorted, and what all of them show."""

    expected: np.ndarray  # normal quantiles of the same ranks
    values: np.ndarray
    fitted: np.ndarray
    findings: list[str]  # empty where there is none

    def complaints(self, batched: bool) -> list[str]:
        return _first_of(self.findings, batched)


def _first_of(findings: list[str], batched: bool) -> list[str]:
    found = [k for k, finding in enumerate(findings) if finding]
    if not found:
        return []
    which = f"In {len(found)} of the {len(findings)} problems checked, such as number {found[0]}: " * batched
    return [which + findings[found[0]]]


def _noise_finding(y: np.ndarray, fitted: np.ndarray, residuals: np.ndarray) -> str:
    """`residuals` have unit variance."""
    n, worst = len(y), int(np.argmax(np.abs(residuals)))
    if n > 10 and np.all((y == y.min()) | (y == y.max())):
        return (
            "The response takes two values, so its noise is not normal: predictions may fall outside them, and "
            "intervals for new rows do not hold. For probabilities, use logistic regression on the selected columns."
        )
    kurtosis = np.mean(residuals**4) - 3
    if kurtosis > max(_HEAVY_KURTOSIS, _CLEAR * np.sqrt(24 / n)) or residuals[worst] ** 2 > 2 * np.log(n) + _CLEAR**2:
        return (
            f"The residuals have heavier tails than normal noise: row {worst} (from 0) is {abs(residuals[worst]):.1f} "
            "SDs off. Outliers hide effects, so check such rows, or transform the response by its log or its ranks."
        )
    ranks = np.argsort(np.argsort([fitted, np.abs(residuals)]))
    if abs(np.corrcoef(ranks)[0, 1]) > max(_UNEVEN, _CLEAR / np.sqrt(n)):
        return "The noise's variance changes with the fitted value: transform the response, as by its log or its root."
    return ""


class Responses(NamedTuple):
    """The first responses of a batch, (responses, n): as given, and with the covariates projected out."""

    given: np.ndarray
    projected: np.ndarray

    @classmethod
    def of(cls, given: np.ndarray, projected: np.ndarray) -> "Responses":
        count = max(_RESPONSE_ENTRIES // given.shape[1], 1)
        return cls(given[:count].copy(), projected[:count].copy())

    def residuals(self, X: np.ndarray, coef: np.ndarray) -> Residuals:
        """X, (n, p), has the covariates projected out, and `coef` is (responses, p)."""
        count, n = self.given.shape
        residuals = self.projected - coef[:count] @ X.T
        fitted = self.given - residuals
        residuals -= residuals.mean(axis=1, keepdims=True)
        residuals /= np.maximum(residuals.std(axis=1, keepdims=True), 1e-300)
        ends = np.arange(min(_EXTREMES, n))
        ranks = np.unique(np.r_[ends, np.linspace(0, n - 1, _KEPT_RESIDUALS).astype(int), n - 1 - ends])
        kept = np.argsort(residuals, axis=1)[:, ranks]
        expected = np.array([NormalDist().inv_cdf((rank + 0.5) / n) for rank in ranks])
        each = zip(self.given[:_PROBLEMS], fitted, residuals, strict=False)
        findings = [_noise_finding(*arrays) if np.isfinite(arrays[2]).all() else "" for arrays in each]
        return Residuals(
            expected, *(np.take_along_axis(table, kept, axis=1) for table in (residuals, fitted)), findings
        )


class Simulated(NamedTuple):
    """A problem's z-scores beside others that its fitted prior would give, (simulations, coefficients)."""

    observed: np.ndarray
    z: np.ndarray


def prior_draws(prior: Prior, coefficients: int) -> np.ndarray:
    """(simulations, coefficients), in one shape for the summary and the plot, so that they share compiled code."""
    width = prior.coefficients or min(coefficients, _MOST_EFFECTS)
    return np.asarray(prior.sample(jax.random.key(0), (max(_SIMULATIONS, _SIMULATED // width), width)))


def simulate(fit: Posterior, problem: int, is_independent: bool) -> Simulated:
    """Fields in regression share their noise. So there, one posterior draw of β is observed anew, with fresh noise."""
    random, (_, t, d, noise_precision) = np.random.default_rng(0), fit.marginals.value
    prior, precisions = fit.prior_of(problem), d[problem] * noise_precision[problem, -1]
    some = np.flatnonzero(precisions > 0)
    some = some if len(some) <= _MOST_EFFECTS else np.sort(random.choice(some, _MOST_EFFECTS, replace=False))
    root = np.sqrt(precisions[some])
    if fit.draws is not None:
        prior = prior.replace(**{name: draws[problem, -1] for name, draws in fit.marginals.value.parameters.items()})
        observed = fit.draws.beta[problem, -1, some] * root + random.standard_normal(len(some))
    elif is_independent:
        observed = t[problem, 0, some] / root
    else:
        observed = fit.one_draw(problem)[some] * root + random.standard_normal(len(some))
    with precision("float64"):
        effects = prior_draws(prior.at_precision(precisions[some]), len(some))
    effects = effects[:, some] if prior.coefficients else effects[: 2 * _SIMULATIONS]
    return Simulated(observed, effects * root + random.standard_normal(effects.shape))


def _distance(simulated: Simulated) -> float:
    """Anderson and Darling's, of the observed z-scores from the simulated ones."""
    reference, size = np.sort(simulated.z, axis=None), len(simulated.observed)
    levels = (np.searchsorted(reference, np.sort(simulated.observed)) + 0.5) / (len(reference) + 1)
    return float(-size - np.mean((2 * np.arange(size) + 1) * (np.log(levels) + np.log1p(-levels[::-1]))))


def prior_misfit(parts: list[Part], is_independent: bool, batched: bool) -> list[str]:
    """A line if the effects clearly do not look like draws from the fitted prior."""
    located = sorted(
        (place, k, row) for k, (places, _) in enumerate(parts) for row, place in enumerate(places[:_PROBLEMS])
    )
    findings = []
    for place, k, row in located[: np.searchsorted([place for place, *_ in located], _PROBLEMS)]:
        fit = parts[k][1]
        if place < 0 or not fit.spec.prior.has_code:
            continue
        findings += [""] * (place - len(findings))
        is_far = fit.converged[row] and _distance(simulate(fit, row, is_independent)) > _CLEAR_DISTANCE
        findings.append(
            f"The effects clearly do not follow the fitted {fit.spec.prior.name}, so intervals may mislead. "
            "Try vb.ScaleMixture (any shape that peaks at zero), vb.Discrete (any shape at all), or vb.with_features if "
            "they differ by group or by precision." * bool(is_far)
        )
    return _first_of(findings, batched)
