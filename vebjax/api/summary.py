"""`fit_summary`: marginal effects and LD in place of X and y."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vebjax.api.checks import PriorLike, checked_options, checked_spec
from vebjax.api.driver import drive, warn_of_doubts
from vebjax.io import validation as check
from vebjax.methods.base import Method
from vebjax.methods.registry import MethodLike, methods_for
from vebjax.methods.shards import OverShards, Shards
from vebjax.model.linkage import Repair
from vebjax.model.problem import Problem
from vebjax.model.summary_statistics import SummaryStatistics, examine
from vebjax.numerics.precision import Lazy, precision
from vebjax.priors.base import Fixed
from vebjax.priors.spec import Bounds, PriorSpec
from vebjax.priors.spike_slab import SpikeSlab
from vebjax.results.inference import FitInference
from vebjax.results.layout import Layout
from vebjax.results.summary_fit import SummaryFit

SHARD_ENTRIES = 2**27  # of LD, held at once: half a gigabyte in single precision
_NAMED = 10  # variants that a note lists


def _notes(
    repairs: list[Repair], names: Sequence, standardize: bool, fits_noise: bool, ld_n: float | None
) -> list[str]:
    notes = [f"Effects are i.i.d. per {'standardised genotype' if standardize else 'allele'}."]
    notes.append("The noise variance is a share of the trait's" + ("." if fits_noise else ", and is held fixed."))
    if changed := [each for each in repairs if each.shrinkage]:
        cause = "comes from an outside panel" if ld_n else "is not consistent with these statistics"
        shrinkages = [each.shrinkage for each in changed]
        notes.append(
            f"The LD {cause}, so {len(changed)} of {len(repairs)} blocks were "
            "regularised: shrunk towards the identity by "
            f"{np.median(shrinkages):.2g} (median; at most {max(shrinkages):.2g}), "
            "with the noise variance raised by at "
            f"most {max(each.inflation for each in changed):.3g} times."
        )
    if (aside := np.flatnonzero(~np.concatenate([each.kept for each in repairs]))).size:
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


def _shard_count(statistics: SummaryStatistics) -> int:
    return min(-(-len(statistics.z) * statistics.width // SHARD_ENTRIES), len(statistics.repairs))


def _problem_and_methods(
    statistics: SummaryStatistics, sigma2: np.ndarray | None, methods: tuple[Method, ...], spec: PriorSpec
) -> tuple[Problem, tuple[Method, ...]]:
    """One regression if its LD fits in memory, and otherwise shards, for the last of the methods."""
    count, blocks = _shard_count(statistics), len(statistics.repairs)
    if count == 1:
        return statistics.regression(range(blocks), len(statistics.z), sigma2), methods
    if spec.prior.coefficients:
        most = SHARD_ENTRIES // statistics.width
        raise ValueError(f"a prior with features needs all its LD in memory: at most {most} variants")
    shards = [range(k, blocks, count) for k in range(count)]
    places = [statistics.variants_of(shard) for shard in shards]
    longest = max(map(len, places))
    return Shards(lambda k: statistics.regression(shards[k], longest, sigma2), places), (OverShards(methods[-1]),)


def _warn_if_impossible(fit: SummaryFit, statistics: SummaryStatistics) -> None:
    """No shrunken estimate can explain more than the trait's variance on the sample's whole LD."""
    explained = (fit.coef * fit.layout.scale * statistics.inflation) @ statistics.xty / statistics.total
    if explained > 1:
        fit.notes.append(
            f"The effects explain {explained:.2g} times the trait's variance, which is impossible: n is too small, or "
            "variants correlate across blocks, as among relatives. Heritability and the non-zero share are too high."
        )
        check.warn(fit.notes[-1])


def fit_summary(
    beta: Any,
    se: Any,
    n: Any,
    ld: Any,
    prior: PriorLike = SpikeSlab,
    *,
    method: MethodLike = "auto",
    ld_n: float | None = None,
    standardize: bool = False,
    sigma2: float | None = None,
    fixed: Fixed = (),
    bounds: Bounds = None,
    optimizer: Any = None,
    sandwich: bool = False,
    seed: int = 0,
    chains: int = 4,
    max_sweeps: int | None = None,
    progress: bool | None = None,
    dtype: Any = "float64",
) -> SummaryFit:
    """`fit` from each variant's marginal regression, and the correlations between variants.

    Args:
        beta, se: (p,) effects and standard errors. With `se=None`, `beta` holds z-scores, and coefficients are in
            standard deviations of the trait per standard deviation of the genotype.
        n: the sample size, or one for each variant, (p,).
        ld: (p, p) correlations, or a sequence of diagonal blocks, which may be lazy, memory-mapped or float32.
        ld_n: the size of the outside panel that the LD came from; None if it is the sample's own.
        standardize: effects are i.i.d. per standardised genotype, not per allele. `coef` is in the input's units.
        sigma2: the noise variance over the trait's. It is estimated where the LD is the sample's own, and otherwise 1.
    The other arguments are those of `fit`.
    """
    methods, options = methods_for(method), checked_options(sandwich, seed, chains, max_sweeps, progress)
    check.aligned(beta=beta, se=se, n=n, ld=ld)
    (effects, errors, sizes), names = _checked_statistics(beta, se, n), check.labels(beta, "index")
    ld_n = None if ld_n is None else float(check.positive("ld_n", ld_n, (0,)))
    is_one_matrix = hasattr(ld, "iloc") or (len(ld) and np.ndim(ld[0]) == 1)
    ld = [ld] if is_one_matrix else ld

    t_statistics, p = effects / errors, len(effects)
    # Each standard error rests on its own regression's residual SD, which is the trait's SD over this ratio.
    sd_ratio = np.sqrt((sizes - 1) / (sizes - 2 + t_statistics**2))
    lengths = np.sqrt(sizes - 1) * np.ones(p) if se is None else sd_ratio / errors
    column_sd = None if se is None else lengths / np.sqrt(sizes - 1)
    scale = column_sd if standardize and column_sd is not None else np.ones(p)
    z = t_statistics * sd_ratio
    statistics = SummaryStatistics(z, lengths / scale, float(sizes.max()) - 1, ld, examine(ld, z, ld_n, progress))

    is_one_sample = np.ptp(sizes) == 0 and statistics.could_be_in_sample
    fits_noise = sigma2 is None and is_one_sample and _shard_count(statistics) == 1
    noise = None if fits_noise else check.positive("sigma2", 1.0 if sigma2 is None else sigma2, (0,))[None]
    with precision(dtype):
        spec = checked_spec(prior, fixed, bounds, optimizer, p)
        problem, methods = _problem_and_methods(statistics, noise, methods, spec)
        parts = drive(problem, np.arange(1), methods, spec, options)
        warn_of_doubts(problem, methods, parts)

    layout = Layout(
        1, False, statistics.total + 1, scale, ~statistics.kept, names, correlations=statistics.correlations
    )
    results = FitInference(parts, layout)
    fit = SummaryFit(
        parts,
        layout,
        _notes(statistics.repairs, names or range(p), standardize or se is None, fits_noise, ld_n),
        set_aside=~statistics.kept,
        shrinkage=np.array([each.shrinkage for each in statistics.repairs]),
        inflation=np.array([each.inflation for each in statistics.repairs]),
        unexplained=Lazy(lambda: float(np.clip(1 - results.variance_explained().estimate, 0, results.sigma2))),
        column_sd=column_sd,
    )
    _warn_if_impossible(fit, statistics)
    return fit
