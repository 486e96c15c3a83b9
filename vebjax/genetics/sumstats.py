"""Read the results of a GWAS, in any of `formats.FORMATS`, as one table."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from vebjax.genetics.formats import FACTORS, KNOWN_NAMES, Layout, column_key, lay_out, recognise
from vebjax.genetics.paths import Paths, expand
from vebjax.genetics.variants import chromosome_names
from vebjax.io.headers import find_header, key
from vebjax.io.tables import Table, category_keys, release_memory, stream_table

_SITE = r"(?i)^(?:chr)?(?P<chrom>\d{1,2}|[XY]|MT?)[:_](?P<pos>\d+)(?:[:_](?P<ref>[A-Z]+)[:_](?P<alt>[A-Z]+)$|[:_]|$)"
_VCF_KEYS = ("ES", "SE", "EZ", "SS", "NC", "AF", "SI")
_VCF_FIXED_COLUMNS = 9  # CHROM to FORMAT, after which each study has one
_LEAST_KNOWN_NAMES = 3  # a line with fewer is a title


class _Block(NamedTuple):
    rows: pa.Table
    is_binary: bool
    case_shares: np.ndarray


def _site_parts(ids: pd.Series) -> dict[str, pd.Series]:
    """What IDs such as 1:100:A:G say. Other IDs give empty text."""
    parts = pc.extract_regex(pa.array(ids), _SITE)
    return {field.name: pd.Series(pc.struct_field(parts, field.name), dtype="str").fillna("") for field in parts.type}


def _unpack_id(table: Table) -> Table:
    return table.with_text(_site_parts(table.text(table.find("variant"))))


def _unpack_vcf(table: Table) -> Table:
    """Each row's FORMAT lists the keys of the values in its last cell, which may stop early."""
    listings = table.text(table.find("format"))
    values = pc.split_pattern(pa.array(table.text(table.columns[-1]) + ":" * 2 * len(_VCF_KEYS)), ":")
    columns = dict.fromkeys(_VCF_KEYS, pd.Series("", listings.index, "str"))
    for listing in listings.unique():
        for place, name in enumerate(listing.split(":")):
            if name in columns:
                cells = pd.Series(pc.list_element(values, place), dtype="str")
                columns[name] = columns[name].mask(listings == listing, cells)
    return table.with_text(columns)


# For each packing: what unpacks it, and the columns that this adds.
_UNPACKERS = {"id": (_unpack_id, ("chrom", "pos", "ref", "alt")), "vcf": (_unpack_vcf, _VCF_KEYS)}


class _Fields:
    """A block's values by field. Each row takes the first of the field's columns that is filled there."""

    def __init__(self, table: Table, layout: Layout) -> None:
        self.table, self.layout = table, layout

    def columns(self, field: str) -> list[str]:
        return self.layout.columns.get(field, [])

    def text(self, field: str) -> pd.Series:
        values = pd.Series(pa.repeat("", len(self.table)), dtype="str")
        for column in self.columns(field):
            values = values.mask(values == "", self.table.labels(column))
        return values

    def number(self, field: str) -> np.ndarray:
        values = np.full(len(self.table), np.nan)
        for column in self.columns(field):
            if np.isnan(values).any():
                values = _fill(values, self.table.number(column) * FACTORS.get(column_key(column), 1))
        return _fill(values, self.layout.counts.get(field, np.nan))

    def other_allele(self, effect: pd.Series) -> pd.Series:
        other = self.text("")
        for column in self.columns("other_allele"):
            alleles = self.table.labels(column).str.upper()
            other = other.mask((other == "") & (alleles != effect), alleles)
        return other


def _fill(values: np.ndarray, stand_ins: np.ndarray | float) -> np.ndarray:
    return np.where(np.isnan(values), stand_ins, values)


def _proportion(values: np.ndarray) -> np.ndarray:
    """Codes such as −9 are missing."""
    return np.where((values >= 0) & (values <= 1), values, np.nan)


def _identities(fields: _Fields) -> dict[str, pd.Series]:
    ids, chromosome, position = fields.text("id"), fields.text("chromosome"), fields.number("position")
    if np.isnan(position).all() or (chromosome == "").all():
        parts = _site_parts(ids)
        chromosome, position = parts["chrom"], parts["pos"].replace("", "nan").astype(float)
    effect = fields.text("effect_allele").str.upper()
    return {
        "id": ids,
        "chromosome": chromosome_names(chromosome, fields.layout.format.chromosomes),
        "position": position,
        "effect_allele": effect,
        "other_allele": fields.other_allele(effect),
    }


@np.errstate(divide="ignore", invalid="ignore")
def _statistics(fields: _Fields, ratio: np.ndarray) -> dict[str, np.ndarray]:
    """The effect, its standard error and their ratio, from whichever two the row has."""
    if (ratio < 0).any():
        column = fields.columns("odds_ratio")[0]
        complaint = f"cannot be an odds ratio. If these are logarithms, give --column beta={column}"
        raise fields.table.error(int(np.argmax(ratio < 0)), column, complaint)
    beta, se = _fill(fields.number("beta"), np.log(ratio)), fields.number("se")
    z = beta / se
    if np.isnan(z).any():
        z = _fill(z, fields.number("z"))
    if np.isnan(se).all() and np.isnan(z).all():
        from scipy.special import ndtri

        z = -np.sign(beta) * ndtri(fields.number("p") / 2)
    implied = beta / z
    se = _fill(se, np.where(np.isfinite(implied) & (implied != 0), implied, np.nan))
    return {"beta": _fill(beta, z * se), "se": se, "z": z}


def _first_reason(problems: Mapping[str, pd.Series]) -> pd.api.extensions.ExtensionArray:
    """For each row, the first of the reasons whose mask is true there, or an empty one."""
    masks = [np.asarray(mask, bool) for mask in problems.values()]
    codes = np.select(masks, np.arange(1, len(masks) + 1, dtype=np.int8), 0)
    return pd.array(["", *problems], dtype="str").take(codes)


def _read_block(table: Table, layout: Layout) -> _Block:
    fields = _Fields(table, layout)
    ratio, cases = fields.number("odds_ratio"), fields.number("cases")
    total = _fill(cases + fields.number("controls"), fields.number("n"))
    frequency = _fill(_proportion(fields.number("frequency")), 1 - _proportion(fields.number("other_frequency")))
    rows = pd.DataFrame(_identities(fields) | _statistics(fields, ratio) | {"n": total, "frequency": frequency})
    if fields.columns("n_effective"):
        rows["n_effective"] = fields.number("n_effective")
    if fields.columns("maf"):
        rows["maf"] = _proportion(fields.number("maf"))
    if fields.columns("info"):
        rows["info"] = table.readable_number(fields.columns("info")[0])  # some files keep remarks under this name

    # PLINK 2 marks a fit that stopped early as UNFINISHED, and still reports its estimate.
    has_error = ~fields.text("error").isin(["", "UNFINISHED"]) | (fields.text("remark") == "TEST_FAIL")
    lacks_other_allele = (rows["other_allele"] == "") & layout.format.lists_other_allele
    rows["reason"] = _first_reason(
        {
            "not the additive test": ~category_keys(fields.text("test")).isin(["add", ""]),
            "the association test failed": has_error | (fields.number("converged") == 0),
            "standard error is not positive": rows["se"] <= 0,
            "missing statistic": ~np.isfinite(rows["z"]) | np.isinf(rows["se"]),
            "missing allele": (rows["effect_allele"] == "") | lacks_other_allele,
        }
    )
    is_binary = np.isfinite(ratio).any() or (cases > 0).any() or (fields.text("case_control") != "").any()
    is_counted = (cases > 0) & (total > cases)
    # Copied into Arrow's memory, which unlike that of small NumPy arrays can be handed back.
    packed = pa.Table.from_pandas(rows.assign(line=table.lines), preserve_index=False).take(np.arange(len(rows)))
    return _Block(packed, bool(is_binary), cases[is_counted] / total[is_counted])


def _open(path: Path, mapped: Mapping[str, str]) -> tuple[Layout, Iterator[Table]]:
    known = KNOWN_NAMES | set(map(column_key, mapped.values()))
    header = find_header(
        path,
        lambda names: len(set(map(column_key, names)) & known) >= _LEAST_KNOWN_NAMES,
        "the columns of a GWAS, such as SNP, A1, A2, BETA and SE (name your own with --column FIELD=NAME)",
    )
    kind = recognise(header.names)
    if kind.packing is None:
        layout = lay_out(path, header.names, kind, mapped)
        return layout, stream_table(path, header, [name for names in layout.columns.values() for name in names])
    if kind.packing == "vcf" and len(header.names) != _VCF_FIXED_COLUMNS + 1:
        raise ValueError(f"{path} must hold the results of one study: pick it with bcftools view -s")
    unpack, added = _UNPACKERS[kind.packing]
    names = [name for name in header.names if key(name) not in added]
    return lay_out(path, [*names, *added], kind, mapped), map(unpack, stream_table(path, header, names))


def _describe(layout: Layout) -> str:
    """A frequency or sample size that the reader does not know is easy to miss, so those taken are named too."""
    shown = {"frequency": "frequency", "n": "sample size", "n_effective": "effective sample size", "cases": "cases"}
    others = "".join(
        f"; {what}: {layout.columns[field][0]}" for field, what in shown.items() if field in layout.columns
    )
    return f"Format: {layout.format.name}. Effect allele: {layout.columns['effect_allele'][0]}{others}."


def _joined(blocks: list[pa.Table]) -> pd.DataFrame:
    """Empties `blocks`, and lets each column go as it is copied, so that the rows are never held twice."""
    table, columns = pa.concat_tables(blocks, promote_options="default"), {}
    blocks.clear()
    for name in table.column_names:
        columns[name] = table[name].to_pandas().copy()  # a copy, since Arrow's own numbers are read-only
        table = table.drop_columns(name)
        release_memory()
    return pd.DataFrame(columns, copy=False)


def read_sumstats(path: Paths, columns: Mapping[str, str] | None = None) -> pd.DataFrame:
    """One row for each row of a GWAS file, indexed by line number.

    Args:
        path: a file, a list of files, or a pattern such as "chr*.tsv.gz".
        columns: the file's own column for any of `formats.FIELDS`, such as {"effect_allele": "A2"}.

    The columns are id, chromosome, position, effect_allele, other_allele, beta, se, z, n (the total), frequency (of
    the effect allele), and `reason`, which is empty unless the row is unusable. What the file lacks is missing.
    There is also n_effective, maf or info where the file has it, and `file` where there are several files.
    `attrs` holds `binary`, `case_fraction`, and in `layouts` a sentence on how the files were read.
    """
    paths, layouts, lengths = expand(path), [], []
    blocks, shares, is_binary = [], [], False
    for each in paths:
        layout, tables = _open(each, columns or {})
        layouts.append(layout)
        lengths.append(0)
        for block in (_read_block(table, layout) for table in tables):
            blocks.append(block.rows)
            shares.append(block.case_shares)
            lengths[-1] += len(block.rows)
            is_binary |= block.is_binary
    frame = _joined(blocks).set_index("line")
    if len(paths) > 1:
        frame["file"] = pd.Categorical(list(map(str, paths))).repeat(lengths)
    frame.attrs = {
        "binary": is_binary,
        "case_fraction": float(np.median(np.concatenate(shares))) if any(map(len, shares)) else None,
        "layouts": list(dict.fromkeys(map(_describe, layouts))),
        "columns": {field: names[0] for field, names in layouts[0].columns.items()},
    }
    return frame
