"""Empirical Bayes for high-dimensional linear regression, in JAX."""

import importlib
from types import ModuleType

from vebjax.api.means import fit_normal_means
from vebjax.api.regression import fit, fit_gram
from vebjax.api.sparse import fit_sparse
from vebjax.api.summary import fit_summary
from vebjax.estimation.fixed_point import Approximation
from vebjax.estimation.rows import fields
from vebjax.estimation.solver import Solution, estimate
from vebjax.io.validation import ConvergenceWarning, RegimeWarning, TooLargeError, VebjaxWarning
from vebjax.laws.quadrature import GaussHermite, GaussLegendre
from vebjax.methods.debiased import estimate_debiased
from vebjax.methods.langevin import Langevin
from vebjax.methods.mean_field import elbo, estimate_mean_field
from vebjax.methods.tap import estimate_tap
from vebjax.numerics.batching import batch
from vebjax.numerics.damped_newton import newton
from vebjax.priors.base import Prior
from vebjax.priors.bernoulli import Bernoulli
from vebjax.priors.checks import check_prior
from vebjax.priors.custom import from_log_density, from_numpyro, with_features
from vebjax.priors.grids import Discrete, ScaleMixture
from vebjax.priors.horseshoe import Horseshoe
from vebjax.priors.laplace import Laplace, SpikeLaplace
from vebjax.priors.normal import Normal
from vebjax.priors.normal_mixture import NormalMixture
from vebjax.priors.spike_slab import SpikeSlab
from vebjax.priors.student_t import Cauchy, StudentT
from vebjax.priors.symmetric_mixture import SymmetricMixture
from vebjax.results.comparison import compare
from vebjax.results.fit import Fit
from vebjax.results.loading import load
from vebjax.results.sparse_fit import SparseFit
from vebjax.results.summary_fit import SummaryFit, liability_factor
from vebjax.theory.population import functionals, limit_law, misspecified
from vebjax.theory.shrinkage import check_shrinkage

__version__ = "0.1.0"
__all__ = [
    "Approximation",
    "Bernoulli",
    "Cauchy",
    "ConvergenceWarning",
    "Discrete",
    "Fit",
    "GaussHermite",
    "GaussLegendre",
    "Horseshoe",
    "Langevin",
    "Laplace",
    "Normal",
    "NormalMixture",
    "Prior",
    "RegimeWarning",
    "ScaleMixture",
    "Solution",
    "SparseFit",
    "SpikeLaplace",
    "SpikeSlab",
    "StudentT",
    "SummaryFit",
    "SymmetricMixture",
    "TooLargeError",
    "VebjaxWarning",
    "batch",
    "check_prior",
    "check_shrinkage",
    "compare",
    "elbo",
    "estimate",
    "estimate_debiased",
    "estimate_mean_field",
    "estimate_tap",
    "fields",
    "fit",
    "fit_gram",
    "fit_normal_means",
    "fit_sparse",
    "fit_summary",
    "from_log_density",
    "from_numpyro",
    "functionals",
    "liability_factor",
    "limit_law",
    "load",
    "misspecified",
    "newton",
    "with_features",
]


def __getattr__(name: str) -> ModuleType:
    """These need pandas, so they are imported on first use."""
    if name in ("genetics", "simulate"):
        return importlib.import_module(f"vebjax.{name}")
    raise AttributeError(f"module 'vebjax' has no attribute {name!r}")
