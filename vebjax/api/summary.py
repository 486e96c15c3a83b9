"""`fit_summary`: marginal effects and LD in place of X and y."""

import dataclasses
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from vebjax.api.regression import PriorLike, checked_options, checked_spec, finish, fit_regression
from vebjax.io import validation as check
from vebjax.io.progress import progress_bar
from vebjax.methods.registry import check_method
from vebjax.methods.shards import fit_shards
from vebjax.model.correlations import LiveCorrelations
from vebjax.model.design import BlockDesign, GramDesign
from vebjax.model.linkage import Repair, repair
from vebjax.model.regression import Regression
from vebjax.numerics.batching import in_parallel
from vebjax.numerics.devices import serial_blas
from vebjax.numerics.precision import precision
from vebjax.posterior.base import normal_quantile
from vebjax.priors.base import Fixed
from vebjax.priors.spec import Bounds
from vebjax.priors.spike_slab import SpikeSlab
from vebjax.results.fit import Fit, Interval, Layout

SHARD_ENTRIES = 2**27  # of LD, held at once
_WAITING_ENTRIES = 2**24
_NAMED = 10
_ROWS_FOR_SPREAD = 30  # which give even one column's SD to within 13%


@dataclasses.dataclass(repr=False, eq=False, kw_only=True)
class SummaryFit(Fit):
    """A `Fit` whose `variance_explained` is the heritability, with what was done to the LD.

    `set_aside` marks variants whose z-score contradicts the LD; their coefficients are 0. For each block, `shrinkage`
    is the weight moved to the identity and `inflation` the factor on the noise that allows for the panel's size.
    """

    LEFT_OUT = "set_aside", "are set aside"
    set_aside: np.ndarray
    shrinkage: np.ndarray
    inflation: np.ndarray
    column_sd: np.ndarray | None = None  # each column's SD over the trait's; None where both are 1

    def predict_interval(
        self, X: Any, level: float = 0.95, covariates: Any = None, noise: bool = True, trait_sd: float | None = None
    ) -> Interval:
        """An interval for a new, centred y at each row of X, (m, p), or with `noise=False` for its mean.

        Summary statistics fix only the ratio of each column's SD to the trait's. So `trait_sd` is by default found from
        the spread of X, whose rows must then be a sample from the study's population.
        """
        centre, (X, _) = self.predict(X, covariates), self._new_rows(X, covariates)
        variance = self._variance(X, np.zeros(len(X)))[0]
        if noise:
            unexplained = min(self.sigma2, max(1 - self.variance_explained().estimate, 0))
            unit = self._trait_sd(X) if trait_sd is None else check.positive("trait_sd", trait_sd, (0,))
            variance = variance + unexplained * unit**2
        half = normal_quantile(check.probability("level", level)) * np.sqrt(variance)
        return centre - half, centre + half

    def _trait_sd(self, X: np.ndarray) -> float:
        if self.column_sd is None:
            return 1.0
        if len(X) < _ROWS_FOR_SPREAD:
            raise ValueError(
                f"summary statistics do not hold the trait's SD: give trait_sd=, or at least {_ROWS_FOR_SPREAD} rows"
            )
        return float(np.sqrt(np.mean(X.var(axis=0, ddof=1) / self.column_sd**2)))


def liability_factor(prevalence: float, case_fraction: float) -> float:
    """What turns heritability on the observed 0/1 scale into that of a normal liability."""
    prevalence, share = check.probability("prevalence", prevalence), check.probability("case_fraction", case_fraction)
    height = NormalDist().pdf(NormalDist().inv_cdf(prevalence))
    return (prevalence * (1 - prevalence) / height) ** 2 / (share * (1 - share))


def _block(ld: Sequence, number: int) -> np.ndarray:
    """In its own precision, since single precision halves the memory."""
    block = np.asarray(ld[number])
    return block if block.dtype == np.float32 else block.astype(np.float32 if block.dtype == np.float16 else float)


def _correlations(name: str, values: Any) -> np.ndarray:
    block = check.finite(name, values, (2,), copies=6)
    if block.shape[0] != block.shape[1] or np.abs(block - block.T).max() > 1e-3:
        raise ValueError(f"{name} must be a square, symmetric matrix of correlations; it has shape {block.shape}")
    if np.abs(np.diagonal(block) - 1).max() > 1e-2 or np.abs(block).max() > 1.01:
        raise ValueError(f"{name} must hold correlations, with ones on its diagonal; for XᵀX use vb.fit_gram")
    return block


def _examine(ld: Sequence, z: np.ndarray, ld_n: float | None, progress: bool | None) -> list[Repair]:
    """Small blocks wait their turn for a core each, since one factorisation makes poor use of several."""
    repairs: list[Repair] = []
    waiting, start = [], 0
    for number in progress_bar(progress, range(len(ld)), desc="checking the LD"):
        block = _correlations("ld" if len(ld) == 1 else f"ld[{number}]", ld[number])
        if start + len(block) > len(z):
            raise ValueError(f"ld covers more variants than the {len(z)} of beta")
        waiting.append((block, z[start : start + len(block)]))
        start += len(block)
        if number == len(ld) - 1 or sum(block.size for block, _ in waiting) > _WAITING_ENTRIES:
            with serial_blas(len(waiting) > 1):
                repairs += in_parallel(lambda pair: repair(pair[0], pair[1], ld_n), waiting)
            waiting = []
    check.same_length("ld", start, "beta", len(z), "variants")
    return repairs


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


def fit_summary(
    beta: Any,
    se: Any,
    n: Any,
    ld: Any,
    prior: PriorLike = SpikeSlab,
    *,
    method: str = "auto",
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
        beta, se: effects and standard errors. With `se=None`, `beta` holds z-scores, and coefficients are in standard
            deviations of the trait per standard deviation of the genotype.
        n: the sample size, or one for each variant.
        ld: a correlation matrix, or a sequence of diagonal blocks, which may be lazy, memory-mapped or float32.
        ld_n: the size of the outside panel that the LD came from; None if it is the sample's own.
        standardize: effects are i.i.d. per standardised genotype, not per allele. `coef` is in the input's units.
        sigma2: the noise variance over the trait's. It is estimated where the LD is the sample's own, and otherwise 1.
    The other arguments are those of `fit`.
    """
    check_method(method)
    options = checked_options(sandwich, seed, chains, max_sweeps, progress)
    check.aligned(beta=beta, se=se, n=n, ld=ld)
    effects, names = check.finite("beta", beta, (1,)), check.labels(beta, "index")
    errors, sizes = check.positive("se", 1.0 if se is None else se, (0, 1)), check.positive("n", n, (0, 1))
    for name, values in (("se", errors), ("n", sizes)):
        if values.ndim:
            check.same_length(name, len(values), "beta", len(effects), "entries")
    if (sizes <= 2).any():
        raise ValueError(f"n must be more than 2, but {check.describe_first('n', sizes, sizes <= 2)}")
    ld_n = None if ld_n is None else float(check.positive("ld_n", ld_n, (0,)))
    ld = [ld] if hasattr(ld, "iloc") or (len(ld) and np.ndim(ld[0]) == 1) else ld

    # With the trait's variance as the unit, each marginal regression gives its column's length and product with y.
    z, p, total = effects / errors, len(effects), float(sizes.max()) - 1
    standard = np.sqrt((sizes - 1) / (sizes - 2 + z**2))
    scale = np.ones(p) if se is None or not standardize else standard / errors / np.sqrt(sizes - 1)
    lengths = (np.sqrt(sizes - 1) if se is None else standard / errors) / scale
    z = z * standard
    repairs = _examine(ld, z, ld_n, progress)
    edges = np.cumsum([0, *(len(each.kept) for each in repairs)])
    kept, width = np.concatenate([each.kept for each in repairs]), np.diff(edges).max()
    inflation = np.repeat([each.inflation for each in repairs], np.diff(edges))
    xty = kept * lengths * z / inflation
    count = min(-(-p * int(width) // SHARD_ENTRIES), len(ld))
    fits_noise = (
        sigma2 is None
        and count == 1
        and np.ptp(sizes) == 0
        and sum(each.explained for each in repairs) <= 1.001 * total
    )
    noise = None if fits_noise else check.positive("sigma2", 1.0 if sigma2 is None else sigma2, (0,))[None]
    shards = [range(k, len(ld), count) for k in range(count)]
    places = [np.concatenate([np.arange(edges[b], edges[b + 1]) for b in shard]) for shard in shards]
    longest = max(map(len, places))

    def load(k: int) -> Regression:
        blocks = (repairs[b].apply(_block(ld, b), lengths[edges[b] : edges[b + 1]]) for b in shards[k])
        design = GramDesign(next(blocks).astype(float)) if len(ld) == 1 else BlockDesign(blocks, longest, width)
        products, factors = np.pad([xty[places[k]], inflation[places[k]]], ((0, 0), (0, longest - len(places[k]))))
        factors = None if fits_noise else factors
        return Regression(design, products[None], np.array([total]), total, noise, np.array([k]), factors)

    def strips() -> Iterator[tuple[int, int, np.ndarray]]:
        return ((edges[b], edges[b], _block(ld, b)) for b in range(len(ld)))

    with precision(dtype):
        spec = checked_spec(prior, fixed, bounds, optimizer, p)
        if count == 1:
            parts = fit_regression(load(0), np.arange(1), method, spec, options)
        elif spec.prior.coefficients:
            raise ValueError(
                f"a prior with features needs all its LD in memory: at most {SHARD_ENTRIES // width} variants"
            )
        else:
            parts = [(np.arange(1), fit_shards(load, places, method, spec, options))]
    result = finish(
        parts,
        Layout(1, False, total + 1, scale, ~kept, names, correlations=LiveCorrelations(strips, np.ones(p))),
        SummaryFit,
        notes=_notes(repairs, names or range(p), standardize or se is None, fits_noise, ld_n),
        set_aside=~kept,
        column_sd=None if se is None else lengths * scale / np.sqrt(sizes - 1),
        shrinkage=np.array([each.shrinkage for each in repairs]),
        inflation=np.array([each.inflation for each in repairs]),
    )
    # No shrunken estimate can pass this on the sample's whole LD.
    if (explained := (result.coef * scale * inflation) @ xty / total) > 1:
        result.notes.append(
            f"The effects explain {explained:.2g} times the trait's variance, which is impossible: n is too small, or "
            "variants correlate across blocks, as among relatives. Heritability and the non-zero share are too high."
        )
        check.warn(result.notes[-1])
    return result
