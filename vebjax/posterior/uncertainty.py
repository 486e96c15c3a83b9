"""The uncertainty of maximum-likelihood estimates of θ, for a batch of problems."""

import functools
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from vebjax.estimation.fixed_point import LinearResponse
from vebjax.estimation.likelihood import Fields
from vebjax.numerics.arrays import Array, as_inputs
from vebjax.numerics.linalg import inverse
from vebjax.numerics.padding import Padding
from vebjax.numerics.precision import Lazy
from vebjax.posterior.information import curvature, mean_slopes, score_covariance, stiffened
from vebjax.priors.spec import PriorSpec

_MOST_WIDENING = 100  # of a variance by the sandwich; more comes of a singular matrix, not of a wrong family


class Profile(NamedTuple):
    """Fields whose likelihood gives intervals for θ, once its curvature is divided by `inflation`."""

    t: np.ndarray
    d: np.ndarray
    inflation: Lazy[np.ndarray]


class Loadings(NamedTuple):
    """θ̂'s error as k independent standard normals, and how much each moves the results."""

    on_means: np.ndarray  # (problems, k, p)
    on_share: np.ndarray  # (problems, k): on the share of variance explained


@functools.cache
def _at_estimate(function: Callable) -> Callable:
    return lambda spec, parameters, t, d, *more: function(spec.with_start(parameters), Fields.padded(t, d), *more)


def _observed(spec: PriorSpec, fields: Fields) -> tuple[Array, Array, Array]:
    information, is_definite = curvature(spec, fields)
    return information, inverse(information), is_definite


def _covariances(spec: PriorSpec, fields: Fields, information: Array) -> tuple[Array, Array]:
    """The inverse of the information as it is, and made finite."""
    return inverse(information), inverse(stiffened(spec, fields, information))


def _diagonal(matrices: np.ndarray) -> np.ndarray:
    return np.diagonal(matrices, axis1=1, axis2=2)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Of the diagonals, or 1 where either has no information."""
    top, bottom = _diagonal(top), _diagonal(bottom)
    return np.divide(top, bottom, out=np.ones_like(top), where=(top > 0) & (bottom > 0))


def widened(covariance: np.ndarray, ratio: np.ndarray) -> np.ndarray:
    """With its first variances multiplied by `ratio`, (problems, k), and its correlations kept."""
    others = covariance.shape[1] - ratio.shape[1]
    factors = np.sqrt(np.pad(ratio, ((0, 0), (0, others)), constant_values=1))
    return covariance * factors[:, None] * factors[:, :, None]


def _unit_diagonal(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Matrices freed of their parameters' units, and the scales that were taken out."""
    scale = np.sqrt(np.maximum(np.abs(_diagonal(matrices)), 1e-300))
    return np.nan_to_num(matrices / scale[:, None] / scale[:, :, None]), scale


def _matrix_root(covariance: np.ndarray) -> np.ndarray:
    """R with RᵀR = covariance."""
    correlation, scale = _unit_diagonal(covariance)
    values, vectors = np.linalg.eigh(correlation)
    return np.sqrt(np.maximum(values, 0))[:, :, None] * vectors.swapaxes(1, 2) * scale[:, None]


class Estimates(NamedTuple):
    """Fitted parameters, and the fields that they were fitted on."""

    spec: PriorSpec
    parameters: dict[str, np.ndarray]
    t: np.ndarray
    d: np.ndarray

    def evaluate(self, function: Callable, *each: np.ndarray | Array) -> Any:
        """`function(spec at θ̂, fields, *each)` for every problem. The fields may be padded."""
        padding = Padding.of(self.spec.prior, self.t.shape)
        own = self.parameters, *padding.add((self.t, self.d)), *each
        return padding.run(_at_estimate(function), (self.spec,), own)

    def response(self, function: Callable[[PriorSpec, Fields], LinearResponse]) -> LinearResponse:
        found = self.evaluate(function)
        return found._replace(of_means=found.of_means[..., : self.t.shape[1]])

    def _information(self) -> tuple[np.ndarray, np.ndarray]:
        """H and H⁻¹ at fixed fields. Where H is indefinite S stands in, and only then is that compiled."""
        information, covariance, is_definite = self.evaluate(_observed)
        if is_definite.all():
            return information, covariance
        information = np.where(is_definite[:, None, None], information, self.evaluate(score_covariance))
        return information, self.evaluate(_covariances, information)[0]

    def information(self) -> np.ndarray:
        return self._information()[0]

    def observed(self) -> np.ndarray:
        """H⁻¹, at fixed fields."""
        return self._information()[1]

    def direct_response(self) -> LinearResponse:
        """For fields that do not move with θ."""
        slopes = self.evaluate(mean_slopes)[..., : self.t.shape[1]]
        return LinearResponse(*as_inputs(self.information(), slopes, np.zeros_like(slopes[..., 0])))

    def sandwich(self, observed: np.ndarray) -> np.ndarray:
        """H⁻¹SH⁻¹."""
        return observed @ self.evaluate(score_covariance) @ observed

    def sandwich_ratio(self) -> np.ndarray:
        observed = self.observed()
        return _ratio(self.sandwich(observed), observed)


class Uncertainty:
    """Covariances and loadings, each computed on demand.

    Args:
        sandwich: allow for a wrong family.
        through_fixed_point: gives the response of fields that move with θ.
        for_projections: gives the response that adjusts intervals for qᵀβ, in place of the one at fixed fields.
    """

    def __init__(
        self,
        estimates: Estimates,
        sandwich: bool,
        through_fixed_point: Callable[[], LinearResponse] | None = None,
        for_projections: Callable[[], LinearResponse] | None = None,
    ) -> None:
        prior = estimates.spec.prior
        self._estimates, self._sandwich = estimates, sandwich
        self._size = len(estimates.spec.theta_names)
        # Both responses expand about the estimate, so without regularity the fields are held.
        self._is_regular = prior.IS_REGULAR or not self._size
        self._through_fixed_point = through_fixed_point if self._is_regular else None
        self._for_projections = for_projections if self._is_regular and not prior.coefficients else None

    @cached_property
    def _observed(self) -> np.ndarray:
        return self._estimates.observed()

    @cached_property
    def _moving(self) -> LinearResponse | None:
        """On the boundary the information may be indefinite. There the one at fixed fields stands in."""
        if self._through_fixed_point is None:
            return None
        response, k = self._through_fixed_point(), self._size
        information = np.array(response.information)
        least_eigenvalue = np.linalg.eigvalsh(_unit_diagonal(information)[0])[:, 0]
        if k and (bad := ~(least_eigenvalue > 0)).any():
            information[bad, :k], information[bad, :, :k] = 0, 0
            information[bad, :k, :k] = self._estimates.information()[bad]
        return response._replace(information=as_inputs(information)[0])

    @cached_property
    def _covariance(self) -> np.ndarray:
        """Zero, not infinite, where there is no information."""
        if self._moving is None:
            return self._estimates.sandwich(self._observed) if self._sandwich else self._observed
        with_noise, _ = self._estimates.evaluate(_covariances, self._moving.information)
        covariance = with_noise[:, : self._size, : self._size]
        return widened(covariance, self._estimates.sandwich_ratio()) if self._sandwich else covariance

    def covariance(self) -> np.ndarray:
        """(problems, k, k)."""
        if not self._size:
            return np.zeros((len(self._estimates.t), 0, 0))
        is_uninformed = np.eye(self._size, dtype=bool) & (self._covariance == 0)
        return np.where(is_uninformed, np.inf, self._covariance)

    def profile(self) -> Profile | None:
        if not (self._is_regular and self._size):
            return None
        return Profile(self._estimates.t, self._estimates.d, Lazy(lambda: _ratio(self._covariance, self._observed)))

    def loadings(self, covariance: np.ndarray | None = None) -> Loadings:
        """`covariance` is that of an estimator other than the maximiser (the paper's Theorem 4.3)."""
        response, k = self._moving, self._size
        if response is None and not k:
            problems, p = self._estimates.t.shape
            return Loadings(np.zeros((problems, 0, p)), np.zeros((problems, 0)))
        if response is None:
            response = self._for_projections() if self._for_projections else self._estimates.direct_response()
        if covariance is None:
            _, covariance = self._estimates.evaluate(_covariances, response.information)
            if self._sandwich and k:
                ratio = _ratio(self._covariance, covariance[:, :k, :k])
                covariance = widened(covariance, np.minimum(ratio, _MOST_WIDENING))
        root = _matrix_root(covariance)
        on_share = np.einsum("rij,rj->ri", root, np.nan_to_num(response.of_share))
        return Loadings(root @ np.nan_to_num(response.of_means), on_share)
