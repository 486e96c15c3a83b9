"""Tell users what is wrong with a family of their own."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from vebjax.numerics.precision import precision
from vebjax.priors.base import Prior
from vebjax.priors.custom import Custom


def _finite_difference(function: Callable, theta: jax.Array) -> np.ndarray:
    steps = 1e-5 * (np.abs(theta) + (theta == 0))
    return np.stack(
        [(function(theta + step) - function(theta - step)) / (2 * step.sum()) for step in np.diag(steps)], -1
    )


def _density_problems(prior: Custom) -> Iterator[str]:
    @jax.jit
    def survey(prior: Custom) -> tuple:
        density = prior.density()
        return density.cuts(), density.tail_index, density.log_integral

    cuts, tail_index, log_integral = survey(prior)
    low, high = prior.ends()
    probes = np.concatenate([cuts, -cuts, [-1.0, 1.0]])
    probes = probes[(probes > low) & (probes < high) & (np.abs(probes) < 1e30)]
    values = jax.vmap(prior.raw_log_density)(probes)
    if np.isnan(values).any():
        yield f"the log-density is NaN at b = {probes[np.isnan(values).argmax()]:.3g}: declare its support"
    elif not np.isfinite(log_integral) or tail_index < 0.01:
        yield "the density is not integrable: its tails must fall faster than 1/|b|, or its support be bounded"
    elif np.abs(cuts).min() < 1e-130 and np.sort(np.abs(cuts))[len(cuts) // 3] < 1e-100:
        yield "the density is not integrable at zero: a pole must be weaker than 1/|b|"
    elif prior.support is None and abs(log_integral) > 1e-4:
        yield f"the distribution integrates to {np.exp(log_integral):.5g}, not 1: from_log_density normalises"


def _tilt_problems(prior: Prior) -> Iterator[str]:
    draws = np.asarray(prior.sample(jax.random.key(0), () if prior.coefficients else 256))
    spread = np.median(np.abs(draws - np.median(draws))) or np.std(draws) or 1.0
    errors = np.resize(spread * np.array([0.03, 0.3, 3, 30]), len(draws))
    d = errors**-2.0
    t = (draws + errors * np.resize([0, 0.7, -2, 5, -9], len(draws))) * d
    tilt = prior.tilt(t, d)
    if not np.isfinite(tilt).all():
        yield "the tilt is not finite for ordinary observations"
        return
    if (finer := prior.refined()) is not None and (
        error := np.abs(finer.tilt(t, d).log_norm - tilt.log_norm).max()
    ) > 1e-5:
        yield (
            f"quadrature is off by {error:.1g} log-likelihood units, so fits must refine it: list any kinks or jumps "
            "in kinks=, declare the support, or use the default rule"
        )
    if not len(theta := prior.theta()):
        return

    def log_norm(theta: jax.Array) -> jax.Array:
        return prior.with_theta(theta).tilt(t, d).log_norm

    exact, numeric = np.asarray(jax.jacfwd(log_norm)(theta)), _finite_difference(log_norm, theta)
    for name, columns in prior.split(np.arange(len(theta))).items():
        ours, theirs = exact[:, columns], numeric[:, columns]
        if not np.isfinite(ours).all():
            yield f"the derivative in {name} is not finite: look for an unsafe branch of jnp.where, or a power of 0"
        elif (
            np.abs(ours * (np.abs(theta[columns]) + spread)).max() < 1e-7
            and np.abs(theirs * theta[columns]).max() < 1e-6
        ):
            yield f"{name} has no effect on the law, so it cannot be estimated: hold it with fixed="
        elif np.abs(ours - theirs).max() > 1e-2 * np.abs(theirs).max():
            yield f"the derivative in {name} is wrong: if it moves an edge of the support, pass support as a function"


def check_prior(prior: Prior) -> list[str]:
    """The problems found with a prior at its present parameters, each with a remedy. Empty when all is well."""
    with precision("float64"):
        try:
            prior.validate()
            prior = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), prior)
            if isinstance(prior, Custom) and (
                shape := jax.eval_shape(Custom.raw_log_density, prior, jnp.ones(())).shape
            ):
                return [f"the log-density of one number must be one number, but has shape {shape}"]
            return (list(_density_problems(prior)) if isinstance(prior, Custom) else []) or list(_tilt_problems(prior))
        except jax.errors.JAXTypeError as error:
            return [
                f"JAX cannot trace the function ({type(error).__name__}): use jax.numpy, and jnp.where in place of if"
            ]
        except (TypeError, ValueError) as error:
            return [str(error)]
