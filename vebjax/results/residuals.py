"""What a fit keeps of its residuals: enough for a plot, and whether they contradict the outcome family."""

from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from vebjax.model.family import Family

CHECKED_PROBLEMS = 20  # of a batch, the first of which are checked for misfit
_RESPONSE_ENTRIES = 2**22  # kept until residuals are asked for, over the first responses of a batch
_KEPT = 500  # residuals for the plot, spanning the ranks
_EXTREMES = 25  # and so many more at each end


class Residuals(NamedTuple):
    """For the first responses of a batch: a few hundred residuals in SDs, sorted, and what all of them show."""

    expected: np.ndarray  # normal quantiles of the same ranks
    values: np.ndarray  # (responses, kept)
    fitted: np.ndarray
    findings: list[str]  # one for each response that was checked, empty where there is none


class Responses(NamedTuple):
    """The first responses of a batch, (responses, n): as given, and with the covariates projected out."""

    given: np.ndarray
    projected: np.ndarray

    @classmethod
    def first_of(cls, given: np.ndarray, projected: np.ndarray) -> Self:
        count = max(_RESPONSE_ENTRIES // given.shape[1], 1)
        return cls(given[:count].copy(), projected[:count].copy())

    def residuals(self, family: Family, explained: np.ndarray) -> Residuals:
        """`explained` is Xβ with the covariates projected out, (responses, n)."""
        predictor = self.given - self.projected + explained
        working = family.working(self.given, predictor)
        residuals = (working.response - predictor) * np.sqrt(working.weights)
        residuals -= residuals.mean(axis=1, keepdims=True)
        residuals /= np.maximum(residuals.std(axis=1, keepdims=True), 1e-300)
        findings = [
            family.contradiction(y, own, errors) if np.isfinite(errors).all() else ""
            for y, own, errors in zip(self.given[:CHECKED_PROBLEMS], predictor, residuals, strict=False)
        ]
        n = residuals.shape[1]
        ends = np.arange(min(_EXTREMES, n))
        ranks = np.unique(np.r_[ends, np.linspace(0, n - 1, _KEPT).astype(int), n - 1 - ends])
        kept = np.argsort(residuals, axis=1)[:, ranks]
        expected = np.array([NormalDist().inv_cdf((rank + 0.5) / n) for rank in ranks])
        values, fitted = (np.take_along_axis(table, kept, axis=1) for table in (residuals, family.mean(predictor)))
        return Residuals(expected, values, fitted, findings)
