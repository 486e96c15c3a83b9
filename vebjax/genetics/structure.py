"""LD across blocks, as relatives and population structure give it, from a panel's principal components."""

from collections.abc import Callable, Iterable

import numpy as np

# Of a direction's LD, the share that is kept across blocks. With all of it, what is left within a block has the
# errors of a smaller panel: in mice that doubled heritability. Shares of 0.65 and 0.8 did about equally well.
_KEPT_SHARE = 0.8
_MOST_SAMPLES = 2000  # whose kinship is decomposed, in a few seconds
_MOST_LOADINGS = 2**25  # variants times directions: 134 MB
# The excess variance that a direction must show: as a share of the mean, and in SDs of its noise. A pair of siblings
# gives ½, and says nothing of a study that lacks their family.
_CLEAR_EXCESS, _CHANCE = 0.6, 3.0
_WEAK_EXCESS = 0.15  # each clear direction brings one that shows only this: mice need them, for their smaller families
_FEWEST_SAMPLES = 8  # below which that noise cannot be measured

Blocks = Callable[[], Iterable[np.ndarray]]


def _replicated(first: np.ndarray, second: np.ndarray) -> int:
    """How many principal components of one half of the genome also stand out in the other, from their kinships."""
    variances = np.zeros(len(first) - 1)
    for own, other in ((first, second), (second, first)):
        # The last direction is the constant, along which centred genotypes do not vary.
        directions = np.linalg.eigh(own)[1][:, :0:-1]
        variances += np.sum(directions * (other @ directions), axis=0)
    excess = variances / variances.mean() - 1
    noise = np.diff(excess[len(excess) // 2 :]).std() / np.sqrt(2)

    def count(least: float) -> int:
        return int(np.argmax(np.append(0, np.cumsum(excess - max(least, _CHANCE * noise)))))

    return min(2 * count(_CLEAR_EXCESS), count(_WEAK_EXCESS))


def shared_directions(blocks: Blocks, sizes: np.ndarray, samples: int) -> np.ndarray:
    """Q, (samples, rank), such that XᵀQQᵀX is the LD that the panel shows above chance across blocks.

    Args:
        blocks: gives each block's centred columns of unit length, (samples, variants), in turn.
        sizes: how many variants each block has.
        samples: how many the panel has.
    """
    if len(sizes) == 1 or samples < _FEWEST_SAMPLES:
        return np.zeros((samples, 0))
    some = np.sort(np.random.default_rng(0).permutation(samples)[:_MOST_SAMPLES])
    is_second = np.cumsum(sizes) - sizes / 2 > sizes.sum() / 2
    halves = np.zeros((2, len(some), len(some)), np.float32)
    for half, columns in zip(is_second.astype(int), blocks(), strict=True):
        chosen = columns[some].astype(np.float32)
        halves[half] += chosen @ chosen.T
    if not (rank := min(_replicated(*halves), _MOST_LOADINGS // sizes.sum())):
        return np.zeros((samples, 0))
    directions = np.linalg.eigh(halves.sum(axis=0))[1][:, : -rank - 1 : -1]
    if len(some) < samples:
        scores = sum(columns @ (columns[some].T @ directions) for columns in blocks())
        directions = np.linalg.qr(scores)[0]
    return np.sqrt(_KEPT_SHARE) * directions
