"""Run a method by name, or choose one for each response."""

import functools
from collections.abc import Callable

import numpy as np

from vebjax.methods import interference as regime
from vebjax.io.validation import RegimeWarning, warn
from vebjax.methods.base import Options
from vebjax.methods.gibbs.method import fit_gibbs
from vebjax.methods.iterative import fit_mean_field, fit_tap
from vebjax.methods.langevin import Langevin
from vebjax.methods.plugin import fit_debiased, fit_langevin, fit_moments, fit_veb
from vebjax.model.regression import Regression
from vebjax.posterior.base import Posterior
from vebjax.priors.spec import PriorSpec

MethodLike = str | Langevin
Method = Callable[[Regression, PriorSpec, Options], Posterior]
# A posterior, and for each of its problems the place in the whole batch, or −1 if a later part replaces it.
Part = tuple[np.ndarray, Posterior]

METHODS: dict[str, Method] = {
    "veb": fit_veb,
    "debiased": fit_debiased,
    "mean_field": fit_mean_field,
    "tap": fit_tap,
    "gibbs": fit_gibbs,
    "moments": fit_moments,
    "langevin": fit_langevin,
}


# These are the paper's estimators and baselines, which are given as they are: nothing is freed or averaged over.
_AS_PUBLISHED = ("veb", "debiased", "moments", "langevin")


def is_as_published(method: MethodLike) -> bool:
    return isinstance(method, Langevin) or method in _AS_PUBLISHED


def method_named(method: MethodLike) -> Method:
    return functools.partial(fit_langevin, settings=method) if isinstance(method, Langevin) else METHODS[method]


def check_method(method: MethodLike) -> None:
    if method != "auto" and method not in METHODS and not isinstance(method, Langevin):
        raise ValueError(f"unknown method {method!r}: choose auto or one of {', '.join(METHODS)}")


def _warn_outside_regime(problem: Regression, fit: Posterior) -> None:
    bias = regime.predicted_bias(problem, fit)
    outside = ~regime.fields_are_clean(problem, np.asarray(fit.sigma2)) | (bias.distance > regime.BIAS)
    if outside.any():
        worst = np.argmax(np.where(outside, bias.distance, -1))
        each = [f"{name} {np.array2string(v[worst], precision=3, threshold=6)}" for name, v in bias.parameters.items()]
        warn(
            f"veb is outside its regime{f' for {outside.sum()} of {len(fit)} responses' if len(fit) > 1 else ''}: the "
            f"other columns add {bias.interference[worst]:.2g} times a field's "
            "own noise variance, and the predicted bias "
            f"is {bias.distance[worst]:.2g} standard errors ({', '.join(each)}). "
            "method='auto' picks one that is right.",
            RegimeWarning,
        )


def _automatic(problem: Regression, spec: PriorSpec, options: Options) -> list[Part]:
    """The cheapest method that passes its checks, before and after it runs."""
    parts: list[Part] = []
    waiting = np.ones(len(problem), bool)

    def attempt(
        method: Method, which: np.ndarray, reason: str, check: Callable[[Regression, Posterior], np.ndarray]
    ) -> None:
        if (places := np.flatnonzero(which)).size:
            some = problem if which.all() else problem[places]
            fit = method(some, spec, options)
            fit.allow_for_prior()
            fit.reason, passed = reason, check(some, fit)
            waiting[places[passed]] = False
            if passed.any():
                parts.append((np.where(passed, places, -1), fit))

    def is_unbiased(some: Regression, fit: Posterior) -> np.ndarray:
        return fit.converged & (regime.predicted_bias(some, fit).distance <= regime.BIAS)

    if problem.sigma2 is not None or problem.n > problem.design.p + max(problem.design.p, regime.NOISE_FREEDOM):
        sigma2 = problem.least_squares_variance() if problem.sigma2 is None else problem.sigma2
        reason = "the columns are nearly orthogonal at this strength of signal, so the paper's theory holds"
        attempt(fit_veb, regime.fields_are_clean(problem, sigma2), reason, is_unbiased)
    if waiting.any():
        objection = regime.objection_to_tap(problem.design, problem.n)
        if objection is None:
            attempt(
                fit_tap,
                waiting.copy(),
                "veb would be biased, and the design is like a random one",
                lambda _, fit: fit.converged,
            )
        reason = f"veb would be biased, and {objection or 'tap did not converge'}"
        attempt(fit_gibbs, waiting.copy(), reason, lambda some, _: np.ones(len(some), bool))
    return parts


def run_method(
    method: MethodLike, problem: Regression, spec: PriorSpec, options: Options, check_regime: bool = True
) -> list[Part]:
    if method == "auto":
        return _automatic(problem, spec, options)
    fit = method_named(method)(problem, spec, options)
    fit.reason = "it was asked for"
    if not is_as_published(method):
        fit.allow_for_prior()
    if method == "veb" and check_regime:
        _warn_outside_regime(problem, fit)
    return [(np.arange(len(problem)), fit)]
