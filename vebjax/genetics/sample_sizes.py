"""Total and effective sample sizes, and the share of cases.

A study of n people, a share v of them cases, has the power of a balanced one of 4·v·(1 − v)·n: its effective size.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from vebjax.io import validation as check

_BALANCED = 0.5
_SAME_SIZE = 0.05  # sizes this close, in ratio, are one number rounded or averaged in two ways


class StudySize(NamedTuple):
    """`n` is a total for each row. With `case_fraction`, where it is known, it gives the study's effective size."""

    n: np.ndarray | float
    case_fraction: float | None
    notes: list[str]


def _restates_effective_size(n: float, sumstats: pd.DataFrame, case_fraction: float | None) -> bool:
    """Whether a size given as the total is the effective size of the file's own cases and controls."""
    totals = sumstats["n"].dropna()
    if case_fraction is None or totals.empty:
        return False
    stated = sumstats.get("n_effective", totals[:0]).dropna()
    effective = stated.median() if len(stated) else totals.median() * 4 * case_fraction * (1 - case_fraction)
    return abs(n / effective - 1) < min(_SAME_SIZE, abs(n / totals.median() - 1))


def study_size(
    sumstats: pd.DataFrame, n: float | None = None, n_effective: float | None = None, case_fraction: float | None = None
) -> StudySize:
    """Each argument wins over the file. An effective size wins over a total, since it allows for unlike cohorts.

    Args:
        sumstats: from `read_sumstats`.
        n, n_effective: the total or the effective sample size.
        case_fraction: the share of cases. Without it, `n_effective` describes a balanced study.
    """
    if n is not None and n_effective is not None:
        raise ValueError("give the total sample size or the effective one, not both")
    for name, value in (("n", n), ("n_effective", n_effective)):
        if value is not None:
            check.positive(name, value, (0, 1))
    share = sumstats.attrs.get("case_fraction") if case_fraction is None else case_fraction
    share = None if share is None else check.probability("case_fraction", share)

    notes = []
    if n is not None and np.ndim(n) == 0 and _restates_effective_size(n, sumstats, share):
        notes.append(f"The sample size given, {n:g}, is this study's effective size, and was taken as such.")
        n, n_effective = None, n
    if n is not None:
        return StudySize(n, share, notes)
    effective = sumstats.get("n_effective")
    if n_effective is not None:
        effective, share = n_effective, case_fraction  # it replaces all of the file's counts
    if effective is not None and not np.isnan(effective).all():
        conversion = f": n is the total that it implies, with {share:.1%} cases" if share else ""
        notes.append(f"The effective sample size was used{conversion}.")
        share = share or _BALANCED
        implied = np.asarray(effective) / (4 * share * (1 - share))
        return StudySize(np.where(np.isnan(implied), sumstats["n"], implied), share, notes)
    if sumstats["n"].isna().all():
        raise ValueError("the summary statistics have no sample size: give it with --n or --n-effective (n= in Python)")
    return StudySize(sumstats["n"].to_numpy(), share, notes)
