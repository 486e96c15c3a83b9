"""Variants that were typed in different numbers of people, as in a meta-analysis.

A variant typed in n of N people has noise that its neighbours do not share. With marginal effects scaled to
y = √N·b̂, the model is y ~ N(√N·Rβ, R + D), where D = diag(N/n − 1). As a regression, that has

    XᵀX/N = R(R + D)⁻¹R = R − D + D(R + D)⁻¹D,        Xᵀy/√N = R(R + D)⁻¹y = y − D(R + D)⁻¹y.

R is blocks plus UUᵀ, so by Woodbury's identity XᵀX is blocks plus a term of twice U's rank.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vebjax.model.linkage import Block, Repair
from vebjax.model.packed_ld import PackedLD, Rounded, rounded, scratch_rows

_USUAL_QUANTILE, _OUTLYING = 0.9, 1.25  # a size this far above that quantile does not set N
# Up to this D in a whole block, as missing calls give, shrinking the LD takes up the noise and the stored LD serves.
_NEGLIGIBLE = 0.1
_RIDGE = 1e-5  # keeps R + D invertible where D is zero


def full_size(sizes: np.ndarray) -> float:
    """N: the largest of the sizes, but for a few that stand far above the rest."""
    return float(sizes[sizes <= _OUTLYING * np.quantile(sizes, _USUAL_QUANTILE, method="lower")].max())


def reference_sizes(sizes: np.ndarray) -> np.ndarray:
    """For one block: its N for every variant, or each one's own size if they are all close to N."""
    full = full_size(sizes)
    return sizes if own_noise(sizes, full).max() <= _NEGLIGIBLE else np.full(len(sizes), full)


def own_noise(sizes: np.ndarray, reference: np.ndarray | float) -> np.ndarray:
    """D. A variant with more people than N departs from its neighbours too."""
    return np.abs(reference / sizes - 1)


def with_own_noise(block: Block, noise: np.ndarray) -> Block:
    """The correlations of R + D."""

    def read() -> np.ndarray:
        weights = ((1 + noise) ** -0.5).astype(block.matrix.dtype)
        matrix = block.matrix * weights * weights[:, None]
        np.fill_diagonal(matrix, 1)
        return matrix

    return Block(read, block.ridge) if noise.any() else block


class _Solved(NamedTuple):
    """For one block, where M = R + D − UUᵀ."""

    rows: Rounded
    loadings: np.ndarray  # U, shrunk
    by_loadings: np.ndarray  # M⁻¹U
    by_effects: np.ndarray  # M⁻¹y


def weighted(ld: PackedLD, repairs: list[Repair], noise: np.ndarray, y: np.ndarray) -> tuple[PackedLD, np.ndarray]:
    """XᵀX/N and Xᵀy/√N, for the repaired LD. `noise` is D's diagonal."""
    dtype = ld.rows.pages.dtype

    def solve(number: int) -> _Solved:
        (kept, shrinkage, *_), span = repairs[number], ld.span(number)
        weights, own = kept * np.sqrt(1 - shrinkage), noise[span] * kept
        within, loadings = ld.within(number) * weights * weights[:, None], ld.loadings[span] * weights[:, None]
        diagonal = np.diag_indices(len(within))
        within[diagonal] += kept * (shrinkage + (1 - shrinkage) * ld.rows.ridges[number])
        inverse = np.linalg.inv(within + np.diag(own + ~kept + _RIDGE))
        within += inverse * own * own[:, None]
        within[diagonal] -= own
        return _Solved(rounded(within, dtype), loadings, inverse @ loadings, inverse @ (kept * y[span]))

    pieces = []

    def blocks() -> Iterator[Rounded]:
        for rows, *rest in ld.over_blocks(solve):
            pieces.append(rest)
            yield rows

    rows = scratch_rows(blocks(), dtype)
    loadings, by_loadings, by_effects = map(np.concatenate, zip(*pieces, strict=True))
    # (R + D)⁻¹ = M⁻¹ − VVᵀ
    root = np.linalg.cholesky(np.eye(len(ld.signs)) + loadings.T @ by_loadings)
    correction = by_loadings @ np.linalg.inv(root).T
    both = np.hstack([loadings, noise[:, None] * correction]).astype(ld.dtype)
    signs = np.repeat([1, -1], len(ld.signs)).astype(ld.dtype)
    return PackedLD(rows, both, signs), y - noise * (by_effects - correction @ (y @ correction))
