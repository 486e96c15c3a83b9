"""Fit more LD blocks than memory holds, a shard at a time on each device.

Shards take blocks in turn, so each is a fair sample of the whole. A first pass learns the prior on each, and averages
them (consensus Monte Carlo). A second finds every effect's posterior under that one prior.
"""

import dataclasses
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from vebjax.io.progress import progress_bar
from vebjax.methods.base import Method, Options
from vebjax.model.problem import Problem
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import rows
from vebjax.numerics.batching import one_per_device
from vebjax.numerics.precision import Lazy
from vebjax.posterior.base import Posterior
from vebjax.posterior.independent import IndependentPosterior
from vebjax.posterior.marginals import Marginals, Moments
from vebjax.posterior.sampled import SampledPosterior
from vebjax.priors.spec import PriorSpec

_LEARNING_SWEEPS = 640  # of the first pass, whose errors average out over the shards
_KEPT = 64  # draws of β; means and probabilities are computed from all of them first
_KEPT_SCALARS = 256
_SHARE_WITH_SIGNAL = 1 / 8  # with many shards, a few that pass by chance are no evidence


@dataclasses.dataclass(frozen=True)
class Shards(Problem):
    """One problem. `load(k)` gives shard k, whose columns lie at `places[k]`. Any columns beyond those are padding."""

    load: Callable[[int], Regression]
    places: list[np.ndarray]

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        return self


class _ShardEstimate(NamedTuple):
    """What a shard says of the prior."""

    has_signal: np.ndarray
    parameters: dict[str, np.ndarray]
    covariance: np.ndarray
    theta_draws: np.ndarray | None
    explained: np.ndarray


class _Effects(NamedTuple):
    """Arrays with the variants on their last axis."""

    moments: Moments[np.ndarray]
    signs: tuple[np.ndarray, np.ndarray]
    t: np.ndarray
    d: np.ndarray
    beta_draws: np.ndarray | None


def _evenly(values: np.ndarray, count: int) -> np.ndarray:
    return values[:, np.linspace(0, values.shape[1] - 1, count).astype(int)]


def _explained(fit: Posterior) -> np.ndarray:
    assert fit.explained is not None
    return _evenly(fit.explained.value, _KEPT_SCALARS)


def _estimate(fit: Posterior) -> _ShardEstimate:
    covariance, theta = fit.covariance.value, None
    if isinstance(fit, SampledPosterior):
        covariance = covariance * (1 + 1 / fit.effective_size[0])
        theta = _evenly(fit.theta_draws, _KEPT_SCALARS)
    return _ShardEstimate(fit.has_signal[0], fit.parameters, covariance, theta, _explained(fit))


def _findings(fit: Posterior) -> tuple[_Effects, dict[str, Any]]:
    """A shard's effects, and its scalars by name."""
    _, t, d, _ = fit.marginals.value
    beta = None
    if isinstance(fit, SampledPosterior):
        t, beta = (_evenly(values, _KEPT).astype(np.float32) for values in (t, fit.beta_draws))
    scalars = {"status": fit.status, "steps": fit.steps, "sigma2": fit.sigma2, "explained": _explained(fit)}
    return _Effects(fit.moments.value, fit.signs.value, t, d, beta), scalars | fit.diagnostics


def _stacked(trees: list) -> Any:
    return jax.tree.map(lambda *each: np.stack(each), *trees)


def _consensus(estimates: list[_ShardEstimate]) -> _ShardEstimate:
    # Without signal a shard's estimate is arbitrary, so it has no say while others have some.
    heard = [estimate for estimate in estimates if estimate.has_signal] or estimates
    mean = jax.tree.map(lambda each: each.mean(axis=0), _stacked(heard))
    return mean._replace(
        has_signal=np.mean([estimate.has_signal for estimate in estimates]) > _SHARE_WITH_SIGNAL,
        covariance=mean.covariance / len(heard),
        explained=sum(estimate.explained for estimate in estimates),
    )


def _joined(findings: Iterator[tuple[_Effects, dict]], places: list[np.ndarray]) -> tuple[_Effects, dict]:
    p, scalars = sum(map(len, places)), []
    whole: Any = None
    for own, (effects, own_scalars) in zip(places, findings, strict=True):
        whole = whole or jax.tree.map(lambda x: np.zeros((*x.shape[:-1], p), x.dtype), effects)
        for target, values in zip(jax.tree.leaves(whole), jax.tree.leaves(effects), strict=True):
            target[..., own] = values[..., : len(own)]
        scalars.append(own_scalars)
    return whole, _stacked(scalars)


def _posterior(spec: PriorSpec, agreed: _ShardEstimate, effects: _Effects, scalars: dict) -> Posterior:
    sigma2, count = scalars["sigma2"][0], effects.t.shape[1]
    each_draw = {name: np.repeat(value[:, None], count, axis=1) for name, value in agreed.parameters.items()}
    noise_precision = np.full((1, count), 1.0 if effects.beta_draws is None else 1 / sigma2[0])
    members: dict[str, Any] = {
        "spec": spec,
        "parameters": agreed.parameters,
        "sigma2": sigma2,
        "status": scalars["status"].max(axis=0),
        "steps": scalars["steps"].max(axis=0),
        "log_likelihood": None,
        "has_signal": np.array([agreed.has_signal]),
        "marginals": Lazy.of(Marginals(each_draw, effects.t, effects.d, noise_precision)),
        "moments": Lazy.of(effects.moments),
        "signs": Lazy.of(effects.signs),
        "covariance": Lazy.of(agreed.covariance),
        "loadings": Lazy.of(np.zeros((1, 0, effects.t.shape[-1]))),
        "explained": Lazy.of(agreed.explained),
    }
    if effects.beta_draws is None or agreed.theta_draws is None:
        return IndependentPosterior(**members)
    return SampledPosterior(
        **members,
        beta_draws=effects.beta_draws,
        theta_draws=agreed.theta_draws,
        sigma2_draws=np.tile(sigma2, (1, count)),
        noise_freedom=np.array([np.inf]),
        r_hat=scalars["r_hat"].max(axis=0),
        effective_size=scalars["effective_size"].min(axis=0),
    )


@dataclasses.dataclass(frozen=True)
class OverShards(Method[Shards]):
    inner: Method[Regression]
    merit = "the LD is streamed in shards, which share one prior"
    IS_IMPLIED = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.inner.name

    @property
    def is_plugin(self) -> bool:
        return self.inner.is_plugin

    def _over(
        self, problem: Shards, numbers: range, spec: PriorSpec, options: Options, keep: Callable, label: str
    ) -> Any:
        def run(k: int) -> Any:
            kept = keep(self.inner.run(problem.load(k), spec, options._replace(progress=False)))
            gc.collect()  # lazy values refer to each other, and would hold on to the shard's LD and draws
            return kept

        return progress_bar(options.progress, one_per_device(run, numbers), total=len(numbers), desc=label)

    def run(self, problem: Shards, spec: PriorSpec, options: Options) -> Posterior:
        shards, agreed, prior = range(len(problem.places)), None, spec.prior
        if spec.free:
            learning = options._replace(max_sweeps=options.max_sweeps or _LEARNING_SWEEPS)
            (first,) = self._over(problem, shards[:1], spec, learning, _estimate, "finding a start")
            start = spec.with_start(rows(first.parameters, 0))  # which also gives every shard one grid
            others = self._over(problem, shards[1:], start, learning, _estimate, "learning the prior")
            agreed = _consensus([first, *others])
            prior = prior.replace(**rows(agreed.parameters, 0))
        held = PriorSpec.of(prior, fixed=True)
        findings = self._over(problem, shards, held, options, _findings, "finding the posterior")
        effects, scalars = _joined(findings, problem.places)
        if agreed is None:
            covariance, theta = np.zeros((1, 0, 0)), np.zeros((1, _KEPT_SCALARS, 0))
            parameters = {name: np.asarray(value)[None] for name, value in prior.parameters().items()}
            explained = scalars["explained"].sum(axis=0)
            agreed = _ShardEstimate(np.array(True), parameters, covariance, theta, explained)
        return _posterior(dataclasses.replace(spec, prior=prior), agreed, effects, scalars)
