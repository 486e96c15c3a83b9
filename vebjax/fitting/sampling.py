"""`gibbs` for a batch of responses."""

import dataclasses

import jax
import numpy as np
from tqdm import tqdm

from vebjax.data.designs import Design
from vebjax.data.progress import progress_bar
from vebjax.data.regression import Regression
from vebjax.data.validation import require_memory
from vebjax.fitting.chains import Chains
from vebjax.fitting.evidence import has_any_signal
from vebjax.fitting.options import Options
from vebjax.fitting.plugin import marginal_fields
from vebjax.fitting.uncertainty import Estimates, widened
from vebjax.methods.collapsed import is_normal_mixture
from vebjax.methods.gibbs import Draw, Layouts, Start, first_point, run_chain
from vebjax.methods.hyperprior import Hyperprior
from vebjax.methods.likelihood import Fields
from vebjax.numerics.arrays import Array, rows
from vebjax.numerics.batching import run_batch
from vebjax.numerics.precision import Later
from vebjax.posterior.marginals import Marginals, Moments
from vebjax.posterior.state import Draws, Posterior
from vebjax.priors.search import Search

FLAT_IN_SIGMA = (
    -0.5,
    0.0,
)  # as (shape, rate): free of units, and proper at zero, where the likelihood is finite if p > n
_MOST_UPDATES = 1.8e7  # coordinate updates of one chain, after which a small problem gives up
_FEW_ROWS = 256  # up to which the collapsed move pays
_STORED = 2**26  # numbers kept as draws, over all responses


def _first_point(hyper: Hyperprior, unit: Array, t: Array, d: Array) -> Start:
    return first_point(dataclasses.replace(hyper, unit=unit), Fields.of(t, d))


def _chains(problem: Regression, hyper: Hyperprior, options: Options) -> list[Chains]:
    p = problem.design.p
    units = np.sqrt(problem.yty / problem.design.diagonal[problem.design.diagonal > 0].mean())
    sigma2 = problem.yty / problem.n if problem.sigma2 is None else problem.sigma2
    starts = run_batch(_first_point, (hyper,), (units, *marginal_fields(problem, sigma2)))
    # Sweeps of a small problem cost next to nothing, so it is given more than convergence asks for.
    kept = int(np.clip(25_000 // p, 128 if p <= 5000 else 64, 1024))
    segment = 1 << int(np.clip(np.log2(2**16 / p), 4, 9))
    # With few rows an update is cheap, and θ is at its least determined.
    updates = _MOST_UPDATES * (3 if problem.n <= _FEW_ROWS and not hyper.is_tied else 1)
    most = options.max_sweeps or int(np.clip(updates / p, 1500, 400_000))
    chains = []
    for r in range(len(problem)):
        start = rows(starts, r)
        own = dataclasses.replace(hyper, search=hyper.search.holding(start.parameters), unit=units[r])
        chains.append(Chains(problem[r : r + 1], own, start.z, options, segment, kept, most))
    return chains


def _run(group: list[Chains], shared: tuple, bar: tqdm) -> None:
    while active := [chains for chains in group if not chains.finished]:
        request = jax.tree.map(lambda *parts: np.concatenate(parts), *(chains.request() for chains in active))
        # A CPU takes one chain a call, which also balances the cores' loads.
        answer = run_batch(run_chain, shared, request, row_bytes=2**24, sweeps=True)
        count = len(request[-1]) // len(active)
        for k, chains in enumerate(active):
            chains.receive(*rows(answer, slice(k * count, (k + 1) * count)))
        bar.set_postfix_str(
            f"R-hat {active[0].r_hat:.3f}, effective size {active[0].effective_size:.0f}", refresh=False
        )
        bar.update(active[0].segment * len(request[-1]))


def _loadings(beta: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """The part of β's posterior spread that θ's draws explain linearly."""
    basis, values, _ = np.linalg.svd(
        (theta - theta.mean(1, keepdims=True)) / (theta.std(1, keepdims=True) + 1e-300), False
    )
    return (basis * (values[:, None] > 1e-6)).swapaxes(1, 2) @ beta / np.sqrt(beta.shape[1])


def _steadied(averaged: Moments, posterior: Posterior, draws: Draw, design: Design) -> Moments:
    """Averaged tilts are best for single coefficients, but their errors add up over correlated columns.

    Where they stray from the draws' own mean, in fitted values, by more than that mean's error, they are pulled to it.
    """
    plain = posterior.pool_twins(draws.beta.mean(axis=1, dtype=float))
    gap = averaged.mean - plain
    error = (draws.energy.mean(axis=1) - np.sum(plain * design.times(plain), axis=1)) / draws.energy.shape[1]
    trust = np.clip(3 * error / np.maximum(np.sum(gap * design.times(gap), axis=1), 1e-300), 0, 1)
    return averaged._replace(mean=plain + trust[:, None] * gap)


def fit_gibbs(
    problem: Regression, search: Search, options: Options, noise_prior: tuple[float, float] = FLAT_IN_SIGMA
) -> Posterior:
    design, count = problem.design, len(problem)
    chains = _chains(problem, Hyperprior(search, 1.0, *noise_prior, fits_noise=problem.sigma2 is None), options)
    kept = int(np.clip(_STORED // (count * design.p), 100, chains[0].kept * options.chains))
    working = 8 * chains[0].kept * options.chains * design.p
    require_memory(2 * count * kept * design.p + working, f"the draws of {count} responses on {design.p} columns")
    factor = None
    if problem.n <= _FEW_ROWS and design.p > problem.n and chains[0].hyper.walks and is_normal_mixture(search.prior):
        factor = design.factor(problem.n)
    shared = (jax.device_put(Layouts(design.sampling_operator(), design.neighbours, factor)),)
    size, results = max(_STORED // working, 1), []
    with progress_bar(options.progress, desc="gibbs", unit=" sweeps") as bar:
        for first in range(0, count, size):
            _run(chains[first : first + size], shared, bar)
            for one in chains[first : first + size]:
                results.append(one.result(kept))
                one.pieces.clear()
    draws = jax.tree.map(lambda *parts: np.stack(parts), *results)

    pieces = [np.zeros((count, kept, 0))]
    for name in search.free:
        values = draws.parameters[name].reshape(count, kept, -1)
        pieces.append(values[..., :-1] if search.prior.constraints[name].kind == "simplex" else values)
    theta = np.concatenate(pieces, axis=2, dtype=float)
    # Medians are steady where the posterior has a long tail; means keep weights on their simplex.
    parameters = {
        name: (np.mean if search.prior.constraints[name].kind == "simplex" else np.median)(values, axis=1)
        for name, values in draws.parameters.items()
    }

    def covariance() -> np.ndarray:
        centred = theta - theta.mean(axis=1, keepdims=True)
        sampled = centred.swapaxes(1, 2) @ centred / kept
        if not (options.sandwich and search.free):
            return sampled
        fields = [(draws.t[:, s], design.diagonal / draws.sigma2[:, s, None]) for s in range(0, kept, kept // 16)]
        return widened(
            sampled, np.median([Estimates(search, parameters, *each).sandwich_ratio() for each in fields], axis=0)
        )

    def explained() -> np.ndarray:
        each = zip(draws.beta, draws.t * draws.sigma2[..., None], problem.xty, strict=True)
        energies = (beta * (xty - t + design.diagonal * beta) for beta, t, xty in each)
        return np.stack([problem.share_explained(r, terms, draws.beta[r]) for r, terms in enumerate(energies)])

    diagonal = np.broadcast_to(design.diagonal, problem.xty.shape)
    has_twins = not search.prior.coefficients and (design.twins != np.arange(design.p)).any()
    r_hat, effective_size, converged, steps = np.array(
        [(c.r_hat, c.effective_size, c.converged, c.iterations) for c in chains]
    ).T
    posterior = Posterior(
        "gibbs",
        search,
        parameters,
        sigma2=draws.sigma2.mean(axis=1) if problem.sigma2 is None else problem.sigma2,
        converged=converged.astype(bool),
        steps=steps.astype(int),
        log_likelihood=None,
        # Noisy LD can fake effects that show only jointly.
        has_signal=has_any_signal(search, problem, draws.energy / draws.sigma2 if problem.inflation is None else None),
        marginals=Later.of(Marginals(draws.parameters, draws.t, diagonal, 1 / draws.sigma2)),
        covariance=Later(covariance),
        loadings=Later(lambda: _loadings(draws.beta, theta)),
        explained=Later(explained),
        draws=Draws(draws.beta, theta, draws.sigma2, r_hat, effective_size),
        twins=design.twins if has_twins else None,
    )
    averaged = posterior.moments
    posterior.moments = Later(lambda: _steadied(averaged.value, posterior, draws, design))
    return posterior
