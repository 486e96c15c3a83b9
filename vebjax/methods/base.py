"""The contract of a method."""

import abc
import dataclasses
import os
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from vebjax.model.problem import Problem
from vebjax.posterior.base import Posterior
from vebjax.priors.spec import PriorSpec

ProblemKind = TypeVar("ProblemKind", bound=Problem)


class Options(NamedTuple):
    """Choices that do not change the model."""

    sandwich: bool = False
    seed: int = 0
    chains: int = 4
    max_sweeps: int | None = None
    progress: bool | None = None  # None shows it on a terminal or in a notebook, once a run has lasted a while
    checkpoint: str | os.PathLike | None = None  # a folder in which a long run saves its state, and finds it again


class Objection(NamedTuple):
    """The problems of a batch that a method is not right for, (problems,), and why, as a clause."""

    problems: np.ndarray
    reason: str = ""

    @classmethod
    def to_all(cls, problem: Problem, reason: str | None) -> "Objection":
        """To every problem, or with no reason to none."""
        return cls(np.full(len(problem), reason is not None), reason or "")


@dataclasses.dataclass(frozen=True)
class Method(abc.ABC, Generic[ProblemKind]):
    """A way to learn the prior and find the posterior. Its fields are its settings.

    It must give `name` and `run`. In a list such as `auto`'s, problems that it objects to pass to the next method.
    """

    name: ClassVar[str]
    merit: ClassVar[str] = ""  # why it suits the problems that it does not object to, as a clause
    IS_IMPLIED: ClassVar[bool] = False  # whether it follows from the function called, and not from `method=`

    @abc.abstractmethod
    def run(self, problem: ProblemKind, spec: PriorSpec, options: Options) -> Posterior:
        """Fit every problem of the batch. One that fails gets a status that says so, and does not raise."""

    def objection(self, problem: ProblemKind) -> Objection:
        """Before a run."""
        return Objection.to_all(problem, None)

    def objection_after(self, problem: ProblemKind, posterior: Posterior) -> Objection:
        return Objection(~posterior.converged, f"{self.name} did not converge")

    def caveat(self, problem: ProblemKind, posterior: Posterior) -> str | None:
        """A warning for a user who named this method where it is not right."""
        return None

    @property
    def is_plugin(self) -> bool:
        """Whether to give the estimator as published: with nothing freed or rescaled, and no averaging over θ."""
        return False
