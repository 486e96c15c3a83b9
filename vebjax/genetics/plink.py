"""One set of PLINK files: .bed, .bim and .fam, or PLINK 2's .pgen, .pvar and .psam."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from vebjax.io.headers import WHITESPACE, Header, NoHeaderError, find_header, key, number_columns
from vebjax.io.tables import Table, load_table, stream_table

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
_BED_MAGIC_BYTES = 3
NO_FAMILY = "0"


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


Reader = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _bed_reader(files: Files, sample_count: int, allele_counts: np.ndarray) -> Reader:
    from bed_reader import open_bed

    if files.genotypes.stat().st_size != _BED_MAGIC_BYTES + len(allele_counts) * -(-sample_count // 4):
        raise ValueError("its size is wrong")
    bed = open_bed(files.genotypes, iid_count=sample_count, sid_count=len(allele_counts))
    return lambda variants, samples: bed.read(np.s_[samples, variants], dtype="float64")


def _pgen_reader(files: Files, sample_count: int, allele_counts: np.ndarray) -> Reader:
    from pgenlib import PgenReader

    offsets = np.append(0, np.cumsum(allele_counts)).astype(np.uintp) if allele_counts.max() > 2 else None
    pgen = PgenReader(bytes(files.genotypes), sample_count, len(allele_counts), allele_idx_offsets=offsets)

    def read(variants: np.ndarray, samples: np.ndarray) -> np.ndarray:
        dosages, one = np.empty((len(variants), len(samples))), np.empty(sample_count)
        for row, variant in zip(dosages, variants, strict=True):
            try:
                pgen.read_dosages(variant, one)
            except RuntimeError as error:
                raise ValueError(f"{files.genotypes} cannot be read at variant {variant + 1}: {error}") from None
            row[:] = one[samples]
        dosages[dosages < 0] = np.nan  # pgenlib marks a missing call with −9
        return dosages.T

    return read


class Fileset(NamedTuple):
    """`read(variants, samples)` gives (samples, variants) counts of the first allele, with NaN for a missing call."""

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
