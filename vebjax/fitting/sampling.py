"""`gibbs` for a batch of responses."""

import dataclasses
import functools

import jax
import numpy as np

from vebjax.data.designs import BlockDesign, Design
from vebjax.data.progress import progress_bar
from vebjax.data.regression import Regression
from vebjax.data.validation import require_memory
from vebjax.fitting.chains import Chains, Lengths, Outcome
from vebjax.fitting.evidence import has_any_signal
from vebjax.fitting.options import Options
from vebjax.fitting.uncertainty import Estimates, widened
from vebjax.methods.collapsed import is_normal_mixture
from vebjax.methods.gibbs import Draw, Layouts
from vebjax.methods.hyperprior import Hyperprior
from vebjax.methods.likelihood import Fields
from vebjax.methods.starts import Start, first_points
from vebjax.numerics.arrays import Array, rows
from vebjax.numerics.batching import run_batch
from vebjax.numerics.devices import chunk_size, host, serial_blas
from vebjax.numerics.precision import Later
from vebjax.posterior.marginals import Marginals, Moments
from vebjax.posterior.state import Draws, Posterior
from vebjax.priors.search import Search

# Priors for σ², as (shape, rate). Jeffreys's gives the intervals of least squares, but needs residuals to be proper.
JEFFREYS, FLAT_IN_SIGMA = (0.0, 0.0), (-0.5, 0.0)
_MOST_UPDATES = 2.4e7  # coordinate updates of one chain, after which a small problem gives up
_FEW_ROWS = 256  # up to which the collapsed move pays
_FEW_COLUMNS = 64  # likewise for collinear columns
_ILL_CONDITIONED = 1000  # a sweep forgets its start in about this many sweeps, which is as long as a small run lasts
_STORED = 2**26  # numbers kept as draws, over all responses
_WORKING = 2**24  # numbers held by the chains that run together


def _first_points(hyper: Hyperprior, n: Array, chains: Array, unit: Array, t: Array, d: Array) -> Start:
    return first_points(dataclasses.replace(hyper, unit=unit), Fields.of(t, d), n, len(chains))


def _lengths(problem: Regression, hyper: Hyperprior, options: Options) -> Lengths:
    p = problem.design.p
    # Sweeps of a small problem cost next to nothing, so it is given more than convergence asks for.
    warm_up, least = np.clip(2**15 // p, 64, 512), 2 * np.clip(12_500 // p, 64 if p <= 5000 else 32, 512)
    # With few rows or blocks of LD an update is cheap, and θ is at its least determined.
    is_cheap = (problem.n <= _FEW_ROWS and not hyper.is_tied) or isinstance(problem.design, BlockDesign)
    updates = _MOST_UPDATES * (3 if is_cheap else 1)
    most = options.max_sweeps or int(np.clip(updates / p, 1500, 400_000))
    return Lengths(int(min(warm_up, most // 2)), int(least), most)


def _collapses(problem: Regression, hyper: Hyperprior) -> bool:
    """Whether to add the move that draws all of β at once: where sweeps crawl, and it is cheap."""
    design = problem.design
    if design.p > problem.n:
        crawls = problem.n <= _FEW_ROWS
    else:
        crawls = design.p <= _FEW_COLUMNS and design.condition_number > _ILL_CONDITIONED
    return crawls and hyper.walks and is_normal_mixture(hyper.search.prior)


def _sample(problem: Regression, hyper: Hyperprior, options: Options) -> Outcome:
    """The outcomes of all problems, stacked."""
    design, count, lengths = problem.design, len(problem), _lengths(problem, hyper, options)
    kept = int(np.clip(_STORED // (count * design.p), 100, lengths.least * options.chains))
    working = 8 * lengths.least * options.chains * design.p
    require_memory(4 * count * kept * design.p + working, f"the draws of {count} responses on {design.p} columns")
    factor = design.factor(problem.n) if _collapses(problem, hyper) else None

    rounded = jax.device_put(Layouts(design.rounded_operator(), design.neighbours, factor), host())

    @functools.cache
    def layouts(is_exact: bool) -> Layouts:
        return rounded._replace(operator=jax.device_put(design.operator(), host())) if is_exact else rounded

    units = np.sqrt(problem.yty / design.diagonal[design.diagonal > 0].mean())
    shared = hyper, float(problem.n), np.arange(options.chains)
    starts = run_batch(_first_points, shared, (units, *problem.fields(problem.null_variance)))
    size, outcomes = max(chunk_size(_WORKING) // working, 1), []
    with progress_bar(options.progress, desc="gibbs", unit=" sweeps") as bar:
        for group in (slice(first, first + size) for first in range(0, count, size)):
            chains = Chains(problem[group], layouts, hyper, rows(starts, group), units[group], options, lengths)
            with serial_blas():
                outcomes += chains.run(kept, bar)
    return jax.tree.map(lambda *parts: np.stack(parts), *outcomes)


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
    with serial_blas():
        of_plain, of_gap = (np.sum(each * design.times(each), axis=1) for each in (plain, gap))
    error = (draws.energy.mean(axis=1) - of_plain) / draws.energy.shape[1]
    trust = np.clip(3 * error / np.maximum(of_gap, 1e-300), 0, 1)
    return averaged._replace(mean=plain + trust[:, None] * gap)


def fit_gibbs(
    problem: Regression, search: Search, options: Options, noise_prior: tuple[float, float] | None = None
) -> Posterior:
    noise_prior = noise_prior or (JEFFREYS if problem.has_residuals else FLAT_IN_SIGMA)
    hyper = Hyperprior(search, 1.0, *noise_prior, fits_noise=problem.sigma2 is None)
    draws, r_hat, effective_size, converged, steps = _sample(problem, hyper, options)
    design, (count, kept) = problem.design, draws.sigma2.shape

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
    posterior = Posterior(
        "gibbs",
        search,
        parameters,
        sigma2=np.median(draws.sigma2, axis=1) if problem.sigma2 is None else problem.sigma2,
        converged=converged,
        steps=steps,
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
