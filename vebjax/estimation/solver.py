"""The θ-solver: the maximum of Σᵢ F(θ; tᵢ, dᵢ) for given fields."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.estimation.likelihood import MOST_UNBINNED, Fields, derivatives, objective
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

# A scale far below the standard errors has almost no gradient, so starts keep these fractions of them.
_LEAST_START_DIVISOR = 50  # any start, of the least standard error
_NARROW_SLAB_DIVISOR = 5  # the second start of a search that found no effects, of the typical one
_LEAST_IMPROVEMENT = 1e-9  # log-likelihood units by which that second search must win, lest rounding decide
_CONVERGED_BONUS = 1e-7  # log-likelihood units: among equal maxima, one that converged is preferred
_CUBIC = 4  # the order of the finer binning
_SNAP = 32  # epsilons that decoding and encoding again may move a coordinate off its bound
_ATTEMPTS = 2  # the given start, and the narrow slab


class Solution(NamedTuple):
    """The fitted prior, and how the search ended. The arrays are scalars.

    `objective` is Σ F at the solution: the log-likelihood ratio against β = 0, where the fields are exact.
    """

    prior: Prior
    converged: Array
    steps: Array
    objective: Array


class _Attempts(NamedTuple):
    best: Solution
    used: Array  # set to `_ATTEMPTS` once no more are needed


def maximize_in_box(
    coordinates: Coordinates,
    start: Array,
    fields: Fields,
    box: tuple[Array, Array],
    max_steps: Array | int | None = None,
) -> Maximum:
    """The local maximum above `start` within `box`, (lower, upper). All three are coordinates, (k,)."""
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
    """The convex case: only the weights of fixed components are free."""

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
    start = coordinates.away_from_edges(coordinates.encode(spec.prior), summary.least_error / _LEAST_START_DIVISOR)
    best = maximize_in_box(coordinates, start, fields, (coordinates.lower, coordinates.upper), max_steps)
    return Solution(coordinates.decode(best.x), best.converged, best.steps, best.value)


def _from_instance(spec: PriorSpec, fields: Fields) -> Solution:
    """At a null weight of 1 the scale has no gradient, so a search that lands there tries a narrow slab too."""
    sparsity = spec.prior.sparsity_parameter
    scales = [name for name in spec.free if spec.prior.constraints[name] == SCALE]
    if sparsity not in spec.free or not scales:
        return local_maximum(spec, fields)
    no_spike = {sparsity: jnp.zeros((), fields.t.dtype)}
    narrow_slab = dict.fromkeys(scales, FieldSummary(*fields).error / _NARROW_SLAB_DIVISOR)
    narrow = spec.prior.replace(**no_spike, **narrow_slab)

    def attempt(state: _Attempts) -> _Attempts:
        start = choose(state.used == 0, spec.prior, narrow)
        found = local_maximum(spec.starting_at(start), fields)
        is_better = (state.used == 0) | (found.objective > state.best.objective + _LEAST_IMPROVEMENT)
        best = choose(is_better, found, state.best)
        is_all_null = best.prior.parameters()[sparsity] == 1
        return _Attempts(best, jnp.where(is_all_null, state.used + 1, _ATTEMPTS))

    # A loop, so that the search is compiled only once.
    blank = Solution(spec.prior, jnp.asarray(False), jnp.zeros((), int), jnp.zeros((), fields.t.dtype))
    first = _Attempts(blank, used=jnp.zeros((), int))
    return lax.while_loop(lambda state: state.used < _ATTEMPTS, attempt, first).best


def solve(spec: PriorSpec, fields: Fields) -> Solution:
    """The maximum, without derivatives. Large problems are first solved on a histogram of their fields."""
    spec = cast(spec, fields.t.dtype)
    is_large = len(fields.t) > MOST_UNBINNED and spec.prior.coefficients is None and spec.free
    # Where each pass is costly, a finer summary saves one. Its weights can be negative, which convex solvers forbid.
    coarse = fields.binned(1 if spec.prior.refined() is None else _CUBIC) if is_large else fields
    if spec.is_global:
        starts = spec.prior.starts(FieldSummary(*coarse)).parameters()
        maxima = lax.map(lambda start: local_maximum(spec.with_start(start), coarse), starts)
        merit = jnp.nan_to_num(maxima.objective, nan=-jnp.inf) + _CONVERGED_BONUS * maxima.converged
        best = rows(maxima, jnp.argmax(merit))
    else:
        best = _from_instance(spec, coarse)
    return local_maximum(spec.starting_at(best.prior), fields) if is_large else best


def stationarity(x: Array, inputs: tuple[PriorSpec, Fields, Array, Array]) -> Array:
    """Zero at a maximum: minus the score on the coordinates that move, and the displacement of those held at a bound.

    x is (k,). `inputs` are the spec, the fields, the unit of β, and the maximum, which says what is held.
    """
    spec, fields, unit, anchor = inputs
    coordinates = Coordinates(spec, unit)
    score = jax.grad(lambda x: objective(coordinates.decode(x), fields))(x)
    held = jnp.where(anchor <= coordinates.lower, coordinates.lower, coordinates.upper)
    is_interior = (anchor > coordinates.lower) & (anchor < coordinates.upper)
    return jnp.where(is_interior, -score, x - jnp.where(jnp.isinf(held), 0, held))


def _solve_dense(function: Callable[[Array], Array], x: Array, right: Array) -> Array:
    return inverse(jax.jacfwd(function)(x)) @ right


def position(coordinates: Coordinates, prior: Prior) -> Array:
    """The prior's coordinates, exactly on any bound that it has reached."""
    x = coordinates.encode(prior)
    slack = _SNAP * jnp.finfo(coordinates.unit.dtype).eps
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
    """`solve`, with derivatives in the fields and the fixed parameters by the implicit function theorem."""
    spec = with_grid(cast(spec, fields.t.dtype), fields)
    frozen, unit = lax.stop_gradient((spec, FieldSummary(*fields).error))
    solution = solve(frozen, lax.stop_gradient(fields))
    prior = spec.prior
    if spec.free:
        spec = spec.starting_at(solution.prior) if spec.is_global else spec
        x = lax.stop_gradient(position(Coordinates(spec, unit), solution.prior))
        x = attach(stationarity, _solve_dense, x, (spec, fields, unit, x))
        prior = Coordinates(spec, unit).decode(x)
    return solution._replace(prior=prior, objective=_with_derivatives(solution.objective, prior, fields))


@jax.custom_jvp
def _with_derivatives(value: Array, prior: Prior, fields: Fields) -> Array:
    """`objective(prior, fields)` when its value is already known."""
    return value


_with_derivatives.defjvp(lambda primals, tangents: jax.jvp(objective, primals[1:], tangents[1:]))


def estimate(
    prior: Prior | type[Prior], t: Numeric, d: Numeric, fixed: Fixed = (), bounds: Bounds = None, optimizer: Any = None
) -> Solution:
    """The prior that maximises the likelihood of independent fields, for one problem.

    θ̂ = argmax Σᵢ F(θ; tᵢ, dᵢ), where F = log ∫ exp(tb − db²/2) dμ_θ(b). With the fields of `vb.fields` this is the
    variational empirical Bayes estimator, equation (11) of arXiv 2601.16842. With t = x/se² and d = 1/se² it is the
    exact maximum likelihood estimator for normal means.

    Args:
        prior: An instance is the starting point, and a class asks for a global search.
        t: Each observation times its precision, (p,).
        d: The precisions, (p,), or one for all.
        fixed: Names of parameters to hold at their values, or True for all.
        bounds: (low, high) for parameters, by name.
        optimizer: Any optax transformation; by default `vb.newton()`, or a convex solver for a grid's weights.

    Returns:
        A `Solution`, with derivatives of every order in t, d and the fixed parameters.

    >>> jax.grad(lambda t: vb.estimate(vb.SpikeSlab(0.5, 1.0), t, d).prior.scale)(t)
    """
    return solve_differentiably(PriorSpec.of(prior, fixed, bounds, optimizer), Fields.of(t, d))
