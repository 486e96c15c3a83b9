"""Options that several subcommands share."""

from pathlib import Path
from typing import Annotated

import typer

from vebjax.fitting.choice import METHODS
from vebjax.priors.base import Prior
from vebjax.priors.families import FAMILIES

Out = Annotated[Path, typer.Option(metavar="PREFIX", help="Outputs are named PREFIX.*")]
Family = Annotated[str, typer.Option(help=f"One of {', '.join(FAMILIES)}.")]
Method = Annotated[str, typer.Option(help=f"auto, or one of {', '.join(METHODS)}.")]
Seed = Annotated[int, typer.Option(help="For the sampler.")]
Sweeps = Annotated[int | None, typer.Option(help="Sweeps of each chain at which the sampler gives up.")]
Plots = Annotated[bool, typer.Option(help="Write PREFIX.png, if matplotlib is installed.")]
Prevalence = Annotated[float | None, typer.Option(help="Of a binary trait, to report heritability of liability.")]
CovariateFile = Annotated[Path | None, typer.Option("--covar", help="With PLINK input: covariates, joined by IID.")]


def family(name: str) -> type[Prior]:
    known = {label.casefold(): kind for label, kind in FAMILIES.items()}
    if (wanted := name.casefold().replace("-", "").replace("_", "")) not in known:
        raise ValueError(f"unknown prior {name!r}: choose from {', '.join(FAMILIES)}")
    return known[wanted]


def names(listed: str) -> list[str]:
    return [name.strip() for name in listed.split(",") if name.strip()]
