"""Priors that the data leave plausible: equally weighted points from θ's posterior, given the fields.

With few coefficients or weak signal the likelihood's maximum is often on a boundary, such as a scale of zero, where
the posterior of β is falsely certain. Averaging over these points mends that. The hyperprior is the sampler's.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.estimation.hyperprior import Hyperprior
from vebjax.estimation.likelihood import MOST_UNBINNED, Fields, objective
from vebjax.laws.mixture import pick
from vebjax.numerics.arrays import Array, choose, map_in_chunks
from vebjax.numerics.linalg import small_cholesky
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.fixed_components import FixedComponents
from vebjax.priors.spec import PriorSpec

_MOST_PARAMETERS = 6  # beyond which a thousand points no longer cover θ's posterior
_ROUNDS = 24  # each narrows the proposal about threefold, or moves it by a few SDs
_ENOUGH = 0.3  # the effective share of the points at which the proposal fits
_INFLATION = 1.2  # of the proposal's spread over the posterior's
_TIGHT = 0.1  # a posterior SD of θ on its log or logit scale, below which averaging moves no probability by 0.01
_FLAT = 30  # times the largest observation, up to which a hyperprior is then as good as flat
# The non-zero share's Beta law is the sampler's for small tables, less its push towards zero, which costs coverage.
_SHARE_SHAPES = 1, 2
_STRIPS = 8  # in which the lattice is listed, so that resampling along the list spreads over two coordinates
_WARM_UP, _THINNING = 256, 8  # sweeps before the first draw of a grid's weights, and between two


class Plausible(NamedTuple):
    """Parameters with the points on their first axis, and whether they all but coincide with the estimate."""

    parameters: dict[str, Array]
    is_tight: Array


class _Proposal(NamedTuple):
    centre: Array
    root: Array  # a Cholesky factor of the covariance


class _Round(NamedTuple):
    next_proposal: _Proposal
    points: Array
    weights: Array
    number: Array


def point_count(spec: PriorSpec, p: int) -> int:
    """How many points to average over, or 0 where the estimate must serve. More coefficients need fewer.

    It changes only at sizes that padding never crosses.
    """
    is_feasible = len(spec.theta_names) <= _MOST_PARAMETERS if spec.prior.IS_REGULAR else p <= MOST_UNBINNED
    if not (spec.free and is_feasible):
        return 0
    return 128 if p <= 128 else 64 if p <= 1024 else 16


@functools.cache
def _standard_points(size: int) -> tuple[np.ndarray, np.ndarray]:
    """A lattice with logistic margins of unit variance, and its log density. Neighbours in the list lie close."""
    count = 64 * 2 ** min(size, 4)
    # The first coordinate is even, and the others step by roots of primes, which never fall into line.
    steps = np.array([1 / count, (5**0.5 - 1) / 2, 2**0.5, 3**0.5, 7**0.5, 11**0.5])[:size]
    uniform = ((np.arange(count)[:, None] + 0.5) * steps % 1).clip(0.5 / count, 1 - 0.5 / count)
    strip = np.floor(uniform[:, 0] * _STRIPS)
    uniform = uniform[np.lexsort((uniform[:, min(size - 1, 1)], strip))]
    return np.log(uniform / (1 - uniform)) * 3**0.5 / np.pi, np.log(uniform * (1 - uniform)).sum(axis=1)


def _effective_size(weights: Array) -> Array:
    return 1 / jnp.sum(weights**2, axis=-1)


def _refitted(points: Array, log_weights: Array) -> _Proposal:
    """The proposal with the weighted points' moments. Weights that rest on too few points are first flattened."""
    size = points.shape[1]
    powers = 0.5 ** jnp.arange(32, dtype=points.dtype)
    flattened = jax.nn.softmax(powers[:, None] * log_weights, axis=1)
    weights = flattened[jnp.argmax(_effective_size(flattened) >= 6 * (size + 1))]
    centre = weights @ points
    deviations = (points - centre) * jnp.sqrt(weights)[:, None]
    return _Proposal(centre, _INFLATION * small_cholesky(deviations.T @ deviations))


def _first_proposal(hyper: Hyperprior, summary: FieldSummary) -> _Proposal:
    """About the estimate, moved off any boundary."""
    farthest = jnp.log(summary.size + 10)
    centre = hyper.encode(hyper.spec.prior)
    centre = jnp.where(hyper.is_boxed(), jnp.clip(centre, -farthest, farthest), centre)
    least_visible = summary.least_error / (summary.size + 10) ** 0.25
    centre = hyper.clip(jnp.maximum(centre, hyper.with_scales(centre, least_visible)))
    return _Proposal(centre, jnp.diag(hyper.strides(centre, summary)))


def _by_importance(spec: PriorSpec, fields: Fields, count: int) -> Plausible:
    """Adaptive importance sampling on a lattice, then systematic resampling. It draws no random numbers."""
    summary, estimate = FieldSummary(*fields), spec.prior
    # A slab is held near the data's reach, or weak effects would lose coverage. Without a spike the scale is left flat.
    unit = summary.reach * (1 if estimate.has_null else _FLAT)
    unused, near_zero, near_one = jnp.asarray([0, *_SHARE_SHAPES], unit.dtype)
    hyper = Hyperprior(spec, unit, unused, unused, fits_noise=False, share_shapes=(near_zero, near_one))
    is_faithful = jnp.asarray(True)
    if len(fields.t) > MOST_UNBINNED and estimate.coefficients is None:
        exact, fields = objective(estimate.for_sampling(), fields), fields.binned(4)
        is_faithful = abs(objective(estimate.for_sampling(), fields) - exact) < 1

    first = _first_proposal(hyper, summary)
    standard, log_proposal = (jnp.asarray(each, fields.t.dtype) for each in _standard_points(len(first.centre)))
    # Mirrored data then get mirrored points.
    standard *= jnp.where(spec.where(lambda c: c.low == -np.inf) & (first.centre < 0), -1, 1)

    def log_posterior(z: Array) -> Array:
        value = hyper.log_density(z) + objective(hyper.decode(z).for_sampling(), fields)
        return jnp.where(jnp.isfinite(value), value, -jnp.inf)

    def advance(state: _Round) -> _Round:
        points = state.next_proposal.centre + standard @ state.next_proposal.root.T
        log_weights = (
            map_in_chunks(log_posterior, (points,), max(estimate.chunk // 8 // len(fields.t), 1)) - log_proposal
        )
        return _Round(_refitted(points, log_weights), points, jax.nn.softmax(log_weights), state.number + 1)

    def unfinished(state: _Round) -> Array:
        fits = _effective_size(state.weights) >= _ENOUGH * len(standard)
        return (state.number < 2) | (~fits & (state.number < _ROUNDS))

    last = lax.while_loop(unfinished, advance, _Round(first, standard, 0 * log_proposal, jnp.asarray(0)))
    levels = (jnp.arange(count, dtype=fields.t.dtype) + 0.5) / count
    picks = jnp.sum(jnp.cumsum(last.weights)[:-1] < levels[:, None], axis=1)
    parameters = jax.vmap(lambda z: hyper.decode(z).parameters())(last.points[picks])
    is_usable = is_faithful & (_effective_size(last.weights) > len(first.centre) + 1)
    spread = jnp.linalg.norm(last.next_proposal.root, axis=1) / jnp.diagonal(first.root)
    return Plausible(choose(is_usable, parameters, estimate.parameters()), ~is_usable | jnp.all(spread < _TIGHT))


def _by_augmentation(spec: PriorSpec, mixture: FixedComponents, fields: Fields, count: int) -> Plausible:
    """A grid has too many weights for a lattice. Each coefficient's component and the weights are drawn in turn."""
    even = spec.with_weights(jnp.ones_like(mixture.weights) / len(mixture.weights))
    likelihoods = even.map(lambda law, t, d: law.tilt(t, d)[1].weights[0], fields.t, fields.d)

    def sweep(weights: Array, key: Array) -> tuple[Array, Array]:
        label_key, weight_key = jax.random.split(key)
        odds = likelihoods * weights
        uniform = jax.random.uniform(label_key, (len(odds),), odds.dtype)
        labels = jax.vmap(pick)(odds, uniform * odds.sum(axis=1))
        weights = mixture.draw_weights(jnp.bincount(labels, fields.counts, length=len(weights)), weight_key)
        return weights, weights

    # The estimate may have emptied the spike, which a chain would be slow to refill.
    start = (mixture.weights + mixture.concentration / mixture.concentration.sum()) / 2
    _, path = lax.scan(sweep, start, jax.random.split(jax.random.key(0), _WARM_UP + count * _THINNING))
    parameters = jax.vmap(lambda weights: spec.with_weights(weights).parameters())(path[_WARM_UP::_THINNING])
    return Plausible(parameters, jnp.asarray(False))


def plausible_priors(spec: PriorSpec, fields: Fields) -> Plausible:
    """For one problem, whose estimate `spec` holds."""
    count = point_count(spec, len(fields.t))
    if (mixture := spec.prior.fixed_components) is not None:
        return _by_augmentation(spec, mixture, fields, count)
    return _by_importance(spec, fields, count)
