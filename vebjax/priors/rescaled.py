"""A fixed law stretched by λσ, as the shrinkage paper's prior on β/σ requires."""

from dataclasses import dataclass

import jax.numpy as jnp

from vebjax.laws.mixture import Component, Mixture, ScaledExp
from vebjax.numerics.arrays import Array, Numeric
from vebjax.numerics.pytrees import pytree
from vebjax.priors.base import Prior
from vebjax.priors.constraints import POSITIVE, SCALE


@dataclass
class _Stretched(Component):
    """The law of by·B, where B has the law `component`."""

    component: Component
    by: Numeric

    def __post_init__(self) -> None:
        self.mean = self.by * self.component.mean
        self.var = self.by**2 * self.component.var

    def tilt(self, t: Array, d: Array) -> tuple[ScaledExp, Component]:
        integral, tilted = self.component.tilt(t * self.by, d * self.by**2)
        return integral, _Stretched(tilted, self.by)

    def cdf(self, b: Array) -> Array:
        return self.component.cdf(b / self.by)

    def above(self, b: Array) -> Array:
        return self.component.above(b / self.by)

    def mass(self, b: Array) -> Array:
        return self.component.mass(b / self.by)

    def draw(self, normal: Array) -> Numeric:
        return self.by * self.component.draw(normal)

    def log_density(self, b: Array) -> Array:
        return self.component.log_density(b / self.by) - jnp.log(self.by)

    def moment(self, order: int) -> Numeric:
        return self.by**order * self.component.moment(order)


@pytree
class Rescaled(Prior):
    """The law of lam·sigma·G, where G has the law `shape`."""

    lam: Numeric
    sigma: Numeric
    shape: Prior
    CONSTRAINTS = {"lam": POSITIVE, "sigma": SCALE}
    NOISE_PARAMETER = "sigma"

    def law(self) -> Mixture:
        law = self.shape.law()
        stretched = [_Stretched(component, self.lam * self.sigma) for component in law.components]
        return Mixture(*zip(law.weights, stretched, strict=True))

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
    def has_atoms(self) -> bool:
        return self.shape.has_atoms

    @property
    def has_null(self) -> bool:
        return self.shape.has_null
