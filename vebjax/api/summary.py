"""`fit_summary`: marginal effects and LD in place of X and y."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from vebjax.api.checks import PriorLike, checked_options, checked_spec
from vebjax.api.driver import warn_of_doubts
from vebjax.api.enrichment import Annotations, Tailoring, Units
from vebjax.api.heritability import confounded_directions, score_correlation, why_undetermined
from vebjax.io import validation as check
from vebjax.io.progress import progress_bar
from vebjax.methods.base import Method, Options
from vebjax.methods.registry import MethodLike, methods_for
from vebjax.model.packed_ld import PackedLD, checked_blocks
from vebjax.model.regression import Regression
from vebjax.model.summary_statistics import REGION, SummaryStatistics
from vebjax.numerics.precision import Lazy, precision
from vebjax.priors.base import Fixed
from vebjax.priors.spec import Bounds, PriorSpec
from vebjax.priors.spike_slab import SpikeSlab
from vebjax.results.inference import FitInference
from vebjax.results.layout import Layout
from vebjax.results.summary_fit import SummaryFit

Standardize = bool | Literal["auto"]
_FEWEST_FOR_EXPONENT = 1000  # variants: fewer hold too few effects to show it, and the test would only cost time
_ALL_VARIANCE = 0.99  # not 1, since some methods clip their draws of the share explained there
_NAMED = 10  # variants that a note lists


def _units_note(exponent: float, was_moved: bool) -> str:
    if was_moved:
        return (
            "The dependence on allele frequency was learned: the prior is on each effect times its genotype's SD to "
            f"the power {exponent:.2f}, where 0 is per allele and 1 per standardised genotype."
        )
    return f"The prior is on effects per {'standardised genotype' if exponent else 'allele'}."


def _ld_notes(statistics: SummaryStatistics, names: Sequence) -> list[str]:
    notes, shrinkage = [], statistics.shrinkage
    if changed := np.count_nonzero(shrinkage):
        cause = "comes from an outside panel" if statistics.ld_n else "is not exactly that of these statistics"
        notes.append(
            f"The LD {cause}, so {changed} of {len(shrinkage)} blocks were regularised: shrunk towards the identity by "
            f"{np.median(shrinkage[shrinkage > 0]):.2g} (median; at most {shrinkage.max():.2g}), with the noise "
            f"variance raised by at most {statistics.inflation.max():.3g} times."
        )
    if rank := len(statistics.ld.signs):
        notes.append(f"The panel shows LD across blocks, as relatives or structure give: {rank} directions are kept.")
    if statistics.own_noise.any():
        low, high = statistics.sizes.min() + 1, statistics.sizes.max() + 1
        notes.append(f"Sample sizes run from {low:.0f} to {high:.0f}, and each variant's own is allowed for.")
    if (aside := np.flatnonzero(~statistics.kept)).size:
        listed = ", ".join(str(names[j]) for j in aside[:_NAMED]) + ", ..." * (len(aside) > _NAMED)
        notes.append(
            f"Set aside, as their z-scores contradict the LD (is an allele flipped?): {len(aside)} variants: {listed}."
        )
    return notes


def _checked_statistics(beta: Any, se: Any, n: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    effects = check.finite("beta", beta, (1,))
    errors, sizes = check.positive("se", 1.0 if se is None else se, (0, 1)), check.positive("n", n, (0, 1))
    for name, values in (("se", errors), ("n", sizes)):
        if values.ndim:
            check.same_length(name, len(values), "beta", len(effects), "entries")
    if (sizes <= 2).any():
        raise ValueError(f"n must be more than 2, but {check.describe_first('n', sizes, sizes <= 2)}")
    return effects, errors, sizes


def _checked_ld(ld: Any, p: int, progress: bool | None) -> PackedLD:
    if not isinstance(ld, PackedLD):
        is_one_matrix = hasattr(ld, "iloc") or (len(ld) and np.ndim(ld[0]) == 1)
        blocks = [ld] if is_one_matrix else ld
        each = progress_bar(progress, checked_blocks(blocks, "ld"), total=len(blocks), desc="reading the LD")
        ld = PackedLD.of(each, np.float64 if p <= REGION else np.int16)
    check.same_length("ld", ld.p, "beta", p, "variants")
    return ld


def _checked_annotations(annotations: Any, names: list | None, p: int) -> Annotations:
    """A table's rows are found by name, if the variants have names."""
    if annotations is None:
        return Annotations([], np.zeros((p, 0)))
    table = annotations.to_frame() if hasattr(annotations, "to_frame") else annotations
    if names is not None and check.labels(table, "index") not in (None, names):
        if not table.index.is_unique:
            raise ValueError(f"annotations has several rows named {table.index[table.index.duplicated()][0]!r}")
        if (is_absent := (places := table.index.get_indexer(names)) < 0).any():
            raise ValueError(
                f"annotations lacks {is_absent.sum()} variants, the first being {names[is_absent.argmax()]!r}"
            )
        table = table.iloc[places]
    values = check.finite("annotations", table, (1, 2), copies=4)
    check.same_length("annotations", len(values), "beta", p, "variants")
    values = values.reshape(p, -1)
    labels = check.labels(table, "columns") or list(range(values.shape[1]))
    if (is_constant := np.ptp(values, axis=0) == 0).any():
        raise ValueError(f"the annotation {labels[is_constant.argmax()]!r} is the same for every variant: leave it out")
    return Annotations(labels, values)


def _units(
    standardize: Standardize | Units, spec: PriorSpec, bounds: Bounds, method: Method, spread: np.ndarray
) -> Units:
    if not isinstance(standardize, Units) and standardize not in ("auto", True, False):
        raise ValueError(f"standardize must be 'auto', True or False, got {standardize!r}")
    if not isinstance(standardize, Units):
        standardize = Units(0.0, True) if standardize == "auto" else Units(float(standardize), False)
    is_open = (
        spec.is_global
        and not bounds
        and any(c.has_units for c in spec.prior.constraints.values())
        and not method.is_plugin
    )
    can_show = len(spread) >= _FEWEST_FOR_EXPONENT and np.ptp(spread) > 0
    return standardize._replace(is_learned=bool(standardize.is_learned and is_open and can_show))


class _Fitted(NamedTuple):
    statistics: SummaryStatistics
    problem: Regression
    tailoring: Tailoring
    results: FitInference
    heritability: float  # infinite where it would leave no noise


def _fitted(
    statistics: SummaryStatistics,
    noise: np.ndarray | None,
    tailoring: Tailoring,
    methods: Sequence[Method],
    options: Options,
    names: list | None,
) -> _Fitted:
    if noise is None and not statistics.could_be_in_sample:
        noise = np.ones(1)
    problem = statistics.regression(noise)
    parts, scale = tailoring.fit(problem, methods, options), tailoring.scale
    layout = Layout(
        1, False, statistics.total + 1, scale, ~statistics.kept, names, correlations=statistics.correlations
    )
    results = FitInference(parts, layout)
    estimate = results.variance_explained().estimate
    is_impossible = noise is not None and estimate > _ALL_VARIANCE
    return _Fitted(statistics, problem.rescaled(scale), tailoring, results, np.inf if is_impossible else estimate)


def _reported(fitted: _Fitted, has_units: bool) -> SummaryFit:
    """Without units, the effects were z-scores."""
    statistics, problem, tailoring, results, heritability = fitted
    undetermined, population = why_undetermined(statistics, heritability), statistics.population
    notes = [
        _units_note(tailoring.exponent if has_units else 1.0, tailoring.exponent != tailoring.units.exponent),
        "The noise variance is a share of the trait's" + ("." if problem.sigma2 is None else ", and is held fixed."),
        *_ld_notes(statistics, results.names or range(statistics.ld.p)),
    ]
    if undetermined:
        notes.append(f"Heritability is undetermined, and withheld: {undetermined}.")
    if statistics.removed or heritability > 1:  # which cast doubt on the weights too
        check.warn(notes[-1])
    if results.converged and not tailoring.has_settled:
        notes.append("The prior's dependence on annotations and frequency did not settle: treat it with caution.")
        check.warn(notes[-1])
    return SummaryFit(
        results.parts,
        dataclasses.replace(results.layout, exponent=tailoring.exponent if has_units else None),
        notes,
        set_aside=~statistics.kept,
        shrinkage=statistics.shrinkage,
        inflation=statistics.inflation,
        unexplained=Lazy.of(float(results.sigma2 if undetermined else min(1 - heritability, results.sigma2))),
        column_sd=statistics.spread if has_units else None,
        undetermined=undetermined,
        score_correlation=Lazy(lambda: score_correlation(results, population)),
        annotation_effects=tailoring.enrichment,
    )


def fit_summary(
    beta: Any,
    se: Any,
    n: Any,
    ld: Any,
    prior: PriorLike = SpikeSlab,
    *,
    method: MethodLike = "auto",
    ld_n: float | None = None,
    annotations: Any = None,
    standardize: Standardize | Units = "auto",
    sigma2: float | None = None,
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
) -> SummaryFit:
    """`fit` from each variant's marginal regression, and the correlations between variants.

    Args:
        beta, se: (p,) effects and standard errors. With `se=None`, `beta` holds z-scores, and coefficients are in
            standard deviations of the trait per standard deviation of the genotype.
        n: the sample size, or one for each variant, (p,).
        ld: (p, p) correlations, a sequence of diagonal blocks, which may be lazy, or a `vb.genetics.StoredLD`.
        ld_n: the size of the outside panel that the LD came from; None if it is the sample's own, or stored with it.
        annotations: (p, k) numbers that may move each variant's odds of an effect, and its scale. A DataFrame is joined
            to a Series `beta` by name. With another family than `SpikeSlab` they move the scale alone.
        standardize: the prior is on effects per standardised genotype, or with False per allele. "auto" starts per
            allele, and learns the dependence on frequency if there clearly is one. `coef` is in the input's units.
        sigma2: the noise variance over the trait's. It is estimated where the LD is all of the sample's own, and
            otherwise 1.
    The other arguments are those of `fit`.
    """
    methods = methods_for(method)
    options = checked_options(sandwich, seed, chains, max_sweeps, progress, checkpoint)
    check.aligned(beta=beta, se=se, n=n, ld=ld)
    (effects, errors, sizes), names = _checked_statistics(beta, se, n), check.labels(beta, "index")
    t_statistics, p = effects / errors, len(effects)
    # Each standard error rests on its own regression's residual SD, which is the trait's SD over this ratio.
    sd_ratio = np.sqrt((sizes - 1) / (sizes - 2 + t_statistics**2))
    spread = np.ones(p) if se is None else sd_ratio / errors / np.sqrt(sizes - 1)

    with precision(dtype):
        spec = checked_spec(prior, fixed, bounds, optimizer, p)
        units = _units(standardize, spec, bounds, methods[0], spread)
        features = _checked_annotations(annotations, names, p)
        ld_n = None if ld_n is None else float(check.positive("ld_n", ld_n, (0,)))
        noise = None if sigma2 is None else check.positive("sigma2", sigma2, (0,))[None]
        ld, z = _checked_ld(ld, p, progress), t_statistics * sd_ratio
        statistics = SummaryStatistics(z, spread, sizes - np.ones(p), ld, ld_n or ld.ld_n, progress)

        def fit_of(statistics: SummaryStatistics) -> _Fitted:
            return _fitted(statistics, noise, Tailoring(features, spread, units, spec), methods, options, names)

        fitted = fit_of(statistics)
        if (directions := confounded_directions(statistics, fitted.heritability)).any():
            del fitted  # or two sets of draws would be held at once
            fitted = fit_of(statistics.without(directions))
        warn_of_doubts(fitted.problem, methods, fitted.results.parts)
        return _reported(fitted, has_units=se is not None)
