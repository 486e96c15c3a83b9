"""Tables of annotations, joined to variants by ID or position."""

import numpy as np
import pandas as pd

from vebjax.genetics.matching import match_variants
from vebjax.genetics.paths import Paths, expand
from vebjax.genetics.variants import chromosome_names
from vebjax.io import validation as check
from vebjax.io.headers import find_header, key
from vebjax.io.tables import stream_table

# The names of the columns that say which variant a row is. LDSC's .annot files have CHR, BP, SNP and CM.
_NAMES = {
    "id": ("id", "snp", "rsid", "variant_id", "markername"),
    "chromosome": ("chromosome", "chr", "chrom"),
    "position": ("position", "bp", "pos", "base_pair_location"),
}
_IGNORED = ("cm", "a1", "a2", "ref", "alt", "effect_allele", "other_allele")
_LEAST_FOUND = 0.5  # of the variants; with fewer, the table is more likely of other variants than incomplete


def _key_columns(names: list) -> dict[str, str]:
    """The table's column for each field that it has."""
    by_key = {key(str(name)): name for name in names}
    found = {field: [by_key[name] for name in known if name in by_key] for field, known in _NAMES.items()}
    return {field: columns[0] for field, columns in found.items() if columns}


def _names_variants(names: set[str]) -> bool:
    fields = set(_key_columns(list(names)))
    return "id" in fields or {"chromosome", "position"} <= fields


def _value_columns(names: list) -> list:
    others = {*_IGNORED, *(name for known in _NAMES.values() for name in known), ""}
    return [name for name in names if key(str(name)) not in others]


def read_annotations(source: pd.DataFrame | Paths) -> pd.DataFrame:
    """With the columns id, chromosome and position, which may be empty, and then the annotations.

    Args:
        source: files with the same columns, or a frame. One that names no variant in its columns has IDs as its index.
    """
    if isinstance(source, pd.DataFrame):
        keys, names = _key_columns(list(source)), _value_columns(list(source))
        fields = {field: source[column].to_numpy() for field, column in keys.items()}
        fields |= {} if _names_variants(set(source)) else {"id": source.index.to_numpy()}
        return _table(
            "annotations", fields, names, check.numeric("annotations", source[names], (2,)) if names else None
        )
    pieces: list[pd.DataFrame] = []
    for path in expand(source):
        header = find_header(path, _names_variants, "a column of IDs (SNP), or of chromosomes and positions (CHR, BP)")
        keys, names = _key_columns(header.names), _value_columns(header.names)
        if pieces and set(names) != set(pieces[0].columns[len(_NAMES) :]):
            raise ValueError(f"{path} has other annotations than the file before it: join them into one table")
        for rows in stream_table(path, header, [*keys.values(), *names]):
            fields = {field: (rows.number if field == "position" else rows.labels)(keys[field]) for field in keys}
            pieces.append(_table(str(path), fields, names, rows.numbers(names) if names else None))
    return pd.concat(pieces, ignore_index=True)


def _table(source: str, fields: dict, names: list, values: np.ndarray | None) -> pd.DataFrame:
    if values is None:
        raise ValueError(f"{source} has no column of annotations, beside those that name the variants")
    if (is_infinite := np.isinf(values).any(axis=0)).any():
        raise ValueError(f"the annotation {names[is_infinite.argmax()]!r} in {source} has an infinite value")
    variants = pd.DataFrame({"id": "", "chromosome": "", "position": np.nan} | fields)
    variants = variants.assign(id=variants["id"].astype("str"), chromosome=chromosome_names(variants["chromosome"]))
    return variants.join(pd.DataFrame(values, columns=names))


def annotations_of(variants: pd.DataFrame, annotations: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """A row for each variant, and notes. What the table lacks takes the annotation's mean, which moves nothing."""
    # Annotations belong to a site, so all are given the same alleles.
    alleles = {"effect_allele": "A", "other_allele": "C"}
    matches = match_variants(variants[list(_NAMES)].assign(**alleles), annotations[list(_NAMES)].assign(**alleles))
    is_found = matches.reason == 0
    if is_found.mean() < _LEAST_FOUND:
        raise ValueError(
            f"only {is_found.sum()} of the {len(variants)} variants to fit are in the table of annotations. It must "
            "list them all, with a 0 where an annotation does not apply, by their IDs or their positions in one build"
        )
    table = annotations.iloc[matches.panel_index, len(_NAMES) :].reset_index(drop=True)
    table[~is_found] = np.nan
    varies = table.max() > table.min()
    if not varies.any():
        raise ValueError("every annotation is the same for all the variants to fit")
    table, notes = table.loc[:, varies], []
    if not varies.all():
        notes.append(f"Annotations that do not vary were left out: {', '.join(map(str, varies.index[~varies]))}.")
    if lacking := table.isna().any(axis=1).sum():
        notes.append(f"{lacking} variants lack an annotation, and took its mean.")
    return table.fillna(table.mean()), notes
