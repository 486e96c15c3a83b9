"""Choosing variables from their posterior."""

from typing import NamedTuple

import numpy as np

_LARGEST_SET = 100


class CredibleSet(NamedTuple):
    """At least one of these columns has a non-zero effect, with this posterior probability."""

    columns: np.ndarray
    probability: float


def select_by_error_rate(errors: np.ndarray, rate: float) -> np.ndarray:
    """The largest set whose mean error probability is within `rate`, along the last axis. Ties stay together."""
    ordered = np.sort(errors, axis=-1)
    within = np.cumsum(ordered, axis=-1) <= rate * np.arange(1, errors.shape[-1] + 1)
    within &= np.diff(ordered, axis=-1, append=np.inf) > 0
    return errors <= np.max(np.where(within, ordered, -1), axis=-1, keepdims=True)


def credible_sets(active: np.ndarray, level: float) -> list[CredibleSet]:
    """Disjoint sets from draws of which effects are non-zero, (draws, p).

    A set grows from the likeliest unused column, by columns that stand in for it: those at least three times as often
    active when the set is empty as when it is not.
    """
    counts = active.sum(axis=0)
    unused, sets = np.ones(active.shape[1], bool), []
    for seed in np.argsort(-counts, kind="stable")[: np.sum(counts > len(active) / 50)]:
        if not unused[seed]:
            continue
        members, covered = [seed], active[:, seed].copy()
        while covered.mean() < level and len(members) < _LARGEST_SET:
            gains = active[~covered].sum(axis=0)
            stands_in = unused & (gains / np.sum(~covered) > 3 * (counts - gains + 1) / covered.sum())
            if not stands_in.any():
                break
            members.append(np.argmax(gains * stands_in))
            covered |= active[:, members[-1]]
        if covered.mean() >= level:
            unused[members] = False
            sets.append(CredibleSet(np.sort(members), float(covered.mean())))
    return sets
