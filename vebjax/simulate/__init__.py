"""Simulation studies: designs, replications, and tidy tables of results."""

from vebjax.simulate.designs import Autoregressive, Gaussian, Matrix, Rademacher
from vebjax.simulate.replications import dataset, replicate
from vebjax.simulate.studies import Case, Study, study

__all__ = ["Autoregressive", "Case", "Gaussian", "Matrix", "Rademacher", "Study", "dataset", "replicate", "study"]
