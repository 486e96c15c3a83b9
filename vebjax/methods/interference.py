"""The term that the other coefficients add to each marginal field, which `veb` ignores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import numpy as np

from vebjax.model.regression import Regression
from vebjax.numerics.arrays import Table


@dataclass(frozen=True)
class Interference(Generic[Table]):
    """That term's mean and variance. NumPy and JAX arrays serve alike."""

    shift: Table
    variance: Table

    @classmethod
    def of(cls, total: Table, square: Table, sigma2: Table, mean: Table, variance: Table) -> "Interference[Table]":
        """For coefficients of that mean and variance. `total` and `square` are those of a `Coupling`."""
        return cls(mean * total / sigma2, variance * square / sigma2**2)

    @property
    def second_moment(self) -> Table:
        """The paper's ω."""
        return self.variance + self.shift**2

    def removed_from(self, t: Table, d: Table) -> tuple[Table, Table]:
        """Fields that treat the term as further noise. Their maximum has no first-order bias."""
        share = d / (d + self.variance + (d == 0))
        return (t - self.shift) * share, d * share


def rough_moments(problem: Regression, sigma2: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """β's mean and variance without a fit. Correlated columns inflate them, which errs towards caution."""
    diagonal, (total, explained) = problem.design.diagonal, problem.totals
    mean = total / diagonal.sum()
    square = (explained - sigma2 * np.count_nonzero(diagonal)) / diagonal.sum()
    return mean, np.maximum(square - mean**2, 0)


def relative_interference(problem: Regression, sigma2: np.ndarray, over_columns: Callable) -> Interference[np.ndarray]:
    """In units of each field's own noise, pooled by `over_columns`, such as `np.mean`."""
    coupling, weights = problem.design.coupling, problem.design.inverse_norms**2
    total = np.sqrt(over_columns(coupling.total**2 * weights))
    square = over_columns(coupling.square * weights)
    return Interference.of(total, square, np.sqrt(sigma2), *rough_moments(problem, sigma2))
