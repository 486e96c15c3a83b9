"""The θ-solver: the maximum of Σᵢ F(θ; tᵢ, dᵢ) for given fields."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.methods.likelihood import BINNED_SIZE, Fields, derivatives, objective
from vebjax.numerics.arrays import Array, cast, choose, map_in_chunks, rows
from vebjax.numerics.driver import Maximum, maximize
from vebjax.numerics.implicit import attach
from vebjax.numerics.linalg import inverse
from vebjax.numerics.simplex import maximize_weights
from vebjax.priors.base import Fixed, Prior
from vebjax.priors.grids import Grid
from vebjax.priors.search import Bounds, Search, Space
from vebjax.priors.sketch import Sketch


class Solution(NamedTuple):
    """`objective` is Σ F at the solution: the log-likelihood ratio against β = 0, where the fields are exact."""

    prior: Prior
    converged: Array
    steps: Array
    objective: Array


def _is_convex(search: Search) -> bool:
    return isinstance(search.prior, Grid) and search.optimizer is None


def climb(
    space: Space, start: Array, fields: Fields, box: tuple[Array, Array], max_steps: int | None = None
) -> Maximum:
    return maximize(
        lambda x: derivatives(space.decode, x, fields),
        lambda x: objective(space.decode(x), fields),
        start,
        *box,
        size=jnp.maximum(fields.counts.sum(), 1),
        optimizer=space.search.optimizer,
        max_steps=max_steps,
    )


def _fit_weights(prior: Grid, fields: Fields, max_steps: int | None) -> Solution:
    components = prior.law().parts[0]

    def scaled_likelihoods(t: Array, d: Array) -> tuple[Array, Array]:
        height = components.tilt(t, d)[0]
        return height.factor * jnp.exp(height.exponent - height.exponent.max()), height.exponent.max()

    likelihoods, shifts = map_in_chunks(scaled_likelihoods, (fields.t, fields.d), prior.chunk)
    best = maximize_weights(likelihoods, fields.counts, prior.weights, max_steps)
    return Solution(prior.replace(weights=best.x), best.converged, best.steps, best.value + shifts @ fields.counts)


def improve(search: Search, fields: Fields, max_steps: Array = None) -> Solution:
    """The local maximum above `search.prior`, or some steps towards it."""
    if not search.free:
        value = objective(search.prior, fields)
        return Solution(search.prior, jnp.isfinite(value), jnp.zeros((), int), value)
    if isinstance(search.prior, Grid) and _is_convex(search):
        return _fit_weights(search.prior, fields, max_steps)
    sketch = Sketch(*fields)
    space = Space(search, sketch.error)
    start = space.away_from_edges(space.encode(search.prior), sketch.least_error / 50)
    best = climb(space, start, fields, (space.lower, space.upper), max_steps)
    return Solution(space.decode(best.x), best.converged, best.steps, best.value)


def _from_instance(search: Search, fields: Fields) -> Solution:
    """At a null weight of 1 the scale has no gradient, so a search that lands there tries a narrow slab too."""
    if not {"null_weight", "scale"} <= set(search.free) or not search.prior.constraints["scale"].has_units:
        return improve(search, fields)
    narrow = search.prior.replace(null_weight=jnp.zeros((), fields.t.dtype), scale=Sketch(*fields).error / 5)

    def attempt(state: tuple[Solution, Array]) -> tuple[Solution, Array]:
        best, tries = state
        found = improve(search.starting_at(choose(tries == 0, search.prior, narrow)), fields)
        found = choose((tries == 0) | (found.objective > best.objective + 1e-9), found, best)
        return found, jnp.where(found.prior.parameters()["null_weight"] == 1, tries + 1, 2)

    blank = Solution(search.prior, jnp.asarray(False), jnp.zeros((), int), jnp.zeros((), fields.t.dtype))
    return lax.while_loop(lambda state: state[1] < 2, attempt, (blank, jnp.zeros((), int)))[0]


def solve(search: Search, fields: Fields) -> Solution:
    """The maximum, without derivatives. Large problems are first solved on a histogram of their fields."""
    search = cast(search, fields.t.dtype)
    is_large = len(fields.t) > 4 * BINNED_SIZE and search.prior.coefficients is None and search.free
    # Where each pass is costly, a finer summary saves one. Its weights can be negative, which convex solvers forbid.
    coarse = fields.binned(1 if search.prior.refined() is None else 4) if is_large else fields
    if search.is_global:
        starts = search.prior.starts(Sketch(*coarse)).parameters()
        peaks = lax.map(lambda start: improve(search.holding(start), coarse), starts)
        best = rows(peaks, jnp.argmax(jnp.nan_to_num(peaks.objective, nan=-jnp.inf) + 1e-7 * peaks.converged))
    else:
        best = _from_instance(search, coarse)
    return improve(search.starting_at(best.prior), fields) if is_large else best


def stationarity(x: Array, inputs: tuple[Search, Fields, Array, Array]) -> Array:
    """Zero at a maximum: the score on the coordinates that move, and the displacement of those held at a bound."""
    search, fields, unit, anchor = inputs
    space = Space(search, unit)
    score = jax.grad(lambda x: objective(space.decode(x), fields))(x)
    held = jnp.where(anchor <= space.lower, space.lower, space.upper)
    return jnp.where((anchor > space.lower) & (anchor < space.upper), -score, x - jnp.where(jnp.isinf(held), 0, held))


def _solve_dense(function: Any, x: Array, right: Array) -> Array:
    return inverse(jax.jacfwd(function)(x)) @ right


def position(space: Space, prior: Prior) -> Array:
    """The prior's coordinates, exactly on any bound that it has reached."""
    x, slack = space.encode(prior), 32 * jnp.finfo(space.unit.dtype).eps
    return jnp.where(x <= space.lower + slack, space.lower, jnp.where(x >= space.upper - slack, space.upper, x))


def with_grid(search: Search, fields: Fields) -> Search:
    """A grid that the data place, laid now, so that derivatives follow its points as well as its weights."""
    if not (search.is_global and isinstance(search.prior, Grid)):
        return search
    return search.holding(rows(search.prior.starts(Sketch(*fields)).parameters(), 0))


@jax.jit
def solve_differentiably(search: Search, fields: Fields) -> Solution:
    search = with_grid(cast(search, fields.t.dtype), fields)
    frozen, unit = lax.stop_gradient((search, Sketch(*fields).error))
    solution = solve(frozen, lax.stop_gradient(fields))
    prior = search.prior
    if search.free:
        search = search.starting_at(solution.prior) if search.is_global else search
        x = lax.stop_gradient(position(Space(search, unit), solution.prior))
        prior = Space(search, unit).decode(attach(stationarity, _solve_dense, x, (search, fields, unit, x)))
    return solution._replace(prior=prior, objective=_with_derivatives(solution.objective, prior, fields))


@jax.custom_jvp
def _with_derivatives(value: Array, prior: Prior, fields: Fields) -> Array:
    """`objective(prior, fields)` when its value is already known."""
    return value


_with_derivatives.defjvp(lambda primals, tangents: jax.jvp(objective, primals[1:], tangents[1:]))


def estimate(
    prior: Prior | type[Prior], t: Array, d: Array, fixed: Fixed = (), bounds: Bounds = None, optimizer: Any = None
) -> Solution:
    """θ̂ = argmax Σᵢ F(θ; tᵢ, dᵢ) for one problem: equation (11) when the fields come from `vb.fields`.

    An instance is the starting point, and a class asks for a global search. `optimizer` is any optax transformation,
    by default `vb.newton()`. The result has derivatives of every order in t, d and the fixed parameters.

    >>> jax.grad(lambda t: vb.estimate(vb.SpikeSlab(0.5, 1.0), t, d).prior.scale)(t)
    """
    return solve_differentiably(Search.of(prior, fixed, bounds, optimizer), Fields.of(t, d))
