"""From a sampler's draws to its posterior. `draws` is a `Snapshot` of NumPy arrays, (problems, draws, ...)."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vebjax.methods.base import Options
from vebjax.methods.evidence import has_any_signal
from vebjax.methods.gibbs.chains import Outcome
from vebjax.model.design import Design
from vebjax.model.regression import Regression
from vebjax.numerics.batching import run_batch
from vebjax.numerics.devices import serial_blas
from vebjax.numerics.precision import Lazy
from vebjax.posterior import marginals
from vebjax.posterior.marginals import Marginals, Moments
from vebjax.posterior.sampled import SampledPosterior
from vebjax.posterior.uncertainty import Estimates, widened
from vebjax.priors.spec import PriorSpec

_SANDWICH_DRAWS = 16  # of the fields, over which the sandwich's median is taken
_PRODUCT_ENTRIES = 2**23  # of β, multiplied by XᵀX at once
_STRAYING = 3  # times the Monte Carlo variance of the draws' mean, by which averaged tilts may differ from it


def _theta_draws(spec: PriorSpec, draws: Any) -> np.ndarray:
    leading = draws.sigma2.shape
    pieces = [np.zeros((*leading, 0))]
    for name in spec.free:
        values = draws.parameters[name].reshape(*leading, -1)
        pieces.append(values[..., :-1] if spec.prior.constraints[name].kind == "simplex" else values)
    return np.concatenate(pieces, axis=2, dtype=float)


def _estimates(spec: PriorSpec, draws: Any) -> dict[str, np.ndarray]:
    """Medians are steady where the posterior has a long tail; means keep weights on their simplex."""
    return {
        name: values.mean(axis=1) if spec.prior.constraints[name].kind == "simplex" else np.median(values, axis=1)
        for name, values in draws.parameters.items()
    }


def _pooled(values: np.ndarray, twins: np.ndarray | None) -> np.ndarray:
    """Identical columns have identical posteriors, so their Monte Carlo estimates are pooled."""
    if twins is None:
        return values
    totals = np.stack([np.bincount(twins, row) for row in values])
    return totals[:, twins] / np.bincount(twins)[twins]


def _moments(tilted: Moments[np.ndarray], draws: Any, design: Design, twins: np.ndarray | None) -> Moments[np.ndarray]:
    """Averaged tilts are best for single coefficients, but their errors add up over correlated columns.

    Where they stray from the draws' own mean, in fitted values, by more than that mean's error, they are pulled to it.
    """
    mean = _pooled(tilted.mean, twins)
    var = _pooled(tilted.var + (tilted.mean - mean) ** 2, twins)
    plain = _pooled(draws.beta.mean(axis=1, dtype=float), twins)
    gap = mean - plain
    with serial_blas():
        energy_of_plain, energy_of_gap = design.energies(np.vstack([plain, gap])).reshape(2, -1)
    error = (draws.energy.mean(axis=1) - energy_of_plain) / draws.energy.shape[1]
    trust = np.clip(_STRAYING * error / np.maximum(energy_of_gap, 1e-300), 0, 1)
    return Moments(plain + trust[:, None] * gap, var, _pooled(tilted.null, twins))


def _loadings(beta: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """The part of β's posterior spread that θ's draws explain linearly."""
    standardised = (theta - theta.mean(axis=1, keepdims=True)) / (theta.std(axis=1, keepdims=True) + 1e-300)
    basis, values, _ = np.linalg.svd(standardised, full_matrices=False)
    return (basis * (values[:, None] > 1e-6)).swapaxes(1, 2) @ beta / np.sqrt(beta.shape[1])


def _sandwich_ratio(spec: PriorSpec, parameters: dict, draws: Any, t: np.ndarray, design: Design) -> np.ndarray:
    count = draws.sigma2.shape[1]
    ratios = [
        Estimates(spec, parameters, t[:, s], design.diagonal / draws.sigma2[:, s, None]).sandwich_ratio()
        for s in range(0, count, count // _SANDWICH_DRAWS)
    ]
    return np.median(ratios, axis=0)


def _pieces(table: np.ndarray) -> Iterator[tuple[int, tuple]]:
    """For an array of (problems, draws, p): each problem, with the place of a few of its draws at a time."""
    problems, draws, p = table.shape
    step = max(_PRODUCT_ENTRIES // p, 1)
    return ((r, np.s_[r, first : first + step]) for r in range(problems) for first in range(0, draws, step))


def _fields(problem: Regression, draws: Any) -> np.ndarray:
    """Each coefficient's field in each draw, given the others."""
    design, t = problem.design, np.empty_like(draws.beta)
    for r, place in _pieces(t):
        others = design.times(draws.beta[place]) - design.diagonal * draws.beta[place]
        t[place] = (problem.xty[r] - others) / draws.sigma2[place][:, None]
    return t


def _share_explained(problem: Regression, draws: Any, t: np.ndarray) -> np.ndarray:
    shares = np.empty(draws.sigma2.shape)
    for r, place in _pieces(t):
        # Each draw's fields hold XᵀXβ, which saves a product with the design.
        beta = draws.beta[place]
        product = problem.xty[r] - t[place] * draws.sigma2[place][:, None] + problem.design.diagonal * beta
        shares[place] = problem.share_explained(r, beta * product, beta)
    return shares


def sampled_posterior(problem: Regression, spec: PriorSpec, options: Options, outcome: Outcome) -> SampledPosterior:
    draws, design = outcome.draws, problem.design
    theta, parameters = _theta_draws(spec, draws), _estimates(spec, draws)
    diagonals = np.broadcast_to(design.diagonal, problem.xty.shape)
    laws = Lazy(lambda: Marginals(draws.parameters, _fields(problem, draws), diagonals, 1 / draws.sigma2))
    has_twins = not spec.prior.coefficients and (design.twins != np.arange(design.p)).any()
    twins = design.twins if has_twins else None

    def covariance() -> np.ndarray:
        centred = theta - theta.mean(axis=1, keepdims=True)
        sampled = centred.swapaxes(1, 2) @ centred / theta.shape[1]
        if options.sandwich and spec.free:
            return widened(sampled, _sandwich_ratio(spec, parameters, draws, laws.value.t, design))
        return sampled

    def signs() -> tuple[np.ndarray, np.ndarray]:
        below, above = run_batch(marginals.signs, (spec.prior,), (laws.value,))
        return _pooled(below, twins), _pooled(above, twins)

    # Noisy LD can fake effects that show only jointly.
    energies = draws.energy / draws.sigma2 if problem.inflation is None else None
    return SampledPosterior(
        spec=spec,
        parameters=parameters,
        sigma2=np.median(draws.sigma2, axis=1) if problem.sigma2 is None else problem.sigma2,
        status=outcome.status,
        steps=outcome.steps,
        log_likelihood=None,
        has_signal=has_any_signal(spec, problem, energies),
        marginals=laws,
        moments=Lazy(
            lambda: _moments(run_batch(marginals.moments, (spec.prior,), (laws.value,)), draws, design, twins)
        ),
        signs=Lazy(signs),
        covariance=Lazy(covariance),
        loadings=Lazy(lambda: _loadings(draws.beta, theta)),
        explained=Lazy(lambda: _share_explained(problem, draws, laws.value.t)),
        beta_draws=draws.beta,
        theta_draws=theta,
        sigma2_draws=draws.sigma2,
        # The log of a chi-square on ν degrees of freedom has a variance of about 2/(ν − 1).
        noise_freedom=1 + 2 / np.maximum(np.var(np.log(draws.sigma2), axis=1), 1e-12),
        r_hat=outcome.r_hat,
        effective_size=outcome.effective_size,
    )
