"""Run the chains of several problems in step: warm-up, thinning, and the decision to stop."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from vebjax.estimation.hyperprior import Hyperprior
from vebjax.methods.base import Options
from vebjax.methods.gibbs.diagnostics import chains_agree, mixing
from vebjax.methods.gibbs.kernel import Chain, SamplerDesign, Snapshot, Span, most_draws, run_chain
from vebjax.methods.gibbs.starts import Start
from vebjax.model.operators import Response
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import Array, rows
from vebjax.numerics.batching import run_batch
from vebjax.posterior.base import seeds

_NEARLY_NOISELESS = 1e-4  # σ² over y's variance, below which a rounded design would show in the residuals


class Lengths(NamedTuple):
    """Iterations to throw away, draws that a chain makes at least, and iterations at which to give up."""

    warm_up: int
    least: int
    most: int


class Outcome(NamedTuple):
    draws: Snapshot  # evenly spaced, the chains end to end
    r_hat: Array
    effective_size: Array
    converged: Array
    steps: Array


def _advance(
    design: SamplerDesign, hyper: Hyperprior, span: Span, parameters: dict, unit: Array, response: Response, *rest: Any
) -> tuple[Chain, Snapshot]:
    own = dataclasses.replace(hyper, spec=hyper.spec.with_start(parameters), unit=unit)
    return run_chain(design, own, span, response, *rest)


@dataclasses.dataclass
class Chains:
    """Arrays are (problems, chains, ...). The schedule is fixed, so no problem's draws depend on the others."""

    problem: Regression
    layouts: Callable[[bool], SamplerDesign]  # exact, or rounded
    hyper: Hyperprior
    starts: Start
    units: np.ndarray
    options: Options
    lengths: Lengths

    def __post_init__(self) -> None:
        problem, count = self.problem, self.options.chains
        each = self.starts.parameters, self.units, problem.responses, problem.null_variance
        *self.constants, sigma2 = jax.tree.map(lambda x: np.repeat(x[:, None], count, axis=1), each)
        self.state = Chain(self.starts.beta.astype(float), None, sigma2, self.starts.z.copy())
        self.seeds = np.stack([seeds(self.options.seed, problem.streams, 2 + c) for c in range(count)], axis=1)
        self.active, self.iterations, self.thinning, self.filled = np.arange(len(problem)), 0, 2, 0
        self.record: Any = None

    def _run(self, draws: int, thinning: int) -> None:
        span, count = Span(*map(np.int32, (self.iterations, draws, thinning))), self.options.chains
        noise = self.state.sigma2.min(axis=1) * self.problem.n / self.problem.yty
        for is_exact in (False, True):
            if not len(which := self.active[(noise[self.active] < _NEARLY_NOISELESS) == is_exact]):
                continue
            each = *self.constants, self.state, self.seeds
            each = jax.tree.map(lambda x, which=which: x[which].reshape(len(which) * count, *x.shape[2:]), each)
            # A CPU takes one chain a call, which also balances the cores' loads.
            answer = run_batch(_advance, (self.layouts(is_exact), self.hyper, span), each, sweeps=True, singly=True)
            state, new = jax.tree.map(lambda x: x.reshape(len(x) // count, count, *x.shape[1:]), answer)
            self.record = self.record or jax.tree.map(self._room_for, new)
            jax.tree.map(functools.partial(_store, which), self.state, state)
            place = which, slice(None), slice(self.filled, self.filled + draws)
            jax.tree.map(functools.partial(_store, place), self.record, rows(new, np.s_[:, :, :draws]))
        self.iterations += draws * thinning

    def _room_for(self, draws: np.ndarray) -> np.ndarray:
        return np.empty((*self.seeds.shape[:2], 3 * self.lengths.least, *draws.shape[3:]), draws.dtype)

    def _is_spent(self) -> bool:
        """Whether one more draw would pass the limit. A full record doubles the thinning first."""
        thinning = self.thinning * (2 if self.filled == 3 * self.lengths.least else 1)
        return self.iterations + thinning > self.lengths.most

    def _run_to(self, iterations: int, bar: tqdm) -> None:
        while self.iterations < iterations and not self._is_spent():
            if self.filled == 3 * self.lengths.least:
                self.filled, self.thinning = self.filled // 2, 2 * self.thinning
                for table in jax.tree.leaves(self.record):
                    table[self.active, :, : self.filled] = table[self.active, :, 1::2]
            wanted = -((self.iterations - iterations) // self.thinning)
            allowed = (self.lengths.most - self.iterations) // self.thinning
            draws = min(wanted, allowed, 3 * self.lengths.least - self.filled, most_draws(self.problem.design.p))
            self._run(draws, self.thinning)
            self.filled += draws
            bar.update(draws * self.thinning * len(self.active) * self.options.chains)

    def run(self, kept: int, bar: tqdm) -> list[Outcome]:
        """Each problem's `kept` draws."""
        (warm_up, least, _), spec, outcomes = self.lengths, self.hyper.spec, {}
        # Mixture components can trade places without changing the law, so only scalar parameters are watched.
        watched = np.flatnonzero(spec.where(lambda c: c.rank == 0) if self.hyper.walks else [])
        self._run(1, warm_up)
        while len(self.active):
            self._run_to(max(warm_up + 2 * least, int(1.15 * self.iterations)), bar)
            # A run that had to be extended may have started badly, so its first fifth is left out.
            window = rows(self.record, np.s_[:, :, min(self.filled // 5, max(self.filled - least, 0)) : self.filled])
            scalars = rows(window._replace(beta=None, t=None, parameters=None), self.active)
            r_hat, size, has_mixed = mixing(scalars.z[..., watched], scalars)
            bar.set_postfix_str(f"R-hat {r_hat.max():.3f}, effective size {size.min():.0f}", refresh=False)
            for k, r in enumerate(self.active.tolist()):
                draws = rows(window, r)
                converged = bool(has_mixed[k] and chains_agree(draws, self.problem.design))
                if converged or self._is_spent():
                    picks = np.linspace(0, draws.sigma2.size - 1, kept).round().astype(int)
                    spaced = rows(draws, np.unravel_index(picks, draws.sigma2.shape))
                    outcomes[r] = Outcome(spaced, r_hat[k], size[k], converged, self.iterations)
            self.active = np.setdiff1d(self.active, list(outcomes))
        return [outcomes[r] for r in range(len(self.problem))]


def _store(place: Any, target: np.ndarray, values: np.ndarray) -> None:
    target[place] = values
