"""The default spike-and-slab with more of its slab set free. The spike stays at zero."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp

from vebjax.laws.gaussian import Gaussian, Zero
from vebjax.laws.mixture import Component, Mixture, ScaledExp
from vebjax.numerics.arrays import Array, Numeric, divide
from vebjax.numerics.pytrees import pytree
from vebjax.priors.constraints import LOCATION, PROBABILITY, SCALE, Constraint
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.spike_slab import SpikeSlab, sparse_starts

# From effects that shrink as fast as standard errors grow, to effects that grow as their square.
_EXPONENT = Constraint("linear", -1.0, 2.0)
_START_EXPONENT = 0.7  # between effects that ignore their standard errors and effects in proportion to them
_CLEAR_Z_SQUARE = 6  # noise alone exceeds this z² about once in 70
_DENSE_NULL_WEIGHT = 0.05  # for a start with nearly every effect in the slab, but off the bound
_MOST_CLEAR_SHARE = 0.9  # keeps the other starts off it too


def _shifted_starts(summary: FieldSummary) -> tuple[Array, Array, Array]:
    """Null weights, slab SDs and slab centres: all effects in the slab, or only those that stand out."""
    stands_out = summary.seen * (summary.t * summary.x > _CLEAR_Z_SQUARE)
    # The others together count as one observation, so that the summary is never empty.
    clear = FieldSummary(summary.t, summary.d, stands_out + summary.seen / summary.size)
    null_weight = 1 - jnp.clip(clear.size / summary.size, 0, _MOST_CLEAR_SHARE)
    null_weights = jnp.stack([_DENSE_NULL_WEIGHT, null_weight, null_weight])
    scales = jnp.stack([summary.spread(summary.mean), clear.spread(clear.mean), clear.spread(0.0)])
    return null_weights, scales, jnp.stack([summary.mean, clear.mean, 0.0])


def _typical_error(summary: FieldSummary) -> Array:
    """The geometric mean of the standard errors."""
    log_precision = jnp.log(jnp.where(summary.d > 0, summary.d, 1))
    return jnp.exp(-divide(summary.seen @ log_precision, summary.size) / 2)


def _per_error(summary: FieldSummary, typical_se: Array) -> FieldSummary:
    """The observations, each stretched so that its standard error is the typical one."""
    ratio = jnp.sqrt(summary.d) * typical_se
    return FieldSummary(divide(summary.t, ratio), jnp.where(summary.d > 0, typical_se**-2, 0), summary.counts)


@dataclass
class _FollowsError(Gaussian):
    """The normal law at a typical standard error. An observation of precision d tilts `at(d)` in its place."""

    at: Callable[[Array], Gaussian]

    def tilt(self, t: Array, d: Array) -> tuple[ScaledExp, Component]:
        return self.at(d).tilt(t, d)

    def envelope(self, d: Array) -> tuple[Array, Array]:
        return self.at(d).envelope(d)


@pytree
class ShiftedSpikeSlab(SpikeSlab):
    """null_weight·δ₀ + (1 − null_weight)·N(mean, scale²)."""

    mean: Numeric
    CONSTRAINTS = {"null_weight": PROBABILITY, "scale": SCALE, "mean": LOCATION}
    IS_SYMMETRIC = False

    def law(self) -> Mixture:
        return Mixture((self.null_weight, Zero()), (1 - self.null_weight, Gaussian(self.mean, self.scale**2)))

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        return cls(*_shifted_starts(summary))


@pytree
class ScaledSpikeSlab(SpikeSlab):
    """For normal means: the slab of an estimate with standard error se has SD scale·(se/typical_se)^exponent.

    `tilt` reads se from its precision. The density, draws and moments are those at `typical_se`.
    """

    exponent: Numeric
    typical_se: Numeric
    CONSTRAINTS = {"null_weight": PROBABILITY, "scale": SCALE, "exponent": _EXPONENT, "typical_se": SCALE}
    ALWAYS_FIXED = ("typical_se",)

    def _factor(self, d: Numeric, exponent: Numeric) -> Array:
        """(se/typical_se)^exponent."""
        return jnp.exp(-exponent / 2 * jnp.log(jnp.where(d > 0, d * self.typical_se**2, 1)))

    def _centre(self, d: Numeric) -> Numeric:
        return 0.0

    def at_precision(self, d: Array) -> ShiftedSpikeSlab:
        return ShiftedSpikeSlab(self.null_weight, self.scale * self._factor(d, self.exponent), self._centre(d))

    def law(self) -> Mixture:
        def slab(d: Array) -> Gaussian:
            return Gaussian(self._centre(d), self.scale**2 * self._factor(d, 2 * self.exponent))

        typical = _FollowsError(self._centre(self.typical_se**-2), self.scale**2, slab)
        return Mixture((self.null_weight, Zero()), (1 - self.null_weight, typical))

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        typical_se = _typical_error(summary)
        null_weights, scales = sparse_starts(_per_error(summary, typical_se))
        return cls(null_weights, scales, jnp.full_like(scales, _START_EXPONENT), jnp.full_like(scales, typical_se))


@pytree
class ShiftedScaledSpikeSlab(ScaledSpikeSlab):
    """A `ScaledSpikeSlab` whose slab is centred on mean·(se/typical_se)^mean_exponent."""

    mean: Numeric
    mean_exponent: Numeric
    CONSTRAINTS = ScaledSpikeSlab.CONSTRAINTS | {"mean": LOCATION, "mean_exponent": _EXPONENT}
    IS_SYMMETRIC = False

    def _centre(self, d: Numeric) -> Numeric:
        return self.mean * self._factor(d, self.mean_exponent)

    @classmethod
    def starts(cls, summary: FieldSummary) -> Self:
        typical_se = _typical_error(summary)
        both = zip(_shifted_starts(summary), _shifted_starts(_per_error(summary, typical_se)), strict=True)
        null_weights, scales, means = (jnp.concatenate(pair) for pair in both)
        # The first half have a constant centre, and the second half one in proportion to the standard error.
        mean_exponents = jnp.repeat(jnp.asarray([0, 1], scales.dtype), len(scales) // 2)
        exponents = (1 + mean_exponents) / 2
        return cls(null_weights, scales, exponents, jnp.full_like(scales, typical_se), means, mean_exponents)
