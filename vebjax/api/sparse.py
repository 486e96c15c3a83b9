"""`fit_sparse`: variable selection and intervals for p ≫ n with few large effects (arXiv 1712.08964)."""

import dataclasses
from typing import Any, cast

import numpy as np

from vebjax.api.checks import checked_options, checked_spec
from vebjax.api.driver import drive, warn_of_doubts
from vebjax.api.preparation import from_rows
from vebjax.io import validation as check
from vebjax.methods.gibbs.method import Gibbs
from vebjax.model.regression import Regression
from vebjax.numerics.precision import precision
from vebjax.posterior.sampled import SampledPosterior
from vebjax.priors.base import Prior
from vebjax.priors.horseshoe import Horseshoe
from vebjax.priors.normal_mixture import NormalMixture
from vebjax.priors.rescaled import Rescaled
from vebjax.priors.student_t import StudentT
from vebjax.results.sparse_fit import SparseFit, selections
from vebjax.theory.shrinkage import tail_quantile, theory_scale


def _add_each(problem: Regression, selected: np.ndarray) -> np.ndarray:
    """(3, p): least squares for each column added alone to the selected ones: estimate, error, degrees of freedom."""
    design, xty = problem.design, problem.xty[0]
    cross = design.times((np.flatnonzero(selected)[:, None] == np.arange(design.p)).astype(float))
    inverse = np.linalg.pinv(cross[:, selected], hermitian=True)
    left = design.diagonal - np.sum(cross * (inverse @ cross), axis=0)
    left = np.where(left > 1e-9 * design.diagonal, left, np.nan)
    estimate = (xty - xty[selected] @ inverse @ cross) / left
    freedom = problem.n - selected.sum() - 1
    square = np.maximum(problem.yty[0] - xty[selected] @ inverse @ xty[selected] - estimate**2 * left, 0)
    return np.stack([estimate, np.sqrt(square / max(freedom, 1) / left), np.full(design.p, freedom)])


def _shape(prior: str | Prior | type[Prior], lam: float, p: int, u: float) -> Prior:
    """The law g of β/(λσ)."""
    if isinstance(prior, Prior):
        prior.validate()
        return prior
    if prior in ("t", StudentT):
        return StudentT(3.0, 0.0, 1.0)
    if prior in ("horseshoe", Horseshoe):
        return Horseshoe(1.0)
    if prior in ("mixture", NormalMixture):
        # The slab, three noise SDs wide, holds just less than the share that the threshold leaves above it.
        slab = p ** -(1 + u) / 2
        return NormalMixture(np.array([1 - slab, slab]), np.zeros(2), np.array([1, 3 / lam]))
    raise ValueError(f"prior must be 't', 'horseshoe', 'mixture' or an instance of a prior, got {prior!r}")


def fit_sparse(
    X: Any,
    y: Any,
    prior: str | Prior | type[Prior] = "t",
    *,
    lam: str | float = "theory",
    u: float = 0.1,
    noise_prior: tuple[float, float] = (1e-6, 1e-6),
    intercept: bool = True,
    covariates: Any = None,
    seed: int = 0,
    chains: int = 4,
    max_sweeps: int | None = None,
    progress: bool | None = None,
) -> SparseFit:
    """Select variables under βⱼ·sd(xⱼ)/σ ~ g(·/λ)/λ and σ² ~ InverseGamma (Song and Liang).

    Args:
        X, y: (n, p) and (n,).
        prior: g: "t" (3 degrees of freedom), "horseshoe", "mixture" (of two normals), or any prior instance.
        lam: λ: "theory" for 1/√(n p log p), a number, or "learn" to average over it under a weak hyperprior.
        u: the threshold a is the prior's quantile with P(|β/σ| > a) = p^−(1+u).
        noise_prior: (a₀, b₀) for σ², with b₀ in units of y's variance, so that y's units do not matter.
    The other arguments are those of `fit`.
    """
    options = checked_options(False, seed, chains, max_sweeps, progress)
    if np.ndim(y) != 1:
        raise ValueError(f"fit_sparse takes one response, of shape (n,), but y has shape {np.shape(y)}")
    if isinstance(lam, str) and lam not in ("theory", "learn"):
        raise ValueError(f"lam must be 'theory', 'learn' or a positive number, got {lam!r}")
    shape, rate = check.positive("noise_prior", noise_prior, (1,))
    u = float(check.positive("u", u, (0,)))
    prepared = from_rows(X, y, None, intercept, covariates).scaled(1.0)
    problem, layout = prepared.problem, prepared.layout

    p, variance = int(np.sum(~layout.constant)), problem.yty[0] / problem.n
    start = theory_scale(problem.n, p) if isinstance(lam, str) else float(check.positive("lam", lam, (0,)))
    law = _shape(prior, start, max(p, 2), u)
    # With p > n, small effects can stand in for all the noise, and λ would drift upwards as σ falls to zero.
    bounds = {"lam": (0, 0.5 / np.sqrt(p))} if lam == "learn" and p > problem.n else None
    methods = (Gibbs(noise_prior=(shape, rate * variance)),)
    with precision("float64"):
        spec = checked_spec(Rescaled(start, np.sqrt(variance), law), () if lam == "learn" else "lam", bounds, None, p)
        (part,) = drive(problem, prepared.places, methods, spec, options)
        warn_of_doubts(problem, methods, [part])
        posterior = cast(SampledPosterior, part.posterior)
        thresholds = float(tail_quantile(law, max(p, 2) ** -(1 + u))) * posterior.marginals.value.parameters["lam"][0]

    selected = (selections(posterior, thresholds) & ~layout.constant).mean(axis=0) > 0.5
    posterior = dataclasses.replace(posterior, has_signal=posterior.has_signal | selected.any())
    parts = [part._replace(posterior=posterior, reason="the shrinkage paper's procedure works on posterior draws")]
    added = _add_each(problem, selected)
    return SparseFit(parts, layout, residuals=prepared.residuals(parts), thresholds=thresholds, added=added)
