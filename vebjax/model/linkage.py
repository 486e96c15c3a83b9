"""Make a block of LD safe to use with its z-scores."""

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


def _contradictions(precision: np.ndarray, z: np.ndarray, least_surprise: float, flips_only: bool) -> np.ndarray:
    """Variants whose z the others predict well, and wrongly, worst first.

    A real effect also departs from that prediction, but by no more than its own z allows. These would need a joint
    effect several times any z in sight. `precision` is overwritten.
    """
    found = np.zeros(len(z), bool)
    while found.mean() < 0.2:
        joint, diagonal = precision @ z, np.where(found, 1, np.diagonal(precision))
        predicted, surprise = z - joint / diagonal, np.abs(joint) / np.sqrt(diagonal)
        suspect = ~found & (surprise > least_surprise) & (np.abs(joint) > 3 * np.maximum(np.abs(z), np.abs(predicted)))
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
            kept = ~_contradictions(root.T @ root, z, _SURPRISE, flips_only=True)
    if kept.all():
        return Repair(kept, explained=z @ joint)
    rest = _as_in_sample(ld[np.ix_(kept, kept)], z[kept])
    if rest is not None:
        kept[kept] = rest.kept
    return rest and rest._replace(kept=kept)


class _Model:
    """z ~ N(0, R̃ + τR̃²), as under normal effects, over a grid of shrinkages and of τ."""

    def __init__(self, ld: np.ndarray, ld_n: float) -> None:
        self.values, self.vectors = np.linalg.eigh(ld)
        # Negative eigenvalues must end up well above zero.
        negative = min(self.values[0], 0)
        self.shrinkages = np.maximum(_SHRINKAGES, max(-2 * negative / (1 - 2 * negative), 1 / ld_n))
        self.shrunk = self.values + self.shrinkages[:, None] * (1 - self.values)
        variances = self.shrunk[:, None] * (1 + _SIGNALS[:, None] * self.shrunk[:, None])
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
        while found.mean() < 0.2:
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


def _as_outside(ld: np.ndarray, z: np.ndarray, ld_n: float) -> Repair:
    """Shrink by the amount that makes z likeliest."""
    kept = np.ones(len(z), bool)
    for _ in range(_ROUNDS):
        model, own = _Model(ld[np.ix_(kept, kept)], ld_n), z[kept]
        row = model.best(own)[0]
        ld_score = max((model.values @ model.values - len(own) ** 2 / ld_n) / len(own), 1)
        signal = max(
            (own @ own - len(own)) / ld_score, np.max(own**2) - 2 * np.log(len(own)), 0
        )  # n times the block's h²
        # The panel's sampling error in R, times the effects, is further noise in z.
        inflation = 1 + signal / ld_n
        if not (found := model.flips(own, inflation)).any():
            precision = model.vectors / model.shrunk[row] @ model.vectors.T
            found = _contradictions(precision, own / np.sqrt(inflation), _PANEL_SURPRISE, flips_only=False)
        kept[kept] = ~found
        if not found.any():
            break
    return Repair(kept, float(model.shrinkages[row]), float(inflation))


def repair(ld: np.ndarray, z: np.ndarray, ld_n: float | None) -> Repair:
    """LD that is said to be in-sample is used as it is, unless it cannot be."""
    ld = np.asarray(ld, float)
    return (_as_in_sample(ld, z) if ld_n is None else None) or _as_outside(ld, z, ld_n or np.inf)
