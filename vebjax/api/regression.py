"""`fit`, `fit_gram` and `fit_normal_means`."""

import dataclasses
import functools
import math
import numbers
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from vebjax.api.adaptation import Form, adaptation_notes, exponent_odds, family_for_means, fit_best_form
from vebjax.api.refinement import fit_checked
from vebjax.io import validation as check
from vebjax.methods.base import Options
from vebjax.methods.exact import fit_independent
from vebjax.methods.registry import MethodLike, Part, check_method, is_as_published, run_method
from vebjax.model.correlations import Correlations
from vebjax.model.design import Design, GramDesign, MatrixDesign
from vebjax.model.regression import Regression, project_out
from vebjax.numerics.devices import serial_blas
from vebjax.numerics.precision import Lazy, precision
from vebjax.priors.base import Fixed, Prior
from vebjax.priors.freed import ShiftedSpikeSlab
from vebjax.priors.spec import Bounds, PriorSpec
from vebjax.priors.spike_slab import SpikeSlab
from vebjax.results.fit import Fit, Layout
from vebjax.results.misfit import Responses

PriorLike = Prior | type[Prior]
Standardize = bool | Literal["auto"]
_SMALL_DESIGN = 2**20  # entries, up to which XᵀX takes one core a few hundredths of a second


def checked_spec(prior: PriorLike, fixed: Fixed, bounds: Bounds, optimizer: Any, p: int) -> PriorSpec:
    spec = PriorSpec.of(prior, fixed, bounds, optimizer)
    if not spec.is_global:
        spec.prior.validate()
    if spec.prior.coefficients:
        check.same_length("features", spec.prior.coefficients, "the problem", p, "coefficients")
    for name, (low, high) in spec.bounds.items():
        constraint = spec.prior.constraints[name]
        if not np.all(np.maximum(low, constraint.low) <= np.minimum(high, constraint.high)):
            raise ValueError(f"bounds for {name} leave no allowed value: got ({low}, {high})")
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), spec)


def checked_options(sandwich: bool, seed: int, chains: int, max_sweeps: int | None, progress: bool | None) -> Options:
    for name, value, least in (("seed", seed, 0), ("chains", chains, 2), ("max_sweeps", max_sweeps or 20, 20)):
        if not isinstance(value, numbers.Integral) or value < least:
            raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}")
    return Options(bool(sandwich), int(seed), int(chains), max_sweeps, progress)


def finish(parts: list[Part], layout: Layout, kind: type[Fit] = Fit, **extras: Any) -> Any:
    result = kind(parts, layout, **extras)
    if failed := sum(int(np.sum(~fit.converged & (places >= 0))) for places, fit in parts):
        which = f"{failed} of {layout.count} fits" if layout.batched else "the fit"
        sampled = any(fit.draws is not None for _, fit in parts)
        remedy = "raise max_sweeps" if sampled else "try method='auto', another start or tighter bounds"
        check.warn(f"{which} did not converge (see fit.converged): {remedy}", check.ConvergenceWarning)
    return result


def regression(
    design: Design, xty: np.ndarray, yty: np.ndarray, n: float, sigma2: Any, usable: np.ndarray
) -> tuple[Regression, np.ndarray]:
    """The problems, and the places of those that can be fitted."""
    if n < 2:
        raise ValueError(f"a fit needs at least 2 observations beyond the intercept and covariates, but has {n:g}")
    if not (np.isfinite(design.diagonal).all() and design.diagonal.any()):
        raise ValueError("every column of X is constant or explained by the covariates, or X overflows when squared")
    if sigma2 is not None:
        sigma2 = check.positive("sigma2", sigma2, (0, 1))
        if sigma2.ndim:
            check.same_length("sigma2", len(sigma2), "the batch", len(yty), "entries")
        sigma2 = np.broadcast_to(sigma2, yty.shape)
    flat = usable & ~(np.isfinite(yty) & (yty > 0))
    if flat.any():
        cause = "is constant, explained by the covariates, or overflows when squared"
        if not (usable & ~flat).any():
            raise ValueError(f"y {cause}")
        check.warn(f"response {np.argmax(flat)} {cause}: {flat.sum()} such are flagged as not converged")
    return Regression(design, xty, yty, n, sigma2, np.zeros(len(yty), int)), np.flatnonzero(usable & ~flat)


def fit_regression(
    problem: Regression,
    places: np.ndarray,
    method: MethodLike,
    spec: PriorSpec,
    options: Options,
    check_regime: bool = True,
) -> list[Part]:
    def fitter(spec: PriorSpec, places: np.ndarray) -> list[Part]:
        return run_method(
            method, problem if len(places) == len(problem) else problem[places], spec, options, check_regime
        )

    return fit_checked(fitter, spec, places)


class Prepared(NamedTuple):
    """Problems in the input's units, the places of those that can be fitted, and each column's SD."""

    problem: Regression
    places: np.ndarray
    layout: Layout
    spread: np.ndarray
    responses: Responses | None = None

    def scaled(self, exponent: float) -> "Prepared":
        """For a prior on β·spread^exponent."""
        scale = self.spread**exponent
        problem = self.problem.rescaled(scale / self.layout.scale)
        layout = dataclasses.replace(
            self.layout, scale=scale, exponent=exponent, correlations=problem.design.correlations
        )
        return self._replace(problem=problem, layout=layout)

    def finished(self, parts: list[Part], kind: type[Fit] = Fit, **extras: Any) -> Any:
        result = finish(parts, self.layout, kind, **extras)
        if (responses := self.responses) is not None:
            X = self.problem.design.X  # type: ignore[attr-defined]
            result.residuals = Lazy(lambda: responses.residuals(X, np.atleast_2d(result.coef) * self.layout.scale))
        return result


def _spread(X: np.ndarray) -> np.ndarray:
    """Each column's SD. A constant column, which without an intercept has an effect, takes its size instead."""
    with np.errstate(over="ignore", invalid="ignore"):
        spread, size = X.std(axis=0), np.abs(X[0])
    return np.where(spread > 1e-12 * size, spread, np.where(size > 0, size, 1))


def prepare(X: Any, y: Any, sigma2: Any, intercept: bool, covariates: Any) -> Prepared:
    check.aligned(X=X, y=y, covariates=covariates)
    matrix = check.finite("X", X, (2,), copies=4)
    given, usable, batched = check.responses("y", y, copies=3)
    n, p = matrix.shape
    check.same_length("y", given.shape[1], "X", n)
    check.require_memory(12 * len(given) * p, f"{len(given)} responses on {p} columns")
    Z = np.ones((n, int(intercept)))
    if covariates is not None:
        extra = check.finite("covariates", covariates, (1, 2))
        check.same_length("covariates", len(extra), "X", n)
        Z = np.column_stack([Z, extra])
    residual, Y, removed = project_out(Z, matrix, given, intercept)
    # Summaries are computed later, so the design must not share memory with an array that the user may change.
    design = MatrixDesign(residual.copy() if residual is matrix else residual)
    with np.errstate(over="ignore", invalid="ignore"):
        problem, places = regression(
            design, Y @ design.X, np.einsum("ri,ri->r", Y, Y), n - removed.root.shape[1], sigma2, usable
        )
    names = check.labels(X, "columns"), check.labels(y, "columns"), check.labels(covariates, "columns")
    layout = Layout(len(Y), batched, n, np.ones(p), design.diagonal == 0, *names, bool(intercept), removed)
    # With the intercept alone taken out, the columns' lengths already give their SDs.
    spread = np.sqrt(design.diagonal / n) if intercept and covariates is None else _spread(matrix)
    return Prepared(problem, places, layout, np.where(layout.constant, 1, spread), Responses.of(given, Y))


def _speaks_of_units(spec: PriorSpec, bounds: Bounds) -> bool:
    """Whether the user gave numbers in the input's units, or a family that has no scale to take up another unit."""
    return not spec.is_global or bool(bounds) or not any(c.has_units for c in spec.prior.constraints.values())


def fit_prepared(
    prepared: Prepared,
    method: MethodLike,
    prior: PriorLike | None,
    standardize: Standardize,
    fixed: Fixed,
    bounds: Bounds,
    optimizer: Any,
    options: Options,
) -> Fit:
    """Fit, and fit again if the data clearly call for another form of what the user left open."""
    if standardize not in ("auto", True, False):
        raise ValueError(f"standardize must be 'auto', True or False, got {standardize!r}")
    p, adapts = prepared.problem.design.p, not is_as_published(method)
    spec = checked_spec(SpikeSlab if prior is None else prior, fixed, bounds, optimizer, p)
    if standardize == "auto" and adapts and not _speaks_of_units(spec, bounds):
        odds = exponent_odds(prepared.spread[~prepared.layout.constant], prepared.problem.n)
    else:
        odds = {float(standardize != "auto" and standardize): 0.0}
    scaled = functools.lru_cache(maxsize=1)(prepared.scaled)

    def fit_form(form: Form) -> list[Part]:
        own = checked_spec(ShiftedSpikeSlab, fixed, bounds, optimizer, p) if form.is_shifted else spec
        return fit_regression(scaled(form.exponent).problem, prepared.places, method, own, options)

    form, parts = fit_best_form(fit_form, prepared.spread, odds, may_shift=prior is None and adapts)
    notes = adaptation_notes(["mean"] * form.is_shifted, form.exponent, was_learned=len(odds) > 1)
    return scaled(form.exponent).finished(parts, notes=notes)


def fit(
    X: Any,
    y: Any,
    prior: PriorLike | None = None,
    *,
    method: MethodLike = "auto",
    sigma2: Any = None,
    intercept: bool = True,
    covariates: Any = None,
    standardize: Standardize = "auto",
    fixed: Fixed = (),
    bounds: Bounds = None,
    optimizer: Any = None,
    sandwich: bool = False,
    seed: int = 0,
    chains: int = 4,
    max_sweeps: int | None = None,
    progress: bool | None = None,
    dtype: Any = "float64",
) -> Fit:
    """Learn the distribution of the effects in y = Xβ + noise, and their posterior.

    Args:
        X: (n, p) array or DataFrame.
        y: (n,), or (n, R) for R separate problems.
        prior: a class, to search for the global maximum, or an instance to start from. Left out, it is
            `SpikeSlab`, with the slab's centre freed where the data clearly call for it.
        method: "auto", "veb", "debiased", "mean_field", "tap", "gibbs", "moments" or "langevin".
        sigma2: the noise variance, or None to estimate it.
        intercept, covariates: effects that are fitted without shrinkage.
        standardize: True lets the prior describe unit-variance columns, False the columns as given, and "auto" learns
            which suits the data. `coef` is in the input's units either way.
        fixed: names of an instance's parameters to hold, or True for all.
        bounds: such as {"scale": (0.2, 5)}.
        optimizer: an optax transformation to drive θ, in place of damped Newton.
        sandwich: standard errors that allow for a wrong prior family.
        seed, chains, max_sweeps, progress: for the methods that sample.
        dtype: "float64" or "float32".
    """
    check_method(method)
    options = checked_options(sandwich, seed, chains, max_sweeps, progress)
    with precision(dtype), serial_blas(math.prod(getattr(X, "shape", ())) <= _SMALL_DESIGN):
        prepared = prepare(X, y, sigma2, intercept, covariates)
        return fit_prepared(prepared, method, prior, standardize, fixed, bounds, optimizer, options)


def checked_gram(name: str, values: Any) -> np.ndarray:
    gram = check.finite(name, values, (2,), copies=4)
    if gram.shape[0] != gram.shape[1]:
        raise ValueError(f"{name} must be square, but has shape {gram.shape}")
    if (np.diagonal(gram) < 0).any():
        raise ValueError(f"{name} has a negative diagonal entry at position {np.argmax(np.diagonal(gram) < 0)}")
    sizes = np.sqrt(np.diagonal(gram))
    if (lopsided := np.abs(gram - gram.T) > 1e-5 * sizes * sizes[:, None]).any():
        raise ValueError(
            f"{name} must be symmetric, but {check.describe_first(name, gram, lopsided)}, unlike its mirror"
        )
    return (gram + gram.T) / 2


def _require_consistent(gram: np.ndarray, xty: np.ndarray, yty: np.ndarray | None) -> None:
    """Statistics that no data could give let the likelihood grow without bound. `yty` matters if σ² is unknown."""
    from scipy.linalg import LinAlgError, cholesky, solve_triangular

    scale = GramDesign(gram).inverse_norms
    try:
        factor = cholesky(gram * scale * scale[:, None] + 1e-4 * np.eye(len(gram)), lower=True, check_finite=False)
    except LinAlgError:
        raise ValueError("XtX is not positive semi-definite; for LD from an outside panel use vb.fit_summary") from None
    if yty is None:
        return
    explained = np.sum(solve_triangular(factor, (xty * scale).T, lower=True, check_finite=False) ** 2, axis=0)
    if (over := (explained > 1.001 * yty) & (yty > 0)).any():
        r = np.argmax(over)
        raise ValueError(f"XtX and Xty explain a sum of squares of {explained[r]:.6g}, more than yty = {yty[r]:.6g}")


def fit_gram(
    XtX: Any,
    Xty: Any,
    yty: Any,
    n: float,
    prior: PriorLike | None = None,
    *,
    method: MethodLike = "auto",
    sigma2: Any = None,
    standardize: Standardize = "auto",
    fixed: Fixed = (),
    bounds: Bounds = None,
    optimizer: Any = None,
    sandwich: bool = False,
    seed: int = 0,
    chains: int = 4,
    max_sweeps: int | None = None,
    progress: bool | None = None,
    dtype: Any = "float64",
) -> Fit:
    """`fit` from sufficient statistics. `Xty` is (p,) or (p, R), and `yty` a number or (R,).

    There is no intercept: centre X and y first, and pass n − 1 to match `fit` exactly.
    """
    check_method(method)
    options = checked_options(sandwich, seed, chains, max_sweeps, progress)
    check.aligned(XtX=XtX, Xty=Xty)
    gram, n = checked_gram("XtX", XtX), float(check.positive("n", n, (0,)))
    xty, usable, batched = check.responses("Xty", Xty, copies=12)
    check.same_length("Xty", xty.shape[1], "XtX", len(gram))
    squares = (check.numeric if batched else check.positive)("yty", yty, (0, 1)).reshape(-1)
    check.same_length("yty", len(squares), "Xty", len(xty), "responses")
    _require_consistent(gram, xty, squares if sigma2 is None else None)
    constant = np.diagonal(gram) == 0
    problem, places = regression(GramDesign(gram), xty * ~constant, squares.copy(), n, sigma2, usable)
    names = check.labels(XtX, "columns") or check.labels(Xty, "index"), check.labels(Xty, "columns")
    layout = Layout(len(xty), batched, n, np.ones(len(gram)), constant, *names)
    prepared = Prepared(problem, places, layout, np.where(constant, 1, np.sqrt(np.diagonal(gram) / n)))
    with precision(dtype):
        return fit_prepared(prepared, method, prior, standardize, fixed, bounds, optimizer, options)


def fit_normal_means(
    x: Any,
    se: Any,
    prior: PriorLike | None = None,
    *,
    fixed: Fixed = (),
    bounds: Bounds = None,
    optimizer: Any = None,
    sandwich: bool = False,
    dtype: Any = "float64",
) -> Fit:
    """Learn the distribution of β from independent xᵢ ~ N(βᵢ, seᵢ²). The likelihood is exact.

    `x` is (p,) or (p, R), and `se` a number, (p,) or (p, R). With `prior` left out, the slab's centre and its
    dependence on the standard errors are freed where the data clearly call for it.
    The other arguments are those of `fit`.
    """
    check.aligned(x=x, se=se)
    values, usable, batched = check.responses("x", x, copies=10)
    errors, (count, p) = check.positive("se", se, (0, 1, 2)).T, values.shape
    if errors.shape not in ((), (p,), values.shape):
        raise ValueError(
            f"se must be a number, or have shape {(p,)}{f' or {(p, count)}' if batched else ''} "
            f"like x; got {errors.T.shape}"
        )
    d = np.broadcast_to(errors**-2, values.shape)
    with np.errstate(over="ignore", invalid="ignore"):
        t = np.multiply(values, d, order="C")
        null = -np.einsum("rj,rj->r", t, values) / 2 - np.sum(
            np.log(np.sqrt(2 * np.pi) * errors) + np.zeros(p), axis=-1
        )

    def fitter(spec: PriorSpec, places: np.ndarray) -> list[Part]:
        some = slice(None) if len(places) == count else places
        return [(np.arange(len(places)), fit_independent(spec, t[some], d[some], null[some], Options(bool(sandwich))))]

    layout = Layout(
        count,
        batched,
        None,
        np.ones(p),
        np.zeros(p, bool),
        check.labels(x, "index"),
        check.labels(x, "columns"),
        correlations=Correlations.independent(p),
    )
    with precision(dtype):
        spec = checked_spec(SpikeSlab if prior is None else prior, fixed, bounds, optimizer, p)
        check.require_memory(
            p * (10 + (spec.prior.cost if spec.prior.refined() is None else 0)),
            f"{p} means under {spec.prior.name}",
        )
        parts = fit_checked(fitter, spec, np.flatnonzero(usable))
        if prior is None and (family := family_for_means(parts)) is not SpikeSlab:
            spec = checked_spec(family, fixed, bounds, optimizer, p)
            parts = fit_checked(fitter, spec, np.flatnonzero(usable))
        return finish(parts, layout, notes=adaptation_notes(spec.free if prior is None else ()))
