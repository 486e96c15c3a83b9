"""Choosing variables from their posterior."""

from typing import NamedTuple

import numpy as np

from vebjax.model.correlations import Correlations

_LARGEST_SET = 100
_LEAST_SEED = 0.02  # the inclusion probability below which no set of the largest size is worth starting
_STAND_IN_ODDS = 3  # how much more often a member must be active when the rest of its set is not


class _Pair(NamedTuple):
    columns: np.ndarray
    probability: float


class CredibleSet(_Pair):
    """At least one of these columns has a non-zero effect, with this posterior probability.

    `purity` is the least |r| between two members, or NaN if the fit's file did not keep correlations.
    """

    purity: float

    def __new__(cls, columns: np.ndarray, probability: float, purity: float = np.nan) -> "CredibleSet":
        found = super().__new__(cls, columns, probability)
        found.purity = purity
        return found

    def __repr__(self) -> str:
        return f"CredibleSet({self.columns.tolist()}, probability={self.probability:.3f}, purity={self.purity:.3f})"


def select_by_error_rate(errors: np.ndarray, rate: float) -> np.ndarray:
    """The largest set whose mean error probability is within `rate`, along the last axis. Ties stay together."""
    ordered = np.sort(errors, axis=-1)
    within = np.cumsum(ordered, axis=-1) <= rate * np.arange(1, errors.shape[-1] + 1)
    within &= np.diff(ordered, axis=-1, append=np.inf) > 0
    return errors <= np.max(np.where(within, ordered, -1), axis=-1, keepdims=True)


def _grow(
    seed: int, pool: np.ndarray, active: np.ndarray, level: float, correlations: Correlations | None, min_purity: float
) -> CredibleSet:
    """The set that grows from `seed` by columns of `pool`, which may stop short of `level`."""
    members, covered, purity = [seed], active[seed].copy(), 1.0
    weakest = np.ones(len(pool))  # each candidate's least |r| with a member
    while covered.mean() < level and len(members) < _LARGEST_SET:
        if correlations is not None:
            weakest = np.minimum(weakest, correlations.between(members[-1], pool))
            pool, weakest = pool[weakest >= min_purity], weakest[weakest >= min_purity]
        candidates = active[pool]
        when_empty = np.count_nonzero(candidates & ~covered, axis=1)
        otherwise = np.count_nonzero(candidates, axis=1) - when_empty + 1
        stands_in = when_empty / np.sum(~covered) > _STAND_IN_ODDS * otherwise / covered.sum()
        if not stands_in.any():
            break
        best = np.argmax(when_empty * stands_in)
        members.append(pool[best])
        covered |= active[pool[best]]
        purity = min(purity, weakest[best])
    return CredibleSet(np.sort(members), float(covered.mean()), np.nan if correlations is None else float(purity))


def credible_sets(
    active: np.ndarray, level: float, correlations: Correlations | None, min_purity: float
) -> list[CredibleSet]:
    """Disjoint sets from draws of which effects are non-zero, (draws, p).

    A set grows from the likeliest unused column, by columns that are correlated with all its members and stand in for
    them: those far more often active when the set is empty than when it is not.
    """
    active = np.ascontiguousarray(active.T)
    shares = active.mean(axis=1)
    unused, sets = shares > 0, []
    for seed in np.argsort(-shares, kind="stable")[: np.sum(shares > _LEAST_SEED)]:
        if not unused[seed]:
            continue
        pool = np.flatnonzero(unused) if correlations is None or min_purity == 0 else correlations.row(seed)[0]
        found = _grow(seed, pool[unused[pool]], active, level, correlations, min_purity)
        if found.probability >= level:
            unused[found.columns] = False
            sets.append(found)
    return sets
