"""The result of fitting summary statistics."""

import dataclasses
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from vebjax.io import validation as check
from vebjax.numerics.precision import Lazy
from vebjax.posterior.base import normal_quantile
from vebjax.results.enrichment import Enrichment
from vebjax.results.estimates import Interval
from vebjax.results.fit import Fit
from vebjax.results.inference import Explained

if TYPE_CHECKING:
    import pandas as pd

    from vebjax.results.report import Summary

_ROWS_FOR_SPREAD = 30  # which give even one column's SD to within 13%


@dataclasses.dataclass(repr=False, eq=False, kw_only=True)
class SummaryFit(Fit):
    """A `Fit` whose `variance_explained` is the heritability, with what was done to the LD."""

    KIND = "SummaryFit"
    LEFT_OUT = "set_aside", "are set aside"
    set_aside: np.ndarray  # (p,): variants whose z-score contradicts the LD; their coefficients are 0
    shrinkage: np.ndarray  # for each block, the weight moved to the identity
    inflation: np.ndarray  # for each block, the factor on the noise that allows for the panel's size
    unexplained: Lazy[float]  # the share of the trait's variance that is noise
    column_sd: np.ndarray | None  # (p,): each column's SD over the trait's; None where both are 1
    undetermined: str | None  # why heritability is withheld, if it is
    score_correlation: Lazy[tuple[float, float]] | None  # with the trait in new people: its posterior mean and SD
    annotation_effects: Enrichment | None

    def variance_explained(self, level: float = 0.95) -> Explained:
        """The heritability that these variants explain, with an interval. It is NaN where it is `undetermined`."""
        estimate, low, high = super().variance_explained(level)
        if self.undetermined:
            return Explained(np.nan, np.nan, np.nan)
        return Explained(estimate, low, min(high, 1.0) if estimate <= 1 else high)

    def expected_r2(self, level: float = 0.95) -> Explained:
        """The squared correlation of the score with the trait, to be expected in new people of the same population.

        It needs no validation set. It is NaN where heritability is `undetermined`.
        """
        if self.score_correlation is None:
            raise ValueError("this fit was saved by a release that did not estimate accuracy: fit again")
        half_width = normal_quantile(check.probability("level", level))
        mean, sd = (np.nan, np.nan) if self.undetermined else self.score_correlation.value
        low, high = np.clip([(mean - half_width * sd) * self.has_signal, mean + half_width * sd], 0, 1) ** 2
        return Explained(float(np.minimum(mean**2 + sd**2, 1)), float(low), float(high))

    def enrichment(self, level: float = 0.95) -> "pd.DataFrame":
        """What one unit more of each annotation multiplies, with the others held, and intervals at that `level`.

        The columns are a variant's expected `heritability`, its `nonzero_odds`, and the `scale` of its effect.
        """
        if self.annotation_effects is None:
            raise ValueError("the fit had no annotations")
        return self.annotation_effects.to_frame(check.probability("level", level))

    def summary(self, level: float = 0.95) -> "Summary":
        from vebjax.results.report import Summary

        whole = super().summary(level)
        if self.annotation_effects is None:
            return whole
        enrichment = self.enrichment(level).iloc[:, :3].set_axis(["ratio", "low", "high"], axis=1)
        return Summary(whole.heading, whole.lines, whole.tables | {"Enrichment of heritability": enrichment})

    def predict_interval(
        self, X: Any, level: float = 0.95, covariates: Any = None, noise: bool = True, trait_sd: float | None = None
    ) -> Interval:
        """(low, high) for a new, centred y at each row of X, (m, p), or with `noise=False` for its mean.

        Summary statistics fix only the ratio of each column's SD to the trait's. So `trait_sd` is by default found from
        the spread of X, whose rows must then be a sample from the study's population.
        """
        X, Z = self.layout.new_rows(X, covariates, self.metadata)
        centre, variance = self._predictor(X, Z)[0], self._predictor_variance(X, Z)[0]
        if noise:
            unit = self._trait_sd(X[:]) if trait_sd is None else check.positive("trait_sd", trait_sd, (0,))
            variance = variance + self.unexplained.value * unit**2
        half = normal_quantile(check.probability("level", level)) * np.sqrt(variance)
        return centre - half, centre + half

    def _trait_sd(self, X: np.ndarray) -> float:
        if self.column_sd is None:
            return 1.0
        if len(X) < _ROWS_FOR_SPREAD:
            raise ValueError(
                f"summary statistics do not hold the trait's SD: give trait_sd=, or at least {_ROWS_FOR_SPREAD} rows"
            )
        return float(np.sqrt(np.mean(X.var(axis=0, ddof=1) / self.column_sd**2)))


def liability_factor(prevalence: float, case_fraction: float) -> float:
    """What turns heritability on the observed 0/1 scale into that of a normal liability: (K(1 − K)/φ)² / (P(1 − P)).

    Args:
        prevalence: K, the share of cases in the population. φ is the normal density at that quantile.
        case_fraction: P, their share in the study.
    """
    prevalence, share = check.probability("prevalence", prevalence), check.probability("case_fraction", case_fraction)
    density = NormalDist().pdf(NormalDist().inv_cdf(prevalence))
    return (prevalence * (1 - prevalence) / density) ** 2 / (share * (1 - share))
