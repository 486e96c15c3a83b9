"""What `mean_field` and `tap` share: fields that depend on θ and σ² through a fixed point."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from vebjax.estimation.likelihood import Fields, objective
from vebjax.estimation.solver import position, stationarity
from vebjax.model.operators import Response
from vebjax.numerics.arrays import Array
from vebjax.numerics.implicit import attach_fixed_point
from vebjax.numerics.krylov import gmres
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
    """A fitted prior, and the fields under which `prior.tilt(t, d)` is each coefficient's posterior.

    `t` and `d` are (p,), `sites` is the method's own state, and the other arrays are scalars.
    """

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


class _Point(NamedTuple):
    """Everything that a fit solves for, free of units."""

    sites: Any
    x: Array  # θ's search coordinates
    noise: Array  # σ² over its fitted value


class _FitInputs(NamedTuple):
    """What that point depends on. The last four are constants, passed here since no tracer may be closed over."""

    spec: PriorSpec
    design: Any
    response: Response
    sigma2: Array | None
    unit: Array
    anchor: Array  # the fitted x
    preconditioner: Array  # turns θ's score into a Newton step
    noise_unit: Array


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
    """`found`, with derivatives in the data and the fixed parameters, from the equations that it solves.

    The sites, θ and σ² together are a fixed point of one update: matching moments, a Newton step in θ, and an EM step
    in σ². The implicit function theorem differentiates that, whatever iteration found it. `sigma2` is None if fitted.
    """
    found = lax.stop_gradient(found)
    fields = Fields.of(found.t, found.d)
    unit = FieldSummary(*fields).error
    spec = spec.starting_at(found.prior) if spec.is_global else spec
    frozen = lax.stop_gradient(spec)
    anchor = position(Coordinates(frozen, unit), found.prior)
    curvature = jax.jacfwd(stationarity)(anchor, (frozen, fields, unit, anchor))
    preconditioner = inverse(curvature) if len(anchor) else curvature

    def unpack(point: _Point, inputs: _FitInputs) -> tuple[Any, Prior, Array, Cavity]:
        sites = _scaled(point.sites, inputs.unit)
        prior = Coordinates(inputs.spec, inputs.unit).decode(point.x)
        sigma2 = point.noise * inputs.noise_unit if inputs.sigma2 is None else inputs.sigma2
        cavity = fixed_point.cavity(inputs.design, inputs.response, sites, prior, sigma2)
        return sites, prior, sigma2, cavity

    def update(point: _Point, inputs: _FitInputs) -> _Point:
        sites, prior, sigma2, cavity = unpack(point, inputs)
        imbalance = stationarity(point.x, (inputs.spec, cavity.fields, inputs.unit, inputs.anchor))
        x = point.x - inputs.preconditioner @ imbalance
        expected_square = cavity.residual_square + sigma2 * cavity.freedom
        noise = expected_square / inputs.response.n / inputs.noise_unit
        matched = fixed_point.match(prior, sites, cavity.fields)
        return _Point(_scaled(matched, 1 / inputs.unit), x, noise)

    inputs = _FitInputs(spec, design, response, sigma2, unit, anchor, preconditioner, noise_unit=found.sigma2)
    point = _Point(_scaled(found.sites, 1 / unit), anchor, jnp.ones_like(unit))
    sites, prior, sigma2, cavity = unpack(attach_fixed_point(update, point, inputs), inputs)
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
    """The observed information at `spec.prior`, and how the fit responds to its hyperparameters.

    The fields move with θ, so the score is differentiated through the fixed point. With m = k + `fits_noise`
    hyperparameters, `information` is (m, m), `of_means` is (m, p) and `of_share` is (m,).
    """
    fields = fixed_point.cavity(design, response, sites, spec.prior, sigma2).fields
    unit = FieldSummary(*fields).error
    theta = spec.prior.theta(spec.fixed)
    k = len(theta)
    point, unflatten = ravel_pytree(_scaled(sites, 1 / unit))

    def at(point: Array, hyper: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        """The updated sites, and the score, E[β] and the share of variance explained."""
        prior = spec.prior.with_theta(hyper[:k], spec.fixed)
        noise = sigma2 * jnp.exp(hyper[k:].sum())  # the sum is empty if σ² is given
        sites = _scaled(unflatten(point), unit)
        cavity = fixed_point.cavity(design, response, sites, prior, noise)
        updated, _ = ravel_pytree(_scaled(fixed_point.match(prior, sites, cavity.fields), 1 / unit))
        score = jax.grad(lambda x: objective(prior.with_theta(x, spec.fixed), cavity.fields))(hyper[:k])
        noise_score = (cavity.residual_square / noise + cavity.freedom - response.n) / 2
        means = prior.tilt(cavity.fields.t, cavity.fields.d).mean
        residual = cavity.residual_square + noise * cavity.freedom  # E‖y − Xβ‖²
        energy = residual - response.yty + 2 * means @ response.xty  # E‖Xβ‖²
        return updated, (jnp.append(score, noise_score)[: len(hyper)], means, energy / (energy + residual))

    hyper = jnp.append(theta, jnp.zeros(int(fits_noise), theta.dtype))
    _, linear = jax.linearize(at, point, hyper)

    def slopes_along(direction: Array) -> tuple[Array, Array, Array]:
        push, _ = linear(jnp.zeros_like(point), direction)
        move = gmres(lambda change: change - linear(change, jnp.zeros_like(hyper))[0], push)
        return linear(move, direction)[1]

    slope, of_means, of_share = jax.vmap(slopes_along)(jnp.eye(len(hyper), dtype=hyper.dtype))
    return LinearResponse(-(slope + slope.T) / 2, of_means, of_share)
