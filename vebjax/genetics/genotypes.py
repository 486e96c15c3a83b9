"""Genotypes as the X of a fit: read from their files straight into a packed matrix."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pandas as pd

from vebjax.genetics.matching import Matches, match_variants
from vebjax.genetics.panel import Panel
from vebjax.genetics.paths import Paths
from vebjax.genetics.plink import in_least_coding
from vebjax.genetics.variants import ALLELES, VARIANT_COLUMNS, variant_metadata, variant_names
from vebjax.io.validation import warn
from vebjax.model.packing import Coding, PackedMatrix, PackedSource

_LEAST_FOUND = 0.5  # of the fit's variants; with fewer, the genotypes are more likely the wrong ones than incomplete
_CALLS_AT_ONCE = 2**28  # for statistics that need no more than a piece in memory


def variants_of(metadata: dict[str, Any]) -> pd.DataFrame:
    """Those that a fit's metadata list, with the `mean` count of each effect allele. Positions may be unknown."""
    return pd.DataFrame({"chromosome": "", "position": np.nan} | metadata["variants"])


def _locate(variants: pd.DataFrame, panel: pd.DataFrame) -> Matches:
    """One list of variants is matched row by row, which tells apart even those that nothing else does."""
    known = VARIANT_COLUMNS if variants["position"].notna().all() else ["id", *ALLELES]
    if len(variants) == len(panel) and all((variants[column] == panel[column]).all() for column in known):
        ones = np.ones(len(panel), int)
        return Matches(np.arange(len(panel)), ones, 0 * ones, ones > 0)
    return match_variants(variants, panel, keep_ambiguous=True)


def _chosen(places: np.ndarray, index: Any, what: str) -> np.ndarray:
    if not len(chosen := np.atleast_1d(places[index])) or chosen.ndim > 1:
        raise ValueError(f"an index of {what} must pick at least one, as a slice, a mask or a list of positions")
    return chosen


class Genotypes(PackedSource):
    """PLINK genotypes, (samples, variants), for `fit` and `predict`. They take 2 bits a call, or 16 a dosage.

    Args:
        prefix: that of .bed or .pgen files; a list, or a pattern such as "chr*", of such sets; or a `Panel`.

    `genotypes[rows]` and `genotypes[rows, columns]` select by position or mask, and read nothing. A missing call takes
    its variant's mean over the fitted samples. `np.asarray(genotypes)` gives the counts, filled in that way.
    """

    def __init__(self, prefix: Paths | Panel) -> None:
        self.panel = prefix if isinstance(prefix, Panel) else Panel(prefix)
        self._rows, self._columns = np.arange(len(self.panel.samples)), np.arange(len(self.panel.variants))

    def __getitem__(self, index: Any) -> Self:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        part = copy.copy(self)
        part._rows, part._columns = _chosen(self._rows, rows, "samples"), _chosen(self._columns, columns, "variants")
        return part

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return "<Genotypes of {:,} samples at {:,} variants>".format(*self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.panel.genotypes(self._columns, self._rows).counts, dtype)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self._rows), len(self._columns)

    @property
    def samples(self) -> pd.DataFrame:
        """FID and IID, for each row."""
        return self.panel.samples.iloc[self._rows].reset_index(drop=True)

    @property
    def variants(self) -> pd.DataFrame:
        """id, chromosome, position, effect_allele and other_allele, for each column."""
        return self.panel.variants.iloc[self._columns].reset_index(drop=True)

    @property
    def names(self) -> list[str]:
        """Each variant's ID, or its site where the ID is missing or shared."""
        return variant_names(self.panel.variants, self._columns).tolist()

    def frequencies(self) -> np.ndarray:
        """Of each variant's effect allele, among the calls that these samples have."""
        step = max(_CALLS_AT_ONCE // len(self), 1)
        pieces = (self[:, first : first + step].packed().means for first in range(0, self.shape[1], step))
        return np.concatenate(list(pieces)) / 2

    def _pack(self, p: int, read: Callable[[slice, Coding], np.ndarray]) -> PackedMatrix:
        def packed_as(coding: Coding) -> PackedMatrix:
            return PackedMatrix.of(lambda columns: read(columns, coding), len(self), p, coding, has_gaps=True)

        return in_least_coding(packed_as)

    def packed(self) -> PackedMatrix:
        return self._pack(self.shape[1], lambda some, coding: self.panel.codes(self._columns[some], self._rows, coding))

    def metadata(self, matrix: PackedMatrix) -> dict[str, Any]:
        return variant_metadata(self.variants, matrix.means) | {"missing_calls": int(matrix.missing.sum())}

    def packed_like(self, names: list | None, metadata: dict[str, Any]) -> PackedMatrix:
        if "variants" in metadata:
            return self.counts_of(variants_of(metadata))
        if names is None:
            return self.packed()
        places = pd.Series(range(self.shape[1]), self.names).groupby(level=0).first().reindex(map(str, names))
        if places.isna().any():
            first = places.index[places.isna()][0]
            raise ValueError(f"X lacks {places.isna().sum()} of the fitted columns, the first being {first!r}")
        return self[:, places.to_numpy(int)].packed()

    def counts_of(self, variants: pd.DataFrame) -> PackedMatrix:
        """The counts of these variants' effect alleles. Missing calls and variants take their `mean`."""
        matches = _locate(variants, self.variants)
        places = pd.Series(matches.panel_index).where(matches.reason == 0)
        # Variants of the fit that share an ID, and nothing else, cannot all be one variant here.
        is_found = (places.notna() & (matches.by_position | ~places.duplicated(keep=False))).to_numpy()
        if is_found.sum() < _LEAST_FOUND * len(variants):
            raise ValueError(
                f"only {is_found.sum()} of the fit's {len(variants)} variants are in these genotypes: "
                "are chromosomes missing, or is it another genome build with other IDs?"
            )
        if lacking := np.sum(~is_found):
            warn(f"{lacking} of {len(variants)} variants are not in these genotypes, and take their mean")
        columns = self._columns[np.where(is_found, matches.panel_index, 0)]

        def read(some: slice, coding: Coding) -> np.ndarray:
            codes, is_swapped = self.panel.codes(columns[some], self._rows, coding), matches.sign[some] < 0
            swapped = codes[is_swapped]
            codes[is_swapped] = np.where(swapped == coding.top, swapped, round(2 / coding.step) - swapped)
            codes[~is_found[some]] = coding.top
            return codes

        return self._pack(len(variants), read).filled_with(variants["mean"].to_numpy())
