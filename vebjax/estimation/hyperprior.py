"""The sampler's coordinates for θ, and the weak hyperprior on them."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from vebjax.numerics.arrays import Array
from vebjax.numerics.pytrees import STATIC, pytree, traced_once
from vebjax.priors.base import Prior
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.spec import Coordinates, PriorSpec

_LOGIT_MARGIN = 1e-6  # of a value from the ends of its interval, so that its logit is finite in float32 too
_BOUND_SLACK = 1e-6  # a point that was clipped to a bound must still count as inside after rounding
_STRIDES_A_SPREAD = 3  # a linear coordinate's stride is its natural size over this, so that it stays in the bulk
_UNKNOWN_WIDTH = 3  # times its starting size, for a parameter of unknown units: wide enough to say little


class _Intervals(NamedTuple):
    """Which coordinates lie in a finite interval, with its start and width. The others have 0 and 1."""

    is_boxed: Array
    start: Array
    width: Array


@pytree
class Hyperprior:
    """Probabilities on the logit scale, and positive numbers on the log scale.

    `unit` is an effect that would explain all of y. Probabilities are uniform, scales are flat up to about that size,
    locations are Cauchy with that width, and parameters of unknown units are centred on the value that the user gave.

    The non-zero share alone has a Beta law, with `share_shapes`.
    """

    spec: PriorSpec
    unit: Array
    noise_shape: Array  # σ² has density ∝ (σ²)^(−shape − 1) exp(−rate/σ²)
    noise_rate: Array
    fits_noise: bool = dataclasses.field(metadata=STATIC)
    share_shapes: tuple[Array, Array]

    @property
    def holds_noise(self) -> bool:
        """Whether σ is a parameter of the prior."""
        return self.spec.prior.NOISE_PARAMETER is not None

    @property
    def walks(self) -> bool:
        """Whether θ moves by a random walk. A grid's weights are drawn directly instead."""
        return bool(self.spec.free) and self.spec.prior.fixed_components is None

    @property
    def _space(self) -> Coordinates:
        return Coordinates(self.spec, self.unit)

    def _box(self) -> _Intervals:
        lower, upper = self._space.lower, self._space.upper
        boxed = self.spec.where(lambda c: c.kind != "log") & jnp.isfinite(upper - lower)
        return _Intervals(boxed, jnp.where(boxed, lower, 0), jnp.where(boxed, upper - lower, 1))

    @traced_once
    def _shear(self, z: Array) -> Array:
        """What is added to log scales, so that they measure the whole prior's spread rather than the slab's.

        The data fix that spread far better than the null weight, and this makes the ridge between the two straight.
        """
        return self.spec.where(lambda c: c.is_scale) * self._log_share(z) / 2

    def _log_share(self, z: Array) -> Array:
        """Of the effects that are not zero, if that is learned."""
        if self.spec.sparsity_index is None:
            return jnp.zeros((), z.dtype)
        return jax.nn.log_sigmoid(-z[self.spec.sparsity_index])

    def _log_share_weight(self, z: Array) -> Array:
        """The non-zero share's log density, over a uniform one."""
        if self.spec.sparsity_index is None:
            return jnp.zeros((), z.dtype)
        logit = z[self.spec.sparsity_index]
        near_zero, near_one = self.share_shapes
        return (near_zero - 1) * jax.nn.log_sigmoid(-logit) + (near_one - 1) * jax.nn.log_sigmoid(logit)

    def encode(self, prior: Prior) -> Array:
        """The sampler's coordinates z, (k,), of a member of the family."""
        z = self._unsheared(prior)
        return z + self._shear(z)

    def _unsheared(self, prior: Prior) -> Array:
        boxed, start, width = self._box()
        x = jnp.clip(self._space.encode(prior), self._space.lower, self._space.upper)
        share = jnp.clip((x - start) / width, _LOGIT_MARGIN, 1 - _LOGIT_MARGIN)
        return jnp.where(boxed, jax.scipy.special.logit(share), x)

    @traced_once
    def decode(self, z: Array) -> Prior:
        """The prior at z, (k,)."""
        boxed, start, width = self._box()
        x = jnp.where(boxed, start + width * jax.nn.sigmoid(z), z - self._shear(z))
        return self._space.decode(x)

    def is_boxed(self) -> Array:
        """Which coordinates are logits."""
        return self._box().is_boxed

    def _is_logarithmic(self) -> Array:
        """Which coordinates are logits or logarithms."""
        return self.is_boxed() | self.spec.where(lambda c: c.kind == "log")

    def strides(self, z: Array, summary: FieldSummary) -> Array:
        """For each coordinate, a step from z that makes a clearly different prior."""
        is_location = self.spec.where(lambda c: c.has_units)
        natural_size = jnp.where(is_location, summary.spread(summary.mean) / self.unit, jnp.maximum(abs(z), 1))
        linear = natural_size / _STRIDES_A_SPREAD
        return jnp.where(self._is_logarithmic(), 1, linear)

    def with_scales(self, z: Array, scale: Array) -> Array:
        """The same point, with every scale parameter set to one value."""
        is_scale = self.spec.where(lambda c: c.is_scale)
        return jnp.where(is_scale, jnp.log(scale / self.unit) + self._shear(z), z)

    def noise_variance(self, z: Array) -> Array:
        """σ², where σ is the last parameter of the prior."""
        return (self.unit * jnp.exp(z[-1])) ** 2

    def log_noise_density(self, sigma2: Array) -> Array:
        """With respect to log σ²."""
        return -self.noise_shape * jnp.log(sigma2) - self.noise_rate / sigma2

    def clip(self, z: Array) -> Array:
        """The nearest point within the user's bounds."""
        return jnp.clip(z - self._shear(z), *self._limits()) + self._shear(z)

    def _limits(self) -> tuple[Array, Array]:
        """The bounds on the coordinates before the shear. Logits have none."""
        boxed = self.is_boxed()
        return jnp.where(boxed, -jnp.inf, self._space.lower), jnp.where(boxed, jnp.inf, self._space.upper)

    def _centres(self) -> Array:
        is_known = self.is_boxed() | self.spec.where(lambda c: c.has_units)
        return jnp.where(is_known, 0, self._unsheared(self.spec.prior))

    @traced_once
    def widths(self) -> Array:
        """The scale of the hyperprior in each coordinate, (k,)."""
        is_known = self.is_boxed() | self.spec.where(lambda c: c.has_units or c.kind == "log")
        size = jnp.maximum(abs(self._centres()), jnp.maximum(self.unit, 1))
        return jnp.where(is_known, 1, _UNKNOWN_WIDTH * size)

    @traced_once
    def log_density(self, z: Array) -> Array:
        """Of z, (k,), up to a constant. It is −∞ outside the user's bounds."""
        z = z - self._shear(z)
        offset = (z - self._centres()) / self.widths()
        logistic = -2 * jnp.logaddexp(offset / 2, -offset / 2)
        is_logarithmic = self._is_logarithmic()
        cauchy = -jnp.log1p(offset**2)
        terms = jnp.where(is_logarithmic, logistic, cauchy)
        if self.holds_noise:
            terms = terms.at[-1].set(self.log_noise_density(self.noise_variance(z)))
        lower, upper = self._limits()
        is_inside = jnp.all((z >= lower - _BOUND_SLACK) & (z <= upper + _BOUND_SLACK))
        return jnp.where(is_inside, terms.sum() + self._log_share_weight(z), -jnp.inf)
