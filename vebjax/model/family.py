"""The contract of an outcome family, which says how y varies about the linear predictor, and the Gaussian one."""

import abc
from typing import ClassVar, NamedTuple

import numpy as np

_CLEAR = 5.0  # standard errors; generous, since sample kurtosis has a long tail
_HEAVY_KURTOSIS = 2.0  # in excess of the normal's; less does little harm to intervals
_UNEVEN = 0.25  # rank correlation of the residuals' size with the fitted values, below which intervals still serve
_FEWEST_ROWS = 10  # beyond which two distinct values are no accident


class Working(NamedTuple):
    """The weighted linear regression that matches the likelihood near a linear predictor."""

    response: np.ndarray
    weights: np.ndarray | float


class Family(abc.ABC):
    """Arrays have the rows on their last axis. A family's own parameter, σ² for the Gaussian, is its `dispersion`."""

    name: ClassVar[str]

    @abc.abstractmethod
    def mean(self, predictor: np.ndarray) -> np.ndarray:
        """E[y] given the linear predictor."""

    @abc.abstractmethod
    def variance(self, predictor: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Var(y) given the linear predictor."""

    @abc.abstractmethod
    def working(self, y: np.ndarray, predictor: np.ndarray) -> Working:
        """The working response and weights, up to the dispersion."""

    @abc.abstractmethod
    def contradiction(self, y: np.ndarray, predictor: np.ndarray, residuals: np.ndarray) -> str:
        """One line, with a remedy, if a response clearly does not follow the family. `residuals` are in SDs."""


class Gaussian(Family):
    """y = predictor + N(0, σ²). Its working regression is the likelihood itself, so Xᵀy and yᵀy are sufficient."""

    name = "gaussian"

    def mean(self, predictor: np.ndarray) -> np.ndarray:
        return predictor

    def variance(self, predictor: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        return dispersion + 0 * predictor

    def working(self, y: np.ndarray, predictor: np.ndarray) -> Working:
        return Working(y, 1.0)

    def contradiction(self, y: np.ndarray, predictor: np.ndarray, residuals: np.ndarray) -> str:
        n, worst = len(y), int(np.argmax(np.abs(residuals)))
        if n > _FEWEST_ROWS and np.all((y == y.min()) | (y == y.max())):
            return (
                "The response takes two values, so its noise is not normal: predictions may fall outside them, and "
                "intervals for new rows do not hold. For probabilities, refit the selected columns by logistic "
                "regression."
            )
        has_heavy_tails = np.mean(residuals**4) - 3 > max(_HEAVY_KURTOSIS, _CLEAR * np.sqrt(24 / n))
        has_outlier = residuals[worst] ** 2 > 2 * np.log(n) + _CLEAR**2
        if has_heavy_tails or has_outlier:
            return (
                f"The residuals have heavier tails than normal noise: row {worst} (from 0) is "
                f"{abs(residuals[worst]):.1f} SDs off. Outliers hide effects, so check such rows, or transform the "
                "response by its log or its ranks."
            )
        ranks = np.argsort(np.argsort([predictor, np.abs(residuals)]))
        if np.ptp(predictor) > 0 and abs(np.asarray(np.corrcoef(ranks))[0, 1]) > max(_UNEVEN, _CLEAR / np.sqrt(n)):
            return "The noise's variance changes with the fitted value: transform the response, by its log or its root."
        return ""


OUTCOME_FAMILIES: dict[str, Family] = {family.name: family for family in (Gaussian(),)}
