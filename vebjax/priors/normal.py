from typing import Self

import jax.numpy as jnp

from vebjax.laws.gaussian import Gaussian
from vebjax.laws.mixture import Mixture
from vebjax.numerics.arrays import Array
from vebjax.numerics.pytrees import pytree
from vebjax.priors.base import Prior
from vebjax.priors.constraints import LOCATION, SCALE
from vebjax.priors.sketch import Sketch


@pytree
class Normal(Prior):
    """N(mean, scale²)."""

    mean: Array
    scale: Array
    CONSTRAINTS = {"mean": LOCATION, "scale": SCALE}

    def law(self) -> Mixture:
        return Mixture((1.0, Gaussian(self.mean, self.scale**2)))

    @classmethod
    def starts(cls, sketch: Sketch) -> Self:
        # Unequal standard errors can give the scale several maxima.
        scales = jnp.stack([sketch.spread(sketch.mean), sketch.least_error / 4, sketch.reach / 2])
        return cls(jnp.full(3, sketch.mean), scales)
