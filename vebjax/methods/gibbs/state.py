"""What a chain carries, and what it is given."""

from typing import NamedTuple

import jax.numpy as jnp

from vebjax.model.operators import Neighbours, Operator, Response
from vebjax.numerics.arrays import Array


class SamplerDesign(NamedTuple):
    """The design as each move needs it, or None where that move does not apply. Columns past `size` are padding."""

    size: Array
    operator: Operator  # for sweeps
    neighbours: Neighbours | None  # for swaps
    factor: Array | None  # for the collapsed move

    @property
    def is_real(self) -> Array:
        return jnp.arange(len(self.operator.diagonal)) < self.size


class Position(NamedTuple):
    """All that a chain needs in order to go on."""

    beta: Array
    sigma2: Array
    z: Array  # θ in the hyperprior's coordinates; for fixed components, the weights themselves
    heading: Array  # the way that the non-zero share is moving, times the length of its steps


class Chain(NamedTuple):
    beta: Array
    sigma2: Array
    z: Array
    heading: Array
    image: Array  # the operator's; rebuilt at the start of each run, so that rounding cannot build up

    def residual_square(self, design: Operator, response: Response) -> Array:
        return response.residual_square(self.beta, design.energy(self.beta, self.image))


class Snapshot(NamedTuple):
    """What is recorded of a chain. On the host, each entry has leading axes."""

    beta: Array
    sigma2: Array
    z: Array
    parameters: dict[str, Array]
    energy: Array  # ‖Xβ‖²
    residual_square: Array
