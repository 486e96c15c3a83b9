"""Draw replications. Each depends on the seed and its own number alone."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vebjax.io.validation import positive
from vebjax.model.dense import GramDesign, MatrixDesign
from vebjax.model.design import Design
from vebjax.model.regression import Regression
from vebjax.numerics.arrays import Array
from vebjax.numerics.padding import MOST_ENTRIES, Padding, padded, with_zeros
from vebjax.numerics.precision import precision
from vebjax.priors.base import Prior
from vebjax.priors.evaluation import draws_from
from vebjax.simulate.designs import as_design

_LANES = 64


class Dataset(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    beta: np.ndarray


class Replications(NamedTuple):
    """The arguments of `vb.fit_gram`, in order, and the true coefficients (R, p)."""

    XtX: np.ndarray
    Xty: np.ndarray
    yty: np.ndarray
    n: int
    beta: np.ndarray


def _draw(prior: Prior, factor: Array, sigma: Array, seed: Array, number: Array) -> tuple[Array, Array, Array]:
    """`sigma` has an entry for each row, which is zero for padding. A random number depends on its place alone."""
    first, second = jax.random.split(jax.random.fold_in(jax.random.key(seed), number))
    beta = prior.sample(first, factor.shape[1])
    y = factor @ beta + sigma * jax.random.normal(second, factor.shape[:1], factor.dtype)
    return beta, y @ factor, jnp.sum(y * y)


def design_factor(design: Any, n: int, p: int, seed: int, number: int | None = None) -> np.ndarray:
    """A study's fixed design, or with `number` the one redrawn for that replication."""
    return as_design(design).factor(np.random.default_rng((seed, n, p, 0 if number is None else number + 1)), n, p)


def as_fitted_design(factor: np.ndarray) -> Design:
    return GramDesign(factor.T @ factor) if len(factor) >= factor.shape[1] else MatrixDesign(factor)


def draw(
    prior: Prior, factor: np.ndarray, design: Design, n: int, sigma2: float, seed: int, numbers: np.ndarray
) -> tuple[Regression, np.ndarray]:
    """The problems with the given numbers, with σ² known, and their true coefficients."""
    rows, p = factor.shape
    padding = Padding.of(prior, (len(numbers), p)) if factor.size <= MOST_ENTRIES else Padding(p, p, is_brief=False)
    height = padded(rows) if padding.is_brief else rows
    sigma = with_zeros(np.full(rows, np.sqrt(sigma2)), height)
    in_floats = jax.tree.map(lambda leaf: np.asarray(leaf, float), prior)
    shared = in_floats, with_zeros(factor, height, padding.width), sigma, np.uint32(seed)
    *by_column, yty = padding.run(_draw, shared, (numbers.astype(np.uint32),), _LANES, row_bytes=32 * padding.width)
    beta, xty = padding.cut(by_column)
    if n > len(factor):
        # The rows that the factor leaves out hold noise alone. Its quantile is found by number, whatever the chunk.
        from scipy.special import chdtri

        stream = np.random.PCG64((seed, n)).advance(int(numbers[0]))
        yty = yty + sigma2 * chdtri(n - len(factor), np.random.Generator(stream).random(len(numbers)))
    return Regression(design, xty, yty, n, np.full(len(numbers), float(sigma2)), numbers), beta


def replicate(
    prior: Prior, n: int, p: int, replications: int, *, design: Any = None, sigma2: float = 1.0, seed: int = 0
) -> Replications:
    """Sufficient statistics of many data sets on one design, drawn without forming X where the design allows.

    Args:
        prior: the law of the coefficients.
        n, p, replications: the design's shape, and R, the number of data sets. `Xty` is then (p, R).
        design: as in `study`.
        sigma2, seed: the noise variance, and the seed of the design and of every replication.

    >>> *statistics, beta = vb.simulate.replicate(vb.SpikeSlab(0.5, 1.0), n=40_000, p=200, replications=1000)
    >>> fits = vb.fit_gram(*statistics, sigma2=1.0)
    """
    prior.validate()
    factor = design_factor(design, n, p, seed)
    with precision("float64"):
        problem, beta = draw(
            prior,
            factor,
            as_fitted_design(factor),
            n,
            float(positive("sigma2", sigma2, (0,))),
            seed,
            np.arange(replications),
        )
    return Replications(problem.design.gram, problem.xty.T, problem.yty, n, beta)


def dataset(prior: Prior, n: int, p: int, *, design: Any = None, sigma2: float = 1.0, seed: int = 0) -> Dataset:
    """One data set in full: X (n, p), y (n,) and beta (p,). The arguments are those of `replicate`."""
    prior.validate()
    random = np.random.default_rng(seed)
    X = as_design(design).matrix(random, n, p)
    with precision("float64"):
        beta = draws_from(prior, (1, p), seed)[0]
    return Dataset(X, X @ beta + np.sqrt(positive("sigma2", sigma2, (0,))) * random.standard_normal(n), beta)
