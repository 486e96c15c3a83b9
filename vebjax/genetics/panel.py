"""PLINK genotypes, and LD blocks computed from them."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import platformdirs
from bed_reader import open_bed

from vebjax.data.files import replacing
from vebjax.data.progress import progress_bar
from vebjax.data.validation import require_memory
from vebjax.genetics.sumstats import chromosome_names

_WINDOW = 250  # variants on either side of a cut whose LD counts against it
_STRONG = 10  # times the r² that chance alone gives


class Genotypes(NamedTuple):
    """Counts of the first allele, with each missing call set to the variant's mean; and how many were missing."""

    counts: np.ndarray
    missing: np.ndarray


class Blocks(Sequence):
    """LD matrices in a folder, each read only when it is asked for."""

    def __init__(self, folder: Path, count: int) -> None:
        self.folder, self.count_ = folder, count

    def __len__(self) -> int:
        return self.count_

    def __getitem__(self, index: Any) -> Any:
        return np.load(self.folder / f"{range(len(self))[index]}.npy", mmap_mode="r")


def cut_points(costs: np.ndarray, largest: int) -> np.ndarray:
    """The starts of blocks of at most `largest` variants that cut the least LD. A cut before i costs `costs[i]`."""
    size = len(costs)
    totals, previous = np.zeros(size + 1), np.zeros(size + 1, int)
    for end in range(1, size + 1):
        first = max(end - largest, 0)
        previous[end] = first + totals[first:end].argmin()
        # The small constant keeps stretches without LD from being cut into slivers.
        totals[end] = totals[previous[end]] + (costs[end] + 1e-3 if end < size else 0)
    starts = [previous[size]]
    while starts[-1]:
        starts.append(previous[starts[-1]])
    return np.array(starts[::-1])


class Panel:
    """A PLINK 1 file set (.bed, .bim, .fam). The first allele of the .bim is the one counted."""

    def __init__(self, prefix: str | os.PathLike) -> None:
        stem = str(prefix).removesuffix(".bed")
        self._paths = [Path(stem + suffix) for suffix in (".bed", ".bim", ".fam")]
        if absent := [path for path in self._paths if not path.is_file()]:
            raise FileNotFoundError(f"{absent[0]} does not exist: a PLINK prefix needs .bed, .bim and .fam files")
        self._bed = bed = open_bed(self._paths[0])
        self.variants = pd.DataFrame(
            {
                "id": bed.sid,
                "chromosome": chromosome_names(pd.Series(bed.chromosome)),
                "position": bed.bp_position,
                "effect_allele": np.char.upper(bed.allele_1),
                "other_allele": np.char.upper(bed.allele_2),
            }
        )
        self.samples = pd.DataFrame({"FID": bed.fid, "IID": bed.iid})

    def genotypes(
        self, variants: Any = slice(None), samples: Any = slice(None), means: np.ndarray | None = None
    ) -> Genotypes:
        """`means` fills missing calls in place of these samples' own means."""
        variants, samples = np.arange(len(self.variants))[variants], np.arange(len(self.samples))[samples]
        require_memory(
            2 * len(variants) * len(samples), f"the genotypes of {len(samples)} samples at {len(variants)} variants"
        )
        counts = self._bed.read(np.s_[samples, variants], dtype="float64")
        absent = np.isnan(counts)
        counts[absent] = 0
        means = counts.sum(axis=0) / np.maximum(np.sum(~absent, axis=0), 1) if means is None else means
        np.copyto(counts, means, where=absent)
        return Genotypes(counts, absent.sum(axis=0))

    def describe(self, variants: np.ndarray) -> pd.DataFrame:
        """The mean, SD and number of missing calls of each variant."""
        pieces = (
            self.genotypes(chunk) for chunk in np.array_split(variants, len(variants) * len(self.samples) // 2**22 + 1)
        )
        table = np.vstack(
            [np.column_stack([counts.mean(axis=0), counts.std(axis=0), missing]) for counts, missing in pieces]
        )
        return pd.DataFrame(table, columns=["mean", "sd", "missing"])

    def _normalized(self, variants: np.ndarray) -> np.ndarray:
        counts = self.genotypes(variants).counts
        counts -= counts.mean(axis=0)
        return counts / np.maximum(np.linalg.norm(counts, axis=0), 1e-300)

    def _cut_costs(self, variants: np.ndarray) -> np.ndarray:
        """The sum of the strong r² that each cut would sever."""
        changes = np.zeros(len(variants) + 1)
        for start in range(0, len(variants), _WINDOW):
            columns = self._normalized(variants[start : start + 2 * _WINDOW])
            squares = np.tril(np.triu((columns[:, :_WINDOW].T @ columns) ** 2, 1), _WINDOW)
            squares[squares < _STRONG / len(self.samples)] = 0
            changes[start + 1 : start + 1 + squares.shape[0]] += squares.sum(axis=1)
            changes[start + 1 : start + 1 + squares.shape[1]] -= squares.sum(axis=0)
        return np.maximum(np.cumsum(changes)[:-1], 0)

    def ld_blocks(
        self,
        variants: np.ndarray,
        largest: int = 1000,
        cache: str | os.PathLike | None = None,
        progress: bool | None = None,
    ) -> Blocks:
        """Correlation matrices of the variants, in the order given, cut between chromosomes and where LD is weakest.

        They are kept under `cache`, by default the user's cache folder, for the next run on the same variants.
        """
        digest = hashlib.sha256(np.asarray([largest, *variants], np.int64).tobytes())
        for path in self._paths[:2]:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        folder = Path(cache or platformdirs.user_cache_path("vebjax") / "ld") / digest.hexdigest()[:24]
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            chromosomes = self.variants["chromosome"].to_numpy()[variants]
            blocks = []
            for stretch in np.split(variants, np.flatnonzero(chromosomes[1:] != chromosomes[:-1]) + 1):
                blocks += np.split(stretch, cut_points(self._cut_costs(stretch), largest)[1:])
            with replacing(folder) as (draft,):
                draft.mkdir()
                for number, block in enumerate(progress_bar(progress, blocks, desc="LD blocks")):
                    columns = self._normalized(block)
                    np.save(draft / f"{number}.npy", (columns.T @ columns).astype(np.float32))
        return Blocks(folder, len(list(folder.glob("*.npy"))))
