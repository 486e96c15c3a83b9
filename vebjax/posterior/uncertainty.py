"""Turn a point estimate's information into covariances, for a batch of problems."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from vebjax.estimation.fixed_point import LinearResponse
from vebjax.estimation.likelihood import Fields
from vebjax.numerics.arrays import Array
from vebjax.numerics.batching import run_batch
from vebjax.numerics.linalg import inverse
from vebjax.numerics.precision import Lazy
from vebjax.posterior.base import Profile
from vebjax.posterior.information import direct_response, observed_information, score_covariance, stiffened
from vebjax.priors.grids import Grid
from vebjax.priors.spec import PriorSpec


@functools.cache
def _at_estimate(function: Callable) -> Callable:
    return lambda spec, parameters, t, d, *more: function(spec.with_start(parameters), Fields.of(t, d), *more)


def _observed_covariance(spec: PriorSpec, fields: Fields) -> Array:
    return inverse(observed_information(spec, fields))


def _covariances(spec: PriorSpec, fields: Fields, information: Array) -> tuple[Array, Array]:
    return inverse(information), inverse(stiffened(spec, fields, information))


def _diagonal(matrices: np.ndarray) -> np.ndarray:
    return np.diagonal(matrices, axis1=1, axis2=2)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Of the diagonals, or 1 where either has no information."""
    top, bottom = _diagonal(top), _diagonal(bottom)
    return np.divide(top, bottom, out=np.ones_like(top), where=(top > 0) & (bottom > 0))


def widened(covariance: np.ndarray, ratio: np.ndarray) -> np.ndarray:
    factors = np.sqrt(np.pad(ratio, ((0, 0), (0, covariance.shape[1] - ratio.shape[1])), constant_values=1))
    return covariance * factors[:, None] * factors[:, :, None]


def matrix_root(covariance: np.ndarray) -> np.ndarray:
    """R with RᵀR = covariance, accurate whatever the parameters' units."""
    scale = np.sqrt(np.maximum(_diagonal(covariance), 1e-300))
    values, vectors = np.linalg.eigh(np.nan_to_num(covariance / scale[:, None] / scale[:, :, None]))
    return np.sqrt(np.maximum(values, 0))[:, :, None] * vectors.swapaxes(1, 2) * scale[:, None]


class Estimates(NamedTuple):
    """Fitted parameters, and the fields that they were fitted on."""

    spec: PriorSpec
    parameters: dict[str, np.ndarray]
    t: np.ndarray
    d: np.ndarray

    def evaluate(self, function: Callable, *each: np.ndarray) -> Any:
        """`function(spec at θ̂, fields, *each)` for every problem."""
        return run_batch(_at_estimate(function), (self.spec,), (self.parameters, self.t, self.d, *each))

    def observed(self) -> np.ndarray:
        return self.evaluate(_observed_covariance)

    def sandwich(self, observed: np.ndarray) -> np.ndarray:
        """H⁻¹SH⁻¹."""
        return observed @ self.evaluate(score_covariance) @ observed

    def sandwich_ratio(self) -> np.ndarray:
        observed = self.observed()
        return _ratio(self.sandwich(observed), observed)


class Uncertainty:
    """The uncertainty of maximum-likelihood estimates, computed on demand.

    `moving` gives the response through a fixed point, for fields that move with θ. `projecting` replaces the response
    that adjusts intervals for qᵀβ.
    """

    def __init__(
        self,
        estimates: Estimates,
        sandwich: bool,
        moving: Callable[[], LinearResponse] | None = None,
        projecting: Callable[[], LinearResponse] | None = None,
    ) -> None:
        self._estimates, self._sandwich = estimates, sandwich
        self._size = len(estimates.spec.theta_names)
        self._is_grid = isinstance(estimates.spec.prior, Grid) and self._size > 0
        self._moving = None if moving is None or self._is_grid else Lazy(lambda: self._repaired(moving()))
        self._projecting = None if self._is_grid or estimates.spec.prior.coefficients else projecting
        self._observed = Lazy(estimates.observed)
        self._finite = Lazy(self._finite_covariance)

    def _repaired(self, response: LinearResponse) -> LinearResponse:
        """On the boundary the information may be indefinite. There the one at fixed fields stands in."""
        information, k = response.information.copy(), self._size
        scale = np.sqrt(np.abs(_diagonal(information)) + 1e-300)
        bad = ~(np.linalg.eigvalsh(np.nan_to_num(information / scale[:, None] / scale[:, :, None]))[:, 0] > 0)
        if k and bad.any():
            information[bad, :k], information[bad, :, :k] = 0, 0
            information[bad, :k, :k] = self._estimates.evaluate(observed_information)[bad]
        return response._replace(information=information)

    def _finite_covariance(self) -> np.ndarray:
        if self._moving is None:
            return self._estimates.sandwich(self._observed.value) if self._sandwich else self._observed.value
        covariance = self._estimates.evaluate(_covariances, self._moving.value.information)[0][
            :, : self._size, : self._size
        ]
        return widened(covariance, self._estimates.sandwich_ratio()) if self._sandwich else covariance

    def covariance(self) -> np.ndarray:
        if not self._size:
            return np.zeros((len(self._estimates.t), 0, 0))
        covariance = self._finite.value
        return np.where(np.eye(self._size, dtype=bool) & (covariance == 0), np.inf, covariance)

    def profile(self) -> Profile | None:
        def inflation() -> np.ndarray:
            return _ratio(self._finite.value, self._observed.value)

        if self._is_grid or not self._size:
            return None
        return Profile(self._estimates.t, self._estimates.d, Lazy(inflation))

    def effects(self, covariance: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Loadings of the estimates' error on the posterior means, and on the share of variance explained.

        `covariance` is that of an estimator other than the maximiser (Theorem 4.3).
        """
        if not self._size and self._moving is None:
            return np.zeros((len(self._estimates.t), 0, self._estimates.t.shape[1])), np.zeros(
                (len(self._estimates.t), 0)
            )
        if self._moving is not None:
            response = self._moving.value
        else:
            response = self._projecting() if self._projecting else self._estimates.evaluate(direct_response)
        if covariance is None:
            covariance = self._estimates.evaluate(_covariances, response.information)[1]
            if self._sandwich and self._size:
                ratio = _ratio(self._finite.value, covariance[:, : self._size, : self._size])
                covariance = widened(covariance, np.minimum(ratio, 100))
        root = matrix_root(covariance)
        of_means, of_share = jax.tree.map(np.nan_to_num, response[1:])
        return root @ of_means, np.einsum("rij,rj->ri", root, of_share)
