"""Proposition 5.1: the vEB estimate less its predicted bias."""

import jax
import jax.numpy as jnp

from vebjax.data.designs import Coupling
from vebjax.methods.expectations import expectations, precision_groups
from vebjax.methods.likelihood import Fields, objective
from vebjax.methods.solver import Solution, solve_differentiably
from vebjax.methods.veb import Interference, summarize
from vebjax.numerics.arrays import Array, cast, divide
from vebjax.numerics.linalg import inverse
from vebjax.priors.base import Fixed, Prior
from vebjax.priors.grids import Grid
from vebjax.priors.search import Bounds, Search
from vebjax.priors.sketch import Sketch


def predicted_bias(search: Search, d: Array, interference: Interference) -> Array:
    """V⁻¹ meanᵢ(sᵢ E[h′] + ωᵢ E[h″]/2), which on the paper's designs is (p/n) V⁻¹κ."""
    members, levels = precision_groups(d)
    each = jax.lax.map(lambda level: expectations(search.prior, level, search.fixed), levels)
    drift = members @ interference.shift @ each.J + members @ interference.second_moment @ each.curvature / 2
    return inverse(jnp.tensordot(members.sum(1), each.V, 1)) @ drift


def debias(search: Search, fields: Fields, coupling: Coupling, sigma2: Array) -> Solution:
    solution = solve_differentiably(search, fields)
    if not search.free:
        return solution
    search, sketch = search.starting_at(solution.prior), Sketch(*fields)
    # Averaged posterior moments are the prior's at the maximum, and exist for heavy tails too.
    tilt = solution.prior.tilt(fields.t, fields.d)
    mean, square = (divide(sketch.seen @ moment, sketch.size) for moment in (tilt.mean, tilt.var + tilt.mean**2))
    interference = Interference.of(coupling, sigma2, mean, square - mean**2)
    if isinstance(search.prior, Grid) or search.prior.coefficients:
        # V is singular for the one and differs by coefficient for the other: correct the fields instead.
        prior = solve_differentiably(search, Fields.of(*interference.removed_from(fields.t, fields.d))).prior
    else:
        theta, step = search.prior.theta(search.fixed), predicted_bias(search, fields.d, interference)
        # Where V is near singular the expansion fails, so no parameter moves by more than its own order of size.
        size = abs(theta) + jnp.where(search.where(lambda c: c.has_units), sketch.error, 1)
        prior = search.nearest_allowed(theta - step / jnp.maximum(jnp.max(abs(step) / size), 1))
    return solution._replace(prior=prior, objective=objective(prior, fields))


@jax.jit
def _estimate(search: Search, X: Array, y: Array, sigma2: Array) -> Solution:
    X, response = summarize(X, y)
    search, sigma2 = cast((search, sigma2), X.dtype)
    diagonal = jnp.sum(X * X, axis=0)
    squares = jnp.sum((X.T @ X) ** 2, axis=0) if X.shape[1] <= len(X) else jnp.sum(X * (X @ X.T @ X), axis=0)
    coupling = Coupling(X.sum(1) @ X - diagonal, squares - diagonal**2, diagonal)
    return debias(search, Fields.of(response.xty / sigma2, diagonal / sigma2), coupling, sigma2)


def estimate_debiased(
    prior: Prior | type[Prior], X: Array, y: Array, sigma2: Array, fixed: Fixed = (), bounds: Bounds = None
) -> Solution:
    """The traceable form of `method="debiased"`, with no intercept."""
    return _estimate(Search.of(prior, fixed, bounds), X, y, sigma2)
