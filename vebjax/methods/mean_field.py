"""Mean-field variational inference, with the prior and σ² learned on the evidence lower bound.

The posterior is approximated by a product law. Coordinate ascent (CAVI) sets each factor to the prior tilted by
tⱼ = (xⱼᵀy − Σₖ≠ⱼ xⱼᵀxₖ·E[βₖ])/σ² and dⱼ = ‖xⱼ‖²/σ². The bound is the main paper's equation (8) (arXiv 2601.16842).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.estimation.fixed_point import Approximation, Cavity, FixedPoint, with_derivatives
from vebjax.estimation.likelihood import Fields, objective
from vebjax.estimation.rows import marginal_fields, summarize
from vebjax.estimation.solver import local_maximum, solve, with_grid
from vebjax.methods.base import Method, Options
from vebjax.methods.iterative import iterate_all, posterior_at, tolerance
from vebjax.methods.padded_design import PaddedDesign
from vebjax.model.operators import Operator, Response, operator_of
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import Array, by_precision, cast, choose, epsilon, take
from vebjax.numerics.kernels import as_one_kernel
from vebjax.posterior.base import Posterior
from vebjax.priors.base import Fixed, Prior
from vebjax.priors.spec import Bounds, PriorSpec

MAX_SWEEPS = 10_000
_SHORT_STRIDE = 0.1  # of the way to θ's best value
_LEAST_STRIDE = 1e-6  # below which a step is taken even if the bound falls, as that can only be rounding
_UNMET_GAIN = 1e-3  # in the bound, above which θ has not converged however little it moves
_TYPICAL_SWEEPS = 10  # to a fixed point under a given prior


def _cavity(design: Operator, response: Response, means: Array, prior: Prior, sigma2: Array) -> Cavity:
    image = design.image(means)
    t = (response.xty - design.product(image) + design.diagonal * means) / sigma2
    fields = Fields.of(t, design.diagonal / sigma2)
    freedom = fields.d @ prior.tilt(fields.t, fields.d).var
    return Cavity(fields, response.residual_square(means, design.energy(means, image)), freedom)


def _match(prior: Prior, _: Array, fields: Fields) -> Array:
    """A column of zeros affects no other, and under heavy tails it has no mean."""
    return jnp.where(fields.d > 0, prior.tilt(fields.t, fields.d).mean, 0)


MEAN_FIELD = FixedPoint(_cavity, _match)


class _ProductLaw(NamedTuple):
    """The approximation after one sweep under `prior` and `sigma2`."""

    prior: Prior
    sigma2: Array
    means: Array
    image: Array
    t: Array
    expected_square: Array  # E‖y − Xβ‖²
    bound: Array


class _Ascent(NamedTuple):
    law: _ProductLaw
    stride: Array  # the share of the way to θ's best value that the next step goes
    change: Array
    steps: Array


def _sweep(design: Operator, response: Response, prior: Prior, sigma2: Array, last: _ProductLaw) -> _ProductLaw:
    law_of, d = prior.laws(), design.diagonal / sigma2

    def update(j: Array, others: Array) -> Array:
        _, tilted = law_of(j).tilt((take(response.xty, j) - others) / sigma2, take(d, j))
        return tilted.mean

    means, image, others = as_one_kernel(lambda: design.sweep(update, last.means, last.image), prior.is_closed_form)
    t = (response.xty - others) / sigma2
    tilt = prior.tilt(t, d)
    energy = design.energy(means, image)
    # Each coordinate's divergence from the prior is t·mean − d·E[b²]/2 − F, and the variances cancel.
    interaction = (means @ others - (energy - design.diagonal @ means**2) / 2) / sigma2
    bound = response.null_log_likelihood(sigma2) + tilt.log_norm.sum() + interaction
    square = response.residual_square(means, energy) + design.diagonal @ tilt.var
    return _ProductLaw(prior, sigma2, means, image, t, square, bound)


def _towards_best(spec: PriorSpec, fields: Fields, stride: Array) -> tuple[Prior, Array]:
    """Part of the way to θ's best value for these fields, and the gain that the whole way promises.

    The whole way moves every mean at once, and can overshoot where columns correlate. Short strides aim at the first
    Newton step, since the chord to a point further along a curved ridge may start downhill.
    """
    found = local_maximum(spec, fields, jnp.where(stride < _SHORT_STRIDE, 2, 4))
    prior = jax.tree.map(lambda old, new: old + stride * (new - old), spec.prior, found.prior)
    return prior, found.objective - objective(spec.prior, fields)


def _judged(state: _Ascent, new: _ProductLaw, unmet: Array | float, diagonal: Array, yty: Array) -> _Ascent:
    """Keep the new law if the bound rose, and lengthen or shorten the stride by how the step went."""
    old, is_first = state.law, state.steps == 0
    gain = new.bound - old.bound
    rounding = 64 * epsilon(new.sigma2) * (abs(new.bound) + yty / new.sigma2)
    rose = (gain >= -rounding) | (state.stride < _LEAST_STRIDE)
    shift = jnp.max(abs(new.means - old.means) * jnp.sqrt(diagonal / new.sigma2))
    change = shift + abs(new.sigma2 / old.sigma2 - 1)
    # Near the top the bound is too flat to show an overshoot, but steps that fail to shrink do.
    growth = jnp.where(gain > rounding, 1.5, jnp.where(change < state.change, 1.05, 0.5))
    stride = jnp.where(rose, jnp.minimum(growth * state.stride, 1), state.stride / 4)
    stride = jnp.where(is_first, 1, stride)
    change = jnp.where((rose & ~is_first) | jnp.isnan(new.bound), change, jnp.inf)
    # A small change says nothing if it comes of a short stride towards a distant goal.
    change += jnp.where((stride < _SHORT_STRIDE) & (unmet > _UNMET_GAIN + rounding), unmet, 0)
    return _Ascent(choose(rose, new, old), stride, change, state.steps + 1)


def run_cavi(
    spec: PriorSpec, design: Operator, response: Response, sigma2: Array | None, limit: Array
) -> Approximation:
    """Sweep until the change is within `limit`. With θ fixed and σ² given, this is the paper's Definition 2.2."""
    first_noise = response.yty / response.n if sigma2 is None else sigma2
    first_t = response.xty / first_noise
    first_prior = (
        solve(spec, Fields.padded(first_t, design.diagonal / first_noise)).prior if spec.is_global else spec.prior
    )

    def advance(state: _Ascent) -> _Ascent:
        law = state.law
        noise = jnp.where(state.steps > 0, law.expected_square / response.n, law.sigma2) if sigma2 is None else sigma2
        if not spec.free:
            return _judged(state, _sweep(design, response, law.prior, noise, law), 0.0, design.diagonal, response.yty)
        fields = Fields.padded(law.t, design.diagonal / law.sigma2)
        prior, unmet = _towards_best(spec.starting_at(law.prior), fields, state.stride)
        return _judged(state, _sweep(design, response, prior, noise, law), unmet, design.diagonal, response.yty)

    zeros = jnp.zeros_like(response.xty)
    law = _ProductLaw(
        first_prior, first_noise, zeros, design.image(zeros), first_t, response.yty, -jnp.inf * first_noise
    )
    start = _Ascent(law, 0 * first_noise, jnp.inf * first_noise, jnp.asarray(0))
    law, _, change, steps = lax.while_loop(
        lambda state: (state.change > limit) & (state.steps < MAX_SWEEPS), advance, start
    )
    d = design.diagonal / law.sigma2
    return Approximation(law.prior, law.sigma2, law.t, d, law.bound, change <= limit, steps, law.means)


def swept_design(problem: Regression, spec: PriorSpec) -> PaddedDesign:
    """For the few sweeps that given priors need."""
    return PaddedDesign.of(problem, problem.design.operator(passes=_TYPICAL_SWEEPS * len(problem)), spec.prior)


def mean_field_at(padded: PaddedDesign, spec: PriorSpec, parameters: dict, sigma2: np.ndarray) -> Any:
    """The stacked `Approximation`s under given priors."""
    held = PriorSpec.of(spec.prior, fixed=True)
    return iterate_all(run_cavi, padded, held, tolerance(held), parameters, sigma2, sweeps=True)


class MeanField(Method[Regression]):
    name = "mean_field"

    def run(self, problem: Regression, spec: PriorSpec, options: Options) -> Posterior:
        padded = PaddedDesign.of(problem, problem.design.operator(), spec.prior)
        found = iterate_all(run_cavi, padded, spec, tolerance(spec), None, problem.sigma2, sweeps=True)
        return posterior_at(MEAN_FIELD, padded, problem, spec, options, found)


@jax.jit
def _estimate(spec: PriorSpec, X: Array, y: Array, sigma2: Array | None) -> Approximation:
    X, response = summarize(X, y)
    spec, sigma2 = cast((spec, sigma2), X.dtype)
    design = operator_of(X)
    inputs = with_grid(spec, marginal_fields(X, response, sigma2)), design, response, sigma2
    found = run_cavi(*lax.stop_gradient(inputs), jnp.asarray(by_precision(X, 1e-10, 1e-4)))
    found = with_derivatives(MEAN_FIELD, *inputs, found)
    # The bound is stationary in the means, so one more evaluation carries its derivatives.
    tilt = found.prior.tilt(found.t, found.d)
    others = X.T @ (X @ tilt.mean) - design.diagonal * tilt.mean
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
    """The traceable form of `method="mean_field"`, with derivatives in X, y, σ² and the fixed parameters.

    Args:
        prior: a class, to search globally, or an instance to start from.
        X: (n, p). There is no intercept.
        y: (n,).
        sigma2: the noise variance, or None to fit it on the bound too.
        fixed, bounds: as in `vb.fit`.
    """
    return _estimate(PriorSpec.of(prior, fixed, bounds), X, y, sigma2)


def elbo(prior: Prior, X: Array, y: Array, sigma2: Array) -> Array:
    """The mean-field lower bound on log p(y) under a given prior, for X (n, p) and y (n,): p times equation (8)."""
    return estimate_mean_field(prior, X, y, sigma2, fixed=True).log_likelihood
