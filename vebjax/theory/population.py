"""The functionals of a prior, and the limit laws that they give for variational empirical Bayes (`veb`).

Numbers of equations and theorems are those of *Parametric Mean-Field Empirical Bayes in High-dimensional Linear
Regression* (arXiv 2601.16842). B is a draw from the prior, W = d₀B + √d₀·Z its field, d₀ = 1/σ², h = ∇F, and k the
number of free parameters.
"""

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

_NOMINAL_SAMPLE = 1e4  # the solver's tolerance is in log-likelihood units, so a law is shown to it as a large sample


class Functionals(NamedTuple):
    """In the free natural parameters, in constructor order.

    Attributes:
        I: Var ∇ℓ(θ; B), (k, k): the information in a coefficient that is seen exactly.
        V: Var E[∇ℓ | W], (k, k), equation (13): the information in its field.
        kappa: ½ d₀² E[B²] E[h″(W)], (k,): the bias that other columns cause in the score, over p/n.
        J: E ∇E[B | W], (k,), equation (24): how posterior means move with θ.
        upsilon: E Var(B | W), equation (23): the mean posterior variance.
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
        """The standard deviation of each entry of θ̂, (k,)."""
        return jnp.sqrt(jnp.diagonal(self.covariance))

    @property
    def rmse(self) -> Array:
        """The root mean squared error of each entry of θ̂, (k,)."""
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
    exists = jnp.isfinite(square)
    kappa = d * d * jnp.nan_to_num(square, posinf=0) * curvature / 2
    return jnp.where(exists, kappa, jnp.nan)


def _say_if_undefined(kappa: Array, truth: Prior) -> None:
    if not is_traced(kappa) and not jnp.isfinite(truth.moment(2)):
        warn(f"κ does not exist for {truth!r}, which has no second moment: kappa is NaN")


@functools.partial(jax.jit, static_argnums=2)
def _functionals(prior: Prior, sigma2: Array, fixed: tuple[str, ...]) -> Functionals:
    prior, d = cast((prior, 1 / sigma2), float_type(prior, sigma2))
    expected = expectations(prior, d, fixed)
    nodes, masses = prior.law().rule()
    # Nodes of no mass are moved to the heaviest, where the score is finite.
    nodes = jnp.where(masses > 0, nodes, nodes[masses.argmax()])
    scores = prior.score(nodes, fixed)
    information = (scores.T * masses) @ scores
    kappa = _kappa(prior, d, expected.curvature)
    return Functionals(information, expected.V, kappa, expected.J, expected.upsilon)


def functionals(prior: Prior, sigma2: Numeric = 1.0, fixed: Fixed = ()) -> Functionals:
    """I, V, κ, J and υ of Definition 3.1 and Section 4 of arXiv 2601.16842, by quadrature.

    Args:
        prior: An instance, with one law for all coefficients.
        sigma2: The noise variance, a scalar. Columns have unit length, so that d₀ = 1/σ².
        fixed: Names of parameters to leave out of θ.

    Returns:
        `Functionals`. κ is NaN, with a warning, where E[B²] = ∞.
    """
    result = _functionals(prior, sigma2, PriorSpec.of(prior, fixed).fixed)
    _say_if_undefined(result.kappa, prior)
    return result


@jax.jit
def _misspecified(spec: PriorSpec, truth: Prior, sigma2: Array) -> Misspecified:
    truth, d = cast((truth, 1 / sigma2), float_type(truth, sigma2))
    fields = field_law(truth, d)
    best = solve_differentiably(spec, fields._replace(counts=_NOMINAL_SAMPLE * fields.counts))
    expected = expectations(best.prior, d, spec.fixed, truth)
    bread = inverse(expected.H)
    kappa = _kappa(truth, d, expected.curvature)
    covariance = bread @ expected.V @ bread
    return Misspecified(best.prior, kappa, expected.H, expected.V, covariance, best.converged)


def misspecified(
    prior: Prior | type[Prior], truth: Prior, sigma2: Numeric = 1.0, fixed: Fixed = (), bounds: Bounds = None
) -> Misspecified:
    """`veb`'s limit when it fits the family `prior` to coefficients from `truth`.

    The estimate tends to θ* = argmax E F(θ; W), with W from `truth`: the member closest in Kullback–Leibler divergence
    between the laws of W. This is Corollary 3.4 of arXiv 2601.16842, with the sandwich's middle corrected to
    S = Var ∇F under the true law.

    Args:
        prior: The family. An instance is where the search for θ* starts, and a class asks for a global one.
        truth: The law of the coefficients.
        sigma2: The noise variance, a scalar, for columns of unit length.
        fixed, bounds: As in `estimate`.

    Returns:
        `Misspecified`, in which `kappa` is (k,), and `H`, `S` and `covariance` are (k, k).
    """
    result = _misspecified(PriorSpec.of(prior, fixed, bounds), truth, sigma2)
    _say_if_undefined(result.kappa, truth)
    return result


def limit_law(
    prior: Prior, n: Numeric, p: Numeric, sigma2: Numeric = 1.0, fixed: Fixed = (), truth: Prior | None = None
) -> LimitLaw:
    """The law of `veb`'s estimate on an n × p design with independent entries of variance 1/n.

    θ̂ is approximately N(θ + (p/n)·V⁻¹κ, V⁻¹/p), by Theorem 3.3 of arXiv 2601.16842. The bias is negligible when
    p ≪ n^(2/3), and dominates when p ≫ n^(2/3).

    Args:
        prior: An instance: the law of the coefficients, and the family that is fitted.
        n, p: The numbers of rows and columns, scalars.
        sigma2: The noise variance, a scalar.
        fixed: Names of parameters that are known.
        truth: If given, the coefficients come from this law instead, as in `misspecified`.

    Returns:
        A `LimitLaw`, in which `theta` and `bias` are (k,), and `covariance` is (k, k).
    """
    if truth is None:
        population = functionals(prior, sigma2, fixed)
        kappa = population.kappa
        bread = covariance = inverse(population.V)
    else:
        closest = misspecified(prior, truth, sigma2, fixed)
        prior, kappa, covariance = closest.prior, closest.kappa, closest.covariance
        bread = inverse(closest.H)
    return LimitLaw(prior.theta(fixed), bias=p / n * bread @ kappa, covariance=covariance / p, delta=p**1.5 / n)
