from pathlib import Path
from typing import Annotated

import typer

import vebjax as vb
from vebjax.cli import options
from vebjax.cli.outputs import check_prefix, describe, write_outputs
from vebjax.genetics import fit_gwas, read_sumstats


def sumstats(
    file: Annotated[Path, typer.Argument(help="PLINK 2, GWAS-SSF, COJO, regenie, LDSC or fastGWA, gzipped or not.")],
    panel: Annotated[Path, typer.Option(metavar="PLINK_PREFIX", help="Reference genotypes, for LD.")],
    out: options.Out,
    n: Annotated[float | None, typer.Option(help="The sample size, in place of the file's.")] = None,
    prior: options.Family = "SpikeSlab",
    method: options.Method = "auto",
    per_allele: Annotated[
        bool, typer.Option("--per-allele", help="Effects are i.i.d. per allele, not per standardised genotype.")
    ] = False,
    keep_ambiguous: Annotated[
        bool, typer.Option("--keep-ambiguous", help="Trust the strand of A/T and C/G variants.")
    ] = False,
    case_fraction: Annotated[
        float | None, typer.Option(help="The share of cases in the study of a binary trait.")
    ] = None,
    prevalence: options.Prevalence = None,
    block_size: Annotated[int, typer.Option(min=1, help="The most variants in an LD block.")] = 1000,
    cache: Annotated[Path | None, typer.Option(help="A folder for LD blocks, in place of the user's cache.")] = None,
    seed: options.Seed = 0,
    max_sweeps: options.Sweeps = None,
    plots: options.Plots = True,
) -> None:
    """Fit GWAS summary statistics, and write polygenic weights."""
    family = options.family(prior)
    check_prefix(out)
    table = read_sumstats(file)
    cases, liability = table.attrs["case_fraction"] if case_fraction is None else case_fraction, None
    if prevalence is not None:
        if cases is None:
            raise ValueError("--prevalence needs the study's share of cases too: give --case-fraction")
        vb.liability_factor(*(liability := (prevalence, cases)))  # to refuse bad values before the fit
    fit, variants, dropped = fit_gwas(
        table,
        panel,
        family,
        n=n,
        standardize=not per_allele,
        binary=cases is not None,
        keep_ambiguous=keep_ambiguous,
        block_size=block_size,
        cache=cache,
        method=method,
        seed=seed,
        max_sweeps=max_sweeps,
    )
    reasons = dropped["reason"].value_counts().sort_index().to_dict()
    listed = "; ".join(f"{reason}: {count}" for reason, count in reasons.items())
    fit.notes.append(f"{len(variants)} of {len(table)} rows were used." + f" Dropped: {listed}." * bool(reasons))
    summary = describe(fit, "heritability", liability) | {"dropped": reasons}
    write_outputs(out, fit, summary, {"variants": variants, "dropped": dropped}, variants, plots)
