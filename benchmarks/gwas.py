"""Summary statistics: height on chromosome 22, mouse traits beside LDpred2 and viprs, genome scale, and reading."""

import functools
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from bed_reader import to_bed
from harness import HERE, call_r, in_fresh_process, report, run_parts, timed
from pyarrow import csv

import vebjax as vb
from vebjax.genetics.alignment import dropped_rows
from vebjax.genetics.ld import Blocks
from vebjax.genetics.screening import Filters, screen
from vebjax.genetics.variants import ALLELES

SHARES = (0.001, 0.001, 0.01, 0.01, 0.1, 0.1)
CHROMOSOMES = 20


def height(options):
    with tempfile.TemporaryDirectory() as folder:
        files = options.data / "formats"
        command = [
            sys.executable,
            "-m",
            "vebjax",
            "sumstats",
            files / "ukb_height_chr22.fastGWA.gz",
            "--panel",
            files / "1000G_eur_chr22",
            "--out",
            f"{folder}/o",
        ]
        seconds, _ = timed(
            lambda: subprocess.run(
                command, check=True, capture_output=True, env=os.environ | {"XDG_CACHE_HOME": folder}
            )
        )
        summary = json.loads(Path(folder, "o.summary.json").read_text())
    print(
        {
            name: summary[name]
            for name in ("converged", "heritability", "heritability_interval", "nonzero_share", "dropped")
        }
    )
    report("seconds from a cold start", seconds, most=60)


def mice(options):
    data, random = np.load(options.data / "mice.npz"), np.random.default_rng(0)
    order = random.permutation(len(data["y"]))
    everyone = data["X"].astype(float)
    keep = np.flatnonzero(
        np.char.isdigit(data["chrom"])
        & np.all([everyone[rows].std(axis=0) > 0.1 for rows in np.split(order, [1000, 1400])], axis=0)
    )
    keep = keep[np.lexsort((data["mbp"][keep], data["chrom"][keep].astype(int)))]
    study, panel, test = (everyone[np.ix_(rows, keep)] for rows in np.split(order, [1000, 1400]))
    n, p = study.shape
    effects = (
        random.standard_normal((p, len(SHARES)))
        * (random.random((p, len(SHARES))) < SHARES)
        / study.std(axis=0)[:, None]
    )
    effects /= (study @ effects).std(axis=0)
    Y, future = (rows @ effects + random.standard_normal((len(rows), len(SHARES))) for rows in (study, test))
    centred, Y = study - study.mean(axis=0), Y - Y.mean(axis=0)
    lengths = np.sum(centred**2, axis=0)[:, None]
    beta = centred.T @ Y / lengths
    se = np.sqrt((np.sum(Y**2, axis=0) / lengths - beta**2) / (n - 2))
    ids, chromosome, position = (
        np.array([f"rs{j}" for j in range(p)]),
        data["chrom"][keep].astype(int),
        (1e6 * data["mbp"][keep]).astype(int) + 1,
    )

    def score(name, seconds, weights):
        fits = [np.corrcoef(test @ w, y)[0, 1] ** 2 for w, y in zip(weights, future.T, strict=True)]
        print(f"| {name} | {np.mean(fits):.3f} | {np.median(seconds):.1f} s | {np.round(fits, 3)} |", flush=True)

    with tempfile.TemporaryDirectory() as name:
        folder, animals = Path(name), [f"m{k}" for k in range(len(panel))]
        to_bed(
            folder / "panel.bed",
            panel,
            {
                "fid": animals,
                "iid": animals,
                "pheno": ["-9"] * len(panel),
                "sid": ids,
                "chromosome": chromosome.astype(str),
                "bp_position": position,
                "allele_1": ["A"] * p,
                "allele_2": ["G"] * p,
            },
        )
        for k in range(len(SHARES)):
            columns = {
                "CHR": chromosome,
                "SNP": ids,
                "POS": position,
                "A1": "A",
                "A2": "G",
                "N": n,
                "AF1": study.mean(axis=0) / 2,
            }
            pd.DataFrame(columns | {"BETA": beta[:, k], "SE": se[:, k], "P": 0.5}).to_csv(
                folder / f"{k}.fastGWA", sep="\t", index=False
            )
        # LDpred2 stops after 700 sweeps, mixed or not, so vebjax is shown with a fixed length too.
        for label, sweeps in (("vebjax", None), ("vebjax, max_sweeps=200", 200)):
            fit = functools.partial(
                vb.genetics.fit_gwas, panel=folder / "panel", cache=folder / "ld", max_sweeps=sweeps
            )
            seconds, runs = zip(
                *(timed(functools.partial(fit, folder / f"{k}.fastGWA")) for k in range(len(SHARES))), strict=True
            )
            print([(run.fit.converged, run.fit.steps, round(1 - run.fit.prior.null_weight, 3)) for run in runs])
            score(label, seconds, [run.variants.set_index("id")["coef"].reindex(ids, fill_value=0) for run in runs])
        table = call_r(
            options, "ldpred2", panel=panel, position=position + 1e9 * chromosome, beta=beta, se=se, n=n
        ).reshape(len(SHARES), -1)
        score("LDpred2-auto", table[:, 0], table[:, 1:])
        subprocess.run(
            [options.viprs_python, HERE / "viprs_peer.py", folder, str(len(SHARES))],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        saved = [np.load(folder / f"viprs_{k}.npz") for k in range(len(SHARES))]
        # Its weights are for standardised genotypes.
        score(
            "viprs",
            [each["seconds"] for each in saved],
            [pd.Series(each["beta"], each["id"]).reindex(ids, fill_value=0) / study.std(axis=0) for each in saved],
        )


def fit_genome(p):
    random, n, z, effects = np.random.default_rng(0), 200_000, [], []
    with tempfile.TemporaryDirectory() as folder:
        kinds = [
            (rho ** abs(np.subtract.outer(range(size), range(size)))).astype(np.float32)
            for size, rho in ((1000, 0.9), (1000, 0.7), (500, 0.95))
        ]
        roots = [np.linalg.cholesky(ld.astype(float)) for ld in kinds]
        while (done := sum(map(len, z))) < p:
            kind = 2 if p - done == 500 else random.integers(3)
            size = len(kinds[kind])
            np.save(f"{folder}/{len(z)}.npy", kinds[kind])
            effects.append(3 * random.standard_normal(size) * (random.random(size) < 0.005))
            z.append(kinds[kind] @ effects[-1] + roots[kind] @ random.standard_normal(size))
        ld = Blocks(Path(folder), len(z))
        seconds, fit = timed(lambda: vb.fit_summary(np.concatenate(z), None, n, ld))
    return (
        seconds,
        f"converged {fit.converged}, non-zero share {1 - fit.prior.null_weight:.4f} of 0.005, "
        f"r {np.corrcoef(fit.coef, np.concatenate(effects))[0, 1]:.2f}",
    )


def genome(_):
    for p in (10**5, 10**6):
        (seconds, outcome), peak = in_fresh_process(fit_genome, p)
        report(f"{p} variants ({outcome}): seconds", seconds, most=600)
        report("  GB", peak, most=8)


def write_large_gwas(folder, rows, step):
    """A gzipped regenie file, and a panel of every `step`th variant in which half have their alleles swapped."""
    random, bases, count = np.random.default_rng(0), np.array(list("AGTC")), rows // CHROMOSOMES
    with gzip.open(folder / "gwas.regenie.gz", "wb", compresslevel=1) as gwas, open(folder / "panel.bim", "wb") as bim:
        gwas.write(b"CHROM GENPOS ID ALLELE0 ALLELE1 A1FREQ INFO N TEST BETA SE CHISQ LOG10P EXTRA\n")
        for chromosome in range(1, CHROMOSOMES + 1):
            first, z, se = random.integers(4, size=count), random.standard_normal(count), random.uniform(1, 9, count)
            table = pd.DataFrame(
                {
                    "CHROM": chromosome,
                    "GENPOS": np.cumsum(random.integers(1, 500, count)),
                    "ID": "rs" + pd.Series(CHROMOSOMES * random.permutation(count) + chromosome + 10**7).astype("str"),
                    "ALLELE0": bases[first],
                    "ALLELE1": bases[first ^ 1],
                    "A1FREQ": random.uniform(0.4, 0.6, count).round(6),
                    "INFO": random.uniform(0.5, 1, count).round(6),
                    "N": 400_000,
                    "TEST": "ADD",
                    "BETA": (z * se / 1000).round(8),
                    "SE": (se / 1000).round(8),
                    "CHISQ": (z**2).round(5),
                    "LOG10P": (z**2 / 4).round(5),
                    "EXTRA": "NA",
                }
            )
            panel = table[::step].assign(CM=0)[["CHROM", "ID", "CM", "GENPOS", "ALLELE0", "ALLELE1"]]
            swapped = random.random(len(panel)) < 0.5
            panel.loc[swapped, ["ALLELE0", "ALLELE1"]] = panel.loc[swapped, ["ALLELE1", "ALLELE0"]].to_numpy()
            for frame, file, separator in ((table, gwas, " "), (panel, bim, "\t")):
                options = csv.WriteOptions(include_header=False, delimiter=separator, quoting_style="none")
                csv.write_csv(pa.Table.from_pandas(frame, preserve_index=False), file, options)
    # Four samples fill one byte a variant: this one holds the counts 2, 1, 1 and 0.
    (folder / "panel.bed").write_bytes(b"\x6c\x1b\x01" + b"\xe8" * (rows // step))
    (folder / "panel.fam").write_text("".join(f"f{i} i{i} 0 0 0 -9\n" for i in range(4)))


def read_and_align(folder):
    def run():
        table = vb.genetics.read_sumstats(folder / "gwas.regenie.gz")
        screened = screen(table, vb.genetics.Panel(folder / "panel"), Filters(), False, False)
        return len(table) - len(dropped_rows(table[["id", *ALLELES]], screened.reason))

    start = time.process_time()
    seconds, used = timed(run)
    return seconds, time.process_time() - start, used


def reading(_):
    """All of `fit_gwas` but the LD and the fit: reading both files, aligning, checking, and listing what is dropped."""
    rows, step = 10**7, 10
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(write_large_gwas, Path(folder), rows, step)
        (seconds, cpu_seconds, used), peak = in_fresh_process(read_and_align, Path(folder))
    report(f"{rows} rows, of which {used} match a panel of {rows // step}: seconds", seconds, most=60)
    report("  CPU-seconds", cpu_seconds)
    report("  GB", peak, most=3)


if __name__ == "__main__":
    run_parts(__doc__, height, mice, genome, reading)
