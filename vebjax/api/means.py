"""`fit_normal_means`."""

from typing import Any

import numpy as np

from vebjax.api.adaptation import family_for_means, freed_notes, is_clearly_likelier
from vebjax.api.checks import PriorLike, checked_spec
from vebjax.api.driver import drive, warn_of_doubts
from vebjax.io import validation as check
from vebjax.methods.base import Options
from vebjax.methods.exact import Exact
from vebjax.model.correlations import Correlations
from vebjax.model.problem import NormalMeans
from vebjax.numerics.precision import precision
from vebjax.priors.base import Fixed
from vebjax.priors.spec import Bounds
from vebjax.priors.spike_slab import SpikeSlab
from vebjax.results.fit import Fit
from vebjax.results.layout import Layout

_COPIES = 10  # arrays of the data's size that a fit holds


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

    Args:
        x: (p,), or (p, R) for R separate problems.
        se: a number, (p,) or (p, R).
        prior: left out, it is `SpikeSlab`, with the slab's centre and its dependence on the standard errors freed
            where the data clearly call for it.
    The other arguments are those of `fit`.
    """
    check.aligned(x=x, se=se)
    values, usable, batched = check.responses("x", x, copies=_COPIES)
    errors, (count, p) = check.positive("se", se, (0, 1, 2)).T, values.shape
    if errors.shape not in ((), (p,), values.shape):
        shapes = f"{(p,)} or {(p, count)}" if batched else (p,)
        raise ValueError(f"se must be a number, or have shape {shapes} like x; got {errors.T.shape}")
    names = check.labels(x, "index"), check.labels(x, "columns")
    layout = Layout(
        count, batched, None, np.ones(p), np.zeros(p, bool), *names, correlations=Correlations.independent(p)
    )
    problem, places, notes = NormalMeans.of(values, errors), np.flatnonzero(usable), []
    methods, options = (Exact(),), Options(bool(sandwich))

    with precision(dtype):
        spec = checked_spec(SpikeSlab if prior is None else prior, fixed, bounds, optimizer, p)
        # Quadrature runs in chunks, where a grid holds every component's likelihood.
        components = spec.prior.cost if spec.prior.refined() is None else 0
        check.require_memory(p * (_COPIES + components), f"{p} means under {spec.prior.name}")
        parts = drive(problem, places, methods, spec, options)
        if prior is None and (family := family_for_means(parts, p)) is not SpikeSlab:
            freed = drive(problem, places, methods, checked_spec(family, fixed, bounds, optimizer, p), options)
            if is_clearly_likelier(freed, parts):
                parts, notes = freed, freed_notes(family)
        warn_of_doubts(problem, methods, parts)
    return Fit(parts, layout, notes)
