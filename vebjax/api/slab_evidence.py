"""How well spike-and-slabs of different forms explain a fit's fields, read as noisy observations of the effects.

Each form is fitted by EM in NumPy, since most fits stay as they are and should not wait for a compilation.
"""

from typing import Any, NamedTuple

import numpy as np

from vebjax.numerics.precision import Lazy
from vebjax.posterior.base import SubBatch

MOST_OBSERVATIONS = 2048  # over all the problems of a batch that are examined, unless one alone has more
_MOST_PROBLEMS = 32  # of a batch: more would add time, and change few choices
_EM_STEPS, _EM_TOLERANCE = 60, 0.02  # in log-likelihood units, a hundredth of what decides a choice
_MODEST = 1e4  # a squared z-score, up to which single precision gives a log-likelihood within that tolerance


class Observations(NamedTuple):
    """Estimates and their variances, (problems, draws, p). A sampler gives several draws of a problem's fields."""

    x: np.ndarray
    variance: np.ndarray
    columns: np.ndarray  # which coefficients these are

    def rescaled(self, factors: np.ndarray) -> "Observations":
        """Of the effects times `factors`, one for each of the design's columns."""
        own = factors[self.columns]
        return self._replace(x=self.x * own, variance=self.variance * own**2)


def observations_of(
    parts: list[SubBatch], p: int, overlap: Lazy[np.ndarray], wanted: np.ndarray | slice = slice(None), fewest: int = 1
) -> Observations:
    """Of the `wanted` coefficients, in the first few problems of the largest part: `fewest`, if it has as many."""
    places, posterior, *_ = max(parts, key=lambda part: np.sum(part.places >= 0))
    fitted = np.flatnonzero(places >= 0)
    problems = fitted[: np.clip(MOST_OBSERVATIONS // p, fewest, _MOST_PROBLEMS)]
    t, d = (each[..., wanted].astype(float) for each in posterior.independent_fields(problems, overlap))
    seen = d[0, 0] > 0
    return Observations(t[..., seen] / d[..., seen], 1 / d[..., seen], np.arange(p)[wanted][seen])


class Evidence(NamedTuple):
    """Each observation's log-likelihood ratio against β = 0, (problems, p), and how many lie in the slab."""

    terms: np.ndarray
    members: float

    @property
    def total(self) -> float:
        return float(self.terms.sum())


def evidence(observations: Observations, widths: Any = 1.0, offsets: Any = None) -> Evidence:
    """Under the likeliest spike-and-slab where effect j's slab has variance s²·widths[j] and mean m·offsets[j]."""
    # The ratios are free of units, so these are made of order 1. Single precision is then safe if z-scores are modest.
    unit = observations.variance.mean(axis=(1, 2), keepdims=True)
    x, variance = observations.x / np.sqrt(unit), observations.variance / unit
    is_modest = max(np.max(x * x / variance), 1 / variance.min()) < _MODEST and np.ndim(widths) == np.ndim(offsets) == 0
    if is_modest:
        x, variance = x.astype(np.float32), variance.astype(np.float32)

    def total(terms: np.ndarray) -> np.ndarray:
        return terms.sum(axis=(1, 2), keepdims=True) + np.finfo(x.dtype).tiny

    def centre_under(weights: np.ndarray) -> Any:
        return 0.0 if offsets is None else offsets * total(weights * offsets * x) / total(weights * offsets**2)

    null_density = -(x * x / variance + np.log(variance)) / 2
    included = np.clip(x * x / variance / 9, 0.05, 0.95) ** 2
    weights, centre = included / widths, centre_under(included / widths)
    square = total(weights * ((x - centre) ** 2 + 1e-3 * variance)) / total(included)
    terms = np.full((len(x), x.shape[2]), -np.inf)
    for _ in range(_EM_STEPS):
        share = np.clip(total(included) / x[0].size, 1e-12, 1 - max(1e-12, np.finfo(x.dtype).eps))
        precision = 1 / (square * widths + variance)
        excess = (x - centre) ** 2 * precision
        log_odds = (np.log(precision) - excess) / 2 - null_density + np.log(share / (1 - share))
        lesser = np.exp(-np.abs(log_odds))
        included = np.where(log_odds > 0, 1, lesser) / (1 + lesser)
        last, terms = terms, np.mean(np.maximum(log_odds, 0) + np.log1p(lesser) + np.log1p(-share), axis=1)
        if np.all(np.abs(np.sum(terms - last, axis=1)) < _EM_TOLERANCE):
            break
        weights = included * precision
        centre = centre_under(weights)
        # MacKay's update, which needs far fewer steps than EM's own when the slab is narrow.
        square = square * total(weights * widths * excess) / total(weights * widths)
    return Evidence(terms.astype(float), float(included.sum(axis=2).mean()))


def rich_sample(null: np.ndarray) -> np.ndarray:
    """Coefficients of one large problem, many of them effects. `null`, (p,), holds each one's P(β = 0).

    Dropping each in proportion to that probability leaves a sample from the same slab, with a lighter spike.
    """
    random, size = np.random.default_rng(0), len(null)
    kept = np.flatnonzero(random.random(size) < 1 - null * (1 - MOST_OBSERVATIONS / size / 2))
    return random.choice(kept, min(len(kept), MOST_OBSERVATIONS), replace=False)
