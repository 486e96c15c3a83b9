"""The fields of the variational empirical Bayes estimator (11), and what they leave out."""

from typing import NamedTuple

import jax.numpy as jnp

from vebjax.estimation.likelihood import Fields
from vebjax.model.design import Coupling
from vebjax.model.operators import Response
from vebjax.numerics.arrays import Array, cast, float_type


def summarize(X: Array, y: Array) -> tuple[Array, Response]:
    X, y = cast((X, y), float_type(X, y))
    if X.ndim != 2 or y.shape != X.shape[:1]:
        raise ValueError(f"X must be (n, p) and y (n,), got {X.shape} and {y.shape}: for many use vmap or vb.batch")
    return X, Response(y @ X, y @ y, jnp.asarray(len(y), X.dtype))


def fields(X: Array, y: Array, sigma2: Array) -> tuple[Array, Array]:
    """(t, d) = (Xᵀy, diag XᵀX)/σ², equation (3), for `vb.estimate`."""
    X, response = summarize(X, y)
    return response.xty / sigma2, jnp.sum(X * X, axis=0) / sigma2


def marginal_fields(X: Array, response: Response, sigma2: Array | None) -> Fields:
    """Equation (3), with y's variance in place of a σ² that is unknown."""
    noise = response.yty / response.n if sigma2 is None else sigma2
    return Fields.of(response.xty / noise, jnp.sum(X * X, axis=0) / noise)


class Interference(NamedTuple):
    """The mean and variance of the term that the other coefficients add to each field."""

    shift: Array
    variance: Array

    @classmethod
    def of(cls, coupling: Coupling, sigma2: Array, mean: Array, variance: Array) -> "Interference":
        """For coefficients with the given mean and variance."""
        return cls(mean * coupling.total / sigma2, variance * coupling.square / sigma2**2)

    @property
    def second_moment(self) -> Array:
        return self.variance + self.shift**2

    def removed_from(self, t: Array, d: Array) -> tuple[Array, Array]:
        """Fields that treat the term as further noise. Their maximum has no first-order bias."""
        share = d / (d + self.variance + (d == 0))
        return (t - self.shift) * share, d * share
