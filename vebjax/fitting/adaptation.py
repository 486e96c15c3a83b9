"""What the defaults leave to the data: the slab's centre, and how effects scale with their standard errors.

A first fit gives fields, which are read as noisy observations of the effects. Spike-and-slabs of each form are fitted
to those by EM, and the fit is redone only if another form is clearly likelier. This runs in NumPy, since most fits
stay as they are and should not wait for a compilation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vebjax.fitting.choice import Part
from vebjax.priors.freed import ScaledSpikeSlab, ShiftedScaledSpikeSlab, ShiftedSpikeSlab
from vebjax.priors.spike_slab import SpikeSlab

_CLEAR_GAIN = 5.0  # log-likelihood units that a freed parameter must earn: chance gives that to 1 problem in 600
_GAIN_IN_BATCHES = 1.5  # and so much more for each further problem, where chance gives ½
_SWITCH_GAIN = 1.0  # what another exponent must earn, beyond its prior odds, to be worth a second fit
_SHARED_UNIT_RANGE = 20.0  # widest over narrowest spread, at which one unit for all columns is as likely as not
_EQUAL_SPREAD = 0.35  # on the log scale, about the middle: a factor of 2 from narrowest to widest
_FEWEST = 4  # observations from which a slab's form can be judged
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
    d = fit.fields.d[chosen, None] * fit.fields.boost[np.ix_(chosen, draws)][..., None]
    columns = np.flatnonzero(d[0, 0] > 0)
    if len(columns) < p:
        t, d = t[..., columns], d[..., columns]
    return Observations(t / d, 1 / d, columns)


def _slab_gain(x: np.ndarray, variance: np.ndarray, widths: np.ndarray, is_shifted: bool) -> np.ndarray:
    """(problems,): the best log-likelihood ratio against β = 0, where effect j's slab has variance s²·widths[j]."""

    def total(terms: np.ndarray) -> np.ndarray:
        return terms.sum(axis=(1, 2), keepdims=True) + 1e-300

    null_height = -(x * x / variance + np.log(variance)) / 2
    included = np.clip(x * x / variance / 9, 0.05, 0.95) ** 2
    precision = included / widths
    centre = total(precision * x) / total(precision) if is_shifted else 0.0
    square = total(precision * (x - centre) ** 2 + 1e-3 * precision * variance) / total(included)
    gain = np.full((len(x), 1, 1), -np.inf)
    for _ in range(_EM_STEPS):
        share = np.clip(total(included) / x[0].size, 1e-12, 1 - 1e-12)
        precision = 1 / (square * widths + variance)
        excess = (x - centre) ** 2 * precision
        log_odds = (np.log(precision) - excess) / 2 - null_height + np.log(share / (1 - share))
        lesser = np.exp(-np.abs(log_odds))
        included = np.where(log_odds > 0, 1, lesser) / (1 + lesser)
        last, gain = (
            gain,
            (total(np.maximum(log_odds, 0) + np.log1p(lesser)) + x[0].size * np.log1p(-share)) / x.shape[1],
        )
        if np.all(np.abs(gain - last) < _EM_TOLERANCE):
            break
        weights = included * precision
        if is_shifted:
            centre = total(weights * x) / total(weights)
        # MacKay's update, which needs far fewer steps than EM's own when the slab is narrow.
        square = square * total(weights * widths * excess) / total(weights * widths)
    return gain.ravel()


def _clearly_likelier(gain: np.ndarray) -> float:
    """By how much a freed parameter's gains, one a problem, pass what chance could give."""
    return float(gain.sum() - _CLEAR_GAIN - _GAIN_IN_BATCHES * (len(gain) - 1))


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
    x, variance, columns = observations
    if len(columns) < _FEWEST:
        return SpikeSlab
    exponents = (-0.5, 0.3, 1.0) if np.ptp(np.log(variance), axis=-1).max() > 2 * _EQUAL_SPREAD else ()
    plain, shifted = (_slab_gain(x, variance, np.ones(1), is_shifted) for is_shifted in (False, True))
    scores = {SpikeSlab: 0.0, ShiftedSpikeSlab: _clearly_likelier(shifted - plain)}
    if exponents:
        # A slab that is off centre can pass for one that follows the errors, so the centre is settled first.
        is_shifted = scores[ShiftedSpikeSlab] > 0
        widths = [variance**exponent for exponent in exponents]
        gains = [_slab_gain(x, variance, each, is_shifted) for each in widths]
        best = int(np.argmax(np.sum(gains, axis=1)))
        if _clearly_likelier(gains[best] - (shifted if is_shifted else plain)) > 0:
            other = _slab_gain(x, variance, widths[best], not is_shifted)
            by_centre = gains[best] - other if is_shifted else other - gains[best]
            return ShiftedScaledSpikeSlab if _clearly_likelier(by_centre) > 0 else ScaledSpikeSlab
    return ShiftedSpikeSlab if scores[ShiftedSpikeSlab] > 0 else SpikeSlab


def exponent_odds(spread: np.ndarray, n: float) -> dict[float, float]:
    """The exponents α worth considering for a prior on β·spread^α, with their log prior odds.

    The more widely the spreads range, the less likely it is that the columns share a unit.
    """
    log_range = float(np.ptp(np.log(spread)))
    # The log of an SD has a sampling error of 1/√(2n).
    if log_range / 2 <= max(_EQUAL_SPREAD, 3.5 / np.sqrt(2 * n)) and log_range < np.log(_SHARED_UNIT_RANGE):
        return {0.0: 0.0}
    odds = log_range - np.log(_SHARED_UNIT_RANGE)
    return {0.0: 0.0, 0.5: min(odds, 0) - 1.0, 1.0: odds}


class Form(NamedTuple):
    """The prior describes β·spread^exponent, with a slab that may be off centre."""

    exponent: float
    is_shifted: bool


def better_form(
    parts: list[Part], spread: np.ndarray, present: Form, odds: dict[float, float], shifts: Sequence[bool]
) -> Form:
    """The likeliest form for a regression that was fitted under `present`, or that one unless another earns a refit."""
    observations, scores = observations_of(parts), {}
    shifts = shifts if len(observations.columns) >= _FEWEST else [present.is_shifted]
    if len(odds) * len(shifts) == 1:
        return present
    for exponent, log_odds in odds.items():
        x, variance, _ = observations.rescaled(spread ** (exponent - present.exponent))
        for is_shifted in shifts:
            gain = _slab_gain(x, variance, np.ones(1), is_shifted)
            scores[Form(exponent, is_shifted)] = log_odds + (_clearly_likelier(gain) if is_shifted else gain.sum())
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] > scores[present] + _SWITCH_GAIN * (best.exponent != present.exponent) else present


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
