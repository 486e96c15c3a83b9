"""Marginal regressions and LD, turned into the sufficient statistics of a joint regression."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from vebjax.io.progress import progress_bar
from vebjax.model.blocks import BlockDesign
from vebjax.model.correlations import LiveCorrelations, Strip
from vebjax.model.linkage import Repair, repair
from vebjax.model.packed_ld import PackedLD
from vebjax.model.regression import Regression
from vebjax.model.unequal_sizes import full_size, own_noise, reference_sizes, weighted, with_own_noise

REGION = 4096  # variants, up to which LD is small enough to be treated as one matrix in double precision
_SMALL_SHARE = 0.02  # of the trait's variance
_PRODUCT_ENTRIES = 2**23  # of draws, that are multiplied by the LD at once
_LEAST_EIGENVALUE = 1e-3  # of a direction across blocks: a part of the variants may have lost it


class Structure(NamedTuple):
    """The principal directions of the LD across blocks."""

    values: np.ndarray  # their eigenvalues, (rank,)
    vectors: np.ndarray  # as combinations of the loadings
    z: np.ndarray  # the trait's z-score on each


@dataclasses.dataclass(frozen=True, kw_only=True)
class SummaryRegression(Regression):
    """A regression whose XᵀX allows for noise in the LD and the statistics, and so is not the columns' covariance."""

    population: BlockDesign  # that covariance, over the trait's variance
    weights: np.ndarray | None  # (p,): its rows over those of XᵀX, where they are in proportion

    def rescaled(self, scale: np.ndarray) -> Self:
        return dataclasses.replace(super().rescaled(scale), population=self.population.rescaled(scale))

    def share_explained(self, response: int, energies: np.ndarray, beta: np.ndarray) -> np.ndarray:
        if self.weights is not None:
            return energies @ self.weights
        pieces = np.array_split(beta, min(beta.size // _PRODUCT_ENTRIES + 1, len(beta)))
        return np.concatenate([np.sum(piece * self.population.times(piece), axis=1) for piece in pieces])


@dataclasses.dataclass(frozen=True)
class SummaryStatistics:
    """With the trait's variance as the unit, each marginal regression gives its column's SD and product with y."""

    z: np.ndarray  # (p,): xⱼᵀy/‖xⱼ‖
    spread: np.ndarray  # (p,): each column's SD
    sizes: np.ndarray  # (p,): degrees of freedom, n − 1
    ld: PackedLD
    ld_n: float | None
    progress: bool | None = None
    removed: float = 0.0  # squared z-scores along directions that were taken out of z, which leave noise behind

    @cached_property
    def total(self) -> float:
        """yᵀy for the whole study."""
        return full_size(self.sizes)

    @cached_property
    def _reference(self) -> np.ndarray:
        return np.concatenate([reference_sizes(self.sizes[self.ld.span(b)]) for b in range(len(self.ld))])

    @cached_property
    def own_noise(self) -> np.ndarray:
        """(p,): the variance that a z-score does not share with its neighbours, for want of their people."""
        return own_noise(self.sizes, self._reference)

    @cached_property
    def _scaled_effects(self) -> np.ndarray:
        return self.z * np.sqrt(self._reference / self.sizes)

    @cached_property
    def repairs(self) -> list[Repair]:
        """One for each block."""
        noise, effects = self.own_noise, self._scaled_effects

        def of_block(number: int) -> Repair:
            span = self.ld.span(number)
            block = with_own_noise(self.ld.block(number), noise[span])
            return repair(block, effects[span] / np.sqrt(1 + noise[span]), self.ld_n, np.ptp(self.sizes[span]) == 0)

        each = self.ld.over_blocks(of_block)
        return list(progress_bar(self.progress, each, total=len(self.ld), desc="checking the LD"))

    @cached_property
    def kept(self) -> np.ndarray:
        return np.concatenate([each.kept for each in self.repairs])

    @cached_property
    def shrinkage(self) -> np.ndarray:
        return np.array([each.shrinkage for each in self.repairs])

    @cached_property
    def structure(self) -> Structure:
        loadings = self.ld.loadings * self.kept[:, None]
        values, vectors = np.linalg.eigh(loadings.T @ loadings)
        is_left = values > _LEAST_EIGENVALUE
        values, vectors = values[is_left], vectors[:, is_left]
        return Structure(values, vectors, self._scaled_effects @ loadings @ vectors / values)

    def without(self, directions: np.ndarray) -> Self:
        """As if the GWAS had adjusted for the marked directions of `structure`."""
        _, vectors, z = self.structure
        along = self.ld.loadings @ (vectors @ (z * directions)) * np.sqrt(self.sizes / self._reference)
        return dataclasses.replace(self, z=self.z - along, removed=self.removed + float(z**2 @ directions))

    @cached_property
    def inflation(self) -> np.ndarray:
        """For each block, the factor on the noise: the panel's error in R, times the effects that R is applied to."""
        across = max(np.sum(self.structure.z**2 - 1), 0) + self.removed
        return 1 + (np.array([each.signal for each in self.repairs]) + across) / (self.ld_n or np.inf)

    @property
    def could_be_in_sample(self) -> bool:
        """Whether the LD could be all of the sample's own, so that σ² can be fitted.

        Blocks leave out the chance correlations between them, which make other blocks' effects noise too.
        """
        explained = sum(each.explained for each in self.repairs)
        is_whole = len(self.ld) == 1 or (self.ld.p <= REGION and explained - self.ld.p <= _SMALL_SHARE * self.total)
        return is_whole and np.ptp(self.sizes) == 0 and explained <= 1.001 * self.total

    @property
    def correlations(self) -> LiveCorrelations:
        def strips() -> Iterator[Strip]:
            return (Strip(top, top, block) for top, block in zip(self.ld.rows.edges[:-1], self.ld, strict=True))

        return LiveCorrelations(strips, np.ones(len(self.z)))

    @cached_property
    def population(self) -> BlockDesign:
        """The covariance of the kept columns."""
        return BlockDesign.shrunk(self.ld, self.spread * self.kept, self.ld.for_variants(self.shrinkage))

    def regression(self, sigma2: np.ndarray | None) -> Regression:
        """Where σ² is to be fitted, the LD is taken as the sample's own."""
        inflation = self.ld.for_variants(self.inflation)
        precision = self._reference / inflation
        lengths, effects = self.kept * self.spread * np.sqrt(precision), self._scaled_effects
        if is_unequal := self.own_noise.any():
            ld, effects = weighted(self.ld, self.repairs, self.own_noise, effects)
            design = BlockDesign.shrunk(ld, lengths, 0.0)
        else:
            design = self.population.rescaled(precision**-0.5)
        xty = lengths * effects / np.sqrt(inflation)
        shared = design, xty[None], np.array([self.total]), self.total, sigma2, np.zeros(1, int)
        if sigma2 is None:
            return Regression(*shared)
        weights = None if is_unequal else 1 / precision
        return SummaryRegression(*shared, inflation, population=self.population, weights=weights)
