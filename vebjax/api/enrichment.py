"""Learn how the prior varies with annotations and allele frequency, by Newton's method on the marginal likelihood.

Variant j's log odds of being non-zero gain aⱼᵀγ, and its log scale gains aⱼᵀδ − α·log(SDⱼ). A fit under given (γ, δ, α)
has only the family's own parameters, however many annotations there are. It gives each variant's score, by Fisher's
identity. Distant stretches of the genome are independent, so the outer products of their scores estimate the
information (Berndt, Hall, Hall and Hausman 1974).
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.api.driver import drive
from vebjax.laws.mixture import Mixture
from vebjax.methods.base import Method, Options
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import Array, rows
from vebjax.numerics.batching import run_batch
from vebjax.posterior.base import Posterior, SubBatch
from vebjax.posterior.marginals import Marginals
from vebjax.priors.base import Prior
from vebjax.priors.enriched import EnrichedSpikeSlab
from vebjax.priors.spec import PriorSpec
from vebjax.priors.spike_slab import SpikeSlab
from vebjax.results.enrichment import Enrichment

# SDs of normal priors. Known annotations enrich heritability up to some tens of times, mostly through the share.
_ODDS_WIDTH, _SCALE_WIDTH, _EXPONENT_WIDTH, _INTERCEPT_WIDTH = 1.5, 0.5, 1.0, 3.0
_STRETCH, _FEWEST_STRETCHES = 256, 64  # variants, which is more than most tight LD spans
_SCORED_DRAWS = 64  # whose noise adds a few percent to the information
_PILOT_SWEEPS = 96  # of a fit that only leads to the next step
_MOST_STEPS = 10
_LONGEST_STEP = 1.5  # in widths of the prior
_NEAR = 0.5  # a step, in those widths, over which the likelihood is nearly quadratic
# A step is not worth another fit if its chi-square is under this, and so much more for each coefficient.
_CHANCE, _CHANCE_EACH = 4.0, 0.25


class Annotations(NamedTuple):
    names: list
    values: np.ndarray  # (p, k)


class Units(NamedTuple):
    """The prior describes β·SD^exponent. If that is learned, it moves from here once the data clearly call for it."""

    exponent: float
    is_learned: bool


def _scores(prior: Prior, laws: Marginals[Array]) -> Array:
    """(2, p): the slopes of the log-likelihood in each coefficient's log odds of being non-zero, and its log scale."""

    def of_field(law: Mixture, t: Array, d: Array) -> Array:
        (_, tilted), zero = law.tilt(t, d), jnp.zeros_like(t)
        by_scale = t * tilted.mean - d * (tilted.var + tilted.mean**2)
        return jnp.stack([law.mass(zero) - tilted.mass(zero), by_scale])

    terms = len(laws.noise_precision)
    count = min(terms, _SCORED_DRAWS)

    def add(number: Array, total: Array) -> Array:
        s = number * terms // count
        own = prior.replace(**rows(laws.parameters, s)).for_sampling()
        return total + own.map(of_field, laws.t[s % len(laws.t)], laws.d * laws.noise_precision[s]).T / count

    return lax.fori_loop(0, count, add, jnp.zeros((2, len(laws.d)), laws.d.dtype))


class _Step(NamedTuple):
    change: np.ndarray
    covariance: np.ndarray
    chi_square: float


@dataclasses.dataclass
class Tailoring:
    """The search. Its coefficients are γ, δ and the change in α, in units of their priors' widths."""

    annotations: Annotations
    spread: np.ndarray  # (p,): each column's SD
    units: Units
    spec: PriorSpec

    def __post_init__(self) -> None:
        values, p = self.annotations.values, len(self.spread)
        # A yes-or-no annotation goes from 0 to 1, and another is in units of two SDs, which is like it (Gelman 2008).
        is_binary = np.all((values == values.min(axis=0)) | (values == values.max(axis=0)), axis=0)
        self._unit = np.where(is_binary, np.ptp(values, axis=0), 2 * values.std(axis=0))
        centred = ((values - values.mean(axis=0)) / self._unit).astype(np.float32)
        log_spread = np.log(self.spread)
        by_spread = (_EXPONENT_WIDTH * (log_spread.mean() - log_spread))[:, None][:, : self.units.is_learned]
        self._moves_odds = type(self.spec.prior) is SpikeSlab and values.shape[1] > 0
        self._for_odds = _ODDS_WIDTH * centred if self._moves_odds else np.zeros((p, 0), np.float32)
        self._for_scale = np.hstack([_SCALE_WIDTH * centred, by_spread], dtype=np.float32)
        self._coefficients = np.zeros(self._for_odds.shape[1] + self._for_scale.shape[1])
        self.enrichment: Enrichment | None = None
        self.has_settled = True

    @property
    def exponent(self) -> float:
        change = _EXPONENT_WIDTH * float(self._coefficients[-1]) if self.units.is_learned else 0.0
        return round(self.units.exponent + change, 2)  # far finer than the data can tell

    @property
    def scale(self) -> np.ndarray:
        """(p,): the prior describes β·scale."""
        first, count = self._for_odds.shape[1], len(self.annotations.names)
        return self.spread**self.exponent * np.exp(-self._for_scale[:, :count] @ self._coefficients[first:][:count])

    def _spec(self) -> PriorSpec:
        if not self._moves_odds:
            return self.spec
        odds = np.exp(self._for_odds @ self._coefficients[: self._for_odds.shape[1]])
        # With a mean of 1, `null_weight` stays close to the share of zeros among all the variants.
        return dataclasses.replace(
            self.spec, prior=EnrichedSpikeSlab(**self.spec.prior.parameters(), odds=odds / odds.mean())
        )

    def _step(self, posterior: Posterior) -> _Step:
        (scores,) = run_batch(_scores, (posterior.spec.prior,), (posterior.marginals.value,))
        p = len(self.spread)
        starts = np.arange(0, p, np.clip(p // _FEWEST_STRETCHES, 1, _STRETCH))
        # The family's own parameters are fitted too, so the intercepts take their part of the information.
        terms = scores[0, :, None] * self._for_odds, scores[1, :, None] * self._for_scale, _INTERCEPT_WIDTH * scores.T
        totals = np.hstack([np.add.reduceat(term, starts) for term in terms], dtype=float)
        slope = totals.sum(axis=0) - np.append(self._coefficients, [0, 0])
        inverse = np.linalg.inv(totals.T @ totals + np.eye(len(slope)))
        change, covariance = (inverse @ slope)[:-2], inverse[:-2, :-2]
        return _Step(change, covariance, float(change @ np.linalg.solve(covariance, change)))

    def _enrichment(self, step: _Step) -> Enrichment:
        count = len(self.annotations.names)
        # (annotations, 2, coefficients): takes the coefficients to each annotation's two effects.
        picks = np.zeros((count, 2, len(self._coefficients)))
        picks[:, 0, :count] = np.diag(self._moves_odds * _ODDS_WIDTH / self._unit)
        picks[:, 1, self._for_odds.shape[1] :][:, :count] = np.diag(_SCALE_WIDTH / self._unit)
        estimates = picks @ (self._coefficients + step.change)
        return Enrichment(self.annotations.names, estimates, picks @ step.covariance @ picks.swapaxes(1, 2))

    def fit(self, problem: Regression, methods: Sequence[Method], options: Options) -> list[SubBatch]:
        """The last fit. Short ones lead the way while the steps are long."""

        def fit_with(options: Options) -> list[SubBatch]:
            return drive(problem.rescaled(self.scale), np.arange(1), methods, self._spec(), options)

        if not len(self._coefficients):
            return fit_with(options)
        pilot = options._replace(max_sweeps=min(options.max_sweeps or _PILOT_SWEEPS, _PILOT_SWEEPS))
        is_near, last, pace = not self.annotations.names, 0 * self._coefficients, 1.0
        for steps_left in reversed(range(_MOST_STEPS)):
            parts = fit_with(options if is_near else pilot)
            step = self._step(parts[0].posterior)
            self.has_settled = step.chi_square < _CHANCE + _CHANCE_EACH * len(step.change)
            # A whole run that did not converge is no guide, and the user is warned of it already.
            if not steps_left or (is_near and (self.has_settled or not parts[0].posterior.converged[0])):
                break
            parts = []  # or two sets of draws would be held at once
            # With few effects the information is too small, and steps overshoot. Kesten's rule shortens them.
            pace = pace / 2 if step.change @ last < 0 else pace
            longest, last = np.abs(step.change).max(), step.change
            self._coefficients = self._coefficients + pace * step.change / max(longest / _LONGEST_STEP, 1)
            is_near = self.has_settled or longest < _NEAR or steps_left == 1
        self.enrichment = self._enrichment(step) if self.annotations.names else None
        return parts
