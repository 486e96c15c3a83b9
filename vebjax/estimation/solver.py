"""The θ-solver: the maximum of Σᵢ F(θ; tᵢ, dᵢ) for given fields."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.estimation.likelihood import BINNED_SIZE, Fields, derivatives, objective
from vebjax.numerics.arrays import Array, Numeric, cast, choose, map_in_chunks, rows
from vebjax.numerics.driver import Maximum, maximize
from vebjax.numerics.implicit import attach
from vebjax.numerics.linalg import inverse
from vebjax.numerics.simplex import maximize_weights
from vebjax.priors.base import Fixed, Prior
from vebjax.priors.constraints import SCALE
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.fixed_components import FixedComponents
from vebjax.priors.spec import Bounds, Coordinates, PriorSpec


class Solution(NamedTuple):
    """`objective` is Σ F at the solution: the log-likelihood ratio against β = 0, where the fields are exact."""

    prior: Prior
    converged: Array
    steps: Array
    objective: Array


def maximize_in_box(
    coordinates: Coordinates,
    start: Array,
    fields: Fields,
    box: tuple[Array, Array],
    max_steps: Array | int | None = None,
) -> Maximum:
    return maximize(
        lambda x: derivatives(coordinates.decode, x, fields),
        lambda x: objective(coordinates.decode(x), fields),
        start,
        *box,
        size=jnp.maximum(fields.counts.sum(), 1),
        optimizer=coordinates.spec.optimizer,
        max_steps=max_steps,
    )


def _fit_weights(spec: PriorSpec, mixture: FixedComponents, fields: Fields, max_steps: Array | int | None) -> Solution:
    def scaled_likelihoods(t: Array, d: Array) -> tuple[Array, Array]:
        exponent, factor = mixture.components.tilt(t, d)[0]
        return jnp.multiply(factor, jnp.exp(exponent - jnp.max(exponent))), jnp.max(exponent)

    likelihoods, shifts = map_in_chunks(scaled_likelihoods, (fields.t, fields.d), spec.prior.chunk)
    best = maximize_weights(likelihoods, fields.counts, mixture.weights, max_steps)
    return Solution(spec.with_weights(best.x), best.converged, best.steps, best.value + shifts @ fields.counts)


def local_maximum(spec: PriorSpec, fields: Fields, max_steps: Array | int | None = None) -> Solution:
    """The local maximum above `spec.prior`, or some steps towards it."""
    if not spec.free:
        value = objective(spec.prior, fields)
        return Solution(spec.prior, jnp.isfinite(value), jnp.zeros((), int), value)
    if (mixture := spec.prior.fixed_components) is not None and spec.optimizer is None:
        return _fit_weights(spec, mixture, fields, max_steps)
    summary = FieldSummary(*fields)
    coordinates = Coordinates(spec, summary.error)
    start = coordinates.away_from_edges(coordinates.encode(spec.prior), summary.least_error / 50)
    best = maximize_in_box(coordinates, start, fields, (coordinates.lower, coordinates.upper), max_steps)
    return Solution(coordinates.decode(best.x), best.converged, best.steps, best.value)


def _from_instance(spec: PriorSpec, fields: Fields) -> Solution:
    """At a null weight of 1 the scale has no gradient, so a search that lands there tries a narrow slab too."""
    sparsity = spec.prior.sparsity_parameter
    scales = [name for name in spec.free if spec.prior.constraints[name] == SCALE]
    if sparsity not in spec.free or not scales:
        return local_maximum(spec, fields)
    narrow_slab = {sparsity: jnp.zeros((), fields.t.dtype)} | dict.fromkeys(scales, FieldSummary(*fields).error / 5)
    narrow = spec.prior.replace(**narrow_slab)

    def attempt(state: tuple[Solution, Array]) -> tuple[Solution, Array]:
        best, tries = state
        found = local_maximum(spec.starting_at(choose(tries == 0, spec.prior, narrow)), fields)
        found = choose((tries == 0) | (found.objective > best.objective + 1e-9), found, best)
        return found, jnp.where(found.prior.parameters()[sparsity] == 1, tries + 1, 2)

    blank = Solution(spec.prior, jnp.asarray(False), jnp.zeros((), int), jnp.zeros((), fields.t.dtype))
    return lax.while_loop(lambda state: state[1] < 2, attempt, (blank, jnp.zeros((), int)))[0]


def solve(spec: PriorSpec, fields: Fields) -> Solution:
    """The maximum, without derivatives. Large problems are first solved on a histogram of their fields."""
    spec = cast(spec, fields.t.dtype)
    is_large = len(fields.t) > 4 * BINNED_SIZE and spec.prior.coefficients is None and spec.free
    # Where each pass is costly, a finer summary saves one. Its weights can be negative, which convex solvers forbid.
    coarse = fields.binned(1 if spec.prior.refined() is None else 4) if is_large else fields
    if spec.is_global:
        starts = spec.prior.starts(FieldSummary(*coarse)).parameters()
        peaks = lax.map(lambda start: local_maximum(spec.with_start(start), coarse), starts)
        best = rows(peaks, jnp.argmax(jnp.nan_to_num(peaks.objective, nan=-jnp.inf) + 1e-7 * peaks.converged))
    else:
        best = _from_instance(spec, coarse)
    return local_maximum(spec.starting_at(best.prior), fields) if is_large else best


def stationarity(x: Array, inputs: tuple[PriorSpec, Fields, Array, Array]) -> Array:
    """Zero at a maximum: the score on the coordinates that move, and the displacement of those held at a bound."""
    spec, fields, unit, anchor = inputs
    coordinates = Coordinates(spec, unit)
    score = jax.grad(lambda x: objective(coordinates.decode(x), fields))(x)
    held = jnp.where(anchor <= coordinates.lower, coordinates.lower, coordinates.upper)
    return jnp.where(
        (anchor > coordinates.lower) & (anchor < coordinates.upper), -score, x - jnp.where(jnp.isinf(held), 0, held)
    )


def _solve_dense(function: Any, x: Array, right: Array) -> Array:
    return inverse(jax.jacfwd(function)(x)) @ right


def position(coordinates: Coordinates, prior: Prior) -> Array:
    """The prior's coordinates, exactly on any bound that it has reached."""
    x, slack = coordinates.encode(prior), 32 * jnp.finfo(coordinates.unit.dtype).eps
    return jnp.where(
        x <= coordinates.lower + slack,
        coordinates.lower,
        jnp.where(x >= coordinates.upper - slack, coordinates.upper, x),
    )


def with_grid(spec: PriorSpec, fields: Fields) -> PriorSpec:
    """A grid that the data place, laid now, so that derivatives follow its points as well as its weights."""
    placed = spec.prior.placed_for(FieldSummary(*fields)) if spec.is_global else None
    return spec if placed is None else spec.starting_at(placed)


@jax.jit
def solve_differentiably(spec: PriorSpec, fields: Fields) -> Solution:
    spec = with_grid(cast(spec, fields.t.dtype), fields)
    frozen, unit = lax.stop_gradient((spec, FieldSummary(*fields).error))
    solution = solve(frozen, lax.stop_gradient(fields))
    prior = spec.prior
    if spec.free:
        spec = spec.starting_at(solution.prior) if spec.is_global else spec
        x = lax.stop_gradient(position(Coordinates(spec, unit), solution.prior))
        prior = Coordinates(spec, unit).decode(attach(stationarity, _solve_dense, x, (spec, fields, unit, x)))
    return solution._replace(prior=prior, objective=_with_derivatives(solution.objective, prior, fields))


@jax.custom_jvp
def _with_derivatives(value: Array, prior: Prior, fields: Fields) -> Array:
    """`objective(prior, fields)` when its value is already known."""
    return value


_with_derivatives.defjvp(lambda primals, tangents: jax.jvp(objective, primals[1:], tangents[1:]))


def estimate(
    prior: Prior | type[Prior], t: Numeric, d: Numeric, fixed: Fixed = (), bounds: Bounds = None, optimizer: Any = None
) -> Solution:
    """θ̂ = argmax Σᵢ F(θ; tᵢ, dᵢ) for one problem: equation (11) when the fields come from `vb.fields`.

    An instance is the starting point, and a class asks for a global search. `optimizer` is any optax transformation,
    by default `vb.newton()`. The result has derivatives of every order in t, d and the fixed parameters.

    >>> jax.grad(lambda t: vb.estimate(vb.SpikeSlab(0.5, 1.0), t, d).prior.scale)(t)
    """
    return solve_differentiably(PriorSpec.of(prior, fixed, bounds, optimizer), Fields.of(t, d))
