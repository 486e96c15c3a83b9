"""Tell users what is wrong with a family of their own."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from vebjax.numerics.precision import precision
from vebjax.priors.base import Prior
from vebjax.priors.custom import Custom

_RELATIVE_STEP = 1e-5  # near the cube root of epsilon, where a central difference is most accurate
_FARTHEST_PROBE = 1e30  # beyond it, a sound formula may overflow to NaN
_LEAST_TAIL_INDEX = 0.01  # the index is measured, so one this small counts as zero
# A pole that is not integrable drags the quantiles down to the least distance resolved, about 1e-138.
_COLLAPSED_LEAST, _COLLAPSED_THIRD = 1e-130, 1e-100
_NORMALIZATION_TOLERANCE = 1e-4  # well above the error of the quadrature

# The trial observations: their standard errors over the prior's spread, and their errors in those units. The lengths
# have no common factor, so every pair occurs.
_TRIALS = 256
_TRIAL_ERRORS = 0.03, 0.3, 3, 30
_TRIAL_Z_SCORES = 0, 0.7, -2, 5, -9

_QUADRATURE_TOLERANCE = 1e-5  # log-likelihood units an observation
# Changes in F, for a change in a parameter of its own size, that are only rounding. Differences are the noisier.
_NO_EFFECT_EXACT, _NO_EFFECT_NUMERIC = 1e-7, 1e-6
_DERIVATIVE_TOLERANCE = 1e-2  # relative, and loose: a derivative that is wrong is usually far off


def _finite_difference(function: Callable, theta: jax.Array) -> np.ndarray:
    """The Jacobian, (outputs, k), by central differences."""
    steps = _RELATIVE_STEP * (np.abs(theta) + (theta == 0))
    columns = [(function(theta + step) - function(theta - step)) / (2 * step.sum()) for step in np.diag(steps)]
    return np.stack(columns, -1)


def _density_problems(prior: Custom) -> Iterator[str]:
    @jax.jit
    def survey(prior: Custom) -> tuple:
        density = prior.density()
        return density.cuts(), density.tail_index, density.log_integral

    if shape := jax.eval_shape(Custom.raw_log_density, prior, jnp.ones(())).shape:
        yield f"the log-density of one number must be one number, but has shape {shape}"
        return
    cuts, tail_index, log_integral = survey(prior)
    low, high = prior.ends()
    probes = np.concatenate([cuts, -cuts, [-1.0, 1.0]])
    probes = probes[(probes > low) & (probes < high) & (np.abs(probes) < _FARTHEST_PROBE)]
    values = jax.vmap(prior.raw_log_density)(probes)
    sizes = np.sort(np.abs(cuts))
    if np.isnan(values).any():
        yield f"the log-density is NaN at b = {probes[np.isnan(values).argmax()]:.3g}: declare its support"
    elif not np.isfinite(log_integral) or tail_index < _LEAST_TAIL_INDEX:
        yield "the density is not integrable: its tails must fall faster than 1/|b|, or its support be bounded"
    elif sizes.min() < _COLLAPSED_LEAST and sizes[len(sizes) // 3] < _COLLAPSED_THIRD:
        yield "the density is not integrable at zero: a pole must be weaker than 1/|b|"
    elif prior.support is None and abs(log_integral) > _NORMALIZATION_TOLERANCE:
        yield f"the distribution integrates to {np.exp(log_integral):.5g}, not 1: from_log_density normalises"


def _tilt_problems(prior: Prior) -> Iterator[str]:
    draws = np.asarray(prior.sample(jax.random.key(0), () if prior.coefficients else _TRIALS))
    spread = np.median(np.abs(draws - np.median(draws))) or np.std(draws) or 1.0
    errors = np.resize(spread * np.array(_TRIAL_ERRORS), len(draws))
    d = errors**-2.0
    t = (draws + errors * np.resize(_TRIAL_Z_SCORES, len(draws))) * d
    tilt = prior.tilt(t, d)
    if not np.isfinite(tilt).all():
        yield "the tilt is not finite for ordinary observations"
        return
    if (finer := prior.refined()) is not None:
        error = np.abs(finer.tilt(t, d).log_norm - tilt.log_norm).max()
        if error > _QUADRATURE_TOLERANCE:
            yield (
                f"quadrature is off by {error:.1g} log-likelihood units, so fits must refine it: list any kinks or "
                "jumps in kinks=, declare the support, or use the default rule"
            )
    yield from _derivative_problems(prior, t, d, float(spread))


def _derivative_problems(prior: Prior, t: np.ndarray, d: np.ndarray, spread: float) -> Iterator[str]:
    theta = prior.theta()
    if not len(theta):
        return

    def log_norm(theta: jax.Array) -> jax.Array:
        return prior.with_theta(theta).tilt(t, d).log_norm

    all_exact = np.asarray(jax.jacfwd(log_norm)(theta))
    all_numeric = _finite_difference(log_norm, theta)
    for name, columns in prior.split(np.arange(len(theta))).items():
        exact, numeric = all_exact[:, columns], all_numeric[:, columns]
        if not np.isfinite(exact).all():
            yield f"the derivative in {name} is not finite: look for an unsafe branch of jnp.where, or a power of 0"
            continue
        exact_effect = np.abs(exact * (np.abs(theta[columns]) + spread)).max()
        numeric_effect = np.abs(numeric * theta[columns]).max()
        if exact_effect < _NO_EFFECT_EXACT and numeric_effect < _NO_EFFECT_NUMERIC:
            yield f"{name} has no effect on the law, so it cannot be estimated: hold it with fixed="
        elif np.abs(exact - numeric).max() > _DERIVATIVE_TOLERANCE * np.abs(numeric).max():
            yield f"the derivative in {name} is wrong: if it moves an edge of the support, pass support as a function"


def check_prior(prior: Prior) -> list[str]:
    """Find what is wrong with a prior at its present parameters.

    A density of the user's own is first checked for NaN and for a finite integral. Then trial observations, from far
    more to far less precise than the prior, test the tilt against a finer rule, and its derivatives against
    differences.

    Args:
        prior: An instance, whose parameters have no leading axes.

    Returns:
        The problems found, each with a remedy. Empty when all is well.
    """
    with precision("float64"):
        try:
            prior.validate()
            prior = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), prior)
            problems = list(_density_problems(prior)) if isinstance(prior, Custom) else []
            return problems or list(_tilt_problems(prior))
        except jax.errors.JAXTypeError as error:
            kind = type(error).__name__
            return [f"JAX cannot trace the function ({kind}): use jax.numpy, and jnp.where in place of if"]
        except (TypeError, ValueError) as error:
            return [str(error)]
