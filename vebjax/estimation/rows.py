"""From X and y to sufficient statistics and fields, for the traceable core."""

import jax.numpy as jnp

from vebjax.estimation.likelihood import Fields
from vebjax.model.operators import Response
from vebjax.numerics.arrays import Array, cast, float_type


def summarize(X: Array, y: Array) -> tuple[Array, Response]:
    """X, (n, p), in the precision that it shares with y, (n,), and y's sufficient statistics."""
    X, y = cast((X, y), float_type(X, y))
    if X.ndim != 2 or y.shape != X.shape[:1]:
        raise ValueError(f"X must be (n, p) and y (n,), got {X.shape} and {y.shape}: for many use vmap or vb.batch")
    return X, Response(y @ X, y @ y, jnp.asarray(len(y), X.dtype))


def marginal_fields(X: Array, response: Response, sigma2: Array | None) -> Fields:
    """The paper's equation (3), with y's variance in place of a σ² that is unknown."""
    noise = response.yty / response.n if sigma2 is None else sigma2
    return Fields.of(response.xty / noise, jnp.sum(X * X, axis=0) / noise)


def fields(X: Array, y: Array, sigma2: Array) -> tuple[Array, Array]:
    """(t, d) = (Xᵀy, diag XᵀX)/σ², each (p,): the fields on which `vb.estimate` gives the vEB estimate.

    Args:
        X: (n, p). There is no intercept.
        y: (n,).
        sigma2: the noise variance.
    """
    t, d, _ = marginal_fields(*summarize(X, y), sigma2)
    return t, d
