"""Small files, and ways to run the command line and plink2 on them."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bed_reader import open_bed, to_bed
from scipy import stats
from typer.testing import CliRunner

from vebjax.cli.app import app

FILES = Path(__file__).parent / "reference" / "files"
GWAS, PLINK, TABLES = FILES / "gwas", FILES / "plink", FILES / "tables"
BASE = PLINK / "base"  # 400 samples at 20 variants, rs0 to rs19, at positions 100 to 2,000, with alleles G and A
COUNTS = open_bed(PLINK / "base.bed").read(dtype="float64")
TRAIT = pd.read_csv(PLINK / "y.tsv", sep="\t")["y"].to_numpy()
QUICK = "--prior", "SpikeSlab", "--no-standardize", "--no-plots"  # one model, so one compilation for each shape

needs_plink2 = pytest.mark.skipif(not shutil.which("plink2"), reason="plink2 is not installed")


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return " ".join(result.output.split())


def plink2(*arguments):
    result = subprocess.run(["plink2", "--memory", "640", *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def tsv(path):
    return pd.read_csv(path, sep="\t")


def summary(prefix):
    return json.loads(Path(f"{prefix}.summary.json").read_text())


def save(frame, path, separator="\t"):
    frame.to_csv(path, sep=separator, index=False, na_rep="NA")
    return path


def with_other_files(name, folder):
    """The prefix of `base` with whichever of its files the fixture `name` replaces."""
    for suffix in (".bed", ".bim", ".fam"):
        own = PLINK / f"{name}{suffix}"
        shutil.copyfile(own if own.exists() else PLINK / f"base{suffix}", folder / f"{name}{suffix}")
    return folder / name


def write_panel(prefix, counts=COUNTS, columns=slice(None), **changes):
    """Some columns of a panel laid out as `base` is."""
    n, p = counts.shape
    variants = {
        "sid": [f"rs{j}" for j in range(p)],
        "chromosome": ["1"] * p,
        "bp_position": 100 * np.arange(1, p + 1),
        "allele_1": ["G"] * p,
        "allele_2": ["A"] * p,
    }
    samples = {"fid": [f"f{i}" for i in range(n)], "iid": [f"i{i}" for i in range(n)]}
    variants = {name: np.asarray(changes.pop(name, values))[columns] for name, values in variants.items()}
    to_bed(f"{prefix}.bed", np.ascontiguousarray(counts[:, columns]), variants | samples | changes)
    return prefix


def marginal_results(counts=COUNTS, y=TRAIT):
    """A GWAS of such a panel, in which every third variant counts A."""
    fits, sign = [stats.linregress(column, y) for column in counts.T], np.where(np.arange(counts.shape[1]) % 3, 1, -1)
    return pd.DataFrame(
        {
            "SNP": [f"rs{j}" for j in range(len(fits))],
            "CHR": 1,
            "BP": 100 * np.arange(1, len(fits) + 1),
            "A1": np.where(sign > 0, "G", "A"),
            "A2": np.where(sign > 0, "A", "G"),
            "FRQ": 0.5 + sign * (counts.mean(axis=0) / 2 - 0.5),
            "BETA": sign * [fit.slope for fit in fits],
            "SE": [fit.stderr for fit in fits],
            "N": len(y),
        }
    )
