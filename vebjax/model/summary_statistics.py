"""Marginal regressions and blocks of LD, turned into the sufficient statistics of a joint regression."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from vebjax.io import validation as check
from vebjax.io.progress import progress_bar
from vebjax.model.blocks import BlockDesign
from vebjax.model.correlations import LiveCorrelations, Strip
from vebjax.model.dense import GramDesign
from vebjax.model.linkage import Repair, repair
from vebjax.model.regression import Regression
from vebjax.numerics.batching import in_parallel
from vebjax.numerics.devices import serial_blas

_WAITING_ENTRIES = 2**24  # of LD, held while they wait to be examined


def _block(ld: Sequence, number: int) -> np.ndarray:
    """In its own precision, since single precision halves the memory."""
    block = np.asarray(ld[number])
    return block if block.dtype == np.float32 else block.astype(np.float32 if block.dtype == np.float16 else float)


def _correlations(name: str, values: Any) -> np.ndarray:
    block = check.finite(name, values, (2,), copies=6)
    if block.shape[0] != block.shape[1] or np.abs(block - block.T).max() > 1e-3:
        raise ValueError(f"{name} must be a square, symmetric matrix of correlations; it has shape {block.shape}")
    if np.abs(np.diagonal(block) - 1).max() > 1e-2 or np.abs(block).max() > 1.01:
        raise ValueError(f"{name} must hold correlations, with ones on its diagonal; for XᵀX use vb.fit_gram")
    return block


def examine(ld: Sequence, z: np.ndarray, ld_n: float | None, progress: bool | None) -> list[Repair]:
    """Small blocks wait their turn for a core each, since one factorisation makes poor use of several."""
    repairs: list[Repair] = []
    waiting, start = [], 0
    for number in progress_bar(progress, range(len(ld)), desc="checking the LD"):
        block = _correlations("ld" if len(ld) == 1 else f"ld[{number}]", ld[number])
        if start + len(block) > len(z):
            raise ValueError(f"ld covers more variants than the {len(z)} of beta")
        waiting.append((block, z[start : start + len(block)]))
        start += len(block)
        if number == len(ld) - 1 or sum(block.size for block, _ in waiting) > _WAITING_ENTRIES:
            with serial_blas(len(waiting) > 1):
                repairs += in_parallel(lambda pair: repair(pair[0], pair[1], ld_n), waiting)
            waiting = []
    check.same_length("ld", start, "beta", len(z), "variants")
    return repairs


@dataclasses.dataclass(frozen=True)
class SummaryStatistics:
    """With the trait's variance as the unit, each marginal regression gives its column's length and product with y."""

    z: np.ndarray  # (p,): xⱼᵀy/‖xⱼ‖
    lengths: np.ndarray  # (p,): ‖xⱼ‖
    total: float  # yᵀy, which is also the degrees of freedom
    ld: Sequence
    repairs: list[Repair]  # one for each block

    @cached_property
    def edges(self) -> np.ndarray:
        """Where each block starts, and the last one ends."""
        return np.cumsum([0, *(len(each.kept) for each in self.repairs)])

    @cached_property
    def width(self) -> int:
        return int(np.diff(self.edges).max())

    @cached_property
    def kept(self) -> np.ndarray:
        return np.concatenate([each.kept for each in self.repairs])

    @cached_property
    def inflation(self) -> np.ndarray:
        return np.repeat([each.inflation for each in self.repairs], np.diff(self.edges))

    @cached_property
    def xty(self) -> np.ndarray:
        return self.kept * self.lengths * self.z / self.inflation

    @property
    def could_be_in_sample(self) -> bool:
        """Whether the blocks together explain no more than y holds."""
        return sum(each.explained for each in self.repairs) <= 1.001 * self.total

    @property
    def correlations(self) -> LiveCorrelations:
        def strips() -> Iterator[Strip]:
            return (Strip(top, top, _block(self.ld, b)) for b, top in enumerate(self.edges[:-1]))

        return LiveCorrelations(strips, np.ones(len(self.z)))

    def variants_of(self, blocks: range) -> np.ndarray:
        return np.concatenate([np.arange(self.edges[b], self.edges[b + 1]) for b in blocks])

    def regression(self, blocks: range, size: int, sigma2: np.ndarray | None) -> Regression:
        """On those blocks, padded to `size` columns. Where σ² is to be fitted, the LD is taken as the sample's own."""
        spans = (slice(self.edges[b], self.edges[b + 1]) for b in blocks)
        grams = (
            self.repairs[b].apply(_block(self.ld, b), self.lengths[span]) for b, span in zip(blocks, spans, strict=True)
        )
        design = GramDesign(next(grams).astype(float)) if len(self.ld) == 1 else BlockDesign(grams, size, self.width)
        variants = self.variants_of(blocks)
        xty, inflation = (np.pad(values[variants], (0, size - len(variants))) for values in (self.xty, self.inflation))
        yty, streams = np.array([self.total]), np.array([blocks[0]])
        return Regression(design, xty[None], yty, self.total, sigma2, streams, None if sigma2 is None else inflation)
