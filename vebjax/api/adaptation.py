"""What the defaults leave to the data: the slab's centre, and how effects scale with a column's spread or error.

A first fit gives fields, on which other forms of the prior are weighed. It is redone only if one is clearly likelier.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vebjax.api.slab_evidence import MOST_OBSERVATIONS, Evidence, Observations, evidence, observations_of, rich_sample
from vebjax.model.design import Design
from vebjax.numerics.batching import in_parallel
from vebjax.numerics.devices import CORES
from vebjax.numerics.precision import Lazy
from vebjax.posterior.base import SubBatch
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
_FEWEST_RESPONSES = 8  # of a batch that have a say in its form, however many columns there are
_SHARED_OBSERVATIONS = 2**15  # from which weighing forms on several cores repays the threads
_ERROR_EXPONENTS = (-0.5, 0.3, 1.0)  # tried before the exponent is freed


def _chance_gain(problems: int) -> float:
    return _CLEAR_GAIN + _GAIN_IN_BATCHES * (problems - 1)


def is_clearly_likelier(freed: list[SubBatch], plain: list[SubBatch]) -> bool:
    """By the exact likelihoods of two fits of normal means."""
    gains = np.nan_to_num(np.subtract(*(np.asarray(fit[0].posterior.log_likelihood) for fit in (freed, plain))))
    return bool(gains.sum() > _chance_gain(len(gains)))


def _margin(freed: Evidence, plain: Evidence) -> float:
    """By how much the gain from one more parameter passes what chance, or a few outliers, could give."""
    gains = freed.terms - plain.terms
    gain = gains.sum()
    # Where the family is right, a gain has a variance of about twice itself. Outliers give it far more.
    trust = np.clip(2 * gain / (gains.size * gains.var() + 1e-300), 0, 1)
    return trust * gain - _chance_gain(len(gains)) if freed.members > _FEWEST else -np.inf


def family_for_means(parts: list[SubBatch], p: int) -> type[SpikeSlab]:
    """The simplest form of spike-and-slab that normal means, first fitted by `SpikeSlab`, do not speak against."""
    wanted = rich_sample(parts[0].posterior.moments.value.null[0]) if p > MOST_OBSERVATIONS else slice(None)
    observations = observations_of(parts, p, Lazy(lambda: np.zeros(p)), wanted)
    plain, shifted = evidence(observations), evidence(observations, offsets=1.0)
    is_shifted = _margin(shifted, plain) > 0
    simple = ShiftedSpikeSlab if is_shifted else SpikeSlab
    errors = np.sqrt(observations.variance)
    if np.ptp(np.log(errors), axis=-1).max() < _EQUAL_SPREAD:
        return simple

    def likeliest(offsets: Any, exponents: Sequence[float] = _ERROR_EXPONENTS) -> Evidence:
        each = (evidence(observations, errors ** (2 * exponent), offsets) for exponent in exponents)
        return max(each, key=lambda found: found.total)

    # A slab that is off centre can pass for one that follows the errors, so each must earn its place beside the other.
    scaled = likeliest(None)
    if not is_shifted and _margin(scaled, plain) <= 0:
        return simple
    both = max(likeliest(1.0), likeliest(errors, [1.0]), key=lambda found: found.total)
    if _margin(both, scaled) > 0:
        return ShiftedScaledSpikeSlab if _margin(both, shifted) > 0 else ShiftedSpikeSlab
    return ScaledSpikeSlab if scaled.total > shifted.total else simple


def freed_notes(family: type[SpikeSlab]) -> list[str]:
    """For the summary."""
    notes = []
    if not family.IS_SYMMETRIC:
        notes.append("The effects are clearly off centre, so the slab's mean was freed.")
    if issubclass(family, ScaledSpikeSlab):
        notes.append(
            "The effects' size clearly depends on their errors: the slab's SD is scale·(se/typical_se)^exponent."
        )
    return notes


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


class FormSearch:
    """The search for the likeliest form of a regression's prior: while it `is_open`, fit `form` and `take` the result.

    Fields lean towards the form that they were found under. So one fit's scores bound another form's gain from below,
    and their slope bounds it from above. Where the two disagree the other is fitted too, and the scores are averaged.
    Most problems need one fit.
    """

    def __init__(self, spread: np.ndarray, odds: dict[float, float], may_shift: bool) -> None:
        self._spread, self._odds, self._may_shift = spread, odds, may_shift
        self._fits: dict[Form, list[SubBatch]] = {}
        self._scores: dict[float, dict[Form, float]] = {}  # by the exponent that they were found under
        self.form = Form(max(odds, key=odds.__getitem__), is_shifted=False)

    @property
    def is_open(self) -> bool:
        return self.form not in self._fits

    @property
    def parts(self) -> list[SubBatch]:
        return self._fits[self.form]

    def take(self, parts: list[SubBatch], design: Design) -> None:
        self._fits[self.form] = parts
        if len(self._odds) == 1 and not self._may_shift:
            return
        observations = observations_of(parts, design.p, Lazy(lambda: design.overlap), fewest=_FEWEST_RESPONSES)
        self._scores[self.form.exponent] = scores = self._score(observations)
        means = {form: np.mean([table[form] for table in self._scores.values()]) for form in scores}
        best = max(means, key=lambda form: means[form] + _SWITCH_GAIN * (form.exponent in self._scores))
        is_settled = best != self.form or len(self._scores) > 1 or len(self._odds) == 1
        self.form = best if is_settled else self._other_if_it_could_win(observations)

    def _under(self, observations: Observations, exponent: float) -> Observations:
        return observations.rescaled(self._spread ** (exponent - self.form.exponent))

    def _score(self, observations: Observations) -> dict[Form, float]:
        def weigh(form: Form) -> Evidence:
            return evidence(self._under(observations, form.exponent), offsets=1.0 if form.is_shifted else None)

        forms = [Form(exponent, bool(shifts)) for exponent in self._odds for shifts in range(1 + self._may_shift)]
        threads = CORES if observations.x.size > _SHARED_OBSERVATIONS else 1
        found, scores = dict(zip(forms, in_parallel(weigh, forms, threads), strict=True)), {}
        for form in forms:
            plain = found[form._replace(is_shifted=False)]
            margin = _margin(found[form], plain) if form.is_shifted else 0
            scores[form] = self._odds[form.exponent] + plain.total + margin
        return scores

    def _other_if_it_could_win(self, observations: Observations) -> Form:
        here, there = self.form.exponent, 1 - self.form.exponent
        offsets = 1.0 if self.form.is_shifted else None
        nudged = self._under(observations, here + _NUDGE * (there - here))
        most_gain = (evidence(nudged, offsets=offsets).total - evidence(observations, offsets=offsets).total) / _NUDGE
        could_win = most_gain + self._odds[there] > self._odds[here] + _SWITCH_GAIN
        return self.form._replace(exponent=there) if could_win else self.form

    def notes(self) -> list[str]:
        """For the summary: what was freed, and the prior's units."""
        notes, exponent = freed_notes(ShiftedSpikeSlab if self.form.is_shifted else SpikeSlab), self.form.exponent
        if (was_learned := len(self._odds) > 1) or exponent:
            units = {0.0: "per unit of each column, as given", 1.0: "per SD of each column"}
            described = units.get(exponent, f"times each column's SD to the power {exponent:g}")
            cause = "The columns differ in spread, and the data favour a prior on" if was_learned else "The prior is on"
            notes.append(f"{cause} effects {described}. Coefficients are in the input's units.")
        return notes
