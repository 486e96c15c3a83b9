"""Format 2 of saved fits: every kind of record that a file may hold, with its fields.

A file names records by these tags, never by module or class. Changing this table needs a new format version, and a
step in `migrations.py`.
"""

from typing import NamedTuple

from vebjax.laws.quadrature import GaussHermite, GaussLegendre
from vebjax.model.correlations import Correlations
from vebjax.model.covariates import Covariates
from vebjax.posterior.base import SubBatch
from vebjax.posterior.coupled import CoupledPosterior
from vebjax.posterior.independent import Averaged, IndependentPosterior
from vebjax.posterior.marginals import Marginals, Moments
from vebjax.posterior.sampled import SampledPosterior
from vebjax.posterior.uncertainty import Profile
from vebjax.priors.constraints import Constraint
from vebjax.priors.enriched import EnrichedSpikeSlab
from vebjax.priors.families import FAMILIES
from vebjax.priors.freed import ScaledSpikeSlab, ShiftedScaledSpikeSlab, ShiftedSpikeSlab
from vebjax.priors.rescaled import Rescaled
from vebjax.priors.spec import PriorSpec
from vebjax.priors.unsaved import Unsaved
from vebjax.results.enrichment import Enrichment
from vebjax.results.layout import Layout
from vebjax.results.residuals import Residuals

VERSION = 2


class Record(NamedTuple):
    kind: type
    fields: str  # separated by spaces


_FIT = "parts layout notes metadata residuals"
FITS = {
    "Fit": _FIT,
    "SparseFit": f"{_FIT} thresholds added",
    "SummaryFit": (
        f"{_FIT} set_aside shrinkage inflation unexplained column_sd undetermined score_correlation annotation_effects"
    ),
}

_POSTERIOR = (
    "spec parameters sigma2 status steps log_likelihood has_signal marginals moments signs covariance loadings "
    "explained dtype"
)
_FAMILY_FIELDS = {
    "Bernoulli": "prob",
    "Cauchy": "loc scale rule",
    "Discrete": "weights points",
    "Horseshoe": "scale rule",
    "Laplace": "loc scale",
    "Normal": "mean scale",
    "NormalMixture": "weights means scales",
    "ScaleMixture": "weights scales",
    "SpikeLaplace": "null_weight scale",
    "SpikeSlab": "null_weight scale",
    "StudentT": "df loc scale rule",
    "SymmetricMixture": "mean scale",
}
RECORDS = {
    "Layout": Record(
        Layout,
        "count batched n scale constant names response_names covariate_names has_intercept covariates correlations "
        "exponent family_name",
    ),
    "Covariates": Record(Covariates, "on_y on_X root"),
    "Correlations": Record(Correlations, "row_starts columns values floor"),
    "Residuals": Record(Residuals, "expected values fitted findings"),
    "Enrichment": Record(Enrichment, "names estimates covariances"),
    "SubBatch": Record(SubBatch, "places posterior method reason"),
    "IndependentPosterior": Record(IndependentPosterior, f"{_POSTERIOR} profile averaged"),
    "CoupledPosterior": Record(
        CoupledPosterior, f"{_POSTERIOR} profile averaged eigenvectors eigenvalues site_variance signal_to_noise"
    ),
    "SampledPosterior": Record(
        SampledPosterior, f"{_POSTERIOR} beta_draws theta_draws sigma2_draws noise_freedom r_hat effective_size"
    ),
    "Marginals": Record(Marginals, "parameters t d noise_precision"),
    "Moments": Record(Moments, "mean var null"),
    "Averaged": Record(Averaged, "parameters moments"),
    "Profile": Record(Profile, "t d inflation"),
    "PriorSpec": Record(PriorSpec, "prior bounds fixed optimizer is_global"),
    "Constraint": Record(Constraint, "kind low high has_units open_below rank"),
    "GaussLegendre": Record(GaussLegendre, "splits"),
    "GaussHermite": Record(GaussHermite, "nodes"),
    "ShiftedSpikeSlab": Record(ShiftedSpikeSlab, "null_weight scale mean"),
    "ScaledSpikeSlab": Record(ScaledSpikeSlab, "null_weight scale exponent typical_se"),
    "ShiftedScaledSpikeSlab": Record(
        ShiftedScaledSpikeSlab, "null_weight scale exponent typical_se mean mean_exponent"
    ),
    "EnrichedSpikeSlab": Record(EnrichedSpikeSlab, "null_weight scale odds"),
    "Rescaled": Record(Rescaled, "lam sigma shape"),
    "Unsaved": Record(Unsaved, "values declared function null"),
    **{name: Record(FAMILIES[name], fields) for name, fields in _FAMILY_FIELDS.items()},
}
