"""`fit` and `fit_gram`."""

import math
import os
from typing import Any, Literal

from vebjax.api.adaptation import FormSearch, exponent_odds
from vebjax.api.checks import PriorLike, checked_options, checked_spec
from vebjax.api.driver import drive, warn_of_doubts
from vebjax.api.preparation import Prepared, from_rows, from_statistics
from vebjax.methods.base import Method, Options
from vebjax.methods.registry import MethodLike, methods_for
from vebjax.numerics.devices import serial_blas
from vebjax.numerics.precision import precision
from vebjax.priors.base import Fixed
from vebjax.priors.freed import ShiftedSpikeSlab
from vebjax.priors.spec import Bounds, PriorSpec
from vebjax.priors.spike_slab import SpikeSlab
from vebjax.results.fit import Fit

Standardize = bool | Literal["auto"]
_SMALL_DESIGN = 2**20  # entries, up to which XᵀX takes one core a few hundredths of a second


def _speaks_of_units(spec: PriorSpec, bounds: Bounds) -> bool:
    """Whether the user gave numbers in the input's units, or a family that has no scale to take up another unit."""
    return not spec.is_global or bool(bounds) or not any(c.has_units for c in spec.prior.constraints.values())


def _fit_regression(
    prepared: Prepared,
    methods: tuple[Method, ...],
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
    p, adapts = prepared.problem.design.p, not methods[0].is_plugin
    spec = checked_spec(SpikeSlab if prior is None else prior, fixed, bounds, optimizer, p)
    odds = by_spread = exponent_odds(prepared.spread[~prepared.layout.constant], prepared.problem.n)
    if standardize != "auto" or not adapts or _speaks_of_units(spec, bounds):
        odds = {float(standardize != "auto" and standardize): 0.0}

    forms = FormSearch(prepared.spread, odds, may_shift=prior is None and adapts)
    while forms.is_open:
        prepared = prepared.scaled(forms.form.exponent)
        own = checked_spec(ShiftedSpikeSlab, fixed, bounds, optimizer, p) if forms.form.is_shifted else spec
        forms.take(drive(prepared.problem, prepared.places, methods, own, options), prepared.problem.design)

    prepared = prepared.scaled(forms.form.exponent)
    warn_of_doubts(prepared.problem, methods, forms.parts)
    notes = forms.notes()
    if len(odds) == 1 and not forms.form.exponent and max(by_spread, key=by_spread.__getitem__):
        notes.append("The columns differ widely in spread, yet share one prior as given: consider standardize=True.")
    return Fit(forms.parts, prepared.layout, notes, prepared.metadata or {}, prepared.residuals(forms.parts))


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
    checkpoint: str | os.PathLike | None = None,
    dtype: Any = "float64",
) -> Fit:
    """Learn the distribution of the effects in y = Xβ + noise, and their posterior.

    Args:
        X: (n, p) array or DataFrame.
        y: (n,), or (n, R) for R separate problems.
        prior: a class, to search for the global maximum, or an instance to start from. Left out, it is `SpikeSlab`,
            with the slab's centre freed where the data clearly call for it.
        method: "auto", "veb", "debiased", "mean_field", "tap", "gibbs", "moments", "langevin", or a `vb.Langevin`.
        sigma2: the noise variance, a number or (R,), or None to estimate it.
        intercept: fit one, without shrinkage.
        covariates: (n,) or (n, m): further columns to fit without shrinkage.
        standardize: True lets the prior describe unit-variance columns, False the columns as given, and "auto" learns
            which suits the data. `coef` is in the input's units either way.
        fixed: names of an instance's parameters to hold, or True for all.
        bounds: such as {"scale": (0.2, 5)}.
        optimizer: an optax transformation to drive θ, in place of damped Newton.
        sandwich: standard errors that allow for a wrong prior family.
        seed, chains, max_sweeps, progress: for the methods that sample.
        checkpoint: a folder in which a long run of the sampler saves its state. The same call then resumes from there.
        dtype: "float64" or "float32".
    """
    methods = methods_for(method)
    options = checked_options(sandwich, seed, chains, max_sweeps, progress, checkpoint)
    with precision(dtype), serial_blas(math.prod(getattr(X, "shape", ())) <= _SMALL_DESIGN):
        prepared = from_rows(X, y, sigma2, intercept, covariates)
        return _fit_regression(prepared, methods, prior, standardize, fixed, bounds, optimizer, options)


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
    checkpoint: str | os.PathLike | None = None,
    dtype: Any = "float64",
) -> Fit:
    """`fit` from sufficient statistics. There is no intercept: centre X and y first, and pass n − 1 to match `fit`.

    Args:
        XtX: (p, p).
        Xty: (p,), or (p, R) for R separate problems.
        yty: a number, or (R,).
        n: the number of rows.
    The other arguments are those of `fit`.
    """
    methods = methods_for(method)
    options = checked_options(sandwich, seed, chains, max_sweeps, progress, checkpoint)
    with precision(dtype):
        prepared = from_statistics(XtX, Xty, yty, n, sigma2)
        return _fit_regression(prepared, methods, prior, standardize, fixed, bounds, optimizer, options)
