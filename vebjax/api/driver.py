"""The one driver that runs every fit: it tries methods in turn, checks what they return, and refits where it must."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vebjax.api.refinement import shortfalls
from vebjax.io.progress import notices
from vebjax.io.validation import ConvergenceWarning, RegimeWarning, warn
from vebjax.methods.base import Method, Objection, Options
from vebjax.model.problem import Problem
from vebjax.posterior.base import SubBatch
from vebjax.posterior.status import Status
from vebjax.priors.spec import PriorSpec

_MOST_REFINEMENTS = 3  # each doubles a rule's nodes, or lays a grid anew


class _Attempt(NamedTuple):
    places: np.ndarray
    spec: PriorSpec
    refinements: int


def _run_methods(
    problem: Problem, places: np.ndarray, methods: Sequence[Method], spec: PriorSpec, options: Options
) -> list[SubBatch]:
    """Each problem gets the first method that objects neither before nor after its run. The last takes all."""
    parts, waiting = [], places
    objections: list[str] = []
    for method in methods:
        is_last = method is methods[-1]
        before = Objection(np.zeros(len(waiting), bool)) if is_last else method.objection(problem.at(waiting))
        taken, waiting = waiting[~before.problems], waiting[before.problems]
        passed_on = before.reason
        if len(taken):
            own = problem.at(taken)
            posterior = method.run(own, spec, options)
            posterior = posterior if method.is_plugin else posterior.allowing_for_prior()
            after = Objection.to_all(own, None) if is_last else method.objection_after(own, posterior)
            if not after.problems.all():
                reason = ", and ".join(filter(None, [*objections, method.merit]))
                reason = reason if len(methods) > 1 or method.IS_IMPLIED else "it was asked for"
                parts.append(SubBatch(np.where(after.problems, -1, taken), posterior, method.name, reason))
            passed_on = after.reason if after.problems.any() else passed_on
            waiting = np.union1d(waiting, taken[after.problems])
        if not len(waiting):
            break
        objections.append(passed_on)
    return parts


def drive(
    problem: Problem, places: np.ndarray, methods: Sequence[Method], spec: PriorSpec, options: Options
) -> list[SubBatch]:
    """Fit the problems at `places`, which must be in rising order."""
    pending, done = [_Attempt(places, spec, 0)], []
    while pending:
        attempt = pending.pop()
        with notices(options.progress):
            parts = _run_methods(problem, attempt.places, methods, attempt.spec, options)
        for part in parts:
            kept, status = part.places.copy(), part.posterior.status.copy()
            for shortfall in shortfalls(part.posterior, may_place=spec.is_global):
                failed = shortfall.rows[kept[shortfall.rows] >= 0]
                if len(failed) and attempt.refinements < _MOST_REFINEMENTS:
                    pending.append(_Attempt(kept[failed], shortfall.spec, attempt.refinements + 1))
                    kept[failed] = -1
                status[failed] = shortfall.status
            if (kept >= 0).any():
                done.append(part._replace(places=kept, posterior=dataclasses.replace(part.posterior, status=status)))
    return done


def warn_of_doubts(problem: Problem, methods: Sequence[Method], parts: list[SubBatch]) -> None:
    """Tell the user of runs that did not converge, and of a named method that does not suit the problem."""
    if len(methods) == 1:
        whole = (part for part in parts if (part.places >= 0).all())
        caveats = (methods[0].caveat(problem.at(part.places), part.posterior) for part in whole)
        if caveat := next(filter(None, caveats), None):
            warn(caveat, RegimeWarning)
    statuses = np.concatenate([part.posterior.status[part.places >= 0] for part in parts])
    for code, count in zip(*np.unique(statuses[statuses != Status.CONVERGED], return_counts=True), strict=True):
        which, status = f"{count} of {len(problem)} fits" if len(problem) > 1 else "the fit", Status(code)
        warn(f"{which} did not converge ({status.text}): {status.remedy}", ConvergenceWarning)
