"""What `mean_field` and `tap` share: fields that depend on θ and σ² through a fixed point."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.estimation.likelihood import Fields, objective
from vebjax.estimation.solver import position, stationarity
from vebjax.model.operators import Response
from vebjax.numerics.arrays import Array
from vebjax.numerics.implicit import attach_fixed_point
from vebjax.numerics.linalg import inverse
from vebjax.priors.base import Prior
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.spec import Coordinates, PriorSpec


class Cavity(NamedTuple):
    """The fields that some sites imply, and the expected ‖y − Xβ‖² as its value at the mean plus σ²·freedom."""

    fields: Fields
    residual_square: Array
    freedom: Array


class FixedPoint(NamedTuple):
    """`cavity(design, response, sites, prior, sigma2)` gives fields, and `match(prior, sites, fields)` new sites.

    Sites are a pytree in the units of β.
    """

    cavity: Callable[..., Cavity]
    match: Callable[..., Any]


class Approximation(NamedTuple):
    """A fitted prior, and the fields (t, d) under which `prior.tilt(t, d)` is each coefficient's posterior."""

    prior: Prior
    sigma2: Array
    t: Array
    d: Array
    log_likelihood: Array
    converged: Array
    steps: Array
    sites: Any


class LinearResponse(NamedTuple):
    """The information about θ (then log σ², if fitted), and the slopes in those of E[β] and the share explained."""

    information: Array
    of_means: Array
    of_share: Array


def _scaled(sites: Any, factor: Array) -> Any:
    return jax.tree.map(lambda site: site * factor, sites)


def with_derivatives(
    fixed_point: FixedPoint,
    spec: PriorSpec,
    design: Any,
    response: Response,
    sigma2: Array | None,
    found: Approximation,
) -> Approximation:
    """`found`, with derivatives in the data and the fixed parameters, from the equations that it solves."""
    found = lax.stop_gradient(found)
    fields = Fields.of(found.t, found.d)
    unit = FieldSummary(*fields).error
    spec = spec.starting_at(found.prior) if spec.is_global else spec
    frozen = lax.stop_gradient(spec)
    anchor = position(Coordinates(frozen, unit), found.prior)
    curvature = jax.jacfwd(stationarity)(anchor, (frozen, fields, unit, anchor))
    constants = unit, anchor, inverse(curvature) if len(anchor) else curvature, found.sigma2

    def unpack(point: tuple, inputs: tuple) -> tuple[Any, Prior, Array, Cavity]:
        (sites, x, noise), (spec, design, response, sigma2, (unit, _, _, noise_unit)) = point, inputs
        sites, prior = _scaled(sites, unit), Coordinates(spec, unit).decode(x)
        sigma2 = noise * noise_unit if sigma2 is None else sigma2
        return sites, prior, sigma2, fixed_point.cavity(design, response, sites, prior, sigma2)

    def update(point: tuple, inputs: tuple) -> tuple:
        spec, _, response, _, (unit, anchor, preconditioner, noise_unit) = inputs
        sites, prior, sigma2, cavity = unpack(point, inputs)
        x = point[1] - preconditioner @ stationarity(point[1], (spec, cavity.fields, unit, anchor))
        noise = (cavity.residual_square + sigma2 * cavity.freedom) / response.n / noise_unit
        return _scaled(fixed_point.match(prior, sites, cavity.fields), 1 / unit), x, noise

    inputs = spec, design, response, sigma2, constants
    point = attach_fixed_point(update, (_scaled(found.sites, 1 / unit), anchor, jnp.ones_like(unit)), inputs)
    sites, prior, sigma2, cavity = unpack(point, inputs)
    return found._replace(prior=prior, sigma2=sigma2, t=cavity.fields.t, d=cavity.fields.d, sites=sites)


def linear_response(
    fixed_point: FixedPoint,
    spec: PriorSpec,
    design: Any,
    response: Response,
    sites: Any,
    sigma2: Array,
    fits_noise: bool,
) -> LinearResponse:
    """The fields move with θ, so the score is differentiated through the fixed point."""
    unit = FieldSummary(*fixed_point.cavity(design, response, sites, spec.prior, sigma2).fields).error
    theta = spec.prior.theta(spec.fixed)

    def unpack(point: Any, inputs: tuple) -> tuple[Prior, Array, Cavity]:
        hyper, spec, design, response, sigma2, unit = inputs
        prior = spec.prior.with_theta(hyper[: len(theta)], spec.fixed)
        sigma2 = sigma2 * jnp.exp(hyper[len(theta) :].sum())
        return prior, sigma2, fixed_point.cavity(design, response, _scaled(point, unit), prior, sigma2)

    def update(point: Any, inputs: tuple) -> Any:
        prior, _, cavity = unpack(point, inputs)
        return _scaled(fixed_point.match(prior, _scaled(point, inputs[-1]), cavity.fields), 1 / inputs[-1])

    def outcomes(hyper: Array) -> tuple[Array, Array, Array]:
        inputs = hyper, spec, design, response, sigma2, unit
        prior, noise, cavity = unpack(attach_fixed_point(update, _scaled(sites, 1 / unit), inputs), inputs)
        score = jax.grad(lambda x: objective(prior.with_theta(x, spec.fixed), cavity.fields))(hyper[: len(theta)])
        noise_score = (cavity.residual_square / noise + cavity.freedom - response.n) / 2
        means = prior.tilt(cavity.fields.t, cavity.fields.d).mean
        residual = cavity.residual_square + noise * cavity.freedom
        energy = residual - response.yty + 2 * means @ response.xty
        return jnp.append(score, noise_score)[: len(hyper)], means, energy / (energy + residual)

    hyper = jnp.append(theta, jnp.zeros(int(fits_noise), theta.dtype))
    slope, of_means, of_share = jax.jacfwd(outcomes)(hyper)
    return LinearResponse(-(slope + slope.T) / 2, of_means.T, of_share)
