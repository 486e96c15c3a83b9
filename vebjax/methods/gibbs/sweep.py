"""A sweep of single-site draws: βⱼ from the prior tilted by tⱼ = xⱼᵀ(y − X₋ⱼβ₋ⱼ)/σ² and dⱼ = ‖xⱼ‖²/σ²."""

import jax
import jax.numpy as jnp

from vebjax.estimation.likelihood import Fields
from vebjax.laws.gaussian import Zero
from vebjax.methods.gibbs.randoms import SweepRandoms
from vebjax.methods.gibbs.state import Chain
from vebjax.model.operators import Operator, Response
from vebjax.numerics.arrays import Array, take
from vebjax.priors.base import Prior


def sweep(
    design: Operator, response: Response, prior: Prior, chain: Chain, randoms: SweepRandoms
) -> tuple[Chain, Fields]:
    """Draw each coefficient given the rest. Returns the fields that the draws were made under too."""
    law_of, precision = prior.laws(), 1 / chain.sigma2
    d = design.diagonal * precision

    def field(j: Array, others: Array) -> Array:
        return (take(response.xty, j) - others) * precision

    def update(j: Array, others: Array) -> Array:
        _, tilted = law_of(j).tilt(field(j, others), take(d, j))
        return tilted.draw(take(randoms.uniform, j), take(randoms.normal, j))

    def bound(j: Array, uniform: Array, d: Array) -> Array:
        return law_of(j).first_part_bound(uniform, d)

    def stays_zero(j: Array, others: Array) -> Array:
        return field(j, others) ** 2 < take(bounds, j)

    # With the random numbers known beforehand, one comparison shows that most zeros will stay zero.
    if has_spike := isinstance(law_of(jnp.zeros((), int)).components[0], Zero):
        bounds = jax.vmap(bound)(jnp.arange(len(d)), randoms.uniform, d)
        bounds = jnp.where(chain.beta == 0, bounds, 0)
    swept = design.sweep(update, chain.beta, chain.image, randoms.backward, stays_zero if has_spike else None)
    fields = Fields.of((response.xty - swept.others) * precision, d)
    return chain._replace(beta=swept.beta, image=swept.image), fields
