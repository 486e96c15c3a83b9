"""Gibbs sampling of β, with θ and σ² averaged over under a weak hyperprior. It is exact, given mixing.

Each βⱼ is drawn from the prior tilted by what the other coefficients leave of y. `kernel` lists the other moves.
"""

import dataclasses

import numpy as np

from vebjax.estimation.hyperprior import Hyperprior
from vebjax.io.progress import progress_bar
from vebjax.io.validation import require_memory
from vebjax.methods.base import Method, Options
from vebjax.methods.gibbs.annealed import TUNED_AFTER
from vebjax.methods.gibbs.chains import Chains, Lengths
from vebjax.methods.gibbs.collapsed import is_normal_mixture
from vebjax.methods.gibbs.dispatch import Dispatcher
from vebjax.methods.gibbs.summaries import sampled_posterior
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import as_inputs, joined
from vebjax.numerics.devices import chunk_size, serial_blas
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
_WARM_UP_UPDATES, _WARM_UP_LIMITS = 2**15, (TUNED_AFTER, 512)
_LEAST_UPDATES, _LEAST_LIMITS = 25_000, (64, 1024)
_MOST_UPDATES, _PASS_LIMITS = 2.4e7, (2000, 400_000)
_CAPACITY = 3  # times the least number of draws, that are held before every other one is dropped
_RECORDED, _LEAST_CAPACITY = 2**25, 96  # numbers that one chain records, but never so few draws that tests must fail
_STORED = 2**26  # numbers kept as draws, over all responses
_FEWEST_KEPT = 100  # draws of each response, however many there are
_WORKING = 2**28  # bytes recorded by the chains that run together


def _lengths(problem: Regression, dispatcher: Dispatcher, options: Options) -> Lengths:
    p, sweeps = dispatcher.columns, dispatcher.sweeps  # padded, so that nearby sizes keep as many draws
    warm_up = int(np.clip(_WARM_UP_UPDATES // (p * sweeps), *_WARM_UP_LIMITS))
    least = int(np.clip(_LEAST_UPDATES // p, *_LEAST_LIMITS))
    capacity = 2 * int(min(_CAPACITY * least, max(_RECORDED // p, _LEAST_CAPACITY)) // 2)
    # With few rows or blocks of LD an update is cheap, and θ is at its least determined.
    is_cheap = (problem.n <= _FEW_ROWS and not dispatcher.hyper.holds_noise) or problem.design.HAS_CHEAP_UPDATES
    most = options.max_sweeps or int(np.clip(_MOST_UPDATES * (3 if is_cheap else 1) / p, *_PASS_LIMITS))
    return Lengths(min(warm_up, most // 2), least, capacity, most)


def _collapses(problem: Regression, hyper: Hyperprior) -> bool:
    """Whether to add the move that draws all of β at once: where sweeps crawl, and it is cheap."""
    design = problem.design
    if design.p > problem.n:
        crawls = problem.n <= _FEW_ROWS
    else:
        crawls = design.p <= _FEW_COLUMNS and design.condition_number > _ILL_CONDITIONED
    return crawls and hyper.walks and is_normal_mixture(hyper.spec.prior)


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
        factor = problem.design.factor(problem.n) if _collapses(problem, hyper) else None
        dispatcher = Dispatcher(problem, factor, hyper, options.seed)
        count, p, lengths = len(problem), dispatcher.columns, _lengths(problem, dispatcher, options)
        kept = int(np.clip(_STORED // (count * p), _FEWEST_KEPT, lengths.least * options.chains))
        working = 4 * lengths.capacity * options.chains * p
        require_memory(
            (8 * count * kept * p + working) // 8, f"the draws of {count} responses on {problem.design.p} columns"
        )

        together, outcomes = max(chunk_size(_WORKING) // working, 1), []
        with progress_bar(options.progress, desc="gibbs", unit=" passes") as bar, serial_blas():
            for first in range(0, count, together):
                outcomes.append(Chains(problem[first : first + together], dispatcher, options, lengths).run(kept, bar))
        return sampled_posterior(problem, spec, options, joined(outcomes))
