"""From a user's X and y, or their sufficient statistics, to a batch of regression problems."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from vebjax.api.checks import checked_gram, require_consistent
from vebjax.io import validation as check
from vebjax.model.covariates import Covariates, Span
from vebjax.model.dense import ColumnDesign, GramDesign, MatrixDesign
from vebjax.model.design import Design
from vebjax.model.packed import PackedDesign, packed_if_it_pays, packing_pays
from vebjax.model.packing import PackedMatrix, PackedSource
from vebjax.model.regression import Regression
from vebjax.numerics.precision import Lazy
from vebjax.results.estimates import FitEstimates
from vebjax.results.layout import Layout
from vebjax.results.residuals import Residuals, Responses


class Prepared(NamedTuple):
    problem: Regression
    places: np.ndarray  # of the problems that can be fitted
    layout: Layout
    spread: np.ndarray  # (p,): each column's SD, in the input's units
    responses: Responses | None = None
    metadata: dict[str, Any] | None = None  # for the fit

    def scaled(self, exponent: float) -> Self:
        """For a prior on β·spread^exponent."""
        scale = self.spread**exponent
        problem = self.problem.rescaled(scale / self.layout.scale)
        correlations = problem.design.correlations
        layout = dataclasses.replace(self.layout, scale=scale, exponent=exponent, correlations=correlations)
        return self._replace(problem=problem, layout=layout)

    def residuals(self, parts: list) -> Lazy[Residuals] | None:
        """Of the fit that these sub-batches make up, if there are rows."""
        responses, design, layout = self.responses, self.problem.design, self.layout
        if responses is None or not isinstance(design, ColumnDesign):
            return None

        def compute() -> Residuals:
            coef = np.atleast_2d(FitEstimates(parts, layout).coef)[: len(responses.given)]
            return responses.residuals(layout.family, design.fitted(coef * layout.scale))

        return Lazy(compute)


def _regression(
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


def _spread(deviations: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Each column's SD. A constant column, which without an intercept has an effect, takes its size instead."""
    return np.where(deviations > 1e-12 * np.abs(size), deviations, np.abs(size))


class _Projected(NamedTuple):
    """X with the covariates taken out, its coefficients on them, and each column's spread before that."""

    design: ColumnDesign
    on_X: np.ndarray
    spread: np.ndarray


def _from_numbers(X: np.ndarray, span: Span, is_centred: bool) -> _Projected:
    residual, on_X = span.split(X)
    # Summaries are computed later, so the design must not share memory with an array that the user may change.
    design = MatrixDesign(residual.copy() if residual is X else residual)
    with np.errstate(over="ignore", invalid="ignore"):
        # With the intercept alone taken out, the columns' lengths already give their SDs.
        spread = np.sqrt(design.diagonal / len(X)) if is_centred else _spread(X.std(axis=0), X[0])
    return _Projected(design, on_X, spread)


def _from_codes(X: PackedMatrix, span: Span) -> _Projected:
    design, squares = PackedDesign.of(X, span.basis)
    along = X.coding.step * design.along + X.coding.lowest * span.basis.sum(axis=0)[:, None]
    return _Projected(design, span.root @ along, _spread(np.sqrt(squares / len(X)), X.means))


def from_rows(X: Any, y: Any, sigma2: Any, intercept: bool, covariates: Any) -> Prepared:
    """With the intercept and the covariates projected out."""
    check.aligned(X=X, y=y, covariates=covariates)
    matrix: Any = X if isinstance(X, PackedSource) else packed_if_it_pays(X, may_shift=bool(intercept))
    matrix = check.finite("X", X, (2,), copies=4) if matrix is None else matrix
    given, usable, batched = check.responses("y", y, copies=3)
    n, p = matrix.shape
    check.same_length("y", given.shape[1], "X", n)
    check.require_memory(12 * len(given) * p, f"{len(given)} responses on {p} columns")
    Z = np.ones((n, int(intercept)))
    if covariates is not None:
        extra = check.finite("covariates", covariates, (1, 2))
        check.same_length("covariates", len(extra), "X", n)
        Z = np.column_stack([Z, extra])

    span = Span.of(Z, intercept)
    if isinstance(matrix, PackedSource):  # read only now that the other arguments are known to be sound
        matrix = X.packed()
        columns, metadata = X.names, X.metadata(matrix)
    else:
        columns, metadata = check.labels(X, "columns"), {}
    if isinstance(matrix, PackedMatrix) and packing_pays(n, p):
        design, on_X, spread = _from_codes(matrix, span)
    else:
        design, on_X, spread = _from_numbers(matrix[:], span, is_centred=intercept and covariates is None)
    Y, on_y = (each.T for each in span.split(given.T))
    with np.errstate(over="ignore", invalid="ignore"):
        xty, yty = design.cross(Y), np.einsum("ri,ri->r", Y, Y)
    problem, places = _regression(design, xty, yty, n - span.root.shape[1], sigma2, usable)

    names = columns, check.labels(y, "columns"), check.labels(covariates, "columns")
    removed = Covariates(on_y, on_X, span.root)
    layout = Layout(len(Y), batched, n, np.ones(p), design.diagonal == 0, *names, bool(intercept), removed)
    return Prepared(
        problem, places, layout, np.where(layout.constant, 1, spread), Responses.first_of(given, Y), metadata
    )


def from_statistics(XtX: Any, Xty: Any, yty: Any, n: float, sigma2: Any) -> Prepared:
    check.aligned(XtX=XtX, Xty=Xty)
    design, n = GramDesign(checked_gram("XtX", XtX)), float(check.positive("n", n, (0,)))
    xty, usable, batched = check.responses("Xty", Xty, copies=12)
    check.same_length("Xty", xty.shape[1], "XtX", design.p)
    squares = (check.numeric if batched else check.positive)("yty", yty, (0, 1)).reshape(-1)
    check.same_length("yty", len(squares), "Xty", len(xty), "responses")
    require_consistent(design, xty, squares if sigma2 is None else None)

    constant = design.diagonal == 0
    problem, places = _regression(design, xty * ~constant, squares.copy(), n, sigma2, usable)
    names = check.labels(XtX, "columns") or check.labels(Xty, "index"), check.labels(Xty, "columns")
    layout = Layout(len(xty), batched, n, np.ones(design.p), constant, *names)
    return Prepared(problem, places, layout, np.where(constant, 1, np.sqrt(design.diagonal / n)))
