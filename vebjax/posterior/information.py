"""The uncertainty of θ̂ in one problem: information, the sandwich, and likelihood-ratio intervals."""

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.estimation.expectations import expectations, precision_groups
from vebjax.estimation.fixed_point import LinearResponse
from vebjax.estimation.likelihood import Fields, derivatives, objective, score_products
from vebjax.estimation.solver import maximize_in_box, position
from vebjax.numerics.arrays import Array, divide
from vebjax.numerics.linalg import inverse, is_positive_definite
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.grids import Grid
from vebjax.priors.spec import Coordinates, PriorSpec

_FAR = 25.0  # in the solver's coordinates: an interval that gets this far is unbounded


def score_covariance(spec: PriorSpec, fields: Fields) -> Array:
    """S = Σᵢ ∇Fᵢ ∇Fᵢᵀ in the natural parameters."""
    prior = spec.prior
    return score_products(lambda theta: prior.with_theta(theta, spec.fixed), prior.theta(spec.fixed), fields)


def observed_information(spec: PriorSpec, fields: Fields) -> Array:
    """−Σᵢ ∇²Fᵢ at fixed fields. On the boundary that may be indefinite, and S stands in for it."""
    prior = spec.prior
    if isinstance(prior, Grid):
        # The two are equal here. Weights of zero are held there, the last by holding the sum of the rest.
        held = jnp.where(prior.weights > 1e-9, 0, 1e9 * fields.counts.sum())
        return (
            jnp.minimum(score_covariance(spec, fields), held.max() + fields.counts.sum() ** 2)
            + jnp.diag(held[:-1])
            + held[-1]
        )
    hessian = derivatives(lambda theta: prior.with_theta(theta, spec.fixed), prior.theta(spec.fixed), fields)[2]
    return lax.cond(is_positive_definite(-hessian), lambda: -hessian, lambda: score_covariance(spec, fields))


def direct_response(spec: PriorSpec, fields: Fields) -> LinearResponse:
    """For fields that do not move with θ."""
    prior = spec.prior
    of_means = jax.jacfwd(lambda theta: prior.with_theta(theta, spec.fixed).tilt(*fields[:2]).mean)(
        prior.theta(spec.fixed)
    )
    return LinearResponse(observed_information(spec, fields), of_means.T, jnp.zeros_like(of_means[0]))


def expected_response(spec: PriorSpec, fields: Fields) -> LinearResponse:
    """V and J in place of their observed forms, as in equation (27)."""
    members, levels = precision_groups(fields.d)
    each = lax.map(lambda level: expectations(spec.prior, level, spec.fixed), levels)
    return LinearResponse(jnp.tensordot(members.sum(1), each.V, 1), each.J.T @ members, jnp.zeros_like(each.J[0]))


def profile_ends(spec: PriorSpec, fields: Fields, roots: Array) -> Array:
    """(2, k): where the profile log-likelihood of each entry of θ has fallen by root²/2."""
    summary = FieldSummary(*fields)
    coordinates = Coordinates(spec, summary.error)
    best = position(coordinates, spec.prior)
    top, size = objective(spec.prior, fields), len(best)
    errors = jnp.sqrt(jnp.diagonal(inverse(score_products(coordinates.decode, best, fields))))

    def end(task: Array) -> Array:
        j, side = task % size, jnp.where(task < size, -1, 1)
        pinned, root = jnp.arange(size) == j, roots[j]
        room = abs(jnp.where(side < 0, coordinates.lower[j], coordinates.upper[j]) - best[j])
        limit = jnp.minimum(room, jnp.where(jnp.asarray(spec.where(lambda c: c.kind == "log"))[j], _FAR, jnp.inf))

        def probe(state: tuple) -> tuple:
            distance, inner, outer, x, _, steps = state
            value = best[j] + side * distance
            box = jnp.where(pinned, value, coordinates.lower), jnp.where(pinned, value, coordinates.upper)
            found = maximize_in_box(coordinates, coordinates.away_from_edges(x, summary.least_error / 50), fields, box)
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
        return coordinates.decode(jnp.where(pinned, best + side * distance, best)).theta(spec.fixed)[j]

    return lax.map(end, jnp.arange(2 * size)).reshape(2, size)


def stiffened(spec: PriorSpec, fields: Fields, information: Array) -> Array:
    """Add a trace of information on each parameter's own scale, so that a singular matrix gives finite intervals."""
    theta = spec.prior.theta(spec.fixed)
    size = abs(theta) + jnp.where(spec.where(lambda c: c.has_units), FieldSummary(*fields).error, 1)
    return information + jnp.diag(jnp.pad(divide(0.01, size**2), (0, len(information) - len(theta))))
