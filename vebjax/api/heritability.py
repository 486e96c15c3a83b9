"""Whether summary statistics determine heritability, and the accuracy to expect of their score."""

import numpy as np

from vebjax.model.design import Design
from vebjax.model.summary_statistics import SummaryStatistics
from vebjax.results.estimates import FitEstimates

# A squared z-score along one direction of structure, over what the heritability leads one to expect. Among 54
# directions in mice, with no confounding, the largest was 11.
_CONFOUNDED = 25.0
_LEAST_PANEL = 100


def why_undetermined(statistics: SummaryStatistics, heritability: float) -> str | None:
    """As a clause, or None if the estimate can be trusted."""
    values, squares = statistics.along_structure
    expected = 1 + statistics.total * min(heritability, 1) * values / len(statistics.z)
    if np.any(squares > _CONFOUNDED * expected):
        return (
            "the trait follows the population's structure far more than its genetic effects would, so it seems "
            "confounded with ancestry or family. Adjust the GWAS for principal components, or use a mixed model"
        )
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
