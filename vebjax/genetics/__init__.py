"""Genotypes, summary statistics, reference panels and polygenic weights."""

from vebjax.genetics.alignment import align
from vebjax.genetics.genotypes import Genotypes
from vebjax.genetics.gwas import GwasFit, fit_gwas
from vebjax.genetics.panel import Panel
from vebjax.genetics.scores import score
from vebjax.genetics.stored_ld import StoredLD
from vebjax.genetics.sumstats import read_sumstats

__all__ = ["Genotypes", "GwasFit", "Panel", "StoredLD", "align", "fit_gwas", "read_sumstats", "score"]
