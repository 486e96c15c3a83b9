"""A batch of problems as the driver sees it, and the simplest kind: normal means."""

import abc
from dataclasses import dataclass
from typing import Self

import numpy as np


class Problem(abc.ABC):
    """Separate problems with the same number of coefficients."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, index: np.ndarray | slice) -> Self: ...

    def at(self, places: np.ndarray) -> Self:
        """The problems at these rising places, with no copy if that is all of them."""
        return self if len(places) == len(self) else self[places]


@dataclass(frozen=True)
class NormalMeans(Problem):
    """xⱼ ~ N(βⱼ, 1/dⱼ) independently, held as fields t = d·x. Arrays are (problems, p)."""

    t: np.ndarray
    d: np.ndarray
    null_log_likelihood: np.ndarray  # (problems,): log p(x | β = 0)

    @classmethod
    def of(cls, x: np.ndarray, se: np.ndarray) -> Self:
        """`se` broadcasts against x, (problems, p)."""
        d = np.broadcast_to(se**-2, x.shape)
        with np.errstate(over="ignore", invalid="ignore"):
            t = np.multiply(x, d, order="C")
            log_normaliser = np.sum(np.log(np.sqrt(2 * np.pi) * se) + np.zeros(x.shape[1]), axis=-1)
            return cls(t, d, -np.einsum("rj,rj->r", t, x) / 2 - log_normaliser)

    def __len__(self) -> int:
        return len(self.t)

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        return type(self)(self.t[index], self.d[index], self.null_log_likelihood[index])
