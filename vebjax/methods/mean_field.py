"""The maximum of the evidence lower bound (8), by coordinate ascent."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.estimation.fixed_point import Approximation, Cavity, FixedPoint, with_derivatives
from vebjax.estimation.likelihood import Fields, objective
from vebjax.estimation.solver import local_maximum, solve, with_grid
from vebjax.methods.veb import marginal_fields, summarize
from vebjax.model.operators import Operator, Response, operator_of
from vebjax.numerics.arrays import Array, by_precision, cast, choose, epsilon, take
from vebjax.numerics.kernels import as_one_kernel
from vebjax.priors.base import Fixed, Prior
from vebjax.priors.spec import Bounds, PriorSpec

MAX_SWEEPS = 10_000
_SHORT = 0.1  # of the way to θ's best value


def _cavity(design: Operator, response: Response, means: Array, prior: Prior, sigma2: Array) -> Cavity:
    image = design.image(means)
    t = (response.xty - design.product(image) + design.diagonal * means) / sigma2
    fields = Fields.of(t, design.diagonal / sigma2)
    freedom = fields.d @ prior.tilt(fields.t, fields.d).var
    return Cavity(fields, response.residual_square(means, design.energy(means, image)), freedom)


MEAN_FIELD = FixedPoint(_cavity, lambda prior, _, fields: prior.tilt(fields.t, fields.d).mean)


class _State(NamedTuple):
    """The product law after one sweep under `prior` and `sigma2`."""

    prior: Prior
    sigma2: Array
    means: Array
    image: Array
    t: Array
    expected_square: Array
    bound: Array


def _sweep(design: Operator, response: Response, prior: Prior, sigma2: Array, means: Array, image: Array) -> _State:
    law_of, d = prior.laws(), design.diagonal / sigma2

    def update(j: Array, others: Array) -> Array:
        return law_of(j).tilt((take(response.xty, j) - others) / sigma2, take(d, j))[1].mean

    means, image, others = as_one_kernel(lambda: design.sweep(update, means, image), prior.is_closed_form)
    t = (response.xty - others) / sigma2
    tilt = prior.tilt(t, d)
    energy = design.energy(means, image)
    # Each coordinate's divergence from the prior is t·mean − d·E[b²]/2 − F, and the variances cancel.
    interaction = (means @ others - (energy - design.diagonal @ means**2) / 2) / sigma2
    bound = response.null_log_likelihood(sigma2) + tilt.log_norm.sum() + interaction
    square = response.residual_square(means, energy) + design.diagonal @ tilt.var
    return _State(prior, sigma2, means, image, t, square, bound)


def _towards_best(spec: PriorSpec, fields: Fields, stride: Array) -> tuple[Prior, Array]:
    """Part of the way to θ's best value for these fields, and the gain that the whole way promises.

    The whole way moves every mean at once, and can overshoot where columns correlate. Short strides aim at the first
    Newton step, since the chord to a point further along a curved ridge may start downhill.
    """
    found = local_maximum(spec, fields, jnp.where(stride < _SHORT, 2, 4))
    prior = jax.tree.map(lambda old, new: old + stride * (new - old), spec.prior, found.prior)
    return prior, found.objective - objective(spec.prior, fields)


def run_cavi(
    spec: PriorSpec, design: Operator, response: Response, sigma2: Array | None, tolerance: Array
) -> Approximation:
    """With every parameter fixed and σ² given, this is the mean-field posterior of Definition 2.2."""
    noise = response.yty / response.n if sigma2 is None else sigma2
    prior = spec.prior
    if spec.is_global:
        prior = solve(spec, Fields.of(response.xty / noise, design.diagonal / noise)).prior

    def advance(carry: tuple) -> tuple:
        state, stride, last_change, steps = carry
        noise = jnp.where(steps > 0, state.expected_square / response.n, state.sigma2) if sigma2 is None else sigma2
        prior, unmet = state.prior, 0.0
        if spec.free:
            fields = Fields.of(state.t, design.diagonal / state.sigma2)
            prior, unmet = _towards_best(spec.starting_at(prior), fields, stride)
        new = _sweep(design, response, prior, noise, state.means, state.image)
        gain, rounding = new.bound - state.bound, 64 * epsilon(noise) * (abs(new.bound) + response.yty / noise)
        rose = (gain >= -rounding) | (stride < 1e-6)
        shift = jnp.max(abs(new.means - state.means) * jnp.sqrt(design.diagonal / noise))
        change = shift + abs(noise / state.sigma2 - 1)
        # Near the top the bound is too flat to show an overshoot, but steps that fail to shrink do.
        growth = jnp.where(gain > rounding, 1.5, jnp.where(change < last_change, 1.05, 0.5))
        stride = jnp.where(steps == 0, 1, jnp.where(rose, jnp.minimum(growth * stride, 1), stride / 4))
        change = jnp.where((rose & (steps > 0)) | jnp.isnan(new.bound), change, jnp.inf)
        # A small change says nothing if it comes of a short stride towards a distant goal.
        change += jnp.where((stride < _SHORT) & (unmet > 1e-3 + rounding), unmet, 0)
        return choose(rose, new, state), stride, change, steps + 1

    zeros = jnp.zeros_like(response.xty)
    start = _State(prior, noise, zeros, design.image(zeros), response.xty / noise, response.yty, -jnp.inf * noise)
    state, _, change, steps = lax.while_loop(
        lambda carry: (carry[2] > tolerance) & (carry[3] < MAX_SWEEPS), advance, (start, 0 * noise, jnp.inf * noise, 0)
    )
    d = design.diagonal / state.sigma2
    return Approximation(state.prior, state.sigma2, state.t, d, state.bound, change <= tolerance, steps, state.means)


@jax.jit
def _estimate(spec: PriorSpec, X: Array, y: Array, sigma2: Array | None) -> Approximation:
    X, response = summarize(X, y)
    spec, sigma2 = cast((spec, sigma2), X.dtype)
    spec = with_grid(spec, marginal_fields(X, response, sigma2))
    inputs = spec, operator_of(X), response, sigma2
    found = with_derivatives(MEAN_FIELD, *inputs, run_cavi(*lax.stop_gradient(inputs), by_precision(X, 1e-10, 1e-4)))
    # The bound is stationary in the means, so one more evaluation carries its derivatives.
    tilt = found.prior.tilt(found.t, found.d)
    others = X.T @ (X @ tilt.mean) - inputs[1].diagonal * tilt.mean
    interaction = tilt.mean @ ((response.xty - others / 2) / found.sigma2 - found.t)
    return found._replace(log_likelihood=response.null_log_likelihood(found.sigma2) + tilt.log_norm.sum() + interaction)


def estimate_mean_field(
    prior: Prior | type[Prior],
    X: Array,
    y: Array,
    sigma2: Array | None = None,
    fixed: Fixed = (),
    bounds: Bounds = None,
) -> Approximation:
    """The traceable form of `method="mean_field"`, with no intercept. `sigma2=None` fits σ² on the bound too."""
    return _estimate(PriorSpec.of(prior, fixed, bounds), X, y, sigma2)


def elbo(prior: Prior, X: Array, y: Array, sigma2: Array) -> Array:
    """The mean-field lower bound on log p(y): p times equation (8)."""
    return estimate_mean_field(prior, X, y, sigma2, fixed=True).log_likelihood
