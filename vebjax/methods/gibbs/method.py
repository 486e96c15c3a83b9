"""Gibbs sampling of β, with θ and σ² averaged over under a weak hyperprior. It is exact, given mixing.

Each βⱼ is drawn from the prior tilted by what the other coefficients leave of y. `kernel` lists the other moves.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from vebjax.estimation.hyperprior import Hyperprior
from vebjax.io.progress import progress_bar
from vebjax.io.validation import require_memory
from vebjax.methods.base import Method, Options
from vebjax.methods.gibbs.chains import Chains, Lengths
from vebjax.methods.gibbs.collapsed import is_normal_mixture
from vebjax.methods.gibbs.state import SamplerDesign
from vebjax.methods.gibbs.summaries import sampled_posterior
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import as_inputs
from vebjax.numerics.devices import chunk_size, host, serial_blas
from vebjax.posterior.sampled import SampledPosterior
from vebjax.priors.spec import PriorSpec

# Priors for σ², as (shape, rate). Jeffreys's gives the intervals of least squares, but needs residuals to be proper.
_JEFFREYS, _FLAT_IN_SIGMA = (0.0, 0.0), (-0.5, 0.0)
# Beta laws for the non-zero share. ½ is Jeffreys's for the rate of rare events: more would put nearly all the mass
# where the likelihood is flat. With fewer columns than rows the density also falls to zero at a share of 1, so that a
# table of mostly real effects does not have every column selected. With more, that costs dense traits accuracy.
_FEW_COLUMNS_SHARE, _MANY_COLUMNS_SHARE = (0.5, 2.0), (0.5, 1.0)
_FEW_ROWS = 256  # up to which the collapsed move pays
_FEW_COLUMNS = 64  # likewise for collinear columns
_ILL_CONDITIONED = 1000  # a chain forgets its start in about this many sweeps, which is as long as a small run lasts

# Sweeps of a small problem cost next to nothing, so lengths are budgets of coordinate updates, within limits.
_WARM_UP_UPDATES, _WARM_UP_LIMITS = 2**15, (64, 512)
_LEAST_UPDATES = 12_500
_MOST_UPDATES, _SWEEP_LIMITS = 2.4e7, (1500, 400_000)
_STORED = 2**26  # numbers kept as draws, over all responses
_FEWEST_KEPT = 100  # draws of each response, however many there are
_WORKING = 2**24  # numbers held by the chains that run together


def _lengths(problem: Regression, hyper: Hyperprior, options: Options) -> Lengths:
    p = problem.design.p
    warm_up = np.clip(_WARM_UP_UPDATES // p, *_WARM_UP_LIMITS)
    least = 2 * np.clip(_LEAST_UPDATES // p, 64 if p <= 5000 else 32, 512)
    # With few rows or blocks of LD an update is cheap, and θ is at its least determined.
    is_cheap = (problem.n <= _FEW_ROWS and not hyper.holds_noise) or problem.design.HAS_CHEAP_UPDATES
    most = options.max_sweeps or int(np.clip(_MOST_UPDATES * (3 if is_cheap else 1) / p, *_SWEEP_LIMITS))
    return Lengths(int(min(warm_up, most // 2)), int(least), most)


def _collapses(problem: Regression, hyper: Hyperprior) -> bool:
    """Whether to add the move that draws all of β at once: where sweeps crawl, and it is cheap."""
    design = problem.design
    if design.p > problem.n:
        crawls = problem.n <= _FEW_ROWS
    else:
        crawls = design.p <= _FEW_COLUMNS and design.condition_number > _ILL_CONDITIONED
    return crawls and hyper.walks and is_normal_mixture(hyper.spec.prior)


def _on_device(problem: Regression, hyper: Hyperprior) -> Callable[[bool], SamplerDesign]:
    """The design rounded, and exactly only if a chain comes to need that."""
    design = problem.design
    factor = as_inputs(design.factor(problem.n))[0] if _collapses(problem, hyper) else None
    rounded = jax.device_put(SamplerDesign(design.rounded_operator(), design.neighbours, factor), host())

    @functools.cache
    def design_in(is_exact: bool) -> SamplerDesign:
        return rounded._replace(operator=jax.device_put(design.operator(), host())) if is_exact else rounded

    return design_in


@dataclasses.dataclass(frozen=True)
class Gibbs(Method[Regression]):
    noise_prior: tuple[float, float] | None = None  # σ²'s inverse gamma (shape, rate); by default one free of units
    name = "gibbs"

    def _hyperprior(self, problem: Regression, spec: PriorSpec) -> Hyperprior:
        noise_prior = self.noise_prior or (_JEFFREYS if problem.has_residuals else _FLAT_IN_SIGMA)
        share_shapes = _FEW_COLUMNS_SHARE if problem.has_residuals else _MANY_COLUMNS_SHARE
        unit, shape, rate, near_zero, near_one = as_inputs(
            1.0, *noise_prior, *share_shapes
        )  # chains set their own unit
        return Hyperprior(spec, unit, shape, rate, problem.sigma2 is None, (near_zero, near_one))

    def run(self, problem: Regression, spec: PriorSpec, options: Options) -> SampledPosterior:
        hyper = self._hyperprior(problem, spec)
        count, p, lengths = len(problem), problem.design.p, _lengths(problem, hyper, options)
        kept = int(np.clip(_STORED // (count * p), _FEWEST_KEPT, lengths.least * options.chains))
        working = 8 * lengths.least * options.chains * p
        require_memory(4 * count * kept * p + working, f"the draws of {count} responses on {p} columns")

        design_in, together, outcomes = _on_device(problem, hyper), max(chunk_size(_WORKING) // working, 1), []
        with progress_bar(options.progress, desc="gibbs", unit=" sweeps") as bar, serial_blas():
            for first in range(0, count, together):
                chains = Chains(problem[first : first + together], design_in, hyper, options, lengths)
                outcomes += chains.run(kept, bar)
        return sampled_posterior(problem, spec, options, jax.tree.map(lambda *each: np.stack(each), *outcomes))
