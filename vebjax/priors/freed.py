"""The default spike-and-slab with more of its slab set free. The spike stays at zero."""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp

from vebjax.laws.gaussian import Gaussian, Zero
from vebjax.laws.mixture import Height, Mixture, Part
from vebjax.numerics.arrays import Array, divide
from vebjax.numerics.pytrees import pytree
from vebjax.priors.constraints import LOCATION, PROBABILITY, SCALE, Constraint
from vebjax.priors.sketch import Sketch
from vebjax.priors.spike_slab import SpikeSlab, sparse_starts

# From effects that shrink as fast as standard errors grow, to effects that grow as their square.
_EXPONENT = Constraint("linear", -1.0, 2.0)


def _shifted_starts(sketch: Sketch) -> tuple[Array, Array, Array]:
    """Null weights, slab SDs and slab centres: all effects in the slab, or only those that stand out."""
    stands_out = sketch.seen * (sketch.t * sketch.x > 6)
    clear = Sketch(sketch.t, sketch.d, stands_out + sketch.seen / sketch.size)
    null_weight = 1 - jnp.clip(clear.size / sketch.size, 0, 0.9)
    null_weights = jnp.stack([0.05, null_weight, null_weight])
    scales = jnp.stack([sketch.spread(sketch.mean), clear.spread(clear.mean), clear.spread(0.0)])
    return null_weights, scales, jnp.stack([sketch.mean, clear.mean, 0.0])


def _typical_error(sketch: Sketch) -> Array:
    log_precision = jnp.log(jnp.where(sketch.d > 0, sketch.d, 1))
    return jnp.exp(-divide(sketch.seen @ log_precision, sketch.size) / 2)


def _per_error(sketch: Sketch, typical_se: Array) -> Sketch:
    """The observations, each stretched so that its standard error is the typical one."""
    ratio = jnp.sqrt(sketch.d) * typical_se
    return Sketch(divide(sketch.t, ratio), jnp.where(sketch.d > 0, typical_se**-2, 0), sketch.counts)


@dataclass
class _FollowsError(Gaussian):
    """A normal law whose SD is multiplied by (se/typical_se)^exponent when it meets an observation with that error."""

    exponent: Array
    typical_se: Array

    def _at(self, d: Array) -> Gaussian:
        relative_precision = jnp.where(d > 0, d * self.typical_se**2, 1)
        return Gaussian(self.mean, self.var * jnp.exp(-self.exponent * jnp.log(relative_precision)))

    def tilt(self, t: Array, d: Array) -> tuple[Height, Part]:
        return self._at(d).tilt(t, d)

    def envelope(self, d: Array) -> tuple[Array, Array]:
        return self._at(d).envelope(d)


@pytree
class ShiftedSpikeSlab(SpikeSlab):
    """null_weight·δ₀ + (1 − null_weight)·N(mean, scale²)."""

    mean: Array
    CONSTRAINTS = {"null_weight": PROBABILITY, "scale": SCALE, "mean": LOCATION}
    IS_SYMMETRIC = False

    def law(self) -> Mixture:
        return Mixture((self.null_weight, Zero()), (1 - self.null_weight, Gaussian(self.mean, self.scale**2)))

    @classmethod
    def starts(cls, sketch: Sketch) -> Self:
        return cls(*_shifted_starts(sketch))


@pytree
class ScaledSpikeSlab(SpikeSlab):
    """For normal means: the slab of an estimate with standard error se has SD scale·(se/typical_se)^exponent.

    `tilt` reads se from its precision. The density, draws and moments are those at `typical_se`.
    """

    exponent: Array
    typical_se: Array
    CONSTRAINTS = {"null_weight": PROBABILITY, "scale": SCALE, "exponent": _EXPONENT, "typical_se": SCALE}
    ALWAYS_FIXED = ("typical_se",)

    @property
    def _centre(self) -> Array:
        return 0.0

    def law(self) -> Mixture:
        slab = _FollowsError(self._centre, self.scale**2, self.exponent, self.typical_se)
        return Mixture((self.null_weight, Zero()), (1 - self.null_weight, slab))

    def at_precision(self, d: Array) -> SpikeSlab:
        return ShiftedSpikeSlab(
            self.null_weight, self.scale * (d * self.typical_se**2) ** (-self.exponent / 2), self._centre
        )

    @classmethod
    def starts(cls, sketch: Sketch) -> Self:
        typical_se = _typical_error(sketch)
        null_weights, scales = sparse_starts(_per_error(sketch, typical_se))
        return cls(null_weights, scales, jnp.full_like(scales, 0.7), jnp.full_like(scales, typical_se))


@pytree
class ShiftedScaledSpikeSlab(ScaledSpikeSlab):
    """A `ScaledSpikeSlab` whose slab is centred on `mean`."""

    mean: Array
    CONSTRAINTS = ScaledSpikeSlab.CONSTRAINTS | {"mean": LOCATION}
    IS_SYMMETRIC = False

    @property
    def _centre(self) -> Array:
        return self.mean

    @classmethod
    def starts(cls, sketch: Sketch) -> Self:
        null_weights, scales, means = _shifted_starts(sketch)
        return cls(
            null_weights, scales, jnp.full_like(scales, 0.5), jnp.full_like(scales, _typical_error(sketch)), means
        )
