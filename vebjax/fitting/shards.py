"""Fit more LD blocks than memory holds, a shard at a time.

Shards take blocks in turn, so each is a fair sample of the whole. A first pass learns the prior on each, and averages
them (consensus Monte Carlo). A second finds every effect's posterior under that one prior.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from vebjax.data.progress import progress_bar
from vebjax.data.regression import Regression
from vebjax.fitting.choice import METHODS
from vebjax.fitting.options import Options
from vebjax.numerics.arrays import rows
from vebjax.numerics.precision import Later
from vebjax.posterior.marginals import Marginals
from vebjax.posterior.state import Draws, Posterior
from vebjax.priors.search import Search

_LEARNING_SWEEPS = 640
_KEPT = 64  # draws of β; means and probabilities are computed from all of them first


def _evenly(values: np.ndarray, count: int) -> np.ndarray:
    return values[:, np.linspace(0, values.shape[1] - 1, count).astype(int)]


def _shares(fit: Posterior) -> np.ndarray:
    assert fit.explained is not None
    return _evenly(fit.explained.value, 4 * _KEPT)


def _average(trees: list) -> Any:
    return jax.tree.map(lambda *each: np.mean(each, axis=0), *trees)


def fit_shards(
    load: Callable[[int], tuple[Regression, np.ndarray]],
    count: int,
    p: int,
    method: str,
    search: Search,
    options: Options,
) -> Posterior:
    """`load(k)` gives shard k, and the places of its columns in the whole. Any columns beyond those are padding."""
    method = "gibbs" if method == "auto" else method
    learning, lessons = options._replace(max_sweeps=options.max_sweeps or _LEARNING_SWEEPS), []
    start = search
    for k in progress_bar(options.progress, range(count if search.free else 0), desc="learning the prior"):
        fit = METHODS[method](load(k)[0], start, learning)
        start = search.holding(rows(fit.parameters, 0))  # which also gives every shard one grid
        noise = 1 + (0 if fit.draws is None else 1 / fit.draws.effective_size[0])
        theta = fit.draws and _evenly(fit.draws.theta, 4 * _KEPT)
        lessons.append(
            (
                fit.has_signal[0],
                fit.parameters,
                fit.covariance.value * noise,
                theta,
                _shares(fit),
            )
        )
    # Without signal a shard's estimate is arbitrary, so it has no say while others have some.
    heard = [lesson for lesson in lessons if lesson[0]] or lessons
    parameters, covariance, theta = (
        _average([lesson[1:4] for lesson in heard])
        if heard
        else (rows(search.prior.parameters(), None), np.zeros((1, 0, 0)), np.zeros((1, 4 * _KEPT, 0)))
    )

    held, whole, states = Search.of(search.prior.replace(**rows(parameters, 0)), fixed=True), None, []
    for k in progress_bar(options.progress, range(count), desc="finding the posterior"):
        problem, places = load(k)
        fit = METHODS[method](problem, held, options)
        _, t, d, _ = fit.marginals.value
        draws = fit.draws and (_evenly(fit.draws.beta, _KEPT).astype(np.float32))
        columns = fit.moments.value, fit.signs.value, _evenly(t, _KEPT).astype(np.float32) if fit.draws else t, d, draws
        whole = whole or jax.tree.map(lambda x: np.zeros((*x.shape[:-1], p), x.dtype), columns)
        for target, values in zip(jax.tree.leaves(whole), jax.tree.leaves(columns), strict=True):
            target[..., places] = values[..., : len(places)]
        states.append((fit.converged, fit.steps, fit.draws and fit.draws[3:], _shares(fit)))
        sigma2, is_sampled = fit.sigma2, fit.draws is not None
        del problem, fit

    assert whole is not None and sigma2 is not None
    moments, signs, t, d, beta = whole
    converged, steps, diagnostics, shares = jax.tree.map(lambda *each: np.stack(each), *states)
    each_draw = {name: np.repeat(value[:, None], t.shape[1], axis=1) for name, value in parameters.items()}
    return Posterior(
        method,
        dataclasses.replace(search, prior=start.prior),
        parameters,
        sigma2=sigma2,
        converged=converged.all(axis=0),
        steps=steps.max(axis=0),
        log_likelihood=None,
        # With many shards, one that passes by chance is no evidence.
        has_signal=np.array([not lessons or sum(lesson[0] for lesson in lessons) > count / 8]),
        marginals=Later.of(Marginals(each_draw, t, d, np.full(t.shape[:2], 1 / sigma2[0] if is_sampled else 1.0))),
        covariance=Later.of(covariance / max(len(heard), 1)),
        loadings=Later.of(np.zeros((1, 0, p))),
        explained=Later.of(np.sum([lesson[4] for lesson in lessons] or shares, axis=0)),
        draws=Draws(beta, theta, np.tile(sigma2, (1, _KEPT)), diagnostics[0].max(axis=0), diagnostics[1].min(axis=0))
        if is_sampled
        else None,
        reason=f"the LD is streamed in {count} shards, which share one prior",
        moments=Later.of(moments),
        signs=Later.of(signs),
    )
