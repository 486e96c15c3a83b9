"""Make a block of LD safe to use with its z-scores."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

_RIDGE = 1e-5  # above the rounding of single-precision LD
_SHRINKAGES = np.geomspace(1e-3, 0.9, 30)
_SIGNALS = np.append(0, np.geomspace(1e-3, 1e3, 25))
_SURPRISE = 5.0  # standard deviations
# A panel makes some variants twins that the population does not, which gives residuals heavy tails: clean statistics
# pass 5 standard deviations at one variant in 4,000, and some 8. A block is suspect only beyond that.
_PANEL_SURPRISE = 8.5
_MOST_ALLOWANCE = 2.0  # for strong signal in that test; any more hides real flips of large effects
_ROUNDS = 5
_MOST_SET_ASIDE = 0.2  # of a block in one round: past that, it is the LD that is wrong


class Block:
    """A matrix of correlations, and its factorisations. Each is found when first needed.

    `ridge` is what rounding may have taken from its eigenvalues.
    """

    def __init__(self, read: Callable[[], np.ndarray], ridge: float) -> None:
        self._read, self.ridge = read, ridge

    @cached_property
    def matrix(self) -> np.ndarray:
        return self._read()

    @cached_property
    def spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """Eigenvalues in rising order, and eigenvectors as columns."""
        return np.linalg.eigh(self.matrix)

    def inverse_root(self) -> np.ndarray | None:
        """W with WᵀW the inverse of the matrix plus a small ridge, or None if that is not positive definite."""
        from scipy.linalg import lapack

        ridged = self.matrix + (_RIDGE + self.ridge) * np.eye(len(self.matrix))
        factor, failed = lapack.dpotrf(ridged, lower=True, overwrite_a=True)
        return None if failed else lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]

    def among(self, kept: np.ndarray) -> "Block":
        return Block(lambda: self.matrix[np.ix_(kept, kept)], self.ridge)


class DecomposedBlock(Block):
    """One whose spectrum is known already, so that it needs no factorisation."""

    def __init__(self, read: Callable[[], np.ndarray], ridge: float, spectrum: tuple[np.ndarray, np.ndarray]) -> None:
        super().__init__(read, ridge)
        self.spectrum = spectrum

    def inverse_root(self) -> np.ndarray | None:
        values, vectors = self.spectrum
        ridged = values + np.float32(_RIDGE + self.ridge)
        return (vectors / np.sqrt(ridged)).T if ridged[0] > 0 else None


class Repair(NamedTuple):
    """The block to use is ((1 − shrinkage)·R + shrinkage·I) on the kept variants."""

    kept: np.ndarray
    shrinkage: float = 0.0
    signal: float = 0.0  # n times the block's heritability, roughly
    explained: float = np.inf  # zᵀR⁻¹z, where the LD could be that of the sample itself


def _contradictions(root: np.ndarray, z: np.ndarray, least_surprise: float, flips_only: bool) -> np.ndarray:
    """Variants whose z the others predict well, and wrongly, worst first. The precision of z is rootᵀ·root.

    A real effect also departs from that prediction, but by no more than its own z allows. These would need a joint
    effect several times any z in sight.
    """
    found = np.zeros(len(z), bool)
    while found.mean() < _MOST_SET_ASIDE:
        joint, diagonal = root @ z @ root, np.where(found, 1, np.einsum("ij,ij->j", root, root))
        predicted, surprise = z - joint / diagonal, np.abs(joint) / np.sqrt(diagonal)
        suspect = ~found & (surprise > least_surprise) & (np.abs(joint) > 3 * np.maximum(np.abs(z), np.abs(predicted)))
        if flips_only:
            suspect &= (np.abs(z + predicted) * np.sqrt(diagonal) < np.minimum(surprise / 3, 4)) & (diagonal > 5)
        if not suspect.any():
            break
        worst = np.argmax(surprise * suspect)
        found[worst] = True
        root = root - np.outer(root[:, worst], root[:, worst] @ root / diagonal[worst])
    return found


def _as_in_sample(block: Block, z: np.ndarray) -> Repair | None:
    """None unless the block is positive semi-definite, and z lies in its range as a sample's own must."""
    if (root := block.inverse_root()) is None:
        return None
    z = z.astype(root.dtype)
    joint = root @ z @ root
    if (_RIDGE + block.ridge) * joint @ joint > len(z) + 50:
        return None
    kept = ~_contradictions(root, z, _SURPRISE, flips_only=True)
    if kept.all():
        return Repair(kept, explained=float(z @ joint))
    rest = _as_in_sample(block.among(kept), z[kept])
    if rest is not None:
        kept[kept] = rest.kept
    return rest and rest._replace(kept=kept)


class _Model:
    """z ~ N(0, R̃ + τR̃²), as under normal effects, over a grid of shrinkages and of τ."""

    def __init__(self, block: Block, ld_n: float) -> None:
        self.values, self.vectors = block.spectrum
        # Negative eigenvalues must end up well above zero.
        negative, dtype = min(self.values[0], 0), self.values.dtype
        self.shrinkages = np.maximum(_SHRINKAGES, max(-2 * negative / (1 - 2 * negative), 1 / ld_n))
        self.shrunk = self.values + self.shrinkages[:, None].astype(dtype) * (1 - self.values)
        variances = self.shrunk[:, None] * (1 + _SIGNALS[:, None].astype(dtype) * self.shrunk[:, None])
        self._log_dets, self._precisions = np.log(variances).sum(axis=2), 1 / variances

    def best(self, z: np.ndarray) -> tuple[int, float]:
        """The likeliest shrinkage, by its index, and −2 log-likelihood there."""
        misfit = np.min(self._log_dets + self._precisions @ (z @ self.vectors) ** 2, axis=1)
        return int(misfit.argmin()), misfit.min()

    def flips(self, z: np.ndarray, inflation: float) -> np.ndarray:
        """Variants that fit far better with the other sign. Left in, they raise the shrinkage that would hide them.

        Each must be surprising, and together more so than the panel's own errors can be, which grow with `inflation`.
        """
        found, excess = np.zeros(len(z), bool), 0.0
        while found.mean() < _MOST_SET_ASIDE:
            row, misfit = self.best(z)
            joint, diagonal = (
                self.vectors @ (z @ self.vectors / self.shrunk[row]),
                self.vectors**2 @ (1 / self.shrunk[row]),
            )
            candidate = np.arange(len(z)) == np.argmax(z * (joint - z * diagonal))
            gain = misfit - self.best(np.where(candidate, -z, z))[1]
            if gain < _SURPRISE**2:
                break
            found, z = found ^ candidate, np.where(candidate, -z, z)
            excess += gain - _SURPRISE**2
        by_chance = min(inflation, _MOST_ALLOWANCE) * (_PANEL_SURPRISE**2 - _SURPRISE**2)
        return found & (excess > by_chance)


def _as_outside(block: Block, z: np.ndarray, ld_n: float) -> Repair:
    """Shrink by the amount that makes z likeliest."""
    kept = np.ones(len(z), bool)
    for _ in range(_ROUNDS):
        model = _Model(block if kept.all() else block.among(kept), ld_n)
        own = z[kept].astype(model.values.dtype)
        row = model.best(own)[0]
        ld_score = max((model.values @ model.values - len(own) ** 2 / ld_n) / len(own), 1)
        signal = float(max((own @ own - len(own)) / ld_score, np.max(own**2) - 2 * np.log(len(own)), 0))
        # The panel's sampling error in R, times the effects, is further noise in z.
        inflation = 1 + signal / ld_n
        if not (found := model.flips(own, inflation)).any():
            root = (model.vectors / np.sqrt(model.shrunk[row])).T
            found = _contradictions(root, own / inflation**0.5, _PANEL_SURPRISE, flips_only=False)
        kept[kept] = ~found
        if not found.any():
            break
    return Repair(kept, float(model.shrinkages[row]), signal)


def repair(block: Block, z: np.ndarray, ld_n: float | None, is_one_sample: bool) -> Repair:
    """LD that is said to be that of the one sample behind every z is used as it is, unless it cannot be."""
    could_be_own = ld_n is None and is_one_sample
    return (_as_in_sample(block, z) if could_be_own else None) or _as_outside(block, z, ld_n or np.inf)
