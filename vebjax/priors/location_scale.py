"""Starting points for families with a location and a scale."""

import jax.numpy as jnp

from vebjax.numerics.arrays import Array
from vebjax.priors.sketch import Sketch


def location_scale_starts(sketch: Sketch) -> tuple[Array, Array]:
    centre, scale = sketch.robust()
    return jnp.stack([centre, sketch.mean]), jnp.stack([scale / 2, sketch.spread(sketch.mean) / 2])
