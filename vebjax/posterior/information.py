"""The uncertainty of θ̂ in one problem: information, the sandwich, and likelihood-ratio intervals."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.estimation.expectations import expectations, precision_groups
from vebjax.estimation.fixed_point import LinearResponse
from vebjax.estimation.likelihood import Fields, derivatives, score_products
from vebjax.estimation.solver import maximize_in_box, position
from vebjax.numerics.arrays import Array, divide
from vebjax.numerics.linalg import inverse, is_positive_definite
from vebjax.priors.base import Prior
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.spec import Coordinates, PriorSpec

_FAR = 25.0  # in the solver's coordinates: an interval that gets this far is unbounded
_MOST_PROBES = 40  # for one end of an interval
_SECANT_PROBES = 4  # after which a guess gives way to bisection, or to doubling
_ROOT_TOLERANCE, _BRACKET_TOLERANCE = 1e-3, 1e-4  # relative, and far below an interval's own uncertainty
_STIFFNESS = 0.01  # information on a parameter's own scale: a standard error of ten times its size


def _at_theta(spec: PriorSpec, theta: Array) -> Prior:
    return spec.prior.with_theta(theta, spec.fixed)


def score_covariance(spec: PriorSpec, fields: Fields) -> Array:
    """S = Σᵢ ∇Fᵢ ∇Fᵢᵀ in the natural parameters."""
    return score_products(lambda theta: _at_theta(spec, theta), spec.prior.theta(spec.fixed), fields)


def _weights_information(weights: Array, spec: PriorSpec, fields: Fields) -> Array:
    """For weights the Hessian equals S. Those of zero are held there, the last by holding the sum of the rest."""
    size = fields.counts.sum()
    held = jnp.where(weights > 1e-9, 0, 1e9 * size)
    return jnp.minimum(score_covariance(spec, fields), held.max() + size**2) + jnp.diag(held[:-1]) + held[-1]


def curvature(spec: PriorSpec, fields: Fields) -> tuple[Array, Array]:
    """−Σᵢ ∇²Fᵢ at fixed fields, and whether it is positive definite, which on the boundary it may not be."""
    if (mixture := spec.prior.fixed_components) is not None:
        return _weights_information(mixture.weights, spec, fields), jnp.asarray(True)
    _, _, hessian = derivatives(lambda theta: _at_theta(spec, theta), spec.prior.theta(spec.fixed), fields)
    return -hessian, is_positive_definite(-hessian)


def mean_slopes(spec: PriorSpec, fields: Fields) -> Array:
    """(k, p): the derivatives of the posterior means in θ, for fields that do not move with it."""

    def means(theta: Array) -> Array:
        return _at_theta(spec, theta).tilt(fields.t, fields.d).mean

    return jax.jacfwd(means)(spec.prior.theta(spec.fixed)).T


def expected_response(spec: PriorSpec, fields: Fields) -> LinearResponse:
    """V and J in place of their observed forms, as in the paper's equation (27)."""
    members, levels = precision_groups(fields.d)
    each = lax.map(lambda level: expectations(spec.prior, level, spec.fixed), levels)
    return LinearResponse(jnp.tensordot(members.sum(1), each.V, 1), each.J.T @ members, jnp.zeros_like(each.J[0]))


def stiffened(spec: PriorSpec, fields: Fields, information: Array) -> Array:
    """Add a trace of information on each parameter's own scale, so that a singular matrix gives finite intervals."""
    theta = spec.prior.theta(spec.fixed)
    size = abs(theta) + jnp.where(spec.where(lambda c: c.has_units), FieldSummary(*fields).error, 1)
    return information + jnp.diag(jnp.pad(divide(_STIFFNESS, size**2), (0, len(information) - len(theta))))


class _Bracket(NamedTuple):
    """The search for one end of an interval. Distances are from the maximum."""

    distance: Array  # to try next
    inner: Array  # the farthest known to be inside
    outer: Array  # the nearest known to be outside
    x: Array  # the constrained maximum at `inner`
    is_done: Array
    probes: Array


def _narrowed(bracket: _Bracket, x: Array, reached: Array, root: Array, limit: Array) -> _Bracket:
    """After a probe found the constrained maximum x, where the signed root of the likelihood ratio is `reached`."""
    inside = reached < root
    inner = jnp.where(inside, bracket.distance, bracket.inner)
    outer = jnp.where(inside, bracket.outer, bracket.distance)
    is_close = abs(reached / root - 1) < _ROOT_TOLERANCE
    is_open, is_early = jnp.isinf(outer), bracket.probes < _SECANT_PROBES
    # The root of the likelihood ratio is nearly proportional to the distance.
    secant = jnp.minimum(bracket.distance * jnp.clip(root / reached, 1 / 4, 4), limit)
    is_trusted = is_close | ((secant > inner) & (secant < outer) & (is_early | is_open))
    guess = jnp.where(is_trusted, secant, (inner + outer) / 2)
    guess = jnp.where(~is_close & is_open & ~is_early, 2 * bracket.distance, guess)
    is_done = is_close | (inner >= limit) | (outer - inner < _BRACKET_TOLERANCE * inner)
    return _Bracket(
        jnp.minimum(guess, limit), inner, outer, jnp.where(inside, x, bracket.x), is_done, bracket.probes + 1
    )


def profile_ends(spec: PriorSpec, fields: Fields, roots: Array) -> Array:
    """(2, k): where the profile log-likelihood of each entry of θ has fallen by root²/2."""
    summary = FieldSummary(*fields)
    coordinates = Coordinates(spec, summary.error)
    best = position(coordinates, spec.prior)
    size = len(best)
    errors = jnp.sqrt(jnp.diagonal(inverse(score_products(coordinates.decode, best, fields))))
    wald = jnp.where(errors > 0, jnp.minimum(roots * errors, 2 + abs(best)), 1)
    is_log = jnp.asarray(spec.where(lambda c: c.kind == "log"))

    def end(top: Array, task: Array) -> tuple[Array, Array]:
        """Task −1 stays at the maximum and finds `top`, which saves compiling the likelihood a second time."""
        j, side = task % size, jnp.where(task < size, -1, 1)
        pinned = (jnp.arange(size) == j) | (task < 0)
        room = abs(jnp.where(side < 0, coordinates.lower[j], coordinates.upper[j]) - best[j])
        limit = jnp.where(task < 0, 0, jnp.minimum(room, jnp.where(is_log[j], _FAR, jnp.inf)))

        def probe(state: tuple[_Bracket, Array]) -> tuple[_Bracket, Array]:
            bracket, _ = state
            held = best + side * bracket.distance
            box = jnp.where(pinned, held, coordinates.lower), jnp.where(pinned, held, coordinates.upper)
            start = coordinates.away_from_edges(bracket.x, summary.least_error / 50)
            found = maximize_in_box(coordinates, start, fields, box)
            fall = jnp.maximum(jnp.nan_to_num(top - found.value, nan=jnp.inf), 0)
            return _narrowed(bracket, found.x, jnp.sqrt(2 * fall), roots[j], limit), found.value

        def unfinished(state: tuple[_Bracket, Array]) -> Array:
            bracket, _ = state
            return ~bracket.is_done & (bracket.probes < _MOST_PROBES)

        first = jnp.minimum(wald[j], limit)
        start = _Bracket(first, 0 * first, jnp.inf + first, best, jnp.asarray(False), jnp.asarray(0))
        bracket, value = lax.while_loop(unfinished, probe, (start, top))
        distance = jnp.where(bracket.distance >= limit, jnp.where(room > 2 * _FAR, jnp.inf, room), bracket.distance)
        theta = coordinates.decode(jnp.where(pinned, best + side * distance, best)).theta(spec.fixed)
        return jnp.where(task < 0, value, top), theta[j]

    _, ends = lax.scan(end, jnp.zeros((), best.dtype), jnp.arange(-1, 2 * size))
    return ends[1:].reshape(2, size)
