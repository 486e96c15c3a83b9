"""Simulated association studies: cohorts, their traits and files, and the peers' fits of them."""

import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from bed_reader import open_bed, to_bed
from harness import HERE, call_r

SEGMENT, STEP = 300, 20  # variants copied from one donor on average, and between chances to change donor
CHUNK = 2000  # variants that are held as floats at once


class Cohort(NamedTuple):
    """Counts of allele A, each (variants, people), and where the variants lie."""

    study: np.ndarray
    panel: np.ndarray
    test: np.ndarray
    chromosome: np.ndarray
    position: np.ndarray

    @property
    def ids(self):
        return np.char.add("rs", np.arange(len(self.study)).astype(str))

    @classmethod
    def split(cls, counts, sizes, chromosome, position):
        """The first people are the study's, the next the panel's, and the rest the test's."""
        parts = np.split(counts, np.cumsum(sizes), axis=1)
        varies = np.all([spreads(part) > 0.1 for part in parts], axis=0)
        return cls(*(values[varies] for values in (*parts, chromosome, position)))


def chunks(counts):
    return (counts[start : start + CHUNK].astype(np.float32) for start in range(0, len(counts), CHUNK))


def spreads(counts):
    return np.concatenate([chunk.std(axis=1) for chunk in chunks(counts)])


def scores(counts, weights):
    """(people, traits), centred."""
    pieces = np.split(weights.astype(np.float32), range(CHUNK, len(counts), CHUNK))
    total = sum(chunk.T @ piece for chunk, piece in zip(chunks(counts), pieces, strict=True)).astype(float)
    return total - total.mean(axis=0)


def mice(data, seed):
    """1,000 related animals in the study, 400 in the panel and 414 to test on."""
    table = np.load(data / "mice.npz")
    autosomal = np.flatnonzero(np.char.isdigit(table["chrom"]))
    chromosome, position = table["chrom"][autosomal].astype(int), (1e6 * table["mbp"][autosomal]).astype(int) + 1
    order, animals = np.lexsort((position, chromosome)), np.random.default_rng(seed).permutation(len(table["y"]))
    counts = table["X"][animals].T[autosomal[order]].astype(np.int8)
    return Cohort.split(counts, [1000, 400], chromosome[order], position[order])


def humans(data, sizes, chromosomes, lean=0.0):
    """Mosaics of the 1000 Genomes panel. Each chromosome is an independent copy of its chromosome 22.

    With `lean`, odd and even people favour donors from opposite ends of the panel's first principal component.
    """
    random, people = np.random.default_rng(0), sum(sizes)
    with open_bed(data / "formats/1000G_eur_chr22.bed") as bed:
        donors, position = np.ascontiguousarray(bed.read(dtype="int8").T), bed.bp_position
    thinned = donors[::10] - donors[::10].mean(axis=1, keepdims=True)
    ranks = np.linalg.svd(thinned, full_matrices=False)[2][0].argsort().argsort() / donors.shape[1]
    chances = np.exp(np.outer([-lean, lean], 2 * ranks))
    chances /= chances.sum(axis=1, keepdims=True)
    counts, donor = np.empty((chromosomes, len(donors), people), np.int8), np.zeros(people, int)
    for chromosome in counts:
        for start in range(0, len(donors), STEP):
            moves = random.random(people) < (STEP / SEGMENT if start else 1)
            for group in (0, 1):
                who = 2 * np.flatnonzero(moves[group::2]) + group
                donor[who] = random.choice(donors.shape[1], len(who), p=chances[group])
            chromosome[start : start + STEP] = donors[start : start + STEP, donor]
    numbers = np.repeat(np.arange(1, chromosomes + 1), len(donors))
    return Cohort.split(counts.reshape(-1, people), sizes[:2], numbers, np.tile(position, chromosomes))


class Traits(NamedTuple):
    """Each has the traits on its last axis, and a variance of 1."""

    effects: np.ndarray  # per allele
    values: np.ndarray  # in the study
    genetic: np.ndarray  # values of the people to test on
    heritability: float

    def accuracy(self, cohort, weights):
        """In the test's people, free of their own noise: R² with the trait, and the slope of the trait on the score."""
        score = scores(cohort.test, weights)
        products, squares = np.mean(score * self.genetic, axis=0), score.var(axis=0)
        return products**2 / squares / (self.genetic.var(axis=0) + 1 - self.heritability), products / squares


def traits(cohort, shares, heritability, seed):
    """`shares` of the effects are non-zero: (traits,), or (variants, traits)."""
    random = np.random.default_rng(seed)
    shape = len(cohort.study), np.shape(shares)[-1]
    effects = random.standard_normal(shape) * (random.random(shape) < shares) / spreads(cohort.study)[:, None]
    genetic = scores(cohort.study, effects)
    factor = np.sqrt(heritability) / genetic.std(axis=0)
    values = factor * genetic + np.sqrt(1 - heritability) * random.standard_normal(genetic.shape)
    return Traits(factor * effects, values, scores(cohort.test, factor * effects), heritability)


def marginal(counts, values):
    """The slope and standard error of each trait on each variant, (variants, traits)."""
    centred = (values - values.mean(axis=0)).astype(np.float32)
    lengths = len(values) * spreads(counts).astype(float)[:, None] ** 2
    beta = np.concatenate([chunk @ centred for chunk in chunks(counts)]) / lengths
    return beta, np.sqrt((np.sum(centred**2, axis=0) / lengths - beta**2) / (len(values) - 2))


def write_panel(cohort, prefix):
    people, p = [f"i{k}" for k in range(cohort.panel.shape[1])], len(cohort.panel)
    samples = {"fid": people, "iid": people, "pheno": ["-9"] * len(people)}
    variants = {"sid": cohort.ids, "chromosome": cohort.chromosome.astype(str), "bp_position": cohort.position}
    to_bed(f"{prefix}.bed", cohort.panel.T, samples | variants | {"allele_1": ["A"] * p, "allele_2": ["G"] * p})
    return prefix


def write_gwas(cohort, beta, se, folder):
    """One file for each trait, named by its number."""
    columns = {"CHR": cohort.chromosome, "SNP": cohort.ids, "POS": cohort.position, "A1": "A", "A2": "G"}
    columns |= {"N": cohort.study.shape[1], "AF1": cohort.study.mean(axis=1) / 2}
    for k in range(beta.shape[1]):
        table = pd.DataFrame(columns | {"BETA": beta[:, k], "SE": se[:, k], "P": 0.5})
        table.to_csv(folder / f"{k}.fastGWA", sep="\t", index=False)


def ldpred2(options, cohort, block, beta, se):
    """Seconds for each trait, and weights, (variants, traits). `block` numbers each variant's block of LD."""
    arrays = {"panel": cohort.panel.T, "block": block, "beta": beta, "se": se, "n": cohort.study.shape[1]}
    table = call_r(options, "ldpred2", **arrays).reshape(beta.shape[1], -1)
    return table[:, 0], table[:, 1:].T


def viprs(options, cohort, block, beta, se, folder: Path):
    """Likewise. The folder holds the panel."""
    write_gwas(cohort, beta, se, folder)
    variants = pd.DataFrame({"chr": cohort.chromosome, "position": cohort.position}).groupby(block)
    spans = variants.agg(chr=("chr", "first"), start=("position", "min"), stop=("position", "max"))
    spans.assign(chr="chr" + spans["chr"].astype(str), stop=spans["stop"] + 1).to_csv(folder / "blocks", sep="\t")
    command = [options.viprs_python, HERE / "viprs_peer.py", folder, str(beta.shape[1])]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    saved = [np.load(folder / f"viprs_{k}.npz") for k in range(beta.shape[1])]
    weights = np.transpose([pd.Series(each["beta"], each["id"]).reindex(cohort.ids, fill_value=0) for each in saved])
    # Its weights are for standardised genotypes.
    return np.array([each["seconds"] for each in saved]), weights / spreads(cohort.study)[:, None]
