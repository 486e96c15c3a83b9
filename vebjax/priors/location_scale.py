"""Starting points for families with a location and a scale."""

import jax.numpy as jnp

from vebjax.numerics.arrays import Array
from vebjax.priors.field_summary import FieldSummary


def location_scale_starts(summary: FieldSummary) -> tuple[Array, Array]:
    """Locations and scales, each (2,): from a fit that heavy tails do not sway, and from the moments."""
    centre, scale = summary.robust()
    return jnp.stack([centre, summary.mean]), jnp.stack([scale / 2, summary.spread(summary.mean) / 2])
