"""Make a block of LD safe to use with its z-scores."""

from typing import NamedTuple

import numpy as np

_RIDGE = 1e-5  # above the rounding of single-precision LD
_SHRINKAGES = np.geomspace(1e-3, 0.9, 30)
_SIGNALS = np.append(0, np.geomspace(1e-3, 1e3, 25))
_SURPRISE = 5.0  # standard deviations
_ROUNDS = 5


class Repair(NamedTuple):
    """The block to use is ((1 − shrinkage)·R + shrinkage·I) on the kept variants, with noise variance `inflation`."""

    kept: np.ndarray
    shrinkage: float = 0.0
    inflation: float = 1.0
    explained: float = np.inf  # zᵀR⁻¹z, where the LD could be that of the sample itself

    def apply(self, ld: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The block of XᵀX for columns of the given lengths."""
        sizes = (sizes * self.kept / np.sqrt(self.inflation)).astype(ld.dtype)
        gram = ld * (sizes * ld.dtype.type(1 - self.shrinkage))[:, None]
        gram *= sizes
        np.fill_diagonal(gram, sizes**2)
        return gram


def _contradictions(precision: np.ndarray, z: np.ndarray, flips_only: bool) -> np.ndarray:
    """Variants whose z the others predict well, and wrongly, worst first.

    A real effect also departs from that prediction, but by no more than its own z allows. These would need a joint
    effect several times any z in sight. `precision` is overwritten.
    """
    found = np.zeros(len(z), bool)
    while found.mean() < 0.2:
        joint, diagonal = precision @ z, np.where(found, 1, np.diagonal(precision))
        predicted, surprise = z - joint / diagonal, np.abs(joint) / np.sqrt(diagonal)
        suspect = ~found & (surprise > _SURPRISE) & (np.abs(joint) > 3 * np.maximum(np.abs(z), np.abs(predicted)))
        if flips_only:
            suspect &= (np.abs(z + predicted) * np.sqrt(diagonal) < np.minimum(surprise / 3, 4)) & (diagonal > 5)
        if not suspect.any():
            break
        worst = np.argmax(surprise * suspect)
        found[worst] = True
        precision -= np.outer(precision[worst], precision[worst] / precision[worst, worst])
    return found


def _as_in_sample(ld: np.ndarray, z: np.ndarray) -> Repair | None:
    """None unless the block is positive semi-definite, and z lies in its range as a sample's own must."""
    from scipy.linalg import lapack

    factor, failed = lapack.dpotrf(ld + _RIDGE * np.eye(len(z)), lower=True, overwrite_a=True)
    if failed:
        return None
    joint = lapack.dpotrs(factor, z, lower=True)[0]
    if _RIDGE * joint @ joint > len(z) + 50:
        return None
    kept = np.ones(len(z), bool)
    if np.abs(z).max() > 3:
        root = lapack.dtrtri(factor, lower=True)[0]
        if np.max(np.abs(joint) / np.linalg.norm(root, axis=0)) > _SURPRISE:
            kept = ~_contradictions(root.T @ root, z, flips_only=True)
    if kept.all():
        return Repair(kept, explained=z @ joint)
    rest = _as_in_sample(ld[np.ix_(kept, kept)], z[kept])
    if rest is not None:
        kept[kept] = rest.kept
    return rest and rest._replace(kept=kept)


def _as_outside(ld: np.ndarray, z: np.ndarray, ld_n: float) -> Repair:
    """Shrink by the amount that makes z likeliest under normal effects: z ~ N(0, R̃ + τR̃²)."""
    kept = np.ones(len(z), bool)
    for _ in range(_ROUNDS):
        values, vectors = np.linalg.eigh(ld[np.ix_(kept, kept)])
        # Negative eigenvalues must end up well above zero.
        least = max(-2 * values[0] / (1 - 2 * min(values[0], 0)), 1 / ld_n)
        shrinkages = np.maximum(_SHRINKAGES, least)[:, None, None]
        shrunk = (1 - shrinkages) * values + shrinkages
        variances = shrunk + _SIGNALS[:, None] * shrunk**2
        misfit = np.sum(np.log(variances) + (z[kept] @ vectors) ** 2 / variances, axis=2)
        row = misfit.min(axis=1).argmin()
        squares, size = z[kept] ** 2, kept.sum()
        ld_score = max((values @ values - size**2 / ld_n) / size, 1)
        signal = max((squares.sum() - size) / ld_score, squares.max() - 2 * np.log(size), 0)  # n times the block's h²
        # The panel's sampling error in R, times the effects, is further noise in z.
        inflation = 1 + signal / ld_n
        found = _contradictions(vectors / shrunk[row, 0] @ vectors.T, z[kept] / np.sqrt(inflation), flips_only=False)
        kept[kept] = ~found
        if not found.any():
            break
    return Repair(kept, float(shrinkages[row, 0, 0]), float(inflation))


def repair(ld: np.ndarray, z: np.ndarray, ld_n: float | None) -> Repair:
    """LD that is said to be in-sample is used as it is, unless it cannot be."""
    ld = np.asarray(ld, float)
    return (_as_in_sample(ld, z) if ld_n is None else None) or _as_outside(ld, z, ld_n or np.inf)
