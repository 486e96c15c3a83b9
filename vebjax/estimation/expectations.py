"""Expectations over the field W = dB + √d·Z of one coordinate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.estimation.likelihood import Fields
from vebjax.numerics.arrays import Array, by_precision, cast, divide, float_type
from vebjax.numerics.panels import linear_rule
from vebjax.priors.base import Fixed, Prior, Tilt

_GROUPS = 3  # each costs a full set of expectations, and these vary slowly with log d
_GROUP_MARGIN = 1e-3  # keeps the largest precision inside the last band

# Cuts around each landmark of the prior. Distances are in standard errors.
_CUTS = 41
_EVEN_WITHIN = 4  # they are evenly spaced over the bulk of the noise, and geometrically beyond
_NOISE_MARGIN = 10  # past the prior's last cut, for the noise's own tail
_FARTHEST = 3e6, 1e3  # in float64 and float32: further out, rounding in F would swamp the density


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
    law = lax.stop_gradient(prior).law()
    error = lax.rsqrt(lax.stop_gradient(d))
    centres, cuts = law.landmarks(), law.cuts()
    reach = jnp.minimum(jnp.max(abs(cuts[:, None] - centres)), by_precision(d, *_FARTHEST) * error)
    warped_reach = jnp.arcsinh((reach / error + _NOISE_MARGIN) / _EVEN_WITHIN)
    offsets = _EVEN_WITHIN * error * jnp.sinh(jnp.linspace(-1, 1, _CUTS, dtype=d.dtype) * warped_reach)
    x, lengths = linear_rule((centres[:, None] + offsets).ravel())
    # The observation x = W/d has density exp(F − dx²/2)·√(d/2π).
    log_density = prior.map(lambda law, x: law.tilt(d * x, d)[0] - d * x * x / 2, x)
    masses = jnp.exp(log_density) * lengths * jnp.sqrt(d / (2 * jnp.pi))
    # Nodes of no mass are moved to the heaviest, where every derivative is finite.
    return Fields.of(d * jnp.where(masses > 0, x, x[masses.argmax()]), d, masses)


def expectations(prior: Prior, d: Array, fixed: Fixed = (), truth: Prior | None = None) -> Expectations:
    """The expectations at one precision d, a scalar, in the parameters not in `fixed`.

    W has the law that `truth` gives, by default the prior's own. V and H are (k, k), and J and `curvature` are (k,).
    Unused entries cost nothing under `jit`.
    """
    prior, truth, d = cast((prior, truth, d), float_type(prior, d))
    t, _, masses = field_law(prior if truth is None else truth, d)
    theta = prior.theta(fixed)

    def tilt(theta: Array) -> Tilt:
        return prior.with_theta(theta, fixed).tilt(t, d)

    scores, by_mean, by_var = jax.jacfwd(tilt)(theta)
    H = -jax.jacfwd(jax.jacfwd(lambda theta: masses @ tilt(theta).log_norm))(theta)
    return Expectations(
        V=(scores.T * masses) @ scores,
        H=H,
        J=masses @ by_mean,
        curvature=masses @ by_var,
        upsilon=masses @ tilt(theta).var,
    )


def precision_groups(d: Array) -> tuple[Array, Array]:
    """Columns in a few bands of log precision, for sums of expectations.

    From d, (p,), it gives a 0/1 matrix of members, (bands, p), and each band's mean d.
    """
    log_d = jnp.log(lax.stop_gradient(jnp.where(d > 0, d, d.max())))
    place = divide(log_d - log_d.min(), jnp.ptp(log_d))
    band = jnp.floor(place * (_GROUPS - _GROUP_MARGIN))
    members = ((band == jnp.arange(_GROUPS)[:, None]) & (d > 0)).astype(d.dtype)
    return members, jnp.where(members.any(1), divide(members @ d, members.sum(1)), d.max())
