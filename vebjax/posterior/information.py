"""The uncertainty of θ̂ in one problem: information, the sandwich, and likelihood-ratio intervals."""

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.methods.expectations import expectations, precision_groups
from vebjax.methods.fixed_point import LinearResponse
from vebjax.methods.likelihood import Fields, derivatives, objective, score_products
from vebjax.methods.solver import climb, position
from vebjax.numerics.arrays import Array, divide
from vebjax.numerics.linalg import inverse, is_positive_definite
from vebjax.priors.grids import Grid
from vebjax.priors.search import Search, Space
from vebjax.priors.sketch import Sketch

_FAR = 25.0  # in the solver's coordinates: an interval that gets this far is unbounded


def score_covariance(search: Search, fields: Fields) -> Array:
    """S = Σᵢ ∇Fᵢ ∇Fᵢᵀ in the natural parameters."""
    prior = search.prior
    return score_products(lambda theta: prior.with_theta(theta, search.fixed), prior.theta(search.fixed), fields)


def observed_information(search: Search, fields: Fields) -> Array:
    """−Σᵢ ∇²Fᵢ at fixed fields. On the boundary that may be indefinite, and S stands in for it."""
    prior = search.prior
    if isinstance(prior, Grid):
        # The two are equal here. Weights of zero are held there, the last by holding the sum of the rest.
        held = jnp.where(prior.weights > 1e-9, 0, 1e9 * fields.counts.sum())
        return (
            jnp.minimum(score_covariance(search, fields), held.max() + fields.counts.sum() ** 2)
            + jnp.diag(held[:-1])
            + held[-1]
        )
    hessian = derivatives(lambda theta: prior.with_theta(theta, search.fixed), prior.theta(search.fixed), fields)[2]
    return lax.cond(is_positive_definite(-hessian), lambda: -hessian, lambda: score_covariance(search, fields))


def direct_response(search: Search, fields: Fields) -> LinearResponse:
    """For fields that do not move with θ."""
    prior = search.prior
    of_means = jax.jacfwd(lambda theta: prior.with_theta(theta, search.fixed).tilt(*fields[:2]).mean)(
        prior.theta(search.fixed)
    )
    return LinearResponse(observed_information(search, fields), of_means.T, jnp.zeros_like(of_means[0]))


def expected_response(search: Search, fields: Fields) -> LinearResponse:
    """V and J in place of their observed forms, as in equation (27)."""
    members, levels = precision_groups(fields.d)
    each = lax.map(lambda level: expectations(search.prior, level, search.fixed), levels)
    return LinearResponse(jnp.tensordot(members.sum(1), each.V, 1), each.J.T @ members, jnp.zeros_like(each.J[0]))


def profile_ends(search: Search, fields: Fields, roots: Array) -> Array:
    """(2, k): where the profile log-likelihood of each entry of θ has fallen by root²/2."""
    sketch = Sketch(*fields)
    space = Space(search, sketch.error)
    best = position(space, search.prior)
    top, size = objective(search.prior, fields), len(best)
    errors = jnp.sqrt(jnp.diagonal(inverse(score_products(space.decode, best, fields))))

    def end(task: Array) -> Array:
        j, side = task % size, jnp.where(task < size, -1, 1)
        pinned, root = jnp.arange(size) == j, roots[j]
        room = abs(jnp.where(side < 0, space.lower[j], space.upper[j]) - best[j])
        limit = jnp.minimum(room, jnp.where(jnp.asarray(search.where(lambda c: c.kind == "log"))[j], _FAR, jnp.inf))

        def probe(state: tuple) -> tuple:
            distance, inner, outer, x, _, steps = state
            value = best[j] + side * distance
            box = jnp.where(pinned, value, space.lower), jnp.where(pinned, value, space.upper)
            found = climb(space, space.away_from_edges(x, sketch.least_error / 50), fields, box)
            reached = jnp.sqrt(2 * jnp.maximum(jnp.nan_to_num(top - found.value, nan=jnp.inf), 0))
            inside = reached < root
            inner, outer = jnp.where(inside, distance, inner), jnp.where(inside, outer, distance)
            guess = jnp.minimum(distance * jnp.clip(root / reached, 1 / 4, 4), limit)
            close = abs(reached / root - 1) < 1e-3
            guess = jnp.where(
                close | ((guess > inner) & (guess < outer) & ((steps < 4) | jnp.isinf(outer))),
                guess,
                (inner + outer) / 2,
            )
            guess = jnp.where(~close & jnp.isinf(outer) & (steps >= 4), jnp.minimum(2 * distance, limit), guess)
            done = close | (inner >= limit) | (outer - inner < 1e-4 * inner)
            return jnp.minimum(guess, limit), inner, outer, jnp.where(inside, found.x, x), done, steps + 1

        first = jnp.minimum(jnp.where(errors[j] > 0, jnp.minimum(root * errors[j], 2 + abs(best[j])), 1), limit)
        start = first, 0 * first, jnp.inf + first, best, False, 0
        distance = lax.while_loop(lambda state: ~state[4] & (state[5] < 40), probe, start)[0]
        distance = jnp.where(distance >= limit, jnp.where(room > 2 * _FAR, jnp.inf, room), distance)
        return space.decode(jnp.where(pinned, best + side * distance, best)).theta(search.fixed)[j]

    return lax.map(end, jnp.arange(2 * size)).reshape(2, size)


def stiffened(search: Search, fields: Fields, information: Array) -> Array:
    """Add a trace of information on each parameter's own scale, so that a singular matrix gives finite intervals."""
    theta = search.prior.theta(search.fixed)
    size = abs(theta) + jnp.where(search.where(lambda c: c.has_units), Sketch(*fields).error, 1)
    return information + jnp.diag(jnp.pad(divide(0.01, size**2), (0, len(information) - len(theta))))
