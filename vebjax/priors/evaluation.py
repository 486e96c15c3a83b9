"""A prior's draws and density for code on the host, through programs that many sizes share and that are kept."""

import jax
import numpy as np

from vebjax.numerics.arrays import Array
from vebjax.numerics.batching import run_batch
from vebjax.numerics.padding import padded
from vebjax.priors.base import Prior

# So many take about a millisecond, so that fewer are not worth a program of their own.
_FEWEST_DRAWS = 2**14
_FEWEST_POINTS = 512


def _draws(prior: Prior, like: Array, seed: Array) -> Array:
    return prior.sample(jax.random.key(seed), like.shape[1:])


def _log_densities(prior: Prior, points: Array) -> Array:
    return prior.log_prob(points[:, None] if prior.coefficients else points).reshape(len(points), -1)


def _in_floats(prior: Prior) -> Prior:
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), prior)


def draws_from(prior: Prior, shape: tuple[int, int], seed: int, room: int = 0) -> np.ndarray:
    """`prior.sample(jax.random.key(seed), shape)`. A parameter may have a value for each column.

    A draw depends on its place alone, so these are the first of a longer run, of at least `room`.
    """
    size, prior = shape[0] * shape[1], _in_floats(prior)
    drawn: tuple[int, ...] = shape
    if not prior.coefficients:
        drawn = (padded(max(size, room), _FEWEST_DRAWS),)
        varying = {n: v for n, v in prior.parameters().items() if np.ndim(v) > prior.constraints[n].rank}
        prior = prior.replace(**{name: np.resize(value, drawn + value.shape[1:]) for name, value in varying.items()})
    draws = run_batch(_draws, (prior, np.empty((0, *drawn))), (np.array([seed]),), brief=True)
    return draws.ravel()[:size].reshape(shape)


def mean_density(prior: Prior, points: np.ndarray) -> np.ndarray:
    """At each point, the density or an atom's mass: averaged over the coefficients, if each has its own law."""
    filled = np.resize(points, padded(len(points), 1 if prior.coefficients else _FEWEST_POINTS))
    (values,) = run_batch(_log_densities, (_in_floats(prior),), (filled[None],), brief=True)
    return np.exp(values[: len(points)]).mean(axis=1)
