"""Options that several subcommands share."""

from pathlib import Path
from typing import Annotated

import typer

from vebjax.methods.registry import METHODS
from vebjax.priors.base import Prior
from vebjax.priors.families import FAMILIES

Out = Annotated[Path, typer.Option(metavar="PREFIX", help="Outputs are named PREFIX.*")]
Family = Annotated[str, typer.Option(help=f"One of {', '.join(FAMILIES)}.")]
Method = Annotated[str, typer.Option(help=f"auto, or one of {', '.join(each.name for each in METHODS)}.")]
Seed = Annotated[int, typer.Option(help="For the sampler.")]
Sweeps = Annotated[int | None, typer.Option(help="Sweeps of each chain at which the sampler gives up.")]
Plots = Annotated[bool, typer.Option(help="Write plots, if matplotlib is installed.")]
Prevalence = Annotated[float | None, typer.Option(help="Of a binary trait, to report heritability of liability.")]
Data = Annotated[
    list[Path],
    typer.Argument(metavar="TABLE", help="A delimited table; or PLINK files, by one prefix, several, or 'chr*'."),
]
CovariateFile = Annotated[Path | None, typer.Option("--covar", help="With PLINK input: a file of covariates.")]
KeepZeros = Annotated[
    bool, typer.Option("--1", help="With PLINK input: 0 is a value, not missing, in a phenotype of 0, 1 and 2.")
]
Extract = Annotated[Path | None, typer.Option(help="A file with the IDs of the only variants to fit.")]
MinMaf = Annotated[float, typer.Option(min=0, max=0.5, help="The least minor allele frequency to keep.")]


def family(name: str) -> type[Prior]:
    known = {label.casefold(): kind for label, kind in FAMILIES.items()}
    if (wanted := name.casefold().replace("-", "").replace("_", "")) not in known:
        raise ValueError(f"unknown prior {name!r}: choose from {', '.join(FAMILIES)}")
    return known[wanted]


def names(listings: list[str] | None) -> list[str]:
    """The items of an option that may be repeated, and may list several between commas."""
    return [name.strip() for listed in listings or () for name in listed.split(",") if name.strip()]


def column_map(listings: list[str] | None) -> dict[str, str]:
    """From the FIELD=NAME items of --column."""
    pairs = [item.partition("=") for item in names(listings)]
    if malformed := [field for field, _, name in pairs if not name]:
        raise ValueError(f"--column takes FIELD=NAME, such as effect_allele=A2; got {malformed[0]!r}")
    return {field.strip().lower().replace("-", "_"): name.strip() for field, _, name in pairs}
