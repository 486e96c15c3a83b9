"""LD in a folder, with all the work on it that does not depend on the trait."""

import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from vebjax.io import validation as check
from vebjax.io.files import replacing, require_writable
from vebjax.io.progress import progress_bar
from vebjax.model.linkage import Block, DecomposedBlock
from vebjax.model.packed_ld import (
    ONE,
    Neighbourhood,
    PackedLD,
    Rounded,
    Rows,
    checked_blocks,
    map_pages,
    rounded,
    write_rows,
)
from vebjax.numerics.batching import in_order, in_parallel

_FORMAT = 1
_ROWS, _VECTORS, _VARIANTS, _INDEX = _FILES = "rows.bin", "eigenvectors.bin", "variants.feather", "index.npz"
_CHECKED_BYTES = 2**22  # read at once for a checksum


class DamagedError(ValueError):
    """A folder does not hold whole LD."""


class PanelBlock(NamedTuple):
    correlations: np.ndarray
    loadings: np.ndarray  # (variants, rank): their part of the term across blocks
    ridge: float = 0.0  # from an earlier rounding


class _Prepared(NamedTuple):
    rows: Rounded
    loadings: np.ndarray
    values: np.ndarray
    vectors: np.ndarray


def _prepared(block: PanelBlock) -> _Prepared:
    values, vectors = np.linalg.eigh(block.correlations)
    entries, ridge = rounded(block.correlations - block.loadings @ block.loadings.T, np.int16)
    integers = np.rint(vectors * ONE).astype(np.int16, order="C")
    return _Prepared(Rounded(entries, ridge + block.ridge), block.loadings, values, integers)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while data := file.read(_CHECKED_BYTES):
            checksum = zlib.crc32(data, checksum)
    return checksum


def write_ld(folder: Path, blocks: Iterable[PanelBlock], ld_n: float | None, variants: pd.DataFrame) -> None:
    """The files appear once all are written, and the index, which holds the others' checksums, appears last."""
    require_writable(folder)
    loadings, values = [], []
    with replacing(*(folder / name for name in _FILES)) as drafts:
        with drafts[0].open("w+b") as for_rows, drafts[1].open("wb") as for_vectors:

            def each_rounded() -> Iterator[Rounded]:
                for block in in_order(_prepared, blocks):
                    for_vectors.write(block.vectors.data)
                    loadings.append(block.loadings)
                    values.append(block.values)
                    yield block.rows

            rows = write_rows(for_rows, each_rounded(), np.int16)
        across = np.concatenate(loadings, dtype=np.float32)
        variants.reset_index(drop=True).to_feather(drafts[2])
        index = {
            "format": _FORMAT,
            "checksums": in_parallel(_checksum, drafts[:-1]),
            "ld_n": np.nan if ld_n is None else ld_n,
            "loadings": across,
            "values": np.concatenate(values, dtype=np.float32),
            **{name: getattr(rows, name) for name in Rows._fields[1:]},
            **PackedLD(rows, across, np.ones(across.shape[1], np.float32)).neighbourhood._asdict(),
        }
        del rows  # a mapped file cannot be renamed on every system
        np.savez(drafts[3], **index)


def is_stored_ld(folder: Path) -> bool:
    """Whether it has any of the files, whole or not."""
    return any((folder / name).is_file() for name in _FILES)


def _checked_index(folder: Path) -> dict[str, np.ndarray]:
    if missing := [name for name in _FILES if not (folder / name).is_file()]:
        raise DamagedError(f"{folder} holds no stored LD: it lacks {missing[0]}. `vebjax ld` makes such a folder")
    try:
        with (folder / _INDEX).open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
            index = dict(stored)
        version, checksums = index["format"], index["checksums"]
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError, OSError, NotImplementedError):
        raise DamagedError(f"{folder / _INDEX} is damaged: make the stored LD again") from None
    if version != _FORMAT:
        raise DamagedError(f"{folder} has format {version}, and this vebjax reads {_FORMAT}: make the stored LD again")
    paths = [folder / name for name in _FILES[:-1]]
    for path, found, wanted in zip(paths, in_parallel(_checksum, paths), checksums, strict=True):
        if found != wanted:
            raise DamagedError(f"{path} is damaged: make the stored LD again")
    return index


class StoredLD(PackedLD):
    """LD that was prepared once, for any number of traits. It serves as `ld` in `fit_summary`.

    Correlations are 16-bit integers in a memory-mapped file. Beside them lie each block's eigenvectors and each
    variant's neighbours. It is a sequence of its blocks, and `ld_n` is the size of their panel.

    Args:
        folder: made by `StoredLD.create`, `Panel.store_ld` or `vebjax ld`. Its checksums are verified.
    """

    def __init__(self, folder: str | os.PathLike) -> None:
        self.folder = Path(folder).absolute()
        index = _checked_index(self.folder)
        rows = Rows(map_pages(self.folder / _ROWS, np.int16), *(index[name] for name in Rows._fields[1:]))
        ld_n = None if np.isnan(index["ld_n"]) else float(index["ld_n"])
        super().__init__(rows, index["loadings"], np.ones(index["loadings"].shape[1], np.float32), ld_n)
        self.neighbourhood = Neighbourhood(*(index[name] for name in Neighbourhood._fields))
        self.checksums, self._values = index["checksums"], index["values"]
        self._vector_starts = np.cumsum([0, *np.diff(rows.edges) ** 2])

    @classmethod
    def create(
        cls, folder: str | os.PathLike, blocks: Sequence, ld_n: float | None = None, progress: bool | None = None
    ) -> Self:
        """Prepare LD in a folder, which replaces any that it held, and open it.

        Args:
            folder: it is made if need be.
            blocks: a sequence of correlation matrices, which may be lazy. They are taken as independent.
            ld_n: the size of the outside panel that they came from; None if they are the study's own.
            progress: whether to show a bar.
        """
        ld_n = None if ld_n is None else float(check.positive("ld_n", ld_n, (0,)))
        each = (PanelBlock(block, np.zeros((len(block), 0))) for block in checked_blocks(blocks, "blocks"))
        write_ld(Path(folder), progress_bar(progress, each, total=len(blocks), desc="LD blocks"), ld_n, pd.DataFrame())
        return cls(folder)

    def __reduce__(self) -> tuple:
        return type(self), (self.folder,)

    def __repr__(self) -> str:
        return f"<StoredLD of {self.p} variants in {len(self)} blocks, at {self.folder}>"

    @cached_property
    def variants(self) -> pd.DataFrame:
        """As in a `Panel`, with each variant's mean, sd and missing calls."""
        table = pd.read_feather(self.folder / _VARIANTS)
        if table.empty:
            raise ValueError(
                f"the LD in {self.folder} was made from matrices, so it has no alleles to match a GWAS file to: "
                "give it to vb.fit_summary, or make it from genotypes with `vebjax ld`"
            )
        return table

    def describe(self, variants: np.ndarray) -> pd.DataFrame:
        """The mean, SD and number of missing calls that each of these variants had in the panel."""
        return self.variants[["mean", "sd", "missing"]].iloc[variants]

    def block(self, number: int) -> Block:
        # Read and not mapped, since each is needed once and would stay in memory.
        span, (start, end) = self.span(number), self._vector_starts[number : number + 2]
        integers = np.fromfile(self.folder / _VECTORS, np.int16, end - start, offset=2 * start)
        vectors = integers.reshape(span.stop - span.start, -1) * np.float32(1 / ONE)
        return DecomposedBlock(lambda: self[number], self.rows.ridges[number], (self._values[span], vectors))

    def blocks_among(self, variants: np.ndarray) -> Iterator[PanelBlock]:
        """What is left of each block with only these variants, which are in rising order."""
        for number, own in enumerate(np.split(variants, np.searchsorted(variants, self.rows.edges[1:-1]))):
            if len(inside := own - self.rows.edges[number]):
                yield PanelBlock(self[number][np.ix_(inside, inside)], self.loadings[own], self.rows.ridges[number])
