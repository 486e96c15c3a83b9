"""What the defaults leave to the data: the slab's centre, and how effects scale with their standard errors.

A first fit gives fields, which are read as noisy observations of the effects. Spike-and-slabs of each form are fitted
to those by EM, and the fit is redone only if another form is clearly likelier. This runs in NumPy, since most fits
stay as they are and should not wait for a compilation.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vebjax.methods.registry import Part
from vebjax.priors.freed import ScaledSpikeSlab, ShiftedScaledSpikeSlab, ShiftedSpikeSlab
from vebjax.priors.spike_slab import SpikeSlab

_CLEAR_GAIN = 4.0  # log-likelihood units that a freed parameter must earn: chance gives that to 1 problem in 200
_GAIN_IN_BATCHES = 1.5  # and so much more for each further problem, where chance gives ½
_SWITCH_GAIN = 1.0  # what another exponent must earn, beyond its prior odds, to be worth a second fit
_BETWEEN_GAIN = 3.0  # and what one between 0 and 1 must earn, since averaged scores flatter the middle
_NUDGE = 0.25  # of the exponent, over which the slope of the likelihood is measured
_SHARED_UNIT_RANGE = 30.0  # widest over narrowest spread, at which one unit for all columns is as likely as not
_EQUAL_SPREAD = 0.35  # on the log scale, about the middle: a factor of 2 from narrowest to widest
_FEWEST = 4.5  # effects in the slab, above which its form can be judged
_ERROR_EXPONENTS = (-0.5, 0.3, 1.0)  # tried before the exponent is freed
_OBSERVATIONS = 2048  # over all the problems of a batch that are examined, unless one alone has more
_MOST_PROBLEMS, _DRAWS = 32, 4
_EM_STEPS, _EM_TOLERANCE = 60, 0.02


class Observations(NamedTuple):
    """Estimates and their variances, (problems, draws, p). A sampler gives several draws of a problem's fields."""

    x: np.ndarray
    variance: np.ndarray
    columns: np.ndarray  # which coefficients these are

    def rescaled(self, factors: np.ndarray) -> "Observations":
        """Of the effects times `factors`, one for each of the design's columns."""
        own = factors[self.columns]
        return self._replace(x=self.x * own, variance=self.variance * own**2)


def observations_of(parts: list[Part]) -> Observations:
    """From the first few problems of the largest part."""
    places, fit = max(parts, key=lambda part: np.sum(part[0] >= 0))
    p = fit.fields.t.shape[-1]
    chosen = np.flatnonzero(places >= 0)[: np.clip(_OBSERVATIONS // p, 1, _MOST_PROBLEMS)]
    draws = np.unique(np.linspace(0, fit.fields.t.shape[1] - 1, _DRAWS).astype(int))
    t = fit.fields.t[np.ix_(chosen, draws)].astype(float)
    d = fit.fields.d[chosen, None] * fit.fields.noise_precision[np.ix_(chosen, draws)][..., None]
    columns = np.flatnonzero(d[0, 0] > 0)
    if len(columns) < p:
        t, d = t[..., columns], d[..., columns]
    return Observations(t / d, 1 / d, columns)


class _Evidence(NamedTuple):
    """Each observation's log-likelihood ratio against β = 0, (problems, p), and how many lie in the slab."""

    terms: np.ndarray
    members: float

    @property
    def total(self) -> float:
        return float(self.terms.sum())


def _evidence(observations: Observations, widths: Any = 1.0, heights: Any = None) -> _Evidence:
    """Under the likeliest spike-and-slab where effect j's slab has variance s²·widths[j] and mean m·heights[j]."""
    x, variance, _ = observations

    def total(terms: np.ndarray) -> np.ndarray:
        return terms.sum(axis=(1, 2), keepdims=True) + 1e-300

    def centre_under(weights: np.ndarray) -> Any:
        return 0.0 if heights is None else heights * total(weights * heights * x) / total(weights * heights**2)

    null_height = -(x * x / variance + np.log(variance)) / 2
    included = np.clip(x * x / variance / 9, 0.05, 0.95) ** 2
    weights, centre = included / widths, centre_under(included / widths)
    square = total(weights * ((x - centre) ** 2 + 1e-3 * variance)) / total(included)
    terms = np.full((len(x), x.shape[2]), -np.inf)
    for _ in range(_EM_STEPS):
        share = np.clip(total(included) / x[0].size, 1e-12, 1 - 1e-12)
        precision = 1 / (square * widths + variance)
        excess = (x - centre) ** 2 * precision
        log_odds = (np.log(precision) - excess) / 2 - null_height + np.log(share / (1 - share))
        lesser = np.exp(-np.abs(log_odds))
        included = np.where(log_odds > 0, 1, lesser) / (1 + lesser)
        last, terms = terms, np.mean(np.maximum(log_odds, 0) + np.log1p(lesser) + np.log1p(-share), axis=1)
        if np.all(np.abs(np.sum(terms - last, axis=1)) < _EM_TOLERANCE):
            break
        weights = included * precision
        centre = centre_under(weights)
        # MacKay's update, which needs far fewer steps than EM's own when the slab is narrow.
        square = square * total(weights * widths * excess) / total(weights * widths)
    return _Evidence(terms, float(included.sum(axis=2).mean()))


def _margin(freed: _Evidence, plain: _Evidence) -> float:
    """By how much the gain from one more parameter passes what chance, or a few outliers, could give."""
    gains = freed.terms - plain.terms
    gain, problems = gains.sum(), len(gains)
    # Where the family is right, a gain has a variance of about twice itself. Outliers give it far more.
    trust = np.clip(2 * gain / (gains.size * gains.var() + 1e-300), 0, 1)
    needed = _CLEAR_GAIN + _GAIN_IN_BATCHES * (problems - 1)
    return trust * gain - needed if freed.members > _FEWEST else -np.inf


def thinned(observations: Observations, null: np.ndarray) -> Observations:
    """A sample of one large problem that is rich in effects. `null` holds each observation's P(β = 0).

    Dropping each in proportion to that probability leaves a sample from the same slab, with a lighter spike.
    """
    random, size = np.random.default_rng(0), len(null)
    kept = np.flatnonzero(random.random(size) < 1 - null * (1 - _OBSERVATIONS / size / 2))
    kept = random.choice(kept, min(len(kept), _OBSERVATIONS), replace=False)
    return Observations(observations.x[..., kept], observations.variance[..., kept], observations.columns[kept])


def family_for_means(parts: list[Part]) -> type[SpikeSlab]:
    """The simplest form of spike-and-slab that normal means, first fitted by `SpikeSlab`, do not speak against."""
    observations = observations_of(parts)
    if len(observations.columns) > _OBSERVATIONS:
        observations = thinned(observations, parts[0][1].moments.value.null[0])
    plain, shifted = _evidence(observations), _evidence(observations, heights=1.0)
    is_shifted = _margin(shifted, plain) > 0
    simple = ShiftedSpikeSlab if is_shifted else SpikeSlab
    errors = np.sqrt(observations.variance)
    if np.ptp(np.log(errors), axis=-1).max() < _EQUAL_SPREAD:
        return simple

    def likeliest(heights: Any, exponents: Sequence[float] = _ERROR_EXPONENTS) -> _Evidence:
        each = (_evidence(observations, errors ** (2 * exponent), heights) for exponent in exponents)
        return max(each, key=lambda evidence: evidence.total)

    # A slab that is off centre can pass for one that follows the errors, so each must earn its place beside the other.
    scaled = likeliest(None)
    if not is_shifted and _margin(scaled, plain) <= 0:
        return simple
    both = max(likeliest(1.0), likeliest(errors, [1.0]), key=lambda evidence: evidence.total)
    if _margin(both, scaled) > 0:
        return ShiftedScaledSpikeSlab if _margin(both, shifted) > 0 else ShiftedSpikeSlab
    return ScaledSpikeSlab if scaled.total > shifted.total else simple


def exponent_odds(spread: np.ndarray, n: float) -> dict[float, float]:
    """The exponents α worth considering for a prior on β·spread^α, with their log prior odds.

    The more widely the spreads range, the less likely it is that the columns share a unit.
    """
    log_range = float(np.ptp(np.log(spread)))
    # The log of an SD has a sampling error of 1/√(2n).
    if log_range / 2 <= max(_EQUAL_SPREAD, 3.5 / np.sqrt(2 * n)) and log_range < np.log(_SHARED_UNIT_RANGE):
        return {0.0: 0.0}
    odds = log_range - np.log(_SHARED_UNIT_RANGE)
    return {0.0: 0.0, 0.5: min(odds, 0) - _BETWEEN_GAIN, 1.0: odds}


class Form(NamedTuple):
    """The prior describes β·spread^exponent, with a slab that may be off centre."""

    exponent: float
    is_shifted: bool


def _scores(observations: Observations, odds: dict[float, float], may_shift: bool, spread_to: Callable) -> dict:
    scores = {}
    for exponent, log_odds in odds.items():
        rescaled = observations.rescaled(spread_to(exponent))
        plain = _evidence(rescaled)
        scores[Form(exponent, False)] = log_odds + plain.total
        if may_shift:
            scores[Form(exponent, True)] = log_odds + plain.total + _margin(_evidence(rescaled, heights=1.0), plain)
    return scores


def fit_best_form(
    fit: Callable[[Form], list[Part]], spread: np.ndarray, odds: dict[float, float], may_shift: bool
) -> tuple[Form, list[Part]]:
    """The likeliest form of a regression's prior, and the fit under it. Most problems need one fit.

    Fields lean towards the form that they were found under. So one fit's scores bound another form's gain from below,
    and their slope bounds it from above. Where the two disagree the other is fitted too, and the scores are averaged.
    """
    form = Form(max(odds, key=odds.__getitem__), is_shifted=False)
    fits, tables = {}, {}
    while form not in fits:
        fits[form] = fit(form)
        if len(odds) == 1 and not may_shift:
            break
        observations = observations_of(fits[form])
        tables[form.exponent] = _scores(observations, odds, may_shift, lambda to, at=form.exponent: spread ** (to - at))
        scores = {each: np.mean([table[each] for table in tables.values()]) for each in tables[form.exponent]}
        best = max(scores, key=lambda each: scores[each] + _SWITCH_GAIN * (each.exponent in tables))
        if best == form and len(tables) == 1 and len(odds) > 1:
            other = form._replace(exponent=1 - form.exponent)
            nudged = observations.rescaled(spread ** (_NUDGE * (other.exponent - form.exponent)))
            heights = 1.0 if form.is_shifted else None
            slope = (_evidence(nudged, heights=heights).total - _evidence(observations, heights=heights).total) / _NUDGE
            best = other if slope + odds[other.exponent] > odds[form.exponent] + _SWITCH_GAIN else form
        form = best
    return form, fits[form]


def adaptation_notes(free: Sequence[str], exponent: float = 0.0, was_learned: bool = False) -> list[str]:
    """For the summary: which of the default prior's `free` parameters were freed, and the prior's units."""
    notes = []
    if "mean" in free:
        notes.append("The effects are clearly off centre, so the slab's mean was freed.")
    if "exponent" in free:
        notes.append(
            "The effects' size clearly depends on their errors: the slab's SD is scale·(se/typical_se)^exponent."
        )
    if was_learned or exponent:
        units = {0: "per unit of each column, as given", 1: "per SD of each column"}
        described = units.get(exponent, f"times each column's SD to the power {exponent:g}")  # type: ignore[call-overload]
        cause = "The columns differ in spread, and the data favour a prior on" if was_learned else "The prior is on"
        notes.append(f"{cause} effects {described}. Coefficients are in the input's units.")
    return notes
