"""The paper's functionals of a prior, and the limit laws that they give."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from vebjax.estimation.expectations import expectations, field_law
from vebjax.estimation.solver import solve_differentiably
from vebjax.io.validation import warn
from vebjax.numerics.arrays import Array, Numeric, cast, float_type, is_traced
from vebjax.numerics.linalg import inverse
from vebjax.priors.base import Fixed, Prior
from vebjax.priors.spec import Bounds, PriorSpec


class Functionals(NamedTuple):
    """In the free natural parameters, in constructor order.

    I = Var ∇ℓ(θ; B), V = Var E[∇ℓ | W] (13), kappa = ½ d₀² E[B²] E[h″(W)], J = E ∇E[B | W] (24) and
    upsilon = E Var(B | W) (23).
    """

    I: Array
    V: Array
    kappa: Array
    J: Array
    upsilon: Array


class LimitLaw(NamedTuple):
    """θ̂ is approximately N(theta + bias, covariance). `delta` is p^(3/2)/n, which sets the regime of Theorem 3.3."""

    theta: Array
    bias: Numeric
    covariance: Array
    delta: Numeric

    @property
    def stderr(self) -> Array:
        return jnp.sqrt(jnp.diagonal(self.covariance))

    @property
    def rmse(self) -> Array:
        return jnp.hypot(self.bias, self.stderr)


class Misspecified(NamedTuple):
    """The closest member θ* of a family (19), κ*, H = −E ∇²F, S = Var ∇F, and the limiting covariance H⁻¹SH⁻¹."""

    prior: Prior
    kappa: Array
    H: Array
    S: Array
    covariance: Array
    converged: Array


def _kappa(truth: Prior, d: Array, curvature: Array) -> Array:
    square = truth.moment(2)
    return jnp.where(jnp.isfinite(square), d * d * jnp.nan_to_num(square, posinf=0) * curvature / 2, jnp.nan)


def _say_if_undefined(kappa: Array, truth: Prior) -> None:
    if not is_traced(kappa) and not jnp.isfinite(truth.moment(2)):
        warn(f"κ does not exist for {truth!r}, which has no second moment: kappa is NaN")


@functools.partial(jax.jit, static_argnums=2)
def _functionals(prior: Prior, sigma2: Array, fixed: tuple[str, ...]) -> Functionals:
    prior, d = cast((prior, 1 / sigma2), float_type(prior, sigma2))
    each = expectations(prior, d, fixed)
    nodes, masses = prior.law().rule()
    scores = prior.score(jnp.where(masses > 0, nodes, nodes[masses.argmax()]), fixed)
    return Functionals((scores.T * masses) @ scores, each.V, _kappa(prior, d, each.curvature), each.J, each.upsilon)


def functionals(prior: Prior, sigma2: Numeric = 1.0, fixed: Fixed = ()) -> Functionals:
    """I, V, κ, J and υ for columns of unit length, so that d₀ = 1/σ². κ is NaN, with a warning, where E[B²] = ∞."""
    result = _functionals(prior, sigma2, PriorSpec.of(prior, fixed).fixed)
    _say_if_undefined(result.kappa, prior)
    return result


@jax.jit
def _misspecified(spec: PriorSpec, truth: Prior, sigma2: Array) -> Misspecified:
    truth, d = cast((truth, 1 / sigma2), float_type(truth, sigma2))
    fields = field_law(truth, d)
    # The solver's tolerance is in log-likelihood units, so it is shown a large sample.
    best = solve_differentiably(spec, fields._replace(counts=1e4 * fields.counts))
    each = expectations(best.prior, d, spec.fixed, truth)
    bread = inverse(each.H)
    return Misspecified(
        best.prior, _kappa(truth, d, each.curvature), each.H, each.V, bread @ each.V @ bread, best.converged
    )


def misspecified(
    prior: Prior | type[Prior], truth: Prior, sigma2: Numeric = 1.0, fixed: Fixed = (), bounds: Bounds = None
) -> Misspecified:
    """Corollary 3.4, corrected: `veb`'s limit when it fits the family `prior` to coefficients from `truth`."""
    result = _misspecified(PriorSpec.of(prior, fixed, bounds), truth, sigma2)
    _say_if_undefined(result.kappa, truth)
    return result


def limit_law(
    prior: Prior, n: Numeric, p: Numeric, sigma2: Numeric = 1.0, fixed: Fixed = (), truth: Prior | None = None
) -> LimitLaw:
    """Theorem 3.3: the law of `veb`'s estimate on an n × p design with independent entries of variance 1/n.

    With `truth`, the coefficients come from that law instead of `prior`.
    """
    if truth is None:
        _, V, kappa, _, _ = functionals(prior, sigma2, fixed)
        bread = covariance = inverse(V)
    else:
        prior, kappa, H, _, covariance, _ = misspecified(prior, truth, sigma2, fixed)
        bread = inverse(H)
    return LimitLaw(prior.theta(fixed), p / n * bread @ kappa, covariance / p, p**1.5 / n)
