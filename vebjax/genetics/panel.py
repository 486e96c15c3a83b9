"""Genotypes in one or more sets of PLINK files."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vebjax.genetics.ld import Cache, cached_ld, panel_blocks
from vebjax.genetics.paths import Paths, expand
from vebjax.genetics.plink import GENOTYPE_SUFFIXES, Fileset, in_least_coding, locate, open_fileset
from vebjax.genetics.stored_ld import PanelBlock, StoredLD, write_ld
from vebjax.genetics.variants import PLINK_CHROMOSOMES, Extract, chromosome_names, genome_order, wanted_ids
from vebjax.io.files import require_writable
from vebjax.io.validation import require_memory
from vebjax.model.packing import Coding

_CALLS_AT_ONCE = 2**22  # 32 MB as float64
LEAST_SD = 1e-9  # of a variant that varies
_HUMAN_CODES = 26  # PLINK's numbers for human chromosomes end here


class Calls(NamedTuple):
    """Counts of the first allele, with each missing call set to the variant's mean; and how many were missing."""

    counts: np.ndarray
    missing: np.ndarray


def _sample_ids(fileset: Fileset) -> pd.DataFrame:
    return pd.DataFrame({name: fileset.samples.text(fileset.samples.find(name)) for name in ("FID", "IID")})


def _sample_order(fileset: Fileset, first: Fileset) -> np.ndarray:
    """Where each sample of the first file set stands in this one."""
    own, wanted = (pd.MultiIndex.from_frame(_sample_ids(each)) for each in (fileset, first))
    if own.equals(wanted):
        return np.arange(len(own))
    if not (own.is_unique and own.sort_values().equals(wanted.sort_values())):
        raise ValueError(
            f"{fileset.files.samples} and {first.files.samples} list different samples: "
            "keep those in both with plink2 --keep"
        )
    return own.get_indexer(wanted)


def _chromosomes(written: pd.Series) -> pd.Series:
    """23 is X, unless the panel shows that it is of a species with more autosomes than people have."""
    names = chromosome_names(written.drop_duplicates(), numbered={})
    has_more = pd.to_numeric(names, errors="coerce").max() > _HUMAN_CODES or {"23", "X"} <= set(names)
    return chromosome_names(written, {} if has_more else PLINK_CHROMOSOMES)


class Panel:
    """PLINK genotypes, as .bed or .pgen files. The allele counted is the first of a .bim, or the first ALT of a .pvar.

    Args:
        prefix: that of the files; or a list, or a pattern such as "chr*", of file sets with the same samples.

    `variants` has id, chromosome, position, effect_allele and other_allele, and `samples` has FID and IID.
    `sample_table` is the whole .fam or .psam file.
    """

    def __init__(self, prefix: Paths) -> None:
        # One set for each prefix, which may have both a .bed and a .pgen.
        files = {each.genotypes.with_suffix(""): each for each in map(locate, expand(prefix, GENOTYPE_SUFFIXES))}
        self._filesets = list(map(open_fileset, files.values()))
        first = self._filesets[0]
        self._sample_orders = [_sample_order(fileset, first) for fileset in self._filesets]
        self._starts = np.cumsum([0, *(len(fileset.variants) for fileset in self._filesets)])
        variants = pd.concat([fileset.variants for fileset in self._filesets], ignore_index=True)
        self.variants = variants.assign(chromosome=_chromosomes(variants["chromosome"]))
        self.samples, self.sample_table = _sample_ids(first), first.samples

    def codes(self, variants: np.ndarray, samples: np.ndarray, coding: Coding) -> np.ndarray:
        """(variants, samples) counts in that coding, with its top code for a missing call."""
        owners = np.searchsorted(self._starts, variants, "right") - 1
        codes = np.empty((len(variants), len(samples)), np.min_scalar_type(coding.top))
        for owner in np.unique(owners):
            order = self._sample_orders[owner][samples]
            is_everyone = np.array_equal(order, np.arange(len(self.samples)))
            for rows in self.chunks(np.flatnonzero(owners == owner)):
                everyone = self._filesets[owner].read(variants[rows] - self._starts[owner], coding)
                codes[rows] = everyone if is_everyone else everyone.take(order, axis=1, mode="wrap")
        return codes

    def _read(self, variants: np.ndarray, samples: np.ndarray) -> np.ndarray:
        codes, coding = in_least_coding(lambda coding: (self.codes(variants, samples, coding), coding))
        counts = codes * coding.step
        np.copyto(counts, np.nan, where=codes == coding.top)
        return counts.T

    def chunks(self, items: np.ndarray) -> list[np.ndarray]:
        """Split an array with one item a variant into pieces whose genotypes take little memory."""
        return np.array_split(items, len(items) * len(self.samples) // _CALLS_AT_ONCE + 1)

    def genotypes(
        self, variants: Any = slice(None), samples: Any = slice(None), means: np.ndarray | None = None
    ) -> Calls:
        """(samples, variants) counts, by any NumPy index of each. `means` fills missing calls, if given."""
        variants, samples = self.variants.index.to_numpy()[variants], self.samples.index.to_numpy()[samples]
        require_memory(
            2 * len(variants) * len(samples), f"the genotypes of {len(samples)} samples at {len(variants)} variants"
        )
        counts = self._read(variants, samples)
        absent = np.isnan(counts)
        counts[absent] = 0
        means = counts.sum(axis=0) / np.maximum(np.sum(~absent, axis=0), 1) if means is None else means
        np.copyto(counts, means, where=absent)
        return Calls(counts, absent.sum(axis=0))

    def describe(self, variants: np.ndarray, samples: Any = slice(None)) -> pd.DataFrame:
        """The mean, SD and number of missing calls of each of these variants, in these samples."""
        pieces = (self.genotypes(chunk, samples) for chunk in self.chunks(variants))
        table = np.vstack(
            [np.column_stack([counts.mean(axis=0), counts.std(axis=0), missing]) for counts, missing in pieces]
        )
        return pd.DataFrame(table, columns=["mean", "sd", "missing"])

    def _blocks(self, variants: np.ndarray, largest: int, progress: bool | None) -> Iterator[PanelBlock]:
        chromosomes = pd.factorize(self.variants["chromosome"].iloc[variants])[0]
        stretches = np.split(variants, np.flatnonzero(np.diff(chromosomes)) + 1)
        return panel_blocks(lambda some: self.genotypes(some).counts, len(self.samples), stretches, largest, progress)

    def ld_blocks(
        self, variants: np.ndarray, largest: int = 1000, cache: Cache = None, progress: bool | None = None
    ) -> StoredLD:
        """The LD of the variants, in the order given, cut between chromosomes and where it is weakest.

        Args:
            variants: rows of `self.variants`.
            largest: the most variants in a block.
            cache: a folder in which to keep it for the next run, in place of the user's cache folder.
            progress: whether to show bars.
        """
        key = np.append(largest, variants).astype(np.int64).tobytes()
        for path in (path for fileset in self._filesets for path in fileset.files):
            with path.open("rb") as file:
                key += hashlib.file_digest(file, "sha256").digest()
        return cached_ld(cache, key, self._blocks(variants, largest, progress), len(self.samples))

    def store_ld(
        self,
        folder: str | os.PathLike,
        *,
        extract: Extract = None,
        min_maf: float = 0.0,
        block_size: int = 1000,
        progress: bool | None = None,
    ) -> StoredLD:
        """Keep the LD in a folder, with the variants and their frequencies. It then serves in place of the panel.

        Args:
            folder: it is made if need be, and any LD in it is replaced.
            extract: the IDs of the only variants to keep, or a file of them.
            min_maf: the least minor allele frequency to keep. Variants that do not vary are always left out.
            block_size: the most variants in a block.
            progress: whether to show bars.
        """
        require_writable(Path(folder))
        table = self.variants
        if extract is not None:
            table = table[table["id"].str.lower().isin(wanted_ids(extract))]
        if table.empty:
            raise ValueError("none of the IDs to extract is in the panel")
        table = table.iloc[genome_order(table)]
        table = table.assign(**self.describe(table.index.to_numpy()).set_axis(table.index))
        table = table[(table["sd"] > LEAST_SD) & (np.minimum(table["mean"], 2 - table["mean"]) >= 2 * min_maf)]
        if table.empty:
            raise ValueError(f"no variant varies in the panel with a minor allele frequency of at least {min_maf:g}")
        write_ld(Path(folder), self._blocks(table.index.to_numpy(), block_size, progress), len(self.samples), table)
        return StoredLD(folder)
