"""Find variants among a panel's, by position and alleles with the ID as a help."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from vebjax.genetics.variants import ALLELES, chromosome_names
from vebjax.io.tables import MISSING, release_memory

NOT_IN_PANEL = "not in the panel"
OTHER_ALLELES = "alleles differ from the panel's"
SEVERAL_MATCHES = "matches several of the panel's variants"
STRAND_AMBIGUOUS = "strand-ambiguous (A/T or C/G)"
REASONS = ("", NOT_IN_PANEL, OTHER_ALLELES, SEVERAL_MATCHES, STRAND_AMBIGUOUS)

# Alleles are numbered with these first, so that a base and its complement add up to 3.
_FIRST_ALLELES = ("A", "C", "G", "T", "", "0", ".")
_BASES = 4
_ABSENT = -1  # the code of what is missing, or is nowhere in the panel
_POSITIONS = 2**40  # more than any chromosome has
_MOST_SHARING = 100  # an ID or a position that more variants share is a placeholder
_CHUNK = 2**20  # rows matched at once, which bounds the memory


class _Coded(NamedTuple):
    """Variants as whole numbers, which are equal where IDs, sites or alleles are."""

    name: np.ndarray
    site: np.ndarray
    effect: np.ndarray
    other: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "_Coded":
        return _Coded(*(column[rows] for column in self))


class Matches(NamedTuple):
    """For each variant: its row of the panel or −1, and a sign that is −1 where the alleles are swapped.

    `reason` is a place in `REASONS`, and 0 where the match holds. `by_position` is false where only the ID agrees.
    """

    panel_index: np.ndarray
    sign: np.ndarray
    reason: np.ndarray
    by_position: np.ndarray


def _text(values: pd.Series) -> pa.ChunkedArray:
    return pa.chunked_array(pa.array(values.astype("str")))


def _places(values: pa.ChunkedArray, known: pa.ChunkedArray) -> np.ndarray:
    """Where each value first stands in `known`."""
    return pc.index_in(values, known).fill_null(_ABSENT).to_numpy()


def _encode(variants: pd.DataFrame, panel: pd.DataFrame) -> tuple[_Coded, _Coded]:
    # One lookup serves both tables, since most of its time goes on indexing the panel's IDs.
    panel_ids, own_ids = (pc.ascii_lower(_text(table["id"])) for table in (panel, variants))
    names = _places(pa.chunked_array(panel_ids.chunks + own_ids.chunks), panel_ids)
    placeholders = _places(pc.ascii_lower(_text(pd.Series(MISSING))), panel_ids)
    names = np.where(np.isin(names, placeholders), _ABSENT, names)
    del panel_ids, own_ids
    release_memory()

    alleles = _text(pd.concat([pd.Series(_FIRST_ALLELES), *(panel[column].drop_duplicates() for column in ALLELES)]))
    chromosomes = _text(chromosome_names(panel["chromosome"].drop_duplicates()))

    def coded(table: pd.DataFrame, name: np.ndarray) -> _Coded:
        chromosome = _places(_text(chromosome_names(table["chromosome"])), chromosomes)
        position = table["position"].to_numpy(float)
        # A chromosome that the panel lacks still gives a site, which matches none.
        site = np.where(position > 0, (chromosome + 1.0) * _POSITIONS + position, _ABSENT).astype(np.int64)
        return _Coded(name, site, *(_places(_text(table[column]), alleles) for column in ALLELES))

    return coded(variants, names[len(panel) :]), coded(panel, names[: len(panel)])


def _is_same_build(ours: _Coded, theirs: _Coded) -> bool:
    """False if most variants that share an ID with one of the panel's, and with no other, lie elsewhere."""
    is_unique = np.bincount(theirs.name + 1, minlength=len(theirs.name) + 1)[1:] == 1
    named = np.flatnonzero((ours.name != _ABSENT) & (ours.site != _ABSENT))
    named = named[is_unique[ours.name[named]]]
    return 2 * np.sum(ours.site[named] == theirs.site[ours.name[named]]) >= len(named)


class _Index:
    """Finds all the panel's variants that have a key."""

    def __init__(self, keys: np.ndarray) -> None:
        self.order = np.argsort(keys, kind="stable")
        self.keys = keys[self.order]

    def pairs(self, keys: np.ndarray) -> np.ndarray:
        """(2, pairs): a place in `keys`, and a row of the panel with that key."""
        starts = np.searchsorted(self.keys, keys, "left")
        counts = np.searchsorted(self.keys, keys, "right") - starts
        counts[(keys == _ABSENT) | (counts > _MOST_SHARING)] = 0
        rows = np.repeat(np.arange(len(keys)), counts)
        steps = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
        return np.stack([rows, self.order[starts[rows] + steps]])


def _is_base(allele: np.ndarray) -> np.ndarray:
    return (allele >= 0) & (allele < _BASES)


def _is_unknown(allele: np.ndarray) -> np.ndarray:
    """PLINK writes 0 for an allele that no sample has, and PLINK 1.9's results leave out the other allele."""
    return (allele >= _BASES) & (allele < len(_FIRST_ALLELES))


def _complement(allele: np.ndarray) -> np.ndarray:
    return np.select([_is_base(allele), _is_unknown(allele)], [_BASES - 1 - allele, allele], _ABSENT)


def _is_palindrome(variants: _Coded) -> np.ndarray:
    return _is_base(variants.effect) & (_complement(variants.effect) == variants.other)


def _same_alleles(effect: np.ndarray, other: np.ndarray, theirs: _Coded) -> np.ndarray:
    """One allele agrees, and the other agrees or is unknown."""
    effects_agree = (effect == theirs.effect) & ~_is_unknown(effect)
    others_agree = (other == theirs.other) & ~_is_unknown(other)
    effect_is_open = _is_unknown(effect) | _is_unknown(theirs.effect)
    other_is_open = _is_unknown(other) | _is_unknown(theirs.other)
    return effects_agree & (others_agree | other_is_open) | others_agree & effect_is_open


def _orient(ours: _Coded, theirs: _Coded) -> tuple[np.ndarray, np.ndarray]:
    """For pairs of variants: the sign, 0 where the alleles cannot agree, and whether it took the other strand."""
    effect, other = _complement(ours.effect), _complement(ours.other)
    orientations = [(ours.effect, ours.other), (ours.other, ours.effect), (effect, other), (other, effect)]
    fits = [_same_alleles(first, second, theirs) for first, second in orientations]
    return np.select(fits, [1, -1, 1, -1], 0), ~(fits[0] | fits[1])


def _choose(ours: _Coded, theirs: _Coded, names: _Index, sites: _Index, keep_ambiguous: bool) -> Matches:
    """The best of the panel's variants that share each variant's site or ID."""
    at_site, by_name = sites.pairs(ours.site), names.pairs(ours.name)
    is_elsewhere = (ours.site[by_name[0]] != theirs.site[by_name[1]]) | ~np.isin(by_name[0], at_site[0])
    rows, candidates = np.hstack([at_site, by_name[:, is_elsewhere]])
    by_position = np.arange(len(rows)) < at_site.shape[1]
    own, candidate = ours.take(rows), theirs.take(candidates)
    sign, is_flipped = _orient(own, candidate)
    names_differ = (own.name != candidate.name) | (own.name == _ABSENT)
    # Alleles count for most, then the site, then the ID, then the strand.
    demerit = 8 * (sign == 0) + 4 * ~by_position + 2 * names_differ + is_flipped

    order = np.argsort(16 * rows + demerit, kind="stable")
    best = order[np.diff(rows[order], prepend=-1) > 0]
    chosen = np.zeros(len(ours.name), int)
    chosen[rows[best]] = best
    # A panel may list one variant twice, and then either copy serves.
    is_rival = (demerit == demerit[chosen[rows]]) & (candidates != candidates[chosen[rows]])
    is_rival &= ~by_position | (sign != sign[chosen[rows]])
    is_palindrome = _is_palindrome(own) | _is_palindrome(candidate)
    problems = {
        OTHER_ALLELES: sign[best] == 0,
        SEVERAL_MATCHES: np.isin(rows[best], rows[is_rival]),
        STRAND_AMBIGUOUS: is_palindrome[best] & (not keep_ambiguous),
    }
    reason = np.select(list(problems.values()), list(map(REASONS.index, problems)), 0)

    def spread(values: np.ndarray, default: int, dtype: type) -> np.ndarray:
        whole: np.ndarray = np.full(len(ours.name), default, dtype)
        whole[rows[best]] = values
        return whole

    return Matches(
        spread(candidates[best], -1, np.int32),
        spread(sign[best], 0, np.int8),
        spread(reason, REASONS.index(NOT_IN_PANEL), np.int8),
        spread(by_position[best], False, bool),
    )


def match_variants(variants: pd.DataFrame, panel: pd.DataFrame, keep_ambiguous: bool = False) -> Matches:
    """Match through swapped alleles and flipped strands. Where the IDs show another genome build, only they count.

    Args:
        variants, panel: tables with id, chromosome, position, effect_allele and other_allele.
        keep_ambiguous: take A/T and C/G variants to be on the same strand in both.
    """
    ours, theirs = _encode(variants, panel)
    if not _is_same_build(ours, theirs):
        ours.site[:] = _ABSENT
    names, sites = _Index(theirs.name), _Index(theirs.site)
    chunks = (ours.take(slice(start, start + _CHUNK)) for start in range(0, max(len(variants), 1), _CHUNK))
    pieces = [_choose(chunk, theirs, names, sites, keep_ambiguous) for chunk in chunks]
    matches = Matches(*map(np.concatenate, zip(*pieces, strict=True)))

    # An ID does not lead to a variant that another row has found at its own site.
    is_taken = np.zeros(len(panel) + 1, bool)
    is_taken[matches.panel_index[matches.by_position & (matches.reason == 0)]] = True
    is_namesake = is_taken[matches.panel_index] & ~matches.by_position & (ours.site != _ABSENT)
    matches.reason[is_namesake] = REASONS.index(NOT_IN_PANEL)
    return matches
