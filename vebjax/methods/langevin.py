"""Adaptive Langevin dynamics: β diffuses in its posterior while θ follows the prior's score.

With step η, β ← β + η(w − Λβ + ∂ℓ/∂β) + √(2η)·ξ and θ ← θ + η·meanᵢ ∇ℓ(θ; βᵢ), in units where a typical column's
precision is 1. It is the baseline of Section 5 of the main paper (arXiv 2601.16842).
"""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vebjax.estimation.solver import Solution
from vebjax.methods.base import Method, Options
from vebjax.methods.exact import Solutions
from vebjax.methods.plugin import PluginFit
from vebjax.model.operators import Operator, Response
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import Array, key_from, rows
from vebjax.numerics.batching import run_batch
from vebjax.numerics.devices import on_cpu
from vebjax.posterior.base import Posterior, seeds
from vebjax.posterior.status import Status
from vebjax.priors.field_summary import FieldSummary
from vebjax.priors.spec import PriorSpec

_PAPER_STEPS = 4000
_LANES = 16  # responses whose products with the design are made together
_SEGMENTS = 16  # of the shortest run; θ's path is kept as its mean over each
_MOST_SEGMENTS = 64 * _SEGMENTS
# How far θ may move between the last two quarters of its path, in units of its least possible standard error. Chance
# alone often passes the first, which is no harm where the run can go on; a run of fixed length is judged by the second.
_DRIFT_TO_STOP, _DRIFT_TO_PASS = 0.5, 2.0
_RELAXATIONS = 3  # of β's slowest direction, after which 5% of its distance from equilibrium is left


class _Eigenvalues(NamedTuple):
    """Of XᵀX. The largest limits the step, and the least sets how long β takes to settle."""

    least: Array
    largest: Array


class _Particle(NamedTuple):
    theta: Array
    beta: Array
    last_allowed: Array  # each coordinate's latest value inside the prior's support


class _Run(NamedTuple):
    particle: _Particle
    path: Array  # (segments, k)
    segments: Array
    has_settled: Array


def _sizes(spec: PriorSpec, theta: Array, error: Array) -> Array:
    """The distance over which each parameter changes the prior: the inverse root of its information, roughly."""
    is_scale = spec.where(lambda c: c.has_units and c.open_below)
    narrowest = jnp.min(jnp.where(is_scale, theta, jnp.inf), initial=jnp.inf) if is_scale.any() else error
    in_units = jnp.maximum(jnp.where(is_scale, theta, narrowest), error)
    without_units = jnp.where(spec.where(lambda c: c.kind == "log"), theta, 1)
    return jnp.where(spec.where(lambda c: c.has_units), in_units, without_units)


def _mean_between(path: Array, first: Array, last: Array) -> Array:
    inside = (first <= jnp.arange(len(path))) & (jnp.arange(len(path)) < last)
    return jnp.where(inside[:, None], path, 0).sum(axis=0) / inside.sum().astype(path.dtype)


def _run_langevin(
    steps: int | None,
    step_size: float,
    spec: PriorSpec,
    design: Operator,
    eigenvalues: _Eigenvalues,
    response: Response,
    sigma2: Array,
    key: Array,
) -> Solution:
    """θ averaged over the last quarter of its path. It has converged if it no longer drifts."""
    summary = FieldSummary(response.xty / sigma2, design.diagonal / sigma2, jnp.ones_like(response.xty))
    if spec.is_global:
        starts = spec.prior.starts(summary).parameters()
        spec = spec.with_start(rows(starts, (len(next(iter(starts.values()))) - 1) // 4))
    rate = jnp.minimum(step_size, sigma2 / eigenvalues.largest / summary.error**2)
    step = rate * summary.error**2
    # Below this scale the step on β would be unstable.
    floor = jnp.where(spec.where(lambda c: c.has_units and c.open_below), jnp.sqrt(step), -jnp.inf)
    shortest = steps or _PAPER_STEPS

    def theta_step(theta: Array) -> Array:
        if steps is None:
            return rate * _sizes(spec, theta, summary.error) ** 2
        return jnp.where(spec.where(lambda c: c.has_units), step, rate)

    def log_prior(theta: Array, beta: Array) -> Array:
        return spec.prior.with_theta(theta, spec.fixed).log_prob(beta)

    def move(index: Array, particle: _Particle) -> _Particle:
        theta, beta, last_allowed = particle
        values, pull_back = jax.vjp(log_prior, theta, beta)
        by_theta, by_beta = pull_back(jnp.ones_like(values))
        allowed = jnp.isfinite(values + by_beta)  # a coordinate that left the support steps back
        by_data = (response.xty - design.product(design.image(beta))) / sigma2
        drift = by_data + jnp.clip(by_beta, -3 / step**0.5, 3 / step**0.5)
        noise = jax.random.normal(jax.random.fold_in(key, index), beta.shape, beta.dtype)
        moved = beta + step * drift + jnp.sqrt(2 * step) * noise
        score = jnp.nan_to_num(by_theta / len(beta), posinf=0, neginf=0)
        theta = jnp.maximum(theta + theta_step(theta) * score, floor)
        theta = spec.nearest_allowed(theta).theta(spec.fixed)
        return _Particle(theta, jnp.where(allowed, moved, last_allowed), jnp.where(allowed, beta, last_allowed))

    def has_settled(path: Array, segments: Array, beta: Array) -> Array:
        length = segments * shortest / _SEGMENTS
        earlier = _mean_between(path, segments // 2, 3 * segments // 4)
        latest = _mean_between(path, 3 * segments // 4, segments)
        sizes = _sizes(spec, latest, summary.error)
        # Short steps hide a long way to go: in a quarter of the run θ covers at most this share of it.
        covered = jnp.minimum(theta_step(latest) / sizes**2 * length / 4, 1)
        drift = _DRIFT_TO_PASS if steps else _DRIFT_TO_STOP
        is_still = jnp.all(abs(latest - earlier) <= drift * covered * sizes / jnp.sqrt(summary.size))
        slowest = step * (eigenvalues.least / sigma2 + 1 / jnp.var(beta))
        return is_still & (slowest * length >= _RELAXATIONS)

    def run_segment(run: _Run) -> _Run:
        first, last = ((run.segments + k) * shortest // _SEGMENTS for k in (0, 1))

        def accumulate(offset: Array, state: tuple[_Particle, Array]) -> tuple[_Particle, Array]:
            particle, total = state
            particle = move(first + offset, particle)
            return particle, total + particle.theta

        # Given a constant length, an accelerator need not report to the host after each step. A CPU is slower with one.
        length = last - first if on_cpu() or shortest % _SEGMENTS else shortest // _SEGMENTS
        particle, total = lax.fori_loop(0, length, accumulate, (run.particle, 0 * run.particle.theta))
        path, segments = run.path.at[run.segments].set(total / length), run.segments + 1
        # Testing at every segment would pass by chance sooner or later.
        is_tested = segments % (_SEGMENTS // 2) == 0
        settled = is_tested & (segments >= _SEGMENTS) & has_settled(path, segments, particle.beta)
        return _Run(particle, path, segments, settled)

    theta, zeros = spec.prior.theta(spec.fixed), jnp.zeros_like(response.xty)
    inside = spec.prior.map(lambda law, zero: law.draw(zero + 0.5, zero + 0.1), zeros)
    beta = jnp.where(jnp.isfinite(log_prior(theta, zeros)), zeros, inside)
    most = _SEGMENTS if steps else _MOST_SEGMENTS
    path = jnp.zeros((most, len(theta)), theta.dtype)
    start = _Run(_Particle(theta, beta, inside), path, jnp.zeros((), jnp.int32), jnp.asarray(False))
    run = lax.while_loop(lambda run: ~run.has_settled & (run.segments < most), run_segment, start)
    prior = spec.prior.with_theta(_mean_between(run.path, 3 * run.segments // 4, run.segments), spec.fixed)
    return Solution(prior, run.has_settled, run.segments * shortest // _SEGMENTS, jnp.nan * rate)


@functools.cache
def _for_batches(steps: int | None, step_size: float) -> Callable:
    def run(
        spec: PriorSpec, design: Operator, ends: _Eigenvalues, response: Response, sigma2: Array, seed: Array
    ) -> Solutions:
        return Solutions.of(_run_langevin(steps, step_size, spec, design, ends, response, sigma2, key_from(seed)))

    return run


@dataclasses.dataclass(frozen=True)
class Langevin(Method[Regression]):
    """The method "langevin", with settings. By default it runs until θ has settled, with θ's step suited to the prior.

    Args:
        steps: make exactly so many, with the same step for θ as for β. `Langevin(4000)` is the paper's recipe.
        step_size: η, for columns of precision 1. It is shortened where the design would make it unstable.
    """

    steps: int | None = None
    step_size: float = 0.01
    name = "langevin"
    is_plugin = True

    def __post_init__(self) -> None:
        if self.steps is not None and not (isinstance(self.steps, numbers.Integral) and self.steps >= _SEGMENTS):
            raise ValueError(f"steps must be a whole number, at least {_SEGMENTS}; got {self.steps!r}")
        if not 0 < self.step_size <= 1:
            raise ValueError(f"step_size must lie in (0, 1], got {self.step_size!r}")

    def run(self, problem: Regression, spec: PriorSpec, options: Options) -> Posterior:
        if spec.prior.has_atoms:
            raise ValueError(f"method='langevin' needs a prior with a density, but {spec.prior.name} has point masses")
        fit, values = PluginFit.of(problem, spec, options), problem.design.spectrum.values
        least = values.min() * (len(values) == problem.design.p)
        shared = spec, problem.design.operator(), _Eigenvalues(least, values.max())
        each = problem.responses, fit.sigma2, seeds(options.seed, problem.streams, 1)
        found = run_batch(_for_batches(self.steps, self.step_size), shared, each, _LANES)
        return fit.of_baseline(found, failure=Status.STILL_DRIFTING)
