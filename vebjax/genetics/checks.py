"""Does a GWAS file make sense? Each check refuses one that does not, with the likely cause."""

import numpy as np
import pandas as pd

_WEAK_Z = 2.0  # below this, signs are nearly those of coin tosses, whatever the signal
_ENOUGH_FOR_NONE, _ENOUGH_FOR_SHARE = 10, 200  # weak effects, to refuse one sign only, or a lopsided share
_LOPSIDED = 0.1  # the rarer sign's share; LD can move it far from a half, but not this far
_RATIO_RANGE = (0.8, 1.25)  # of the median, for odds ratios
_ENOUGH_RATIOS = 5
# Another build matches under 1% by chance, and two genotyping arrays share about a fifth of their variants.
_LEAST_MATCHED = 0.1
_TELLING = 0.1  # a frequency this far from a half tells the alleles apart
_MOST_REVERSED, _NEARLY_ALL = 0.25, 0.95  # shares of the telling frequencies; distant ancestries reverse about a tenth
_FEW_REVERSED = 5  # up to this many are dropped one by one


def count_reasons(reasons: pd.Series) -> dict[str, int]:
    """How many rows went for each reason, in alphabetical order."""
    return {str(reason): int(count) for reason, count in sorted(reasons.value_counts().items()) if count}


def list_counts(counts: dict[str, int]) -> str:
    return "; ".join(f"{reason}: {count}" for reason, count in counts.items())


def require_centred(source: str, beta: np.ndarray, z: np.ndarray, column: str, increasing_alleles: bool) -> None:
    """Effects take both signs about equally, since which allele is counted has nothing to do with the trait.

    Args:
        source, column: the file and its column of effects, for the message.
        beta, z: those of the usable rows, as the file has them.
        increasing_alleles: the file counts the allele that raises the trait, so that no effect is negative.
    """
    could_be_ratios = len(beta) >= _ENOUGH_RATIOS and not (z < 0).any() and np.isfinite(beta).any()
    if could_be_ratios and not increasing_alleles and _RATIO_RANGE[0] < np.nanmedian(beta) < _RATIO_RANGE[1]:
        raise ValueError(
            f"the effects in {source} are all positive and centred on 1, as odds ratios are: "
            f"if they are, give --column odds_ratio={column}"
        )
    weak = z[(z != 0) & (np.abs(z) < _WEAK_Z)]
    if increasing_alleles or len(weak) < _ENOUGH_FOR_NONE:
        return
    if not (z < 0).any():
        raise ValueError(
            f"no effect in {source} is negative: they seem to have lost their signs, and cannot be fitted. "
            "If each effect allele is the one that raises the trait, give --increasing-alleles"
        )
    positive = np.mean(weak > 0)
    if not (z > 0).any() or (len(weak) >= _ENOUGH_FOR_SHARE and min(positive, 1 - positive) < _LOPSIDED):
        raise ValueError(
            f"the effects in {source} are not centred on zero: {positive:.0%} of the weak ones are positive. "
            f"Is {column} a signed effect, on the log scale for a binary trait?"
        )


def _within_reach(rows: pd.DataFrame, panel: pd.DataFrame) -> int:
    """How many of the panel's variants lie in the stretches that the rows cover; all, if those are unknown."""
    spans = rows.groupby("chromosome")["position"].agg(["min", "max"]).dropna()
    if spans.empty:
        return len(panel)
    ends = spans.reindex(panel["chromosome"]).to_numpy()
    return int(panel["position"].between(ends[:, 0], ends[:, 1]).sum())


def require_overlap(source: str, rows: pd.DataFrame, found: int, other_alleles: int, panel: pd.DataFrame) -> None:
    """A fair share of the variants that could match does.

    Args:
        source: the file, for the message.
        rows, panel: the chromosomes and positions of its usable rows, and of the panel's variants.
        found, other_alleles: how many rows match, and how many would but for their alleles.
    """
    if found >= _LEAST_MATCHED * min(len(rows), len(panel)):
        return
    if found and found >= _LEAST_MATCHED * _within_reach(rows, panel):
        return
    if other_alleles >= _LEAST_MATCHED * min(len(rows), len(panel)):
        cause = f"{other_alleles} more have other alleles there. Are the alleles coded differently, as 1 and 2?"
    elif rows["position"].isna().all():
        cause = "The file has no positions, and its IDs are not the panel's."
    else:
        cause = (
            "Are the positions from another genome build (GRCh37, GRCh38) than the panel's? "
            "Lift them over, or give both files rsIDs."
        )
    raise ValueError(f"only {found} of the {len(rows)} usable rows of {source} match the panel. {cause}")


def is_minor_frequency(source: str, rows: pd.DataFrame, columns: dict[str, str]) -> bool:
    """Whether the file's frequencies are the minor allele's. Otherwise they must run with the panel's.

    Args:
        source, columns: the file and its column for each field, for the message.
        rows: aligned, with frequency, panel_frequency and sign.
    """
    ours, theirs = rows["frequency"] - 0.5, rows["panel_frequency"] - 0.5
    is_telling = (ours.abs() > _TELLING) & (theirs.abs() > _TELLING)
    telling, reversed_ = int(is_telling.sum()), int((is_telling & (ours * theirs < 0)).sum())
    if reversed_ == 0:
        return False
    if reversed_ < _NEARLY_ALL * telling:
        if not (ours * rows["sign"] > 0).any() and reversed_ > _LOPSIDED * telling:
            return True
        if reversed_ <= max(_MOST_REVERSED * telling, _FEW_REVERSED):
            return False
    opening = f"the allele frequencies in {source} run against the panel's, at {reversed_} of {telling} variants"
    frequency = columns.get("frequency", "NAME")
    if reversed_ < (1 - _MOST_REVERSED) * telling:
        raise ValueError(
            f"{opening}: the alleles may be mislabelled in part of the file, or the panel be of another ancestry. "
            f"If {frequency} is not always the effect allele's frequency, give --column maf={frequency}"
        )
    effect, other = columns.get("effect_allele", "the first"), columns.get("other_allele", "NAME")
    raise ValueError(
        f"{opening}, so {effect} may not be the effect allele, and every sign would be reversed. If {other} is the "
        f"effect allele, as in MungeSumstats' files, give --column effect_allele={other}. If only the frequency is "
        f"of the other allele, give --column other_frequency={frequency}"
    )
