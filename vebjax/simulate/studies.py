"""Cross priors, sizes and methods, and tabulate the errors of θ̂ and the coverage of intervals."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from vebjax.api.checks import PriorLike, checked_spec
from vebjax.api.driver import drive
from vebjax.io import validation as check
from vebjax.io.checkpoints import fingerprint
from vebjax.io.progress import progress_bar
from vebjax.methods.base import Method, Options
from vebjax.methods.registry import MethodLike, methods_for
from vebjax.model.regression import Regression
from vebjax.numerics.devices import chunk_size
from vebjax.numerics.precision import precision
from vebjax.priors.base import Fixed, Prior
from vebjax.priors.spec import Bounds, PriorSpec
from vebjax.results.fit import Fit
from vebjax.results.layout import Layout
from vebjax.results.report import entry_labels
from vebjax.simulate.bookkeeping import Columns, remembered, stopwatch
from vebjax.simulate.designs import Matrix, as_design
from vebjax.simulate.replications import as_fitted_design, design_factor, draw

_CELL = ["prior", "n", "p", "method"]
_CHUNK_NUMBERS = 2**21


@dataclasses.dataclass(frozen=True)
class Case:
    """The law of the coefficients, and how to fit it. By default the fit starts at the truth."""

    truth: Prior
    fit: PriorLike | None = None
    fixed: Fixed = ()
    bounds: Bounds = None
    sandwich: bool = False


@dataclasses.dataclass(repr=False)
class Study:
    """`table` has a row for each cell and quantity; `replications` has every replication, failed ones included."""

    table: pd.DataFrame
    replications: pd.DataFrame

    def __repr__(self) -> str:
        return self.table.to_string(index=False, float_format="{:.4g}".format)

    def _repr_html_(self) -> str:
        return self.table.to_html(index=False, float_format="{:.4g}".format)


def _directions(p: int) -> dict[str, np.ndarray]:
    """The paper's two projections."""
    return {"average": np.full(p, p**-0.5), "contrast": np.where(np.arange(p) < p // 2, 1, -1) / np.sqrt(p)}


def _truths(case: Case, spec: PriorSpec) -> dict[str, np.ndarray]:
    """The true value of each free parameter, or NaN where the fitted family is not the true one."""
    is_same = type(case.truth) is type(spec.prior) and case.truth.name == spec.prior.name
    like = {name: np.shape(getattr(spec.prior, name)) for name in spec.free}
    return {
        name: np.asarray(getattr(case.truth, name), float)
        if is_same and np.shape(getattr(case.truth, name)) == shape
        else np.full(shape, np.nan)
        for name, shape in like.items()
    }


def _measure(
    problem: Regression,
    beta: np.ndarray,
    method: MethodLike,
    case: Case,
    spec: PriorSpec,
    measures: Sequence[str],
    level: float,
    seed: int,
) -> Columns:
    count, p = beta.shape
    parts = drive(problem, np.arange(count), methods_for(method), spec, Options(case.sandwich, seed, progress=False))
    fit = Fit(parts, Layout(count, True, problem.n, np.ones(p), problem.design.diagonal == 0))
    columns = {"replication": problem.streams, "converged": fit.converged}
    intervals = fit.conf_int(level) if "theta" in measures else {}
    for name, truth in _truths(case, spec).items():
        estimates = getattr(fit.prior, name).reshape(count, -1)
        for k, label in enumerate(entry_labels(name, truth)):
            columns[label] = estimates[:, k]
            if intervals:
                columns[f"{label}_low"], columns[f"{label}_high"] = (
                    end.reshape(count, -1)[:, k] for end in intervals[name]
                )
    if "coef" in measures:
        columns["coef_mse"] = np.mean((fit.coef - beta) ** 2, axis=1)
    for name, q in _directions(p).items():
        if name in measures:
            columns[name], columns[f"{name}_truth"] = fit.coef @ q, beta @ q
            columns[f"{name}_low"], columns[f"{name}_high"] = fit.interval(q, level)
    return columns


def _summarize(results: pd.DataFrame, truths: dict[str, Any]) -> list[dict]:
    """Means over the converged replications, each with its Monte Carlo standard error."""
    good, table = results[results["converged"]], []
    for quantity, truth in truths.items():
        if quantity == "coef":
            samples = {"mse": good["coef_mse"]}
        else:
            target = good.get(f"{quantity}_truth", truth)
            samples = {"mean": good[quantity], "bias": good[quantity] - target, "mse": (good[quantity] - target) ** 2}
            if f"{quantity}_low" in good:
                low, high = good[f"{quantity}_low"], good[f"{quantity}_high"]
                samples |= {
                    "coverage": ((low <= target) & (target <= high)).where(samples["bias"].notna()).astype(float),
                    "width": high - low,
                }
        row = {"quantity": quantity, "truth": truth}
        with np.errstate(invalid="ignore"):
            for name, values in samples.items():
                row |= {name: values.mean()} if name == "mean" else {name: values.mean(), f"{name}_se": values.sem()}
        table.append(row | {"replications": len(results), "failed": len(results) - len(good)})
    return table


def study(
    priors: Prior | Case | Sequence[Prior | Case] | Mapping[str, Prior | Case],
    sizes: Sequence[tuple[int, int]] | None = None,
    methods: MethodLike | Sequence[MethodLike] = "veb",
    *,
    replications: int = 400,
    design: Any = None,
    redraw: bool = False,
    sigma2: float = 1.0,
    known_sigma2: bool = True,
    measures: Sequence[str] = (),
    level: float = 0.9,
    seed: int = 0,
    chunk: int | None = None,
    checkpoint: str | os.PathLike | None = None,
    progress: bool | None = None,
    dtype: Any = "float64",
) -> Study:
    """Simulate and fit every combination. Methods see the same data, and results do not depend on `chunk`.

    Args:
        priors: true priors or `Case`s, in a list or by name.
        sizes: pairs (n, p). With a matrix as the design, its shape.
        methods: by name, as in `vb.fit`.
        replications: of each combination.
        design: `Gaussian()` (the default), `Rademacher()`, `Autoregressive(rho)`, or a matrix.
        redraw: a new design for each replication, in place of one for all.
        sigma2, known_sigma2: the noise variance, and whether the fits are told it.
        level: of the intervals.
        measures: beyond the error of θ̂: "theta" for its intervals, "average" and "contrast" for those of the paper's
            projections of β, and "coef" for the error of the posterior mean.
        chunk: how many replications to fit at once.
        checkpoint: a folder for finished chunks. A study that was killed picks up from it.
    """
    if not isinstance(priors, Mapping):
        listed = [priors] if isinstance(priors, Prior | Case) else priors
        priors = {repr(getattr(prior, "truth", prior)): prior for prior in listed}
        if len(priors) < len(listed):
            raise ValueError("two cases have the same true prior: pass a dict, to name them")
    cases = {name: prior if isinstance(prior, Case) else Case(prior) for name, prior in priors.items()}
    methods, design = [methods] if isinstance(methods, str | Method) else list(methods), as_design(design)
    if sizes is None and not isinstance(design, Matrix):
        raise ValueError("sizes must list pairs (n, p)")
    sizes = [design.X.shape] if sizes is None else [(int(n), int(p)) for n, p in np.reshape(sizes, (-1, 2))]  # type: ignore[attr-defined]
    if unknown := set(measures) - {"theta", "average", "contrast", "coef"}:
        raise ValueError(f"unknown measure {unknown.pop()!r}: choose from theta, average, contrast and coef")
    for name, value in (("replications", replications), ("sigma2", sigma2), ("sizes", sizes), ("chunk", chunk or 1)):
        check.positive(name, value, (0, 2))
    for method in methods:
        methods_for(method)
    for case in cases.values():
        case.truth.validate()
    level = check.probability("level", level)

    @functools.lru_cache(maxsize=1)
    def drawn_design(n: int, p: int, number: int | None) -> tuple[np.ndarray, Any]:
        factor = design_factor(design, n, p, seed, number)
        return factor, as_fitted_design(factor)

    def run(case: Case, spec: PriorSpec, n: int, p: int, method: MethodLike, numbers: np.ndarray) -> Columns:
        pieces = []
        for group in numbers[:, None] if redraw else [numbers]:
            problem, beta = draw(
                case.truth, *drawn_design(n, p, int(group[0]) if redraw else None), n, sigma2, seed, group
            )
            problem = problem if known_sigma2 else dataclasses.replace(problem, sigma2=None)
            pieces.append(_measure(problem, beta, method, case, spec, measures, level, seed))
        return jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)

    table, frames = [], []
    cells = list(itertools.product(sizes, cases.items(), methods))
    with (
        precision(dtype),
        progress_bar(progress, total=len(cells) * replications, unit=" fits") as bar,
    ):
        for (n, p), (name, case), method in cells:
            spec = checked_spec(case.fit or case.truth, case.fixed, case.bounds, None, p)
            size = chunk or (
                256 if redraw or method in ("gibbs", "auto") else max(chunk_size(_CHUNK_NUMBERS) // p // 512 * 512, 64)
            )
            names = case.truth.name, spec.prior.name, spec.fixed, spec.is_global, case.sandwich
            model = case.truth, spec, getattr(design, "X", design), n, p, method, redraw, sigma2, known_sigma2
            key, chunks = fingerprint(names, np.dtype(dtype).name, model, sorted(measures), level, seed), []
            with stopwatch() as times:
                for first in range(0, replications, size):
                    numbers = np.arange(first, min(first + size, replications))
                    compute = functools.partial(run, case, spec, n, p, method, numbers)
                    chunks.append(pd.DataFrame(remembered(checkpoint, f"{key}-{first}-{numbers[-1]}", compute)))
                    bar.update(len(numbers))
            cell, results = (
                dict(zip(_CELL, (name, n, p, str(method)), strict=True)),
                pd.concat(chunks, ignore_index=True),
            )
            truths = {
                label: value.flat[k]
                for parameter, value in _truths(case, spec).items()
                for k, label in enumerate(entry_labels(parameter, value))
            }
            truths |= {measure: np.nan for measure in measures if measure != "theta"}
            table += [cell | row | times for row in _summarize(results, truths)]
            frames.append(results.assign(**cell))
    every = pd.concat(frames, ignore_index=True)
    first_columns = [*_CELL, "replication", "converged"]
    last_columns = ["replications", "failed", "compile_seconds", "run_seconds"]
    summary = pd.DataFrame(table)
    return Study(
        summary.reindex(columns=[*(c for c in summary if c not in last_columns), *last_columns]),
        every[[*first_columns, *(c for c in every if c not in first_columns)]],
    )
