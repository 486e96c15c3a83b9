"""Run the chains of several problems in step: warm-up, thinning, and the decision to stop."""

import time
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from vebjax.io.checkpoints import fingerprint, read_checkpoint, write_checkpoint
from vebjax.methods.base import Options
from vebjax.methods.gibbs.diagnostics import chains_agree, mixing
from vebjax.methods.gibbs.dispatch import Dispatcher
from vebjax.methods.gibbs.kernel import Span, Target, most_draws
from vebjax.methods.gibbs.record import Record
from vebjax.methods.gibbs.starts import first_points_of
from vebjax.methods.gibbs.state import Position, Snapshot
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import as_inputs, joined, rows
from vebjax.numerics.precision import current_dtype
from vebjax.posterior.base import seeds
from vebjax.posterior.status import Status

_GROWTH = 1.15  # of a run between two tests of convergence, so that it overshoots by little
_SECONDS_UNSAVED = 30.0  # of work that a kill may lose
_WORK_A_SAVE = 20  # times as long as saving takes, at least
_RUNNING = -1  # in place of a status


class Lengths(NamedTuple):
    """In iterations, apart from `least` and `capacity`, which count one chain's draws."""

    warm_up: int
    least: int
    capacity: int
    most: int


class Outcome(NamedTuple):
    """Arrays are (problems, ...)."""

    draws: Any  # a `Snapshot` of evenly spaced draws, with the chains end to end
    r_hat: np.ndarray
    effective_size: np.ndarray
    status: np.ndarray
    steps: np.ndarray


class _Schedule(NamedTuple):
    iterations: int
    thinning: int  # it doubles whenever the record is full
    next_test: int


def _span(first: int, draws: int, thinning: int) -> Span:
    return Span(*as_inputs(*map(np.int32, (first, draws, thinning))))


class Chains:
    """Arrays are (problems, chains, ...). The schedule is fixed, so no problem's draws depend on the others."""

    def __init__(self, problem: Regression, dispatcher: Dispatcher, options: Options, lengths: Lengths) -> None:
        self.problem, self.dispatcher, self.lengths, self.folder = problem, dispatcher, lengths, options.checkpoint
        self.target, self.position = _beginning(problem, dispatcher, options)
        self.record = Record.empty(self._blank_draw(), len(problem), options.chains, lengths.capacity)
        self.schedule = _Schedule(0, 1, lengths.warm_up + lengths.least)
        unknown, count = np.full(len(problem), np.nan), len(problem)
        self.outcome = Outcome(None, unknown, unknown.copy(), np.full(count, _RUNNING), np.zeros(count, int))
        self.next_save = time.monotonic() + _SECONDS_UNSAVED
        self.is_saved = False
        if self.folder is not None:
            self.name = "gibbs-" + fingerprint(self.target, self.position, lengths, dispatcher.identity())
            self._resume()

    def run(self, kept: int, bar: tqdm) -> Outcome:
        """With `kept` draws of each problem."""
        bar.reset(total=min(self.schedule.next_test, self.lengths.most))
        bar.update(self.schedule.iterations)
        while len(self._active):
            if self.schedule.iterations < self.schedule.next_test and not self._is_spent():
                bar.update(self._advance())
            else:
                self._test(bar)
            if self.folder is not None and time.monotonic() > self.next_save:
                self._save()
        if self.is_saved:
            self._save()
        each = [rows(self.record.spaced(r, self.lengths.least, kept), None) for r in range(len(self.problem))]
        return self.outcome._replace(draws=joined(each))

    @property
    def _active(self) -> np.ndarray:
        return np.flatnonzero(self.outcome.status == _RUNNING)

    @property
    def _room(self) -> int:
        return self.lengths.capacity - int(self.record.filled[self._active[0]])

    def _blank_draw(self) -> Snapshot:
        """β is recorded in single precision, until a chain is run in double."""
        dtype, beta = current_dtype(), np.zeros(self.problem.design.p, np.float32)
        parameters, z = jax.tree.map(lambda x: x[0, 0].astype(dtype), (self.target.centre, self.position.z))
        effects, scalar = as_inputs(beta, np.zeros((), dtype))
        return Snapshot(effects, scalar, z, parameters, energy=scalar, residual_square=scalar)

    def _is_spent(self) -> bool:
        """Whether one more draw would pass the limit. A full record doubles the thinning first."""
        thinning = self.schedule.thinning * (1 if self._room else 2)
        return self.schedule.iterations + thinning > self.lengths.most

    def _advance(self) -> int:
        """Make one call's worth of iterations, and return how many."""
        (done, thinning, next_test), most = self.schedule, most_draws(self.dispatcher.columns)
        if done < self.lengths.warm_up:
            count = min(self.lengths.warm_up - done, most * thinning)
            self._run(_span(done, 1, count), is_recorded=False)
            # One chain's tuning is noisy, so a problem's chains pool theirs.
            heading = np.asarray(self.position.heading)
            heading[:] = np.sign(heading) * np.exp(np.log(np.abs(heading)).mean(axis=1, keepdims=True))
        else:
            if not self._room:
                self.record.drop_every_other(self._active)
                thinning *= 2
            draws = min(-((done - next_test) // thinning), (self.lengths.most - done) // thinning, self._room, most)
            self._run(_span(done, draws, thinning), is_recorded=True)
            count = draws * thinning
        self.schedule = _Schedule(done + count, thinning, next_test)
        return count

    def _run(self, span: Span, is_recorded: bool) -> None:
        active = self._active
        dtypes = self.dispatcher.precisions(self.problem.at(active), self.position.sigma2[active].min(axis=1))
        for dtype in np.unique(dtypes):
            which = active[dtypes == dtype]
            position, draws = self.dispatcher.run(str(dtype), span, *rows((self.target, self.position), which))
            for table, entries in zip(self.position, position, strict=True):
                table[which] = entries
            if is_recorded:
                self.record = self.record.in_precision(dtype)
                self.record.append(which, draws)

    def _watched(self, record: Any) -> np.ndarray:
        """θ, with each vector sorted: mixture components can trade places without changing the law."""
        hyper = self.dispatcher.hyper
        spec, pieces = hyper.spec, [record.z[..., :0]]
        for name in spec.free if hyper.walks else ():
            is_weights = spec.prior.constraints[name].kind == "simplex"
            values = record.parameters[name] if is_weights else record.z[..., np.array(spec.theta_names) == name]
            pieces.append(np.sort(values, axis=-1))
        return np.concatenate(pieces, axis=-1)

    def _test(self, bar: tqdm) -> None:
        """Stop the problems that have converged, or all if the limit is reached."""
        active, done, is_spent = self._active, self.schedule.iterations, self._is_spent()
        window = self.record.window(active[0], self.lengths.least)
        scalars = rows(window._replace(beta=None), active)
        found = mixing(self._watched(scalars), scalars)
        for k, r in enumerate(active):
            if found.has_mixed[k]:
                status = (
                    Status.CONVERGED if chains_agree(rows(window, r), self.problem.design) else Status.CHAINS_DISAGREE
                )
            else:
                status = Status.CHAINS_DISAGREE if found.is_split[k] else Status.STEP_LIMIT_REACHED
            if status == Status.CONVERGED or is_spent:
                self.outcome.status[r], self.outcome.steps[r] = status, done
        self.outcome.r_hat[active], self.outcome.effective_size[active] = found.r_hat, found.effective_size
        self.schedule = self.schedule._replace(next_test=int(_GROWTH * done) + 1)

        # Effective sizes grow in step with the run, which gives the time left.
        needed = self.lengths.warm_up + (done - self.lengths.warm_up) * found.shortfall.max()
        bar.total = int(min(max(needed, self.schedule.next_test), self.lengths.most))
        bar.set_postfix_str(f"R-hat {found.r_hat.max():.3f}, effective size {found.effective_size.min():.0f}", False)

    def _state(self) -> tuple:
        return self.position, self.record, self.schedule, self.outcome

    def _save(self) -> None:
        assert self.folder is not None
        start = time.monotonic()
        if jax.process_index() == 0:
            write_checkpoint(self.folder, self.name, {str(k): x for k, x in enumerate(jax.tree.leaves(self._state()))})
        end = time.monotonic()
        self.next_save, self.is_saved = end + max(_SECONDS_UNSAVED, _WORK_A_SAVE * (end - start)), True

    def _resume(self) -> None:
        assert self.folder is not None
        if (saved := read_checkpoint(self.folder, self.name)) is not None:
            state = jax.tree.unflatten(jax.tree.structure(self._state()), saved.values())
            self.position, self.record, schedule, self.outcome = state
            self.schedule = _Schedule(*map(int, schedule))


def _beginning(problem: Regression, dispatcher: Dispatcher, options: Options) -> tuple[Any, Any]:
    """Each chain's `Target` and first `Position`."""
    diagonal, chains = problem.design.diagonal, options.chains
    units = np.sqrt(problem.yty / diagonal[diagonal > 0].mean())
    starts = first_points_of(problem, dispatcher.hyper, units, chains)
    each = starts.parameters, units, problem.responses, problem.null_variance
    centre, unit, response, sigma2 = jax.tree.map(
        lambda x: np.broadcast_to(x[:, None], (len(x), chains, *x.shape[1:])), each
    )
    own_seeds = np.stack([seeds(options.seed, problem.streams, 2 + c) for c in range(chains)], axis=1)
    heading = np.broadcast_to(dispatcher.share_stride * (-1.0) ** np.arange(chains), sigma2.shape)
    position = (np.array(x, float) for x in (starts.beta, sigma2, starts.z, heading))
    return Target(centre, unit, response, *as_inputs(own_seeds)), Position(*as_inputs(*position))
