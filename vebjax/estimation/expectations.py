"""Expectations over the field W = dB + √d·Z of one coordinate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.estimation.likelihood import Fields
from vebjax.numerics.arrays import Array, by_precision, cast, divide, float_type
from vebjax.numerics.panels import linear_rule
from vebjax.priors.base import Fixed, Prior, Tilt

_GROUPS = 3


class Expectations(NamedTuple):
    """With h = ∇F: E[hhᵀ], −E[∇²F], J = E[h′] = E ∇E[B | W], E[h″] = E ∇Var(B | W), and E Var(B | W)."""

    V: Array
    H: Array
    J: Array
    curvature: Array
    upsilon: Array


def field_law(prior: Prior, d: Array) -> Fields:
    """Quadrature nodes for W, counted by their probabilities.

    Gauss–Hermite fails here as it does for tilts, so panels are cut at the noise's scale around each landmark of the
    prior, and grow from there to the end of its tails.
    """
    law, error = lax.stop_gradient(prior).law(), lax.rsqrt(lax.stop_gradient(d))
    centres, cuts = law.landmarks(), law.cuts()
    # Further out, rounding in F would swamp the density.
    reach = jnp.minimum(jnp.max(abs(cuts[:, None] - centres)), by_precision(d, 3e6, 1e3) * error)
    steps = 4 * error * jnp.sinh(jnp.linspace(-1, 1, 41, dtype=d.dtype) * jnp.arcsinh((reach / error + 10) / 4))
    x, lengths = linear_rule((centres[:, None] + steps).ravel())
    log_density = prior.map(lambda law, x: law.tilt(d * x, d)[0] - d * x * x / 2, x)
    masses = jnp.exp(log_density) * lengths * jnp.sqrt(d / (2 * jnp.pi))
    # Nodes of no mass are moved to the heaviest, where every derivative is finite.
    return Fields.of(d * jnp.where(masses > 0, x, x[masses.argmax()]), d, masses)


def expectations(prior: Prior, d: Array, fixed: Fixed = (), truth: Prior | None = None) -> Expectations:
    """Under the law of W that `truth` gives, by default the prior's own. Unused entries cost nothing under `jit`."""
    prior, truth, d = cast((prior, truth, d), float_type(prior, d))
    t, _, masses = field_law(prior if truth is None else truth, d)
    theta = prior.theta(fixed)

    def tilt(theta: Array) -> Tilt:
        return prior.with_theta(theta, fixed).tilt(t, d)

    scores, by_mean, by_var = jax.jacfwd(tilt)(theta)
    H = -jax.jacfwd(jax.jacfwd(lambda theta: masses @ tilt(theta).log_norm))(theta)
    return Expectations((scores.T * masses) @ scores, H, masses @ by_mean, masses @ by_var, masses @ tilt(theta).var)


def precision_groups(d: Array) -> tuple[Array, Array]:
    """Columns in a few bands of log precision, for sums of expectations: a 0/1 matrix, and each band's mean d."""
    log_d = jnp.log(lax.stop_gradient(jnp.where(d > 0, d, d.max())))
    band = jnp.floor(divide(log_d - log_d.min(), jnp.ptp(log_d)) * (_GROUPS - 1e-3))
    members = ((band == jnp.arange(_GROUPS)[:, None]) & (d > 0)).astype(d.dtype)
    return members, jnp.where(members.any(1), divide(members @ d, members.sum(1)), d.max())
