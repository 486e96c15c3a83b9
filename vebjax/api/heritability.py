"""Whether summary statistics determine heritability, and the accuracy to expect of their score."""

import numpy as np

from vebjax.model.design import Design
from vebjax.model.summary_statistics import SummaryStatistics
from vebjax.results.estimates import FitEstimates


def why_undetermined(statistics: SummaryStatistics, heritability: float) -> str | None:
    """As a clause, or None if the estimate can be trusted."""
    if heritability > 1:
        return (
            "the effects would explain more than the trait's whole variance. Either n is too small, or variants "
            "correlate across blocks more than the panel shows, as among relatives"
        )
    return None


def score_correlation(fit: FitEstimates, population: Design) -> tuple[float, float]:
    """The posterior mean and SD of βᵀRw/√(wᵀRw), which is the correlation of a score with weights w with the trait."""
    (covariances,) = population.times(fit.coef[None])
    if not (variance := fit.coef @ covariances) > 0:
        return 0.0, 0.0
    direction = covariances / np.sqrt(variance) / fit.layout.scale
    spread = fit.parts[0].posterior.projection_variance(direction[None].astype(np.float32), adjusted=True)
    return float(np.sqrt(variance)), float(np.sqrt(spread.item()))
