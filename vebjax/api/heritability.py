"""Whether summary statistics determine heritability, and the accuracy to expect of their score."""

import numpy as np

from vebjax.model.design import Design
from vebjax.model.summary_statistics import SummaryStatistics
from vebjax.posterior.base import normal_quantile
from vebjax.results.estimates import FitEstimates

_FALSE_ALARMS = 0.005  # the chance that some direction of structure seems confounded, where none is
_TAIL_ALLOWANCE = 1.5  # on the variance along one, since the stored eigenvalues are shrunk
# With panels of 100, estimates were out by a factor of 2, in mice and in people.
_LEAST_PANEL = 200
# Of the noise, in the median block. At 2.8 a polygenic trait's heritability was a quarter too low.
_MOST_INFLATION = 3.0


def confounded_directions(statistics: SummaryStatistics, heritability: float) -> np.ndarray:
    """Those of the panel's structure that the trait follows far more than effects at random variants would make it."""
    values, _, z = statistics.structure
    variances = _TAIL_ALLOWANCE * (1 + statistics.total * min(heritability, 1) * values / len(statistics.z))
    return np.abs(z) > normal_quantile(1 - _FALSE_ALARMS / max(len(z), 1)) * np.sqrt(variances)


def why_undetermined(statistics: SummaryStatistics, heritability: float) -> str | None:
    """As a clause, or None if the estimate can be trusted."""
    if statistics.removed:
        return (
            "the trait seems confounded with ancestry or family. That part was taken out of the effects, as far as the "
            "panel shows it. It is better to adjust the GWAS for principal components, or to use a mixed model"
        )
    if heritability > 1:
        return (
            "the effects would explain more than the trait's whole variance, which is impossible. Either n is too "
            "small, or variants correlate across blocks more than the LD shows, as among relatives"
        )
    if (statistics.ld_n or np.inf) < _LEAST_PANEL or np.median(statistics.inflation) > _MOST_INFLATION:
        return f"a panel of {statistics.ld_n:.0f} is too small to show the LD of this study"
    return None


def score_correlation(fit: FitEstimates, population: Design) -> tuple[float, float]:
    """The posterior mean and SD of βᵀRw/√(wᵀRw), which is the correlation of a score with weights w with the trait."""
    (covariances,) = population.times(fit.coef[None])
    if not (variance := fit.coef @ covariances) > 0:
        return 0.0, 0.0
    direction = covariances / np.sqrt(variance) / fit.layout.scale
    spread = fit.parts[0].posterior.projection_variance(direction[None].astype(np.float32), adjusted=True)
    return float(np.sqrt(variance)), float(np.sqrt(spread.item()))
