"""Starting points for families with a location and a scale."""

import jax.numpy as jnp

from vebjax.numerics.arrays import Array
from vebjax.priors.field_summary import FieldSummary


def location_scale_starts(summary: FieldSummary) -> tuple[Array, Array]:
    centre, scale = summary.robust()
    return jnp.stack([centre, summary.mean]), jnp.stack([scale / 2, summary.spread(summary.mean) / 2])
