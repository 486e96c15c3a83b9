import shlex
from pathlib import Path
from typing import Annotated

import typer

import vebjax as vb
from vebjax.cli import options
from vebjax.cli.outputs import check_prefix, describe, write_outputs
from vebjax.genetics import Panel, fit_gwas, read_sumstats
from vebjax.genetics.checks import count_reasons, list_counts
from vebjax.genetics.formats import FIELDS
from vebjax.genetics.gwas import open_reference
from vebjax.genetics.sample_sizes import study_size

BlockSize = Annotated[int, typer.Option(min=1, help="The most variants in an LD block.")]


def ld(
    panel: Annotated[
        list[Path], typer.Argument(metavar="PLINK_PREFIX", help="Reference genotypes: one prefix, several, or 'chr*'.")
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to keep the LD.")],
    extract: options.Extract = None,
    min_maf: options.MinMaf = 0.0,
    block_size: BlockSize = 1000,
) -> None:
    """Prepare a panel's LD once, for `sumstats` to use on any trait."""
    stored = Panel(panel).store_ld(out, extract=extract, min_maf=min_maf, block_size=block_size)
    print(
        f"Stored the LD of {stored.p} variants in {len(stored)} blocks, and {len(stored.signs)} directions across them."
    )
    print(f"To use it: vebjax sumstats FILE --ld {shlex.quote(str(out))} --out PREFIX")


def sumstats(
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="The results of a GWAS, in one file or several.")],
    panel: Annotated[
        list[Path],
        typer.Option(
            "--panel",
            "--ld",
            metavar="PLINK_PREFIX",
            help="Reference genotypes, for LD: repeat it, or give 'chr*', for several. Or a folder from `vebjax ld`.",
        ),
    ],
    out: options.Out,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=NAME", help=f"The file's column for a field: one of {', '.join(FIELDS)}."),
    ] = None,
    annot: Annotated[
        list[Path] | None,
        typer.Option(help="A table of annotations, one row a variant. Repeat it, or give 'chr*', for more rows."),
    ] = None,
    n: Annotated[float | None, typer.Option(help="The total sample size, in place of the file's.")] = None,
    n_effective: Annotated[
        float | None, typer.Option(help="The effective sample size of a binary trait, 4/(1/cases + 1/controls).")
    ] = None,
    case_fraction: Annotated[
        float | None, typer.Option(help="The share of cases in the study of a binary trait.")
    ] = None,
    prevalence: options.Prevalence = None,
    extract: options.Extract = None,
    min_maf: options.MinMaf = 0.0,
    min_info: Annotated[float, typer.Option(min=0, help="The least imputation score to keep.")] = 0.0,
    min_n: Annotated[float, typer.Option(min=0, help="The least sample size to keep.")] = 0.0,
    keep_ambiguous: Annotated[
        bool, typer.Option("--keep-ambiguous", help="Trust the strand of A/T and C/G variants.")
    ] = False,
    increasing_alleles: Annotated[
        bool, typer.Option("--increasing-alleles", help="Each effect allele is the one that raises the trait.")
    ] = False,
    prior: options.Family = "SpikeSlab",
    method: options.Method = "auto",
    per_allele: Annotated[
        bool | None,
        typer.Option(
            "--per-allele/--standardize",
            help="Put the prior on effects per allele, or per standardised genotype. By default this is learned.",
        ),
    ] = None,
    block_size: BlockSize = 1000,
    cache: Annotated[Path | None, typer.Option(help="A folder for LD blocks, in place of the user's cache.")] = None,
    seed: options.Seed = 0,
    max_sweeps: options.Sweeps = None,
    plots: options.Plots = True,
) -> None:
    """Fit GWAS summary statistics, and write polygenic weights."""
    family = options.family(prior)
    check_prefix(out)
    reference = open_reference(panel)
    table = read_sumstats(files, options.column_map(column))
    print(*table.attrs["layouts"], sep="\n", end="\n\n", flush=True)
    liability = None
    if prevalence is not None:
        if (cases := study_size(table, n, n_effective, case_fraction).case_fraction) is None:
            raise ValueError(
                "--prevalence needs the study's share of cases too: give --case-fraction, or --n-effective"
            )
        vb.liability_factor(*(liability := (prevalence, cases)))  # to refuse bad values before the fit
    fit, variants, dropped = fit_gwas(
        table,
        reference,
        family,
        n=n,
        n_effective=n_effective,
        case_fraction=case_fraction,
        annotations=annot or None,
        standardize="auto" if per_allele is None else not per_allele,
        binary=prevalence is not None,
        keep_ambiguous=keep_ambiguous,
        increasing_alleles=increasing_alleles,
        extract=extract,
        min_maf=min_maf,
        min_info=min_info,
        min_n=min_n,
        block_size=block_size,
        cache=cache,
        method=method,
        seed=seed,
        max_sweeps=max_sweeps,
    )
    reasons = count_reasons(dropped["reason"])
    listed = f" Dropped: {list_counts(reasons)}." * bool(reasons)
    fit.notes.append(f"{len(variants)} of {len(table)} rows were used.{listed}")
    summary = describe(fit, "heritability", liability) | {"dropped": reasons}
    accuracy, *ends = fit.expected_r2()
    summary |= {"expected_r2": accuracy, "expected_r2_interval": ends, "spread_exponent": fit.spread_exponent}
    if not fit.undetermined:
        fit.notes.append(f"R² to expect in new people: {accuracy:.4g} (95% interval {ends[0]:.4g} to {ends[1]:.4g}).")
    tables = {"variants": variants, "dropped": dropped} | (
        {"enrichment": fit.enrichment().reset_index()} if annot else {}
    )
    write_outputs(out, fit, summary, tables, plots)
