"""Summary statistics: unequal sizes, relatives, peers, annotations, a million variants, and reading."""

import contextlib
import functools
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import gwas_cohorts as cohorts
import numpy as np
import pandas as pd
import pyarrow as pa
from harness import in_fresh_process, report, run_parts, timed
from pyarrow import csv
from scipy.stats import gmean

import vebjax as vb
from vebjax.api.enrichment import Units
from vebjax.genetics.alignment import dropped_rows
from vebjax.genetics.screening import Filters, screen
from vebjax.genetics.variants import ALLELES

SHARES = (0.001, 0.01, 0.1)
PEOPLE = 20_000, 1000, 3000  # in the study, the panel and the test
HERITABILITY = 0.3  # of the simulated people's traits
CHROMOSOMES = 20


@contextlib.contextmanager
def workspace(options, name):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.keep or scratch, name)
        folder.mkdir(parents=True, exist_ok=True)
        yield folder


def kept(path, compute):
    """Arrays from an earlier run, if there was one."""
    if not path.exists():
        np.savez(path, *compute())
    return list(np.load(path).values())


@functools.cache
def people(data, chromosomes, lean=0.0):
    return cohorts.humans(data, PEOPLE, chromosomes, lean)


def stored_ld(cohort, folder):
    panel = vb.genetics.Panel(cohorts.write_panel(cohort, folder / "panel"))
    return panel.ld_blocks(np.arange(len(cohort.panel)), cache=folder / "ld")


def fit_each(beta, se, n, ld, **options):
    """Seconds and a fit for each trait, with the units that `vebjax sumstats` starts from."""

    def fit(k):
        result = vb.fit_summary(beta[:, k], se[:, k], n, ld, standardize=Units(1.0, is_learned=True), **options)
        return result, result.coef

    seconds, answers = zip(*(timed(functools.partial(fit, k)) for k in range(beta.shape[1])), strict=True)
    fits, weights = zip(*answers, strict=True)
    print(f"  {sum(fit.converged for fit in fits)} of {len(fits)} converged, in {[fit.steps for fit in fits]} passes")
    return np.array(seconds), fits, np.transpose(weights)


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
            for name in ("converged", "heritability", "heritability_interval", "nonzero_share", "spread_exponent")
        }
    )
    report("seconds from a cold start", seconds, most=15)


def sizes(options):
    """Half the variants lack one and the same part of the people, as in a meta-analysis."""
    cohort, n = people(options.data, 1), PEOPLE[0]
    traits = cohorts.traits(cohort, np.repeat([0.005, 0.01], 6), HERITABILITY, seed=1)
    whole = cohorts.marginal(cohort.study, traits.values)
    is_short = np.random.default_rng(0).random(len(cohort.study)) < 0.5
    with workspace(options, "humans1") as folder:
        ld, risks = stored_ld(cohort, folder), {}
        for share in (1.0, 0.8, 0.55):
            fewer = int(share * n)
            part = cohorts.marginal(cohort.study[:, :fewer], traits.values[:fewer])
            _, fits, weights = fit_each(*np.where(is_short[:, None], part, whole), np.where(is_short, fewer, n), ld)
            risks[share] = cohorts.scores(cohort.test, weights - traits.effects).var(axis=0).mean()
            selected = np.transpose([fit.select(0.05) for fit in fits])
            label = f"half at {share:.0%} of N"
            report(f"{label}: false share of {selected.sum()}", np.mean(traits.effects[selected] == 0), most=0.07)
            report(f"{label}: risk over that with equal sizes", risks[share] / risks[1.0], most=1.15)
            report(f"{label}: heritability", np.mean([fit.variance_explained().estimate for fit in fits]))


def mice(options):
    cohort = cohorts.mice(options.data, seed=0)
    traits = cohorts.traits(cohort, np.repeat(SHARES, 2), 0.5, seed=0)
    beta, se = cohorts.marginal(cohort.study, traits.values)
    with workspace(options, "mice") as folder:
        ld = stored_ld(cohort, folder)
        _, theirs = kept(folder / "ldpred2.npz", lambda: cohorts.ldpred2(options, cohort, cohort.chromosome, beta, se))
        _, fits, weights = fit_each(beta, se, len(traits.values), ld)
    (r2, slopes), (their_r2, _) = (traits.accuracy(cohort, each) for each in (weights, theirs))
    print(f"  R²: vebjax {r2.round(3)}, LDpred2-auto {their_r2.round(3)}; slopes {slopes.round(2)}")
    report("mean heritability, for 0.5", np.mean([fit.variance_explained().estimate for fit in fits]), 0.35, 0.65)
    report("mean slope of the trait on the score", slopes.mean(), 0.7, 1.4)
    report(f"held-out R², {r2.mean():.3f}, over LDpred2-auto's", r2.mean() / their_r2.mean(), least=1.25)
    report("R² that was expected", np.mean([fit.expected_r2().estimate for fit in fits]))


def stratified(options):
    """Two groups of unlike ancestry, in a study that does not adjust for them. Their environments may differ too."""
    cohort = people(options.data, 3, lean=3.0)
    traits = cohorts.traits(cohort, [0.01], HERITABILITY, seed=2)
    group = 2 * (np.arange(PEOPLE[0])[:, None] % 2) - 1
    with workspace(options, "stratified") as folder, warnings.catch_warnings(action="ignore"):
        ld = stored_ld(cohort, folder)
        for share in (0.0, 0.02, 0.2):
            values = traits.values + np.sqrt(share / (1 - share)) * group
            _, (fit,), weights = fit_each(*cohorts.marginal(cohort.study, values), PEOPLE[0], ld)
            (r2,), (slope,) = traits.accuracy(cohort, weights)
            print(
                f"environments explain {share:.0%}: heritability {fit.variance_explained().estimate:.3f} for "
                f"{HERITABILITY * (1 - share):.3f}; without them, R² {r2:.3f} and slope {slope:.2f}"
            )


def humans(options):
    cohort = people(options.data, 3)
    traits = cohorts.traits(cohort, SHARES, HERITABILITY, seed=3)
    beta, se = cohorts.marginal(cohort.study, traits.values)
    with workspace(options, "humans3") as folder:
        ld = stored_ld(cohort, folder)
        arguments = options, cohort, ld.for_variants(np.arange(len(ld))), beta, se
        peers = {
            "viprs": (0.2, *kept(folder / "viprs.npz", lambda: cohorts.viprs(*arguments, folder))),
            "LDpred2-auto": (0.5, *kept(folder / "ldpred2.npz", lambda: cohorts.ldpred2(*arguments))),
        }
        compiling, _, _ = fit_each(beta[:, :1], se[:, :1], PEOPLE[0], ld)
        seconds, _, weights = fit_each(beta, se, PEOPLE[0], ld)
    r2, _ = traits.accuracy(cohort, weights)
    print(f"  vebjax: R² {r2.round(4)} in {seconds.round(1)} s; the first fit, with compiling, {compiling[0]:.1f} s")
    for name, (most, their_seconds, theirs) in peers.items():
        their_r2, _ = traits.accuracy(cohort, theirs)
        print(f"  {name}: R² {their_r2.round(4)} in {their_seconds.round(1)} s")
        report(f"R² over that of {name}", gmean(r2 / their_r2), least=1)
        report(f"time over that of {name}", gmean(seconds / their_seconds), most=most)


def coverage(options):
    cohort = people(options.data, 3)
    traits = cohorts.traits(cohort, np.repeat(SHARES, 5), HERITABILITY, seed=4)
    with workspace(options, "humans3") as folder:
        _, fits, weights = fit_each(
            *cohorts.marginal(cohort.study, traits.values), PEOPLE[0], stored_ld(cohort, folder)
        )
    estimates, low, high = np.transpose([fit.variance_explained() for fit in fits])
    report(f"mean heritability, for {HERITABILITY}", estimates.mean())
    report("its 95% intervals cover", np.mean((low <= HERITABILITY) & (high >= HERITABILITY)), least=0.85)
    expected = np.array([fit.expected_r2().estimate for fit in fits])
    report("expected over held-out R²", gmean(expected / traits.accuracy(cohort, weights)[0]))


def annotations(options):
    """Annotations mark stretches of 20 variants."""
    cohort, random = people(options.data, 3), np.random.default_rng(0)
    p = len(cohort.study)
    marks = np.repeat(random.random((p // 20 + 1, 11)) < 0.1, 20, axis=0)[:p]
    useful, useless = marks[:, :1], marks[:, 1:]
    traits = cohorts.traits(cohort, np.where(useful, 10, 1) / 1.9 * [0.003, 0.01, 0.03], HERITABILITY, seed=5)
    statistics = *cohorts.marginal(cohort.study, traits.values), PEOPLE[0]
    with workspace(options, "humans3") as folder:
        ld = stored_ld(cohort, folder)
        runs = [fit_each(*statistics, ld, annotations=each) for each in (None, useful, useless)]
    plain, with_useful, with_useless = (traits.accuracy(cohort, weights)[0] for _, _, weights in runs)
    found = pd.concat([fit.enrichment() for fit in runs[1][1]])
    print(found.round(2).to_string())
    report("enrichment of heritability, for 10", gmean(found["heritability"]), 7, 14)
    report("R² with the annotation over R² without", gmean(with_useful / plain), least=1)
    report("R² with ten useless ones over R² without", gmean(with_useless / plain), least=0.99)
    chance = pd.concat([fit.enrichment() for fit in runs[2][1]])
    report("their intervals that hold 1", np.mean((chance["heritability_low"] < 1) & (chance["heritability_high"] > 1)))


def fit_genome(folder, z, effects):
    def run():
        fit = vb.fit_summary(z, None, 200_000, vb.genetics.StoredLD(folder))
        return fit, fit.coef, fit.pip

    seconds, (fit, coef, pip) = timed(run)
    strongest = np.abs(effects).argmax()
    outcome = (
        f"{fit.steps} passes, non-zero share {1 - fit.prior.null_weight:.2g}, r {np.corrcoef(coef, effects)[0, 1]:.2f}"
    )
    return seconds, fit.converged, pip[strongest - 50 : strongest + 50].sum(), outcome


def genome_of(options, name, kinds, ld_n):
    """`kinds` pairs a panel's block with a root of the true LD. One trait has 0.5% of effects, and one a lone locus."""
    random, p = np.random.default_rng(0), 10**6
    order = random.integers(len(kinds), size=p // min(len(block) for block, _ in kinds))
    order = order[: np.searchsorted(np.cumsum([len(kinds[k][0]) for k in order]), p) + 1]
    edges = np.cumsum([len(kinds[k][0]) for k in order])
    effects = np.zeros((edges[-1], 2))
    effects[:, 0] = 3 * random.standard_normal(len(effects)) * (random.random(len(effects)) < 0.005)
    effects[p // 2, 1] = 25
    z = np.concatenate(
        [
            (root := kinds[k][1]) @ (root.T @ own + random.standard_normal((root.shape[1], 2)))
            for k, own in zip(order, np.split(effects, edges[:-1]), strict=True)
        ]
    )
    with workspace(options, name) as folder:
        if not any(folder.iterdir()):
            vb.genetics.StoredLD.create(folder, [kinds[k][0] for k in order], ld_n)
        for label, own_z, own in zip(("many effects", "a lone locus"), z.T, effects.T, strict=True):
            (seconds, converged, found, outcome), peak = in_fresh_process(fit_genome, folder, own_z, own)
            report(f"{name}, {len(z)} variants, {label} ({outcome}): seconds", seconds, most=60)
            report("  GB", peak, most=4)
            report("  converged", converged, least=1)
            report("  effects expected within 50 variants of the largest", found, least=0.95)


def genome(options):
    """LD that decays geometrically, and is the study's own."""
    shapes = (1000, 0.9), (1000, 0.7), (500, 0.95)
    blocks = [rho ** abs(np.subtract.outer(range(size), range(size))) for size, rho in shapes]
    genome_of(options, "autoregressive", [(block, np.linalg.cholesky(block)) for block in blocks], None)


def human_genome(options):
    """Blocks of human LD from an outside panel, none of whose entries is zero."""
    cohort = people(options.data, 1)
    with workspace(options, "humans1") as folder:
        ld = stored_ld(cohort, folder)
        spectra = (np.linalg.eigh(np.corrcoef(cohort.study[ld.span(b)])) for b in range(len(ld)))
        kinds = [
            (block, vectors * np.sqrt(values.clip(0))) for block, (values, vectors) in zip(ld, spectra, strict=True)
        ]
    genome_of(options, "human", kinds, PEOPLE[1])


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
    run_parts(__doc__, height, sizes, mice, stratified, humans, coverage, annotations, genome, human_genome, reading)
