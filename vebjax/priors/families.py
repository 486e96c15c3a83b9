"""The built-in families by name."""

from vebjax.priors.base import Prior
from vebjax.priors.bernoulli import Bernoulli
from vebjax.priors.grids import Discrete, ScaleMixture
from vebjax.priors.horseshoe import Horseshoe
from vebjax.priors.laplace import Laplace, SpikeLaplace
from vebjax.priors.normal import Normal
from vebjax.priors.normal_mixture import NormalMixture
from vebjax.priors.spike_slab import SpikeSlab
from vebjax.priors.student_t import Cauchy, StudentT
from vebjax.priors.symmetric_mixture import SymmetricMixture

FAMILIES: dict[str, type[Prior]] = {
    family.__name__: family
    for family in (
        SpikeSlab,
        SpikeLaplace,
        ScaleMixture,
        Normal,
        Laplace,
        StudentT,
        Cauchy,
        Horseshoe,
        NormalMixture,
        SymmetricMixture,
        Discrete,
        Bernoulli,
    )
}
