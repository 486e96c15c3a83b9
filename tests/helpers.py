"""Data and independent answers that several test files use."""

import contextlib
import itertools
import json
from pathlib import Path

import jax
import numpy as np
from scipy import stats
from scipy.special import logsumexp

REFERENCE = Path(__file__).parent / "reference"
PEERS = json.loads((REFERENCE / "peers.json").read_text())


def reference_rows(name):
    return [json.loads(line) for line in (REFERENCE / name).read_text().splitlines()]


def regression(n, p, seed=0, rho=0.0, share=0.3, scale=3.0, sigma=1.0, responses=None):
    """Columns of unit length on average, correlated as rho^|i − j|, with spike-and-slab effects."""
    random = np.random.default_rng(seed)
    X = (
        random.standard_normal((n, p))
        @ np.linalg.cholesky(rho ** abs(np.subtract.outer(range(p), range(p)))).T
        / n**0.5
    )
    shape = (p,) if responses is None else (p, responses)
    beta = scale * random.standard_normal(shape) * (random.random(shape) < share)
    return X, X @ beta + sigma * random.standard_normal((n, *shape[1:])), beta.T


def normal_means(p, seed=0, share=0.3, scale=3.0):
    random = np.random.default_rng(seed)
    se = random.uniform(0.5, 1.5, p)
    beta = scale * random.standard_normal(p) * (random.random(p) < share)
    return beta + se * random.standard_normal(p), se, beta


def spike_slab_log_likelihood(x, se, null_weight, scale):
    return np.log(
        null_weight * stats.norm.pdf(x, 0, se) + (1 - null_weight) * stats.norm.pdf(x, 0, np.hypot(se, scale))
    ).sum(-1)


def enumerate_spike_slab(X, y, null_weight, scale, sigma2):
    """The exact posterior, summed over every set of non-zero effects: log p(y), mean, covariance and P(β ≠ 0)."""
    n, p = X.shape
    masks = np.array(list(itertools.product([0.0, 1.0], repeat=p)))
    precisions = masks[:, None] * (X.T @ X / sigma2) * masks[:, :, None] + np.eye(p) / scale**2
    covariances = np.linalg.inv(precisions) * masks[:, None] * masks[:, :, None]
    means = covariances @ (X.T @ y / sigma2)
    logs = (means @ (X.T @ y / sigma2) - np.linalg.slogdet(precisions * scale**2)[1]) / 2
    logs += masks.sum(1) * np.log(1 - null_weight) + (p - masks.sum(1)) * np.log(null_weight)
    weights = np.exp(logs - logsumexp(logs))
    mean = weights @ means
    covariance = np.tensordot(weights, covariances, 1) + (means.T * weights) @ means - np.outer(mean, mean)
    return logsumexp(logs) - (n * np.log(2 * np.pi * sigma2) + y @ y / sigma2) / 2, mean, covariance, weights @ masks


def central_difference(function, step=1e-4):
    return np.asarray(function(step) - function(-step))[()] / (2 * step)


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each program compiled."""
    events = []

    def listen(event, duration, **_):
        if "backend_compile" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def blocks_problem(count, size, n, seed=0):
    random = np.random.default_rng(seed)
    ld = 0.8 ** abs(np.subtract.outer(range(size), range(size)))
    effects = 6 * random.standard_normal((count, size)) * (random.random((count, size)) < 0.05)
    z = effects @ ld + random.standard_normal((count, size)) @ np.linalg.cholesky(ld).T
    return z.ravel(), [ld.astype(np.float32)] * count, effects.ravel() / np.sqrt(n)
