"""Why a run stopped."""

import enum

import numpy as np


class Status(enum.IntEnum):
    """Saved fits hold these numbers, so new members go at the end."""

    CONVERGED = 0
    STEP_LIMIT_REACHED = 1
    CHAINS_DISAGREE = 2
    STILL_DRIFTING = 3
    NOT_FINITE = 4
    QUADRATURE_TOO_COARSE = 5
    GRID_TOO_NARROW = 6
    NOT_FITTED = 7

    @property
    def text(self) -> str:
        return self.name.lower().replace("_", " ")

    @property
    def remedy(self) -> str:
        return _REMEDIES[self]


_REMEDIES = {
    Status.STEP_LIMIT_REACHED: "for the sampler raise max_sweeps; otherwise try method='auto', another start or bounds",
    Status.CHAINS_DISAGREE: "raise max_sweeps; if R-hat stays far above 1, standardize or drop near-duplicate columns",
    Status.STILL_DRIFTING: "give Langevin more steps, or leave their number to it",
    Status.NOT_FINITE: "check the prior with vb.check_prior, or try another start",
    Status.QUADRATURE_TOO_COARSE: "the prior's rule is too coarse even after refinement; see vb.check_prior",
    Status.GRID_TOO_NARROW: "pass an instance whose grid covers the effects",
    Status.NOT_FITTED: "the response is missing a value, or is constant",
}


def status_of(
    converged: np.ndarray, parameters: dict[str, np.ndarray], otherwise: Status = Status.STEP_LIMIT_REACHED
) -> np.ndarray:
    """For solvers that report only whether they reached their tolerance. Arrays are (problems, ...)."""
    status = np.where(converged, Status.CONVERGED, otherwise)
    for values in parameters.values():
        status[~np.isfinite(values).reshape(len(values), -1).all(axis=1)] = Status.NOT_FINITE
    return status
