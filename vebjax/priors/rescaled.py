"""A fixed law stretched by λσ, as the shrinkage paper's prior on β/σ requires."""

from dataclasses import dataclass

import jax.numpy as jnp

from vebjax.laws.mixture import Height, Mixture, Part
from vebjax.numerics.arrays import Array
from vebjax.numerics.pytrees import pytree
from vebjax.priors.base import Prior
from vebjax.priors.constraints import POSITIVE, SCALE


@dataclass
class _Stretched(Part):
    part: Part
    by: Array

    def __post_init__(self) -> None:
        self.mean, self.var = self.by * self.part.mean, self.by**2 * self.part.var

    def tilt(self, t: Array, d: Array) -> tuple[Height, Part]:
        height, tilted = self.part.tilt(t * self.by, d * self.by**2)
        return height, _Stretched(tilted, self.by)

    def cdf(self, b: Array) -> Array:
        return self.part.cdf(b / self.by)

    def above(self, b: Array) -> Array:
        return self.part.above(b / self.by)

    def mass(self, b: Array) -> Array:
        return self.part.mass(b / self.by)

    def draw(self, normal: Array) -> Array:
        return self.by * self.part.draw(normal)

    def log_density(self, b: Array) -> Array:
        return self.part.log_density(b / self.by) - jnp.log(self.by)

    def moment(self, order: int) -> Array:
        return self.by**order * self.part.moment(order)


@pytree
class Rescaled(Prior):
    """The law of lam·sigma·G, where G has the law `shape`."""

    lam: Array
    sigma: Array
    shape: Prior
    CONSTRAINTS = {"lam": POSITIVE, "sigma": SCALE}

    def law(self) -> Mixture:
        law = self.shape.law()
        return Mixture(
            *((w, _Stretched(part, self.lam * self.sigma)) for w, part in zip(law.weights, law.parts, strict=True))
        )

    def for_sampling(self) -> Prior:
        return Rescaled(self.lam, self.sigma, self.shape.for_sampling())

    def refined(self) -> "Rescaled | None":
        finer = self.shape.refined()
        return None if finer is None else Rescaled(self.lam, self.sigma, finer)

    @property
    def name(self) -> str:
        return f"{self.shape!r}·lam·sigma"

    @property
    def cost(self) -> int:
        return self.shape.cost

    @property
    def has_null(self) -> bool:
        return self.shape.has_null
