"""One set of PLINK files: .bed, .bim and .fam, or PLINK 2's .pgen, .pvar and .psam."""

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from vebjax.io.headers import WHITESPACE, Header, NoHeaderError, find_header, key, number_columns
from vebjax.io.tables import Table, load_table, stream_table
from vebjax.model.packing import Coding

# For each kind of genotype file: the endings of its list of variants, and of its list of samples.
_COMPANIONS = {".bed": ((".bim", ".bim.zst"), (".fam",)), ".pgen": ((".pvar", ".pvar.zst", ".bim"), (".psam", ".fam"))}
GENOTYPE_SUFFIXES = tuple(_COMPANIONS)
_SUFFIXES = (*GENOTYPE_SUFFIXES, ".bim", ".fam", ".pvar", ".psam")
_IMPORTS = {
    ".vcf": "--vcf {}",
    ".vcf.gz": "--vcf {}",
    ".vcf.bgz": "--vcf {}",
    ".bcf": "--bcf {}",
    ".bgen": "--bgen {} ref-first --sample FILE.sample",
    ".ped": "--ped {} --map FILE.map",
}
_BIM_HEADER = Header(0, WHITESPACE, ["CHROM", "ID", "CM", "POS", "ALT", "REF"], 6)
_VARIANT_KEYS = {"chrom", "pos", "id", "ref", "alt"}
_FAM_COLUMNS = ["FID", "IID", "PAT", "MAT", "SEX"]
_BED_MAGIC = b"\x6c\x1b\x01"  # the last byte says that each variant's calls lie together
NO_FAMILY = "0"

CALLS, DOSAGES = Coding(2), Coding(16, step=2.0**-14)  # the second is PLINK 2's own, so nothing is rounded
# For each byte of a .bed, its four counts of the first allele.
_BED_CODES = np.array([2, CALLS.top, 1, 0], np.uint8)[np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3]


Result = TypeVar("Result")


class _NotCallsError(ValueError):
    """Dosages were met where whole counts were asked for."""


def in_least_coding(read: Callable[[Coding], Result]) -> Result:
    """Read as calls, or else as dosages: a .pgen file does not say beforehand which it holds."""
    with contextlib.suppress(_NotCallsError):
        return read(CALLS)
    return read(DOSAGES)


class Files(NamedTuple):
    genotypes: Path
    variants: Path
    samples: Path


def _genotype_file(path: Path) -> Path | None:
    stem = path.with_suffix("") if path.suffix in _SUFFIXES else path
    candidates = [path] if path.suffix in GENOTYPE_SUFFIXES else [Path(f"{stem}{end}") for end in GENOTYPE_SUFFIXES]
    return next(filter(Path.is_file, candidates), None)


def _import_option(path: Path) -> str | None:
    """How plink2 reads a file of genotypes in another format."""
    return next((option.format(path) for end, option in _IMPORTS.items() if path.name.lower().endswith(end)), None)


def holds_genotypes(path: Path) -> bool:
    """Whether a path names genotypes, by a file or a PLINK prefix, and not a table."""
    is_prefix = not path.is_file() and _genotype_file(path) is not None
    return is_prefix or path.suffix in _SUFFIXES or _import_option(path) is not None


def locate(path: Path) -> Files:
    """The three files of a PLINK prefix, which may be given with an ending."""
    if (genotypes := _genotype_file(path)) is None:
        if option := _import_option(path):
            raise ValueError(
                f"{path} is not in PLINK's format: convert it with `plink2 {option} --make-pgen --out NEW`"
            )
        raise FileNotFoundError(f"there are no PLINK files at {path}: a prefix needs a .bed or .pgen file")
    companions = []
    for endings in _COMPANIONS[genotypes.suffix]:
        candidates = [genotypes.with_suffix(ending) for ending in endings]
        if not (present := list(filter(Path.is_file, candidates))):
            raise FileNotFoundError(f"{candidates[0]} does not exist, and {genotypes} needs it")
        companions.append(present[0])
    return Files(genotypes, *companions)


def read_sample_table(path: Path, leading: list[str], stem: str) -> Table:
    """A table with an IID column. Without a header, its columns are `leading`, then STEM1, STEM2 and so on."""
    try:
        header = find_header(path, lambda names: "iid" in names, "an IID column")
    except NoHeaderError:
        header = number_columns(path, leading, stem)
        if header.width < 2:
            raise
    return load_table(path, header)


def _read_samples(path: Path) -> Table:
    table = read_sample_table(path, _FAM_COLUMNS, "PHENO")
    return table if table.has("FID") else table.with_text({"FID": pd.Series([NO_FAMILY] * len(table))})


def _variant_rows(table: Table) -> pd.DataFrame:
    alternates = table.text(table.find("ALT")).str.upper()
    return pd.DataFrame(
        {
            "id": table.text(table.find("ID")),
            "chromosome": table.text(table.find("CHROM")),
            "position": table.whole_number(table.find("POS")),
            "effect_allele": alternates.str.replace(",.*", "", regex=True),
            "other_allele": table.text(table.find("REF")).str.upper(),
            "allele_count": (2 + alternates.str.count(",")).astype(np.uint8),
        }
    )


def _read_variants(path: Path) -> pd.DataFrame:
    try:
        header = find_header(path, _VARIANT_KEYS.issubset, "CHROM, POS, ID, REF and ALT")
    except NoHeaderError:
        header = _BIM_HEADER
    columns = [name for name in header.names if key(name) in _VARIANT_KEYS]
    return pd.concat(map(_variant_rows, stream_table(path, header, columns)), ignore_index=True)


Reader = Callable[[np.ndarray, Coding], np.ndarray]


def _bed_reader(files: Files, sample_count: int, allele_counts: np.ndarray) -> Reader:
    path, shape = files.genotypes.resolve(), (len(allele_counts), -(-sample_count // 4))
    if path.stat().st_size != len(_BED_MAGIC) + shape[0] * shape[1]:
        raise ValueError("its size is wrong")
    with path.open("rb") as file:
        if file.read(len(_BED_MAGIC)) != _BED_MAGIC:
            raise ValueError("it does not start as a .bed file should: write it again with plink2 --make-bed")

    def read(variants: np.ndarray, coding: Coding) -> np.ndarray:
        # A new map for each read lets go of its pages, which would otherwise count as the process's memory.
        packed = np.asarray(np.memmap(path, np.uint8, "r", len(_BED_MAGIC), shape))[variants]
        calls = _BED_CODES.take(packed, axis=0, mode="wrap").reshape(-1, 4 * shape[1])[:, :sample_count]
        return calls if coding == CALLS else np.append(np.arange(3) / coding.step, coding.top).astype(np.uint16)[calls]

    return read


def _pgen_reader(files: Files, sample_count: int, allele_counts: np.ndarray) -> Reader:
    from pgenlib import PgenReader

    offsets = np.append(0, np.cumsum(allele_counts)).astype(np.uintp) if allele_counts.max() > 2 else None
    pgen = PgenReader(bytes(files.genotypes), sample_count, len(allele_counts), allele_idx_offsets=offsets)
    in_use = threading.Lock()

    def read(variants: np.ndarray, coding: Coding) -> np.ndarray:
        dosages = np.empty((len(variants), sample_count), np.float32)
        with in_use:
            for row, variant in zip(dosages, variants, strict=True):
                try:
                    pgen.read_dosages(variant, row)
                except RuntimeError as error:
                    raise ValueError(f"{files.genotypes} cannot be read at variant {variant + 1}: {error}") from None
        dosages /= coding.step
        np.copyto(dosages, coding.top, where=dosages < 0)  # pgenlib marks a missing call with −9
        codes = dosages.astype(np.min_scalar_type(coding.top))
        if (codes != dosages).any():
            raise _NotCallsError(f"{files.genotypes} holds dosages")
        return codes

    return read


class Fileset(NamedTuple):
    """`read(variants, coding)` gives (variants, samples) codes of the first allele's count, the top one if missing."""

    files: Files
    variants: pd.DataFrame
    samples: Table
    read: Reader


def open_fileset(files: Files) -> Fileset:
    """Read the lists of variants and samples, and check the genotypes against them."""
    variants, samples = _read_variants(files.variants), _read_samples(files.samples)
    reader = _bed_reader if files.genotypes.suffix == ".bed" else _pgen_reader
    try:
        read = reader(files, len(samples), variants.pop("allele_count").to_numpy())
    except (ValueError, RuntimeError) as error:
        raise ValueError(
            f"{files.genotypes} is damaged, or does not hold the {len(variants)} variants of {files.variants.name} "
            f"and the {len(samples)} samples of {files.samples.name} ({error})"
        ) from None
    return Fileset(files, variants, samples, read)
