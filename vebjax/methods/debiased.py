"""Proposition 5.1: the vEB estimate less its predicted bias."""

import jax
import jax.numpy as jnp

from vebjax.estimation.expectations import expectations, precision_groups
from vebjax.estimation.likelihood import Fields, objective
from vebjax.estimation.solver import Solution, solve_differentiably
from vebjax.methods.veb import Interference, summarize
from vebjax.model.design import Coupling
from vebjax.numerics.arrays import Array, cast, divide
from vebjax.numerics.linalg import inverse
from vebjax.priors.base import Fixed, Prior
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.grids import Grid
from vebjax.priors.spec import Bounds, PriorSpec


def predicted_bias(spec: PriorSpec, d: Array, interference: Interference) -> Array:
    """V⁻¹ meanᵢ(sᵢ E[h′] + ωᵢ E[h″]/2), which on the paper's designs is (p/n) V⁻¹κ."""
    members, levels = precision_groups(d)
    each = jax.lax.map(lambda level: expectations(spec.prior, level, spec.fixed), levels)
    drift = members @ interference.shift @ each.J + members @ interference.second_moment @ each.curvature / 2
    return inverse(jnp.tensordot(members.sum(1), each.V, 1)) @ drift


def debias(spec: PriorSpec, fields: Fields, coupling: Coupling, sigma2: Array) -> Solution:
    solution = solve_differentiably(spec, fields)
    if not spec.free:
        return solution
    spec, summary = spec.starting_at(solution.prior), FieldSummary(*fields)
    # Averaged posterior moments are the prior's at the maximum, and exist for heavy tails too.
    tilt = solution.prior.tilt(fields.t, fields.d)
    mean, square = (divide(summary.seen @ moment, summary.size) for moment in (tilt.mean, tilt.var + tilt.mean**2))
    interference = Interference.of(coupling, sigma2, mean, square - mean**2)
    if isinstance(spec.prior, Grid) or spec.prior.coefficients:
        # V is singular for the one and differs by coefficient for the other: correct the fields instead.
        prior = solve_differentiably(spec, Fields.of(*interference.removed_from(fields.t, fields.d))).prior
    else:
        theta, step = spec.prior.theta(spec.fixed), predicted_bias(spec, fields.d, interference)
        # Where V is near singular the expansion fails, so no parameter moves by more than its own order of size.
        size = abs(theta) + jnp.where(spec.where(lambda c: c.has_units), summary.error, 1)
        prior = spec.nearest_allowed(theta - step / jnp.maximum(jnp.max(abs(step) / size), 1))
    return solution._replace(prior=prior, objective=objective(prior, fields))


@jax.jit
def _estimate(spec: PriorSpec, X: Array, y: Array, sigma2: Array) -> Solution:
    X, response = summarize(X, y)
    spec, sigma2 = cast((spec, sigma2), X.dtype)
    diagonal = jnp.sum(X * X, axis=0)
    squares = jnp.sum((X.T @ X) ** 2, axis=0) if X.shape[1] <= len(X) else jnp.sum(X * (X @ X.T @ X), axis=0)
    coupling = Coupling(X.sum(1) @ X - diagonal, squares - diagonal**2, diagonal)
    return debias(spec, Fields.of(response.xty / sigma2, diagonal / sigma2), coupling, sigma2)


def estimate_debiased(
    prior: Prior | type[Prior], X: Array, y: Array, sigma2: Array, fixed: Fixed = (), bounds: Bounds = None
) -> Solution:
    """The traceable form of `method="debiased"`, with no intercept."""
    return _estimate(PriorSpec.of(prior, fixed, bounds), X, y, sigma2)
