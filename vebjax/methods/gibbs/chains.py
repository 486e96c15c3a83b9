"""Run the chains of several problems in step: warm-up, thinning, and the decision to stop."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from vebjax.estimation.hyperprior import Hyperprior
from vebjax.methods.base import Options
from vebjax.methods.gibbs.diagnostics import chains_agree, mixing
from vebjax.methods.gibbs.kernel import Span, most_draws, run_chain
from vebjax.methods.gibbs.starts import first_points_of
from vebjax.methods.gibbs.state import SamplerDesign
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import as_inputs, rows
from vebjax.numerics.batching import run_batch
from vebjax.posterior.base import seeds
from vebjax.posterior.status import Status

_NEARLY_NOISELESS = 1e-4  # σ² over y's variance, below which a rounded design would show in the residuals
_GROWTH = 1.15  # of a run between two tests of convergence, so that it overshoots by little
_CAPACITY = 3  # times the least number of draws, that are held before every other one is dropped


class Lengths(NamedTuple):
    """Iterations to throw away, draws that a chain makes at least, and iterations at which to give up."""

    warm_up: int
    least: int
    most: int


class Outcome(NamedTuple):
    """Of one problem, or stacked over several."""

    draws: Any  # a `Snapshot` of evenly spaced draws, with the chains end to end
    r_hat: np.ndarray
    effective_size: np.ndarray
    status: Any
    steps: Any


def _span(first: int, draws: int, thinning: int) -> Span:
    return Span(*as_inputs(*map(np.int32, (first, draws, thinning))))


def _assign(target: Any, place: Any, values: Any) -> None:
    for table, entries in zip(jax.tree.leaves(target), jax.tree.leaves(values), strict=True):
        table[place] = entries


class Chains:
    """Arrays are (problems, chains, ...). The schedule is fixed, so no problem's draws depend on the others.

    `design_in(is_exact)` gives the design on the device, in full precision or rounded.
    """

    def __init__(
        self,
        problem: Regression,
        design_in: Callable[[bool], SamplerDesign],
        hyper: Hyperprior,
        options: Options,
        lengths: Lengths,
    ) -> None:
        self.problem, self.design_in, self.hyper, self.lengths = problem, design_in, hyper, lengths
        self.count = options.chains
        diagonal = problem.design.diagonal
        units = np.sqrt(problem.yty / diagonal[diagonal > 0].mean())
        starts = first_points_of(problem, hyper, units, self.count)
        each = starts.parameters, units, problem.responses, problem.null_variance
        *self.constants, sigma2 = jax.tree.map(lambda x: np.repeat(x[:, None], self.count, axis=1), each)
        self.position = np.array(starts.beta, float), sigma2, np.array(starts.z)
        self.seeds = np.stack([seeds(options.seed, problem.streams, 2 + c) for c in range(self.count)], axis=1)
        self.active = np.arange(len(problem))
        self.iterations, self.thinning = 0, 2
        self.record: Any = None
        self.filled = 0  # rows of the record that hold draws

    def run(self, kept: int, bar: tqdm) -> list[Outcome]:
        """Each problem's `kept` draws."""
        outcomes: dict[int, Outcome] = {}
        while len(self.active):
            for span in self._spans_to_next_test():
                for is_exact, which in self._by_precision():
                    shared = self.design_in(is_exact), self.hyper, span
                    # A CPU takes one chain a call, which also balances the cores' loads.
                    answer = run_batch(run_chain, shared, self._chains_of(which), sweeps=True, singly=True)
                    self._store(which, answer, int(span.draws))
                bar.update(int(span.draws * span.thinning) * len(self.active) * self.count)
            outcomes |= self._finished(kept, bar)
            self.active = np.setdiff1d(self.active, list(outcomes))
        return [outcomes[r] for r in range(len(self.problem))]

    @property
    def _capacity(self) -> int:
        return _CAPACITY * self.lengths.least

    def _is_spent(self) -> bool:
        """Whether one more draw would pass the limit. A full record doubles the thinning first."""
        thinning = self.thinning * (2 if self.filled == self._capacity else 1)
        return self.iterations + thinning > self.lengths.most

    def _spans_to_next_test(self) -> Iterator[Span]:
        """Each must be run before the next is asked for."""
        warm_up, least, most = self.lengths
        if self.iterations == 0:
            yield _span(0, 1, warm_up)
            self.iterations = warm_up
        goal = max(warm_up + 2 * least, int(_GROWTH * self.iterations))
        while self.iterations < goal and not self._is_spent():
            if self.filled == self._capacity:
                self._drop_every_other()
            wanted = -((self.iterations - goal) // self.thinning)
            allowed = (most - self.iterations) // self.thinning
            draws = min(wanted, allowed, self._capacity - self.filled, most_draws(self.problem.design.p))
            yield _span(self.iterations, draws, self.thinning)
            self.iterations += draws * self.thinning
            self.filled += draws

    def _drop_every_other(self) -> None:
        self.filled, self.thinning = self.filled // 2, 2 * self.thinning
        for table in jax.tree.leaves(self.record):
            table[self.active, :, : self.filled] = table[self.active, :, 1::2]

    def _by_precision(self) -> list[tuple[bool, np.ndarray]]:
        """The active problems that a rounded design serves, and those that need the exact one."""
        _, sigma2, _ = self.position
        noise_share = sigma2.min(axis=1) * self.problem.n / self.problem.yty
        needs_exact = noise_share[self.active] < _NEARLY_NOISELESS
        groups = ((is_exact, self.active[needs_exact == is_exact]) for is_exact in (False, True))
        return [(is_exact, which) for is_exact, which in groups if len(which)]

    def _chains_of(self, which: np.ndarray) -> tuple:
        """The kernel's own arguments, with one row for each chain of these problems."""
        each = *self.constants, self.position, self.seeds
        return jax.tree.map(lambda x: x[which].reshape(len(which) * self.count, *x.shape[2:]), each)

    def _store(self, which: np.ndarray, answer: tuple, draws: int) -> None:
        position, snapshots = jax.tree.map(lambda x: x.reshape(len(which), self.count, *x.shape[1:]), answer)
        if self.record is None:
            leading = len(self.problem), self.count, self._capacity
            self.record = jax.tree.map(lambda x: np.empty(leading + x.shape[3:], x.dtype), snapshots)
        _assign(self.position, which, position)
        _assign(self.record, np.s_[which, :, self.filled : self.filled + draws], rows(snapshots, np.s_[:, :, :draws]))

    def _watched(self, record: Any) -> np.ndarray:
        """θ, with each vector sorted: mixture components can trade places without changing the law."""
        spec, pieces = self.hyper.spec, [record.z[..., :0]]
        for name in spec.free if self.hyper.walks else ():
            is_weights = spec.prior.constraints[name].kind == "simplex"
            values = record.parameters[name] if is_weights else record.z[..., np.array(spec.theta_names) == name]
            pieces.append(np.sort(values, axis=-1))
        return np.concatenate(pieces, axis=-1)

    def _finished(self, kept: int, bar: tqdm) -> dict[int, Outcome]:
        """The outcomes of the active problems that have converged, or of all if the limit is reached."""
        # A run that had to be extended may have started badly, so its first fifth is left out.
        first = min(self.filled // 5, max(self.filled - self.lengths.least, 0))
        window = rows(self.record, np.s_[:, :, first : self.filled])
        scalars = rows(window._replace(beta=None, t=None), self.active)
        found = mixing(self._watched(scalars), scalars)
        bar.set_postfix_str(f"R-hat {found.r_hat.max():.3f}, effective size {found.effective_size.min():.0f}", False)
        outcomes = {}
        for k, r in enumerate(self.active.tolist()):
            record = rows(window, r)
            if found.has_mixed[k]:
                status = Status.CONVERGED if chains_agree(record, self.problem.design) else Status.CHAINS_DISAGREE
            else:
                status = Status.CHAINS_DISAGREE if found.is_split[k] else Status.STEP_LIMIT_REACHED
            if status == Status.CONVERGED or self._is_spent():
                picks = np.linspace(0, record.sigma2.size - 1, kept).round().astype(int)
                spaced = rows(record, np.unravel_index(picks, record.sigma2.shape))
                outcomes[r] = Outcome(spaced, found.r_hat[k], found.effective_size[k], int(status), self.iterations)
        return outcomes
