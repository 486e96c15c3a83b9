"""What a chain carries, and what it is given."""

from typing import NamedTuple

from vebjax.model.operators import Neighbours, Operator, Response
from vebjax.numerics.arrays import Array


class SamplerDesign(NamedTuple):
    """The design as each move needs it, or None where that move does not apply."""

    operator: Operator  # for sweeps
    neighbours: Neighbours | None  # for swaps
    factor: Array | None  # for the collapsed move


class Chain(NamedTuple):
    beta: Array
    image: Array  # the operator's; rebuilt at the start of each run, so that rounding cannot build up
    sigma2: Array
    z: Array  # θ in the hyperprior's coordinates; for fixed components, the weights themselves

    def residual_square(self, design: Operator, response: Response) -> Array:
        return response.residual_square(self.beta, design.energy(self.beta, self.image))


class Snapshot(NamedTuple):
    """What is recorded of a chain. On the host, each entry has leading axes."""

    beta: Array
    t: Array  # each coefficient's field, given the others
    sigma2: Array
    z: Array
    parameters: dict[str, Array]
    energy: Array  # ‖Xβ‖²
    residual_square: Array
