"""Where the sampler's chains begin: far apart, so that R-hat can see one that is stuck."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vebjax.estimation.hyperprior import Hyperprior
from vebjax.estimation.likelihood import Fields, objective
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import Array, rows
from vebjax.numerics.linalg import eliminate
from vebjax.numerics.padding import Padding
from vebjax.priors.base import Prior
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.spike_slab import sparse_starts

_SCATTER = 1.5  # on the log and logit scales, either way: chains differ by a factor of 20, which warm-up can undo
_FIRST_EFFECTS = 0.25  # non-zero effects for each row, at most

# Fitting a prior with features to a sparse start, by the Gauss–Newton method.
_MATCHED_ROWS, _MATCHING_STEPS = 256, 16
_MATCHING_RIDGE, _LONGEST_MATCHING_STEP = 1e-3, 2.0  # parameters that the match leaves free stay where they were


class Start(NamedTuple):
    """The prior about which chains are scattered, and each chain's first β and θ, (chains, ...)."""

    parameters: dict[str, Array]
    beta: Array
    z: Array


def _best_start(hyper: Hyperprior, fields: Fields) -> Prior:
    """The user's values, or the likeliest of the family's starts."""
    prior = hyper.spec.prior
    if not hyper.spec.is_global:
        return prior
    starts = prior.starts(FieldSummary(*fields)).parameters()
    values = lax.map(lambda start: objective(prior.replace(**start).for_sampling(), fields), starts)
    return prior.replace(**rows(starts, jnp.nanargmax(values)))


def _scattered_effects(fields: Fields, chains: int) -> Array:
    """Each chain but the first begins with a different strong column at its marginal estimate."""
    estimates = FieldSummary(*fields).x
    strongest = lax.top_k(estimates * fields.t, min(chains - 1, len(estimates)))[1]
    columns = jnp.append(-1, jnp.resize(strongest, (chains - 1,)))
    return jnp.where(columns[:, None] == jnp.arange(len(estimates)), estimates, 0)


def _scattered_weights(weights: Array, offsets: Array) -> Array:
    """A grid's weights, leaning towards one end of the grid or the other."""
    lean = offsets[:, None] * jnp.linspace(-_SCATTER, _SCATTER, len(weights), dtype=weights.dtype)
    return jax.nn.softmax(jnp.log(0.9 * weights + 0.1 / len(weights)) + lean)


def _least_null_odds(p: Array, n: Array) -> Array:
    """Other columns make marginal fields look dense.

    With about as many effects as rows the likelihood is flat in their share, and a chain that starts there needs
    hundreds of sweeps to find that there are few.
    """
    return jnp.maximum(p / (_FIRST_EFFECTS * n) - 1, 1e-6)


def _matched(hyper: Hyperprior, z: Array, null_odds: Array, slab_sd: Array) -> Array:
    """The point near z at which every coefficient's own law has about those odds of zero, and that SD otherwise."""
    some = np.unique(np.linspace(0, (hyper.spec.prior.coefficients or 1) - 1, _MATCHED_ROWS).astype(np.int32))

    def misfit(z: Array) -> Array:
        law_of = hyper.decode(z).laws()
        null, square = jax.vmap(lambda j: (law_of(j).mass(jnp.zeros((), z.dtype)), law_of(j).moment(2)))(some)
        ratios = jnp.concatenate([null / (1 - null) / null_odds, jnp.sqrt(square / (1 - null)) / slab_sd])
        return jnp.log(ratios) / len(some) ** 0.5

    def step(_: Array, z: Array) -> Array:
        slopes, errors = (jnp.nan_to_num(each, posinf=0, neginf=0) for each in (jax.jacfwd(misfit)(z), misfit(z)))
        change, _ = eliminate(slopes.T @ slopes + _MATCHING_RIDGE * jnp.eye(len(z), dtype=z.dtype), -errors @ slopes)
        moved = hyper.clip(z + change / jnp.maximum(jnp.max(abs(change)) / _LONGEST_MATCHING_STEP, 1))
        return jnp.where(jnp.sum(misfit(moved) ** 2) < jnp.sum(errors**2), moved, z)

    return lax.fori_loop(0, _MATCHING_STEPS, step, z)


def _centre(hyper: Hyperprior, fields: Fields, n: Array) -> Array:
    """The point about which chains are scattered. A sparse prior with features takes the sparse families' start."""
    prior = hyper.spec.prior
    z = hyper.encode(prior)
    if not (prior.coefficients and prior.has_null and prior.is_closed_form):
        return z
    null_weights, sds = sparse_starts(FieldSummary(*fields))
    odds = jnp.maximum(null_weights / (1 - null_weights), _least_null_odds(jnp.sum(fields.d > 0), n))
    points = jax.vmap(lambda *target: _matched(hyper, z, *target))(odds, sds)
    return points[jnp.nanargmax(lax.map(lambda point: objective(hyper.decode(point), fields), points))]


def _scattered_theta(
    hyper: Hyperprior, centre: Array, summary: FieldSummary, n: Array, offsets: Array, may_thin: bool
) -> Array:
    spec = hyper.spec
    reach = _SCATTER * hyper.strides(centre, summary)
    # Rotating the order keeps the chains off a single line.
    z = centre + reach * jnp.stack([jnp.roll(offsets, k) for k in range(len(centre))], axis=1)
    if may_thin and spec.sparsity_index is not None:
        odds = _least_null_odds(summary.size, n)
        z = z.at[:, spec.sparsity_index].max(jnp.log(odds) + _SCATTER * (offsets + 1) / 2)
    # A prior that is too narrow for some columns hides their effects, so one chain begins wide enough for all.
    # A mixture's components are left alone, since one that is too wide would stay empty.
    widest = jnp.where(spec.where(lambda c: c.rank == 0), hyper.with_scales(z[-1], summary.reach), z[-1])
    return jax.vmap(hyper.clip)(z.at[-1].max(widest))


def _first_points(hyper: Hyperprior, n: Array, offsets: Array, unit: Array, t: Array, d: Array) -> Start:
    """From the marginal fields of a problem with n rows. Each chain has an offset between −1 and 1."""
    hyper, fields = dataclasses.replace(hyper, unit=unit), Fields.of(t, d)
    prior, chains = _best_start(hyper, fields), len(offsets)
    if hyper.walks:
        centred = dataclasses.replace(hyper, spec=hyper.spec.starting_at(prior))
        centre = centred.encode(prior) if hyper.spec.is_global else _centre(centred, fields, n)
        z = _scattered_theta(centred, centre, FieldSummary(*fields), n, offsets, may_thin=hyper.spec.is_global)
    elif hyper.spec.free and (mixture := prior.fixed_components) is not None:
        z = _scattered_weights(mixture.weights, offsets)
    else:
        z = jnp.zeros((chains, 0), fields.t.dtype)
    return Start(prior.parameters(), _scattered_effects(fields, chains), z)


def first_points_of(problem: Regression, hyper: Hyperprior, units: np.ndarray, chains: int) -> Start:
    """Stacked over the problems, each of which has its own unit for the hyperprior."""
    shared = hyper, float(problem.n), np.linspace(-1, 1, chains)
    padding = Padding.of(hyper.spec.prior, (1, problem.design.p))
    starts = padding.run(
        _first_points, shared, (units, *padding.add(problem.fields(problem.null_variance))), singly=True
    )
    return starts._replace(beta=padding.cut(starts.beta))
