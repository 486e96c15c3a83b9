from vebjax.laws.quadrature import GaussHermite, GaussLegendre
from vebjax.methods.solver import Solution, estimate
from vebjax.numerics.batching import batch
from vebjax.priors.bernoulli import Bernoulli
from vebjax.priors.custom import from_log_density, from_numpyro, with_features
from vebjax.priors.grids import Discrete, ScaleMixture
from vebjax.priors.horseshoe import Horseshoe
from vebjax.priors.laplace import Laplace, SpikeLaplace
from vebjax.priors.normal import Normal
from vebjax.priors.normal_mixture import NormalMixture
from vebjax.priors.spike_slab import SpikeSlab
from vebjax.priors.student_t import Cauchy, StudentT
from vebjax.priors.symmetric_mixture import SymmetricMixture
from vebjax.fitting.entry import fit, fit_gram, fit_normal_means
from vebjax.theory.population import functionals, limit_law, misspecified
from vebjax.methods.debiased import estimate_debiased
from vebjax.methods.mean_field import elbo, estimate_mean_field
from vebjax.methods.tap import estimate_tap
from vebjax.methods.veb import fields
from vebjax.data.validation import *
