"""Fit more LD blocks than memory holds, a shard at a time on each device.

Shards take blocks in turn, so each is a fair sample of the whole. A first pass learns the prior on each, and averages
them (consensus Monte Carlo). A second finds every effect's posterior under that one prior.
"""

import dataclasses
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from vebjax.io.progress import progress_bar
from vebjax.methods.base import Options
from vebjax.methods.registry import method_named
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import rows
from vebjax.numerics.batching import one_per_device
from vebjax.numerics.precision import Lazy
from vebjax.posterior.base import Draws, Posterior
from vebjax.posterior.marginals import Marginals, Moments
from vebjax.priors.spec import PriorSpec

_LEARNING_SWEEPS = 640
_KEPT = 64  # draws of β; means and probabilities are computed from all of them first
_KEPT_SCALARS = 256


class _Lesson(NamedTuple):
    """What a shard says of the prior."""

    has_signal: np.ndarray
    parameters: dict[str, np.ndarray]
    covariance: np.ndarray
    theta: np.ndarray | None
    explained: np.ndarray


class _Effects(NamedTuple):
    """Arrays with the variants on their last axis."""

    moments: Moments
    signs: tuple[np.ndarray, np.ndarray]
    t: np.ndarray
    d: np.ndarray
    beta: np.ndarray | None


class _Status(NamedTuple):
    converged: np.ndarray
    steps: np.ndarray
    sigma2: np.ndarray | None
    r_hat: np.ndarray | None
    effective_size: np.ndarray | None
    explained: np.ndarray


def _evenly(values: np.ndarray, count: int) -> np.ndarray:
    return values[:, np.linspace(0, values.shape[1] - 1, count).astype(int)]


def _explained(fit: Posterior) -> np.ndarray:
    assert fit.explained is not None
    return _evenly(fit.explained.value, _KEPT_SCALARS)


def _lesson(fit: Posterior) -> _Lesson:
    noise = 1 + (0 if fit.draws is None else 1 / fit.draws.effective_size[0])
    theta = fit.draws and _evenly(fit.draws.theta, _KEPT_SCALARS)
    return _Lesson(fit.has_signal[0], fit.parameters, fit.covariance.value * noise, theta, _explained(fit))


def _findings(fit: Posterior) -> tuple[_Effects, _Status]:
    _, t, d, _ = fit.marginals.value
    beta = r_hat = size = None
    if fit.draws is not None:
        t, beta = (_evenly(values, _KEPT).astype(np.float32) for values in (t, fit.draws.beta))
        r_hat, size = fit.draws.r_hat, fit.draws.effective_size
    status = _Status(fit.converged, fit.steps, fit.sigma2, r_hat, size, _explained(fit))
    return _Effects(fit.moments.value, fit.signs.value, t, d, beta), status


def _stacked(trees: list) -> Any:
    return jax.tree.map(lambda *each: np.stack(each), *trees)


def _consensus(lessons: list[_Lesson]) -> _Lesson:
    # Without signal a shard's estimate is arbitrary, so it has no say while others have some.
    heard = [lesson for lesson in lessons if lesson.has_signal] or lessons
    mean = jax.tree.map(lambda each: each.mean(axis=0), _stacked(heard))
    return mean._replace(
        # With many shards, one that passes by chance is no evidence.
        has_signal=np.mean([lesson.has_signal for lesson in lessons]) > 1 / 8,
        covariance=mean.covariance / len(heard),
        explained=sum(lesson.explained for lesson in lessons),
    )


def _joined(findings: Iterator[tuple[_Effects, _Status]], places: list[np.ndarray]) -> tuple[_Effects, Any]:
    p, statuses = sum(map(len, places)), []
    whole: Any = None
    for own, (effects, status) in zip(places, findings, strict=True):
        whole = whole or jax.tree.map(lambda x: np.zeros((*x.shape[:-1], p), x.dtype), effects)
        for target, values in zip(jax.tree.leaves(whole), jax.tree.leaves(effects), strict=True):
            target[..., own] = values[..., : len(own)]
        statuses.append(status)
    return whole, _stacked(statuses)


def fit_shards(
    load: Callable[[int], Regression], places: list[np.ndarray], method: str, spec: PriorSpec, options: Options
) -> Posterior:
    """`load(k)` gives shard k, whose columns lie at `places[k]` in the whole. Any columns beyond those are padding."""
    method, shards = "gibbs" if method == "auto" else method, range(len(places))

    def over(numbers: range, spec: PriorSpec, options: Options, keep: Callable, label: str) -> Any:
        def run(k: int) -> Any:
            kept = keep(method_named(method)(load(k), spec, options._replace(progress=False)))
            gc.collect()  # a posterior refers to itself, and would hold on to its LD and draws
            return kept

        return progress_bar(options.progress, one_per_device(run, numbers), total=len(numbers), desc=label)

    agreed, prior = None, spec.prior
    if spec.free:
        learning = options._replace(max_sweeps=options.max_sweeps or _LEARNING_SWEEPS)
        (first,) = over(shards[:1], spec, learning, _lesson, "finding a start")
        start = spec.with_start(rows(first.parameters, 0))  # which also gives every shard one grid
        agreed = _consensus([first, *over(shards[1:], start, learning, _lesson, "learning the prior")])
        prior = prior.replace(**rows(agreed.parameters, 0))
    held = PriorSpec.of(prior, fixed=True)
    effects, status = _joined(over(shards, held, options, _findings, "finding the posterior"), places)
    if agreed is None:
        nothing = np.zeros((1, 0, 0)), np.zeros((1, _KEPT_SCALARS, 0))
        agreed = _Lesson(np.array(True), rows(prior.parameters(), None), *nothing, status.explained.sum(axis=0))

    sigma2, draws, count = status.sigma2[0], None, effects.t.shape[1]
    if effects.beta is not None and agreed.theta is not None:
        worst = status.r_hat.max(axis=0), status.effective_size.min(axis=0)
        draws = Draws(effects.beta, agreed.theta, np.tile(sigma2, (1, count)), *worst)
    each_draw = {name: np.repeat(value[:, None], count, axis=1) for name, value in agreed.parameters.items()}
    noise_precision = np.full((1, count), 1 / sigma2[0] if draws else 1.0)
    return Posterior(
        method,
        dataclasses.replace(spec, prior=prior),
        agreed.parameters,
        sigma2=sigma2,
        converged=status.converged.all(axis=0),
        steps=status.steps.max(axis=0),
        log_likelihood=None,
        has_signal=np.array([agreed.has_signal]),
        marginals=Lazy.of(Marginals(each_draw, effects.t, effects.d, noise_precision)),
        covariance=Lazy.of(agreed.covariance),
        loadings=Lazy.of(np.zeros((1, 0, effects.t.shape[-1]))),
        explained=Lazy.of(agreed.explained),
        draws=draws,
        reason=f"the LD is streamed in {len(shards)} shards, which share one prior",
        moments=Lazy.of(effects.moments),
        signs=Lazy.of(effects.signs),
    )
