"""The vEB estimate less its predicted bias (arXiv 2601.16842, Proposition 5.1).

The other columns add to each field a term with mean sⱼ and second moment ωⱼ. To first order that moves θ̂ by
V⁻¹·meanⱼ(sⱼ·E[h′] + ωⱼ·E[h″]/2), with h = ∇F, which on the paper's designs is (p/n)·V⁻¹κ.
"""

import jax
import jax.numpy as jnp

from vebjax.estimation.expectations import expectations, precision_groups
from vebjax.estimation.likelihood import Fields, objective
from vebjax.estimation.rows import marginal_fields, summarize
from vebjax.estimation.solver import Solution, solve_differentiably
from vebjax.methods.base import Method, Options
from vebjax.methods.exact import Solutions
from vebjax.methods.interference import Interference
from vebjax.methods.plugin import PluginFit
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import Array, cast, divide
from vebjax.numerics.linalg import inverse
from vebjax.numerics.padding import Padding
from vebjax.posterior.base import Posterior
from vebjax.priors.base import Fixed, Prior
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.spec import Bounds, PriorSpec


def _predicted_bias(spec: PriorSpec, d: Array, interference: Interference[Array]) -> Array:
    members, levels = precision_groups(d)
    each = jax.lax.map(lambda level: expectations(spec.prior, level, spec.fixed), levels)
    drift = members @ interference.shift @ each.J + members @ interference.second_moment @ each.curvature / 2
    return inverse(jnp.tensordot(members.sum(1), each.V, 1)) @ drift


def debias(spec: PriorSpec, fields: Fields, total: Array, square: Array, sigma2: Array) -> Solution:
    """`total` and `square`, (p,), are the sums of XᵀX's entries and of their squares, off the diagonal."""
    solution = solve_differentiably(spec, fields)
    if not spec.free:
        return solution
    spec, summary = spec.starting_at(solution.prior), FieldSummary(*fields)
    # Averaged posterior moments are the prior's at the maximum, and exist for heavy tails too.
    tilt = solution.prior.tilt(fields.t, fields.d)
    mean = divide(summary.seen @ tilt.mean, summary.size)
    second_moment = divide(summary.seen @ (tilt.var + tilt.mean**2), summary.size)
    interference = Interference.of(total, square, sigma2, mean, second_moment - mean**2)
    if not spec.prior.IS_REGULAR or spec.prior.coefficients:
        # V is singular for the one and differs by coefficient for the other: correct the fields instead.
        prior = solve_differentiably(spec, Fields.of(*interference.removed_from(fields.t, fields.d))).prior
    else:
        theta, step = spec.prior.theta(spec.fixed), _predicted_bias(spec, fields.d, interference)
        # Where V is near singular the expansion fails, so no parameter moves by more than its own order of size.
        size = abs(theta) + jnp.where(spec.where(lambda c: c.has_units), summary.error, 1)
        prior = spec.nearest_allowed(theta - step / jnp.maximum(jnp.max(abs(step) / size), 1))
    return solution._replace(prior=prior, objective=objective(prior, fields))


def _debias_one(spec: PriorSpec, total: Array, square: Array, t: Array, d: Array, sigma2: Array) -> Solutions:
    return Solutions.of(debias(spec, Fields.padded(t, d), total, square, sigma2))


class Debiased(Method[Regression]):
    name = "debiased"
    is_plugin = True

    def run(self, problem: Regression, spec: PriorSpec, options: Options) -> Posterior:
        fit, coupling = PluginFit.of(problem, spec, options), problem.design.coupling
        padding = Padding.of(spec.prior, problem.xty.shape)
        shared = spec, *padding.add((coupling.total, coupling.square))
        found = padding.run(_debias_one, shared, (*padding.add(fit.fields), fit.sigma2))
        return fit.of_maximiser(found, has_profile=False)


@jax.jit
def _estimate(spec: PriorSpec, X: Array, y: Array, sigma2: Array) -> Solution:
    X, response = summarize(X, y)
    spec, sigma2 = cast((spec, sigma2), X.dtype)
    diagonal = jnp.sum(X * X, axis=0)
    squares = jnp.sum((X.T @ X) ** 2, axis=0) if X.shape[1] <= len(X) else jnp.sum(X * (X @ X.T @ X), axis=0)
    return debias(spec, marginal_fields(X, response, sigma2), X.sum(1) @ X - diagonal, squares - diagonal**2, sigma2)


def estimate_debiased(
    prior: Prior | type[Prior], X: Array, y: Array, sigma2: Array, fixed: Fixed = (), bounds: Bounds = None
) -> Solution:
    """The traceable form of `method="debiased"`.

    Args:
        prior: a class, to search globally, or an instance to start from.
        X: (n, p). There is no intercept.
        y: (n,).
        sigma2: the noise variance.
        fixed, bounds: as in `vb.fit`.
    """
    return _estimate(PriorSpec.of(prior, fixed, bounds), X, y, sigma2)
